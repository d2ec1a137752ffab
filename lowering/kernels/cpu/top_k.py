"""The k largest of each row, by a heap that most of a long row never reaches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import INT64, Index, Pointer, choose, less, loop
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.elementwise import convert

# An entry is a key times 2 ** 31, plus this less its index. So one comparison ranks both, and ties keep their order.
LAST_INDEX = 2**31 - 1


@dataclass(frozen=True)
class TopK(CpuKernel):
    """Operand: rows of integer keys of at most 32 bits. Gives each row's entries, from the largest."""

    lanes: int
    rows: Size
    length: Size
    count: int
    name = "top_k"
    fuses = False

    @property
    def cycles(self) -> float:
        sifts = self.count * (2 + math.log(max(1, fixed(self.length) / self.count)))
        return fixed(self.rows) * (fixed(self.length) / 4 + sifts * (20 + 8 * self.count.bit_length()))

    @property
    def items(self) -> Size:
        return self.rows

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        whole = self.length // self.lanes * self.lanes
        for row in loop(start, stop):
            keys, heap = operands[0] + row * self.length, output.memory + row * self.count
            code.fill(heap, self.count, -(2**63), self.lanes)
            for first in loop(0, whole, self.lanes):
                least = heap.load(1).apply("arith.shrsi", code.Vec.full(31, INT64, 1)).pick([0] * self.lanes)
                are_less = convert((keys + first).load(self.lanes), INT64).compare("sle", least).is_all()
                code.branch(are_less, lambda: None, partial(self._offer, keys, heap, first, first + self.lanes))
            self._offer(keys, heap, whole, self.length)
            for taken in loop(1, self.count):
                size = self.count - taken
                entry = (heap + size).load_index()
                (heap + size).store_index(heap.load_index())
                self._replace_least(heap, size, entry)

    def _offer(self, keys: Pointer, heap: Pointer, start: Index, stop: Index) -> None:
        for index in loop(start, stop):
            entry = convert((keys + index).load(1), INT64).first() * (LAST_INDEX + 1) + (LAST_INDEX - index)
            code.branch(less(heap.load_index(), entry), partial(self._replace_least, heap, self.count, entry))

    def _replace_least(self, heap: Pointer, size: Index, entry: Index) -> None:
        """With no branch, since none could be predicted. Once the entry has found its place, it stays there."""
        at: Index = 0
        for _ in range(self.count.bit_length() - 1):
            left, right = (code.smaller(2 * at + i, size - 1) for i in (1, 2))
            a, b = (heap + left).load_index(), (heap + right).load_index()
            lesser = code.smaller(a, b)
            sinks = less(2 * at + 1, size) & less(lesser, entry)
            (heap + at).store_index(lesser)
            at = choose(sinks, choose(less(b, a), right, left), at)
        (heap + at).store_index(entry)
