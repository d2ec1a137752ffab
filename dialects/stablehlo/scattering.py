"""Any StableHLO scatter as one of whole rows into a copy, with every index in range.

As in XLA, an update is dropped if any of its window lies outside the operand.
"""

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.attributes import ScatterDimensions
from opkiln.dialects.stablehlo.sizes import product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import UnsupportedError
from opkiln.signature import DType, dtypes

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

    places, is_kept = _places(x, indices, numbers, {axis: sizes[axis] for axis in placed}, windowed)
    updates = hlo.transpose(updates, grid + [window[axis] for axis in whole])
    # The open batch cannot be merged with other axes, so it is indexed by itself.
    opens = [axis for axis in placed if x.shape[axis] is None]
    fixed = [axis for axis in placed if axis not in opens]
    count, rows = 1, hlo.constant(0, _index_dtype(x, indices))
    for axis in reversed(fixed):
        count, rows = count * x.size(axis), rows + places[axis] * count
    columns = [*(hlo.select(is_kept, places[axis], 0) for axis in opens), hlo.select(is_kept, rows, count)]
    vectors = indexing.stack([indexing.broadcast_to(y, updates.shape[: len(grid)]) for y in columns], len(grid))
    moved = hlo.transpose(x, opens + fixed + whole)
    table = hlo.reshape(moved, (*moved.shape[: len(opens)], count, *moved.shape[len(placed) :]))
    result = into_rows(table, _merged(vectors, len(grid)), _merged(updates, len(grid)), combine)
    return hlo.transpose(hlo.reshape(result, moved.shape), np.argsort(opens + fixed + whole).tolist())


def into_rows(x: Tensor, vectors: Tensor, updates: Tensor, combine: indexing.Combine) -> Tensor:
    """Like `indexing.scatter_rows`, but a vector whose last number is one past the end drops its update."""
    axis = vectors.size(1) - 1
    with_spare = hlo.pad(x, tuple((0, int(i == axis)) for i in range(x.ndim)))
    return hlo.slice(indexing.scatter_rows(with_spare, vectors, updates, combine), {axis: range(x.size(axis))})


def _merged(x: Tensor, count: int) -> Tensor:
    """With its first `count` axes as one."""
    front = x.shape[:count]
    if None in front and product(front) > 1:
        raise UnsupportedError("scatters several updates for each entry of the open batch; give the batch a size")
    return hlo.reshape(x, (None if None in front else product(front), *x.shape[count:]))


def _index_dtype(x: Tensor, indices: Tensor) -> DType:
    return _INT32 if np.can_cast(indices.dtype, _INT32) and product(x.shape) < np.iinfo(_INT32).max else _INT64


def _places(
    x: Tensor, indices: Tensor, numbers: ScatterDimensions, sizes: dict[int, int | None], windowed: list[int]
) -> tuple[dict[int, Tensor], Tensor]:
    """Where updates go along each axis that `sizes` has the window's size for, and whether they are kept.

    All broadcast to the picks followed by the places in a window.
    """
    vector_axis, dtype = numbers.index_vector_dim, _index_dtype(x, indices)
    if vector_axis == indices.ndim:
        indices = indexing.expand(indices, vector_axis)
    picks = indexing.replaced(indices.shape, vector_axis)
    places, is_kept = dict.fromkeys(sizes, hlo.full(picks, 0, dtype)), hlo.full(picks, True, _BOOL)
    for i, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        start = places[axis] = hlo.convert(indexing.pick(indices, vector_axis, i), dtype)
        last = indexing.extent(x.shape[axis], dtype) - indexing.extent(sizes[axis], dtype)
        is_inside = hlo.binary("and", hlo.compare(start, "GE", 0), hlo.compare(start, "LE", last))
        is_kept = hlo.binary("and", is_kept, is_inside)
    for axis, own in zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        places[axis] = indexing.places(picks, own - (own > vector_axis), dtype) + places[axis]
    for axis in (axis for axis in sizes if axis in windowed):
        places = {other: indexing.expand(y, y.ndim) for other, y in places.items()}
        places[axis] += indexing.count(sizes[axis], dtype)
        is_kept = indexing.expand(is_kept, is_kept.ndim)
    return places, is_kept
