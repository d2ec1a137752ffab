"""Comparisons, choices, and operations on truth values and bits."""

import math
from collections.abc import Callable

import numpy as np

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import is_fixed
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Anything, Float, alias, op, table
from opkiln.dialects.tensorflow.ops.rules import Bool, Integer, Real, has_shape, require_alike


def _comparison(direction: str) -> Callable[..., Tensor]:
    return lambda x, y: hlo.compare(x, direction, y)


def _binary(name: str) -> Callable[..., Tensor]:
    return lambda x, y: hlo.binary(name, x, y)


def _shift(name: str, x: Tensor, y: Tensor) -> Tensor:
    return hlo.binary(name, x, hlo.clip(y, 0, 8 * x.dtype.itemsize - 1))


table(
    Real,
    {
        "Less": (_comparison("LT"), "x < y."),
        "LessEqual": (_comparison("LE"), "x <= y."),
        "Greater": (_comparison("GT"), "x > y."),
        "GreaterEqual": (_comparison("GE"), "x >= y."),
    },
)
table(
    Bool,
    {
        "LogicalAnd": (_binary("and"), "x and y."),
        "LogicalOr": (_binary("or"), "x or y."),
        "LogicalNot": (lambda x: hlo.unary("not", x), "Not x."),
    },
)
table(
    Integer,
    {
        "BitwiseAnd": (_binary("and"), "The bits that are set in both."),
        "BitwiseOr": (_binary("or"), "The bits that are set in either."),
        "BitwiseXor": (_binary("xor"), "The bits that differ."),
        "Invert": (lambda x: hlo.unary("not", x), "Flip every bit."),
        "LeftShift": (lambda x, y: _shift("shift_left", x, y), "x << y, with y kept within the width of x."),
        "RightShift": (
            lambda x, y: _shift("shift_right_arithmetic" if x.dtype.kind == "i" else "shift_right_logical", x, y),
            "x >> y, with y kept within the width of x.",
        ),
    },
)
table(
    Float,
    {
        "IsNan": (lambda x: hlo.compare(x, "NE", x), "Whether x is NaN."),
        "IsInf": (lambda x: hlo.compare(hlo.unary("abs", x), "EQ", math.inf), "Whether x is infinite."),
        "IsFinite": (lambda x: hlo.compare(hlo.unary("abs", x), "LT", math.inf), "Whether x is a finite number."),
    },
)


def _equality(name: str, direction: str, doc: str) -> None:
    def emit(x: Anything, y: Anything, incompatible_shape_error: bool = True) -> Tensor:
        pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
        clash = any(is_fixed(pair) and len(set(pair) - {1}) > 1 for pair in pairs)
        if clash and not incompatible_shape_error:
            return hlo.constant(direction == "NE")
        return hlo.compare(x, direction, y)

    alias(name, emit, doc)


_equality("Equal", "EQ", "x == y.")
_equality("NotEqual", "NE", "x != y.")


@op
def ApproximateEqual(x: Float, y: Float, tolerance: float = 1e-05) -> Tensor:
    """Whether x and y are at most `tolerance` apart."""
    require_alike(x=x, y=y)
    return hlo.compare(hlo.unary("abs", x - y), "LE", float(np.float32(tolerance)))


@op
def SelectV2(condition: Bool, t: Anything, e: Anything) -> Tensor:
    """t where the condition holds and e elsewhere, broadcast as in NumPy."""
    return hlo.select(condition, t, e)


@op
def Select(condition: Bool, x: Anything, y: Anything) -> Tensor:
    """x where the condition holds and y elsewhere. A vector of conditions chooses whole rows."""
    require_alike(x=x, y=y)
    require(
        has_shape(condition, (), x.shape[:1], x.shape),
        f"condition must be a scalar, or have a value for each row or each element of {x}, got {condition}",
    )
    return hlo.select(hlo.along(condition, 0, x.ndim) if condition.ndim == 1 else condition, x, y)
