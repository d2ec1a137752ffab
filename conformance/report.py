"""Outcomes as a matrix of ops and back ends, and as a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from opkiln.conformance.runner import Backend, Outcome


@dataclass(frozen=True)
class Cell:
    passed: int
    total: int
    worst: float

    def __str__(self) -> str:
        return f"{self.passed}/{self.total}, " + (f"worst {self.worst:.2g}" if self.worst else "exact")


def matrix(outcomes: Sequence[Outcome]) -> dict[str, dict[Backend, Cell]]:
    cells: dict[str, dict[Backend, Cell]] = {}
    for outcome in outcomes:
        row = cells.setdefault(outcome.op, {})
        old = row.get(outcome.backend, Cell(0, 0, 0))
        row[outcome.backend] = Cell(old.passed + outcome.passed, old.total + 1, max(old.worst, outcome.error))
    return dict(sorted(cells.items()))


def page(outcomes: Sequence[Outcome]) -> str:
    source = files("opkiln.conformance").joinpath("report.html").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True)
    return template.render(
        matrix=matrix(outcomes),
        backends=list(dict.fromkeys(outcome.backend for outcome in outcomes)),
        failures=[outcome for outcome in outcomes if not outcome.passed],
        total=len(outcomes),
    )
