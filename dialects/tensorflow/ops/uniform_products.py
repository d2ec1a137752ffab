"""The Uniform dots and convolutions. The hybrid ones take floats, and quantize each batch item as they run."""

from dataclasses import replace
from typing import Annotated

import numpy as np

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import ConvDimensions, Convolution, Ints, Layout, Window
from opkiln.dialects.stablehlo.quantized_types import Scheme
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float32, Operand, op
from opkiln.dialects.tensorflow.ops import quantization, windows, zero_points
from opkiln.dialects.tensorflow.ops.quantization import FLOAT32, FLOAT64, INT8, INT32, require_dtype
from opkiln.dialects.tensorflow.ops.uniform import Int32, limited, rescale, scheme_of, wide_scale
from opkiln.dialects.tensorflow.ops.windows import AnyPadding
from opkiln.dialects.tensorflow.ops.xla import checked_convolution
from opkiln.dialects.tensorflow.xla_protos import read_uniform_dimensions
from opkiln.signature import DType

Int8 = Annotated[Tensor, Operand((INT8,))]
Dimensions = Annotated[ConvDimensions, read_uniform_dimensions]


def _scheme(name: str, x: Tensor, scales: Tensor, zeros: Tensor, axis: int, channel_axis: int = -1) -> Scheme:
    allowed = "-1" if channel_axis < 0 else f"-1 or that of the output channels, {channel_axis}"
    require(axis in (-1, channel_axis), f"{name}_quantization_axis must be {allowed}, got {axis}")
    return scheme_of(f"{name}_", x.shape, x.dtype, scales, zeros, axis)


def _rescaled(sums: Tensor, axis: int, lhs: Scheme, rhs: Scheme, output: Scheme, least: int, most: int) -> Tensor:
    require(output.axis < 0 or rhs.axis >= 0, "the output may have a scale for each channel only if rhs has")
    scale = wide_scale(lhs, sums.ndim) * wide_scale(replace(rhs, axis=axis), sums.ndim)
    return rescale(sums, scale, limited("output_", output, least, most))


def _quantize_items(x: Tensor, axis: int) -> tuple[Tensor, Scheme]:
    """Each item along `axis` as int8, over its own range, widened to hold 0."""
    others = tuple(i for i in range(x.ndim) if i != axis)
    low = hlo.convert(hlo.minimum(hlo.reduce(x, "minimum", others), 0), FLOAT64)
    high = hlo.convert(hlo.maximum(hlo.reduce(x, "maximum", others), 0), FLOAT64)
    # An item that is all zeros, or so nearly that it has no float32 scale, becomes zeros.
    is_empty = hlo.compare(high - low, "LE", 255 / float(np.finfo(np.float32).max))
    width = hlo.select(is_empty, 255, high - low)
    scale, density = hlo.convert(width / 255, FLOAT32), hlo.convert(255 / width, FLOAT32)
    below, above = (end / hlo.convert(scale, FLOAT64) for end in (low, high))
    # From the end that is nearer to 0, which has the smaller rounding error.
    zero = hlo.select(hlo.compare(128 - below, "LT", 127 + above), -128 - below, 127 - above)
    scheme = Scheme(INT8, scale, quantization.clamped(quantization.round_away(hlo.clip(zero, -128, 127)), INT32), axis)
    steps = quantization.round_up(x * hlo.along(density, axis, x.ndim))
    return quantization.as_quantized(steps + hlo.convert(scheme.along(x.ndim)[1], FLOAT32), scheme), scheme


@op
def UniformQuantizedDot(
    lhs: Int8,
    rhs: Int8,
    lhs_scales: Float32,
    lhs_zero_points: Int32,
    rhs_scales: Float32,
    rhs_zero_points: Int32,
    output_scales: Float32,
    output_zero_points: Int32,
    Tout: DType,
    lhs_quantization_min_val: int,
    lhs_quantization_max_val: int,
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
    lhs_quantization_axis: int = -1,
    rhs_quantization_axis: int = -1,
    output_quantization_axis: int = -1,
) -> Tensor:
    """The product of two matrices of quantized values, as qint32 in the output's scale."""
    require_dtype("Tout", Tout, (INT32,))
    windows.require_rank(2, lhs=lhs, rhs=rhs)
    left = _scheme("lhs", lhs, lhs_scales, lhs_zero_points, lhs_quantization_axis)
    right = _scheme("rhs", rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis, 1)
    sums = zero_points.matmul(lhs, rhs, left, right)
    output = _scheme("output", sums, output_scales, output_zero_points, output_quantization_axis, 1)
    return _rescaled(sums, 1, left, right, output, output_quantization_min_val, output_quantization_max_val)


@op
def UniformQuantizedDotHybrid(
    lhs: Float32,
    rhs: Int8,
    rhs_scales: Float32,
    rhs_zero_points: Int32,
    Tout: DType,
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    rhs_quantization_axis: int = -1,
) -> Tensor:
    """Floats times a matrix of quantized values. Each row of `lhs` is first quantized to int8 over its own range."""
    require_dtype("Tout", Tout, (FLOAT32,))
    windows.require_rank(2, lhs=lhs, rhs=rhs)
    right = _scheme("rhs", rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis, 1)
    x, left = _quantize_items(lhs, 0)
    return hlo.convert(zero_points.matmul(x, rhs, left, right), FLOAT32) * left.along(2)[0] * right.scale


