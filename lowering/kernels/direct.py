"""The direct convolution, of any rank. A matmul is one with no spatial axes.

Rows of a tile are consecutive output pixels, wherever they lie. A tap in the padding reads from a row of fillers.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, less, loop, smaller
from opkiln.lowering.kernels.epilogue import Output
from opkiln.lowering.kernels.geometry import Geometry
from opkiln.lowering.kernels.tile import Tile, ceil

# Each row of a tile has a pointer of its own, and x86 has few registers for those.
MOST_ROWS = 8
# What to plan for where the batch is open.
USUAL_BATCH = 4
_CHUNK_BYTES = int(os.environ.get("CHUNK", 32)) << 10


@dataclass(frozen=True)
class Direct:
    """Operands: the image, and weights from `Tile.pack`."""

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
    def _tap_steps(self) -> int:
        return ceil(self.run, self.tile.multiplier.depth)

    @cached_property
    def _step_bytes(self) -> int:
        return self.tile.step_weights * self.tile.multiplier.weight.itemsize

    @cached_property
    def _pieces(self) -> int:
        return ceil(self._tap_steps * self._step_bytes, _CHUNK_BYTES)

    @cached_property
    def _piece_steps(self) -> int:
        return ceil(self._tap_steps, self._pieces)

    @cached_property
    def _chunk_taps(self) -> int:
        most = max(1, _CHUNK_BYTES // (self._tap_steps * self._step_bytes))
        return ceil(self.geometry.taps, ceil(self.geometry.taps, most))

    @cached_property
    def _chunks(self) -> int:
        return ceil(self.geometry.taps, self._chunk_taps) * ceil(self._tap_steps, self._piece_steps)

    @cached_property
    def _panels(self) -> int:
        return self.groups * ceil(self.outputs, self.tile.width)

    @cached_property
    def _pixels(self) -> int:
        return (self.batch or USUAL_BATCH) * self.geometry.pixels

    @cached_property
    def _shares_weights(self) -> bool:
        """Whether workers divide the pixels and each read all the weights, or the other way round."""
        weights = self._panels * self.geometry.taps * self._tap_steps * self._step_bytes
        image = (self.batch or USUAL_BATCH) * self.geometry.batch_pitch * self.tile.multiplier.input.itemsize
        return weights < image * float(os.environ.get("SHARE", 1))

    @cached_property
    def _block_tiles(self) -> int:
        """Tiles whose inputs and partial sums stay in the L2 cache while all panels pass over them."""
        tile = self.tile
        inputs = self.groups * self.run * tile.multiplier.input.itemsize * self._shares_weights
        row = inputs + tile.width * tile.multiplier.sum.itemsize
        most = max(4, tile.unit.cache // 2 // (row * tile.rows))
        return min(most, int(os.environ.get("BLOCK", 16))) if self._shares_weights else most

    @property
    def cycles(self) -> float:
        return self.groups * self.tile.cycles(self._pixels, self.outputs, self.geometry.taps * self._tap_steps)

    def items(self, batch: Index) -> Index:
        tiles = ceil_div(batch * self.geometry.pixels, self.tile.rows)
        return tiles if self._shares_weights else tiles * self._panels

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        body = _Body(self, batch * self.geometry.pixels, operands[0], operands[1], output)
        if self._shares_weights:
            return body.sweep(start, stop, 0, self._panels)
        tiles = ceil_div(batch * self.geometry.pixels, self.tile.rows)
        for panel in loop(start // tiles, ceil_div(stop, tiles)):
            first, end = code.larger(start - panel * tiles, 0), smaller(stop - panel * tiles, tiles)
            body.sweep(first, end, panel, 1)
        return None

    def __str__(self) -> str:
        return str(self.tile)


class _Body:
    def __init__(self, plan: Direct, pixels: Index, image: Pointer, weights: Pointer, output: Output) -> None:
        self.plan, self.pixels, self.image, self.weights, self.output = plan, pixels, image, weights, output
        tile = plan.tile
        self.partial = self.fillers = image
        if plan._chunks > 1:
            self.partial = code.scratch(plan._block_tiles * tile.rows * tile.width, tile.multiplier.sum)
        if plan.geometry.is_padded:
            lanes = tile.unit.lanes(image.dtype)
            count = ceil(plan._piece_steps * tile.multiplier.depth, lanes) * lanes
            self.fillers = code.scratch(count, image.dtype)
            for i in loop(0, count, lanes):
                (self.fillers + i).store(Vec.full(plan.filler, image.dtype, lanes))

    def sweep(self, first_tile: Index, end_tile: Index, first_panel: Index, panels: int) -> None:
        plan = self.plan
        size = ceil_div(end_tile - first_tile, ceil_div(end_tile - first_tile, plan._block_tiles))
        for block in loop(first_tile, end_tile, size):
            count = smaller(size, end_tile - block)
            for panel in loop(0, panels):
                for chunk in loop(0, plan._chunks):
                    for slot in loop(0, count):
                        self.tile(block + slot, first_panel + panel, chunk, slot, count)

    def tile(self, index: Index, panel: Index, chunk: Index, slot: Index, slots: Index) -> None:
        plan, tile, geometry = self.plan, self.plan.tile, self.plan.geometry
        # The last tile repeats the last pixel where it runs out.
        pixels = [smaller(index * tile.rows + row, self.pixels - 1) for row in range(tile.rows)]
        group, column = code.unravel(panel, [plan._panels // plan.groups])
        channel = group * plan.outputs + column * tile.width
        is_last = less(plan._chunks - 2, chunk)

        def prefetch() -> None:
            for pixel in pixels:
                self.output.prefetch(pixel, channel, tile.width)

        if os.environ.get("PFO", "1") == "1":
            code.branch(is_last, prefetch)

        tap_group, piece = code.unravel(chunk, [ceil(plan._tap_steps, plan._piece_steps)])
        first_tap, first_step = tap_group * plan._chunk_taps, piece * plan._piece_steps
        taps = _part(geometry.taps, first_tap, plan._chunk_taps)
        steps = _part(plan._tap_steps, first_step, plan._piece_steps)
        weights = (
            self.weights + ((panel * geometry.taps + first_tap) * plan._tap_steps + first_step) * tile.step_weights
        )
        image = self.image + (group * plan.group_pitch + first_step * tile.multiplier.depth)
        corners = [geometry.corner(pixel) for pixel in pixels]
        # The block's tiles share the work of fetching the next chunk's weights, which follow these.
        pace = smaller(ceil_div(tile.step_weights, slots), 64 // weights.dtype.itemsize)
        upcoming = weights + taps * steps * (tile.step_weights + slot * pace)

        def add_tap(i: Index, sums: list[Vec]) -> list[Vec]:
            tap = geometry.tap(first_tap + i)
            rows = [
                (image + (at.offset + tap.offset)).where(geometry.is_inside(at, tap), self.fillers) for at in corners
            ]
            ahead = upcoming + i * steps * pace
            beside = (lambda step: (ahead + step * pace).prefetch()) if os.environ.get("PFW", "1") == "1" else None
            return tile.accumulate(sums, rows, weights + i * steps * tile.step_weights, steps, beside)

        fresh = code.fold(0, taps, tile.zeros(), add_tap)
        kept = self.partial + slot * (tile.rows * tile.width)
        places = [kept + i * tile.lanes for i in range(len(fresh))] if plan._chunks > 1 else []
        sums = code.update_if(
            less(0, chunk),
            fresh,
            lambda: [x + at.load(tile.lanes) for x, at in zip(fresh, places, strict=True)],
        )

        def keep() -> None:
            for x, at in zip(sums, places, strict=True):
                at.store(x)

        def write(width: int) -> None:
            for pixel, row in zip(pixels, tile.split(sums), strict=True):
                self.output.write(Vec.join(row).pick(range(width)), pixel, channel)

        whole, rest = divmod(plan.outputs, tile.width)
        is_whole = less(column, whole) if rest else True
        code.branch(is_last, lambda: code.branch(is_whole, lambda: write(tile.width), lambda: write(rest)), keep)


def _part(total: int, start: Index, size: int) -> Index:
    """The length of the part from `start`, of a whole that is cut into parts of `size`."""
    return size if total % size == 0 else smaller(size, total - start)
