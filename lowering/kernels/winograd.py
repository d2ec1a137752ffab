"""Winograd's convolution in float32: transform patches, multiply at each point, and transform back.

The transforms would spread a NaN or an infinity over its patch, so such a patch is done again directly.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce

from opkiln.lowering.kernels import code, toom_cook
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop, smaller
from opkiln.lowering.kernels.direct import Direct, DirectBody
from opkiln.lowering.kernels.epilogue import Output
from opkiln.lowering.kernels.kernel import CACHE_RATE, HANDOVER_RATE, Kernel
from opkiln.lowering.kernels.tile import Fetch, Tile
from opkiln.lowering.kernels.tiling import Tiling, odd_pitch, transform_into

MOST_ROWS = 14
_FLOAT = 4


@dataclass(frozen=True)
class InputTransform(Kernel):
    """Writes transformed patches as [tile of patches, point, patch, phase, channel]. Operand: the image."""

    tile: Tile
    tiling: Tiling
    batch: int | None
    channels: int
    name = "winograd_input"
    fuses = False

    @property
    def depth(self) -> int:
        return self.tiling.phases * self.channels

    @property
    def is_narrow(self) -> bool:
        """Whether all the phases of a point fit in one vector."""
        return self.depth <= self.tile.lanes and self.tiling.phases <= 4

    @property
    def row_pitch(self) -> int:
        return code.round_up(self.depth, self.tile.lanes)

    @property
    def point_pitch(self) -> int:
        return odd_pitch(self.tile.rows * self.row_pitch)

    @property
    def tile_pitch(self) -> int:
        return self.tiling.points * self.point_pitch

    @cached_property
    def cycles(self) -> float:
        tiling = self.tiling
        vectors = 1 if self.is_narrow else tiling.phases * ceil_div(self.channels, self.tile.lanes)
        patch = vectors * tiling.cycles(tiling.matrices("input")) + tiling.phases * (tiling.points + 10)
        return self.planned_batch * tiling.patches * patch

    def items(self, batch: Index) -> Index:
        return batch * self.tiling.patches

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        zeros = code.filled_scratch(self.channels, operands[0])
        for patch in loop(start, stop):
            # The lines may still be in the cache of the core that read them in the last call.
            upcoming = self.place(output.memory, patch + 1)
            for point in loop(0, self.tiling.points if os.environ.get("PW", "1") == "1" else 0):
                (upcoming + point * self.point_pitch).prefetch_run(self.depth, write=True)
            self.transform(operands[0], zeros, patch, output.memory, patch)

    def place(self, memory: Pointer, slot: Index) -> Pointer:
        return memory + (slot // self.tile.rows * self.tile_pitch + slot % self.tile.rows * self.row_pitch)

    def transform(self, image: Pointer, zeros: Pointer, patch: Index, memory: Pointer, slot: Index) -> None:
        tiling, lanes, place = self.tiling, self.tile.lanes, self.place(memory, slot)
        matrices = tiling.matrices("input")
        if self.is_narrow:
            phases = [tiling.inputs(image, zeros, patch, phase) for phase in range(tiling.phases)]
            values = [Vec.join([at.load(self.channels) for at in point]) for point in zip(*phases, strict=True)]
            spare = [*range(self.depth), *[-1] * (lanes - self.depth)]
            return transform_into(matrices, [value.pick(spare) for value in values], place, self.point_pitch)
        for phase in loop(0, tiling.phases):
            pixels = tiling.inputs(image, zeros, patch, phase)
            for channel, width in code.cover(self.channels, lanes):
                values = [(pixel + channel).load(width) for pixel in pixels]
                transform_into(matrices, values, place + (phase * self.channels + channel), self.point_pitch)
        return None


@dataclass(frozen=True)
class FilterTransform(Kernel):
    """From weights [panel, tap, element] to [panel, point, element], for those that arrive at run time."""

    tiling: Tiling
    panels: int
    elements: int
    lanes: int
    batch: int | None = 1
    name = "winograd_filter"
    fuses = False

    @property
    def cycles(self) -> float:
        return self.panels * self.elements // self.lanes * self.tiling.points * 8

    def items(self, batch: Index) -> Index:
        return self.panels * self.elements // self.lanes

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        taps = reduce(int.__mul__, (cut.taps for cut in self.tiling.cuts))
        for item in loop(start, stop):
            panel, element = code.unravel(item * self.lanes, [self.elements])
            source = operands[0] + (panel * (taps * self.elements) + element)
            values = [(source + tap * self.elements).load(self.lanes) for tap in range(taps)]
            place = output.memory + (panel * (self.tiling.points * self.elements) + element)
            transform_into(self.tiling.matrices("filter"), values, place, self.elements)


@dataclass(frozen=True)
class Winograd(Kernel):
    """Operands: the image, `direct`'s weights, the transformed weights and, unless fused, the transformed input."""

    inputs: InputTransform
    direct: Direct  # With one row, and panels like ours.
    batch: int | None
    # Whether each block transforms its own input, which then never leaves the L2 cache.
    is_fused: bool
    name = "winograd"

    @property
    def tile(self) -> Tile:
        return self.inputs.tile

    @property
    def tiling(self) -> Tiling:
        return self.inputs.tiling

    @cached_property
    def patch_pitch(self) -> int:
        """Products are kept as [patch, point, channel of the panel]."""
        return odd_pitch(self.tiling.points * self.tile.width)

    @cached_property
    def piece_steps(self) -> int:
        """The sum at a point is cut into pieces that are short enough to be accurate."""
        return ceil_div(self.inputs.depth, ceil_div(self.inputs.depth, self.tiling.most_terms))

    @cached_property
    def weight_bytes(self) -> int:
        return self.direct.panels * self.tiling.points * self.inputs.depth * self.tile.width * _FLOAT

    @cached_property
    def tiles(self) -> int:
        return ceil_div(self.planned_batch * self.tiling.patches, self.tile.rows)

    @cached_property
    def shares_weights(self) -> bool:
        return self.is_fused or self.weight_bytes < self.tiles * self.inputs.tile_pitch * _FLOAT

    @cached_property
    def block_tiles(self) -> int:
        """0 if not even one tile fits."""
        floats = self.tile.rows * self.patch_pitch + self.inputs.tile_pitch * self.is_fused
        room = self.tile.unit.cache - self.inputs.channels * _FLOAT - (16 << 10)
        most = max(0, room // (floats * _FLOAT))
        if self.weight_bytes < self.tile.unit.cache * 1.3:
            most = min(most, int(os.environ.get("WB", 2)))
        return most

    @cached_property
    def cycles(self) -> float:
        tiling, tile, direct = self.tiling, self.tile, self.direct
        patches, phases = self.planned_batch * tiling.patches, tiling.geometry.phases
        steps = self.inputs.depth + 3 * ceil_div(self.inputs.depth, self.piece_steps)
        products = phases * tiling.points * tile.cycles(patches, direct.outputs, steps)
        if self.weight_bytes > tile.unit.cache * 1.3:
            passes = max(ceil_div(self.tiles, self.block_tiles), 2 * self.shares_weights)
            fetches = passes * self.weight_bytes / CACHE_RATE
            products = max(products, fetches) + 0.15 * min(products, fetches)
        vectors = patches * phases * ceil_div(direct.outputs, tile.lanes)
        total = products + vectors * (tiling.cycles(tiling.matrices("output")) + tiling.outputs)
        # An odd item out keeps a second worker waiting.
        items = self.tiles * (1 if self.shares_weights else direct.panels)
        total *= 1 + items % 2 / items
        if self.is_fused:
            return total + self.inputs.cycles
        return total + self.tiles * self.inputs.tile_pitch * _FLOAT * (1.5 - 0.5 * self.shares_weights) / HANDOVER_RATE

    def items(self, batch: Index) -> Index:
        tiles = ceil_div(batch * self.tiling.patches, self.tile.rows)
        return tiles if self.shares_weights else tiles * self.direct.panels

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        body = _Body(self, batch, operands, output)
        if self.shares_weights:
            body.sweep(start, stop, 0, self.direct.panels)
        else:
            for panel, first, end in code.rows(start, stop, ceil_div(body.patches, self.tile.rows)):
                body.sweep(first, end, panel, 1)

    def __str__(self) -> str:
        return f"{self.tiling}, {self.tile.rows} x {self.tile.width} tile, {'one pass' if self.is_fused else 'two passes'} b{self.block_tiles}"


class _Body:
    def __init__(self, plan: Winograd, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        self.plan, self.output, self.patches = plan, output, batch * plan.tiling.patches
        self.image, plain_weights, self.weights = operands[:3]
        self.redo = DirectBody(plan.direct, batch * plan.direct.geometry.pixels, self.image, plain_weights, output, 1)
        self.products = code.scratch(plan.block_tiles * plan.tile.rows * plan.patch_pitch, self.image)
        if plan.is_fused:
            self.zeros = code.filled_scratch(plan.inputs.channels, self.image)
            self.transformed = code.scratch(plan.block_tiles * plan.inputs.tile_pitch, self.image)
        else:
            self.transformed = operands[3]

    def sweep(self, first_tile: Index, end_tile: Index, first_panel: Index, panels: int) -> None:
        plan, rows = self.plan, self.plan.tile.rows
        for block, tiles in code.blocks(first_tile, end_tile, plan.block_tiles):
            # Rows past the last patch multiply whatever is in memory, and nothing reads their products.
            first, count = block * rows, smaller(tiles * rows, self.patches - block * rows)
            if plan.is_fused:
                for slot in loop(0, count):
                    plan.inputs.transform(self.image, self.zeros, first + slot, self.transformed, slot)
            inputs = self.transformed + (0 if plan.is_fused else block * plan.inputs.tile_pitch)
            for panel in loop(0, panels):
                for point in loop(0, plan.tiling.points):
                    self.multiply(inputs, tiles, first_panel + panel, point)
                for slot in loop(0, count):
                    self.finish(first + slot, self.products + slot * plan.patch_pitch, first_panel + panel)

    def multiply(self, inputs: Pointer, tiles: Index, panel: Index, point: Index) -> None:
        plan, tile, layout = self.plan, self.plan.tile, self.plan.inputs
        for step in loop(0, layout.depth, plan.piece_steps):
            steps = code.part(layout.depth, step, plan.piece_steps)
            weights = self.weights + code.ravel([panel, point, step, 0], [plan.tiling.points, layout.depth, tile.width])
            for slot in loop(0, tiles):
                source = inputs + (slot * layout.tile_pitch + point * layout.point_pitch + step)
                rows = [source + row * layout.row_pitch for row in range(tile.rows)]
                beside = [tile.fetching(weights + steps * tile.width, steps, slot, tiles)]
                if not plan.is_fused and os.environ.get("PV", "1") == "1":
                    beside.append(Fetch(source + (layout.point_pitch + step * (tile.rows - 1)), tile.rows))
                place = self.products + (slot * (tile.rows * plan.patch_pitch) + point * tile.width)
                sums = tile.accumulate(tile.zeros(), rows, weights, steps, beside)
                tile.deposit(sums, place, plan.patch_pitch, adds=code.less(0, step))

    def finish(self, patch: Index, products: Pointer, panel: Index) -> None:
        plan, tile, tiling = self.plan, self.plan.tile, self.plan.tiling
        phase, column = code.unravel(panel, [plan.direct.columns])
        image, first = tiling.locate(patch)
        pixels = [
            tiling.geometry.destination_at(image, tiling.output_place(first, i), phase) for i in range(tiling.outputs)
        ]

        def write(width: int, vector: Index, totals: list[Vec]) -> list[Vec]:
            place, channel = products + vector * tile.lanes, column * tile.width + vector * tile.lanes
            values = [(place + point * tile.width).load(tile.lanes) for point in range(tiling.points)]
            results = toom_cook.transform(tiling.matrices("output"), values)
            for result, (pixel, exists) in zip(results, pixels, strict=True):
                code.branch(exists, partial(self.output.write, result.pick(range(width)), pixel, channel))
            return [reduce(Vec.__add__, results, totals[0])]

        whole, rest = divmod(plan.direct.outputs, tile.lanes)
        count = (
            code.part(whole, column * tile.vectors, tile.vectors)
            if not rest
            else smaller(tile.vectors, whole - column * tile.vectors)
        )
        totals = code.fold(0, count, [Vec.full(0, products.dtype, tile.lanes)], partial(write, tile.lanes))
        (total,) = code.update_if(
            bool(rest) and code.less(count, tile.vectors), totals, lambda: write(rest, count, totals)
        )
        code.branch(total.is_finite(), lambda: None, lambda: self.redo_directly(image, first, panel))

    def redo_directly(self, image: Index, first: Sequence[Index], panel: Index) -> None:
        direct = self.plan.direct
        for index in loop(0, self.plan.tiling.outputs):
            at = self.plan.tiling.output_place(first, index)

            def redo(at: Sequence[Index] = at) -> None:
                for chunk in loop(0, direct.chunks):
                    self.redo.tile(code.ravel([image, *at], direct.geometry.outputs), panel, chunk)

            code.branch(code.every(map(code.less, at, direct.geometry.outputs)), redo)
