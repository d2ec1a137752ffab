"""Where in a channels-last image each tap of each window lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dialects.attributes import Window
from opkiln.lowering.kernels.code import Condition, Index, unravel, within


@dataclass(frozen=True)
class Axis:
    """A spatial axis, and how a window slides along it."""

    size: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int
    pitch: int  # Elements from one pixel to the next.

    def position(self, output: int, tap: int) -> int:
        return output * self.stride + tap * self.dilation - self.before

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.position(self.outputs - 1, self.taps - 1) >= self.size


class Place(NamedTuple):
    """An offset in elements, with the coordinates that it stands for. Places add up."""

    offset: Index
    coordinates: Sequence[Index]


@dataclass(frozen=True)
class Geometry:
    """Output pixels are numbered in row-major order through the whole batch, and so are a window's taps."""

    axes: tuple[Axis, ...]
    batch_pitch: int

    @classmethod
    def of(cls, sizes: Sequence[int], channels: int, taps: Sequence[int], window: Window) -> "Geometry":
        axes = [
            Axis(
                size,
                window.extent(i, size, taps[i]),
                taps[i],
                window.strides[i],
                window.rhs_dilation[i],
                window.padding[i][0],
                math.prod(sizes[i + 1 :]) * channels,
            )
            for i, size in enumerate(sizes)
        ]
        return cls(tuple(axes), math.prod(sizes) * channels)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def pixels(self) -> int:
        """Output pixels in one image."""
        return math.prod(self.outputs)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def is_padded(self) -> bool:
        return any(axis.is_padded for axis in self.axes)

    def corner(self, pixel: Index) -> Place:
        """The first tap of an output pixel's window."""
        if all((a.outputs, a.stride, a.before, a.taps) == (a.size, 1, 0, 1) for a in self.axes):
            return Place(pixel * (self.batch_pitch // self.pixels), [0] * len(self.axes))
        image, *outputs = unravel(pixel, self.outputs)
        at = [output * axis.stride - axis.before for output, axis in zip(outputs, self.axes, strict=True)]
        return Place(image * self.batch_pitch + self._offset(at), at)

    def tap(self, index: Index) -> Place:
        """A tap, from its window's corner."""
        taps = unravel(index, [axis.taps for axis in self.axes[1:]])[: len(self.axes)]
        at = [tap * axis.dilation for tap, axis in zip(taps, self.axes, strict=True)]
        return Place(self._offset(at), at)

    def is_inside(self, corner: Place, tap: Place) -> Condition:
        inside: Condition = True
        for axis, start, shift in zip(self.axes, corner.coordinates, tap.coordinates, strict=True):
            if axis.is_padded:
                inside = inside & within(start + shift, axis.size)
        return inside

    def _offset(self, coordinates: Sequence[Index]) -> Index:
        return sum((at * axis.pitch for at, axis in zip(coordinates, self.axes, strict=True)), 0)
