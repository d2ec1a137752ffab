"""When TensorFlow would run each node. A module computes every branch, but must check only the live one."""

from collections.abc import Callable, Iterable, Sequence

from opkiln.dialects.importer.nodes import Node
from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.tensor import Tensor

ALWAYS, NEVER = hlo.constant(True), hlo.constant(False)


def conditions(
    order: Sequence[Node], roots: Iterable[str], selector_of: Callable[[Node], Tensor | None]
) -> dict[str, Tensor]:
    """For the nodes of `order`, where each follows its sources, a scalar that is true when `roots` need it."""
    live = dict.fromkeys(roots, ALWAYS)
    for node in reversed(order):
        own = live.setdefault(node.name, NEVER)
        needs = dict.fromkeys(node.before, own)
        if node.branches and (selector := selector_of(node)) is not None:
            *numbered, last = node.branches
            needs[last] = own
            for number, branch in enumerate(numbered):
                is_taken = hlo.compare(selector, "EQ", hlo.constant(number, selector.dtype))
                needs[branch], needs[last] = both(own, is_taken), both(needs[last], hlo.unary("not", is_taken))
        for name, condition in needs.items():
            live[name] = _either(live.get(name, NEVER), condition)
    return live


def both(a: Tensor, b: Tensor) -> Tensor:
    if a.array is not None:
        return b if a.array else a
    return hlo.binary("and", a, b) if b.array is None else both(b, a)


def _either(a: Tensor, b: Tensor) -> Tensor:
    if a.array is not None or a is b:
        return a if a is b or a.array else b
    return hlo.binary("or", a, b) if b.array is None else _either(b, a)
