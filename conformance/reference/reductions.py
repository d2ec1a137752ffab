"""Ops that combine, rank or multiply many elements."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkiln.conformance.reference.values import Array, dtype_named, raw_op, tensor, tensors, widen


class CrossEntropy(NamedTuple):
    loss: Array
    backprop: Array


class Top(NamedTuple):
    values: Array
    indices: Array


def _reduction(combine: Callable[..., Any]) -> Callable[..., Array]:
    @raw_op
    def call(input: Any, axis: Any, keep_dims: bool = False) -> Array:
        x, axes = tensor(input), tuple(int(i) for i in np.ravel(axis))
        return np.asarray(combine(x, axis=axes, keepdims=keep_dims)).astype(x.dtype)

    return call


def _ordered(x: Array) -> Array:
    return x if x.dtype.kind in "biu" else widen(x)


def _limits(x: Array) -> tuple[Any, Any]:
    return (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else (-np.inf, np.inf)


def _mean(x: Array, axis: tuple[int, ...], keepdims: bool) -> Any:
    count = int(np.prod([x.shape[i] for i in axis]))
    total = (x.astype(np.uint64) if x.dtype.kind == "u" else widen(x)).sum(axis, keepdims=keepdims)
    if x.dtype.kind in "iu":
        return (total - np.fmod(total, max(count, 1))) // max(count, 1)
    return total / count


Sum = _reduction(lambda x, **where: widen(x).sum(**where))
Prod = _reduction(lambda x, **where: widen(x).prod(**where))
Max = _reduction(lambda x, **where: _ordered(x).max(initial=_limits(x)[0], **where))
Min = _reduction(lambda x, **where: _ordered(x).min(initial=_limits(x)[1], **where))
All = _reduction(np.all)
Mean = _reduction(_mean)
EuclideanNorm = _reduction(lambda x, **where: np.sqrt((widen(x) ** 2).sum(**where)))


@raw_op
def L2Loss(t: Any) -> Array:
    return np.asarray((widen(tensor(t)) ** 2).sum() / 2).astype(tensor(t).dtype)


@raw_op
def AddN(inputs: Any) -> Array:
    return Sum(input=np.stack(tensors(*inputs)), axis=0)


@raw_op
def AccumulateNV2(inputs: Any, shape: Any = None) -> Array:
    return AddN(inputs=inputs)


@raw_op
def BiasAddGrad(out_backprop: Any, data_format: str = "NHWC") -> Array:
    x = np.moveaxis(tensor(out_backprop), 1 if data_format == "NCHW" else -1, 0)
    return Sum(input=x, axis=range(1, x.ndim))


@raw_op
def ArgMax(input: Any, dimension: Any, output_type: Any = "int64") -> Array:
    x = _ordered(tensor(input))
    return np.asarray((np.fmax(x, -np.inf) if x.dtype.kind == "f" else x).argmax(dimension), dtype_named(output_type))


@raw_op
def ArgMin(input: Any, dimension: Any, output_type: Any = "int64") -> Array:
    x = _ordered(tensor(input))
    return np.asarray((np.fmin(x, np.inf) if x.dtype.kind == "f" else x).argmin(dimension), dtype_named(output_type))


def _running(ufunc: Any) -> Callable[..., Array]:
    @raw_op
    def call(x: Any, axis: Any, exclusive: bool = False, reverse: bool = False) -> Array:
        order = slice(None, None, -1 if reverse else 1)
        rows = np.moveaxis(widen(tensor(x)), int(axis), 0)[order]
        totals = ufunc.accumulate(rows)
        if exclusive:
            totals = np.roll(totals, 1, 0)
            totals[:1] = ufunc.identity
        return np.asarray(np.moveaxis(totals[order], 0, int(axis))).astype(tensor(x).dtype)

    return call


Cumsum = _running(np.add)
Cumprod = _running(np.multiply)


def _log_softmax(logits: Any) -> Array:
    x = widen(tensor(logits))
    x = x - x.max(-1, keepdims=True, initial=-np.inf)
    return np.asarray(x - np.log(np.exp(x).sum(-1, keepdims=True)))


@raw_op
def Softmax(logits: Any) -> Array:
    return np.asarray(np.exp(_log_softmax(logits))).astype(tensor(logits).dtype)


@raw_op
def LogSoftmax(logits: Any) -> Array:
    return _log_softmax(logits).astype(tensor(logits).dtype)


@raw_op
def SoftmaxCrossEntropyWithLogits(features: Any, labels: Any) -> CrossEntropy:
    x, wanted = np.broadcast_arrays(*tensors(features, labels))
    logs = _log_softmax(x)
    return CrossEntropy((-logs * widen(wanted)).sum(1).astype(x.dtype), (np.exp(logs) - widen(wanted)).astype(x.dtype))


@raw_op
def SparseSoftmaxCrossEntropyWithLogits(features: Any, labels: Any) -> CrossEntropy:
    logs, dtype = _log_softmax(features), tensor(features).dtype
    loss = -logs[np.arange(len(logs)), labels]
    return CrossEntropy(loss.astype(dtype), (np.exp(logs) - np.eye(logs.shape[1])[labels]).astype(dtype))


@raw_op
def TopKV2(input: Any, k: Any, sorted: bool = True, index_type: Any = "int32") -> Top:
    x = tensor(input)
    # Sorting the reversed row upward, and reversing that, keeps ties in order.
    order = x.shape[-1] - 1 - np.argsort(_ordered(x)[..., ::-1], kind="stable")[..., ::-1][..., : int(k)]
    return Top(np.take_along_axis(x, order, -1), order.astype(dtype_named(index_type)))


@raw_op
def TopK(input: Any, k: int, sorted: bool = True) -> Top:
    return TopKV2(input=input, k=k)


@raw_op
def NthElement(input: Any, n: Any, reverse: bool = False) -> Array:
    x = tensor(input)
    return np.sort(_ordered(x))[..., -1 - int(n) if reverse else int(n)].astype(x.dtype)


@raw_op
def InTopKV2(predictions: Any, targets: Any, k: Any) -> Array:
    rows = zip(tensor(predictions), targets, strict=True)
    return np.array(
        [0 <= i < len(row) and np.isfinite(row).all() and (row > row[i]).sum() < k for row, i in rows], bool
    )


InTopK = InTopKV2


@raw_op
def Bucketize(input: Any, boundaries: Any) -> Array:
    x = tensor(input)
    x = x if x.dtype.kind == "f" else x.astype(np.float32)
    return np.asarray(np.searchsorted(np.float32(boundaries), x, "right"), np.int32)


@raw_op
def BatchMatMulV3(
    x: Any, y: Any, Tout: Any, adj_x: bool = False, adj_y: bool = False, grad_x: bool = False, grad_y: bool = False
) -> Array:
    a, b = (widen(tensor(m)).conj().mT if adjoint else widen(tensor(m)) for m, adjoint in ((x, adj_x), (y, adj_y)))
    return np.asarray(a @ b).astype(dtype_named(Tout))


@raw_op
def BatchMatMulV2(x: Any, y: Any, **flags: bool) -> Array:
    x, y = tensors(x, y)
    return BatchMatMulV3(x=x, y=y, Tout=x.dtype, **flags)


BatchMatMul = BatchMatMulV2


@raw_op
def Einsum(inputs: Any, equation: str) -> Array:
    xs = tensors(*inputs)
    return np.asarray(np.einsum(equation, *map(widen, xs))).astype(xs[0].dtype)


@raw_op
def Cross(a: Any, b: Any) -> Array:
    a, b = tensors(a, b)
    return np.cross(widen(a), widen(b)).astype(a.dtype)


# Last, since above `Any` is a type.
globals()["Any"] = _reduction(np.any)
