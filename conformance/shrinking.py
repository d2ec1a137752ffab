"""Making a failing case smaller, for as long as it fails in the same way."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from opkiln.conformance import runner
from opkiln.conformance.cases import Case
from opkiln.conformance.cases.case import is_rejected
from opkiln.conformance.cases.draw import Arguments
from opkiln.conformance.outcomes import Outcome
from opkiln.conformance.workers import Attempt, Trouble
from opkiln.dialects.tensorflow.declare import REQUIRED
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import Array

# A round is one module of candidates.
_ROUNDS, _CANDIDATES = 24, 24


def shrink(case: Case, outcome: Outcome, attempt: Attempt) -> tuple[Case, Outcome]:
    for _ in range(_ROUNDS):
        try:
            candidates = {candidate.name: candidate for candidate in attempt(_candidates, case)}
        except Trouble:
            break
        outcomes = runner.run(list(candidates.values()), outcome.backend, attempt)
        same = (new for new in outcomes if new.failed and new.fault is outcome.fault and new.case in candidates)
        if (smaller := next(same, None)) is None:
            break
        case, outcome = candidates[smaller.case], smaller
    return case, outcome


def _candidates(case: Case) -> list[Case]:
    """Valid cases that are simpler than this one, from the simplest to the most like it."""
    found: dict[tuple[str, bytes], Case] = {}
    for index, arguments in enumerate(_changes(case)):
        try:
            candidate = Case.from_reference(case.op, f"shrunk{index}", arguments, case.constants)
        except Exception:  # Most changes make no sense, and a reference may stop on those in any way.
            continue
        if _weight(candidate) < _weight(case) and not is_rejected(case.op, arguments):
            found.setdefault((candidate.call, b"".join(x.tobytes() for x in candidate.operands.values())), candidate)
    ranked = sorted(found.values(), key=_weight)
    return ranked[:: len(ranked) // _CANDIDATES + 1]


def _weight(case: Case) -> tuple[int, int]:
    return sum(array.size for array in case.arrays), len(case.arguments)


def _changes(case: Case) -> Iterator[Arguments]:
    op, operands = OPS[case.op], case.operands

    def cropped(places: list[tuple[str, int]], kept: slice) -> Arguments:
        def crop(key: str, x: Array) -> Array:
            return np.array(x[tuple(kept if (key, axis) in places else slice(None) for axis in range(x.ndim))])

        return op.unflatten({key: crop(key, x) for key, x in operands.items()})

    for size in sorted({size for x in operands.values() for size in x.shape if size > 1}):
        places = [(key, axis) for key, x in operands.items() for axis, n in enumerate(x.shape) if n == size]
        # Axes of one size are likely to belong together, but may be alike by chance.
        choices = [places, *([place] for place in places), *map(list, itertools.combinations(places[:8], 2))]
        choices += [[place for place in places if place[1] == axis] for axis in {axis for _, axis in places}]
        for less in {1, (size + 1) // 2, size - 1}:
            # An operand such as `filter_sizes` may have to follow the size that it repeats.
            following = {name: _following(value, {size: less}) for name, value in case.arguments.items()}
            yield following | cropped(places, slice(less))
            for chosen, kept in itertools.product(choices, (slice(less), slice(-less, None))):
                yield case.arguments | cropped(chosen, kept)
    for name in case.arguments:
        if op.parameters[name].default is not REQUIRED:
            yield {key: value for key, value in case.arguments.items() if key != name}


def _following(value: Any, sizes: dict[int, int]) -> Any:
    return [sizes.get(item, item) if type(item) is int else item for item in value] if type(value) is list else value
