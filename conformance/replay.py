"""Run and time the modules of a conformance bundle. Needs only NumPy and iree-base-runtime."""

import argparse
import itertools
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from opkiln.conformance import bundle, calling, judging, report
from opkiln.conformance.outcomes import Backend, Outcome, pooled
from opkiln.conformance.workers import TIME_LIMIT, Fault, Pool, Trouble
from opkiln.errors import Error, require, suggestion
from opkiln.runtime import gpus, profiling
from opkiln.runtime.module import Module
from opkiln.signature import Array

_SECONDS_OF_TIMING = 0.02


def replay(
    folder: Path,
    ops: Sequence[str] = (),
    targets: Sequence[str] = (),
    device: str | None = None,
    seconds: float = TIME_LIMIT,
    progress: Callable[[float], object] = lambda fraction: None,
) -> list[Outcome]:
    """One module at a time, so that none disturbs the timing of another."""
    entries = bundle.read_index(folder)
    for field, wanted in (("op", ops), ("target", targets)):
        there = {getattr(entry, field) for entry in entries}
        for name in wanted:
            require(name in there, f"{folder}: the bundle has no {field} {name!r}{suggestion(name, there)}")
        entries = [entry for entry in entries if not wanted or getattr(entry, field) in wanted]
    outcomes = []
    with Pool(1, seconds) as pool:
        for entry in entries:
            backend = Backend(entry.target, entry.arch, entry.kernels, None if entry.target == "cpu" else device)
            gpus.index_of(backend.device, backend.target)
            try:
                backend = replace(backend, emulated=pool.attempt(calling.is_emulated, backend.target, backend.device))
                outcomes += pool.attempt(_run, folder, entry, backend)
            except Trouble as trouble:
                if entry.target == "cpu" and trouble.fault is Fault.REFUSAL:  # It is for another processor.
                    trouble.fault = Fault.NO_DEVICE
                outcomes += [Outcome.troubled(entry.op, c.name, backend, trouble, entry.ordinary) for c in entry.cases]
            progress(1 / len(entries))
    return pooled(outcomes)


def _run(folder: Path, entry: bundle.Entry, backend: Backend) -> list[Outcome]:
    module = bundle.read_module(folder / entry.module, backend.device)
    inputs, expected = bundle.read_arrays(folder, entry)
    calls = list(map(iter, calling.results(module, inputs, backend)))
    seconds = None if backend.emulated else _seconds(module, inputs) / len(expected)
    outcomes = []
    for case, (outputs, tolerances) in zip(entry.cases, expected, strict=True):
        verdicts = [judging.judge(list(itertools.islice(call, len(outputs))), outputs, tolerances) for call in calls]
        outcome = calling.worst([Outcome.judged(entry.op, case.name, backend, verdict) for verdict in verdicts])
        outcomes.append(replace(outcome, seconds=seconds))
    return outcomes


def _seconds(module: Module, inputs: Sequence[Array]) -> float:
    resident = [module.to_device(x) for x in inputs]
    return statistics.median(profiling.time_calls(lambda: module.call_on_device(*resident), _SECONDS_OF_TIMING))


def main() -> int:
    """The entry point of the copy of this file that a bundle carries."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", action="append", default=[], metavar="NAME", help="an op to check (default: all)")
    parser.add_argument("--target", action="append", default=[], help="a kind of device (default: all)")
    parser.add_argument("--device", help="which GPU, by number (default: the first)")
    parser.add_argument("--timeout", type=float, default=TIME_LIMIT, metavar="SECONDS", help="for one module")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--junit", type=Path, metavar="OUT.xml", help="write the results as JUnit XML")
    given = parser.parse_args()
    try:
        outcomes = replay(Path(__file__).parent, given.op, given.target, given.device, given.timeout)
        print(report.as_json(outcomes) if given.json else report.text(outcomes))
        if given.junit:
            report.write(given.junit, report.junit(outcomes))
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return report.exit_status(outcomes)


if __name__ == "__main__":
    sys.exit(main())
