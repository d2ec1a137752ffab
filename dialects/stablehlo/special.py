"""Functions that StableHLO lacks, spelled in ops that it has, for float32 and float64."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.tensor import Tensor

# B(2), B(4) and so on, for Stirling's series, which reaches float64's precision from `_STIRLING_FROM` up.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_STIRLING_FROM = 10
_DIGAMMA_ROOT = 1.4616321449683623


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    def sampled(points: Any) -> Any:
        return [function(low + (high - low) * (point + 1) / 2) for point in points]

    return [float(c) for c in Chebyshev.interpolate(sampled, degree).convert(kind=Polynomial).coef]


def fitted(function: Callable[[float], float], x: Tensor, low: float, high: float, degrees: tuple[int, int]) -> Tensor:
    """A polynomial that follows a smooth function between two bounds. The degrees are for float32 and float64."""
    centred = x * (2 / (high - low)) - (high + low) / (high - low)
    return polynomial(centred, _fit(function, low, high, degrees[x.dtype == np.float64]))


def where_below(x: Tensor, bound: float, then: Tensor | float, otherwise: Tensor | float) -> Tensor:
    return hlo.select(hlo.compare(x, "LT", bound), then, otherwise)


def magnitude(x: Tensor) -> Tensor:
    return hlo.unary("abs", x)


def _log(x: Tensor) -> Tensor:
    return hlo.unary("log", x)


def _odd(x: Tensor, of_magnitude: Tensor) -> Tensor:
    return where_below(x, 0, -of_magnitude, of_magnitude)


def _erfc_tail(t: float) -> float:
    """erfc(a) exp(a^2) / t, which is smooth in t = 2 / (2 + a)."""
    a = 2 / t - 2
    if a < 3:
        return math.erfc(a) * math.exp(a * a) / t
    # Laplace's continued fraction.
    return 1 / (functools.reduce(lambda rest, k: a + k / 2 / rest, range(100, 0, -1), a) * math.sqrt(math.pi) * t)


def _erfc_of_magnitude(x: Tensor) -> Tensor:
    t = 2 / (magnitude(x) + 2)
    return hlo.unary("exponential", -(x * x)) * t * fitted(_erfc_tail, t, 0, 1, (10, 26))


def erfc(x: Tensor) -> Tensor:
    tail = _erfc_of_magnitude(x)
    return where_below(x, 0, 2 - tail, tail)


def erf(x: Tensor) -> Tensor:
    terms = range(12 if x.dtype == np.float64 else 6)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    return where_below(magnitude(x), 0.5, x * polynomial(x * x, series), _odd(x, 1 - _erfc_of_magnitude(x)))


def tan(x: Tensor) -> Tensor:
    return hlo.unary("sine", x) / hlo.unary("cosine", x)


def _other_leg(x: Tensor) -> Tensor:
    return hlo.unary("sqrt", (1 - x) * (1 + x))


def asin(x: Tensor) -> Tensor:
    return hlo.binary("atan2", x, _other_leg(x))


def acos(x: Tensor) -> Tensor:
    return hlo.binary("atan2", _other_leg(x), x)


def atan(x: Tensor) -> Tensor:
    return hlo.binary("atan2", x, 1)


def cosh(x: Tensor) -> Tensor:
    # exp(x) would overflow before half of it does.
    root = hlo.unary("exponential", magnitude(x) * 0.5)
    return root * 0.5 * root + 0.5 / root / root


def sinh(x: Tensor) -> Tensor:
    grown = hlo.unary("exponential_minus_one", magnitude(x))
    return _odd(x, where_below(magnitude(x), 20, (grown + grown / (grown + 1)) * 0.5, cosh(x)))


def asinh(x: Tensor) -> Tensor:
    a = magnitude(x)
    near = hlo.unary("log_plus_one", a + a * a / (hlo.unary("sqrt", a * a + 1) + 1))
    return _odd(x, where_below(a, 1e9, near, _log(a) + math.log(2)))


def acosh(x: Tensor) -> Tensor:
    near = hlo.unary("log_plus_one", (x - 1) + hlo.unary("sqrt", x - 1) * hlo.unary("sqrt", x + 1))
    return where_below(x, 1e9, near, _log(x) + math.log(2))


def atanh(x: Tensor) -> Tensor:
    return (hlo.unary("log_plus_one", x) - hlo.unary("log_plus_one", -x)) * 0.5


def _half_turns(x: Tensor) -> Tensor:
    """pi x, less a whole number of half turns."""
    return (x - hlo.unary("round_nearest_even", x)) * math.pi


def _lgamma_slope(t: float) -> float:
    return math.lgamma(2 + t) / t


def lgamma(x: Tensor) -> Tensor:
    z = where_below(x, 0.5, 1 - x, x)
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
    far = (z - 0.5) * (_log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + polynomial(1 / (z * z), terms) / z
    # Below that, step to within a half of 2. A fit there keeps the zeros at 1 and 2 exact.
    t, product = z - hlo.unary("floor", z + 0.5), where_below(z, 1.5, 1 / z, 1)
    for step in range(1, _STIRLING_FROM - 1):
        product = where_below(z, step + 1.5, product, product * (z - step))
    near = t * fitted(_lgamma_slope, t, -0.5, 0.5, (7, 17)) + _log(product)
    positive = where_below(z, _STIRLING_FROM, near, far)
    reflected = -_log(magnitude(hlo.unary("sine", _half_turns(x))) / math.pi) - positive
    return hlo.select(hlo.compare(magnitude(x), "EQ", math.inf), math.inf, where_below(x, 0.5, reflected, positive))


def digamma(x: Tensor) -> Tensor:
    z = where_below(x, 0, 1 - x, x)
    terms = [0.0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))]

    def tail(far: Tensor) -> Tensor:
        return 0.5 / far + polynomial(1 / (far * far), terms)

    # Each term is taken less its value at the function's root, so that nothing cancels near there.
    offset, far_root = z - _DIGAMMA_ROOT, _DIGAMMA_ROOT + _STIRLING_FROM
    tails = tail(hlo.constant(far_root, x.dtype)) - tail(z + _STIRLING_FROM)
    total = hlo.unary("log_plus_one", offset / far_root) + tails
    for step in reversed(range(_STIRLING_FROM)):
        total = total + offset / (z + step) / (_DIGAMMA_ROOT + step)
    total = where_below(z, math.inf, total, z)
    angle = _half_turns(x)
    total = hlo.select(hlo.compare(x, "EQ", 0), -math.inf, total)
    return where_below(x, 0, hlo.select(hlo.compare(angle, "EQ", 0), math.nan, total - math.pi / tan(angle)), total)
