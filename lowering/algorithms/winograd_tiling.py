"""Cutting a convolution's output into patches for Winograd's algorithm.

Strides and dilations cost nothing here. A stride of s makes s input phases, each with every s-th tap, which are
summed like channels. A long filter is cut into phases too. A dilation of d makes d interleaved classes of patches.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.sizes import Size, allows, larger, product, smaller
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms import toom_cook
from opkiln.lowering.algorithms.geometry import Axis, Geometry, Pixel, coordinates
from opkiln.lowering.algorithms.indices import Condition, Index, ceil_div, every, less, ravel, unravel, within
from opkiln.signature import Array

# Keeps the unrolled transforms quick to compile.
_MOST_POINTS = 64
# The largest error, over the largest output, is about 3e-8 times the amplification times the root of the number
# of terms added in a row. This keeps it near half of the 1e-5 that float32 results are held to.
_ERROR_BUDGET = 160


@dataclass(frozen=True)
class AxisTiling:
    """Patches of `size` outputs along one axis, whose taps are dealt out to `phases` phases.

    With a size of 1, nothing is transformed: each tap is a phase.
    """

    axis: Axis
    size: int
    phases: int
    is_integer: bool = False  # Whether it computes in integers.

    @classmethod
    def options(cls, axis: Axis, is_integer: bool = False) -> list["AxisTiling"]:
        """The first one transforms nothing."""
        cuts = [cls(axis, 1, axis.taps)]
        if axis.stride == 1:
            splits = {ceil_div(axis.taps, most) for most in (3, 4, 5)}
        else:
            splits = {axis.stride} if axis.dilation == 1 else set()
        for phases, points in itertools.product(
            sorted(splits), toom_cook.INTEGER_SIZES if is_integer else toom_cook.SIZES
        ):
            taps = ceil_div(axis.taps, phases)
            if 1 < taps < points and allows(points - taps <= axis.outputs):
                cuts.append(cls(axis, points - taps + 1, phases, is_integer))
        return cuts

    @property
    def taps(self) -> int:
        """In each phase, counting any that are missing from the last ones."""
        return ceil_div(self.axis.taps, self.phases)

    @property
    def missing(self) -> int:
        return self.taps * self.phases - self.axis.taps

    @property
    def lacking(self) -> float:
        """How many phases lack their last tap. With an lhs dilation, the mean over the output's phases."""
        real = self.axis.real
        return self.missing if self.is_interleaved else min(self.missing, 1) or -real.taps % real.factor / real.factor

    @property
    def shared_taps(self) -> int:
        """How many taps every phase has, of the input and of the output alike."""
        real = self.axis.real
        missing = min(self.missing, 1) if self.is_interleaved else self.missing
        return self.taps - missing - bool(real.taps % real.factor or self.axis.has_partial_tap)

    @property
    def is_interleaved(self) -> bool:
        """Whether a phase has every s-th tap, as a stride needs. If not, it has a run of a long filter's taps."""
        return self.axis.stride > 1

    def tap(self, phase: Index, index: Index) -> Index:
        return index * self.phases + phase if self.is_interleaved else phase * self.taps + index

    @property
    def points(self) -> int:
        return self.size + self.taps - 1

    @property
    def algorithm(self) -> toom_cook.Algorithm:
        return toom_cook.algorithm(self.size, self.taps, self.is_integer)

    @property
    def step(self) -> int:
        """From one output of a patch to the next."""
        return 1 if self.size == 1 else self.axis.dilation

    @property
    def classes(self) -> Size:
        return smaller(self.step, self.axis.outputs) if self.step > 1 else 1

    @property
    def count(self) -> Size:
        return self.classes * ceil_div(self.axis.outputs, self.step * self.size)

    @property
    def overhangs(self) -> bool:
        """Whether the last patches have outputs past the edge."""
        return allows(self.count * self.size > self.axis.outputs)

    def first_output(self, patch: Index) -> Index:
        return patch // self.classes * (self.size * self.step) + patch % self.classes


class PatchLine(NamedTuple):
    """Where a patch's points lie along one axis."""

    start: Index
    step: int
    pitch: Size
    limit: Size | None  # Past it, and before 0, is padding or what no window reads.

    def at(self, point: Index) -> tuple[Index, Condition]:
        """The offset, and whether to read it."""
        is_read = self.limit is None or within(self.start + point * self.step, self.limit)
        return self.start * self.pitch + point * self.step * self.pitch, is_read


