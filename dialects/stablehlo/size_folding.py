"""What StableHLO's elementwise ops compute on symbolic sizes, so that arithmetic on shapes stays known."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opkiln.dialects.stablehlo import size_floats, sizes
from opkiln.dialects.stablehlo.sizes import Size, apply, choose
from opkiln.signature import Array, DType, dtypes

# Any narrower integer could wrap.
INTEGERS, FLOATS = dtypes("bool int32 int64"), dtypes("float32 float64")
DTYPES = INTEGERS + FLOATS
_MINUS_ONE, _MODERATE = size_floats.bits(-1), 1e10


def to_sizes(array: Array) -> Array | None:
    """None for floats so extreme that arithmetic with sizes could leave the normal range of float32."""
    if array.dtype not in FLOATS:
        return array.astype(np.int64).astype(object)
    is_moderate = ((array == 0) | ((abs(array) > 1 / _MODERATE) & (abs(array) < _MODERATE))).all()
    return array.astype(np.float64).view(np.int64).astype(object) if is_moderate else None


def from_sizes(array: Array, dtype: DType) -> Array:
    """For sizes that are all numbers. They wrap as the dtype's own arithmetic would have."""
    words = np.array([(int(n) + 2**63) % 2**64 - 2**63 for n in array.flat], np.int64).reshape(array.shape)
    return (words.view(np.float64) if dtype in FLOATS else words).astype(dtype)


def _magnitude(a: Size) -> Size:
    return sizes.larger(a, -a)


def _sign(a: Size) -> Size:
    return (a > 0) - (a < 0)


def _truncating_divide(a: Size, b: Size) -> Size:
    return choose(a >= 0, 1, -1) * choose(b >= 0, 1, -1) * (_magnitude(a) // _magnitude(b)) if b != 0 else -1


def _negated(a: Size) -> Size:
    return apply("fmul", a, _MINUS_ONE)


def _comparisons(less: Callable[[Any, Any], Size], is_equal: Callable[[Any, Any], Size]) -> dict[str, Any]:
    return {
        "LT": less,
        "GT": lambda a, b: less(b, a),
        "GE": lambda a, b: 1 - less(a, b),
        "LE": lambda a, b: 1 - less(b, a),
        "EQ": is_equal,
        "NE": lambda a, b: 1 - is_equal(a, b),
        "select": choose,
    }


_ON_TRUTHS = _comparisons(operator.lt, sizes.equal) | {
    "and": operator.mul,
    "or": lambda a, b: a + b - a * b,
    "xor": lambda a, b: a + b - 2 * a * b,
    "not": lambda a: 1 - a,
}
_ON_INTEGERS = _comparisons(operator.lt, sizes.equal) | {
    "GE": operator.ge,
    "LE": operator.le,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "abs": _magnitude,
    "sign": _sign,
    "maximum": sizes.larger,
    "minimum": sizes.smaller,
    "divide": _truncating_divide,
    "remainder": lambda a, b: a - _truncating_divide(a, b) * b,
}
_is_less = partial(apply, "fless")
_ON_FLOATS = _comparisons(_is_less, lambda a, b: 1 - _is_less(a, b) - _is_less(b, a)) | {
    "add": partial(apply, "fadd"),
    "subtract": lambda a, b: apply("fadd", a, _negated(b)),
    "multiply": partial(apply, "fmul"),
    "divide": partial(apply, "fdiv"),
    "negate": _negated,
    "maximum": lambda a, b: choose(_is_less(a, b), b, a),
    "minimum": lambda a, b: choose(_is_less(a, b), a, b),
    "floor": partial(apply, "ffloor"),
    "ceil": lambda a: _negated(apply("ffloor", _negated(a))),
    "round_nearest_even": partial(apply, "fround"),
}
_ROUNDED = ("add", "subtract", "multiply", "divide", "convert")


def _conversion(old: DType, new: DType) -> Callable[[Size], Size] | None:
    if new.kind == "b":
        return None if old in FLOATS else lambda a: 1 - sizes.equal(a, 0)
    if (old in FLOATS) == (new in FLOATS):
        return lambda a: a
    return partial(apply, "int" if old in FLOATS else "float")


def function(name: str, operand: DType, result: DType) -> Callable[..., Size] | None:
    """For an op, or a direction of comparison, from and to those dtypes. None if it is left to run time."""
    if operand not in DTYPES or result not in DTYPES:
        return None
    table: dict[str, Any] = _ON_FLOATS if operand in FLOATS else _ON_TRUTHS if operand.kind == "b" else _ON_INTEGERS
    found: Callable[..., Size] | None = _conversion(operand, result) if name == "convert" else table.get(name)
    if found and result == np.float32 and name in _ROUNDED:
        return lambda *operands: apply("single", found(*operands))
    return found
