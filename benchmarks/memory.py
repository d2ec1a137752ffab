"""Show that memory is flat over many calls and many loads. Linux only. Exits with status 1 if it is not."""

import gc
import mmap
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from workloads import normal

import opkiln
from opkiln import raw_ops

# Over 90,000 calls this is 23 bytes a call, less than any object that might leak.
_MOST_GROWTH_MIB = 2


def resident_mib() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def is_flat(name: str, step: Callable[[], object], count: int) -> bool:
    """The first tenth fills the allocators' pools, and is not counted."""
    readings = []
    for _ in range(10):
        for _ in range(count // 10):
            step()
        readings.append(resident_mib())
    print(f"| {count:,} {name} | {readings[0]:.1f} | {readings[4]:.1f} | {readings[-1]:.1f} |", flush=True)
    return readings[-1] - readings[0] <= _MOST_GROWTH_MIB


def layers(x: object) -> object:
    """A generated kernel, and some of IREE's own code."""
    y = raw_ops.Conv2D(input=x, filter=normal(3, 3, 8, 8), strides=[1, 1, 1, 1], padding="SAME")
    return y, raw_ops.Floor(x=x)


@click.command(help=__doc__)
@click.option("--target", default="cpu", show_default=True)
@click.option("--calls", default=100_000, show_default=True)
@click.option("--loads", default=1_000, show_default=True)
def main(target: str, calls: int, loads: int) -> None:
    x = normal(1, 8, 8, 8)
    # On the CPU, a small argument is copied through staging arrays. A large one is read in place, by the workers.
    fixed = opkiln.compile(layers, x, target=target)
    batched = opkiln.compile(layers, opkiln.TensorSpec((None, *x.shape[1:])), target=target)
    batches, rng = [normal(size, *x.shape[1:]) for size in (1, 20, 30)], np.random.default_rng(0)
    print("| Resident MiB | After a tenth | After half | At the end |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        batched.save(path := Path(folder, "module.vmfb"))
        verdicts = [
            is_flat("calls, fixed shape", lambda: fixed(x), calls),
            is_flat("calls, open batch", lambda: batched(batches[rng.integers(3)]), calls),
            is_flat("loads, each with a call", lambda: opkiln.load(path)(x), loads),
        ]
    if not all(verdicts):
        raise click.ClickException(f"memory grew by more than {_MOST_GROWTH_MIB} MiB")


if __name__ == "__main__":
    main()
