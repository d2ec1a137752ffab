"""Ops that pick elements by their indices.

An index out of range is refused. Where an op is told to ignore it, it gives zeros.
"""

import functools
from typing import Annotated, Literal

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, scattering
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Shape, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import (
    Anything,
    Anythings,
    KnownInt,
    KnownSize,
    KnownValues,
    Operand,
    Values,
    op,
)
from opkiln.dialects.tensorflow.ops.rules import (
    BOOL,
    INT32,
    AnyIndex,
    Index,
    axis_of,
    require_least_rank,
    require_rows,
    require_within,
)
from opkiln.dialects.tensorflow.ops.windows import require_rank
from opkiln.signature import dtypes, format_shape

BadIndices = Literal["", "DEFAULT", "ERROR", "IGNORE"]


def wide_indices(indices: Tensor) -> Tensor:
    """In a dtype that holds any size."""
    return hlo.convert(indices, INT32) if indices.dtype.itemsize < 4 else indices


@op
def GatherV2(params: Anything, indices: AnyIndex, axis: KnownInt, batch_dims: int = 0) -> Tensor:
    """The slices at `indices` along an axis. The first `batch_dims` axes of both run together."""
    require_least_rank(1, params=params)
    axis, shared = axis_of(params, axis), batch_dims + indices.ndim * (batch_dims < 0)
    require(0 <= shared <= min(axis, indices.ndim), f"batch_dims {batch_dims} does not fit axis {axis} and {indices}")
    require(
        same(params.shape[:shared], indices.shape[:shared]),
        f"params and indices must agree on their first {shared} axes, got {params} and {indices}",
    )
    indices = wide_indices(indices)
    indices = hlo.conform(indices, params.shape[:shared] + indices.shape[shared:])
    require_within("indices", indices, params.shape[axis])
    if indices.array is not None and not indices.ndim:
        return indexing.pick(params, axis, int(indices.array))
    return indexing.take_along(params, indices, axis, shared)


@op
def Gather(params: Anything, indices: Index, validate_indices: bool = True) -> Tensor:
    """GatherV2 along the first axis."""
    return GatherV2(params, indices, 0)


def checked_vectors(x: Tensor, indices: Tensor, policy: str) -> Tensor:
    """Indices whose last axis holds vectors into the leading axes of `x`."""
    require(indices.size(-1) <= x.ndim, f"the index vectors of {indices} are longer than the rank of {x}")
    vectors = wide_indices(indices)
    for axis in range(vectors.size(-1)) if policy != "IGNORE" else ():
        require_within(f"indices along axis {axis}", indexing.pick(vectors, vectors.ndim - 1, axis), x.shape[axis])
    return vectors


def all_within(vectors: Tensor, sizes: Shape) -> Tensor:
    last = vectors.ndim - 1
    each = (indexing.is_within(indexing.pick(vectors, last, i), size) for i, size in enumerate(sizes))
    return functools.reduce(functools.partial(hlo.binary, "and"), each, hlo.full(vectors.shape[:-1], True, BOOL))


@op
def GatherNd(params: Anything, indices: AnyIndex, bad_indices_policy: BadIndices = "") -> Tensor:
    """The slices that the vectors along the last axis of `indices` name."""
    require_least_rank(1, params=params, indices=indices)
    vectors = checked_vectors(params, indices, bad_indices_policy)
    depth, picks = vectors.size(-1), vectors.shape[:-1]
    if not depth:
        return indexing.broadcast_to(params, picks + params.shape)
    # TensorFlow refuses this whatever the policy.
    require(0 in picks or 0 not in params.shape[:depth], f"cannot index {params}, which is empty")
    picked = hlo.gather(params, tuple(range(depth)), vectors)
    if bad_indices_policy != "IGNORE":
        return picked
    exists = hlo.reshape(all_within(vectors, params.shape[:depth]), picks + (1,) * (params.ndim - depth))
    return indexing.zero_unless(exists, picked)


