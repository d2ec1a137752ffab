"""Resizing and mirroring images, as composites that kernels recognise.

Their tables of pixels are tensors, which fold to constants where sizes are fixed and are computed in the module where
they are open. Samples are placed in float32, as in TensorFlow, whatever the image's dtype.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, sizes
from opkiln.dialects.stablehlo.composites import BLEND, MIRROR_PAD, RESIZE, composite
from opkiln.dialects.stablehlo.sizes import Edges, Shape, Size
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.signature import DType, dtypes

_INT32, _FLOAT32 = dtypes("int32 float32")


class Samples(NamedTuple):
    """Along one axis, for each new pixel: the two old ones that it lies between, and the share of the second."""

    low: Tensor
    high: Tensor
    share: Tensor


def places(count: Size, dtype: DType = _INT32) -> Tensor:
    """0, 1, 2 and so on: a constant, however long, unless the count is open."""
    return hlo.constant(np.arange(count), dtype) if isinstance(count, int) else indexing.count(count, dtype)


def scalar(size: Size, dtype: DType = _INT32) -> Tensor:
    return hlo.opaque(indexing.extent(size, dtype))


def scale(old: Size, new: Size, align_corners: bool) -> Tensor:
    """Old pixels for each new pixel."""
    ends = (new > 1) * align_corners
    return hlo.opaque(indexing.extent(old - ends, _FLOAT32) / indexing.extent(new - ends, _FLOAT32))


def positions(
    old: Size, new: Size, align_corners: bool, half_pixel_centers: bool, pixels: Tensor | None = None
) -> Tensor:
    """Where some new pixels lie among the old ones. By default, all of them."""
    at = hlo.convert(places(new) if pixels is None else pixels, _FLOAT32)
    if half_pixel_centers:
        return hlo.unfused((at + 0.5) * scale(old, new, False)) - 0.5
    return hlo.unfused(at * scale(old, new, align_corners))


def bilinear_samples(
    old: Size, new: Size, align_corners: bool, half_pixel_centers: bool = False, pixels: Tensor | None = None
) -> Samples:
    at = positions(old, new, align_corners, half_pixel_centers, pixels)
    floor, ceiling = (hlo.unary(name, at) for name in ("floor", "ceil"))
    low, high = (hlo.clip(hlo.convert(x, _INT32), 0, scalar(old - 1)) for x in (floor, ceiling))
    return Samples(low, high, at - floor)


def mirrored_indices(size: Size, edge: tuple[Size, Size], symmetric: bool, pixels: Tensor | None = None) -> Tensor:
    """Which pixel each of the padded ones repeats, for edges that are no longer than what they mirror."""
    at = (places(size + sum(edge)) if pixels is None else pixels) - scalar(edge[0])
    return hlo.minimum(hlo.maximum(at, -int(symmetric) - at), scalar(2 * size - 2 + symmetric) - at)


def interpolate(x: Tensor, axis: int, samples: Samples) -> Tensor:
    """TensorFlow's own formula, so that infinities end as they do there."""
    first, second = hlo.take(x, samples.low, axis), hlo.take(x, samples.high, axis)
    return first + (second - first) * hlo.along(hlo.convert(samples.share, x.dtype), axis, x.ndim)


def bilinear(images: Tensor, size: Shape, align_corners: bool, half_pixel_centers: bool = False) -> Tensor:
    """For NHWC images of float32 or float64."""

    def meaning(x: Tensor) -> Tensor:
        for axis in (2, 1):
            x = interpolate(x, axis, bilinear_samples(x.shape[axis], size[axis - 1], align_corners, half_pixel_centers))
        return x

    settings = {"size": size, "align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    return composite(RESIZE, [images], settings, meaning)


def mirror_pad(x: Tensor, edges: Edges, symmetric: bool) -> Tensor:
    axes = [axis for axis, edge in enumerate(edges) if tuple(edge) != (0, 0)]

    def meaning(x: Tensor) -> Tensor:
        for axis in axes:
            x = hlo.take(x, mirrored_indices(x.shape[axis], edges[axis], symmetric), axis)
        return x

    return composite(MIRROR_PAD, [x], {"paddings": edges, "symmetric": symmetric}, meaning) if axes else x


def with_zero_pixel(x: Tensor, axis: int) -> Tensor:
    """So that the index one past the last reads as zero."""
    return hlo.pad(x, tuple((0, int(i == axis)) for i in range(x.ndim)))


def blend(x: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums along an axis, by tables [new pixel, term]. The index one past the last reads as zero."""
    reads_zero = indices.array is None or not sizes.proves(x.shape[axis] > int(indices.array.max()))
    meaning = partial(_weighted_sums, axis=axis, reads_zero=reads_zero)
    return composite(BLEND, [x, hlo.convert(indices, _INT32), hlo.convert(weights, x.dtype)], {"axis": axis}, meaning)


def _weighted_sums(x: Tensor, indices: Tensor, weights: Tensor, axis: int, reads_zero: bool) -> Tensor:
    terms = hlo.take(with_zero_pixel(x, axis) if reads_zero else x, indices, axis)
    return hlo.total(terms * hlo.reshape(weights, weights.shape + (1,) * (x.ndim - 1 - axis)), (axis + 1,))
