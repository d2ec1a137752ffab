"""Giving convolutions, products and pools to a CPU's kernels: choose a plan for the layer, and emit it."""

import math
from dataclasses import astuple, dataclass, replace
from typing import Literal

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import DotDimensions, Window
from opkiln.dialects.stablehlo.sizes import fixed, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.resampling import Resampling
from opkiln.lowering.kernels import costs
from opkiln.lowering.kernels.calls import call
from opkiln.lowering.kernels.cpu import convolutions, pairing, plans, search
from opkiln.lowering.kernels.cpu.channelwise import Channelwise
from opkiln.lowering.kernels.cpu.depthwise_gradient import DepthwiseGradient
from opkiln.lowering.kernels.cpu.paired import PairedResample
from opkiln.lowering.kernels.cpu.plans import Machine
from opkiln.lowering.kernels.cpu.units import FLOAT32
from opkiln.lowering.kernels.selection import Lowered, Selector, repeat_channels
from opkiln.lowering.layers import ConvolutionLayer, Image
from opkiln.signature import DType


@dataclass(frozen=True)
class CpuSelector(Selector):
    machine: Machine

    def convolve(self, layer: ConvolutionLayer, x: Tensor, w: Tensor) -> Lowered:
        return convolutions.emit_convolution(plans.plan_convolution(layer, self.machine), x, w)

    def multiply(self, a: Tensor, b: Tensor, numbers: DotDimensions, y: Tensor, exact: bool) -> Lowered:
        if not _is_better_swapped(a, b, numbers):
            return self._product(a, b, numbers, y, exact)
        a_stack, b_stack, a_sum, b_sum = astuple(numbers)
        result, kernel = self._product(b, a, DotDimensions(b_stack, a_stack, b_sum, a_sum), y, exact)
        first, end = len(b_stack), b.ndim - len(b_sum)
        return hlo.transpose(result, (*range(first), *range(end, y.ndim), *range(first, end))), kernel

    def _product(self, a: Tensor, b: Tensor, numbers: DotDimensions, y: Tensor, exact: bool) -> Lowered:
        a_stack, b_stack, a_sum, b_sum = astuple(numbers)
        rows = [axis for axis in range(a.ndim) if axis not in a_stack + a_sum]
        columns = [axis for axis in range(b.ndim) if axis not in b_stack + b_sum]
        stack, pixels, summed = (tuple(a.shape[axis] for axis in axes) for axes in (a_stack, rows, a_sum))
        outputs, groups, depth = tuple(b.shape[axis] for axis in columns), product(stack), product(summed)
        if b.is_open:
            kernel = search.best_matmul(self.machine.unit, y.dtype, groups, product(pixels), depth, product(outputs))
            a, b = hlo.transpose(a, (*a_stack, *rows, *a_sum)), hlo.transpose(b, (*b_stack, *b_sum, *columns))
            wide = kernel.tile.multiplier.sum
            result = call(kernel, [hlo.convert(x, wide) for x in (a, b)], (*stack, *pixels, kernel.columns), wide)
            return hlo.convert(hlo.reshape(result, (*stack, *pixels, *outputs)), y.dtype), kernel
        # A stack of products is a convolution with a group for each, over an image that has the rows as pixels.
        image = pixels or (1,)
        x = hlo.reshape(hlo.transpose(a, (*rows, *a_stack, *a_sum)), (*image, groups * depth))
        taps = (1,) * (len(image) - 1)
        w = hlo.reshape(hlo.transpose(b, (*b_sum, *b_stack, *columns)), (*taps, depth, groups * product(outputs)))
        layer = ConvolutionLayer.of(x, w, Window.dense(len(taps)), fixed(groups), y.dtype, exact)
        result, chosen = self.convolve(layer, x, w)
        inner = len(rows) + len(stack)
        order = (*range(len(rows), inner), *range(len(rows)), *range(inner, y.ndim))
        return hlo.transpose(hlo.reshape(hlo.convert(result, y.dtype), (*pixels, *stack, *outputs)), order), chosen

    def convolve_resized(self, x: Tensor, axes: list[Resampling], w: Tensor, exact: bool) -> Lowered | None:
        may_pair = not exact and self.machine.may_pair(w.array, x.dtype)
        kernel = search.best_resample(self.machine.unit, x.shape, x.dtype, axes, w.size(3), may_pair)
        weights = w.array if isinstance(kernel, PairedResample) else None
        if weights is not None and (not pairing.suits(weights) or plans.needs_plain_sum(weights[None])):
            kernel = search.best_resample(self.machine.unit, x.shape, x.dtype, axes, w.size(3), False)
        return (convolutions.emit_resample(kernel, x, axes, w), kernel) if kernel else None

    def filter_gradient(self, image: Image, x: Tensor, dy: Tensor, groups: int, exact: bool) -> Lowered:
        x, dy, taps, unit = hlo.convert(x, FLOAT32), hlo.convert(dy, FLOAT32), image.taps, self.machine.unit
        depth, outputs = x.size(-1) // groups, dy.size(-1)
        if depth == 1 < groups and taps:
            x = repeat_channels(x, outputs)
            padded = replace(image, shape=x.shape).padded((*image.window.padding, (0, 0)))
            padded = padded.with_window(padding=((0, 0),) * len(taps))
            depthwise = DepthwiseGradient(unit, padded.geometry, padded.batch, outputs)
            shares = call(depthwise, [padded.emit(x), dy], (depthwise.shares, *taps, 1, outputs), FLOAT32)
            return hlo.total(shares, (0,)), depthwise
        laid, run = plans.lay_out(image, groups, step=1, pad_value=0)
        is_one_tap = run > depth and depth < costs.FEW_CHANNELS
        geometry = laid.geometry.with_last(taps=1) if is_one_tap else laid.geometry
        dense = search.best_gradient(unit, geometry, laid.batch, groups, run if is_one_tap else depth, outputs, exact)
        return convolutions.emit_gradient(dense, laid.emit(x), dy, (*taps, depth, outputs)), dense

    def pool(self, image: Image, x: Tensor, combiner: Literal["add", "maximum"], dtype: DType) -> Lowered:
        kernel = Channelwise(self.machine.unit, combiner, image.geometry, image.batch, image.channels, dtype)
        return call(kernel, [x], (image.batch, *kernel.geometry.outputs, image.channels), dtype), kernel


def _is_better_swapped(a: Tensor, b: Tensor, numbers: DotDimensions) -> bool:
    """Whether `b` would have to be transposed at each call, and is much larger than `a` and the result together."""
    summed = numbers.rhs_contracting_dimensions
    if a.is_open or b.is_open:
        # The fixed operand is then the one to pack, and more so if it is a constant.
        return not a.is_open and a.array is not None
    if b.array is not None or b.ndim - 1 not in summed:
        return False
    shared = math.prod(map(b.size, summed + numbers.rhs_batching_dimensions))
    rows, depth, columns = math.prod(a.sizes) // shared, math.prod(map(b.size, summed)), math.prod(b.sizes) // shared
    return 2 * rows * (depth + columns) < depth * columns
