"""Calls that must be rejected, made by spoiling one argument of a drawn call."""

from collections.abc import Iterator
from typing import Any, Literal, get_origin

import numpy as np

from opkiln.conformance.cases.case import Case
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.seeded import seeded_rng
from opkiln.dialects.tensorflow.declare import Operand, Parameter
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import DTYPES

_TRIES = 8


def rejected(op: str, generate: CaseGenerator, seed: int) -> Iterator[Case]:
    arguments = _roomy_call(op, generate, seed)
    for name, parameter in OPS[op].parameters.items():
        for label, value in _against_the_declaration(parameter, arguments.get(name)):
            yield Case(op, f"reject-{name}-{label}", arguments | {name: value}, None)
        for label, value in _misshapen(parameter, arguments.get(name)):
            if _has_no_meaning(op, arguments | {name: value}):
                yield Case(op, f"reject-{name}-{label}", arguments | {name: value}, None)


def _roomy_call(op: str, generate: CaseGenerator, seed: int) -> Arguments:
    """With many axes and no empty one, so that a wrong size shows."""
    calls = [generate(Draw(seeded_rng(seed, f"{op} invalid", i), large=False)) for i in range(_TRIES)]

    def room(call: Arguments) -> tuple[bool, int]:
        sizes = [size for x in OPS[op].flatten(call).values() for size in np.shape(x)]
        return all(sizes), sum(size > 1 for size in sizes)

    return max(calls, key=room)


def _against_the_declaration(parameter: Parameter, value: Any) -> Iterator[tuple[str, Any]]:
    if get_origin(parameter.annotation) is Literal:
        yield "unknown", "NO_SUCH_MODE"
    elif isinstance(parameter.role, Operand) and isinstance(value, np.ndarray):
        # The last of these, since a float64 is taken for a float32 range.
        for dtype in [dtype for dtype in DTYPES if dtype not in parameter.role.dtypes][-1:]:
            yield dtype.name, np.zeros(value.shape, dtype)


def _misshapen(parameter: Parameter, value: Any) -> Iterator[tuple[str, Any]]:
    """Values that are invalid for most ops, but not for all."""
    if parameter.is_list:
        yield from ((label, [first, *value[1:]]) for x in value[:1] for label, first in _reshaped(x))
    elif isinstance(parameter.role, Operand):
        yield from _reshaped(np.asarray(value))
    elif type(value) is int:
        yield from (("zero", 0), ("far-below", -17), ("far-above", 17))
    elif isinstance(value, list | np.ndarray) and np.ndim(value) and np.asarray(value).dtype.kind == "i":
        values = np.asarray(value)
        changed = {"short": values[:-1], "long": np.concatenate([values, values[-1:]])}
        changed |= {"zeros": values * 0, "far-below": values * 0 - 17}
        yield from ((label, array.tolist()) for label, array in changed.items())


def _reshaped(x: Any) -> Iterator[tuple[str, Any]]:
    yield "extra-axis", np.stack([x, x], -1)
    if x.ndim and x.size:
        yield "missing-axis", np.asarray(x[0])
        for axis in sorted({0, x.ndim - 1}):
            yield f"longer-axis{axis}", np.concatenate([x, x.take([0], axis)], axis)


def _has_no_meaning(op: str, arguments: Arguments) -> bool:
    """Whether NumPy cannot even carry the reference out, which is a verdict that owes nothing to the op's checks."""
    try:
        Case.from_reference(op, "", arguments)
    except Exception:
        return True
    return False
