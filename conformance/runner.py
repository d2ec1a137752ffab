"""Compiling cases, running them, and judging the results."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import opkiln
from opkiln.conformance import tolerances
from opkiln.conformance.cases import Case
from opkiln.dialects.program import flatten
from opkiln.errors import BackendError
from opkiln.runtime import processor

# Most of a small compile is starting the compiler.
_CASES_PER_MODULE = 8


@dataclass(frozen=True)
class Backend:
    target: str = "cpu"
    arch: str | None = None
    kernels: bool = True

    def __str__(self) -> str:
        return " ".join(filter(None, [self.target, self.arch, "" if self.kernels else "without kernels"]))


@dataclass(frozen=True)
class Outcome:
    op: str
    case: str
    backend: Backend
    error: float  # As a multiple of the tolerance.
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= 1

    def __str__(self) -> str:
        return f"{self.op}/{self.case} on {self.backend}: {self.detail}"


def run(cases: Sequence[Case], backend: Backend) -> Iterator[Outcome]:
    valid = [case for case in cases if case.expected is not None]
    yield from (_check_refusal(case, backend) for case in cases if case.expected is None)
    batches = [valid[i : i + _CASES_PER_MODULE] for i in range(0, len(valid), _CASES_PER_MODULE)]
    # Threads are enough: the compiler is a process of its own.
    pool = ThreadPoolExecutor(processor.usable_cores())
    try:
        for outcomes in pool.map(_check, batches, itertools.repeat(backend)):
            yield from outcomes
    finally:
        pool.shutdown(cancel_futures=True)


def compile_cases(cases: Sequence[Case], backend: Backend) -> opkiln.Module:
    """One module that takes the `data` of all the cases and gives all their outputs."""

    def calls(*tensors: Any) -> list[Any]:
        supply = iter(tensors)
        given = [case.fed(supply) for case in cases]
        results = [
            flatten(getattr(opkiln.raw_ops, case.op)(**kwargs)) for case, kwargs in zip(cases, given, strict=True)
        ]
        for case, outputs in zip(cases, results, strict=True):
            if case.expected is not None and len(outputs) != len(case.expected):
                raise BackendError(f"{len(outputs)} outputs, expected {len(case.expected)}")
        return results

    return opkiln.compile(calls, *data_of(cases), target=backend.target, arch=backend.arch, kernels=backend.kernels)


def data_of(cases: Iterable[Case]) -> list[Any]:
    return [array for case in cases for array in case.data.values()]


def judge(cases: Sequence[Case], results: Iterable[Any], backend: Backend) -> list[Outcome]:
    supply, outcomes = iter(results), []
    for case in cases:
        expected = case.expected or []
        verdict = tolerances.compare(case.op, list(itertools.islice(supply, len(expected))), expected)
        outcomes.append(Outcome(case.op, case.name, backend, *verdict))
    return outcomes


def _check(cases: Sequence[Case], backend: Backend) -> list[Outcome]:
    try:
        return judge(cases, compile_cases(cases, backend).run(data_of(cases)), backend)
    except Exception as error:  # A fault in the compiler is that case's result too.
        if len(cases) == 1:
            return [Outcome(cases[0].op, cases[0].name, backend, math.inf, f"{type(error).__name__}: {error}")]
    return [outcome for case in cases for outcome in _check([case], backend)]


def _check_refusal(case: Case, backend: Backend) -> Outcome:
    try:
        compile_cases([case], backend)
    except BackendError as error:
        return Outcome(case.op, case.name, backend, math.inf, f"invalid input reached IREE: {error}")
    except opkiln.Error as error:
        return Outcome(case.op, case.name, backend, 0, f"refused: {error}")
    return Outcome(case.op, case.name, backend, math.inf, "invalid input was accepted")
