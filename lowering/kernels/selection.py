"""Reading convolutions, products and pools as layers, for a back end to give them kernels."""

import math
from abc import ABC, abstractmethod
from typing import Literal, Protocol

import numpy as np

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.attributes import Convolution, DotDimensions, Window, precision_of
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.resampling import Resampling, resampled
from opkiln.lowering.kernels import elementwise
from opkiln.lowering.layers import ConvolutionLayer, Image
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import Declined
from opkiln.signature import HALVES, DType, dtypes


class Method(Protocol):
    """A kernel, or a plan of several. Its text gives the details."""

    @property
    def name(self) -> str: ...


Lowered = tuple[Tensor, Method]
(_FLOAT32,) = dtypes("float32")


class Selector(ABC):
    """Its methods give a layer's result and its main kernel, or raise `Declined`."""

    @abstractmethod
    def convolve(self, layer: ConvolutionLayer, x: Tensor, w: Tensor) -> Lowered:
        """The result may have a wider dtype than the layer's."""

    @abstractmethod
    def convolve_resized(self, x: Tensor, axes: list[Resampling], w: Tensor, exact: bool) -> Lowered | None:
        """Of the small image. None leaves the resize to a kernel of its own."""

    @abstractmethod
    def multiply(self, a: Tensor, b: Tensor, numbers: DotDimensions, y: Tensor, exact: bool) -> Lowered: ...

    @abstractmethod
    def filter_gradient(self, image: Image, x: Tensor, dy: Tensor, groups: int, exact: bool) -> Lowered:
        """In float32, as [taps..., input, output]. `image` has the window of the forward convolution."""

    @abstractmethod
    def pool(self, image: Image, x: Tensor, combiner: Literal["add", "maximum"], dtype: DType) -> Lowered: ...

    def layer(self, op: Operation) -> Lowered:
        """For a canonical convolution, a filter's gradient, a product or a pool."""
        methods = {"convolution": self._convolution, "dot_general": self._matmul, "reduce_window": self._pool}
        if 0 in driver.result(op).shape:
            raise Declined("it has no elements")
        try:
            return methods[driver.kind(op)](op)
        except sizes.OpenSizeError as error:
            raise Declined(f"a kernel {error}") from None

    def _matmul(self, op: Operation) -> Lowered:
        (a, b), y = map(driver.before_widening, driver.operands(op)), driver.result(op)
        numbers = DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
        if y.dtype.kind == "b":
            raise Declined("no kernel multiplies truth values")
        return self.multiply(a, b, numbers, y, _is_exact(op))

    def _convolution(self, op: Operation) -> Lowered:
        *operands, conv = driver.read_convolution(op)
        (x, w), y, exact = map(driver.before_widening, operands), driver.result(op), _is_exact(op)
        if is_filter_gradient(op):
            return self._gradient(conv, x, w, y, exact)
        is_plain = conv.feature_groups == 1 and x.dtype == y.dtype and set(conv.window.lhs_dilation) == {1}
        if is_plain and (found := resampled(x)) and found[1][0].flags is not None:
            axes = [axis.under(conv.window, i, w.size(i)) for i, axis in enumerate(found[1])]
            if fused := self.convolve_resized(found[0], axes, w, exact):
                return fused
        result, kernel = self.convolve(
            ConvolutionLayer.of(x, w, conv.window, conv.feature_groups, y.dtype, exact), x, w
        )
        return hlo.convert(result, y.dtype), kernel

    def _gradient(self, conv: Convolution, lhs: Tensor, rhs: Tensor, y: Tensor, exact: bool) -> Lowered:
        (image, kernel, out), window = conv.dimensions, conv.window
        x = hlo.transpose(lhs, (image.feature, *image.spatial, image.batch))
        dy = hlo.transpose(rhs, (kernel.feature, *kernel.spatial, kernel.batch))
        taps, edges = tuple(map(y.size, out.spatial)), []
        for i, (before, _) in enumerate(window.padding):
            reach = (taps[i] - 1) * window.strides[i] + window.span(i, dy.shape[1 + i])
            edges.append((before, reach - before - x.shape[1 + i]))
        forward = Window(window.rhs_dilation, tuple(edges), window.lhs_dilation, window.strides)
        result, chosen = self.filter_gradient(Image(x.shape, taps, forward), x, dy, conv.batch_groups, exact)
        return hlo.transpose(result, np.argsort((*out.spatial, out.batch, out.feature)).tolist()), chosen

    def _pool(self, op: Operation) -> Lowered:
        (x, taps, window), start, combiner = driver.read_pool(op), driver.operands(op)[1], driver.combiner(op)
        if combiner not in ("add", "maximum") or start.array != hlo.identity_of(combiner, x.dtype):
            raise Declined("only plain sums and maxima have a kernel")
        dtype = _FLOAT32 if x.dtype in HALVES else x.dtype
        if dtype not in elementwise.DTYPES:
            raise Declined(f"no pooling kernel takes {x.dtype}")
        still = [i for i in range(x.ndim) if (taps[i], window.strides[i], window.padding[i]) == (1, 1, (0, 0))]
        if len(still) < 2 or still[0] != 0 or set(window.lhs_dilation) - {1}:
            raise Declined("the window must leave a batch axis and a channel axis alone")
        sliding = [i for i in range(1, x.ndim) if i != still[-1]]
        x = hlo.transpose(narrowest(x, dtype), order := (0, *sliding, still[-1]))
        image = Image(x.shape, tuple(taps[i] for i in sliding), window.along(sliding))
        y, kernel = self.pool(image, x, "add" if combiner == "add" else "maximum", dtype)
        return hlo.transpose(hlo.convert(y, start.dtype), np.argsort(order).tolist()), kernel


def narrowest(x: Tensor, dtype: DType) -> Tensor:
    """What `x` was widened from, if a kernel that computes in `dtype` can widen that as it reads."""
    narrow = driver.before_widening(x)
    return narrow if elementwise.supports("convert", narrow.dtype, dtype) else x


def readable(x: Tensor, dtype: DType) -> Tensor:
    """`x` for a kernel that computes in `dtype`: as it is, if that can convert it as it reads."""
    is_readable = elementwise.is_stored(x.dtype) and elementwise.supports("convert", x.dtype, dtype)
    return x if is_readable else hlo.convert(x, dtype)


def repeat_channels(x: Tensor, channels: int) -> Tensor:
    """Each channel once for each of its outputs."""
    if channels == x.size(-1):
        return x
    repeated = hlo.broadcast(x, (*x.shape, channels // x.size(-1)), tuple(range(x.ndim)))
    return hlo.reshape(repeated, (*x.shape[:-1], channels))


def _is_exact(op: Operation) -> bool:
    return "HIGHEST" in precision_of(op)


def is_filter_gradient(op: Operation) -> bool:
    """Whether a convolution is better read as one: it sums over its leading axis and over large windows."""
    (_, rhs, conv), y = driver.read_convolution(op), driver.result(op)
    image, kernel, out = conv.dimensions
    is_plain = conv.feature_groups == 1 and set(conv.window.lhs_dilation) == {1}
    if not is_plain or y.dtype != _FLOAT32 or y.is_open or image.feature != 0 or kernel.feature != 0:
        return False
    pixels = product(rhs.shape[axis] for axis in kernel.spatial)
    return sizes.allows(pixels * rhs.shape[0] >= math.prod(map(y.size, out.spatial)))
