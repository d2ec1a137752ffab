"""Intel's fused int8 convolutions and matmuls: one emitter each, and a table of names.

These have no zero points. A quantized value counts steps: the range's magnitude over the largest such value.
"""

from functools import partial
from typing import Annotated, Literal

import numpy as np

from opkiln.dialects.stablehlo import hlo, quantized_types
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.quantized_types import Scheme
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float32, Op, Operand, Parameter
from opkiln.dialects.tensorflow.ops import quantization, windows, zero_points
from opkiln.dialects.tensorflow.ops.quantization import (
    FLOAT32,
    INT8,
    INT32,
    UINT8,
    Range,
    magnitude,
    require_dtype,
    scaled,
)
from opkiln.dialects.tensorflow.ops.quantize import Quantized, QuantizedProduct
from opkiln.signature import DType, format_shape


def _step(bounds: Range, dtype: DType) -> Tensor:
    return magnitude(*bounds) / np.iinfo(dtype).max


def _range(name: str, ranges: dict[str, Tensor]) -> Range:
    return quantization.scalar_range(name, ranges[f"min_{name}"], ranges[f"max_{name}"])


def _weight_range(name: str, ranges: dict[str, Tensor], channels: int) -> Range:
    """The weights' range alone may have a value for each output channel."""
    low, high = ranges[f"min_{name}"], ranges[f"max_{name}"]
    require(
        low.sizes == high.sizes and low.sizes in ((), (1,), (channels,)),
        f"min_{name} and max_{name} must both be scalars or both have {channels} values, got {low} and {high}",
    )
    return low, high


def _check_bias(bias: Tensor | None, channels: int) -> None:
    if bias is not None:
        require(same(bias.shape, (channels,)), f"bias must have a value for each of {channels} channels, got {bias}")


def _unit(output: Scheme) -> Tensor | int:
    """What to compute in multiples of: the output's step, unless `uniform_quantize` will divide by that."""
    return 1 if quantized_types.wanted(output) else output.scale


def _rescale(sums: Tensor, step: Tensor, bias: Tensor | None, unit: Tensor | int) -> Tensor:
    """sums * step + bias, in multiples of `unit`: one multiply-add for each element."""
    real = scaled(sums, step / unit)
    return real if bias is None else real + (hlo.convert(bias, FLOAT32) * step if bias.dtype == INT32 else bias) / unit


def _requantize(real: Tensor, output: Scheme, relu: bool, highest: int | None = None) -> Tensor:
    if not quantized_types.wanted(output):
        return quantization.saturate(real, output.dtype, 0 if relu else None, highest)
    if highest is not None and highest < output.bounds[1]:
        real = hlo.minimum(real, output.scale * highest)
    return quantized_types.quantize(hlo.maximum(real, 0) if relu else real, output)


def _wide_result(sums: Tensor, step: Tensor, term: Tensor | None, relu: bool) -> Tensor:
    """sums + term, as qint32. The sums stay integers, since float32 would round the large ones."""
    if term is not None and term.dtype == FLOAT32:
        # A channel whose weights are all 0 has no step.
        steps = term / hlo.maximum(step, float(np.finfo(np.float32).tiny))
        term = quantization.as_quantized(quantization.round_even(steps), Scheme(INT32, step))
    sums = sums if term is None else quantization.saturating_add(sums, term)
    return hlo.maximum(sums, 0) if relu else sums


def _wide_range(dtype: DType, lhs: Range, rhs: Range) -> Range:
    """TensorFlow reports this from the ranges' widths, although the values count steps of their magnitudes."""
    return quantization.int32_range((lhs[1] - lhs[0]) / (255 if dtype == UINT8 else 254) * ((rhs[1] - rhs[0]) / 254))


