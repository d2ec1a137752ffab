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
from opkiln.lowering.kernels.kernel import HANDOVER_RATE, Kernel
from opkiln.lowering.kernels.tile import Tile
from opkiln.lowering.kernels.tiling import Tiling, odd_pitch, transform_into
from opkiln.signature import Array

_FLOAT = 4
_ENOUGH_ITEMS = 8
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
    # Whether each block transforms its own part of the gradient. If not, a third operand is `GradientTransform`'s.
    is_fused: bool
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
        room = (
            (self.tile.unit.cache - (8 << 10)) // _FLOAT // self.tiling.points - self.point_sums - 64 - 32 * self.panels
        )
        return min(
            _MOST_PATCHES,
            self.tiling.most_terms // 2,
            room // (self.input_pitch + self.panels * self.tile.width * self.is_fused),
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
        products = used * self.tile.cycles(self.height, self.width, patches + 2 * ceil_div(patches, self.chunk))
        gather = ceil_div(self.height, lanes) * (tiling.cycles(tiling.matrices("input")) + 3 * tiling.outputs + 4)
        gradients = vectors * (tiling.cycles(_transposed(tiling, "output")) + 3 * tiling.outputs + 4)
        if not self.is_fused:
            # Made once for all blocks of a column, but written to the shared cache and read back by each.
            gradients = (gradients + vectors * tiling.points * 2 * code.LINE / HANDOVER_RATE) / math.prod(
                self.blocks[:2]
            ) + 0.5 * vectors * used
        gather += gradients
        finish = self.shares * self.height * vectors * (tiling.cycles(_transposed(tiling, "filter")) + 20)
        finish *= 1 + (self.shares > 1)
        return math.prod(self.blocks) * (products + patches * (gather + tiling.points + 20) + finish)

    def items(self, batch: Index) -> Index:
        return self.shares * math.prod(self.blocks)

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        body, patches = _Body(self, operands, output.memory), batch * self.tiling.patches
        for item in loop(start, stop):
            share, phase, row, column = code.unravel(item, self.blocks)
            # The last blocks overlap those before them, and write the same values there.
            block = _Block(
                share, phase, smaller(row * self.height, self.inputs - self.height), column, self.first_output(column)
            )
            first, end = share * patches // self.shares, (share + 1) * patches // self.shares
            for chunk, count in code.blocks(first, end, self.chunk):
                for slot in loop(0, count):
                    body.gather(block, chunk + slot, slot)
                body.multiply(block, chunk, count, adds=code.less(first, chunk))
            body.finish(block, first, end)

    def first_output(self, column: Index) -> Index:
        return smaller(column * self.width, self.outputs - self.width)

    def output_vectors(self) -> Iterator[tuple[Index, int, Index, Index]]:
        """Loop over a block's outputs: each vector's first channel, its width, its panel and its place in that."""
        width = min(self.width, self.tile.lanes)
        for start in loop(0, self.width, self.tile.lanes):
            yield smaller(start, self.width - width), width, start // self.tile.width, start % self.tile.width

    @cached_property
    def panel_pitch(self) -> int:
        """Transformed gradients are [point, panel, patch, output], for a chunk or for each column of blocks."""
        return odd_pitch((self.chunk if self.is_fused else self.planned_batch * self.tiling.patches) * self.tile.width)

    @cached_property
    def column_pitch(self) -> int:
        return self.tiling.points * self.panels * self.panel_pitch

    def transform_gradient(self, gradient: Pointer, zeros: Pointer, patch: Index, place: Pointer) -> None:
        pixels = self.tiling.output_pixels(gradient, self.outputs, zeros, patch)
        for channel, width, panel, lane in self.output_vectors():
            values = [(pixel + channel).load(width) for pixel in pixels]
            start = place + (panel * self.panel_pitch + lane)
            transform_into(_transposed(self.tiling, "output"), values, start, self.panels * self.panel_pitch)

    def __str__(self) -> str:
        form = self.tiling if self.tiling.points > 1 else "direct"
        return f"{form}, {self.tile.rows} x {self.tile.width} tile, {self.height} x {self.width} block {'fused' if self.is_fused else 'split'} c{self.chunk} s{self.shares}"


@dataclass(frozen=True)
class GradientTransform(Kernel):
    """Transforms all of the output's gradient, for a `Gradient` whose blocks would each repeat that."""

    user: Gradient
    batch: int | None
    name = "gradient_transform"
    fuses = False

    @property
    def cycles(self) -> float:
        return self.user.blocks[2] * self.user.column_pitch / 2

    def items(self, batch: Index) -> Index:
        return batch * self.user.tiling.patches

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        plan, zeros = self.user, code.filled_scratch(self.user.width, operands[0])
        for patch in loop(start, stop):
            for column in loop(0, plan.blocks[2]):
                place = output.memory + (column * plan.column_pitch + patch * plan.tile.width)
                plan.transform_gradient(operands[0] + plan.first_output(column), zeros, patch, place)


def _transposed(tiling: Tiling, role: str) -> list[Array]:
    return [matrix.T for matrix in tiling.matrices(role)]


@dataclass(frozen=True)
class _Block:
    share: Index
    phase: Index
    input: Index
    column: Index
    output: Index


class _Body:
    def __init__(self, plan: Gradient, operands: Sequence[Pointer], result: Pointer) -> None:
        self.plan, self.image, self.gradient, self.result = plan, operands[0], operands[1], result
        self.zeros = code.filled_scratch(max(plan.height, plan.width), result)
        # Transformed inputs are [point, patch, input], and sums [point, panel, input, output].
        self.input_points = odd_pitch(plan.chunk * plan.input_pitch + plan.tile.rows)
        self.inputs = code.scratch(plan.tiling.points * self.input_points, result)
        self.sums = code.scratch(plan.tiling.points * plan.point_sums, result)
        self.gradients = code.scratch(plan.column_pitch, result) if plan.is_fused else operands[2]

    def gather(self, block: _Block, patch: Index, slot: Index) -> None:
        plan, tile, tiling = self.plan, self.plan.tile, self.plan.tiling
        pixels = tiling.inputs(self.image + block.input, self.zeros, patch, block.phase)
        for channel, width in code.cover(plan.height, tile.lanes):
            values = [(pixel + channel).load(width) for pixel in pixels]
            place = self.inputs + (slot * plan.input_pitch + channel)
            transform_into(tiling.matrices("input"), values, place, self.input_points)
        if plan.is_fused:
            plan.transform_gradient(self.gradient + block.output, self.zeros, patch, self.gradients + slot * tile.width)

    def multiply(self, block: _Block, first: Index, patches: Index, adds: code.Condition) -> None:
        plan, tile, cuts = self.plan, self.plan.tile, self.plan.tiling.cuts
        gradients = self.gradients + (0 if plan.is_fused else block.column * plan.column_pitch + first * tile.width)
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
                    weights = gradients + (point * plan.panels + panel) * plan.panel_pitch
                    for slot in loop(0, plan.row_tiles):
                        self.fetch(
                            block, first + patches, code.ravel([point, panel, slot], [plan.panels, plan.row_tiles])
                        )
                        source = self.inputs + (point * self.input_points + slot * tile.rows)
                        rows, place = (
                            [source + i for i in range(tile.rows)],
                            self.sums_at(point, panel, slot * tile.rows),
                        )
                        beside = (
                            []
                            if plan.is_fused
                            else [tile.fetching(weights + plan.panel_pitch, patches, slot, plan.row_tiles)]
                        )
                        sums = tile.accumulate(tile.zeros(), rows, weights, patches, beside, plan.input_pitch)
                        tile.deposit(sums, place, tile.width, adds)

            code.branch(is_used, at_point)

    def fetch(self, block: _Block, first: Index, turn: Index) -> None:
        """Some of what the next chunk reads. A run that is not aligned reaches into one more line."""
        plan, tiling, extra = self.plan, self.plan.tiling, code.LINE // _FLOAT - 1
        if __import__("os").environ.get("FI", "1") == "0":
            return
        for image, outputs in tiling.share_of_rows(
            first, plan.chunk, turn, tiling.points * plan.panels * plan.row_tiles
        ):
            for at in outputs:
                (self.image + (block.input + tiling.newest_input(image, at, block.phase))).prefetch_run(
                    plan.height + extra
                )
                if plan.is_fused:
                    pixel = code.ravel([image, *at], tiling.geometry.outputs)
                    (self.gradient + (block.output + pixel * plan.outputs)).prefetch_run(plan.width + extra)

    def sums_at(self, point: Index, panel: Index, row: Index) -> Pointer:
        plan = self.plan
        return self.sums + (
            point * plan.point_sums + (panel * (plan.row_tiles * plan.tile.rows) + row) * plan.tile.width
        )

    def finish(self, block: _Block, first: Index, end: Index) -> None:
        for row in loop(0, self.plan.height):
            for channel, width, panel, lane in self.plan.output_vectors():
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
