"""Correctly rounded arithmetic, in all four of PTX's rounding modes.

Narrow floats are computed in float64 and rounded to odd there, after which a second rounding does no harm.
"""

import ctypes
import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

import numpy as np

from emulator.lanes import Array, DType, bits


def exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The nearest sum, and what it lacks (Knuth's TwoSum)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def to_odd(nearest: Array, error: Array) -> Array:
    above, below = error > 0, error < 0
    too_large = np.where(np.signbit(nearest), above, below)
    odd: Array = (bits(nearest) - too_large) | (above | below)
    return odd.view(nearest.dtype)


def directed(nearest: Array, error: Array, mode: str) -> Array:
    """Steps from the nearest value to its neighbour, where the sign of the error and the mode ask for it."""
    negative = np.signbit(nearest)
    too_large, too_small = np.where(negative, error > 0, error < 0), np.where(negative, error < 0, error > 0)
    away = {"rz": np.zeros_like(negative), "rp": ~negative, "rm": negative}[mode]
    stepped: Array = bits(nearest) + (too_small & away) - (too_large & ~away)
    return stepped.view(nearest.dtype)


def narrowed(value: Array, dtype: DType, mode: str = "rn") -> Array:
    nearest = value.astype(dtype)
    if dtype.itemsize == 2 and value.itemsize == 8:
        # ml_dtypes would round twice on the way to bfloat16.
        single = value.astype(np.float32)
        nearest = to_odd(single, value - single).astype(dtype)
    return nearest if mode == "rn" else directed(nearest, value - nearest.astype(value.dtype), mode)


def _with_zero_sign(result: Array, a: Array, b: Array, mode: str) -> Array:
    """A sum that cancels exactly is -0 when rounding down."""
    return np.where((a == -b) & (result == 0), -(-a - b).astype(result.dtype), result) if mode == "rm" else result


def add(a: Array, b: Array, dtype: DType, mode: str) -> Array:
    a, b = a.astype(np.float64), b.astype(np.float64)
    total, error = exact_sum(a, b)
    if dtype.itemsize < 8:
        return _with_zero_sign(narrowed(to_odd(total, error), dtype, mode), a, b, mode)
    error = np.where(np.isinf(total) & np.isfinite(a) & np.isfinite(b), -total, error)
    return total if mode == "rn" else _with_zero_sign(directed(total, error, mode), a, b, mode)


def fma(a: Array, b: Array, c: Array, mode: str = "rn") -> Array:
    if a.itemsize == 8:
        return in_float64(_fma64(a, b, c), mode, lambda result, a, b, c: a * b + c - result, a, b, c)
    return add(a.astype(np.float64) * b.astype(np.float64), c, a.dtype, mode)


def fma32(a: Array, b: Array, c: Array) -> Array:
    """Rounding twice differs from rounding once only on a tie between two float32s, or among subnormals."""
    total = a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)
    try:
        with np.errstate(under="raise"):
            result = total.astype(np.float32)
    except FloatingPointError:
        return fma(a, b, c)
    dropped = bits(total).astype(np.uint32)
    dropped <<= 3
    if dropped.view(np.int32).min() == -(2**31):
        ties = np.unravel_index(np.flatnonzero(dropped == 2**31), total.shape)
        a, b, c = (np.broadcast_to(each, total.shape)[ties] for each in (a, b, c))
        result[ties] = fma(a, b, c)
    return result


@cache
def _libm_fma() -> Callable[..., float]:
    return ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", ctypes.CDLL("libm.so.6")))


def _halves(value: Array) -> tuple[Array, Array]:
    scaled = value * (2**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def _fma64(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's emulation, and the C library where that would overflow or underflow."""
    a, b, c = np.broadcast_arrays(a, b, c)
    (a1, a0), (b1, b0), product = _halves(a), _halves(b), a * b
    total, error = exact_sum(c, product)
    rest = to_odd(*exact_sum(error, a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0))
    plain = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b) | np.isnan(c)
    result = np.where(plain, total, total + rest)
    extreme = ~plain & (~np.isfinite(result) | (np.abs(product) < 2.0**-900))
    result[extreme] = list(map(_libm_fma(), *(each[extreme].tolist() for each in (a, b, c))))
    return result


def in_float64(nearest: Array, mode: str, error: Callable[..., Fraction], *operands: Array) -> Array:
    """Directed rounding of a float64 is rare, so the sign of its error is found with fractions, lane by lane."""
    if mode == "rn":
        return nearest

    def sign(result: float, *values: float) -> float:
        if math.isnan(result) or not all(map(math.isfinite, values)):
            return 0.0
        try:
            exact = error(Fraction(result if math.isfinite(result) else 0), *map(Fraction, values))
        except ZeroDivisionError:
            return 0.0
        return -result if math.isinf(result) else float((exact > 0) - (exact < 0))

    return directed(nearest, np.vectorize(sign, [np.float64])(nearest, *operands), mode)
