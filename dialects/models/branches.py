"""TensorFlow 1's conditionals, in the form that an If has.

A Switch sends a tensor down one side, and all that follows the other side is dead. A Merge takes whichever of its
inputs is alive, so it chooses by the predicate on which those differ.
"""

from opkiln.dialects.models.nodes import (
    GROUP,
    MAX_NESTING,
    SWITCHES,
    Node,
    Nodes,
    Port,
    ancestors,
    origins,
    reserve,
)
from opkiln.errors import UnsupportedError

MERGES = ("Merge", "RefMerge")
# The predicates, and the side of each, on which a tensor is alive.
_Guards = frozenset[tuple[Port, int]]


def replace_merges(nodes: Nodes) -> None:
    """Those of loops stay, and are unsupported."""
    guards: dict[str, _Guards] = {}
    origin = origins(nodes)

    def guarding(port: Port) -> _Guards:
        found, node = guards.get(port.node, _Guards()), nodes.get(port.node)
        if node and node.op in SWITCHES and len(node.inputs) == 2:
            return found | {(origin(node.inputs[1]), port.output)}
        return found

    for node in ancestors(nodes, [name for name, node in nodes.items() if node.op in MERGES]):
        sides = [guarding(port) for port in node.inputs]
        if node.op in MERGES and sides:
            guards[node.name] = frozenset.intersection(*sides)
            nodes[node.name] = _choice(nodes, node, sides)
        else:
            guards[node.name] = _union(sides + [guards.get(name, _Guards()) for name in node.controls])
        if len(guards[node.name]) > MAX_NESTING:
            raise UnsupportedError(f"node {node.name!r} is inside more than {MAX_NESTING} conditionals, the limit")


def _union(sets: list[_Guards]) -> _Guards:
    """Most nodes add nothing, and so share a set."""
    largest = max(sets, key=len, default=_Guards())
    return largest if all(other <= largest for other in sets) else largest.union(*sets)


def _choice(nodes: Nodes, merge: Node, sides: list[_Guards]) -> Node:
    if len(sides) == 1:
        return merge._replace(op="Identity")
    opposed = [(predicate, side) for predicate, side in sides[0] - sides[1] if (predicate, 1 - side) in sides[1]]
    if len(sides) > 2 or not opposed:
        return merge
    predicate, side = min(opposed)
    branches = [reserve(nodes, merge.name, label) for label in ("else", "then")]
    for name, port in zip(branches, merge.inputs[:: -1 if side else 1], strict=True):
        nodes[name] = Node(name, GROUP, (port,))
    return merge._replace(inputs=(predicate,), branches=tuple(branches))
