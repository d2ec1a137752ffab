"""Concatenation along the channels. With one part, it is a pass that does nothing but its epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, ceil_div, loop, smaller
from opkiln.lowering.kernels.epilogue import Output
from opkiln.lowering.kernels.kernel import Kernel

# The elements of an item, where rows are longer: enough to share out, and to make the loop's start cheap.
_PIECE = 4096


@dataclass(frozen=True)
class Concatenate(Kernel):
    """Operands: the parts, each as [pixel, channel]. An item is a pixel, or a piece of each part of a long one."""

    lanes: int
    batch: int | None
    pixels: int
    widths: tuple[int, ...]
    name = "concatenate"

    @property
    def pieces(self) -> int:
        return ceil_div(max(self.widths), _PIECE)

    @property
    def cycles(self) -> float:
        return self.planned_batch * self.pixels * sum(2 + 5 * ceil_div(width, self.lanes) for width in self.widths)

    def items(self, batch: Index) -> Index:
        return batch * (self.pixels * self.pieces)

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        if len(self.widths) == self.pieces == 1 and output.is_flat:
            return self._run(operands[0], start * self.widths[0], stop * self.widths[0], output, 0, 0)
        firsts = np.cumsum([0, *self.widths]).tolist()
        for item in loop(start, stop):
            pixel, piece = code.unravel(item, [self.pieces])
            for source, width, first in zip(operands, self.widths, firsts, strict=False):
                row = source + pixel * width
                if self.pieces > 1:
                    self._run(row, piece * _PIECE, smaller(piece * _PIECE + _PIECE, width), output, pixel, first)
                else:
                    for channel, lanes in code.cover(width, self.lanes):
                        output.write((row + channel).load(lanes), pixel, first + channel)
        return None

    def _run(self, row: Pointer, start: Index, stop: Index, output: Output, pixel: Index, first: int) -> None:
        whole = start + code.larger(stop - start, 0) // self.lanes * self.lanes
        for begin, end, lanes in ((start, whole, self.lanes), (whole, stop, 1)):
            for channel in loop(begin, end, lanes):
                output.write((row + channel).load(lanes), pixel, first + channel)
