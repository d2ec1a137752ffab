"""Algebra that suits any GPU: one layout, no products with inserted zeros, and no long loop in one thread."""

import math
from dataclasses import astuple, replace
from typing import Any, TypeVar

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.attributes import Convolution, DotDimensions, Ints, Window, precision_of
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Range, is_fixed, larger, product, proves, smaller
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.geometry import Axis
from opkiln.lowering.algorithms.indices import ceil_div
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.canonical import canonical_convolution, channels_last
from opkiln.lowering.rewrites.driver import operands, result, rewrite
from opkiln.lowering.rewrites.open_shapes import (
    convolution_loops,
    has_open_size,
    plain_combiner,
    product_loops,
    reduce_loops,
    summed_sizes,
)
from opkiln.lowering.rewrites.sorting import sort_by_network

_T = TypeVar("_T")

# The most terms that one thread combines in a row: in a convolution or a product, and in a plain reduction.
MOST_PRODUCTS, _MOST_TERMS = 8192, 128
# A product with fewer results than this leaves a large GPU idle.
_ENOUGH_THREADS = 1 << 17
# A shorter part of a sum is not worth a thread.
_LEAST_PRODUCTS = 1024
_MOST_PHASES = 64
# Patches may take this many times the memory of a convolution's operands.
_MOST_GROWTH = 32


def _with(values: tuple[_T, ...], index: int, *new: _T) -> tuple[_T, ...]:
    return (*values[:index], *new, *values[index + 1 :])


@rewrite("convolution")
def lhs_dilation_as_phases(op: Operation) -> Tensor | None:
    """With zeros between the pixels, every n-th output uses every n-th tap: n small convolutions, interleaved."""
    if canonical_convolution(op) is None:
        return None
    (x, w, conv), y = driver.read_convolution(op), result(op)
    window = conv.window
    steps = zip(window.lhs_dilation, window.strides, window.rhs_dilation, strict=True)
    i = next((i for i, (factor, stride, dilation) in enumerate(steps) if factor > 1 and stride == dilation == 1), None)
    if i is None or math.prod(window.lhs_dilation) > _MOST_PHASES:
        return None
    along, axis, phases = Axis.of(window, i, x.shape[i + 1], w.size(i), pitch=1), i + 1, []
    factor, shape = along.real.factor, _with(y.shape, axis, along.outputs)
    # A later phase gives earlier outputs.
    for phase in reversed(range(factor)):
        if taps := range(phase, w.size(i), factor):
            after = along.position(along.outputs - 1, len(taps) - 1) + 1 - along.size
            edges, factors = _with(window.padding, i, (along.before, after)), _with(window.lhs_dilation, i, 1)
            dense = replace(conv, window=replace(window, padding=edges, lhs_dilation=factors))
            phases.append(hlo.convolution(x, hlo.slice(w, {i: taps}), dense, y.dtype))
        else:
            phases.append(hlo.full(shape, 0, y.dtype))
    woven = hlo.reshape(indexing.stack(phases, axis + 1), _with(y.shape, axis, along.outputs * factor))
    return hlo.slice(woven, {axis: Range(factor - 1 - along.real.shift, y.shape[axis])})


def padded(x: Tensor, window: Window) -> Tensor:
    """A channels-last image as its window sees it: dilated, padded and cropped."""
    grown = tuple((larger(0, before), larger(0, after)) for before, after in window.padding)
    x = hlo.pad(x, ((0, 0), *grown, (0, 0)), interior=(0, *(n - 1 for n in window.lhs_dilation), 0))
    edges = enumerate(window.padding, 1)
    return hlo.slice(
        x, {axis: Range.between(larger(0, -low), x.shape[axis] + smaller(0, high)) for axis, (low, high) in edges}
    )


