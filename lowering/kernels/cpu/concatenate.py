"""Concatenation along the channels. With one part, it is `Elementwise`, which does nothing but its epilogue."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, ceil_div, loop, smaller
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output

# The elements of an item, where rows are longer: enough to share out, and to make the loop's start cheap.
_PIECE = 4096


@dataclass(frozen=True)
class Concatenate(CpuKernel):
    """Operands: the parts, each as [pixel, channel]. An item is a pixel, or a piece of each part of a long one."""

    lanes: int
    pixels: Size
    widths: tuple[Size, ...]
    name = "concatenate"

    @property
    def pieces(self) -> Size:
        return ceil_div(functools.reduce(sizes.larger, self.widths), _PIECE)

    @property
    def cycles(self) -> float:
        return fixed(self.pixels * sum(2 + 5 * ceil_div(width, self.lanes) for width in self.widths))

    @property
    def items(self) -> Size:
        return self.pixels * self.pieces

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        if len(self.widths) == self.pieces == 1 and output.epilogue.is_flat:
            return self._run(operands[0], start * self.widths[0], stop * self.widths[0], output, 0, 0)
        firsts = list(itertools.accumulate((0, *self.widths)))
        for item in loop(start, stop):
            pixel, piece = code.unravel(item, [self.pieces])
            for source, width, first in zip(operands, self.widths, firsts, strict=False):
                row, begin = source + pixel * width, piece * _PIECE
                if isinstance(width, int) and self.pieces != 1:
                    self._run(row, begin, smaller(begin + _PIECE, width), output, pixel, first)
                else:
                    for channel, lanes in code.cover(smaller(width - begin, _PIECE), self.lanes):
                        output.write((row + (begin + channel)).load(lanes), pixel, first + begin + channel)
        return None

    def _run(self, row: Pointer, start: Index, stop: Index, output: Output, pixel: Index, first: Size) -> None:
        whole = start + code.larger(stop - start, 0) // self.lanes * self.lanes
        for begin, end, lanes in ((start, whole, self.lanes), (whole, stop, 1)):
            for channel in loop(begin, end, lanes):
                output.write((row + channel).load(lanes), pixel, first + channel)


@dataclass(frozen=True)
class Elementwise(Concatenate):
    name = "elementwise"
