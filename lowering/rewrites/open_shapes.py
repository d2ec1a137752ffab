"""Ops that IREE cannot lower if a size is open. tests/lowering/test_iree_faults.py shows that for each."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, mlir, regions, sizes
from opkiln.dialects.stablehlo.attributes import Convolution, DotDimensions, Ints, Window
from opkiln.dialects.stablehlo.mlir import Operation, Value
from opkiln.dialects.stablehlo.sizes import Shape, Size, is_fixed, proves
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.canonical import canonical_convolution, channels_last
from opkiln.lowering.rewrites.driver import operands, result, rewrite
from opkiln.lowering.rewrites.loop_nests import (
    Coordinate,
    Reduction,
    Table,
    combine,
    contract,
    loops,
    provided,
    tabulate,
)
from opkiln.lowering.rewrites.sorting import sort_by_network, sorted_axis
from opkiln.signature import DType, sum_dtype

_T = TypeVar("_T")
_WIDEST_PADDED_POOL = 16


def has_open_size(op: Operation) -> bool:
    return not all(value.type.has_static_shape for value in (*op.operands, *op.results))


def plain_combiner(op: Operation) -> str | None:
    """For a reduction that our builders can make again."""
    return regions.combiner(op.regions[0], operands(op)[1])


def _source(place: Coordinate, window: Window, axis: int, size: Size) -> tuple[Coordinate, list[Value]]:
    """The element at a place of a dilated and padded axis, and the conditions for there being one."""
    (before, after), factor = window.padding[axis], window.lhs_dilation[axis]
    place -= before
    conditions = [] if proves(before <= 0) and proves(after <= 0) else [place.is_within((size - 1) * factor + 1)]
    return place // factor, conditions + ([(place % factor).is_within(1)] if factor > 1 else [])


def _merged(x: Tensor, axes: Ints, given: Sequence[_T], others: Iterator[_T]) -> list[_T]:
    """A place in `x` that has the given coordinates along `axes`."""
    return [given[axes.index(axis)] if axis in axes else next(others) for axis in range(x.ndim)]


@rewrite(*driver.PADS)
def pad_by_loops(op: Operation) -> Tensor | None:
    """IREE pads an open shape only by fixed amounts, at its edges."""
    if not has_open_size(op):
        return None
    (x, value, *_), y, (edges, gaps) = operands(op), result(op), driver.padding(op)
    if driver.kind(op) == "pad" and not any(gaps) and min(map(min, edges)) >= 0:
        return None
    ones = (1,) * x.ndim
    table, scalar, window = Table(x), Table(value), Window(ones, edges, tuple(gap + 1 for gap in gaps), ones)

    def element(at: list[Coordinate]) -> Value:
        places, conditions = zip(*(_source(at[i], window, i, x.shape[i]) for i in range(x.ndim)), strict=True)
        return provided([flag for flags in conditions for flag in flags], lambda: table[places], scalar[()])

    return tabulate(y.shape, y.dtype, element)


@rewrite("gather", "dynamic_gather")
def gather_by_loops(op: Operation) -> Tensor | None:
    """A gather of slices with an open size has no lowering, and one of an open number of rows fails to compile."""
    if not has_open_size(op) or (form := driver.gather_form(op)) is None:
        return None
    (x, indices, *_), y, (axes, first) = operands(op), result(op), form
    table, end = Table(x), first + indices.ndim - 1
    vectors = Table(clamp_vectors(indices, [x.shape[axis] - 1 for axis in axes], indices.ndim - 1))

    def element(at: list[Coordinate]) -> Value:
        picked = [vectors.coordinate([*at[first:end], i]) for i in range(len(axes))]
        return table[_merged(x, axes, picked, iter(at[:first] + at[end:]))]

    return tabulate(y.shape, y.dtype, element)


def clamp_vectors(indices: Tensor, lasts: Sequence[Size], vector_axis: int) -> Tensor:
    """Index vectors with each number between 0 and its own last."""
    limit = hlo.of_sizes(
        [sizes.smaller(last, min(np.iinfo(indices.dtype).max, 2**62)) for last in lasts], np.dtype(np.int64)
    )
    limit = hlo.convert(limit, indices.dtype)
    limit = hlo.along(limit, vector_axis, indices.ndim) if vector_axis < indices.ndim else hlo.reshape(limit, ())
    return hlo.clip(indices, 0, limit)


@rewrite("reduce_window")
def pool_by_loops(op: Operation) -> Tensor | None:
    """Only unpadded pools of float images compile, and only if no more than the batch is open."""
    y, combiner = result(op), plain_combiner(op)
    if not has_open_size(op) or not combiner:
        return None
    (x, taps, window), dtype = driver.read_pool(op), sum_dtype(y.dtype)
    table = Table(hlo.convert(x, dtype))

    def source(at: list[Coordinate], axis: int, tap: Coordinate) -> tuple[Coordinate, list[Value]]:
        return _source(at[axis] * window.strides[axis] + tap * window.rhs_dilation[axis], window, axis, x.shape[axis])

    def term(at: list[Coordinate], tap: list[Coordinate]) -> Value:
        return table[[source(at, axis, tap[axis])[0] for axis in range(x.ndim)]]

    return hlo.convert(Reduction(combiner, y.shape, dtype, taps, term, lambda *step: source(*step)[1]).whole(), y.dtype)


def convolution_loops(op: Operation) -> Reduction:
    """For a canonical convolution."""
    (x, w, conv), y = driver.read_convolution(op), result(op)
    window, rank, dtype = conv.window, x.ndim - 2, sum_dtype(y.dtype)
    image, weights = Table(hlo.convert(x, dtype)), Table(hlo.convert(w, dtype))

    def source(at: list[Coordinate], i: int, step: Coordinate) -> tuple[Coordinate, list[Value]]:
        if i < rank:
            return _source(at[i + 1] * window.strides[i] + step * window.rhs_dilation[i], window, i, x.shape[i + 1])
        if conv.feature_groups > 1:
            step += at[-1] // (w.shape[-1] // conv.feature_groups) * w.shape[rank]
        return step, []

    def term(at: list[Coordinate], steps: list[Coordinate]) -> Value:
        pixel = image[[at[0], *(source(at, i, step)[0] for i, step in enumerate(steps))]]
        return combine("multiply", dtype, pixel, weights[[*steps, at[-1]]])

    return Reduction("add", y.shape, dtype, w.shape[:-1], term, lambda *step: source(*step)[1])


def summed_sizes(op: Operation) -> Shape:
    """Of the axes along which a convolution or a product sums."""
    a, b = operands(op)
    if driver.kind(op) == "convolution":
        kernel = Convolution.from_op(op).dimensions.rhs
        return tuple(b.shape[axis] for axis in (*kernel.spatial, kernel.feature))
    numbers = DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
    return tuple(a.shape[axis] for axis in numbers.lhs_contracting_dimensions)


def _factor_places(op: Operation, at: list[_T], steps: list[_T]) -> tuple[list[_T], list[_T]]:
    """In the operands of a product, for a place in its result and one along the axes that it sums."""
    (a, b), numbers = operands(op), DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
    batch = len(numbers.lhs_batching_dimensions)
    free, shared = iter(at[batch:]), at[:batch] + steps
    first = _merged(a, numbers.lhs_batching_dimensions + numbers.lhs_contracting_dimensions, shared, free)
    return first, _merged(b, numbers.rhs_batching_dimensions + numbers.rhs_contracting_dimensions, shared, free)


def product_loops(op: Operation) -> Reduction:
    (a, b), y = operands(op), result(op)
    dtype = sum_dtype(y.dtype)
    left, right = Table(hlo.convert(a, dtype)), Table(hlo.convert(b, dtype))

    def term(at: list[Coordinate], steps: list[Coordinate]) -> Value:
        first, second = _factor_places(op, at, steps)
        return combine("multiply", dtype, left[first], right[second])

    return Reduction("add", y.shape, dtype, summed_sizes(op), term)


def reduce_loops(x: Tensor, combiner: str, axes: Ints) -> Reduction:
    dtype, kept = sum_dtype(x.dtype), tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    table, lengths = Table(hlo.convert(x, dtype)), tuple(x.shape[axis] for axis in axes)
    return Reduction(combiner, kept, dtype, lengths, lambda at, steps: table[_merged(x, axes, steps, iter(at))])


@rewrite("convolution")
def convolve_by_loops(op: Operation) -> Tensor | Sequence[Tensor] | None:
    """Only a plain convolution compiles, and only if no more than the batch is open."""
    if not has_open_size(op):
        return None
    if not canonical_convolution(op):
        return channels_last.replace(op)
    return hlo.convert(convolution_loops(op).whole(), result(op).dtype)


@rewrite("dot_general")
def multiply_by_loops(op: Operation) -> Tensor | None:
    """Without a batching axis, operands are flattened to matrices, which fails to compile."""
    return hlo.convert(product_loops(op).whole(), result(op).dtype) if has_open_size(op) else None


def _as_read(x: Tensor, window: Window, axes: Sequence[int], value: Any) -> Tensor:
    """An image, dilated and padded along those axes."""
    edges = _merged(x, tuple(axes), window.padding, itertools.repeat((0, 0)))
    gaps = _merged(x, tuple(axes), [factor - 1 for factor in window.lhs_dilation], itertools.repeat(0))
    return hlo.pad(x, tuple(edges), value, tuple(gaps))


def _slid(window: Window, at: Sequence[Any], taps: Sequence[Any]) -> list[Any]:
    return [at[i] * window.strides[i] + taps[i] * window.rhs_dilation[i] for i in range(len(window.strides))]


def _factors(xs: Sequence[Tensor], dtype: DType) -> list[Tensor]:
    """They stay narrow where they can, for the sake of tensor cores."""
    is_narrow = xs[0].dtype.kind + dtype.kind in ("ii", "ff", "Vf") and xs[0].dtype.itemsize < dtype.itemsize
    return [x if is_narrow else hlo.convert(x, dtype) for x in xs]


@rewrite("convolution")
def convolve_in_linalg(op: Operation) -> Tensor | None:
    """A group is one more axis of the image, of the filter and of the result."""
    if not has_open_size(op) or not canonical_convolution(op) or not is_fixed(lengths := summed_sizes(op)):
        return None
    (x, w, conv), y = driver.read_convolution(op), result(op)
    groups, dtype, rank = conv.feature_groups, sum_dtype(y.dtype), x.ndim - 2
    x, w = _factors([_as_read(x, conv.window, range(1, rank + 1), 0), w], dtype)
    # Without its axes of 1, IREE recognises a depthwise convolution.
    inputs, outputs = (() if n == 1 and groups > 1 else (n,) for n in (lengths[-1], w.shape[-1] // groups))
    group = (groups,) * (groups > 1)
    shape, lengths = y.shape[:-1] + group + outputs, lengths[:-1] + inputs
    x, w = hlo.reshape(x, x.shape[:-1] + group + inputs), hlo.reshape(w, lengths + group + outputs)
    variables = loops(len(shape) + len(lengths))
    at, steps = variables[: len(shape)], variables[len(shape) :]
    pixel = [at[0], *_slid(conv.window, at[1:], steps), *at[rank + 1 :][: len(group)], *steps[rank:]]
    sums = contract("add", [(x, pixel), (w, steps + at[rank + 1 :])], shape, dtype, lengths)
    return hlo.convert(hlo.reshape(sums, y.shape), y.dtype)


@rewrite("dot_general")
def multiply_in_linalg(op: Operation) -> Tensor | None:
    """IREE adds the terms one by one, which is accurate enough only for some thousands."""
    if not has_open_size(op) or not is_fixed(lengths := summed_sizes(op)):
        return None
    y, dtype = result(op), sum_dtype(result(op).dtype)
    variables = loops(y.ndim + len(lengths))
    places = _factor_places(op, variables[: y.ndim], variables[y.ndim :])
    inputs = list(zip(_factors(operands(op), dtype), places, strict=True))
    return hlo.convert(contract("add", inputs, y.shape, dtype, lengths), y.dtype)


@rewrite("reduce_window")
def pool_in_linalg(op: Operation) -> Tensor | None:
    """For small windows. The padding of a large one would cost more than the tests that avoid it."""
    y, combiner = result(op), plain_combiner(op)
    if not has_open_size(op) or not combiner:
        return None
    (x, taps, window), dtype = driver.read_pool(op), sum_dtype(y.dtype)
    if max(window.span(axis, count) for axis, count in enumerate(taps)) > _WIDEST_PADDED_POOL:
        return None
    x = _as_read(hlo.convert(x, dtype), window, range(x.ndim), hlo.identity_of(combiner, dtype))
    wide = tuple(axis for axis, count in enumerate(taps) if count > 1)
    variables = loops(x.ndim + len(wide))
    pixel = _slid(window, variables, _merged(x, wide, variables[x.ndim :], itertools.repeat(0)))
    return hlo.convert(contract(combiner, [(x, pixel)], y.shape, dtype, tuple(taps[axis] for axis in wide)), y.dtype)


@rewrite("sort", several=True)
def sort_open_by_network(op: Operation) -> Tensor | Sequence[Tensor] | None:
    """IREE would keep a result that has no use on the stack, which a row of an open length cannot be."""
    return None if isinstance(operands(op)[0].shape[sorted_axis(op)], int) else sort_by_network.replace(op)


@rewrite("bitcast_convert")
def bitcast_by_shifts(op: Operation) -> Tensor | None:
    """A cast to another width crashes the compiler."""
    (x,), y = operands(op), result(op)
    if not has_open_size(op) or x.ndim == y.ndim:
        return None
    narrow, wide = (np.dtype(f"u{size}") for size in sorted((x.dtype.itemsize, y.dtype.itemsize)))
    shifts = hlo.constant(np.arange(0, wide.itemsize, narrow.itemsize) * 8, wide)
    if x.ndim < y.ndim:
        parts = hlo.binary("shift_right_logical", indexing.expand(hlo.bitcast(x, wide), x.ndim), shifts)
        return hlo.bitcast(hlo.convert(parts, narrow), y.dtype)
    parts = hlo.binary("shift_left", hlo.convert(hlo.bitcast(x, narrow), wide), shifts)
    return hlo.bitcast(hlo.reduce(parts, "or", (y.ndim,)), y.dtype)


@rewrite("reduce_precision")
def reduce_precision_in_a_map(op: Operation) -> Tensor | None:
    """This crashes the compiler too, except on scalars."""
    if not has_open_size(op):
        return None
    (x,), scalar = operands(op), Tensor((), result(op).dtype)
    settings = {name: op.attributes[name] for name in ("exponent_bits", "mantissa_bits")}
    mapped = regions.operation("map", [x], [x], {"dimensions": mlir.integers(range(x.ndim))}, regions=1)
    regions.fill(mapped.regions[0], [scalar], lambda xs: [hlo.emit("reduce_precision", xs, (), x.dtype, settings)])
    return result(mapped)


OPEN_SHAPES = (
    sort_open_by_network,
    bitcast_by_shifts,
    reduce_precision_in_a_map,
    pad_by_loops,
    gather_by_loops,
    pool_by_loops,
    convolve_by_loops,
    multiply_by_loops,
)
# Faster ways for most of the sums. They go first, except on Vulkan, where IREE's sums race or go through memory.
OPEN_SUMS = (convolve_in_linalg, multiply_in_linalg, pool_in_linalg)
