"""How a workgroup multiplies two panels: each thread a tile of its own, or each warp one on tensor cores."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from iree.compiler import ir

from opkiln.dialects.stablehlo.mlir import Value, create
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Vec
from opkiln.lowering.kernels.gpu import costs
from opkiln.lowering.kernels.gpu.matrices import Matrix
from opkiln.lowering.kernels.gpu.memory import CudaPlace, Place, nvvm
from opkiln.lowering.kernels.gpu.panels import Panel, chunk_of
from opkiln.lowering.kernels.gpu.units import WARP, GpuUnit
from opkiln.signature import BFLOAT16, HALVES, DType, dtypes

_INT32, _FLOAT32 = dtypes("int32 float32")


class Multiplier(NamedTuple):
    """The dtypes of the two panels, and of the sums."""

    lhs: DType
    rhs: DType
    sum: DType

    @classmethod
    def of(cls, unit: GpuUnit, lhs: DType, rhs: DType, result: DType) -> "Multiplier":
        """The fastest whose sums give the exact `result`. Integers wrap, so wider ones do."""
        wide = result if result.itemsize > 4 else _INT32 if result.kind in "iu" else _FLOAT32
        takes_bytes = unit.has_dp4a and wide == _INT32 and lhs.itemsize == rhs.itemsize == 1
        takes_halves = unit.has_tensor_cores and wide == _FLOAT32 and lhs == rhs and lhs in HALVES
        return cls(lhs, rhs, wide) if takes_bytes or takes_halves else cls(wide, wide, wide)

    @property
    def is_bytes(self) -> bool:
        """If so, both operands must lie along their sums."""
        return self.lhs.itemsize == 1


Staged = tuple[Panel, Place]


@dataclass(frozen=True)
class Tile(ABC):
    """A workgroup's results. Its threads form `slices` teams, which each take a share of every step's terms."""

    multiplier: Multiplier
    rows: int
    columns: int
    terms: int  # In a step.
    own: tuple[int, int]  # The rows and columns of one thread or warp.
    slices: int
    stages: int  # Steps that are in shared memory at once.
    lanes: int = 4  # Neighbouring results that a thread holds.
    # The choices for `own`, and the grid of those that one warp has.
    SHAPES: ClassVar[tuple[tuple[int, int], ...]]
    IN_A_WARP: ClassVar[tuple[int, int]]

    @property
    def grid(self) -> tuple[int, int]:
        """Of threads or warps in a slice."""
        return self.rows // self.own[0], self.columns // self.own[1]

    @property
    @abstractmethod
    def team(self) -> int:
        """Threads in a slice."""

    @property
    def threads(self) -> int:
        return self.team * self.slices

    @property
    def sums(self) -> int:
        """That one thread holds."""
        return self.rows * self.columns // self.team

    @property
    def chunks(self) -> int:
        """Along a line, that one slice takes in a step."""
        return self.terms // self.slices // chunk_of(self.multiplier.lhs)

    @property
    @abstractmethod
    def work(self) -> costs.StepWork: ...

    def shared_bytes(self, stages: int) -> int:
        """Slices add up their sums where the panels were."""
        staged = stages * (self.rows + self.columns) * self.terms * self.multiplier.lhs.itemsize
        return max(staged, (self.slices > 1) * self.threads * self.sums * self.multiplier.sum.itemsize)

    def widened(self, rhs: Matrix, lanes: int) -> "Tile":
        """With up to so many neighbouring results in a thread."""
        return self

    @abstractmethod
    def panels(self, lhs: Matrix, rhs: Matrix) -> tuple[Panel, Panel]: ...

    @abstractmethod
    def step(self, thread: Index, sums: list[Vec], lhs: Staged, rhs: Staged) -> list[Vec]:
        """The sums are vectors of four."""

    def results(self, sums: list[Vec]) -> list[Vec]:
        """The same in vectors of `lanes` neighbours, row by row."""
        return sums

    @abstractmethod
    def place(self, thread: Index, result: Index) -> tuple[Index, Index]:
        """The row and the column of one of a thread's `results`."""

    def __str__(self) -> str:
        shape, slices = f"{self.rows}x{self.columns}x{self.terms}", f", {self.slices} slices" * (self.slices > 1)
        return f"{shape} in {self.own[0]}x{self.own[1]}{slices}, {self.stages} stages"


