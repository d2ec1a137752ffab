"""Convolutions and matmuls of quantized values less their zero points, as exact int32 sums.

The operands stay bytes, which multiply fastest. The zero points come in afterwards:

    sum((x - a) * (w - b)) = sum(x * w) - b * sum(x) - a * sum(w - b)

Quantized types carry `a`, but never `b`: StableHLO's dot forbids it, and its convolution is then done in floats.
"""

import math
from dataclasses import replace

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, quantized_types
from opkiln.dialects.stablehlo.attributes import Convolution, Window
from opkiln.dialects.stablehlo.quantized_types import Scheme
from opkiln.dialects.stablehlo.sizes import Size, is_fixed
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.ops.arithmetic import checked_matmul
from opkiln.dialects.tensorflow.ops.quantization import INT8, INT32


def _is_zero(x: Tensor) -> bool:
    return x.array is not None and not x.array.any()


def _signed(w: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    """Processors multiply bytes by signed bytes."""
    return (w, zero) if w.dtype == INT8 else (hlo.binary("xor", hlo.bitcast(w, INT8), -128), zero - 128)


def _total(quantized: Tensor, axis: int) -> Tensor:
    """The sums along an axis, which stays, with size 1."""
    return indexing.expand(hlo.total(hlo.convert(quantized, INT32), (axis,)), axis)


def matmul(a: Tensor, b: Tensor, lhs: Scheme, rhs: Scheme, flip_a: bool = False, flip_b: bool = False) -> Tensor:
    """`a` may have a zero point for each row of the result, and `b` one for each column."""
    signed, b_zero = _signed(b, rhs.zero)
    sums = checked_matmul(a, signed, INT32, flip_a, flip_b)
    a_zero = hlo.along(lhs.zero, 0, 2)
    if quantized_types.wanted(lhs, rhs):
        sums = quantized_types.product(sums, 1, (a, lhs), (signed, Scheme(INT8, rhs.scale, axis=int(not flip_b))))
    elif not _is_zero(a_zero):
        sums = sums - a_zero * hlo.total(hlo.convert(signed, INT32), (int(flip_b),))
    if not _is_zero(b_zero):
        rows = hlo.along(hlo.total(hlo.convert(a, INT32), (int(not flip_a),)), 0, 2)
        sums = sums - (rows - a_zero * b.shape[flip_b]) * b_zero
    return sums


def convolution(x: Tensor, w: Tensor, conv: Convolution, lhs: Scheme, rhs: Scheme) -> Tensor:
    """`x` may have a zero point for each batch item, and `w` one for each output channel. Padding adds nothing."""
    _, kernel, out = conv.dimensions
    signed, w_zero = _signed(w, rhs.zero)
    padded, plain = _padded_with_zero_point(x, conv, lhs.zero)
    # A quantized convolution's padding is an attribute, which cannot be open.
    is_typed = quantized_types.wanted(lhs, rhs) and all(map(is_fixed, conv.window.padding))
    sums = hlo.convolution(x, signed, conv, INT32) if is_typed else hlo.convolution(padded, signed, plain, INT32)
    if sums.array is not None or 0 in sums.shape:
        return sums
    if is_typed:
        is_depthwise = conv.feature_groups > 1 and w.size(kernel.feature) == 1
        operands = (x, lhs), (signed, Scheme(INT8, rhs.scale, axis=kernel.batch))
        sums = quantized_types.product(sums, out.feature, *operands, in_floats=is_depthwise)
    if not _is_zero(w_zero):
        windows = _window_sums(padded, signed, plain)
        if is_typed:
            windows = windows - lhs.zero * (math.prod(w.sizes) // w.size(kernel.batch))
        sums = sums - hlo.along(w_zero, out.feature, x.ndim) * windows
    if not is_typed and not _is_zero(lhs.zero):
        sums = sums - per_item(lhs.zero, conv, sums) * _weight_sums(padded, signed, w_zero, plain)
    return sums


def per_item(values: Tensor, conv: Convolution, result: Tensor) -> Tensor:
    """One value, or one for each item of a convolution's input, shaped to broadcast over its result."""
    out = conv.dimensions.out
    if conv.batch_groups == 1 or not values.ndim:
        return hlo.along(values, out.batch, result.ndim)
    batch, channels = result.size(out.batch), result.size(out.feature)
    items = np.arange(batch)[:, None] + np.repeat(np.arange(conv.batch_groups) * batch, channels // conv.batch_groups)
    table = hlo.reshape(hlo.take(values, items.ravel(), 0), (batch, *(1,) * len(out.spatial), channels))
    return hlo.transpose(table, np.argsort(out.channels_last).tolist())


def _is_padded(window: Window) -> bool:
    return any(edge != (0, 0) for edge in window.padding) or set(window.lhs_dilation) != {1}


def _padded_with_zero_point(x: Tensor, conv: Convolution, zero: Tensor) -> tuple[Tensor, Convolution]:
    """If the zero point is a known quantized value, padding with it makes the correction the same at every pixel."""
    limits, window = np.iinfo(x.dtype), conv.window
    if zero.array is None or zero.ndim or _is_zero(zero) or not limits.min <= zero.array <= limits.max:
        return x, conv
    edges, gaps = list[tuple[Size, Size]]([(0, 0)] * x.ndim), [0] * x.ndim
    for axis, edge, dilation in zip(conv.dimensions.lhs.spatial, window.padding, window.lhs_dilation, strict=True):
        edges[axis], gaps[axis] = edge, dilation - 1
    plain = replace(Window.dense(x.ndim - 2), strides=window.strides, rhs_dilation=window.rhs_dilation)
    return hlo.pad(x, tuple(edges), int(zero.array), tuple(gaps)), replace(conv, window=plain)


def _weight_sums(x: Tensor, w: Tensor, zero: Tensor, conv: Convolution) -> Tensor:
    """sum(w - zero) over the taps that fall on the image."""
    image, kernel, out = conv.dimensions
    taps = _total(w, kernel.feature) - hlo.along(zero, kernel.batch, w.ndim) * w.size(kernel.feature)
    if not _is_padded(conv.window):
        return hlo.along(hlo.total(taps, tuple(sorted((kernel.feature, *kernel.spatial)))), out.feature, x.ndim)
    ones = hlo.full(tuple(x.shape[axis] if axis in image.spatial else 1 for axis in range(x.ndim)), 1, INT32)
    return hlo.convolution(ones, taps, Convolution(conv.dimensions, conv.window), INT32)


def _window_sums(x: Tensor, w: Tensor, conv: Convolution) -> Tensor:
    """sum(x) over all that each result reads."""
    image, kernel, out = conv.dimensions
    if conv.feature_groups * conv.batch_groups > 1:
        return hlo.convolution(x, hlo.full(w.shape, 1, INT8), conv, INT32)
    sums, dense = hlo.transpose(_total(x, image.feature), image.channels_last), Window.dense(x.ndim)
    # One axis at a time: a 9 x 9 window takes 18 additions.
    for i, axis in enumerate(kernel.spatial):
        pairs = zip(vars(dense).values(), vars(conv.window).values(), strict=True)
        window = Window(*((*still[: i + 1], moving[i], *still[i + 2 :]) for still, moving in pairs))
        taps = tuple(w.size(axis) if j == i + 1 else 1 for j in range(x.ndim))
        if window != dense or max(taps) > 1:
            sums = hlo.reduce_window(sums, "add", taps, window)
    return hlo.transpose(sums, np.argsort(out.channels_last).tolist())
