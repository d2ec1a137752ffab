"""Telling, as a module runs, whether Winograd's algorithm would show in the outputs of a patch.

Every output is rounded at the scale of its whole patch. So no window may be much darker than the patch's brightest
pixel, as beside the edge of a mask or a no-data sentinel. Brightness is measured as energy, the sum of squares.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opkiln.lowering.algorithms import toom_cook
from opkiln.lowering.algorithms.winograd_tiling import Tiling
from opkiln.lowering.kernels import accuracy, code
from opkiln.lowering.kernels.code import Condition, Index, Pointer, Vec, ceil_div
from opkiln.lowering.kernels.cpu.patches import input_pixels
from opkiln.lowering.kernels.cpu.units import FLOAT32, INT32, VectorUnit
from opkiln.signature import Array


@dataclass(frozen=True)
class PatchGuard:
    unit: VectorUnit
    tiling: Tiling
    channels: int  # Of one group.

    @property
    def terms(self) -> int:
        return self.tiling.shared_taps * self.tiling.phases * self.channels

    @property
    def can_pass(self) -> bool:
        return accuracy.can_be_fit(self.terms)

    @property
    def cycles(self) -> float:
        """For one patch of one group."""
        tiling, vectors = self.tiling, ceil_div(self.channels, self.unit.lanes(FLOAT32))
        return tiling.points * (tiling.phases * (vectors + 1) + 3) + 2 * tiling.outputs + 30

    def passes(self, image: Pointer, zeros: Pointer, patch: Index) -> Condition:
        """`image` is at the group's first channel. A patch of zeros passes."""
        tiling, lanes = self.tiling, self.unit.lanes(FLOAT32)
        magnitudes, energies = list[Vec](), list[Vec]()
        together = code.even_part(tiling.points, (self.unit.registers - 4) // 2)
        for first in range(0, tiling.points, together):
            sums = self._measure(image, zeros, patch, range(first, min(first + together, tiling.points)))
            magnitudes += sums[::2]
            energies += sums[1::2]
        brightest, magnitude = code.largest(code.lane_sums(energies)), code.total(magnitudes)
        least = accuracy.least_energy(brightest, magnitude, tiling.shared_taps).across(lambda *pair: code.largest(pair))
        windows = (code.lane_sums(toom_cook.transform(self._windows, sums)) for sums in (magnitudes, energies))
        first_output, verdicts = tiling.locate(patch).at, []
        for i, (magnitude, energy) in enumerate(zip(*windows, strict=True)):
            is_fit = accuracy.is_fit(magnitude, energy, least)
            verdicts.append((is_fit | self._is_past_the_edge(first_output, i * lanes)).is_all())
        return code.every(verdicts)

    def _measure(self, image: Pointer, zeros: Pointer, patch: Index, points: range) -> list[Vec]:
        """For each of these points, its magnitudes and then its squares, summed lane by lane."""
        lanes = self.unit.lanes(FLOAT32)
        whole, rest = divmod(self.channels, lanes)

        def add_phase(phase: Index, sums: list[Vec]) -> list[Vec]:
            pixels = input_pixels(self.tiling, image, zeros, patch, phase)[points.start : points.stop]

            def add(channel: Index, width: int, sums: list[Vec]) -> list[Vec]:
                values = [(pixel + channel).load(width).filled(lanes, 0) for pixel in pixels]
                triples = zip(values, sums[::2], sums[1::2], strict=True)
                return [y for x, magnitude, energy in triples for y in (magnitude + abs(x), energy.add_product(x, x))]

            sums = code.fold(0, whole, sums, lambda i, sums: add(i * lanes, lanes, sums))
            return add(whole * lanes, rest, sums) if rest else sums

        return code.fold(0, self.tiling.phases, [Vec.full(-0.0, FLOAT32, lanes)] * (2 * len(points)), add_phase)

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
