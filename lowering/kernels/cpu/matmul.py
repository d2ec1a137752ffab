"""Stacks of products in which any size may be open, such as those of attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, ceil_div, less, loop, smaller
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.tile import CHUNK_BYTES, Tile

# Enough tiles for the packing of a panel to cost little, and few enough for their sums to stay in the cache.
_BLOCK_TILES = 24


@dataclass(frozen=True)
class Matmul(CpuKernel):
    """Operands: [stack, row, depth] and [stack, depth, column]. An item is one panel of one block of rows."""

    tile: Tile
    stack: Size
    rows: Size
    depth: Size
    columns: Size
    name = "matmul"

    @property
    def _blocks(self) -> tuple[Size, Size]:
        return ceil_div(self.rows, _BLOCK_TILES * self.tile.rows), ceil_div(self.columns, self.tile.width)

    @property
    def _chunk_steps(self) -> int:
        return CHUNK_BYTES // (self.tile.width * self.tile.multiplier.weight.itemsize)

    @property
    def cycles(self) -> float:
        return fixed(self.stack) * self.tile.cycles(fixed(self.rows), fixed(self.columns), fixed(self.depth) + 8)

    @property
    def items(self) -> Size:
        return self.stack * sizes.product(self._blocks)

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        tile, height = self.tile, _BLOCK_TILES * self.tile.rows
        packed = output.scratch.filled(self._chunk_steps * tile.width, tile.multiplier.weight)
        sums = output.scratch.take(height * tile.width, tile.multiplier.sum)
        for item in loop(start, stop):
            matrix, block, panel = code.unravel(item, self._blocks)
            top, count = matrix * self.rows + block * height, code.part(self.rows, block * height, height)
            column = panel * tile.width
            width = code.part(self.columns, column, tile.width)
            # Where the batch is summed over and is 0, one empty chunk clears the sums.
            for first in loop(0, sizes.larger(self.depth, 1), self._chunk_steps):
                steps = smaller(self.depth - first, self._chunk_steps)
                source = operands[1] + ((matrix * self.depth + first) * self.columns + column)
                self._pack(source, packed, steps, width)
                for row in loop(0, count, tile.rows):
                    own = [top + smaller(row + i, count - 1) for i in range(tile.rows)]
                    for pixel in own:
                        output.prefetch(pixel, column, tile.width)
                    inputs = [operands[0] + (pixel * self.depth + first) for pixel in own]
                    add = partial(self._add, inputs, packed, steps, sums + row * tile.width, less(0, first))
                    self._by_vectors(width, add)
            for row in loop(0, count):
                for place, lanes in code.cover(width, tile.lanes):
                    output.write((sums + (row * tile.width + place)).load(lanes), top + row, column + place)

    def _pack(self, source: Pointer, packed: Pointer, steps: Index, width: Index) -> None:
        """Lanes past the last column keep what they held, and are never stored."""
        for step in loop(0, steps):
            for place, lanes in code.cover(width, self.tile.lanes):
                (packed + (step * self.tile.width + place)).store((source + (step * self.columns + place)).load(lanes))

    def _by_vectors(self, width: Index, emit: Callable[[int], None]) -> None:
        """The last panel has only the vectors that it needs."""
        lanes = self.tile.lanes
        for most in range(lanes, self.tile.width + 1, lanes):
            code.branch(code.within(most - width, lanes), partial(emit, most))

    def _add(
        self, inputs: Sequence[Pointer], packed: Pointer, steps: Index, kept: Pointer, adds: code.Condition, width: int
    ) -> None:
        tile = self.tile
        tile.keep(tile.accumulate(tile.zeros(width), inputs, packed, steps), kept, tile.width, adds)

    def __str__(self) -> str:
        return f"{self.tile.multiplier.name}, {self.tile}"
