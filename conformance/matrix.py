"""Every case of some ops on some back ends, in parallel."""

import fnmatch
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opkiln.compiler import find_target, runnable_archs
from opkiln.conformance import calling, cases, reproducers, runner
from opkiln.conformance.cases import Case
from opkiln.conformance.outcomes import Backend, Outcome, pooled
from opkiln.conformance.workers import Fault, Pool, Trouble
from opkiln.errors import UnavailableError
from opkiln.runtime import gpus

# Called with each further fraction of the work that is done.
Progress = Callable[[float], object]
# The cases of an op, by its name. It goes to a worker, so it has to pickle.
Suite = Callable[[str], list[Case]]


@dataclass(frozen=True)
class Selection:
    """The suite that the command line asks for."""

    count: int = 16
    seed: int = 0
    patterns: tuple[str, ...] = ()

    def __call__(self, op: str) -> list[Case]:
        found = cases.suite(op, self.count, self.seed)
        return [c for c in found if any(fnmatch.fnmatchcase(c.name, pattern) for pattern in self.patterns or "*")]


def settled(backend: Backend, pool: Pool) -> Backend:
    """With its architecture named, and only compiled for where that is all that can be done."""
    try:
        arch = pool.attempt(_device_arch, backend)
        if backend.runs:
            backend = replace(backend, emulated=pool.attempt(calling.is_emulated, backend.target, backend.device))
    except Trouble as trouble:
        # Compiling for a board or for CUDA elsewhere is usual. Anyone can install a Vulkan driver.
        is_elsewhere = trouble.fault is Fault.NO_DEVICE and backend.target != "vulkan" and backend.device is None
        arch, backend = backend.arch, replace(backend, runs=backend.runs and not is_elsewhere)
    arch = find_target(backend.target, arch).arch
    return replace(backend, arch=None if backend.target == "vulkan" else arch)


def _device_arch(backend: Backend) -> str | None:
    """Runs in a worker, since a driver may crash as it starts."""
    if backend.target != "cpu":
        gpu = gpus.find(backend.target, gpus.index_of(backend.device, backend.target))
        return gpu.arch if backend.arch in (None, "host") else backend.arch
    if (arch := find_target("cpu", backend.arch).arch) not in runnable_archs():
        raise UnavailableError(f"this processor cannot run {arch}; it runs {', '.join(runnable_archs())}")
    return arch


def suites(ops: Iterable[str], suite: Suite, pool: Pool) -> Iterator[tuple[str, list[Case] | Trouble]]:
    def drawn(op: str) -> tuple[str, list[Case] | Trouble]:
        try:
            return op, pool.attempt(suite, op)
        except Trouble as trouble:
            return op, Trouble(trouble.fault, f"its cases cannot be made: {trouble.message}")

    return pool.map(drawn, ops)


def run(
    ops: Sequence[str],
    backends: Sequence[Backend],
    suite: Suite,
    pool: Pool,
    failures: Path | None = None,
    shrinks: bool = True,
    progress: Progress = lambda fraction: None,
) -> list[Outcome]:
    """With `failures`, one failing case of each op and back end leaves a folder there."""
    absences = {backend: _absence(backend, pool) for backend in backends}
    outcomes: list[Outcome] = []
    counts: dict[str, int] = {}
    explained: set[tuple[str, Backend]] = set()
    lock = threading.Lock()

    def batches() -> Iterator[list[Case]]:
        batch: list[Case] = []
        room = runner.CASES_PER_MODULE
        for op, found in suites(ops, suite, pool):
            if isinstance(found, Trouble):
                outcomes.extend(Outcome.troubled(op, "cases", backend, found) for backend in backends)
                continue
            counts[op] = len(found)
            # With like dtypes together, a device that lacks one costs fewer halvings.
            for case in sorted(found, key=lambda case: case.unusual_dtypes):
                batch.append(case)
                room -= case.expected is not None
                if not room:
                    yield batch
                    batch, room = [], runner.CASES_PER_MODULE
        yield batch

    def check(task: tuple[list[Case], Backend]) -> list[Outcome]:
        batch, backend = task
        if absence := absences[backend]:
            found = [Outcome.troubled(c.op, c.name, backend, absence) for c in batch if c.expected is not None]
        else:
            # A back end that is only compiled for passes nothing.
            due = [case for case in batch if backend.runs or case.expected is not None]
            found = list(runner.run(due, backend, pool.attempt))
        invalid = {(case.op, case.name) for case in batch if case.expected is None}
        for i, outcome in enumerate(found):
            if failures and outcome.failed and not absence and (outcome.op, outcome.case) not in invalid:
                with lock:
                    is_first = (outcome.op, backend) not in explained
                    explained.add((outcome.op, backend))
                if is_first:
                    found[i] = reproducers.keep(outcome, batch, failures, pool.attempt, shrinks)
        progress(sum(1 / counts[case.op] for case in batch) / (len(ops) * len(backends)))
        return found

    tasks = ((batch, backend) for batch in batches() for backend in backends)
    checked = list(itertools.chain.from_iterable(pool.map(check, tasks)))
    return pooled(checked + outcomes)


def _absence(backend: Backend, pool: Pool) -> Trouble | None:
    try:
        if backend.runs:
            pool.attempt(_device_arch, backend)
    except Trouble as trouble:
        return trouble
    return None
