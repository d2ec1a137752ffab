"""Floats among symbolic sizes, as in `int(height * 0.75)`. A float travels as the bits of a float64."""

from collections.abc import Callable
from typing import Any

import numpy as np

# A conversion to an integer is first limited to this magnitude.
LARGEST = 2.0**50
EXTRA_BITS = 29  # In the mantissa of a float64, beside that of a float32.


def bits(number: Any) -> int:
    return int(np.float64(number).view(np.int64))


def number(word: int) -> np.float64:
    return np.int64(word).view(np.float64)


def _on_bits(function: Callable[..., Any]) -> Callable[..., int]:
    return np.errstate(all="ignore")(lambda *words: bits(function(*map(number, words))))


FUNCTIONS: dict[str, Callable[..., int]] = {
    "float": bits,
    "int": lambda word: int(np.fmin(np.fmax(number(word), -LARGEST), LARGEST)),
    "fless": lambda a, b: int(number(a) < number(b)),
    # Rounding the float64 result of these gives just what float32 arithmetic does.
    "single": _on_bits(np.float32),
    "fadd": _on_bits(np.add),
    "fmul": _on_bits(np.multiply),
    "fdiv": _on_bits(np.divide),
    "ffloor": _on_bits(np.floor),
    "fround": _on_bits(np.rint),
}
