"""Picking slices along an axis by a table, as uneven resizes do."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, ceil_div, loop
from opkiln.lowering.kernels.epilogue import Output
from opkiln.lowering.kernels.kernel import Kernel


@dataclass(frozen=True)
class Take(Kernel):
    """Operands: [outer, size, pixel, channel], and `count` indices below `size`. An item is a slice."""

    lanes: int
    batch: int | None
    outer: int
    size: int
    count: int
    pixels: int
    channels: int
    name = "take"

    @property
    def cycles(self) -> float:
        return (
            self.planned_batch * self.outer * self.count * self.pixels * (2 + 4 * ceil_div(self.channels, self.lanes))
        )

    def items(self, batch: Index) -> Index:
        return batch * (self.outer * self.count)

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        source, table = operands
        run = self.pixels if output.is_flat else 1
        for outer, first, end in code.rows(start, stop, self.count):
            for index in loop(first, end):
                taken = source + (outer * self.size + (table + index).load_index()) * (self.pixels * self.channels)
                for pixel in loop(0, self.pixels, run):
                    place = code.ravel([outer, index, pixel], [self.count, self.pixels])
                    for channel, lanes in code.cover(run * self.channels, self.lanes):
                        output.write((taken + (pixel * self.channels + channel)).load(lanes), place, channel)
