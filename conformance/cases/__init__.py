"""The cases of each op: recorded from TensorFlow, drawn from a seed, at the edges, with open sizes, and invalid."""

import importlib
import pkgutil
from collections.abc import Iterator

from opkiln.conformance.cases import derived, invalid, open_sizes, seeded
from opkiln.conformance.cases.case import Case
from opkiln.conformance.cases.draw import CaseGenerator
from opkiln.conformance.cases.fixed_layers import layers
from opkiln.conformance.cases.recordings import recorded

__all__ = ["EXACT", "GENERATORS", "Case", "drawn", "edges", "layers", "opened", "recorded", "rejected", "suite"]

_FAMILIES = [vars(importlib.import_module(f"{__name__}.{file.name}")) for file in pkgutil.iter_modules(__path__)]
GENERATORS: dict[str, CaseGenerator] = {
    op: draw for family in _FAMILIES for op, draw in family.get("GENERATORS", {}).items()
}
# The ops that only move or pick values, and so get no tolerance.
EXACT = {op for family in _FAMILIES for op in family.get("EXACT", ())}


def drawn(op: str, count: int, seed: int = 0) -> Iterator[Case]:
    """Every other case is layer-sized. Data always arrives at run time, and in some cases weights do not."""
    return seeded.drawn(op, GENERATORS[op], count, seed)


def edges(op: str, seed: int = 0) -> Iterator[Case]:
    return derived.edges(op, GENERATORS[op], seed)


def opened(op: str, count: int, seed: int = 0) -> Iterator[Case]:
    return open_sizes.drawn(op, GENERATORS[op], count, seed)


def rejected(op: str, seed: int = 0) -> Iterator[Case]:
    return invalid.rejected(op, GENERATORS[op], seed)


def suite(op: str, count: int, seed: int = 0) -> list[Case]:
    """Every kind of case, and then a few more for the dtypes and choices that none of those has."""
    cases = [*recorded(op), *edges(op, seed), *layers(op, seed), *drawn(op, count, seed)]
    cases += seeded.covering(op, GENERATORS[op], list(cases), seed)
    return [*cases, *opened(op, (count + 1) // 2, seed), *rejected(op, seed)]
