"""Arrays in a GPU's memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime.dtypes import map_dtype_to_hal_element_type

from opkiln.errors import BackendError, InvalidValueError
from opkiln.runtime.gpus import Connection, Gpu
from opkiln.signature import Array, DType, format_shape

_STAGING_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_STAGING_USAGE = int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED)


class DeviceArray:
    """An array that stays on a GPU, where it never changes. `np.asarray` copies it to the host."""

    def __init__(self, connection: Connection, view: Any, dtype: DType) -> None:
        self.connection, self.view, self.dtype = connection, view, dtype
        self.shape: tuple[int, ...] = tuple(view.shape)

    def __del__(self) -> None:
        # A buffer does not keep its device open, so it has to go first.
        self.view = None

    @classmethod
    def upload(cls, connection: Connection, array: Array) -> "DeviceArray":
        # As bytes, since the buffer protocol knows no bfloat16. No driver allocates an empty buffer.
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8) if array.size else np.zeros(4, np.uint8)
        device = connection.enter()
        with _moving(connection.gpu):
            buffer = device.allocator.allocate_buffer_copy(
                rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, device, content
            )
        return cls(
            connection, rt.HalBufferView(buffer, array.shape, map_dtype_to_hal_element_type(array.dtype)), array.dtype
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidValueError(f"{self!r} can reach the host only as a copy")
        if not math.prod(self.shape):
            return np.empty(self.shape, dtype or self.dtype)
        # IREE's own `to_host` imports the NumPy array's memory, which Vulkan drivers refuse unless it is page-aligned.
        device, source = self.connection.enter(), self.view.get_buffer()
        with _moving(self.connection.gpu):
            staging = device.allocator.allocate_buffer(_STAGING_MEMORY, _STAGING_USAGE, source.byte_length())
            done = device.create_semaphore(0)
            device.queue_copy(source, staging, [], [(done, 1)])
            done.wait(1)
            content = staging.map().asarray([self.view.byte_length], np.dtype(np.uint8))
        return np.array(content.view(self.dtype).reshape(self.shape), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has other devices, so it gets a NumPy array."""
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"<opkiln.DeviceArray {self.dtype}{format_shape(self.shape)} on {self.connection.gpu}>"


@contextmanager
def _moving(gpu: Gpu) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        raise BackendError(f"cannot move an array to or from {gpu}: {error}") from None
