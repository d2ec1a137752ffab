"""The micro-kernel: a tile of sums that stays in registers while inputs and packed weights stream past."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dialects import hlo
from opkiln.dialects.hlo import Tensor
from opkiln.lowering.kernels.code import LINE, Condition, Index, Pointer, Vec, ceil_div, fold, smaller, update_if
from opkiln.lowering.kernels.units import Multiplier, VectorUnit

_MOST_VECTORS = 4
# Two multipliers, each busy for four cycles, is what current cores have.
_ISSUE, _LATENCY = 2, 5


class Fetch(NamedTuple):
    """Memory to bring into the cache while a tile multiplies, `pace` elements at each step."""

    start: Pointer
    pace: Index


@dataclass(frozen=True)
class Tile:
    """`rows` x `vectors` registers of sums. A row is one pixel, and a lane one output channel."""

    unit: VectorUnit
    multiplier: Multiplier
    rows: int
    vectors: int

    @classmethod
    def options(cls, unit: VectorUnit, multiplier: Multiplier, most_rows: int) -> Iterator["Tile"]:
        for vectors in range(1, _MOST_VECTORS + 1):
            # The weights, the broadcast input and any product not yet added need registers too.
            free = unit.registers - vectors - 1 - (not multiplier.adds)
            for rows in range(1, min(most_rows, free // vectors) + 1):
                yield cls(unit, multiplier, rows, vectors)

    @classmethod
    def best(cls, unit: VectorUnit, multiplier: Multiplier, rows: int, columns: int, most_rows: int) -> "Tile":
        """The tile that covers a rows x columns result in the least time."""
        return min(cls.options(unit, multiplier, most_rows), key=lambda tile: tile.cycles(rows, columns, 1))

    @property
    def lanes(self) -> int:
        return self.unit.lanes(self.multiplier.sum)

    @property
    def width(self) -> int:
        """Output channels in a tile, and so in a panel of packed weights."""
        return self.vectors * self.lanes

    @property
    def step_weights(self) -> int:
        """Packed weights that one step reads."""
        return self.width * self.multiplier.depth

    def cycles(self, rows: int, columns: int, steps: int) -> float:
        """An estimate, for one core."""
        products, loads = self.rows * self.vectors, self.rows + self.vectors
        step = (
            max(products / _ISSUE, loads / _ISSUE, _LATENCY, 2 * self.vectors) + 0.05 * self.rows + 0.1 * self.vectors
        )
        return ceil_div(rows, self.rows) * ceil_div(columns, self.width) * steps * step

    def pack(self, weights: Tensor) -> Tensor:
        """From [group, tap, input, output] to [group, panel, tap, step, lane, depth], filled up with zeros.

        Folds for constant weights. For others, these ops are part of the module.
        """
        groups, taps, inputs, outputs = weights.sizes
        depth = self.multiplier.depth
        filled = hlo.pad(weights, ((0, 0), (0, 0), (0, -inputs % depth), (0, -outputs % self.width)))
        split = hlo.reshape(
            filled, (groups, taps, ceil_div(inputs, depth), depth, ceil_div(outputs, self.width), self.width)
        )
        return hlo.convert(hlo.transpose(split, (0, 4, 1, 2, 5, 3)), self.multiplier.weight)

    def zeros(self) -> list[Vec]:
        return [Vec.full(0, self.multiplier.sum, self.lanes)] * (self.rows * self.vectors)

    def accumulate(
        self,
        sums: list[Vec],
        inputs: Sequence[Pointer],
        weights: Pointer,
        steps: Index,
        fetches: Sequence[Fetch] = (),
        input_pitch: int | None = None,
    ) -> list[Vec]:
        """Run `steps` steps, with a pointer for each row."""
        multiplier, depth = self.multiplier, self.multiplier.depth

        def step(index: Index, sums: list[Vec]) -> list[Vec]:
            at, offset = weights + index * self.step_weights, index * (input_pitch or depth)
            columns = [(at + i * self.lanes * depth).load(self.lanes * depth) for i in range(self.vectors)]
            after = []
            for pointer, row in zip(inputs, self.split(sums), strict=True):
                x = (pointer + offset).repeat(self.lanes, depth)
                after += [multiplier.step(total, x, w) for total, w in zip(row, columns, strict=True)]
            for start, pace in fetches:
                (start + index * pace).prefetch()
            return after

        import os

        unroll = int(os.environ.get("UNROLL", 1))
        if not isinstance(steps, int) or steps % unroll:
            return fold(0, steps, sums, step)

        def several(index: Index, sums: list[Vec]) -> list[Vec]:
            for i in range(unroll):
                sums = step(index * unroll + i, sums)
            return sums

        return fold(0, steps // unroll, sums, several)

    def fetching(self, upcoming: Pointer, steps: Index, slot: Index, slots: Index) -> Fetch:
        """`slots` tiles that share some weights also share the work of fetching the next ones."""
        pace = smaller(ceil_div(self.step_weights, slots), LINE // upcoming.dtype.itemsize)
        return Fetch(upcoming + slot * steps * pace, pace)

    def deposit(self, sums: list[Vec], place: Pointer, pitch: int, adds: Condition = False) -> None:
        """Store the sums with their rows `pitch` apart, or add them to what is there."""
        places = [place + (row * pitch + i * self.lanes) for row in range(self.rows) for i in range(self.vectors)]
        totals = update_if(adds, sums, lambda: [x + at.load(self.lanes) for x, at in zip(sums, places, strict=True)])
        for total, at in zip(totals, places, strict=True):
            at.store(total)

    def split(self, sums: list[Vec]) -> list[list[Vec]]:
        """The sums, row by row."""
        return [sums[i : i + self.vectors] for i in range(0, len(sums), self.vectors)]

    def __str__(self) -> str:
        return f"{self.multiplier.name}, {self.rows} x {self.width} tile"
