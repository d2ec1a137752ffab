"""A model, cut between chosen inputs and outputs, as a function that can be traced."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opkiln.dialects.importer.model import Model
from opkiln.dialects.importer.nodes import PLACEHOLDERS, Node, Port, ancestors
from opkiln.dialects.importer.subgraph import Observer, Subgraph
from opkiln.dialects.stablehlo import program
from opkiln.dialects.stablehlo.sizes import OpenSizeError
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import InvalidTypeError, InvalidValueError, blame, require
from opkiln.signature import Array, DType, Shape, TensorSpec, as_array, format_shape, is_typed

Inputs = Mapping[str, Any] | Sequence[str] | None


class Graph:
    """What `import_graph` gives. Compile it, or call it inside a function that is being compiled."""

    _subgraph_type = Subgraph

    def __init__(self, model: Model, inputs: Inputs, outputs: Sequence[str] | None, signature: str | None = None):
        self._model = model
        served = model.signature(signature, required=not outputs)
        if not (names := _names("outputs", outputs) or list(served.outputs)):
            names = model.likely_outputs()
            advice = f"name its outputs with --output or outputs=. The likeliest are, in order: {', '.join(names)}"
            require(not (names and model.is_trained), f"the graph also trains its model, so {advice}")
        require(names, "the graph computes nothing, so name its outputs")
        results = [model.find(name, served.outputs) for name in names]
        self.output_names = tuple(name for name, _ in results)

        # Each input's name and what is asked of it: first those that the caller names, then the signature's.
        wishes: dict[Port, tuple[str, Any]] = {}
        for given in _names("inputs", inputs):
            name, port = model.find(given, served.inputs)
            require(port not in wishes, f"inputs name the tensor {name!r} twice")
            wishes[port] = name, inputs[given] if isinstance(inputs, Mapping) else None
        fixed = {port: self._fixed(port, *wish) for port, wish in wishes.items() if type(wish[1]) in (bool, float)}
        # A sparse or ragged input is no tensor of the graph. If it is read, its parts are among the placeholders.
        unnamed = {port: name for name, port in served.inputs.items() if port.node in model.nodes}
        is_whole = not outputs and wishes.keys() <= unnamed.keys()

        self._subgraph = self._subgraph_type(model, [*wishes, *unnamed], [port for _, port in results], fixed)
        needed = set(self._subgraph.ports)
        for port, name in [*unnamed.items(), *((Port(name), name) for name in model.placeholders())]:
            if port in needed or (is_whole and port in unnamed):
                wishes.setdefault(port, (name, None))
        # An assert may read an input that no result needs. One that cannot be an argument is left out all the same.
        wishes = {port: wish for port, wish in wishes.items() if port in needed or model.holds_numbers(port)}
        read = {node.name for node in ancestors(model.nodes, [port.node for _, port in results])}
        self._names = {port: name for port, (name, _) in wishes.items() if port not in fixed}
        self.input_names = tuple(self._names.values())
        # These keep their places in a call, but their values do not matter.
        self.ignored_inputs = tuple(name for port, name in self._names.items() if port.node not in read)
        self._specs = {port: self._spec(port, wishes[port][1]) for port in self._names if wishes[port][1] is not None}

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs' shapes and dtypes, which the caller or else the file must have given."""
        shapes = {name: self._model.shape(port) for port, name in self._names.items() if port not in self._specs}
        unknown = {name: None for name, shape in shapes.items() if shape is None and name not in self.ignored_inputs}
        if unknown:
            # These would be refused next, if their last size is a count of channels.
            doubtful = {name: shape for name, shape in shapes.items() if shape and len(shape) > 2 and shape[-1] is None}
            doubtful = {name: shape for name, shape in doubtful.items() if name not in self.ignored_inputs}
            also = "".join(f", and the last size of {name!r}" for name in doubtful)
            culprits, its = ", ".join(map(repr, unknown)), "their shapes" if len(unknown) > 1 else "its shape"
            raise InvalidValueError(
                f"input{'s' * (len(unknown) > 1)} {culprits}: the graph leaves {its} unknown{also}; "
                + _how_to_give(unknown | doubtful)
            )
        return tuple(self._specs.get(port) or self._spec(port, None) for port in self._names)

    @property
    def declared_inputs(self) -> dict[str, tuple[Shape | None, DType | None]]:
        """Each input's shape and dtype as far as the file says, by name."""
        return {name: (self._model.shape(port), self._model.dtype(port)) for port, name in self._names.items()}

    @property
    def nodes(self) -> list[Node]:
        """Those that the outputs need, without the branches that constants and fixed inputs rule out."""
        return [self._model.nodes[name] for name in dict.fromkeys(port.node for port in self._subgraph.ports)]

    @property
    def onednn(self) -> bool:
        """Whether TensorFlow runs this graph only with oneDNN, whose forms of some ops it then gets."""
        return self._subgraph.onednn

    def specialised(self, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """`specs`, checked against the graph and named as its inputs. Without any, `inputs`."""
        if not specs:
            return list(self.inputs)
        names = ", ".join(self.input_names)
        require(
            len(specs) == len(self._names), f"the graph takes {len(self._names)} inputs ({names}), got {len(specs)}"
        )
        return [self._spec(port, spec) for port, spec in zip(self._names, specs, strict=True)]

    def __call__(self, *arguments: Tensor, observe: Observer | None = None) -> Any:
        """`observe` gets the name, op, keywords and results of each node that computes something."""
        if not program.is_tracing() or not all(isinstance(x, Tensor) for x in arguments):
            raise InvalidTypeError("a graph runs once it is compiled: call opkiln.compile(graph) first")
        require(arguments or not self._names, f"the graph takes inputs: {', '.join(self.input_names)}")
        specs = self.specialised(list(map(program.spec_of, arguments)))
        values = dict(zip(self._names, arguments, strict=True))
        try:
            results = self._subgraph.trace(values, observe)
        except OpenSizeError as error:
            if opens := [spec for spec in specs if None in spec.shape and not spec.ignored]:
                listed = ", ".join(f"{spec.name!r} is {spec}" for spec in opens)
                error.args = (f"{error}\nInput {listed}: {_how_to_give({str(x.name): x.shape for x in opens})}",)
            raise
        except InvalidValueError as error:
            if self._model.has_vague_shapes and values and not self._specs and not any(x.shape for x in arguments):
                name = self.input_names[0]
                error.args = (
                    f"{error}\nInput {name!r} was taken for a scalar. If it is not, {_how_to_give({name: None})}",
                )
            raise
        return results[0] if len(results) == 1 else tuple(results)

    def _fixed(self, port: Port, name: str, value: bool | float) -> Array:
        with blame(f"input {name!r}"):
            shape, dtype = self._model.shape(port), self._model.dtype(port)
            require(not shape, f"only a scalar can be fixed, and this has shape {format_shape(shape or ())}")
            array = as_array(value, dtype)
            if dtype is not None and array.dtype != dtype:
                require(np.isfinite(value) and array.astype(dtype) == value, f"{value} is not a value of {dtype}")
            return array.astype(dtype or array.dtype)

    def _spec(self, port: Port, wish: Any) -> TensorSpec:
        """From a shape, a spec, an example array or None, and from what the file says."""
        name = self._names[port]
        with blame(f"input {name!r}"):
            shape, dtype = self._model.shape(port), self._model.dtype(port)
            wish = (shape or ()) if wish is None else wish
            spec = TensorSpec.of(wish) if is_typed(wish) else TensorSpec(wish, dtype or "float32")
            if name in self.ignored_inputs:
                return TensorSpec(spec.shape, spec.dtype, name, ignored=True)
            if dtype is not None and spec.dtype != dtype:
                raise InvalidTypeError(f"the graph takes dtype {dtype}, got {spec.dtype}")
            # An empty shape may stand for an unknown one. Other sizes are for the graph's ops to accept or refuse.
            if shape and self._model.nodes[port.node].op in PLACEHOLDERS:
                rule = f"the graph takes rank {len(shape)}, as in {format_shape(shape)}, got {format_shape(spec.shape)}"
                require(len(shape) == len(spec.shape), rule)
            return TensorSpec(spec.shape, spec.dtype, name)


def _names(role: str, given: Any) -> list[Any]:
    if given is not None and (is_typed(given) or not isinstance(given, Iterable)):
        raise InvalidTypeError(f"{role} must name tensors, in a list or a dict; got {type(given).__name__}")
    return [given] if isinstance(given, str) else list(given or ())


def _how_to_give(shapes: Mapping[str, Shape | None]) -> str:
    examples = {name: _example(shape or (None, None, None, 3)) for name, shape in shapes.items()}
    flags = " ".join(f"--input {name}={'x'.join(map(str, sizes))}" for name, sizes in examples.items())
    its = "their shapes" if len(shapes) > 1 else "its shape"
    return f"give {its}, as in {flags} or inputs={examples} (? or None leaves a size open)"


def _example(shape: Shape) -> Shape:
    return tuple(
        (1 if not axis else 3 if axis == 3 == len(shape) - 1 else 224) if size is None else size
        for axis, size in enumerate(shape)
    )
