"""Nodes, the tensors between them, and walking from one to another."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

from opkiln.dialects.tensorflow import protos

# Once function calls are inlined.
MAX_NODES = 1_000_000
# Of calls inside calls, and of conditionals inside conditionals.
MAX_NESTING = 100

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
CONSTANTS = ("Const", "HostConst")
VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
SWITCHES = ("Switch", "RefSwitch")
MERGES = ("Merge", "RefMerge")
# These give their first input. A variable's handle stands for its value.
FORWARDING = ("Identity", "RefIdentity", "PlaceholderWithDefault", "ReadVariableOp", *SWITCHES)
# What an inlined call leaves behind: output k is input k.
GROUP = "IdentityN"
# A loop of any kind, and the value that one of its variables has as a step begins.
LOOP, STATE = "While", "LoopVariable"

_Item = TypeVar("_Item", bound=Hashable)


class Port(NamedTuple):
    """One output of a node."""

    node: str
    output: int = 0

    @classmethod
    def parse(cls, name: str) -> "Port":
        node, _, index = name.rpartition(":")
        return cls(node, int(index)) if node and index.isdecimal() and len(index) < 10 else cls(name)

    def __str__(self) -> str:
        return f"{self.node}:{self.output}" if self.output else self.node


class Loop(NamedTuple):
    """Variable k starts as input k of the loop's node, and ends as its output k."""

    condition: Port
    # A GROUP of the values after a step.
    step: str
    # By its number, the STATE node of each variable that has to be carried from step to step.
    states: Mapping[int, str]
    unchanged: frozenset[int] = frozenset()

    @classmethod
    def of(cls, condition: Port, step: str, states: Sequence[str]) -> "Loop":
        return cls(condition, step, dict(enumerate(states)))


class Node(NamedTuple):
    name: str
    op: str
    inputs: tuple[Port, ...] = ()
    # The nodes that TensorFlow would run first. They carry no values.
    controls: tuple[str, ...] = ()
    # AttrValue messages.
    attrs: Mapping[str, Any] = {}
    # Why it cannot be computed. That matters only if something needs it.
    problem: str = ""
    # A conditional of any kind has a GROUP for each branch, and a selector for its only input. It gives the outputs
    # of the branch whose number the selector is, or else those of the last.
    branches: tuple[str, ...] = ()
    loop: Loop | None = None
    # The innermost loop that it is in.
    frame: str = ""

    @classmethod
    def of(cls, proto: Any) -> "Node":
        inputs = tuple(Port.parse(name) for name in proto.input if not name.startswith("^"))
        controls = tuple(name[1:] for name in proto.input if name.startswith("^"))
        return cls(proto.name, proto.op, inputs, controls, dict(proto.attr))

    @property
    def forwards(self) -> bool:
        return self.op in FORWARDING or self.op == GROUP

    @property
    def before(self) -> list[str]:
        """The nodes that TensorFlow would run before it, or as a part of it."""
        inside = (self.loop.condition.node, self.loop.step) if self.loop else ()
        return [*(port.node for port in self.inputs), *self.controls, *self.branches, *inside]

    def passes_on(self, output: int) -> bool:
        return self.forwards or (self.loop is not None and output in self.loop.unchanged)

    def sources(self, output: int) -> tuple[Port, ...]:
        """The tensors that one output is made from."""
        if self.branches:
            return (*self.inputs, *(Port(branch, output) for branch in self.branches))
        if loop := self.loop:
            if output in loop.unchanged:
                return (self.inputs[output],)
            return (*(self.inputs[k] for k in loop.states), loop.condition, *(Port(loop.step, k) for k in loop.states))
        if self.op == GROUP:
            return self.inputs[output : output + 1]
        if self.op in FORWARDING:
            return self.inputs[:1] if output <= (self.op in SWITCHES) else ()
        return self.inputs


Nodes = dict[str, Node]


def postorder(roots: Iterable[_Item], sources: Callable[[_Item], Iterable[_Item]]) -> list[_Item]:
    """All that `roots` are made from, each after its sources but where it closes a cycle. Takes any depth."""
    order, seen = [], set()
    path, pending = list[_Item](), [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(sources(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def ancestors(nodes: Nodes, roots: Iterable[str]) -> list[Node]:
    """The nodes that TensorFlow would run for `roots`, control inputs included, in an order that it could."""
    order = postorder(roots, lambda name: nodes[name].before if name in nodes else ())
    return [nodes[name] for name in order if name in nodes]


def origins(nodes: Nodes) -> Callable[[Port], Port]:
    """A function from a tensor to where it was computed, before nodes that only pass it on."""
    found: dict[Port, Port] = {}

    def passed_on(port: Port) -> tuple[Port, ...]:
        node = nodes.get(port.node)
        passes = node and node.passes_on(port.output) and node.op != "PlaceholderWithDefault" and port not in found
        return node.sources(port.output) if node and passes else ()

    def origin(port: Port) -> Port:
        chain = postorder([port], passed_on)
        found.update(dict.fromkeys(chain, found.get(chain[0], chain[0])))
        return found[port]

    return origin


def reserve(nodes: Nodes, scope: str, name: str) -> str:
    """Take a name for a node that the file does not list: `scope/name`, unless that is taken or absurdly long."""
    name = f"{scope[-500:]}/{name[-500:]}"
    while name in nodes:
        name += f"_{len(nodes)}"
    nodes[name] = Node(name, "NoOp")
    return name


@cache
def definitions() -> dict[str, Any]:
    """An OpDef, with outputs only, for each op of TensorFlow's. `scripts/record_op_outputs.py` writes them."""
    content = files("opkiln.dialects.importer").joinpath("op_outputs.binpb").read_bytes()
    return {op.name: op for op in protos.OpList.FromString(content).op}


def output_runs(definition: Any, attrs: Mapping[str, Any]) -> Iterator[tuple[str, int, int]]:
    """A node's outputs in order, as runs: their name, their DataType (0 if the node omits it) and how many."""
    attrs = {attr.name: attr.default_value for attr in definition.attr} | dict(attrs)
    absent = protos.AttrValue()
    for arg in definition.output_arg:
        if arg.type_list_attr:
            yield from ((arg.name, code, 1) for code in attrs.get(arg.type_list_attr, absent).list.type)
        else:
            count = max(0, attrs.get(arg.number_attr, absent).i) if arg.number_attr else 1
            yield arg.name, arg.type or attrs.get(arg.type_attr, absent).type, count
