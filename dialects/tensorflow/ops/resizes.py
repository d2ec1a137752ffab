"""Resizing NHWC images, and its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, resizing, scattering
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Shape, Size, is_fixed, larger
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, Float32, KnownShape, Operand, op
from opkiln.dialects.tensorflow.ops import windows
from opkiln.dialects.tensorflow.ops.images import require_resizable, resize_bilinear
from opkiln.dialects.tensorflow.ops.rules import FLOAT32, FLOAT64, INT32
from opkiln.signature import FLOATS, Array, DType, dtypes, sum_dtype

Pixels = Annotated[Tensor, Operand(FLOATS + dtypes("int32 int64 int8 int16 uint8 uint16"))]
PixelGradients = Annotated[Tensor, Operand(FLOATS + dtypes("int32 int8 uint8"))]
# TensorFlow looks cubic weights up in a table with this many steps to a pixel.
_CUBIC_STEPS = 1024


class Terms(NamedTuple):
    """By [result pixel, term]: which pixel is read, and its weight. The pixel one past the last reads as zero."""

    indices: Tensor
    weights: Tensor


def _require_resize(images: Tensor, size: Shape, align_corners: bool, half_pixel_centers: bool = False) -> None:
    windows.require_rank(4, images=images)
    require_resizable(images, size)
    require(images.size(3), f"cannot resize an image without channels, got {images}")
    require(not (align_corners and half_pixel_centers), "align_corners and half_pixel_centers exclude each other")


def _weighted_sums(x: Tensor, size: Shape, terms: Callable[[Size, Size], Terms]) -> Tensor:
    """Resize each spatial axis by `terms(old, new)`."""
    for axis, new in enumerate(size, 1):
        x = resizing.blend(x, axis, *terms(x.shape[axis], new))
    return x


def _gradient(dy: Tensor, size: Shape, terms: Callable[[Size, Size], Terms]) -> Tensor:
    """That of `_weighted_sums`, for images of `size`."""
    for axis, old in enumerate(size, 1):
        indices, weights = terms(old, dy.shape[axis])
        if indices.array is not None and weights.array is not None and isinstance(old, int):
            dy = resizing.blend(dy, axis, *_transposed(indices.array, weights.array, old))
        else:
            dy = _scattered(dy, axis, Terms(indices, weights), old)
    return dy


def _transposed(indices: Array, weights: Array, size: int) -> Terms:
    """The terms that carry a gradient back to the `size` pixels that these read."""
    (count, width), read = indices.shape, indices.ravel()
    order = np.argsort(read, kind="stable")
    rows = read[order]
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    sources, shares = np.full((size, columns.max() + 1), count), np.zeros((size, columns.max() + 1))
    sources[rows, columns], shares[rows, columns] = order // width, weights.ravel()[order]
    return Terms(hlo.constant(sources), hlo.constant(shares))


def _scattered(dy: Tensor, axis: int, terms: Terms, size: Size) -> Tensor:
    """With open sizes, any number of new pixels may read an old one, so each adds its own share."""
    rows = indexing.move_axis(dy, axis, 0)
    total = hlo.full((size, *rows.shape[1:]), 0, dy.dtype)
    for term in range(terms.indices.size(1)):
        indices, weights = (indexing.pick(table, 1, term) for table in terms)
        total = scattering.into_rows(total, indexing.expand(indices, 1), rows * hlo.along(weights, 0, dy.ndim), "add")
    return indexing.move_axis(total, 0, axis)


def _table_dtype(old: Size, new: Size) -> DType:
    """Tables that are not folded are computed on the device, which may lack float64."""
    return FLOAT64 if is_fixed((old, new)) else FLOAT32


def _columns(vector: Tensor, width: Size) -> Tensor:
    """A vector as each column of a table. A known one is copied, so that the table folds however large it is."""
    column = indexing.expand(vector, 1)
    if column.array is None or not isinstance(width, int):
        return column
    return hlo.constant(np.repeat(column.array, width, 1))


def _nearest(old: Size, new: Size, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    at = (resizing.places(new, FLOAT32) + half_pixel_centers / 2) * resizing.scale(old, new, align_corners)
    indices = hlo.convert(floor := hlo.unary("floor", at), INT32)
    if align_corners:
        indices += hlo.convert(hlo.compare(at - floor, "GE", 0.5), INT32)
    return hlo.minimum(indices, resizing.scalar(old - 1))


def _repeats(old: Size, new: Size, align_corners: bool, half_pixel_centers: bool) -> int | None:
    """How often `_nearest` takes each pixel, if it is known to take all equally often."""
    factor = new // old
    if not isinstance(factor, int) or factor * old != new:
        return None
    if isinstance(new, int):
        indices = np.asarray(_nearest(old, new, align_corners, half_pixel_centers).array)
        return factor if np.array_equal(indices, np.arange(new) // factor) else None
    # For a few factors, such as 41, the float32 scale is so far below 1 / factor that samples fall a pixel short.
    falls_short = not half_pixel_centers and factor * float(np.float32(1 / factor)) < 1 - 2**-25
    return None if falls_short or (align_corners and factor > 1) else factor


def _taken(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As a slice, if the indices are known to be evenly spaced."""
    if (known := indices.array) is not None:
        evenly = range(known[0], known[-1] + 1, max(x.size(axis) // len(known), 1))
        if np.array_equal(known, evenly):
            return hlo.slice(x, {axis: evenly})
    return hlo.take(x, indices, axis)


def _cubic_terms(old: Size, new: Size, align_corners: bool, half_pixel_centers: bool) -> Terms:
    at = _columns(resizing.positions(old, new, align_corners, half_pixel_centers), 4)
    floor, a = hlo.unary("floor", at), -0.5 if half_pixel_centers else -0.75
    offsets, dtype = hlo.constant(np.arange(-1, 3), INT32), _table_dtype(old, new)
    indices = hlo.convert(floor, INT32) + offsets
    fraction = hlo.unary("round_nearest_even", (at - floor) * _CUBIC_STEPS) / _CUBIC_STEPS
    d = hlo.unary("abs", hlo.convert(fraction, dtype) - hlo.convert(offsets, dtype))
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    weights = hlo.select(hlo.compare(d, "LE", 1), near, far)
    if half_pixel_centers:
        weights *= hlo.convert(indexing.is_within(indices, old), dtype)
        weights /= indexing.expand(hlo.total(weights, (1,)), 1)
    return Terms(hlo.clip(indices, 0, resizing.scalar(old - 1)), weights)


def _area_terms(old: Size, new: Size, align_corners: bool) -> Terms:
    scale, dtype = resizing.scale(old, new, align_corners), _table_dtype(old, new)
    start, end = (hlo.convert((resizing.places(new, FLOAT32) + shift) * scale, dtype) for shift in (0, 1))
    first = hlo.unary("floor", start)
    if (spans := (hlo.unary("ceil", end) - first).array) is not None:
        width: Size = max(1, int(spans.max()))
    else:
        # An area may overlap one pixel more than its length, and rounding may add another.
        width = -(-old // larger(new - align_corners, 1)) + 2
    indices = _columns(first, width) + resizing.places(width, dtype)
    inside = hlo.minimum(indices + 1, indexing.expand(end, 1)) - hlo.maximum(indices, indexing.expand(start, 1))
    overlaps, last = hlo.maximum(inside, 0), resizing.scalar(old - 1)
    read = hlo.select(hlo.compare(overlaps, "GT", 0), hlo.minimum(hlo.convert(indices, INT32), last), last + 1)
    return Terms(read, overlaps / hlo.convert(scale, dtype))


@op
def ResizeBilinear(
    images: Pixels, size: KnownShape, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """Blend the four nearest pixels. The result is float32."""
    _require_resize(images, size, align_corners, half_pixel_centers)
    x = hlo.convert(images, FLOAT32)
    return x if x.shape[1:3] == size else resize_bilinear(x, size, align_corners, half_pixel_centers)


@op
def ResizeNearestNeighbor(
    images: Pixels, size: KnownShape, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """Take the nearest pixel."""
    _require_resize(images, size, align_corners, half_pixel_centers)
    x, repeats = images, [1] * 4
    for axis, new in enumerate(size, 1):
        sampling = (x.shape[axis], new, align_corners, half_pixel_centers)
        if factor := _repeats(*sampling):
            repeats[axis] = factor
        else:
            x = _taken(x, _nearest(*sampling), axis)
    return windows.repeated(x, tuple(repeats))


@op
def ResizeBicubic(
    images: Pixels, size: KnownShape, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """Blend the sixteen nearest pixels. The result is float32."""
    _require_resize(images, size, align_corners, half_pixel_centers)
    terms = partial(_cubic_terms, align_corners=align_corners, half_pixel_centers=half_pixel_centers)
    return _weighted_sums(hlo.convert(images, FLOAT32), size, terms)


@op
def ResizeArea(images: Pixels, size: KnownShape, align_corners: bool = False) -> Tensor:
    """The mean of the area that each new pixel covers. The result is float32."""
    _require_resize(images, size, align_corners)
    return _weighted_sums(hlo.convert(images, FLOAT32), size, partial(_area_terms, align_corners=align_corners))


@op
def ResizeBilinearGrad(
    grads: Float32, original_image: Float, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """The gradient of ResizeBilinear. Only the shape and dtype of `original_image` count."""
    windows.require_rank(4, grads=grads, original_image=original_image)
    size = original_image.shape[1:3]
    expected = (original_image.shape[0], *grads.shape[1:3], original_image.shape[3])
    windows.require_shape("grads", grads, "the batch and channels of original_image", expected)
    _require_resize(grads, size, align_corners, half_pixel_centers)
    dy = hlo.convert(grads, sum_dtype(original_image.dtype))

    def terms(old: Size, new: Size) -> Terms:
        low, high, share = resizing.bilinear_samples(old, new, align_corners, half_pixel_centers)
        share = hlo.convert(share, dy.dtype)
        return Terms(indexing.stack([low, high], 1), indexing.stack([1 - share, share], 1))

    return hlo.convert(_gradient(dy, size, terms), original_image.dtype)


@op
def ResizeNearestNeighborGrad(
    grads: PixelGradients, size: KnownShape, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """The gradient of ResizeNearestNeighbor, for images of `size`."""
    windows.require_rank(4, grads=grads)
    _require_resize(grads, size, align_corners, half_pixel_centers)
    dy, (height, width) = hlo.convert(grads, sum_dtype(grads.dtype)), size

    def terms(old: Size, new: Size) -> Terms:
        indices = indexing.expand(_nearest(old, new, align_corners, half_pixel_centers), 1)
        return Terms(indices, hlo.full(indices.shape, 1, dy.dtype))

    rows, columns = (_repeats(size[i], dy.shape[1 + i], align_corners, half_pixel_centers) for i in range(2))
    if rows and columns:
        blocks = hlo.reshape(dy, (dy.shape[0], height, rows, width, columns, dy.shape[3]))
        return hlo.convert(hlo.total(blocks, (2, 4)), grads.dtype)
    return hlo.convert(_gradient(dy, size, terms), grads.dtype)
