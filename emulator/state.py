"""What a running kernel's instructions work on."""

import math
from dataclasses import dataclass

import numpy as np

from emulator.lanes import TYPES, WARP, Array, Mask, compact, uniform
from emulator.memory import POISON, GlobalMemory
from emulator.ptx import Kernel
from emulator.shared import SharedMemory

Registers = dict[str, Array]
SPECIAL_REGISTERS = {f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"}
SPECIAL_REGISTERS |= {"%laneid", "%warpid"}


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_shared: int
    arguments: dict[str, bytes]
    memory: GlobalMemory

    @property
    def threads(self) -> int:
        """Of one block, in whole warps."""
        return -(-math.prod(self.block) // WARP) * WARP


def coordinates(index: Array, sizes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    return index % sizes[0], index // sizes[0] % sizes[1], index // (sizes[0] * sizes[1])


class Batch:
    """The blocks that run side by side."""

    def __init__(self, kernel: Kernel, launch: Launch, blocks: Array, counting: bool) -> None:
        self.launch, self.counting = launch, counting
        self.shape = (launch.threads, len(blocks))
        thread = np.arange(launch.threads)[:, None]
        self.live: Array = thread < math.prod(launch.block)
        self.shared = SharedMemory(kernel.sizes["shared"] + launch.dynamic_shared, *self.shape)
        self.local_size = kernel.sizes["local"]
        stride, lanes = -(-self.local_size // 16) * 16, math.prod(self.shape)
        self.local_starts = np.arange(lanes).reshape(self.shape) * stride
        self.local = np.full(lanes * stride // 4, POISON, np.uint32).view(np.uint8)
        special = {"%laneid": thread % WARP, "%warpid": thread // WARP}
        for name, index, sizes in (("tid", thread, launch.block), ("ctaid", blocks[None], launch.grid)):
            for axis, value, size in zip("xyz", coordinates(index, sizes), sizes, strict=True):
                special[f"%{name}.{axis}"] = compact(value) if size > 1 else uniform(0, TYPES["u32"])
                special[f"%n{name}.{axis}"] = uniform(size, TYPES["u32"])
        self.special = {name: value.astype(np.uint32) for name, value in special.items()}


class Threads:
    """Those of a batch that are at one place in the kernel. Their registers hold anything in all other lanes."""

    __slots__ = ("batch", "mask", "registers")

    def __init__(self, batch: Batch, mask: Mask, registers: Registers) -> None:
        self.batch, self.mask, self.registers = batch, mask, registers

    @property
    def active(self) -> Array:
        """The mask, with a row for each thread."""
        rows = self.batch.shape[0]
        if self.mask is None:
            return np.ones((rows, 1), bool)
        return self.mask if len(self.mask) == rows else np.broadcast_to(self.mask, (rows, self.mask.shape[1]))
