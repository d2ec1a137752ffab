"""Inlining a GraphDef's functions. A node `n` inside the call `c` is named `c/n`."""

from collections.abc import Mapping
from typing import Any

from opkiln.dialects.importer import frames, invariants
from opkiln.dialects.importer.nodes import (
    GROUP,
    LOOP,
    MAX_NESTING,
    MAX_NODES,
    STATE,
    Loop,
    Node,
    Nodes,
    Port,
    definitions,
    output_runs,
    postorder,
    reserve,
)
from opkiln.errors import UnsupportedError, require

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_IFS = ("If", "StatelessIf")
_WHILES = ("While", "StatelessWhile")
_CASES = ("Case", "StatelessCase")
# The attributes that name what each calls.
_FUNCTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_CALLS, ("f",)),
    **dict.fromkeys(_IFS, ("else_branch", "then_branch")),
    **dict.fromkeys(_WHILES, ("cond", "body")),
}


def flatten(graph: Any) -> Nodes:
    """The nodes of a GraphDef, with each call replaced by its function's body. A call that cannot be has a problem."""
    if len(graph.node) > MAX_NODES:
        raise UnsupportedError(f"has {len(graph.node)} nodes; the limit is {MAX_NODES}")
    nodes: Nodes = {}
    for proto in graph.node:
        require(proto.name not in nodes, f"two nodes are named {proto.name!r}")
        nodes[proto.name] = Node.of(proto)
    library, room = _Library(graph.library.function), MAX_NODES - len(nodes)
    for node in list(nodes.values()):
        if callees := library.callees(node):
            size = sum(library.sizes.get(name, 0) for name, _ in callees)
            if size > room:
                nodes[node.name] = node._replace(problem=f"its function calls expand past {MAX_NODES} nodes, the limit")
            else:
                room -= size
                library.add(nodes, node)
    frames.replace_frames(nodes)
    invariants.stop_carrying(nodes)
    return nodes


def measure(called: Mapping[str, list[str]], own_sizes: Mapping[str, int]) -> tuple[dict[str, int], dict[str, str]]:
    """Each function's size with its calls inlined, and why some cannot be inlined.

    This comes before any inlining, so that a small file cannot ask for endless work.
    """
    sizes, depths, problems = dict[str, int](), dict[str, int](), dict[str, str]()
    for name in postorder(called, called.__getitem__):
        depth = 1 + max((depths.get(callee, 0) for callee in called[name]), default=0)
        if any(callee not in depths for callee in called[name]):
            problems[name] = f"function {name!r} is recursive"
        elif depth > MAX_NESTING:
            problems[name] = f"function {name!r} nests calls more than {MAX_NESTING} deep, the limit"
        size = min(own_sizes[name] + sum(sizes.get(callee, 0) for callee in called[name]), MAX_NODES + 1)
        sizes[name], depths[name] = (0, 0) if name in problems else (size, depth)
    return sizes, problems


