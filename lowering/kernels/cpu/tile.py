"""The micro-kernel: a tile of sums that stays in registers while inputs and packed weights stream past."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Condition, Index, Pointer, Vec, ceil_div
from opkiln.lowering.kernels.costs import ISSUE_WIDTH, L2_CYCLES, LATENCY
from opkiln.lowering.kernels.cpu.units import Multiplier, VectorUnit

_MOST_VECTORS = 5
# A chunk's weights stay in the L1 cache while a block of tiles uses them.
CHUNK_BYTES = 32 << 10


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
    is_paired: bool = False  # See `pairing.py`.

    @classmethod
    def options(
        cls, unit: VectorUnit, multiplier: Multiplier, most_rows: int, is_paired: bool = False
    ) -> Iterator["Tile"]:
        for vectors in range(unit.adders.least_vectors if is_paired and unit.adders else 1, _MOST_VECTORS + 1):
            # The weights, the broadcast input and any product not yet added need registers too.
            free = unit.registers - vectors - 1 - (not multiplier.adds) - is_paired * (vectors + 3)
            for rows in range(1, min(most_rows, free // vectors) + 1):
                # A tile that waits for its last step has nothing to gain from pairs.
                if not is_paired or rows * vectors > ISSUE_WIDTH * LATENCY:
                    yield cls(unit, multiplier, rows, vectors, is_paired)

    @classmethod
    def best(
        cls, unit: VectorUnit, multiplier: Multiplier, rows: int, columns: int, most_rows: int, is_paired: bool = False
    ) -> "Tile":
        """The tile that covers a rows x columns result with whole panels in the least time."""
        options = cls.options(unit, multiplier, most_rows, is_paired)
        return min(options, key=lambda tile: tile.cycles(rows, code.round_up(columns, tile.width), 1))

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

    def cycles(self, rows: int, columns: int, steps: float) -> float:
        """An estimate for one core, where the last panel has only the vectors that it needs."""

        def step(vectors: int) -> float:
            products, loads = max(self.rows * vectors / ISSUE_WIDTH, LATENCY), (self.rows + vectors) / ISSUE_WIDTH
            if self.is_paired and self.unit.adders:
                limit = max(products / self.unit.adders.gain, loads * 1.45)
            else:
                limit = max(products, loads, vectors * L2_CYCLES)
            return limit + 0.05 * self.rows + 0.1 * vectors if vectors else 0

        whole, rest = divmod(ceil_div(columns, self.lanes), self.vectors)
        return ceil_div(rows, self.rows) * steps * (whole * step(self.vectors) + step(rest))

    def pack(self, weights: Tensor) -> Tensor:
        """From [group, tap, input, output] to [group, panel, tap, step, lane, depth], filled up with zeros.

        Folds for constant weights. For others, these ops are part of the module.
        """
        groups, taps, inputs, outputs = weights.sizes
        depth, panels = self.multiplier.depth, ceil_div(outputs, self.width)
        filled = hlo.pad(weights, ((0, 0), (0, 0), (0, -inputs % depth), (0, -outputs % self.width)))
        split = hlo.reshape(filled, (groups, taps, ceil_div(inputs, depth), depth, panels, self.width))
        return hlo.convert(hlo.transpose(split, (0, 4, 1, 2, 5, 3)), self.multiplier.weight)

    def by_width(self, outputs: int, panel: Index, emit: Callable[[int], None]) -> None:
        """Emit code for a panel's width: once for the whole ones of `outputs` channels, and once for the rest."""
        whole, rest = divmod(outputs, self.width)
        is_whole = bool(whole) and (not rest or code.less(panel, whole))
        code.branch(is_whole, partial(emit, self.width), partial(emit, rest))

    def zeros(self, width: int | None = None) -> list[Vec]:
        """Sums for `width` channels, by default a whole panel's."""
        return [Vec.full(0, self.multiplier.sum, self.lanes)] * (self.rows * ceil_div(width or self.width, self.lanes))

    def split(self, sums: list[Vec]) -> list[list[Vec]]:
        """The sums, row by row."""
        vectors = len(sums) // self.rows
        return [sums[i : i + vectors] for i in range(0, len(sums), vectors)]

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
            columns = [(at + i * self.lanes * depth).load(self.lanes * depth) for i in range(len(sums) // self.rows)]
            after = []
            for pointer, row in zip(inputs, self.split(sums), strict=True):
                x = (pointer + offset).repeat(self.lanes, depth)
                after += [multiplier.step(total, x, w) for total, w in zip(row, columns, strict=True)]
            return after

        # A small tile's step is so short that counting and fetching would take a fifth of its instructions.
        unrolled = 2 if self.unit.registers <= 16 and isinstance(steps, int) and steps % 2 == 0 else 1

        def turn(index: Index, sums: list[Vec]) -> list[Vec]:
            for i in range(unrolled):
                sums = step(index * unrolled + i, sums)
            for start, pace in fetches:
                (start + index * (pace * unrolled)).prefetch()
            return sums

        return code.fold(0, steps // unrolled, sums, turn)

    def fetching(self, upcoming: Pointer, steps: Index, slot: Index, slots: Index) -> Fetch:
        """`slots` tiles that share some weights also share the work of fetching the next ones."""
        pace = code.smaller(ceil_div(self.step_weights, slots), code.LINE // upcoming.dtype.itemsize)
        return Fetch(upcoming + slot * steps * pace, pace)

    def plus_kept(self, sums: list[Vec], place: Pointer, pitch: int, adds: Condition) -> list[Vec]:
        """If `adds`, the sums plus those that `keep` left at `place`."""
        pairs = list(zip(sums, self._offsets(sums, pitch), strict=True))
        return code.update_if(adds, sums, lambda: [x + (place + offset).load(self.lanes) for x, offset in pairs])

    def keep(self, sums: list[Vec], place: Pointer, pitch: int, adds: Condition = False) -> None:
        """Store the sums with their rows `pitch` apart, or add them to what is there."""
        for total, offset in zip(self.plus_kept(sums, place, pitch, adds), self._offsets(sums, pitch), strict=True):
            (place + offset).store(total)

    def _offsets(self, sums: list[Vec], pitch: int) -> list[int]:
        return [row * pitch + i * self.lanes for row in range(self.rows) for i in range(len(sums) // self.rows)]

    def __str__(self) -> str:
        return f"{self.rows} x {self.width} tile"


class Chunk(NamedTuple):
    first_run: Index
    runs: Index
    first_step: Index
    steps: Index


@dataclass(frozen=True)
class Chunks:
    """A sum over `runs` runs of `steps` steps each, cut into chunks: some whole runs, or a piece of one.

    A chunk is summed in registers and then added to the rest, which keeps long float sums accurate.
    """

    runs: int
    steps: int
    most_steps: int

    @property
    def chunk_runs(self) -> int:
        return code.even_part(self.runs, max(1, self.most_steps // self.steps))

    @property
    def chunk_steps(self) -> int:
        return code.even_part(self.steps, self.most_steps)

    @property
    def count(self) -> int:
        return ceil_div(self.runs, self.chunk_runs) * ceil_div(self.steps, self.chunk_steps)

    def __getitem__(self, index: Index) -> Chunk:
        group, piece = code.unravel(index, [ceil_div(self.steps, self.chunk_steps)])
        run, step = group * self.chunk_runs, piece * self.chunk_steps
        return Chunk(
            run, code.part(self.runs, run, self.chunk_runs), step, code.part(self.steps, step, self.chunk_steps)
        )
