"""TensorFlow's stock quantisation. Range arithmetic is float32, as it is there."""

from typing import Any, NamedTuple

import numpy as np

from opkiln.conformance.reference.pools import MaxPool
from opkiln.conformance.reference.values import Array, dtype_named, raw_op


class Quantized(NamedTuple):
    output: Array
    min_output: Array
    max_output: Array


class Requantized(NamedTuple):
    output: Array
    output_min: Array
    output_max: Array


class QuantizedProduct(NamedTuple):
    out: Array
    min_out: Array
    max_out: Array


class Span(NamedTuple):
    output_min: Array
    output_max: Array


def floats(value: Any) -> Array:
    return np.asarray(value, np.float32)


def clamp_to(whole: Array, dtype: Any) -> Array:
    return np.asarray(np.clip(np.asarray(whole, np.float64), np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)


def away(x: Any) -> Array:
    """Round halves away from zero, in float64."""
    size = np.abs(np.asarray(x, np.float64))
    return np.asarray(np.copysign(np.floor(size) + (size % 1 >= 0.5), x))


def _away(x: Array) -> Array:
    return floats(away(x))


def _per_slice(bound: Any, axis: int, rank: int) -> Array:
    return floats(bound).reshape([-1] + [1] * (rank - 1 - axis) if axis >= 0 else [])


@raw_op
def QuantizeV2(
    input: Any,
    min_range: Any,
    max_range: Any,
    T: Any,
    mode: str = "MIN_COMBINED",
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
) -> Requantized:
    x, dtype = floats(input), dtype_named(T)
    first, last = floats(np.iinfo(dtype).min), floats(np.iinfo(dtype).max)
    given_low, given_high = (_per_slice(bound, axis, x.ndim) for bound in (min_range, max_range))
    least_width = floats(ensure_minimum_range) * np.maximum(1, np.maximum(abs(given_low), abs(given_high)))
    low = np.minimum(given_low, 0)
    high = np.maximum(0, np.maximum(given_high, low + least_width))
    per_unit = (last - first) / (high - low)
    if mode == "MIN_COMBINED":
        quantized = _away((np.clip(x, low, high) - low) * per_unit + first)
    elif mode == "MIN_FIRST":
        quantized = _away(x * per_unit) - _away(low * per_unit) + first
    else:
        first = first + narrow_range
        sides = np.stack([first / low, last / high])
        per_unit = np.where(sides > 0, sides, np.inf).min(0).clip(max=np.finfo(np.float32).max)
        low, high = first / per_unit, last / per_unit
        quantized = (np.rint if round_mode == "HALF_TO_EVEN" else _away)(np.clip(x, low, high) * per_unit)
    return Requantized(clamp_to(quantized, dtype), *(floats(b).reshape(-1 if axis >= 0 else ()) for b in (low, high)))


@raw_op
def Dequantize(
    input: Any,
    min_range: Any,
    max_range: Any,
    mode: str = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: Any = "float32",
) -> Array:
    quantized = np.asarray(input)
    first, last = np.iinfo(quantized.dtype).min, np.iinfo(quantized.dtype).max
    low, high = (_per_slice(bound, axis, quantized.ndim) for bound in (min_range, max_range))
    step, wide = (high - low) / floats(last - first), quantized.astype(np.float64)
    if mode == "SCALED":
        real = wide * (np.maximum(low / (first + narrow_range), high / last) if first else high / last)
    else:
        snapped = np.where(step == 0, low, _away(low / step) * step)
        real = (snapped if mode == "MIN_FIRST" else low) + (wide - first) * step
    return np.asarray(real).astype(dtype_named(dtype))


@raw_op
def QuantizedMaxPool(input: Any, min_input: Any, max_input: Any, ksize: Any, strides: Any, padding: str) -> Quantized:
    pooled = MaxPool(input=input, ksize=ksize, strides=strides, padding=padding)
    return Quantized(pooled, floats(min_input), floats(max_input))
