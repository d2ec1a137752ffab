"""Non-max suppression and crops, box by box."""

import math
from typing import Any, NamedTuple

import numpy as np

from opkiln.conformance.reference.values import Array, raw_op, tensor, tensors, widen


class Selection(NamedTuple):
    selected_indices: Array
    valid_outputs: Array


class ScoredSelection(NamedTuple):
    selected_indices: Array
    selected_scores: Array
    valid_outputs: Array


class Detections(NamedTuple):
    nmsed_boxes: Array
    nmsed_scores: Array
    nmsed_classes: Array
    valid_detections: Array


def _overlap(first: Array, second: Array) -> float:
    a, b = (np.sort(box.reshape(2, 2), 0) for box in (first, second))
    shared = np.maximum(np.minimum(a[1], b[1]) - np.maximum(a[0], b[0]), 0).prod()
    return float(shared / ((a[1] - a[0]).prod() + (b[1] - b[0]).prod() - shared)) if shared > 0 else 0


def _greedy(boxes: Array, scores: Array, most: int, iou: Any, least: Any, sigma: Any = 0) -> dict[int, float]:
    """The score of each box that is kept, from the best."""
    left, kept = {i: float(score) for i, score in enumerate(scores)}, dict[int, float]()
    while len(kept) < most and (left := {i: score for i, score in left.items() if score > float(least)}):
        best = max(left, key=left.__getitem__)
        kept[best] = left.pop(best)
        for i in left:
            overlap = _overlap(widen(boxes[best]), widen(boxes[i]))
            if sigma > 0:
                left[i] *= math.exp(-(overlap**2) / 2 / float(sigma))
            elif overlap > float(iou):
                left[i] = -math.inf
    return kept


@raw_op
def NonMaxSuppressionV5(
    boxes: Any,
    scores: Any,
    max_output_size: Any,
    iou_threshold: Any,
    score_threshold: Any,
    soft_nms_sigma: Any,
    pad_to_max_output_size: bool = False,
) -> ScoredSelection:
    boxes, scores = tensors(boxes, scores)
    kept = _greedy(boxes, scores, int(max_output_size), iou_threshold, score_threshold, soft_nms_sigma)
    zeros = [0] * (int(max_output_size) - len(kept)) * pad_to_max_output_size
    indices, best = np.array([*kept, *zeros], np.int32), np.array([*kept.values(), *zeros], scores.dtype)
    return ScoredSelection(indices, best, np.array(len(kept), np.int32))


@raw_op
def NonMaxSuppressionV4(**arguments: Any) -> Selection:
    indices, _, count = NonMaxSuppressionV5(**arguments, soft_nms_sigma=0)
    return Selection(indices, count)


@raw_op
def CombinedNonMaxSuppression(
    boxes: Any,
    scores: Any,
    max_output_size_per_class: Any,
    max_total_size: Any,
    iou_threshold: Any,
    score_threshold: Any,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> Detections:
    boxes, scores = tensors(boxes, scores)
    (images, count, classes), per_class = scores.shape, int(max_output_size_per_class)
    boxes = np.broadcast_to(boxes, (images, count, classes, 4))
    most = min(int(max_total_size), per_class * classes) if pad_per_class else int(max_total_size)
    table, counts = np.zeros((images, most, 6), np.float32), np.zeros(images, np.int32)
    for image in range(images):
        rows = []
        for label in range(classes):
            own = boxes[image, :, label]
            kept = _greedy(own, scores[image, :, label], per_class, iou_threshold, score_threshold)
            rows += [[*(own[i].clip(0, 1) if clip_boxes else own[i]), score, label] for i, score in kept.items()]
        counts[image] = min(len(rows), most)
        table[image, : counts[image]] = np.reshape(sorted(rows, key=lambda row: -row[4])[:most], (-1, 6))
    return Detections(table[..., :4], table[..., 4], table[..., 5], counts)


def _places(start: Any, end: Any, size: int, count: int) -> list[Any]:
    """In float32, as TensorFlow has them, since a rounding decides whether the last one is inside."""
    if count == 1:
        return [(start + end) / 2 * (size - 1)]
    return [start * (size - 1) + i * ((end - start) * (size - 1) / (count - 1)) for i in range(count)]


@raw_op
def CropAndResize(
    image: Any, boxes: Any, box_ind: Any, crop_size: Any, method: str = "bilinear", extrapolation_value: float = 0
) -> Array:
    pixels, (rows, columns) = tensor(image).astype(np.float64), map(int, crop_size)
    _, height, width, depth = pixels.shape
    crops = np.full((len(boxes), rows, columns, depth), extrapolation_value, np.float32)

    def sample(values: Array, place: float) -> Any:
        if method == "nearest":
            return values[math.floor(place + 0.5)]
        return values[math.floor(place)] * (1 - place % 1) + values[math.ceil(place)] * (place % 1)

    for crop, (y1, x1, y2, x2), index in zip(crops, np.asarray(boxes, np.float32), box_ind, strict=True):
        for i, y in enumerate(_places(y1, y2, height, rows)):
            for j, x in enumerate(_places(x1, x2, width, columns)):
                if 0 <= y <= height - 1 and 0 <= x <= width - 1:
                    crop[i, j] = sample(sample(pixels[index], float(y)), float(x))
    return crops
