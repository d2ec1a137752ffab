"""The direct convolution, of any rank. A matmul is one with no spatial axes.

Rows of a tile are consecutive output pixels, wherever they lie. A tap in the padding reads a row of padding values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.geometry import Geometry, Pixel
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, less, loop, smaller
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.tile import CHUNK_BYTES, Chunks, Fetch, Tile

# Each row of a tile has a pointer of its own, and x86 has few registers for those.
MOST_ROWS = 8
_BLOCK_TILES = 16


@dataclass(frozen=True)
class Direct(CpuKernel):
    """Operands: the image, and weights from `pack` whose groups are each phase's groups in turn."""

    tile: Tile
    geometry: Geometry
    batch: Size
    run: int  # Elements that a tap reads, one after another.
    groups: int
    group_pitch: int
    outputs: int  # Output channels of one group.
    pad_value: int = 0
    # Whether tiles stop at the end of each output row, which wastes some of the last but saves on addressing.
    by_rows: bool = False
    name = "direct"

    @cached_property
    def step_bytes(self) -> int:
        return self.tile.step_weights * self.tile.multiplier.weight.itemsize

    @cached_property
    def chunks(self) -> Chunks:
        steps = ceil_div(self.run, self.tile.multiplier.depth)
        return Chunks(self.geometry.taps, steps, CHUNK_BYTES // self.step_bytes)

    @cached_property
    def columns(self) -> int:
        """Panels in one group."""
        return ceil_div(self.outputs, self.tile.width)

    @cached_property
    def panels(self) -> int:
        return self.geometry.phases * self.groups * self.columns

    @cached_property
    def weight_bytes(self) -> int:
        return self.panels * self.geometry.taps * self.chunks.steps * self.step_bytes

    @cached_property
    def shares_weights(self) -> Size:
        """Whether workers divide the pixels and each read all the weights, or the other way round."""
        return self.weight_bytes < self.batch * self.geometry.batch_pitch * self.tile.multiplier.input.itemsize

    @cached_property
    def block_tiles(self) -> Size:
        """Tiles whose inputs and partial sums stay in the L2 cache while all panels pass over them."""
        return sizes.choose(self.shares_weights, *self._block_options)

    @property
    def _block_options(self) -> tuple[int, int]:
        tile = self.tile
        inputs, sums = (
            self.groups * self.run * tile.multiplier.input.itemsize,
            tile.width * tile.multiplier.sum.itemsize,
        )
        shared, alone = (max(4, tile.unit.cache // 2 // (row * tile.rows)) for row in (inputs + sums, sums))
        return min(shared, _BLOCK_TILES), alone

    @cached_property
    def tiles(self) -> Size:
        if self.by_rows:
            *outer, width = self.geometry.outputs
            return self.batch * product(outer) * ceil_div(width, self.tile.rows)
        return ceil_div(self.batch * self.geometry.pixels, self.tile.rows)

    @cached_property
    def cycles(self) -> float:
        geometry, tile, tiles = self.geometry, self.tile, fixed(self.tiles)
        steps = math.prod(axis.real.taps for axis in geometry.axes) * (self.chunks.steps + 1)
        products = self.groups * tile.cycles(tile.rows, self.outputs, steps + 2 * self.chunks.count * geometry.phases)
        addresses = 0 if geometry.is_pointwise else len(geometry.axes) * (8 if self.by_rows else 4 * tile.rows)
        return tiles * (products + self.panels * self.chunks.count * (addresses + 10))

    @property
    def grain(self) -> Size:
        shared, alone = self._block_options
        return sizes.choose(self.shares_weights, shared // 2, code.even_part(self.tiles, alone))

    @cached_property
    def image_pace(self) -> Size:
        """Elements of the next block's image to fetch at each step, or 0 if all of it may stay in the cache."""
        geometry, itemsize = self.geometry, self.tile.multiplier.input.itemsize
        elements = self.batch * geometry.batch_pitch
        is_large = self.shares_weights * (elements * itemsize >= 2 * self.tile.unit.cache)
        steps = self.tiles * self.panels * geometry.taps * self.chunks.steps
        return is_large * sizes.smaller(ceil_div(elements, steps), code.LINE // itemsize)

    def pack(self, weights: Tensor) -> list[Tensor]:
        """The operands after the image, from [group, tap, input, output]."""
        return [self.tile.pack(weights)]

    @property
    def items(self) -> Size:
        return sizes.choose(self.shares_weights, self.tiles, self.tiles * self.panels)

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        body = self.body(operands, output)
        for panel, first, last in code.rows(start, stop, self.tiles):
            for block, count in code.blocks(first, last, self.block_tiles):
                end = code.choose(code.holds(self.shares_weights), self.panels, panel + 1)
                self.emit_block(body, block, count, panel, end)

    def body(self, operands: Sequence[Pointer], output: Output) -> "DirectBody":
        return DirectBody(self, operands[0], operands[1], output, self.block_tiles)

    def emit_block(self, body: "DirectBody", block: Index, count: Index, first: Index, end: Index) -> None:
        """The panels from `first` to `end`, for `count` tiles from `block` on."""
        edge = self.geometry.corner(self.pixels(block + count - 1)[-1]).offset
        edge += self.geometry.tap(self.geometry.taps - 1).offset + self.run
        pace = self.chunks.chunk_runs * self.chunks.chunk_steps * self.image_pace
        for panel in loop(first, end):
            for chunk in loop(0, self.chunks.count):
                body.begin(panel, chunk)
                for slot in loop(0, count):
                    ahead = edge + (code.ravel([panel, chunk], [self.chunks.count]) * count + slot) * pace
                    body.tile(self.pixels(block + slot), panel, chunk, Turn(slot, count, ahead))

    def pixels(self, index: Index) -> list[Pixel]:
        """Where a tile runs out of pixels, it repeats the last one."""
        geometry, rows = self.geometry, self.tile.rows
        if not self.by_rows:
            return [geometry.pixel(smaller(index * rows + i, self.batch * geometry.pixels - 1)) for i in range(rows)]
        *outer, width = geometry.outputs
        image, *at, column = code.unravel(index, [*outer, ceil_div(width, rows)])
        columns = [column * rows + i for i in range(rows)]
        return [geometry.pixel_at(image, [*at, smaller(x, width - 1) if width % rows != 0 else x]) for x in columns]

    def __str__(self) -> str:
        return f"{self.tile.multiplier.name}, {self.tile}"


class Turn(NamedTuple):
    """A tile's place among the `slots` of its block, and where in the image it should fetch for the next block."""

    slot: Index
    slots: Index
    ahead: Index


class DirectBody:
    """The code of a direct convolution's tile, which Winograd also uses to redo single pixels."""

    def __init__(self, plan: Direct, image: Pointer, weights: Pointer, output: Output, slots: Size) -> None:
        self.plan, self.image, self.weights, self.output = plan, image, weights, output
        self.partial = self.pad_values = image
        if plan.chunks.count > 1:
            self.partial = output.scratch.take(
                sizes.most(slots) * plan.tile.rows * plan.tile.width, plan.tile.multiplier.sum
            )
        if plan.geometry.is_padded:
            count = plan.chunks.chunk_steps * plan.tile.multiplier.depth
            self.pad_values = output.scratch.filled(count, image.dtype, plan.pad_value)

    def begin(self, panel: Index, chunk: Index) -> None:
        """Before a block's tiles take a chunk."""

    def tile(self, pixels: Sequence[Pixel], panel: Index, chunk: Index, turn: Turn) -> None:
        plan, tile = self.plan, self.plan.tile
        phase, group, column = code.unravel(panel, [plan.groups, plan.columns])
        channel, is_last = group * plan.outputs + column * tile.width, less(plan.chunks.count - 2, chunk)
        kept = self.partial + turn.slot * (tile.rows * tile.width)

        def prefetch(width: int) -> None:
            for pixel in pixels:
                self.output.prefetch(plan.geometry.destination(pixel, phase)[0], channel, width)

        def write_row(row: list[Vec], width: int, pixel: Index) -> None:
            self.output.write(Vec.join(row).pick(range(width)), pixel, channel)

        def write(sums: list[Vec], width: int) -> None:
            for pixel, row in zip(pixels, tile.split(sums), strict=True):
                real, exists = plan.geometry.destination(pixel, phase)
                code.branch(exists, partial(write_row, row, width, real))

        def emit(width: int) -> None:
            code.branch(is_last, partial(prefetch, width))
            fresh = self.chunk_sums(width, pixels, panel, chunk, turn)
            sums = tile.plus_kept(fresh, kept, tile.width, less(0, chunk))
            code.branch(is_last, partial(write, sums, width), partial(tile.keep, sums, kept, tile.width))

        tile.by_width(plan.outputs, column, emit)

    def chunk_sums(self, width: int, pixels: Sequence[Pixel], panel: Index, chunk: Index, turn: Turn) -> list[Vec]:
        plan, tile, geometry = self.plan, self.plan.tile, self.plan.geometry
        phase, group, _ = code.unravel(panel, [plan.groups, plan.columns])
        first_tap, taps, first_step, steps = plan.chunks[chunk]
        start = self.chunk_weights(panel, chunk)
        image = self.image + (group * plan.group_pitch + first_step * tile.multiplier.depth)
        corners = [geometry.corner(pixel) for pixel in pixels]

        def add_tap(i: Index, sums: list[Vec]) -> list[Vec]:
            tap, weights = geometry.tap(first_tap + i), start + i * steps * tile.step_weights
            insides = [geometry.is_inside(corner, tap) for corner in corners]
            places = [image + (corner.offset + tap.offset) for corner in corners]
            rows = [place.where(inside, self.pad_values) for place, inside in zip(places, insides, strict=True)]
            fetches = self.fetches(panel, chunk, steps, turn, i * steps)
            counts = geometry.has_tap(tap, phase) & (bool(plan.pad_value) or code.some(insides))
            return code.update_if(counts, sums, lambda: tile.accumulate(sums, rows, weights, steps, fetches))

        return code.fold(0, taps, tile.zeros(width), add_tap)

    def chunk_weights(self, panel: Index, chunk: Index) -> Pointer:
        plan, (tap, _, step, _) = self.plan, self.plan.chunks[chunk]
        sizes = [plan.geometry.taps, plan.chunks.steps, plan.tile.step_weights]
        return self.weights + code.ravel([panel, tap, step, 0], sizes)

    def weight_fetch(self, panel: Index, chunk: Index, steps: Index, turn: Turn, steps_done: Index) -> Fetch:
        tile, taps = self.plan.tile, self.plan.chunks[chunk].runs
        upcoming = self.chunk_weights(panel, chunk) + (steps_done + taps * steps) * tile.step_weights
        return tile.fetching(upcoming, steps, turn.slot, turn.slots)

    def fetches(self, panel: Index, chunk: Index, steps: Index, turn: Turn, steps_done: Index) -> list[Fetch]:
        """Of the next chunk's weights and the next block's image."""
        fetches, pace = [self.weight_fetch(panel, chunk, steps, turn, steps_done)], self.plan.image_pace
        return [*fetches, Fetch(self.image + (turn.ahead + steps_done * pace), pace)] if pace != 0 else fetches
