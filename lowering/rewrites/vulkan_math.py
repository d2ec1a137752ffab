"""The functions that Vulkan lacks or may round as it likes, spelled in plain arithmetic.

Each has a reproducer in tests/lowering/test_gpu_faults.py.
"""

import math

import numpy as np

from opkiln.dialects.stablehlo import hlo, special
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.special import where_below
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import operands, result, rewrite
from opkiln.signature import BFLOAT16, FLOATS, HALVES, dtypes

_FLOAT32, _FLOAT64, _INT32, _INT64, _UINT32 = dtypes("float32 float64 int32 int64 uint32")
_INFINITY = 0x7F800000
_MANTISSA_BITS, _BIAS = 52, 1023
# log(2) in two parts. The first is so short that its products with exponents are exact.
_LOG_2 = (0.693145751953125, 1.4286068203094173e-06)


def _two_to_the(exponent: Tensor) -> Tensor:
    biased = hlo.convert(hlo.convert(exponent, _INT32) + _BIAS, _INT64)
    return hlo.bitcast(hlo.binary("shift_left", biased, _MANTISSA_BITS), _FLOAT64)


@rewrite("exponential")
def exponential_by_series(op: Operation) -> Tensor | None:
    """Vulkan has none in float64."""
    (x,) = operands(op)
    if x.dtype != _FLOAT64:
        return None
    x = hlo.clip(x, -750, 710)
    twos = hlo.unary("floor", x * (1 / math.log(2)) + 0.5)
    series = special.polynomial(x - twos * _LOG_2[0] - twos * _LOG_2[1], [1 / math.factorial(n) for n in range(14)])
    # In two steps, since one factor could not reach the largest and the smallest results.
    half = hlo.unary("floor", twos * 0.5)
    return series * _two_to_the(half) * _two_to_the(twos - half)


@rewrite("logistic")
def logistic_by_exponential(op: Operation) -> Tensor | None:
    """IREE would spell it with the exponential that Vulkan lacks."""
    (x,) = operands(op)
    return 1 / (hlo.unary("exponential", -x) + 1) if x.dtype == _FLOAT64 else None


@rewrite("log")
def logarithm_by_series(op: Operation) -> Tensor | None:
    """Vulkan has none in float64."""
    (x,) = operands(op)
    if x.dtype != _FLOAT64:
        return None
    is_tiny = hlo.compare(x, "LT", 1e-300)
    bits = hlo.bitcast(hlo.select(is_tiny, x * 2.0**64, x), _INT64)
    # x is a power of two times a number between the roots of 1/2 and of 2.
    shifts = hlo.binary("shift_right_arithmetic", bits - int(np.float64(0.5**0.5).view(np.int64)), _MANTISSA_BITS)
    rest = hlo.bitcast(bits - hlo.binary("shift_left", shifts, _MANTISSA_BITS), _FLOAT64)
    twos = hlo.convert(hlo.convert(shifts, _INT32), _FLOAT64)
    twos, ratio = hlo.select(is_tiny, twos - 64, twos), (rest - 1) / (rest + 1)
    log = ratio * special.polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(11)]) + twos * math.log(2)
    log = hlo.select(hlo.compare(x, "EQ", 0), -math.inf, where_below(x, math.inf, log, x))
    return where_below(x, 0, math.nan, log)


def _mantissa_and_exponent(magnitude: Tensor) -> tuple[Tensor, Tensor]:
    """From a float32's bits, whole numbers m and e such that it is m * 2^(e - 150)."""
    exponent = hlo.maximum(hlo.binary("shift_right_logical", magnitude, 23), 1)
    return magnitude - hlo.binary("shift_left", exponent - 1, 23), exponent


@rewrite("remainder")
def remainder_of_mantissas(op: Operation) -> Tensor | None:
    """Vulkan's is x - y * trunc(x / y), which is NaN for an infinite y, and far off for a large quotient."""
    dtype = result(op).dtype
    if dtype not in (_FLOAT32, *HALVES):
        return None
    x, y = (hlo.convert(operand, _FLOAT32) for operand in operands(op))
    top, bottom = (hlo.binary("and", hlo.bitcast(operand, _UINT32), 0x7FFFFFFF) for operand in (x, y))
    (rest, high), (divisor, low) = _mantissa_and_exponent(top), _mantissa_and_exponent(bottom)
    divisor, gap = hlo.maximum(divisor, 1), high - hlo.minimum(high, low)
    # Long division, with the 8 bits that a word has to spare in each step.
    for _ in range(32):
        step = hlo.minimum(gap, 8)
        rest, gap = hlo.binary("remainder", hlo.binary("shift_left", rest, step), divisor), gap - step
    size = hlo.convert(rest, _FLOAT32) * 2.0**-23 * hlo.bitcast(hlo.binary("shift_left", low, 23), _FLOAT32)
    signed = hlo.select(hlo.compare(top, "LT", bottom), x, where_below(x, 0, -size, size))
    is_defined = hlo.binary("and", hlo.compare(top, "LT", _INFINITY), hlo.compare(bottom - 1, "LT", _INFINITY))
    return hlo.convert(hlo.select(is_defined, signed, math.nan), dtype)


@rewrite("multiply", "divide")
def zero_keeps_nans(op: Operation) -> Tensor | None:
    """Older lavapipe takes 0 * x and 0 / x to be 0, whatever x is."""
    (a, b), is_product = operands(op), driver.kind(op) == "multiply"
    if is_product and driver.uniform_value(b) == 0:
        a, b = b, a
    if a.dtype not in FLOATS or driver.uniform_value(a) != 0:
        return None
    is_defined = hlo.compare(hlo.unary("abs", b), *(("LT", math.inf) if is_product else ("GT", 0)))
    return hlo.select(is_defined, where_below(b, 0, -a, a), math.nan)


@rewrite("convert")
def bfloat16_by_way_of_float32(op: Operation) -> Tensor | None:
    """From a 16-bit integer it fails to compile, and with open sizes from a wider one too."""
    (x,) = operands(op)
    if result(op).dtype != BFLOAT16 or x.dtype.kind not in "iu" or x.dtype.itemsize < 2:
        return None
    return hlo.convert(hlo.barrier(hlo.convert(x, _FLOAT32)), BFLOAT16)


@rewrite("remainder")
def remainder_by_division(op: Operation) -> Tensor | None:
    """IREE takes the sign from comparing x with its absolute value, which for the least integer is itself."""
    x, y = operands(op)
    return x - hlo.binary("divide", x, y) * y if x.dtype.kind == "i" else None


VULKAN_MATH = (
    bfloat16_by_way_of_float32,
    remainder_by_division,
    zero_keeps_nans,
    exponential_by_series,
    logistic_by_exponential,
    logarithm_by_series,
    remainder_of_mantissas,
)
