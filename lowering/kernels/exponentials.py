"""Exponentials, logarithms and the activations made of them, on float32 vectors. Each is within 1e-6 of its value."""

import math

import numpy as np

from opkiln.lowering.kernels.code import Vec

_INT32 = np.dtype(np.int32)
# log(2), with a first part so short that its multiples are exact.
_LOG2_HIGH = round(math.log(2) * 512) / 512
_LOG2_LOW = math.log(2) - _LOG2_HIGH
# Adding this rounds to a whole number n, and leaves in the lowest bits the exponent field of 2 ** (n - 1).
_ROUNDER = 1.5 * 2**23 + 126
_NODES = np.polynomial.chebyshev.chebpts1(6) * math.log(2) / 2
# Of (exp(r) - 1) / r. Rounded, so that they do not depend on the machine's linear algebra.
_COEFFICIENTS = [round(float(c), 8) for c in np.polynomial.polynomial.polyfit(_NODES, np.expm1(_NODES) / _NODES, 5)]


def _polynomial(x: Vec, coefficients: list[float]) -> Vec:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.like(coefficient).add_product(total, x)
    return total


def _parts(x: Vec, most: float = 89) -> tuple[Vec, Vec]:
    """h and p such that exp(x) = 2 h (1 + p). Halved, since 2 ** 128 is not a float32 but some of its multiples are."""
    x = x.maximum(x.like(-87.5), is_number=True).minimum(x.like(most), is_number=True)
    rounded = x.like(_ROUNDER).add_product(x, x.like(1 / math.log(2)))
    n = rounded - _ROUNDER
    r = x.add_product(n, x.like(-_LOG2_HIGH)).add_product(n, x.like(-_LOG2_LOW))
    return (rounded.bitcast(_INT32) * (1 << 23)).bitcast(x.dtype), _polynomial(r, _COEFFICIENTS) * r


def exponential(x: Vec) -> Vec:
    half, p = _parts(x)
    return half * x.like(2).add_product(p, x.like(2))


def exponential_minus_one(x: Vec, most: float = 89) -> Vec:
    half, p = _parts(x, most)
    return (half - 0.5).add_product(half, p) * 2


def logistic(x: Vec) -> Vec:
    half, p = _parts(-x)
    return x.like(0.5) / (half + 0.5).add_product(half, p)


def tanh(x: Vec) -> Vec:
    grown = exponential_minus_one(x + x, most=20)
    return grown / (grown + 2)


def log(x: Vec) -> Vec:
    """x is m times 2 ** n, with m within a factor of sqrt(2) of 1, where log(m) = 2 atanh(s) converges quickly."""
    bits = x.bitcast(_INT32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(_INT32))).apply("arith.shrsi", bits.like(23))
    m, n = (bits - exponent * (1 << 23)).bitcast(x.dtype), exponent.apply("arith.sitofp", dtype=x.dtype)
    s = (m - 1) / (m + 1)
    usual = (s * _polynomial(s * s, [2 / k for k in (1, 3, 5, 7)])).add_product(n, x.like(math.log(2)))
    edge = x.compare("OLT", x.like(0)).select(x.like(math.nan), x.like(-math.inf))
    finite = x.compare("OLT", x.like(float(np.finfo(x.dtype).tiny))).select(edge, usual)
    return x.compare("OLT", x.like(math.inf)).select(finite, x)


def log_plus_one(x: Vec) -> Vec:
    """With what the sum's rounding loses of a small x added back."""
    rounded = x + 1
    is_small = abs(x).compare("OLT", x.like(0.5))
    return log(rounded) + is_small.select((x - (rounded - 1)) / rounded, x.like(0))
