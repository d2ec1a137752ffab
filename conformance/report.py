"""Outcomes as a table, as JSON, as JUnit XML and as a page. Only the page needs more than a replay has."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

from opkiln.conformance.outcomes import Backend, Outcome, Result
from opkiln.runtime.files import replacing

# A broken driver fails thousands of cases, and a page with a picture of each would not open.
_MOST_PICTURED = 200
_TOTALS = {
    Result.PASS: "passed",
    Result.FAIL: "failed",
    Result.REFUSED: "refused",
    Result.COMPILED: "compiled only",
    Result.UNAVAILABLE: "unavailable",
}


@dataclass(frozen=True)
class Cell:
    """The outcomes of one op on one back end."""

    outcomes: list[Outcome]

    @property
    def result(self) -> Result:
        return min((outcome.result for outcome in self.outcomes), key=list(Result).index)

    @property
    def counts(self) -> str:
        counts = Counter(outcome.result for outcome in self.outcomes)
        return ", ".join(f"{counts[result]} {word}" for result, word in _TOTALS.items() if counts[result])

    @property
    def worst(self) -> float | None:
        """The largest error of the cases that ran, as a multiple of its tolerance."""
        return max((outcome.error for outcome in self.outcomes if outcome.passed or outcome.failed), default=None)

    @property
    def measures(self) -> str:
        words = [] if self.worst is None else [f"worst {self.worst:.2g}" if self.worst else "exact"]
        if seconds := sum(outcome.seconds or 0 for outcome in self.outcomes):
            words.append(f"{seconds * 1e3:.3g} ms")
        return ", ".join(words)

    def __str__(self) -> str:
        return "; ".join(filter(None, [self.counts, self.measures]))


def matrix(outcomes: Sequence[Outcome]) -> dict[str, dict[Backend, Cell]]:
    cells: dict[str, dict[Backend, Cell]] = {}
    for outcome in outcomes:
        cells.setdefault(outcome.op, {}).setdefault(outcome.backend, Cell([])).outcomes.append(outcome)
    return dict(sorted(cells.items()))


def columns(outcomes: Sequence[Outcome]) -> dict[Backend, Cell]:
    backends = dict.fromkeys(outcome.backend for outcome in outcomes)
    return {backend: Cell([outcome for outcome in outcomes if outcome.backend == backend]) for backend in backends}


def exit_status(outcomes: Sequence[Outcome]) -> int:
    """A run on a device that was not there has shown nothing, so it is no success."""
    results = {outcome.result for outcome in outcomes}
    return 1 if Result.FAIL in results else 3 if Result.UNAVAILABLE in results else 0


def summary(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(outcome.result for outcome in outcomes)
    always = (Result.PASS, Result.FAIL)
    words = [f"{counts[result]} {word}" for result, word in _TOTALS.items() if counts[result] or result in always]
    emulated = _emulated(outcomes)
    return ", ".join(words) + f" ({emulated} of these {len(outcomes)} emulated)" * bool(emulated)


def _emulated(outcomes: Sequence[Outcome]) -> int:
    return sum(outcome.backend.emulated for outcome in outcomes)


def reasons(outcomes: Sequence[Outcome]) -> list[tuple[Outcome, int]]:
    """Why cases were refused or had no device: the first of each op or back end, and how many are like it."""
    alike: dict[tuple[Backend, Result, str], list[Outcome]] = {}
    for outcome in outcomes:
        if outcome.result in (Result.REFUSED, Result.UNAVAILABLE):
            op = outcome.op if outcome.result is Result.REFUSED else ""
            alike.setdefault((outcome.backend, outcome.result, op), []).append(outcome)
    return [(group[0], len(group)) for group in alike.values()]


def text(outcomes: Sequence[Outcome]) -> str:
    totals = columns(outcomes)
    rows = [["Op", *map(str, totals)]]
    rows += [[op, *(str(row.get(backend, "")) for backend in totals)] for op, row in matrix(outcomes).items()]
    rows += [["All", *map(str, totals.values())]] * (len(rows) > 2)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + [""]
    lines += [f"{first.result.upper()} ({count}), such as {first}" for first, count in reasons(outcomes)]
    for outcome in sorted((o for o in outcomes if o.failed), key=lambda o: o.op):
        lines.append(f"FAILED {outcome}")
        if outcome.folder:
            notes = [line for line in outcome.repeat.splitlines() if not line.startswith("iree-run-module")]
            lines += [f"    {line}" for line in [*notes, f"Repeat it: {outcome.folder / 'repeat.sh'}"]]
    return "\n".join([*lines, summary(outcomes)])


def as_json(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(outcome.result for outcome in outcomes)
    cases = [
        {
            "op": outcome.op,
            "case": outcome.case,
            "backend": str(outcome.backend),
            "emulated": outcome.backend.emulated,
            "result": outcome.result,
            "fault": outcome.fault,
            "error": outcome.error if (outcome.passed or outcome.failed) and math.isfinite(outcome.error) else None,
            "detail": outcome.detail,
            "seconds": outcome.seconds,
            "folder": outcome.folder and str(outcome.folder),
        }
        for outcome in outcomes
    ]
    totals = {result: counts[result] for result in Result}
    return json.dumps({"counts": totals, "emulated": _emulated(outcomes), "cases": cases})


def junit(outcomes: Sequence[Outcome]) -> str:
    """A suite for each back end. What neither passed nor failed is skipped, with its result as the reason."""
    root = ElementTree.Element("testsuites", name="opkiln conformance")
    for backend, column in columns(outcomes).items():
        total, failed = len(column.outcomes), sum(outcome.failed for outcome in column.outcomes)
        skipped = total - failed - sum(outcome.passed for outcome in column.outcomes)
        counts = {"tests": str(total), "failures": str(failed), "errors": "0", "skipped": str(skipped)}
        suite = ElementTree.SubElement(root, "testsuite", counts, name=str(backend))
        for outcome in column.outcomes:
            names = {"classname": f"{backend}.{outcome.op}", "name": outcome.case}
            case = ElementTree.SubElement(suite, "testcase", names, time=f"{outcome.seconds or 0:.6f}")
            if outcome.failed:
                note = ElementTree.SubElement(case, "failure", type=str(outcome.fault), message=_legal(outcome.detail))
                note.text = _legal(f"{outcome.repeat}\nin {outcome.folder}") if outcome.folder else None
            elif not outcome.passed:
                ElementTree.SubElement(case, "skipped", message=_legal(f"{outcome.result}: {outcome.detail}"))
    return ElementTree.tostring(root, "unicode")


def _legal(text: str) -> str:
    """XML has no way to hold the control characters that a compiler may print."""
    return "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)


def page(outcomes: Sequence[Outcome]) -> str:
    import jinja2

    source = files("opkiln.conformance").joinpath("report.html").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    # Those with a folder are one for each op and back end, so they get the pictures first.
    failures = sorted((outcome for outcome in outcomes if outcome.failed), key=lambda o: (not o.folder, o.op))
    anchors = {(failure.op, failure.backend): i for i, failure in reversed(list(enumerate(failures)))}
    return template.render(
        matrix=matrix(outcomes),
        columns=columns(outcomes),
        summary=summary(outcomes),
        reasons=reasons(outcomes),
        failures=failures,
        anchors=anchors,
        most_pictured=_MOST_PICTURED,
    )


def write(path: Path, content: str) -> None:
    with replacing(path) as stream:
        stream.write(content.encode())
