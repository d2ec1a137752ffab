"""Winograd's convolution: transform patches, multiply at each point, and transform back.

In float32, a patch whose results are not finite is done again directly. The transforms see to it that this takes in
the patches and the filters for which the algorithm would show in the result.
For bytes, the transforms are scaled to whole numbers and fit 16 bits. Sums may wrap: the results are still exact.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.algorithms import toom_cook
from opkiln.lowering.algorithms.geometry import Pixel
from opkiln.lowering.algorithms.winograd_tiling import Tiling
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Condition, Index, Pointer, Vec, ceil_div, loop, smaller
from opkiln.lowering.kernels.costs import CACHE_RATE, HANDOVER_RATE, MEMORY_RATE, SHARED_CACHE
from opkiln.lowering.kernels.cpu.direct import Direct, DirectBody, Turn
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.patches import (
    fetch_inputs,
    odd_pitch,
    transform_cycles,
)
from opkiln.lowering.kernels.cpu.tile import Chunks, Fetch, Tile
from opkiln.lowering.kernels.cpu.transforms import InputTransform

MOST_ROWS = 14
# Enough to keep the multipliers busy. Each row repeats the code of the epilogue.
MOST_REDONE_ROWS = 4
_REDO_BYTES = 8 << 10  # Of scratch, for the direct sum.
# With no more than this many, fetching their lines costs more than it saves.
_CACHED_RESULTS = 1 << 20


@dataclass(frozen=True)
class Winograd(CpuKernel):
    """Operands: the image, the transformed weights, for floats `direct`'s weights, and unless fused the input."""

    inputs: InputTransform
    direct: Direct  # With few rows, and panels like ours.
    # Whether each block transforms its own input, which then never leaves the L2 cache.
    is_fused: bool
    name = "winograd"

    @property
    def batch(self) -> Size:
        return self.inputs.batch

    @property
    def tile(self) -> Tile:
        return self.inputs.tile

    @property
    def tiling(self) -> Tiling:
        return self.inputs.tiling

    @property
    def is_integer(self) -> bool:
        return self.tile.multiplier.sum.kind == "i"

    @property
    def tile_bytes(self) -> int:
        """Of transformed input."""
        return self.inputs.tile_pitch * self.tile.multiplier.input.itemsize

    @property
    def depth(self) -> int:
        """Terms in the sum at one point."""
        return self.inputs.depth // self.direct.groups

    @cached_property
    def chunks(self) -> Chunks:
        """A run is one phase, or all of them where they lie together and none would be worth skipping."""
        is_short = self.inputs.channels < 16 or self.tiling.used_points == self.tiling.points
        runs = 1 if is_short and self.direct.groups == 1 else self.tiling.phases
        steps = self.depth // runs // self.tile.multiplier.depth
        return Chunks(runs, steps, runs * steps if self.is_integer else self.tiling.most_terms)

    @cached_property
    def patch_pitch(self) -> int:
        """Products are kept as [patch, point, channel of the panel]."""
        return odd_pitch(self.tiling.points * self.tile.width)

    @cached_property
    def weight_bytes(self) -> int:
        return (
            self.direct.panels
            * self.tiling.points
            * self.depth
            * self.tile.width
            * self.tile.multiplier.weight.itemsize
        )

    @property
    def weights_stay(self) -> bool:
        """Whether they fit in the L2 cache, which is mostly twice the smallest."""
        return self.weight_bytes < self.tile.unit.cache * 1.3

    @cached_property
    def tiles(self) -> Size:
        return ceil_div(self.batch * self.tiling.patches, self.tile.rows)

    @cached_property
    def shares_weights(self) -> Size:
        return self.is_fused or self.weight_bytes < self.tiles * self.tile_bytes

    @cached_property
    def block_tiles(self) -> int:
        """As many as fit in scratch, which may be none, unless that would push the weights out of the cache."""
        products = self.tile.rows * self.patch_pitch * self.tile.multiplier.sum.itemsize
        room = self.tile.unit.scratch - 4 * self.inputs.channels - _REDO_BYTES
        most = max(0, room // (products + self.tile_bytes * self.is_fused))
        return min(most, 2) if self.weights_stay else most

    @cached_property
    def cycles(self) -> float:
        tiling, tile, direct, chunks = self.tiling, self.tile, self.direct, self.chunks
        patches, groups = fixed(self.batch * tiling.patches), tiling.geometry.phases * direct.groups
        tiles = fixed(self.tiles)
        points = tiling.points if chunks.runs < tiling.phases else tiling.used_points
        steps = points * chunks.runs * (chunks.steps + 1) + tiling.points * 4 * chunks.count
        products = groups * tile.cycles(patches, direct.outputs, steps)
        if not self.weights_stay:
            passes = max(ceil_div(tiles, self.block_tiles), 2 * bool(self.shares_weights))
            fetches = passes * self.weight_bytes / (CACHE_RATE * tile.unit.beats)
            products = max(products, fetches) + 0.15 * min(products, fetches)
        vectors = patches * groups * ceil_div(direct.outputs, tile.lanes)
        total = products + vectors * (transform_cycles(tiling.matrices("output")) + tiling.outputs)
        total += patches * direct.panels * (10 + tiling.outputs)
        # An odd item out keeps a second worker waiting.
        items = tiles * (1 if self.shares_weights else direct.panels)
        total *= 1 + items % 2 / items
        if self.is_fused:
            return total + self.inputs.cycles
        handed_over = tiles * self.tile_bytes * (1 if self.shares_weights else 1.5)
        # What the shared cache cannot hold is also fetched before it is written, and written back.
        spilled = 2 * max(0, tiles * self.tile_bytes - SHARED_CACHE / 2)
        return total + (handed_over / HANDOVER_RATE + spilled / MEMORY_RATE) / tile.unit.beats

    @property
    def grain(self) -> Size:
        return 1 if self.weights_stay else code.even_part(self.tiles, self.block_tiles)

    @property
    def items(self) -> Size:
        return self.tiles * sizes.choose(self.shares_weights, 1, self.direct.panels)

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        body, rows = _Body(self, operands, output), self.tile.rows
        for first_panel, first_tile, end in code.rows(start, stop, self.tiles):
            for block, tiles in code.blocks(first_tile, end, self.block_tiles):
                # Rows past the last patch multiply whatever is in memory, and nothing reads their products.
                patches = smaller(tiles * rows, self.batch * self.tiling.patches - block * rows)
                inputs = body.transformed(block, patches)
                for panel in loop(0, sizes.choose(self.shares_weights, self.direct.panels, 1)):
                    body.multiply(inputs, block, tiles, first_panel + panel)
                    for slot in loop(0, patches):
                        body.finish(block * rows + slot, slot, first_panel + panel)

    def __str__(self) -> str:
        return f"{self.tiling}, {self.tile}, {'one pass' if self.is_fused else 'two passes'}"


def _divide_wrapped(x: Vec, scale: int) -> Vec:
    """From a multiple of `scale` modulo 2 ** 32. An odd factor has an inverse, and each factor of two costs a bit."""
    twos = toom_cook.twos_in(scale)
    inverse = (pow(scale // twos, -1, 1 << 32) + (1 << 31)) % (1 << 32) - (1 << 31)
    return (x * inverse).apply("arith.shrsi", x.like(twos.bit_length() - 1))


class _Body:
    def __init__(self, plan: Winograd, operands: Sequence[Pointer], output: Output) -> None:
        self.plan, self.output = plan, output
        self.image, self.weights, *rest = operands
        self.direct = None if plan.is_integer else DirectBody(plan.direct, self.image, rest[0], output, 1)
        count = plan.block_tiles * plan.tile.rows * plan.patch_pitch
        self.products = output.scratch.take(count, plan.tile.multiplier.sum)
        if plan.is_fused:
            self.zeros = output.scratch.filled(plan.inputs.channels, self.image.dtype, plan.inputs.pad_value)
            self.inputs = output.scratch.take(plan.block_tiles * plan.inputs.tile_pitch, plan.tile.multiplier.input)
        else:
            self.inputs = rest[-1]

    def transformed(self, block: Index, patches: Index) -> Pointer:
        plan = self.plan
        if not plan.is_fused:
            return self.inputs + block * plan.inputs.tile_pitch
        for slot in loop(0, patches):
            plan.inputs.transform(self.image, self.zeros, block * plan.tile.rows + slot, self.inputs, slot)
        return self.inputs

    def multiply(self, inputs: Pointer, block: Index, tiles: Index, panel: Index) -> None:
        plan, tile = self.plan, self.plan.tile
        phase, group, column = code.unravel(panel, [plan.direct.groups, plan.direct.columns])
        inputs += group * plan.direct.group_pitch

        def emit(width: int) -> None:
            for point in loop(0, plan.tiling.points):
                self.fetch_ahead(block, tiles, panel, point, width)
                weights = self.weights + (panel * plan.tiling.points + point) * (plan.depth * tile.width)
                is_used = partial(plan.tiling.is_used, point=point, output_phase=phase)
                for chunk in loop(0, plan.chunks.count):
                    for slot in loop(0, tiles):
                        source = inputs + (slot * plan.inputs.tile_pitch + point * plan.inputs.point_pitch)
                        sums = self.add_chunk(tile.zeros(width), source, weights, is_used, chunk, slot, tiles)
                        place = self.products + (slot * (tile.rows * plan.patch_pitch) + point * tile.width)
                        tile.keep(sums, place, plan.patch_pitch, adds=code.less(0, chunk))

        tile.by_width(plan.direct.outputs, column, emit)

    def fetch_ahead(self, block: Index, tiles: Index, panel: Index, point: Index, width: int) -> None:
        """The transforms would wait for memory, so each point's products overlap a part of that."""
        plan, tiling, direct, rows = self.plan, self.plan.tiling, self.plan.direct, self.plan.tile.rows
        if plan.is_fused:
            for slot in loop(0, tiles):
                turn = (panel * tiling.points + point) * tiles + slot
                fetch_inputs(tiling, self.image, block * rows, turn, direct.panels * tiling.points, rows)
        results = plan.batch * tiling.geometry.pixels * direct.panels * plan.tile.width
        fetch = partial(self.fetch_results, block, tiles, panel, point, width)
        code.branch(code.holds(results > _CACHED_RESULTS), fetch)

    def fetch_results(self, block: Index, tiles: Index, panel: Index, point: Index, width: int) -> None:
        tiling, direct, tile = self.plan.tiling, self.plan.direct, self.plan.tile
        phase, group, column = code.unravel(panel, [direct.groups, direct.columns])
        for slot in loop(point, tiles * tile.rows, tiling.points):
            first = tiling.locate(block * tile.rows + slot)
            for i in loop(0, tiling.outputs):
                pixel, _ = tiling.geometry.destination(tiling.output(first, i), phase)
                self.output.prefetch(pixel, group * direct.outputs + column * tile.width, width)

    def add_chunk(
        self,
        sums: list[Vec],
        inputs: Pointer,
        weights: Pointer,
        is_used: Callable[[Index], Condition],
        chunk: Index,
        slot: Index,
        slots: Index,
    ) -> list[Vec]:
        plan, tile, layout = self.plan, self.plan.tile, self.plan.inputs
        first_run, runs, first_step, steps = plan.chunks[chunk]

        def add_run(i: Index, sums: list[Vec]) -> list[Vec]:
            run = first_run + i
            start = run * layout.channels + first_step * tile.multiplier.depth
            own = weights + (run * plan.chunks.steps + first_step) * tile.step_weights
            rows = [inputs + (start + row * layout.row_pitch) for row in range(tile.rows)]
            fetches = [tile.fetching(own + runs * steps * tile.step_weights, steps, slot, slots)]
            if not plan.is_fused:
                fetches.append(
                    Fetch(inputs + (layout.point_pitch + start * tile.rows), tile.rows * tile.multiplier.depth)
                )
            counts = plan.chunks.runs < plan.tiling.phases or is_used(run)
            return code.update_if(counts, sums, lambda: tile.accumulate(sums, rows, own, steps, fetches))

        return code.fold(0, runs, sums, add_run)

    def finish(self, patch: Index, slot: Index, panel: Index) -> None:
        plan, tile, tiling, direct = self.plan, self.plan.tile, self.plan.tiling, self.plan.direct
        phase, group, column = code.unravel(panel, [direct.groups, direct.columns])
        first, products = tiling.locate(patch), self.products + slot * plan.patch_pitch
        pixels = [tiling.output(first, i) for i in range(tiling.outputs)]
        places = [(tiling.geometry.exists(pixel), *tiling.geometry.destination(pixel, phase)) for pixel in pixels]

        lanes = max(tile.lanes, math.gcd(self.output.least_lanes, tile.width))
        vectors = tile.width // lanes

        def write(width: int, vector: Index, totals: list[Vec]) -> list[Vec]:
            source = products + vector * lanes
            channel = group * direct.outputs + column * tile.width + vector * lanes
            values = [(source + point * tile.width).load(lanes) for point in range(tiling.points)]
            results = toom_cook.transform(tiling.matrices("output"), values)
            if plan.is_integer:
                results = [_divide_wrapped(x, tiling.scale) for x in results]
            for result, (inside, pixel, exists) in zip(results, places, strict=True):
                code.branch(inside & exists, partial(self.output.write, result.pick(range(width)), pixel, channel))
            return [totals[0] + code.total(results)]

        whole, rest = divmod(direct.outputs, lanes)
        count = smaller(vectors, whole - column * vectors) if direct.outputs % tile.width else vectors
        totals = code.fold(0, count, [Vec.full(0, products.dtype, lanes)], partial(write, lanes))
        (total,) = code.update_if(bool(rest) and code.less(count, vectors), totals, partial(write, rest, count, totals))
        if self.direct:
            code.branch(total.is_finite(), lambda: None, partial(self.redo_directly, self.direct, first, panel))

    def redo_directly(self, direct: DirectBody, first: Pixel, panel: Index) -> None:
        tiling, rows = self.plan.tiling, direct.plan.tile.rows

        def pixel(index: Index) -> Pixel:
            """The first output stands in for one that does not exist."""
            exists = code.less(index, tiling.outputs) & tiling.geometry.exists(tiling.output(first, index))
            return tiling.output(first, code.choose(exists, index, 0))

        for start in loop(0, tiling.outputs, rows):
            pixels = [pixel(start + row) for row in range(rows)]
            for chunk in loop(0, direct.plan.chunks.count):
                direct.tile(pixels, panel, chunk, Turn(0, 1, 0))
