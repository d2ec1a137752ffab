"""DLPack's description of a tensor, for tensors in a CUDA device's memory."""

import ctypes
import math
import threading
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from types import SimpleNamespace
from typing import Any

import numpy as np

from opkiln.errors import InvalidTypeError, require
from opkiln.signature import BFLOAT16, DTYPES, DType

CPU, CUDA, VULKAN = 1, 2, 7
_NAME, _VERSIONED_NAME = b"dltensor", b"dltensor_versioned"
# A versioned tensor starts with its version, its owner, its deleter and its flags.
_VERSIONED_HEADER = 32
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DTYPES = {(4 if dtype == BFLOAT16 else _CODES[dtype.kind], 8 * dtype.itemsize): dtype for dtype in DTYPES}
_TYPES = {dtype: code_and_bits for code_and_bits, dtype in _DTYPES.items()}

_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _ManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("manager", c_void_p), ("deleter", c_void_p))


def tensor_in(capsule: Any) -> Tensor:
    """Valid for as long as the capsule lives. A capsule that nobody has consumed frees its tensor itself."""
    name = _capsule_name(capsule)
    return Tensor.from_address(_capsule_pointer(capsule, name) + _VERSIONED_HEADER * (name == _VERSIONED_NAME))


def describe(capsule: Any) -> tuple[int, tuple[int, ...], DType]:
    """The address, shape and dtype of a contiguous tensor."""
    tensor = tensor_in(capsule)
    shape, dtype = tuple(tensor.shape[: tensor.ndim]), _DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise InvalidTypeError(f"DLPack's type {tensor.code} with {tensor.lanes} x {tensor.bits} bits is not supported")
    if tensor.strides and 0 not in shape:
        strides = tensor.strides[: tensor.ndim]
        is_dense = all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
        require(is_dense, f"a tensor on a GPU must be contiguous, got shape {list(shape)} with strides {strides}")
    return tensor.data + tensor.byte_offset, shape, dtype


def export(owner: object, address: int, shape: tuple[int, ...], dtype: DType, device: int, **options: Any) -> Any:
    """A capsule that keeps `owner` alive.

    NumPy makes it, from an array that is never read, since a deleter written in Python is not always safe to call.
    """
    interface = {"version": 3, "shape": shape, "typestr": "<i2" if dtype == BFLOAT16 else dtype.str}
    holder = SimpleNamespace(owner=owner, __array_interface__=interface | {"data": (address, False)})
    tensor = tensor_in(capsule := np.asarray(holder).__dlpack__(**options))
    tensor.device_type, tensor.device_id, tensor.code = CUDA, device, _TYPES[dtype][0]
    return capsule


# IREE looks for the deleter when it drops a buffer, on any thread and at any time. So this has none, and never goes.
_size = c_int64()
_bytes = _ManagedTensor(
    Tensor(device_type=CUDA, ndim=1, code=_CODES["u"], bits=8, lanes=1, shape=ctypes.pointer(_size))
)
ctypes.pythonapi.Py_IncRef(py_object(_bytes))
_bytes_lock = threading.Lock()


def as_buffer(device: Any, address: int, size: int) -> Any:
    """IREE's buffer for memory that it does not own."""
    with _bytes_lock:
        _bytes.tensor.data, _size.value = address, size
        return device.from_dlpack_capsule(_new_capsule(ctypes.addressof(_bytes), _NAME, None)).get_buffer()
