"""The Vulkan and CUDA devices of this machine."""

import math
import os
import re
import threading
import weakref
from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import iree.runtime as rt

from opkiln.errors import InvalidValueError, UnavailableError, UnsupportedError
from opkiln.runtime import cuda, devices, vulkan
from opkiln.runtime.connection import Connection, refuse_after_fork, started_in

APIS = ("vulkan", "cuda")
_ADVICE = {
    "vulkan": "Install the Vulkan 1.3 driver of your GPU, or Mesa's lavapipe, which runs Vulkan on the CPU",
    "cuda": "Running a CUDA module takes an NVIDIA GPU and its driver; compiling and saving one does not",
}
_LINK_ADVICE = "The driver is there as libcuda.so.1: make a link to it named libcuda.so, in a folder on LD_LIBRARY_PATH"
# Vulkan's kinds of device, the most wanted first.
_KINDS = ("discrete", "integrated", "virtual", "other", "cpu")
# What a module may need of a Vulkan device, and the features in IREE's spelling that make it up.
_VULKAN_FEATURES = {
    "float16": ("shader_float16", "storage_buffer_16bit_access"),
    "float64": ("shader_float64",),
    "int8": ("shader_int8", "storage_buffer_8bit_access"),
    "int16": ("shader_int16", "storage_buffer_16bit_access"),
    "int64": ("shader_int64",),
}
# What the arch "desktop" counts on.
_DESKTOP = vulkan.Limits(shared_bytes=32 << 10, threads=256)
_CUDA_LEVELS = (60, 61, 80)
LONG_LOOPS = "long loops"
# The first lavapipe that is known to run a loop to its end.
_MESA_WITH_LONG_LOOPS = (26, 2)

_lock = threading.Lock()
_connections: "weakref.WeakValueDictionary[Gpu, Connection]" = weakref.WeakValueDictionary()


class Gpu:
    """One device, and what it offers."""

    def __init__(self, api: str, driver: Any, entry: dict[str, Any]) -> None:
        self.api, self.description, self.index = api, str(entry["name"]), 0
        self._driver, self._entry = driver, entry
        lines = driver.dump_device_info(entry["device_id"]).splitlines()
        self._facts: dict[str, str] = dict(line.removeprefix("- ").split(": ", 1) for line in lines if ": " in line)
        self.kind = next((kind for kind in _KINDS if self._facts.get("type", "discrete").startswith(kind)), "other")

    def __str__(self) -> str:
        return f"{self.api}:{self.index}"

    @property
    def arch(self) -> str:
        return "portable" if self.api == "vulkan" else "sm_" + self._facts["gpu-compute-capability"].replace(".", "")

    @cached_property
    def features(self) -> tuple[str, ...]:
        """What it has of all that a module's manifest may ask for."""
        if self.api == "cuda":
            return tuple(f"sm_{level}" for level in _CUDA_LEVELS if level <= int(self.arch.removeprefix("sm_")))
        has = self.connect().has_vulkan_feature
        found = [name for name, parts in _VULKAN_FEATURES.items() if all(map(has, parts))]
        found = [name for name in found if not name.startswith("float") or int(name[5:]) in self.limits.exact_widths]
        if self.limits.threads >= _DESKTOP.threads and self.limits.shared_bytes >= _DESKTOP.shared_bytes:
            found.append("large workgroups")
        mesa = re.match(r"Mesa (\d+)\.(\d+)", self._facts.get("driver_info", ""))
        release = tuple(map(int, mesa.groups())) if mesa else ()
        cuts_loops = self._facts.get("driver") == "llvmpipe" and release < _MESA_WITH_LONG_LOOPS
        return tuple(found) if cuts_loops else (*found, LONG_LOOPS)

    @cached_property
    def limits(self) -> vulkan.Limits:
        return vulkan.limits_by_uuid().get(self._facts.get("device_uuid", ""), vulkan.Limits())

    def require_range(self, name: str | None, size: int) -> None:
        """Past its limit, a Vulkan driver may read zeros and drop writes."""
        if self.api == "vulkan" and size > self.limits.buffer_bytes:
            most = f"a shader on {self} ({self.description}) reaches at most {self.limits.buffer_bytes:,}"
            raise UnsupportedError(f"{name!r} has {size:,} bytes, but {most}. Use a smaller batch, or another device")

    def require(self, features: Sequence[str]) -> float:
        """Refuse a module that needs what this device lacks. Gives the largest batch that it may run here.

        Only a module from before format 4 names such a batch. A later one tells its session at each call.
        """
        missing, largest_batch = [], math.inf
        if self.api == "vulkan" and 32 not in self.limits.exact_widths:
            raise UnsupportedError(f"{self} ({self.description}) cannot promise to keep float32's infinities and NaNs")
        for entry in features:
            feature, _, batch = entry.partition(" past batch ")
            if feature not in self.features and batch:
                largest_batch = int(batch)
            elif feature not in self.features and entry != f"{LONG_LOOPS} at some sizes":
                missing.append(feature)
        if missing:
            raise self.refusal(missing)
        return largest_batch

    def refusal(self, missing: Sequence[str] = (LONG_LOOPS,)) -> UnsupportedError:
        advice = "Use another device, or other dtypes" if self.api == "vulkan" else f"Compile it for {self.arch}"
        if "large workgroups" in missing:
            advice = "Compile it for the arch 'portable'"
        if LONG_LOOPS in missing:
            advice = "That driver ends a loop after 65,535 steps: use smaller sizes, or Mesa 26.2"
        needs = ", ".join(missing)
        return UnsupportedError(f"the module needs {needs}, which {self} ({self.description}) lacks. {advice}")

    def connect(self) -> Connection:
        refuse_after_fork(self.api)
        with _lock:
            if (connection := _connections.get(self)) is None or connection.has_failed:
                try:
                    connection = _connections[self] = Connection(self, partial(self._driver.create_device, self._entry))
                except (RuntimeError, ValueError) as error:
                    raise UnavailableError(f"cannot open {self} ({self.description}): {_cause(error)}") from None
                # A GPU is slow to open, so it stays open. Lavapipe must not: it keeps a core busy while it is.
                if self.kind != "cpu":
                    devices.keep_forever(connection)
        return connection


