"""What became of a case on a back end. Needs no compiler."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from opkiln.conformance.judging import VALUES_PER_MISS, Verdict
from opkiln.conformance.workers import Fault, Trouble
from opkiln.signature import Array

# No device may refuse a case that has only these dtypes.
_ORDINARY = {"float32", "int32", "bool"}


class Result(StrEnum):
    """From the one that most needs attention to the one that needs none."""

    FAIL = "fail"
    UNAVAILABLE = "unavailable"
    REFUSED = "refused"
    COMPILED = "compiled only"
    PASS = "pass"


@dataclass(frozen=True)
class Backend:
    target: str = "cpu"
    arch: str | None = None
    kernels: bool = True
    device: str | None = None
    runs: bool = True  # Or is only compiled for.
    emulated: bool = False

    def __str__(self) -> str:
        words = ["emulated" * self.emulated, self.target, self.arch, self.device and f"on device {self.device}"]
        return " ".join(filter(None, [*words, "" if self.kernels else "without kernels"]))


@dataclass(frozen=True)
class Outcome:
    op: str
    case: str
    backend: Backend
    result: Result
    verdict: Verdict = Verdict()  # noqa: RUF009 (it is frozen)
    fault: Fault | None = None
    seconds: float | None = None  # In a replay: its share of the time that its module takes to run.
    folder: Path | None = None  # Where the files that repeat a failure are,
    repeat: str = ""  # and how to do that.

    @classmethod
    def judged(cls, op: str, case: str, backend: Backend, verdict: Verdict) -> "Outcome":
        if verdict.error <= 1:
            return cls(op, case, backend, Result.PASS, verdict)
        return cls(op, case, backend, Result.FAIL, verdict, Fault.MISMATCH)

    @classmethod
    def troubled(cls, op: str, case: str, backend: Backend, trouble: Trouble, ordinary: bool = True) -> "Outcome":
        """For a valid case that gave no results. Only a GPU may refuse one, and only for its dtypes."""
        if trouble.fault is Fault.NO_DEVICE:
            return cls(op, case, backend, Result.UNAVAILABLE, Verdict(detail=trouble.message))
        if trouble.fault is Fault.REFUSAL and backend.target != "cpu" and not ordinary:
            return cls(op, case, backend, Result.REFUSED, Verdict(detail=trouble.message), trouble.fault)
        return cls(op, case, backend, Result.FAIL, Verdict(math.inf, trouble.message), trouble.fault)

    @property
    def passed(self) -> bool:
        return self.result is Result.PASS

    @property
    def failed(self) -> bool:
        return self.result is Result.FAIL

    @property
    def error(self) -> float:
        return self.verdict.error

    @property
    def detail(self) -> str:
        return self.verdict.detail

    def __str__(self) -> str:
        return f"{self.op}/{self.case} on {self.backend}: {self.fault or self.result}: {self.detail}"


def unusual_dtypes(arrays: Iterable[Array]) -> list[str]:
    """Those that a GPU may lack."""
    return sorted({array.dtype.name for array in arrays} - _ORDINARY)


def pooled(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """The outcomes, with cases that miss a quantized value failed where their op misses too many in all."""
    every = list(outcomes)
    quantized: Counter[tuple[str, Backend]] = Counter()
    misses: Counter[tuple[str, Backend]] = Counter()
    for outcome in every:
        if outcome.passed:
            quantized[outcome.op, outcome.backend] += outcome.verdict.quantized
            misses[outcome.op, outcome.backend] += outcome.verdict.misses

    def reconsidered(outcome: Outcome) -> Outcome:
        off, total = misses[outcome.op, outcome.backend], quantized[outcome.op, outcome.backend]
        if not (outcome.passed and outcome.verdict.misses) or off * VALUES_PER_MISS < total:
            return outcome
        detail = f"{off} of the op's {total} quantized values are off by 1, and under 1% may be. Here, {outcome.detail}"
        verdict = replace(outcome.verdict, error=off * VALUES_PER_MISS / max(1, total - 1), detail=detail)
        return replace(outcome, result=Result.FAIL, verdict=verdict, fault=Fault.MISMATCH)

    return list(map(reconsidered, every))
