"""A frozen graph, cut between chosen inputs and outputs, as a function that can be traced."""

import graphlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opkiln.dialects import graphdef, hlo, program
from opkiln.dialects.declare import suggestion
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops import OPS
from opkiln.errors import InvalidTypeError, InvalidValueError, UnsupportedError, blame, require
from opkiln.signature import DType, Shape, TensorSpec, as_dtype, format_shape, is_typed

_CONSTANTS = ("Const", "HostConst")
_PLACEHOLDER = "Placeholder"


class Port(NamedTuple):
    """One output of a node."""

    node: str
    output: int

    @classmethod
    def parse(cls, name: str) -> "Port":
        node, _, index = name.rpartition(":")
        return cls(node, int(index)) if node and index.isdecimal() and len(index) < 10 else cls(name, 0)

    def __str__(self) -> str:
        return f"{self.node}:{self.output}" if self.output else self.node


def _sources(node: Any) -> list[Port]:
    # Control inputs only order side effects, and a frozen graph has none.
    return [Port.parse(name) for name in node.input if not name.startswith("^")]


def is_supported(op: str) -> bool:
    return op in OPS or op in _CONSTANTS or op == _PLACEHOLDER


class Model:
    """All the nodes of a GraphDef file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.nodes: dict[str, Any] = {}
        for node in graphdef.read(path).node:
            require(node.name not in self.nodes, f"{path}: two nodes are named {node.name!r}")
            self.nodes[node.name] = node

    def port(self, name: Any) -> Port:
        if not isinstance(name, str):
            raise InvalidTypeError(f"a tensor's name must be a string, got {name!r}")
        port = Port.parse(name)
        if port.node not in self.nodes:
            raise InvalidValueError(f"the graph has no node {port.node!r}{suggestion(port.node, self.nodes)}")
        return port

    def placeholders(self) -> list[str]:
        return [name for name, node in self.nodes.items() if node.op == _PLACEHOLDER]

    def usual_shapes(self, batch: int) -> dict[str, Shape]:
        """A shape for each placeholder that leaves only its batch open."""
        attrs = {name: self.nodes[name].attr for name in self.placeholders()}
        shapes = {name: graphdef.shape(attr["shape"].shape) for name, attr in attrs.items() if "shape" in attr}
        return {name: (batch, *s[1:]) for name, s in shapes.items() if s and s[0] is None and None not in s[1:]}

    def likely_outputs(self) -> list[str]:
        """The nodes that compute something which no other node uses."""
        used = {Port.parse(name.lstrip("^")).node for node in self.nodes.values() for name in node.input}
        return [name for name, node in self.nodes.items() if name not in used and _sources(node)]

    def declared(self, port: Port) -> tuple[Shape | None, DType | None]:
        """What the graph itself says of a tensor's shape and dtype."""
        node = self.nodes[port.node]
        attrs = node.attr
        shape = graphdef.shape(attrs["shape"].shape) if node.op == _PLACEHOLDER and "shape" in attrs else None
        is_range = port.output and node.op.startswith("Quantize")
        if is_range or (node.op == "Dequantize" and "dtype" not in attrs):
            return shape, as_dtype("float32")
        names = [name for name in ("out_type", "Toutput", "dtype", "T") if name in attrs]
        return shape, graphdef.dtype(attrs[names[0]].type) if names else None

    def cut(self, inputs: Iterable[Port], outputs: Iterable[Port]) -> list[Any]:
        """The nodes that lie between inputs and outputs, each after those that it reads."""
        fed, needs = set(inputs), dict[str, list[str]]()
        pending = [port.node for port in outputs if port not in fed]
        while pending:
            if (name := pending.pop()) not in needs:
                needs[name] = [port.node for port in _sources(self.nodes[name]) if port not in fed]
                for source in needs[name]:
                    require(source in self.nodes, f"node {name!r} reads {source!r}, which is not in the graph")
                pending += needs[name]
        _require_supported([node for name, node in self.nodes.items() if name in needs])
        try:
            return [self.nodes[name] for name in graphlib.TopologicalSorter(needs).static_order()]
        except graphlib.CycleError as error:
            raise InvalidValueError(f"the graph has a cycle: {' -> '.join(error.args[1][:8])}") from None


def _require_supported(nodes: Sequence[Any]) -> None:
    missing = [node for node in nodes if not is_supported(node.op)]
    if missing:
        example = {node.op: node.name for node in reversed(missing)}
        counts = sorted(Counter(node.op for node in missing).items())
        lines = [f"\n  {op}: {count} node{'s' * (count > 1)}, such as {example[op]!r}" for op, count in counts]
        raise UnsupportedError("the graph uses ops that opkiln does not support:" + "".join(lines))


