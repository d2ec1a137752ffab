"""Any StableHLO scatter or gather as one of whole slices, with every index in range. A scatter works on a copy.

As in XLA, an update is dropped if any of its window lies outside the operand.
"""

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.attributes import GatherDimensions, Ints, ScatterDimensions
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Range, Shape, Size, Symbolic, allows, equal, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.signature import DType, dtypes, format_shape

_BOOL, _INT32, _INT64 = dtypes("bool int32 int64")


def scatter(
    x: Tensor, indices: Tensor, updates: Tensor, numbers: ScatterDimensions, combine: indexing.Combine
) -> Tensor:
    if 0 in x.shape or 0 in updates.shape:
        return x
    windowed = [
        axis for axis in range(x.ndim) if axis not in numbers.inserted_window_dims + numbers.input_batching_dims
    ]
    # For an axis of `x` that the window extends along, that axis of `updates`.
    window = dict(zip(windowed, numbers.update_window_dims, strict=True))
    sizes = [updates.shape[window[axis]] if axis in window else 1 for axis in range(x.ndim)]
    whole = [a for a in windowed if sizes[a] == x.shape[a] and a not in numbers.scatter_dims_to_operand_dims]
    placed = [axis for axis in range(x.ndim) if axis not in whole]
    picks = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    grid = picks + [window[axis] for axis in placed if axis in window]

    batching = dict(zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    starts = _starts(x, indices, numbers.index_vector_dim, numbers.scatter_dims_to_operand_dims, batching)
    is_kept = hlo.full(indexing.replaced(indices.shape, numbers.index_vector_dim), True, _BOOL)
    for axis, size in enumerate(sizes):
        if axis in numbers.scatter_dims_to_operand_dims:
            start, last = starts[axis], indexing.extent(x.shape[axis] - size, starts[axis].dtype)
            is_inside = hlo.binary("and", hlo.compare(start, "GE", 0), hlo.compare(start, "LE", last))
            is_kept = hlo.binary("and", is_kept, is_inside)
        elif axis not in batching:
            require(size <= x.shape[axis], f"the updates, {updates}, do not fit axis {axis} of {x}")
    partial = {axis: sizes[axis] for axis in placed if axis in window}
    places = _with_offsets({axis: starts[axis] for axis in placed}, partial)
    is_kept = hlo.reshape(is_kept, is_kept.shape + (1,) * len(partial))
    updates = hlo.transpose(updates, grid + [window[axis] for axis in whole])
    count: Size = 1
    rows = hlo.constant(0, _index_dtype(x, indices))
    for axis in reversed(placed):
        count, rows = count * x.shape[axis], rows + places[axis] * indexing.extent(count, rows.dtype)
    rows = indexing.broadcast_to(
        hlo.select(is_kept, rows, indexing.extent(count, rows.dtype)), updates.shape[: len(grid)]
    )
    if isinstance(count, Symbolic):
        require(count < np.iinfo(_INT32).max, f"cannot scatter into {count} places; the limit is 2**31 - 2")
        rows = hlo.convert(rows, _INT32)
    moved = hlo.transpose(x, placed + whole)
    vectors = _merged(indexing.expand(rows, len(grid)), len(grid))
    result = into_rows(_merged(moved, len(placed)), vectors, _merged(updates, len(grid)), combine)
    return hlo.transpose(hlo.reshape(result, moved.shape), np.argsort(placed + whole).tolist())


def gather(x: Tensor, indices: Tensor, numbers: GatherDimensions, slice_sizes: Shape) -> Tensor:
    """Each element along an axis that is not taken whole gets an index of its own."""
    dropped = numbers.collapsed_slice_dims + numbers.operand_batching_dims
    # For an axis of `x` that the slices extend along, that axis of the result.
    window = dict(zip((axis for axis in range(x.ndim) if axis not in dropped), numbers.offset_dims, strict=True))
    whole = [axis for axis in window if slice_sizes[axis] == x.shape[axis]]
    sizes = {axis: slice_sizes[axis] if axis in window else 1 for axis in range(x.ndim) if axis not in whole}
    for axis, size in sizes.items():
        fits = (size >= 0) * (size <= x.shape[axis])
        require(axis not in window or fits, f"slices of shape {format_shape(slice_sizes)} do not fit {x}")
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts = _starts(x, indices, numbers.index_vector_dim, numbers.start_index_map, dict(batching))
    for axis in set(numbers.start_index_map) & set(sizes) & set(window):
        starts[axis] = hlo.clip(starts[axis], 0, indexing.extent(x.shape[axis] - sizes[axis], starts[axis].dtype))
    picks = indexing.replaced(indices.shape, numbers.index_vector_dim)
    partial = [axis for axis in sizes if axis in window]
    places = _with_offsets({axis: starts[axis] for axis in sizes}, {axis: sizes[axis] for axis in partial})
    grid = [i for i in range(len(picks) + len(window)) if i not in numbers.offset_dims] + [window[a] for a in partial]
    shape, at = picks + tuple(sizes[axis] for axis in partial), min(grid, default=0)
    if places:
        vectors = indexing.stack([indexing.broadcast_to(y, shape) for y in places.values()], len(shape))
        y = hlo.gather(x, tuple(places), vectors, at)
    else:
        y = hlo.broadcast(x, x.shape[:at] + shape + x.shape[at:], tuple(i + len(shape) * (i >= at) for i in whole))
    kept = [window[axis] for axis in whole]
    return hlo.transpose(y, np.argsort(kept[:at] + grid + kept[at:]).tolist())


def into_rows(x: Tensor, vectors: Tensor, updates: Tensor, combine: indexing.Combine) -> Tensor:
    """Like `indexing.scatter_rows`, but a vector whose last number is one past the end drops its update."""
    axis = vectors.size(1) - 1
    with_spare = hlo.pad(x, tuple((0, int(i == axis)) for i in range(x.ndim)))
    return hlo.slice(indexing.scatter_rows(with_spare, vectors, updates, combine), {axis: Range(0, x.shape[axis])})


def _merged(x: Tensor, count: int) -> Tensor:
    """With its first `count` axes as one."""
    return hlo.reshape(x, (product(x.shape[:count]), *x.shape[count:]))


def _index_dtype(x: Tensor, indices: Tensor) -> DType:
    return _INT32 if np.can_cast(indices.dtype, _INT32) and allows(product(x.shape) < np.iinfo(_INT32).max) else _INT64


def _starts(x: Tensor, indices: Tensor, vector_axis: int, indexed: Ints, batching: dict[int, int]) -> dict[int, Tensor]:
    """Where each window starts along each axis of `x`. `batching` pairs its axes with those of `indices`."""
    dtype = _index_dtype(x, indices)
    if vector_axis == indices.ndim:
        indices = indexing.expand(indices, vector_axis)
    picks = indexing.replaced(indices.shape, vector_axis)
    starts = dict.fromkeys(range(x.ndim), hlo.full(picks, 0, dtype))
    for i, axis in enumerate(indexed):
        starts[axis] = hlo.convert(indexing.pick(indices, vector_axis, i), dtype)
    for axis, own in batching.items():
        require(equal(x.shape[axis], indices.shape[own]), f"axis {axis} of {x} must match axis {own} of {indices}")
        starts[axis] = indexing.places(picks, own - (own > vector_axis), dtype) + starts[axis]
    return starts


def _with_offsets(starts: dict[int, Tensor], window: dict[int, Size]) -> dict[int, Tensor]:
    """The places in each window. All broadcast to the shape of the starts, followed by that of the window."""
    for axis, size in window.items():
        starts = {other: indexing.expand(y, y.ndim) for other, y in starts.items()}
        starts[axis] += indexing.count(size, starts[axis].dtype)
    return starts
