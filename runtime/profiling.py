"""Timing a module, as a whole and kernel by kernel."""

import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from iree.runtime.benchmark import benchmark_exe

from opkiln.errors import BackendError
from opkiln.runtime import devices
from opkiln.runtime.module import Module
from opkiln.signature import MLIR_NAMES, Array

_PROFILED_CALLS = 20


class KernelTime(NamedTuple):
    name: str
    dispatches: int  # In one call.
    seconds: float  # Of all those together.


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """The times of repeated calls, without the first third, which warm up."""
    times: list[float] = []
    stop = time.perf_counter() + seconds
    while len(times) < 9 or time.perf_counter() < stop:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times[len(times) // 3 :]


def time_kernels(module: Module, arrays: Sequence[Array], threads: int | None) -> list[KernelTime]:
    """From IREE's own profiler, which only its tools can record with. In the order that kernels first run.

    Only on the CPU: for a GPU there are none.
    """
    if module.manifest.target != "cpu":
        return []
    benchmark = Path(benchmark_exe())
    with tempfile.TemporaryDirectory() as folder:
        module.save(Path(folder, "module"))
        flags = ["--module=module", "--function=main", f"--benchmark_min_time={_PROFILED_CALLS}x"]
        flags += devices.worker_flags(threads or 0)
        for i, array in enumerate(arrays):
            array.tofile(Path(folder, f"{i}.bin"))
            flags.append(f"--input={''.join(f'{size}x' for size in array.shape)}{MLIR_NAMES[array.dtype]}=@{i}.bin")
        _run(
            [
                benchmark,
                *flags,
                "--device_profiling_mode=host-execution,executable-metadata",
                "--device_profiling_output=trace",
            ],
            folder,
        )
        lines = _run(
            [benchmark.with_name("iree-profile"), "dispatch", "--format=jsonl", "--dispatch_events", "trace"], folder
        )
    durations: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for event in map(json.loads, lines.splitlines()):
        if event["type"] == "host_dispatch_event":
            durations[event["key"]][event["command_index"]].append(event["duration_ns"])
    return [
        KernelTime(name, len(places), sum(statistics.median(runs) for runs in places.values()) / 1e9)
        for name, places in durations.items()
    ]


def _run(command: Sequence[str | Path], folder: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BackendError(f"IREE's profiler failed: {done.stderr.strip()[:500]}")
    return done.stdout
