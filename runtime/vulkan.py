"""The limits of Vulkan's devices, which IREE neither checks nor reports."""

import ctypes
import struct
import sys
from ctypes import addressof, byref, c_uint32, c_void_p
from typing import NamedTuple

_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
_VERSION_1_3 = 1 << 22 | 3 << 12
# The types of Vulkan's structures. Each starts with its type and the address of the next, in 16 bytes.
_APPLICATION, _INSTANCE, _PROPERTIES, _IDS, _FLOAT_CONTROLS = 0, 1, 1000059001, 1000071004, 1000197000
# Within VkPhysicalDeviceProperties2, and from there within VkPhysicalDeviceLimits.
_LIMITS, _STORAGE_RANGE, _SHARED_MEMORY, _INVOCATIONS = 312, 28, 216, 232


class Limits(NamedTuple):
    """The defaults are for a device that cannot be asked: the least sizes that Vulkan allows."""

    buffer_bytes: int = 128 << 20  # Of one binding.
    shared_bytes: int = 16 << 10
    threads: int = 128  # In a workgroup, all along its first axis.
    # The widths of float for which a shader may demand that infinities, NaNs and signed zeros are kept.
    exact_widths: tuple[int, ...] = (16, 32, 64)


def _structure(kind: int, following: "ctypes.Array[ctypes.c_char] | None" = None) -> "ctypes.Array[ctypes.c_char]":
    return ctypes.create_string_buffer(struct.pack("<I4xQ", kind, addressof(following) if following else 0), 1024)


def limits_by_uuid() -> dict[str, Limits]:
    """Empty if the loader is not where it usually is."""
    try:
        loader = ctypes.CDLL(_LOADER)
    except OSError:
        return {}
    application, settings = _structure(_APPLICATION), _structure(_INSTANCE)
    struct.pack_into("<I", application, 44, _VERSION_1_3)
    struct.pack_into("<Q", settings, 24, addressof(application))
    if loader.vkCreateInstance(settings, None, byref(instance := c_void_p())):
        return {}
    try:
        count, handles = c_uint32(64), (c_void_p * 64)()
        if loader.vkEnumeratePhysicalDevices(instance, byref(count), handles) < 0:
            return {}
        return dict(_describe(loader, handle) for handle in handles[: count.value])
    finally:
        loader.vkDestroyInstance(instance, None)


def _describe(loader: ctypes.CDLL, device: int | None) -> tuple[str, Limits]:
    controls = _structure(_FLOAT_CONTROLS)
    ids = _structure(_IDS, controls)
    properties = _structure(_PROPERTIES, ids)
    loader.vkGetPhysicalDeviceProperties2(c_void_p(device), properties)
    (buffer_bytes,) = struct.unpack_from("<I", properties, _LIMITS + _STORAGE_RANGE)
    (shared_bytes,) = struct.unpack_from("<I", properties, _LIMITS + _SHARED_MEMORY)
    threads = min(struct.unpack_from("<2I", properties, _LIMITS + _INVOCATIONS))
    widths = tuple(w for w, has in zip((16, 32, 64), struct.unpack_from("<3I", controls, 24), strict=True) if has)
    return ids.raw[16:32].hex(), Limits(buffer_bytes, shared_bytes, threads, widths)
