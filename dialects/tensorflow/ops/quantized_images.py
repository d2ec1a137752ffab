"""The stock quantized ops on images, and those that move quantized values about."""

from functools import reduce
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, resizing, sizes
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import OPS, Float32, KnownInt, KnownShape, Operand, op
from opkiln.dialects.tensorflow.ops import onednn, quantization, windows, zero_points
from opkiln.dialects.tensorflow.ops.arrays import ConcatV2
from opkiln.dialects.tensorflow.ops.images import require_resizable, resize_bilinear
from opkiln.dialects.tensorflow.ops.pools import Pool
from opkiln.dialects.tensorflow.ops.quantization import (
    FLOAT32,
    INT8,
    INT32,
    INT64,
    UINT8,
    scalar_range,
    scalars,
    stock_scheme,
)
from opkiln.dialects.tensorflow.ops.quantize import QInt8, Quantized, Requantized
from opkiln.dialects.tensorflow.ops.quantized_math import Bytes, BytesOrSums
from opkiln.dialects.tensorflow.ops.shapes import LooseShape, Reshape
from opkiln.dialects.tensorflow.ops.windows import UNDILATED, Padding
from opkiln.signature import DType

Bounds = Annotated[list[Tensor], Operand((FLOAT32,))]


class Resized(NamedTuple):
    resized_images: Tensor
    out_min: Tensor
    out_max: Tensor


@op
def QuantizedConv2D(
    input: Bytes,
    filter: QInt8,
    min_input: Float32,
    max_input: Float32,
    min_filter: Float32,
    max_filter: Float32,
    strides: Ints,
    padding: Padding,
    out_type: DType = INT32,
    dilations: Ints = UNDILATED,
) -> Quantized:
    """A convolution of values less their zero points, as qint32. A qint8 filter gives oneDNN's form, which has none."""
    ranges: dict[str, Any] = {
        "min_input": min_input,
        "max_input": max_input,
        "min_filter": min_filter,
        "max_filter": max_filter,
    }
    scalars(**ranges)
    if filter.dtype == INT8:
        settings: dict[str, Any] = {
            "strides": strides,
            "padding": padding,
            "out_type": out_type,
            "dilations": dilations,
        }
        return onednn.convolution("QuantizedConv2D", (INT32,), input=input, filter=filter, **settings, **ranges)
    quantization.require_dtype("out_type", out_type, (INT32,))
    windows.require_rank(4, input=input, filter=filter)
    conv = windows.convolution(input, filter.sizes, "NHWC", strides, padding, dilations, ())
    rule = "with a quint8 filter,"
    require(strides[1] == strides[2], f"{rule} the row and column strides must be equal, got {list(strides)}")
    require(dilations == UNDILATED, f"{rule} dilations must be 1, got {list(dilations)}")
    require(conv.feature_groups == 1, f"{rule} input {input} and filter {filter} must have the same input channels")
    lhs, rhs = stock_scheme(UINT8, min_input, max_input), stock_scheme(UINT8, min_filter, max_filter)
    return Quantized(
        zero_points.convolution(input, filter, conv, lhs, rhs), *quantization.int32_range(lhs.scale * rhs.scale)
    )


def _average(x: Tensor, ksize: Ints, strides: Ints, padding: str, to_even: bool) -> Tensor:
    """In integers, since a GPU's float division can miss an exact half."""
    pool, least = Pool.over(x, ksize, strides, padding, "NHWC"), np.iinfo(x.dtype).min
    counts = pool.counts(INT32)
    sums = pool.reduce(hlo.convert(x, INT32), "add") - counts * least
    means = hlo.binary("divide", sums, counts)
    if to_even:
        is_odd = hlo.binary("and", means, 1)
        means = means + hlo.convert(hlo.compare((sums - means * counts) * 2 + is_odd, "GT", counts), INT32)
    return hlo.convert(means + least, x.dtype)


@op
def QuantizedAvgPool(
    input: QInt8, min_input: Float32, max_input: Float32, ksize: Ints, strides: Ints, padding: Padding
) -> Quantized:
    """AvgPool on quantized values, rounding quint8 down and qint8 to the nearest. The range passes through."""
    means = _average(input, ksize, strides, padding, to_even=input.dtype == INT8)
    return Quantized(means, *scalar_range("input", min_input, max_input))


