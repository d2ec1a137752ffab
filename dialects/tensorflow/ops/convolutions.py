"""Floating-point convolutions."""

from typing import Annotated, Literal

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, Operand, op
from opkiln.dialects.tensorflow.ops import windows
from opkiln.dialects.tensorflow.ops.windows import (
    UNDILATED,
    UNDILATED_3D,
    AnyPadding,
    DataFormat,
    Padding,
    VolumeFormat,
)
from opkiln.signature import FLOATS, dtypes

Convolvable = Annotated[Tensor, Operand(FLOATS + dtypes("int32"))]


def _convolve(
    x: Tensor, filter: Tensor, data_format: str, strides: Ints, padding: str, dilations: Ints, explicit: Ints = ()
) -> Tensor:
    conv = windows.convolution(x, filter.sizes, data_format, strides, padding, dilations, explicit)
    return windows.convolve(x, filter, conv)


def depthwise_as_groups(x: Tensor, filter_shape: Ints, strides: Ints, data_format: str) -> Ints:
    """The shape that a depthwise filter has as the filter of a convolution with a group for each channel."""
    image, (height, width, depth, multiplier) = windows.layout(data_format), filter_shape
    rows, columns = windows.spatial_values("strides", strides, image)
    require(rows == columns, f"the row and column strides must be equal, got {rows} and {columns}")
    channels = x.size(image.feature)
    require(channels == depth, f"the input has {channels} channels, but the filter takes {depth}")
    return height, width, 1, depth * multiplier


@op
def Conv2D(
    input: Convolvable,
    filter: Convolvable,
    strides: Ints,
    padding: AnyPadding,
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Ints = (),
    data_format: DataFormat = "NHWC",
    dilations: Ints = UNDILATED,
) -> Tensor:
    """A 2-D convolution with an HWIO filter. A filter with fewer channels than the input makes groups."""
    windows.require_rank(4, input=input, filter=filter)
    return _convolve(input, filter, data_format, strides, padding, dilations, explicit_paddings)


@op
def Conv3D(
    input: Float,
    filter: Float,
    strides: Ints,
    padding: Padding,
    data_format: VolumeFormat = "NDHWC",
    dilations: Ints = UNDILATED_3D,
) -> Tensor:
    """A 3-D convolution with a DHWIO filter. A filter with fewer channels than the input makes groups."""
    windows.require_rank(5, input=input, filter=filter)
    return _convolve(input, filter, data_format, strides, padding, dilations)


@op
def DepthwiseConv2dNative(
    input: Float,
    filter: Float,
    strides: Ints,
    padding: AnyPadding,
    explicit_paddings: Ints = (),
    data_format: DataFormat = "NHWC",
    dilations: Ints = UNDILATED,
) -> Tensor:
    """Convolve each channel on its own, with a filter [height, width, channels, multiplier]."""
    windows.require_rank(4, input=input, filter=filter)
    grouped = hlo.reshape(filter, depthwise_as_groups(input, filter.sizes, strides, data_format))
    return _convolve(input, grouped, data_format, strides, padding, dilations, explicit_paddings)


@op
def Conv(
    input: Convolvable,
    filter: Convolvable,
    strides: Ints,
    padding: AnyPadding,
    explicit_paddings: Ints = (),
    data_format: Literal["CHANNELS_FIRST", "CHANNELS_LAST"] = "CHANNELS_LAST",
    dilations: Ints = (),
    batch_dims: int = 1,
    groups: int = 1,
) -> Tensor:
    """Conv2D or Conv3D, as the filter's rank says, with any number of batch axes."""
    require(filter.ndim in (4, 5), f"filter must have rank 4 or 5, got {filter}")
    require(batch_dims >= 0, f"batch_dims must not be negative, got {batch_dims}")
    windows.require_rank(batch_dims + filter.ndim - 1, input=input)
    letters = "DHW"[5 - filter.ndim :]
    order = f"N{letters}C" if data_format == "CHANNELS_LAST" else f"NC{letters}"
    batch = input.shape[:batch_dims]
    x = hlo.reshape(input, (product(batch), *input.shape[batch_dims:]))
    channels, depth = x.size(order.index("C")), filter.size(-2)
    require(
        groups * depth == channels,
        f"the input has {channels} channels, but the filter takes {depth} in each of {groups} groups",
    )
    y = _convolve(x, filter, order, strides, padding, dilations or (1,) * x.ndim, explicit_paddings)
    return hlo.reshape(y, batch + y.shape[1:])
