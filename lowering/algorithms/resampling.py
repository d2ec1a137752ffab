"""Which pixels of a small image a convolution reads, through a resize and a mirror pad."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opkiln.dialects.stablehlo import composites, hlo, indexing, resizing, sizes
from opkiln.dialects.stablehlo.attributes import Window
from opkiln.dialects.stablehlo.composites import recognised
from opkiln.dialects.stablehlo.resizing import Samples
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.indices import ceil_div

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
        if self.flags is None:
            own = Samples(same := resizing.places(self.new), same, resizing.places(self.new, np.dtype(np.float32)) * 0)
        else:
            own = resizing.bilinear_samples(self.old, self.new, *self.flags)
        starts = resizing.places(self.outputs) * self.window.strides[0] - resizing.scalar(self.window.padding[0][0])
        at = indexing.expand(starts, 1) + resizing.places(self.taps) * self.window.rhs_dilation[0]
        is_inside = hlo.binary(
            "and", hlo.compare(at, "GE", 0), hlo.compare(at, "LT", resizing.scalar(self.new + sum(self.edge)))
        )
        mirrored = hlo.take(resizing.mirrored_indices(self.new, self.edge, self.symmetric), at, 0)
        pairs = zip(own, (-1, -1, 0), strict=True)
        return Samples(*(hlo.select(is_inside, hlo.take(table, mirrored, 0), zero) for table, zero in pairs))

    def span(self, group: int) -> int | None:
        """The most source pixels that so many neighbouring outputs read. None if that has no bound."""
        if sizes.is_fixed((self.old, self.new, *self.edge, *self.window.padding[0])):
            first, end = source_ranges(self._fixed_samples, group)
            return max(1, int((end - first).array.max()))  # type: ignore[union-attr]
        distance = (group - 1) * self.window.strides[0] + sizes.fixed(self.window.span(0, self.taps)) - 1
        return 2 if not distance else distance // self.growth + _SLACK if self.growth else None

    @cached_property
    def _fixed_samples(self) -> Samples:
        return self.samples()


def source_ranges(samples: Samples, group: int) -> tuple[Tensor, Tensor]:
    """The first source pixel that each `group` of outputs reads, and one past the last."""
    count, taps = samples.low.shape

    def extreme(x: Tensor, combiner: str, neutral: int) -> Tensor:
        filled = hlo.pad(x, ((0, -count % group), (0, 0)), neutral)
        return hlo.reduce(hlo.reshape(filled, (ceil_div(count, group), group * taps)), combiner, (1,))

    end = extreme(samples.high, "maximum", -1) + 1
    lows = hlo.select(hlo.compare(samples.low, "LT", 0), _NOWHERE, samples.low)
    return hlo.minimum(extreme(lows, "minimum", _NOWHERE), end), end


def resampled(y: Tensor) -> tuple[Tensor, list[Resampling]] | None:
    """If `y` is an NHWC image resized, mirrored, or both: the image, and what is done along its two axes."""
    if y.ndim != 4 or y.dtype.kind != "f" or y.dtype.itemsize < 4 or not sizes.is_fixed(y.shape[3:]):
        return None
    mirror = recognised(y, composites.MIRROR_PAD)
    edges = [tuple(edge) for edge in mirror[1]["paddings"]] if mirror else [(0, 0)] * 4
    middle = mirror[0][0] if mirror else y
    resize = recognised(middle, composites.RESIZE)
    if not (mirror or resize) or (edges[0], edges[3]) != ((0, 0), (0, 0)):
        return None
    source = resize[0][0] if resize else middle
    flags = (resize[1]["align_corners"], resize[1]["half_pixel_centers"]) if resize else None
    symmetric = bool(mirror and mirror[1]["symmetric"])
    return source, [Resampling(source.shape[i], middle.shape[i], flags, edges[i], symmetric) for i in (1, 2)]
