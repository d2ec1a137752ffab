"""The direct and the resampling convolution, with their products in pairs: see `pairing.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.geometry import Pixel, Place
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop, smaller
from opkiln.lowering.kernels.costs import CACHE_RATE
from opkiln.lowering.kernels.cpu.direct import Direct, DirectBody, Turn
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.pairing import Pairing
from opkiln.lowering.kernels.cpu.resample import Resample, ResampleBody
from opkiln.lowering.kernels.cpu.tile import Chunks, Fetch, Tile

_BLOCK_TILES = 20


@dataclass(frozen=True)
class Paired(Direct):
    """Operands: the image, then the weights and scales from `Pairing.pack`. There is one group.

    An item is one panel of one block of tiles. A block's windows are balanced once, into scratch, for all its panels.
    """

    name = "paired"

    @cached_property
    def pairing(self) -> Pairing:
        return Pairing.of(self.tile, self.geometry.taps, self.run)

    @property
    def chunks(self) -> Chunks:
        return self.pairing.chunks

    @cached_property
    def block_tiles(self) -> int:
        """0 if not even one fits in scratch."""
        tile = self.tile
        most = min(tile.unit.scratch // (tile.rows * (self.pairing.row_pitch + tile.width) * 4), _BLOCK_TILES)
        return code.even_part(self.tiles, most) if most and isinstance(self.tiles, int) else most

    @property
    def shares_weights(self) -> Size:
        return self.tiles > self.block_tiles

    @cached_property
    def cycles(self) -> float:
        tile, tiles, blocks = self.tile, fixed(self.tiles), fixed(ceil_div(self.tiles, self.block_tiles))
        products = tiles * self.geometry.phases * self.pairing.cycles(self.outputs)
        fetches = blocks * self.weight_bytes / (CACHE_RATE * tile.unit.beats) * (self.weight_bytes > tile.unit.cache)
        # Two threads that meet inside a block both balance it.
        balancing = tiles * tile.rows * self.pairing.balancing_cycles * (1 + blocks % 2 / blocks)
        return max(products * (1 + 0.2 / self.block_tiles), fetches) + balancing

    @property
    def grain(self) -> Size:
        return code.even_part(self.panels, 8)

    def pack(self, weights: Tensor) -> list[Tensor]:
        return self.pairing.pack(weights)

    @property
    def items(self) -> Size:
        return ceil_div(self.tiles, self.block_tiles) * self.panels

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        body = self.body(operands, output)
        for index, first, end in code.rows(start, stop, self.panels):
            block = index * self.block_tiles
            count = smaller(self.tiles - block, self.block_tiles)
            for row in loop(0, count * self.tile.rows):
                pixel = smaller(block * self.tile.rows + row, self.batch * self.geometry.pixels - 1)
                body.balance(self.geometry.pixel(pixel), row)
            self.emit_block(body, block, count, first, end)

    def body(self, operands: Sequence[Pointer], output: Output) -> "_Body":
        return _Body(self, operands, output)

    def __str__(self) -> str:
        return str(self.tile)


class _Body(DirectBody):
    plan: Paired

    def __init__(self, plan: Paired, operands: Sequence[Pointer], output: Output) -> None:
        super().__init__(plan, operands[0], operands[1], output, plan.block_tiles)
        self.scales = operands[2]
        self.rows = output.scratch.take(plan.block_tiles * plan.tile.rows * plan.pairing.row_pitch, self.image.dtype)

    def balance(self, pixel: Pixel, row: Index) -> None:
        plan, geometry = self.plan, self.plan.geometry
        corner = geometry.corner(pixel)

        def source(tap: Place, step: Index) -> Pointer:
            return (self.image + (corner.offset + tap.offset + step)).where(
                geometry.is_inside(corner, tap), self.pad_values
            )

        for run in loop(0, geometry.taps):
            place = self.rows + row * plan.pairing.row_pitch
            plan.pairing.balance(partial(source, geometry.tap(run)), self.scales, place, run)

    def weight_fetch(self, panel: Index, chunk: Index, steps: Index, turn: Turn, steps_done: Index) -> Fetch:
        pairing = self.plan.pairing
        upcoming = self.weights + (panel * pairing.panel_size + (chunk + 1) * pairing.chunk_size)
        return self.plan.tile.fetching(upcoming, steps, turn.slot, turn.slots)

    def chunk_sums(self, width: int, pixels: Sequence[Pixel], panel: Index, chunk: Index, turn: Turn) -> list[Vec]:
        plan, tile, geometry = self.plan, self.plan.tile, self.plan.geometry
        rows = self.rows + turn.slot * (tile.rows * plan.pairing.row_pitch)
        weights, (tap, _, _, steps) = self.weights + panel * plan.pairing.panel_size, plan.chunks[chunk]
        fetches = self.fetches(panel, chunk, steps, turn, 0)
        add = partial(plan.pairing.multiply, rows, weights, chunk, width, fetches)
        return code.update_if(geometry.has_tap(geometry.tap(tap), panel // plan.columns), tile.zeros(width), add)


@dataclass(frozen=True)
class PairedResample(Resample):
    @cached_property
    def pairing(self) -> Pairing:
        assert self.tile
        return Pairing.of(self.tile, 1, self.image[2])

    @property
    def scratch_bytes(self) -> int:
        return super().scratch_bytes + self.product_columns * self.pairing.row_pitch * self.dtype.itemsize

    @property
    def product_cycles(self) -> float:
        pairing = self.pairing
        return self.product_columns * (pairing.cycles(self.pixel_pitch) / pairing.tile.rows + pairing.balancing_cycles)

    def pack(self, weights: Tensor) -> list[Tensor]:
        return self.pairing.pack(self.by_slabs(weights))

    def body(self, operands: Sequence[Pointer], output: Output) -> ResampleBody:
        return _ResampleBody(self, operands, output)

    def __str__(self) -> str:
        return f"{super().__str__()}, paired"


class _ResampleBody(ResampleBody):
    plan: PairedResample

    def __init__(self, plan: PairedResample, operands: Sequence[Pointer], output: Output) -> None:
        super().__init__(plan, operands, output)
        self.balanced = output.scratch.take(plan.product_columns * plan.pairing.row_pitch, plan.dtype)

    def multiply(self, tile: Tile, row: Pointer, start: Index, count: Index, slab: Index) -> None:
        plan, pairing, (weights, scales) = self.plan, self.plan.pairing, self.weights
        panels, (_, width, channels) = plan.pixel_pitch // tile.width, plan.image
        for column in loop(0, ceil_div(count, tile.rows) * tile.rows):
            pixel = row + smaller(start + column, width - 1) * channels
            pairing.balance(pixel.__add__, scales, self.balanced + column * pairing.row_pitch, 0)
        for panel in loop(0, panels):
            own = weights + (slab * panels + panel) * pairing.panel_size
            for chunk in loop(0, pairing.chunks.count):
                for first in loop(0, count, tile.rows):
                    sums = pairing.multiply(self.balanced + first * pairing.row_pitch, own, chunk, tile.width, ())
                    place = self.products + (first * plan.pixel_pitch + panel * tile.width)
                    tile.keep(sums, place, plan.pixel_pitch, adds=code.less(0, chunk))