class Graph:
    """What `import_graph` gives. Compile it, or call it inside a function that is being compiled."""

    def __init__(
        self, model: Model, inputs: Mapping[str, Any] | Sequence[str] | None, outputs: Sequence[str] | None
    ) -> None:
        names = [outputs] if isinstance(outputs, str) else list(outputs or model.likely_outputs())
        require(names, "the graph computes nothing, so name its outputs")
        self._outputs = [model.port(name) for name in names]
        self.output_names = tuple(map(str, self._outputs))

        inputs = [inputs] if isinstance(inputs, str) else inputs or {}
        given = {model.port(name): inputs[name] if isinstance(inputs, Mapping) else None for name in inputs}
        require(len(given) == len(inputs), f"inputs {list(inputs)} name one tensor twice")
        self._nodes = model.cut(given, self._outputs)
        needed = {node.name for node in self._nodes}
        for name in model.placeholders():
            if name in needed:
                given.setdefault(Port(name, 0), None)
        self._inputs = list(given)
        self._model = model
        self.inputs = tuple(_input_spec(model, port, wish) for port, wish in given.items())
        # Judged on the whole file, so that a tensor has the same value wherever the graph is cut.
        self._onednn = any(node.op in OPS and OPS[node.op].needs_onednn for node in model.nodes.values())

    def specialised(self, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """`specs`, checked against the graph and named as its inputs. Without any, `inputs`."""
        if not specs:
            return list(self.inputs)
        require(len(specs) == len(self._inputs), f"the graph takes {len(self._inputs)} inputs, got {len(specs)}")
        return [_input_spec(self._model, port, spec) for port, spec in zip(self._inputs, specs, strict=True)]

    def __call__(self, *arguments: Tensor) -> Any:
        if not program.is_tracing() or not all(isinstance(x, Tensor) for x in arguments):
            raise InvalidTypeError("a graph runs once it is compiled: call opkiln.compile(graph) first")
        self.specialised([TensorSpec(x.shape, x.dtype) for x in arguments])
        values = dict(zip(self._inputs, arguments, strict=True))

        def value(port: Port) -> Tensor:
            require(port in values, f"node {port.node!r} has no output {port.output}")
            return values[port]

        for node in self._nodes:
            if node.op != _PLACEHOLDER:
                with blame(f"node {node.name!r}"), program.named(node.name):
                    results = self._emit(node, [value(port) for port in _sources(node)])
                for index, result in enumerate(results):
                    values.setdefault(Port(node.name, index), result)
        results = [value(port) for port in self._outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def _emit(self, node: Any, operands: list[Tensor]) -> list[Tensor]:
        if node.op in _CONSTANTS:
            require("value" in node.attr, "a constant needs a value")
            return [hlo.constant(graphdef.tensor(node.attr["value"].tensor))]
        op = OPS[node.op]
        arguments = {name: graphdef.attribute(node.attr[name]) for name in op.parameters if name in node.attr}
        return program.flatten(op.emit(arguments | op.name_inputs(operands), self._onednn))


def _input_spec(model: Model, port: Port, wish: Any) -> TensorSpec:
    """From a shape, a spec, an example array or None, and from what the graph declares."""
    with blame(f"input {str(port)!r}"):
        shape, dtype = model.declared(port)
        if wish is None:
            if shape is None or None in shape:
                sizes = tuple(size or 1 for size in shape or (1, 224, 224, 3))
                example = "x".join(map(str, sizes))
                raise InvalidValueError(
                    f"the graph leaves its shape {'unknown' if shape is None else format_shape(shape)}; give one, "
                    f"as in --input {port}={example} or inputs={{{str(port)!r}: {sizes}}}"
                )
            wish = shape
        spec = TensorSpec.of(wish) if is_typed(wish) else TensorSpec(wish, dtype or "float32")
        if dtype and spec.dtype != dtype:
            raise InvalidTypeError(f"the graph takes dtype {dtype}, got {spec.dtype}")
        # TensorFlow 1 wrote an empty shape both for a scalar and for an unknown one.
        if shape:
            fits = len(shape) == len(spec.shape) and all(
                want is None or size in (None, want) for want, size in zip(shape, spec.shape, strict=True)
            )
            require(fits, f"the graph takes shape {format_shape(shape)}, got {format_shape(spec.shape)}")
        return TensorSpec(spec.shape, spec.dtype, str(port))
