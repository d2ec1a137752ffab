"""The Uniform ops: zero points are subtracted first, sums are exact, and rescaling is in Python's integers."""

import math
from typing import Any

import numpy as np

from opkiln.conformance.reference.quantize import away, floats
from opkiln.conformance.reference.sliding import correlate, frame
from opkiln.conformance.reference.values import Array, dtype_named, raw_op
from opkiln.conformance.reference.xla import _dilate, _lists

Given = dict[str, Any]


def _numbers(given: Given, prefix: str, rank: int, axis: int | None = None) -> tuple[Array, Array]:
    """A tensor's scales and zero points as float64, lying along its quantization axis or along `axis`."""
    axis = given.get(f"{prefix}quantization_axis", -1) if axis is None else axis
    scales, zeros = floats(given[f"{prefix}scales"]), np.asarray(given[f"{prefix}zero_points"])
    shape = [-1] + [1] * (rank - 1 - axis) if scales.ndim else []
    return scales.astype(np.float64).reshape(shape), zeros.astype(np.float64).reshape(shape)


def _centred(given: Given, name: str, prefix: str) -> tuple[Array, Array]:
    """Quantized values less their zero points, and their scales."""
    quantized = np.asarray(given[name], np.float64)
    scales, zeros = _numbers(given, prefix, quantized.ndim)
    return quantized - zeros, scales


def _finish(steps: Any, given: Given, prefix: str, dtype: Any) -> Array:
    quantized = steps + _numbers(given, prefix, np.ndim(steps))[1]
    limits = (given[f"{prefix}quantization_{end}_val"] for end in ("min", "max"))
    return np.asarray(np.clip(quantized, *limits)).astype(dtype_named(dtype))


def _rescaled(steps: Array, scales: Array, given: Given, rank: int) -> Array:
    fraction, exponent = np.frexp(scales / _numbers(given, "output_", rank)[0])
    whole, factor, shift = (
        np.asarray(x).astype(np.int64).astype(object) for x in (steps, away(fraction * 2**31), 31 - exponent)
    )
    return np.asarray((whole * factor + 2 ** (shift - 1)) >> shift, np.float64).clip(-(2**31), 2**31 - 1)


@raw_op
def UniformQuantize(input: Any, Tout: Any, **given: Any) -> Array:
    x = floats(input)
    return _finish(np.floor(x * (1 / floats(_numbers(given, "", x.ndim)[0])) + 0.5), given, "", Tout)


@raw_op
def UniformDequantize(**given: Any) -> Array:
    steps, scales = _centred(given, "input", "")
    return floats(floats(steps) * scales)


@raw_op
def UniformRequantize(Tout: Any, **given: Any) -> Array:
    steps, scales = _centred(given, "input", "input_")
    return _finish(_rescaled(steps, scales, given, np.ndim(steps)), given, "output_", Tout)


@raw_op
def UniformQuantizedAdd(**given: Any) -> Array:
    rank = max(np.ndim(given["lhs"]), np.ndim(given["rhs"]))
    lhs, rhs = (_rescaled(*_centred(given, name, f"{name}_"), given, rank) for name in ("lhs", "rhs"))
    return _finish(lhs + rhs, given, "output_", "qint32")


@raw_op
def UniformQuantizedClipByValue(operand: Any, min: Any, max: Any, **given: Any) -> Array:
    shape = _numbers(given, "", np.ndim(operand))[0].shape
    return np.asarray(np.clip(operand, np.reshape(min, shape), np.reshape(max, shape)), np.int32)


def _quantized_items(x: Array) -> tuple[Array, Array]:
    """Each item's int8 values less their zero point, and each item's scale."""
    steps, scales = np.zeros(x.shape), np.ones(len(x), np.float32)
    for i, item in enumerate(x):
        low, high = float(item.min(initial=0)), float(item.max(initial=0))
        if high > low and np.isfinite(per_unit := floats(255 / (high - low))):
            scales[i] = (high - low) / 255
            below, above = -low / float(scales[i]), high / float(scales[i])
            zero = away(below - 128 if 128 + below < 127 + above else 127 - above).clip(-128, 127)
            steps[i] = np.clip(np.floor(item * per_unit + 0.5) + zero, -128, 127) - zero
    return steps, scales.reshape([-1] + [1] * (x.ndim - 1))


