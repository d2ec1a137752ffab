"""Ops on scores for classes, which lie along the last axis."""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, Float32, KnownSize, Operand, op
from opkiln.dialects.tensorflow.ops.reductions import reduce
from opkiln.dialects.tensorflow.ops.rules import (
    FLOAT32,
    INT32,
    Index,
    Real,
    require_dtype,
    require_least_rank,
    require_within,
    widened,
)
from opkiln.dialects.tensorflow.ops.windows import require_rank
from opkiln.signature import FLOATS, DType, as_array, dtypes, sum_dtype


class Top(NamedTuple):
    values: Tensor
    indices: Tensor


class CrossEntropy(NamedTuple):
    loss: Tensor
    backprop: Tensor


def _softmax_parts(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits less their largest, the exponentials of those, and the sum of these."""
    require_least_rank(1, logits=logits)
    last = (logits.ndim - 1,)
    shifted = logits - reduce(logits, "maximum", last, keep_dims=True)
    powers = hlo.unary("exponential", shifted)
    return shifted, powers, reduce(powers, "add", last, keep_dims=True)


def _along_last(formula: Callable[[Tensor, Tensor, Tensor], Tensor], logits: Tensor) -> Tensor:
    emit = widened(lambda x: formula(*_softmax_parts(x)))
    return emit(logits)


@op
def Softmax(logits: Float) -> Tensor:
    """Exponentials that sum to 1 along the last axis."""
    return _along_last(lambda _, powers, total: powers / total, logits)


@op
def LogSoftmax(logits: Float) -> Tensor:
    """The logarithm of Softmax."""
    return _along_last(lambda shifted, _, total: shifted - hlo.unary("log", total), logits)


@op
def SoftmaxCrossEntropyWithLogits(features: Float, labels: Float) -> CrossEntropy:
    """Each row's loss against a distribution, and the gradient of that loss."""
    shape, wide = hlo.broadcast_shape(features.shape, labels.shape), sum_dtype(features.dtype)
    require(len(shape) == 2, f"features and labels must broadcast to rank 2, got {features} and {labels}")
    shifted, powers, total = _softmax_parts(indexing.broadcast_to(hlo.convert(features, wide), shape))
    labels = hlo.convert(labels, wide)
    loss = hlo.total(labels * (hlo.unary("log", total) - shifted), (1,))
    return CrossEntropy(hlo.convert(loss, features.dtype), hlo.convert(powers / total - labels, features.dtype))


def _require_a_class_for_each_row(scores: Tensor, name: str, classes: Tensor) -> None:
    require(same(classes.shape, scores.shape[:1]), f"{name} must have a class for each row of {scores}, got {classes}")


def _is_chosen(scores: Tensor, classes: Tensor) -> Tensor:
    return hlo.compare(indexing.count(scores.shape[1], classes.dtype), "EQ", indexing.expand(classes, 1))


@op
def SparseSoftmaxCrossEntropyWithLogits(features: Float, labels: Index) -> CrossEntropy:
    """Each row's loss against one class, and the gradient of that loss."""
    require_rank(2, features=features)
    _require_a_class_for_each_row(features, "labels", labels)
    require(features.shape[1] >= 1, f"there must be at least one class, got features {features}")
    require_within("labels", labels, features.shape[1])
    shifted, powers, total = _softmax_parts(hlo.convert(features, sum_dtype(features.dtype)))
    chosen = _is_chosen(features, labels)
    loss = hlo.total(hlo.select(chosen, hlo.unary("log", total) - shifted, 0), (1,))
    backprop = powers / total - hlo.convert(chosen, total.dtype)
    return CrossEntropy(hlo.convert(loss, features.dtype), hlo.convert(backprop, features.dtype))


def _keys(x: Tensor) -> Tensor:
    """Integers in the same order. Both zeros are equal, and a NaN is larger than any number."""
    if x.dtype not in FLOATS:
        return x
    x = hlo.convert(x, sum_dtype(x.dtype))
    magnitude = hlo.bitcast(hlo.unary("abs", x), np.dtype(f"i{x.dtype.itemsize}"))
    return hlo.select(hlo.compare(x, "LT", 0), -magnitude, magnitude)


@op
def TopKV2(input: Real, k: KnownSize, sorted: bool = True, index_type: DType = INT32) -> Top:
    """The k largest values along the last axis, from the largest, and their indices. Ties keep their order."""
    require_least_rank(1, input=input)
    require_dtype("index_type", index_type, dtypes("int32 int64 int16"))
    require((k >= 0) * (k <= input.shape[-1]), f"k must be from 0 to the last size of {input}, got {k}")
    indices = indexing.top_k(_keys(input), k)
    return Top(indexing.take_along(input, indices, input.ndim - 1, input.ndim - 1), hlo.convert(indices, index_type))


@op
def TopK(input: Real, k: int, sorted: bool = True) -> Top:
    """TopKV2, with k as an attribute."""
    return TopKV2(input, k)


@op
def NthElement(input: Real, n: KnownSize, reverse: bool = False) -> Tensor:
    """The value that sorting the last axis would put at place n."""
    require_least_rank(1, input=input)
    require((n >= 0) * (n < input.shape[-1]), f"n must be an index into the last axis of {input}, got {n}")
    larger = n if reverse else input.shape[-1] - 1 - n
    return indexing.pick(TopKV2(input, larger + 1).values, input.ndim - 1, larger)


@op
def InTopKV2(predictions: Float32, targets: Index, k: Index) -> Tensor:
    """Whether fewer than k classes score above each row's target. False for a row that is not finite."""
    require_rank(2, predictions=predictions)
    require_rank(0, k=k)
    _require_a_class_for_each_row(predictions, "targets", targets)
    score = reduce(hlo.select(_is_chosen(predictions, targets), predictions, -math.inf), "maximum", (1,), True)
    better = hlo.total(hlo.convert(hlo.compare(predictions, "GT", score), k.dtype), (1,))
    is_finite = hlo.reduce(hlo.compare(hlo.unary("abs", predictions), "LT", math.inf), "and", (1,))
    counts = hlo.binary("and", is_finite, indexing.is_within(targets, predictions.shape[1]))
    return hlo.binary("and", counts, hlo.compare(better, "LT", k))


@op
def InTopK(predictions: Float32, targets: Index, k: int) -> Tensor:
    """InTopKV2, with k as an attribute."""
    return InTopKV2(predictions, targets, hlo.constant(as_array(k, targets.dtype)))


@op
def Bucketize(
    input: Annotated[Tensor, Operand(dtypes("float32 float64 int32 int64"))], boundaries: tuple[float, ...]
) -> Tensor:
    """How many of the boundaries each value reaches."""
    require(list(boundaries) == sorted(boundaries), f"boundaries must be in order, got {list(boundaries)}")
    x = hlo.convert(input, input.dtype if input.dtype in FLOATS else FLOAT32)
    below = hlo.compare(indexing.expand(x, x.ndim), "LT", hlo.constant(np.array(boundaries, FLOAT32), x.dtype))
    return len(boundaries) - hlo.total(hlo.convert(below, INT32), (x.ndim,))
