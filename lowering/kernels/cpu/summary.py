"""Summarising filters that arrive at run time, so that a later kernel can tell which need the plain sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.accuracy import Summary
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output

_MOST_PARTS = 32
# The rows that are read for one vector of filters stay in the cache for the next.
_BLOCK_ROWS = 32


@dataclass(frozen=True)
class Summarize(CpuKernel):
    """From [group, weight, filter] to [group, part of the weights, field of a `Summary`, filter]."""

    lanes: int
    groups: int
    weights: Size
    filters: int
    name = "summary"
    fuses = False

    @property
    def parts(self) -> Size:
        """None for a batch of 0."""
        many = sizes.smaller(_MOST_PARTS // self.groups, self.weights // (4 * _BLOCK_ROWS))
        return sizes.larger(sizes.smaller(self.weights, 1), many)

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.groups, self.parts, len(Summary._fields), self.filters

    @property
    def cycles(self) -> float:
        return 4 * self.groups * fixed(self.weights) * ceil_div(self.filters, self.lanes)

    @property
    def items(self) -> Size:
        return self.groups * self.parts

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        for item in loop(start, stop):
            group, part = code.unravel(item, [self.parts])
            first, end = (group * self.weights + (part + i) * self.weights // self.parts for i in (0, 1))
            place = output.memory + item * (len(Summary._fields) * self.filters)
            for row, rows in code.blocks(first, end, _BLOCK_ROWS):
                add = partial(self._add_rows, operands[0] + row * self.filters, rows, place, code.less(first, row))
                code.pieces(self.filters, self.lanes, add)

    def _add_rows(
        self, source: Pointer, rows: Index, place: Pointer, adds: code.Condition, start: Index, width: int
    ) -> None:
        def row(index: Index) -> Summary:
            return Summary.of_one((source + (index * self.filters + start)).load(width))

        def with_kept() -> list[Vec]:
            return list(own.merged(Summary.load(place + start, self.filters, width)))

        own = Summary(*code.fold(1, rows, list(row(0)), lambda i, state: list(Summary(*state).merged(row(i)))))
        Summary(*code.update_if(adds, list(own), with_kept)).store(place + start, self.filters)

    def read(self, table: Pointer, group: Index, start: Index, width: int) -> Summary:
        """From what this kernel wrote: `width` filters from `start` on."""

        def part(index: Index) -> Summary:
            return Summary.load(table + code.ravel([group, index, 0, start], self.shape[1:]), self.filters, width)

        return Summary(*code.fold(1, self.parts, list(part(0)), lambda i, state: list(Summary(*state).merged(part(i)))))
