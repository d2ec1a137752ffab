"""Convolutions of images with few channels, such as a network's first, where a tap is too short a run to load."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed, product
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Vec, ceil_div, round_up
from opkiln.lowering.kernels.elementwise import convert
from opkiln.lowering.kernels.gpu import costs
from opkiln.lowering.kernels.gpu.kernel import GpuKernel, Output, Workgroup, fits
from opkiln.lowering.kernels.gpu.memory import Place
from opkiln.lowering.kernels.gpu.units import GpuUnit, common_lanes, power_above
from opkiln.signature import dtypes

(_FLOAT32,) = dtypes("float32")
_MOST_CHANNELS = 4
# The elements of a row that a thread can hold in registers.
_LONGEST_RUN = 64
_ACROSS = 2  # Threads along a tile's row.


@dataclass(frozen=True)
class Halo(GpuKernel):
    """Operands: the image, and weights [row of taps, term, output], with outputs filled up to a multiple of four.

    A workgroup copies the pixels under its tile, halo included, to shared memory, in whole rows. A thread then holds
    a run of one row in registers, and slides the taps along it.
    """

    unit: GpuUnit
    geometry: Geometry
    batch: Size
    depth: int
    outputs: int
    pixels: int  # Of a thread.
    name = "halo"

    @classmethod
    def best(cls, unit: GpuUnit, geometry: Geometry, batch: Size, depth: int, outputs: int) -> "Halo | None":
        if len(geometry.axes) != 2 or depth > _MOST_CHANNELS or geometry.phases > 1 or geometry.taps == 1:
            return None
        if any(axis.dilation > 1 for axis in geometry.axes) or sizes.proves(geometry.outputs[0] == 1):
            return None
        options = [cls(unit, geometry, batch, depth, outputs, pixels) for pixels in (8, 4)]
        options = [k for k in options if k._run <= _LONGEST_RUN and 4 * k._height * k._pitch <= unit.shared]
        return next(
            (k for k in options if sizes.allows(k.items >= 2 * unit.processors)), options[-1] if options else None
        )

    @property
    def _vectors(self) -> int:
        """Of four outputs, that a thread has."""
        return 2 if self.outputs > 32 else 1

    @property
    def _deep(self) -> int:
        """Threads that share a pixel."""
        return power_above(ceil_div(self.outputs, 4 * self._vectors), 8)

    @property
    def _down(self) -> int:
        return self.threads // self._deep // _ACROSS

    @property
    def _run(self) -> int:
        row = self.geometry.axes[1]
        return round_up(((self.pixels - 1) * row.stride + row.taps) * self.depth, 4)

    @property
    def _step(self) -> int:
        """From one thread's run to the next."""
        return self.pixels * self.geometry.axes[1].stride * self.depth

    @property
    def _pitch(self) -> int:
        """An odd number of vectors spreads rows over the banks."""
        return ((_ACROSS - 1) * self._step + self._run) | 4

    @property
    def _height(self) -> int:
        column = self.geometry.axes[0]
        return (self._down - 1) * column.stride + column.taps

    @property
    def _grid(self) -> list[Size]:
        extents = (self._down, _ACROSS * self.pixels, 4 * self._vectors * self._deep)
        return [ceil_div(n, extent) for n, extent in zip((*self.geometry.outputs, self.outputs), extents, strict=True)]

    @property
    def items(self) -> Size:
        return self.batch * product(self._grid)

    @property
    def cycles(self) -> float:
        products = self.pixels * self._vectors * 4 * self.geometry.taps * self.depth
        return costs.LAUNCH_CYCLES + costs.FMA_SLACK * products * ceil_div(fixed(self.items), self.unit.processors)

    def emit(self, group: Workgroup, operands: Sequence[Place], output: Output) -> None:
        geometry, (column, row), memory = (
            self.geometry,
            self.geometry.axes,
            group.shared(self._height * self._pitch, _FLOAT32, 4 if self.unit.is_cuda else 1),
        )
        image, top, left, block = code.unravel(group.number, self._grid)
        top, left = top * self._down, left * _ACROSS * self.pixels
        self._stage(group, operands[0] + image * geometry.batch_pitch, memory, top, left)
        group.barrier()
        y, x, own = code.unravel(group.thread, [_ACROSS, self._deep])
        width, terms = round_up(self.outputs, 4), row.taps * self.depth
        channels = [((block * self._vectors + i) * self._deep + own) * 4 for i in range(self._vectors)]
        weights = [operands[1] + code.smaller(channel, width - 4) for channel in channels]
        span = 4 if self.unit.is_cuda else 1

        def add_row(tap: Index, sums: list[Vec]) -> list[Vec]:
            first = memory + ((y * column.stride + tap) * self._pitch + x * self._step)
            run = [
                vector.pick([i] * 4)
                for vector in ((first + at).load(span) for at in range(0, self._run, span))
                for i in range(span)
            ]
            for term in range(terms):
                factors = [(place + tap * terms * width + term * width).load(4) for place in weights]
                pairs = itertools.product(run[term :: row.stride * self.depth][: self.pixels], factors)
                sums = [total.add_product(*pair) for total, pair in zip(sums, pairs, strict=True)]
            return sums

        sums = code.fold(0, column.taps, [Vec.full(0, _FLOAT32, 4)] * (self.pixels * self._vectors), add_row)
        lanes, covered = common_lanes(4, self.outputs), 4 * self._vectors * self._deep
        for total, (i, channel) in zip(sums, itertools.product(range(self.pixels), channels), strict=True):
            pixel = geometry.pixel_at(image, [top + y, left + x * self.pixels + i])
            for first in range(0, 4, lanes):
                write = partial(output.write, total.pick(range(first, first + lanes)), pixel.number, channel + first)
                code.branch(geometry.exists(pixel) & fits(channel + first, self.outputs, covered), write)

    def _stage(self, group: Workgroup, image: Place, memory: Place, top: Index, left: Index) -> None:
        (column, row), count = self.geometry.axes, self._height * self._pitch
        places = [group.thread + first for first in range(0, count, self.threads)]
        values = []
        for place in places:
            y, x = code.unravel(place, [self._pitch])
            y, x = y + top * column.stride - column.before, x + (left * row.stride - row.before) * self.depth
            exists = code.within(y, column.size) & code.within(x, row.size * self.depth)
            values.append((image + (y * column.pitch + x)).load_if(exists, 1))
        for place, value in zip(places, values, strict=True):
            code.branch(fits(place, count, self.threads), partial((memory + place).store, convert(value, _FLOAT32)))

    def __str__(self) -> str:
        return f"tiles of {self._down}x{_ACROSS * self.pixels} pixels, {self.pixels}x{4 * self._vectors} in a thread"
