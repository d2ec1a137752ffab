"""Builders that count, repeat, pick and order elements. Like those of `hlo`, they fold and trust their callers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from opkiln.dialects.stablehlo import attributes, hlo, mlir, regions, tensor
from opkiln.dialects.stablehlo.composites import TOP_K, composite
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Range, Shape, Size, Symbolic, fixed, is_fixed
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.signature import FLOATS, Array, DType, dtypes

# The name of a binary op, None to keep the new value, or a function of the old and the new scalar.
Combine = str | Callable[[Tensor, Tensor], Tensor] | None
BOOL, INT32, INT64 = dtypes("bool int32 int64")
# A repetition with more elements is left to run time, where it costs no memory.
_SMALL = 4096
_GROUP = 32


def is_small(shape: Shape) -> bool:
    return is_fixed(shape) and math.prod(shape) <= _SMALL


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """A shape with any number of sizes in the place of one."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def expand(x: Tensor, axis: int) -> Tensor:
    return hlo.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def stack(xs: Sequence[Tensor], axis: int) -> Tensor:
    return hlo.concatenate([expand(x, axis) for x in xs], axis)


def pick(x: Tensor, axis: int, index: Size) -> Tensor:
    """One slice along an axis, without that axis."""
    return hlo.reshape(hlo.slice(x, {axis: Range(index, 1)}), replaced(x.shape, axis))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source]
    return hlo.transpose(x, [*order[:destination], source, *order[destination:]])


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    """Broadcast as NumPy does. This folds if the result is small or one value throughout."""
    if x.shape == shape:
        return x
    if x.array is not None and (x.array.size == 1 or is_small(shape)):
        return hlo.full(shape, x.array.reshape(()) if x.array.size == 1 else x.array, x.dtype)
    if x.symbolic is not None and is_small(shape):
        return hlo.of_sizes(np.broadcast_to(x.symbolic, tuple(map(fixed, shape))), x.dtype)
    return hlo.broadcast(x, shape, tuple(range(len(shape) - x.ndim, len(shape))))


def count(size: Size, dtype: DType = INT32) -> Tensor:
    """0, 1, 2 and so on."""
    attrs = {"iota_dimension": mlir.integer(0)}
    if isinstance(size, Symbolic):
        return hlo.emit("dynamic_iota", [hlo.of_sizes((size,))], (size,), dtype, attrs)
    return hlo.constant(np.arange(size), dtype) if size <= _SMALL else hlo.emit("iota", [], (size,), dtype, attrs)


def is_count(x: Tensor) -> bool:
    """Whether it is known to be what `count` gives."""
    if x.ndim != 1 or x.array is not None:
        return x.ndim == 1 and np.array_equal(np.asarray(x.array), np.arange(x.size(0)))
    for name, identity in (("add", 0), ("multiply", 1)):
        if (op := tensor.producer(x.value, name)) and _is_filled(op.operands[1], identity):
            x = Tensor.of(op.operands[0])
    return any(tensor.producer(x.value, name) for name in ("iota", "dynamic_iota"))


def _is_filled(value: mlir.Value, number: int) -> bool:
    op = tensor.producer(value, "broadcast_in_dim") or tensor.producer(value, "dynamic_broadcast_in_dim")
    array = Tensor.of(op.operands[0] if op else value).array
    return array is not None and bool((array == number).all())


def places(shape: Shape, axis: int, dtype: DType = INT32) -> Tensor:
    """The indices along one axis, shaped to broadcast to `shape`."""
    return hlo.along(count(shape[axis], dtype), axis, len(shape))


def extent(size: Size, dtype: DType = INT32) -> Tensor:
    """A size as a scalar of any dtype."""
    return hlo.convert(hlo.of_sizes(size, INT64), dtype) if isinstance(size, Symbolic) else hlo.constant(size, dtype)


def scatter_rows(matrix: Tensor, rows: Tensor, updates: Tensor, combiner: Combine) -> Tensor:
    """Combine each of `updates` with the slice that a row of indices into the leading axes names, which must exist."""
    if 0 in matrix.shape or 0 in updates.shape:
        return matrix
    can_fold = is_small(matrix.shape) and not callable(combiner)
    if can_fold and matrix.array is not None and rows.array is not None and updates.array is not None:
        result: Array = matrix.array.copy()
        if not isinstance(combiner, str):
            result[tuple(rows.array.T)] = updates.array
        else:
            ufunc: Any = hlo.BINARY[combiner]
            with np.errstate(all="ignore"):
                ufunc.at(result, tuple(rows.array.T), updates.array)
        return hlo.constant(result)
    attrs = {"scatter_dimension_numbers": attributes.row_scatter_dimensions(rows.size(1), updates.ndim)}
    operands = [x.value for x in (matrix, rows, updates)]
    op = ir.Operation.create("stablehlo.scatter", [operands[0].type], operands, attrs, regions=1)
    body = op.regions[0].blocks.append(*[mlir.tensor_type((), matrix.dtype)] * 2)
    with ir.InsertionPoint(body):
        old, new = map(Tensor.of, body.arguments)
        if combiner is not None:
            new = combiner(old, new) if callable(combiner) else hlo.binary(combiner, old, new)
        ir.Operation.create("stablehlo.return", [], [new.value])
    return tensor.adopt(op.result, matrix.shape)


def take_along(x: Tensor, indices: Tensor, axis: int, shared: int) -> Tensor:
    """Pick along `axis` by `indices`, whose first `shared` axes run together with those of `x`."""
    parts = [broadcast_to(places(indices.shape, i, indices.dtype), indices.shape) for i in range(shared)]
    picked = hlo.gather(x, (*range(shared), axis), stack([*parts, indices], indices.ndim), axis - shared)
    between = axis - shared
    order = [*range(between, axis), *range(between), *range(axis, picked.ndim)]
    return hlo.transpose(picked, order)


