"""Shared memory, its asynchronous copies, and the detection of races."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from emulator.errors import KernelFault
from emulator.lanes import UNSIGNED, Array, Mask, both, compact
from emulator.memory import POISON

# What the tables hold besides a thread's number.
_NOBODY, _SEVERAL, _IN_FLIGHT = -1, -2, -3


class _Access(NamedTuple):
    """A row for each active thread if all blocks do the same, or else for each active lane."""

    size: int
    addresses: Array
    threads: Array
    blocks: Array | None

    def places(self, rows: Array) -> Any:
        return rows if self.blocks is None else (rows[..., None], self.blocks[:, None])


@dataclass
class _Copy:
    addresses: Array
    size: int
    words: list[Array]
    pending: Array
    group: Array


class SharedMemory:
    """Two tables tell who has written and who has read each granule since the last barrier."""

    def __init__(self, size: int, threads: int, blocks: int) -> None:
        self.size, self._shape = size, (threads, blocks)
        self._words = np.full((-(-size // 16) * 4, blocks), POISON, np.uint32)
        self._granule = 16
        self._writers: Array = np.full((len(self._words) // 4, 1), _NOBODY, np.int16)
        self._readers: Array = self._writers.copy()
        self._copies: list[_Copy] = []
        self._committed: Array = np.zeros((1, 1), np.int32)

    def load(self, addresses: Array, size: int, mask: Mask, collective: bool = False) -> list[Array]:
        """With `collective`, the data goes to other threads than those that give the addresses."""
        access = self._access(addresses, size, mask)
        index, threads = self._granules(access), access.threads[:, None]
        writers, readers = self._writers[index], self._readers[index]
        reader = _SEVERAL if collective else threads
        self._refuse((writers != _NOBODY) & (collective | (writers != threads)), access, "reads", writers, "wrote")
        self._readers[index] = reader
        alone = (self._readers[index] == reader) & ((readers == _NOBODY) | (readers == reader))
        self._mark_several(self._readers, index, ~alone)
        whole = addresses.shape[1] == 1
        blocks = None if whole else np.arange(self._shape[1])
        return [table[place] for table, place in self._parts(addresses[:, 0] if whole else addresses, blocks, size)]

    def store(self, addresses: Array, size: int, words: list[Array], mask: Mask) -> None:
        access = self._access(addresses, size, mask)
        index, threads = self._granules(access), access.threads[:, None]
        writers, readers = self._writers[index], self._readers[index]
        self._refuse((readers != _NOBODY) & (readers != threads), access, "writes", readers, "read")
        self._refuse(writers == _IN_FLIGHT, access, "writes", writers, "wrote")
        lanes = access.threads if access.blocks is None else (access.threads, access.blocks)
        values = [np.broadcast_to(word, self._shape)[lanes] for word in words]
        parts = list(zip(self._parts(access.addresses, access.blocks, size), values, strict=True))

        def refuse_other_values(others: Array, writers: Array) -> None:
            if others.any():
                differs = np.any([table[place] != value for (table, place), value in parts], axis=0)
                self._refuse(others & differs.reshape(len(threads), -1), access, "writes", writers, "wrote")

        earlier = (writers != _NOBODY) & (writers != threads)
        refuse_other_values(earlier, writers)
        for (table, place), value in parts:
            table[place] = value
        self._writers[index] = threads
        writers = self._writers[index]
        refuse_other_values(writers != threads, writers)
        self._mark_several(self._writers, index, earlier | (writers != threads))

    def start_copy(self, addresses: Array, size: int, words: list[Array], active: Array) -> None:
        access = self._access(addresses, size, active)
        index, threads = self._granules(access), access.threads[:, None]
        writers, readers = self._writers[index], self._readers[index]
        self._refuse((readers != _NOBODY) & (readers != threads), access, "copies to", readers, "read")
        self._refuse((writers != _NOBODY) & (writers != threads), access, "copies to", writers, "wrote")
        self._writers[index] = _IN_FLIGHT
        self._copies.append(_Copy(addresses, size, words, active, self._committed))

    def commit_copies(self, active: Array) -> None:
        self._committed = compact(self._committed + active)

    def finish_copies(self, active: Array, groups_left: int) -> None:
        """A thread's own copies become its writes, which others may read only after a barrier."""
        for copy in self._copies:
            due = copy.pending & active & (copy.group < self._committed - groups_left)
            if due.any():
                index = self._granules(self._access(copy.addresses, copy.size, due))
                self._writers[index] = _NOBODY
                self.store(copy.addresses, copy.size, copy.words, due)
                copy.pending = copy.pending & ~due
        self._copies = [copy for copy in self._copies if copy.pending.any()]

    def update(self, addresses: Array, size: int, mask: Mask) -> tuple[Array, Array]:
        """For atomics: all words, and the place of each lane's. They race only with ordinary writes."""
        if size != 4:
            raise KernelFault("unknown instruction: atomics on shared memory are emulated for 32 bits only")
        self.load(addresses, size, mask)
        return self._words.reshape(-1), (addresses >> 2) * self._shape[1] + np.arange(self._shape[1])

    def synchronize(self, blocks: Array) -> None:
        """A barrier in the blocks where that row is true."""
        blocks, nobody = compact(blocks), np.int16(_NOBODY)
        self._readers = compact(np.where(blocks, nobody, self._readers)).copy()
        self._writers = compact(np.where(blocks & (self._writers != _IN_FLIGHT), nobody, self._writers)).copy()

    def _access(self, addresses: Array, size: int, mask: Mask) -> _Access:
        active = compact(both(mask, np.ones((self._shape[0], 1), bool)))
        if addresses.shape[1] == active.shape[1] == 1:
            threads = np.flatnonzero(active)
            return _Access(size, addresses[threads % len(addresses), 0], threads.astype(np.int16), None)
        threads, blocks = np.nonzero(np.broadcast_to(active, self._shape))
        return _Access(size, np.broadcast_to(addresses, self._shape)[threads, blocks], threads.astype(np.int16), blocks)

    def _granules(self, access: _Access) -> Any:
        """The tables are made only as fine, and as wide, as the accesses need."""
        if access.size < self._granule:
            factor, self._granule = self._granule // access.size, access.size
            self._writers, self._readers = (table.repeat(factor, 0) for table in (self._writers, self._readers))
        width = max(self._writers.shape[1], self._readers.shape[1]) if access.blocks is None else self._shape[1]
        self._writers, self._readers = (
            table if table.shape[1] == width else table.repeat(width, 1) for table in (self._writers, self._readers)
        )
        return access.places(access.addresses // self._granule + np.arange(access.size // self._granule)[:, None])

    def _parts(self, addresses: Array, blocks: Array | None, size: int) -> list[tuple[Array, Any]]:
        """A table and an index for each word of an access."""
        rows, columns = addresses >> 2, slice(None) if blocks is None else blocks
        if size >= 4:
            return [(self._words, (rows + word, columns)) for word in range(size // 4)]
        return [(self._words[..., None].view(UNSIGNED[size]), (rows, columns, (addresses & 3) // size))]

    @staticmethod
    def _mark_several(table: Array, index: Any, where: Array) -> None:
        if where.any():
            rows, columns = index if isinstance(index, tuple) else (index[..., None], np.arange(table.shape[1]))
            table.reshape(-1)[(rows * table.shape[1] + columns)[where]] = _SEVERAL

    def _refuse(self, races: Array, access: _Access, deed: str, others: Array, their_deed: str) -> None:
        if not races.any():
            return
        granule, row, column = np.argwhere(races)[0]
        other = np.broadcast_to(others, races.shape)[granule, row, column]
        cause = f"{'other threads' if other == _SEVERAL else f'thread {other}'} {their_deed} with no barrier between"
        if other == _IN_FLIGHT:
            cause = "a cp.async that has not been waited for is writing"
        lane = int(access.threads[row]), int(column if access.blocks is None else access.blocks[row])
        address = access.addresses[row] + granule * self._granule
        raise KernelFault(f"race in shared memory: this thread {deed} byte {address}, which {cause}", lane)
