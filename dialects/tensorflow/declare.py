"""How an op is declared: as its emitter, whose annotations say what each parameter is.

`Annotated[Tensor, Operand(...)]` is an operand that may arrive at run time, and `Annotated[..., Known(...)]`
one that fixes shapes. Both are inputs of a graph node, in order. Any other parameter is an attribute.
`Annotated[list[Tensor], Operand(...)]` is a list of operands, such as the parts of a concatenation. With the
default `()`, it may be empty.
"""

import inspect
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, program, size_folding, size_rules
from opkiln.dialects.stablehlo.attributes import Ints, Pairs
from opkiln.dialects.stablehlo.sizes import Edges, OpenSizeError, Shape, Size, Symbolic
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import Error, InvalidTypeError, InvalidValueError, blame, require, suggestion
from opkiln.signature import DTYPES, FLOATS, NUMBERS, Array, DType, as_array, as_dtype, is_typed

REQUIRED = inspect.Parameter.empty
# On strides, paddings and sizes, so that their products fit 64 bits.
_LIMIT = 2**31


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor of one of `dtypes`. Parameters that share an Operand share a dtype, like TensorFlow's `T`."""

    dtypes: tuple[DType, ...]


@dataclass(frozen=True)
class Known:
    """Integers of one of these ranks that must be known at compile time. They arrive as nested tuples."""

    ranks: Ints
    # Whether they may be open sizes, or computed from those.
    open: bool = False
    # Whether a huge value means "as far as possible", as the end of a slice does.
    saturates: bool = False

    def _read(self, value: Any) -> tuple[Any, dict[int, Symbolic]]:
        """The value with a placeholder for each open size, and those sizes by their flat places."""
        if isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in program.flatten(value)):
            value = _stacked(value)
        if not isinstance(value, Tensor):
            return value, {}
        if value.array is not None:
            return value.array, {}
        if value.symbolic is None:
            raise InvalidValueError("fixes shapes, so it must be known at compile time")
        if not self.open:
            raise OpenSizeError("must be known at compile time, but depends on an open size")
        opens = {i: size for i, size in enumerate(value.symbolic.flat) if isinstance(size, Symbolic)}
        numbers = [1 if i in opens else size for i, size in enumerate(value.symbolic.flat)]
        return size_folding.from_sizes(np.array(numbers, object), value.dtype).reshape(value.sizes), opens

    def __call__(self, value: Any) -> Hashable:
        value, opens = self._read(value)
        array = as_array(value, _INT64)
        if array.size and array.dtype.kind not in "iu":
            raise InvalidTypeError(f"must hold integers, got {array.dtype}")
        is_no_pairs = array.shape == (0,) and 2 in self.ranks
        if array.ndim not in self.ranks and not is_no_pairs:
            raise InvalidValueError(f"must have rank {self.ranks[0]}, got shape {list(array.shape)}")
        if array.ndim == 2 and array.shape[1] != 2:
            raise InvalidValueError(f"must hold (before, after) pairs, got shape {list(array.shape)}")
        if self.saturates:
            array = np.clip(array.astype(np.float64), 1 - _LIMIT, _LIMIT - 1).astype(np.int64)
        if array.size and max(-int(array.min()), int(array.max())) >= _LIMIT:
            raise InvalidValueError(f"must be smaller than {_LIMIT} in magnitude, got {array.tolist()}")
        flat = tuple(opens.get(i, item) for i, item in enumerate(array.ravel().tolist()))
        return tuple(zip(flat[::2], flat[1::2], strict=True)) if array.ndim == 2 else flat if array.ndim else flat[0]


def _stacked(value: Any) -> Tensor:
    """A list such as `[batch, -1]`, with scalar tensors among its numbers."""
    if isinstance(value, list | tuple):
        parts = list(map(_stacked, value))
        require(len({part.shape for part in parts}) == 1, "must hold numbers, or lists of one length")
        return indexing.stack(parts, 0)
    x = value if isinstance(value, Tensor) else hlo.constant(as_array(value, _INT64))
    if x.dtype.kind != "i":
        raise InvalidTypeError(f"must hold integers, got {x.dtype}")
    return hlo.convert(x, _INT64)


