"""Time opkiln on a GPU beside cuDNN through PyTorch, in float32 and float16. docs/gpus.md has the method."""

import re
import statistics
from collections.abc import Callable
from typing import Any

import click
import numpy as np
import torch
from workloads import WORKLOADS, Workload

import opkiln
from opkiln.conformance.tolerances import RELATIVE
from opkiln.runtime.profiling import time_calls

# A call that returns when its work is done, and its result as opkiln lays it out.
Prepared = tuple[Callable[[], Any], np.ndarray]


class Ops:
    """Raw ops that give a workload's constant weights another dtype."""

    def __init__(self, ops: Any, dtype: str) -> None:
        self._ops, self._dtype = ops, dtype

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def cast(x: Any) -> Any:
            return x.astype(self._dtype) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x

        return lambda **arguments: getattr(self._ops, name)(**{key: cast(x) for key, x in arguments.items()})


class Torch:
    """PyTorch, but an array becomes a tensor of one dtype on one device, and only once."""

    def __init__(self, device: str, dtype: str) -> None:
        self._place, self._made = (device, getattr(torch, dtype)), {}

    def from_numpy(self, array: np.ndarray) -> torch.Tensor:
        if id(array) not in self._made:
            self._made[id(array)] = array, torch.from_numpy(array).to(*self._place)
        return self._made[id(array)][1]

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, getattr(torch, name))
        return getattr(torch, name)


def with_opkiln(job: Workload, dtype: str, target: str) -> Prepared:
    arrays = [x.astype(dtype) for x in job.inputs]
    module = opkiln.compile(lambda *xs: job.raw(Ops(opkiln.raw_ops, dtype), *xs), *arrays, target=target)
    inputs = [module.to_device(x) for x in arrays]
    return lambda: module.call_on_device(*inputs), module(*inputs)


def with_torch(job: Workload, dtype: str, device: str) -> Prepared:
    library = Torch(device, dtype)
    tensors = [library.from_numpy(x).movedim(-1, 1 if job.is_channels_last else -1) for x in job.inputs]
    wait = torch.get_device_module(device).synchronize

    def call() -> torch.Tensor:
        result = job.torch(library, *tensors)
        wait()
        return result

    return call, call().movedim(1, -1 if job.is_channels_last else 1).cpu().numpy()


@click.command(help=__doc__)
@click.option("--only", default="", help="A regular expression for the workloads to run.")
@click.option("--target", default="cuda", show_default=True, help="What opkiln compiles for.")
@click.option("--torch-device", default="cuda", show_default=True, help="Where PyTorch runs.")
@click.option("--seconds", default=1.0, show_default=True, help="How long each figure is timed for.")
def main(only: str, target: str, torch_device: str, seconds: float) -> None:
    if not torch.get_device_module(torch_device).is_available():
        raise click.ClickException(f"this PyTorch has no {torch_device} device")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    # TF32 would keep only 10 bits of a float32's 23.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    print("| Milliseconds a call | dtype | opkiln | PyTorch | Ratio |\n|---|---|---|---|---|")
    ratios: dict[str, list[float]] = {"float32": [], "float16": []}
    faults = []
    for name in filter(re.compile(only).search, WORKLOADS):
        job = WORKLOADS[name]()
        for dtype in ratios if job.torch and job.inputs[0].dtype == np.float32 else ():
            expected = job.raw(Ops(opkiln.reference, dtype), *job.inputs).astype(np.float64)
            try:
                engines = {
                    "opkiln": with_opkiln(job, dtype, target),
                    "PyTorch": with_torch(job, dtype, torch_device),
                }
            except opkiln.Error as error:
                faults.append(f"{name}, {dtype}: {error}")
                continue
            for engine, (_, result) in engines.items():
                distance = abs(result - expected).max() / abs(expected).max()
                # The peer gets some slack: this only shows that it did the same job.
                if not distance <= RELATIVE[dtype] * (1 if engine == "opkiln" else 10):
                    faults.append(f"{name}, {dtype}: {engine} is off by {distance:.2g}")
            ours, theirs = (1e3 * statistics.median(time_calls(call, seconds)) for call, _ in engines.values())
            ratios[dtype].append(theirs / ours)
            print(f"| {name} | {dtype} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |", flush=True)
    for dtype, values in ratios.items():
        if values:
            print(f"\nGeometric mean in {dtype}: {statistics.geometric_mean(values):.2f}")
    if faults:
        raise click.ClickException("\n".join(["these are wrong or did not run:", *faults]))


if __name__ == "__main__":
    main()
