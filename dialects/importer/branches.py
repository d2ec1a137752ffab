"""TensorFlow 1's conditionals, in the form that an If has.

A Switch sends a tensor down one side, and all that follows the other side is dead. A Merge takes whichever of its
inputs is alive, so it chooses by the predicate on which those differ.
"""

from opkiln.dialects.importer.nodes import (
    GROUP,
    MAX_NESTING,
    MERGES,
    SWITCHES,
    Node,
    Nodes,
    Port,
    ancestors,
    origins,
    reserve,
)
from opkiln.errors import UnsupportedError

# When a tensor is alive. A key is a predicate at its origin, and a side. Its value is the copy of that predicate
# which the Switch reads, since a user may feed the copy.
_Guards = dict[tuple[Port, int], Port]


def replace_merges(nodes: Nodes) -> None:
    guards: dict[str, _Guards] = {}
    origin = origins(nodes)

    def guarding(port: Port) -> _Guards:
        found, node = guards.get(port.node, {}), nodes.get(port.node)
        if node and node.op in SWITCHES and len(node.inputs) == 2:
            return found | {(origin(node.inputs[1]), port.output): node.inputs[1]}
        return found

    for node in ancestors(nodes, [name for name, node in nodes.items() if node.op in MERGES]):
        sides = [guarding(port) for port in node.inputs]
        if node.op in MERGES and sides:
            guards[node.name] = {key: copy for key, copy in sides[0].items() if all(key in side for side in sides)}
            nodes[node.name] = _choice(nodes, node, sides)
        else:
            guards[node.name] = _union(sides + [guards.get(name, {}) for name in node.controls])
        if len(guards[node.name]) > MAX_NESTING:
            raise UnsupportedError(f"node {node.name!r} is inside more than {MAX_NESTING} conditionals, the limit")


def _union(parts: list[_Guards]) -> _Guards:
    """Most nodes add nothing, and so share what they inherit."""
    largest = max(parts, key=len, default={})
    if all(part.keys() <= largest.keys() for part in parts):
        return largest
    return {key: copy for part in parts for key, copy in part.items()}


def _choice(nodes: Nodes, merge: Node, sides: list[_Guards]) -> Node:
    if len(sides) == 1:
        return merge._replace(op="Identity")
    opposed = [(source, side) for source, side in sides[0].keys() - sides[1].keys() if (source, 1 - side) in sides[1]]
    if len(sides) > 2 or not opposed:
        return merge
    source, side = min(opposed)
    branches = [reserve(nodes, merge.name, label) for label in ("else", "then")]
    for name, port in zip(branches, merge.inputs[:: -1 if side else 1], strict=True):
        nodes[name] = Node(name, GROUP, (port,), frame=merge.frame)
    return merge._replace(inputs=(sides[0][source, side],), branches=tuple(branches))
