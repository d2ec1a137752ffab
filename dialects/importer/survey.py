"""Which nodes a compile needs, and which of their ops stop it."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from opkiln.dialects.importer import subgraph
from opkiln.dialects.importer.graph import Graph, Inputs
from opkiln.dialects.importer.model import Model
from opkiln.dialects.importer.nodes import PLACEHOLDERS, Node, Port, postorder
from opkiln.dialects.importer.training import OF_SHAPES
from opkiln.dialects.stablehlo.sizes import OpenSizeError
from opkiln.dialects.tensorflow.declare import KnownValues
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.errors import Error, UnsupportedError


class _LenientSubgraph(subgraph.Subgraph):
    def _refuse_unsupported(self) -> None:
        """They are what a survey is to list."""

    def _refuse_cycles(self) -> None:
        """A loop that is unsupported has them."""


class _LenientGraph(Graph):
    _subgraph_type = _LenientSubgraph


def needed(model: Model, inputs: Inputs, outputs: Sequence[str], signature: str | None) -> list[Node]:
    """For a cut that does not compile. Where even its conditionals cannot be settled, all of their branches count."""
    with suppress(Error):
        return _LenientGraph(model, inputs, outputs, signature).nodes
    served = model.signature(signature, required=False)
    ends = [model.find(name, served.outputs)[1] for name in outputs or served.outputs]
    ends = ends or [x for each in model.signatures.values() for x in each.outputs.values() if x.node in model.nodes]
    # The nodes that save, restore and train would only be noise.
    ends = ends or [Port.parse(name) for name in model.likely_outputs()[: 1 if model.is_trained else None]]
    fed = {*served.inputs.values(), *(model.find(name, served.inputs)[1] for name in inputs or ())}
    names = dict.fromkeys(port.node for port in subgraph.walk(model.nodes, ends, fed)) if ends else model.nodes
    return [model.nodes[name] for name in names]


def unsupported(nodes: Sequence[Node], fed: Collection[Port], fixed: Collection[Port], error: Error) -> list[str]:
    """The ops that opkiln lacks, or lacks in the form that they have here. `error` is what stopped the compile."""
    is_refusal = isinstance(error, UnsupportedError) or "known at compile time" in str(error)
    culprits = set(error.culprits) if is_refusal and not isinstance(error, OpenSizeError) else set()
    by_name = {node.name: node for node in nodes}

    def values_behind(port: Port) -> Sequence[Port]:
        node = by_name.get(port.node)
        return node.sources(port.output) if node and port not in fed and node.op not in OF_SHAPES else ()

    def is_data(port: Port) -> bool:
        return port not in fixed and port.node in by_name and (port in fed or by_name[port.node].op in PLACEHOLDERS)

    def stops(node: Node) -> bool:
        if not subgraph.is_supported(node) or f"node {node.name!r}" in culprits:
            return True
        # The compile may have stopped before it came to this node.
        return _only_folds(node.op) and any(map(is_data, postorder(node.inputs, values_behind)))

    return sorted({node.op for node in nodes if Port(node.name) not in fed and stops(node)})


def _only_folds(op: str) -> bool:
    roles = [parameter.role for parameter in OPS[op].parameters.values() if parameter.is_input] if op in OPS else []
    return bool(roles) and all(isinstance(role, KnownValues) for role in roles)
