"""All that a model file holds, and what it says about its tensors."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from opkiln.dialects.importer import branches, calls, graphdef, training
from opkiln.dialects.importer.checkpoints import FREEZING, Checkpoint
from opkiln.dialects.importer.nodes import (
    CONSTANTS,
    GROUP,
    PLACEHOLDERS,
    STATE,
    SWITCHES,
    Node,
    Port,
    definitions,
    output_runs,
    postorder,
)
from opkiln.errors import InvalidTypeError, InvalidValueError, suggestion
from opkiln.signature import Array, DType, Shape

DEFAULT_SIGNATURE = "serving_default"
# Up to this version, TensorFlow wrote an unknown shape as it wrote a scalar's.
_LAST_VAGUE_PRODUCER = 21


class Signature(NamedTuple):
    """Tensors under the names by which a model is served."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]

    @classmethod
    def of(cls, proto: Any) -> "Signature":
        """The file keeps no order, so the names are sorted, with output_2 before output_10."""

        def in_order(tensors: Any) -> dict[str, Port]:
            names = sorted(tensors, key=lambda name: (re.sub(r"\d+", lambda run: run[0].zfill(9), name), name))
            return {name: Port.parse(tensors[name].name) for name in names}

        return cls(in_order(proto.inputs), in_order(proto.outputs))


class Model:
    def __init__(
        self,
        kind: str,
        graph: Any,
        signatures: dict[str, Signature] | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.kind, self.signatures, self._checkpoint = kind, signatures or {}, checkpoint
        self.nodes = calls.flatten(graph)
        branches.replace_merges(self.nodes)
        # Those that the file lists itself, outside any function.
        self._listed = [node.name for node in graph.node]
        self.has_vague_shapes = graph.versions.producer <= _LAST_VAGUE_PRODUCER

    def signature(self, name: str | None, required: bool = True) -> Signature:
        """The one of that name, or the default. A file that lists none has an empty one."""
        if name is None and (DEFAULT_SIGNATURE in self.signatures or len(self.signatures) == 1):
            return self.signatures.get(DEFAULT_SIGNATURE) or next(iter(self.signatures.values()))
        if name in self.signatures:
            return self.signatures[name]
        if name is None and not (required and (self.signatures or self.kind == "SavedModel")):
            return Signature({}, {})
        if not self.signatures:
            advice = "; pass signatures= to tf.saved_model.save, or name its outputs" * (self.kind == "SavedModel")
            raise InvalidValueError(f"this {self.kind} has no signatures{advice}")
        problem = "no default signature" if name is None else f"no signature {name!r}"
        raise InvalidValueError(
            f"this {self.kind} has {problem}; choose one of {', '.join(self.signatures)} with --signature or signature="
        )

    def find(self, name: Any, aliases: dict[str, Port]) -> tuple[str, Port]:
        """A tensor, by its name in the graph or among `aliases`, and that name without any `:0`."""
        if not isinstance(name, str):
            raise InvalidTypeError(f"a tensor's name must be a string, got {name!r}")
        port = Port.parse(name)
        for alias in (name, str(port)):
            if alias in aliases:
                if aliases[alias].node not in self.nodes:
                    raise InvalidValueError(f"the signature's {alias!r} is not a dense tensor of the graph")
                return alias, aliases[alias]
        if port.node not in self.nodes:
            named = f"; its signature has {', '.join(aliases)}" if aliases else ""
            hint = suggestion(port.node, [*aliases, *self.nodes])
            raise InvalidValueError(f"the graph has no node {port.node!r}{hint}{named}")
        return str(port), port

    def placeholders(self, ops: Sequence[str] = PLACEHOLDERS) -> list[str]:
        return [name for name in self._listed if self.nodes[name].op in ops]

    @property
    def is_trained(self) -> bool:
        """Whether the graph holds an optimiser and a saver, as that of a training checkpoint does."""
        return training.is_trained(self.nodes)

    def likely_outputs(self) -> list[str]:
        """The results that the file computes and then does not use. For a training graph, guesses, the best first."""
        if self.is_trained:
            return training.ranked_outputs(self.nodes, self._listed)
        nodes = self.nodes.values()
        used = {port.node for node in nodes for port in node.inputs} | {name for n in nodes for name in n.controls}
        found: list[Port] = []
        for node in (self.nodes[name] for name in self._listed if name not in used):
            source = self.nodes.get(node.inputs[0].node) if node.inputs else None
            is_pivot = node.op in SWITCHES or (node.op == "Identity" and source and source.op in SWITCHES)
            is_effect = node.op in definitions() and not definitions()[node.op].output_arg
            if node.inputs and not is_pivot and not is_effect:
                group = self.nodes[node.branches[0]] if node.branches else node
                found += [Port(node.name, i) for i in range(len(group.inputs) if group.op == GROUP else 1)]
        if training.is_checkpointed(self.nodes):
            fed = set(training.fed(self.nodes, [port.node for port in found]))
            found = [port for port in found if port.node in fed]
        return list(map(str, found))

    def shape(self, port: Port) -> Shape | None:
        """What the file says of a tensor's shape, if anything."""
        node = self.nodes[port.node]
        if node.op in (*PLACEHOLDERS, "PlaceholderWithDefault") and "shape" in node.attrs:
            return graphdef.shape(node.attrs["shape"].shape)
        shapes = node.attrs["_output_shapes"].list.shape if "_output_shapes" in node.attrs else []
        return graphdef.shape(shapes[port.output]) if port.output < len(shapes) else None

    def dtype(self, port: Port) -> DType | None:
        """A tensor's dtype, unless its op is not TensorFlow's own or its node leaves that out."""
        return graphdef.dtype(code) if (code := self.data_type(port)) else None

    def holds_numbers(self, port: Port) -> bool:
        """Whether a tensor could be a module's argument, as a string or a resource cannot."""
        try:
            self.dtype(port)
        except InvalidTypeError:
            return False
        return True

    def data_type(self, port: Port) -> int:
        """The same as TensorFlow's number for it, or else 0."""

        def passed_on(port: Port) -> tuple[Port, ...]:
            node = self.nodes.get(port.node)
            passes = node and (node.forwards or node.branches) and not self._own_type(port)
            return node.sources(port.output)[-1:] if node and passes else ()

        return self._own_type(postorder([port], passed_on)[0])

    def _own_type(self, port: Port) -> int:
        node, index = self.nodes.get(port.node), port.output
        if node is None or node.op not in definitions():
            return 0
        if node.op in CONSTANTS and "value" in node.attrs:
            return int(node.attrs["value"].tensor.dtype)
        for _, code, count in output_runs(definitions()[node.op], node.attrs):
            if (index := index - count) < 0:
                return code
        return 0

    def variables(self, names: Sequence[str]) -> dict[str, Array]:
        if names and self._checkpoint is None:
            raise InvalidValueError(
                f"the graph is not frozen: node {names[0]!r} is a variable, whose value is in a checkpoint; {FREEZING}"
            )
        return self._checkpoint.values(self.nodes, names) if self._checkpoint and names else {}

    def op_counts(self, nodes: Iterable[Node]) -> Counter[str]:
        return Counter(node.op for node in nodes if node.op != STATE)
