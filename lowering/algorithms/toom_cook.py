"""The matrices of Winograd's F(m, r), which gives m outputs of an r-tap filter from m + r - 1 products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np

from opkiln.signature import Array

# By the number of products. With their negatives and infinity, these points amplify rounding the least of all
# that keep the input and output matrices exact in float32.
_POINTS = {
    4: (0, 1),
    5: (1 / 2, 19 / 16),
    6: (0, 11 / 16, 23 / 16),
    7: (1 / 4, 7 / 8, 7 / 4),
    8: (0, 1 / 2, 1, 2),
}
_WHOLE_POINTS = {4: (0, 1), 6: (0, 1, 2)}
SIZES, INTEGER_SIZES = tuple(_POINTS), tuple(_WHOLE_POINTS)


@dataclass(frozen=True, eq=False)
class Algorithm:
    """scale * outputs = output @ ((filter @ taps) * (input @ pixels))."""

    input: Array
    filter: Array
    output: Array
    scale: int = 1

    @property
    def amplification(self) -> float:
        """Rounding error in the worst output, over that of the direct sum."""
        variances = self.output**2 @ ((self.filter**2).sum(1) * (self.input**2).sum(1))
        return math.sqrt(variances.max() / self.filter.shape[1])


def twos_in(scale: int) -> int:
    """The largest power of two that divides it."""
    return scale & -scale


@cache
def algorithm(outputs: int, taps: int, is_integer: bool = False) -> Algorithm:
    """If `is_integer`, with nothing but integers."""
    if outputs == taps == 1:
        return Algorithm(one := np.ones((1, 1)), one, one)
    positive = (_WHOLE_POINTS if is_integer else _POINTS)[outputs + taps - 1]
    points = list(dict.fromkeys(sign * point for point in positive for sign in (1, -1)))

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    # Lagrange's polynomials, with their denominators moved to the filter, where they cost nothing.
    others = [[other for other in points if other != point] for point in points]
    denominators = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]
    numerators = [np.append(np.poly(rest)[::-1], 0) for rest in others] + [np.poly(points)[::-1]]
    scale = math.lcm(*map(int, denominators)) if is_integer else 1
    # Infinity's weights would be the largest, so its share of the scale is left in part to the outputs.
    twos = twos_in(scale)
    weights, results = powers(taps) * scale / np.array([*denominators, twos])[:, None], powers(outputs)
    results[-1] *= twos
    return Algorithm(np.array(numerators), weights, results.T, scale)


# Anything that adds, subtracts and scales: vectors when generating code, `_Tally` when estimating it.
_Value = TypeVar("_Value", bound=Any)


def transform(matrices: Sequence[Array], values: Sequence[_Value]) -> list[_Value]:
    """Apply a matrix along each axis of a row-major grid of values, the last axis first."""
    grid = np.empty(len(values), object)
    grid[:] = values
    grid = grid.reshape([matrix.shape[1] for matrix in matrices])
    for matrix in reversed(matrices):
        lines = np.empty((len(matrix), grid.size // matrix.shape[1]), object)
        for i, line in enumerate(grid.reshape(-1, matrix.shape[1])):
            lines[:, i] = _multiply(matrix, list(line))
        grid = lines.reshape(len(matrix), *grid.shape[:-1])
    return list(grid.flat)


def _multiply(matrix: Array, values: list[Any]) -> list[Any]:
    """The rows or columns of opposite points differ only in sign, so their sums and differences are shared."""
    matrix = matrix.copy()
    for a, b in _opposites(matrix.T):
        values[a], values[b] = values[a] + values[b], values[a] - values[b]
        matrix[:, a], matrix[:, b] = (matrix[:, a] + matrix[:, b]) / 2, (matrix[:, a] - matrix[:, b]) / 2
    results = {}
    for a, b in _opposites(matrix):
        even, odd = (_combine((matrix[a] + sign * matrix[b]) / 2, values) for sign in (1, -1))
        results[a], results[b] = even + odd, even - odd
    return [results[i] if i in results else _combine(row, values) for i, row in enumerate(matrix)]


def _opposites(rows: Array) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    for i in range(len(rows) - 1):
        a, b = rows[i : i + 2]
        if np.array_equal(abs(a), abs(b)) and (a + b).any() and (a - b).any() and (not pairs or pairs[-1][1] < i):
            pairs.append((i, i + 1))
    return pairs


def _combine(row: Array, values: Sequence[Any]) -> Any:
    terms = sorted(((float(c), x) for c, x in zip(row, values, strict=True) if c), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, x in terms[1:]:
        total = total + x if factor == 1 else total - x if factor == -1 else total.add_product(x, x.like(factor))
    return total


class _Tally:
    def __init__(self) -> None:
        self.count = 0

    def _step(self, *operands: Any) -> "_Tally":
        self.count += 1
        return self

    def like(self, number: float) -> float:
        return number

    __add__ = __sub__ = __mul__ = add_product = _step


@cache
def _line_operations(content: bytes, columns: int) -> int:
    tally = _Tally()
    _multiply(np.frombuffer(content).reshape(-1, columns), [tally] * columns)
    return tally.count


def operations(matrices: Sequence[Array]) -> int:
    """How many instructions `transform` emits."""
    total, lines = 0, math.prod(matrix.shape[1] for matrix in matrices)
    for matrix in reversed(matrices):
        lines //= matrix.shape[1]
        total += lines * _line_operations(matrix.tobytes(), matrix.shape[1])
        lines *= len(matrix)
    return total
