"""Resizing NHWC images, and its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np

from opkiln.dialects.stablehlo import hlo, resizing
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, Float32, KnownShape, Operand, op
from opkiln.dialects.tensorflow.ops import windows
from opkiln.dialects.tensorflow.ops.images import require_resizable, resize_bilinear
from opkiln.signature import FLOATS, Array, dtypes

Pixels = Annotated[Tensor, Operand(FLOATS + dtypes("int32 int64 int8 int16 uint8 uint16"))]
PixelGradients = Annotated[Tensor, Operand(FLOATS + dtypes("int32 int8 uint8"))]
# By [result pixel, term]: which pixel is read, and its weight. The pixel one past the last reads as zero.
Terms = tuple[Array, Array]
_FLOAT32 = np.dtype(np.float32)
# TensorFlow looks cubic weights up in a table with this many steps to a pixel.
_CUBIC_STEPS = 1024


def _require_resize(images: Tensor, size: Ints, align_corners: bool, half_pixel_centers: bool = False) -> None:
    windows.require_rank(4, images=images)
    require_resizable(images, size)
    require(images.size(3), f"cannot resize an image without channels, got {images}")
    require(not (align_corners and half_pixel_centers), "align_corners and half_pixel_centers exclude each other")


def _weighted_sums(x: Tensor, size: Ints, terms: Callable[[int, int], Terms]) -> Tensor:
    """Resize each spatial axis by `terms(from_size, to_size)`."""
    for axis in (1, 2):
        indices, weights = terms(x.size(axis), size[axis - 1])
        x = resizing.blend(x, axis, hlo.constant(indices), hlo.constant(weights))
    return x


def _transposed(terms: Terms, size: int) -> Terms:
    """The terms that carry a gradient back to the `size` pixels that `terms` read."""
    (count, width), read = terms[0].shape, terms[0].ravel()
    order = np.argsort(read, kind="stable")
    rows = read[order]
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    indices, weights = np.full((size, columns.max() + 1), count), np.zeros((size, columns.max() + 1))
    indices[rows, columns], weights[rows, columns] = order // width, terms[1].ravel()[order]
    return indices, weights


def _nearest(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    at = (np.arange(new, dtype=np.float32) + np.float32(half_pixel_centers / 2)) * resizing.scale(
        old, new, align_corners
    ).array
    return np.asarray(np.minimum(np.floor(at.astype(np.float64) + align_corners / 2), old - 1), np.int32)


def _cubic_terms(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Terms:
    at = resizing.positions(old, new, align_corners, half_pixel_centers).array[:, None]
    offsets, a = np.arange(-1, 3), -0.5 if half_pixel_centers else -0.75
    indices = np.floor(at).astype(np.int64) + offsets
    d = abs(np.rint((at - np.floor(at)) * _CUBIC_STEPS) / _CUBIC_STEPS - offsets)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    if half_pixel_centers:
        weights *= (indices >= 0) & (indices < old)
        weights /= weights.sum(1, keepdims=True)
    return indices.clip(0, old - 1), weights


def _area_terms(old: int, new: int, align_corners: bool) -> Terms:
    scale = resizing.scale(old, new, align_corners).array
    borders = (np.arange(new + 1, dtype=np.float32) * scale)[:, None].astype(np.float64)
    start, end = borders[:-1], borders[1:]
    indices = np.floor(start) + np.arange(max(1, (np.ceil(end) - np.floor(start)).max()))
    overlaps = np.maximum(np.minimum(indices + 1, end) - np.maximum(indices, start), 0)
    with np.errstate(invalid="ignore"):
        return np.where(overlaps > 0, np.minimum(indices, old - 1), old).astype(np.int64), overlaps / scale


@op
def ResizeBilinear(
    images: Pixels, size: KnownShape, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """Blend the four nearest pixels. The result is float32."""
    _require_resize(images, size, align_corners, half_pixel_centers)
    x = hlo.convert(images, _FLOAT32)
    return x if x.shape[1:3] == size else resize_bilinear(x, size, align_corners, half_pixel_centers)


@op
def ResizeNearestNeighbor(
    images: Pixels, size: KnownShape, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """Take the nearest pixel."""
    _require_resize(images, size, align_corners, half_pixel_centers)
    x, repeats = images, [1] * 4
    for axis, new in enumerate(size, 1):
        if x.is_open and isinstance(k := new // x.shape[axis], int):
            repeats[axis] = k
            continue
        old = x.size(axis)
        indices, step = _nearest(old, new, align_corners, half_pixel_centers), max(old // new, 1)
        evenly = range(indices[0], indices[-1] + 1, step)
        if new % old == 0 and np.array_equal(indices, np.arange(new) // (new // old)):
            repeats[axis] = new // old
        elif np.array_equal(indices, evenly):
            x = hlo.slice(x, {axis: evenly})
        else:
            x = hlo.take(x, indices, axis)
    return windows.repeated(x, tuple(repeats))


@op
def ResizeBicubic(
    images: Pixels, size: KnownShape, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """Blend the sixteen nearest pixels. The result is float32."""
    _require_resize(images, size, align_corners, half_pixel_centers)
    terms = partial(_cubic_terms, align_corners=align_corners, half_pixel_centers=half_pixel_centers)
    return _weighted_sums(hlo.convert(images, _FLOAT32), size, terms)


@op
def ResizeArea(images: Pixels, size: KnownShape, align_corners: bool = False) -> Tensor:
    """The mean of the area that each new pixel covers. The result is float32."""
    _require_resize(images, size, align_corners)
    return _weighted_sums(hlo.convert(images, _FLOAT32), size, partial(_area_terms, align_corners=align_corners))


@op
def ResizeBilinearGrad(
    grads: Float32, original_image: Float, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """The gradient of ResizeBilinear. Only the shape and dtype of `original_image` count."""
    windows.require_rank(4, grads=grads, original_image=original_image)
    size = (original_image.size(1), original_image.size(2))
    expected = (original_image.shape[0], *grads.shape[1:3], original_image.shape[3])
    windows.require_shape("grads", grads, "the batch and channels of original_image", expected)
    _require_resize(grads, size, align_corners, half_pixel_centers)

    def terms(new: int, old: int) -> Terms:
        low, high, share = (x.array for x in resizing.bilinear_samples(old, new, align_corners, half_pixel_centers))
        return _transposed((np.stack([low, high], 1), np.stack([1 - share.astype(np.float64), share], 1)), old)

    dy = hlo.convert(grads, windows.sum_dtype(original_image.dtype))
    return hlo.convert(_weighted_sums(dy, size, terms), original_image.dtype)


@op
def ResizeNearestNeighborGrad(
    grads: PixelGradients, size: KnownShape, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """The gradient of ResizeNearestNeighbor, for images of `size`."""
    windows.require_rank(4, grads=grads)
    _require_resize(grads, size, align_corners, half_pixel_centers)
    dy, (height, width) = hlo.convert(grads, windows.sum_dtype(grads.dtype)), size

    def terms(new: int, old: int) -> Terms:
        return _transposed((_nearest(old, new, align_corners, half_pixel_centers)[:, None], np.ones((new, 1))), old)

    runs = [terms(dy.size(axis), size[axis - 1])[0] for axis in (1, 2)]
    if all(np.array_equal(run.ravel(), np.arange(dy.size(axis))) for axis, run in enumerate(runs, 1)):
        blocks = hlo.reshape(dy, (dy.shape[0], height, runs[0].shape[1], width, runs[1].shape[1], dy.shape[3]))
        return hlo.convert(hlo.total(blocks, (2, 4)), grads.dtype)
    return hlo.convert(_weighted_sums(dy, size, terms), grads.dtype)
