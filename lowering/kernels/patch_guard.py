"""Telling, as a module runs, whether Winograd's algorithm would show in the outputs of a patch.

Every output is rounded at the scale of its whole patch. So no window may be much smaller than the patch is on
average, as beside the edge of a mask, nor small beside the patch's largest value, such as a no-data sentinel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opkiln.lowering.kernels import accuracy, code, toom_cook
from opkiln.lowering.kernels.code import Condition, Index, Pointer, Vec, ceil_div
from opkiln.lowering.kernels.tiling import Tiling
from opkiln.lowering.kernels.units import FLOAT32, INT32, VectorUnit
from opkiln.signature import Array

# The most that a patch's mean magnitude may be, over that of any of its windows.
_MOST_CONTRAST = 3
# The most that a patch's largest value may be, over the norm of any of its windows.
_MOST_OUTLIER = 3


@dataclass(frozen=True)
class PatchGuard:
    unit: VectorUnit
    tiling: Tiling
    channels: int  # Of one group.

    @property
    def taps(self) -> int:
        """Those of one phase that every window has."""
        return math.prod(max(0, cut.shared_taps) for cut in self.tiling.cuts)

    @property
    def terms(self) -> int:
        return self.taps * self.tiling.phases * self.channels

    @property
    def can_pass(self) -> bool:
        """In a shorter window, a few values would dominate even in noise."""
        return self.terms >= 6 * accuracy.FEW

    @property
    def cycles(self) -> float:
        """For one patch of one group."""
        tiling, vectors = self.tiling, ceil_div(self.channels, self.unit.lanes(FLOAT32))
        return tiling.points * (tiling.phases * (vectors + 1) + 1) + tiling.outputs + 30

    def passes(self, image: Pointer, zeros: Pointer, patch: Index) -> Condition:
        """`image` is at the group's first channel. A patch of zeros passes."""
        tiling, lanes = self.tiling, self.unit.lanes(FLOAT32)
        largest, magnitudes = Vec.full(0, FLOAT32, lanes), list[Vec]()
        together = code.even_part(tiling.points, self.unit.registers - 6)
        for first in range(0, tiling.points, together):
            points = range(first, min(first + together, tiling.points))
            largest, *sums = self._measure(image, zeros, patch, points, largest)
            magnitudes += sums
        windows = code.lane_sums(toom_cook.transform(self._windows, magnitudes))
        # A window's norm is at least the sum of its magnitudes over the root of their number.
        spikes = max(accuracy.FEW + 0.1, math.sqrt(self.terms) / _MOST_OUTLIER)
        mean = code.total(magnitudes).sum(lanes) * (self.taps / tiling.points / _MOST_CONTRAST)
        least = mean.maximum(largest.across(lambda *pair: code.largest(pair)) * spikes)
        first_output = tiling.locate(patch).at
        return code.every(
            ((window >= least) | self._is_past_the_edge(first_output, i * lanes)).is_all()
            for i, window in enumerate(windows)
        )

    def _measure(self, image: Pointer, zeros: Pointer, patch: Index, points: range, largest: Vec) -> list[Vec]:
        """The largest magnitude so far, and then the magnitudes at each of these points, summed lane by lane."""
        lanes = largest.lanes
        whole, rest = divmod(self.channels, lanes)

        def add_phase(phase: Index, state: list[Vec]) -> list[Vec]:
            pixels = self.tiling.inputs(image, zeros, patch, phase)[points.start : points.stop]

            def add(channel: Index, width: int, state: list[Vec]) -> list[Vec]:
                values = [abs((pixel + channel).load(width).filled(lanes, 0)) for pixel in pixels]
                return [code.largest([*values, state[0]]), *map(Vec.__add__, state[1:], values)]

            state = code.fold(0, whole, state, lambda i, state: add(i * lanes, lanes, state))
            return add(whole * lanes, rest, state) if rest else state

        return code.fold(0, self.tiling.phases, [largest, *[largest.like(-0.0)] * len(points)], add_phase)

    @property
    def _windows(self) -> list[Array]:
        """For each axis, the matrix that adds up each output's window."""
        return [
            sum((np.eye(cut.size, cut.points, tap) for tap in range(1, cut.shared_taps)), np.eye(cut.size, cut.points))
            for cut in self.tiling.cuts
        ]

    def _is_past_the_edge(self, first_output: Sequence[Index], start: int) -> Vec:
        """For the lanes that hold a patch's outputs from `start` on."""
        cuts, indices = self.tiling.cuts, np.arange(start, start + self.unit.lanes(FLOAT32))
        is_past = Vec.of(indices >= self.tiling.outputs)
        offsets = np.unravel_index(indices % self.tiling.outputs, [cut.size for cut in cuts])
        for cut, first, offset in zip(cuts, first_output, offsets, strict=True):
            if cut.overhangs:
                left = Vec.splat(code.raw(cut.axis.outputs - first), code.INT64, len(indices))
                is_past |= Vec.of((offset * cut.step).astype(INT32)) >= left.apply("arith.trunci", dtype=INT32)
        return is_past