@op
def OneHot(
    indices: Annotated[Tensor, Operand(dtypes("int32 int64 int8 uint8"))],
    depth: KnownSize,
    on_value: Anything,
    off_value: Anything,
    axis: int = -1,
) -> Tensor:
    """A new axis of size `depth`, with `on_value` at each index and `off_value` elsewhere."""
    require_rank(0, on_value=on_value, off_value=off_value)
    require(depth >= 0, f"depth must not be negative, got {depth}")
    require(-1 <= axis <= indices.ndim, f"axis must be from -1 to {indices.ndim}, got {axis}")
    axis, indices = axis % (indices.ndim + 1), wide_indices(indices)
    places = hlo.along(indexing.count(depth, indices.dtype), axis, indices.ndim + 1)
    return hlo.select(hlo.compare(indexing.expand(indices, axis), "EQ", places), on_value, off_value)


@op
def ReverseSequence(input: Anything, seq_lengths: Index, seq_dim: int, batch_dim: int = 0) -> Tensor:
    """For each entry along `batch_dim`, reverse so many leading elements along `seq_dim`."""
    require(
        seq_dim != batch_dim and all(0 <= axis < input.ndim for axis in (seq_dim, batch_dim)),
        f"seq_dim and batch_dim must be two axes of {input}, got {seq_dim} and {batch_dim}",
    )
    require(
        same(seq_lengths.shape, (input.shape[batch_dim],)),
        f"seq_lengths must have a length for each of {input.shape[batch_dim]} sequences, got {seq_lengths}",
    )
    require_within("seq_lengths", seq_lengths, input.shape[seq_dim] + 1)
    order = [batch_dim, seq_dim, *(axis for axis in range(input.ndim) if axis not in (batch_dim, seq_dim))]
    places, lengths = indexing.count(input.shape[seq_dim], seq_lengths.dtype), indexing.expand(seq_lengths, 1)
    sources = hlo.select(hlo.compare(places, "LT", lengths), lengths - 1 - places, places)
    picked = indexing.take_along(hlo.transpose(input, order), sources, 1, 1)
    return hlo.transpose(picked, [order.index(axis) for axis in range(input.ndim)])


@op
def InvertPermutation(x: Index) -> Tensor:
    """The place of each number in x."""
    require_rank(1, x=x)
    places = indexing.count(x.shape[0], x.dtype)
    require_within("x", x, x.shape[0])
    blank, rows = hlo.full((x.shape[0], 1), 0, x.dtype), hlo.clip(x, 0, x.shape[0] - 1)
    inverse = scattering.into_rows(blank, indexing.expand(rows, 1), indexing.expand(places, 1), None)
    inverse = hlo.reshape(inverse, x.shape)
    is_only = hlo.compare(indexing.take_along(inverse, rows, 0, 0), "EQ", places)
    require_all(is_only, "x must not hold a number twice", x)
    return inverse


@op
def DynamicStitch(indices: Annotated[list[Values], KnownValues((), dtypes=(INT32,))], data: Anythings) -> Tensor:
    """Row `indices[m][i]` of the result is `data[m][i]`. Later ones win, and rows that none names are zeros."""
    require(len(indices) == len(data), f"indices and data must be equally long, got {len(indices)} and {len(data)}")
    row, parts = data[0].shape[len(indices[0].shape) :], []
    for part, x in zip(indices, data, strict=True):
        require(same(x.shape, part.shape + row), f"data {x} must have shape {format_shape(part.shape + row)}")
        parts.append(hlo.reshape(x, (len(part.flat), *row)))
    targets = [target for part in indices for target in part.flat]
    require(min(targets, default=0) >= 0, f"indices must not be negative, got {min(targets, default=0)}")
    require_rows("indices", count := max(targets, default=-1) + 1)
    sources = np.full(count, len(targets))
    sources[targets] = np.arange(len(targets))
    blank = [hlo.full((1, *row), 0, data[0].dtype)] * (len(set(targets)) < count)
    return hlo.take(hlo.concatenate(parts + blank, 0), sources, 0)
