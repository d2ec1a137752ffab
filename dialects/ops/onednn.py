"""Intel's fused int8 convolutions and matmuls: one emitter each, and a table of names.

These have no zero points. A code stands for itself times a step, the range's magnitude over the largest code.
"""

from functools import partial
from typing import Annotated, Literal, NamedTuple

import numpy as np

from opkiln.dialects import hlo
from opkiln.dialects.attributes import Ints
from opkiln.dialects.declare import Float32, Op, Operand, Parameter
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops import windows
from opkiln.dialects.ops.arithmetic import checked_matmul
from opkiln.dialects.ops.quantize import (
    FLOAT32,
    INT8,
    INT32,
    UINT8,
    Quantized,
    magnitude,
    require_dtype,
    saturate,
    scalar_range,
)
from opkiln.errors import require
from opkiln.signature import DType, format_shape

Range = tuple[Tensor, Tensor]


class QuantizedProduct(NamedTuple):
    out: Tensor
    min_out: Tensor
    max_out: Tensor


def _step(bounds: Range, dtype: DType) -> Tensor:
    return magnitude(*bounds) / np.iinfo(dtype).max


def _range(name: str, ranges: dict[str, Tensor]) -> Range:
    return scalar_range(name, ranges[f"min_{name}"], ranges[f"max_{name}"])


def _weight_step(name: str, ranges: dict[str, Tensor], channels: int) -> Tensor:
    """The weights' range alone may have a value for each output channel."""
    low, high = ranges[f"min_{name}"], ranges[f"max_{name}"]
    require(
        low.shape == high.shape and low.shape in ((), (1,), (channels,)),
        f"min_{name} and max_{name} must both be scalars or both have {channels} values, got {low} and {high}",
    )
    return _step((low, high), INT8)


def _rescale(sums: Tensor, step: Tensor, bias: Tensor | None, unit: Tensor | int) -> Tensor:
    """sums * step + bias, in multiples of `unit`: one multiply-add for each element."""
    scaled = hlo.convert(sums, FLOAT32) * (step / unit)
    if bias is None:
        return scaled
    channels = sums.size(-1)
    require(bias.shape == (channels,), f"bias must have a value for each of {channels} channels, got {bias}")
    return scaled + (hlo.convert(bias, FLOAT32) * step if bias.dtype == INT32 else bias) / unit


def _convolution(
    relu: bool,
    out_types: tuple[DType, ...],
    *,
    input: Tensor,
    filter: Tensor,
    strides: Ints,
    padding: str,
    out_type: DType,
    dilations: Ints,
    padding_list: Ints,
    bias: Tensor | None = None,
    summand: Tensor | None = None,
    **ranges: Tensor,
) -> Quantized:
    require_dtype("out_type", out_type, out_types)
    windows.require_rank(4, input=input, filter=filter)
    if padding_list:
        windows.explicit_pairs("padding_list", padding_list, windows.layout("NHWC"))
    padding, explicit = ("EXPLICIT", padding_list) if any(padding_list) else (padding, ())
    conv = windows.convolution(input, filter.sizes, "NHWC", strides, padding, dilations, explicit)
    frozen = _range("freezed_output", ranges)
    unit = _step(frozen, out_type)
    step = _step(_range("input", ranges), input.dtype) * _weight_step("filter", ranges, filter.size(3))
    real = _rescale(hlo.convolution(input, filter, conv, INT32), step, bias, unit)
    highest = None
    if summand is not None:
        require(
            summand.shape == real.shape,
            f"summand must have the output's shape, {format_shape(real.shape)}, got {format_shape(summand.shape)}",
        )
        real = real + hlo.convert(summand, FLOAT32) * (_step(_range("summand", ranges), summand.dtype) / unit)
        # oneDNN writes its result over the summand, in that one's type. So SignedSum stops at 127.
        highest = np.iinfo(summand.dtype).max
    return Quantized(saturate(real, out_type, 0 if relu else None, highest), *frozen)


