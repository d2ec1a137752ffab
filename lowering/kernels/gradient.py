"""Filter gradients in float32: sums over pixels of an input channel times a channel of the output's gradient.

This is Winograd's convolution transposed. The input is transformed as it is there, the gradient by the transposed
output matrix, and the products are summed over patches before the transposed filter matrix turns them into taps.
With patches of one pixel, the transforms just pack their operands and this is the direct sum.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from opkiln.lowering.kernels import code, toom_cook
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop, smaller
from opkiln.lowering.kernels.epilogue import Output
from opkiln.lowering.kernels.geometry import Place, coordinates
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.lowering.kernels.tile import Tile
from opkiln.lowering.kernels.tiling import Tiling, odd_pitch, transform_into
from opkiln.signature import Array

_FLOAT = 4
_ENOUGH_ITEMS = 16
_MOST_PATCHES = 128


@dataclass(frozen=True)
class Gradient(Kernel):
    """Operands: the image and the output's gradient. Gives [share of the patches, tap, input, output].

    An item is one phase's block of `height` inputs by `width` outputs, over one share. Its sums stay in scratch.
    """

    tile: Tile
    tiling: Tiling
    batch: int | None
    inputs: int
    outputs: int
    height: int
    width: int
    name = "gradient"
    fuses = False

    @cached_property
    def row_tiles(self) -> int:
        return ceil_div(self.height, self.tile.rows)

    @cached_property
    def panels(self) -> int:
        return ceil_div(self.width, self.tile.width)

    @cached_property
    def input_pitch(self) -> int:
        rows = self.row_tiles * self.tile.rows
        return odd_pitch(rows) if rows > 64 else code.round_up(self.height, self.tile.lanes)

    @cached_property
    def point_sums(self) -> int:
        return odd_pitch(self.panels * self.row_tiles * self.tile.rows * self.tile.width)

    @cached_property
    def chunk(self) -> int:
        """Patches that are transformed at a time; less than 1 if the sums alone fill the scratch."""
        room = (self.tile.unit.cache - (8 << 10)) // _FLOAT // self.tiling.points - self.point_sums - 96
        return min(
            _MOST_PATCHES, self.tiling.most_terms // 2, room // (self.input_pitch + self.panels * self.tile.width)
        )

    @cached_property
    def blocks(self) -> tuple[int, int, int]:
        return self.tiling.phases, ceil_div(self.inputs, self.height), ceil_div(self.outputs, self.width)

    @cached_property
    def shares(self) -> int:
        """Enough to keep the workers busy, and to keep each one's sum of chunks short."""
        chunks, shares = ceil_div(self.planned_batch * self.tiling.patches, self.chunk), 1
        while chunks > shares * min(256, self.tiling.most_terms // 2) or (
            math.prod(self.blocks) * shares < _ENOUGH_ITEMS and chunks >= 8 * shares
        ):
            shares *= 2
        return shares

    @cached_property
    def cycles(self) -> float:
        tiling, lanes = self.tiling, self.tile.lanes
        patches, vectors = self.planned_batch * tiling.patches, ceil_div(self.width, lanes)
        # The point at infinity sees only a phase's last tap, which some phases lack.
        used = math.prod(cut.points - (-cut.axis.taps % cut.phases) / cut.phases for cut in tiling.cuts)
        products = used * self.tile.cycles(self.height, self.width, patches + 4 * ceil_div(patches, self.chunk))
        gather = ceil_div(self.height, lanes) * (tiling.cycles(tiling.matrices("input")) + 2 * tiling.outputs)
        gather += vectors * (tiling.cycles(_transposed(tiling, "output")) + 2 * tiling.outputs)
        finish = self.shares * self.height * vectors * (tiling.cycles(_transposed(tiling, "filter")) + 20)
        return math.prod(self.blocks) * (products + patches * (gather + tiling.points + 20) + finish)

    def items(self, batch: Index) -> Index:
        return self.shares * math.prod(self.blocks)

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        body, patches = _Body(self, operands[0], operands[1], output.memory), batch * self.tiling.patches
        for item in loop(start, stop):
            share, phase, row, column = code.unravel(item, self.blocks)
            # The last blocks overlap those before them, and write the same values there.
            block = _Block(
                share,
                phase,
                smaller(row * self.height, self.inputs - self.height),
                smaller(column * self.width, self.outputs - self.width),
            )
            first, end = share * patches // self.shares, (share + 1) * patches // self.shares
            for chunk, count in code.blocks(first, end, self.chunk):
                for slot in loop(0, count):
                    body.gather(block, chunk + slot, slot)
                body.multiply(block, count, adds=code.less(first, chunk))
            body.finish(block, first, end)

    def __str__(self) -> str:
        form = self.tiling if self.tiling.points > 1 else "direct"
        return f"{form}, {self.tile.rows} x {self.tile.width} tile, {self.height} x {self.width} block c{self.chunk} s{self.shares}"


