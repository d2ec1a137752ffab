"""Drawn cases for non-max suppression and crops."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.elementwise import dtypes_of
from opkiln.signature import Array


def _boxes(draw: Draw, shape: Sequence[int]) -> Array:
    """Many overlap, and some are flipped, empty or partly outside the image."""
    centres, halves = draw.rng.uniform(0.3, 0.7, (*shape, 2)), draw.rng.uniform(0.1, 0.4, (*shape, 2))
    halves *= draw.rng.choice([1, -1, 0], halves.shape, p=[0.85, 0.1, 0.05])
    return np.concatenate([centres - halves, centres + halves], -1).astype(np.float32)


def _thresholds(draw: Draw, dtype: np.dtype[np.generic]) -> Arguments:
    iou, score = draw.one_of(0.5, 0.3, 0.3, 0, 1), draw.one_of(-np.inf, 0.25, 0.75)
    return {"iou_threshold": np.array(iou, dtype), "score_threshold": np.array(score, dtype)}


def _suppression(version: int, draw: Draw) -> Arguments:
    count, dtype = draw.extent() * (3 if draw.large else 2), draw.dtype(dtypes_of("NonMaxSuppressionV4"))
    # In float16, the order in which a score is lowered would show.
    sigma = draw.one_of(0, 0.5) if version == 5 and dtype == np.float32 else 0
    scores = draw.rng.random(count) if sigma else abs(draw.array([count], dtype))
    arguments = _thresholds(draw, dtype) | {
        "boxes": _boxes(draw, [count]).astype(dtype),
        "scores": scores.astype(dtype),
    }
    arguments |= {"max_output_size": draw.between(0, 12), "pad_to_max_output_size": True}
    return arguments | ({"soft_nms_sigma": np.array(sigma, dtype)} if version == 5 else {})


def _combined(draw: Draw) -> Arguments:
    shape = [draw.batch(), draw.extent(), draw.between(1, 8 if draw.large else 3)]
    # TensorFlow orders equal scores as its sort happens to, so all differ.
    scores = (draw.rng.permutation(math.prod(shape)) + 0.3) / max(math.prod(shape), 1)
    return _thresholds(draw, np.dtype(np.float32)) | {
        "boxes": _boxes(draw, [*shape[:2], draw.one_of(1, shape[2])]),
        "scores": scores.reshape(shape).astype(np.float32),
        "max_output_size_per_class": draw.between(1, 6),
        "max_total_size": draw.between(1, 30 if draw.large else 8),
        "pad_per_class": draw.chance(0.5),
        "clip_boxes": draw.chance(0.5),
    }


def _crop(draw: Draw) -> Arguments:
    images, count = draw.between(1, 3), draw.batch()
    boxes = _boxes(draw, [count])
    boxes[:1] = draw.one_of(boxes[:1], np.array([0, 0, 1, 1]))
    sizes = [images, draw.extent(), draw.extent(), draw.channels()]
    return {
        "image": draw.array(sizes, draw.dtype(dtypes_of("CropAndResize"))),
        "boxes": boxes,
        "box_ind": draw.indices([count], images).astype(np.int32),
        "crop_size": draw.several(2, 1, 14 if draw.large else 4),
        "method": draw.one_of("bilinear", "bilinear", "nearest"),
        "extrapolation_value": draw.one_of(0.0, -1.5),
    }


GENERATORS: dict[str, CaseGenerator] = {
    "CombinedNonMaxSuppression": _combined,
    "CropAndResize": _crop,
    "NonMaxSuppressionV4": partial(_suppression, 4),
    "NonMaxSuppressionV5": partial(_suppression, 5),
}
EXACT = {"CombinedNonMaxSuppression"}
