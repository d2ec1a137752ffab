"""Checking and timing one module, or PyTorch on the same problem. These run in worker processes."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from contents import Entry, Problem
from layers import Job

import opkiln
from opkiln.runtime import gpus
from opkiln.runtime.profiling import time_calls

Record = dict[str, Any]
# The error that is allowed, as a share of the largest result.
_TOLERANCES = {"float32": 1e-5, "float16": 4e-3}
# PyTorch is checked only to show that it did the same job.
_PEER_SLACK = 10
_PROFILED_CALLS = 10
_job = cache(Problem.job)
_load = cache(Entry.load)


class Peer:
    """PyTorch on one device, in one dtype."""

    def __init__(self, device: str, dtype: str) -> None:
        import torch

        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        # TF32 would keep only 10 bits of a float32's 23.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self.torch, self.device, self.dtype = torch, device, torch.float32 if dtype == "float32" else torch.float16

    def tensor(self, array: np.ndarray) -> Any:
        return self.torch.from_numpy(array).to(self.device).to(self.dtype)

    def filter(self, weights: np.ndarray) -> Any:
        return self.tensor(weights).permute(3, 2, 0, 1).contiguous(memory_format=self.torch.channels_last)

    def image(self, array: np.ndarray) -> Any:
        return self.tensor(array).movedim(-1, 1)


def describe_device(target: str) -> str:
    return gpus.find(target, 0).description


def describe_peer(device: str) -> Record:
    try:
        import torch
    except ImportError:
        return {"skipped": "PyTorch is not installed"}
    if not torch.get_device_module(device).is_available():
        return {"skipped": f"PyTorch {torch.__version__} has no {device} device"}
    return {"torch": str(torch.__version__), "cudnn": torch.backends.cudnn.version(), "device": device}


def _expected_path(problem: Problem, scratch: Path) -> Path:
    return scratch / f"{'-'.join(problem)}.npy"


def save_expected(problem: Problem, scratch: Path) -> None:
    job = problem.job()
    np.save(_expected_path(problem, scratch), np.asarray(job.raw(opkiln.reference, *job.inputs)))


def warm_up(entry: Entry, kit: Path) -> None:
    """The driver keeps what it compiles on disk, so many processes can do that for the one that times."""
    entry.load(kit)


def _verdict(results: list[Any], problem: Problem, scratch: Path, slack: float = 1) -> Record:
    if not _expected_path(problem, scratch).exists():
        save_expected(problem, scratch)
    expected, tolerance = np.load(_expected_path(problem, scratch)), _job(problem).tolerance
    wide = expected.astype(np.float32)
    distances = [abs(np.asarray(result, np.float32).reshape(wide.shape) - wide) for result in results]
    error = float(np.max([distance.max() for distance in distances]))
    if expected.dtype.kind in "iu":
        is_right = error <= 1 and (slack > 1 or all(distance.mean() < 0.01 for distance in distances))
    else:
        error /= float(abs(wide).max())
        is_right = error <= slack * (_TOLERANCES[problem.dtype] if tolerance is None else tolerance)
    return {"right": bool(is_right), "error": error if np.isfinite(error) else None}


def _microseconds(call: Callable[[], Any], seconds: float) -> float:
    return round(1e6 * statistics.median(time_calls(call, seconds)), 2)


def _our_calls(entry: Entry, kit: Path) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Both return when their work is done: one on arrays that stay on the device, and one from and to the host's."""
    module, inputs = _load(entry, kit), _job(entry.problem).inputs
    resident = [module.to_device(x) for x in inputs]
    return lambda: module.call_on_device(*resident), lambda: module(*inputs)


@cache
def _peer_calls(problem: Problem, device: str) -> tuple[Callable[[], Any], Callable[[], Any]]:
    job: Job = _job(problem)
    peer = Peer(device, problem.dtype)
    function, wait = job.torch(peer), peer.torch.get_device_module(device).synchronize
    resident = list(map(peer.image, job.inputs))

    def on_device() -> Any:
        result = function(*resident)
        wait()
        return result

    def to_host(y: Any) -> Any:
        return list(map(to_host, y)) if isinstance(y, list) else y.movedim(1, -1).cpu().numpy()

    return on_device, lambda: to_host(function(*map(peer.image, job.inputs)))


def time_module(entry: Entry, kit: Path, scratch: Path, seconds: float) -> Record:
    on_device, from_host = _our_calls(entry, kit)
    # IREE makes the first call, and on CUDA the second sets up a launcher.
    first = [from_host(), from_host()]
    record: Record = {"call_us": _microseconds(on_device, seconds)}
    if entry.rank == 0:
        record["from_host_us"] = _microseconds(from_host, seconds)
    tilings = [f"{layer.kernel or 'IREE'}: {layer.detail}" for layer in _load(entry, kit).manifest.layers]
    record["launches_directly"] = any(session.launches_directly for session in _load(entry, kit)._idle)
    # The last call works in memory that the others have used.
    return record | _verdict([*first, on_device()], entry.problem, scratch) | {"tilings": tilings}


def time_peer(problem: Problem, device: str, scratch: Path, seconds: float) -> Record:
    on_device, from_host = _peer_calls(problem, device)
    verdict = _verdict([from_host()], problem, scratch, _PEER_SLACK)
    times = {"call_us": _microseconds(on_device, seconds), "from_host_us": _microseconds(from_host, seconds)}
    return times | verdict | {"dtype": "float16" if problem.dtype == "int8" else problem.dtype}


def trace_module(entry: Entry, kit: Path) -> Record:
    return _traced(_our_calls(entry, kit)[0])


def trace_peer(problem: Problem, device: str) -> Record:
    return _traced(_peer_calls(problem, device)[0])


def _traced(call: Callable[[], Any]) -> Record:
    """PyTorch's profiler reads NVIDIA's CUPTI, which sees every kernel of the process."""
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    call()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(_PROFILED_CALLS):
            call()
    events = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
    if not events:
        raise RuntimeError("the trace holds no kernel")
    durations = defaultdict(list)
    for event in sorted(events, key=lambda event: event.time_range.start):
        durations[event.name].append(event.time_range.elapsed_us())
    kernels = []
    for name, times in durations.items():
        # A trace may miss a few launches.
        launches = max(1, round(len(times) / _PROFILED_CALLS))
        kernels.append({"name": name[:160], "launches": launches, "us": round(statistics.fmean(times) * launches, 2)})
    return {"kernels_us": round(sum(kernel["us"] for kernel in kernels), 2), "kernels": kernels}
