"""What detectors do with boxes, each of which is two opposite corners: y1, x1, y2, x2."""

from typing import Annotated, Literal, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, regions
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Size, every, same
from opkiln.dialects.stablehlo.tensor import Tensor, check_size
from opkiln.dialects.tensorflow.declare import Float32, KnownInt, KnownInts, Operand, op
from opkiln.dialects.tensorflow.ops.rules import FLOAT32, INT32, has_shape, require_within
from opkiln.dialects.tensorflow.ops.windows import require_rank
from opkiln.errors import UnsupportedError
from opkiln.signature import dtypes

_SCORES = dtypes("float32 float16")
Score = Annotated[Tensor, Operand(_SCORES)]
Threshold = Annotated[Tensor, Operand(_SCORES)]
Pixels = Annotated[Tensor, Operand(dtypes("float32 float64 float16 int8 int16 int32 int64 uint8 uint16"))]


class Selection(NamedTuple):
    selected_indices: Tensor
    valid_outputs: Tensor


class ScoredSelection(NamedTuple):
    selected_indices: Tensor
    selected_scores: Tensor
    valid_outputs: Tensor


class Detections(NamedTuple):
    nmsed_boxes: Tensor
    nmsed_scores: Tensor
    nmsed_classes: Tensor
    valid_detections: Tensor


class Kept(NamedTuple):
    """The boxes that each image keeps, from the best. The first three are [images, places], padded with zeros."""

    indices: Tensor
    classes: Tensor
    scores: Tensor
    counts: Tensor


class Suppression(NamedTuple):
    """Float32 scalars. With a positive sigma, an overlap lowers a score instead of removing the box."""

    iou_threshold: Tensor
    score_threshold: Tensor
    soft_nms_sigma: Tensor

    @classmethod
    def of(cls, iou_threshold: Tensor, score_threshold: Tensor, soft_nms_sigma: Tensor | None = None) -> "Suppression":
        sigma = hlo.constant(0, FLOAT32) if soft_nms_sigma is None else soft_nms_sigma
        require_rank(0, iou_threshold=iou_threshold, score_threshold=score_threshold, soft_nms_sigma=sigma)
        iou, score, sigma = (hlo.convert(x, FLOAT32) for x in (iou_threshold, score_threshold, sigma))
        require_all(hlo.compare(hlo.clip(iou, 0, 1), "EQ", iou), "iou_threshold must be from 0 to 1", iou)
        require_all(hlo.compare(sigma, "GE", 0), "soft_nms_sigma must not be negative", sigma)
        return cls(iou, score, sigma)

    def candidates(self, scores: Tensor) -> Tensor:
        """Minus infinity marks a box that can no longer be kept."""
        return hlo.select(hlo.compare(scores, "GT", self.score_threshold), scores, -np.inf)

    def applied(self, scores: Tensor, overlaps: Tensor) -> Tensor:
        hard = hlo.select(hlo.compare(overlaps, "GT", self.iou_threshold), -np.inf, scores)
        is_soft = hlo.compare(self.soft_nms_sigma, "GT", 0)
        if is_soft.array is not None and not is_soft.array:
            return hard
        soft = scores * hlo.unary("exponential", -0.5 / self.soft_nms_sigma * overlaps * overlaps)
        return hlo.select(is_soft, self.candidates(soft), hard)


def _overlaps(sides: list[Tensor], others: list[Tensor]) -> Tensor:
    """Intersection over union, of boxes given as top, left, bottom and right."""
    areas = [hlo.unfused((bottom - top) * (right - left)) for top, left, bottom, right in (sides, others)]
    height, width = (
        hlo.maximum(hlo.minimum(sides[i + 2], others[i + 2]) - hlo.maximum(sides[i], others[i]), 0) for i in (0, 1)
    )
    shared = hlo.unfused(height * width)
    return hlo.select(hlo.compare(shared, "GT", 0), shared / (areas[0] + areas[1] - shared), 0)


