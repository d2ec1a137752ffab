"""Intel's fused int8 ops: exact sums of codes, then real numbers in float64, then codes again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkiln.conformance.reference.quantize import Codes, clamp_to, floats
from opkiln.conformance.reference.sliding import ImageWindow
from opkiln.conformance.reference.values import Array, dtype_named, raw_op, tensor


class MatMulCodes(NamedTuple):
    out: Array
    min_out: Array
    max_out: Array


def _worth(given: dict[str, Any], name: str, dtype: Any) -> Array:
    """What one code of a tensor stands for."""
    bounds = np.array([floats(given[f"min_{name}"]), floats(given[f"max_{name}"])], np.float64)
    return np.asarray(abs(bounds).max(0) / (255 if dtype == np.uint8 else 127))


def _with_bias(sums: Array, worth: Array, bias: Any) -> Array:
    bias = tensor(bias)
    return np.asarray((sums + bias) * worth if bias.dtype.kind == "i" else sums * worth + bias)


def _requantize(real: Array, given: dict[str, Any], dtype: Any, relu: bool) -> tuple[Array, Array, Array]:
    codes = np.rint((np.maximum(real, 0) if relu else real) / _worth(given, "freezed_output", dtype))
    return clamp_to(codes, dtype), floats(given["min_freezed_output"]), floats(given["max_freezed_output"])


def _convolution(relu: bool, summand_type: Any = None) -> Callable[..., Codes]:
    @raw_op
    def convolution(
        input: Any,
        filter: Any,
        strides: Any,
        padding: str,
        bias: Any = 0.0,
        out_type: Any = "quint8" if relu else "qint8",
        dilations: Any = (1, 1, 1, 1),
        padding_list: Any = (),
        summand: Any = None,
        **ranges: Any,
    ) -> Codes:
        x = np.asarray(input, getattr(input, "dtype", np.uint8))
        window = ImageWindow(strides, "EXPLICIT" if any(padding_list) else padding, dilations, padding_list)
        # Whole numbers, far below 2^53, so these floats are exact.
        sums = window.convolve(x.astype(np.float64), np.asarray(filter, np.float64))
        real = _with_bias(sums, _worth(ranges, "input", x.dtype) * _worth(ranges, "filter", np.int8), bias)
        if summand_type:
            real = real + np.asarray(summand) * _worth(ranges, "summand", summand_type)
        codes, low, high = _requantize(real, ranges, dtype_named(out_type), relu)
        return Codes(np.minimum(codes, 127) if summand_type == np.int8 else codes, low, high)

    return convolution


QuantizedConv2DAndRequantize = QuantizedConv2DWithBiasAndRequantize = _convolution(relu=False)
QuantizedConv2DAndReluAndRequantize = QuantizedConv2DWithBiasAndReluAndRequantize = _convolution(relu=True)
QuantizedConv2DWithBiasSumAndReluAndRequantize = _convolution(relu=True, summand_type=np.uint8)
QuantizedConv2DWithBiasSignedSumAndReluAndRequantize = _convolution(relu=True, summand_type=np.int8)


def _real_product(
    a: Any,
    b: Any,
    bias: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: str = "MIN_FIRST",
    **ranges: Any,
) -> Array:
    a, b = (
        np.asarray(x, np.float64).T if flip else np.asarray(x, np.float64)
        for x, flip in ((a, transpose_a), (b, transpose_b))
    )
    a_worth, b_worth = _worth(ranges, "a", np.uint8), _worth(ranges, "b", np.int8)
    if input_quant_mode == "MIN_FIRST":
        low, high = (floats(ranges[name]).astype(np.float64) for name in ("min_a", "max_a"))
        a_worth = (high - low) / 255
        if tensor(bias).dtype.kind == "f":
            return np.asarray((low + a * a_worth) @ (b * b_worth) + bias)
    return _with_bias(a @ b, a_worth * b_worth, bias)


@raw_op
def QuantizedMatMulWithBiasAndDequantize(Toutput: Any, **given: Any) -> Array:
    return floats(_real_product(**given))


def _matmul(relu: bool) -> Callable[..., MatMulCodes]:
    @raw_op
    def matmul(Toutput: Any = "quint8", **given: Any) -> MatMulCodes:
        return MatMulCodes(*_requantize(_real_product(**given), given, dtype_named(Toutput), relu))

    return matmul


QuantizedMatMulWithBiasAndRequantize = _matmul(relu=False)
QuantizedMatMulWithBiasAndReluAndRequantize = _matmul(relu=True)
