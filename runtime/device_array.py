"""Arrays in a GPU's memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime.dtypes import map_dtype_to_hal_element_type

from opkiln.errors import BackendError, InvalidValueError
from opkiln.runtime.gpus import Connection
from opkiln.signature import Array, DType, format_shape

_MEMORY, _USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)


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
        with _moving(connection) as device:
            # No driver allocates an empty buffer.
            buffer = device.allocator.allocate_buffer(_MEMORY, _USAGE, array.nbytes or 4)
            connection.staging.write(np.ascontiguousarray(array), buffer)
        return cls(
            connection, rt.HalBufferView(buffer, array.shape, map_dtype_to_hal_element_type(array.dtype)), array.dtype
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidValueError(f"{self!r} can reach the host only as a copy")
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with _moving(self.connection):
                self.connection.staging.read(self.view.get_buffer(), array)
        return np.asarray(array, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has other devices, so it gets a NumPy array."""
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"<opkiln.DeviceArray {self.dtype}{format_shape(self.shape)} on {self.connection.gpu}>"


@contextmanager
def _moving(connection: Connection) -> Iterator[Any]:
    with connection.entered() as device:
        try:
            yield device
        except (RuntimeError, ValueError, MemoryError) as error:
            raise BackendError(f"cannot move an array to or from {connection.gpu}: {error}") from None