class _Library:
    def __init__(self, functions: Any) -> None:
        self._functions = {function.signature.name: function for function in functions}
        self._bodies = {name: self._body(function) for name, function in self._functions.items()}
        called = {
            name: [callee for node in body for callee, _ in self.callees(node) if callee in self._functions]
            for name, (body, _) in self._bodies.items()
        }
        weights = {
            name: sum(1 + (len(node.inputs) + len(node.controls) + len(node.attrs)) // 16 for node in (*body, results))
            for name, (body, results) in self._bodies.items()
        }
        self.sizes, self._problems = measure(called, weights)

    def callees(self, node: Node) -> list[tuple[str, Mapping[str, Any]]]:
        """The functions that a node calls, each with values for its attributes. An If's `else` comes first."""
        if node.op in self._functions:
            return [(node.op, node.attrs)]
        if node.op in _CASES and "branches" in node.attrs:
            functions = node.attrs["branches"].list.func
        else:
            keys = _FUNCTIONS.get(node.op, ())
            functions = [node.attrs[key].func for key in keys] if all(key in node.attrs for key in keys) else []
        return [(function.name, function.attr) for function in functions]

    def add(self, nodes: Nodes, node: Node, inlining: bool = True) -> None:
        """Put a node among `nodes`, along with the bodies of what it calls."""
        callees = self.callees(node)
        if not callees or not inlining:
            nodes[node.name] = node
        elif node.op in self._functions or node.op in _CALLS:
            nodes[node.name] = self._inline(nodes, node, *callees[0])
        elif node.op in _WHILES:
            self._add_loop(nodes, node, callees)
        else:
            labels = ("else", "then") if node.op in _IFS else [f"branch{i}" for i in range(len(callees))]
            branches = [reserve(nodes, node.name, label) for label in labels]
            for name, callee in zip(branches, callees, strict=True):
                nodes[name] = self._inline(nodes, Node(name, node.op, node.inputs[1:], frame=node.frame), *callee)
            choice = node._replace(inputs=node.inputs[:1], branches=tuple(branches))
            nodes[node.name] = choice if node.inputs else node._replace(problem=f"{node.op} needs a condition")

    def _add_loop(self, nodes: Nodes, node: Node, callees: list[tuple[str, Mapping[str, Any]]]) -> None:
        states = [reserve(nodes, node.name, f"variable{k}") for k in range(len(node.inputs))]
        nodes.update({name: Node(name, STATE, frame=node.name) for name in states})
        parts = [reserve(nodes, node.name, label) for label in ("cond", "body")]
        for name, callee in zip(parts, callees, strict=True):
            nodes[name] = self._inline(nodes, Node(name, node.op, tuple(map(Port, states)), frame=node.name), *callee)
        condition, step = (nodes[name] for name in parts)
        problem = condition.problem or step.problem
        if not problem and (counts := (len(condition.inputs), len(step.inputs))) != (1, len(states)):
            problem = f"its condition and body must give 1 and {len(states)} results, got {counts[0]} and {counts[1]}"
        loop = None if problem else Loop.of(Port(condition.name), step.name, states)
        nodes[node.name] = node._replace(op=LOOP, loop=loop, problem=problem)

    def _inline(self, nodes: Nodes, call: Node, function: str, attrs: Mapping[str, Any]) -> Node:
        if function not in self._functions:
            return call._replace(problem=f"calls function {function!r}, which is not in the file")
        if function in self._problems:
            return call._replace(problem=self._problems[function])
        parameters = [arg.name for arg in self._functions[function].signature.input_arg]
        if len(parameters) != len(call.inputs):
            return call._replace(problem=f"{function!r} takes {len(parameters)} inputs, got {len(call.inputs)}")
        body, results = self._bodies[function]
        arguments = dict(zip(parameters, call.inputs, strict=True))
        names = {node.name: reserve(nodes, call.name, node.name) for node in body}

        def placed(node: Node, name: str) -> Node:
            if strays := [port.node for port in node.inputs if port.node not in names and port.node not in arguments]:
                problem = f"reads {strays[0]!r}, which is not in function {function!r}"
                return Node(name, node.op, problem=problem, frame=call.frame)
            inputs = tuple(arguments.get(port.node) or Port(names[port.node], port.output) for port in node.inputs)
            controls = tuple(names[control] for control in node.controls if control in names)
            values = {key: attrs.get(v.placeholder, v) if v.placeholder else v for key, v in node.attrs.items()}
            return Node(name, node.op, inputs, controls, values, frame=call.frame)

        for node in body:
            # A function named by a placeholder attribute was not measured.
            inner = placed(node, names[node.name])
            self.add(nodes, inner, [name for name, _ in self.callees(inner)] == [n for n, _ in self.callees(node)])
        group = placed(results, call.name)
        shapes = {key: value for key, value in call.attrs.items() if key == "_output_shapes"}
        return group._replace(controls=group.controls + call.controls, attrs=shapes)

    def _body(self, function: Any) -> tuple[list[Node], Node]:
        """A function's nodes, and a GROUP of its results. In a function, a tensor is `node:output_name:index`."""
        protos = {proto.name: proto for proto in function.node_def}

        def port(name: str) -> Port:
            listed = Port.parse(name)
            node, _, output = listed.node.rpartition(":")
            if node not in protos:
                return listed
            op = protos[node].op
            definition = self._functions[op].signature if op in self._functions else definitions().get(op)
            first = 0
            for run, _, count in output_runs(definition, protos[node].attr) if definition else ():
                if run == output:
                    return Port(node, first + listed.output)
                first += count
            # Only an op that nobody knows can have outputs of any name.
            return Port(node, listed.output) if not first else Port(name)

        body = [
            Node.of(proto)._replace(inputs=tuple(port(name) for name in proto.input if not name.startswith("^")))
            for proto in protos.values()
        ]
        results = tuple(port(function.ret.get(arg.name, "")) for arg in function.signature.output_arg)
        return body, Node("", GROUP, results, tuple(sorted(function.control_ret.values())))
