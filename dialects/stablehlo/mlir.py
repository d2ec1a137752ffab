"""NumPy's dtypes and arrays as MLIR's types and attributes, and back."""

import json
import sys
from collections.abc import Iterable, MutableMapping, Sequence
from numbers import Integral
from types import ModuleType
from typing import IO, Any, Protocol

import numpy as np
from iree.compiler import ir

from opkiln.signature import MLIR_NAMES, Array, DType, Shape

# The bindings have no classes for StableHLO's ops, and would search the import path for them at every op.
sys.modules.setdefault("iree.compiler.dialects.stablehlo", ModuleType("stablehlo"))
_DTYPES = {text: dtype for dtype, text in MLIR_NAMES.items()}


class Value(Protocol):
    """What we use of MLIR's values. This and the next two are declared here, since the bindings have no types."""

    type: Any
    owner: Any  # An operation, or the block whose argument it is.
    context: Any
    uses: Iterable[Any]

    def replace_all_uses_with(self, other: "Value") -> None: ...
    def replace_all_uses_except(self, other: "Value", exception: "Operation") -> None: ...
    def set_type(self, type_: Any) -> None: ...


class Operation(Protocol):
    name: str
    operands: list[Value]
    results: Sequence[Value]
    result: Value
    attributes: MutableMapping[str, Any]
    regions: Sequence[Any]
    location: Any
    parent: "Operation"
    block: Any
    operation: "Operation"

    def clone(self) -> "Operation": ...
    def erase(self) -> None: ...
    def is_before_in_block(self, other: "Operation") -> bool: ...
    def write_bytecode(self, stream: IO[bytes]) -> None: ...


class Module(Protocol):
    body: Any
    operation: Operation


def signed(dtype: DType) -> DType:
    """The signed integer as wide as an unsigned one; any other dtype as it is."""
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind == "u" else dtype


def element_type(dtype: DType) -> Any:
    return ir.Type.parse(MLIR_NAMES[dtype])


def tensor_type(shape: Iterable[object], dtype: DType) -> Any:
    """A size that is not a number is left open."""
    dynamic = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get(
        [size if isinstance(size, Integral) else dynamic for size in shape], element_type(dtype)
    )


def shape_of(type_: Any) -> Shape:
    return tuple(None if size < 0 else size for size in type_.shape)


def dtype_of(type_: Any) -> DType:
    return _DTYPES[str(type_.element_type)]


def create(name: str, type_: Any, *operands: Any, **attributes: Any) -> Any:
    """An op with one result, or with none if `type_` is None."""
    op = ir.Operation.create(name, [] if type_ is None else [type_], operands, attributes)
    return None if type_ is None else op.result


def enclosing_block(name: str) -> Any:
    """The body of the nearest op of that name around the insertion point."""
    owner = ir.InsertionPoint.current.block.owner.operation
    while owner.name != name:
        owner = owner.parent
    return owner.regions[0].blocks[0]


def dense(array: Array) -> Any:
    type_ = tensor_type(array.shape, array.dtype)
    # One value repeated is stored once.
    return ir.DenseElementsAttr.get(np.ascontiguousarray(array if any(array.strides) else array.flat[:1]), type=type_)


def json_attribute(value: Any) -> Any:
    return ir.StringAttr.get(json.dumps(value))


def from_json(attribute: Any) -> Any:
    return json.loads(attribute.value)


def integer(value: int) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)


def integers(values: Iterable[int]) -> Any:
    return ir.DenseI64ArrayAttr.get(list(values))
