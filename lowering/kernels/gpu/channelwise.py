"""Windows that keep channels apart: pools and depthwise convolutions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.sizes import Size, product
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.algorithms.geometry import Place as Spot
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Condition, Index, Vec, ceil_div
from opkiln.lowering.kernels.elementwise import FUNCTIONS, convert
from opkiln.lowering.kernels.gpu.kernel import Output, ThreadKernel, fits
from opkiln.lowering.kernels.gpu.memory import Place
from opkiln.lowering.kernels.gpu.units import GpuUnit, common_lanes
from opkiln.signature import DType

# The most taps along a row, and in all, that are worth unrolling.
_MOST_IN_A_ROW, _MOST_UNROLLED = 16, 27
# With fewer threads for each multiprocessor, sharing loads is not worth having fewer still.
_ENOUGH_THREADS = 1024


def read_channels(
    image: Place, channel: Index, multiplier: int, lanes: int, exists: Condition, pad_value: Any = 0
) -> Vec:
    """For so many output channels, of which each input channel has `multiplier`."""
    if multiplier == 1:
        return (image + channel).load_if(exists, lanes, pad_value)
    return (image + channel // multiplier).load_if(exists, 1, pad_value).pick([0] * lanes)


def channel_lanes(unit: GpuUnit, dtype: DType, channels: int, multiplier: int) -> int:
    return common_lanes(min(4, unit.lanes(dtype)), multiplier if multiplier > 1 else channels)


@dataclass(frozen=True)
class Channelwise(ThreadKernel):
    """Operands: the image and, to convolve, weights [tap, channel].

    A thread takes a few channels of neighbouring pixels in a row, which share the columns that they load.
    """

    unit: GpuUnit
    combiner: Literal["add", "maximum", "convolve"]
    geometry: Geometry  # With at least one axis.
    batch: Size
    channels: int  # Of the result.
    dtype: DType
    multiplier: int = 1
    name = "channelwise"

    @property
    def lanes(self) -> int:
        return channel_lanes(self.unit, self.dtype, self.channels, self.multiplier)

    @property
    def pixels(self) -> int:
        row, vectors = self.geometry.axes[-1], self.batch * self.geometry.pixels * self.channels // self.lanes
        shares_loads = row.stride < row.taps <= _MOST_IN_A_ROW and row.dilation == row.real.factor == 1
        options = (n for n in (4, 2) if sizes.allows(vectors >= n * _ENOUGH_THREADS * self.unit.processors // 2))
        return next(options, 1) if shares_loads else 1

    @property
    def _grid(self) -> list[Size]:
        *outer, row = self.geometry.outputs
        return [*outer, ceil_div(row, self.pixels), self.geometry.phases, self.channels // self.lanes]

    @property
    def count(self) -> Size:
        return self.batch * product(self._grid)

    def _is_in_row(self, corner: Spot, tap: Spot) -> Condition:
        """A thread's later pixels may lie past the end of a row that has no padding."""
        row = self.geometry.axes[-1]
        is_sure = row.is_padded or row.outputs % self.pixels == 0
        return is_sure or code.less(corner.coordinates[-1] + tap.coordinates[-1], row.size)

    def emit_thread(self, index: Index, operands: Sequence[Place], output: Output) -> None:
        geometry, row, lanes = self.geometry, self.geometry.axes[-1], self.lanes
        image, *at, strip, phase, vector = code.unravel(index, self._grid)
        pixels = [geometry.pixel_at(image, [*at, strip * self.pixels + i]) for i in range(self.pixels)]
        corners, channel = list(map(geometry.corner, pixels)), vector * lanes
        combine = FUNCTIONS["maximum" if self.combiner == "maximum" else "add"]
        start = partial(hlo.identity_of, "maximum" if self.combiner == "maximum" else "add")
        run = row.taps if row.taps <= _MOST_IN_A_ROW else 1

        def add_run(number: Index, sums: list[Vec]) -> list[Vec]:
            columns: dict[int, Vec] = {}
            for j in range(run):
                tap = geometry.tap(number * run + j)
                has_tap = geometry.has_tap(tap, phase)
                if self.combiner == "convolve":
                    place = operands[1] + (geometry.real_tap(number * run + j, phase) * self.channels + channel)
                    weight = convert(place.load_if(has_tap, lanes), self.dtype)
                for i, corner in enumerate(corners):
                    if (column := i * row.stride + j * row.dilation) not in columns:
                        is_inside = geometry.is_inside(corner, tap) & (not i or self._is_in_row(corner, tap))
                        source = operands[0] + (corner.offset + tap.offset)
                        x = read_channels(
                            source, channel, self.multiplier, lanes, is_inside & has_tap, start(source.dtype)
                        )
                        columns[column] = convert(x, self.dtype)
                    x = columns[column]
                    sums = [
                        *sums[:i],
                        sums[i].add_product(x, weight) if self.combiner == "convolve" else combine(sums[i], x),
                        *sums[i + 1 :],
                    ]
            return sums

        sums = [Vec.full(start(self.dtype), self.dtype, lanes)] * self.pixels
        sums = code.fold(0, geometry.taps // run, sums, add_run, unroll=geometry.taps <= _MOST_UNROLLED)
        for pixel, total in zip(pixels, sums, strict=True):
            number, exists = geometry.destination(pixel, phase)
            code.branch(
                exists & fits(pixel.at[-1], row.outputs, self.pixels), partial(output.write, total, number, channel)
            )
