"""Windows that keep channels apart: pools and depthwise convolutions.

A tile is a few neighbouring pixels of one output row, which share the columns that they load.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.algorithms.geometry import Axis, Geometry
from opkiln.lowering.kernels import code, elementwise
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.units import VectorUnit
from opkiln.signature import DType

# The most taps, or padded columns, along a row that are worth unrolling.
_MOST_UNROLLED = 16
_BAND = 16  # Rows.
_SEGMENT = 1024  # Outputs of a lone row, as in a 1-D layer, that make an item.
_MOST_SUMS = 14  # Registers.
# Where the row's length is open, narrow tiles waste less at its end.
_OPEN_PIXELS = 4
# For each pixel of a tile and each tap: its column from the tile's first, or None in the padding.
Pattern = tuple[tuple[int | None, ...], ...]


class _Spot(NamedTuple):
    """Where a tile lies, and which columns it reads."""

    row: Index
    first: Index
    channel: Index
    pattern: Pattern
    is_checked: bool = False  # Whether each column and each output may lie outside the row.


@dataclass(frozen=True)
class Channelwise(CpuKernel):
    """Operands: the image and, to convolve, weights [tap, channel] of `dtype`. Padding is skipped."""

    unit: VectorUnit
    combiner: Literal["add", "maximum", "convolve"]
    geometry: Geometry
    batch: Size
    channels: int
    dtype: DType
    name = "channelwise"

    @cached_property
    def _split(self) -> tuple[Geometry, Axis]:
        """The axes that are looped over, and the one that is unrolled."""
        axes = self.geometry.axes
        if axes:
            last = axes[-1]
            edges = (last.before, last.reach - 1 - last.size) if _is_fixed(last) else ()
            if max([last.real.taps, *edges]) <= _MOST_UNROLLED:
                return replace(self.geometry, axes=axes[:-1]), last
        return self.geometry, Axis(1, 1, 1, 1, 1, 0, self.channels)

    def _tile(self, least: int = 1) -> tuple[int, int]:
        """Pixels, and channels: `least` or more, if there are that many."""
        lanes = max(self.unit.lanes(self.dtype), least)
        sums = min(_MOST_SUMS, self.unit.registers - 5) * self.unit.lanes(self.dtype) // lanes
        if _is_fixed(row := self._split[1]):
            pixels = code.even_part(fixed(row.outputs), max(1, sums))
        else:
            pixels = _OPEN_PIXELS * (1 if self.channels > lanes else 2)
            sums = max(sums, pixels)
        widths = [lanes << i for i in range((sums // pixels).bit_length()) if lanes << i <= self.channels]
        return pixels, min(widths, key=lambda n: ceil_div(self.channels, n) * (n + lanes), default=self.channels)

    @property
    def cycles(self) -> float:
        vectors = ceil_div(self.channels, self.unit.lanes(self.dtype))
        geometry = self.geometry
        return fixed(self.batch * geometry.pixels) * geometry.phases * vectors * (geometry.taps + 4)

    @property
    def items(self) -> Size:
        return self.batch * self._split[0].pixels * self._segments

    @property
    def _segments(self) -> Size:
        outer, row = self._split
        return ceil_div(row.outputs, _SEGMENT) if outer.pixels == 1 else 1

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        row_axis, (pixels, width) = self._split[1], self._tile(output.least_lanes)

        # Going down a band keeps the rows that windows share in the L1 cache. Main memory is better taken in order.
        outer = self._split[0]
        is_banded = bool(outer.axes) and self._segments == 1 and 1 - output.is_nontemporal
        downward = outer.axes[-1].stride * outer.axes[-1].pitch if outer.axes else 0
        ahead = outer.tap(outer.taps - 1).offset + sizes.choose(
            is_banded, downward, row_axis.stride * row_axis.pitch * pixels
        )

        def go_down(top: Index, count: Index, first: Index, pattern: Pattern, is_checked: bool = False) -> None:
            for row in loop(top, top + count):
                for channel, _ in code.cover(self.channels, width):
                    self._emit_tile(_Spot(row, first, channel, pattern, is_checked), ahead, operands, output)

        def tiles(segment: Index, first: Size, end: Size) -> Iterator[Index]:
            """Loop over the first outputs of the tiles from `first` to `end` that start in a segment."""
            if self._segments == 1:
                return loop(first, end, pixels)
            begin = ceil_div(segment * _SEGMENT, pixels) * pixels
            return loop(code.larger(first, begin), code.smaller(end, (segment + 1) * _SEGMENT), pixels)

        for item, count in code.blocks(start, stop, sizes.choose(is_banded, _BAND, 1)):
            top, segment = code.unravel(item, [self._segments])
            if _is_fixed(row_axis):
                for pattern, run in _patterns(row_axis, pixels):
                    for first in tiles(segment, run[0], run[-1] + 1):
                        go_down(top, count, first, pattern)
                continue
            taps = range(0, row_axis.taps * row_axis.dilation, row_axis.dilation)
            whole = tuple(tuple(pixel * row_axis.stride + tap for tap in taps) for pixel in range(pixels))
            for first in tiles(segment, 0, row_axis.outputs):
                left = first * row_axis.stride - row_axis.before
                fits = code.within(left, row_axis.size) & code.less(left + whole[-1][-1], row_axis.size)
                emit = partial(go_down, top, count, first, whole)
                code.branch(fits & code.less(first + (pixels - 1), row_axis.outputs), emit, partial(emit, True))

    def _emit_tile(self, spot: _Spot, ahead: Index, operands: Sequence[Pointer], output: Output) -> None:
        (outer, row_axis), width = self._split, self._tile(output.least_lanes)[1]
        row, first, channel, pattern, is_checked = spot
        left = first * row_axis.stride - (0 if _is_fixed(row_axis) else row_axis.before)
        corner = outer.corner(outer.pixel(row))
        image = operands[0] + (corner.offset + left * row_axis.pitch + channel)

        # Only the next tile's last row of taps is new, and its columns are too far apart for the hardware to see.
        upcoming = image + ahead
        step = max(1, code.LINE // (fixed(row_axis.pitch) * image.dtype.itemsize))
        for column in range(0, min(len(pattern) * row_axis.stride, _MOST_UNROLLED), step):
            (upcoming + column * row_axis.pitch).prefetch_run(width)

        def load(line: Pointer, column: int) -> Vec:
            def inside() -> list[Vec]:
                return [elementwise.convert((line + column * row_axis.pitch).load(width), self.dtype)]

            return code.update_if(not is_checked or code.within(left + column, row_axis.size), start[:1], inside)[0]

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
                                loaded[column] = load(line, column)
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
                    code.branch(
                        exists & ((real.factor == 1 and not is_checked) or code.within(place, real.outputs)), write
                    )

    def __str__(self) -> str:
        return "{}, {} x {} tile".format(self.dtype, *self._tile())


def _is_fixed(axis: Axis) -> bool:
    return sizes.is_fixed((axis.size, axis.outputs, axis.before))


def _patterns(axis: Axis, pixels: int) -> list[tuple[Pattern, list[int]]]:
    """For an axis of fixed size: each run of like tiles, as their pattern and some of their first outputs."""
    size, count = fixed(axis.size), fixed(axis.outputs)

    def columns(first: int) -> Pattern:
        outputs, origin = range(first, min(first + pixels, count)), first * axis.stride
        places = [[fixed(axis.position(output, tap)) for tap in range(axis.taps)] for output in outputs]
        return tuple(tuple(at - origin if 0 <= at < size else None for at in taps) for taps in places)

    # Only the tiles at a row's ends differ from the rest.
    firsts, ends = range(0, count, pixels), _MOST_UNROLLED + 1
    return [(key, list(run)) for key, run in itertools.groupby(sorted({*firsts[:ends], *firsts[-ends - 1 :]}), columns)]
