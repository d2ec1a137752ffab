"""The filter gradient of a depthwise convolution, in which each channel meets only its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.units import FLOAT32, VectorUnit

# Few enough to sum accurately in a row, and to stay in the cache from one vector of channels to the next.
_SHARE_PIXELS = 256


@dataclass(frozen=True)
class DepthwiseGradient(CpuKernel):
    """Operands: the image, with its padding written out, and the output's gradient. Gives [share, tap, channel]."""

    unit: VectorUnit
    geometry: Geometry
    batch: Size
    channels: int
    name = "depthwise_gradient"
    fuses = False

    @cached_property
    def shares(self) -> Size:
        return ceil_div(self.batch * self.geometry.pixels, _SHARE_PIXELS)

    @cached_property
    def _together(self) -> int:
        """Taps whose sums are in registers at once. Those of each such group lie alike."""
        counts = [math.prod(axis.taps for axis in self.geometry.axes[i:]) for i in range(len(self.geometry.axes) + 1)]
        return next(count for count in counts if count <= self.unit.registers - 2)

    @property
    def cycles(self) -> float:
        vectors = ceil_div(self.channels, self.unit.lanes(FLOAT32))
        return fixed(self.batch * self.geometry.pixels) * vectors * (self.geometry.taps + 2)

    @property
    def items(self) -> Size:
        return self.shares

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        geometry, pixels = self.geometry, self.batch * self.geometry.pixels
        for share in loop(start, stop):
            first, end = share * pixels // self.shares, (share + 1) * pixels // self.shares
            for channel, width in code.cover(self.channels, self.unit.lanes(FLOAT32)):
                for tap in loop(0, geometry.taps, self._together):
                    image = operands[0] + (geometry.tap(tap).offset + channel)
                    sums = self._sum(image, operands[1] + channel, first, end, width)
                    for i, total in enumerate(sums):
                        place = code.ravel([share, tap + i, channel], [geometry.taps, self.channels])
                        (output.memory + place).store(total)

    def _sum(self, image: Pointer, gradient: Pointer, first: Index, end: Index, width: int) -> list[Vec]:
        geometry, last = self.geometry, self.geometry.axes[-1]
        outer = replace(geometry, axes=geometry.axes[:-1])

        def add_pixel(row: Index, line: Pointer, column: Index, sums: list[Vec]) -> list[Vec]:
            dy = (gradient + (row * last.outputs + column) * self.channels).load(width)
            corner = line + column * (last.stride * last.pitch)
            return [s.add_product((corner + geometry.tap(i).offset).load(width), dy) for i, s in enumerate(sums)]

        def add_row(row: Index, sums: list[Vec]) -> list[Vec]:
            begin, stop = code.taken(first, end, row, last.outputs)
            return code.fold(begin, stop, sums, partial(add_pixel, row, image + outer.corner(outer.pixel(row)).offset))

        zeros = [Vec.full(0, FLOAT32, width)] * self._together
        return code.fold(first // last.outputs, ceil_div(end, last.outputs), zeros, add_row)

    def __str__(self) -> str:
        return f"{self._together} taps at a time"
