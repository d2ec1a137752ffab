"""Pools, their gradients, and other ops on the pixels under a window."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opkiln.conformance.reference.sliding import ImageWindow
from opkiln.conformance.reference.values import Array, dtype_named, raw_op, tensor, tensors, widen


class Maxima(NamedTuple):
    output: Array
    argmax: Array


def _comparable(x: Array) -> tuple[Array, Any]:
    """The values in a dtype that NumPy orders, and one that none is below."""
    return (x, np.iinfo(x.dtype).min) if x.dtype.kind in "iu" else (widen(x), -np.inf)


def _maximum(input: Any, ksize: Any, window: ImageWindow) -> Array:
    x, channels = tensor(input), window.order[-1]
    exact, lowest = _comparable(x)
    if ksize[channels] > 1:
        runs = np.split(exact, x.shape[channels] // ksize[channels], channels)
        return np.stack([run.max(channels) for run in runs], channels).astype(x.dtype)
    return window.from_nhwc(window.seen(exact, window.spatial(ksize), lowest).max(0)).astype(x.dtype)


def _winners(x: Array, size: list[int], window: ImageWindow) -> Array:
    """The first tap of each window that sees its maximum."""
    exact, lowest = _comparable(x)
    seen = window.seen(exact, size, lowest)
    return np.asarray((window.real(x, size) & ((seen == seen.max(0)) | (seen != seen))).argmax(0))


def _maximum_gradient(input: Any, grad: Any, ksize: Any, window: ImageWindow) -> Array:
    x, dy, size = tensor(input), tensor(grad), window.spatial(ksize)
    winners, values = _winners(x, size, window), window.to_nhwc(widen(dy))
    per_tap = (np.where(winners == tap, values, 0) for tap in range(np.prod(size)))
    return window.returned(x.shape, size, per_tap).astype(dy.dtype)


def _average(input: Any, ksize: Any, window: ImageWindow) -> Array:
    x, size = tensor(input), window.spatial(ksize)
    return window.from_nhwc(window.seen(widen(x), size).sum(0) / window.real(x, size).sum(0)).astype(x.dtype)


def _average_gradient(shape: Any, grad: Any, ksize: Any, window: ImageWindow) -> Array:
    dy, size = tensor(grad), window.spatial(ksize)
    share = window.to_nhwc(widen(dy)) / window.real(np.zeros(shape), size).sum(0)
    return window.returned(shape, size, [share] * int(np.prod(size))).astype(dy.dtype)


@raw_op
def MaxPool(
    input: Any, ksize: Any, strides: Any, padding: str, explicit_paddings: Any = (), data_format: str = "NHWC"
) -> Array:
    return _maximum(input, ksize, ImageWindow(strides, padding, (), explicit_paddings, data_format))


@raw_op
def MaxPoolV2(input: Any, ksize: Any, strides: Any, padding: str, data_format: str = "NHWC") -> Array:
    return _maximum(input, ksize, ImageWindow(strides, padding, data_format=data_format))


@raw_op
def MaxPool3D(input: Any, ksize: Any, strides: Any, padding: str, data_format: str = "NDHWC") -> Array:
    return _maximum(input, ksize, ImageWindow(strides, padding, data_format=data_format))


@raw_op
def MaxPoolWithArgmax(
    input: Any, ksize: Any, strides: Any, padding: str, Targmax: Any = "int64", include_batch_in_index: bool = False
) -> Maxima:
    x, window = tensor(input), ImageWindow(strides, padding)
    indices, size = np.arange(x.size).reshape(x.shape), window.spatial(ksize)
    seen = window.seen(indices if include_batch_in_index else indices - indices[:, :1, :1, :1], size)
    argmax = np.take_along_axis(seen, _winners(x, size, window)[None], 0)[0]
    return Maxima(_maximum(x, ksize, window), argmax.astype(dtype_named(Targmax)))


@raw_op
def MaxPoolGrad(
    orig_input: Any,
    orig_output: Any,
    grad: Any,
    ksize: Any,
    strides: Any,
    padding: str,
    explicit_paddings: Any = (),
    data_format: str = "NHWC",
) -> Array:
    window = ImageWindow(strides, padding, (), explicit_paddings, data_format)
    return _maximum_gradient(orig_input, grad, ksize, window)


@raw_op
def MaxPoolGradV2(
    orig_input: Any, orig_output: Any, grad: Any, ksize: Any, strides: Any, padding: str, data_format: str = "NHWC"
) -> Array:
    return _maximum_gradient(orig_input, grad, ksize, ImageWindow(strides, padding, data_format=data_format))


@raw_op
def MaxPool3DGrad(
    orig_input: Any, orig_output: Any, grad: Any, ksize: Any, strides: Any, padding: str, data_format: str = "NDHWC"
) -> Array:
    return _maximum_gradient(orig_input, grad, ksize, ImageWindow(strides, padding, data_format=data_format))


@raw_op
def AvgPool(value: Any, ksize: Any, strides: Any, padding: str, data_format: str = "NHWC") -> Array:
    return _average(value, ksize, ImageWindow(strides, padding, data_format=data_format))


@raw_op
def AvgPool3D(input: Any, ksize: Any, strides: Any, padding: str, data_format: str = "NDHWC") -> Array:
    return _average(input, ksize, ImageWindow(strides, padding, data_format=data_format))


@raw_op
def AvgPoolGrad(
    orig_input_shape: Any, grad: Any, ksize: Any, strides: Any, padding: str, data_format: str = "NHWC"
) -> Array:
    return _average_gradient(orig_input_shape, grad, ksize, ImageWindow(strides, padding, data_format=data_format))


@raw_op
def AvgPool3DGrad(
    orig_input_shape: Any, grad: Any, ksize: Any, strides: Any, padding: str, data_format: str = "NDHWC"
) -> Array:
    return _average_gradient(orig_input_shape, grad, ksize, ImageWindow(strides, padding, data_format=data_format))


@raw_op
def ExtractImagePatches(images: Any, ksizes: Any, strides: Any, rates: Any, padding: str) -> Array:
    return np.concatenate(ImageWindow(strides, padding, rates).seen(tensor(images), ksizes[1:3]), -1)


@raw_op
def ExtractVolumePatches(input: Any, ksizes: Any, strides: Any, padding: str) -> Array:
    window = ImageWindow(strides, padding, data_format="NDHWC")
    return np.concatenate(window.seen(tensor(input), ksizes[1:4]), -1)


@raw_op
def Dilation2D(input: Any, filter: Any, strides: Any, rates: Any, padding: str) -> Array:
    (x, kernel), window = tensors(input, filter), ImageWindow(strides, padding, rates)
    size, lowest = kernel.shape[:2], (np.iinfo if x.dtype.kind in "iu" else ml_dtypes.finfo)(x.dtype).min
    seen, real = window.seen(x, size), window.real(x, size)
    best = np.full(seen.shape[1:], lowest, x.dtype)
    for i, tap in enumerate(np.ndindex(*size)):
        sums = seen[i] + kernel[tap]
        best = np.where(real[i] & (sums > best), sums, best)
    return best
