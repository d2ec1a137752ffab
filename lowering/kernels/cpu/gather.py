"""Picking slices along an axis by a table, or blending several, as embeddings and uneven resizes do."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output


@dataclass(frozen=True)
class Gather(CpuKernel):
    """Operands: [outer, size, pixel, channel], and `count` indices below `size`. An item is a slice.

    To blend, there are `terms` indices for each slice, and a third operand has their weights. `size` reads as zero.
    """

    lanes: int
    outer: Size
    size: Size
    count: Size
    pixels: Size
    channels: Size
    terms: int = 0
    name = "gather"

    @property
    def cycles(self) -> float:
        pixel = (2 + 4 * ceil_div(fixed(self.channels), self.lanes)) * max(1, self.terms / 2)
        return fixed(self.items * self.pixels) * pixel

    @property
    def items(self) -> Size:
        return self.outer * self.count

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        run = self.pixels if output.epilogue.is_flat else 1
        for outer, first, end in code.rows(start, stop, self.count):
            for index in loop(first, end):
                for pixel in loop(0, 1 if output.epilogue.is_flat else self.pixels):
                    place = code.ravel([outer, index, pixel], [self.count, self.pixels])
                    for channel, lanes in code.cover(run * self.channels, self.lanes):
                        source = operands[0] + (
                            code.ravel([outer, 0, pixel], [self.size, self.pixels]) * self.channels + channel
                        )
                        output.write(self._read(source, operands[1:], index, lanes), place, channel)

    def _read(self, source: Pointer, tables: Sequence[Pointer], index: Index, lanes: int) -> Vec:
        pitch, whole = self.pixels * self.channels, 1 << (lanes - 1).bit_length()
        if not self.terms:
            return (source + (tables[0] + index).load_index() * pitch).load(lanes)

        def add(term: Index, total: list[Vec]) -> list[Vec]:
            at, weight = (tables[0] + term).load_index(), (tables[1] + term).repeat(whole)
            x, is_pixel = source + at * pitch, code.less(at, self.size)
            (value,) = code.update_if(is_pixel, zeros, lambda: [x.load(lanes).widened(whole)])
            return [total[0].add_product(value, weight)]

        zeros = [Vec.full(0, source.dtype, whole)]
        return code.fold(0, self.terms, zeros, lambda i, total: add(index * self.terms + i, total))[0].pick(
            range(lanes)
        )