def _onednn_average(
    input: Tensor, min_input: Tensor, max_input: Tensor, ksize: Ints, strides: Ints, padding: str
) -> Quantized:
    return Quantized(_average(input, ksize, strides, padding, True), *scalar_range("input", min_input, max_input))


OPS["QuantizedAvgPool"].onednn_emitter = _onednn_average


@op
def QuantizedResizeBilinear(
    images: Annotated[Tensor, Operand((UINT8, INT32, FLOAT32))],
    size: KnownShape,
    min: Float32,
    max: Float32,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Resized:
    """ResizeBilinear on quantized values, in TensorFlow's fixed point. The range passes through."""
    windows.require_rank(4, images=images)
    require_resizable(images, size)
    scalars(min=min, max=max)
    if images.shape[1:3] == size:
        return Resized(images, min, max)
    if images.dtype == FLOAT32:
        return Resized(resize_bilinear(images, size, align_corners, half_pixel_centers), min, max)
    wide, unit = (INT32, 2**7) if images.dtype == UINT8 else (INT64, 2**30)

    def neighbours(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
        low, high, share = resizing.bilinear_samples(x.shape[axis], size[axis - 1], align_corners, half_pixel_centers)
        first, second = (hlo.convert(hlo.take(x, at, axis), wide) for at in (low, high))
        return first, second - first, hlo.along(hlo.convert(share * unit, wide), axis, 4)

    # TensorFlow reads a qint32 through float32.
    source = quantization.saturate(hlo.convert(images, FLOAT32), INT32) if images.dtype == INT32 else images
    left, rise, share = neighbours(source, 2)
    top, rise, share = neighbours(left * unit + rise * share, 1)
    blend = top + hlo.binary("divide", rise, unit) * share
    resized = hlo.convert(hlo.binary("divide", blend + unit // 2, unit), images.dtype)
    if images.dtype == INT32 and sizes.allows(is_same := sizes.same(images.shape[1:3], size)):
        # Open sizes may turn out to be equal, and then nothing is rounded.
        for axis, new in enumerate(size, 1):
            images = hlo.take(images, resizing.places(new), axis)
        resized = hlo.select(hlo.compare(resizing.scalar(is_same), "EQ", 1), images, resized)
    return Resized(resized, min, max)


@op
def QuantizedReshape(
    tensor: BytesOrSums,
    shape: LooseShape,
    input_min: Float32,
    input_max: Float32,
) -> Requantized:
    """Reshape. The range passes through."""
    return Requantized(Reshape(tensor, shape), *scalars(input_min=input_min, input_max=input_max))


@op
def QuantizedConcat(
    concat_dim: KnownInt,
    values: Annotated[list[Tensor], Operand((UINT8, INT32))],
    input_mins: Bounds,
    input_maxes: Bounds,
) -> Requantized:
    """Join quantized values along an axis, in a range that holds 0 and all of theirs, and for qint32 is symmetric."""
    counts = [len(values), len(input_mins), len(input_maxes)]
    require(len(set(counts)) == 1, f"values, input_mins and input_maxes must be equally long, got {counts}")
    require(0 <= concat_dim < values[0].ndim, f"concat_dim must be an axis of {values[0]}, got {concat_dim}")
    for bound in (*input_mins, *input_maxes):
        require(set(bound.sizes) <= {1}, f"each of input_mins and input_maxes must be one number, got {bound}")
    lows, highs = ([hlo.reshape(bound, ()) for bound in bounds] for bounds in (input_mins, input_maxes))
    low, high = hlo.minimum(reduce(hlo.minimum, lows), 0), reduce(hlo.maximum, highs)
    if values[0].dtype == INT32:
        high = quantization.magnitude(low, high)
        low = -high

    def moved(x: Tensor, own_low: Tensor, own_high: Tensor) -> Tensor:
        stays = hlo.binary("and", hlo.compare(own_low, "EQ", low), hlo.compare(own_high, "EQ", high))
        if stays.array:
            return x
        new = quantization.quantize_min_first(
            quantization.dequantize_min_first(x, own_low, own_high), x.dtype, low, high
        )
        return hlo.select(stays, x, new) if stays.array is None else new

    return Requantized(ConcatV2(list(map(moved, values, lows, highs)), concat_dim), low, high)
