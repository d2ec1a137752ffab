"""Pooling."""

from dataclasses import dataclass, replace
from typing import Annotated

from opkiln.dialects.stablehlo import hlo, resizing
from opkiln.dialects.stablehlo.attributes import Ints, Layout, Window
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Shape, every, fixed
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, Float32, KnownInts, Operand, op
from opkiln.dialects.tensorflow.ops import windows
from opkiln.dialects.tensorflow.ops.quantize import QInt8, Quantized, scalar_range
from opkiln.dialects.tensorflow.ops.rules import INT32, Real
from opkiln.dialects.tensorflow.ops.windows import AnyPadding, DataFormat, Padding, VolumeFormat
from opkiln.signature import HALVES, DType, dtypes, sum_dtype

# The floats of the ops that TensorFlow has no float64 form of.
NARROW_FLOATS = dtypes("float32") + HALVES
NarrowFloat = Annotated[Tensor, Operand(NARROW_FLOATS)]


@dataclass(frozen=True)
class Pool:
    """A checked pooling window over images of one shape."""

    image: Layout
    sizes: Shape
    taps: Ints
    window: Window
    output: Shape

    @classmethod
    def over(cls, x: Tensor, ksize: Ints, strides: Ints, padding: str, data_format: str, explicit: Ints = ()) -> "Pool":
        windows.require_rank(len(data_format), input=x)
        image = windows.layout(data_format)
        taps = windows.spatial_values("ksize", ksize, image)
        window = windows.window(x, taps, image, strides, padding, explicit_paddings=explicit)
        require(
            not explicit or every(n < count for edge, count in zip(window.padding, taps, strict=True) for n in edge),
            f"explicit_paddings {list(explicit)} must be smaller than the window, {list(taps)}",
        )
        sizes, places = tuple(x.shape[i] for i in image.spatial), windows.extents(x, taps, image, window)
        output = windows.arranged(image, x.shape[0], places, x.shape[image.feature])
        pool = cls(image, sizes, taps, window, output)
        return pool if 0 in places or 0 in sizes else pool._trimmed()

    def _trimmed(self) -> "Pool":
        """Without the taps that only ever see padding, so that a window costs no more than the image allows."""
        taps, edges = list(self.taps), list(self.window.padding)
        for i, (size, (before, after)) in enumerate(zip(self.sizes, self.window.padding, strict=True)):
            if isinstance(size, int):
                head = max(0, fixed(before - (self.places[i] - 1) * self.window.strides[i]))
                tail = max(0, fixed(taps[i] - before - size))
                taps[i], edges[i] = taps[i] - head - tail, (before - head, after - tail)
        return replace(self, taps=tuple(taps), window=replace(self.window, padding=tuple(edges)))

    @property
    def places(self) -> Shape:
        return tuple(self.output[axis] for axis in self.image.spatial)

    def reduce(self, x: Tensor, combiner: str) -> Tensor:
        strides, taps = (windows.arranged(self.image, 1, values, 1) for values in (self.window.strides, self.taps))
        edges, ones = windows.arranged(self.image, (0, 0), self.window.padding, (0, 0)), (1,) * x.ndim
        return hlo.reduce_window(x, combiner, taps, Window(strides, edges, ones, ones))

    def _counts_along(self, i: int) -> Tensor:
        """One number stands for all places, if each window is known to lie inside the image."""
        taps, edge = self.taps[i], self.window.padding[i]
        if edge != (0, 0):
            starts = resizing.places(self.places[i]) * self.window.strides[i] - resizing.scalar(edge[0])
            inside = hlo.minimum(starts + taps, resizing.scalar(self.sizes[i])) - hlo.maximum(starts, 0)
            if inside.array is None or (inside.array != taps).any():
                return inside
        return hlo.constant([taps], INT32)

    def counts(self, dtype: DType) -> Tensor:
        """How many pixels that are not padding each window has, shaped to broadcast over the output."""
        total = hlo.full((1,) * len(self.output), 1, dtype)
        for i, axis in enumerate(self.image.spatial):
            factor = hlo.along(hlo.convert(self._counts_along(i), dtype), axis, total.ndim)
            # The builders would leave a large product of small constants to run time.
            if total.array is not None and factor.array is not None:
                total = hlo.constant(total.array * factor.array)
            else:
                total = total * factor
        return total

    def shares(self, dtype: DType) -> Tensor:
        """The weight of a pixel in each window's mean."""
        return 1 / self.counts(dtype)

    def average(self, x: Tensor) -> Tensor:
        if 0 in self.output:
            return hlo.full(self.output, 0, x.dtype)
        wide = sum_dtype(x.dtype)
        return hlo.convert(self.reduce(hlo.convert(x, wide), "add") * self.shares(wide), x.dtype)


def _across_channels(x: Tensor, ksize: Ints, strides: Ints, axis: int) -> Tensor:
    count, channels = ksize[axis], x.size(axis)
    require(
        ksize == strides == tuple(count if i == axis else 1 for i in range(4)),
        "a window across channels must be 1 on the other axes and equal the strides, "
        f"got ksize {list(ksize)} and strides {list(strides)}",
    )
    require(channels % count == 0, f"the {channels} channels do not divide into windows of {count}")
    split = hlo.reshape(x, (*x.shape[:axis], channels // count, count, *x.shape[axis + 1 :]))
    return hlo.reduce(split, "maximum", (axis + 1,))


@op
def MaxPool(
    input: Real,
    ksize: Ints,
    strides: Ints,
    padding: AnyPadding,
    explicit_paddings: Ints = (),
    data_format: DataFormat = "NHWC",
) -> Tensor:
    """The largest value under each window, across pixels or across channels. Padding is never the largest."""
    axis = data_format.index("C")
    if input.ndim == len(ksize) == 4 and ksize[axis] > 1 and not any(explicit_paddings):
        return _across_channels(input, ksize, strides, axis)
    return Pool.over(input, ksize, strides, padding, data_format, explicit_paddings).reduce(input, "maximum")


@op
def MaxPoolV2(
    input: Real, ksize: KnownInts, strides: KnownInts, padding: Padding, data_format: DataFormat = "NHWC"
) -> Tensor:
    """MaxPool, with the window and strides as inputs."""
    return MaxPool(input, ksize, strides, padding, (), data_format)


@op
def MaxPool3D(
    input: NarrowFloat, ksize: Ints, strides: Ints, padding: Padding, data_format: VolumeFormat = "NDHWC"
) -> Tensor:
    """MaxPool on volumes."""
    return Pool.over(input, ksize, strides, padding, data_format).reduce(input, "maximum")


@op
def AvgPool(value: Float, ksize: Ints, strides: Ints, padding: Padding, data_format: DataFormat = "NHWC") -> Tensor:
    """The mean under each window. Padding does not count."""
    windows.require_rank(4, value=value)
    return Pool.over(value, ksize, strides, padding, data_format).average(value)


@op
def AvgPool3D(
    input: Float, ksize: Ints, strides: Ints, padding: Padding, data_format: VolumeFormat = "NDHWC"
) -> Tensor:
    """AvgPool on volumes."""
    return Pool.over(input, ksize, strides, padding, data_format).average(input)


@op
def QuantizedMaxPool(
    input: QInt8, min_input: Float32, max_input: Float32, ksize: Ints, strides: Ints, padding: Padding
) -> Quantized:
    """MaxPool on quantized values. The range passes through."""
    return Quantized(MaxPool(input, ksize, strides, padding), *scalar_range("input", min_input, max_input))
