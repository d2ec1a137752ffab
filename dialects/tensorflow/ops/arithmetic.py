"""Elementwise arithmetic, and the product of two matrices."""

import functools
import operator
from collections.abc import Callable
from typing import Annotated

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import equal, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, Number, Numbers, Operand, op, table
from opkiln.dialects.tensorflow.ops.rules import SIGNED, Inexact, Real, Wide, has_shape, require_alike, widened
from opkiln.dialects.tensorflow.ops.windows import DataFormat, require_rank
from opkiln.signature import COMPLEXES, FLOATS, INTEGERS, DType, dtypes, sum_dtype


def conjugate(x: Tensor) -> Tensor:
    return hlo.make_complex(hlo.unary("real", x), -hlo.unary("imag", x)) if x.dtype.kind == "c" else x


def _divisor(y: Tensor) -> Tensor:
    """`y`, with 1 for the integers that a processor may trap on: 0, and -1 (under the lowest integer)."""
    if y.dtype not in INTEGERS:
        return y
    safe = hlo.select(hlo.compare(y, "EQ", 0), 1, y)
    return hlo.select(hlo.compare(y, "EQ", -1), 1, safe) if y.dtype.kind == "i" else safe


def _dividing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def checked(x: Tensor, y: Tensor) -> Tensor:
        if y.dtype in INTEGERS and 0 not in x.shape:
            require_all(hlo.compare(y, "NE", 0), "integer division by zero")
        return function(x, y)

    return checked


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """Integers are rounded toward zero."""
    quotient = hlo.binary("divide", x, _divisor(y))
    return hlo.select(hlo.compare(y, "EQ", -1), -x, quotient) if x.dtype.kind == "i" else quotient


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    return hlo.binary("remainder", x, _divisor(y))


def _signs_differ(remainder: Tensor, y: Tensor) -> Tensor:
    opposite = hlo.compare(hlo.compare(remainder, "LT", 0), "NE", hlo.compare(y, "LT", 0))
    return hlo.binary("and", hlo.compare(remainder, "NE", 0), opposite)


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    # In Python's own form, a quotient of open sizes cancels with its remainder.
    if x.dtype in INTEGERS and (known := hlo.on_sizes(operator.floordiv, [x, y], x.dtype)) is not None:
        return known
    quotient = _divide(x, y)
    if x.dtype not in INTEGERS:
        return hlo.unary("floor", quotient)
    return hlo.select(_signs_differ(_remainder(x, y), y), quotient - 1, quotient)


