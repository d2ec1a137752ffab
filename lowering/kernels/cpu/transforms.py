"""The transforms into Winograd's domain that can be passes of their own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.algorithms.winograd_tiling import Tiling
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.patch_guard import PatchGuard
from opkiln.lowering.kernels.cpu.patches import (
    input_pixels,
    odd_pitch,
    transform_cycles,
    transform_into,
)
from opkiln.lowering.kernels.cpu.summary import Summarize
from opkiln.lowering.kernels.cpu.tile import Tile
from opkiln.lowering.kernels.elementwise import convert


@dataclass(frozen=True)
class InputTransform(CpuKernel):
    """Writes transformed patches as [tile of patches, point, patch, phase, channel]. Operand: the image.

    Where a group of a float patch fails its guard, its first value becomes a NaN. That reaches all of its outputs'
    channels, and so has them done again.
    """

    tile: Tile
    tiling: Tiling
    batch: Size
    channels: int
    groups: int
    pad_value: int
    name = "winograd_input"
    fuses = False

    @property
    def depth(self) -> int:
        return self.tiling.phases * self.channels

    @property
    def lanes(self) -> int:
        return self.tile.unit.lanes(self.tile.multiplier.input)

    @property
    def is_narrow(self) -> bool:
        """Whether all the phases of a point fit in one vector."""
        return self.depth <= self.lanes and self.tiling.phases <= 4

    @property
    def row_pitch(self) -> int:
        return code.round_up(self.depth, self.lanes)

    @property
    def point_pitch(self) -> int:
        return odd_pitch(self.tile.rows * self.row_pitch)

    @property
    def tile_pitch(self) -> int:
        return self.tiling.points * self.point_pitch

    @cached_property
    def guard(self) -> PatchGuard | None:
        """Integers need none, since their transforms are exact."""
        is_float = self.tile.multiplier.sum.kind == "f"
        return PatchGuard(self.tile.unit, self.tiling, self.channels // self.groups) if is_float else None

    @cached_property
    def cycles(self) -> float:
        tiling = self.tiling
        vectors = 1 if self.is_narrow else tiling.phases * ceil_div(self.channels, self.lanes)
        patch = vectors * transform_cycles(tiling.matrices("input")) + tiling.phases * (2 * tiling.points + 10)
        guarding = self.groups * self.guard.cycles if self.guard else 0
        return fixed(self.batch * tiling.patches) * (patch + guarding)

    @property
    def items(self) -> Size:
        return self.batch * self.tiling.patches

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        zeros = output.scratch.filled(self.channels, operands[0].dtype, self.pad_value)
        for patch in loop(start, stop):
            # These lines may still be in the cache of the core that read them in the last call.
            upcoming = self._place(output.memory, patch + 1)
            for point in loop(0, self.tiling.points):
                (upcoming + point * self.point_pitch).prefetch_run(self.depth, write=True)
            self.transform(operands[0], zeros, patch, output.memory, patch)

    def transform(self, image: Pointer, zeros: Pointer, patch: Index, memory: Pointer, slot: Index) -> None:
        place = self._place(memory, slot)
        self._transform(image, zeros, patch, place)
        if guard := self.guard:
            for channel in loop(0, self.channels, guard.channels):
                spoil = partial((place + channel).store, Vec.full(math.nan, place.dtype, 1))
                code.branch(guard.passes(image + channel, zeros, patch), lambda: None, spoil)

    def _transform(self, image: Pointer, zeros: Pointer, patch: Index, place: Pointer) -> None:
        tiling, lanes = self.tiling, self.lanes
        matrices, widen = tiling.matrices("input"), partial(convert, dtype=place.dtype)
        if self.is_narrow:
            phases = [input_pixels(tiling, image, zeros, patch, phase) for phase in range(tiling.phases)]
            values = [Vec.join([at.load(self.channels) for at in point]) for point in zip(*phases, strict=True)]
            transform_into(matrices, [widen(value.widened(lanes)) for value in values], place, self.point_pitch)
            return
        for phase in loop(0, tiling.phases):
            pixels = input_pixels(tiling, image, zeros, patch, phase)
            for channel, width in code.cover(self.channels, lanes):
                values = [widen((pixel + channel).load(width)) for pixel in pixels]
                transform_into(matrices, values, place + (phase * self.channels + channel), self.point_pitch)

    def _place(self, memory: Pointer, slot: Index) -> Pointer:
        return memory + (slot // self.tile.rows * self.tile_pitch + slot % self.tile.rows * self.row_pitch)


@dataclass(frozen=True)
class FilterTransform(CpuKernel):
    """From weights [panel, tap, input, output] to [panel, point, input, output], for those that arrive at run time.

    Floats have a second operand, which `summary` gave. A filter that needs the plain sum gets NaNs, and is done again.
    """

    tiling: Tiling
    summary: Summarize
    inputs: int
    lanes: int
    name = "winograd_filter"
    fuses = False

    @property
    def panels(self) -> int:
        return self.summary.groups

    @property
    def elements(self) -> int:
        return self.inputs * self.summary.filters

    @property
    def cycles(self) -> float:
        return self.panels * self.elements // self.lanes * self.tiling.points * 8

    @property
    def items(self) -> Size:
        return self.panels * self.elements // self.lanes

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        tiling = self.tiling
        for item in loop(start, stop):
            panel, element = code.unravel(item * self.lanes, [self.elements])
            source = operands[0] + (panel * (tiling.taps * self.elements) + element)
            values = [(source + tap * self.elements).load(self.lanes) for tap in range(tiling.taps)]
            place = output.memory + (panel * (tiling.points * self.elements) + element)
            transform_into(tiling.matrices("filter"), values, place, self.elements)
            if place.dtype.kind == "f":
                spoil = partial(self._spoil, operands[1], panel, element, place)
                code.branch(code.less(element, self.summary.filters), spoil)

    def _spoil(self, summaries: Pointer, panel: Index, first: Index, place: Pointer) -> None:
        weights = place.load(self.lanes)
        needs_plain_sum = self.summary.read(summaries, panel, first, self.lanes).needs_plain_sum
        place.store(needs_plain_sum.select(weights.like(math.nan), weights))