def present(api: str) -> list[Gpu]:
    """At least one device, the best first, or else the reason that there is none."""
    refuse_after_fork(api)
    with _lock:
        return _present(api)


@cache
def _present(api: str) -> list[Gpu]:
    try:
        driver = rt.get_driver(api)
        gpus = [Gpu(api, driver, entry) for entry in driver.query_available_devices()]
    except (RuntimeError, ValueError) as error:
        advice = _LINK_ADVICE if api == "cuda" and cuda.is_hidden_from_iree() else _ADVICE[api]
        raise UnavailableError(f"no {api} device: {_cause(error)}. {advice}") from None
    if not gpus:
        raise UnavailableError(f"no {api} device: the driver lists none. {_ADVICE[api]}")
    started_in[api] = os.getpid()
    gpus.sort(key=lambda gpu: _KINDS.index(gpu.kind))
    for index, gpu in enumerate(gpus):
        gpu.index = index
    return gpus


def index_of(device: int | str | None, target: str) -> int:
    """The number of a device given as 1, "1" or "cuda:1", checked to suit the target."""
    text = "0" if device in (None, target) else str(device).removeprefix(f"{target}:")
    if not text.isdecimal() or (target not in APIS and int(text)):
        options = f"a number such as 0 or '{target}:0'" if target in APIS else repr(target)
        raise InvalidValueError(f"for target {target!r}, device must be {options}, got {device!r}")
    return int(text)


def find(api: str, index: int) -> Gpu:
    gpus = present(api)
    if index >= len(gpus):
        there = ", ".join(f"{gpu} ({gpu.description})" for gpu in gpus)
        raise UnavailableError(f"no device {api}:{index}; this machine has {there}")
    return gpus[index]


def arch_of(target: str, device: int | str | None = None) -> str | None:
    """The architecture to compile for, if the target has several and such a device is present."""
    index = index_of(device, target)
    try:
        return find(target, index).arch if target == "cuda" else None
    except UnavailableError:
        return None


def _cause(error: Exception) -> str:
    """IREE's message without the source line and status code in front."""
    return str(error).splitlines()[0].split("; ", 1)[-1]


def _abandon_connections() -> None:
    """Closing one in a forked child would wait for threads that it does not have."""
    devices.keep_forever(list(_connections.values()))
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_abandon_connections)
