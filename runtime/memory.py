"""Host memory laid out as compiled code wants it."""

import math
import os
import sys
import threading
from collections.abc import Sequence

import numpy as np

from opkiln.signature import Array, DType

# What IREE's own code assumes of every buffer. NumPy promises only 16.
ALIGNMENT = 64


def address(array: Array) -> int:
    return array.ctypes.data


def aligned_empty(shape: Sequence[int], dtype: DType) -> Array:
    storage = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, storage, -address(storage) % ALIGNMENT)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


class _Recycler:
    """Keeps large blocks for reuse, since touching fresh memory can take longer than the op that fills it."""

    LEAST, CAPACITY, MOST_BLOCKS = 128 << 10, 256 << 20, 32

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._blocks: list[tuple[Array, int]] = []  # With their aligned starts; the last used last.

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize + ALIGNMENT
        if not self.LEAST <= size <= self.CAPACITY:
            return aligned_empty(shape, dtype)
        with self._lock:
            blocks = self._blocks
            for i in reversed(range(len(blocks))):
                # Every view of a block refers to the block itself, so one with only our reference is free.
                if blocks[i][0].size == size and _references(blocks[i]) == _UNSHARED:
                    blocks.append(blocks.pop(i))
                    break
            else:
                storage = np.empty(size, np.uint8)
                blocks.append((storage, -address(storage) % ALIGNMENT))
                while len(blocks) > self.MOST_BLOCKS or sum(block.size for block, _ in blocks) > self.CAPACITY:
                    del blocks[0]
            return np.ndarray(shape, dtype, *blocks[-1])


def _references(entry: tuple[Array, int]) -> int:
    return sys.getrefcount(entry[0])


_UNSHARED = _references((np.empty(0), 0))
_recycler = _Recycler()
recycled_empty = _recycler.empty
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recycler.reset)


def importable(array: Array, alignment: int) -> Array:
    """`array` itself if IREE can read it in place, or else a copy that it can."""
    flags = array.flags
    if flags.c_contiguous and flags.writeable and (alignment == 1 or address(array) % alignment == 0):
        return array
    copy = recycled_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
