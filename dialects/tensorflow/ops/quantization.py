"""What the quantized ops share: rounding to quantized values, and the arithmetic of ranges.

float64 is used only on ranges, never for each element, so it folds away wherever they are known.
"""

from functools import partial
from typing import Any

import numpy as np

from opkiln.dialects.stablehlo import hlo, quantized_types
from opkiln.dialects.stablehlo.quantized_types import Scheme
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import InvalidTypeError
from opkiln.signature import DType, dtypes

FLOAT32, FLOAT64, INT64, INT32, INT8, UINT8 = dtypes("float32 float64 int64 int32 int8 uint8")
QUANTIZED_DTYPES = dtypes("uint8 int8 uint16 int16 int32")
# float32 rounds 2^31 - 1 up, out of range. This is the largest float32 below it.
INT32_TOP = 2**31 - 128
Range = tuple[Tensor, Tensor]

round_even, round_away = partial(hlo.unary, "round_nearest_even"), partial(hlo.unary, "round_nearest_afz")
floor = partial(hlo.unary, "floor")


def require_dtype(name: str, dtype: DType, allowed: tuple[DType, ...]) -> None:
    if dtype not in allowed:
        names = [f"q{option}" if option in QUANTIZED_DTYPES else str(option) for option in allowed]
        raise InvalidTypeError(f"{name} must be {' or '.join(names)}, got {dtype}")


def scalars(**tensors: Tensor) -> tuple[Tensor, ...]:
    for name, x in tensors.items():
        require(x.ndim == 0, f"{name} must be a scalar, got {x}")
    return tuple(tensors.values())


def scalar_range(name: str, low: Tensor, high: Tensor) -> Range:
    scalars(**{f"min_{name}": low, f"max_{name}": high})
    return low, high


def magnitude(low: Tensor, high: Tensor) -> Tensor:
    return hlo.maximum(hlo.unary("abs", low), hlo.unary("abs", high))


def round_up(product: Tensor) -> Tensor:
    """To the nearest whole number, halves toward infinity."""
    return floor(hlo.unfused(product) + 0.5)


def saturate(
    x: Tensor, dtype: DType, low: int | None = None, high: int | None = None, rounding: Any = round_even
) -> Tensor:
    """Round to the nearest quantized value within [low, high], by default the limits of `dtype`."""
    limits = np.iinfo(dtype)
    most = limits.max if high is None else high
    quantized = hlo.convert(rounding(hlo.clip(x, limits.min if low is None else low, min(most, INT32_TOP))), dtype)
    return hlo.select(hlo.compare(x, "GT", INT32_TOP), most, quantized) if dtype == INT32 else quantized


def saturating_add(a: Tensor, b: Tensor) -> Tensor:
    limits = np.iinfo(a.dtype)
    return hlo.clip(a, limits.min - hlo.minimum(b, 0), limits.max - hlo.maximum(b, 0)) + b


def as_quantized(integers: Tensor, scheme: Scheme) -> Tensor:
    """Floats that the op has rounded in its own way, as quantized values."""
    if scheme.dtype != INT32 and quantized_types.wanted(scheme):
        scale, zero = scheme.along(integers.ndim)
        return quantized_types.quantize((integers - hlo.convert(zero, FLOAT32)) * scale, scheme)
    return hlo.convert(hlo.clip(integers, scheme.bounds[0], min(scheme.bounds[1], INT32_TOP)), scheme.dtype)


def scaled(quantized: Tensor, scale: Tensor) -> Tensor:
    """Quantized values without a zero point as floats, with one scale or one for each channel."""
    scheme = Scheme(quantized.dtype, scale, axis=quantized.ndim - 1)
    if quantized_types.wanted(scheme):
        return quantized_types.dequantize(quantized, scheme)
    return hlo.convert(quantized, FLOAT32) * scale


# The stock ops take a range as mode MIN_FIRST does: its start is moved to a whole number of steps from 0.
# They round as TensorFlow does at every step, since a zero point of 127.5 goes either way by the last bit.


def _steps(dtype: DType) -> int:
    return np.iinfo(dtype).max - np.iinfo(dtype).min


def _wide_width(dtype: DType, low: Tensor, high: Tensor) -> Tensor:
    """The range's width and one step more."""
    return hlo.convert(high - low, FLOAT64) * ((_steps(dtype) + 1) / _steps(dtype))


def quantized_of(real: Tensor | float, dtype: DType, low: Tensor, high: Tensor) -> Tensor:
    """The quantized value of one number, as float64, whether or not `dtype` has room for it."""
    density = hlo.select(hlo.compare(low, "EQ", high), 0, (_steps(dtype) + 1) / _wide_width(dtype, low, high))
    wide = hlo.convert(real, FLOAT64) if isinstance(real, Tensor) else real
    return round_away(density * wide) - round_away(density * hlo.convert(low, FLOAT64)) + np.iinfo(dtype).min


def clamped(quantized: Tensor, dtype: DType) -> Tensor:
    return hlo.convert(hlo.clip(quantized, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def real_of(quantized: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """What one quantized value stands for."""
    step = _wide_width(quantized.dtype, low, high) / (_steps(quantized.dtype) + 1)
    narrow = hlo.convert(step, FLOAT32)
    start = hlo.select(hlo.compare(low, "EQ", high), low, round_away(low / narrow) * narrow)
    offset = hlo.unfused((hlo.convert(quantized, FLOAT64) - np.iinfo(quantized.dtype).min) * step)
    return hlo.convert(hlo.convert(start, FLOAT64) + offset, FLOAT32)


def stock_scheme(dtype: DType, low: Tensor, high: Tensor) -> Scheme:
    return Scheme(dtype, (high - low) / _steps(dtype), clamped(quantized_of(0, dtype, low, high), INT32))


def int32_range(step: Tensor) -> Range:
    return step * -(2.0**31), step * 2.0**31


def dequantize_min_first(quantized: Tensor, low: Tensor, high: Tensor) -> Tensor:
    step = (high - low) / _steps(quantized.dtype)
    start = hlo.select(hlo.compare(step, "EQ", 0), low, round_away(low / step) * step)
    return hlo.unfused(hlo.convert(quantized, FLOAT32) * step) + (start - step * np.iinfo(quantized.dtype).min)


def quantize_min_first(real: Tensor, dtype: DType, low: Tensor, high: Tensor) -> Tensor:
    width = hlo.convert(high - low, FLOAT64 if dtype == INT32 else FLOAT32)
    density = hlo.convert(hlo.select(hlo.compare(width, "EQ", 0), 0, _steps(dtype) / width), FLOAT32)
    zero = np.iinfo(dtype).min - round_away(low * density)
    return as_quantized(round_away(real * density) + zero, Scheme(dtype, (high - low) / _steps(dtype), zero))
