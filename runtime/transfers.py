"""Copying bytes between the host's memory and a Vulkan device's."""

import threading
from collections.abc import Iterator
from typing import Any

import iree.runtime as rt
import numpy as np

from opkiln.signature import Array

_HOST_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_USAGE = int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING)
_STAGING_BYTES = 8 << 20


class Staging:
    """Host memory that a GPU can reach. It is kept, since getting it takes a millisecond or more.

    IREE's own `to_host` imports the NumPy array's memory, which Vulkan drivers refuse unless it is page-aligned.
    """

    def __init__(self, device: Any) -> None:
        self._device, self._lock = device, threading.Lock()
        self._buffer = device.allocator.allocate_buffer(_HOST_MEMORY, _USAGE, _STAGING_BYTES)
        self._bytes = self._buffer.map().asarray([_STAGING_BYTES], np.dtype(np.uint8))

    def __del__(self) -> None:
        # A buffer does not keep its device open, so it has to go first.
        self._bytes = self._buffer = None

    def write(self, content: Array, target: Any) -> None:
        with self._lock:
            for start, part in _parts(content):
                self._bytes[: len(part)] = part
                self._copy(self._buffer, target, 0, start, len(part))

    def read(self, source: Any, content: Array) -> None:
        with self._lock:
            for start, part in _parts(content):
                self._copy(source, self._buffer, start, 0, len(part))
                part[:] = self._bytes[: len(part)]

    def _copy(self, source: Any, target: Any, source_start: int, target_start: int, length: int) -> None:
        commands = rt.HalCommandBuffer(self._device)
        commands.copy(source, target, source_start, target_start, length)
        submit(self._device, commands)


def submit(device: Any, commands: Any) -> None:
    """Run a command buffer, and wait for it."""
    commands.end()
    done = device.create_semaphore(0)
    device.queue_execute(commands, [], [(done, 1)])
    done.wait(1)


def _parts(array: Array) -> Iterator[tuple[int, Array]]:
    """Views of a contiguous array's bytes."""
    content = array.reshape(-1).view(np.uint8)
    return ((start, content[start : start + _STAGING_BYTES]) for start in range(0, len(content), _STAGING_BYTES))
