"""Intel's fused int8 ops: exact integer sums, then real numbers in float64, then requantization."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkiln.conformance.reference.quantize import (
    Quantized,
    QuantizedProduct,
    QuantizeV2,
    Requantized,
    Span,
    clamp_to,
    floats,
)
from opkiln.conformance.reference.sliding import ImageWindow, taps
from opkiln.conformance.reference.values import Array, dtype_named, raw_op, tensor


def _worth(given: dict[str, Any], name: str, dtype: Any) -> Array:
    """What one quantized step of a tensor stands for."""
    bounds = np.array([floats(given[f"min_{name}"]), floats(given[f"max_{name}"])], np.float64)
    return np.asarray(abs(bounds).max(0) / (255 if dtype == np.uint8 else 127))


def _with_bias(sums: Array, worth: Array, bias: Any) -> Array:
    bias = tensor(bias)
    return np.asarray((sums + bias) * worth if bias.dtype.kind == "i" else sums * worth + bias)


def _requantize(real: Array, given: dict[str, Any], dtype: Any, relu: bool) -> tuple[Array, Array, Array]:
    quantized = np.rint((np.maximum(real, 0) if relu else real) / _worth(given, "freezed_output", dtype))
    return clamp_to(quantized, dtype), floats(given["min_freezed_output"]), floats(given["max_freezed_output"])


def _wide(sums: Array, extra: Any, given: dict[str, Any], names: str, dtype: Any, worth: Any, relu: bool) -> Quantized:
    """qint32 values. `extra`, which is real or quantized already, is scaled in float32, as ranges are."""
    lhs, rhs = names.split()
    step = floats(worth) * floats(_worth(given, rhs, np.int8))
    if extra.dtype.kind == "f":
        extra = np.rint(np.where(extra == 0, 0, extra / step))
    quantized = clamp_to(np.maximum(sums + extra, 0 if relu else -np.inf), np.int32)
    lhs_width, rhs_width = (floats(given[f"max_{name}"]) - floats(given[f"min_{name}"]) for name in (lhs, rhs))
    top = floats(lhs_width / (255 if dtype == np.uint8 else 254) * (rhs_width / 254) * floats(2**31))
    return Quantized(quantized, floats(-top), top)


def _convolution(
    result: str, relu: bool = False, summand_type: Any = None, depthwise: bool = False
) -> Callable[..., Quantized]:
    @raw_op
    def convolution(
        input: Any,
        filter: Any,
        strides: Any,
        padding: str,
        bias: Any = 0.0,
        out_type: Any = result,
        dilations: Any = (1, 1, 1, 1),
        padding_list: Any = (),
        summand: Any = 0.0,
        **ranges: Any,
    ) -> Quantized:
        x, weights = np.asarray(input, getattr(input, "dtype", np.uint8)), np.asarray(filter, np.float64)
        if depthwise:
            weights = weights.reshape(*weights.shape[:2], 1, weights.shape[2] * weights.shape[3])
        window = ImageWindow(strides, "EXPLICIT" if any(padding_list) else padding, dilations, padding_list)
        # Whole numbers, far below 2^53, so these floats are exact.
        sums, worth = window.convolve(x.astype(np.float64), weights), _worth(ranges, "input", x.dtype)
        if result == "qint32":
            return _wide(sums, floats(bias) + floats(summand), ranges, "input filter", x.dtype, worth, relu)
        real = _with_bias(sums, worth * _worth(ranges, "filter", np.int8), bias)
        if summand_type:
            real = real + np.asarray(summand) * _worth(ranges, "summand", summand_type)
        quantized, low, high = _requantize(real, ranges, dtype_named(out_type), relu)
        return Quantized(np.minimum(quantized, 127) if summand_type == np.int8 else quantized, low, high)

    return convolution


QuantizedConv2DPerChannel = QuantizedConv2DWithBias = _convolution("qint32")
QuantizedConv2DAndRelu = QuantizedConv2DWithBiasAndRelu = _convolution("qint32", relu=True)
QuantizedConv2DWithBiasSumAndRelu = QuantizedConv2DAndRelu
QuantizedConv2DAndRequantize = QuantizedConv2DWithBiasAndRequantize = _convolution("qint8")
QuantizedConv2DAndReluAndRequantize = QuantizedConv2DWithBiasAndReluAndRequantize = _convolution("quint8", relu=True)
QuantizedConv2DWithBiasSumAndReluAndRequantize = _convolution("quint8", relu=True, summand_type=np.uint8)
QuantizedConv2DWithBiasSignedSumAndReluAndRequantize = _convolution("quint8", relu=True, summand_type=np.int8)
QuantizedDepthwiseConv2D = QuantizedDepthwiseConv2DWithBias = _convolution("qint32", depthwise=True)
QuantizedDepthwiseConv2DWithBiasAndRelu = _convolution("qint32", relu=True, depthwise=True)
QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize = _convolution("quint8", relu=True, depthwise=True)


def _matmul(result: str, relu: bool = False) -> Callable[..., Any]:
    @raw_op
    def matmul(
        a: Any,
        b: Any,
        bias: Any,
        Toutput: Any = result,
        transpose_a: bool = False,
        transpose_b: bool = False,
        input_quant_mode: str = "MIN_FIRST",
        **ranges: Any,
    ) -> Array | QuantizedProduct:
        a, b, bias = np.asarray(a, np.float64), np.asarray(b, np.float64), tensor(bias)
        a, b = a.T if transpose_a else a, b.T if transpose_b else b
        a_worth, b_worth, start = _worth(ranges, "a", np.uint8), _worth(ranges, "b", np.int8), floats(0)
        if input_quant_mode == "MIN_FIRST":
            a_worth = (floats(ranges["max_a"]) - floats(ranges["min_a"])).astype(np.float64) / 255
            start = floats(ranges["min_a"] if bias.dtype.kind == "f" else 0)
        if result == "qint32":
            extra = bias + floats(b.sum(0)) * (start * floats(b_worth)) if start else bias
            return QuantizedProduct(*_wide(a @ b, extra, ranges, "a b", np.uint8, a_worth, relu))
        real = _with_bias(a @ b, a_worth * b_worth, bias) + start * b.sum(0) * b_worth
        return floats(real) if result == "float32" else QuantizedProduct(*_requantize(real, ranges, np.uint8, relu))

    return matmul


QuantizedMatMulWithBias = _matmul("qint32")
QuantizedMatMulWithBiasAndRelu = _matmul("qint32", relu=True)
QuantizedMatMulWithBiasAndRequantize = _matmul("quint8")
QuantizedMatMulWithBiasAndReluAndRequantize = _matmul("quint8", relu=True)
QuantizedMatMulWithBiasAndDequantize = _matmul("float32")


def _channel_reals(input: Any, input_min: Any, input_max: Any) -> Array:
    return np.asarray(
        np.asarray(input, np.float64) * np.maximum(abs(floats(input_min)), abs(floats(input_max))) / 2**31
    )


@raw_op
def RequantizePerChannel(
    requested_output_min: Any, requested_output_max: Any, out_type: Any = "quint8", **given: Any
) -> Requantized:
    frozen = {"min_freezed_output": requested_output_min, "max_freezed_output": requested_output_max}
    return Requantized(*_requantize(_channel_reals(**given), frozen, dtype_named(out_type), relu=False))


@raw_op
def RequantizationRangePerChannel(clip_value_max: float, **given: Any) -> Span:
    top = floats(min(clip_value_max, abs(_channel_reals(**given)).max(initial=0)))
    return Span(floats(-top if (np.asarray(given["input"]) < 0).any() else 0), top)


def window_means(quantized: Array, ksize: Any, strides: Any, padding: str) -> Array:
    window = ImageWindow(strides, padding)
    size = window.spatial(ksize)
    sums, counts = (
        sum(seen for _, seen in taps(window.framed(x, size), size, window.strides, (1, 1)))
        for x in (quantized.astype(np.float64), np.ones(quantized.shape))
    )
    return np.asarray(sums / counts)


@raw_op
def _average(input: Any, min_input: Any, max_input: Any, **window: Any) -> Quantized:
    return Quantized(np.rint(window_means(input, **window)).astype(input.dtype), floats(min_input), floats(max_input))


@raw_op
def _quantize(**given: Any) -> Requantized:
    x, dtype, mode = floats(given["input"]), dtype_named(given["T"]), given.get("mode")
    is_even = mode == "SCALED" and given.get("round_mode") == "HALF_TO_EVEN" and dtype.itemsize == 1
    is_shifted = mode == "MIN_FIRST" and dtype == np.uint8
    if given.get("axis", -1) != -1 or given.get("narrow_range") or not (is_even or is_shifted):
        return QuantizeV2(**given)
    _, low, high = QuantizeV2(**given | {"mode": "MIN_FIRST"})
    if is_shifted:
        return Requantized(clamp_to(np.rint((x - low) * (255 / (high - low))), dtype), low, high)
    top, is_signed = floats(max(-low, high)), dtype == np.int8
    quantized = clamp_to(np.rint(x * ((127.5 if is_signed else 255) / top)), dtype)
    return Requantized(quantized, floats(-top if is_signed else 0), top)


# What two stock ops compute in a graph that TensorFlow can run only through oneDNN.
ONEDNN_FORMS: dict[str, Callable[..., Any]] = {"QuantizeV2": _quantize, "QuantizedAvgPool": _average}
