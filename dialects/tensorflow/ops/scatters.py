"""Ops that place or combine elements by their indices. One out of range is refused, or passed over if told."""

import math
from typing import Any

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, scattering
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Size, equal, product, proves, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import (
    Anything,
    Float,
    KnownInts,
    KnownShape,
    KnownSize,
    Number,
    alias,
    op,
)
from opkiln.dialects.tensorflow.ops.gathers import BadIndices, all_within, checked_vectors, wide_indices
from opkiln.dialects.tensorflow.ops.rules import (
    INT32,
    INT64,
    AnyIndex,
    Real,
    float_limits,
    require_least_rank,
    require_rows,
    require_sizes,
)
from opkiln.signature import Array, format_shape, sum_dtype


def _scatter(x: Tensor, vectors: Tensor, updates: Tensor, combiner: str | None) -> Tensor:
    """Each index vector names a slice of `x`."""
    depth, wide = vectors.size(-1), sum_dtype(x.dtype) if combiner else x.dtype
    rows, width, count = map(product, (x.shape[:depth], x.shape[depth:], vectors.shape[:-1]))
    if proves(rows > np.iinfo(INT32).max):
        vectors = hlo.convert(vectors, INT64)
    else:
        require(rows <= np.iinfo(INT32).max, f"cannot scatter into {rows} places; the limit is 2**31 - 1")
    vectors = hlo.reshape(vectors, (count, depth))
    steps = hlo.of_sizes([product(x.shape[axis + 1 : depth]) for axis in range(depth)], vectors.dtype)
    numbers = hlo.select(all_within(vectors, x.shape[:depth]), hlo.total(vectors * steps, (1,)), rows)
    matrix, updates = (hlo.reshape(hlo.convert(y, wide), (n, width)) for y, n in ((x, rows), (updates, count)))
    result = scattering.into_rows(matrix, indexing.expand(numbers, 1), updates, combiner)
    return hlo.convert(hlo.reshape(result, x.shape), x.dtype)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, combiner: str | None, policy: str) -> Tensor:
    require_least_rank(1, tensor=x, indices=indices, updates=updates)
    vectors = checked_vectors(x, indexing.expand(indices, 1) if indices.ndim == 1 else indices, policy)
    shape = (*vectors.shape[:-1], *x.shape[vectors.size(-1) :])
    require(same(updates.shape, shape), f"updates must have shape {format_shape(shape)}, got {updates}")
    return _scatter(x, vectors, updates, combiner)


@op
def ScatterNd(indices: AnyIndex, updates: Number, shape: KnownShape, bad_indices_policy: BadIndices = "") -> Tensor:
    """Zeros, with the updates added at the index vectors."""
    require_sizes("shape", shape)
    return _scatter_nd(hlo.full(shape, 0, updates.dtype), indices, updates, "add", bad_indices_policy)


def _tensor_scatter(name: str, combiner: str | None, operand: Any, doc: str) -> None:
    def emit(tensor: operand, indices: AnyIndex, updates: operand, bad_indices_policy: BadIndices = "") -> Tensor:
        return _scatter_nd(tensor, indices, updates, combiner, bad_indices_policy)

    alias(f"TensorScatter{name}", emit, doc)


_tensor_scatter("Update", None, Anything, "A copy, with the slices at the index vectors replaced.")
_tensor_scatter("Add", "add", Number, "A copy, with the updates added at the index vectors.")
_tensor_scatter("Sub", "subtract", Number, "A copy, with the updates subtracted at the index vectors.")
_tensor_scatter("Max", "maximum", Real, "A copy, raised to the updates at the index vectors.")
_tensor_scatter("Min", "minimum", Real, "A copy, lowered to the updates at the index vectors.")


def _segments(data: Tensor, ids: Tensor, count: Size, combiner: str, start: Any) -> Tensor:
    blank = hlo.full((count, *data.shape[ids.ndim :]), start, data.dtype)
    return _scatter(blank, indexing.expand(wide_indices(ids), ids.ndim), data, combiner)


def _segment_ops(name: str, combiner: str, operand: Any, what: str) -> None:
    def unsorted(data: operand, segment_ids: AnyIndex, num_segments: KnownSize) -> Tensor:
        require(num_segments >= 0, f"num_segments must not be negative, got {num_segments}")
        require(
            same(data.shape[: segment_ids.ndim], segment_ids.shape),
            f"the shape of data must start with that of segment_ids, got {data} and {segment_ids}",
        )
        ids = wide_indices(segment_ids)
        limit = num_segments if isinstance(num_segments, int) else "num_segments"
        require_all(hlo.compare(ids, "LT", num_segments), f"segment_ids must be below {limit}", ids)
        start = hlo.identity_of(combiner, data.dtype)
        if math.isinf(start):
            start = math.copysign(float_limits(data.dtype).max, start)
        return _segments(data, segment_ids, num_segments, combiner, start)

    def in_order(data: operand, segment_ids: KnownInts) -> Tensor:
        sizes = _segment_sizes(data, segment_ids)
        ids = hlo.constant(segment_ids, INT32)
        result = _segments(data, ids, len(sizes), combiner, hlo.identity_of(combiner, data.dtype))
        if combiner == "multiply":
            return result
        return indexing.zero_unless(hlo.along(hlo.constant(sizes > 0), 0, data.ndim), result)

    alias(f"UnsortedSegment{name}", unsorted, f"The {what} of the slices with each id. Negative ids are passed over.")
    alias(f"Segment{name}", in_order, f"The {what} of the rows with each id. The ids are in order.")


def _segment_sizes(data: Tensor, ids: tuple[int, ...]) -> Array:
    require_least_rank(1, data=data)
    require(equal(len(ids), data.shape[0]), f"segment_ids must have an id for each row of {data}, got {len(ids)}")
    require(min(ids, default=0) >= 0 and list(ids) == sorted(ids), "segment_ids must be in order, and not negative")
    require_rows("segment_ids", max(ids, default=-1) + 1)
    return np.bincount(np.array(ids, INT64))


_segment_ops("Sum", "add", Number, "sum")
_segment_ops("Prod", "multiply", Number, "product")
_segment_ops("Max", "maximum", Real, "largest")
_segment_ops("Min", "minimum", Real, "smallest")


@op
def SegmentMean(data: Float, segment_ids: KnownInts) -> Tensor:
    """The mean of the rows with each id. The ids are in order."""
    sizes, wide = _segment_sizes(data, segment_ids), sum_dtype(data.dtype)
    totals = _segments(hlo.convert(data, wide), hlo.constant(segment_ids, INT32), len(sizes), "add", 0)
    return hlo.convert(totals / hlo.along(hlo.constant(np.maximum(sizes, 1), wide), 0, data.ndim), data.dtype)
