"""Global memory: device, pinned and managed allocations in one sparse file that the client maps too."""

import mmap
import os
from bisect import bisect_right, insort

import numpy as np

from emulator.errors import DriverError, Status
from emulator.lanes import Array

# Device memory starts at BASE, and what the host may touch at BASE + HALF.
BASE, HALF = 0x2000_0000_0000, 1 << 39
# This pattern is a NaN in every float type.
POISON = 0xFFFA_FFFB
_GUARD = 1 << 16
CAPACITY = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2


class GlobalMemory:
    """Addresses are never reused, so that a use after a free is always seen."""

    def __init__(self) -> None:
        self.file = os.memfd_create("emulated-cuda")
        os.ftruncate(self.file, 2 * HALF)
        self._mapping = mmap.mmap(self.file, 2 * HALF)
        self.bytes = np.frombuffer(self._mapping, np.uint8)
        self.used = 0
        self._next = [BASE + _GUARD, BASE + HALF + _GUARD]
        # An empty allocation at 0 gives every address one before it.
        self._starts, self._sizes = [0], {0: 0}

    def __contains__(self, address: int) -> bool:
        return BASE <= address < BASE + 2 * HALF

    def allocate(self, size: int, on_host: bool = False) -> int:
        start = self._next[on_host]
        if not size:
            raise DriverError(Status.INVALID_VALUE, "cannot allocate 0 bytes")
        if self.used + size > CAPACITY or start + size > BASE + HALF * (1 + on_host):
            raise DriverError(Status.OUT_OF_MEMORY, f"{size} bytes are wanted, with {self.used} of {CAPACITY} in use")
        self._next[on_host] += (size // _GUARD + 2) * _GUARD
        self.used += size
        insort(self._starts, start)
        self._sizes[start] = size
        self.bytes[start - BASE :].view(np.uint32)[: (size + 15) // 16 * 4] = POISON
        return start

    def free(self, start: int) -> None:
        if not self._sizes.get(start):
            raise DriverError(Status.INVALID_VALUE, f"{start:#x} is not the start of an allocation")
        self._starts.remove(start)
        size = self._sizes.pop(start)
        self.used -= size
        self._mapping.madvise(mmap.MADV_REMOVE, start - BASE, (size // _GUARD + 1) * _GUARD)

    def span(self, address: int, size: int) -> Array:
        """The bytes that a copy or a fill names."""
        if not self._holds(address, address + size):
            raise DriverError(Status.INVALID_VALUE, self.describe(address, size))
        return self.bytes[address - BASE : address - BASE + size]

    def outside(self, addresses: Array, size: int) -> Array | None:
        """Which accesses lie in no allocation, if any do."""
        if self._holds(int(addresses.min()), int(addresses.max()) + size):
            return None
        starts = np.array(self._starts, np.uint64)
        ends = starts + np.array([self._sizes[start] for start in self._starts], np.uint64)
        end = ends[np.searchsorted(starts, addresses, "right") - 1]
        outside: Array = (addresses >= end) | (addresses + size > end)
        return outside if outside.any() else None

    def _before(self, address: int) -> int:
        return self._starts[bisect_right(self._starts, address) - 1]

    def _holds(self, low: int, high: int) -> bool:
        start = self._before(low)
        return high <= start + self._sizes[start]

    def describe(self, address: int, size: int) -> str:
        start = self._before(address + _GUARD // 2)
        where = f", at offset {address - start} of an allocation of {self._sizes[start]} bytes" if start else ""
        return f"out of bounds in global memory: {size} bytes at {address:#x}{where}"