def as_product(op: Operation) -> Tensor:
    """A channels-last convolution as its patches times its filter. The patches repeat a pixel for each tap."""
    (x, w), y, conv = operands(op), result(op), Convolution.from_op(op)
    rank, window, groups = x.ndim - 2, conv.window, conv.feature_groups
    x, places, taps = padded(x, window), y.sizes[1:-1], w.sizes[:rank]
    for i in range(rank):
        starts = range(0, places[i] * window.strides[i], window.strides[i])
        reads = np.add.outer(starts, np.arange(taps[i]) * window.rhs_dilation[i]).ravel()
        x = hlo.slice(x, {i + 1: starts}) if taps[i] == 1 else hlo.take(x, reads, i + 1)
    x = hlo.reshape(x, (y.size(0), *(n for pair in zip(places, taps, strict=True) for n in pair), groups, w.size(rank)))
    x = hlo.transpose(x, (x.ndim - 2, 0, *range(1, x.ndim - 2, 2), *range(2, x.ndim - 2, 2), x.ndim - 1))
    rows, depth, columns = math.prod(y.sizes[:-1]), math.prod(w.sizes[:-1]), w.size(-1) // groups
    if groups == 1:
        x, w = hlo.reshape(x, (rows, depth)), hlo.reshape(w, (depth, columns))
        summed = hlo.dot(x, w, DotDimensions((), (), (1,), (0,)), y.dtype, conv.precision)
    else:
        x, w = hlo.reshape(x, (groups, rows, depth)), hlo.transpose(hlo.reshape(w, (depth, groups, columns)), (1, 0, 2))
        summed = hlo.transpose(hlo.dot(x, w, DotDimensions((0,), (0,), (2,), (1,)), y.dtype, conv.precision), (1, 0, 2))
    return hlo.reshape(summed, y.shape)


@rewrite("convolution")
def convolution_as_product(op: Operation) -> Tensor | None:
    """For one tap, and for long sums such as a filter's gradient, which `split_long_product` can then share out."""
    (x, w), y, conv = operands(op), result(op), canonical_convolution(op)
    if conv is None:
        return None
    depth, taps = math.prod(w.sizes[:-1]), math.prod(w.sizes[:-2])
    patches = math.prod(y.sizes[:-1]) * taps * x.size(-1)
    is_long = depth > MOST_PRODUCTS or (taps > math.prod(y.sizes[1:-1]) and taps > _MOST_TERMS)
    is_affordable = patches <= _MOST_GROWTH * (math.prod(x.sizes) + math.prod(w.sizes))
    return as_product(op) if (taps == 1 and conv.feature_groups == 1) or (is_long and is_affordable) else None


