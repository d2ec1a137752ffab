"""A step's worth of a product's operand in shared memory, and how it gets there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Condition, Index, Vec
from opkiln.lowering.kernels.elementwise import convert
from opkiln.lowering.kernels.gpu.kernel import Workgroup
from opkiln.lowering.kernels.gpu.matrices import Matrix
from opkiln.lowering.kernels.gpu.memory import CudaPlace, Place, nvvm
from opkiln.lowering.kernels.gpu.units import GpuUnit
from opkiln.signature import DType

# Chunks of 16 bytes that shared memory's banks serve at once.
_BANKED = 8
# From a line and a term, both within the panel: where that element is, and whether it exists.
Source = Callable[[Index, Index], tuple[Place, Condition]]


def chunk_of(dtype: DType) -> int:
    """The elements in a *chunk*, which is what a thread reads from shared memory at once."""
    return max(4, 16 // dtype.itemsize)


@dataclass(frozen=True)
class Panel:
    """Its rows are the matrix's runs, so that nothing is transposed on the way in.

    Where threads read down a column, each row's chunks are in another order, which keeps them in different banks.
    """

    matrix: Matrix
    dtype: DType
    lines: int
    terms: int
    is_swizzled: bool
    # If rows are lines, they are dealt out: each block of [a, b, c] rows holds lines that were in the order [b, a, c].
    weave: tuple[int, int, int] = (1, 1, 1)

    @property
    def chunk(self) -> int:
        return chunk_of(self.dtype)

    @property
    def width(self) -> int:
        return self.terms if self.matrix.along_sum else self.lines

    @property
    def size(self) -> int:
        return self.lines * self.terms

    def at(self, memory: Place, row: Index, chunk: Index, down: int = 0, along: int = 0) -> Place:
        """A chunk. The constants `down` and `along` add to `row` and `chunk`, and mostly cost no instruction."""
        if self.is_swizzled:
            period = min(_BANKED, self.width // self.chunk)
            row, down = row + down % _BANKED, down - down % _BANKED
            chunk, along = (
                code.xor(chunk + along % _BANKED, row // (_BANKED // period) % period),
                along - along % _BANKED,
            )
        return (
            memory.holding(self.dtype)
            + (row * self.width + chunk * self.chunk)
            + (down * self.width + along * self.chunk)
        )

    def lanes(self, unit: GpuUnit) -> int:
        """Of one load from the matrix."""
        return self.matrix.lanes(min(self.chunk, unit.lanes(self.matrix.dtype)))

    def is_direct(self, unit: GpuUnit) -> bool:
        """Whether it is copied in the background, without passing through registers."""
        return unit.has_tensor_cores and self.dtype == self.matrix.dtype and self.lanes(unit) * self.dtype.itemsize >= 4

    def fetch(self, group: Workgroup, source: Source, memory: Place) -> Callable[[], None]:
        """Start to load it. What this gives finishes that, and is best called after other work."""
        lanes, is_direct = self.lanes(group.unit), self.is_direct(group.unit)
        stores = []
        for row, column, down, is_mine in self._slots(group, lanes if is_direct else self.chunk):
            target = self.at(memory, row, column // self.chunk, down)
            read = partial(self._source, source, row + down)
            if is_direct:
                code.branch(is_mine, partial(_copy, target + column % self.chunk, *read(column), lanes))
                continue
            parts = [
                x.load_if(exists & is_mine, lanes)
                for x, exists in (read(column + i) for i in range(0, self.chunk, lanes))
            ]
            stores.append(partial(code.branch, is_mine, partial(self._store, target, parts)))

        def finish() -> None:
            for store in stores:
                store()

        return finish

    def _store(self, target: Place, parts: list[Vec]) -> None:
        target.store(convert(Vec.join(parts), self.dtype))

    def _slots(self, group: Workgroup, span: int) -> Iterator[tuple[Index, Index, int, Condition]]:
        """A thread's share, in spans of so many elements: the row, the column, further rows, and if there is one."""
        across, height = min(self.width // span, group.threads), self.size // self.width
        row, column = code.unravel(group.thread, [across])
        for down in range(0, height, group.threads // across):
            for first in range(0, self.width, across * span):
                yield row, column * span + first, down, group.threads // across <= height or code.less(row, height)

    def _source(self, source: Source, row: Index, column: Index) -> tuple[Place, Condition]:
        if not self.matrix.along_sum:
            return source(column, row)
        (a, b, c), (block, i, j, k) = self.weave, code.unravel(row, self.weave)
        return source(code.ravel([block, j, i, k], (b, a, c)), column)


def _copy(target: Place, source: Place, exists: Condition, lanes: int) -> None:
    """It reads nothing, and writes zeros, unless the source exists."""
    assert isinstance(target, CudaPlace) and isinstance(source, CudaPlace)
    size = lanes * source.dtype.itemsize
    operands = [target.pointer, source.pointer, code.raw(code.choose(exists, size, 0))]
    nvvm(f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.{size}.s", [], operands)


def commit_copies() -> None:
    nvvm("cp.async.commit.group", [], [])


def await_copies(pending: int) -> None:
    """Until no more than so many of this thread's commits are under way."""
    nvvm("cp.async.wait.group", [], [code.raw(pending)])
