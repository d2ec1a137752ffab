"""Recognising the StableHLO ops that kernels cover, and bringing their operands into channels-last form."""

import math
from dataclasses import astuple, dataclass

import numpy as np

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import Convolution, DotDimensions, Window, precision_of
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.kernels import elementwise
from opkiln.lowering.kernels.cpu.channelwise import Channelwise
from opkiln.lowering.kernels.cpu.planner import Lowered, Planner, narrowest, spatial
from opkiln.lowering.kernels.cpu.units import FLOAT32
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.resampling import resampling, under_window
from opkiln.signature import HALVES


class Declined(Exception):
    """No kernel covers the op, for the reason given."""


@dataclass
class Selector:
    planner: Planner

    def layer(self, op: Operation) -> Lowered:
        methods = {"convolution": self._convolution, "dot_general": self._matmul, "reduce_window": self._pool}
        return methods[driver.kind(op)](op)

    def _matmul(self, op: Operation) -> Lowered:
        (a, b), y = map(driver.before_widening, driver.operands(op)), driver.result(op)
        numbers = DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
        if not _is_better_swapped(a, b, numbers):
            return self._product(a, b, numbers, y, _is_exact(op))
        a_stack, b_stack, a_sum, b_sum = astuple(numbers)
        result, kernel = self._product(b, a, DotDimensions(b_stack, a_stack, b_sum, a_sum), y, _is_exact(op))
        first, end = len(b_stack), b.ndim - len(b_sum)
        return hlo.transpose(result, (*range(first), *range(end, y.ndim), *range(first, end))), kernel

    def _product(self, a: Tensor, b: Tensor, numbers: DotDimensions, y: Tensor, exact: bool) -> Lowered:
        a_stack, b_stack = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
        a_sum, b_sum = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
        rows = [axis for axis in range(a.ndim) if axis not in a_stack + a_sum]
        columns = [axis for axis in range(b.ndim) if axis not in b_stack + b_sum]
        if None in b.shape or any(size is None and [axis] != rows[:1] for axis, size in enumerate(a.shape)):
            raise Declined("only the rows of a product may be open")
        if y.dtype.kind == "b":
            raise Declined("no kernel multiplies truth values")
        # A stack of products is a convolution with a group for each, over an image that has the rows as pixels.
        stack, depth = [a.size(axis) for axis in a_stack], math.prod(map(a.size, a_sum))
        pixels, outputs = tuple(a.shape[axis] for axis in rows), tuple(map(b.size, columns))
        image, groups = pixels or (1,), math.prod(stack)
        x = hlo.reshape(hlo.transpose(a, (*rows, *a_stack, *a_sum)), (*image, groups * depth))
        taps = (1,) * (len(image) - 1)
        w = hlo.reshape(hlo.transpose(b, (*b_sum, *b_stack, *columns)), (*taps, depth, groups * math.prod(outputs)))
        result, kernel = self.planner.convolve(x, w, Window.dense(len(taps)), groups, y.dtype, exact)
        inner = len(rows) + len(stack)
        order = (*range(len(rows), inner), *range(len(rows)), *range(inner, y.ndim))
        return hlo.transpose(hlo.reshape(result, (*pixels, *stack, *outputs)), order), kernel

    def _convolution(self, op: Operation) -> Lowered:
        if "window_reversal" in op.attributes:
            raise Declined("no kernel reverses its window")
        conv, y = Convolution.from_op(op), driver.result(op)
        (lhs, rhs), (image, kernel, out) = map(driver.before_widening, driver.operands(op)), conv.dimensions
        exact = _is_exact(op)
        if _is_filter_gradient(conv, lhs, rhs, y):
            return self._gradient(conv, lhs, rhs, y, exact)
        x = hlo.transpose(lhs, image.channels_last)
        if conv.batch_groups > 1:
            x = _batch_groups_as_features(x, conv.batch_groups)
        w = hlo.transpose(rhs, (*kernel.spatial, kernel.feature, kernel.batch))
        groups, lowered = conv.feature_groups * conv.batch_groups, None
        if groups == 1 and x.dtype == y.dtype and set(conv.window.lhs_dilation) == {1} and (found := resampling(x)):
            source, axes, blends = found
            rows, columns = (under_window(axes[i], conv.window, i, w.size(i)) for i in (0, 1))
            lowered = self.planner.resample(source, rows, columns, w, blends, exact) if blends else None
        result, chosen = lowered or self.planner.convolve(x, w, conv.window, groups, y.dtype, exact)
        return hlo.transpose(result, np.argsort(out.channels_last).tolist()), chosen

    def _gradient(self, conv: Convolution, lhs: Tensor, rhs: Tensor, y: Tensor, exact: bool) -> Lowered:
        (image, kernel, out), window = conv.dimensions, conv.window
        x = hlo.convert(hlo.transpose(lhs, (image.feature, *image.spatial, image.batch)), FLOAT32)
        dy = hlo.convert(hlo.transpose(rhs, (kernel.feature, *kernel.spatial, kernel.batch)), FLOAT32)
        taps, edges = [y.size(axis) for axis in out.spatial], []
        for i, (before, _) in enumerate(window.padding):
            reach = (taps[i] - 1) * window.strides[i] + window.span(i, dy.size(1 + i))
            edges.append((before, reach - before - x.size(1 + i)))
        forward = Window(window.rhs_dilation, tuple(edges), window.lhs_dilation, window.strides)
        result, chosen = self.planner.gradient(x, dy, forward, taps, conv.batch_groups, exact)
        return hlo.transpose(result, np.argsort((*out.spatial, out.batch, out.feature)).tolist()), chosen

    def _pool(self, op: Operation) -> Lowered:
        x, start = driver.operands(op)
        combiner = driver.combiner(op)
        window = Window.from_op(op, x.ndim, "base_dilations", "window_dilations")
        taps = tuple(op.attributes["window_dimensions"])
        if combiner not in ("add", "maximum") or start.array != hlo.identity_of(combiner, x.dtype):
            raise Declined("only plain sums and maxima have a kernel")
        dtype = FLOAT32 if x.dtype in HALVES else x.dtype
        if dtype not in elementwise.DTYPES:
            raise Declined(f"no pooling kernel takes {x.dtype}")
        still = [i for i in range(x.ndim) if (taps[i], window.strides[i], window.padding[i]) == (1, 1, (0, 0))]
        if len(still) < 2 or still[0] != 0 or set(window.lhs_dilation) - {1}:
            raise Declined("the window must leave a batch axis and a channel axis alone")
        sliding = [i for i in range(1, x.ndim) if i != still[-1]]
        x = hlo.transpose(narrowest(x, dtype), order := (0, *sliding, still[-1]))
        geometry = Geometry.of(spatial(x), x.size(-1), [taps[i] for i in sliding], window.along(sliding))
        kernel = Channelwise(
            self.planner.unit, "add" if combiner == "add" else "maximum", geometry, x.shape[0], x.size(-1), dtype
        )
        y = self.planner.launcher.call(kernel, [x], (x.shape[0], *geometry.outputs, x.size(-1)), dtype)
        return hlo.transpose(hlo.convert(y, start.dtype), np.argsort(order).tolist()), kernel


