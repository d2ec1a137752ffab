"""Choosing an algorithm for a channels-last convolution by its estimated time, and shaping its operands."""

import functools
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from opkiln.dialects import hlo
from opkiln.dialects.attributes import Window
from opkiln.dialects.hlo import Tensor
from opkiln.lowering.kernels import direct, elementwise, winograd
from opkiln.lowering.kernels.channelwise import Channelwise
from opkiln.lowering.kernels.code import ceil_div
from opkiln.lowering.kernels.direct import Direct
from opkiln.lowering.kernels.geometry import Geometry
from opkiln.lowering.kernels.gradient import Gradient, GradientTransform
from opkiln.lowering.kernels.kernel import MEMORY_RATE, USUAL_BATCH, Kernel
from opkiln.lowering.kernels.launch import Launcher
from opkiln.lowering.kernels.resample import Resample, Samples
from opkiln.lowering.kernels.tile import Tile
from opkiln.lowering.kernels.tiling import Tiling
from opkiln.lowering.kernels.units import FLOAT32, Multiplier, VectorUnit
from opkiln.lowering.kernels.winograd import FilterTransform, InputTransform, Winograd
from opkiln.signature import DType

Lowered = tuple[Tensor, Kernel]
# Below this many input channels, a tap on its own is too short a loop.
_FEW_CHANNELS = 16
# Weights beyond this, in all of a model, come from main memory at each call.
_SHARED_CACHE = 16 << 20
# Less work than this is not worth a longer compile and a less exact sum.
_LEAST_WINOGRAD_CYCLES = 50_000
_DISPATCH_CYCLES = 20_000