def _best(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The largest value of each row and its first place, as columns."""
    top = indexing.expand(hlo.reduce(rows, "maximum", (1,)), 1)
    places = hlo.select(hlo.compare(rows, "EQ", top), indexing.count(rows.shape[1]), np.iinfo(INT32).max)
    return top, indexing.expand(hlo.reduce(places, "minimum", (1,)), 1)


def suppress(boxes: Tensor, scores: Tensor, most: Size, most_per_class: int, rule: Suppression) -> Kept:
    """Greedy suppression within classes, of boxes [images, n, 1 or classes, 4] by scores [images, n, classes].

    Each step keeps the best box of any class and revises that class alone, so there are at most `most` steps.
    """
    # Open sizes are refused: IREE cannot compile this loop for an open batch, and an empty list has no best box.
    (images, count, classes), _ = scores.sizes, boxes.sizes
    blank = [hlo.full((images, most), 0, dtype) for dtype in (INT32, INT32, FLOAT32)]
    if 0 in (*scores.shape, most):
        return Kept._make([*blank, hlo.full((images,), 0, INT32)])
    y1, x1, y2, x2 = (hlo.transpose(indexing.pick(boxes, 3, i), (0, 2, 1)) for i in range(4))
    all_sides = [hlo.minimum(y1, y2), hlo.minimum(x1, x2), hlo.maximum(y1, y2), hlo.maximum(x1, x2)]

    def of_class(x: Tensor, label: Tensor) -> Tensor:
        return indexing.pick(x if x.shape[1] == 1 else indexing.take_along(x, label, 1, 1), 1, 0)

    def goes_on(state: list[Tensor]) -> list[Tensor]:
        step, leaders = state[0], state[2]
        is_any_left = hlo.compare(hlo.reduce(leaders, "maximum", (0, 1)), "GT", -np.inf)
        return [hlo.binary("and", hlo.compare(step, "LT", most), is_any_left)]

    def keep_one(state: list[Tensor]) -> list[Tensor]:
        step, remaining, leaders, taken, *kept = state
        score, label = _best(leaders)
        row, sides = of_class(remaining, label), [of_class(side, label) for side in all_sides]
        index, is_found = _best(row)[1], hlo.compare(score, "GT", -np.inf)
        is_class = hlo.binary("and", hlo.compare(indexing.count(classes), "EQ", label), is_found)
        taken += hlo.convert(is_class, INT32)
        row = rule.applied(row, _overlaps(sides, [indexing.take_along(side, index, 1, 1) for side in sides]))
        row = hlo.select(hlo.compare(indexing.count(count), "EQ", index), -np.inf, row)
        leaders = hlo.select(is_class, indexing.expand(hlo.reduce(row, "maximum", (1,)), 1), leaders)
        leaders = hlo.select(hlo.compare(taken, "LT", most_per_class), leaders, -np.inf)
        if classes == 1:
            remaining = indexing.expand(row, 1)
        else:
            places = hlo.concatenate([indexing.expand(indexing.count(images), 1), label], 1)
            remaining = indexing.scatter_rows(remaining, places, row, None)
        is_place = hlo.binary("and", hlo.compare(indexing.count(most), "EQ", step), is_found)
        kept = [hlo.select(is_place, new, old) for new, old in zip((index, label, score), kept, strict=True)]
        return [step + 1, remaining, leaders, taken, *kept]

    remaining = rule.candidates(hlo.transpose(scores, (0, 2, 1)))
    start = [remaining, hlo.reduce(remaining, "maximum", (2,)), hlo.full((images, classes), 0, INT32), *blank]
    _, _, _, taken, indices, labels, best = regions.loop([hlo.constant(0, INT32), *start], goes_on, keep_one)
    return Kept(indices, labels, best, hlo.total(taken, (1,)))


def _padded_selection(boxes: Tensor, scores: Tensor, most: int, rule: Suppression, is_padded: bool) -> ScoredSelection:
    require_rank(1, scores=scores)
    count = scores.shape[0]
    require(same(boxes.shape, (count, 4)), f"boxes must have 4 values for each of {count} scores, got {boxes}")
    require(most >= 0, f"max_output_size must not be negative, got {most}")
    if not is_padded:
        raise UnsupportedError("without pad_to_max_output_size, the result's size depends on the data")
    corners, values = hlo.convert(boxes, FLOAT32), hlo.convert(scores, FLOAT32)
    kept = suppress(hlo.reshape(corners, (1, count, 1, 4)), hlo.reshape(values, (1, count, 1)), most, most, rule)
    indices, _, best, found = (indexing.pick(x, 0, 0) for x in kept)
    return ScoredSelection(indices, hlo.convert(best, scores.dtype), found)


@op
def NonMaxSuppressionV4(
    boxes: Score,
    scores: Score,
    max_output_size: KnownInt,
    iou_threshold: Threshold,
    score_threshold: Threshold,
    pad_to_max_output_size: bool = False,
) -> Selection:
    """The best boxes that overlap no better one by much, and how many there are."""
    rule = Suppression.of(iou_threshold, score_threshold)
    indices, _, found = _padded_selection(boxes, scores, max_output_size, rule, pad_to_max_output_size)
    return Selection(indices, found)


@op
def NonMaxSuppressionV5(
    boxes: Score,
    scores: Score,
    max_output_size: KnownInt,
    iou_threshold: Score,
    score_threshold: Score,
    soft_nms_sigma: Score,
    pad_to_max_output_size: bool = False,
) -> ScoredSelection:
    """NonMaxSuppressionV4 with the scores, which overlaps lower if `soft_nms_sigma` is positive."""
    rule = Suppression.of(iou_threshold, score_threshold, soft_nms_sigma)
    return _padded_selection(boxes, scores, max_output_size, rule, pad_to_max_output_size)


@op
def CombinedNonMaxSuppression(
    boxes: Float32,
    scores: Float32,
    max_output_size_per_class: KnownInt,
    max_total_size: KnownInt,
    iou_threshold: Float32,
    score_threshold: Float32,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> Detections:
    """Non-max suppression within each class of each image, and then the best boxes of all classes."""
    require_rank(3, scores=scores)
    (images, count, classes), per_class, most = scores.shape, max_output_size_per_class, max_total_size
    require(
        has_shape(boxes, (images, count, 1, 4), (images, count, classes, 4)),
        f"boxes must have shape [{images}, {count}, 1 or {classes}, 4], got {boxes}",
    )
    require(min(per_class, most) >= 1, f"both maximum sizes must be positive, got {per_class} and {most}")
    most = min(most, per_class * scores.size(2)) if pad_per_class else most
    kept = suppress(boxes, scores, most, per_class, Suppression.of(iou_threshold, score_threshold))
    image = indexing.broadcast_to(indexing.expand(indexing.count(images), 1), kept.indices.shape)
    # Where the classes share their boxes, the gather clamps the class to 0.
    found = hlo.gather(boxes, (0, 1, 2), indexing.stack([image, kept.indices, kept.classes], 2))
    is_found = indexing.expand(hlo.compare(indexing.count(most), "LT", indexing.expand(kept.counts, 1)), 2)
    found = hlo.select(is_found, hlo.clip(found, 0, 1) if clip_boxes else found, 0)
    return Detections(found, kept.scores, hlo.convert(kept.classes, FLOAT32), kept.counts)


def _samples(start: Tensor, end: Tensor, size: Size, count: int) -> tuple[Tensor, Tensor]:
    """Where each box is sampled along one axis, and whether that is inside. The edge depends on every rounding."""
    last = indexing.extent(size - 1, FLOAT32)
    if count == 1:
        places = (start + end) * 0.5 * last
    else:
        step = (end - start) * last / (count - 1)
        places = hlo.unfused(start * last) + hlo.unfused(indexing.count(count, FLOAT32) * step)
    is_inside = hlo.binary("and", hlo.compare(places, "GE", 0), hlo.compare(places, "LE", last))
    return hlo.select(is_inside, places, 0), is_inside


@op
def CropAndResize(
    image: Pixels,
    boxes: Float32,
    box_ind: Annotated[Tensor, Operand((INT32,))],
    crop_size: KnownInts,
    method: Literal["bilinear", "nearest"] = "bilinear",
    extrapolation_value: float = 0,
) -> Tensor:
    """Each box of the image that `box_ind` names, resized. A box's corners are fractions of the image."""
    require_rank(4, image=image)
    require_rank(1, box_ind=box_ind)
    count = box_ind.shape[0]
    require(same(boxes.shape, (count, 4)), f"boxes must have 4 values for each of {count} indices, got {boxes}")
    require(
        len(crop_size) == 2 and min(crop_size) >= 1,
        f"crop_size must be a height and a width of at least 1, got {list(crop_size)}",
    )
    require(every(n >= 1 for n in image.shape[1:3]), f"cannot crop an image without pixels, got {image}")
    check_size((count, *crop_size, image.shape[3]), FLOAT32)
    require_within("box_ind", box_ind, image.shape[0])
    require_all(hlo.compare(hlo.unary("abs", boxes), "LT", np.inf), "boxes must be finite", boxes)
    y1, x1, y2, x2 = (hlo.slice(boxes, {1: range(i, i + 1)}) for i in range(4))
    y, is_row = (hlo.reshape(v, (count, crop_size[0], 1, 1)) for v in _samples(y1, y2, image.shape[1], crop_size[0]))
    x, is_column = (hlo.reshape(v, (count, 1, crop_size[1], 1)) for v in _samples(x1, x2, image.shape[2], crop_size[1]))

    def pixels(rounding_y: str, rounding_x: str) -> Tensor:
        places = [hlo.along(box_ind, 0, 4), hlo.unary(rounding_y, y), hlo.unary(rounding_x, x)]
        vectors = [indexing.broadcast_to(hlo.convert(v, INT32), (count, *crop_size, 1)) for v in places]
        return hlo.convert(hlo.gather(image, (0, 1, 2), hlo.concatenate(vectors, 3)), FLOAT32)

    def blend(low: Tensor, high: Tensor, place: Tensor) -> Tensor:
        return low + (high - low) * (place - hlo.unary("floor", place))

    if method == "nearest":
        crops = pixels("round_nearest_afz", "round_nearest_afz")
    else:
        top, bottom = (blend(pixels(side, "floor"), pixels(side, "ceil"), x) for side in ("floor", "ceil"))
        crops = blend(top, bottom, y)
    return hlo.select(hlo.binary("and", is_row, is_column), crops, extrapolation_value)
