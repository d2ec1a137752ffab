"""Host memory laid out as compiled code wants it."""

import ctypes
import itertools
import math
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln.signature import Array, DType

# What IREE's own code assumes of every buffer. NumPy promises only 16.
ALIGNMENT = 64
_Unbounded = ctypes.c_char * (1 << 48)


def address(array: Array) -> int:
    return array.ctypes.data


def aligned_empty(shape: Sequence[int], dtype: DType) -> Array:
    storage = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, storage, -address(storage) % ALIGNMENT)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


class Block:
    """Memory that is lent out for one array at a time."""

    __slots__ = ("imported", "start", "storage", "turn")

    def __init__(self, size: int) -> None:
        self.storage = np.empty(size + ALIGNMENT, np.uint8)
        self.start, self.turn = -address(self.storage) % ALIGNMENT, 0
        self.imported: Any = None  # `alias`, as IREE's buffer.

    def alias(self) -> memoryview:
        """The same bytes, with no reference that would make the block look taken."""
        return memoryview(_Unbounded.from_address(address(self.storage) + self.start))[: self.storage.size - ALIGNMENT]


class _Recycler:
    """Keeps blocks for reuse, since touching fresh memory can take longer than the op that fills it."""

    LEAST, CAPACITY, MOST_BLOCKS = 32 << 10, 256 << 20, 256

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._turn = threading.Lock(), 0
        self._blocks: dict[int, list[Block]] = {}  # By size, and the last used first.

    def empty(self, shape: Sequence[int], dtype: DType) -> tuple[Array, Block]:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            blocks = self._blocks.get(size, [])
            # The last used is the likeliest to be in the cache, and the first used to be free.
            for block in itertools.chain(blocks[:1], reversed(blocks)):
                # Every view of a block refers to its storage, so one with only our reference is free.
                if sys.getrefcount(block.storage) == _UNSHARED:
                    blocks.remove(block)
                    blocks.insert(0, block)
                    break
            else:
                block = self._add(size)
            block.turn = self._turn = self._turn + 1
            return np.ndarray(shape, dtype, block.storage, block.start), block

    def _add(self, size: int) -> Block:
        block, by_size = Block(size), self._blocks
        if self.LEAST <= size <= self.CAPACITY:
            while by_size and (
                sum(map(len, by_size.values())) >= self.MOST_BLOCKS
                or size + sum(each * len(blocks) for each, blocks in by_size.items()) > self.CAPACITY
            ):
                oldest = min(by_size, key=lambda each: by_size[each][-1].turn)
                by_size[oldest].pop()
                if not by_size[oldest]:
                    del by_size[oldest]
            by_size.setdefault(size, []).insert(0, block)
        return block


_unused = Block(0)
_UNSHARED = sys.getrefcount(_unused.storage)
_recycler = _Recycler()
recycled_empty = _recycler.empty
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recycler.reset)


def importable(array: Array, alignment: int) -> Array:
    """`array` itself if IREE can read it in place, or else a copy that it can."""
    flags = array.flags
    if flags.c_contiguous and flags.writeable and (alignment == 1 or address(array) % alignment == 0):
        return array
    copy, _ = recycled_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
