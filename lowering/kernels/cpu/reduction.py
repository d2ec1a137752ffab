"""Sums, maxima and minima along neighbouring axes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.sizes import BATCH, Size, fixed
from opkiln.lowering.kernels import code, elementwise
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop, smaller
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.units import VectorUnit
from opkiln.lowering.kernels.samples import specialised
from opkiln.signature import DType

# Running results that need not wait for each other, and the rows that they share. Longer sums would lose accuracy.
_STRANDS, _MOST_ROWS = 4, 512
# An open length has at most this many parts, so that one more reduction ends it.
_MOST_OPEN_PARTS = 64


@dataclass(frozen=True)
class Reduction(CpuKernel):
    """From [outer, length, inner] to [outer, part, inner]. More than one part is left to a further reduction.

    If `inner` is 1, a second operand may give a factor for each place along the length.
    """

    unit: VectorUnit
    combiner: str
    outer: Size
    length: Size
    inner: int
    dtype: DType
    name = "reduction"

    @cached_property
    def _row(self) -> tuple[Size, int, int]:
        """How many rows there are, how far apart, and how much of each an item takes.

        With nothing inside the reduced axes, they are themselves cut into rows of one vector.
        """
        lanes = self.unit.lanes(self.dtype)
        if self.inner == 1:
            return self.length // lanes, lanes, lanes
        widest = lanes * self.unit.registers // (2 * _STRANDS)
        return self.length, self.inner, min(widest, self.inner if self.inner < lanes else _power_within(self.inner))

    @cached_property
    def parts(self) -> Size:
        parts = sizes.larger(1, ceil_div(self._row[0], _MOST_ROWS))
        if isinstance(parts, int):
            return parts
        has_enough_rows = self.inner == 1 and specialised(self.outer, {BATCH: 1}) != 1
        return 1 if has_enough_rows else sizes.smaller(parts, _MOST_OPEN_PARTS)

    @cached_property
    def _blocks(self) -> int:
        return ceil_div(self.inner, self._row[2])

    @property
    def cycles(self) -> float:
        rows, _, width = self._row
        vectors = self._blocks * ceil_div(width, self.unit.lanes(self.dtype))
        return fixed(self.outer * vectors * (3 * rows + 10 * self.parts))

    @property
    def items(self) -> Size:
        return self.outer * self.parts * self._blocks

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        (rows, pitch, width), each = self._row, ceil_div(self._row[0], self.parts)
        for item in loop(start, stop):
            outer, part, block = code.unravel(item, [self.parts, self._blocks])
            channel = smaller(block * width, self.inner - width) if self.inner > 1 else 0
            sources = [operands[0] + (outer * (self.length * self.inner) + channel), *operands[1:]]
            count = code.part(rows, part * each, each) if rows != 0 else 0
            combine = self._combine_rows if isinstance(rows, int) else self._combine_blocks
            result = combine(sources, part * (each * pitch), count)
            if self.inner == 1:
                result = self._combine_lanes(result, sources, rows * pitch, part)
            output.write(result, outer * self.parts + part, channel)

    def _load(self, sources: Sequence[Pointer], offset: Index, width: int) -> Vec:
        factors = (elementwise.convert((source + offset).load(width), self.dtype) for source in sources)
        return functools.reduce(Vec.__mul__, factors)

    def _combine(self, a: Vec, b: Vec) -> Vec:
        return elementwise.ANY_DTYPE[self.combiner](a, b)

    def _combine_blocks(self, sources: Sequence[Pointer], start: Index, count: Index) -> Vec:
        """For any number of rows."""
        _, pitch, width = self._row

        def step(block: Index, total: list[Vec]) -> list[Vec]:
            first = block * _MOST_ROWS
            rows = self._combine_rows(sources, start + first * pitch, smaller(count - first, _MOST_ROWS))
            return [self._combine(total[0], rows)]

        nothing = Vec.full(hlo.identity_of(self.combiner, self.dtype), self.dtype, width)
        return code.fold(0, ceil_div(code.larger(count, 0), _MOST_ROWS), [nothing], step)[0]

    def _combine_rows(self, sources: Sequence[Pointer], start: Index, count: Index) -> Vec:
        _, pitch, width = self._row

        def step(index: Index, strands: list[Vec]) -> list[Vec]:
            first = start + index * (len(strands) * pitch)
            return [self._combine(x, self._load(sources, first + i * pitch, width)) for i, x in enumerate(strands)]

        nothing = Vec.full(hlo.identity_of(self.combiner, self.dtype), self.dtype, width)
        strands = code.fold(0, count // _STRANDS, [nothing] * _STRANDS, step)
        return code.fold(count // _STRANDS * _STRANDS, count, [functools.reduce(self._combine, strands)], step)[0]

    def _combine_lanes(self, x: Vec, sources: Sequence[Pointer], tail: Size, part: Index) -> Vec:
        if isinstance(rest := self.length % x.lanes, int) and rest:
            nothing = x.like(hlo.identity_of(self.combiner, self.dtype))
            filled = (
                self._load(sources, tail, rest)
                .widened(x.lanes)
                .pick([i + x.lanes * (i >= rest) for i in range(x.lanes)], nothing)
            )
            (x,) = code.update_if(code.less(part, 1), [x], lambda: [self._combine(x, filled)])
        while x.lanes > 1:
            x = self._combine(x.pick(range(x.lanes // 2)), x.pick(range(x.lanes // 2, x.lanes)))
        if isinstance(rest, int):
            return x
        end = code.choose(code.less(part, 1), self.length, tail)
        return code.fold(tail, end, [x], lambda i, total: [self._combine(total[0], self._load(sources, i, 1))])[0]

    def __str__(self) -> str:
        return f"{self.dtype}, rows of {self.length}"


def _power_within(count: int) -> int:
    return 1 << (count.bit_length() - 1)
