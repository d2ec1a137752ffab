"""Another producer's `reduce_window`, whose image, padding and window may all have open sizes."""

from typing import Any

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, regions
from opkiln.dialects.stablehlo.attributes import Window
from opkiln.dialects.stablehlo.mlir import Operation, integers
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Range, Shape, every, fixed, is_fixed, same
from opkiln.dialects.stablehlo.tensor import Tensor

_INT32 = np.dtype(np.int32)


def read(op: Operation, rank: int) -> tuple[Shape, Window]:
    """The taps and the window."""
    return tuple(op.attributes["window_dimensions"]), Window.from_op(op, rank, "base_dilations", "window_dilations")


def read_dynamic(rank: int, *operands: Any) -> tuple[Shape, Window]:
    """The same from the last operands of JAX's custom call, which MLIR has not verified."""
    require(list(map(np.shape, operands)) == [(rank,)] * 4 + [(rank, 2)], f"its window must have {rank} axes")
    taps, *steps, padding = operands
    require(every(n >= 1 for row in (taps, *steps) for n in row), "its window's sizes and steps must be positive")
    strides, lhs_dilation, rhs_dilation = (tuple(map(fixed, row)) for row in steps)
    return tuple(taps), Window(strides, tuple(map(tuple, padding)), lhs_dilation, rhs_dilation)


def pool(x: Tensor, combiner: str, taps: Shape, window: Window) -> Tensor | None:
    """None for a window of an open size, unless it makes a running total."""
    if not is_fixed(taps):
        return _running(x, combiner, taps, window)
    if x.dtype.kind == "b":
        order = "minimum" if combiner in ("and", "multiply", "minimum") else "maximum"
        return hlo.compare(hlo.reduce_window(hlo.convert(x, _INT32), order, taps, window), "GT", 0)
    return hlo.reduce_window(x, combiner, taps, window)


def _running(x: Tensor, combiner: str, taps: Shape, window: Window) -> Tensor | None:
    """Each step doubles the run of values that an element has combined."""
    axis, *others = (axis for axis, count in enumerate(taps) if count != 1)
    size, dense = taps[axis], Window.dense(x.ndim)
    edges = [(*dense.padding[:axis], edge, *dense.padding[axis + 1 :]) for edge in ((size - 1, 0), (0, size - 1))]
    if others or window not in [Window(dense.strides, each, dense.strides, dense.strides) for each in edges]:
        return None
    # The window may spell the size of the axis in another way, but a shorter one would not make a running total.
    require(same([size], [x.shape[axis]]), f"a window of the open size {size} must cover axis {axis} of {x}")
    identity = hlo.constant(hlo.identity_of(combiner, x.dtype), x.dtype)

    def double(state: list[Tensor]) -> list[Tensor]:
        y, run = state
        places = indexing.count(size) + (run if window.padding[axis][0] == 0 else -run)
        is_inside = hlo.along(indexing.is_within(places, size), axis, y.ndim)
        return [hlo.binary(combiner, y, hlo.select(is_inside, hlo.take(y, places, axis), identity)), run * 2]

    def is_short(state: list[Tensor]) -> list[Tensor]:
        return [hlo.compare(state[1], "LT", indexing.extent(size))]

    return regions.loop([x, hlo.constant(1, _INT32)], is_short, double)[0]


def reduce_window(xs: list[Tensor], taps: Shape, window: Window, region: Any, body: regions.Body) -> list[Tensor]:
    """`xs` has the images and then the starts. What is no plain pool becomes a `reduce` of a copy of each window."""
    images, starts = xs[: len(xs) // 2], xs[len(xs) // 2 :]
    is_paired = [(x.dtype, x.ndim, 0) for x in images] == [(start.dtype, len(taps), start.ndim) for start in starts]
    require(is_paired, "takes images of one rank, and for each a scalar of its dtype")
    combiner = regions.combiner(region, starts[0]) if len(images) == 1 else None
    if combiner and (y := pool(images[0], combiner, taps, window)) is not None:
        return [y]
    shape = regions.common_shape(images)
    places = tuple(window.extent(axis, size, taps[axis]) for axis, size in enumerate(shape))
    patches = [
        _patches(hlo.conform(x, shape), start, places, taps, window) for x, start in zip(images, starts, strict=True)
    ]
    wide = [axis for axis, count in enumerate(taps) if count != 1]
    attributes = {"dimensions": integers(axis + i + 1 for i, axis in enumerate(wide))}
    op = regions.operation("reduce", patches + starts, [Tensor(places, x.dtype) for x in images], attributes, 1)

    def combine(values: list[Tensor]) -> list[Tensor]:
        ys = list(body(values))
        require([(y.dtype, y.shape) for y in ys] == [(x.dtype, ()) for x in starts], "its function gives other types")
        return ys

    regions.fill(op.regions[0], starts * 2, combine)
    return regions.results(op)


def _patches(x: Tensor, start: Tensor, places: Shape, taps: Shape, window: Window) -> Tensor:
    """After each axis with several taps comes a new one for those."""
    x = hlo.pad(x, window.padding, start, tuple(factor - 1 for factor in window.lhs_dilation))
    for axis in reversed(range(x.ndim)):
        if taps[axis] == 1:
            x = hlo.slice(x, {axis: Range(0, places[axis], window.strides[axis])})
        else:
            firsts = indexing.expand(indexing.count(places[axis]) * window.strides[axis], 1)
            x = hlo.take(x, firsts + indexing.count(taps[axis]) * window.rhs_dilation[axis], axis)
    return x
