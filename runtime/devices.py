"""IREE devices and thread pools, shared by all the modules of a process."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import resources
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime import _binding

from opkiln.runtime import processor

# At least the scratch of any kernel. Left alone, IREE gives the size of the L2 cache, where it can tell.
_WORKER_SCRATCH = 1 << 20
_MOST_WORKERS = 63
# Without workers, IREE would get and clear new memory at each call. The largest block, all of them, and their number.
_CACHING = "caching:*=64mib;256mib;1024"

_lock = threading.Lock()


@cache
def instance() -> Any:
    return rt.VmInstance()


def cpu(threads: int | None) -> Any:
    """A device with that many workers; with one, the calling thread does the work.

    By default IREE pins a worker to each physical core of one NUMA node. It knows nothing of quotas.
    """
    with _lock:
        cores = processor.usable_cores()
        if threads is None and (cores == 1 or cores < processor.allowed_cores()):
            threads = cores
        elif threads is None and processor.memory_nodes() > 1:
            threads = processor.physical_cores()
        return _cpu(min(threads or 0, _MOST_WORKERS), os.getpid())


def worker_flags(threads: int) -> list[str]:
    """With 0 threads, IREE chooses."""
    return [f"--task_topology_group_count={threads}", f"--task_worker_local_memory={_WORKER_SCRATCH}"]


@cache
def _cpu(threads: int, pid: int) -> Any:
    """Keyed on the process because a forked child has none of its parent's workers."""
    # A driver reads these flags when it is made, and the public `get_driver` makes only one.
    rt.flags.parse_flags(*worker_flags(threads))
    driver = _binding.create_hal_driver("local-sync" if threads == 1 else "local-task")
    device = driver.create_default_device(allocators=[_CACHING] if threads == 1 else [])
    # Never destroyed: that joins the workers, which would hang a forked child at its exit.
    keep_forever(device)
    return device


@cache
def detect_processor() -> None:
    """IREE does this only as it loads a kernel. Until then a module's own check finds no feature at all."""
    _pool_module(cpu(1))


def _pool_module(device: Any) -> tuple[Any, Any]:
    """The module that starts a thread pool, and a context that it is loaded in."""
    code = resources.files(__package__).joinpath(f"thread-pool-{processor.machine()}.vmfb").read_bytes()
    module = rt.VmModule.copy_buffer(instance(), code)
    return module, rt.VmContext(instance(), [rt.create_hal_module(instance(), device), module])


def pool(threads: int | None) -> int:
    """The address of a thread pool (`lowering/thread_pool.py`) of that many threads, the caller among them."""
    with _lock:
        return _pool(threads or min(processor.usable_cores(), processor.physical_cores()), os.getpid())


@cache
def _pool(threads: int, pid: int) -> int:
    device, libc = _cpu(1, pid), ctypes.CDLL(None)
    module, context = _pool_module(device)
    # Its workers run its code until the process ends.
    keep_forever(context)
    start = module.lookup_function("main")
    functions = [ctypes.cast(libc[name], ctypes.c_void_p).value for name in start.reflection["libc"].split()]
    settings = np.array([min(threads, _MOST_WORKERS), _WORKER_SCRATCH, *functions], np.int64)
    return int(rt.FunctionInvoker(context, device, start)(settings).to_host()[0])


def keep_forever(thing: object) -> None:
    """Even while Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def politely(invoke: Callable[..., None], *arguments: Any) -> None:
    """Make a call that waits for workers, without taking the core from the one that ends the wait.

    IREE's waiting thread spins until that worker has finished waking it. If it has displaced the worker, it spins
    to the scheduler's next tick, about 4 ms. Linux lets a thread of the batch class displace nothing as it wakes.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return invoke(*arguments)
    priority = os.sched_param(0)
    try:
        with suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, os.SCHED_BATCH, priority)
        return invoke(*arguments)
    finally:
        # Python raises KeyboardInterrupt after a call, so none may come before this one.
        try:  # noqa: SIM105
            os.sched_setscheduler(0, os.SCHED_OTHER, priority)
        except OSError:
            pass


_binding.disable_leak_checker()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
