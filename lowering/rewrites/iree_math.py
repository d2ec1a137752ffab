"""The functions that IREE gets wrong or cannot link, spelled in ops that it gets right.

Each has a reproducer in tests/lowering/test_iree_faults.py.
"""

import math
from collections.abc import Iterator

import numpy as np

from opkiln.dialects.stablehlo import hlo, special
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.special import magnitude, where_below
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import operands, result, rewrite
from opkiln.signature import FLOATS, HALVES, INTEGERS, dtypes

_FLOAT32, _FLOAT64 = dtypes("float32 float64")
# The first bits of 1 / pi: enough for any float32 angle, and for float64 angles up to `_LARGEST_ANGLE`.
_ONE_OVER_PI, _PI_BITS, _LARGEST_ANGLE = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28, 208, 1e45
# Each takes 25 bits off the quotient.
_REMAINDER_STEPS = 8


def _bits(x: Tensor) -> Tensor:
    return hlo.bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))


def _has_sign(x: Tensor) -> Tensor:
    """Minus zero has one too."""
    return hlo.compare(_bits(x), "LT", 0)


def _is_whole(x: Tensor) -> Tensor:
    return hlo.compare(hlo.unary("floor", x), "EQ", x)


def _half_width(x: Tensor) -> int:
    """A number of bits whose product with the rest of a mantissa is exact."""
    return (int(np.finfo(x.dtype).nmant) + 1) // 2


def _leading_half(x: Tensor) -> Tensor:
    return hlo.bitcast(hlo.binary("and", _bits(x), -1 << (np.finfo(x.dtype).nmant + 1 - _half_width(x))), x.dtype)


def _widened(op: Operation) -> list[Tensor]:
    return [hlo.convert(x, _FLOAT32) if x.dtype in HALVES else x for x in operands(op)]


def _over_pi(x: Tensor) -> Iterator[Tensor]:
    """Exact products that add up to x / pi."""
    width, head = _half_width(x), _leading_half(x)
    for end in range(width, (_PI_BITS if x.dtype == _FLOAT64 else 160) + 1, width):
        piece = _ONE_OVER_PI >> (_PI_BITS - end) & (1 << width) - 1
        # The last pieces would be too small for a float32, so x takes a share of their scale.
        share = 64 * (end > 100)
        for half in (head, x - head):
            yield (half * 2.0**-share if share else half) * math.ldexp(piece, share - end)


@rewrite("sine", "cosine")
def sine_by_half_turns(op: Operation) -> Tensor | None:
    """In float32 the error grows with the angle, until results lie far outside [-1, 1]. float64 does not link."""
    if result(op).dtype not in FLOATS:
        return None
    (x,) = _widened(op)
    # x / pi as a whole number and a rest, summed so that nothing is lost when terms nearly cancel.
    whole, rest = hlo.constant(0, x.dtype), hlo.constant(0.5 * (driver.kind(op) == "cosine"), x.dtype)
    for term in _over_pi(x):
        nearest = hlo.unary("round_nearest_even", term * 0.5) * 2
        rest = rest + (term - nearest)
        carry = hlo.unary("round_nearest_even", rest)
        whole, rest = whole + carry, rest - carry
    terms = range(11 if x.dtype == _FLOAT64 else 7)
    series = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in terms]
    sine = hlo.clip(rest * special.polynomial(rest * rest, series), -1, 1)
    sine = hlo.select(_is_whole(whole * 0.5), sine, -sine)
    return (
        where_below(magnitude(x), _LARGEST_ANGLE, sine, math.nan)
        if x.dtype == _FLOAT64
        else hlo.convert(sine, result(op).dtype)
    )


def _power(x: Tensor, y: Tensor) -> Tensor:
    size = hlo.unary("exponential", y * hlo.unary("log", magnitude(x)))
    is_whole = hlo.binary("and", hlo.binary("and", _is_whole(x), _is_whole(y)), hlo.compare(y, "GE", 0))
    size = hlo.select(is_whole, hlo.unary("round_nearest_even", size), size)
    size = hlo.select(hlo.compare(magnitude(x), "EQ", 1), 1, size)
    signed = hlo.select(_has_sign(x), hlo.select(_is_whole(y * 0.5), size, -size), size)
    has_no_root = hlo.binary("and", hlo.compare(x, "LT", 0), hlo.compare(x, "GT", -math.inf))
    power = hlo.select(_is_whole(y), signed, hlo.select(has_no_root, math.nan, size))
    return hlo.select(hlo.compare(y, "EQ", 0), 1, power)


