"""Between floats and codes."""

from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from opkiln.dialects import hlo
from opkiln.dialects.declare import OPS, Float32, Operand, op
from opkiln.dialects.hlo import Tensor
from opkiln.errors import InvalidTypeError, require
from opkiln.signature import BFLOAT16, DType, dtypes

FLOAT32, INT32, INT8, UINT8 = dtypes("float32 int32 int8 uint8")
CODES = dtypes("uint8 int8 uint16 int16 int32")
Codes = Annotated[Tensor, Operand(CODES)]
Codes8 = Annotated[Tensor, Operand((UINT8, INT8))]
Mode = Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"]
RoundMode = Literal["HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN"]

round_even, round_away = partial(hlo.unary, "round_nearest_even"), partial(hlo.unary, "round_nearest_afz")


class Quantized(NamedTuple):
    output: Tensor
    min_output: Tensor
    max_output: Tensor


class QuantizeV2Result(NamedTuple):
    output: Tensor
    output_min: Tensor
    output_max: Tensor


def require_dtype(name: str, dtype: DType, allowed: tuple[DType, ...]) -> None:
    if dtype not in allowed:
        names = [f"q{option}" if option in CODES else str(option) for option in allowed]
        raise InvalidTypeError(f"{name} must be {' or '.join(names)}, got {dtype}")


def scalar_range(name: str, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    for prefix, x in (("min", low), ("max", high)):
        require(x.ndim == 0, f"{prefix}_{name} must be a scalar, got {x}")
    return low, high


def magnitude(low: Tensor, high: Tensor) -> Tensor:
    return hlo.maximum(hlo.unary("abs", low), hlo.unary("abs", high))


def saturate(
    x: Tensor, dtype: DType, low: int | None = None, high: int | None = None, rounding: Any = round_even
) -> Tensor:
    """Round to the nearest code within [low, high], by default the limits of `dtype`."""
    limits = np.iinfo(dtype)
    most = limits.max if high is None else high
    # float32 rounds 2^31 - 1 up, out of range: take the largest float32 below it.
    codes = hlo.convert(rounding(hlo.clip(x, limits.min if low is None else low, min(most, 2**31 - 128))), dtype)
    return hlo.select(hlo.compare(x, "GT", 2**31 - 128), most, codes) if dtype == INT32 else codes


def _ranges(x: Tensor, low: Tensor, high: Tensor, mode: str, axis: int) -> tuple[Tensor, Tensor]:
    """The checked range: a scalar, or a vector along `axis`."""
    require(-1 <= axis < x.ndim, f"axis must be -1 or an axis of {x}, got {axis}")
    require(axis < 0 or mode != "MIN_FIRST", f"mode MIN_FIRST takes one range, so axis must be -1, got {axis}")
    shape = (x.size(axis),) if axis >= 0 else ()
    for name, bound in (("min_range", low), ("max_range", high)):
        fits = bound.shape == shape or (axis < 0 and bound.shape == (1,))
        require(fits, f"{name} must have shape {list(shape)} for axis {axis} of {x}, got {bound}")
    return hlo.reshape(low, shape), hlo.reshape(high, shape)


def _widened(x: Tensor, low: Tensor, high: Tensor, mode: str, axis: int, least: float) -> tuple[Tensor, Tensor]:
    """The range that QuantizeV2 really uses: it holds 0, and is not too narrow."""
    low, high = _ranges(x, low, high, mode, axis)
    if low.array is not None and high.array is not None:
        require((low.array <= high.array).all(), f"min_range {low.array} must not exceed max_range {high.array}")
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
) -> QuantizeV2Result:
    """Floats to codes of type `T`, with the range that the codes stand for."""
    require_dtype("T", T, CODES)
    require(mode == "SCALED" or round_mode != "HALF_TO_EVEN", f"HALF_TO_EVEN needs mode SCALED, got {mode}")
    low, high = _widened(input, min_range, max_range, mode, axis, ensure_minimum_range)
    spread = partial(hlo.along, axis=axis, rank=input.ndim)
    least, most = np.iinfo(T).min, np.iinfo(T).max
    if mode == "SCALED":
        least += narrow_range
        largest = float(np.finfo(np.float32).max)
        sides = [hlo.select(hlo.compare(b * q, "GT", 0), q / b, largest) for q, b in ((least, low), (most, high))]
        factor = hlo.minimum(*sides)
        low, high = least / factor, most / factor
        scaled = hlo.clip(input, spread(low), spread(high)) * spread(factor)
        codes = saturate(scaled, T, rounding=round_even if round_mode == "HALF_TO_EVEN" else round_away)
        return QuantizeV2Result(codes, low, high)
    scale, start = spread((most - least) / (high - low)), spread(low)
    if mode == "MIN_FIRST":
        scaled = round_away(input * scale) - (round_away(start * scale) - least)
    else:
        scaled = (hlo.clip(input, start, spread(high)) - start) * scale + least
    return QuantizeV2Result(saturate(scaled, T, rounding=round_away), low, high)


def _onednn_quantize(input: Tensor, min_range: Tensor, max_range: Tensor, **settings: Any) -> QuantizeV2Result:
    """The two forms of QuantizeV2 that oneDNN takes over, and computes its own way."""
    form = (settings["mode"], settings["round_mode"], settings["T"])
    scaled = form in [("SCALED", "HALF_TO_EVEN", dtype) for dtype in (INT8, UINT8)]
    shifted = form == ("MIN_FIRST", "HALF_AWAY_FROM_ZERO", UINT8)
    if settings["axis"] != -1 or settings["narrow_range"] or not (scaled or shifted):
        return QuantizeV2(input, min_range, max_range, **settings)
    mode, _, dtype = form
    low, high = _widened(input, min_range, max_range, mode, -1, settings["ensure_minimum_range"])
    if shifted:
        return QuantizeV2Result(saturate((input - low) * (255 / (high - low)), dtype), low, high)
    top = magnitude(low, high)
    levels, bottom = (127.5, -top) if dtype == INT8 else (255, hlo.constant(0, FLOAT32))
    return QuantizeV2Result(saturate(input * (levels / top), dtype), bottom, top)


OPS["QuantizeV2"].onednn_emitter = _onednn_quantize


@op
def Dequantize(
    input: Codes,
    min_range: Float32,
    max_range: Float32,
    mode: Mode = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: DType = FLOAT32,
) -> Tensor:
    """Codes to the floats that they stand for."""
    require_dtype("dtype", dtype, (FLOAT32, BFLOAT16))
    low, high = (hlo.along(x, axis, input.ndim) for x in _ranges(input, min_range, max_range, mode, axis))
    least, most = np.iinfo(input.dtype).min, np.iinfo(input.dtype).max
    codes, step = hlo.convert(input, FLOAT32), (high - low) / (most - least)
    if mode == "SCALED":
        real = codes * (hlo.maximum(low / (least + narrow_range), high / most) if least else high / most)
    elif mode == "MIN_FIRST":
        start = hlo.select(hlo.compare(step, "EQ", 0), low, round_away(low / step) * step)
        real = codes * step + (start - step * least)
    else:
        real = (codes - least) * step + low
    return hlo.convert(real, dtype)
