"""The few functions of NVIDIA's driver that are called without IREE.

All their work goes to the legacy default stream, which is also PyTorch's and CuPy's unless they are told otherwise.
"""

import ctypes
import os
from ctypes import byref, c_char_p, c_uint64, c_void_p
from functools import cache

from opkiln.errors import BackendError

# How DLPack names that stream.
DLPACK_STREAM = 1


@cache
def driver() -> ctypes.CDLL:
    """Its functions have no declared types, which makes them quicker to call. Wrap any argument of 64 bits."""
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def is_hidden_from_iree() -> bool:
    """IREE opens the driver only by the name that a linker uses, which some containers lack."""

    def loads(name: str) -> bool:
        try:
            ctypes.CDLL(name)
        except OSError:
            return False
        return True

    return loads("libcuda.so.1") and not loads("libcuda.so")


def check(status: int) -> None:
    if status:
        driver().cuGetErrorName(status, byref(name := c_char_p()))
        raise BackendError(f"CUDA's driver reports {(name.value or b'').decode() or status}")


def current_context() -> int | None:
    driver().cuCtxGetCurrent(byref(context := c_void_p()))
    return context.value


def set_context(context: int | None) -> None:
    """None leaves the thread's context as it is."""
    if context:
        driver().cuCtxSetCurrent(c_void_p(context))


def wait() -> None:
    check(driver().cuStreamSynchronize(None))


def copy(target: int, source: int, size: int) -> None:
    """Between any two addresses, the host's or a device's."""
    check(driver().cuMemcpyAsync(c_uint64(target), c_uint64(source), c_uint64(size), None))
    wait()