class ThreadTile(Tile):
    """A thread has blocks of 4x4 results."""

    SHAPES, IN_A_WARP = ((8, 8), (8, 4), (4, 4)), (4, 8)

    @property
    def team(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def work(self) -> costs.StepWork:
        count = self.threads / WARP * self.chunks
        reads = count * sum(self.own)
        return costs.StepWork(0, costs.CHUNK_LOAD_CYCLES * reads, costs.FMA_SLACK * count * 4 * self.sums + reads)

    def _position(self, thread: Index) -> tuple[Index, Index, Index]:
        """The slice, the row and the column. Pairs of threads read the same chunk, which halves a load's time."""
        own, y, x, x2, y1, x1, y0, x0 = code.unravel(thread, [self.grid[0] // 4, self.grid[1] // 8, 2, 2, 2, 2, 2])
        return own, code.ravel([y, y1, y0], [2, 2]), code.ravel([x, x2, x1, x0], [2, 2, 2])

    def panels(self, lhs: Matrix, rhs: Matrix) -> tuple[Panel, Panel]:
        sides = zip((lhs, rhs), self.multiplier, (self.rows, self.columns), self.grid, strict=False)
        a, b = (Panel(x, dtype, lines, self.terms, x.along_sum, (4, count, 1)) for x, dtype, lines, count in sides)
        return a, b

    def step(self, thread: Index, sums: list[Vec], lhs: Staged, rhs: Staged) -> list[Vec]:
        own, *position = self._position(thread)
        for chunk in range(self.chunks):
            a, b = (self._read(x, side, position[side], own, chunk) for side, x in enumerate((lhs, rhs)))
            for column, row in zip(a, b, strict=True):
                factors = [x.pick([i] * 4) for x in column for i in range(4)]
                pairs = zip(sums, itertools.product(factors, row), strict=True)
                sums = [self._add_product(total, *pair) for total, pair in pairs]
        return sums

    def _read(self, staged: Staged, side: int, position: Index, own: Index, chunk: int) -> list[list[Vec]]:
        """For each of a chunk's four words, the thread's lines in vectors of four."""
        (panel, memory), count, blocks = staged, self.grid[side], range(self.own[side] // 4)
        if not panel.matrix.along_sum:
            at = [
                [panel.at(memory, own * self.chunks * 4, position, 4 * chunk + k, i * count) for i in blocks]
                for k in range(4)
            ]
            return [[place.load(4) for place in row] for row in at]
        places = [panel.at(memory, position, own * self.chunks, i * count, chunk) for i in range(self.own[side])]
        lines = [place.holding(self.multiplier.sum).load(4) for place in places]
        scalars = [line.scalars() for line in lines]
        return [
            [lines[0].with_scalars([line[k] for line in scalars[4 * i : 4 * i + 4]]) for i in blocks] for k in range(4)
        ]

    def _add_product(self, total: Vec, a: Vec, b: Vec) -> Vec:
        if not self.multiplier.is_bytes:
            return total.add_product(a, b)
        name = "idp4a." + ".".join("u" if dtype.kind == "u" else "s" for dtype in self.multiplier[:2])
        lanes = zip(a.scalars(), b.scalars(), total.scalars(), strict=True)
        return total.with_scalars([nvvm(name, [code.word_type()], words)[0] for words in lanes])

    def place(self, thread: Index, result: Index) -> tuple[Index, Index]:
        (_, y, x), (block, row, column) = self._position(thread), code.unravel(result, [4, self.own[1] // 4])
        return y * 4 + (block * self.grid[0] * 4 + row), x * 4 + column * self.grid[1] * 4


class WarpTile(Tile):
    """A warp has blocks of 16x8 results, and each instruction adds two chunks of terms to one of them.

    In such a block, four threads share rows r and r + 8, with two columns each. The second operand's lines are woven
    so that a thread's columns in several blocks are neighbours.
    """

    SHAPES, IN_A_WARP = ((64, 64), (64, 32), (32, 64), (32, 32), (16, 32), (16, 16)), (1, 1)

    @property
    def team(self) -> int:
        return self.grid[0] * self.grid[1] * WARP

    @property
    def work(self) -> costs.StepWork:
        count = self.threads / WARP * self.chunks / 2
        blocks, reads = count * self.sums / 4, count * sum(self.own) / 16
        return costs.StepWork(costs.MMA_CYCLES * blocks, costs.MATRIX_LOAD_CYCLES * reads, blocks + 2 * reads)

    def widened(self, rhs: Matrix, lanes: int) -> "Tile":
        return replace(self, lanes=max(2, min(lanes, self.own[1] // 4)) if rhs.along_sum else 2)

    def panels(self, lhs: Matrix, rhs: Matrix) -> tuple[Panel, Panel]:
        return (
            Panel(lhs, self.multiplier.lhs, self.rows, self.terms, True),
            Panel(rhs, self.multiplier.rhs, self.columns, self.terms, True, (self.lanes // 2, 4, 2)),
        )

    def step(self, thread: Index, sums: list[Vec], lhs: Staged, rhs: Staged) -> list[Vec]:
        own, *position, lane = code.unravel(thread, [*self.grid, WARP])
        for chunk in range(0, self.chunks, 2):
            a, b = (
                [self._read(x, side, position[side] * count, i, own, chunk, lane) for i in range(0, count, 16)]
                for side, (x, count) in enumerate(zip((lhs, rhs), self.own, strict=True))
            )
            pairs = zip(sums, itertools.product(a, [words[at : at + 2] for words in b for at in (0, 2)]), strict=True)
            sums = [self._add_product(total, [*x, *y]) for total, (x, y) in pairs]
        return sums

    def _read(
        self, staged: Staged, side: int, first: Index, line: int, own: Index, chunk: int, lane: Index
    ) -> list[Value]:
        """Two chunks of sixteen lines, as four words in the order that the instruction wants of that operand."""
        (panel, memory), (slow, fast, row) = staged, code.unravel(lane, [2, 8])
        half, second = (slow, fast) if side else (fast, slow)
        if panel.matrix.along_sum:
            place = panel.at(memory, first + half * 8 + row, own * self.chunks + second, line, chunk)
        else:
            place = panel.at(memory, (own * self.chunks + second) * 8 + row, first // 8 + half, chunk * 8, line // 8)
        assert isinstance(place, CudaPlace)
        name = f"ldmatrix.sync.aligned.m8n8.x4{'' if panel.matrix.along_sum else '.trans'}.b16"
        return nvvm(name, [code.word_type()] * 4, [place.pointer])

    def _add_product(self, total: Vec, words: list[Value]) -> Vec:
        lhs, rhs, _ = self.multiplier
        if self.multiplier.is_bytes:
            name = "m16n8k32.row.col." + ".".join(dict.fromkeys("u8" if x.kind == "u" else "s8" for x in (lhs, rhs)))
        elif lhs == BFLOAT16:
            name = "m16n8k16.row.col.bf16"
        else:
            name, pair = "m16n8k16.row.col.f32.f32", ir.VectorType.get([2], ir.F16Type.get())
            words = [create("llvm.bitcast", pair, word) for word in words]
        return total.with_scalars(nvvm(f"mma.{name}", [code.scalar_type(total.dtype)] * 4, [*words, *total.scalars()]))

    def results(self, sums: list[Vec]) -> list[Vec]:
        across, results = self.own[1] // 8, []
        for first, half in itertools.product(range(0, len(sums), across), (0, 2)):
            row = [x for block in sums[first : first + across] for x in block.scalars()[half : half + 2]]
            results += [sums[0].with_scalars(row[i : i + self.lanes]) for i in range(0, len(row), self.lanes)]
        return results

    def place(self, thread: Index, result: Index) -> tuple[Index, Index]:
        _, y, x, row, column = code.unravel(thread, [*self.grid, 8, 4])
        down, along = code.unravel(result, [self.own[1] // 4 // self.lanes])
        return y * self.own[0] + row + down * 8, x * self.own[1] + column * self.lanes + along * 4 * self.lanes
