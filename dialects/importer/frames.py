"""TensorFlow 1's loops, in the form that a While has.

A variable comes in by an Enter, and meets its next value, from a NextIteration, in a Merge. A Switch on the LoopCond
then sends it to the body or to an Exit. A frame of any other form stays as it is, and is unsupported.
"""

from collections import defaultdict
from typing import NamedTuple

from opkiln.dialects.importer.nodes import (
    GROUP,
    LOOP,
    MAX_NESTING,
    MERGES,
    STATE,
    SWITCHES,
    Loop,
    Node,
    Nodes,
    Port,
    ancestors,
    reserve,
)
from opkiln.errors import UnsupportedError

_ENTERS, _EXITS, _NEXTS = ((op, f"Ref{op}") for op in ("Enter", "Exit", "NextIteration"))


class _Frame(NamedTuple):
    name: bytes
    around: "_Frame | None"
    function: str  # The While whose body holds it, if any.
    depth: int


def replace_frames(nodes: Nodes) -> None:
    if not any(node.op in _ENTERS for node in nodes.values()):
        return
    frames, members = _frames(nodes), defaultdict(list)
    for name, frame in frames.items():
        members[frame].append(name)
    exits = defaultdict(list)
    for node in nodes.values():
        if node.op in _EXITS and len(node.inputs) == 1:
            exits[node.inputs[0]].append(node.name)
    loops = {frame: _replace(nodes, names, exits) for frame, names in members.items()}
    for frame, names in members.items():
        if loop := loops[frame]:
            around = loops.get(frame.around) if frame.around else frame.function
            outside = [loop, *(port.node for port in nodes[loop].inputs)]
            nodes.update({name: nodes[name]._replace(frame=loop) for name in names})
            nodes.update({name: nodes[name]._replace(frame=around or "") for name in outside})


def _ends(nodes: Nodes, merge: Node) -> tuple[Port, Port] | None:
    """A variable's first value and its next one, if this is the Merge of a loop."""
    if merge.op in MERGES and len(merge.inputs) == 2 and all(port.node in nodes for port in merge.inputs):
        for first, following in (merge.inputs, merge.inputs[::-1]):
            if nodes[first.node].op in _ENTERS and nodes[following.node].op in _NEXTS:
                return first, following
    return None


def _frames(nodes: Nodes) -> dict[str, _Frame]:
    """The innermost frame of each node that is in one."""
    cut = {name: node._replace(inputs=ends[:1]) for name, node in nodes.items() if (ends := _ends(nodes, node))}
    frames: dict[str, _Frame] = {}
    for node in ancestors(nodes | cut, nodes):
        before = (frames[name] for name in node.before if name in frames)
        frame = next((frame for frame in before if frame.function == node.frame), None)
        if node.op in _ENTERS and "frame_name" in node.attrs:
            frame = _Frame(node.attrs["frame_name"].s, frame, node.frame, frame.depth + 1 if frame else 1)
            if frame.depth > MAX_NESTING:
                raise UnsupportedError(f"node {node.name!r} is inside more than {MAX_NESTING} loops")
        elif node.op in _EXITS and frame:
            frame = frame.around
        if frame:
            frames[node.name] = frame
    return frames


def _replace(nodes: Nodes, names: list[str], exits: dict[Port, list[str]]) -> str | None:
    """Gives the name of the loop that now stands for the frame of these nodes."""
    members = [nodes[name] for name in names]
    conditions = [node for node in members if node.op == "LoopCond" and len(node.inputs) == 1]
    variables = {Port(node.name): ends for node in members if (ends := _ends(nodes, node))}
    if len(conditions) != 1 or not variables:
        return None
    condition, places = Port(conditions[0].name), {port: place for place, port in enumerate(variables)}
    name, step = (reserve(nodes, condition.node, label) for label in ("loop", "step"))
    for node in members:
        if node.op in (*_ENTERS, *_NEXTS, "LoopCond"):
            nodes[node.name] = node._replace(op="Identity")
        elif Port(node.name) in variables:
            nodes[node.name] = node._replace(op=STATE, inputs=())
        elif node.op in SWITCHES and node.inputs[1:] == (condition,):
            for end in exits[Port(node.name)] if node.inputs[0] in places else ():
                nodes[end] = nodes[end]._replace(op="Identity", inputs=(Port(name, places[node.inputs[0]]),))
    initial, following = zip(*variables.values(), strict=True)
    nodes[step] = Node(step, GROUP, following, frame=name)
    nodes[name] = Node(name, LOOP, initial, loop=Loop.of(condition, step, [port.node for port in variables]))
    return name