def _matmul(
    relu: bool,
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
    sums = checked_matmul(a, b, INT32, transpose_a, transpose_b)
    (low, high), frozen = _range("a", ranges), _range("freezed_output", ranges)
    b_step = _weight_step("b", ranges, sums.size(1))
    shifted = input_quant_mode == "MIN_FIRST"
    step = ((high - low) / 255 if shifted else _step((low, high), UINT8)) * b_step
    unit = 1 if Toutput == FLOAT32 else _step(frozen, Toutput)
    real = _rescale(sums, step, bias, unit)
    if shifted and bias.dtype == FLOAT32:
        # Code 0 stands for `low`. A qint32 bias has this term in it already.
        columns = hlo.total(hlo.convert(b, INT32), (int(transpose_b),))
        real = real + hlo.convert(columns, FLOAT32) * (low * b_step / unit)
    return real if Toutput == FLOAT32 else QuantizedProduct(saturate(real, Toutput, 0 if relu else None), *frozen)


def _codes(name: str, *dtypes: DType) -> Parameter:
    return Parameter.of(name, Annotated[Tensor, Operand(dtypes)])


def _ranges(*names: str) -> list[Parameter]:
    return [Parameter.of(f"{end}_{name}", Float32) for name in names for end in ("min", "max")]


def _describe(product: str, name: str) -> str:
    steps = {"Bias": "a bias", "Sum": "a summand", "Relu": "ReLU"}
    fused = [text for word, text in steps.items() if word in name]
    end = "Gives floats" if name.endswith("Dequantize") else "Gives codes in the frozen range"
    cap = ", up to 127" if "SignedSum" in name else ""
    return f"An int8 {product}" + (f", then {', '.join(fused)}" if fused else "") + f". {end}{cap}."


def _declare_convolution(name: str, default: DType, summand: DType | None = None) -> None:
    parameters = [
        _codes("input", UINT8) if summand else _codes("input", UINT8, INT8),
        _codes("filter", INT8),
        *([_codes("bias", FLOAT32, INT32)] if "Bias" in name else []),
        *_ranges("input", "filter", "freezed_output"),
        *([_codes("summand", summand), *_ranges("summand")] if summand else []),
        Parameter.of("strides", Ints),
        Parameter.of("padding", windows.Padding),
        Parameter.of("out_type", DType, default),
        Parameter.of("dilations", Ints, windows.UNDILATED),
        Parameter.of("padding_list", Ints, ()),
    ]
    emitter = partial(_convolution, "Relu" in name, (UINT8,) if summand else (UINT8, INT8))
    Op(name, emitter, parameters, Quantized, _describe("convolution", name)).needs_onednn = True


def _declare_matmul(name: str, out_type: DType) -> None:
    floats = out_type == FLOAT32
    parameters = [
        *(_codes("a", UINT8), _codes("b", INT8), _codes("bias", FLOAT32, INT32)),
        *_ranges("a", "b", "freezed_output"),
        Parameter.of("Toutput", DType) if floats else Parameter.of("Toutput", DType, out_type),
        Parameter.of("transpose_a", bool, False),
        Parameter.of("transpose_b", bool, False),
        Parameter.of("input_quant_mode", Literal["MIN_FIRST", "SCALED"], "MIN_FIRST"),
    ]
    emitter = partial(_matmul, "Relu" in name, (out_type,))
    Op(name, emitter, parameters, Tensor if floats else QuantizedProduct, _describe("matmul", name)).needs_onednn = True


_declare_convolution("QuantizedConv2DAndRequantize", INT8)
_declare_convolution("QuantizedConv2DAndReluAndRequantize", UINT8)
_declare_convolution("QuantizedConv2DWithBiasAndRequantize", INT8)
_declare_convolution("QuantizedConv2DWithBiasAndReluAndRequantize", UINT8)
_declare_convolution("QuantizedConv2DWithBiasSumAndReluAndRequantize", UINT8, summand=UINT8)
_declare_convolution("QuantizedConv2DWithBiasSignedSumAndReluAndRequantize", UINT8, summand=INT8)
_declare_matmul("QuantizedMatMulWithBiasAndRequantize", UINT8)
_declare_matmul("QuantizedMatMulWithBiasAndReluAndRequantize", UINT8)
_declare_matmul("QuantizedMatMulWithBiasAndDequantize", FLOAT32)
