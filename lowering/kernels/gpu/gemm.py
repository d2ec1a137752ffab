"""The one kernel for convolutions, products and their gradients: a tiled product of matrices that need not exist."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed, product
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Condition, Index, Vec, ceil_div
from opkiln.lowering.kernels.gpu import costs, panels
from opkiln.lowering.kernels.gpu.kernel import GpuKernel, Output, Workgroup, fits
from opkiln.lowering.kernels.gpu.matrices import Matrix
from opkiln.lowering.kernels.gpu.memory import Place
from opkiln.lowering.kernels.gpu.panels import Panel
from opkiln.lowering.kernels.gpu.tiles import Multiplier, Tile
from opkiln.lowering.kernels.gpu.units import GpuUnit, common_lanes

# More terms in a row would lose accuracy.
MOST_TERMS = 8192


@dataclass(frozen=True)
class Product:
    """Results lie as [layer, row, group, column]. With a `geometry` the layers are its phases, and are interleaved."""

    multiplier: Multiplier
    lhs: Matrix
    rhs: Matrix
    rows: Size
    columns: Size
    terms: Size
    layers: Size = 1
    groups: int = 1
    geometry: Geometry | None = None
    most_terms: int = MOST_TERMS

    @property
    def pixels(self) -> Size:
        """Rows of results, in all."""
        if self.geometry is None:
            return self.layers * self.rows
        return self.rows // self.geometry.pixels * product(self.geometry.real_outputs)

    def pixel(self, layer: Index, row: Index) -> tuple[Index, Condition]:
        if self.geometry is None:
            return layer * self.rows + row, True
        return self.geometry.destination(self.geometry.pixel(row), layer)


@dataclass(frozen=True)
class Gemm(GpuKernel):
    """Operands: the two matrices. Each part of the sums has results of its own, which are left to a reduction."""

    unit: GpuUnit
    product: Product
    tile: Tile
    splits: int = 1  # The parts that it takes to keep the GPU busy.
    name = "gemm"

    @property
    def threads(self) -> int:
        return self.tile.threads

    @cached_property
    def grid(self) -> tuple[Size, ...]:
        """Tiles of results: by layer, group, row and column."""
        p, tile = self.product, self.tile
        return p.layers, p.groups, ceil_div(p.rows, tile.rows), ceil_div(p.columns, tile.columns)

    @cached_property
    def parts(self) -> Size:
        p, tiles = self.product, product(self.grid)
        wanted: Size = self.splits
        if self.splits > 1 and not sizes.is_fixed([tiles, p.terms]):
            room = ceil_div(costs.BUSY_THREADS * self.unit.processors // self.threads, sizes.larger(tiles, 1))
            wanted = sizes.smaller(sizes.smaller(self.splits, room), ceil_div(p.terms, 2 * self.tile.terms))
        needed = ceil_div(p.terms, p.most_terms * self.tile.slices) if p.multiplier.sum.kind == "f" else 1
        return sizes.larger(sizes.larger(wanted, needed), 1)

    @cached_property
    def steps(self) -> Size:
        """Of one part."""
        return ceil_div(ceil_div(self.product.terms, self.tile.terms), self.parts)

    @property
    def terms(self) -> Size:
        return self.steps // 3 if self.product.multiplier.sum.kind != "f" else 1

    @property
    def items(self) -> Size:
        return self.parts * product(self.grid)

    @property
    def stages(self) -> int:
        return min(self.tile.stages, max(1, self.steps)) if isinstance(self.steps, int) else self.tile.stages

    @property
    def shared_bytes(self) -> int:
        return self.tile.shared_bytes(self.stages)

    @property
    def cycles(self) -> float:
        """With the reduction of its parts."""
        p, tile, pair = self.product, self.tile, self.tile.panels(self.product.lhs, self.product.rhs)
        joining = (tile.slices > 1) * tile.slices * costs.JOINING_CYCLES
        each = costs.STORE_CYCLES + joining + p.multiplier.is_bytes * costs.REQUANTISING_CYCLES
        work = costs.ProductWork(
            threads=tile.threads,
            sum_registers=tile.sums * p.multiplier.sum.itemsize // 4,
            shared_bytes=self.shared_bytes,
            stages=self.stages,
            steps=fixed(self.steps),
            step=tile.work,
            step_bytes=sum(panel.size * panel.dtype.itemsize for panel in pair),
            loads=sum(panel.size / panel.lanes(self.unit) for panel in pair) / tile.threads,
            holds_loads=not all(panel.is_direct(self.unit) for panel in pair),
            ending=tile.rows * tile.columns * each + (tile.slices > 1) * 2 * costs.BARRIER_CYCLES,
        )
        own, parts = costs.of_a_product(work, ceil_div(fixed(self.items), self.unit.processors)), fixed(self.parts)
        size = fixed(p.pixels * p.groups * p.columns) * p.multiplier.sum.itemsize
        return own + (parts > 1) * costs.of_a_pass((2 * parts + 1) * size)

    def emit(self, group: Workgroup, operands: Sequence[Place], output: Output) -> None:
        p, dtype = self.product, self.product.multiplier.sum
        lanes = common_lanes(self.unit.lanes(output.epilogue.widest) if self.tile.slices == 1 else 4, p.columns)
        kernel = replace(self, tile=self.tile.widened(p.rhs, lanes))
        # Neighbouring workgroups share rows of the first operand, which then come from the cache.
        part, layer, own, row, column = code.unravel(group.number, self.grid)
        corner = _Corner(0 if self.parts == 1 else part, layer, own, row * self.tile.rows, column * self.tile.columns)
        memory = group.shared(self.shared_bytes // dtype.itemsize, dtype, 4)

        def run() -> None:
            sums = kernel._sum(group, operands, memory, corner)
            kernel._write(group, kernel._joined(group, kernel.tile.results(sums), memory), corner, output)

        code.branch(self.is_wanted(group, operands, corner.row), run)

    def is_wanted(self, group: Workgroup, operands: Sequence[Place], row: Index) -> Condition:
        """Whether the tile that starts at this row is to be computed."""
        return True

    def _sum(self, group: Workgroup, operands: Sequence[Place], memory: Place, corner: "_Corner") -> list[Vec]:
        """While one step is multiplied, the next ones are on their way."""
        tile, stages, pair = self.tile, self.stages, self.tile.panels(self.product.lhs, self.product.rhs)
        is_direct, is_short = any(panel.is_direct(self.unit) for panel in pair), self.steps == stages
        ahead = stages if is_short else stages - 1

        def staged(step: Index) -> list[tuple[Panel, Place]]:
            first = memory.holding(pair[0].dtype) + step % stages * (pair[0].size + pair[1].size)
            return [(pair[0], first), (pair[1], first + pair[0].size)]

        def fetch(step: Index) -> list[Callable[[], None]]:
            sources = [partial(self._source, operands[side], side, corner, step) for side in range(2)]
            ends = [panel.fetch(group, source, at) for (panel, at), source in zip(staged(step), sources, strict=True)]
            if is_direct:
                panels.commit_copies()
            return ends

        def take(step: Index, sums: list[Vec]) -> list[Vec]:
            if is_direct:
                panels.await_copies(0 if is_short else ahead - 1)
            group.barrier()
            ends = [] if is_short else fetch(step + ahead)
            sums = tile.step(group.thread, sums, *staged(step))
            for end in ends:
                end()
            return sums

        for end in [end for step in range(ahead) for end in fetch(step)]:
            end()
        sums = code.fold(0, self.steps, [Vec.full(0, memory.dtype, 4)] * (tile.sums // 4), take)
        if is_direct and not is_short:
            panels.await_copies(0)
        return sums

    def _source(
        self, operand: Place, side: int, corner: "_Corner", step: Index, line: Index, term: Index
    ) -> tuple[Place, Condition]:
        p, tile = self.product, self.tile
        matrix, lines, count = ((p.lhs, p.rows, tile.rows), (p.rhs, p.columns, tile.columns))[side]
        line, start = line + (corner.row, corner.column)[side], corner.part * self.steps
        term += (start + step) * tile.terms
        end = p.terms if self.parts == 1 else code.smaller(p.terms, (start + self.steps) * tile.terms)
        offset, exists = matrix.locate(corner.layer * p.groups + corner.group, line, term)
        return operand + offset, exists & fits(line, lines, count) & code.less(term, end)

    def _joined(self, group: Workgroup, results: list[Vec], memory: Place) -> list[tuple[Index, Vec]]:
        """Numbered results. Slices add theirs up, and each finishes a run of them."""
        tile, lanes = self.tile, self.tile.lanes
        if tile.slices == 1:
            return list(enumerate(results))
        group.barrier()
        for i, x in enumerate(results):
            (memory + group.thread * lanes + i * tile.threads * lanes).store(x)
        group.barrier()
        (own, thread), share = code.unravel(group.thread, [tile.team]), len(results) // tile.slices
        first = memory + (own * share * tile.threads + thread) * lanes
        places = [[first + (i * tile.slices + j) * tile.team * lanes for j in range(tile.slices)] for i in range(share)]
        return [(own * share + i, code.total([at.load(lanes) for at in terms])) for i, terms in enumerate(places)]

    def _write(self, group: Workgroup, results: list[tuple[Index, Vec]], corner: "_Corner", output: Output) -> None:
        p, tile = self.product, self.tile
        lanes = common_lanes(min(tile.lanes, self.unit.lanes(output.epilogue.widest)), p.columns)
        for (number, vector), first in itertools.product(results, range(0, tile.lanes, lanes)):
            row, column = tile.place(group.thread, number)
            row, column = corner.row + row, corner.column + column + first
            pixel, exists = p.pixel(corner.layer, row)
            at = corner.part * p.pixels + pixel, corner.group * p.columns + column
            write = partial(output.write, vector.pick(range(first, first + lanes)), *at)
            code.branch(exists & fits(row, p.rows, tile.rows) & fits(column, p.columns, tile.columns), write)

    def __str__(self) -> str:
        lhs, rhs, _ = self.product.multiplier
        return f"{lhs} x {rhs}, tiles of {self.tile}" + f", {self.splits} parts" * (self.splits > 1)


@dataclass(frozen=True)
class _Corner:
    """Where a workgroup's tile starts."""

    part: Index
    layer: Index
    group: Index
    row: Index
    column: Index