@rewrite("power")
def power_by_logarithm(op: Operation) -> Tensor | None:
    """0 to the power of 0 is NaN, and so are some powers of negative numbers."""
    return hlo.convert(_power(*_widened(op)), result(op).dtype) if result(op).dtype in FLOATS else None


@rewrite("power")
def power_in_float64(op: Operation) -> Tensor | None:
    """The exponential magnifies the logarithm's rounding, so in float32 large powers lose two digits."""
    if result(op).dtype != _FLOAT32:
        return None
    return hlo.convert(_power(*(hlo.convert(x, _FLOAT64) for x in operands(op))), _FLOAT32)


@rewrite("power")
def power_by_squaring(op: Operation) -> Tensor | None:
    """Only the last six bits of an integer exponent are read."""
    x, y = operands(op)
    if x.dtype not in INTEGERS:
        return None
    total, square = hlo.constant(1, x.dtype), x
    for bit in range(np.iinfo(x.dtype).max.bit_length()):
        total = hlo.select(hlo.compare(hlo.binary("and", y, 1 << bit), "NE", 0), total * square, total)
        square = square * square
    if x.dtype.kind == "u":
        return total
    return hlo.select(hlo.binary("and", hlo.compare(y, "LT", 0), hlo.compare(magnitude(x), "NE", 1)), 0, total)


def _atan_slope(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


@rewrite("atan2")
def atan2_by_octants(op: Operation) -> Tensor | None:
    """Zeros and infinities give NaN or the wrong sign. float64 does not link."""
    dtype = result(op).dtype
    if dtype not in FLOATS:
        return None
    y, x = _widened(op)
    low, high = hlo.minimum(magnitude(x), magnitude(y)), hlo.maximum(magnitude(x), magnitude(y))
    ratio = hlo.select(hlo.compare(high, "EQ", 0), 0, hlo.select(hlo.compare(low, "EQ", high), 1, low / high))
    angle = ratio * special.fitted(_atan_slope, ratio * ratio, 0, 1, (9, 21))
    angle = hlo.select(hlo.compare(magnitude(y), "GT", magnitude(x)), math.pi / 2 - angle, angle)
    angle = hlo.select(_has_sign(x), math.pi - angle, angle)
    return hlo.convert(hlo.select(_has_sign(y), -angle, angle), dtype)


@rewrite("exponential_minus_one")
def expm1_by_series(op: Operation) -> Tensor | None:
    """In float64 it is exp(x) - 1, which loses the digits of a small x."""
    (x,) = operands(op)
    if x.dtype != _FLOAT64:
        return None
    series = x * special.polynomial(x, [1 / math.factorial(n) for n in range(1, 14)])
    return where_below(magnitude(x), 0.25, series, hlo.unary("exponential", x) - 1)


@rewrite("log_plus_one")
def log1p_corrected(op: Operation) -> Tensor | None:
    """In float64 it is log(1 + x), which loses the digits of a small x."""
    (x,) = operands(op)
    if x.dtype != _FLOAT64:
        return None
    rounded = x + 1
    log = hlo.unary("log", rounded)
    return where_below(magnitude(x), 0.5, log + (x - (rounded - 1)) / rounded, log)


@rewrite("tanh")
def tanh_by_expm1(op: Operation) -> Tensor | None:
    """float64 does not link."""
    (x,) = operands(op)
    if x.dtype != _FLOAT64:
        return None
    grown = hlo.unary("exponential_minus_one", hlo.minimum(x, 20) * 2)
    return grown / (grown + 2)


@rewrite("remainder")
def remainder_by_long_division(op: Operation) -> Tensor | None:
    """float64 does not link. This is exact for quotients up to 2 to the power of 200, and NaN for larger ones."""
    x, y = operands(op)
    if x.dtype != _FLOAT64:
        return None
    rest, divisor = magnitude(x), magnitude(y)
    head = _leading_half(divisor)
    for _ in range(_REMAINDER_STEPS):
        quotient = _leading_half(hlo.unary("floor", rest / divisor))
        rest = rest - quotient * head - quotient * (divisor - head)
    rest = where_below(rest, 0, rest + divisor, rest)
    rest = hlo.select(hlo.compare(magnitude(rest), "LT", divisor), rest, math.nan)
    return hlo.select(hlo.compare(magnitude(x), "LT", divisor), x, hlo.select(_has_sign(x), -rest, rest))


MATH_FAULTS = [
    sine_by_half_turns,
    power_in_float64,
    power_by_logarithm,
    power_by_squaring,
    atan2_by_octants,
    expm1_by_series,
    log1p_corrected,
    tanh_by_expm1,
    remainder_by_long_division,
]
