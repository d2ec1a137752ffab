"""Arrays in a GPU's memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime.dtypes import map_dtype_to_hal_element_type

from opkiln.errors import BackendError, Error, InvalidTypeError, InvalidValueError, require
from opkiln.runtime import cuda, dlpack, memory
from opkiln.runtime.connection import Connection
from opkiln.signature import Array, DType, format_shape

_MEMORY, _USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_MOST_SIZES, _MOST_SPARE_BYTES = 256, 1 << 30


class Block:
    """Memory on a device: a buffer of IREE's, or else what another library has lent. On CUDA it has an address."""

    def __init__(
        self, connection: Connection, buffer: Any, address: int = 0, lender: object = None, size: int = 0
    ) -> None:
        """One with a size is kept for reuse when it is dropped."""
        self.connection, self.buffer, self.address, self.lender, self._size = connection, buffer, address, lender, size

    def __del__(self) -> None:
        if self._size:
            self.connection.spares[self._size].append((self.buffer, self.address))
        # A buffer does not keep its device open, so it has to go first.
        self.buffer = None

    @classmethod
    def allocate(cls, connection: Connection, size: int) -> "Block":
        # No driver allocates an empty buffer.
        size = size or 4
        try:
            buffer, address = connection.spares[size].pop()
            return cls(connection, buffer, address, None, size)
        except IndexError:
            kept = [each * len(spares) for each, spares in connection.spares.copy().items()]
        if len(kept) > _MOST_SIZES or sum(kept) > _MOST_SPARE_BYTES:
            connection.trim()
        buffer = connection.making_room(connection.device.allocator.allocate_buffer, _MEMORY, _USAGE, size)
        if not connection.is_cuda:
            # IREE's Vulkan driver has pools of its own.
            return cls(connection, buffer)
        view = rt.HalBufferView(buffer, [0], rt.HalElementType.UINT_8)
        capsule = connection.device.create_dlpack_capsule(view, dlpack.CUDA, 0)
        return cls(connection, buffer, dlpack.tensor_in(capsule).data, None, size)


class DeviceArray:
    """An array that stays on a GPU, where it never changes. `np.asarray` copies it to the host.

    On CUDA, `torch.from_dlpack` and its like share its memory, and must not write to that.
    """

    def __init__(self, block: Block, shape: tuple[int, ...], dtype: DType, offset: int = 0) -> None:
        self.block, self.shape, self.dtype, self.address = block, shape, dtype, block.address + offset

    @classmethod
    def upload(cls, connection: Connection, array: Array) -> "DeviceArray":
        content = np.ascontiguousarray(array)
        with _moving(connection):
            block = Block.allocate(connection, array.nbytes)
            if not connection.is_cuda:
                connection.staging.write(content, block.buffer)
            elif array.size:
                cuda.copy(block.address, memory.address(content), array.nbytes)
        return cls(block, array.shape, array.dtype)

    @classmethod
    def borrow(cls, connection: Connection, tensor: Any) -> "DeviceArray":
        """Another library's CUDA tensor in place, for one call. Work on the default stream sees it finished."""
        try:
            # PyTorch exports no tensor that has a gradient.
            plain = tensor.detach() if getattr(tensor, "requires_grad", False) else tensor
            capsule = plain.__dlpack__(stream=cuda.DLPACK_STREAM)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidTypeError(f"cannot take the tensor through DLPack: {error}") from None
        index = dlpack.tensor_in(capsule).device_id
        require(index == connection.gpu.index, f"the tensor is on cuda:{index}, but the module on {connection.gpu}")
        address, shape, dtype = dlpack.describe(capsule)
        array = cls(Block(connection, None, address, capsule), shape, dtype)
        return array.copy() if address % memory.ALIGNMENT or 0 in shape else array

    @property
    def connection(self) -> Connection:
        return self.block.connection

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def copy(self) -> "DeviceArray":
        if not self.connection.is_cuda:
            return self.upload(self.connection, np.asarray(self))
        with _moving(self.connection):
            block = Block.allocate(self.connection, self.nbytes)
            if self.nbytes:
                cuda.copy(block.address, self.address, self.nbytes)
        return DeviceArray(block, self.shape, self.dtype)

    def view(self) -> Any:
        """As an argument of IREE's, which this array must outlive."""
        buffer = self.block.buffer
        if buffer is None or self.address != self.block.address:
            buffer = dlpack.as_buffer(self.connection.device, self.address, self.nbytes)
        return rt.HalBufferView(buffer, self.shape, map_dtype_to_hal_element_type(self.dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidValueError(f"{self!r} can reach the host only as a copy")
        size = self.nbytes
        array = memory.recycled_empty(self.shape, self.dtype)[0] if size > 1 << 16 else np.empty(self.shape, self.dtype)
        if size:
            with _moving(self.connection):
                if self.connection.is_cuda:
                    cuda.copy(memory.address(array), self.address, size)
                else:
                    self.connection.staging.read(self.block.buffer, array)
        return np.asarray(array, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA if self.connection.is_cuda else dlpack.VULKAN, self.connection.gpu.index

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """No stream has to wait, because a call returns only when its results are there."""
        if dl_device and tuple(dl_device) == (dlpack.CPU, 0) and copy is not False:
            return np.asarray(self).__dlpack__(max_version=max_version)
        if not self.connection.is_cuda or (dl_device and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"DLPack can share only an array on CUDA, with that device; np.asarray copies {self!r}")
        array = self.copy() if copy else self
        place = array.address, array.shape, array.dtype, array.connection.gpu.index
        return dlpack.export(_Loan(array.block), *place, max_version=max_version)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has other devices, so it gets a NumPy array."""
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"<opkiln.DeviceArray {self.dtype}{format_shape(self.shape)} on {self.connection.gpu}>"


class _Loan:
    """A library drops a tensor while its kernels still read that, on streams of its own. Reuse must wait for those."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def __del__(self) -> None:
        self._block.connection.wait_for_all_streams()


def is_cuda_tensor(value: Any) -> bool:
    """Whether it is another library's, and on a CUDA device."""
    if isinstance(value, np.ndarray | DeviceArray) or not hasattr(value, "__dlpack_device__"):
        return False
    try:
        return bool(value.__dlpack_device__()[0] == dlpack.CUDA)
    except (BufferError, ValueError):
        return False


@contextmanager
def _moving(connection: Connection) -> Iterator[None]:
    theirs = connection.enter()
    try:
        yield
    except (RuntimeError, ValueError, MemoryError, Error) as error:
        raise BackendError(f"cannot move an array to or from {connection.gpu}: {error}") from None
    finally:
        cuda.set_context(theirs)