class Values(NamedTuple):
    """A known tensor, in a form that can be hashed."""

    flat: tuple[Any, ...]
    shape: Ints
    dtype: DType
    # False for Python numbers, whose dtype gives way to that of another operand.
    is_typed: bool


@dataclass(frozen=True)
class KnownValues(Known):
    """Like `Known`, for when the dtype matters too. No `ranks` means any rank."""

    dtypes: tuple[DType, ...] = ()

    def __call__(self, value: Any) -> Hashable:
        value, opens = self._read(value)
        array = _operand(value, Operand(self.dtypes), None)
        assert isinstance(array, np.ndarray)
        if self.ranks and array.ndim not in self.ranks:
            raise InvalidValueError(f"must have rank {self.ranks[0]}, got shape {list(array.shape)}")
        flat = tuple(opens.get(i, item) for i, item in enumerate(np.ravel(value).tolist()))
        return Values(flat, array.shape, array.dtype, is_typed(value))


@dataclass(frozen=True)
class GraphName:
    """In an attribute's annotation: its name in a GraphDef, where that is not its keyword."""

    name: str


_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
Anything = Annotated[Tensor, Operand(DTYPES)]
Anythings = Annotated[list[Tensor], Operand(DTYPES)]
Number = Annotated[Tensor, Operand(NUMBERS)]
Numbers = Annotated[list[Tensor], Operand(NUMBERS)]
Float = Annotated[Tensor, Operand(FLOATS)]
Float32 = Annotated[Tensor, Operand((_FLOAT32,))]
KnownInt = Annotated[int, Known((0,))]
KnownInts = Annotated[Ints, Known((1,))]
KnownPairs = Annotated[Pairs, Known((2,))]
KnownSize = Annotated[Size, Known((0,), open=True)]
KnownShape = Annotated[Shape, Known((1,), open=True)]
KnownEdges = Annotated[Edges, Known((2,), open=True)]


def _instance(kinds: Any, description: str, cast: Callable[[Any], Hashable], value: Any) -> Hashable:
    if not isinstance(value, kinds):
        raise InvalidTypeError(f"must be {description}, got {value!r}")
    return cast(value)


def _choice(options: tuple[str, ...], value: Any) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(text, str) or text not in options:
        raise InvalidValueError(f"must be one of {', '.join(options)}, got {text!r}")
    return text


def _text(value: Any) -> Hashable:
    return _instance(str, "a string", str, value.decode(errors="replace") if isinstance(value, bytes) else value)


def _floats(value: Any) -> Hashable:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, numbers.Real) for item in items):
        raise InvalidTypeError(f"must be a list of numbers, got {value!r}")
    return tuple(map(float, items))


def _texts(values: Any) -> Hashable:
    return _each(_text, _instance((list, tuple), "a list of strings", tuple, values))


def _each(read: Callable[[Any], Hashable], values: Any) -> Hashable:
    if not isinstance(values, list | tuple):
        raise InvalidTypeError(f"must be a list of tensors, got {type(values).__name__}")
    return tuple(map(read, values))


def _ints(value: Any) -> Hashable:
    if value is None:
        return ()
    if type(value) in (list, tuple) and all(type(item) is int and -_LIMIT < item < _LIMIT for item in value):
        return tuple(value)
    return Known((1,))(value)


