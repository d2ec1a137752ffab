"""Floats rounded to what quantized values could stand for, as quantisation-aware training leaves them in a graph."""

from typing import Annotated, Literal

import numpy as np

from opkiln.dialects.stablehlo import hlo, quantized_types
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.quantized_types import Scheme
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float32, Operand, alias, op
from opkiln.dialects.tensorflow.ops import quantization
from opkiln.dialects.tensorflow.ops.quantization import FLOAT32, FLOAT64, INT64, floor
from opkiln.dialects.tensorflow.ops.quantize import QInt32

Real = Annotated[Tensor, Operand((FLOAT32, FLOAT64))]
RoundMode = Literal["HALF_TO_EVEN", "HALF_UP"]


def _real(steps: Tensor, step: Tensor, zero: Tensor, axis: int, least: int, most: int) -> Tensor:
    """steps * step, where `steps + zero` is a quantized value between `least` and `most`."""
    dtype = np.min_scalar_type(-most - 1 if least < 0 else most)
    scheme = Scheme(dtype, step, zero, axis, (least, most))
    scale, offset = scheme.along(steps.ndim)
    if dtype.itemsize <= 2 and steps.dtype == FLOAT32 and quantized_types.wanted(scheme):
        return quantized_types.dequantize(quantization.as_quantized(steps + offset, scheme), scheme)
    return steps * scale


def _fake_quant(x: Tensor, low: Tensor, high: Tensor, num_bits: int, narrow: bool, divides: bool = False) -> Tensor:
    """A step is a large error, so this keeps TensorFlow's order of operations, down to which form `divides`."""
    require(2 <= num_bits <= 16, f"num_bits must be from 2 to 16, got {num_bits}")
    least, most = int(narrow), 2**num_bits - 1
    # A range of (0, 0), which is how training starts, gives zeros.
    is_unset = hlo.compare(quantization.magnitude(low, high), "EQ", 0)
    width = hlo.select(is_unset, 1, high - low)
    step, density = width / (most - least), (most - least) / width
    zero = quantization.round_away(hlo.clip(least - low / step, least, most))
    start, end = hlo.unfused((least - zero) * step), hlo.select(is_unset, 0, (most - zero) * step)
    shifted = hlo.maximum(hlo.minimum(x, end), start) - start
    steps = floor(
        (shifted / step if divides else hlo.unfused(shifted * density)) - quantization.round_up(-start * density) + 0.5
    )
    return _real(steps, step, zero, x.ndim - 1, least, most)


@op
def FakeQuantWithMinMaxArgs(
    inputs: Float32, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    """Round to one of 2^num_bits values, in a range that is moved so that 0 is one of them."""
    require(min < max, f"min must be below max, got {min} and {max}")
    return _fake_quant(inputs, hlo.constant(min, FLOAT32), hlo.constant(max, FLOAT32), num_bits, narrow_range)


@op
def FakeQuantWithMinMaxVars(
    inputs: Float32, min: Float32, max: Float32, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    """FakeQuantWithMinMaxArgs, with the range as tensors."""
    quantization.scalars(min=min, max=max)
    return _fake_quant(inputs, min, max, num_bits, narrow_range, divides=True)


@op
def FakeQuantWithMinMaxVarsPerChannel(
    inputs: Float32, min: Float32, max: Float32, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    """FakeQuantWithMinMaxVars, with a range for each place on the last axis."""
    require(
        inputs.ndim and min.sizes == max.sizes == (inputs.size(-1),),
        f"min and max must have a value for each place on the last axis of {inputs}, got {min} and {max}",
    )
    return _fake_quant(inputs, min, max, num_bits, narrow_range)


def _range(x: Tensor, low: Tensor, high: Tensor, is_given: bool, axis: int) -> quantization.Range:
    require(-1 <= axis < x.ndim, f"axis must be -1 or an axis of {x}, got {axis}")
    shape = () if axis < 0 else (x.size(axis),)
    if not is_given:
        others = tuple(i for i in range(x.ndim) if i != axis)
        return hlo.reduce(x, "minimum", others), hlo.reduce(x, "maximum", others)
    require(
        low.sizes == high.sizes == shape,
        f"input_min and input_max must have shape {list(shape)} for axis {axis} of {x}, got {low} and {high}",
    )
    require_all(hlo.compare(low, "LE", high), "input_min must not exceed input_max", low, high)
    return low, high


def _round_trip(
    x: Tensor,
    bounds: quantization.Range,
    bits: Tensor,
    signed: bool,
    is_given: bool,
    round_mode: str,
    narrow: bool,
    axis: int,
) -> Tensor:
    low, high = _range(x, *bounds, is_given, axis)
    fits = hlo.binary("and", hlo.compare(bits, "GE", 1), hlo.compare(bits, "LE", 62 - signed))
    require_all(fits, f"num_bits must be from 1 to {62 - signed}", bits)
    count = hlo.binary("shift_left", 1, hlo.convert(bits, INT64) - int(signed))
    first, last = int(narrow) - count if signed else hlo.constant(0, INT64), count - 1
    least, most = hlo.convert(first, x.dtype), hlo.convert(last, x.dtype)
    largest = float(np.finfo(x.dtype).max)
    below, above = (hlo.select(hlo.compare(q * b, "GT", 0), q / b, largest) for q, b in ((least, low), (most, high)))
    # The side that allows the fewer steps sets the step, and the other side is moved out.
    by_low = hlo.compare(below, "LT", above)
    step = hlo.select(by_low, low / least, high / most)
    if is_given:
        ends = hlo.select(by_low, low, least * step), hlo.select(by_low, most * step, high)
        x = hlo.maximum(hlo.minimum(x, hlo.along(ends[1], axis, x.ndim)), hlo.along(ends[0], axis, x.ndim))
    rounding = quantization.round_even if round_mode == "HALF_TO_EVEN" else quantization.round_up
    scaled = x * hlo.along(hlo.minimum(below, above), axis, x.ndim)
    # With no range to clamp to, the product can overflow, and `round_up` would make that finite.
    steps = rounding(scaled) if is_given else hlo.select(hlo.compare(scaled, "EQ", -np.inf), scaled, rounding(scaled))
    if not is_given or first.array is None or last.array is None:
        return steps * hlo.along(step, axis, x.ndim)
    return _real(steps, step, hlo.constant(0, FLOAT32), axis, int(first.array), int(last.array))


@op
def QuantizeAndDequantizeV2(
    input: Real,
    input_min: Real,
    input_max: Real,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: RoundMode = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Tensor:
    """Round to multiples of a step, such that `num_bits` cover the given range, or else the input's own."""
    bits = hlo.constant(num_bits)
    return _round_trip(input, (input_min, input_max), bits, signed_input, range_given, round_mode, narrow_range, axis)


@op
def QuantizeAndDequantizeV3(
    input: Real,
    input_min: Real,
    input_max: Real,
    num_bits: QInt32,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
) -> Tensor:
    """QuantizeAndDequantizeV2, with `num_bits` as a tensor."""
    quantization.scalars(num_bits=num_bits)
    bounds = (input_min, input_max)
    return _round_trip(input, bounds, num_bits, signed_input, range_given, "HALF_TO_EVEN", narrow_range, axis)


alias("QuantizeAndDequantizeV4", QuantizeAndDequantizeV2, "QuantizeAndDequantizeV2 with another gradient.")
