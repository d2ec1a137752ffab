"""Winograd's algorithm, in four kernels: transform the image, multiply, redo what would show, and transform back."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms import toom_cook
from opkiln.lowering.algorithms.geometry import coordinates
from opkiln.lowering.algorithms.winograd_tiling import PatchLine, Tiling
from opkiln.lowering.kernels import accuracy, code
from opkiln.lowering.kernels.calls import call
from opkiln.lowering.kernels.code import Condition, Index, Vec, ceil_div
from opkiln.lowering.kernels.gpu import costs, search
from opkiln.lowering.kernels.gpu.gemm import Gemm, Product
from opkiln.lowering.kernels.gpu.kernel import GpuKernel, Output, ThreadKernel, Workgroup, fits
from opkiln.lowering.kernels.gpu.matrices import Strided
from opkiln.lowering.kernels.gpu.memory import Place
from opkiln.lowering.kernels.gpu.units import GpuUnit, common_lanes, power_above
from opkiln.lowering.kernels.samples import samples, specialised
from opkiln.signature import dtypes

(_FLOAT32,) = dtypes("float32")
# A thread holds all of a patch's points in registers.
_MOST_POINTS = 36
# With larger weights, a product could overflow where the guard finds nothing wrong.
_LARGEST_WEIGHT = 1e9
# The direct sum is the surer, and its time does not depend on the data.
_LEAST_GAIN = 1.1


@dataclass(frozen=True)
class Patching:
    tiling: Tiling
    batch: Size
    depth: int
    outputs: int

    @property
    def patches(self) -> Size:
        return self.batch * self.tiling.patches

    @property
    def terms(self) -> int:
        return self.tiling.phases * self.depth

    @property
    def verdicts(self) -> Size:
        """Where they start, after the transformed image. Each output pixel has one, which is 1 to redo it."""
        return self.tiling.points * self.patches * self.terms

    def read(self, image: Place, lines: Sequence[PatchLine], point: Index, lanes: int, exists: Condition = True) -> Vec:
        places = [
            line.at(i)
            for line, i in zip(lines, coordinates(point, [cut.points for cut in self.tiling.cuts]), strict=True)
        ]
        is_inside = code.every(inside for _, inside in places)
        return (image + sum(offset for offset, _ in places)).load_if(is_inside & exists, lanes)


@dataclass(frozen=True)
class WinogradInput(GpuKernel):
    """Gives [point, patch, term], and then the verdicts. Some workgroups transform, and the others guard a patch."""

    patching: Patching
    name = "winograd_input"
    fuses = False

    @property
    def _lanes(self) -> int:
        return common_lanes(2, self.patching.depth)

    @property
    def _count(self) -> Size:
        return self.patching.patches * (self.patching.terms // self._lanes)

    @property
    def items(self) -> Size:
        return ceil_div(self._count, self.threads) + self.patching.patches

    @property
    def cycles(self) -> float:
        return costs.of_a_pass(8 * fixed(self.patching.verdicts))

    def emit(self, group: Workgroup, operands: Sequence[Place], output: Output) -> None:
        transforming, index = ceil_div(self._count, self.threads), group.number * self.threads + group.thread
        transform = partial(self._transform, index, operands[0], output.memory)
        code.branch(
            code.less(group.number, transforming),
            lambda: code.branch(fits(index, self._count, self.threads), transform),
            lambda: self._guard(group, group.number - transforming, operands[0], output.memory),
        )

    def _transform(self, index: Index, image: Place, result: Place) -> None:
        p, tiling = self.patching, self.patching.tiling
        patch, phase, channel = code.unravel(index * self._lanes, [tiling.phases, p.depth])
        origin, lines = tiling.inputs(patch, phase)
        values = [p.read(image + (origin + channel), lines, point, self._lanes) for point in range(tiling.points)]
        for point, value in enumerate(toom_cook.transform(tiling.matrices("input"), values)):
            (result + index * self._lanes + point * p.patches * p.terms).store(value)

    def _guard(self, group: Workgroup, patch: Index, image: Place, result: Place) -> None:
        """An output is rounded at the scale of its whole patch. So its window may not be much darker than any pixel."""
        p, tiling = self.patching, self.patching.tiling
        strands, lanes = self.threads // power_above(tiling.points, self.threads), common_lanes(4, p.depth)
        point, strand = code.unravel(group.thread, [strands])
        steps = ceil_div(p.depth, strands * lanes)

        def add(step: Index, sums: list[Vec]) -> list[Vec]:
            phase, turn = code.unravel(step, [steps])
            (origin, lines), channel = tiling.inputs(patch, phase), (turn * strands + strand) * lanes
            exists = code.less(point, tiling.points) & fits(channel, p.depth, strands * lanes)
            x = p.read(image + (origin + channel), lines, point, lanes, exists)
            return [sums[0] + abs(x), sums[1].add_product(x, x)]

        sums = code.fold(
            0, tiling.phases * steps, [Vec.full(0, _FLOAT32, lanes)] * 2, add, unroll=tiling.phases * steps <= 32
        )
        own = Vec.join([x.across(Vec.__add__).pick([0]) for x in sums])
        memory = group.shared(2 * self.threads, _FLOAT32, 2)
        (memory + (strand * (self.threads // strands) + point) * 2).store(own)
        group.barrier()

        def measure(point: Index) -> Vec:
            """The magnitude and the energy."""
            return code.total([(memory + (i * (self.threads // strands) + point) * 2).load(2) for i in range(strands)])

        def judge() -> None:
            pixel = tiling.output(tiling.locate(patch), group.thread)
            grid, corner = (
                [cut.points for cut in tiling.cuts],
                coordinates(group.thread, [cut.size for cut in tiling.cuts]),
            )
            first, taps = code.ravel([0, *corner], grid), np.ndindex(*(cut.shared_taps for cut in tiling.cuts))
            window = code.total([measure(first + code.ravel([0, *tap], grid)) for tap in taps])
            brightest = functools.reduce(Vec.maximum, map(measure, range(tiling.points)))
            least = accuracy.least_energy(brightest.pick([1]), brightest.pick([0]), tiling.shared_taps)
            is_fit = accuracy.is_fit(window.pick([0]), window.pick([1]), least)
            store = partial((result + p.verdicts + pixel.number).store, is_fit.select(least.like(0), least.like(1)))
            code.branch(tiling.geometry.exists(pixel), store)

        code.branch(code.less(group.thread, tiling.outputs), judge)


@dataclass(frozen=True)
class Redo(Gemm):
    """The direct sum, only in tiles that have a pixel to redo. A third operand holds the verdicts."""

    verdicts: Size = 0
    name = "winograd_redo"
    fuses = False

    def is_wanted(self, group: Workgroup, operands: Sequence[Place], row: Index) -> Condition:
        rows = [row + group.thread % self.tile.rows + i for i in range(0, self.tile.rows, self.threads)]
        own = code.total([(operands[2] + self.verdicts + i).load_if(code.less(i, self.product.rows), 1) for i in rows])
        return code.Flag((group.combine(own, Vec.__add__, min(self.tile.rows, self.threads)) > 0).scalars()[0])


@dataclass(frozen=True)
class WinogradOutput(ThreadKernel):
    """Operands: the products as [part, point, patch, channel], the verdicts, and the direct sums by part."""

    patching: Patching
    parts: int
    redone_parts: int
    name = "winograd"

    @property
    def _lanes(self) -> int:
        return common_lanes(2, self.patching.outputs)

    @property
    def count(self) -> Size:
        return self.patching.patches * (self.patching.outputs // self._lanes)

    @property
    def cycles(self) -> float:
        p = self.patching
        return costs.of_a_pass(4 * (self.parts * p.tiling.points + p.tiling.outputs) * fixed(p.patches) * p.outputs)

    def emit_thread(self, index: Index, operands: Sequence[Place], output: Output) -> None:
        p, tiling, lanes, (products, verdicts, sums) = self.patching, self.patching.tiling, self._lanes, operands
        patch, channel = code.unravel(index * lanes, [p.outputs])

        def total(place: Place, parts: int, pitch: Size) -> list[Vec]:
            return [code.total([(place + part * pitch).load(lanes) for part in range(parts)])]

        pitch, first = p.patches * p.outputs, tiling.locate(patch)
        places = [products + index * lanes + point * pitch for point in range(tiling.points)]
        values = [total(place, self.parts, tiling.points * pitch)[0] for place in places]
        pixels = [tiling.output(first, i) for i in range(tiling.outputs)]
        exist = [not any(cut.overhangs for cut in tiling.cuts) or tiling.geometry.exists(pixel) for pixel in pixels]
        marks = [(verdicts + p.verdicts + pixel.number).load_if(e, 1) for pixel, e in zip(pixels, exist, strict=True)]
        results = toom_cook.transform(tiling.matrices("output"), values)
        for pixel, exists, mark, value in zip(pixels, exist, marks, results, strict=True):
            place = sums + (pixel.number * p.outputs + channel)
            redone = partial(total, place, self.redone_parts, p.batch * tiling.geometry.pixels * p.outputs)
            (chosen,) = code.update_if(code.Flag((mark > 0).scalars()[0]), [value], redone)
            code.branch(exists, partial(output.write, chosen, pixel.number, channel))


@dataclass(frozen=True)
class Winograd:
    """The plan of all four."""

    patching: Patching
    gemm: Gemm
    redo: Redo
    name = "winograd"

    @classmethod
    def best(cls, unit: GpuUnit, direct: Gemm, tiling: Tiling, batch: Size, depth: int) -> "Winograd":
        plain, outputs = direct.product, fixed(direct.product.columns)
        p, width = Patching(tiling, batch, depth, outputs), code.round_up(outputs, 4)
        lhs = Strided(_FLOAT32, True, p.terms, p.terms, p.patches * p.terms)
        rhs = Strided(_FLOAT32, False, width, width, p.terms * width)
        job = Product(
            plain.multiplier, lhs, rhs, p.patches, outputs, p.terms, tiling.points, most_terms=tiling.most_terms
        )
        # Finding out whether a tile is wanted takes some shared memory.
        whole = search.best_gemm(replace(unit, shared=unit.shared - 4096), plain, may_split=False)
        return cls(p, search.best_gemm(unit, job, may_split=False), Redo(unit, plain, whole.tile, 1, p.verdicts))

    @property
    def output(self) -> WinogradOutput:
        return WinogradOutput(self.patching, fixed(self.gemm.parts), fixed(self.redo.parts))

    @property
    def cycles(self) -> float:
        # The last kernel adds up any parts, so they need no launch of their own.
        products = self.gemm.cycles - (self.gemm.parts != 1) * costs.LAUNCH_CYCLES
        return WinogradInput(self.patching).cycles + products + costs.LAUNCH_CYCLES + self.output.cycles

    def emit(self, x: Tensor, w: Tensor, direct_weights: Tensor) -> Tensor:
        p, tiling, outputs = self.patching, self.patching.tiling, self.patching.outputs
        taps = tiling.split_taps(hlo.reshape(w, (1, tiling.geometry.taps, p.depth, outputs))).array
        assert taps is not None
        weights = np.tensordot(functools.reduce(np.kron, tiling.matrices("filter")), taps[0], 1).astype(_FLOAT32)
        padded = hlo.pad(hlo.constant(weights), ((0, 0), (0, 0), (0, -outputs % 4)))
        pixels = p.batch * tiling.geometry.pixels
        inputs = call(WinogradInput(p), [x], (p.verdicts + pixels,), _FLOAT32)
        products = call(self.gemm, [inputs, padded], (self.gemm.parts * tiling.points, p.patches, outputs), _FLOAT32)
        sums = call(self.redo, [x, direct_weights, inputs], (self.redo.parts * pixels, outputs), _FLOAT32)
        return call(self.output, [products, inputs, sums], (p.batch, *tiling.geometry.outputs, outputs), _FLOAT32)

    def __str__(self) -> str:
        return f"{self.patching.tiling}, {self.gemm}"


def best_winograd(unit: GpuUnit, direct: Gemm, tilings: Sequence[Tiling], batch: Size, w: Tensor) -> Winograd | None:
    """If one is faster than the direct sum, and the constant filter `w` allows it."""
    assert w.array is not None
    depth, places = w.size(-2), samples([(direct.product.rows,)], direct)
    middle = places[len(places) // 2]
    usable = [
        t for t in tilings if 1 < t.points <= _MOST_POINTS and accuracy.can_be_fit(t.shared_taps * t.phases * depth)
    ]
    limit = specialised(direct, middle).cycles / _LEAST_GAIN
    if limit < 4 * costs.LAUNCH_CYCLES or not usable:
        return None
    usable.sort(key=lambda tiling: fixed(specialised(tiling.patches, middle)) * tiling.points * tiling.phases)
    options = [Winograd.best(unit, direct, tiling, batch, depth) for tiling in usable[:3]]
    best = min(options, key=lambda option: specialised(option, middle).cycles)
    if specialised(best, middle).cycles > limit or not abs(w.array).max() < _LARGEST_WEIGHT:
        return None
    return None if accuracy.any_needs_plain_sum(w.array.reshape(-1, w.size(-1))) else best
