"""What StableHLO's elementwise ops compute on NumPy arrays, and when that is worth doing at compile time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkiln.signature import Array, DType

# Folding may make a constant of this many elements, or one this many times as large as those it is made from.
_FOLDED_ELEMENTS, _FOLDED_GROWTH = 1 << 20, 16


def stored(array: Array) -> Array:
    """The array, with a size of 1 along each axis that only repeats it."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def is_worthwhile(arrays: Sequence[Array], elements: int) -> bool:
    return elements <= _FOLDED_ELEMENTS or elements <= _FOLDED_GROWTH * sum(stored(array).size for array in arrays)


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return whole + np.trunc(2 * np.where(np.isfinite(x), x - whole, 0))


def _divide(a: Array, b: Array) -> Any:
    """An integer divided by 0 has all bits set, as in XLA and IREE."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b) if a.dtype.kind in "iu" else a / b


def _remainder(a: Array, b: Array) -> Any:
    return np.where(b == 0, a, np.fmod(a, b)) if a.dtype.kind in "iu" else np.fmod(a, b)


def _power(a: Array, b: Array) -> Any:
    return np.where((b < 0) & (abs(a) != 1), 0, a ** abs(b)) if a.dtype.kind == "i" else a**b


UNARY: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "negate": np.negative,
    "floor": np.floor,
    "round_nearest_even": np.rint,
    "round_nearest_afz": _round_away,
    "ceil": np.ceil,
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "log": np.log,
    "log_plus_one": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "sine": np.sin,
    "cosine": np.cos,
    "sign": np.sign,
    "not": np.invert,
    "real": np.real,
    "imag": np.imag,
}
BINARY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": _remainder,
    "atan2": np.arctan2,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "xor": np.bitwise_xor,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "power": _power,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": lambda a, b: (a.view(f"u{a.itemsize}") >> b.view(f"u{a.itemsize}")).view(a.dtype),
}
COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "LT": np.less,
    "LE": np.less_equal,
}


def identity_of(combiner: str, dtype: DType) -> Any:
    """The value that `combiner`, an op of `BINARY`, leaves others unchanged by."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    return {"add": 0, "or": 0, "multiply": 1, "and": 1, "maximum": low, "minimum": high}[combiner]
