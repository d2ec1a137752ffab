"""Compiling cases, many to a module, running them, and judging the results."""

import itertools
import math
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import opkiln
from opkiln.conformance import calling, judging, tolerances
from opkiln.conformance.cases import Case
from opkiln.conformance.cases.case import data_of, lower_cases
from opkiln.conformance.judging import Verdict
from opkiln.conformance.outcomes import Backend, Outcome, Result
from opkiln.conformance.workers import Attempt, Fault, Trouble, in_process
from opkiln.errors import BackendError, UnsupportedError
from opkiln.runtime import ptx

__all__ = ["Backend", "Outcome", "compile_cases", "data_of", "judge", "lower_cases", "run"]

# Starting the compiler costs as much as ten small cases. Past this many, little more is saved.
CASES_PER_MODULE = 48
# What is done with valid cases that share a module.
Job = Callable[[Sequence[Case], Backend], list[Outcome]]


def compile_cases(cases: Sequence[Case], backend: Backend) -> opkiln.Module:
    """One module that takes the `data` of all the cases and gives all their outputs."""
    return lower_cases(cases).compile(
        target=backend.target,
        arch=backend.arch,
        kernels=backend.kernels,
        device=backend.device,
    )


def judge(cases: Sequence[Case], results: Iterable[Any], backend: Backend) -> list[Outcome]:
    supply, outcomes = iter(results), []
    for case in cases:
        expected = case.expected or []
        got = list(itertools.islice(supply, len(expected)))
        verdict = judging.judge(got, expected, tolerances.of_case(case))
        outcomes.append(Outcome.judged(case.op, case.name, backend, verdict))
    return outcomes


def check_together(cases: Sequence[Case], backend: Backend) -> list[Outcome]:
    module = compile_cases(cases, backend)
    if backend.emulated:
        # The emulator may take PTX that NVIDIA's compiler would refuse.
        _assemble(module)
    if backend.runs:
        return _check_calls(module, cases, backend)
    verdict = Verdict(detail=_assemble(module) if backend.target == "cuda" else "")
    return [Outcome(case.op, case.name, backend, Result.COMPILED, verdict) for case in cases]


def _check_calls(module: opkiln.Module, cases: Sequence[Case], backend: Backend) -> list[Outcome]:
    """For each case, the outcome of its worst call. A case that has no more calls repeats its first."""
    valid = [[call for call in case.calls if call.expected is not None] for case in cases]
    found: list[list[Outcome]] = [[] for _ in cases]
    for turn in itertools.zip_longest(*valid):
        calls = [call or case for call, case in zip(turn, cases, strict=True)]
        try:
            judged = [judge(calls, got, backend) for got in calling.results(module, data_of(calls), backend)]
        except UnsupportedError:
            # A GPU cannot make a result out of an empty batch, as a sum over it would, and says so at the call.
            if backend.target != "cpu" and any(map(_has_result_of_empty_batch, calls)):
                continue
            raise
        for outcomes, call, *each in zip(found, turn, *judged, strict=True):
            outcomes += [calling.worst(each)] if call else []
    for i, case in enumerate(cases):
        for call in case.calls[len(valid[i]) :]:
            found[i].append(_must_raise(call, backend, module.run, data_of([*cases[:i], call, *cases[i + 1 :]])))
    return list(map(_worst, found))


def _has_result_of_empty_batch(call: Case) -> bool:
    batches = [len(x) for x, spec in zip(call.data.values(), call.specs, strict=True) if spec.shape[:1] == (None,)]
    return 0 in batches and any(y.size for y in call.expected or [])


def _worst(outcomes: Sequence[Outcome]) -> Outcome:
    worst, verdicts = max(outcomes, key=lambda outcome: outcome.error), [outcome.verdict for outcome in outcomes]
    quantized, misses = sum(verdict.quantized for verdict in verdicts), sum(verdict.misses for verdict in verdicts)
    return replace(worst, verdict=replace(worst.verdict, quantized=quantized, misses=misses))