@rewrite("convolution")
def halve_long_convolution(op: Operation) -> Tensor | None:
    """The sum of two convolutions, each with half of the taps along an axis, or half of the channels."""
    (x, w), conv = operands(op), canonical_convolution(op)
    if conv is None or math.prod(w.sizes[:-1]) <= MOST_PRODUCTS:
        return None
    rank, window, halves = x.ndim - 2, conv.window, []
    i = max(range(rank + (conv.feature_groups == 1)), key=w.size, default=None)
    if i is None or w.size(i) == 1:
        return None
    for part in (range(w.size(i) // 2), range(w.size(i) // 2, w.size(i))):
        if i == rank:
            source, half = hlo.slice(x, {rank + 1: part}), conv
        else:
            (before, after), step = window.padding[i], window.rhs_dilation[i]
            edges = _with(window.padding, i, (before - part.start * step, after - (w.size(i) - part.stop) * step))
            source, half = x, replace(conv, window=replace(window, padding=edges))
        halves.append(hlo.convolution(source, hlo.slice(w, {i: part}), half, result(op).dtype))
    return halves[0] + halves[1]


def _in_parts(x: Tensor, axis: int, parts: int, length: int, pad_value: Any = 0) -> Tensor:
    """One axis as two, filled up at its end."""
    edges = _with(((0, 0),) * x.ndim, axis, (0, parts * length - x.size(axis)))
    return hlo.reshape(hlo.pad(x, edges, pad_value), _with(x.shape, axis, parts, length))


@rewrite("dot_general")
def split_long_product(op: Operation) -> Tensor | None:
    """Partial sums in a batch of shorter products: more threads have work, and less is lost to rounding."""
    (a, b), y = operands(op), result(op)
    numbers = DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
    depth = math.prod(map(a.size, numbers.lhs_contracting_dimensions))
    parts = max(-(-depth // MOST_PRODUCTS), min(depth // _LEAST_PRODUCTS, _ENOUGH_THREADS // math.prod(y.sizes)))
    if parts < 2:
        return None
    # A multiple of what tensor cores and vector loads take at once.
    length = -(-depth // (parts * 32)) * 32
    parts = -(-depth // length)

    def stacked(x: Tensor, batch: Ints, summed: Ints, depth_last: bool) -> Tensor:
        free = tuple(axis for axis in range(x.ndim) if axis not in batch + summed)
        order = (batch, free, summed) if depth_last else (batch, summed, free)
        x = hlo.reshape(hlo.transpose(x, sum(order, ())), tuple(math.prod(map(x.size, axes)) for axes in order))
        x = _in_parts(x, 1 + depth_last, parts, length)
        x = hlo.transpose(x, (0, 2, 1, 3)) if depth_last else x
        return hlo.reshape(x, (x.size(0) * parts, *x.sizes[2:]))

    left = stacked(a, numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions, depth_last=True)
    right = stacked(b, numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions, depth_last=False)
    partial = hlo.dot(left, right, DotDimensions((0,), (0,), (2,), (1,)), y.dtype, precision_of(op))
    partial = hlo.reshape(partial, (left.size(0) // parts, parts, left.size(1) * right.size(2)))
    return hlo.reshape(hlo.total(partial, (1,)), y.shape)


@rewrite("reduce")
def reduce_as_tree(op: Operation) -> Tensor | None:
    """A thread combines its terms one by one, which is slow, and in a long sum loses more than TensorFlow does."""
    (x, start), axes, combiner = operands(op), tuple(op.attributes["dimensions"]), plain_combiner(op)
    if not combiner or proves(product(x.shape[axis] for axis in axes) <= _MOST_TERMS):
        return None
    if not is_fixed([x.shape[axis] for axis in axes]):
        return _reduce_open_as_tree(x, combiner, axes)
    axis = max(axis for axis in axes if x.size(axis) > 1)
    if (size := x.size(axis)) > _MOST_TERMS:
        # Neighbouring threads read neighbouring terms.
        x = _in_parts(x, axis, _MOST_TERMS // 2, -(-size // (_MOST_TERMS // 2)), start)
        rest = axes
    else:
        rest = tuple(other - (other > axis) for other in axes if other != axis)
    return hlo.reduce(hlo.reduce(x, combiner, (axis,)), combiner, rest)


def _reduce_open_as_tree(x: Tensor, combiner: str, axes: Ints) -> Tensor | None:
    """The number of parts has a bound, so the tree has at most three levels."""
    if x.dtype.kind == "c" and combiner == "add":
        return hlo.make_complex(*(hlo.total(hlo.unary(part, x), axes) for part in ("real", "imag")))
    if x.dtype.kind == "c":
        return None
    loops = reduce_loops(x, combiner, axes)
    parts, axis = smaller(ceil_div(product(loops.lengths), _MOST_TERMS), _MOST_TERMS**2), max(axes) + 1 - len(axes)
    return hlo.convert(hlo.reduce(loops.in_parts(parts, axis), combiner, (axis,)), x.dtype)


@rewrite("convolution", "dot_general")
def split_open_sum(op: Operation) -> Tensor | None:
    """What `split_long_product` does, for a convolution too, where any size is open."""
    if not has_open_size(op) or proves((depth := product(summed_sizes(op))) <= MOST_PRODUCTS):
        return None
    loops = product_loops(op) if driver.kind(op) == "dot_general" else convolution_loops(op)
    parts = smaller(ceil_div(depth, _LEAST_PRODUCTS), _MOST_TERMS)
    return hlo.convert(hlo.total(loops.in_parts(parts, 0), (0,)), result(op).dtype)


@rewrite("reduce_window")
def pool_axis_by_axis(op: Operation) -> Tensor | None:
    """A large window is a window along one axis, then one along the others."""
    x, taps = operands(op)[0], tuple(op.attributes["window_dimensions"])
    if not (combiner := plain_combiner(op)) or math.prod(taps) <= _MOST_TERMS or math.prod(taps) == max(taps):
        return None
    window, dense = Window.from_op(op, x.ndim, "base_dilations", "window_dilations"), Window.dense(x.ndim)
    axis, pairs = taps.index(max(taps)), list(zip(astuple(window), astuple(dense), strict=True))
    first = Window(*(_with(plain, axis, given[axis]) for given, plain in pairs))
    second = Window(*(_with(given, axis, plain[axis]) for given, plain in pairs))
    x = hlo.reduce_window(x, combiner, _with((1,) * x.ndim, axis, taps[axis]), first)
    return hlo.reduce_window(x, combiner, _with(taps, axis, 1), second)


# For any sizes. The rest needs the fixed ones that the rewrites for open sizes leave.
GPU_FORMS = (channels_last, lhs_dilation_as_phases, split_open_sum)
GPU_ALGEBRA = (
    convolution_as_product,
    halve_long_convolution,
    split_long_product,
    reduce_as_tree,
    pool_axis_by_axis,
    sort_by_network,
)
