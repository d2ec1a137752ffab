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

from opkiln.runtime import quotas

_LLVM_NAMES = {"FMA3": "fma", "SSE42": "sse4.2", "ASIMD": "neon", "ASIMDDP": "dotprod"}
# Zen 3 is of Zen 4's family, but lacks its instructions.
_AMD_FAMILIES = {"zen4": 25, "zen5": 26}


def machine() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@cache
def features() -> frozenset[str]:
    """The instruction sets that may be used, by LLVM's names, and the design if it is one of `_AMD_FAMILIES`."""
    names = {_LLVM_NAMES.get(name, name.lower()) for name, there in __cpu_features__.items() if there}
    with suppress(OSError), Path("/proc/cpuinfo").open() as stream:
        head = stream.read(200)
        names |= {
            name for name, family in _AMD_FAMILIES.items() if re.search(rf"AMD\s+cpu family\s+: {family}\n", head)
        }
    return frozenset(names)


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """The cores that this process may run on, within its quota."""
    return math.ceil(min(allowed_cores(), quotas.cores()))


def memory_nodes() -> int:
    """How many NUMA nodes the machine has: groups of cores with memory of their own."""
    return max(1, len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))))


def physical_cores() -> int:
    """How many of the allowed cores share no arithmetic units. Linux only."""
    lists = [
        Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list") for core in os.sched_getaffinity(0)
    ]
    return len({path.read_text() if path.exists() else path for path in lists})
