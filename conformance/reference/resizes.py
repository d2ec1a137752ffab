"""Resizing NHWC images one row or column at a time, and its gradients."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkiln.conformance.reference.values import Array, raw_op, tensor, widen

# From a new row's number, the number of old rows, old rows per new one and the flags: (old row, weight) pairs.
Rule = Callable[[int, int, np.float32, bool, bool], list[tuple[int, float]]]


def _centre(i: int, scale: np.float32, half_pixel: bool) -> float:
    """TensorFlow works this out in float32."""
    return float(np.float32(i + 0.5) * scale - np.float32(0.5) if half_pixel else np.float32(i) * scale)


def _linear(i: int, old: int, scale: np.float32, corners: bool, half_pixel: bool) -> list[tuple[int, float]]:
    at = _centre(i, scale, half_pixel)
    above, below = (min(max(row, 0), old - 1) for row in (math.floor(at), math.ceil(at)))
    return [(above, 1 - at % 1), (below, at % 1)]


def _nearest(i: int, old: int, scale: np.float32, corners: bool, half_pixel: bool) -> list[tuple[int, float]]:
    at = float(np.float32(i + 0.5 if half_pixel else i) * scale)
    return [(min(int(at + 0.5 if corners else at), old - 1), 1)]


def _cubic(i: int, old: int, scale: np.float32, corners: bool, half_pixel: bool) -> list[tuple[int, float]]:
    """Keys's kernel, at the nearest 1024th of a pixel."""
    row, t = divmod(_centre(i, scale, half_pixel), 1)
    t, a = round(t * 1024) / 1024, -0.5 if half_pixel else -0.75
    near, far = [a + 2, -a - 3, 0, 1], [a, -5 * a, 8 * a, -4 * a]
    weights = [float(np.polyval(piece, d)) for piece, d in ((far, 1 + t), (near, t), (near, 1 - t), (far, 2 - t))]
    rows = range(int(row) - 1, int(row) + 3)
    if half_pixel:
        inside = [weight if 0 <= row < old else 0 for row, weight in zip(rows, weights, strict=True)]
        weights = [weight / sum(inside) for weight in inside]
    return [(min(max(row, 0), old - 1), weight) for row, weight in zip(rows, weights, strict=True)]


def _area(i: int, old: int, scale: np.float32, corners: bool, half_pixel: bool) -> list[tuple[int, float]]:
    start, end = _centre(i, scale, False), _centre(i + 1, scale, False)
    rows = range(math.floor(start), math.ceil(end))
    overlaps = [(min(row, old - 1), min(row + 1, end) - max(row, start)) for row in rows]
    return [(row, float(overlap / np.float64(scale))) for row, overlap in overlaps] or [(0, math.nan)]


def _sources(rule: Rule, old: int, new: int, corners: bool, half_pixel: bool) -> list[list[tuple[int, float]]]:
    scale = np.float32((old - 1) / (new - 1) if corners and new > 1 else old / new)
    return [rule(i, old, scale, corners, half_pixel) for i in range(new)]


def _resized(x: Array, size: Any, rule: Rule, corners: bool, half_pixel: bool) -> Array:
    for axis in (2, 1):
        rows, made = x.swapaxes(0, axis), []
        for pairs in _sources(rule, len(rows), size[axis - 1], corners, half_pixel):
            if rule is _linear:
                # TensorFlow's form, which differs from the weighted sum for infinities.
                (above, _), (below, share) = pairs
                made.append(rows[above] + (rows[below] - rows[above]) * share)
            else:
                made.append(rows[pairs[0][0]] if rule is _nearest else sum(rows[row] * w for row, w in pairs))
        x = np.stack(made).swapaxes(0, axis)
    return x


def _gradient(dy: Array, size: Any, rule: Rule, corners: bool, half_pixel: bool) -> Array:
    for axis in (1, 2):
        rows = dy.swapaxes(0, axis)
        total = np.zeros((size[axis - 1], *rows.shape[1:]), dy.dtype)
        for values, pairs in zip(rows, _sources(rule, len(total), len(rows), corners, half_pixel), strict=True):
            for row, weight in pairs:
                total[row] += values * weight
        dy = total.swapaxes(0, axis)
    return dy


def bilinear(x: Array, size: Any, align_corners: bool, half_pixel_centers: bool = False) -> Array:
    return _resized(widen(x), size, _linear, align_corners, half_pixel_centers).astype(x.dtype)


@raw_op
def ResizeBilinear(images: Any, size: Any, align_corners: bool = False, half_pixel_centers: bool = False) -> Array:
    x = tensor(images).astype(np.float32)
    return x if list(size) == list(x.shape[1:3]) else bilinear(x, size, align_corners, half_pixel_centers)


@raw_op
def ResizeNearestNeighbor(
    images: Any, size: Any, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    return _resized(tensor(images), size, _nearest, align_corners, half_pixel_centers)


@raw_op
def ResizeBicubic(images: Any, size: Any, align_corners: bool = False, half_pixel_centers: bool = False) -> Array:
    return _resized(tensor(images).astype(np.float64), size, _cubic, align_corners, half_pixel_centers).astype(
        np.float32
    )


@raw_op
def ResizeArea(images: Any, size: Any, align_corners: bool = False) -> Array:
    return _resized(tensor(images).astype(np.float64), size, _area, align_corners, False).astype(np.float32)


@raw_op
def ResizeBilinearGrad(
    grads: Any, original_image: Any, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    dy, x = widen(tensor(grads)), tensor(original_image)
    return _gradient(dy, x.shape[1:3], _linear, align_corners, half_pixel_centers).astype(x.dtype)


@raw_op
def ResizeNearestNeighborGrad(
    grads: Any, size: Any, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    dy = tensor(grads)
    return _gradient(widen(dy), size, _nearest, align_corners, half_pixel_centers).astype(dy.dtype)
