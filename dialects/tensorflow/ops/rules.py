"""Kinds of operand, and checks, that several families of ops share."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import ml_dtypes

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Shape, Size, every, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Known, Operand, Values
from opkiln.errors import InvalidTypeError, UnsupportedError
from opkiln.signature import COMPLEXES, FLOATS, INTEGERS, DType, dtypes, format_shape, sum_dtype

BOOL, INT32, INT64 = dtypes("bool int32 int64")
FLOAT32, FLOAT64 = dtypes("float32 float64")
INDICES, SIGNED = (INT32, INT64), dtypes("int32 int64 int8 int16")

Real = Annotated[Tensor, Operand(FLOATS + INTEGERS)]
Inexact = Annotated[Tensor, Operand(FLOATS + COMPLEXES)]
# The integers that TensorFlow's older ops take.
Wide = Annotated[Tensor, Operand(FLOATS + INDICES + COMPLEXES)]
Integer = Annotated[Tensor, Operand(INTEGERS)]
Bool = Annotated[Tensor, Operand((BOOL,))]
Index = Annotated[Tensor, Operand(INDICES)]
AnyIndex = Annotated[Tensor, Operand(dtypes("int32 int64 int16"))]
# One axis or several, or one number that TensorFlow also takes in a list.
Axes = Annotated[Ints | int, Known((1, 0))]

# Scheduling results takes IREE more than linear time: about 15 seconds for this many.
MAX_PARTS = 1024
# In a result whose size the largest of some known indices sets. A table of that length is made at compile time.
MAX_ROWS = 1 << 24


def listed(values: Ints | int) -> Ints:
    return (values,) if isinstance(values, int) else values


def single(name: str, values: Ints | int) -> int:
    require(len(listed(values)) == 1, f"{name} must be one number, got {list(listed(values))}")
    return listed(values)[0]


def axis_of(x: Tensor, axis: Ints | int, name: str = "axis", extra: int = 0) -> int:
    """An axis counted from the front, of `x` or of a result with `extra` axes more."""
    axis, rank = single(name, axis), x.ndim + extra
    require(-rank <= axis < rank, f"{name} {axis} is out of range for {x}")
    return axis % rank


def axes_of(x: Tensor, axis: Ints | int) -> Ints:
    """Different axes, counted from the front and in order."""
    axes = tuple(sorted({axis_of(x, i) for i in listed(axis)}))
    require(len(axes) == len(listed(axis)), f"axis {list(listed(axis))} names an axis twice")
    return axes


def has_shape(x: Tensor, *options: Shape) -> Size:
    """The condition that `x` has one of these shapes."""
    return sum(same(x.shape, shape) for shape in set(options)) >= 1


def require_alike(**tensors: Tensor) -> None:
    shapes = " and ".join(format_shape(x.shape) for x in tensors.values())
    require(
        every(same(x.shape, next(iter(tensors.values())).shape) for x in tensors.values()),
        f"{' and '.join(tensors)} must have one shape, got {shapes}",
    )


def require_least_rank(rank: int, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        require(x.ndim >= rank, f"{name} must have rank {rank} or more, got {x}")


def require_sizes(name: str, shape: Shape) -> None:
    require(every(size >= 0 for size in shape), f"{name} must not be negative, got {format_shape(shape)}")


def require_dtype(name: str, dtype: DType, options: Sequence[DType]) -> None:
    if dtype not in options:
        raise InvalidTypeError(f"{name} must be {' or '.join(map(str, options))}, got {dtype}")


def require_parts(name: str, count: int) -> None:
    if count > MAX_PARTS:
        raise UnsupportedError(f"{name} is {count}; the limit is {MAX_PARTS}")


def require_rows(name: str, count: int) -> None:
    if count > MAX_ROWS:
        raise UnsupportedError(f"{name} asks for {count} rows; the limit is {MAX_ROWS}")


def common_dtype(**operands: Values) -> DType:
    """That of those which have one. Python numbers alone are float32 or int32."""
    typed = list(dict.fromkeys(x.dtype for x in operands.values() if x.is_typed))
    if len(typed) > 1:
        raise InvalidTypeError(f"{' and '.join(operands)} must have one dtype, got {' and '.join(map(str, typed))}")
    has_floats = any(x.dtype in FLOATS for x in operands.values())
    return typed[0] if typed else FLOAT32 if has_floats else INT32


def require_within(name: str, indices: Tensor, size: Size) -> None:
    # An open limit is shown as a second value, after the index.
    limit, shown = (size, []) if isinstance(size, int) else ("the open size", [indexing.extent(size, INT64)])
    require_all(indexing.is_within(indices, size), f"{name} must be at least 0 and below {limit}", indices, *shown)


def float_limits(dtype: DType) -> Any:
    """NumPy's `finfo`, which bfloat16 has too."""
    finfo: Callable[[DType], Any] = ml_dtypes.finfo
    return finfo(dtype)


def widened(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Work on 16-bit floats in float32, and round once."""

    @functools.wraps(function)
    def call(*positional: Tensor, **named: Tensor) -> Tensor:
        dtype = (*positional, *named.values())[0].dtype
        wide = functools.partial(hlo.convert, dtype=sum_dtype(dtype))
        return hlo.convert(function(*map(wide, positional), **{key: wide(x) for key, x in named.items()}), dtype)

    return call
