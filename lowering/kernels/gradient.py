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
from opkiln.lowering.kernels.geometry import Place
from opkiln.lowering.kernels.kernel import HANDOVER_RATE, Kernel
from opkiln.lowering.kernels.tile import Fetch, Tile
from opkiln.lowering.kernels.tiling import Tiling, odd_pitch, transform_into
from opkiln.lowering.kernels.units import FLOAT32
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
    groups: int
    inputs: int  # In one group.
    outputs: int  # In all of them.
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
        point = (self.tile.unit.cache - (8 << 10)) // _FLOAT // self.tiling.points
        room = point - self.point_sums - 32 * (2 + self.panels)  # Less what `odd_pitch` may add.
        patch = self.input_pitch + self.panels * self.tile.width * self.is_fused
        return min(_MOST_PATCHES, self.tiling.most_terms // 2, room // patch)

    @cached_property
    def group_columns(self) -> int:
        return ceil_div(self.outputs // self.groups, self.width)

    @cached_property
    def blocks(self) -> tuple[int, int, int]:
        return self.tiling.phases, ceil_div(self.inputs, self.height), self.groups * self.group_columns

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
        steps = patches + 2 * ceil_div(patches, self.chunk)
        products = tiling.used_points * self.tile.cycles(self.height, self.panels * self.tile.width, steps)
        waiting = 3 * tiling.outputs + 4
        inputs = ceil_div(self.height, lanes) * (tiling.cycles(tiling.matrices("input")) + waiting)
        gradients = vectors * (tiling.cycles(_transposed(tiling, "output")) + waiting)
        if not self.is_fused:
            # Made once for all blocks of a column, but handed over through memory and fetched by each.
            once = gradients + vectors * tiling.points * 2 * code.LINE / (HANDOVER_RATE * self.tile.unit.beats)
            gradients = once / math.prod(self.blocks[:2]) + 0.5 * vectors * tiling.used_points
        finish = self.shares * self.height * vectors * (tiling.cycles(_transposed(tiling, "filter")) + 20)
        block = products + patches * (inputs + gradients + 2 * tiling.points + 20) + finish * (1 + (self.shares > 1))
        items = self.shares * math.prod(self.blocks)
        return math.prod(self.blocks) * block * (1 + items % 2 / items)

    def items(self, batch: Index) -> Index:
        return self.shares * math.prod(self.blocks)

    def emit(self, start: Index, stop: Index, batch: Index, operands: Sequence[Pointer], output: Output) -> None:
        body, patches = _Body(self, operands, output), batch * self.tiling.patches
        for item in loop(start, stop):
            share, phase, row, column = code.unravel(item, self.blocks)
            # The last blocks overlap those before them, and write the same values there.
            top = smaller(row * self.height, self.inputs - self.height)
            channel = column // self.group_columns * self.inputs + top
            block = _Block(share, phase, top, channel, column, self.first_output(column))
            first, end = share * patches // self.shares, (share + 1) * patches // self.shares
            for chunk, count in code.blocks(first, end, self.chunk):
                for slot in loop(0, count):
                    body.gather(block, chunk + slot, slot)
                body.multiply(block, chunk, count, adds=code.less(first, chunk))
            body.finish(block, first, end)

    def first_output(self, column: Index) -> Index:
        (group, index), outputs = code.unravel(column, [self.group_columns]), self.outputs // self.groups
        return group * outputs + smaller(index * self.width, outputs - self.width)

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
        passes = "one pass" if self.is_fused else "two passes"
        return f"{form}, {self.tile}, {self.height} x {self.width} block, {passes}"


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
        plan, zeros = self.user, output.scratch.filled(self.user.width, operands[0].dtype)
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
    input: Index  # Within its group.
    channel: Index  # The same in the image.
    column: Index
    output: Index


class _Body:
    def __init__(self, plan: Gradient, operands: Sequence[Pointer], output: Output) -> None:
        self.plan, self.image, self.gradient, self.result = plan, operands[0], operands[1], output.memory
        self.zeros = output.scratch.filled(max(plan.height, plan.width), FLOAT32)
        # Transformed inputs are [point, patch, input], and sums [point, panel, input, output].
        self.input_points = odd_pitch(plan.chunk * plan.input_pitch + plan.tile.rows)
        self.inputs = output.scratch.take(plan.tiling.points * self.input_points, FLOAT32)
        self.sums = output.scratch.take(plan.tiling.points * plan.point_sums, FLOAT32)
        self.gradients = output.scratch.take(plan.column_pitch, FLOAT32) if plan.is_fused else operands[2]

    def gather(self, block: _Block, patch: Index, slot: Index) -> None:
        plan, tile, tiling = self.plan, self.plan.tile, self.plan.tiling
        pixels = tiling.inputs(self.image + block.channel, self.zeros, patch, block.phase)
        for channel, width in code.cover(plan.height, tile.lanes):
            values = [(pixel + channel).load(width) for pixel in pixels]
            place = self.inputs + (slot * plan.input_pitch + channel)
            transform_into(tiling.matrices("input"), values, place, self.input_points)
        if plan.is_fused:
            plan.transform_gradient(self.gradient + block.output, self.zeros, patch, self.gradients + slot * tile.width)

    def multiply(self, block: _Block, first: Index, patches: Index, adds: code.Condition) -> None:
        plan, tile = self.plan, self.plan.tile
        gradients = self.gradients + (0 if plan.is_fused else block.column * plan.column_pitch + first * tile.width)

        def at_point(point: Index) -> None:
            for panel in loop(0, plan.panels):
                weights = gradients + (point * plan.panels + panel) * plan.panel_pitch
                for slot in loop(0, plan.row_tiles):
                    source = self.inputs + (point * self.input_points + slot * tile.rows)
                    fetches = self.fetch_sources(block, first + patches, panel * plan.row_tiles + slot)
                    if not plan.is_fused:
                        fetches.append(tile.fetching(weights + plan.panel_pitch, patches, slot, plan.row_tiles))
                    rows = [source + i for i in range(tile.rows)]
                    sums = tile.accumulate(tile.zeros(), rows, weights, patches, fetches, plan.input_pitch)
                    tile.keep(sums, self.sums_at(point, panel, slot * tile.rows), tile.width, adds)

        for point in loop(0, plan.tiling.points):
            code.branch(plan.tiling.is_used(block.phase, point), partial(at_point, point))

    def fetch_sources(self, block: _Block, patch: Index, turn: Index) -> list[Fetch]:
        """Where patches are pixels, each turn fetches one line of every pixel from `patch` on."""
        plan, geometry, line = self.plan, self.plan.tiling.geometry, code.LINE // _FLOAT
        if plan.tiling.points > 1:
            return []
        pitch, input_lines = geometry.axes[-1].pitch * geometry.axes[-1].stride, ceil_div(plan.height, line)
        at = geometry.corner(geometry.pixel(patch)).offset + geometry.tap(block.phase).offset + block.channel
        turn %= input_lines + ceil_div(plan.width, line) * plan.is_fused
        is_input = code.less(turn, input_lines)
        gradient = self.gradient + (patch * plan.outputs + block.output + (turn - input_lines) * line)
        return [
            Fetch(
                (self.image + (at + turn * line)).where(is_input, gradient), code.choose(is_input, pitch, plan.outputs)
            )
        ]

    def sums_at(self, point: Index, panel: Index, row: Index) -> Pointer:
        plan, tile = self.plan, self.plan.tile
        return self.sums + (point * plan.point_sums + (panel * (plan.row_tiles * tile.rows) + row) * tile.width)

    def finish(self, block: _Block, first: Index, end: Index) -> None:
        for row in loop(0, self.plan.height):
            for channel, width, panel, lane in self.plan.output_vectors():
                self.finish_vector(block, first, end, row, channel, width, self.sums_at(0, panel, row) + lane)

    def finish_vector(
        self, block: _Block, first: Index, end: Index, row: Index, channel: Index, width: int, sums: Pointer
    ) -> None:
        plan, tiling = self.plan, self.plan.tiling
        values = [(sums + point * plan.point_sums).load(width) for point in range(tiling.points)]
        results, checked = toom_cook.transform(_transposed(tiling, "filter"), values), []
        for index, result in enumerate(results):
            tap, exists = tiling.tap(block.phase, index)
            code.branch(exists, partial(self.place(block, tap, row, channel).store, result))
            checked += code.update_if(exists, [result.like(0)], partial(list, [result]))
        if tiling.points > 1:
            redo = partial(self.redo_directly, block, first, end, row, channel, width)
            code.branch(code.total(checked).is_finite(), lambda: None, redo)

    def place(self, block: _Block, tap: Index, row: Index, channel: Index) -> Pointer:
        plan, at = self.plan, [block.share, tap, block.input + row, block.output + channel]
        return self.result + code.ravel(at, [plan.tiling.geometry.taps, plan.inputs, plan.outputs])

    def redo_directly(self, block: _Block, first: Index, end: Index, row: Index, channel: Index, width: int) -> None:
        """The transforms carry a NaN or an infinity to taps that never see it."""
        plan, tiling, geometry = self.plan, self.plan.tiling, self.plan.tiling.geometry
        image, gradient = self.image + (block.channel + row), self.gradient + (block.output + channel)
        zero = [Vec.full(0, image.dtype, width)]

        def add_patch(tap: Place, patch: Index, total: list[Vec]) -> list[Vec]:
            start = tiling.locate(patch)

            def add_pixel(i: Index, sums: list[Vec]) -> list[Vec]:
                pixel = tiling.output(start, i)
                corner, dy = geometry.corner(pixel), gradient + pixel.number * plan.outputs
                x = (image + (corner.offset + tap.offset)).where(geometry.is_inside(corner, tap), self.zeros)
                exists = geometry.exists(pixel)
                return code.update_if(exists, sums, lambda: [sums[0].add_product(x.repeat(width), dy.load(width))])

            return [total[0] + code.fold(0, tiling.outputs, zero, add_pixel)[0]]

        def redo(tap: Index) -> None:
            (total,) = code.fold(first, end, zero, partial(add_patch, geometry.tap(tap)))
            self.place(block, tap, row, channel).store(total)

        for index in loop(0, tiling.taps):
            tap, exists = tiling.tap(block.phase, index)
            code.branch(exists, partial(redo, tap))
