"""What the processor under this process offers."""

import math
import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

# NumPy has asked both the processor and the operating system, which must save the wide registers.
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found,unused-ignore]

_LLVM_NAMES = {"FMA3": "fma", "SSE42": "sse4.2", "ASIMD": "neon", "ASIMDDP": "dotprod"}


def machine() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@cache
def features() -> frozenset[str]:
    """The instruction sets that may be used, by LLVM's names, and "zen5" for that design."""
    names = {_LLVM_NAMES.get(name, name.lower()) for name, there in __cpu_features__.items() if there}
    return frozenset(names | {"zen5"} if _is_zen5() else names)


def _is_zen5() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as stream:
        return re.search(r"AuthenticAMD\s+cpu family\s+: 26\n", stream.read(200)) is not None
    return False


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = allowed_cores()
    limit = Path("/sys/fs/cgroup/cpu.max")
    if limit.exists():
        quota, period = limit.read_text().split()
        if quota != "max":
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores


def physical_cores() -> int:
    """How many of the allowed cores share no arithmetic units. Linux only."""
    lists = [
        Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list") for core in os.sched_getaffinity(0)
    ]
    return len({path.read_text() if path.exists() else path for path in lists})
