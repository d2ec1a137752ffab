"""The part of a model that lies between some inputs and outputs, and tracing it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from opkiln.dialects.importer import invariants
from opkiln.dialects.importer.emitting import ASSERTS
from opkiln.dialects.importer.emitting import Observer as Observer
from opkiln.dialects.importer.emitting import is_supported as is_supported
from opkiln.dialects.importer.evaluation import Evaluation, Plan, branch_taken
from opkiln.dialects.importer.model import Model
from opkiln.dialects.importer.nodes import (
    CONSTANTS,
    PLACEHOLDERS,
    VARIABLES,
    Node,
    Nodes,
    Port,
    ancestors,
    origins,
    postorder,
)
from opkiln.dialects.stablehlo import program
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.errors import InvalidValueError, UnsupportedError
from opkiln.signature import Array

_WRITING = ("Assign", "Apply", "Scatter", "SparseApply", "StridedSliceAssign", "CountUpTo", "Rng", "Stateful")
# These need oneDNN only where that attribute is qint8.
_ONEDNN_IF_SIGNED = {"QuantizedConv2D": "Tfilter", "QuantizedAvgPool": "T"}
_QINT8 = 11


def _needs_onednn(node: Node) -> bool:
    signed = _ONEDNN_IF_SIGNED.get(node.op)
    if signed and signed in node.attrs and node.attrs[signed].type == _QINT8:
        return True
    return node.op in OPS and OPS[node.op].needs_onednn


def walk(nodes: Nodes, outputs: Iterable[Port], given: Collection[Port], branches: bool = True) -> list[Port]:
    """The tensors that `outputs` are made from, back to those `given`, each after its own sources."""

    def sources(port: Port) -> Sequence[Port]:
        if port in given:
            return ()
        node = nodes[port.node]
        found = node.sources(port.output)
        for source in found:
            if source.node not in nodes:
                raise InvalidValueError(f"node {node.name!r} reads {source.node!r}, which is not in the graph")
        return found[:1] if node.branches and not branches else found

    return postorder(outputs, sources)


class Subgraph:
    """What is needed for `outputs`, once the conditionals that are settled already have lost their dead sides."""

    def __init__(
        self, model: Model, inputs: Collection[Port], outputs: Sequence[Port], fixed: Mapping[Port, Array]
    ) -> None:
        self._nodes, self._outputs, self._given = dict(model.nodes), outputs, {*inputs, *fixed}
        # Judged on the whole file, so that a tensor has the same value wherever the graph is cut.
        self.onednn = any(map(_needs_onednn, model.nodes.values()))
        self._origin = origins(model.nodes)
        self.ports = walk(self._nodes, outputs, self._given)
        self._prune_loops()
        variables = model.variables([node.name for node in self._computed(self.ports) if node.op in VARIABLES])
        self._known = {Port(name): array for name, array in variables.items()} | dict(fixed)
        self._settle_choices()
        self._refuse_unsupported()
        self._refuse_cycles()
        self._refuse_writes()

    def _computed(self, ports: Iterable[Port]) -> list[Node]:
        return [self._nodes[name] for name in dict.fromkeys(port.node for port in ports if port not in self._given)]

    def _prune_loops(self) -> None:
        if any(node.loop for node in self._nodes.values()):
            asserts = [Port(node.name) for node in self._ancestors(is_supported) if node.op in ASSERTS]
            invariants.drop_unused(self._nodes, self._outputs, asserts, self._given, is_supported)
            self.ports = walk(self._nodes, self._outputs, self._given)

    def _settle_choices(self) -> None:
        choices = [node for node in self._computed(self.ports) if node.branches]
        if not choices:
            return

        def settle() -> int:
            values = Evaluation(self._plan(), {}, None).constants([node.inputs[0] for node in choices])
            for node, selector in zip(choices, values, strict=True):
                if isinstance(selector, Tensor) and (taken := branch_taken(node, selector)) is not None:
                    group = self._nodes[node.branches[taken]]
                    self._nodes[node.name] = group._replace(name=node.name, controls=group.controls + node.controls)
            return 0

        program.trace(settle, [])
        self.ports = walk(self._nodes, self._outputs, self._given)
        self._prune_loops()

    def _refuse_unsupported(self) -> None:
        """Those in a branch wait for the trace, where shapes may yet rule it out."""
        nodes = self._computed(walk(self._nodes, self._outputs, self._given, branches=False))
        for node in nodes:
            if node.problem:
                raise UnsupportedError(f"node {node.name!r}: {node.problem}")
        if missing := [node for node in nodes if not is_supported(node)]:
            example = {node.op: node.name for node in reversed(missing)}
            counts = sorted(Counter(node.op for node in missing).items())
            lines = [f"\n  {op}: {count} node{'s' * (count > 1)}, such as {example[op]!r}" for op, count in counts]
            raise UnsupportedError(
                f"the graph uses ops that opkiln does not support:{''.join(lines)}\n"
                "To leave such a node out, name a tensor after it as an input, or one before it as an output."
            )

    def _refuse_cycles(self) -> None:
        done = set(self._given)
        for port in self.ports:
            if port not in done and (later := set(self._nodes[port.node].sources(port.output)) - done):
                raise InvalidValueError(f"the graph has a cycle through {port.node!r} and {min(later).node!r}")
            done.add(port)

    def _refuse_writes(self) -> None:
        """A variable is a constant here, so a graph that changes one would be right at the first call at most."""
        # Freezing leaves a constant or a placeholder in a variable's place, and may leave the nodes that write to it.
        read = {node.name for node in self._computed(self.ports) if node.op in (*VARIABLES, *CONSTANTS, *PLACEHOLDERS)}
        for node in self._ancestors():
            writes = node.op.removeprefix("Resource").startswith(_WRITING) and not is_supported(node)
            targets = node.inputs[:1] if writes and not node.problem else ()
            for variable in read.intersection(self._origin(port).node for port in targets):
                raise UnsupportedError(
                    f"node {node.name!r} changes variable {variable!r}, but a module keeps no state; "
                    "export a function that takes the old value as an input and returns the new one"
                )

    def _ancestors(self, keeps: Callable[[Node], bool] = lambda node: True) -> list[Node]:
        """The nodes that TensorFlow would run, control inputs included, back to those that are fed or not kept."""
        fed = {port.node for port in self._given} - {node.name for node in self._computed(self.ports)}
        nodes = {name: node for name, node in self._nodes.items() if name not in fed and keeps(node)}
        return ancestors(nodes, [port.node for port in self._outputs])

    def trace(self, inputs: Mapping[Port, Tensor], observe: Observer | None) -> list[Tensor]:
        evaluation = Evaluation(self._plan(), inputs, observe)
        results = evaluation.tensors(self._outputs)
        evaluation.add_checks(self._outputs)
        return results

    def _plan(self) -> Plan:
        runnable = {node.name: node for node in self._ancestors(is_supported)}
        return Plan(self._nodes, runnable, self._given, self._known, self._origin, self.onednn)
