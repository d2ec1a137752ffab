"""The kernels that could do a job, and the one whose estimate is the least. No shape is known by name."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np

from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms import toom_cook
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.algorithms.winograd_tiling import Tiling
from opkiln.lowering.kernels.code import ceil_div, even_part
from opkiln.lowering.kernels.cpu import direct, winograd
from opkiln.lowering.kernels.cpu.direct import Direct
from opkiln.lowering.kernels.cpu.gradient import Gradient
from opkiln.lowering.kernels.cpu.packing import Packing
from opkiln.lowering.kernels.cpu.paired import Paired, PairedResample
from opkiln.lowering.kernels.cpu.patch_guard import PatchGuard
from opkiln.lowering.kernels.cpu.resample import Resample
from opkiln.lowering.kernels.cpu.tile import Tile
from opkiln.lowering.kernels.cpu.transforms import InputTransform
from opkiln.lowering.kernels.cpu.units import FLOAT32, VectorUnit
from opkiln.lowering.kernels.cpu.winograd import Winograd
from opkiln.lowering.rewrites.resampling import Samples
from opkiln.signature import Array

# Below this many input channels, a tap on its own is too short a loop.
FEW_CHANNELS = 16
# Less work than this is not worth a longer compile and a less exact sum.
_LEAST_WINOGRAD_CYCLES = 50_000
# With fewer, time goes to reading the weights.
_LEAST_PAIRED_TILES = 4
DISPATCH_CYCLES = 20_000

_Option = TypeVar("_Option")


class WeightCost(NamedTuple):
    """Cycles for a byte of packed weights: to make it at each call, and to fetch it, which other work can hide."""

    making: float
    fetching: float

    def total(self, kernel: Direct | Winograd) -> float:
        """With all the kernel's other work."""
        # Shared weights reach each of two cores no sooner than they would reach one.
        fetching = kernel.weight_bytes * self.fetching * (1 + kernel.shares_weights)
        making = kernel.weight_bytes * self.making / (4 if Packing.suits(kernel) else 1)
        cycles = max(kernel.cycles, fetching) + min(kernel.cycles, fetching) / 4 + making
        if isinstance(kernel, Direct):
            # Its estimate is the surer one.
            return cycles * 0.9
        return cycles + (0 if kernel.is_fused else kernel.inputs.cycles + DISPATCH_CYCLES)


class CodeLimits(NamedTuple):
    """For a convolution of bytes: what no weight and no sum exceeds in magnitude."""

    weight: int
    sum: int

    @classmethod
    def of(cls, weights: Array) -> "CodeLimits":
        """In powers of two, so that like layers share a search."""
        columns = weights.reshape(-1, weights.shape[-1])
        largest = max(abs(part.sum(0, np.int64)).max() for part in (columns.clip(min=0), columns.clip(max=0)))
        return cls(128 if weights.dtype.kind == "i" else 256, 256 << int(largest).bit_length())

    def allow(self, tiling: Tiling) -> bool:
        """Whether the transforms fit 16 bits, and the sums what the scale leaves of 32."""
        transformed = max(256 * tiling.growth("input"), self.weight * tiling.growth("filter"))
        return transformed < 2**15 and self.sum * toom_cook.twos_in(tiling.scale) <= 2**31


def fastest(options: Iterable[_Option], cost: Callable[[_Option], float] = attrgetter("cycles")) -> _Option:
    return min(options, key=cost)


@functools.lru_cache(1024)
def best_direct(any_tile: Direct) -> Direct:
    tiles = Tile.options(any_tile.tile.unit, any_tile.tile.multiplier, direct.MOST_ROWS)
    layouts = (False,) if any_tile.geometry.is_pointwise else (False, True)
    return fastest(replace(any_tile, tile=tile, by_rows=by_rows) for tile in tiles for by_rows in layouts)


@functools.lru_cache(1024)
def best_convolution(
    plain: Direct, geometry: Geometry, weights: WeightCost, limits: CodeLimits | None, may_pair: bool
) -> Direct | Winograd:
    """`plain`, or a kernel with fewer products. `geometry` has the taps that `plain` may read as one."""
    options: list[Direct | Winograd] = [plain]
    if plain.cycles >= _LEAST_WINOGRAD_CYCLES:
        options += _winograds(plain, geometry, limits) if geometry.axes else []
        options += _paired(plain) if may_pair else []
    return fastest(options, weights.total)


def _paired(plain: Direct) -> list[Paired]:
    tiles = Tile.options(plain.tile.unit, plain.tile.multiplier, direct.MOST_ROWS, is_paired=True)
    kernels = [
        Paired(tile, plain.geometry, plain.batch, plain.run, 1, plain.group_pitch, plain.outputs) for tile in tiles
    ]
    return [kernel for kernel in kernels if kernel.block_tiles and kernel.planned_tiles >= _LEAST_PAIRED_TILES]


