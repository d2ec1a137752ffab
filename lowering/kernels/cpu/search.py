"""The kernels that could do a job, and the one whose estimate is the least. No shape is known by name."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np

from opkiln.dialects.stablehlo import mlir
from opkiln.dialects.stablehlo.sizes import Shape, Size, fixed
from opkiln.lowering.algorithms import toom_cook
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.algorithms.resampling import Resampling
from opkiln.lowering.algorithms.winograd_tiling import Tiling
from opkiln.lowering.kernels import costs
from opkiln.lowering.kernels.code import ceil_div, even_part
from opkiln.lowering.kernels.cpu import direct, winograd
from opkiln.lowering.kernels.cpu.direct import Direct
from opkiln.lowering.kernels.cpu.gradient import Gradient
from opkiln.lowering.kernels.cpu.matmul import Matmul
from opkiln.lowering.kernels.cpu.packing import Packing
from opkiln.lowering.kernels.cpu.paired import Paired, PairedResample
from opkiln.lowering.kernels.cpu.patch_guard import PatchGuard
from opkiln.lowering.kernels.cpu.resample import Resample
from opkiln.lowering.kernels.cpu.tile import Tile
from opkiln.lowering.kernels.cpu.transforms import InputTransform
from opkiln.lowering.kernels.cpu.units import FLOAT32, Multiplier, VectorUnit
from opkiln.lowering.kernels.cpu.winograd import Winograd
from opkiln.lowering.kernels.samples import Sample, samples, specialised, variables_in
from opkiln.lowering.kernels.versions import Version, choose_versions
from opkiln.signature import Array, DType

# With fewer, time goes to reading the weights.
_LEAST_PAIRED_TILES = 4
_MOST_VERSIONS = 3
# What to choose a tile for, where a matrix has an open side.
_USUAL_SIDE = 240

_Option = TypeVar("_Option")


class WeightCost(NamedTuple):
    """Cycles for a byte of packed weights: to make it at each call, and to fetch it, which other work can hide."""

    making: float
    fetching: float

    def total(self, kernel: Direct | Winograd) -> float:
        """With all the kernel's other work."""
        # Shared weights reach each of two cores no sooner than they would reach one.
        fetching = kernel.weight_bytes * self.fetching * (1 + bool(kernel.shares_weights))
        making = kernel.weight_bytes * self.making * (costs.PACKING_IN_SCRATCH if Packing.suits(kernel) else 1)
        cycles = max(kernel.cycles, fetching) + min(kernel.cycles, fetching) * costs.OVERLAP + making
        if isinstance(kernel, Direct):
            return cycles * costs.DIRECT_DISCOUNT
        return cycles + (0 if kernel.is_fused else kernel.inputs.cycles + costs.DISPATCH_CYCLES)


class ValueLimits(NamedTuple):
    """For a convolution of bytes: what no weight and no sum exceeds in magnitude."""

    weight: int
    sum: int

    @classmethod
    def of(cls, weights: Array) -> "ValueLimits":
        """In powers of two, so that like layers share a search."""
        columns = weights.reshape(-1, weights.shape[-1])
        largest = max(abs(part.sum(0, np.int64)).max() for part in (columns.clip(min=0), columns.clip(max=0)))
        return cls(128 if weights.dtype.kind == "i" else 256, 256 << int(largest).bit_length())

    def allow(self, tiling: Tiling) -> bool:
        """Whether the transforms fit 16 bits, and the sums what the scale leaves of 32."""
        transformed = max(256 * tiling.growth("input"), self.weight * tiling.growth("filter"))
        return transformed < 2**15 and self.sum * toom_cook.twos_in(tiling.scale) <= 2**31


class Job(NamedTuple):
    """A convolution, as the search sees it."""

    plain: Direct  # With any tile.
    geometry: Geometry  # With the taps that `plain` may read as one.
    weights: WeightCost
    limits: ValueLimits | None


def fastest(options: Iterable[_Option], cost: Callable[[_Option], float] = attrgetter("cycles")) -> _Option:
    return min(options, key=cost)


@functools.lru_cache(1024)
def best_direct(any_tile: Direct) -> Direct:
    tiles = Tile.options(any_tile.tile.unit, any_tile.tile.multiplier, direct.MOST_ROWS)
    layouts = (False,) if any_tile.geometry.is_pointwise else (False, True)
    return fastest(replace(any_tile, tile=tile, by_rows=by_rows) for tile in tiles for by_rows in layouts)


