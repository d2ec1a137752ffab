"""Host memory laid out as compiled code wants it."""

import math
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


def importable(array: Array, alignment: int) -> Array:
    """`array` itself if IREE can read it in place, or else a copy that it can."""
    flags = array.flags
    if flags.c_contiguous and flags.writeable and address(array) % alignment == 0:
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
