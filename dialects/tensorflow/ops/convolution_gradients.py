"""The gradients of convolutions, each a convolution itself. The one for the input is a transposed convolution."""

from dataclasses import replace

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import ConvDimensions, Convolution, Ints, Layout, Window
from opkiln.dialects.stablehlo.sizes import Shape
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, KnownInts, KnownShape, op
from opkiln.dialects.tensorflow.ops import windows
from opkiln.dialects.tensorflow.ops.convolutions import Convolvable, depthwise_as_groups
from opkiln.dialects.tensorflow.ops.windows import (
    UNDILATED,
    UNDILATED_3D,
    AnyPadding,
    DataFormat,
    Padding,
    VolumeFormat,
)


def _require_output(dy: Tensor, x: Tensor, filter_shape: Ints, forward: Convolution) -> None:
    image = forward.dimensions.lhs
    sizes = windows.extents(x, filter_shape[:-2], image, forward.window)
    expected = windows.arranged(image, x.shape[image.batch], sizes, filter_shape[-1])
    windows.require_shape("out_backprop", dy, "the forward output's shape", expected)


def _filter_gradient(x: Tensor, filter_shape: Ints, dy: Tensor, forward: Convolution) -> Tensor:
    _require_output(dy, x, filter_shape, forward)
    if 0 in dy.shape:
        return hlo.full(filter_shape, 0, x.dtype)
    (image, kernel, _), window, edges = forward.dimensions, forward.window, []
    for i, axis in enumerate(image.spatial):
        # Pad or crop to the last pixel that the forward op reads.
        reach = (dy.shape[axis] - 1) * window.strides[i] + window.span(i, filter_shape[i])
        before = window.padding[i][0]
        edges.append((before, reach - before - x.shape[axis]))
    # The batch is summed over, so it takes the part of the features. Strides and dilations trade places too.
    swapped = Layout(image.feature, image.batch, image.spatial)
    dimensions = ConvDimensions(swapped, swapped, Layout(kernel.feature, kernel.batch, kernel.spatial))
    backward = Window(window.rhs_dilation, tuple(edges), window.lhs_dilation, window.strides)
    return windows.convolve(x, dy, Convolution(dimensions, backward, batch_groups=forward.feature_groups))


