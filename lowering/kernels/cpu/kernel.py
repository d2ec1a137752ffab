"""What every generator of a CPU kernel provides."""

from abc import abstractmethod
from collections.abc import Sequence

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.lowering.kernels.code import Index, Pointer
from opkiln.lowering.kernels.costs import MEMORY_RATE, SHARED_CACHE
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.kernel import Kernel


class CpuKernel(Kernel):
    """Its estimate counts the cycles of one core."""

    @property
    def grain(self) -> Size:
        """Items that are best done together, since they share something that is slow to get."""
        return 1

    def nontemporal(self, input_bytes: Size, output_bytes: Size, cycles: Size) -> Size:
        """How many quarters of the results would only flush the shared cache, and are better stored past it."""
        room = SHARED_CACHE * 3 // 2 - input_bytes
        # Where the way to memory is the limit, what the cache can hold takes some of the load off it.
        is_shared = (2 * room > output_bytes) * (cycles * MEMORY_RATE < output_bytes)
        return (output_bytes > sizes.larger(room, SHARED_CACHE // 2)) * (4 - is_shared)

    @abstractmethod
    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        """Generate the code for the items from `start` to `stop`, of which there is at least one."""
