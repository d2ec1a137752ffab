"""The rewrites that give convolutions, products and pools to kernels: describe the layer, choose a plan, emit it."""

import math
from dataclasses import astuple, dataclass

import numpy as np

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.attributes import Convolution, DotDimensions, Window, precision_of
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import fixed, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.resampling import resampled
from opkiln.lowering.kernels import costs, elementwise
from opkiln.lowering.kernels.calls import call
from opkiln.lowering.kernels.cpu import convolutions, pairing, plans, search
from opkiln.lowering.kernels.cpu.channelwise import Channelwise
from opkiln.lowering.kernels.cpu.convolutions import Lowered, narrowest
from opkiln.lowering.kernels.cpu.depthwise_gradient import DepthwiseGradient
from opkiln.lowering.kernels.cpu.paired import PairedResample
from opkiln.lowering.kernels.cpu.plans import Machine
from opkiln.lowering.kernels.cpu.units import FLOAT32
from opkiln.lowering.layers import ConvolutionLayer, Image
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import Declined
from opkiln.signature import HALVES, DType


@dataclass(frozen=True)
class Selector:
    machine: Machine

    def layer(self, op: Operation) -> Lowered:
        """For a canonical convolution, a filter's gradient, a product or a pool."""
        methods = {"convolution": self._convolution, "dot_general": self._matmul, "reduce_window": self._pool}
        if 0 in driver.result(op).shape:
            raise Declined("it has no elements")
        try:
            return methods[driver.kind(op)](op)
        except sizes.OpenSizeError as error:
            raise Declined(f"a kernel {error}") from None

    def _convolve(self, x: Tensor, w: Tensor, window: Window, groups: int, dtype: DType, exact: bool) -> Lowered:
        layer = ConvolutionLayer.of(x, w, window, groups, dtype, exact)
        y, kernel = convolutions.emit_convolution(plans.plan_convolution(layer, self.machine), x, w)
        return hlo.convert(y, dtype), kernel

    def _matmul(self, op: Operation) -> Lowered:
        (a, b), y = map(driver.before_widening, driver.operands(op)), driver.result(op)
        numbers = DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
        if y.dtype.kind == "b":
            raise Declined("no kernel multiplies truth values")
        if not _is_better_swapped(a, b, numbers):
            return self._product(a, b, numbers, y, _is_exact(op))
        a_stack, b_stack, a_sum, b_sum = astuple(numbers)
        result, kernel = self._product(b, a, DotDimensions(b_stack, a_stack, b_sum, a_sum), y, _is_exact(op))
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
        result, chosen = self._convolve(x, w, Window.dense(len(taps)), fixed(groups), y.dtype, exact)
        inner = len(rows) + len(stack)
        order = (*range(len(rows), inner), *range(len(rows)), *range(inner, y.ndim))
        return hlo.transpose(hlo.reshape(result, (*pixels, *stack, *outputs)), order), chosen

    def _convolution(self, op: Operation) -> Lowered:
        *operands, conv = driver.read_convolution(op)
        (x, w), y, exact = map(driver.before_widening, operands), driver.result(op), _is_exact(op)
        if is_filter_gradient(op):
            return self._gradient(conv, x, w, y, exact)
        is_plain = conv.feature_groups == 1 and x.dtype == y.dtype and set(conv.window.lhs_dilation) == {1}
        fused = self._resized_convolution(x, w, conv.window, exact) if is_plain else None
        return fused or self._convolve(x, w, conv.window, conv.feature_groups, y.dtype, exact)

    def _resized_convolution(self, large: Tensor, w: Tensor, window: Window, exact: bool) -> Lowered | None:
        if not (found := resampled(large)) or found[1][0].flags is None:
            return None
        x, axes = found[0], [axis.under(window, i, w.size(i)) for i, axis in enumerate(found[1])]
        may_pair = not exact and self.machine.may_pair(w.array, x.dtype)
        kernel = search.best_resample(self.machine.unit, x.shape, x.dtype, axes, w.size(3), may_pair)
        weights = w.array if isinstance(kernel, PairedResample) else None
        if weights is not None and (not pairing.suits(weights) or plans.needs_plain_sum(weights[None])):
            kernel = search.best_resample(self.machine.unit, x.shape, x.dtype, axes, w.size(3), False)
        return (convolutions.emit_resample(kernel, x, axes, w), kernel) if kernel else None

    def _gradient(self, conv: Convolution, lhs: Tensor, rhs: Tensor, y: Tensor, exact: bool) -> Lowered:
        (image, kernel, out), window, groups = conv.dimensions, conv.window, conv.batch_groups
        x = hlo.convert(hlo.transpose(lhs, (image.feature, *image.spatial, image.batch)), FLOAT32)
        dy = hlo.convert(hlo.transpose(rhs, (kernel.feature, *kernel.spatial, kernel.batch)), FLOAT32)
        taps, edges = tuple(map(y.size, out.spatial)), []
        for i, (before, _) in enumerate(window.padding):
            reach = (taps[i] - 1) * window.strides[i] + window.span(i, dy.shape[1 + i])
            edges.append((before, reach - before - x.shape[1 + i]))
        forward, unit = (
            Window(window.rhs_dilation, tuple(edges), window.lhs_dilation, window.strides),
            self.machine.unit,
        )
        depth, outputs = x.size(-1) // groups, dy.size(-1)
        if depth == 1 < groups and taps:
            x = convolutions.repeat_channels(x, outputs)
            padded = Image(x.shape, taps, forward).padded((*edges, (0, 0))).with_window(padding=((0, 0),) * len(taps))
            depthwise = DepthwiseGradient(unit, padded.geometry, padded.batch, outputs)
            shares = call(depthwise, [padded.emit(x), dy], (depthwise.shares, *taps, 1, outputs), FLOAT32)
            lowered: Lowered = hlo.total(shares, (0,)), depthwise
        else:
            laid, run = plans.lay_out(Image(x.shape, taps, forward), groups, step=1, pad_value=0)
            is_one_tap = run > depth and depth < costs.FEW_CHANNELS
            geometry = laid.geometry.with_last(taps=1) if is_one_tap else laid.geometry
            dense = search.best_gradient(
                unit, geometry, laid.batch, groups, run if is_one_tap else depth, outputs, exact
            )
            lowered = convolutions.emit_gradient(dense, laid.emit(x), dy, (*taps, depth, outputs)), dense
        return hlo.transpose(lowered[0], np.argsort((*out.spatial, out.batch, out.feature)).tolist()), lowered[1]

    def _pool(self, op: Operation) -> Lowered:
        (x, taps, window), start, combiner = driver.read_pool(op), driver.operands(op)[1], driver.combiner(op)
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
        image = Image(x.shape, tuple(taps[i] for i in sliding), window.along(sliding))
        kind = "add" if combiner == "add" else "maximum"
        kernel = Channelwise(self.machine.unit, kind, image.geometry, image.batch, image.channels, dtype)  # type: ignore[arg-type]
        y = call(kernel, [x], (image.batch, *kernel.geometry.outputs, image.channels), dtype)
        return hlo.transpose(hlo.convert(y, start.dtype), np.argsort(order).tolist()), kernel


def _is_exact(op: Operation) -> bool:
    return "HIGHEST" in precision_of(op)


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


def is_filter_gradient(op: Operation) -> bool:
    """Whether a convolution is better read as one: it sums over its leading axis and over large windows."""
    (_, rhs, conv), y = driver.read_convolution(op), driver.result(op)
    image, kernel, out = conv.dimensions
    is_plain = conv.feature_groups == 1 and set(conv.window.lhs_dilation) == {1}
    if not is_plain or y.dtype != FLOAT32 or y.is_open or image.feature != 0 or kernel.feature != 0:
        return False
    pixels = product(rhs.shape[axis] for axis in kernel.spatial)
    return sizes.allows(pixels * rhs.shape[0] >= math.prod(map(y.size, out.spatial)))
