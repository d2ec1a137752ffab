"""Convolutions, pools and resizes of images."""

from typing import Any

import numpy as np

from opkiln.conformance.reference.basic import MirrorPad
from opkiln.conformance.reference.sliding import ImageWindow, taps
from opkiln.conformance.reference.values import Array, raw_op, tensor, tensors, widen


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
    x, kernel = tensors(input, filter)
    window = ImageWindow(strides, padding, dilations, explicit_paddings, data_format)
    return window.convolve(widen(x), widen(kernel)).astype(x.dtype)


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
    x, dy = tensors(input, out_backprop)
    window = ImageWindow(strides, padding, dilations, explicit_paddings, data_format)
    framed, gradient = window.framed(widen(x), filter_sizes[:2]), np.zeros(filter_sizes)
    groups = framed.shape[3] // filter_sizes[2]
    for tap, seen in taps(framed, filter_sizes[:2], window.strides, window.dilations):
        pairs = zip(np.split(seen, groups, 3), np.split(window.to_nhwc(widen(dy)), groups, 3), strict=True)
        gradient[tap] = np.hstack([np.tensordot(a, b, ([0, 1, 2], [0, 1, 2])) for a, b in pairs])
    return gradient.astype(x.dtype)


@raw_op
def MaxPool(
    input: Any, ksize: Any, strides: Any, padding: str, explicit_paddings: Any = (), data_format: str = "NHWC"
) -> Array:
    x, window = (
        tensor(input),
        ImageWindow(strides, padding, explicit=explicit_paddings, data_format=data_format),
    )
    exact, lowest = (x, np.iinfo(x.dtype).min) if x.dtype.kind in "iu" else (widen(x), -np.inf)
    size = window.spatial(ksize)
    seen = [part for _, part in taps(window.framed(exact, size, lowest), size, window.strides, (1, 1))]
    return window.from_nhwc(np.max(seen, 0)).astype(x.dtype)


@raw_op
def FusedPadConv2D(input: Any, paddings: Any, filter: Any, mode: str, strides: Any, padding: str) -> Array:
    x, kernel = tensors(input, filter)
    return Conv2D(
        input=MirrorPad(input=x, paddings=paddings, mode=mode),
        filter=kernel,
        strides=strides,
        padding=padding,
    )


def _resize_rows(x: Array, count: int, align_corners: bool) -> Array:
    old = len(x)
    scale = np.float32((old - 1) / (count - 1) if align_corners and count > 1 else old / count)
    rows = []
    for i in range(count):
        position = np.float32(i) * scale
        above, below = x[min(int(position), old - 1)], x[min(int(np.ceil(position)), old - 1)]
        rows.append(above + (below - above) * float(position % 1))
    return np.stack(rows)


@raw_op
def FusedResizeAndPadConv2D(
    input: Any,
    size: Any,
    paddings: Any,
    filter: Any,
    mode: str,
    strides: Any,
    padding: str,
    resize_align_corners: bool = False,
) -> Array:
    x, kernel = tensors(input, filter)
    resized = widen(x)
    for axis in (2, 1):
        resized = _resize_rows(resized.swapaxes(0, axis), size[axis - 1], resize_align_corners).swapaxes(0, axis)
    return FusedPadConv2D(
        input=resized.astype(x.dtype),
        paddings=paddings,
        filter=kernel,
        mode=mode,
        strides=strides,
        padding=padding,
    )
