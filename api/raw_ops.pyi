# Written by scripts/generate.py.
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

class _QuantizeV2Result(NamedTuple):
    output: Any
    output_min: Any
    output_max: Any

class _Quantized(NamedTuple):
    output: Any
    min_output: Any
    max_output: Any

class _QuantizedProduct(NamedTuple):
    out: Any
    min_out: Any
    max_out: Any

def Add(*, x: Any, y: Any, name: str | None = None) -> Any:
    """AddV2, as TensorFlow 1 names it."""

def AddV2(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x + y, broadcast as in NumPy."""

def BiasAdd(*, value: Any, bias: Any, data_format: Literal["NHWC", "NCHW"] = "NHWC", name: str | None = None) -> Any:
    """Add a value to each channel."""

def Conv2D(
    *,
    input: Any,
    filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> Any:
    """A 2-D convolution with an HWIO filter. A filter with fewer channels than the input makes groups."""

def Conv2DBackpropFilter(
    *,
    input: Any,
    filter_sizes: Any,
    out_backprop: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> Any:
    """The gradient of Conv2D with respect to its filter."""

def Dequantize(
    *,
    input: Any,
    min_range: Any,
    max_range: Any,
    mode: Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"] = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: Any = "float32",
    name: str | None = None,
) -> Any:
    """Codes to the floats that they stand for."""

def FusedPadConv2D(
    *,
    input: Any,
    paddings: Any,
    filter: Any,
    mode: Literal["REFLECT", "SYMMETRIC"],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> Any:
    """MirrorPad, then Conv2D on NHWC images."""

def FusedResizeAndPadConv2D(
    *,
    input: Any,
    size: Any,
    paddings: Any,
    filter: Any,
    mode: Literal["REFLECT", "SYMMETRIC"],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    resize_align_corners: bool = False,
    name: str | None = None,
) -> Any:
    """A bilinear resize to `size`, MirrorPad, then Conv2D on NHWC images."""

def Identity(*, input: Any, name: str | None = None) -> Any:
    """The input, unchanged."""

def MatMul(
    *,
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    grad_a: bool = False,
    grad_b: bool = False,
    name: str | None = None,
) -> Any:
    """The product of two matrices."""

def MaxPool(
    *,
    input: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> Any:
    """The largest value under each window. Padding is never the largest."""

def Mean(*, input: Any, axis: Any, keep_dims: bool = False, name: str | None = None) -> Any:
    """The mean over some axes. For integers it is rounded toward zero."""

def MirrorPad(*, input: Any, paddings: Any, mode: Literal["REFLECT", "SYMMETRIC"], name: str | None = None) -> Any:
    """Pad with mirror images. SYMMETRIC repeats the edge element, and REFLECT does not."""

def Pad(*, input: Any, paddings: Any, name: str | None = None) -> Any:
    """Pad each axis with zeros."""

def QuantizeV2(
    *,
    input: Any,
    min_range: Any,
    max_range: Any,
    T: Any,
    mode: Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"] = "MIN_COMBINED",
    round_mode: Literal["HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN"] = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
    name: str | None = None,
) -> _QuantizeV2Result:
    """Floats to codes of type `T`, with the range that the codes stand for."""

def QuantizedConv2DAndReluAndRequantize(
    *,
    input: Any,
    filter: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then ReLU. Gives codes in the frozen range."""

def QuantizedConv2DAndRequantize(
    *,
    input: Any,
    filter: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution. Gives codes in the frozen range."""

def QuantizedConv2DWithBiasAndReluAndRequantize(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, ReLU. Gives codes in the frozen range."""

def QuantizedConv2DWithBiasAndRequantize(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias. Gives codes in the frozen range."""

def QuantizedConv2DWithBiasSignedSumAndReluAndRequantize(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    summand: Any,
    min_summand: Any,
    max_summand: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, a summand, ReLU. Gives codes in the frozen range, up to 127."""

def QuantizedConv2DWithBiasSumAndReluAndRequantize(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    summand: Any,
    min_summand: Any,
    max_summand: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, a summand, ReLU. Gives codes in the frozen range."""

def QuantizedMatMulWithBiasAndDequantize(
    *,
    a: Any,
    b: Any,
    bias: Any,
    min_a: Any,
    max_a: Any,
    min_b: Any,
    max_b: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    Toutput: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> Any:
    """An int8 matmul, then a bias. Gives floats."""

def QuantizedMatMulWithBiasAndReluAndRequantize(
    *,
    a: Any,
    b: Any,
    bias: Any,
    min_a: Any,
    max_a: Any,
    min_b: Any,
    max_b: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    Toutput: Any = "uint8",
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> _QuantizedProduct:
    """An int8 matmul, then a bias, ReLU. Gives codes in the frozen range."""

def QuantizedMatMulWithBiasAndRequantize(
    *,
    a: Any,
    b: Any,
    bias: Any,
    min_a: Any,
    max_a: Any,
    min_b: Any,
    max_b: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    Toutput: Any = "uint8",
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> _QuantizedProduct:
    """An int8 matmul, then a bias. Gives codes in the frozen range."""

def QuantizedMaxPool(
    *,
    input: Any,
    min_input: Any,
    max_input: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> _Quantized:
    """MaxPool on codes. The range passes through."""

def Relu(*, features: Any, name: str | None = None) -> Any:
    """max(features, 0). A NaN stays a NaN."""

def XlaConv(
    *,
    lhs: Any,
    rhs: Any,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    feature_group_count: Any,
    dimension_numbers: Any,
    precision_config: Any,
    name: str | None = None,
) -> Any:
    """A convolution of any rank and layout, with both dilations, feature groups and padding that may crop."""

def XlaSplitND(
    *, input: Any, N: int, num_splits: Sequence[int], paddings: Sequence[int] = [], name: str | None = None
) -> list[Any]:
    """Append `paddings` zeros to each axis, and cut it into `num_splits` equal parts, in row-major order."""
