"""Cutting a convolution's output into patches for Winograd's algorithm, and transforming a patch's input.

Strides and dilations cost nothing here. A stride of s makes s input phases, each with every s-th tap, which are
summed like channels. A dilation of d makes d interleaved classes of patches.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from opkiln.dialects import hlo
from opkiln.dialects.hlo import Tensor
from opkiln.lowering.kernels import code, toom_cook
from opkiln.lowering.kernels.code import Condition, Index, Pointer, Vec, ceil_div
from opkiln.lowering.kernels.geometry import Axis, Geometry, coordinates
from opkiln.signature import Array

# Keeps the unrolled transforms quick to compile.
_MOST_POINTS = 64
# The largest error, over the largest output, is about 3e-8 times the amplification times the root of the number
# of terms added in a row. This keeps it near half of the 1e-5 that float32 results are held to.
_ERROR_BUDGET = 160


@dataclass(frozen=True)
class Cut:
    """Patches of `size` outputs along one axis. With a size of 1, nothing is transformed: each tap is a phase."""

    axis: Axis
    size: int

    @classmethod
    def options(cls, axis: Axis) -> list["Cut"]:
        taps = ceil_div(axis.taps, axis.stride)
        can_transform = taps > 1 and 1 in (axis.stride, axis.dilation)
        sizes = [points - taps + 1 for points in toom_cook.SIZES if points > taps and can_transform]
        return [cls(axis, size) for size in (1, *sizes) if size <= axis.outputs + 1]

    @property
    def phases(self) -> int:
        return self.axis.taps if self.size == 1 else self.axis.stride

    @property
    def taps(self) -> int:
        return ceil_div(self.axis.taps, self.phases)

    @property
    def points(self) -> int:
        return self.size + self.taps - 1

    @property
    def algorithm(self) -> toom_cook.Algorithm:
        return toom_cook.algorithm(self.size, self.taps)

    @property
    def step(self) -> int:
        """From one output of a patch to the next."""
        return 1 if self.size == 1 else self.axis.dilation

    @property
    def classes(self) -> int:
        return min(self.step, self.axis.outputs)

    @property
    def count(self) -> int:
        return self.classes * ceil_div(self.axis.outputs, self.step * self.size)

    def first_output(self, patch: Index) -> Index:
        return patch // self.classes * (self.size * self.step) + patch % self.classes


@dataclass(frozen=True)
class Tiling:
    geometry: Geometry
    cuts: tuple[Cut, ...]

    @classmethod
    def options(cls, geometry: Geometry) -> Iterator["Tiling"]:
        """The first one transforms nothing."""
        for cuts in itertools.product(*map(Cut.options, geometry.axes[-3:])):
            tiling = cls(geometry, (*(Cut(axis, 1) for axis in geometry.axes[:-3]), *cuts))
            if tiling.points <= _MOST_POINTS and tiling.most_terms >= 32:
                yield tiling

    @cached_property
    def points(self) -> int:
        return math.prod(cut.points for cut in self.cuts)

    @cached_property
    def phases(self) -> int:
        return math.prod(cut.phases for cut in self.cuts)

    @cached_property
    def patches(self) -> int:
        """In one image."""
        return math.prod(cut.count for cut in self.cuts)

    @cached_property
    def outputs(self) -> int:
        """In one patch."""
        return math.prod(cut.size for cut in self.cuts)

    @cached_property
    def most_terms(self) -> int:
        """How many products may be added in a row without leaving the tolerance."""
        return int((_ERROR_BUDGET / math.prod(cut.algorithm.amplification for cut in self.cuts)) ** 2) - 12

    def matrices(self, role: str) -> list[Array]:
        return [getattr(cut.algorithm, role) for cut in self.cuts]

    def cycles(self, matrices: Sequence[Array]) -> float:
        """To load, transform and store one vector of channels of one patch."""
        loads, stores = (math.prod(matrix.shape[i] for matrix in matrices) for i in (1, 0))
        return toom_cook.operations(matrices) / 2.5 + loads + stores

    def locate(self, patch: Index) -> tuple[Index, list[Index]]:
        """A patch's image and first output."""
        image, *places = code.unravel(patch, [cut.count for cut in self.cuts])
        return image, [cut.first_output(place) for cut, place in zip(self.cuts, places, strict=True)]

    def output_place(self, first: Sequence[Index], index: Index) -> list[Index]:
        steps = coordinates(index, [cut.size for cut in self.cuts])
        return [at + i * cut.step for cut, at, i in zip(self.cuts, first, steps, strict=True)]

    def inputs(self, image: Pointer, zeros: Pointer, patch: Index, phase: Index) -> list[Pointer]:
        """The pixel at each point of a patch, or `zeros` where that is padding or no window reads it."""
        index, first = self.locate(patch)
        shifts, lines = coordinates(phase, [cut.phases for cut in self.cuts]), []
        for cut, at, shift in zip(self.cuts, first, shifts, strict=True):
            axis = cut.axis
            start = at * axis.stride + shift * axis.dilation - axis.before
            limit = max(0, min(axis.size, axis.reach)) if axis.is_padded or cut.size > 1 else None
            lines.append(_line(start, cut.points, cut.step * axis.stride, axis.pitch, limit))
        return _grid(image + index * self.geometry.batch_pitch, zeros, lines)

    def output_pixels(self, outputs: Pointer, channels: int, zeros: Pointer, patch: Index) -> list[Pointer]:
        """The same for a patch's outputs, in a tensor of the output's shape."""
        index, first = self.locate(patch)
        sizes, lines = self.geometry.outputs, []
        for i, (cut, at) in enumerate(zip(self.cuts, first, strict=True)):
            limit = sizes[i] if cut.count * cut.size > sizes[i] else None
            lines.append(_line(at, cut.size, cut.step, math.prod(sizes[i + 1 :]) * channels, limit))
        return _grid(outputs + index * (self.geometry.pixels * channels), zeros, lines)

    def share_of_rows(
        self, first: Index, patches: Index, turn: Index, turns: Index
    ) -> Iterator[tuple[Index, list[list[Index]]]]:
        """Loop over one turn's share of the output rows of some patches: each one's image, and its outputs.

        Kernels fetch memory this way, a little before each multiplication, so that the two overlap.
        """
        last = self.cuts[-1]
        rows = self.outputs // last.size
        for row in code.loop(turn * patches * rows // turns, (turn + 1) * patches * rows // turns):
            image, corner = self.locate(first + row // rows)
            *leading, start = self.output_place(corner, row % rows * last.size)
            yield image, [[*leading, start + i * last.step] for i in range(last.size)]

    def newest_input(self, image: Index, at: Sequence[Index], phase: Index) -> Index:
        """The offset of the one pixel of a phase that an output reads and those before it do not."""
        shifts = coordinates(phase, [cut.phases for cut in self.cuts])
        offset = image * self.geometry.batch_pitch
        for cut, output, shift in zip(self.cuts, at, shifts, strict=True):
            tap = (cut.taps - 1) * cut.phases + shift
            offset += (output * cut.axis.stride + (tap * cut.axis.dilation - cut.axis.before)) * cut.axis.pitch
        return offset

    def split_taps(self, weights: Tensor) -> Tensor:
        """From [group, tap, input, output] to [group, tap of a phase, input of each phase, output]."""
        groups, _, depth, outputs = weights.sizes
        grid = hlo.reshape(weights, (groups, *(cut.axis.taps for cut in self.cuts), depth * outputs))
        filled = hlo.pad(grid, ((0, 0), *((0, -cut.axis.taps % cut.phases) for cut in self.cuts), (0, 0)))
        split = hlo.reshape(
            filled, (groups, *(n for cut in self.cuts for n in (cut.taps, cut.phases)), depth * outputs)
        )
        last = split.ndim - 1
        moved = hlo.transpose(split, (0, *range(1, last, 2), *range(2, last, 2), last))
        return hlo.reshape(moved, (groups, math.prod(cut.taps for cut in self.cuts), self.phases * depth, outputs))

    def __str__(self) -> str:
        sizes, taps = ("x".join(str(getattr(cut, name)) for cut in self.cuts) for name in ("size", "taps"))
        return f"F({sizes}, {taps})"


_Line = list[tuple[Index, Condition]]


def _line(start: Index, count: int, step: int, pitch: int, limit: int | None) -> _Line:
    base = start * pitch
    return [(base + i * step * pitch, limit is None or code.within(start + i * step, limit)) for i in range(count)]


def _grid(origin: Pointer, zeros: Pointer, lines: Sequence[_Line]) -> list[Pointer]:
    return [
        (origin + sum((offset for offset, _ in point), 0)).where(code.every(inside for _, inside in point), zeros)
        for point in itertools.product(*lines)
    ]


def transform_into(matrices: Sequence[Array], values: Sequence[Vec], place: Pointer, pitch: int) -> None:
    for i, value in enumerate(toom_cook.transform(matrices, values)):
        (place + i * pitch).store(value)


def odd_pitch(count: int) -> int:
    """At least `count` floats, in an odd number of cache lines, so that rows spread over the cache's sets."""
    return (ceil_div(count, 16) | 1) * 16