def spatial(x: Tensor) -> list[int]:
    return [x.size(axis) for axis in range(1, x.ndim - 1)]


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
        multiplier, is_depthwise = self.unit.multiplier(x.dtype, w.dtype, dtype), depth == 1 and outputs == groups > 1
        # Phases serve a spread input only where the window is dense, and zero is the padding.
        has_phases = not is_depthwise and not _shift(x, multiplier)
        steps = zip(window.lhs_dilation, window.strides, window.rhs_dilation, taps, strict=True)
        kept = tuple(n if has_phases and s == d == 1 and n <= k else 1 for n, s, d, k in steps)
        x = hlo.pad(
            x, ((0, 0),) * x.ndim, 0, (0, *(n // k - 1 for n, k in zip(window.lhs_dilation, kept, strict=True)), 0)
        )
        window = replace(window, lhs_dilation=kept)
        if is_depthwise:
            x = x if x.dtype in elementwise.DTYPES else hlo.convert(x, multiplier.sum)
            geometry = Geometry.of(spatial(x), groups, taps, window)
            kernel: Kernel = Channelwise(self.unit, "convolve", geometry, x.shape[0], groups, multiplier.sum)
            shape = (x.shape[0], *geometry.outputs, groups)
            y = self.launcher.call(kernel, [x, hlo.convert(w, multiplier.sum)], shape, multiplier.sum)
        else:
            y, kernel = self._dense(x, w, window, groups, multiplier, exact)
        return hlo.convert(y, dtype), kernel

    def _dense(self, x: Tensor, w: Tensor, window: Window, groups: int, multiplier: Multiplier, exact: bool) -> Lowered:
        *taps, depth, outputs = w.sizes
        if shift := _shift(x, multiplier):
            x = hlo.binary("xor", hlo.bitcast(x, multiplier.input), shift)
        x, geometry, run = _laid_out(hlo.convert(x, multiplier.input), w, window, groups, multiplier.depth, shift)
        pixels, shape = (x.shape[0] or USUAL_BATCH) * geometry.pixels, (x.shape[0], *geometry.real_outputs, outputs)
        tile = Tile.best(self.unit, multiplier, pixels, outputs // groups, direct.MOST_ROWS)
        rows = geometry.with_last(taps=1) if run > depth else geometry
        plain = Direct(tile, rows, x.shape[0], run, groups, depth, outputs // groups, shift)
        weights = _phases_as_groups(w, geometry, groups)

        def packed(kernel: Direct) -> Tensor:
            return kernel.tile.pack(hlo.reshape(weights, (weights.size(0), rows.taps, run, kernel.outputs)))

        may_transform = multiplier.sum == FLOAT32 and groups == 1 and not exact and taps
        if may_transform and (fast := _best_winograd(plain, geometry, self._weight_cost(w))):
            operands = [x, packed(fast.direct), self._transformed_weights(fast, weights, geometry)]
            if not fast.is_fused:
                tiles = ceil_div((x.shape[0] or 1) * fast.tiling.patches, fast.tile.rows)
                size = (None if x.shape[0] is None else 1, tiles * fast.inputs.tile_pitch)
                operands.append(self.launcher.call(fast.inputs, [x], size, FLOAT32))
            return self.launcher.call(fast, operands, shape, FLOAT32), fast
        y = self.launcher.call(plain, [x, packed(plain)], shape, multiplier.sum)
        if shift:
            y = y - hlo.total(hlo.convert(w, y.dtype), tuple(range(w.ndim - 1))) * shift
        return y, plain

    def _weight_cost(self, w: Tensor) -> tuple[float, float]:
        """Cycles for a byte of packed weights: to make it, and to fetch it (which other work can hide)."""
        if w.array is None:
            return 1 / 8, 0
        return 0, 1 / MEMORY_RATE if self.model_bytes > _SHARED_CACHE else 0

    def _transformed_weights(self, kernel: Winograd, weights: Tensor, geometry: Geometry) -> Tensor:
        tiling, (groups, _, depth, outputs) = kernel.tiling, weights.sizes
        if tiling.geometry != geometry:
            last = geometry.axes[-1]
            grid = hlo.reshape(weights, (groups, geometry.taps // last.taps, last.taps, depth * outputs))
            weights = hlo.pad(grid, ((0, 0), (0, 0), (0, -last.taps % last.stride), (0, 0)))
        weights = hlo.reshape(weights, (groups, tiling.geometry.taps, kernel.inputs.channels, outputs))
        packed = kernel.tile.pack(tiling.split_taps(weights))
        panels, elements = kernel.direct.panels, kernel.inputs.depth * kernel.tile.width
        packed = hlo.reshape(packed, (panels, packed.size(2), elements))
        if packed.array is not None:
            matrix = functools.reduce(np.kron, tiling.matrices("filter"))
            with np.errstate(all="ignore"):
                return hlo.constant(np.stack([(matrix @ panel).astype(FLOAT32) for panel in packed.array]))
        transform = FilterTransform(tiling, panels, elements, kernel.tile.lanes)
        return self.launcher.call(transform, [packed], (panels, tiling.points, elements), FLOAT32)

    def gradient(self, x: Tensor, dy: Tensor, window: Window, taps: list[int], exact: bool) -> Lowered:
        """The filter gradient, [taps..., input, output], of the convolution that `window` describes."""
        depth, outputs = x.size(-1), dy.size(-1)
        x, geometry, run = _laid_out(x, Tensor((*taps, depth, outputs), FLOAT32), window, 1, 1, 0)
        if run > depth and depth < _FEW_CHANNELS:
            geometry = geometry.with_last(taps=1)
        else:
            run = depth
        kernel = _best_gradient(self.unit, geometry, x.size(0), run, outputs, exact)
        operands = [x, dy]
        if not kernel.is_fused:
            size = kernel.blocks[2], kernel.column_pitch
            operands.append(self.launcher.call(GradientTransform(kernel, kernel.batch), [dy], size, FLOAT32))
        shares = self.launcher.call(kernel, operands, (kernel.shares, math.prod(taps) * depth * outputs), FLOAT32)
        return hlo.reshape(hlo.total(shares, (0,)) if kernel.shares > 1 else shares, (*taps, depth, outputs)), kernel

    def resample(self, x: Tensor, rows: Samples, columns: Samples, w: Tensor | None, blends: bool) -> Lowered | None:
        """With weights, None if resizing first and then convolving would be quicker."""
        channels = (x if w is None else w).size(3)
        result, taps = (len(rows.low), len(columns.low), channels), (rows.low.shape[1], columns.low.shape[1])
        image, lanes, ring = (x.size(1), x.size(2), x.size(3)), self.unit.lanes(x.dtype), rows.span(1)
        multiplier, options = self.unit.multiplier(x.dtype, x.dtype, x.dtype), []
        for strip in sorted({ceil_div(result[1], count) for count in range(1, 33)} | {min(result[1], 16)}):
            span = columns.span(strip)
            for slab in sorted({min(channels, lanes * vectors) for vectors in (1, 2, 3, 4, 8)}):
                tile = (
                    None
                    if w is None
                    else Tile.best(self.unit, multiplier, span, math.prod(taps) * slab, direct.MOST_ROWS)
                )
                options.append(
                    Resample(self.unit, tile, x.shape[0], image, result, taps, x.dtype, blends, slab, strip, span, ring)
                )
        kernel = min((k for k in options if k.scratch_bytes < self.unit.cache), key=lambda k: k.cycles, default=None)
        if kernel and w is not None:
            # Writing the large image and reading it back, and a sum that Winograd may well cut to a third.
            steps = image[2] * max(1, math.prod(taps) / 3) * ceil_div(channels, lanes) / 2 + 10 * ceil_div(
                image[2], lanes
            )
            kernel = kernel if kernel.cycles < kernel.planned_batch * result[0] * result[1] * steps else None
        if kernel is None:
            return None
        operands = [x, *kernel.tables(rows, columns), *([] if w is None else [kernel.pack(w)])]
        return self.launcher.call(kernel, operands, (x.shape[0], *result), x.dtype), kernel


def _shift(x: Tensor, multiplier: Multiplier) -> int:
    """Bytes of the wrong sign are moved by 128, padding included, and the sums are moved back."""
    if multiplier.input.itemsize > 1 or x.dtype == multiplier.input:
        return 0
    return 128 if multiplier.input.kind == "u" else -128


def _laid_out(
    x: Tensor, w: Tensor, window: Window, groups: int, step: int, filler: int
) -> tuple[Tensor, Geometry, int]:
    """The image as kernels need it, its geometry, and how many elements in a row one tap can take.

    A row of taps with nothing between them can be read as one long tap. With few channels, that is worth a pass
    to write the padding out. A tap's last `step` may read on, against weights of zero, so that memory must exist.
    """
    *taps, depth, _ = w.sizes
    geometry, edges = Geometry.of(spatial(x), x.size(-1), taps, window), [(0, 0)] * x.ndim
    row = geometry.axes[-1] if taps else None
    if not (row and row.taps > 1 and row.dilation == groups == 1 and not row.spread) or (
        row.is_padded and depth >= _FEW_CHANNELS
    ):
        x = hlo.pad(x, (*edges[:-1], (0, -depth % step)), filler)
        return x, Geometry.of(spatial(x), x.size(-1), taps, window), depth
    run = depth * row.taps
    if row.is_padded or run % step or (depth < _FEW_CHANNELS and row.stride > 1):
        # Cut to what is read, and fill up to whole strides, for `_best_winograd`.
        used, after = row.before + row.reach, ceil_div(-run % step, depth)
        x = hlo.pad(x, (*edges[:-2], (row.before, row.reach - row.size), (0, 0)), filler)
        x = hlo.pad(x, (*edges[:-2], (0, after + -(used + after) % min(row.stride, row.taps)), (0, 0)), filler)
        window = replace(window, padding=(*window.padding[:-1], (0, used - x.size(-2))))
    return x, Geometry.of(spatial(x), depth, taps, window), run


def _phases_as_groups(w: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """From [taps..., input, output] to [group of each phase, tap of a phase, input, output of a group]."""
    *taps, depth, outputs = w.sizes
    factors, rank = [axis.real.factor for axis in geometry.axes], 2 * len(taps)
    filled = hlo.pad(w, (*((0, -count % factor) for count, factor in zip(taps, factors, strict=True)), (0, 0), (0, 0)))
    split = [n for axis, factor in zip(geometry.axes, factors, strict=True) for n in (axis.taps, factor)]
    order = (*range(1, rank, 2), rank + 1, *range(0, rank, 2), rank, rank + 2)
    shape = (geometry.phases * groups, geometry.taps, depth, outputs // groups)
    if geometry.phases == groups == 1:
        return hlo.reshape(w, shape)
    return hlo.reshape(hlo.transpose(hlo.reshape(filled, (*split, depth, groups, outputs // groups)), order), shape)


@functools.lru_cache(1024)
def _best_winograd(plain: Direct, geometry: Geometry, weight_cost: tuple[float, float]) -> Winograd | None:
    if plain.cycles < _LEAST_WINOGRAD_CYCLES:
        return None

    def cost(kernel: Direct | Winograd) -> float:
        making, fetching = (kernel.weight_bytes * rate for rate in weight_cost)
        cycles = max(kernel.cycles, fetching) + 0.25 * min(kernel.cycles, fetching) + making
        if isinstance(kernel, Winograd) and not kernel.is_fused:
            cycles += kernel.inputs.cycles + _DISPATCH_CYCLES
        return cycles

    options = list(_winograds(plain, geometry))
    if force := os.environ.get("FORCE"):
        options = [k for k in options if all(part in str(k) for part in force.split(";"))]
    best = min(options, key=cost, default=None)
    if os.environ.get("SHOW"):
        print(cost(plain), [(str(k), int(cost(k))) for k in sorted(options, key=cost)[:4]])
    return best if best and (force or cost(best) < 0.9 * cost(plain)) else None


def _winograds(plain: Direct, geometry: Geometry) -> Iterator[Winograd]:
    views, last, depth = [(geometry, plain.group_pitch)], geometry.axes[-1], plain.group_pitch
    if plain.run > depth and depth < _FEW_CHANNELS and 1 < last.stride < last.taps:
        # With few channels, the pixels of one stride fill a vector better together.
        wide = {
            "size": last.size // last.stride,
            "taps": ceil_div(last.taps, last.stride),
            "pitch": depth * last.stride,
        }
        views.append((geometry.with_last(stride=1, **wide), depth * last.stride))
    tiles = list(Tile.options(plain.tile.unit, plain.tile.multiplier, winograd.MOST_ROWS))
    for view, channels in views:
        for tiling in itertools.islice(Tiling.options(view), 1, None):
            patches = plain.planned_batch * tiling.patches
            for tile in sorted(tiles, key=lambda tile: tile.cycles(patches, plain.outputs, 1))[:8]:
                inputs, redo = (
                    InputTransform(tile, tiling, plain.batch, channels),
                    replace(plain, tile=replace(tile, rows=1)),
                )
                yield from (
                    k for fused in (True, False) if (k := Winograd(inputs, redo, plain.batch, fused)).block_tiles
                )


def _best_gradient(
    unit: VectorUnit, geometry: Geometry, batch: int, inputs: int, outputs: int, exact: bool
) -> Gradient:
    multiplier, lanes = unit.multiplier(FLOAT32, FLOAT32, FLOAT32), unit.lanes(FLOAT32)
    is_small = batch * geometry.pixels * geometry.taps * inputs * outputs < _LEAST_WINOGRAD_CYCLES * 2 * lanes
    tilings = list(Tiling.options(geometry))[: 1 if exact or is_small else None]
    heights, widths = ({min(size, lanes * n) for n in (1, 2, 3, 4, 6, 8, 12, 16)} for size in (inputs, outputs))
    options = [
        Gradient(tile, tiling, batch, inputs, outputs, height, width, is_fused)
        for height, width in itertools.product(sorted(heights), sorted(widths))
        for tile in [Tile.best(unit, multiplier, height, width, winograd.MOST_ROWS)]
        for tiling in tilings
        for is_fused in (True, False)[: 1 if is_small else 2]
    ]
    options = [kernel for kernel in options if kernel.chunk >= 4]
    if force := os.environ.get("FORCE"):
        options = [k for k in options if all(part in str(k) for part in force.split(";"))]
    if os.environ.get("SHOW"):
        print([(str(k), int(k.cycles)) for k in sorted(options, key=lambda k: k.cycles)[:6]])
    return min(options, key=lambda kernel: kernel.cycles)