def is_within(indices: Tensor, size: Size) -> Tensor:
    return hlo.binary("and", hlo.compare(indices, "GE", 0), hlo.compare(indices, "LT", extent(size, indices.dtype)))


def zero_unless(condition: Tensor, x: Tensor) -> Tensor:
    """Costs nothing if the condition is known to hold throughout."""
    if condition.array is not None and condition.array.all():
        return x
    return hlo.select(condition, x, hlo.constant(0, x.dtype))


def _clamped_start(start: Tensor, x: Tensor, axis: int, size: Size) -> Tensor:
    require(size <= x.shape[axis], f"{size} elements do not fit axis {axis} of {x}")
    start = hlo.convert(start, INT32 if np.can_cast(start.dtype, INT32) else INT64)
    return hlo.clip(start, 0, extent(x.shape[axis] - size, start.dtype))


def window_at(x: Tensor, starts: Sequence[Tensor], shape: Shape) -> Tensor:
    """What `dynamic_slice` gives, for sizes that may be open."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            start = _clamped_start(starts[axis], x, axis, size)
            if (known := start.as_sizes()) is None:
                x = hlo.take(x, start + count(size, start.dtype), axis)
            else:
                x = hlo.slice(x, {axis: Range(known.item(), size)})
    return x


def with_row(x: Tensor, index: Tensor, row: Tensor) -> Tensor:
    """`x` with another slice at one place of its first axis. An index out of range gives the nearest place."""
    if 0 in x.shape:
        return x
    require(x.shape[0] >= 1, f"cannot index {x}, which is empty")
    starts = [index, *[hlo.constant(0, index.dtype)] * row.ndim]
    return hlo.emit("dynamic_update_slice", [x, hlo.reshape(row, (1, *x.shape[1:])), *starts], x.shape, x.dtype)


def updated_at(x: Tensor, update: Tensor, starts: Sequence[Tensor]) -> Tensor:
    """What `dynamic_update_slice` gives, for sizes that may be open."""
    if 0 in update.shape:
        return x
    is_inside = hlo.constant(True)
    for axis, size in enumerate(update.shape):
        if size != x.shape[axis]:
            start = _clamped_start(starts[axis], x, axis, size)
            places = count(x.shape[axis], start.dtype) - start
            is_inside = hlo.binary("and", is_inside, hlo.along(is_within(places, size), axis, x.ndim))
            update = update if size == 1 else hlo.take(update, places, axis)
    return hlo.select(is_inside, update, x)


def _largest_by_counting(keys: Tensor, k: int) -> Tensor:
    """An element's place in the order is the number of those that come before it."""
    last, index = keys.ndim - 1, count(keys.size(-1))
    own, others = expand(keys, last + 1), expand(keys, last)
    is_earlier = hlo.compare(index, "LT", expand(index, 1))
    is_before = hlo.select(is_earlier, hlo.compare(others, "GE", own), hlo.compare(others, "GT", own))
    place = hlo.total(hlo.convert(is_before, INT32), (last + 1,))
    return hlo.total(hlo.select(hlo.compare(expand(place, last), "EQ", expand(count(k), 1)), index, 0), (last + 1,))


def largest_by_sorting(x: Tensor, k: Size) -> list[Tensor]:
    """The k largest values along the last axis, and their indices. Any size may be open."""
    last = x.ndim - 1
    xs = [x, hlo.broadcast(count(x.shape[last]), x.shape, (last,))]
    op = regions.operation("sort", xs, xs, {"dimension": mlir.integer(last), "is_stable": ir.BoolAttr.get(True)}, 1)
    order = {"comparison_direction": attributes.enum("comparison_direction", "GT")}
    order |= {"compare_type": attributes.enum("comparison_type", "TOTALORDER")} if x.dtype in FLOATS else {}
    pairs = regions.scalars([x.dtype, x.dtype, INT32, INT32])
    regions.fill(op.regions[0], pairs, lambda ys: [hlo.emit("compare", ys[:2], (), BOOL, order)])
    return [hlo.slice(y, {last: Range(0, k)}) for y in regions.results(op)]


def top_k(keys: Tensor, k: Size) -> Tensor:
    """The indices of the k largest integers along the last axis, from the largest. Ties keep their order."""
    if isinstance(k, Symbolic):
        return largest_by_sorting(keys, k)[1]
    if not k:
        return hlo.full((*keys.shape[:-1], 0), 0, INT32)
    return composite(TOP_K, [keys], {}, lambda keys: _largest_in_groups(keys, k))


def _largest_in_groups(keys: Tensor, k: int) -> Tensor:
    """Counting takes quadratic time, so long rows go in groups, whose winners meet again."""
    outer, last, width = keys.shape[:-1], keys.ndim - 1, max(4 * k, _GROUP)
    if keys.array is not None:
        return hlo.constant(np.argsort(~keys.array, kind="stable")[..., :k], INT32)
    if isinstance(keys.shape[-1], Symbolic):
        return largest_by_sorting(keys, k)[1]
    if keys.size(-1) <= 2 * width:
        return _largest_by_counting(keys, k)
    groups, spare = -(-keys.size(-1) // width), -keys.size(-1) % width
    keys = hlo.pad(keys, ((0, 0),) * last + ((0, spare),), hlo.identity_of("maximum", keys.dtype))
    winners = _largest_by_counting(hlo.reshape(keys, (*outer, groups, width)), k) + expand(count(groups) * width, 1)
    winners = hlo.reshape(winners, (*outer, groups * k))
    return take_along(winners, _largest_in_groups(take_along(keys, winners, last, last), k), last, last)
