"""Finding the variables that a loop need not carry: those that it never changes, and those that nothing needs."""

from collections.abc import Callable, Collection, Iterable, Sequence

from opkiln.dialects.importer.nodes import PLACEHOLDERS, Node, Nodes, Port, ancestors, origins, postorder


def stop_carrying(nodes: Nodes) -> None:
    """The body then reads such a value from outside, where it may be a constant, a size or a variable's handle."""
    order = ancestors(nodes, [name for name, node in nodes.items() if node.loop])
    # An inner loop comes before the one around it.
    for node in order:
        if (loop := node.loop) is None:
            continue
        origin = origins(nodes)
        same = {k: name for k, name in loop.states.items() if origin(Port(loop.step, k)) == Port(name)}
        for k, name in same.items():
            nodes[name] = nodes[name]._replace(op="Identity", inputs=(node.inputs[k],))
        states = {k: name for k, name in loop.states.items() if k not in same}
        nodes[node.name] = node._replace(loop=loop._replace(states=states, unchanged=frozenset(same)))


def drop_unused(
    nodes: Nodes,
    outputs: Iterable[Port],
    asserts: Iterable[Port],
    given: Collection[Port],
    is_supported: Callable[[Node], bool],
) -> None:
    """Such as the lists that a SavedModel fills for its gradients. An assert counts if it can be computed."""
    loops = {name: node.loop for name, node in nodes.items() if node.loop}
    ends = {Port(state): Port(name, k) for name, loop in loops.items() for k, state in loop.states.items()}
    needed: set[Port] = set()

    def sources(port: Port) -> Sequence[Port]:
        node = nodes.get(port.node)
        if node is None or port in given or port in needed:
            return ()
        if port in ends:
            return (ends[port],)
        if node.loop and port.output in node.loop.states:
            return node.inputs[port.output], node.loop.condition, Port(node.loop.step, port.output)
        return node.inputs[:1] if node.op == "Assert" else node.sources(port.output)

    def can_compute(port: Port) -> bool:
        node = nodes.get(port.node)
        return port in given or port in needed or bool(node and is_supported(node) and node.op not in PLACEHOLDERS)

    needed.update(postorder(outputs, sources))
    for port in asserts:
        frame = nodes[port.node].frame
        if all(
            map(can_compute, more := postorder([port, *([loops[frame].condition] if frame in loops else [])], sources))
        ):
            needed.update(more)
    for name, loop in loops.items():
        states = {k: state for k, state in loop.states.items() if Port(name, k) in needed}
        nodes[name] = nodes[name]._replace(loop=loop._replace(states=states))
