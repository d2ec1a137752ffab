"""TensorFlow's rules for a window that slides over an image, shared by convolutions and pools."""

from dataclasses import replace
from typing import Literal

import numpy as np

from opkiln.dialects import hlo
from opkiln.dialects.attributes import ConvDimensions, Convolution, Ints, Layout, Window
from opkiln.dialects.hlo import Tensor
from opkiln.errors import require
from opkiln.signature import HALVES, DType

Padding = Literal["SAME", "VALID"]
AnyPadding = Literal["SAME", "VALID", "EXPLICIT"]
DataFormat = Literal["NHWC", "NCHW"]
UNDILATED = (1, 1, 1, 1)


def require_rank(rank: int, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        require(x.ndim == rank, f"{name} must have rank {rank}, got {x}")


def sum_dtype(dtype: DType) -> DType:
    """What to add values of `dtype` up in: 16-bit floats would lose too much."""
    return np.dtype(np.float32) if dtype in HALVES else dtype


def layout(data_format: str) -> Layout:
    return Layout.from_roles(data_format, "N", "C", "HW")


def spatial_values(name: str, values: Ints, image: Layout) -> Ints:
    """The height and width entries of a list that has one for every axis."""
    require(len(values) == 4, f"{name} must have 4 values, got {list(values)}")
    require(min(values) >= 1, f"{name} must be at least 1, got {list(values)}")
    require(
        values[image.batch] == values[image.feature] == 1,
        f"{name} must be 1 on the batch and channel axes, got {list(values)}",
    )
    return tuple(values[axis] for axis in image.spatial)


def explicit_pairs(name: str, values: Ints, image: Layout) -> tuple[tuple[int, int], ...]:
    require(len(values) == 8, f"{name} must have 8 values, a (before, after) pair per axis, got {list(values)}")
    require(min(values) >= 0, f"{name} must not be negative, got {list(values)}")
    pairs = list(zip(values[::2], values[1::2], strict=True))
    require(
        pairs[image.batch] == pairs[image.feature] == (0, 0),
        f"{name} must be 0 on the batch and channel axes, got {list(values)}",
    )
    return tuple(pairs[axis] for axis in image.spatial)


def window(
    x: Tensor,
    taps: Ints,
    image: Layout,
    strides: Ints,
    padding: str,
    dilations: Ints = UNDILATED,
    explicit_paddings: Ints = (),
) -> Window:
    """The checked window over the spatial axes of `x`."""
    require(min(taps) >= 1, f"the window must be at least 1 x 1, got {taps[0]} x {taps[1]}")
    result = replace(
        Window.dense(2),
        strides=spatial_values("strides", strides, image),
        rhs_dilation=spatial_values("dilations", dilations, image),
    )
    sizes = [x.size(axis) for axis in image.spatial]
    spans = [result.span(i, count) for i, count in enumerate(taps)]
    if padding == "EXPLICIT":
        result = replace(result, padding=explicit_pairs("explicit_paddings", explicit_paddings, image))
    else:
        require(not explicit_paddings, f"explicit_paddings needs padding='EXPLICIT', got {padding!r}")
    if padding == "SAME":
        steps = zip(sizes, spans, result.strides, strict=True)
        totals = [max(0, (-(-size // stride) - 1) * stride + span - size) for size, span, stride in steps]
        return replace(result, padding=tuple((total // 2, total - total // 2) for total in totals))
    for i, (name, size, span) in enumerate(zip(("height", "width"), sizes, spans, strict=True)):
        padded = result.padded(i, size)
        # TensorFlow gives an empty result for a window that is at most one stride too large.
        require(span <= padded + result.strides[i], f"the window spans {span}, but the padded {name} is {padded}")
    return result


def convolution(
    x: Tensor,
    filter_shape: Ints,
    data_format: str,
    strides: Ints,
    padding: str,
    dilations: Ints,
    explicit: Ints,
) -> Convolution:
    """The checked attributes of a 2-D convolution of `x` with an HWIO filter."""
    image = layout(data_format)
    channels, (depth, outputs) = x.size(image.feature), filter_shape[2:]
    require(
        min(depth, channels) >= 1 and channels % depth == 0,
        f"the input's {channels} channels must be a positive multiple of the filter's {depth} input channels",
    )
    groups = channels // depth
    require(outputs % groups == 0, f"the filter's {outputs} output channels must divide into {groups} groups")
    dimensions = ConvDimensions(image, ConvDimensions.channels_last(2).rhs, image)
    return Convolution(dimensions, window(x, filter_shape[:2], image, strides, padding, dilations, explicit), groups)


def convolve(lhs: Tensor, rhs: Tensor, conv: Convolution) -> Tensor:
    """A convolution whose result has the dtype of its operands."""
    return hlo.convert(hlo.convolution(lhs, rhs, conv, sum_dtype(lhs.dtype)), lhs.dtype)
