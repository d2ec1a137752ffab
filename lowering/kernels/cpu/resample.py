"""Bilinear resizing and mirror padding, alone or with the convolution that follows them.

Resizing mixes pixels and a filter's tap mixes channels, so the two commute. To enlarge and convolve, each row of
the small image is multiplied by all the taps, and those products are blended and added: first along the row, and
then between rows. The large image never exists.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop, smaller
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.tile import Tile
from opkiln.lowering.kernels.cpu.units import VectorUnit
from opkiln.lowering.kernels.elementwise import ANY_DTYPE, convert
from opkiln.signature import DType


@dataclass(frozen=True)
class Resample(CpuKernel):
    """Operands: the image, the `Samples` of the rows and of the columns, and then any from `pack`.

    An item is one output row of one strip of columns, for one slab of channels.
    """

    unit: VectorUnit
    tile: Tile | None  # None without a convolution.
    batch: Size
    image: tuple[Size, Size, int]
    result: tuple[Size, Size, int]
    taps: tuple[int, int]
    dtype: DType
    blends: bool
    slab: int  # Channels.
    strip: int  # Output columns.
    strip_span: int  # The most source columns that a strip reads.
    ring: int  # The most source rows that an output row reads.
    name = "resample"

    @cached_property
    def pixel_pitch(self) -> int:
        """Products are kept as [source column, tap column, tap row, channel], and then a column of zeros."""
        return code.round_up(math.prod(self.taps) * self.slab, self.tile.width) if self.tile else self.image[2]

    @cached_property
    def product_columns(self) -> int:
        return code.round_up(self.strip_span, self.tile.rows) if self.tile else 0

    @cached_property
    def row_pitch(self) -> int:
        """A ring holds blended rows as [output column, tap row, channel], and then a row of zeros."""
        return self.strip * self.taps[0] * self.slab

    @property
    def scratch_bytes(self) -> int:
        products = (self.product_columns + 1) * self.pixel_pitch if self.tile else 0
        return (products + (self.ring + 1) * self.row_pitch) * self.dtype.itemsize + 16 * self.strip * self.taps[1]

    @cached_property
    def lines(self) -> tuple[Size, int]:
        return ceil_div(self.result[1], self.strip), ceil_div(self.result[2], self.slab)

    @property
    def product_cycles(self) -> float:
        """For one source row of a strip."""
        return self.tile.cycles(self.strip_span, self.pixel_pitch, self.image[2] + 4) if self.tile else 0

    @property
    def cycles(self) -> float:
        vectors = self.strip * self.taps[0] * ceil_div(self.slab, self.unit.lanes(self.dtype))
        source_row = vectors * self.taps[1] * 2.5 + self.strip * self.taps[1] * 2 + self.product_cycles
        output_row = vectors * 2.5 + self.strip * (2 + 4 * (self.slab < self.result[2]))
        height = fixed(self.result[0])
        source_rows = min(fixed(self.image[0]), self.ring * height)
        return fixed(self.batch * product(self.lines)) * (source_rows * source_row + height * output_row)

    def pack(self, weights: Tensor) -> list[Tensor]:
        assert self.tile
        return [self.tile.pack(self.by_slabs(weights))]

    def by_slabs(self, weights: Tensor) -> Tensor:
        """From [tap row, tap column, input, output]. The last slab overlaps the one before it."""
        outputs, slabs = self.result[2], self.lines[1]
        if outputs % self.slab:
            parts = (range((slabs - 1) * self.slab), range(outputs - self.slab, outputs))
            weights = hlo.concatenate([hlo.slice(weights, {3: part}) for part in parts], 3)
        moved = hlo.transpose(hlo.reshape(weights, (*self.taps, self.image[2], slabs, self.slab)), (3, 2, 1, 0, 4))
        return hlo.reshape(moved, (slabs, 1, self.image[2], math.prod(self.taps) * self.slab))

    @property
    def grain(self) -> Size:
        """A range starts by filling the ring."""
        return sizes.smaller(self.result[0], 16 * (self.ring - 1) * ceil_div(self.result[0], self.image[0]) + 1)

    @property
    def items(self) -> Size:
        return self.batch * product(self.lines) * self.result[0]

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        body = self.body(operands, output)
        for index, first, end in code.rows(start, stop, self.result[0]):
            line = _Line(self, *code.unravel(index, self.lines))
            body.begin(line)
            for row in loop(first, end):
                # The rows that the last output row read are still in the ring.
                low, high = body.source_rows(row)
                had_low, had_high = body.source_rows(code.larger(row - 1, 0))
                for source in loop(low, high):
                    is_there = code.less(first, row) & code.within(source - had_low, had_high - had_low)
                    code.branch(is_there, lambda: None, partial(body.blend_columns, line, source))
                body.blend_rows(line, row)

    def body(self, operands: Sequence[Pointer], output: Output) -> "ResampleBody":
        return ResampleBody(self, operands, output)

    def __str__(self) -> str:
        return (f"{self.tile}, " if self.tile else "") + f"strips of {self.strip} x {self.slab}"


class _Line:
    """One strip of one slab of one image."""

    def __init__(self, plan: Resample, image: Index, strip: Index, slab: Index) -> None:
        self.image, self.strip, self.slab = image, strip, slab
        self.channel = smaller(slab * plan.slab, plan.result[2] - plan.slab)
        self.first = strip * plan.strip
        self.columns = code.part(plan.result[1], self.first, plan.strip)


class ResampleBody:
    def __init__(self, plan: Resample, operands: Sequence[Pointer], output: Output) -> None:
        self.plan, self.output = plan, output
        self.image, self.rows, self.columns, self.weights = operands[0], operands[1:4], operands[4:7], operands[7:]
        # For the strip in hand: where each tap of each column finds its two sources, and the range of those.
        self.places = output.scratch.take(2 * plan.strip * plan.taps[1], code.INT64)
        self.start: Index = 0
        self.count: Index = 0
        self.ring = self.products = output.scratch.take((plan.ring + 1) * plan.row_pitch, self.image.dtype)
        if plan.tile:
            self.products = output.scratch.take((plan.product_columns + 1) * plan.pixel_pitch, self.image.dtype)
            lanes = plan.unit.lanes(plan.dtype)
            code.fill(self.ring + plan.ring * plan.row_pitch, plan.row_pitch, 0, lanes)
            code.fill(self.products + plan.product_columns * plan.pixel_pitch, plan.pixel_pitch, 0, lanes)

    def begin(self, line: _Line) -> None:
        plan, taps = self.plan, self.plan.taps[1]
        first = line.first * taps
        self.start, end = _source_range(self.columns, first, line.columns * taps)
        self.count = end - self.start
        for i in loop(0, line.columns * taps):
            for side in (0, 1):
                at = _pixel(self.columns[side] + (first + i))
                place = code.choose(code.less(at, 0), plan.product_columns, at - self.start)
                (self.places + (2 * i + side)).store_index(place * plan.pixel_pitch)

    def source_rows(self, row: Index) -> tuple[Index, Index]:
        return _source_range(self.rows, row * self.plan.taps[0], self.plan.taps[0])

    def blend(self, pairs: Sequence[tuple[Pointer, Pointer, Pointer]], offset: Index, width: int) -> Vec:
        """The sum over taps, each with its two sources and the place of its share."""
        parts = []
        for low, high, share in pairs:
            # TensorFlow's own formula, so that infinities end as they do there.
            a = (low + offset).load(width)
            parts.append(a.add_product((high + offset).load(width) - a, share.repeat(width)) if self.plan.blends else a)
        return code.total(parts)

    def blend_columns(self, line: _Line, source: Index) -> None:
        plan, (height, width, channels) = self.plan, self.plan.image
        start, row = self.start, self.image + (line.image * height + source) * (width * channels)
        if plan.tile:
            self.multiply(plan.tile, row, start, self.count, line.slab)
        products = self.products if plan.tile else row + (start * channels + line.channel)
        taps, size = plan.taps[1], plan.taps[0] * plan.slab
        ring = self.ring + source % plan.ring * plan.row_pitch
        for column in loop(0, line.columns):
            entry, shares = self.places + column * (2 * taps), self.columns[2] + (line.first + column) * taps
            pairs = [
                (
                    products + i * size + (entry + 2 * i).load_index(),
                    products + i * size + (entry + (2 * i + 1)).load_index(),
                    shares + i,
                )
                for i in range(taps)
            ]
            for offset, lanes in code.cover(size, self._span(size)):
                (ring + (column * size + offset)).store(self.blend(pairs, offset, lanes))

    def multiply(self, tile: Tile, row: Pointer, start: Index, count: Index, slab: Index) -> None:
        plan, (_, width, channels) = self.plan, self.plan.image
        weights = self.weights[0] + slab * (channels * plan.pixel_pitch)
        for panel in loop(0, plan.pixel_pitch, tile.width):
            for first in loop(0, count, tile.rows):
                pixels = [row + smaller(start + first + i, width - 1) * channels for i in range(tile.rows)]
                place = self.products + (first * plan.pixel_pitch + panel)
                sums = tile.accumulate(tile.zeros(), pixels, weights + panel * channels, channels)
                tile.keep(sums, place, plan.pixel_pitch)

    def blend_rows(self, line: _Line, row: Index) -> None:
        plan, taps = self.plan, self.plan.taps[0]

        def slot(side: int, tap: int) -> Pointer:
            at = _pixel(self.rows[side] + (row * taps + tap))
            return self.ring + (
                code.choose(code.less(at, 0), plan.ring, at % plan.ring) * plan.row_pitch + tap * plan.slab
            )

        pairs = [(slot(0, tap), slot(1, tap), self.rows[2] + (row * taps + tap)) for tap in range(taps)]
        first = code.ravel([line.image, row, line.first], plan.result[:2])
        for column in loop(0, line.columns):
            for offset, lanes in code.cover(plan.slab, self._span(plan.slab)):
                blended = self.blend(pairs, column * (taps * plan.slab) + offset, lanes)
                self.output.write(blended, first + column, line.channel + offset)

    def _span(self, count: int) -> int:
        """Elements to take at a time: a few registers, in even parts."""
        lanes = self.plan.unit.lanes(self.plan.dtype)
        return code.round_up(code.even_part(count, 4 * lanes), lanes)


def _pixel(entry: Pointer) -> Index:
    return convert(entry.load(1), code.INT64).first()


def _source_range(tables: Sequence[Pointer], first: Index, count: Index) -> tuple[Index, Index]:
    """The first pixel that so many entries read, and one past the last. Both are 0 if they read only padding."""
    unsigned = np.dtype(np.uint32)

    def step(i: Index, state: list[Vec]) -> list[Vec]:
        # Without its sign, the -1 of padding is never the least.
        low, high = (tables[0] + (first + i)).load(1).bitcast(unsigned), (tables[1] + (first + i)).load(1)
        return [ANY_DTYPE["minimum"](state[0], low), ANY_DTYPE["maximum"](state[1], high)]

    extremes = code.fold(0, count, [Vec.full(2**31 - 1, unsigned, 1), Vec.full(-1, tables[1].dtype, 1)], step)
    low, high = (convert(x, code.INT64).first() for x in extremes)
    return smaller(low, high + 1), high + 1
