"""A folder with all that it takes to repeat a failure."""

import shlex
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from opkiln.conformance import runner, shrinking, tolerances
from opkiln.conformance.cases import Case
from opkiln.conformance.outcomes import Backend, Outcome
from opkiln.conformance.workers import Attempt, Fault, Trouble
from opkiln.errors import accessing
from opkiln.signature import Array

_THRESHOLDS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}


def keep(outcome: Outcome, batch: Sequence[Case], root: Path, attempt: Attempt, shrinks: bool) -> Outcome:
    """The failure of a case in `batch`, with the folder that it now has under `root`."""
    backend = outcome.backend
    cases = [case for case in batch if (case.op, case.name) == (outcome.op, outcome.case)]
    notes = [str(outcome), *(case.call for case in cases)]
    if outcome.fault is not Fault.HANG:
        if not (cases and next(runner.run(cases, backend, attempt)).failed):
            is_open = outcome.case.startswith("open")
            cases = [case for case in batch if case.expected is not None and case.is_open == is_open]
            notes.append(f"It does not fail alone, so these files hold all {len(cases)} cases of its module.")
        elif cases[0].is_open:
            calls = cases[0].calls
            failing = (call for call in calls if call.expected and next(runner.run([call], backend, attempt)).failed)
            cases = [next(failing, calls[0])]
            notes.append(f"These files hold the call {cases[0].call}")
        elif shrinks:
            case, smallest = shrinking.shrink(cases[0], outcome, attempt)
            notes += [f"Shrunk to {case.call}", smallest.detail] * (case is not cases[0])
            cases = [case]

    folder = root / "-".join([outcome.op, outcome.case, *str(backend).replace(":", "").split()])
    with accessing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        flags = _write_arrays(cases, folder)
        for name in ("program.mlir", "module.vmfb", "repeat.sh"):
            (folder / name).unlink(missing_ok=True)
        with suppress(Trouble):  # The failure may be that there is no program, or no module.
            attempt(_write_code, cases, backend, folder)
        line = ""
        if (folder / "module.vmfb").exists():
            device = [f"--device={backend.target}"] * (backend.target != "cpu")
            line = shlex.join(["iree-run-module", *device, "--module=module.vmfb", "--function=main", *flags])
        comments = textwrap.indent("\n".join(notes), "# ", lambda _: True)
        body = line or "echo 'The case does not compile, so there is no module to run.' >&2; exit 1"
        (folder / "repeat.sh").write_text(f'#!/bin/sh\n{comments}\ncd "$(dirname "$0")" || exit\n{body}\n')
        (folder / "repeat.sh").chmod(0o755)
    return replace(outcome, folder=folder, repeat="\n".join(filter(None, [*notes[1:], line])))


def _write_code(cases: Sequence[Case], backend: Backend, folder: Path) -> None:
    (folder / "program.mlir").write_text(runner.lower_cases(cases).stablehlo)
    runner.compile_cases(cases, backend).save(folder / "module.vmfb")


def _write_arrays(cases: Sequence[Case], folder: Path) -> list[str]:
    """Gives the flags with which `iree-run-module` reads them, and compares as nearly as it can as we do."""

    def saved(flag: str, arrays: Sequence[Array]) -> list[str]:
        for i, array in enumerate(arrays):
            np.save(folder / f"{flag}{i}.npy", np.array(array, order="C"))
        return [f"--{flag}=@{flag}{i}.npy" for i in range(len(arrays))]

    outputs, limits = [], dict[str, float]()
    for case in cases:
        for output, tolerance in zip(case.expected or [], tolerances.of(case.op, case.expected or []), strict=True):
            outputs.append(output)
            if name := _THRESHOLDS.get(output.dtype.name):
                limits[name] = max(limits.get(name, 0), tolerance.distance(output))
    thresholds = [f"--expected_{name}_threshold={limit:.3g}" for name, limit in limits.items()]
    return [
        *saved("input", runner.data_of(cases)),
        *saved("expected_output", outputs),
        *thresholds,
        "--expected_rtol=0",
    ]