_ATTRIBUTE_READERS: dict[Any, Callable[[Any], Hashable]] = {
    bool: partial(_instance, (bool, np.bool_), "True or False", bool),
    int: partial(_instance, numbers.Integral, "a whole number", int),
    float: partial(_instance, numbers.Real, "a number", float),
    str: _text,
    Ints: _ints,
    tuple[float, ...]: _floats,
    tuple[str, ...]: _texts,
    DType: as_dtype,
}


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: Any
    default: Any
    # What the annotation says: an Operand, or the function that checks a value and makes it hashable.
    role: Operand | Callable[[Any], Hashable]
    graph_name: str

    @classmethod
    def of(cls, name: str, annotation: Any, default: Any = REQUIRED) -> "Parameter":
        if get_origin(annotation) is Annotated:
            plain, note = get_args(annotation)
            if isinstance(note, GraphName):
                return cls(name, plain, default, _ATTRIBUTE_READERS[plain], note.name)
            return cls(name, annotation, default, note, name)
        if get_origin(annotation) is Literal:
            return cls(name, annotation, default, partial(_choice, get_args(annotation)), name)
        return cls(name, annotation, default, _ATTRIBUTE_READERS[annotation], name)

    @property
    def is_input(self) -> bool:
        return isinstance(self.role, Operand | Known)

    @property
    def is_list(self) -> bool:
        return self.is_input and get_origin(get_args(self.annotation)[0]) in (list, Sequence)