def _transposed(tiling: Tiling, role: str) -> list[Array]:
    return [matrix.T for matrix in tiling.matrices(role)]


@dataclass(frozen=True)
class _Block:
    share: Index
    phase: Index
    input: Index
    output: Index


class _Body:
    def __init__(self, plan: Gradient, image: Pointer, gradient: Pointer, result: Pointer) -> None:
        self.plan, self.image, self.gradient, self.result = plan, image, gradient, result
        points = plan.tiling.points
        self.zeros = code.filled_scratch(max(plan.height, plan.width), image)
        # [point, patch, input], [point, panel, patch, output] and [point, panel, input, output].
        self.input_points = odd_pitch(plan.chunk * plan.input_pitch + plan.tile.rows)
        self.gradient_points = odd_pitch(plan.panels * plan.chunk * plan.tile.width)
        self.inputs = code.scratch(points * self.input_points, image)
        self.gradients = code.scratch(points * self.gradient_points, image)
        self.sums = code.scratch(points * plan.point_sums, image)

    def output_vectors(self) -> Iterator[tuple[Index, int, Index, Index]]:
        """Loop over a block's outputs: each vector's first channel, its width, its panel and its place in that."""
        plan, tile = self.plan, self.plan.tile
        width = min(plan.width, tile.lanes)
        for start in loop(0, plan.width, tile.lanes):
            yield smaller(start, plan.width - width), width, start // tile.width, start % tile.width

    def gather(self, block: _Block, patch: Index, slot: Index) -> None:
        plan, tile, tiling = self.plan, self.plan.tile, self.plan.tiling
        pixels = tiling.inputs(self.image + block.input, self.zeros, patch, block.phase)
        for channel, width in code.cover(plan.height, tile.lanes):
            values = [(pixel + channel).load(width) for pixel in pixels]
            place = self.inputs + (slot * plan.input_pitch + channel)
            transform_into(tiling.matrices("input"), values, place, self.input_points)
        pixels = tiling.output_pixels(self.gradient + block.output, plan.outputs, self.zeros, patch)
        for channel, width, panel, lane in self.output_vectors():
            values = [(pixel + channel).load(width) for pixel in pixels]
            place = self.gradients + ((panel * plan.chunk + slot) * tile.width + lane)
            transform_into(_transposed(tiling, "output"), values, place, self.gradient_points)

    def multiply(self, block: _Block, patches: Index, adds: code.Condition) -> None:
        plan, tile, cuts = self.plan, self.plan.tile, self.plan.tiling.cuts
        shifts = coordinates(block.phase, [cut.phases for cut in cuts])
        for point in loop(0, plan.tiling.points):
            places = zip(cuts, shifts, coordinates(point, [cut.points for cut in cuts]), strict=True)
            # Infinity is the last point, and it feeds only the last tap.
            is_used = code.every(
                code.less(at // (cut.points - 1) * (cut.taps - 1) * cut.phases + shift, cut.axis.taps)
                for cut, shift, at in places
                if cut.axis.taps % cut.phases
            )

            def at_point(point: Index = point) -> None:
                for panel in loop(0, plan.panels):
                    weights = self.gradients + (point * self.gradient_points + panel * (plan.chunk * tile.width))
                    for row in loop(0, plan.height, tile.rows):
                        source = self.inputs + (point * self.input_points + row)
                        rows = [source + i for i in range(tile.rows)]
                        sums = tile.accumulate(tile.zeros(), rows, weights, patches, input_pitch=plan.input_pitch)
                        tile.deposit(sums, self.sums_at(point, panel, row), tile.width, adds)

            code.branch(is_used, at_point)

    def sums_at(self, point: Index, panel: Index, row: Index) -> Pointer:
        plan = self.plan
        return self.sums + (
            point * plan.point_sums + (panel * (plan.row_tiles * plan.tile.rows) + row) * plan.tile.width
        )

    def finish(self, block: _Block, first: Index, end: Index) -> None:
        for row in loop(0, self.plan.height):
            for channel, width, panel, lane in self.output_vectors():
                self.finish_vector(block, first, end, row, channel, width, self.sums_at(0, panel, row) + lane)

    def finish_vector(
        self, block: _Block, first: Index, end: Index, row: Index, channel: Index, width: int, sums: Pointer
    ) -> None:
        plan, tiling = self.plan, self.plan.tiling
        values = [(sums + point * plan.point_sums).load(width) for point in range(tiling.points)]
        results = toom_cook.transform(_transposed(tiling, "filter"), values)
        totals = [Vec.full(0, sums.dtype, width)]
        for index, result in enumerate(results):
            tap, exists = self.tap(block.phase, index)
            code.branch(exists, partial(self.place(block, tap, row, channel).store, result))
            totals = code.update_if(exists, totals, lambda: [totals[0] + result])  # noqa: B023 (called at once)
        if tiling.points > 1:
            redo = partial(self.redo_directly, block, first, end, row, channel, width)
            code.branch(totals[0].is_finite(), lambda: None, redo)

    def tap(self, phase: Index, index: Index) -> tuple[Index, code.Condition]:
        """The filter's tap that is a phase's `index`th, and whether there is one."""
        cuts = self.plan.tiling.cuts
        shifts, steps = coordinates(phase, [c.phases for c in cuts]), coordinates(index, [c.taps for c in cuts])
        at = [step * cut.phases + shift for cut, shift, step in zip(cuts, shifts, steps, strict=True)]
        exists = code.every(
            code.less(i, cut.axis.taps) for cut, i in zip(cuts, at, strict=True) if cut.axis.taps % cut.phases
        )
        return code.ravel([0, *at], [cut.axis.taps for cut in cuts]), exists

    def place(self, block: _Block, tap: Index, row: Index, channel: Index) -> Pointer:
        plan, at = self.plan, [block.share, tap, block.input + row, block.output + channel]
        return self.result + code.ravel(at, [plan.tiling.geometry.taps, plan.inputs, plan.outputs])

    def redo_directly(self, block: _Block, first: Index, end: Index, row: Index, channel: Index, width: int) -> None:
        """The transforms carry a NaN or an infinity to taps that never see it."""
        plan, tiling, geometry = self.plan, self.plan.tiling, self.plan.tiling.geometry
        image, gradient = self.image + (block.input + row), self.gradient + (block.output + channel)
        zero = [Vec.full(0, image.dtype, width)]

        def add_patch(tap: Place, patch: Index, total: list[Vec]) -> list[Vec]:
            index, start = tiling.locate(patch)

            def add_pixel(i: Index, sums: list[Vec]) -> list[Vec]:
                at = tiling.output_place(start, i)
                pixel = code.ravel([index, *at], geometry.outputs)
                corner = geometry.corner(pixel)
                x = (image + (corner.offset + tap.offset)).where(geometry.is_inside(corner, tap), self.zeros)
                product = lambda: [sums[0].add_product(x.repeat(width), (gradient + pixel * plan.outputs).load(width))]  # noqa: E731
                return code.update_if(code.every(map(code.less, at, geometry.outputs)), sums, product)

            return [total[0] + code.fold(0, tiling.outputs, zero, add_pixel)[0]]

        def redo(tap: Index) -> None:
            (total,) = code.fold(first, end, zero, partial(add_patch, geometry.tap(tap)))
            self.place(block, tap, row, channel).store(total)

        for index in loop(0, math.prod(cut.taps for cut in tiling.cuts)):
            tap, exists = self.tap(block.phase, index)
            code.branch(exists, partial(redo, tap))
