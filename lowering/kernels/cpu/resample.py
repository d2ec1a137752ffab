"""Bilinear resizing and mirror padding, alone or with the convolution that follows them.

Resizing mixes pixels and a filter's tap mixes channels, so the two commute. To enlarge and convolve, each row of
the small image is multiplied by all the taps, and those products are blended and added: first along the row, and
then between rows. The large image never exists.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from opkiln.dialects.stablehlo import hlo, indexing, resizing, sizes
from opkiln.dialects.stablehlo.resizing import Samples
from opkiln.dialects.stablehlo.sizes import Size, fixed, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.resampling import source_ranges
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop, smaller
from opkiln.lowering.kernels.cpu.tile import Tile
from opkiln.lowering.kernels.cpu.units import VectorUnit
from opkiln.lowering.kernels.epilogue import Output
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.signature import DType


@dataclass(frozen=True)
class Resample(Kernel):
    """Operands: the image, then those from `tables`, then any from `pack`.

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
        return (products + (self.ring + 1) * self.row_pitch) * self.dtype.itemsize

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

    def tables(self, rows: Samples, columns: Samples) -> list[Tensor]:
        """By output row, by output column and by strip: where things are. Then the shares of rows and columns."""

        def offsets(at: Tensor, place: Tensor, zeros: int, pitch: int) -> Tensor:
            return hlo.select(hlo.compare(at, "LT", 0), zeros, hlo.convert(place, code.INT64)) * pitch

        slots = [offsets(at, hlo.binary("remainder", at, self.ring), self.ring, self.row_pitch) for at in rows[:2]]
        first, end = source_ranges(columns, self.strip)
        starts = hlo.minimum(first, resizing.scalar(self.image[1] - 1))
        own = hlo.take(starts, hlo.binary("divide", indexing.expand(resizing.places(self.result[1]), 1), self.strip), 0)
        places = [offsets(at, at - own, self.product_columns, self.pixel_pitch) for at in columns[:2]]
        by_row = [*slots, *(hlo.convert(indexing.expand(x, 1), code.INT64) for x in source_ranges(rows, 1))]
        by_strip = hlo.convert(indexing.stack([starts, end - starts], 1), code.INT64)
        shares = [hlo.convert(samples.share, self.dtype) for samples in (rows, columns)]
        return [hlo.concatenate(by_row, 1), hlo.concatenate(places, 1), by_strip, *shares]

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
        self.image, self.rows, self.columns, self.strips, self.row_shares, self.column_shares, *self.weights = operands
        self.ring = self.products = output.scratch.take((plan.ring + 1) * plan.row_pitch, self.image.dtype)
        if plan.tile:
            self.products = output.scratch.take((plan.product_columns + 1) * plan.pixel_pitch, self.image.dtype)
            lanes = plan.unit.lanes(plan.dtype)
            code.fill(self.ring + plan.ring * plan.row_pitch, plan.row_pitch, 0, lanes)
            code.fill(self.products + plan.product_columns * plan.pixel_pitch, plan.pixel_pitch, 0, lanes)

    def source_rows(self, row: Index) -> tuple[Index, Index]:
        taps = self.plan.taps[0]
        entry = self.rows + (row * (2 * taps + 2) + 2 * taps)
        return entry.load_index(), (entry + 1).load_index()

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
        start = (self.strips + 2 * line.strip).load_index()
        row = self.image + (line.image * height + source) * (width * channels)
        if plan.tile:
            # With an open width, the span is only a bound.
            count = (
                plan.product_columns if isinstance(width, int) else (self.strips + (2 * line.strip + 1)).load_index()
            )
            self.multiply(plan.tile, row, start, code.larger(count, 0), line.slab)
        products = self.products if plan.tile else row + (start * channels + line.channel)
        taps, size = plan.taps[1], plan.taps[0] * plan.slab
        ring = self.ring + source % plan.ring * plan.row_pitch
        for column in loop(0, line.columns):
            entry, shares = (
                self.columns + (line.first + column) * (2 * taps),
                self.column_shares + (line.first + column) * taps,
            )
            pairs = [
                (
                    products + i * size + (entry + i).load_index(),
                    products + i * size + (entry + taps + i).load_index(),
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
        entry, shares = self.rows + row * (2 * taps + 2), self.row_shares + row * taps
        rings = [self.ring + i * plan.slab for i in range(taps)]
        pairs = [
            (ring + (entry + i).load_index(), ring + (entry + taps + i).load_index(), shares + i)
            for i, ring in enumerate(rings)
        ]
        first = code.ravel([line.image, row, line.first], plan.result[:2])
        for column in loop(0, line.columns):
            for offset, lanes in code.cover(plan.slab, self._span(plan.slab)):
                blended = self.blend(pairs, column * (taps * plan.slab) + offset, lanes)
                self.output.write(blended, first + column, line.channel + offset)

    def _span(self, count: int) -> int:
        """Elements to take at a time: a few registers, in even parts."""
        lanes = self.plan.unit.lanes(self.plan.dtype)
        return code.round_up(code.even_part(count, 4 * lanes), lanes)
