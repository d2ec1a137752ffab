"""Choosing a product's tiling: of those that fit the GPU, the one with the least estimate."""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from opkiln.dialects.stablehlo import sizes
from opkiln.lowering.kernels.gpu.gemm import Gemm, Product
from opkiln.lowering.kernels.gpu.panels import chunk_of
from opkiln.lowering.kernels.gpu.tiles import Multiplier, ThreadTile, Tile, WarpTile
from opkiln.lowering.kernels.gpu.units import WARP, GpuUnit
from opkiln.lowering.kernels.samples import samples, specialised

_rank: ContextVar[int] = ContextVar("rank", default=0)
# A workgroup's warps: down, across, and in slices.
_WARPS = ((1, 2, 4, 8), (1, 2, 4), (1, 2, 4))
_CHUNKS = (2, 4, 8)  # Of a line, in one slice's step.
# A step is unrolled, and more instructions than this gain nothing.
_LONGEST_STEP = 1300
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)
# With open sizes, only so many of the best at each sample are compared at all of them.
_FINALISTS = 4


@contextmanager
def taking(rank: int) -> Iterator[None]:
    """Inside, each product takes the tiling of that rank, where 0 is the best. This is how the model is checked."""
    token = _rank.set(rank)
    try:
        yield
    finally:
        _rank.reset(token)


def best_gemm(unit: GpuUnit, product: Product, may_split: bool = True) -> Gemm:
    ranked = _ranked(unit, product, may_split)
    return ranked[min(_rank.get(), len(ranked) - 1)]


@functools.lru_cache(256)
def _ranked(unit: GpuUnit, product: Product, may_split: bool) -> list[Gemm]:
    places = samples([(product.rows, product.columns, product.terms, product.layers)], product)[::-3]
    if places == [{}]:
        return candidates(unit, product, may_split)
    at_samples = [specialised(product, sample) for sample in places]
    options = dict.fromkeys(
        replace(k, product=product) for p in at_samples for k in candidates(unit, p, may_split)[:_FINALISTS]
    )
    fitting = [k for k in options if k.shared_bytes <= unit.shared]
    times = {
        k: [
            replace(k, product=p, splits=sizes.fixed(specialised(k.parts, at))).cycles
            for p, at in zip(at_samples, places, strict=True)
        ]
        for k in fitting
    }
    least = [min(column) for column in zip(*times.values(), strict=True)]
    # The worst slowdowns count most.
    return sorted(fitting, key=lambda k: sum((time / best) ** 4 for time, best in zip(times[k], least, strict=True)))


def candidates(unit: GpuUnit, product: Product, may_split: bool = True) -> list[Gemm]:
    """For fixed sizes: each tile with its best number of parts, the fastest first."""
    found = []
    for tile in _tiles(unit, product.multiplier):
        whole = Gemm(unit, product, tile)
        most = min(sizes.fixed(whole.steps), 4 * unit.processors // sizes.fixed(whole.items))
        options = [whole, *(replace(whole, splits=n) for n in _SPLITS[1:] if may_split and n <= most)]
        found.append(min(((k.cycles, k) for k in options), key=lambda pair: pair[0]))
    return [kernel for cycles, kernel in sorted(found, key=lambda pair: pair[0]) if cycles < math.inf]


@functools.cache
def _tiles(unit: GpuUnit, multiplier: Multiplier) -> list[Tile]:
    itemsize, found = multiplier.lhs.itemsize, list[Tile]()
    kind: type[Tile] = WarpTile if unit.has_tensor_cores and itemsize < 4 else ThreadTile
    for own, down, across, slices, chunks in itertools.product(kind.SHAPES, *_WARPS, _CHUNKS):
        rows, columns = own[0] * kind.IN_A_WARP[0] * down, own[1] * kind.IN_A_WARP[1] * across
        terms = chunks * slices * chunk_of(multiplier.lhs)
        stage = (rows + columns) * terms * itemsize
        # Only copies that bypass the registers can be several steps ahead.
        stages = min(4, max(2, unit.shared * 3 // 4 // stage)) if unit.has_tensor_cores else 2
        tile = kind(multiplier, rows, columns, terms, own, slices, stages)
        is_short = tile.work.instructions <= _LONGEST_STEP * tile.threads / WARP
        is_fitting = WARP < tile.threads <= unit.threads and tile.shared_bytes(stages) <= unit.shared
        # Each slice finishes a share of a thread's vectors.
        if is_fitting and is_short and tile.sums >= 4 * slices:
            found.append(tile)
    return found