def convolution(
    name: str,
    out_types: tuple[DType, ...],
    *,
    input: Tensor,
    filter: Tensor,
    strides: Ints,
    padding: str,
    out_type: DType,
    dilations: Ints,
    padding_list: Ints = (),
    bias: Tensor | None = None,
    summand: Tensor | None = None,
    **ranges: Tensor,
) -> Quantized:
    require_dtype("out_type", out_type, out_types)
    windows.require_rank(4, input=input, filter=filter)
    if "Depthwise" in name:
        height, width, depth, multiplier = filter.sizes
        require(depth == input.size(3), f"the input has {input.shape[3]} channels, but the filter takes {depth}")
        filter = hlo.reshape(filter, (height, width, 1, depth * multiplier))
    if padding_list:
        windows.explicit_pairs("padding_list", padding_list, windows.layout("NHWC"))
    padding, explicit = ("EXPLICIT", padding_list) if any(padding_list) else (padding, ())
    conv = windows.convolution(input, filter.sizes, "NHWC", strides, padding, dilations, explicit)
    _check_bias(bias, filter.size(3))
    input_range, filter_range = _range("input", ranges), _weight_range("filter", ranges, filter.size(3))
    lhs, rhs = Scheme(input.dtype, _step(input_range, input.dtype)), Scheme(INT8, _step(filter_range, INT8))
    sums, step = zero_points.convolution(input, filter, conv, lhs, rhs), lhs.scale * rhs.scale
    if summand is not None:
        require(
            same(summand.shape, sums.shape),
            f"summand must have the output's shape, {format_shape(sums.shape)}, got {format_shape(summand.shape)}",
        )
    if out_type == INT32:
        result = _wide_result(sums, step, bias if summand is None else summand + bias, "Relu" in name)
        return Quantized(result, *_wide_range(input.dtype, input_range, filter_range))

    frozen = _range("freezed_output", ranges)
    output, highest = Scheme(out_type, _step(frozen, out_type)), None
    real = _rescale(sums, step, bias, _unit(output))
    if summand is not None:
        real = real + scaled(summand, _step(_range("summand", ranges), summand.dtype) / _unit(output))
        # oneDNN writes its result over the summand, in that one's type. So SignedSum stops at 127.
        highest = np.iinfo(summand.dtype).max
    return Quantized(_requantize(real, output, "Relu" in name, highest), *frozen)


def _matmul(
    name: str,
    out_types: tuple[DType, ...],
    *,
    a: Tensor,
    b: Tensor,
    bias: Tensor,
    Toutput: DType,
    transpose_a: bool,
    transpose_b: bool,
    input_quant_mode: str,
    **ranges: Tensor,
) -> Tensor | QuantizedProduct:
    require_dtype("Toutput", Toutput, out_types)
    windows.require_rank(2, a=a, b=b)
    _check_bias(bias, channels := b.size(not transpose_b))
    (low, high), b_range = _range("a", ranges), _weight_range("b", ranges, channels)
    shifted = input_quant_mode == "MIN_FIRST"
    lhs = Scheme(UINT8, (high - low) / 255 if shifted else _step((low, high), UINT8))
    rhs = Scheme(INT8, _step(b_range, INT8))
    sums, step = zero_points.matmul(a, b, lhs, rhs, transpose_a, transpose_b), lhs.scale * rhs.scale
    columns = None
    if shifted and bias.dtype == FLOAT32:
        # Quantized value 0 stands for `low`. A qint32 bias has this term in it already.
        columns = hlo.convert(hlo.total(hlo.convert(b, INT32), (int(transpose_b),)), FLOAT32)
    if Toutput == INT32:
        term = bias if columns is None else bias + hlo.unfused(columns * (low * rhs.scale))
        return QuantizedProduct(
            _wide_result(sums, step, term, "Relu" in name), *_wide_range(UINT8, (low, high), b_range)
        )

    frozen = _range("freezed_output", ranges)
    output = Scheme(UINT8, _step(frozen, UINT8))
    unit = 1 if Toutput == FLOAT32 else _unit(output)
    real = _rescale(sums, step, bias, unit)
    if columns is not None:
        real = real + columns * (low * rhs.scale / unit)
    return real if Toutput == FLOAT32 else QuantizedProduct(_requantize(real, output, "Relu" in name), *frozen)


def _operand(name: str, *dtypes: DType) -> Parameter:
    return Parameter.of(name, Annotated[Tensor, Operand(dtypes)])


def _ranges(*names: str) -> list[Parameter]:
    return [Parameter.of(f"{end}_{name}", Float32) for name in names for end in ("min", "max")]


