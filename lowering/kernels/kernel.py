"""What every kernel generator provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from opkiln.lowering.kernels.code import Index, Pointer
from opkiln.lowering.kernels.epilogue import Output

# What to plan for where the batch is open.
USUAL_BATCH = 4
# What a process can count on keeping in the last level of cache.
SHARED_CACHE = 16 << 20
# Bytes that a core gets in a cycle: from the shared cache, from main memory, and from another core that has
# just written them. Measured on Zen 5, and used only to rank algorithms.
CACHE_RATE, MEMORY_RATE, HANDOVER_RATE = 16, 4, 3


class Kernel(ABC):
    """Subclasses are frozen dataclasses, and equal kernels share their code. The work is a row of items."""

    name: ClassVar[str]
    # Whether it writes its result as [pixel, channel], so that an epilogue can be fused.
    fuses: ClassVar[bool] = True
    # None if the batch is open. The methods then get it as a run-time value.
    batch: int | None

    @property
    def planned_batch(self) -> int:
        return self.batch or USUAL_BATCH

    @property
    @abstractmethod
    def cycles(self) -> float:
        """About how long one core would take."""

    @property
    def grain(self) -> int:
        """Items that are best done together, since they share something that is slow to get."""
        return 1

    def nontemporal(self, input_bytes: int, output_bytes: int) -> int:
        """How many quarters of the results would only flush the shared cache, and are better stored past it."""
        room = SHARED_CACHE * 1.5 - input_bytes
        if output_bytes <= max(room, SHARED_CACHE / 2):
            return 0
        # Where the way to memory is the limit, what the cache can hold takes some of the load off it.
        return 3 if room > output_bytes / 2 and self.cycles < output_bytes / MEMORY_RATE else 4

    @abstractmethod
    def items(self, batch: Index) -> Index: ...

    @abstractmethod
    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        """Generate the code for the items from `start` to `stop`, of which there is at least one."""
