"""Time opkiln on a GPU beside cuDNN through PyTorch, in float32 and float16. docs/gpus.md has the method."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
from workloads import WORKLOADS, Workload

import opkiln
from opkiln.runtime.profiling import time_calls

# For each dtype that is timed, the error that it is allowed, as a share of the largest result.
TOLERANCES = {"float32": 1e-5, "float16": 4e-3}
# Two calls that return when their work is done: on arrays that stay on the device, and from and to the host's.
Calls = tuple[Callable[[], Any], Callable[[], np.ndarray]]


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
        import torch

        self._torch, self._place, self._made = torch, (device, getattr(torch, dtype)), {}

    def from_numpy(self, array: np.ndarray) -> Any:
        if id(array) not in self._made:
            self._made[id(array)] = array, self._torch.from_numpy(array).to(*self._place)
        return self._made[id(array)][1]

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, getattr(self._torch, name))
        return getattr(self._torch, name)


def compiled(name: str, job: Workload, dtype: str, target: str, arch: str | None, folder: Path) -> Path:
    path = folder / (re.sub(r"\W+", "-", f"{name} {dtype} {target}") + ".vmfb")
    if not path.exists():
        specs = [opkiln.TensorSpec(x.shape, dtype) for x in job.inputs]
        opkiln.compile(lambda *xs: job.raw(Ops(opkiln.raw_ops, dtype), *xs), *specs, target=target, arch=arch).save(
            path
        )
    return path


def with_opkiln(module: opkiln.Module, job: Workload, dtype: str) -> Calls:
    arrays = [x.astype(dtype) for x in job.inputs]
    resident = [module.to_device(x) for x in arrays]
    return lambda: module.call_on_device(*resident), lambda: module(*arrays)


def with_torch(job: Workload, dtype: str, device: str) -> Calls:
    torch, axis = Torch(device, dtype), 1 if job.is_channels_last else -1
    arrays = [x.astype(dtype) for x in job.inputs]

    def upload() -> list[Any]:
        return [torch.as_tensor(x).to(device).movedim(-1, axis) for x in arrays]

    resident, wait = upload(), torch.get_device_module(device).synchronize

    def on_device() -> None:
        job.torch(torch, *resident)
        wait()

    return on_device, lambda: job.torch(torch, *upload()).movedim(axis, -1).cpu().numpy()


@click.command(help=__doc__)
@click.option("--only", default="", help="A regular expression for the workloads to run.")
@click.option("--target", default="cuda", show_default=True, help="What opkiln compiles for.")
@click.option("--arch", help="The GPU to compile for, such as sm_90. By default, this machine's.")
@click.option("--modules", type=Path, help="A folder for the modules. Those that it holds need no compiler.")
@click.option("--compile-only", is_flag=True, help="Only fill that folder, which takes no GPU and no PyTorch.")
@click.option("--torch-device", default="cuda", show_default=True, help="Where PyTorch runs.")
@click.option("--seconds", default=0.5, show_default=True, help="How long each figure is timed for.")
def main(
    only: str,
    target: str,
    arch: str | None,
    modules: Path | None,
    compile_only: bool,
    torch_device: str,
    seconds: float,
) -> None:
    folder = modules or Path(click.get_current_context().with_resource(TemporaryDirectory()))
    folder.mkdir(parents=True, exist_ok=True)
    jobs = {name: WORKLOADS[name]() for name in filter(re.compile(only).search, WORKLOADS)}
    runs = [
        (name, job, dtype, compiled(name, job, dtype, target, arch, folder))
        for name, job in jobs.items()
        for dtype in TOLERANCES
        if job.torch and job.inputs[0].dtype == np.float32
    ]
    if not compile_only:
        race(runs, torch_device, seconds)


def race(runs: list[tuple[str, Workload, str, Path]], device: str, seconds: float) -> None:
    import torch

    if not torch.get_device_module(device).is_available():
        raise click.ClickException(f"this PyTorch has no {device} device")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    # TF32 would keep only 10 bits of a float32's 23.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    print("| Milliseconds a call | dtype | opkiln | PyTorch | Ratio | With copies: opkiln | PyTorch | Ratio |")
    print("|---" * 8 + "|")
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    faults = []
    for name, job, dtype, path in runs:
        expected = with_torch(job, "float64", device)[1]()
        try:
            engines = {"opkiln": with_opkiln(opkiln.load(path), job, dtype), "PyTorch": with_torch(job, dtype, device)}
            results = {engine: from_host() for engine, (_, from_host) in engines.items()}
        except opkiln.Error as error:
            faults.append(f"{name}, {dtype}: {error}")
            continue
        for engine, result in results.items():
            distance = abs(result - expected).max() / abs(expected).max()
            # The peer gets some slack: this only shows that it did the same job.
            if not distance <= TOLERANCES[dtype] * (1 if engine == "opkiln" else 10):
                faults.append(f"{name}, {dtype}: {engine} is off by {distance:.2g}")
        cells = [name, dtype]
        for way, *calls in zip(("on the device", "with copies"), *engines.values(), strict=True):
            ours, theirs = (1e3 * statistics.median(time_calls(call, seconds)) for call in calls)
            ratios[dtype, way].append(theirs / ours)
            cells += [f"{ours:.3g}", f"{theirs:.3g}", f"{theirs / ours:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    for (dtype, way), values in ratios.items():
        print(f"\nGeometric mean in {dtype}, {way}: {statistics.geometric_mean(values):.2f}")
    if faults:
        raise click.ClickException("\n".join(["these are wrong or did not run:", *faults]))


if __name__ == "__main__":
    main()
