"""Ops that pick or place elements by their indices, one at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opkiln.conformance.reference.values import Array, limits, raw_op, tensor, tensors, widen


@raw_op
def GatherV2(params: Any, indices: Any, axis: Any, batch_dims: int = 0) -> Array:
    x, picks = tensor(params), np.array(indices, int)
    axis, shared = int(axis) % x.ndim, batch_dims if batch_dims >= 0 else batch_dims + picks.ndim
    result = np.empty(x.shape[:axis] + picks.shape[shared:] + x.shape[axis + 1 :], x.dtype)
    for entry in np.ndindex(x.shape[:shared]):
        result[entry] = np.take(x[entry], picks[entry], axis - shared)
    return result


@raw_op
def Gather(params: Any, indices: Any, validate_indices: bool = True) -> Array:
    return GatherV2(params=params, indices=indices, axis=0)


def _vectors(indices: Array, x: Array) -> Iterator[tuple[Any, Any]]:
    """The place of each index vector that lies within x, and the vector."""
    for place in np.ndindex(indices.shape[:-1]):
        if all(0 <= i < size for i, size in zip(indices[place], x.shape, strict=False)):
            yield place, tuple(indices[place])


@raw_op
def GatherNd(params: Any, indices: Any, bad_indices_policy: str = "") -> Array:
    x, picks = tensor(params), np.array(indices, int)
    result = np.zeros(picks.shape[:-1] + x.shape[picks.shape[-1] :], x.dtype)
    for place, vector in _vectors(picks, x):
        result[place] = x[vector]
    return result


@raw_op
def OneHot(indices: Any, depth: Any, on_value: Any, off_value: Any, axis: int = -1) -> Array:
    return np.moveaxis(np.where(np.equal.outer(indices, np.arange(depth)), *tensors(on_value, off_value)), -1, axis)


@raw_op
def ReverseSequence(input: Any, seq_lengths: Any, seq_dim: int, batch_dim: int = 0) -> Array:
    result = tensor(input).copy()
    for sequence, length in zip(np.moveaxis(result, (batch_dim, seq_dim), (0, 1)), seq_lengths, strict=True):
        sequence[:length] = sequence[:length][::-1]
    return result


@raw_op
def InvertPermutation(x: Any) -> Array:
    return np.argsort(x).astype(tensor(x).dtype)


@raw_op
def DynamicStitch(indices: Any, data: Any) -> Array:
    parts, count = tensors(*data), max(np.max(part, initial=-1) for part in indices) + 1
    result = np.zeros((int(count), *parts[0].shape[np.ndim(indices[0]) :]), parts[0].dtype)
    for rows, part in zip(indices, parts, strict=True):
        for place, row in np.ndenumerate(rows):
            result[row] = part[place]
    return result


def _scattered(x: Array, indices: Array, updates: Array, combine: Callable[..., Any]) -> Array:
    result, updates = (a.copy() if a.dtype.kind in "biu" else widen(a) for a in (x, updates))
    for place, vector in _vectors(indices, x):
        result[vector] = combine(result[vector], updates[place])
    return result.astype(x.dtype)


def _tensor_scatter(combine: Callable[..., Any]) -> Callable[..., Array]:
    @raw_op
    def call(tensor: Any, indices: Any, updates: Any, bad_indices_policy: str = "") -> Array:
        (x, new), vectors = tensors(tensor, updates), np.array(indices, int)
        return _scattered(x, vectors[:, None] if vectors.ndim == 1 else vectors, new, combine)

    return call


TensorScatterUpdate = _tensor_scatter(lambda old, new: new)
TensorScatterAdd = _tensor_scatter(np.add)
TensorScatterSub = _tensor_scatter(np.subtract)
TensorScatterMax = _tensor_scatter(np.maximum)
TensorScatterMin = _tensor_scatter(np.minimum)


@raw_op
def ScatterNd(indices: Any, updates: Any, shape: Any, bad_indices_policy: str = "") -> Array:
    return TensorScatterAdd(tensor=np.zeros(shape, tensor(updates).dtype), indices=indices, updates=updates)


def _unsorted(combine: Callable[..., Any], start: Callable[[Any], Any]) -> Callable[..., Array]:
    @raw_op
    def call(data: Any, segment_ids: Any, num_segments: Any) -> Array:
        x, ids = tensor(data), np.array(segment_ids, int)
        blank = np.full((int(num_segments), *x.shape[ids.ndim :]), start(x.dtype), x.dtype)
        return _scattered(blank, ids[..., None], x, combine)

    return call


UnsortedSegmentSum = _unsorted(np.add, lambda dtype: 0)
UnsortedSegmentProd = _unsorted(np.multiply, lambda dtype: 1)
UnsortedSegmentMax = _unsorted(np.maximum, lambda dtype: limits(dtype).min)
UnsortedSegmentMin = _unsorted(np.minimum, lambda dtype: limits(dtype).max)


def _sorted(combine: Callable[..., Any], empty: int = 0) -> Callable[..., Array]:
    @raw_op
    def call(data: Any, segment_ids: Any) -> Array:
        x, ids = tensor(data), np.array(segment_ids, int)
        result = np.full((ids.max(initial=-1) + 1, *x.shape[1:]), empty, x.dtype)
        for i in set(ids):
            result[i] = np.asarray(combine((x if x.dtype.kind in "iu" else widen(x))[ids == i], axis=0)).astype(x.dtype)
        return result

    return call


SegmentSum = _sorted(np.sum)
SegmentMean = _sorted(np.mean)
SegmentProd = _sorted(np.prod, empty=1)
SegmentMax = _sorted(np.max)
SegmentMin = _sorted(np.min)


def _band(rows: int, columns: int, k: Any, align: str) -> tuple[tuple[int, int], list[tuple[Any, Any]]]:
    """The shape of some diagonals when packed, and for each element its place there and in the matrix."""
    numbers = range(int(np.max(k)), int(np.min(k)) - 1, -1)
    diagonals = [[(i, i + d) for i in range(rows) if 0 <= i + d < columns] for d in numbers]
    longest, places = max(map(len, diagonals)), []
    for row, (d, cells) in enumerate(zip(numbers, diagonals, strict=True)):
        start = longest - len(cells) if align.split("_")[d < 0] == "RIGHT" else 0
        places += [((..., row, start + i), (..., *cell)) for i, cell in enumerate(cells)]
    return (len(numbers), longest), places


@raw_op
def MatrixDiagPartV3(input: Any, k: Any, padding_value: Any, align: str = "RIGHT_LEFT") -> Array:
    x, padding_value = tensors(input, padding_value)
    shape, places = _band(x.shape[-2], x.shape[-1], k, align)
    result = np.full(x.shape[:-2] + shape, padding_value)
    for packed, cell in places:
        result[packed] = x[cell]
    return result if np.ptp(k) else result[..., 0, :]


@raw_op
def MatrixSetDiagV3(input: Any, diagonal: Any, k: Any, align: str = "RIGHT_LEFT") -> Array:
    x, diagonals = tensors(input, diagonal)
    result = x.copy()
    for packed, cell in _band(x.shape[-2], x.shape[-1], k, align)[1]:
        result[cell] = (diagonals if np.ptp(k) else diagonals[..., None, :])[packed]
    return result


@raw_op
def MatrixDiagV3(
    diagonal: Any, k: Any, num_rows: Any, num_cols: Any, padding_value: Any, align: str = "RIGHT_LEFT"
) -> Array:
    x, padding_value = tensors(diagonal, padding_value)
    least = np.array([x.shape[-1] + max(0, -np.max(k)), x.shape[-1] + max(0, np.min(k))])
    sizes = np.maximum([num_rows, num_cols], least.max() if num_rows == num_cols == -1 else least)
    blank = np.full((*x.shape[: -2 if np.ptp(k) else -1], *sizes), padding_value)
    return MatrixSetDiagV3(input=blank, diagonal=x, k=k, align=align)


def _with(function: Callable[..., Array], **fixed: Any) -> Callable[..., Array]:
    return raw_op(lambda **arguments: function(**arguments, **fixed))


MatrixDiagV2 = _with(MatrixDiagV3, align="LEFT_LEFT")
MatrixDiagPartV2 = _with(MatrixDiagPartV3, align="LEFT_LEFT")
MatrixSetDiagV2 = _with(MatrixSetDiagV3, align="LEFT_LEFT")
MatrixDiag = _with(MatrixDiagV3, k=0, num_rows=-1, num_cols=-1, padding_value=0)
MatrixDiagPart = _with(MatrixDiagPartV3, k=0, padding_value=0)
MatrixSetDiag = _with(MatrixSetDiagV3, k=0)


@raw_op
def Diag(diagonal: Any) -> Array:
    x = tensor(diagonal)
    return np.diagflat(x).reshape(x.shape + x.shape)


@raw_op
def DiagPart(input: Any) -> Array:
    x = tensor(input)
    return np.asarray(x[tuple(np.indices(x.shape[: x.ndim // 2])) * 2])


@raw_op
def MatrixBandPart(input: Any, num_lower: Any, num_upper: Any) -> Array:
    x = tensor(input)
    x = np.triu(x, -int(num_lower)) if num_lower >= 0 else x
    return np.tril(x, int(num_upper)) if num_upper >= 0 else x
