"""What every generator of a GPU kernel provides, and what its code can ask of its workgroup."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import gpu

from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Vec, ceil_div
from opkiln.lowering.kernels.epilogue import Writer
from opkiln.lowering.kernels.gpu import costs
from opkiln.lowering.kernels.gpu.memory import CudaPlace, Place, VulkanPlace
from opkiln.lowering.kernels.gpu.units import GpuUnit
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.signature import DType

Output = Writer[Place]
# How many values a thread reads in each round of `Workgroup.combine`.
_RADIX = 8


@dataclass(frozen=True)
class Workgroup:
    """Threads that share memory and can wait for each other, as one of them sees it."""

    unit: GpuUnit
    number: Index
    thread: Index
    threads: int
    entry: Any  # The function's first block.

    def shared(self, count: int, dtype: DType, lanes: int) -> Place:
        """Shared memory. On Vulkan it holds only vectors of that many lanes."""
        with ir.InsertionPoint.at_block_begin(self.entry):
            return (CudaPlace if self.unit.is_cuda else VulkanPlace).shared(count, dtype, lanes)

    def barrier(self) -> None:
        gpu.barrier()

    def combine(self, x: Vec, combiner: Callable[[Vec, Vec], Vec], count: int, pitch: int = 1) -> Vec:
        """Over a power of two of threads that are `pitch` apart. Each gets the result, and all must ask."""
        if count == 1:
            return x
        memory, radix = self.shared(self.threads * x.lanes, x.dtype, x.lanes), min(count, _RADIX)
        (memory + self.thread * x.lanes).store(x)
        self.barrier()
        first = memory + (self.thread - self.thread // pitch % radix * pitch) * x.lanes
        x = functools.reduce(combiner, ((first + i * pitch * x.lanes).load(x.lanes) for i in range(radix)))
        return self.combine(x, combiner, count // radix, pitch * radix)


class GpuKernel(Kernel):
    """An item is a workgroup. The estimate counts the cycles of the whole GPU."""

    @property
    def threads(self) -> int:
        """In a workgroup. Every GPU has this many."""
        return 128

    @property
    def terms(self) -> Size:
        """The steps of a thread's loops, where those may be more than some drivers allow."""
        return 1

    @abstractmethod
    def emit(self, group: Workgroup, operands: Sequence[Place], output: Output) -> None:
        """Generate the code of one thread."""

    def __str__(self) -> str:
        return f"{self.items} workgroups of {self.threads} threads"


class ThreadKernel(GpuKernel):
    """A kernel whose threads have nothing to do with each other. Neighbours should take neighbouring memory."""

    @property
    @abstractmethod
    def count(self) -> Size:
        """Of threads."""

    @property
    def items(self) -> Size:
        return ceil_div(self.count, self.threads)

    @property
    def cycles(self) -> float:
        return costs.of_a_pass(32 * fixed(self.count))

    def emit(self, group: Workgroup, operands: Sequence[Place], output: Output) -> None:
        index = group.number * self.threads + group.thread
        code.branch(fits(index, self.count, self.threads), lambda: self.emit_thread(index, operands, output))

    @abstractmethod
    def emit_thread(self, index: Index, operands: Sequence[Place], output: Output) -> None: ...


def fits(index: Index, size: Size, tile: int) -> code.Condition:
    """Whether an index lies within `size`, which whole tiles cover."""
    return size % tile == 0 or code.less(index, size)