def _convolution(
    lhs: Tensor,
    rhs: Tensor,
    dimensions: ConvDimensions,
    steps: tuple[Ints, Ints, Ints],
    padding: str,
    explicit: Ints,
    groups: tuple[int, int],
) -> Convolution:
    """`steps` are the strides and both dilations, and `groups` those of features and of the batch."""
    count = lhs.ndim - 2
    require(count >= 1, f"lhs must have rank 3 or more, got {lhs}")
    if not any(layout.spatial for layout in dimensions):
        dimensions = ConvDimensions(*[Layout(0, 1, tuple(range(2, lhs.ndim)))] * 3)
    if padding == "EXPLICIT":
        fits = len(explicit) == 2 * count and min(explicit) >= 0
        require(fits, f"explicit_padding must be {2 * count} amounts, none negative, got {list(explicit)}")
    else:
        require(not explicit, f"explicit_padding needs padding='EXPLICIT', got {padding!r}")
    strides, lhs_dilation, rhs_dilation = (values or (1,) * count for values in steps)
    edges = tuple(zip(explicit[::2], explicit[1::2], strict=True)) or ((0, 0),) * count
    window = Window(strides, edges, lhs_dilation, rhs_dilation)
    conv = checked_convolution(lhs, rhs, dimensions, window, *groups)
    if padding != "SAME":
        return conv
    same = tuple(
        windows.same_padding(window.padded(i, lhs.shape[axis]), window.span(i, rhs.size(tap_axis)), strides[i])
        for i, (axis, tap_axis) in enumerate(zip(dimensions.lhs.spatial, dimensions.rhs.spatial, strict=True))
    )
    return replace(conv, window=replace(window, padding=same))


@op
def UniformQuantizedConvolution(
    lhs: Int8,
    rhs: Int8,
    lhs_scales: Float32,
    lhs_zero_points: Int32,
    rhs_scales: Float32,
    rhs_zero_points: Int32,
    output_scales: Float32,
    output_zero_points: Int32,
    Tout: DType,
    padding: AnyPadding,
    lhs_quantization_min_val: int,
    lhs_quantization_max_val: int,
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
    window_strides: Ints = (),
    explicit_padding: Ints = (),
    lhs_dilation: Ints = (),
    rhs_dilation: Ints = (),
    batch_group_count: int = 1,
    feature_group_count: int = 1,
    dimension_numbers: Dimensions = b"",  # type: ignore[assignment]
    lhs_quantization_axis: int = -1,
    rhs_quantization_axis: int = -1,
    output_quantization_axis: int = -1,
) -> Tensor:
    """A quantized convolution of any rank and layout (by default NCHW and OIHW), as qint32 in the output's scale."""
    require_dtype("Tout", Tout, (INT32,))
    steps, groups = (window_strides, lhs_dilation, rhs_dilation), (feature_group_count, batch_group_count)
    conv = _convolution(lhs, rhs, dimension_numbers, steps, padding, explicit_padding, groups)
    _, kernel, out = conv.dimensions
    left = _scheme("lhs", lhs, lhs_scales, lhs_zero_points, lhs_quantization_axis)
    right = _scheme("rhs", rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis, kernel.batch)
    sums = zero_points.convolution(lhs, rhs, conv, left, right)
    output = _scheme("output", sums, output_scales, output_zero_points, output_quantization_axis, out.feature)
    return _rescaled(sums, out.feature, left, right, output, output_quantization_min_val, output_quantization_max_val)


@op
def UniformQuantizedConvolutionHybrid(
    lhs: Float32,
    rhs: Int8,
    rhs_scales: Float32,
    rhs_zero_points: Int32,
    Tout: DType,
    padding: AnyPadding,
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    window_strides: Ints = (),
    explicit_padding: Ints = (),
    lhs_dilation: Ints = (),
    rhs_dilation: Ints = (),
    batch_group_count: int = 1,
    feature_group_count: int = 1,
    dimension_numbers: Dimensions = b"",  # type: ignore[assignment]
    rhs_quantization_axis: int = -1,
) -> Tensor:
    """A convolution of floats with quantized values. Each batch item is first quantized to int8 over its own range."""
    require_dtype("Tout", Tout, (FLOAT32,))
    steps, groups = (window_strides, lhs_dilation, rhs_dilation), (feature_group_count, batch_group_count)
    conv = _convolution(lhs, rhs, dimension_numbers, steps, padding, explicit_padding, groups)
    image, kernel, out = conv.dimensions
    right = _scheme("rhs", rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis, kernel.batch)
    x, left = _quantize_items(lhs, image.batch)
    sums = zero_points.convolution(x, rhs, conv, left, right)
    item_scales = zero_points.per_item(left.scale, conv, sums)
    return hlo.convert(sums, FLOAT32) * item_scales * hlo.along(right.scale, out.feature, sums.ndim)