@raw_op
def UniformQuantizedDot(Tout: Any, **given: Any) -> Array:
    (lhs, lhs_scale), (rhs, rhs_scales) = (_centred(given, name, f"{name}_") for name in ("lhs", "rhs"))
    return _finish(_rescaled(lhs @ rhs, lhs_scale * rhs_scales, given, 2), given, "output_", Tout)


@raw_op
def UniformQuantizedDotHybrid(lhs: Any, **given: Any) -> Array:
    (steps, scales), (rhs, rhs_scales) = _quantized_items(floats(lhs)), _centred(given, "rhs", "rhs_")
    return floats(steps @ rhs * scales * rhs_scales)


def _orders(given: Given) -> list[list[int]]:
    """The transposes that make lhs and the result [batch, spatial..., feature], and rhs [spatial..., in, out]."""
    message, rank = _lists(given.get("dimension_numbers") or b""), np.ndim(given["rhs"])
    if not message.ByteSize():
        return [[0, *range(2, rank), 1], [*range(2, rank), 1, 0], [0, *range(2, rank), 1]]
    # Only XLA's message has a field 11.
    fields = ((7, 11, 8), (6, 3, 4), (9, 12, 10)) if message.f11 else ((1, 3, 2), (6, 4, 5), (7, 9, 8))
    return [[axis for n in three for axis in getattr(message, f"f{n}") or [0]] for three in fields]


def _convolve(x: Array, given: Given) -> Array:
    """Of a channels-last image with the centred rhs. The result is laid out as the op's is."""
    _, rhs_order, out_order = _orders(given)
    kernel = _centred(given, "rhs", "rhs_")[0].transpose(rhs_order)
    strides, gaps, dilations = (
        list(given.get(name, ())) or [1] * (x.ndim - 2) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    dilated = _dilate(x, [1, *gaps, 1])
    sizes = dilated.shape[1:-1]
    edges = np.reshape(list(given.get("explicit_padding", ())) or [0, 0] * len(sizes), (-1, 2)).tolist()
    if given["padding"] == "SAME":
        for i, size in enumerate(sizes):
            reach = (math.ceil(size / strides[i]) - 1) * strides[i] + (kernel.shape[i] - 1) * dilations[i] + 1
            edges[i] = [max(reach - size, 0) // 2, (max(reach - size, 0) + 1) // 2]
    groups = given.get("batch_group_count", 1)
    parts = [
        correlate(block, weights, strides, dilations, given.get("feature_group_count", 1))
        for block, weights in zip(np.split(frame(dilated, edges), groups), np.split(kernel, groups, -1), strict=True)
    ]
    return np.concatenate(parts, -1).transpose(np.argsort(out_order))


@raw_op
def UniformQuantizedConvolution(Tout: Any, **given: Any) -> Array:
    (lhs, lhs_scale), (lhs_order, _, out_order) = _centred(given, "lhs", "lhs_"), _orders(given)
    scales = lhs_scale * _numbers(given, "rhs_", lhs.ndim, out_order[-1])[0]
    sums = _convolve(lhs.transpose(lhs_order), given)
    return _finish(_rescaled(sums, scales, given, lhs.ndim), given, "output_", Tout)


@raw_op
def UniformQuantizedConvolutionHybrid(lhs: Any, **given: Any) -> Array:
    lhs_order, _, out_order = _orders(given)
    steps, scales = _quantized_items(floats(lhs).transpose(lhs_order))
    return floats(_convolve(steps * scales, given) * _numbers(given, "rhs_", steps.ndim, out_order[-1])[0])
