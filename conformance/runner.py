"""Compiling cases, running them, and judging the results."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import opkiln
from opkiln.conformance import tolerances
from opkiln.conformance.cases import Case
from opkiln.dialects.program import flatten
from opkiln.errors import BackendError

# Starting the compiler costs as much as ten small cases. Past this many, little more is saved.
_CASES_PER_MODULE = 48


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
    valid = []
    for case in cases:
        # Tracing is quick, so a case that fails there never costs its neighbours a compile.
        if case.expected is None:
            yield _check_refusal(case, backend)
        elif outcome := _check_tracing(case, backend):
            yield outcome
        else:
            valid.append(case)
    modules = math.ceil(len(valid) / _CASES_PER_MODULE)
    for i in range(modules):
        yield from _check(valid[i * len(valid) // modules : (i + 1) * len(valid) // modules], backend)


def compile_cases(cases: Sequence[Case], backend: Backend) -> opkiln.Module:
    """One module that takes the `data` of all the cases and gives all their outputs."""
    return lower_cases(cases).compile(target=backend.target, arch=backend.arch, kernels=backend.kernels)


def lower_cases(cases: Sequence[Case]) -> opkiln.Lowered:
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

    return opkiln.lower(calls, *data_of(cases))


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
    return _check(cases[: len(cases) // 2], backend) + _check(cases[len(cases) // 2 :], backend)


def _check_tracing(case: Case, backend: Backend) -> Outcome | None:
    try:
        lower_cases([case])
    except Exception as error:
        return Outcome(case.op, case.name, backend, math.inf, f"{type(error).__name__}: {error}")
    return None


def _check_refusal(case: Case, backend: Backend) -> Outcome:
    try:
        compile_cases([case], backend)
    except BackendError as error:
        return Outcome(case.op, case.name, backend, math.inf, f"invalid input reached IREE: {error}")
    except opkiln.Error as error:
        return Outcome(case.op, case.name, backend, 0, f"refused: {error}")
    return Outcome(case.op, case.name, backend, math.inf, "invalid input was accepted")