def _floor_remainder(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype in INTEGERS and (known := hlo.on_sizes(operator.mod, [x, y], x.dtype)) is not None:
        return known
    remainder = _remainder(x, y)
    return hlo.select(_signs_differ(remainder, y), remainder + y, remainder)


def _truncate_divide(x: Tensor, y: Tensor) -> Tensor:
    quotient = _divide(x, y)
    if x.dtype in INTEGERS:
        return quotient
    return hlo.select(hlo.compare(quotient, "LT", 0), hlo.unary("ceil", quotient), hlo.unary("floor", quotient))


def _squared_difference(x: Tensor, y: Tensor) -> Tensor:
    difference = x - y
    return difference * conjugate(difference)


def unless_zero(guard: Tensor, result: Tensor) -> Tensor:
    return hlo.select(hlo.compare(guard, "EQ", 0), 0, result)


def _power(x: Tensor, y: Tensor) -> Tensor:
    if y.dtype.kind == "i" and 0 not in x.shape:
        require_all(hlo.compare(y, "GE", 0), "integers cannot be raised to a negative power", y)
    # Whole powers are common, as in GELU, and products are much faster than logarithms.
    if y.array is not None and y.array.size == 1 and (exponent := y.array.item()) in (1, 2, 3, 4):
        base = hlo.reshape(x, hlo.broadcast_shape(x.shape, y.shape))
        return functools.reduce(Tensor.__mul__, [base] * int(exponent))
    return hlo.binary("power", x, y)


def _rounding(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x if x.dtype in INTEGERS else hlo.unary(name, x)


table(
    Number,
    {
        "Add": (lambda x, y: x + y, "AddV2, as TensorFlow 1 names it."),
        "AddV2": (lambda x, y: x + y, "x + y, broadcast as in NumPy."),
        "Sub": (lambda x, y: x - y, "x - y."),
        "Mul": (lambda x, y: x * y, "x times y."),
        "Div": (_dividing(_divide), "x / y. For integers it is rounded toward zero."),
        "RealDiv": (_dividing(_divide), "x / y."),
        "Square": (lambda x: x * x, "x times x."),
    },
)
table(
    Real,
    {
        "Maximum": (lambda x, y: hlo.maximum(x, y), "The larger of x and y, or NaN if either is."),
        "Minimum": (lambda x, y: hlo.minimum(x, y), "The smaller of x and y, or NaN if either is."),
        "FloorDiv": (_dividing(_floor_divide), "x / y, rounded down."),
        "TruncateDiv": (_dividing(_truncate_divide), "x / y, rounded toward zero."),
        "FloorMod": (_dividing(widened(_floor_remainder)), "The remainder of FloorDiv, which has the sign of y."),
    },
)
table(
    Annotated[Tensor, Operand(FLOATS + dtypes("int32 int64"))],
    {
        "Mod": (_dividing(widened(_remainder)), "The remainder of TruncateDiv, which has the sign of x."),
        "TruncateMod": (_dividing(widened(_remainder)), "Mod, under its later name."),
    },
)
table(
    Wide,
    {"SquaredDifference": (_squared_difference, "The square of the distance between x and y.")},
)
table(Annotated[Tensor, Operand(FLOATS + SIGNED + COMPLEXES)], {"Neg": (lambda x: -x, "-x.")})
table(
    Annotated[Tensor, Operand(FLOATS + SIGNED)],
    {
        "Abs": (lambda x: hlo.unary("abs", x), "The magnitude of x."),
        "Sign": (lambda x: hlo.unary("sign", x), "-1, 0 or 1. A NaN stays a NaN."),
        "Round": (_rounding("round_nearest_even"), "The nearest whole number. Halves go to the even one."),
        "Pow": (widened(_power), "x to the power of y."),
    },
)
table(
    Float,
    {
        "Floor": (_rounding("floor"), "x, rounded down."),
        "Ceil": (_rounding("ceil"), "x, rounded up."),
        "Rint": (_rounding("round_nearest_even"), "Round, for floats."),
        "Xlogy": (widened(lambda x, y: unless_zero(x, x * hlo.unary("log", y))), "x log(y), or 0 where x is 0."),
        "Xlog1py": (
            widened(lambda x, y: unless_zero(x, x * hlo.unary("log_plus_one", y))),
            "x log(1 + y), or 0 where x is 0.",
        ),
    },
)
table(
    Inexact,
    {
        "Reciprocal": (lambda x: 1 / x, "1 / x."),
        "Inv": (lambda x: 1 / x, "Reciprocal, under its earlier name."),
        "DivNoNan": (lambda x, y: unless_zero(y, x / y), "x / y, or 0 where y is 0."),
        "MulNoNan": (lambda x, y: unless_zero(y, x * y), "x times y, or 0 where y is 0."),
        "Xdivy": (lambda x, y: unless_zero(x, x / y), "x / y, or 0 where x is 0."),
    },
)


@op
def AddN(inputs: Numbers) -> Tensor:
    """The sum of tensors of one shape."""
    for i, x in enumerate(inputs[1:], 1):
        require_alike(**{"inputs[0]": inputs[0], f"inputs[{i}]": x})
    return widened(lambda *xs: functools.reduce(Tensor.__add__, xs))(*inputs)


@op
def ClipByValue(t: Real, clip_value_min: Real, clip_value_max: Real) -> Tensor:
    """Keep t between two bounds, each a scalar or of its shape."""
    for name, bound in (("clip_value_min", clip_value_min), ("clip_value_max", clip_value_max)):
        require(has_shape(bound, (), t.shape), f"{name} must be a scalar or have the shape of t, {t}, got {bound}")
    return hlo.maximum(hlo.minimum(t, clip_value_max), clip_value_min)


@op
def BiasAdd(value: Number, bias: Number, data_format: DataFormat = "NHWC") -> Tensor:
    """Add a value to each channel."""
    require(value.ndim >= 2, f"value must have rank 2 or more, got {value}")
    axis = 1 if data_format == "NCHW" else value.ndim - 1
    require(
        same(bias.shape, (value.shape[axis],)),
        f"bias must have a value for each of {value.shape[axis]} channels, got {bias}",
    )
    return value + hlo.along(bias, axis, value.ndim)


@op
def BiasAddV1(value: Number, bias: Number) -> Tensor:
    """BiasAdd, from before it had a data format."""
    return BiasAdd(value, bias)


def checked_matmul(a: Tensor, b: Tensor, dtype: DType, transpose_a: bool, transpose_b: bool) -> Tensor:
    require_rank(2, a=a, b=b)
    columns, rows = a.shape[not transpose_a], b.shape[transpose_b]
    require(
        equal(columns, rows),
        f"a {a} and b {b} must agree on the size that is summed over, got {columns} and {rows}",
    )
    return hlo.matmul(a, b, dtype, transpose_a, transpose_b)


@op
def MatMul(
    a: Number,
    b: Number,
    transpose_a: bool = False,
    transpose_b: bool = False,
    grad_a: bool = False,
    grad_b: bool = False,
) -> Tensor:
    """The product of two matrices."""
    return hlo.convert(checked_matmul(a, b, sum_dtype(a.dtype), transpose_a, transpose_b), a.dtype)
