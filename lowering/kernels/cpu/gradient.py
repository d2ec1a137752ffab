"""Filter gradients in float32: sums over pixels of an input channel times a channel of the output's gradient.

This is Winograd's convolution transposed. The input is transformed as it is there, the gradient by the transposed
output matrix, and the products are summed over patches before the transposed filter matrix turns them into taps.
With patches of one pixel, the transforms just pack their operands and this is the direct sum.

An item takes that sum instead where the transforms would show in its results. The gradient has the place of the
weights here, and a channel of the input that of a window.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.algorithms import toom_cook
from opkiln.lowering.algorithms.winograd_tiling import AxisTiling, Tiling
from opkiln.lowering.kernels import accuracy, code
from opkiln.lowering.kernels.code import Index, Pointer, Scratch, Vec, ceil_div, loop, smaller
from opkiln.lowering.kernels.costs import HANDOVER_RATE
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.patches import (
    input_pixels,
    odd_pitch,
    output_pixels,
    transform_cycles,
    transform_into,
)
from opkiln.lowering.kernels.cpu.summary import Summarize
from opkiln.lowering.kernels.cpu.tile import Fetch, Tile
from opkiln.lowering.kernels.cpu.units import FLOAT32
from opkiln.signature import Array

_FLOAT = 4
_ENOUGH_ITEMS = 8
_MOST_PATCHES = 128
_MOST_CHUNKS = 256
# A tap's results have cancelled if none of a row is this large, beside what its sums at the points foretell. Then the
# patches held values that the tap never meets, such as sentinels where the gradient is masked.
_LEAST_RESULT = 1 / 8
# In a shorter row, all results would often be that small by chance.
_LEAST_ROW = 8
# What a result says of its row. 0 is for one that nothing was added to, and NaN for one that is not finite.
_DOUBTFUL, _SOUND = 1.0, 2.0


@dataclass(frozen=True)
class Gradient(CpuKernel):
    """Operands: the image and the output's gradient, and what any `summary` gave. Gives [share, tap, input, output].

    An item is one phase's block of `height` inputs by `width` outputs, over one share. Its sums stay in scratch.
    """

    tile: Tile
    tiling: Tiling
    batch: Size
    groups: int
    inputs: int  # In one group.
    outputs: int  # In all of them.
    height: int
    width: int
    # Whether each block transforms its own part of the gradient. If not, a last operand is `GradientTransform`'s.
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
        point = self.tile.unit.scratch // _FLOAT // self.tiling.points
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
    def direct(self) -> "Gradient | None":
        """The same blocks by the direct sum, unless this is that."""
        return replace(self, tiling=self.tiling.untransformed, is_fused=True) if self.tiling.points > 1 else None

    @cached_property
    def summary(self) -> Summarize | None:
        """Of the gradient."""
        pixels = self.batch * self.tiling.geometry.pixels
        return Summarize(self.tile.lanes, 1, pixels, self.outputs) if self.tiling.points > 1 else None

    @property
    def bands(self) -> Size:
        """A share is whole bands, so that the direct sum can take the same pixels."""
        return self.batch * (self.tiling.patches // self.tiling.band_patches)

    @cached_property
    def shares(self) -> Size:
        """Enough to keep the workers busy, and to keep each one's sum of chunks short."""
        chunks, pixels = (
            ceil_div(self.batch * self.tiling.patches, self.chunk),
            self.batch * self.tiling.geometry.pixels,
        )
        busy = sizes.smaller(
            ceil_div(_ENOUGH_ITEMS, math.prod(self.blocks)), sizes.smaller(chunks // 8, self.bands // 2) + 1
        )
        short = ceil_div(chunks, min(_MOST_CHUNKS, self.tiling.most_terms // 2))
        least = functools.reduce(sizes.larger, (busy, short, ceil_div(pixels, _MOST_CHUNKS * _MOST_PATCHES)))
        return 1 << (least - 1).bit_length() if isinstance(least, int) else sizes.smaller(least, self.bands)

    @property
    def is_feasible(self) -> bool:
        return (
            self.chunk >= 4
            and sizes.allows(self.shares <= self.bands)
            and (self.tiling.points == 1 or self.width >= _LEAST_ROW)
        )

    @cached_property
    def cycles(self) -> float:
        tiling, lanes = self.tiling, self.tile.lanes
        shares, patches, vectors = fixed(self.shares), fixed(self.batch * tiling.patches), ceil_div(self.width, lanes)
        steps = patches + 2 * ceil_div(patches, self.chunk)
        products = tiling.used_points * self.tile.cycles(self.height, self.panels * self.tile.width, steps)
        waiting = 3 * tiling.outputs + 4
        inputs = ceil_div(self.height, lanes) * (transform_cycles(tiling.matrices("input")) + waiting)
        gradients = vectors * (transform_cycles(_transposed(tiling, "output")) + waiting)
        if not self.is_fused:
            # Made once for all blocks of a column, but handed over through memory and fetched by each.
            once = gradients + vectors * tiling.points * 2 * code.LINE / (HANDOVER_RATE * self.tile.unit.beats)
            gradients = once / math.prod(self.blocks[:2]) + 0.5 * vectors * tiling.used_points
        finish = shares * self.height * vectors * (transform_cycles(_transposed(tiling, "filter")) + 20)
        block = products + patches * (inputs + gradients + 2 * tiling.points + 20) + finish * (1 + (shares > 1))
        items = shares * math.prod(self.blocks)
        return math.prod(self.blocks) * block * (1 + items % 2 / items) + (self.summary.cycles if self.summary else 0)

    @property
    def items(self) -> Size:
        return self.shares * math.prod(self.blocks)

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        zeros = output.scratch.filled(max(self.height, self.width), FLOAT32)
        body = (_GuardedBody if self.direct else _Body)(self, operands, output.memory, zeros, output.scratch)
        for item in loop(start, stop):
            share, phase, row, column = code.unravel(item, self.blocks)
            # The last blocks overlap those before them, and write the same values there.
            top = smaller(row * self.height, self.inputs - self.height)
            channel = column // self.group_columns * self.inputs + top
            block = _Block(share, phase, top, channel, column, self.first_output(column))
            body.sum(block, *((share + i) * self.bands // self.shares * self.tiling.band_patches for i in (0, 1)))

    def first_output(self, column: Index) -> Index:
        (group, index), outputs = code.unravel(column, [self.group_columns]), self.outputs // self.groups
        return group * outputs + smaller(index * self.width, outputs - self.width)

    def output_vectors(self) -> Iterator[tuple[Index, int, Index, Index]]:
        """Loop over a block's outputs: each vector's first channel, its width, its panel and its place in that."""
        width = min(self.width, self.tile.lanes)
        for start in loop(0, self.width, self.tile.lanes):
            yield smaller(start, self.width - width), width, start // self.tile.width, start % self.tile.width

    @cached_property
    def panel_pitch(self) -> Size:
        """Transformed gradients are [point, panel, patch, output], for a chunk or for each column of blocks."""
        return odd_pitch((self.chunk if self.is_fused else self.batch * self.tiling.patches) * self.tile.width)

    @cached_property
    def column_pitch(self) -> Size:
        return self.tiling.points * self.panels * self.panel_pitch

    def transform_gradient(self, gradient: Pointer, zeros: Pointer, patch: Index, place: Pointer) -> None:
        pixels = output_pixels(self.tiling, gradient, self.outputs, zeros, patch)
        for channel, width, panel, lane in self.output_vectors():
            values = [(pixel + channel).load(width) for pixel in pixels]
            start = place + (panel * self.panel_pitch + lane)
            transform_into(_transposed(self.tiling, "output"), values, start, self.panels * self.panel_pitch)

    def __str__(self) -> str:
        form = self.tiling if self.tiling.points > 1 else "direct"
        passes = "one pass" if self.is_fused else "two passes"
        return f"{form}, {self.tile}, {self.height} x {self.width} block, {passes}"


@dataclass(frozen=True)
class GradientTransform(CpuKernel):
    """Transforms all of the output's gradient, for a `Gradient` whose blocks would each repeat that."""

    user: Gradient
    name = "gradient_transform"
    fuses = False

    @property
    def cycles(self) -> float:
        return self.user.blocks[2] * fixed(self.user.column_pitch) / 2

    @property
    def items(self) -> Size:
        return self.user.batch * self.user.tiling.patches

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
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
    def __init__(
        self, plan: Gradient, operands: Sequence[Pointer], result: Pointer, zeros: Pointer, scratch: Scratch
    ) -> None:
        self.plan, self.image, self.gradient, self.result, self.zeros = plan, operands[0], operands[1], result, zeros
        # Transformed inputs are [point, patch, input], and sums [point, panel, input, output].
        self.input_points = odd_pitch(plan.chunk * plan.input_pitch + plan.tile.rows)
        self.inputs = scratch.take(plan.tiling.points * self.input_points, FLOAT32)
        self.sums = scratch.take(plan.tiling.points * plan.point_sums, FLOAT32)
        self.gradients = scratch.take(fixed(plan.column_pitch), FLOAT32) if plan.is_fused else operands[-1]

    def sum(self, block: _Block, first: Index, end: Index) -> None:
        """Over the patches from `first` to `end`."""
        for chunk, count in code.blocks(first, end, self.plan.chunk):
            for slot in loop(0, count):
                self.gather(block, chunk + slot, slot)
            self.multiply(block, chunk, count, adds=code.less(first, chunk))
        for row in loop(0, self.plan.height):
            self.finish(block, row)

    def gather(self, block: _Block, patch: Index, slot: Index) -> None:
        plan, tile, tiling = self.plan, self.plan.tile, self.plan.tiling
        pixels = input_pixels(tiling, self.image + block.channel, self.zeros, patch, block.phase)
        for channel, width in code.cover(plan.height, tile.lanes):
            values = [(pixel + channel).load(width) for pixel in pixels]
            place = self.inputs + (slot * plan.input_pitch + channel)
            transform_into(tiling.matrices("input"), values, place, self.input_points)
            self.measure(channel, values)
        if plan.is_fused:
            plan.transform_gradient(self.gradient + block.output, self.zeros, patch, self.gradients + slot * tile.width)

    def measure(self, channel: Index, values: Sequence[Vec]) -> None:
        """Gets each patch of the input, for one of the block's vectors of channels."""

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

    def finish(self, block: _Block, row: Index) -> None:
        plan, tiling = self.plan, self.plan.tiling
        for channel, width, panel, lane in plan.output_vectors():
            start = self.sums_at(0, panel, row) + lane
            sums = [(start + point * plan.point_sums).load(width) for point in range(tiling.points)]
            results = toom_cook.transform(_transposed(tiling, "filter"), sums)
            for index, result in enumerate(results):
                tap, exists = tiling.tap(block.phase, index)
                at = [block.share, tap, block.input + row, block.output + channel]
                place = self.result + code.ravel(at, [tiling.geometry.taps, plan.inputs, plan.outputs])
                code.branch(exists, partial(place.store, result))
            self.inspect(sums, results)

    def inspect(self, sums: Sequence[Vec], results: Sequence[Vec]) -> None:
        """Gets each vector of a row's results, by tap, with the sums at the points that they came from."""


class _GuardedBody(_Body):
    def __init__(
        self, plan: Gradient, operands: Sequence[Pointer], result: Pointer, zeros: Pointer, scratch: Scratch
    ) -> None:
        assert plan.direct
        self.summaries, self.needs_direct = operands[2], scratch.take(1, code.INT64)
        # For each vector of inputs, the largest magnitude and the sum of them. For each tap, whether it has cancelled.
        self.measures = scratch.take(2 * code.round_up(plan.height, plan.tile.lanes), FLOAT32)
        self.evidence = scratch.take(plan.tiling.taps * plan.tile.lanes, FLOAT32)
        # The two never run at once.
        self.direct = _Body(plan.direct, operands, result, zeros, shared := replace(scratch))
        super().__init__(plan, operands, result, zeros, scratch)
        scratch.used = max(scratch.used, shared.used)

    def sum(self, block: _Block, first: Index, end: Index) -> None:
        plan, tiling, lanes = self.plan, self.plan.tiling, self.plan.tile.lanes
        assert plan.summary
        self.needs_direct.store_index(0)
        for channel, width in code.cover(plan.width, lanes):
            self.fall_back_if(plan.summary.read(self.summaries, 0, block.output + channel, width).needs_plain_sum)
        code.branch(code.less(self.needs_direct.load_index(), 1), partial(self.sum_transformed, block, first, end))
        for index in loop(0, tiling.taps * self.needs_direct.load_index()):
            tap, exists = tiling.tap(block.phase, index)
            pixels = (tiling.locate(patch).number for patch in (first, end))
            code.branch(exists, partial(self.direct.sum, replace(block, phase=tap), *pixels))

    def fall_back_if(self, lanes: Vec) -> None:
        code.branch(lanes.is_any(), partial(self.needs_direct.store_index, 1))

    def sum_transformed(self, block: _Block, first: Index, end: Index) -> None:
        height, lanes = self.plan.height, self.plan.tile.lanes
        code.fill(self.measures, 2 * code.round_up(height, lanes), 0, lanes)
        super().sum(block, first, end)
        for channel, width in code.cover(height, lanes):
            self.fall_back_if(accuracy.is_dominated(*(place.load(width) for place in self.measures_of(channel))))

    def measures_of(self, channel: Index) -> list[Pointer]:
        """The last vector may overlap the one before it, and has its own."""
        lanes = self.plan.tile.lanes
        return [self.measures + (2 * ceil_div(channel, lanes) + i) * lanes for i in (0, 1)]

    def measure(self, channel: Index, values: Sequence[Vec]) -> None:
        """Patches overlap, so each counts the pixels that its outputs' middle taps meet."""
        cuts, (largest, magnitude) = self.plan.tiling.cuts, self.measures_of(channel)
        points = np.arange(len(values)).reshape([cut.points for cut in cuts])
        own = points[tuple(slice((cut.taps - 1) // 2, (cut.taps - 1) // 2 + cut.size) for cut in cuts)]
        magnitudes = [abs(values[int(point)]) for point in own.flat]
        largest.store(code.largest([*magnitudes, largest.load(values[0].lanes)]))
        magnitude.store(code.total([*magnitudes, magnitude.load(values[0].lanes)]))

    def finish(self, block: _Block, row: Index) -> None:
        tiling, width = self.plan.tiling, min(self.plan.width, self.plan.tile.lanes)
        code.fill(self.evidence, tiling.taps * self.plan.tile.lanes, 0, self.plan.tile.lanes)
        super().finish(block, row)
        for index in loop(0, tiling.taps):
            evidence = (self.evidence + index * self.plan.tile.lanes).load(width)
            has_cancelled = (evidence >= _SOUND).is_any().negated() & (evidence > 0).is_any()
            is_spoiled = code.some([has_cancelled, evidence.is_finite().negated()])
            code.branch(tiling.tap(block.phase, index)[1] & is_spoiled, partial(self.needs_direct.store_index, 1))

    def inspect(self, sums: Sequence[Vec], results: Sequence[Vec]) -> None:
        weighted = [
            abs(x) * float(weight) for x, weight in zip(sums, _foretelling(self.plan.tiling), strict=True) if weight
        ]
        least = code.total(weighted) * _LEAST_RESULT
        doubt = (least > 0).select(least.like(_DOUBTFUL), least.like(0))
        for index, result in enumerate(results):
            place = self.evidence + index * self.plan.tile.lanes
            verdict = (abs(result) > least).select(least.like(_SOUND), doubt) + (result - result)
            place.store(place.load(least.lanes).maximum(verdict))


def _foretelling(tiling: Tiling) -> Array:
    """Weights for the magnitudes of the sums at the points, whose total is then a result's usual size on noise.

    The last point along an axis has none, since not every phase uses it.
    """

    def along(cut: AxisTiling) -> Array:
        spread = np.linalg.norm(cut.algorithm.input, axis=1) * np.linalg.norm(cut.algorithm.output, axis=0)
        counted = np.arange(cut.points) < max(1, cut.points - 1)
        return np.asarray(counted / counted.sum() * math.sqrt(cut.size) / spread)

    return np.asarray(functools.reduce(np.kron, map(along, tiling.cuts)) * math.sqrt(math.pi / 2))
