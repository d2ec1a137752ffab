"""Floating-point convolutions and their gradients."""

from typing import Annotated

from opkiln.dialects import hlo
from opkiln.dialects.attributes import ConvDimensions, Convolution, Ints, Layout, Window
from opkiln.dialects.declare import Float, KnownInts, Operand, op
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops import windows
from opkiln.dialects.ops.windows import UNDILATED, AnyPadding, DataFormat
from opkiln.errors import require
from opkiln.signature import FLOATS, dtypes, format_shape

Convolvable = Annotated[Tensor, Operand(FLOATS + dtypes("int32"))]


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
    conv = windows.convolution(input, filter.sizes, data_format, strides, padding, dilations, explicit_paddings)
    return windows.convolve(input, filter, conv)


@op
def Conv2DBackpropFilter(
    input: Float,
    filter_sizes: KnownInts,
    out_backprop: Float,
    strides: Ints,
    padding: AnyPadding,
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Ints = (),
    data_format: DataFormat = "NHWC",
    dilations: Ints = UNDILATED,
) -> Tensor:
    """The gradient of Conv2D with respect to its filter."""
    windows.require_rank(4, input=input, out_backprop=out_backprop)
    require(
        len(filter_sizes) == 4 and min(filter_sizes) >= 0,
        f"filter_sizes must be 4 sizes (height, width, in, out), got {list(filter_sizes)}",
    )
    forward = windows.convolution(input, filter_sizes, data_format, strides, padding, dilations, explicit_paddings)
    image, kernel, _ = forward.dimensions
    expected, edges = list(input.sizes), []
    expected[image.feature] = filter_sizes[3]
    for i, axis in enumerate(image.spatial):
        expected[axis] = forward.window.extent(i, input.size(axis), filter_sizes[i])
        # Pad or crop to the last pixel that the forward op reads.
        reach = (expected[axis] - 1) * forward.window.strides[i] + forward.window.span(i, filter_sizes[i])
        before = forward.window.padding[i][0]
        edges.append((before, reach - before - input.size(axis)))
    require(
        out_backprop.shape == tuple(expected),
        f"out_backprop must have the forward output's shape, {expected}, got {format_shape(out_backprop.shape)}",
    )
    if 0 in expected:
        return hlo.full(filter_sizes, 0, input.dtype)

    # The batch is summed over, so it takes the part of the features. Strides and dilations trade places too.
    swapped = Layout(image.feature, image.batch, image.spatial)
    dimensions = ConvDimensions(swapped, swapped, Layout(kernel.feature, kernel.batch, kernel.spatial))
    window = Window(forward.window.rhs_dilation, tuple(edges), (1, 1), forward.window.strides)
    return windows.convolve(input, out_backprop, Convolution(dimensions, window, batch_groups=forward.feature_groups))