def _is_exact(op: Operation) -> bool:
    return "HIGHEST" in precision_of(op)


def _is_better_swapped(a: Tensor, b: Tensor, numbers: DotDimensions) -> bool:
    """Whether `b` would have to be transposed at each call, and is much larger than `a` and the result together."""
    summed = numbers.rhs_contracting_dimensions
    if b.array is not None or None in a.shape + b.shape or b.ndim - 1 not in summed:
        return False
    shared = math.prod(map(b.size, summed + numbers.rhs_batching_dimensions))
    rows, depth = product(a.shape) // shared, math.prod(map(b.size, summed))
    columns = product(b.shape) // shared
    return 2 * rows * (depth + columns) < depth * columns


def _is_filter_gradient(conv: Convolution, lhs: Tensor, rhs: Tensor, y: Tensor) -> bool:
    """Whether a convolution is better read as one: it sums over its leading axis and over large windows."""
    image, kernel, out = conv.dimensions
    is_plain = conv.feature_groups == 1 and set(conv.window.lhs_dilation) == {1}
    if not is_plain or y.dtype != FLOAT32 or None in lhs.shape or image.feature != 0 or kernel.feature != 0:
        return False
    taps, pixels = (math.prod(map(x.size, layout.spatial)) for x, layout in ((y, out), (rhs, kernel)))
    return taps <= pixels * rhs.size(0)


def _batch_groups_as_features(x: Tensor, groups: int) -> Tensor:
    batch, *sizes, features = x.sizes
    split = hlo.reshape(x, (groups, batch // groups, *sizes, features))
    moved = hlo.transpose(split, (*range(1, x.ndim), 0, x.ndim))
    return hlo.reshape(moved, (batch // groups, *sizes, groups * features))
