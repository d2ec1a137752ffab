"""Which nodes a compile needs, and which of their ops stop it."""

from collections.abc import Sequence
from contextlib import suppress

from opkiln.dialects.importer import subgraph
from opkiln.dialects.importer.graph import Graph, Inputs
from opkiln.dialects.importer.model import Model
from opkiln.dialects.importer.nodes import Node, Port
from opkiln.dialects.stablehlo.sizes import OpenSizeError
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


def unsupported(nodes: Sequence[Node], fed: Sequence[Port], error: Error) -> list[str]:
    """The ops that opkiln lacks, and the one that `error` refused in the form that it has here."""
    is_refusal = isinstance(error, UnsupportedError) or "known at compile time" in str(error)
    culprits = set(error.culprits) if is_refusal and not isinstance(error, OpenSizeError) else set()
    computed = (node for node in nodes if Port(node.name) not in fed)
    return sorted({x.op for x in computed if not subgraph.is_supported(x) or f"node {x.name!r}" in culprits})