@dataclass(frozen=True)
class Tiling:
    geometry: Geometry
    cuts: tuple[AxisTiling, ...]

    @classmethod
    def options(cls, geometry: Geometry, is_integer: bool = False) -> Iterator["Tiling"]:
        """The first one transforms nothing."""
        for cuts in itertools.product(*(AxisTiling.options(axis, is_integer) for axis in geometry.axes[-3:])):
            tiling = cls(geometry, (*(AxisTiling.options(axis)[0] for axis in geometry.axes[:-3]), *cuts))
            if tiling.points <= _MOST_POINTS and (is_integer or tiling.most_terms >= 32):
                yield tiling

    def over(self, geometry: Geometry) -> "Tiling":
        """The same patches on an image of other sizes."""
        return Tiling(
            geometry, tuple(replace(cut, axis=axis) for cut, axis in zip(self.cuts, geometry.axes, strict=True))
        )

    @property
    def untransformed(self) -> "Tiling":
        """Each patch is a pixel, and each tap a phase."""
        return next(self.options(self.geometry))

    @cached_property
    def points(self) -> int:
        return math.prod(cut.points for cut in self.cuts)

    @cached_property
    def phases(self) -> int:
        return math.prod(cut.phases for cut in self.cuts)

    @cached_property
    def taps(self) -> int:
        """In one phase."""
        return math.prod(cut.taps for cut in self.cuts)

    @cached_property
    def patches(self) -> Size:
        """In one image."""
        return product(cut.count for cut in self.cuts)

    @cached_property
    def outputs(self) -> int:
        """In one patch."""
        return math.prod(cut.size for cut in self.cuts)

    @cached_property
    def most_terms(self) -> int:
        """How many products may be added in a row without leaving the tolerance."""
        return int((_ERROR_BUDGET / math.prod(cut.algorithm.amplification for cut in self.cuts)) ** 2) - 12

    @property
    def scale(self) -> int:
        return math.prod(cut.algorithm.scale for cut in self.cuts)

    def growth(self, role: str) -> float:
        """The most that a transform multiplies the largest of its values by."""
        return math.prod(abs(matrix).sum(1).max() for matrix in self.matrices(role))

    def matrices(self, role: str) -> list[Array]:
        return [getattr(cut.algorithm, role) for cut in self.cuts]

    def locate(self, patch: Index) -> Pixel:
        """A patch's first output."""
        image, *places = unravel(patch, [cut.count for cut in self.cuts])
        return self.geometry.pixel_at(image, [cut.first_output(i) for cut, i in zip(self.cuts, places, strict=True)])

    def inputs(self, patch: Index, phase: Index) -> tuple[Index, list[PatchLine]]:
        """The offset of a patch's image, and where its points are in that."""
        (_, image, first), lines = self.locate(patch), []
        for cut, at, shift in zip(self.cuts, first, self.phase(phase), strict=True):
            axis = cut.axis
            start = at * axis.stride + cut.tap(shift, 0) * axis.dilation - axis.before
            limit = larger(0, smaller(axis.size, axis.reach)) if axis.is_padded or cut.size > 1 else None
            lines.append(PatchLine(start, cut.step * axis.stride, axis.pitch, limit))
        return image * self.geometry.batch_pitch, lines

    @property
    def shared_taps(self) -> int:
        """Those of one phase that every window has."""
        return math.prod(max(0, cut.shared_taps) for cut in self.cuts)

    @cached_property
    def band_patches(self) -> Size:
        """A band is a run of patches whose outputs are a run of pixels."""
        if self.points == 1:
            return 1
        cut, *inner = list(itertools.dropwhile(lambda cut: cut.axis.outputs == 1, self.cuts)) or self.cuts
        return cut.classes * product(other.count for other in inner)

    def output(self, first: Pixel, index: Index) -> Pixel:
        """One of a patch's outputs, which may lie past the image's edge."""
        steps = zip(self.cuts, first.at, coordinates(index, [cut.size for cut in self.cuts]), strict=True)
        return self.geometry.pixel_at(first.image, [at + i * cut.step for cut, at, i in steps])

    def tap(self, phase: Index, index: Index) -> tuple[Index, Condition]:
        """The filter's tap that is a phase's `index`th, and whether there is one."""
        steps = zip(self.cuts, self.phase(phase), coordinates(index, [cut.taps for cut in self.cuts]), strict=True)
        at = [cut.tap(shift, step) for cut, shift, step in steps]
        exists = every(less(i, cut.axis.taps) for cut, i in zip(self.cuts, at, strict=True) if cut.missing)
        return ravel([0, *at], [cut.axis.taps for cut in self.cuts]), exists

    def is_used(self, phase: Index, point: Index, output_phase: Index = 0) -> Condition:
        """The last point, infinity, meets only the last tap, which some phases lack."""
        points, offsets = coordinates(point, [cut.points for cut in self.cuts]), self.geometry.phase(output_phase)
        return every(
            cut.axis.has_tap(cut.tap(shift, at // max(1, cut.points - 1) * (cut.taps - 1)), offset)
            for cut, shift, at, offset in zip(self.cuts, self.phase(phase), points, offsets, strict=True)
            if cut.lacking
        )

    @cached_property
    def used_points(self) -> float:
        """In a phase, on average."""
        return math.prod(cut.points - cut.lacking / cut.phases for cut in self.cuts)

    def phase(self, index: Index) -> list[Index]:
        return coordinates(index, [cut.phases for cut in self.cuts])

    def split_taps(self, weights: Tensor) -> Tensor:
        """From [group, tap, input, output] to [group, tap of a phase, input of each phase, output]."""
        groups, _, depth, outputs = weights.sizes
        grid = hlo.reshape(weights, (groups, *(cut.axis.taps for cut in self.cuts), depth * outputs))
        filled = hlo.pad(grid, ((0, 0), *((0, cut.missing) for cut in self.cuts), (0, 0)))
        sizes, taps, phases = [groups], [], []
        for cut in self.cuts:
            taps.append(len(sizes) + (not cut.is_interleaved))
            phases.append(len(sizes) + cut.is_interleaved)
            sizes += [cut.taps, cut.phases] if cut.is_interleaved else [cut.phases, cut.taps]
        moved = hlo.transpose(hlo.reshape(filled, (*sizes, depth * outputs)), (0, *taps, *phases, len(sizes)))
        return hlo.reshape(moved, (groups, self.taps, self.phases * depth, outputs))

    def __str__(self) -> str:
        sizes, taps = ("x".join(str(getattr(cut, name)) for cut in self.cuts) for name in ("size", "taps"))
        return f"F({sizes}, {taps})"