def _winograds(plain: Direct, geometry: Geometry, limits: CodeLimits | None) -> Iterator[Winograd]:
    last, depth = geometry.axes[-1], plain.group_pitch
    views = [(geometry, depth * plain.groups)]
    if plain.run > depth and depth < FEW_CHANNELS and 1 < last.stride < last.taps:
        # With few channels, the pixels of one stride fill a vector better together.
        size, taps, channels = last.size // last.stride, ceil_div(last.taps, last.stride), depth * last.stride
        is_partial = last.taps % last.stride > 0
        view = geometry.with_last(stride=1, size=size, taps=taps, pitch=channels, has_partial_tap=is_partial)
        views.append((view, channels))
    multiplier = plain.tile.unit.words if limits else plain.tile.multiplier
    tiles = list(Tile.options(plain.tile.unit, multiplier, winograd.MOST_ROWS))
    for view, channels in views:
        for tiling in itertools.islice(Tiling.options(view, limits is not None), 1, None):
            if limits and (channels // plain.groups % multiplier.depth or not limits.allow(tiling)):
                continue
            if not limits and not PatchGuard(plain.tile.unit, tiling, channels // plain.groups).can_pass:
                continue
            patches = plain.planned_batch * tiling.patches
            for tile in sorted(tiles, key=lambda tile: tile.cycles(patches, plain.outputs, 1))[:10]:
                inputs = InputTransform(tile, tiling, plain.batch, channels, plain.groups, plain.pad_value)
                rows = even_part(tiling.outputs, min(tile.rows, winograd.MOST_REDONE_ROWS))
                redo = replace(plain, tile=replace(tile, rows=rows), by_rows=False)
                kernels = [Winograd(inputs, redo, plain.batch, is_fused) for is_fused in (True, False)]
                yield from (kernel for kernel in kernels if kernel.block_tiles)


def best_gradient(
    unit: VectorUnit, geometry: Geometry, batch: int, groups: int, inputs: int, outputs: int, exact: bool
) -> Gradient:
    multiplier, lanes = unit.multiplier(FLOAT32, FLOAT32, FLOAT32), unit.lanes(FLOAT32)
    is_small = batch * geometry.pixels * geometry.taps * inputs * outputs < _LEAST_WINOGRAD_CYCLES * 2 * lanes
    tilings = list(Tiling.options(geometry))[: 1 if exact or is_small else None]
    options = [
        Gradient(tile, tiling, batch, groups, inputs, outputs, height, width, is_fused)
        for height, width in itertools.product(_block_sizes(inputs, lanes), _block_sizes(outputs // groups, lanes))
        for tile in [Tile.best(unit, multiplier, height, width, winograd.MOST_ROWS)]
        for tiling in tilings
        for is_fused in (True, False)[: 1 if is_small else 2]
    ]
    return fastest(kernel for kernel in options if kernel.is_feasible)


def _block_sizes(channels: int, lanes: int) -> list[int]:
    """Whole vectors, and the least that covers the channels in as many blocks."""
    sizes = {min(channels, lanes * vectors) for vectors in (1, 2, 3, 4, 6, 8, 12, 16)}
    return sorted(sizes | {even_part(channels, size) for size in sizes if size > 2 * lanes})


def best_resample(
    unit: VectorUnit, x: Tensor, rows: Samples, columns: Samples, outputs: int | None, blends: bool, may_pair: bool
) -> Resample | None:
    """None if none fits in scratch or if, to convolve to so many `outputs`, it is quicker to resize first."""
    image, lanes = (x.size(1), x.size(2), x.size(3)), unit.lanes(x.dtype)
    result, taps = (len(rows.low), len(columns.low), outputs or image[2]), (rows.low.shape[1], columns.low.shape[1])
    multiplier, ring, options = unit.multiplier(x.dtype, x.dtype, x.dtype), rows.span(1), []
    for strip in sorted(
        {ceil_div(result[1], count) for count in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)} | {min(result[1], 16)}
    ):
        span = columns.span(strip)
        slabs = sorted({min(result[2], lanes * vectors) for vectors in (1, 2, 3, 4, 8)})
        for slab, is_paired in itertools.product(slabs, (False, True)[: 1 + may_pair]):
            tile = (
                Tile.best(unit, multiplier, span, math.prod(taps) * slab, direct.MOST_ROWS, is_paired)
                if outputs
                else None
            )
            kind = PairedResample if is_paired else Resample
            options.append(kind(unit, tile, x.shape[0], image, result, taps, x.dtype, blends, slab, strip, span, ring))
    if not (options := [kernel for kernel in options if kernel.scratch_bytes < unit.cache]):
        return None
    kernel = fastest(options)
    # For each pixel of the large image: handing it over, and a sum that Winograd may well cut to a third.
    other = 20 * ceil_div(image[2], lanes) + image[2] * max(1, math.prod(taps) / 3) * ceil_div(result[2], lanes) / 2
    return None if outputs and kernel.cycles > kernel.planned_batch * result[0] * result[1] * other else kernel
