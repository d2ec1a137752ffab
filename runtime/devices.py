"""IREE devices, shared by all the modules of a process."""

import ctypes
import os
import threading
from functools import cache
from typing import Any

import iree.runtime as rt
from iree.runtime import _binding

# At least the scratch of any kernel. Left alone, IREE gives the size of the L2 cache, where it can tell.
_WORKER_SCRATCH = 1 << 20
_MOST_WORKERS = 63

_lock = threading.Lock()


@cache
def instance() -> Any:
    return rt.VmInstance()


def cpu(threads: int) -> Any:
    """A device with that many workers. With one, the work is done on the calling thread."""
    with _lock:
        return _cpu(min(threads, _MOST_WORKERS), os.getpid())


@cache
def _cpu(threads: int, pid: int) -> Any:
    """Keyed on the process because a forked child has none of its parent's workers."""
    # A driver reads these flags when it is made, and the public `get_driver` makes only one.
    rt.flags.parse_flags(f"--task_topology_group_count={threads}", f"--task_worker_local_memory={_WORKER_SCRATCH}")
    driver = _binding.create_hal_driver("local-task" if threads > 1 else "local-sync")
    device = driver.create_default_device()
    # Never destroyed: that joins the workers, which would hang a forked child at its exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))
    return device


_binding.disable_leak_checker()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
