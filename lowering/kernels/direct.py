"""The direct convolution, of any rank. A matmul is one with no spatial axes.

Rows of a tile are consecutive output pixels, wherever they lie. A tap in the padding reads a row of fillers.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, less, loop, smaller
from opkiln.lowering.kernels.epilogue import Output
from opkiln.lowering.kernels.geometry import Geometry
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.lowering.kernels.tile import Tile

# Each row of a tile has a pointer of its own, and x86 has few registers for those.
MOST_ROWS = 8
_CHUNK_BYTES = int(os.environ.get("CHUNK", 32)) << 10
_BLOCK_TILES = int(os.environ.get("BLOCK", 16))


@dataclass(frozen=True)
class Direct(Kernel):
    """Operands: the image, and weights from `Tile.pack` whose groups are each phase's groups in turn."""

    tile: Tile
    geometry: Geometry
    batch: int | None
    run: int  # Elements that a tap reads, one after another.
    groups: int
    group_pitch: int
    outputs: int  # Output channels of one group.
    filler: int = 0
    name = "direct"

    # The sum for an output is cut into chunks, whose weights stay in the L1 cache while a block of tiles uses
    # them. That also keeps long float sums accurate. A chunk is some whole taps, or a piece of one.

    @cached_property
    def tap_steps(self) -> int:
        return ceil_div(self.run, self.tile.multiplier.depth)

    @cached_property
    def tap_bytes(self) -> int:
        return self.tap_steps * self.tile.step_weights * self.tile.multiplier.weight.itemsize

    @cached_property
    def piece_steps(self) -> int:
        return ceil_div(self.tap_steps, ceil_div(self.tap_bytes, _CHUNK_BYTES))

    @cached_property
    def chunk_taps(self) -> int:
        most = max(1, _CHUNK_BYTES // self.tap_bytes)
        return ceil_div(self.geometry.taps, ceil_div(self.geometry.taps, most))

    @cached_property
    def chunks(self) -> int:
        return ceil_div(self.geometry.taps, self.chunk_taps) * ceil_div(self.tap_steps, self.piece_steps)

    @cached_property
    def columns(self) -> int:
        """Panels in one group."""
        return ceil_div(self.outputs, self.tile.width)

    @cached_property
    def panels(self) -> int:
        return self.geometry.phases * self.groups * self.columns

    @cached_property
    def weight_bytes(self) -> int:
        return self.panels * self.geometry.taps * self.tap_bytes

    @cached_property
    def shares_weights(self) -> bool:
        """Whether workers divide the pixels and each read all the weights, or the other way round."""
        image = self.planned_batch * self.geometry.batch_pitch * self.tile.multiplier.input.itemsize
        return self.weight_bytes < image * float(os.environ.get("SHARE", 1))

    @cached_property
    def block_tiles(self) -> int:
        """Tiles whose inputs and partial sums stay in the L2 cache while all panels pass over them."""
        tile = self.tile
        inputs = self.groups * self.run * tile.multiplier.input.itemsize * self.shares_weights
        most = max(4, tile.unit.cache // 2 // ((inputs + tile.width * tile.multiplier.sum.itemsize) * tile.rows))
        return min(most, _BLOCK_TILES) if self.shares_weights else most

    @property
    def cycles(self) -> float:
        real_taps = math.prod(axis.real.taps for axis in self.geometry.axes)
        steps = real_taps * (self.tap_steps + 1) + 3 * self.chunks * self.geometry.phases
        return self.groups * self.tile.cycles(self.planned_batch * self.geometry.pixels, self.outputs, steps)

    def items(self, batch: Index) -> Index:
        tiles = ceil_div(batch * self.geometry.pixels, self.tile.rows)
        return tiles if self.shares_weights else tiles * self.panels

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        pixels = batch * self.geometry.pixels
        body = DirectBody(self, pixels, operands[0], operands[1], output, self.block_tiles)
        if self.shares_weights:
            body.sweep(start, stop, 0, self.panels)
        else:
            for panel, first, end in code.rows(start, stop, ceil_div(pixels, self.tile.rows)):
                body.sweep(first, end, panel, 1)

    def __str__(self) -> str:
        return str(self.tile)


class DirectBody:
    """The code of a direct convolution, which other kernels also use to redo single pixels."""

    def __init__(
        self, plan: Direct, pixels: Index, image: Pointer, weights: Pointer, output: Output, block_tiles: int
    ) -> None:
        self.plan, self.pixels, self.image, self.weights, self.output = plan, pixels, image, weights, output
        self.block_tiles, tile = block_tiles, plan.tile
        self.partial = self.fillers = image
        if plan.chunks > 1:
            self.partial = code.scratch(block_tiles * tile.rows * tile.width, image, tile.multiplier.sum)
        if plan.geometry.is_padded:
            self.fillers = code.filled_scratch(plan.piece_steps * tile.multiplier.depth, image, plan.filler)

    def sweep(self, first_tile: Index, end_tile: Index, first_panel: Index, panels: int) -> None:
        for block, count in code.blocks(first_tile, end_tile, self.block_tiles):
            for panel in loop(0, panels):
                for chunk in loop(0, self.plan.chunks):
                    for slot in loop(0, count):
                        self.tile(block + slot, first_panel + panel, chunk, slot, count)

    def tile(self, index: Index, panel: Index, chunk: Index, slot: Index = 0, slots: Index = 1) -> None:
        plan, tile, geometry = self.plan, self.plan.tile, self.plan.geometry
        # The last tile repeats the last pixel where it runs out.
        pixels = [smaller(index * tile.rows + row, self.pixels - 1) for row in range(tile.rows)]
        phase, group, column = code.unravel(panel, [plan.groups, plan.columns])
        channel, is_last = group * plan.outputs + column * tile.width, less(plan.chunks - 2, chunk)

        def prefetch() -> None:
            for pixel in pixels:
                self.output.prefetch(geometry.destination(pixel, phase)[0], channel, min(tile.width, plan.outputs))

        if os.environ.get("PFO", "1") == "1":
            code.branch(is_last, prefetch)
        fresh = self._chunk_sums(pixels, panel, chunk, slot, slots)
        kept = self.partial + slot * (tile.rows * tile.width)
        places = [kept + i * tile.lanes for i in range(len(fresh))] if plan.chunks > 1 else []
        sums = code.update_if(
            less(0, chunk), fresh, lambda: [x + at.load(tile.lanes) for x, at in zip(fresh, places, strict=True)]
        )

        def keep() -> None:
            for x, at in zip(sums, places, strict=True):
                at.store(x)

        def write(width: int) -> None:
            for pixel, row in zip(pixels, tile.split(sums), strict=True):
                real, exists = geometry.destination(pixel, phase)
                code.branch(exists, partial(self.output.write, Vec.join(row).pick(range(width)), real, channel))

        whole, rest = divmod(plan.outputs, tile.width)
        is_whole = less(column, whole) if rest else True
        code.branch(is_last, lambda: code.branch(is_whole, partial(write, tile.width), partial(write, rest)), keep)

    def _chunk_sums(self, pixels: Sequence[Index], panel: Index, chunk: Index, slot: Index, slots: Index) -> list[Vec]:
        plan, tile, geometry = self.plan, self.plan.tile, self.plan.geometry
        phase, group, _ = code.unravel(panel, [plan.groups, plan.columns])
        tap_group, piece = code.unravel(chunk, [ceil_div(plan.tap_steps, plan.piece_steps)])
        first_tap, first_step = tap_group * plan.chunk_taps, piece * plan.piece_steps
        taps = code.part(geometry.taps, first_tap, plan.chunk_taps)
        steps = code.part(plan.tap_steps, first_step, plan.piece_steps)
        start = code.ravel([panel, first_tap, first_step, 0], [geometry.taps, plan.tap_steps, tile.step_weights])
        image = self.image + (group * plan.group_pitch + first_step * tile.multiplier.depth)
        corners = [geometry.corner(pixel) for pixel in pixels]

        def add_tap(i: Index, sums: list[Vec]) -> list[Vec]:
            tap, weights = geometry.tap(first_tap + i), self.weights + (start + i * steps * tile.step_weights)
            insides = [geometry.is_inside(corner, tap) for corner in corners]
            rows = [
                (image + (c.offset + tap.offset)).where(i, self.fillers) for c, i in zip(corners, insides, strict=True)
            ]
            fetch = tile.fetching(weights + taps * steps * tile.step_weights, steps, slot, slots)
            counts = geometry.has_tap(tap, phase) & (bool(plan.filler) or code.some(insides))
            return code.update_if(counts, sums, lambda: tile.accumulate(sums, rows, weights, steps, [fetch]))

        return code.fold(0, taps, tile.zeros(), add_tap)