def _describe(product: str, name: str, result: DType) -> str:
    steps = {"Bias": "a bias", "Sum": "a summand", "Relu": "ReLU"}
    fused = [text for word, text in steps.items() if word in name]
    end = {FLOAT32: "floats", INT32: "qint32"}.get(result, "quantized values in the frozen range")
    cap = ", up to 127" if "SignedSum" in name else ""
    return f"An int8 {product}" + (f", then {', '.join(fused)}" if fused else "") + f". Gives {end}{cap}."


def _declare_convolution(
    name: str, result: DType, signed: bool = False, summand: DType | None = None, padding_list: bool = True
) -> None:
    """`result` is the default `out_type`. A `signed` op takes qint8 input too."""
    is_wide = result == INT32
    parameters = [
        _operand("input", UINT8, *[INT8] * signed),
        _operand("filter", INT8),
        *([_operand("bias", FLOAT32, *[INT32] * (not is_wide))] if "Bias" in name else []),
        *_ranges("input", "filter", *["freezed_output"] * (not is_wide)),
        *([_operand("summand", summand), *([] if is_wide else _ranges("summand"))] if summand else []),
        Parameter.of("strides", Ints),
        Parameter.of("padding", windows.Padding),
        Parameter.of("out_type", DType, result),
        Parameter.of("dilations", Ints, windows.UNDILATED),
        *[Parameter.of("padding_list", Ints, ())] * padding_list,
    ]
    emitter = partial(convolution, name, (UINT8, INT8) if signed and not is_wide else (result,))
    doc = _describe("depthwise convolution" if "Depthwise" in name else "convolution", name, result)
    Op(name, emitter, parameters, Quantized, doc).needs_onednn = True


def _declare_matmul(name: str, result: DType, biases: tuple[DType, ...] = (FLOAT32, INT32)) -> None:
    floats = result == FLOAT32
    parameters = [
        *(_operand("a", UINT8), _operand("b", INT8), _operand("bias", *biases)),
        *_ranges("a", "b", *["freezed_output"] * (result != INT32)),
        Parameter.of("Toutput", DType) if floats else Parameter.of("Toutput", DType, result),
        Parameter.of("transpose_a", bool, False),
        Parameter.of("transpose_b", bool, False),
        Parameter.of("input_quant_mode", Literal["MIN_FIRST", "SCALED"], "MIN_FIRST"),
    ]
    emitter, doc = partial(_matmul, name, (result,)), _describe("matmul", name, result)
    Op(name, emitter, parameters, Tensor if floats else QuantizedProduct, doc).needs_onednn = True


_declare_convolution("QuantizedConv2DPerChannel", INT32, padding_list=False)
_declare_convolution("QuantizedConv2DAndRelu", INT32)
_declare_convolution("QuantizedConv2DWithBias", INT32, signed=True)
_declare_convolution("QuantizedConv2DWithBiasAndRelu", INT32, signed=True)
_declare_convolution("QuantizedConv2DWithBiasSumAndRelu", INT32, summand=FLOAT32)
_declare_convolution("QuantizedConv2DAndRequantize", INT8, signed=True)
_declare_convolution("QuantizedConv2DAndReluAndRequantize", UINT8, signed=True)
_declare_convolution("QuantizedConv2DWithBiasAndRequantize", INT8, signed=True)
_declare_convolution("QuantizedConv2DWithBiasAndReluAndRequantize", UINT8, signed=True)
_declare_convolution("QuantizedConv2DWithBiasSumAndReluAndRequantize", UINT8, summand=UINT8)
_declare_convolution("QuantizedConv2DWithBiasSignedSumAndReluAndRequantize", UINT8, summand=INT8)
_declare_convolution("QuantizedDepthwiseConv2D", INT32, padding_list=False)
_declare_convolution("QuantizedDepthwiseConv2DWithBias", INT32, padding_list=False)
_declare_convolution("QuantizedDepthwiseConv2DWithBiasAndRelu", INT32)
_declare_convolution("QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize", UINT8)
_declare_matmul("QuantizedMatMulWithBias", INT32)
_declare_matmul("QuantizedMatMulWithBiasAndRelu", INT32, biases=(FLOAT32,))
_declare_matmul("QuantizedMatMulWithBiasAndRequantize", UINT8)
_declare_matmul("QuantizedMatMulWithBiasAndReluAndRequantize", UINT8)
_declare_matmul("QuantizedMatMulWithBiasAndDequantize", FLOAT32)
