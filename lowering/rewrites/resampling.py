"""Convolving an image before it is enlarged.

Resizing mixes pixels and a filter's tap mixes channels, so the two commute. `kernels/cpu/resample.py` does in one pass
what the rewrite here does in several.
"""

import functools

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, resizing
from opkiln.dialects.stablehlo.attributes import DotDimensions, precision_of
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.resizing import Samples
from opkiln.dialects.stablehlo.sizes import product, proves
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.resampling import resampled
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.canonical import canonical_convolution
from opkiln.lowering.rewrites.driver import result, rewrite

# With less than this growth or fewer channels, the blends cost what the products save.
_LEAST_GROWTH, _LEAST_CHANNELS = 2, 16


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
    (large, w, conv), y = driver.read_convolution(op), result(op)
    if not canonical_convolution(op) or conv.feature_groups > 1 or set(conv.window.lhs_dilation) != {1}:
        return None
    if large.dtype != y.dtype or not (found := resampled(large)):
        return None
    x, axes = found
    is_growing = proves(product(y.shape[1:3]) >= _LEAST_GROWTH * product(x.shape[1:3]))
    if axes[0].flags is None or x.size(3) < _LEAST_CHANNELS or not is_growing:
        return None
    scale = headroom(w)
    products = hlo.dot(x, w / scale, DotDimensions((), (), (3,), (2,)), y.dtype, precision_of(op))
    for i in (1, 0):
        products = _blend_taps(products, 1 + i, axes[i].under(conv.window, i, w.size(i)).samples())
    return products * scale


def _blend_taps(products: Tensor, axis: int, samples: Samples) -> Tensor:
    """The taps lie along the last axis but one."""
    terms = []
    for tap in range(samples.low.size(1)):
        own, (low, high, share) = (
            indexing.pick(products, products.ndim - 2, tap),
            (indexing.pick(x, 1, tap) for x in samples),
        )
        if low.array is None or low.array.min() < 0:
            zeros, own = resizing.scalar(own.shape[axis]), resizing.with_zero_pixel(own, axis)
            low, high = (hlo.select(hlo.compare(at, "LT", 0), zeros, at) for at in (low, high))
        terms.append(resizing.interpolate(own, axis, Samples(low, high, share)))
    return functools.reduce(Tensor.__add__, terms)
