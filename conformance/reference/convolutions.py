"""Convolutions and their gradients."""

from typing import Any

import numpy as np

from opkiln.conformance.reference.sliding import ImageWindow, product, rows, taps
from opkiln.conformance.reference.values import Array, raw_op, tensor, tensors, widen


def _convolve(input: Any, filter: Any, window: ImageWindow) -> Array:
    x, kernel = tensors(input, filter)
    return window.convolve(widen(x), widen(kernel)).astype(x.dtype)


def _filter_gradient(input: Any, sizes: Any, out_backprop: Any, window: ImageWindow) -> Array:
    x, dy = tensors(input, out_backprop)
    framed, gradient = window.framed(widen(x), sizes[:-2]), np.zeros(sizes)
    groups = framed.shape[-1] // sizes[-2]
    dy_groups = np.split(window.to_nhwc(widen(dy)), groups, -1)
    for tap, seen in taps(framed, sizes[:-2], window.strides, window.dilations):
        pairs = zip(np.split(seen, groups, -1), dy_groups, strict=True)
        gradient[tap] = np.hstack([rows(a).T @ rows(b) for a, b in pairs])
    return gradient.astype(x.dtype)


def _input_gradient(sizes: Any, filter: Any, out_backprop: Any, window: ImageWindow) -> Array:
    kernel, dy = tensors(filter, out_backprop)
    groups = sizes[window.order[-1]] // kernel.shape[-2]
    dy_groups = np.split(window.to_nhwc(widen(dy)), groups, -1)

    def through(weights: Array) -> Array:
        pairs = zip(dy_groups, np.split(widen(weights), groups, -1), strict=True)
        return np.concatenate([product(a, b.T) for a, b in pairs], -1)

    per_tap = (through(kernel[tap]) for tap in np.ndindex(*kernel.shape[:-2]))
    return window.returned(sizes, kernel.shape[:-2], per_tap).astype(dy.dtype)


def _one_input_each(sizes: Any) -> list[int]:
    """A depthwise filter's shape as that of a grouped one."""
    return [sizes[0], sizes[1], 1, sizes[2] * sizes[3]]


@raw_op
def Conv2D(
    input: Any,
    filter: Any,
    strides: Any,
    padding: str,
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Any = (),
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
) -> Array:
    return _convolve(input, filter, ImageWindow(strides, padding, dilations, explicit_paddings, data_format))


@raw_op
def Conv3D(
    input: Any, filter: Any, strides: Any, padding: str, data_format: str = "NDHWC", dilations: Any = (1, 1, 1, 1, 1)
) -> Array:
    return _convolve(input, filter, ImageWindow(strides, padding, dilations, (), data_format))


@raw_op
def DepthwiseConv2dNative(
    input: Any,
    filter: Any,
    strides: Any,
    padding: str,
    explicit_paddings: Any = (),
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
) -> Array:
    x, kernel = tensors(input, filter)
    window = ImageWindow(strides, padding, dilations, explicit_paddings, data_format)
    return _convolve(x, kernel.reshape(_one_input_each(kernel.shape)), window)


@raw_op
def Conv(
    input: Any,
    filter: Any,
    strides: Any,
    padding: str,
    explicit_paddings: Any = (),
    data_format: str = "CHANNELS_LAST",
    dilations: Any = (),
    batch_dims: int = 1,
    groups: int = 1,
) -> Array:
    x, kernel = tensors(input, filter)
    layouts = {"CHANNELS_LAST": ("NHWC", "NDHWC"), "CHANNELS_FIRST": ("NCHW", "NCDHW")}
    window = ImageWindow(strides, padding, dilations, explicit_paddings, layouts[data_format][kernel.ndim - 4])
    batch = x.shape[:batch_dims]
    y = _convolve(x.reshape(int(np.prod(batch)), *x.shape[batch_dims:]), kernel, window)
    return y.reshape(batch + y.shape[1:])


@raw_op
def Conv2DBackpropFilter(
    input: Any,
    filter_sizes: Any,
    out_backprop: Any,
    strides: Any,
    padding: str,
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Any = (),
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
) -> Array:
    window = ImageWindow(strides, padding, dilations, explicit_paddings, data_format)
    return _filter_gradient(input, filter_sizes, out_backprop, window)


@raw_op
def Conv3DBackpropFilterV2(
    input: Any,
    filter_sizes: Any,
    out_backprop: Any,
    strides: Any,
    padding: str,
    data_format: str = "NDHWC",
    dilations: Any = (1, 1, 1, 1, 1),
) -> Array:
    window = ImageWindow(strides, padding, dilations, (), data_format)
    return _filter_gradient(input, filter_sizes, out_backprop, window)


@raw_op
def DepthwiseConv2dNativeBackpropFilter(
    input: Any,
    filter_sizes: Any,
    out_backprop: Any,
    strides: Any,
    padding: str,
    explicit_paddings: Any = (),
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
) -> Array:
    window = ImageWindow(strides, padding, dilations, explicit_paddings, data_format)
    return _filter_gradient(input, _one_input_each(filter_sizes), out_backprop, window).reshape(filter_sizes)


@raw_op
def Conv2DBackpropInput(
    input_sizes: Any,
    filter: Any,
    out_backprop: Any,
    strides: Any,
    padding: str,
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Any = (),
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
) -> Array:
    if len(input_sizes) == 2:
        sizes = dict(zip("NHWC", [len(out_backprop), *input_sizes, tensor(filter).shape[2]], strict=True))
        input_sizes = [sizes[letter] for letter in data_format]
    window = ImageWindow(strides, padding, dilations, explicit_paddings, data_format)
    return _input_gradient(input_sizes, filter, out_backprop, window)


@raw_op
def Conv3DBackpropInputV2(
    input_sizes: Any,
    filter: Any,
    out_backprop: Any,
    strides: Any,
    padding: str,
    data_format: str = "NDHWC",
    dilations: Any = (1, 1, 1, 1, 1),
) -> Array:
    window = ImageWindow(strides, padding, dilations, (), data_format)
    return _input_gradient(input_sizes, filter, out_backprop, window)


@raw_op
def DepthwiseConv2dNativeBackpropInput(
    input_sizes: Any,
    filter: Any,
    out_backprop: Any,
    strides: Any,
    padding: str,
    explicit_paddings: Any = (),
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
) -> Array:
    kernel, dy = tensors(filter, out_backprop)
    window = ImageWindow(strides, padding, dilations, explicit_paddings, data_format)
    return _input_gradient(input_sizes, kernel.reshape(_one_input_each(kernel.shape)), dy, window)
