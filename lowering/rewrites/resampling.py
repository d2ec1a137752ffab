"""Recognising resized and mirrored images, and convolving before they are enlarged.

Resizing mixes pixels and a filter's tap mixes channels, so the two commute. `kernels/resample.py` does in one pass
what the rewrite here does in several.
"""

import functools
from typing import NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import composites, hlo, indexing, resizing
from opkiln.dialects.stablehlo.attributes import DotDimensions, Window, precision_of
from opkiln.dialects.stablehlo.composites import recognised
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.rewrites.canonical import canonical_convolution
from opkiln.lowering.rewrites.driver import operands, result, rewrite
from opkiln.signature import Array

# With less than this growth or fewer channels, the blends cost what the products save.
_LEAST_GROWTH, _LEAST_CHANNELS = 2, 16


class Samples(NamedTuple):
    """Along one axis, by [output, tap]: two source pixels, or -1 for zero padding, and the second's share."""

    low: Array
    high: Array
    share: Array

    def ranges(self, group: int) -> tuple[Array, Array]:
        """The first source pixel that each `group` of outputs reads, and one past the last."""
        starts = np.arange(0, len(self.low), group)
        end = np.maximum.reduceat(self.high.max(1), starts) + 1
        return np.minimum.reduceat(np.where(self.low < 0, end.max(), self.low).min(1), starts).clip(max=end), end

    def span(self, group: int) -> int:
        first, end = self.ranges(group)
        return max(1, int((end - first).max()))


def resampling(y: Tensor) -> tuple[Tensor, list[Samples], bool] | None:
    """If `y` is an NHWC image resized, mirrored, or both: the image, its samples, and whether any are blends."""
    if y.is_open or y.ndim != 4 or y.dtype.kind != "f" or y.dtype.itemsize < 4:
        return None
    mirror = recognised(y, composites.MIRROR_PAD)
    if mirror and any(mirror[1]["paddings"][0] + mirror[1]["paddings"][3]):
        return None
    middle = mirror[0][0] if mirror else y
    resize = recognised(middle, composites.RESIZE)
    if not mirror and not resize:
        return None
    source, axes = resize[0][0] if resize else middle, []
    for axis in (1, 2):
        size = middle.size(axis)
        flags = [bool(resize and resize[1].get(name)) for name in ("align_corners", "half_pixel_centers")]
        samples = [x.array for x in resizing.bilinear_samples(source.size(axis), size, *flags)]
        if not resize:
            samples = (np.arange(size), np.arange(size), np.zeros(size))
        at = (
            resizing.mirrored_indices(size, mirror[1]["paddings"][axis], mirror[1]["symmetric"]).array
            if mirror
            else slice(None)
        )
        axes.append(Samples(*(values[at, None] for values in samples)))
    return source, axes, bool(resize)


def under_window(samples: Samples, window: Window, axis: int, taps: int) -> Samples:
    """What each tap of a convolution reads."""
    size = len(samples.low)
    starts = np.arange(window.extent(axis, size, taps)) * window.strides[axis] - window.padding[axis][0]
    at = starts[:, None] + np.arange(taps) * window.rhs_dilation[axis]
    pairs = zip(samples, (-1, -1, 0), strict=True)
    return Samples(*(np.where((at >= 0) & (at < size), values[at % size, 0], zero) for values, zero in pairs))


def headroom(weights: Tensor) -> Tensor:
    """A power of two to divide [taps..., input, output] by, so that no sum of products and no blend of two overflows.

    Or else a sentinel such as -3.4e38 would become infinite, and spoil the outputs that blend in none of it.
    """
    dtype, bits = weights.dtype, np.dtype(f"i{weights.dtype.itemsize}")
    gain = hlo.reduce(hlo.total(hlo.unary("abs", weights), tuple(range(weights.ndim - 1))), "maximum", (0,))
    least, most, exponent = (int(np.array(number, dtype).view(bits)) for number in (1, 2.0**64, np.inf))
    return hlo.bitcast(hlo.clip(hlo.binary("and", hlo.bitcast(gain * 4, bits), exponent), least, most), dtype)


@rewrite("convolution")
def convolve_before_enlarging(op: Operation) -> Tensor | None:
    """The small image is multiplied by all the taps, and those products are blended and added."""
    (large, w), y, conv = operands(op), result(op), canonical_convolution(op)
    if not conv or conv.feature_groups > 1 or set(conv.window.lhs_dilation) != {1} or large.dtype != y.dtype:
        return None
    if not (found := resampling(large)):
        return None
    x, axes, blends = found
    if not blends or x.size(3) < _LEAST_CHANNELS or y.size(1) * y.size(2) < _LEAST_GROWTH * x.size(1) * x.size(2):
        return None
    scale = headroom(w)
    products = hlo.dot(x, w / scale, DotDimensions((), (), (3,), (2,)), y.dtype, precision_of(op))
    for i in (1, 0):
        products = _blend_taps(products, 1 + i, under_window(axes[i], conv.window, i, w.size(i)))
    return products * scale


def _blend_taps(products: Tensor, axis: int, samples: Samples) -> Tensor:
    """The taps lie along the last axis but one."""
    size, terms = products.size(axis), []
    for tap, (low, high, share) in enumerate(zip(*(values.T for values in samples), strict=True)):
        own = indexing.pick(products, products.ndim - 2, tap)
        own = hlo.pad(own, tuple((0, int(i == axis and low.min() < 0)) for i in range(own.ndim)))
        first, second = (hlo.take(own, np.where(at < 0, size, at), axis) for at in (low, high))
        terms.append(first + (second - first) * hlo.along(hlo.constant(share, own.dtype), axis, own.ndim))
    return functools.reduce(Tensor.__add__, terms)
