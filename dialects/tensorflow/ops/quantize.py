"""Between floats and quantized values."""

from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, quantized_types
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.quantized_types import Scheme
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import OPS, Float32, Operand, op
from opkiln.dialects.tensorflow.ops.quantization import (
    FLOAT32,
    INT8,
    INT32,
    QUANTIZED_DTYPES,
    UINT8,
    as_quantized,
    dequantize_min_first,
    magnitude,
    quantize_min_first,
    require_dtype,
    round_away,
    round_even,
    saturate,
)
from opkiln.dialects.tensorflow.ops.quantization import scalar_range as scalar_range
from opkiln.signature import BFLOAT16, DType

QInt = Annotated[Tensor, Operand(QUANTIZED_DTYPES)]
QInt8 = Annotated[Tensor, Operand((UINT8, INT8))]
QInt32 = Annotated[Tensor, Operand((INT32,))]
Mode = Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"]
RoundMode = Literal["HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN"]


class Quantized(NamedTuple):
    output: Tensor
    min_output: Tensor
    max_output: Tensor


class QuantizedProduct(NamedTuple):
    out: Tensor
    min_out: Tensor
    max_out: Tensor


class Requantized(NamedTuple):
    output: Tensor
    output_min: Tensor
    output_max: Tensor


def _ranges(x: Tensor, low: Tensor, high: Tensor, mode: str, axis: int) -> tuple[Tensor, Tensor]:
    """The checked range: a scalar, or a vector along `axis`."""
    require(-1 <= axis < x.ndim, f"axis must be -1 or an axis of {x}, got {axis}")
    require(axis < 0 or mode != "MIN_FIRST", f"mode MIN_FIRST takes one range, so axis must be -1, got {axis}")
    shape = (x.size(axis),) if axis >= 0 else ()
    for name, bound in (("min_range", low), ("max_range", high)):
        fits = bound.sizes == shape or {bound.shape, shape} == {(), (1,)}
        require(fits, f"{name} must have shape {list(shape)} for axis {axis} of {x}, got {bound}")
    return hlo.reshape(low, shape), hlo.reshape(high, shape)


def _widened(x: Tensor, low: Tensor, high: Tensor, mode: str, axis: int, least: float) -> tuple[Tensor, Tensor]:
    """The range that QuantizeV2 really uses: it holds 0, and is not too narrow."""
    low, high = _ranges(x, low, high, mode, axis)
    require_all(hlo.unary("not", hlo.compare(low, "GT", high)), "min_range must not exceed max_range", low, high)
    start = hlo.minimum(low, 0)
    return start, hlo.maximum(hlo.maximum(high, start + hlo.maximum(magnitude(low, high), 1) * least), 0)


@op
def QuantizeV2(
    input: Float32,
    min_range: Float32,
    max_range: Float32,
    T: DType,
    mode: Mode = "MIN_COMBINED",
    round_mode: RoundMode = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
) -> Requantized:
    """Floats to quantized values of type `T`, with the range that they stand for."""
    require_dtype("T", T, QUANTIZED_DTYPES)
    require(mode == "SCALED" or round_mode != "HALF_TO_EVEN", f"HALF_TO_EVEN needs mode SCALED, got {mode}")
    low, high = _widened(input, min_range, max_range, mode, axis, ensure_minimum_range)
    broadcast = partial(hlo.along, axis=axis, rank=input.ndim)
    least, most = np.iinfo(T).min, np.iinfo(T).max
    if mode == "SCALED":
        least += narrow_range
        largest = float(np.finfo(np.float32).max)
        sides = [hlo.select(hlo.compare(b * q, "GT", 0), q / b, largest) for q, b in ((least, low), (most, high))]
        factor = hlo.minimum(*sides)
        low, high = least / factor, most / factor
        scaled = hlo.clip(input, broadcast(low), broadcast(high)) * broadcast(factor)
        scheme = Scheme(T, 1 / factor, axis=axis, limits=(least, most))
        rounding = round_even if round_mode == "HALF_TO_EVEN" else round_away
    elif mode == "MIN_FIRST":
        return Requantized(quantize_min_first(input, T, low, high), low, high)
    else:
        scaled = (hlo.clip(input, broadcast(low), broadcast(high)) - broadcast(low)) * broadcast(
            (most - least) / (high - low)
        )
        scaled, rounding = scaled + least, round_away
        scheme = Scheme(T, (high - low) / (most - least), hlo.constant(least, INT32), axis)
    if T == INT32 or not quantized_types.wanted(scheme):
        return Requantized(saturate(scaled, T, rounding=rounding), low, high)
    quantized = (
        quantized_types.quantize(input, scheme) if rounding is round_even else as_quantized(rounding(scaled), scheme)
    )
    return Requantized(quantized, low, high)


def _nearest(x: Tensor, density: Tensor, dtype: DType) -> Tensor:
    scheme = Scheme(dtype, 1 / density)
    return quantized_types.quantize(x, scheme) if quantized_types.wanted(scheme) else saturate(x * density, dtype)


def _onednn_quantize(input: Tensor, min_range: Tensor, max_range: Tensor, **settings: Any) -> Requantized:
    """The two forms of QuantizeV2 that oneDNN takes over, and computes its own way."""
    form = (settings["mode"], settings["round_mode"], settings["T"])
    scaled = form in [("SCALED", "HALF_TO_EVEN", dtype) for dtype in (INT8, UINT8)]
    shifted = form == ("MIN_FIRST", "HALF_AWAY_FROM_ZERO", UINT8)
    if settings["axis"] != -1 or settings["narrow_range"] or not (scaled or shifted):
        return QuantizeV2(input, min_range, max_range, **settings)
    mode, _, dtype = form
    low, high = _widened(input, min_range, max_range, mode, -1, settings["ensure_minimum_range"])
    if shifted:
        return Requantized(_nearest(input - low, 255 / (high - low), dtype), low, high)
    top = magnitude(low, high)
    levels, bottom = (127.5, -top) if dtype == INT8 else (255, hlo.constant(0, FLOAT32))
    return Requantized(_nearest(input, levels / top, dtype), bottom, top)


OPS["QuantizeV2"].onednn_emitter = _onednn_quantize


@op
def Dequantize(
    input: QInt,
    min_range: Float32,
    max_range: Float32,
    mode: Mode = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: DType = FLOAT32,
) -> Tensor:
    """Quantized values to the floats that they stand for."""
    require_dtype("dtype", dtype, (FLOAT32, BFLOAT16))
    low, high = _ranges(input, min_range, max_range, mode, axis)
    broadcast = partial(hlo.along, axis=axis, rank=input.ndim)
    least, most = np.iinfo(input.dtype).min, np.iinfo(input.dtype).max
    step, zero = (high - low) / (most - least), hlo.constant(least, FLOAT32)
    if mode == "SCALED":
        step = hlo.maximum(low / (least + narrow_range), high / most) if least else high / most
        zero = hlo.constant(0, FLOAT32)
    elif mode == "MIN_FIRST":
        zero = zero - round_away(low / step)
    scheme = Scheme(input.dtype, step, zero, axis)
    # Taking a zero point from a qint32 could overflow.
    if quantized_types.wanted(scheme) and (input.dtype != INT32 or not np.any(zero.array)):
        real = quantized_types.dequantize(input, scheme)
    elif mode == "MIN_FIRST":
        real = dequantize_min_first(input, low, high)
    else:
        quantized = hlo.convert(input, FLOAT32)
        real = (quantized if mode == "SCALED" else quantized - least) * broadcast(step)
    return hlo.convert(real + broadcast(low) if mode == "MIN_COMBINED" else real, dtype)
