"""Where in a channels-last image each tap of each window lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln.dialects.stablehlo.attributes import Window
from opkiln.dialects.stablehlo.sizes import Size, allows, product
from opkiln.lowering.algorithms.indices import Condition, Index, ceil_div, every, less, ravel, unravel, within


@dataclass(frozen=True)
class LhsDilation:
    """An input with `factor - 1` zeros between its pixels, which are never multiplied.

    Such a convolution is `factor` dense ones over the same windows, its phases. Phase p has the real taps
    p, p + factor, ..., and its output i is the real output i * factor + shift - p.
    """

    factor: int
    shift: Size
    outputs: Size
    taps: int


@dataclass(frozen=True)
class Axis:
    """A spatial axis, and how a window slides along it. With an `lhs_dilation`, this describes each phase."""

    size: Size
    outputs: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    pitch: Size  # Elements from one pixel to the next.
    lhs_dilation: LhsDilation | None = None
    # Where several pixels are taken as one, the last tap may have weights for only some of them.
    has_partial_tap: bool = False

    @classmethod
    def of(cls, window: Window, axis: int, size: Size, taps: int, pitch: Size) -> "Axis":
        outputs, before, factor = window.extent(axis, size, taps), window.padding[axis][0], window.lhs_dilation[axis]
        if factor == 1:
            return cls(size, outputs, taps, window.strides[axis], window.rhs_dilation[axis], before, pitch)
        assert window.strides[axis] == window.rhs_dilation[axis] == 1
        windows = ceil_div(outputs - 1 - before, factor) + before // factor + 1
        lhs_dilation = LhsDilation(factor, before % factor, outputs, taps)
        return cls(size, windows, ceil_div(taps, factor), 1, 1, before // factor, pitch, lhs_dilation)

    def position(self, output: Size, tap: int) -> Size:
        return output * self.stride + tap * self.dilation - self.before

    def has_tap(self, tap: Index, phase: Index) -> Condition:
        """Later phases have a tap fewer, where the real taps do not divide evenly."""
        return less(tap * self.real.factor + phase, self.real.taps)

    @property
    def reach(self) -> Size:
        """One past the last position that is read."""
        return self.position(self.outputs - 1, self.taps - 1) + 1

    @property
    def is_padded(self) -> bool:
        return allows(self.before > 0) or allows(self.reach > self.size)

    @property
    def real(self) -> LhsDilation:
        return self.lhs_dilation or LhsDilation(1, 0, self.outputs, self.taps)


class Pixel(NamedTuple):
    """An output pixel, both ways. LLVM drops the arithmetic for the one that is not used."""

    number: Index
    image: Index
    at: Sequence[Index]


class Place(NamedTuple):
    """An offset in elements, with the coordinates that it stands for. Places add up."""

    offset: Index
    coordinates: Sequence[Index]


@dataclass(frozen=True)
class Geometry:
    """Output pixels are numbered in row-major order through the whole batch, and so are taps and phases."""

    axes: tuple[Axis, ...]
    batch_pitch: Size

    @classmethod
    def of(cls, sizes: Sequence[Size], channels: Size, taps: Sequence[int], window: Window) -> "Geometry":
        axes = [Axis.of(window, i, n, taps[i], product(sizes[i + 1 :]) * channels) for i, n in enumerate(sizes)]
        return cls(tuple(axes), product(sizes) * channels)

    def with_last(self, **changes: Size) -> "Geometry":
        return replace(self, axes=(*self.axes[:-1], replace(self.axes[-1], **changes)))  # type: ignore[arg-type]

    @property
    def outputs(self) -> tuple[Size, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def real_outputs(self) -> tuple[Size, ...]:
        return tuple(axis.real.outputs for axis in self.axes)

    @property
    def pixels(self) -> Size:
        """Output pixels in one phase of one image."""
        return product(self.outputs)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def phases(self) -> int:
        return math.prod(axis.real.factor for axis in self.axes)

    @property
    def is_padded(self) -> bool:
        return any(axis.is_padded for axis in self.axes)

    @property
    def is_pointwise(self) -> bool:
        return all((a.outputs, a.stride, a.before, a.taps) == (a.size, 1, 0, 1) for a in self.axes)

    def pixel(self, index: Index) -> Pixel:
        image, *at = unravel(index, self.outputs)
        return Pixel(index, image, at)

    def pixel_at(self, image: Index, at: Sequence[Index]) -> Pixel:
        return Pixel(ravel([image, *at], self.outputs), image, at)

    def exists(self, pixel: Pixel) -> Condition:
        return every(map(less, pixel.at, self.outputs))

    def corner(self, pixel: Pixel) -> Place:
        """The first tap of an output pixel's window."""
        if self.is_pointwise:
            return Place(pixel.number * (self.batch_pitch // self.pixels), [0] * len(self.axes))
        at = [output * axis.stride - axis.before for output, axis in zip(pixel.at, self.axes, strict=True)]
        return Place(pixel.image * self.batch_pitch + self._offset(at), at)

    def tap(self, index: Index) -> Place:
        """A tap, from its window's corner."""
        taps = coordinates(index, [axis.taps for axis in self.axes])
        at = [tap * axis.dilation for tap, axis in zip(taps, self.axes, strict=True)]
        return Place(self._offset(at), at)

    def is_inside(self, corner: Place, tap: Place) -> Condition:
        places = zip(self.axes, corner.coordinates, tap.coordinates, strict=True)
        return every(within(start + shift, axis.size) for axis, start, shift in places if axis.is_padded)

    def has_tap(self, tap: Place, phase: Index) -> Condition:
        places = zip(self.axes, tap.coordinates, self.phase(phase), strict=True)
        return every(axis.has_tap(at, p) for axis, at, p in places if axis.real.taps % axis.real.factor)

    def real_tap_at(self, index: Index, phase: Index) -> list[Index]:
        places = zip(self.axes, coordinates(index, [axis.taps for axis in self.axes]), self.phase(phase), strict=True)
        return [tap * axis.real.factor + p for axis, tap, p in places]

    def real_tap(self, index: Index, phase: Index) -> Index:
        return ravel([0, *self.real_tap_at(index, phase)], [axis.real.taps for axis in self.axes])

    def destination(self, pixel: Pixel, phase: Index) -> tuple[Index, Condition]:
        """The number of the real output pixel, and whether there is one."""
        if self.phases == 1:
            return pixel.number, True
        places = zip(self.axes, pixel.at, self.phase(phase), strict=True)
        real = [at * axis.real.factor + (axis.real.shift - p) for axis, at, p in places]
        return ravel([pixel.image, *real], self.real_outputs), every(map(within, real, self.real_outputs))

    def phase(self, index: Index) -> list[Index]:
        return coordinates(index, [axis.real.factor for axis in self.axes])

    def _offset(self, at: Sequence[Index]) -> Index:
        return sum((position * axis.pitch for position, axis in zip(at, self.axes, strict=True)), 0)


def coordinates(index: Index, sizes: Sequence[Size]) -> list[Index]:
    """Of an index that lies within `sizes`."""
    return [0 if size == 1 else at for at, size in zip(unravel(index, sizes[1:]), sizes, strict=False)]
