"""Values across the threads of a batch of blocks.

A value is an array of shape (threads, blocks), and is never changed in place. An axis along which it is known to be
the same has size 1, so what depends on the thread alone, as shared addresses mostly do, is computed once for all
blocks. A mask is such an array of booleans, or None for every lane.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from emulator.errors import KernelFault

Array = NDArray[Any]
Mask = Array | None
DType = np.dtype[Any]

WARP = 32
UNSIGNED: dict[int, DType] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class _Types(dict[str, DType]):
    def __missing__(self, name: str) -> DType:
        """ml_dtypes takes longer to import than all the rest, so it waits until a kernel needs it."""
        if name != "bf16":
            raise KernelFault(f"unknown type {name}")
        import ml_dtypes

        return self.setdefault(name, np.dtype(ml_dtypes.bfloat16))


TYPES = _Types(
    {
        **{f"{kind}{8 * size}": dtype for kind in "bu" for size, dtype in UNSIGNED.items()},
        **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
        **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
        "f16x2": UNSIGNED[4],
        "bf16x2": UNSIGNED[4],
        "pred": np.dtype(bool),
    }
)


def uniform(value: int | float, dtype: DType) -> Array:
    """Integers wrap around."""
    if dtype.kind in "iu":
        return np.full((1, 1), int(value) % 256**dtype.itemsize, UNSIGNED[dtype.itemsize]).view(dtype)
    return np.full((1, 1), value, dtype)


def bits(value: Array) -> Array:
    return value.view(UNSIGNED[value.itemsize])


def both(mask: Mask, condition: Array) -> Array:
    return condition if mask is None else mask & condition


def select(condition: Array, chosen: Array, other: Array) -> Array:
    """Keeps every bit, whichever types the two were last written as."""
    return np.where(condition, chosen, other.view(chosen.dtype))


def compact(value: Array) -> Array:
    """Drop the axis of blocks if they all agree."""
    return value[:, :1] if value.shape[1] > 1 and (value == value[:, :1]).all() else value


def first_lane(condition: Array, mask: Mask = None) -> tuple[int, int]:
    block, thread = np.argwhere(both(mask, condition).T)[0]
    return int(thread), int(block)


def by_warp(value: Array, threads: int) -> Array:
    """Of shape (warps, 32, blocks)."""
    if len(value) != threads:
        value = np.broadcast_to(value, (threads, value.shape[1]))
    return value.reshape(-1, WARP, value.shape[1])


def split(value: Array, count: int) -> list[Array]:
    """The bits of a value in equal parts, the lowest first."""
    size = value.itemsize // count
    parts = np.ascontiguousarray(value).view(UNSIGNED[size])
    return [parts[:, index::count] for index in range(count)]


def join(parts: list[Array]) -> Array:
    """The inverse of `split`."""
    stacked = np.stack(np.broadcast_arrays(*map(bits, parts)), axis=-1)
    return np.ascontiguousarray(stacked).view(UNSIGNED[parts[0].itemsize * len(parts)])[..., 0]
