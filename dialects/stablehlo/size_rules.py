"""Rules about open sizes. What tracing cannot prove, the module checks at each call, before it computes anything."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from opkiln.dialects.stablehlo import mlir, sizes
from opkiln.dialects.stablehlo.sizes import Shape, Size, Symbolic
from opkiln.errors import InvalidValueError

# The attribute of `main` that lists them.
RULES = "opkiln.size_rules"
# A message, as its words with the sizes that it shows between them.
Message = tuple[str | Symbolic, ...]
# By condition, in the order of the program.
Rules = dict[Symbolic, Message]

_rules: ContextVar[Rules | None] = ContextVar("rules", default=None)
_SHOWN = re.compile(r"\{([^{}]+)\}")


def require(condition: object, rule: str) -> None:
    """Refuse with `rule` unless `condition` holds: now, or at each call if it depends on open sizes.

    The open sizes that `rule` shows then appear as numbers. So it must hold none of the user's own text.
    """
    if not isinstance(condition, Symbolic):
        if not condition:
            raise InvalidValueError(rule)
        return
    parts = [sizes.parse(part) if i % 2 else part for i, part in enumerate(_SHOWN.split(rule))]
    add(condition, tuple(part if isinstance(part, Symbolic) else str(part) for part in parts))


def add(condition: Symbolic, message: Message) -> None:
    """Outside a trace there is nothing to add to: a rewrite needs no more than its program did."""
    if (rules := _rules.get()) is not None:
        rules.setdefault(condition, message)


@contextmanager
def collecting() -> Iterator[Rules]:
    """Keep the rules made inside, for the caller to add or to drop."""
    token = _rules.set(rules := Rules())
    try:
        yield rules
    finally:
        _rules.reset(token)


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Put the op or node in front of the message of each rule that is made inside."""
    with collecting() as rules:
        yield
    for condition, message in rules.items():
        add(condition, (f"{culprit}: ", *message))


def common(options: Sequence[Size], rule: str) -> Size:
    """The size that all of these must be: a number, if one of them is."""
    first = next((size for size in options if isinstance(size, int)), options[0])
    for size in options:
        require(sizes.equal(size, first), rule)
    return first


def require_elements(shape: Shape, rule: str) -> None:
    """Only a batch of 0 may empty a tensor, so kernels need no code for other empty axes."""
    for size in shape:
        if isinstance(size, Symbolic):
            require(size >= 0, rule)
            require(sizes.evaluate(size, {sizes.BATCH: sizes.larger(sizes.variable(sizes.BATCH), 1)}) >= 1, rule)


def write(function: mlir.Operation, rules: Rules) -> None:
    if rules:
        listed = [
            [condition.text, *([part.text] if isinstance(part, Symbolic) else part for part in message)]
            for condition, message in rules.items()
        ]
        function.attributes[RULES] = mlir.json_attribute(listed)


def append(function: mlir.Operation, condition: Symbolic, message: Message) -> None:
    """One more rule, after tracing."""
    before = {
        own: tuple(part if isinstance(part, Symbolic) else str(part) for part in parts)
        for own, parts in read(function)
        if isinstance(own, Symbolic)
    }
    write(function, {**before, condition: before.get(condition, message)})


def read(function: mlir.Operation) -> list[tuple[Size, list[str | Size]]]:
    listed = mlir.from_json(function.attributes[RULES]) if RULES in function.attributes else []
    return [
        (sizes.parse(condition), [part if isinstance(part, str) else sizes.parse(part[0]) for part in message])
        for condition, *message in listed
    ]
