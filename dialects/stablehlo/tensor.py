"""The values of a program, with what is known of each, and how that is written into the IR.

MLIR's types show an open size only as `?`. So an op with such a result lists the expressions in an attribute, and
one whose values are open sizes lists those. A rewrite then knows as much as the trace did.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np
from iree.compiler import ir

from opkiln.dialects.stablehlo import folding, mlir, size_folding, sizes
from opkiln.dialects.stablehlo.mlir import Operation, Value
from opkiln.dialects.stablehlo.sizes import OpenSizeError, Shape, Size, Symbolic
from opkiln.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from opkiln.signature import BFLOAT16, Array, DType, format_shape

MAX_TENSOR_BYTES = 1 << 35
CONTROL_FLOW = ("while", "if", "case")
SHAPES, VALUES = "opkiln.shapes", "opkiln.values"
# The custom call that stands for a tensor of open sizes, until it is spelled out.
SIZES = "opkiln.sizes"
_MOST_SYMBOLIC = 64


class Tensor:
    """A value in a program: an IR value, or known values that become one at their first use."""

    # Makes NumPy leave `array + tensor` to us.
    __array_ufunc__ = None
    # Builds an elementwise op by name. The builders import this class, so they set it.
    arithmetic: ClassVar[Callable[..., "Tensor"]]

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        value: Value | None = None,
        array: Array | None = None,
        symbolic: Array | None = None,
    ) -> None:
        """`array` has the values if they are known, and `symbolic` has them as sizes if some of them are open."""
        check_size(shape, dtype)
        self.shape, self.dtype, self.array, self.symbolic, self._value = shape, dtype, array, symbolic, value

    @classmethod
    def of(cls, value: Value) -> "Tensor":
        shape, dtype, owner = shape_of(value), mlir.dtype_of(value.type), value.owner
        if not isinstance(owner, ir.Block) and VALUES in owner.attributes:
            listed = [sizes.parse(words) for words in mlir.from_json(owner.attributes[VALUES])]
            return cls(shape, dtype, value, symbolic=np.array(listed, object).reshape(value.type.shape))
        return cls(shape, dtype, value, _known(value))

    @property
    def value(self) -> Value:
        if self._value is not None and self._value.context is ir.Context.current:
            return self._value
        if self.array is None and self.symbolic is None:
            raise InvalidValueError("a traced tensor was used outside the function that it was traced in")
        # At the top of the block, outside any loop or branch, where it comes before any later use too.
        block = ir.InsertionPoint.current.block
        while block.owner.operation.name.removeprefix("stablehlo.") in CONTROL_FLOW:
            block = block.owner.operation.block
        with ir.InsertionPoint.at_block_begin(block):
            self._value = _materialise(self.array) if self.array is not None else self._placeholder()
        return self._value

    def _placeholder(self) -> Value:
        assert self.symbolic is not None
        listed = mlir.json_attribute([sizes.text(size) for size in self.symbolic.flat])
        attributes = {"call_target_name": ir.StringAttr.get(SIZES), VALUES: listed}
        return create("custom_call", [], self.shape, self.dtype, attributes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_open(self) -> bool:
        return not sizes.is_fixed(self.shape)

    def size(self, axis: int) -> int:
        """The size along an axis that cannot be open, such as that of the channels."""
        size = self.shape[axis]
        if isinstance(size, Symbolic):
            raise OpenSizeError(f"needs a fixed size along axis {axis % self.ndim} of {self}")
        return size

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(self.size, range(self.ndim)))

    def as_sizes(self) -> Array | None:
        """The values as an array of sizes, if there are few and each is known or an expression."""
        if self.array is None:
            return self.symbolic
        is_short = self.array.size <= _MOST_SYMBOLIC and self.dtype in size_folding.DTYPES
        return size_folding.to_sizes(self.array) if is_short else None

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"

    def __repr__(self) -> str:
        return f"<traced {self}>"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidTypeError(f"{self!r} has no value until the compiled function runs; use raw_ops on it")

    def __bool__(self) -> NoReturn:
        self.__array__()

    def __add__(self, other: Any) -> "Tensor":
        return Tensor.arithmetic("add", self, other)

    def __sub__(self, other: Any) -> "Tensor":
        return Tensor.arithmetic("subtract", self, other)

    def __mul__(self, other: Any) -> "Tensor":
        return Tensor.arithmetic("multiply", self, other)

    def __truediv__(self, other: Any) -> "Tensor":
        return Tensor.arithmetic("divide", self._floating(), other)

    def __radd__(self, other: Any) -> "Tensor":
        return Tensor.arithmetic("add", other, self)

    def __rsub__(self, other: Any) -> "Tensor":
        return Tensor.arithmetic("subtract", other, self)

    def __rmul__(self, other: Any) -> "Tensor":
        return Tensor.arithmetic("multiply", other, self)

    def __rtruediv__(self, other: Any) -> "Tensor":
        return Tensor.arithmetic("divide", other, self._floating())

    def __neg__(self) -> "Tensor":
        return Tensor.arithmetic("negate", self)

    def _floating(self) -> "Tensor":
        if self.dtype.kind in "biu":
            raise InvalidTypeError(f"`/` takes floating-point tensors, got {self}")
        return self


def check_size(shape: Shape, dtype: DType) -> None:
    """Each call checks the open sizes."""
    size = math.prod(size or 1 for size in shape if isinstance(size, int)) * dtype.itemsize
    if size > MAX_TENSOR_BYTES:
        raise UnsupportedError(
            f"a {dtype}{format_shape(shape)} tensor takes {size} bytes; the limit is {MAX_TENSOR_BYTES} (32 GiB)"
        )


def shape_of(value: Value) -> Shape:
    listed: list[Size] = value.type.shape
    if value.type.has_static_shape:
        return tuple(listed)
    if isinstance(value.owner, ir.Block):
        # A loop carries values of the shapes that it gives.
        op, place = value.owner.owner.operation, ir.BlockArgument(value).arg_number
    else:
        op, place = value.owner, ir.OpResult(value).result_number
    return tuple(map(sizes.parse, mlir.from_json(op.attributes[SHAPES])[place]))


def variables(main: Operation) -> dict[str, tuple[Value, int]]:
    """Each variable, with the first argument that has it as a size, and the axis."""
    shapes = mlir.from_json(main.attributes[SHAPES]) if SHAPES in main.attributes else []
    found: dict[str, tuple[Value, int]] = {}
    for x, shape in zip(main.regions[0].blocks[0].arguments, shapes, strict=False):
        for axis, size in enumerate(map(sizes.parse, shape)):
            if isinstance(size, sizes.Symbolic):
                found.setdefault(size.text, (x, axis))
    return found


def annotate(op: Operation, shapes: Sequence[Shape]) -> None:
    """Record the shapes of an op's results, or of a function's arguments, if any size among them is open."""
    if not all(map(sizes.is_fixed, shapes)):
        op.attributes[SHAPES] = mlir.json_attribute([list(map(sizes.text, shape)) for shape in shapes])
    elif SHAPES in op.attributes:
        del op.attributes[SHAPES]


def adopt(value: Value, shape: Shape) -> Tensor:
    """The one result of an op that was made without our builders."""
    annotate(value.owner, [shape])
    return Tensor.of(value)


def create(
    name: str, operands: Sequence[Value], shape: Shape, dtype: DType, attrs: Mapping[str, Any], regions: int = 0
) -> Value:
    op: Operation = ir.Operation.create(
        f"stablehlo.{name}", [mlir.tensor_type(shape, dtype)], operands, dict(attrs), regions=regions
    )
    annotate(op, [shape])
    return op.result


def producer(value: Value, name: str) -> Operation | None:
    """The op that made an IR value, if it is the StableHLO op of that name."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) or owner.name != f"stablehlo.{name}" else owner


# Rewrites have to read weights, and the bindings cannot read a bfloat16 or complex attribute back.
# So those constants are made from ones that they can.


def _materialise(array: Array) -> Value:
    if array.dtype == BFLOAT16:
        name, parts = "bitcast_convert", [array.view(np.int16)]
    elif array.dtype.kind == "c":
        name, parts = "complex", [array.real, array.imag]
    else:
        return create("constant", [], array.shape, array.dtype, {"value": mlir.dense(array)})
    return create(name, [_materialise(part) for part in parts], array.shape, array.dtype, {})


def _known(value: Value) -> Array | None:
    dtype = mlir.dtype_of(value.type)
    if dtype != BFLOAT16 and dtype.kind != "c":
        op = producer(value, "constant")
        return None if op is None else np.asarray(memoryview(op.attributes["value"]))
    op = producer(value, "bitcast_convert" if dtype == BFLOAT16 else "complex")
    parts = [] if op is None else [part for part in map(_known, op.operands) if part is not None]
    if op is None or len(parts) < len(op.operands):
        return None
    joined = np.stack(np.broadcast_arrays(*map(folding.stored, parts)), -1).view(dtype)[..., 0]
    return np.broadcast_to(joined, value.type.shape)