class Op:
    """One TensorFlow op. `raw_ops`, the graph reader, the docs and the conformance runner all read this."""

    def __init__(
        self, name: str, emitter: Callable[..., Any], parameters: Iterable[Parameter], returns: Any, doc: str
    ) -> None:
        self.name, self.emitter, self.returns, self.doc = name, emitter, returns, doc
        self.parameters = {parameter.name: parameter for parameter in parameters}
        # Whether TensorFlow runs it only through oneDNN, and what it computes in a graph with such an op.
        self.needs_onednn = False
        self.onednn_emitter = emitter
        self._operands: dict[Operand, list[str]] = {}
        self._readers: dict[str, Callable[[Any], Hashable]] = {}
        for parameter in self.parameters.values():
            if isinstance(parameter.role, Operand):
                self._operands.setdefault(parameter.role, []).append(parameter.name)
            else:
                self._readers[parameter.name] = partial(_each, parameter.role) if parameter.is_list else parameter.role
        self.operand_names = [name for name in self.parameters if name not in self._readers]
        self._lists = [name for name in self.operand_names if self.parameters[name].is_list]
        self._required = {name for name, parameter in self.parameters.items() if parameter.default is REQUIRED}
        self._defaults = {
            name: read(self.parameters[name].default)
            for name, read in self._readers.items()
            if name not in self._required
        }
        OPS[name] = self

    def bind(self, arguments: Mapping[str, Any]) -> tuple[dict[str, Tensor | Array], dict[str, Hashable]]:
        """Check a call, and split it into operands, named as by `flatten`, and the settings that code is made for."""
        if not self._required <= arguments.keys() <= self.parameters.keys():
            self._refuse_names(arguments)
        operands, settings, name = self.flatten(arguments), dict(self._defaults), ""
        try:
            for name, read in self._readers.items():
                if name in arguments:
                    settings[name] = read(arguments[name])
            for role, names in self._operands.items():
                first = None
                keys = [key for key in operands if key.partition("[")[0] in names] if self._lists else names
                for name in sorted(keys, key=lambda key: not is_typed(operands[key])):
                    operands[name] = _operand(operands[name], role, first and (first, operands[first].dtype))
                    first = first or name
        except Error:
            with blame(name):
                raise
        return operands, settings

    def flatten(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The operands of a call, one by one. The members of a list are named `values[0]`, `values[1]` and so on."""
        operands = {name: arguments.get(name, self.parameters[name].default) for name in self.operand_names}
        for name in self._lists:
            members = operands.pop(name)
            if not isinstance(members, list | tuple):
                raise InvalidTypeError(f"{name}: must be a list of tensors, got {type(members).__name__}")
            require(members or name not in self._required, f"{name}: must hold at least one tensor")
            operands |= {f"{name}[{i}]": member for i, member in enumerate(members)}
        return operands

    def unflatten(self, operands: Mapping[str, Any]) -> dict[str, Any]:
        """Undo `flatten`."""
        lists = {name: [x for key, x in operands.items() if key.startswith(f"{name}[")] for name in self._lists}
        return {key: x for key, x in operands.items() if "[" not in key} | {k: xs for k, xs in lists.items() if xs}

    def name_inputs(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """A graph node's inputs as keyword arguments. All the lists of an op are equally long."""
        names = [name for name, parameter in self.parameters.items() if parameter.is_input]
        lists = [name for name in names if self.parameters[name].is_list]
        singles = len(names) - len(lists)
        length = max(int(not self._required.isdisjoint(lists)), (len(inputs) - singles) // max(1, len(lists)))
        expected = singles + length * len(lists)
        require(len(inputs) == expected, f"{self.name} takes {expected} inputs, got {len(inputs)}")
        supply = iter(inputs)
        return {name: [next(supply) for _ in range(length)] if name in lists else next(supply) for name in names}

    def emit(self, arguments: Mapping[str, Any], onednn: bool = False) -> Any:
        """Add the op to the program being traced."""
        with blame(self.name), size_rules.blaming(self.name), program.named(self.name):
            operands, settings = self.bind(arguments)
            # Copied, since a constant is read only at its first use, and the caller may change the array.
            tensors = {k: x if isinstance(x, Tensor) else hlo.constant(x.copy()) for k, x in operands.items()}
            return (self.onednn_emitter if onednn else self.emitter)(**self.unflatten(tensors), **settings)

    def _refuse_names(self, arguments: Mapping[str, Any]) -> None:
        for name in arguments:
            if name not in self.parameters:
                raise InvalidTypeError(f"has no parameter {name!r}{suggestion(name, self.parameters)}")
        missing = [name for name in self.parameters if name in self._required and name not in arguments]
        raise InvalidTypeError(f"needs a value for {', '.join(missing)}")


def _operand(value: Any, role: Operand, sibling: Any) -> Tensor | Array:
    only = role.dtypes[0] if len(role.dtypes) == 1 else None
    operand = value if isinstance(value, Tensor) else as_array(value, sibling[1] if sibling else only)
    if operand.dtype not in role.dtypes and not is_typed(value):
        operand = as_array(value, role.dtypes[0])
    if only == _FLOAT32 and isinstance(operand, np.ndarray) and operand.dtype == np.float64 and operand.ndim < 2:
        # A quantisation range worked out in NumPy, which TensorFlow takes too.
        return operand.astype(_FLOAT32)
    if operand.dtype not in role.dtypes:
        raise InvalidTypeError(f"must have dtype {' or '.join(map(str, role.dtypes))}, got {operand.dtype}")
    if sibling and operand.dtype != sibling[1]:
        raise InvalidTypeError(f"must have the dtype of {sibling[0]}, {sibling[1]}, got {operand.dtype}")
    return operand


OPS: dict[str, Op] = {}
_Emitter = TypeVar("_Emitter", bound=Callable[..., Any])


def op(emitter: _Emitter) -> _Emitter:
    """Declare the op that has this function's name, parameters and docstring."""
    alias(emitter.__name__, emitter, inspect.getdoc(emitter) or "")
    return emitter


def alias(name: str, emitter: Callable[..., Any], doc: str) -> None:
    """Declare an op that has this function's parameters, under another name."""
    signature = inspect.signature(emitter)
    parameters = [Parameter.of(p.name, p.annotation, p.default) for p in signature.parameters.values()]
    Op(name, emitter, parameters, signature.return_annotation, doc)


def table(annotation: Any, rows: Mapping[str, tuple[Callable[..., Tensor], str]]) -> None:
    """Declare elementwise ops whose parameters are all operands of one dtype. Each has an emitter and a docstring."""
    for name, (emitter, doc) in rows.items():
        parameters = [Parameter.of(key, annotation) for key in inspect.signature(emitter).parameters]
        Op(name, emitter, parameters, Tensor, doc)
