"""Windows that keep channels apart: pools and depthwise convolutions.

A tile is a few neighbouring pixels of one output row, which share the columns that they load.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

from opkiln.dialects.stablehlo import hlo
from opkiln.lowering.algorithms.geometry import Axis, Geometry
from opkiln.lowering.kernels import code, elementwise
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop
from opkiln.lowering.kernels.cpu.units import VectorUnit
from opkiln.lowering.kernels.epilogue import Output
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.signature import DType

# The most taps, or padded columns, along a row that are worth unrolling.
_MOST_UNROLLED = 16
_BAND = 16  # Rows.
_MOST_SUMS = 14  # Registers.


class _Spot(NamedTuple):
    """Where a tile lies, and what `columns` says of it."""

    row: Index
    first: Index
    channel: Index
    pattern: Sequence[Sequence[int | None]]


@dataclass(frozen=True)
class Channelwise(Kernel):
    """Operands: the image and, to convolve, weights [tap, channel] of `dtype`. Padding is skipped."""

    unit: VectorUnit
    combiner: Literal["add", "maximum", "convolve"]
    geometry: Geometry
    batch: int | None
    channels: int
    dtype: DType
    name = "channelwise"

    @cached_property
    def _split(self) -> tuple[Geometry, Axis]:
        """The axes that are looped over, and the one that is unrolled."""
        axes = self.geometry.axes
        if axes:
            last = axes[-1]
            beyond = last.position(last.outputs - 1, last.taps - 1) - last.size
            if max(last.real.taps, last.before, beyond) <= _MOST_UNROLLED:
                return replace(self.geometry, axes=axes[:-1]), last
        return self.geometry, Axis(1, 1, 1, 1, 1, 0, self.channels)

    def _tile(self, least: int = 1) -> tuple[int, int]:
        """Pixels, and channels: `least` or more, if there are that many."""
        lanes = max(self.unit.lanes(self.dtype), least)
        sums = min(_MOST_SUMS, self.unit.registers - 5) * self.unit.lanes(self.dtype) // lanes
        pixels = code.even_part(self._split[1].outputs, max(1, sums))
        widths = [lanes << i for i in range((sums // pixels).bit_length()) if lanes << i <= self.channels]
        return pixels, min(widths, key=lambda n: ceil_div(self.channels, n) * (n + lanes), default=self.channels)

    @property
    def cycles(self) -> float:
        vectors = ceil_div(self.channels, self.unit.lanes(self.dtype))
        geometry = self.geometry
        return self.planned_batch * geometry.pixels * geometry.phases * vectors * (geometry.taps + 4)

    def items(self, batch: Index) -> Index:
        return batch * self._split[0].pixels

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        row_axis, (pixels, width) = self._split[1], self._tile(output.least_lanes)

        def columns(first: int) -> tuple[tuple[int | None, ...], ...]:
            """For each pixel of a tile and each tap: its column from the tile's first, or None in the padding."""
            outputs, origin = range(first, min(first + pixels, row_axis.outputs)), first * row_axis.stride
            places = [[row_axis.position(output, tap) for tap in range(row_axis.taps)] for output in outputs]
            return tuple(tuple(at - origin if 0 <= at < row_axis.size else None for at in taps) for taps in places)

        # Only the tiles at a row's ends differ from the rest.
        firsts, ends = range(0, row_axis.outputs, pixels), _MOST_UNROLLED + 1
        looked_at = sorted({*firsts[:ends], *firsts[-ends - 1 :]})
        runs = [(key, list(run)) for key, run in itertools.groupby(looked_at, columns)]
        # Going down a band keeps the rows that windows share in the L1 cache. Main memory is better taken in order.
        outer, is_banded = self._split[0], bool(self._split[0].axes) and not output.nontemporal
        along = outer.axes[-1] if is_banded else row_axis
        ahead = outer.tap(outer.taps - 1).offset + along.stride * along.pitch * (1 if is_banded else pixels)
        for top, count in code.blocks(start, stop, _BAND if is_banded else 1):
            for pattern, run in runs:
                for first in loop(run[0], run[-1] + 1, pixels):
                    for row in loop(top, top + count):
                        for channel, _ in code.cover(self.channels, width):
                            self._emit_tile(_Spot(row, first, channel, pattern), ahead, operands, output)

    def _emit_tile(self, spot: _Spot, ahead: Index, operands: Sequence[Pointer], output: Output) -> None:
        (outer, row_axis), width = self._split, self._tile(output.least_lanes)[1]
        row, first, channel, pattern = spot
        corner = outer.corner(outer.pixel(row))
        image = operands[0] + (corner.offset + first * (row_axis.stride * row_axis.pitch) + channel)

        # Only the next tile's last row of taps is new, and its columns are too far apart for the hardware to see.
        upcoming = image + ahead
        step = max(1, code.LINE // (row_axis.pitch * image.dtype.itemsize))
        for column in range(0, min(len(pattern) * row_axis.stride, _MOST_UNROLLED), step):
            (upcoming + column * row_axis.pitch).prefetch_run(width)

        def add_row(phase: Index, shift: int, index: Index, before: list[Vec]) -> list[Vec]:
            tap, real = outer.tap(index), row_axis.real
            taken = range(shift, real.taps, real.factor)

            def add() -> list[Vec]:
                line, sums, loaded = image + tap.offset, list(before), dict[int, Vec]()
                weights = [
                    (pointer + ((outer.real_tap(index, phase) * real.taps + i) * self.channels + channel)).load(width)
                    for pointer in operands[1:]
                    for i in taken
                ]
                for pixel, taps in enumerate(pattern):
                    for i, column in enumerate(taps[: len(taken)]):
                        if column is not None:
                            if column not in loaded:
                                loaded[column] = elementwise.convert(
                                    (line + column * row_axis.pitch).load(width), self.dtype
                                )
                            if weights:
                                sums[pixel] = sums[pixel].add_product(loaded[column], weights[i])
                            else:
                                sums[pixel] = elementwise.ANY_DTYPE[self.combiner](sums[pixel], loaded[column])
                return sums

            return code.update_if(outer.is_inside(corner, tap) & outer.has_tap(tap, phase), before, add)

        nothing = hlo.identity_of("maximum", self.dtype) if self.combiner == "maximum" else 0
        start, real = [Vec.full(nothing, self.dtype, width)] * len(pattern), row_axis.real
        for phase in loop(0, outer.phases):
            line, exists = outer.destination(outer.pixel(row), phase)
            for shift in range(real.factor):
                for pixel, vector in enumerate(code.fold(0, outer.taps, start, partial(add_row, phase, shift))):
                    place = (first + pixel) * real.factor + (real.shift - shift)
                    write = partial(output.write, vector, line * real.outputs + place, channel)
                    code.branch(exists & (real.factor == 1 or code.within(place, real.outputs)), write)

    def __str__(self) -> str:
        return "{}, {} x {} tile".format(self.dtype, *self._tile())
