"""From qint32 sums back to bytes, and the ranges for that."""

from typing import NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, quantized_types
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.quantized_types import Scheme
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import OPS, Float32, op
from opkiln.dialects.tensorflow.ops import quantization, windows
from opkiln.dialects.tensorflow.ops.quantization import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    UINT8,
    magnitude,
    require_dtype,
    scalars,
)
from opkiln.dialects.tensorflow.ops.quantize import Dequantize, QInt32, Requantized
from opkiln.signature import DType

# TensorFlow requantizes in fixed point, with this for 1.
_UNIT = 2.0**16


class OutputRange(NamedTuple):
    output_min: Tensor
    output_max: Tensor


def _to_unsigned(x: Tensor, low: Tensor, high: Tensor, new_low: Tensor, new_high: Tensor) -> Tensor:
    """TensorFlow's fixed-point factor and offset, applied in float32, which kernels fuse."""
    width = hlo.convert(new_high - new_low, FLOAT64)
    density = hlo.select(hlo.compare(width, "EQ", 0), 0, 255 / width)
    middle = (low + high) / 2 * hlo.convert(density, FLOAT32)
    start = quantization.round_away(hlo.convert(new_low, FLOAT64) * density * _UNIT) / _UNIT
    offset = hlo.convert(hlo.convert(middle, FLOAT64) - start + 0.5, FLOAT32)
    step, factor = (high - low) / 2.0**32, hlo.convert(density, FLOAT32)
    if quantized_types.wanted(Scheme(INT32, step)):
        steps = quantization.scaled(x, step) * factor
    else:
        steps = hlo.convert(x, FLOAT32) * (step * factor)
    scheme = Scheme(UINT8, (new_high - new_low) / 255, quantization.round_away(-start))
    return quantization.as_quantized(quantization.floor(steps + offset), scheme)


@op
def Requantize(
    input: QInt32,
    input_min: Float32,
    input_max: Float32,
    requested_output_min: Float32,
    requested_output_max: Float32,
    out_type: DType,
) -> Requantized:
    """qint32 values to bytes in the requested range."""
    require_dtype("out_type", out_type, (UINT8, INT8))
    scalars(input_min=input_min, input_max=input_max)
    low, high = scalars(requested_output_min=requested_output_min, requested_output_max=requested_output_max)
    require_all(hlo.compare(low, "LE", 0), "requested_output_min must not be positive", low)
    require_all(hlo.compare(low, "LE", high), "the requested range must not be reversed", low, high)
    if out_type == UINT8:
        return Requantized(_to_unsigned(input, input_min, input_max, low, high), low, high)
    real = Dequantize(input, input_min, input_max, "MIN_FIRST")
    return Requantized(quantization.quantize_min_first(real, INT8, low, high), low, high)


@op
def RequantizationRange(input: QInt32, input_min: Float32, input_max: Float32) -> OutputRange:
    """The range that the quantized values really use, from 0 or below."""
    bounds = scalars(input_min=input_min, input_max=input_max)
    ends = (hlo.reduce(input, end, tuple(range(input.ndim))) for end in ("minimum", "maximum"))
    low, high = (quantization.real_of(end, *bounds) for end in ends)
    return OutputRange(hlo.minimum(low, 0), high)


@op
def QuantizeDownAndShrinkRange(input: QInt32, input_min: Float32, input_max: Float32, out_type: DType) -> Requantized:
    """Requantize to the RequantizationRange."""
    require_dtype("out_type", out_type, (UINT8,))
    used = RequantizationRange(input, input_min, input_max)
    return Requantized(_to_unsigned(input, input_min, input_max, *used), *used)


def _channel_steps(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    windows.require_rank(4, input=x)
    require(
        low.sizes == high.sizes == (x.size(3),),
        f"input_min and input_max must have a value for each of {x.shape[3]} channels, got {low} and {high}",
    )
    return magnitude(low, high) / 2.0**31


@op
def RequantizePerChannel(
    input: QInt32,
    input_min: Float32,
    input_max: Float32,
    requested_output_min: Float32,
    requested_output_max: Float32,
    out_type: DType = UINT8,
) -> Requantized:
    """qint32 values with a range for each channel to bytes in one range, without zero points."""
    require_dtype("out_type", out_type, (UINT8, INT8))
    steps, levels = _channel_steps(input, input_min, input_max), np.iinfo(out_type).max
    bounds = scalars(requested_output_min=requested_output_min, requested_output_max=requested_output_max)
    scheme = Scheme(out_type, magnitude(*bounds) / levels)
    if quantized_types.wanted(scheme):
        return Requantized(quantized_types.quantize(quantization.scaled(input, steps), scheme), *bounds)
    return Requantized(
        quantization.saturate(quantization.scaled(input, steps / magnitude(*bounds) * levels), out_type), *bounds
    )


@op
def RequantizationRangePerChannel(
    input: QInt32, input_min: Float32, input_max: Float32, clip_value_max: float
) -> OutputRange:
    """One range for all channels, up to `clip_value_max`: from 0 if no value is negative, and else symmetric."""
    steps = _channel_steps(input, input_min, input_max)
    least, most = (hlo.convert(hlo.reduce(input, end, (0, 1, 2)), FLOAT32) for end in ("minimum", "maximum"))
    sizes = hlo.maximum(hlo.maximum(-least, most), 0) * steps
    top = hlo.clip(hlo.reduce(sizes, "maximum", (0,)), 0, clip_value_max)
    return OutputRange(hlo.select(hlo.compare(hlo.reduce(least, "minimum", (0,)), "LT", 0), -top, 0), top)


OPS["RequantizePerChannel"].needs_onednn = OPS["RequantizationRangePerChannel"].needs_onednn = True
