"""The operands of a product, wherever their elements lie. A *line* is a row of the first or a column of the second."""

from dataclasses import dataclass

from opkiln.dialects.stablehlo.sizes import Size
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.kernels.code import Condition, Index, unravel
from opkiln.lowering.kernels.gpu.units import common_lanes
from opkiln.signature import DType


@dataclass(frozen=True)
class Strided:
    dtype: DType
    along_sum: bool  # Whether neighbours in memory are terms of one sum. If not, they are in neighbouring lines.
    run: Size  # How many neighbours there are.
    pitch: Size  # From one run to the next.
    group_pitch: Size

    def lanes(self, most: int) -> int:
        """How many neighbours can be read at once."""
        return common_lanes(most, self.run, self.pitch, self.group_pitch)

    def locate(self, group: Index, line: Index, term: Index) -> tuple[Index, Condition]:
        """An element's offset, and whether it has one. If not, it is zero."""
        run, within = (line, term) if self.along_sum else (term, line)
        return group * self.group_pitch + run * self.pitch + within, True


@dataclass(frozen=True)
class Patches:
    """An image's windows, each as [tap, channel]. They are the lines of a convolution, and the terms of its gradient.

    A product's groups are the convolution's, for each phase in turn.
    """

    dtype: DType
    along_sum: bool
    geometry: Geometry
    groups: int
    depth: int  # Channels in a group.

    def lanes(self, most: int) -> int:
        return common_lanes(most, self.depth)

    def locate(self, group: Index, line: Index, term: Index) -> tuple[Index, Condition]:
        geometry, (pixel, within) = self.geometry, (line, term) if self.along_sum else (term, line)
        (phase, own), (number, channel) = unravel(group, [self.groups]), unravel(within, [self.depth])
        corner, tap = geometry.corner(geometry.pixel(pixel)), geometry.tap(number)
        exists = geometry.is_inside(corner, tap) & geometry.has_tap(tap, phase)
        return corner.offset + own * self.depth + (tap.offset + channel), exists


@dataclass(frozen=True)
class Filter:
    """Run-time weights [taps..., input, output], however they are turned. It has the groups of `Patches`."""

    dtype: DType
    geometry: Geometry
    groups: int
    depth: int
    outputs: int  # Of a group.
    offset: Size
    pitches: tuple[Size, ...]

    @property
    def along_sum(self) -> bool:
        return self.pitches[-2] == 1 < self.depth

    def lanes(self, most: int) -> int:
        *taps, down, across = self.pitches
        run, along, other = (self.depth, down, across) if self.along_sum else (self.outputs, across, down)
        return common_lanes(most, run, other, self.offset, *taps) if along == 1 else 1

    def locate(self, group: Index, line: Index, term: Index) -> tuple[Index, Condition]:
        (phase, own), (number, channel) = unravel(group, [self.groups]), unravel(term, [self.depth])
        at = [*self.geometry.real_tap_at(number, phase), channel, own * self.outputs + line]
        offset = sum((i * pitch for i, pitch in zip(at, self.pitches, strict=True)), self.offset)
        return offset, self.geometry.has_tap(self.geometry.tap(number), phase)


Matrix = Strided | Patches | Filter
