"""Which pixels of a small image a convolution reads, through a resize and a mirror pad."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opkiln.dialects.stablehlo import composites, hlo, indexing, resizing, sizes
from opkiln.dialects.stablehlo.attributes import Window
from opkiln.dialects.stablehlo.composites import recognised
from opkiln.dialects.stablehlo.resizing import Samples
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.dialects.stablehlo.tensor import Tensor, producer
from opkiln.signature import HALVES, Array

_NOWHERE = 2**30
# What rounding in float32 may add to a run of source pixels, at the largest side that can be resized.
_SLACK = 6


@dataclass(frozen=True)
class Resampling:
    """Along one axis: a resize from `old` to `new` pixels, mirrored edges, and then a window of `taps`."""

    old: Size
    new: Size
    flags: tuple[bool, bool] | None  # `align_corners` and `half_pixel_centers`, or None for no resize.
    edge: tuple[Size, Size] = (0, 0)
    symmetric: bool = False
    window: Window = Window.dense(1)  # noqa: RUF009
    taps: int = 1

    def under(self, window: Window, axis: int, taps: int) -> "Resampling":
        return replace(self, window=window.along([axis]), taps=taps)

    @property
    def outputs(self) -> Size:
        return self.window.extent(0, self.new + sum(self.edge), self.taps)

    @property
    def growth(self) -> int:
        """A whole factor by which the resize is sure to enlarge, or 0."""
        return next((factor for factor in (8, 4, 3, 2, 1) if sizes.proves(self.new >= factor * self.old)), 0)

    def samples(self) -> Samples:
        """By [output, tap]. The pixel -1 stands for the zeros of the window's padding."""
        starts = resizing.places(self.outputs) * self.window.strides[0] - resizing.scalar(self.window.padding[0][0])
        at = indexing.expand(starts, 1) + resizing.places(self.taps) * self.window.rhs_dilation[0]
        is_inside = hlo.binary(
            "and", hlo.compare(at, "GE", 0), hlo.compare(at, "LT", resizing.scalar(self.new + sum(self.edge)))
        )
        pixels = resizing.mirrored_indices(self.new, self.edge, self.symmetric, at)
        if self.flags is None:
            own = Samples(pixels, pixels, hlo.full(at.shape, 0, np.dtype(np.float32)))
        else:
            own = resizing.bilinear_samples(self.old, self.new, *self.flags, pixels)
        return Samples(*(hlo.select(is_inside, table, zero) for table, zero in zip(own, (-1, -1, 0), strict=True)))

    def span(self, group: int) -> int | None:
        """The most source pixels that so many neighbouring outputs read. None if that has no bound."""
        if sizes.is_fixed((self.old, self.new, *self.edge, *self.window.padding[0])):
            (lows, ends), starts = self._reach, np.arange(0, sizes.fixed(self.outputs), group)
            return max(1, int((np.maximum.reduceat(ends, starts) - np.minimum.reduceat(lows, starts)).max()))
        distance = (group - 1) * self.window.strides[0] + sizes.fixed(self.window.span(0, self.taps)) - 1
        return 2 if not distance else distance // self.growth + _SLACK if self.growth else None

    @cached_property
    def _reach(self) -> tuple[Array, Array]:
        """For each output of a fixed size: the first source pixel that it reads, and one past the last."""
        low, high, _ = (np.asarray(table.array) for table in self.samples())
        return np.where(low < 0, _NOWHERE, low).min(1), high.max(1) + 1


def resampled(y: Tensor, halves: bool = False) -> tuple[Tensor, list[Resampling]] | None:
    """If `y` is an NHWC image resized, mirrored, or both: the image, and what is done along its two axes.

    With `halves`, it is of 16-bit floats instead, and may have been rounded to those between the two steps.
    """
    is_wanted = y.dtype in HALVES if halves else y.dtype.kind == "f" and y.dtype.itemsize >= 4
    if y.ndim != 4 or not is_wanted or not sizes.is_fixed(y.shape[3:]):
        return None
    mirror = recognised(y, composites.MIRROR_PAD)
    edges = [tuple(edge) for edge in mirror[1]["paddings"]] if mirror else [(0, 0)] * 4
    middle = mirror[0][0] if mirror else y
    rounding = producer(middle.value, "convert") if halves else None
    resize = recognised(middle if rounding is None else Tensor.of(rounding.operands[0]), composites.RESIZE)
    if not (mirror or resize) or (edges[0], edges[3]) != ((0, 0), (0, 0)):
        return None
    source = resize[0][0] if resize else middle
    flags = (resize[1]["align_corners"], resize[1]["half_pixel_centers"]) if resize else None
    symmetric = bool(mirror and mirror[1]["symmetric"])
    return source, [Resampling(source.shape[i], middle.shape[i], flags, edges[i], symmetric) for i in (1, 2)]


def headroom(weights: Tensor) -> Tensor:
    """A power of two to divide [taps..., input, output] by, so that no sum of products and no blend of two overflows.

    Or else a sentinel such as -3.4e38 would become infinite, and spoil the outputs that blend in none of it.
    """
    dtype, bits = weights.dtype, np.dtype(f"i{weights.dtype.itemsize}")
    gain = hlo.reduce(hlo.total(hlo.unary("abs", weights), tuple(range(weights.ndim - 1))), "maximum", (0,))
    least, most, exponent = (int(np.array(number, dtype).view(bits)) for number in (1, 2.0**64, np.inf))
    return hlo.bitcast(hlo.clip(hlo.binary("and", hlo.bitcast(gain * 4, bits), exponent), least, most), dtype)
