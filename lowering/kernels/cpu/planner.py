"""Shaping the operands of channels-last convolutions for the kernel that suits them, and calling it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import Window
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.kernels import elementwise
from opkiln.lowering.kernels.code import ceil_div
from opkiln.lowering.kernels.cpu import accuracy, pairing, search
from opkiln.lowering.kernels.cpu.channelwise import Channelwise
from opkiln.lowering.kernels.cpu.depthwise_gradient import DepthwiseGradient
from opkiln.lowering.kernels.cpu.direct import Direct
from opkiln.lowering.kernels.cpu.gradient import GradientTransform
from opkiln.lowering.kernels.cpu.packing import Packing
from opkiln.lowering.kernels.cpu.paired import PairedResample
from opkiln.lowering.kernels.cpu.reduction import Reduction
from opkiln.lowering.kernels.cpu.resample import Resample
from opkiln.lowering.kernels.cpu.search import DISPATCH_CYCLES, FEW_CHANNELS, CodeLimits, WeightCost
from opkiln.lowering.kernels.cpu.summary import Summarize
from opkiln.lowering.kernels.cpu.tile import Tile
from opkiln.lowering.kernels.cpu.transforms import FilterTransform
from opkiln.lowering.kernels.cpu.units import FLOAT32, INT32, Multiplier, VectorUnit
from opkiln.lowering.kernels.cpu.winograd import Winograd
from opkiln.lowering.kernels.kernel import MEMORY_RATE, SHARED_CACHE, USUAL_BATCH, Kernel
from opkiln.lowering.kernels.launch import Launcher, outer_sizes
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.resampling import Samples, headroom
from opkiln.signature import BFLOAT16, DType

Lowered = tuple[Tensor, Kernel]


def spatial(x: Tensor) -> list[int]:
    return [x.size(axis) for axis in range(1, x.ndim - 1)]


def narrowest(x: Tensor, dtype: DType) -> Tensor:
    """What `x` was widened from, if a kernel that computes in `dtype` can widen that as it reads."""
    narrow = driver.before_widening(x)
    return narrow if elementwise.supports("convert", narrow.dtype, dtype) else x


def readable(x: Tensor, dtype: DType) -> Tensor:
    """`x` for a kernel that computes in `dtype`: as it is, if that can convert it as it reads."""
    is_readable = elementwise.is_stored(x.dtype) and elementwise.supports("convert", x.dtype, dtype)
    return x if is_readable else hlo.convert(x, dtype)


class _Plan(NamedTuple):
    image: Tensor  # As the kernel reads it.
    weights: Tensor
    geometry: Geometry
    plain: Direct
    kernel: Direct | Winograd


@dataclass(frozen=True)
class Planner:
    launcher: Launcher
    model_bytes: int

    @property
    def unit(self) -> VectorUnit:
        return self.launcher.unit

    def convolve(self, x: Tensor, w: Tensor, window: Window, groups: int, dtype: DType, exact: bool = False) -> Lowered:
        """With weights [taps..., input, output]. `exact` asks for the direct sum."""
        *taps, depth, outputs = w.sizes
        multiplier = self.unit.multiplier(x.dtype, w.dtype, dtype)
        is_depthwise = depth == 1 and groups > 1 and outputs // groups <= self.unit.lanes(multiplier.sum) // 2
        # Phases serve a spread input only where the window is dense and padding is zero. Else the zeros are written.
        has_phases = is_depthwise or not _shift(x, multiplier)
        steps = zip(window.lhs_dilation, window.strides, window.rhs_dilation, taps, strict=True)
        kept = tuple(n if has_phases and s == d == 1 and n <= k else 1 for n, s, d, k in steps)
        gaps = [n // k - 1 for n, k in zip(window.lhs_dilation, kept, strict=True)]
        x, window = hlo.pad(x, ((0, 0),) * x.ndim, 0, (0, *gaps, 0)), replace(window, lhs_dilation=kept)
        if is_depthwise:
            y, kernel = self._depthwise(x, w, window, multiplier.sum)
        elif self._is_one_sum(w, window, multiplier):
            y, kernel = self._weighted_sum(x, w, multiplier.sum)
        else:
            # An odd channel out would be multiplied along with the next pixel's first, which may be a NaN.
            halves = self.unit.halves if x.dtype == w.dtype == BFLOAT16 and depth % 2 == 0 else None
            options = [multiplier, halves] if halves and halves.sum == multiplier.sum else [multiplier]
            plans = [self._plan(x, w, window, groups, option, exact) for option in options]
            y, kernel = self._dense(search.fastest(plans, lambda plan: self._weight_cost(w).total(plan.kernel)))
        return hlo.convert(y, dtype), kernel

    def _depthwise(self, x: Tensor, w: Tensor, window: Window, dtype: DType) -> Lowered:
        *taps, _, channels = w.sizes
        x = readable(_repeat_channels(x, channels), dtype)
        geometry = Geometry.of(spatial(x), channels, taps, window)
        kernel = Channelwise(self.unit, "convolve", geometry, x.shape[0], channels, dtype)
        shape = (x.shape[0], *geometry.real_outputs, channels)
        return self.launcher.call(kernel, [x, hlo.convert(w, dtype)], shape, dtype), kernel

    def _is_one_sum(self, w: Tensor, window: Window, multiplier: Multiplier) -> bool:
        """A tile would use one lane in each register."""
        is_pointwise = window == Window.dense(w.ndim - 2) and math.prod(w.sizes) == w.size(-2)
        return is_pointwise and multiplier.sum.kind == "f" and w.size(-2) >= 2 * self.unit.lanes(multiplier.sum)

    def _weighted_sum(self, x: Tensor, w: Tensor, dtype: DType) -> Lowered:
        kernel = Reduction(self.unit, "add", *outer_sizes(x, x.ndim - 1), x.size(-1), 1, dtype)
        operands = [readable(operand, dtype) for operand in (x, w)]
        if kernel.parts == 1:
            return self.launcher.call(kernel, operands, (*x.shape[:-1], 1), dtype), kernel
        parts = self.launcher.call(kernel, operands, (*x.shape[:-1], kernel.parts, 1), dtype)
        return hlo.total(parts, (x.ndim - 1,)), kernel

    def _plan(self, x: Tensor, w: Tensor, window: Window, groups: int, multiplier: Multiplier, exact: bool) -> _Plan:
        *taps, depth, outputs = w.sizes
        is_bytes = x.dtype.itemsize == w.dtype.itemsize == 1 and multiplier.sum == INT32
        limits = CodeLimits.of(w.array) if is_bytes and w.array is not None and math.prod(taps) > 1 else None
        if shift := _shift(x, multiplier):
            x = hlo.binary("xor", hlo.bitcast(x, multiplier.input), shift)
        x, geometry, run = _lay_out(hlo.convert(x, multiplier.input), taps, window, groups, multiplier.depth, shift)
        if groups == 1 and x.size(-1) > depth:
            # Winograd takes only whole steps, so the channels that fill the last one count as real.
            w = hlo.pad(w, (*((0, 0),) * len(taps), (0, x.size(-1) - depth), (0, 0)))
            depth = run = x.size(-1)
        runs, any_tile = geometry.with_last(taps=1) if run > depth else geometry, Tile(self.unit, multiplier, 1, 1)
        plain = search.best_direct(Direct(any_tile, runs, x.shape[0], run, groups, depth, outputs // groups, shift))
        if exact or not (multiplier.input == FLOAT32 or limits):
            return _Plan(x, w, geometry, plain, plain)
        find = functools.partial(search.best_convolution, plain, geometry, self._weight_cost(w), limits)
        kernel = find(groups == 1 and self._may_pair(w, multiplier.sum))
        is_known_and_rounded = w.array is not None and not limits and kernel is not plain
        if is_known_and_rounded and _needs_plain_sum(_phases_as_groups(w, geometry, groups)):
            return _Plan(x, w, geometry, plain, plain)
        return _Plan(x, w, geometry, plain, kernel if _suits(kernel, w) else find(False))

    def _dense(self, plan: _Plan) -> Lowered:
        x, w, geometry, plain, kernel = plan
        groups, outputs, multiplier = plain.groups, w.size(-1), plain.tile.multiplier
        weights = _phases_as_groups(w, geometry, groups)
        by_runs = hlo.reshape(weights, (weights.size(0), plain.geometry.taps, plain.run, plain.outputs))
        if isinstance(kernel, Winograd):
            operands = self._winograd_operands(kernel, x, weights, by_runs, geometry)
        elif w.array is None and Packing.suits(kernel):
            kernel, operands = Packing.instead_of(kernel), [x, readable(by_runs, multiplier.weight)]
        else:
            operands = [x, *kernel.pack(by_runs)]
        y = self.launcher.call(kernel, operands, (x.shape[0], *geometry.real_outputs, outputs), multiplier.sum)
        if plain.pad_value:
            y = y - hlo.total(hlo.convert(w, y.dtype), tuple(range(w.ndim - 1))) * plain.pad_value
        return y, kernel

    def _winograd_operands(
        self, kernel: Winograd, x: Tensor, weights: Tensor, by_runs: Tensor, geometry: Geometry
    ) -> list[Tensor]:
        dtype = kernel.tile.multiplier.input
        x = narrowest(x, dtype) if kernel.is_integer else x
        operands = [x, self._transformed_weights(kernel, weights, geometry)]
        operands += [] if kernel.is_integer else kernel.direct.pack(by_runs)
        if not kernel.is_fused:
            tiles = ceil_div((x.shape[0] or 1) * kernel.tiling.patches, kernel.tile.rows)
            size = (None if x.shape[0] is None else 1, tiles * kernel.inputs.tile_pitch)
            operands.append(self.launcher.call(kernel.inputs, [x], size, dtype))
        return operands

    def _may_pair(self, w: Tensor, dtype: DType) -> bool:
        return bool(self.unit.adders) and dtype == FLOAT32 and w.array is not None

    def _weight_cost(self, w: Tensor) -> WeightCost:
        if w.array is None:
            return WeightCost(making=1 / 4, fetching=0)
        # A large model's weights come from main memory at each call.
        return WeightCost(making=0, fetching=(self.model_bytes > SHARED_CACHE) / (MEMORY_RATE * self.unit.beats))

    def _transformed_weights(self, kernel: Winograd, weights: Tensor, geometry: Geometry) -> Tensor:
        tiling, (groups, _, depth, outputs) = kernel.tiling, weights.sizes
        if tiling.geometry != geometry:
            # The kernel takes the pixels of a stride as one.
            last = geometry.axes[-1]
            grid = hlo.reshape(weights, (groups, geometry.taps // last.taps, last.taps, depth * outputs))
            filled = hlo.pad(grid, ((0, 0), (0, 0), (0, -last.taps % last.stride), (0, 0)))
            weights = hlo.reshape(filled, (groups, tiling.geometry.taps, kernel.inputs.channels, outputs))
        panels, elements = kernel.direct.panels, kernel.depth * kernel.tile.width
        packed = hlo.reshape(kernel.tile.pack(tiling.split_taps(weights)), (panels, tiling.taps, elements))
        if packed.array is None:
            summary = Summarize(kernel.tile.lanes, panels, tiling.taps * kernel.depth, kernel.tile.width)
            operands = [packed]
            if not kernel.is_integer:
                operands.append(self.launcher.call(summary, [packed], summary.shape, packed.dtype))
            transform = FilterTransform(tiling, summary, kernel.depth, kernel.tile.lanes)
            return self.launcher.call(transform, operands, (panels, tiling.points, elements), packed.dtype)
        matrix = functools.reduce(np.kron, tiling.matrices("filter"))
        with np.errstate(all="ignore"):
            return hlo.constant(np.stack([(matrix @ panel).astype(packed.dtype) for panel in packed.array]))

    def gradient(self, x: Tensor, dy: Tensor, window: Window, taps: Sequence[int], groups: int, exact: bool) -> Lowered:
        """The filter gradient, [taps..., input, output], of the convolution that `window` describes."""
        depth, outputs = x.size(-1) // groups, dy.size(-1)
        if depth == 1 < groups and taps:
            return self._depthwise_gradient(_repeat_channels(x, outputs), dy, window, taps)
        x, geometry, run = _lay_out(x, taps, window, groups, step=1, pad_value=0)
        if run > depth and depth < FEW_CHANNELS:
            geometry = geometry.with_last(taps=1)
        else:
            run = depth
        kernel, operands = search.best_gradient(self.unit, geometry, x.size(0), groups, run, outputs, exact), [x, dy]
        if summary := kernel.summary:
            operands.append(self.launcher.call(summary, [dy], summary.shape, FLOAT32))
        if not kernel.is_fused:
            size = kernel.blocks[2], kernel.column_pitch
            operands.append(self.launcher.call(GradientTransform(kernel, kernel.batch), [dy], size, FLOAT32))
        shares = self.launcher.call(kernel, operands, (kernel.shares, math.prod(taps) * depth * outputs), FLOAT32)
        return hlo.reshape(hlo.total(shares, (0,)) if kernel.shares > 1 else shares, (*taps, depth, outputs)), kernel

    def _depthwise_gradient(self, x: Tensor, dy: Tensor, window: Window, taps: Sequence[int]) -> Lowered:
        x, channels = hlo.pad(x, ((0, 0), *window.padding, (0, 0))), x.size(-1)
        geometry = Geometry.of(spatial(x), channels, taps, replace(window, padding=((0, 0),) * len(taps)))
        kernel = DepthwiseGradient(self.unit, geometry, x.size(0), channels)
        shares = self.launcher.call(kernel, [x, dy], (kernel.shares, *taps, 1, channels), FLOAT32)
        return hlo.total(shares, (0,)), kernel

    def resample(
        self, x: Tensor, rows: Samples, columns: Samples, w: Tensor | None, blends: bool, exact: bool = False
    ) -> Lowered | None:
        outputs = None if w is None else w.size(3)
        find = functools.partial(search.best_resample, self.unit, x, rows, columns, outputs, blends)
        kernel = find(w is not None and not exact and self._may_pair(w, x.dtype))
        if isinstance(kernel, PairedResample) and w is not None:
            is_fit = _suits(kernel, w) and not _needs_plain_sum(hlo.reshape(w, (1, *w.shape)))
            kernel = kernel if is_fit else find(False)
        if kernel is None:
            return None
        operands, shape = [x, *kernel.tables(rows, columns)], (x.shape[0], *kernel.result)
        if w is None:
            return self.launcher.call(kernel, operands, shape, x.dtype), kernel
        w = hlo.convert(w, x.dtype)
        scale = headroom(w)
        return self.launcher.call(kernel, [*operands, *kernel.pack(w / scale)], shape, x.dtype) * scale, kernel


def _needs_plain_sum(weights: Tensor) -> bool:
    """From [group, taps..., input, output]. Kernels judge for themselves those that arrive at run time."""
    shape = (weights.size(0), -1, weights.size(-1))
    return weights.array is not None and accuracy.any_needs_plain_sum(weights.array.reshape(shape))


def _suits(kernel: Direct | Winograd | Resample, w: Tensor) -> bool:
    """Asked only once a kernel is chosen, since it reads all the weights."""
    return not (kernel.tile and kernel.tile.is_paired) or (w.array is not None and pairing.suits(w.array))


def _repeat_channels(x: Tensor, channels: int) -> Tensor:
    """Each channel once for each of its outputs."""
    if channels == x.size(-1):
        return x
    repeated = hlo.broadcast(x, (*x.shape, channels // x.size(-1)), tuple(range(x.ndim)))
    return hlo.reshape(repeated, (*x.shape[:-1], channels))


def _shift(x: Tensor, multiplier: Multiplier) -> int:
    """Bytes of the wrong sign are moved by 128, padding included, and the sums are moved back."""
    if multiplier.input.itemsize > 1 or x.dtype == multiplier.input:
        return 0
    return 128 if multiplier.input.kind == "u" else -128


class _Layout(NamedTuple):
    image: Tensor
    geometry: Geometry
    run: int  # Elements in a row that one tap can take.


def _lay_out(x: Tensor, taps: Sequence[int], window: Window, groups: int, step: int, pad_value: int) -> _Layout:
    """A row of taps with nothing between them can be read as one long tap.

    With few channels, that is worth a pass to write the padding out. A tap's last `step` may read on, against
    weights of zero, so that memory must exist.
    """
    geometry, depth = Geometry.of(spatial(x), x.size(-1), taps, window), x.size(-1) // groups
    row, others = geometry.axes[-1] if taps else None, ((0, 0),) * (x.ndim - 2)
    is_worth_a_pass = (
        depth < FEW_CHANNELS and (x.shape[0] or USUAL_BATCH) * geometry.pixels * geometry.taps > DISPATCH_CYCLES / 8
    )
    is_dense = row and row.taps > 1 and row.dilation == groups == 1 and not row.lhs_dilation
    if not row or not is_dense or (row.is_padded and not is_worth_a_pass):
        x = hlo.pad(x, (*others, (0, 0), (0, -depth % step)), pad_value)
        return _Layout(x, Geometry.of(spatial(x), x.size(-1), taps, window), depth)
    run = depth * row.taps
    if row.is_padded or run % step or (depth < FEW_CHANNELS and 1 < row.stride < row.taps):
        # Cut to what is read, and fill up to whole strides, which Winograd may take as one pixel.
        used, spare = row.before + row.reach, ceil_div(-run % step, depth)
        x = hlo.pad(x, (*others, (row.before, row.reach - row.size), (0, 0)), pad_value)
        x = hlo.pad(x, (*others, (0, spare + -(used + spare) % min(row.stride, row.taps)), (0, 0)), pad_value)
        window = replace(window, padding=(*window.padding[:-1], (0, used - x.size(-2))))
    return _Layout(x, Geometry.of(spatial(x), depth, taps, window), run)


def _phases_as_groups(w: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """From [taps..., input, output] to [group of each phase, tap of a phase, input, output of a group]."""
    *taps, depth, outputs = w.sizes
    shape, rank = (geometry.phases * groups, geometry.taps, depth, outputs // groups), 2 * len(taps)
    if geometry.phases == groups == 1:
        return hlo.reshape(w, shape)
    filled = hlo.pad(w, (*((0, -axis.real.taps % axis.real.factor) for axis in geometry.axes), (0, 0), (0, 0)))
    split = [size for axis in geometry.axes for size in (axis.taps, axis.real.factor)]
    order = (*range(1, rank, 2), rank + 1, *range(0, rank, 2), rank, rank + 2)
    return hlo.reshape(hlo.transpose(hlo.reshape(filled, (*split, depth, groups, outputs // groups)), order), shape)