@functools.lru_cache(1024)
def best_convolution(job: Job, may_transform: bool, may_pair: bool) -> Direct | Winograd:
    """For fixed sizes: the best direct kernel, or one with fewer products."""
    plain = best_direct(job.plain)
    options: list[Direct | Winograd] = [plain]
    if may_transform and plain.cycles >= costs.LEAST_WINOGRAD_CYCLES:
        options += _winograds(plain, job.geometry, job.limits) if job.geometry.axes else []
        options += _paired(plain) if may_pair else []
    return fastest(options, job.weights.total)


def convolution_versions(
    job: Job, image: Shape, may_transform: bool, may_pair: bool
) -> list[Version[Direct | Winograd]]:
    """One for fixed sizes. Open ones are searched at several samples."""
    if not variables_in(job):
        return [Version(best_convolution(job, may_transform, may_pair))]

    def best_at(sample: Sample) -> Direct | Winograd:
        return _for_job(best_convolution(specialised(job, sample), may_transform, may_pair), job)

    # Weights that arrive at run time would be packed at each call for every version.
    most = 1 if job.weights.making else _MOST_VERSIONS
    places = samples([image, job.geometry.outputs], job)
    pixels = job.plain.batch * job.geometry.pixels
    versions = choose_versions(best_at, job.weights.total, places, pixels, most)
    first, is_taken = versions[0]
    if (
        most == 1
        or type(first) is not Direct
        or first.weight_bytes < costs.LEAST_WEIGHTS_FOR_SHORT_TILE
        or first.tile.rows < 4
    ):
        return versions
    # Deep layers of small images have fewer pixels than a tile has rows. A shorter tile can share the packed weights.
    short = replace(first, tile=replace(first.tile, rows=first.tile.rows // 2), by_rows=False)
    is_short = is_taken * (pixels <= short.tile.rows)
    versions[:1] = [Version(short, is_short), Version(first, is_taken - is_short)]
    return [version for version in versions if version.is_taken != 0]


def _for_job(kernel: Direct | Winograd, job: Job) -> Direct | Winograd:
    """The same choices, on the job's own sizes."""
    resized = functools.partial(replace, geometry=job.plain.geometry, batch=job.plain.batch)
    if isinstance(kernel, Direct):
        return resized(kernel)
    tiling = kernel.tiling.over(
        next(view for view, channels in _views(job.plain, job.geometry) if channels == kernel.inputs.channels)
    )
    return Winograd(
        replace(kernel.inputs, tiling=tiling, batch=job.plain.batch), resized(kernel.direct), kernel.is_fused
    )


def _paired(plain: Direct) -> list[Paired]:
    tiles = Tile.options(plain.tile.unit, plain.tile.multiplier, direct.MOST_ROWS, is_paired=True)
    kernels = [
        Paired(tile, plain.geometry, plain.batch, plain.run, 1, plain.group_pitch, plain.outputs) for tile in tiles
    ]
    return [kernel for kernel in kernels if kernel.block_tiles and kernel.tiles >= _LEAST_PAIRED_TILES]


def _views(plain: Direct, geometry: Geometry) -> list[tuple[Geometry, int]]:
    """The ways to see the image, each with its channels."""
    last, depth = geometry.axes[-1], plain.group_pitch
    views = [(geometry, depth * plain.groups)]
    if plain.run > depth and depth < costs.FEW_CHANNELS and 1 < last.stride < last.taps:
        # With few channels, the pixels of one stride fill a vector better together.
        size, taps, channels = last.size // last.stride, ceil_div(last.taps, last.stride), depth * last.stride
        is_partial = last.taps % last.stride > 0
        view = geometry.with_last(stride=1, size=size, taps=taps, pitch=channels, has_partial_tap=is_partial)
        views.append((view, channels))
    return views


def _winograds(plain: Direct, geometry: Geometry, limits: ValueLimits | None) -> Iterator[Winograd]:
    multiplier = plain.tile.unit.words if limits else plain.tile.multiplier
    tiles = list(Tile.options(plain.tile.unit, multiplier, winograd.MOST_ROWS))
    for view, channels in _views(plain, geometry):
        for tiling in itertools.islice(Tiling.options(view, limits is not None), 1, None):
            if limits and (channels // plain.groups % multiplier.depth or not limits.allow(tiling)):
                continue
            if not limits and not PatchGuard(plain.tile.unit, tiling, channels // plain.groups).can_pass:
                continue
            patches = fixed(plain.batch * tiling.patches)
            for tile in sorted(tiles, key=lambda tile: tile.cycles(patches, plain.outputs, 1))[:10]:
                inputs = InputTransform(tile, tiling, plain.batch, channels, plain.groups, plain.pad_value)
                rows = even_part(tiling.outputs, min(tile.rows, winograd.MOST_REDONE_ROWS))
                redo = replace(plain, tile=replace(tile, rows=rows), by_rows=False)
                kernels = [Winograd(inputs, redo, is_fused) for is_fused in (True, False)]
                yield from (kernel for kernel in kernels if kernel.block_tiles)


def best_matmul(unit: VectorUnit, dtype: DType, stack: Size, rows: Size, depth: Size, columns: Size) -> Matmul:
    wide = (
        np.result_type(mlir.signed(dtype), np.int32) if dtype.kind in "iu" else unit.multiplier(dtype, dtype, dtype).sum
    )
    shape = [size if isinstance(size, int) else _USUAL_SIDE for size in (rows, columns)]
    return Matmul(
        Tile.best(unit, Multiplier(wide, wide, wide), shape[0], shape[1], direct.MOST_ROWS), stack, rows, depth, columns
    )


def best_gradient(
    unit: VectorUnit, geometry: Geometry, batch: Size, groups: int, inputs: int, outputs: int, exact: bool
) -> Gradient:
    def best_at(sample: Sample) -> Gradient:
        kernel = _best_gradient(
            unit, specialised(geometry, sample), fixed(specialised(batch, sample)), groups, inputs, outputs, exact
        )
        return replace(kernel, tiling=kernel.tiling.over(geometry), batch=batch)

    places = samples([(batch, *geometry.outputs)], geometry)
    return choose_versions(best_at, lambda kernel: kernel.cycles, places, batch * geometry.pixels, 1)[0].kernel


def _best_gradient(
    unit: VectorUnit, geometry: Geometry, batch: int, groups: int, inputs: int, outputs: int, exact: bool
) -> Gradient:
    multiplier, lanes = unit.multiplier(FLOAT32, FLOAT32, FLOAT32), unit.lanes(FLOAT32)
    is_small = batch * geometry.pixels * geometry.taps * inputs * outputs < costs.LEAST_WINOGRAD_CYCLES * 2 * lanes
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
    unit: VectorUnit, x: Shape, dtype: DType, axes: Sequence[Resampling], outputs: int | None, may_pair: bool
) -> Resample | None:
    """None if none fits in scratch or if, to convolve to so many `outputs`, it is quicker to resize first."""
    (rows, columns), lanes, multiplier = axes, unit.lanes(dtype), unit.multiplier(dtype, dtype, dtype)
    image, taps = (x[1], x[2], fixed(x[3])), (rows.taps, columns.taps)
    result, blends, options = (rows.outputs, columns.outputs, outputs or image[2]), rows.flags is not None, []
    if isinstance(width := result[1], int):
        strips = {ceil_div(width, count) for count in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)} | {min(width, 16)}
    else:
        strips = {16, 32, 64, 128, 256}
    ring, slabs = rows.span(1), sorted({min(result[2], lanes * vectors) for vectors in (1, 2, 3, 4, 8)})
    for strip in sorted(strips):
        if ring is None or (span := columns.span(strip) if outputs else 1) is None:
            return None
        for slab, is_paired in itertools.product(slabs, (False, True)[: 1 + may_pair]):
            tile = (
                Tile.best(unit, multiplier, span, math.prod(taps) * slab, direct.MOST_ROWS, is_paired)
                if outputs
                else None
            )
            kind = PairedResample if is_paired else Resample
            options.append(kind(unit, tile, x[0], image, result, taps, dtype, blends, slab, strip, span, ring))
    if not (options := [kernel for kernel in options if kernel.scratch_bytes < unit.scratch]):
        return None
    places = samples([x, result])
    sample = places[len(places) * 2 // 3]
    kernel = fastest(options, lambda kernel: specialised(kernel, sample).cycles)
    # For each pixel of the large image: handing it over, and a sum that Winograd may well cut to a third.
    other = 20 * ceil_div(image[2], lanes) + image[2] * max(1, math.prod(taps) / 3) * ceil_div(result[2], lanes) / 2
    pixels = fixed(specialised(x[0] * result[0] * result[1], sample))
    return None if outputs and specialised(kernel, sample).cycles > pixels * other else kernel