def run(
    cases: Sequence[Case], backend: Backend, attempt: Attempt = in_process, job: Job = check_together
) -> Iterator[Outcome]:
    """An outcome for each case, in any order. Given a pool's `attempt`, it survives crashes and hangs."""
    valid = [case for case in cases if case.expected is not None]
    if invalid := [case for case in cases if case.expected is None]:
        yield from _isolating(invalid, backend, attempt, _check_rejections)
    # One open size changes how a whole module is compiled, so cases with fixed sizes are kept apart.
    for is_open in (False, True):
        kind = [case for case in valid if case.is_open == is_open]
        modules = math.ceil(len(kind) / CASES_PER_MODULE)
        for i in range(modules):
            yield from _isolating(
                kind[i * len(kind) // modules : (i + 1) * len(kind) // modules], backend, attempt, job
            )


def _isolating(cases: Sequence[Case], backend: Backend, attempt: Attempt, job: Job) -> Iterator[Outcome]:
    """Do the job, and where that gives no results, find the cases that are to blame."""
    try:
        outcomes = attempt(job, cases, backend)
    except Trouble as trouble:
        if len(cases) == 1 or trouble.fault is Fault.NO_DEVICE:
            return iter([_troubled(case, backend, trouble) for case in cases])
        return _in_parts(cases, backend, attempt, job, trouble)
    return iter(outcomes)


def _in_parts(cases: Sequence[Case], backend: Backend, attempt: Attempt, job: Job, why: Trouble) -> Iterator[Outcome]:
    is_explained = False
    for part in _parts(cases, backend, attempt, why.fault):
        for outcome in _isolating(part, backend, attempt, job):
            is_explained |= outcome.fault not in (None, Fault.MISMATCH)
            yield outcome
    # Many cases may fairly be too slow or too large together, but a user's graph could meet any other fault.
    if not is_explained and why.fault in (Fault.ERROR, Fault.CRASH):
        message = f"only in one module with {', '.join(map(str, cases[1:]))}: {why.message}"
        yield Outcome.troubled(cases[0].op, f"{cases[0].name}+others", backend, Trouble(why.fault, message))


def _parts(cases: Sequence[Case], backend: Backend, attempt: Attempt, fault: Fault) -> Sequence[Sequence[Case]]:
    if fault is Fault.HANG:
        # Each halving would wait for the time limit again.
        return [[case] for case in cases]
    try:
        culprits = attempt(_stopped_before_iree, cases, backend)
    except Trouble:
        culprits = []
    if culprits:
        others = [case for i, case in enumerate(cases) if i not in culprits]
        return [[cases[i]] for i in culprits] + [others] * bool(others)
    return [cases[: len(cases) // 2], cases[len(cases) // 2 :]]


def _stopped_before_iree(cases: Sequence[Case], backend: Backend) -> list[int]:
    """Finding these takes no compile."""
    culprits = []
    for i, case in enumerate(cases):
        try:
            lower_cases([case]).plan(target=backend.target, arch=backend.arch)
        except Exception:
            culprits.append(i)
    return culprits


def _troubled(case: Case, backend: Backend, trouble: Trouble) -> Outcome:
    return Outcome.troubled(case.op, case.name, backend, trouble, ordinary=not case.unusual_dtypes)


def _check_rejections(cases: Sequence[Case], backend: Backend) -> list[Outcome]:
    """Invalid input must get an opkiln.Error while it is traced, so that no back end ever sees it."""
    return [_must_raise(case, backend, lower_cases, [case]) for case in cases]


def _must_raise(case: Case, backend: Backend, function: Callable[[Any], object], argument: Any) -> Outcome:
    try:
        function(argument)
    except BackendError:  # The input got past the checks, and something else broke.
        raise
    except opkiln.Error as error:
        return Outcome(case.op, case.name, backend, Result.PASS, Verdict(detail=f"rejected: {error}"))
    return Outcome.troubled(case.op, case.name, backend, Trouble(Fault.ACCEPTED, case.call))


def _assemble(module: opkiln.Module) -> str:
    """Do what the driver would do first with a CUDA module."""
    if not (ptxas := shutil.which("ptxas")):
        return "not assembled: ptxas is not on the PATH"
    # Recent releases of ptxas write code for nothing older than sm_75.
    arch = module.manifest.arch if int(module.manifest.arch.removeprefix("sm_").removesuffix("a")) >= 80 else "sm_90"
    with tempfile.TemporaryDirectory() as folder:
        for text in ptx.texts(module):
            Path(folder, "code.ptx").write_text(text)
            done = subprocess.run([ptxas, f"-arch={arch}", "code.ptx"], cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise BackendError(f"ptxas cannot assemble the PTX for {arch}: {done.stderr.strip()[:500]}")
    return f"assembled by ptxas for {arch}"
