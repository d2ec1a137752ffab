"""Ops that see each pixel under a window apart."""

import math

import ml_dtypes
import numpy as np

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import ConvDimensions, Ints, Window
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Range, Size
from opkiln.dialects.stablehlo.tensor import Tensor, check_size
from opkiln.dialects.tensorflow.declare import Anything, op
from opkiln.dialects.tensorflow.ops import windows
from opkiln.dialects.tensorflow.ops.rules import Real, require_parts
from opkiln.dialects.tensorflow.ops.windows import Padding


def _under_tap(x: Tensor, window: Window, i: int, tap: int, count: Size) -> Tensor:
    """What one tap sees along spatial axis `i` of a padded image, at each of `count` places."""
    start, stride = tap * window.rhs_dilation[i], window.strides[i]
    return hlo.slice(x, {1 + i: Range(start, count, stride)})


def _unfolded(x: Tensor, window: Window, i: int, taps: int, count: Size) -> Tensor:
    """Spatial axis `i` of a padded image as two: the window's places, and its taps."""
    head, tail = x.shape[: 1 + i], x.shape[2 + i :]
    if window.rhs_dilation[i] == 1 and (count == 1 or window.strides[i] == taps):
        return hlo.reshape(hlo.slice(x, {1 + i: Range(0, count * taps)}), (*head, count, taps, *tail))
    require_parts("the window's size along one axis", taps)
    seen = [hlo.reshape(_under_tap(x, window, i, tap, count), (*head, count, 1, *tail)) for tap in range(taps)]
    return hlo.concatenate(seen, 2 + i)


def _patches(x: Tensor, ksizes: Ints, strides: Ints, rates: Ints, padding: str) -> Tensor:
    image = ConvDimensions.channels_last(x.ndim - 2).lhs
    taps = windows.spatial_values("ksizes", ksizes, image)
    windows.spatial_values("rates", rates, image)
    window = windows.window(x, taps, image, strides, padding, rates)
    counts = windows.extents(x, taps, image, window)
    shape = (x.shape[0], *counts, math.prod(taps) * x.size(-1))
    check_size(shape, x.dtype)
    if 0 in shape:
        return hlo.full(shape, 0, x.dtype)
    y = hlo.pad(x, ((0, 0), *window.padding, (0, 0)))
    for i in reversed(range(len(taps))):
        y = _unfolded(y, window, i, taps[i], counts[i])
    last = y.ndim - 1
    return hlo.reshape(hlo.transpose(y, (0, *range(1, last, 2), *range(2, last, 2), last)), shape)


@op
def ExtractImagePatches(images: Anything, ksizes: Ints, strides: Ints, rates: Ints, padding: Padding) -> Tensor:
    """The pixels under each window of NHWC images, row by row, as the channels of one pixel."""
    windows.require_rank(4, images=images)
    return _patches(images, ksizes, strides, rates, padding)


@op
def ExtractVolumePatches(input: Real, ksizes: Ints, strides: Ints, padding: Padding) -> Tensor:
    """ExtractImagePatches on NDHWC volumes."""
    windows.require_rank(5, input=input)
    return _patches(input, ksizes, strides, windows.UNDILATED_3D, padding)


@op
def Dilation2D(input: Real, filter: Real, strides: Ints, rates: Ints, padding: Padding) -> Tensor:
    """Grey-scale dilation: the largest sum of a pixel and its tap. Padding and NaNs are never the largest."""
    windows.require_rank(4, input=input)
    windows.require_rank(3, filter=filter)
    image, (height, width, depth) = windows.layout("NHWC"), filter.sizes
    require(input.size(3) == depth, f"the input has {input.shape[3]} channels, but the filter takes {depth}")
    windows.spatial_values("rates", rates, image)
    window = windows.window(input, (height, width), image, strides, padding, rates)
    rows, columns = windows.extents(input, (height, width), image, window)
    lowest = (np.iinfo if input.dtype.kind in "iu" else ml_dtypes.finfo)(input.dtype).min
    best = hlo.full((input.shape[0], rows, columns, depth), lowest, input.dtype)
    if 0 in best.shape:
        return best
    is_real = hlo.full((1, *input.shape[1:3], 1), True, np.dtype(np.bool_))
    padded = [hlo.pad(x, ((0, 0), *window.padding, (0, 0))) for x in (input, is_real)]
    unfolded = [_unfolded(x, window, 1, width, columns) for x in padded]
    for row in range(height):
        seen, is_real = (_under_tap(x, window, 0, row, rows) for x in unfolded)
        sums = seen + hlo.slice(filter, {0: range(row, row + 1)})
        counts = hlo.binary("and", is_real, hlo.compare(sums, "EQ", sums))
        sums = hlo.select(counts, sums, hlo.constant(lowest, input.dtype))
        best = hlo.maximum(best, hlo.reduce(sums, "maximum", (3,)))
    return best
