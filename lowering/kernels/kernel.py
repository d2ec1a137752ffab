"""What every kernel generator provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.lowering.kernels.code import Index, Pointer
from opkiln.lowering.kernels.costs import MEMORY_RATE, SHARED_CACHE
from opkiln.lowering.kernels.epilogue import Output


class Kernel(ABC):
    """Subclasses are frozen dataclasses, and equal kernels share their code. The work is a row of items.

    A field may be an open size, which the kernel then works out at run time.
    """

    name: ClassVar[str]
    # Whether it writes its result as [pixel, channel], so that an epilogue can be fused.
    fuses: ClassVar[bool] = True

    @property
    @abstractmethod
    def cycles(self) -> float:
        """About how long one core would take. Open sizes must be given values first, by `samples.specialised`."""

    @property
    @abstractmethod
    def items(self) -> Size: ...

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
