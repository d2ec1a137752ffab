"""Rounding floats as quantization would. One step is a large error, so these round wherever TensorFlow does."""

from typing import Any

import numpy as np

from opkiln.conformance.reference.quantize import away, floats
from opkiln.conformance.reference.values import Array, raw_op, tensors


def _nudged(x: Any, low: Any, high: Any, num_bits: int, narrow_range: bool, divide: bool) -> Array:
    x, low, high, first, last = map(floats, (x, low, high, narrow_range, 2**num_bits - 1))
    step, per_unit = (high - low) / (last - first), (last - first) / (high - low)
    zero = floats(away(np.clip(first - low / step, first, last)))
    start, end = (first - zero) * step, (last - zero) * step
    above = np.clip(x, start, end) - start
    steps = np.floor((above / step if divide else above * per_unit) - np.floor(0.5 - start * per_unit) + 0.5)
    return floats(np.where((low == 0) & (high == 0), 0, steps * step))


@raw_op
def FakeQuantWithMinMaxArgs(
    inputs: Any, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    return _nudged(inputs, min, max, num_bits, narrow_range, divide=False)


@raw_op
def FakeQuantWithMinMaxVars(inputs: Any, min: Any, max: Any, num_bits: int = 8, narrow_range: bool = False) -> Array:
    return _nudged(inputs, min, max, num_bits, narrow_range, divide=True)


FakeQuantWithMinMaxVarsPerChannel = FakeQuantWithMinMaxArgs


def _round_slice(x: Array, bounds: tuple[Any, Any] | None, ends: Array, round_mode: str) -> Array:
    (low, high), (first, last) = bounds or (x.min(initial=np.inf), x.max(initial=-np.inf)), ends
    unlimited = np.finfo(x.dtype).max
    from_low = first / low if first * low > 0 else unlimited
    from_high = last / high if last * high > 0 else unlimited
    if from_low < from_high:
        per_unit, step = from_low, low / first
        high = last * step
    else:
        per_unit, step = from_high, high / last
        low = first * step
    steps = (np.maximum(np.minimum(x, high), low) if bounds else x) * per_unit
    return np.asarray((np.rint(steps) if round_mode == "HALF_TO_EVEN" else np.floor(steps + 0.5)) * step)


@raw_op
def QuantizeAndDequantizeV2(
    input: Any,
    input_min: Any,
    input_max: Any,
    signed_input: bool = True,
    num_bits: Any = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Array:
    x, low, high = tensors(input, input_min, input_max)
    count = 2 ** np.asarray(num_bits).item()
    ends = np.array((narrow_range - count // 2, count // 2 - 1) if signed_input else (0, count - 1), x.dtype)
    if axis < 0:
        return _round_slice(x, (low, high) if range_given else None, ends, round_mode)
    y = np.empty_like(x)
    for i, part in enumerate(np.moveaxis(x, axis, 0)):
        bounds = (low[i], high[i]) if range_given else None
        np.moveaxis(y, axis, 0)[i] = _round_slice(np.asarray(part), bounds, ends, round_mode)
    return y


@raw_op
def QuantizeAndDequantizeV3(range_given: bool = True, **given: Any) -> Array:
    return QuantizeAndDequantizeV2(range_given=range_given, **given)


QuantizeAndDequantizeV4 = QuantizeAndDequantizeV2