def _input_gradient(x: Tensor, filter: Tensor, dy: Tensor, forward: Convolution) -> Tensor:
    """Only the shape of `x` counts."""
    _require_output(dy, x, filter.sizes, forward)
    if 0 in dy.shape or 0 in x.shape:
        return hlo.full(x.shape, 0, dy.dtype)
    (*taps, depth, outputs), window, edges = filter.sizes, forward.window, []
    for i, axis in enumerate(forward.dimensions.lhs.spatial):
        before, dilated = window.padding[i][0], (dy.shape[axis] - 1) * window.strides[i] + 1
        edges.append((window.span(i, taps[i]) - 1 - before, x.shape[axis] + before - dilated))
    # Within each group, inputs and outputs trade places.
    groups, rank = forward.feature_groups, len(taps)
    # With one group there is no reshape, and so a kernel can read the filter where it lies.
    parts = (outputs,) if groups == 1 else (groups, outputs // groups)
    split = hlo.reshape(hlo.reverse(filter, tuple(range(rank))), (*taps, depth, *parts))
    swapped = hlo.transpose(split, (*range(rank), *reversed(range(rank, split.ndim))))
    backward = Window((1,) * rank, tuple(edges), window.strides, window.rhs_dilation)
    weights = hlo.reshape(swapped, (*taps, outputs // groups, groups * depth))
    return windows.convolve(dy, weights, replace(forward, window=backward))


def _checked_placeholder(name: str, sizes: Shape, rank: int, **operands: Tensor) -> Tensor:
    windows.require_rank(rank, **operands)
    return windows.placeholder(name, sizes, rank, operands["out_backprop"].dtype)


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
    _checked_placeholder("filter_sizes", filter_sizes, 4, input=input, out_backprop=out_backprop)
    forward = windows.convolution(input, filter_sizes, data_format, strides, padding, dilations, explicit_paddings)
    return _filter_gradient(input, filter_sizes, out_backprop, forward)


@op
def Conv2DBackpropInput(
    input_sizes: KnownShape,
    filter: Convolvable,
    out_backprop: Convolvable,
    strides: Ints,
    padding: AnyPadding,
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Ints = (),
    data_format: DataFormat = "NHWC",
    dilations: Ints = UNDILATED,
) -> Tensor:
    """The gradient of Conv2D with respect to its input. `input_sizes` may be just the height and width."""
    windows.require_rank(4, filter=filter, out_backprop=out_backprop)
    sizes = input_sizes
    if len(sizes) == 2:
        sizes = windows.arranged(windows.layout(data_format), out_backprop.shape[0], sizes, filter.shape[2])
    x = windows.placeholder("input_sizes", sizes, 4, filter.dtype)
    forward = windows.convolution(x, filter.sizes, data_format, strides, padding, dilations, explicit_paddings)
    return _input_gradient(x, filter, out_backprop, forward)


@op
def Conv3DBackpropFilterV2(
    input: Float,
    filter_sizes: KnownInts,
    out_backprop: Float,
    strides: Ints,
    padding: Padding,
    data_format: VolumeFormat = "NDHWC",
    dilations: Ints = UNDILATED_3D,
) -> Tensor:
    """The gradient of Conv3D with respect to its filter."""
    _checked_placeholder("filter_sizes", filter_sizes, 5, input=input, out_backprop=out_backprop)
    forward = windows.convolution(input, filter_sizes, data_format, strides, padding, dilations, ())
    return _filter_gradient(input, filter_sizes, out_backprop, forward)


@op
def Conv3DBackpropInputV2(
    input_sizes: KnownShape,
    filter: Float,
    out_backprop: Float,
    strides: Ints,
    padding: Padding,
    data_format: VolumeFormat = "NDHWC",
    dilations: Ints = UNDILATED_3D,
) -> Tensor:
    """The gradient of Conv3D with respect to its input."""
    x = _checked_placeholder("input_sizes", input_sizes, 5, filter=filter, out_backprop=out_backprop)
    forward = windows.convolution(x, filter.sizes, data_format, strides, padding, dilations, ())
    return _input_gradient(x, filter, out_backprop, forward)


@op
def DepthwiseConv2dNativeBackpropFilter(
    input: Float,
    filter_sizes: KnownInts,
    out_backprop: Float,
    strides: Ints,
    padding: AnyPadding,
    explicit_paddings: Ints = (),
    data_format: DataFormat = "NHWC",
    dilations: Ints = UNDILATED,
) -> Tensor:
    """The gradient of DepthwiseConv2dNative with respect to its filter."""
    _checked_placeholder("filter_sizes", filter_sizes, 4, input=input, out_backprop=out_backprop)
    grouped = depthwise_as_groups(input, filter_sizes, strides, data_format)
    forward = windows.convolution(input, grouped, data_format, strides, padding, dilations, explicit_paddings)
    return hlo.reshape(_filter_gradient(input, grouped, out_backprop, forward), filter_sizes)


@op
def DepthwiseConv2dNativeBackpropInput(
    input_sizes: KnownShape,
    filter: Float,
    out_backprop: Float,
    strides: Ints,
    padding: AnyPadding,
    explicit_paddings: Ints = (),
    data_format: DataFormat = "NHWC",
    dilations: Ints = UNDILATED,
) -> Tensor:
    """The gradient of DepthwiseConv2dNative with respect to its input."""
    x = _checked_placeholder("input_sizes", input_sizes, 4, filter=filter, out_backprop=out_backprop)
    grouped = depthwise_as_groups(x, filter.sizes, strides, data_format)
    forward = windows.convolution(x, grouped, data_format, strides, padding, dilations, explicit_paddings)
    return _input_gradient(x, hlo.reshape(filter, grouped), out_backprop, forward)
