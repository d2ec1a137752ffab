"""Winograd's inner product, for processors whose adders would otherwise idle beside the multipliers.

    a0 w0 + a1 w1 = (a0 + w1)(a1 + w0) - a0 a1 - w0 w1

The last two terms are summed once for each row and each column, so a pair of products costs one multiplication and
two additions. Other products are left plain, as many as keep both kinds of unit busy.

That is as exact as the plain sum only if inputs and weights are of like size. So each chunk of a sum is balanced,
with powers of two: each input by the size of its weights, then each column of weights and each row of inputs to a
mean square near 1. A tile is summed plainly if it has a row that cannot be, such as one of zeros or with an infinity,
or a row that a few values dominate, such as a one-hot one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from opkiln.dialects.stablehlo import folding, hlo
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.kernels import accuracy, code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop
from opkiln.lowering.kernels.cpu.patches import odd_pitch
from opkiln.lowering.kernels.cpu.tile import Chunks, Fetch, Tile
from opkiln.lowering.kernels.cpu.units import FLOAT32
from opkiln.signature import Array

# A chunk's inputs stay in registers while they are balanced, and its weights in the L1 cache.
_MOST_STEPS, _MOST_WEIGHTS = 144, 9216
# A row's mean square, as bits. Within these, no square that matters has left float32's range.
_LEAST, _MOST = (127 - 90) << 23, (127 + 90) << 23
_LARGEST_WEIGHT = 2.0**40
# How far apart the scales of inputs may be. The error can exceed the plain sum's bound by as much.
_WIDEST_SCALES = 8
_UINT32 = np.dtype(np.uint32)
_NOTES = 2  # With each chunk of a row or a column: its sum of pairs, negated, and its scale.


def suits(weights: Array) -> bool:
    """Whether the weights are dense, and of like size once they are balanced."""
    if folding.stored(weights).size < weights.size:
        return False
    matrix = weights.reshape(-1, weights.shape[-1]).astype(FLOAT32, copy=False)
    if not -_LARGEST_WEIGHT < matrix.min() <= matrix.max() < _LARGEST_WEIGHT:
        return False
    balanced, rows, columns = _balanced(matrix)
    return bool(np.count_nonzero(abs(balanced) > 1 / 64) > 0.75 * np.count_nonzero(rows) * np.count_nonzero(columns))


def _balanced(weights: Array) -> tuple[Array, Array, Array]:
    """From [input, output]: weights of like size, and the scales of inputs and of outputs that restore them."""

    def scales(x: Array, axis: int) -> Array:
        square = np.einsum(x, [0, 1], x, [0, 1], [1 - axis], dtype=np.float64) / x.shape[axis]
        return np.asarray(np.ldexp(np.float32(square > 0), np.maximum(np.frexp(square)[1] // 2, -126)))

    rows = scales(weights, 1)
    rows = np.where(rows, np.maximum(rows, rows.max() / _WIDEST_SCALES), 0)
    by_rows = weights / np.where(rows, rows, 1)[:, None]
    columns = scales(by_rows, 0)
    balanced = by_rows / np.where(columns, columns, 1)
    return balanced, rows, columns


@dataclass(frozen=True)
class Pairing:
    """A row is its inputs and then its chunks' notes. A panel of weights is [chunk, notes and steps, column]."""

    tile: Tile
    chunks: Chunks  # None spans two runs.

    @classmethod
    def of(cls, tile: Tile, runs: int, steps: int) -> "Pairing":
        return cls(tile, Chunks(runs, steps, min(steps, _MOST_STEPS, _MOST_WEIGHTS // tile.width)))

    @property
    def period(self) -> int:
        assert self.tile.unit.adders
        return self.tile.unit.adders.period

    def _halves(self, steps: int) -> list[range]:
        """The steps that come first in a pair, and those that come second."""
        return [range(i, steps // self.period * self.period, self.period) for i in (0, 1)]

    @property
    def depth(self) -> int:
        return self.chunks.runs * self.chunks.steps

    @property
    def row_pitch(self) -> int:
        return odd_pitch(self.depth + _NOTES * self.chunks.count)

    @property
    def chunk_size(self) -> int:
        return (_NOTES + self.chunks.chunk_steps) * self.tile.width

    @property
    def panel_size(self) -> int:
        return self.chunks.count * self.chunk_size

    def cycles(self, outputs: int) -> float:
        """For one tile of rows."""
        return self.tile.cycles(self.tile.rows, outputs, self.depth + 10 * self.chunks.count)

    @property
    def balancing_cycles(self) -> float:
        """For one row."""
        return self.chunks.count * (24 + 3.2 * ceil_div(self.chunks.chunk_steps, self.tile.lanes))

    def pack(self, tensor: Tensor) -> list[Tensor]:
        """From constant [group, run, step, output], where groups share their inputs: each one's panels, and scales."""
        assert tensor.array is not None
        (groups, *_, outputs), width = tensor.sizes, self.tile.width
        weights = tensor.array.reshape(groups, self.depth, outputs).astype(FLOAT32)
        packed = np.zeros((self.chunks.count, self.chunk_size // width, groups, code.round_up(outputs, width)), FLOAT32)
        scales = np.zeros(self.depth, FLOAT32)
        for index, place in enumerate(packed[..., :outputs]):
            run, _, first, steps = self.chunks[index]
            inputs = slice(start := run * self.chunks.steps + first, start + steps)
            balanced, rows, columns = _balanced(np.hstack(list(weights[:, inputs])))
            # Inputs are often all positive. Then the pairs' products would pile up, unless their signs alternate.
            for line in (balanced, rows):
                line[:: 2 * self.period] *= -1
            pairs = np.einsum("ij,ij->j", *(balanced[half] for half in self._halves(len(rows))), dtype=np.float64)
            lines = np.vstack([-pairs, columns, balanced], dtype=FLOAT32)
            place[: len(lines)], scales[inputs] = lines.reshape(-1, groups, outputs), rows
        return [hlo.constant(packed.reshape(self.panel_size // width, -1, width).swapaxes(0, 1)), hlo.constant(scales)]

    def balance(self, source: Callable[[Index], Pointer], scales: Pointer, row: Pointer, run: Index) -> None:
        """Fill in one run of a row. `source` gives the place of its inputs from a step on."""
        count, zeros = self.chunks.count // self.chunks.runs, [Vec.full(0, FLOAT32, self.tile.lanes)] * 2

        def add(chunk: Index, measures: list[Vec]) -> list[Vec]:
            largest, magnitude = self._balance_chunk(source(self.chunks[chunk].first_step), scales, row, chunk)
            return [code.largest([measures[0], largest]), measures[1] + magnitude]

        def leave_plain() -> None:
            for chunk in loop(run * count, (run + 1) * count):
                (row + (self.depth + _NOTES * chunk)).store(Vec.full(np.nan, FLOAT32, 1))

        largest, magnitude = code.fold(0, count, zeros, lambda i, measures: add(run * count + i, measures))
        code.branch(accuracy.is_dominated(largest, magnitude.sum(self.tile.lanes)).is_any(), leave_plain)

    def _balance_chunk(self, source: Pointer, scales: Pointer, row: Pointer, chunk: Index) -> list[Vec]:
        """Gives the largest magnitude in each lane, and the sum of them. Inputs with no weights count as zero."""
        start, lanes = self._start(chunk), self.tile.lanes

        def emit(steps: int) -> list[Vec]:
            inputs, factors = source.load(steps), (scales + start).load(steps)
            x = inputs * factors
            firsts, seconds = (x.pick(half) if half else x.like(0) for half in self._halves(steps))
            pairs = (firsts * seconds).sum(lanes)
            bits = ((x * x).sum(lanes) * (1 / steps)).bitcast(_UINT32)
            limited = bits.maximum(bits.like(_LEAST)).minimum(bits.like(_MOST))
            # Halving a float's exponent gives a power of two near its root.
            exponent = limited.apply("arith.shrui", bits.like(24)) * (1 << 23)
            scale, inverse = (y.bitcast(FLOAT32) for y in (exponent + (64 << 23), bits.like(190 << 23) - exponent))
            # Not from `x`, which may overflow where the products of smaller weights do not.
            (row + start).store(inputs * (factors * inverse.pick([i % lanes for i in range(steps)])))
            notes = row + (self.depth + _NOTES * chunk)
            notes.store(limited.compare("eq", bits).select(-pairs * inverse * inverse, pairs.like(np.nan)).pick([0]))
            (notes + 1).store(scale.pick([0]))
            magnitudes = [abs(part) for part in x.registers(lanes)]
            return [code.largest(magnitudes), code.total(magnitudes)]

        return self._by_steps(chunk, emit)

    def multiply(self, first: Pointer, panel: Pointer, chunk: Index, width: int, fetches: Sequence[Fetch]) -> list[Vec]:
        """One chunk's sums for the tile of rows from `first` on, at their true scale."""
        tile, zeros = self.tile, self.tile.zeros(width)
        rows = [first + i * self.row_pitch for i in range(tile.rows)]
        inputs = [row + self._start(chunk) for row in rows]
        notes = [row + (self.depth + _NOTES * chunk) for row in rows]
        column_notes = panel + chunk * self.chunk_size
        weights = column_notes + _NOTES * tile.width

        def load(place: Pointer) -> list[Vec]:
            return [(place + i).load(tile.lanes) for i in range(0, width, tile.lanes)]

        def turn(index: Index, sums: list[Vec]) -> list[Vec]:
            first = index * self.period
            (w0, w1), after = (load(weights + (first + i) * tile.width) for i in (0, 1)), []
            for pointer, row in zip(inputs, tile.split(sums), strict=True):
                a0, a1 = ((pointer + (first + i)).repeat(tile.lanes) for i in (0, 1))
                after += [total.add_product(a0 + y, a1 + x) for total, x, y in zip(row, w0, w1, strict=True)]
            for start, pace in fetches:
                for step in range(0, self.period, 2):
                    (start + (first + step) * pace).prefetch()
            for step in range(2, self.period):
                after = plain(after, first + step, 1)
            return after

        def plain(sums: list[Vec], step: Index, steps: Index) -> list[Vec]:
            return tile.accumulate(sums, [row + step for row in inputs], weights + step * tile.width, steps)

        def paired(steps: int) -> list[Vec]:
            sums = [note.repeat(tile.lanes) + column for note in notes for column in load(column_notes)]
            turns, rest = divmod(steps, self.period)
            return plain(code.fold(0, turns, sums, turn), steps - rest, rest)

        is_fit = code.total([note.load(1) for note in notes]).is_finite()
        sums = code.either(
            is_fit, partial(self._by_steps, chunk, paired), partial(plain, zeros, 0, self.chunks[chunk].steps)
        )
        scales = [
            (note + 1).repeat(tile.lanes) * column for note in notes for column in load(column_notes + tile.width)
        ]
        # Adding zero turns the -0 of a column of zeros into 0.
        return [zero.add_product(x, scale) for zero, x, scale in zip(zeros, sums, scales, strict=True)]

    def _start(self, chunk: Index) -> Index:
        run, _, first, _ = self.chunks[chunk]
        return run * self.chunks.steps + first

    def _by_steps(self, chunk: Index, emit: Callable[[int], list[Vec]]) -> list[Vec]:
        """Emit code for a chunk's length: once for the whole ones, and once for a shorter last."""
        whole = self.chunks.chunk_steps
        rest = self.chunks.steps % whole
        is_whole = not rest or code.less(rest, self.chunks[chunk].steps)
        return code.either(is_whole, partial(emit, whole), partial(emit, rest))
