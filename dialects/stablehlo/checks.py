"""Rules about values, such as that an index is in range. Those that compiling cannot settle stay in the program.

There, a check is a composite with no result, whose decomposition does nothing. Another consumer of the StableHLO
passes it over, so an op must also be harmless on the values that it refuses.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from iree.compiler import ir

from opkiln.dialects.stablehlo import composites, indexing, program, size_rules
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Symbolic
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import InvalidValueError, breach, require

CHECK = "opkiln.check"


class Check(NamedTuple):
    holds: Tensor  # All of it must be true.
    rule: str
    values: tuple[Tensor, ...] = ()  # They broadcast to `holds`. An error shows them where it first fails.


_collected: ContextVar[list[Check] | None] = ContextVar("collected", default=None)


def require_all(holds: Tensor, rule: str, *values: Tensor) -> None:
    """Refuse with `rule` unless all of `holds` is true: now if that is known, and else at each call."""
    if holds.array is not None or 0 in holds.shape:
        add(Check(holds, rule, values))
    elif (collected := _collected.get()) is not None:
        collected.append(Check(holds, rule, values))
    elif _as_size_rules(holds, values) is not None:
        # Those get the op's name from `size_rules.blaming`.
        add(Check(holds, rule, values))
    else:
        add(Check(holds, f"{name}: {rule}" if (name := program.current_name()) else rule, values))


@contextmanager
def collecting() -> Iterator[list[Check]]:
    """Keep the run-time checks made inside out of the program, for a caller that knows when they apply."""
    token = _collected.set(collected := list[Check]())
    try:
        yield collected
    finally:
        _collected.reset(token)


def copy(op: Operation, xs: Sequence[Tensor]) -> list[Tensor]:
    """Make a check again that another module holds. It has no results."""
    settings = op.attributes["composite_attributes"]
    is_whole = xs and xs[0].dtype.kind == "b" and len(xs) <= 3 and all(x.shape == xs[0].shape for x in xs)
    require(
        is_whole and "rule" in settings and not len(op.results), f"a composite {CHECK!r} is not as opkiln writes it"
    )
    require_all(xs[0], str(settings["rule"].value), *xs[1:])
    return []


def add(check: Check) -> None:
    holds, rule, values = check
    if 0 in holds.shape:
        return
    if (rules := _as_size_rules(holds, values)) is not None:
        for condition, *shown in rules:
            _add_size_rule(condition, rule, shown)
    elif holds.array is None:
        repeated = [indexing.broadcast_to(x, holds.shape) for x in values]
        composites.statement(CHECK, [holds, *repeated], {"rule": ir.StringAttr.get(rule)})
    elif not holds.array.all():
        first = np.unravel_index(holds.array.argmin(), holds.sizes)
        known = [np.broadcast_to(x.array, holds.sizes)[first] for x in values if x.array is not None]
        raise InvalidValueError(breach(rule, known))


def _as_size_rules(holds: Tensor, values: Sequence[Tensor]) -> list[tuple[Any, ...]] | None:
    """Each condition with the values that it shows, if the host can work them all out."""
    arrays = [array for x in values if x.dtype.kind == "i" and (array := x.as_sizes()) is not None]
    if holds.symbolic is None or len(arrays) < len(values):
        return None
    return [row[:-1] for row in np.broadcast(holds.symbolic, *arrays, 0)]


def _add_size_rule(condition: Any, rule: str, values: Sequence[Any]) -> None:
    if not isinstance(condition, Symbolic):
        return require(condition, breach(rule, values))
    words = [part for i, x in enumerate(values) for part in (" and " if i else ", got ", x)]
    return size_rules.add(condition, (rule, *(part if isinstance(part, Symbolic) else str(part) for part in words)))
