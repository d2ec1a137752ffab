"""Ops on scores for classes, which lie along the last axis."""

import math
from typing import NamedTuple

from opkiln.dialects import hlo, indexing
from opkiln.dialects.declare import Float, op
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops.reductions import reduce
from opkiln.dialects.ops.rules import Index, require_least_rank, require_within, widened
from opkiln.dialects.ops.windows import require_rank, sum_dtype
from opkiln.errors import require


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


@op
@widened
def Softmax(logits: Float) -> Tensor:
    """Exponentials that sum to 1 along the last axis."""
    _, powers, total = _softmax_parts(logits)
    return powers / total


@op
@widened
def LogSoftmax(logits: Float) -> Tensor:
    """The logarithm of Softmax."""
    shifted, _, total = _softmax_parts(logits)
    return shifted - hlo.unary("log", total)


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
    require(classes.shape == scores.shape[:1], f"{name} must have a class for each row of {scores}, got {classes}")


def _is_chosen(scores: Tensor, classes: Tensor) -> Tensor:
    return hlo.compare(indexing.count(scores.shape[1], classes.dtype), "EQ", indexing.expand(classes, 1))


@op
def SparseSoftmaxCrossEntropyWithLogits(features: Float, labels: Index) -> CrossEntropy:
    """Each row's loss against one class, and the gradient of that loss."""
    require_rank(2, features=features)
    _require_a_class_for_each_row(features, "labels", labels)
    require(features.shape[1] != 0, f"there must be at least one class, got features {features}")
    require_within("labels", labels, features.shape[1:])
    shifted, powers, total = _softmax_parts(hlo.convert(features, sum_dtype(features.dtype)))
    chosen = _is_chosen(features, labels)
    loss = hlo.total(hlo.select(chosen, hlo.unary("log", total) - shifted, 0), (1,))
    backprop = powers / total - hlo.convert(chosen, total.dtype)
    # A label out of range cannot be refused at run time. It gives NaN, as on TensorFlow's GPU.
    exists = indexing.is_within(labels, features.shape[1])
    loss, backprop = hlo.select(exists, loss, math.nan), hlo.select(indexing.expand(exists, 1), backprop, math.nan)
    return CrossEntropy(hlo.convert(loss, features.dtype), hlo.convert(backprop, features.dtype))
