"""Inverses, determinants, factorisations and solves of the square matrices along the last two axes.

Each is one loop over the columns, whose step works on all the matrices at once.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, regions
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Range, Shape, product, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Operand, op
from opkiln.dialects.tensorflow.ops.arithmetic import conjugate
from opkiln.dialects.tensorflow.ops.rules import INT32, require_least_rank
from opkiln.signature import dtypes

Matrices = Annotated[Tensor, Operand(dtypes("float32 float64 complex64 complex128"))]


class LogDeterminant(NamedTuple):
    sign: Tensor
    log_abs_determinant: Tensor


def _order(name: str, x: Tensor) -> int:
    require_least_rank(2, **{name: x})
    require(x.size(-2) == x.size(-1), f"{name} must hold square matrices, got {x}")
    return x.size(-1)


def _stacked(x: Tensor, adjoint: bool = False) -> Tensor:
    """With exactly one batch axis."""
    x = hlo.reshape(x, (product(x.shape[:-2]), *x.shape[-2:]))
    return conjugate(hlo.transpose(x, (0, 2, 1))) if adjoint else x


def _for_each_column(order: int, state: list[Tensor], step: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
    """`step` takes the number of the column and the state, and gives the next state."""
    return regions.loop(
        [hlo.constant(0, INT32), *state],
        lambda xs: [hlo.compare(xs[0], "LT", order)],
        lambda xs: [xs[0] + 1, *step(*xs)],
    )[1:]


def _line(x: Tensor, k: Tensor, axis: int) -> Tensor:
    """Row or column k of each matrix, with its axis kept."""
    return indexing.expand(hlo.take(x, k, axis), axis)


def _places(order: int, axis: int, direction: str, k: Tensor) -> Tensor:
    """Which rows or columns compare so with k."""
    return hlo.compare(hlo.along(indexing.count(order), axis, 3), direction, k)


def _eliminate(augmented: Tensor, order: int) -> tuple[Tensor, Tensor, Tensor]:
    """Gauss-Jordan elimination with partial pivoting, which leaves the first `order` columns diagonal.

    Gives the matrices, that diagonal as a column, and the sign of the permutation of the rows.
    """

    def step(k: Tensor, x: Tensor, pivots: Tensor, sign: Tensor) -> list[Tensor]:
        column, rows = _line(x, k, 2), hlo.along(indexing.count(order), 1, 3)
        size = hlo.unary("abs", column)
        size = hlo.select(_places(order, 1, "GE", k), hlo.select(hlo.compare(size, "EQ", size), size, np.inf), -1)
        is_largest = hlo.compare(size, "EQ", indexing.expand(hlo.reduce(size, "maximum", (1,)), 1))
        best = hlo.reduce(hlo.select(is_largest, rows, order - 1), "minimum", (1,))
        pivot_row = indexing.take_along(x, best, 1, 1)
        pivot, best = _line(pivot_row, k, 2), indexing.expand(best, 1)
        is_best, is_current = hlo.compare(rows, "EQ", best), _places(order, 1, "EQ", k)
        # Dividing the column rather than the row lets equal rows cancel exactly.
        factors = hlo.select(is_best, _line(column, k, 1), column) / hlo.select(
            hlo.compare(pivot, "EQ", 0), 1 + pivot, pivot
        )
        others = hlo.select(is_best, _line(x, k, 1), x) - factors * pivot_row
        sign = hlo.select(hlo.compare(best, "EQ", k), sign, -sign)
        return [hlo.select(is_current, pivot_row, others), hlo.select(is_current, pivot, pivots), sign]

    ones = [hlo.full((augmented.shape[0], rows, 1), 1, augmented.dtype) for rows in (order, 1)]
    x, pivots, sign = _for_each_column(order, [augmented, *ones], step)
    return x, pivots, sign


def _solve(name: str, matrix: Tensor, rhs: Tensor, adjoint: bool) -> Tensor:
    if 0 in rhs.shape:
        return rhs
    order = matrix.size(-1)
    x, pivots, _ = _eliminate(hlo.concatenate([_stacked(matrix, adjoint), _stacked(rhs)], 2), order)
    require_all(hlo.compare(hlo.unary("abs", pivots), "NE", 0), f"{name} is not invertible")
    return hlo.reshape(hlo.slice(x, {2: Range(order, rhs.shape[-1])}) / pivots, rhs.shape)


@op
def MatrixInverse(input: Matrices, adjoint: bool = False) -> Tensor:
    """The inverse of each matrix, or of its conjugate transpose."""
    places = indexing.count(_order("input", input))
    identity = hlo.select(hlo.compare(indexing.expand(places, 1), "EQ", places), hlo.constant(1, input.dtype), 0)
    return _solve("input", input, indexing.broadcast_to(identity, input.shape), adjoint)


def _require_rows(matrix: Tensor, rhs: Tensor) -> int:
    order = _order("matrix", matrix)
    require_least_rank(2, rhs=rhs)
    require(rhs.size(-2) == order, f"matrix and rhs must have equally many rows, got {matrix} and {rhs}")
    return order


@op
def MatrixSolve(matrix: Matrices, rhs: Matrices, adjoint: bool = False) -> Tensor:
    """The x for which `matrix @ x` is `rhs`."""
    _require_rows(matrix, rhs)
    require(same(matrix.shape[:-2], rhs.shape[:-2]), f"the batch shapes must be equal, got {matrix} and {rhs}")
    return _solve("matrix", matrix, rhs, adjoint)


@op
def MatrixTriangularSolve(matrix: Matrices, rhs: Matrices, lower: bool = True, adjoint: bool = False) -> Tensor:
    """MatrixSolve, which reads only one triangle of each matrix. The batches broadcast."""
    order = _require_rows(matrix, rhs)
    batch = hlo.broadcast_shape(matrix.shape[:-2], rhs.shape[:-2])
    matrix, rhs = (indexing.broadcast_to(x, batch + x.shape[-2:]) for x in (matrix, rhs))
    if 0 in rhs.shape:
        return rhs
    triangles, goes_down = _stacked(matrix, adjoint), lower != adjoint

    def step(done: Tensor, x: Tensor) -> list[Tensor]:
        k = done if goes_down else order - 1 - done
        column = _line(triangles, k, 2)
        solved = _line(x, k, 1) / _line(column, k, 1)
        rest = hlo.select(_places(order, 1, "GT" if goes_down else "LT", k), x - column * solved, x)
        return [hlo.select(_places(order, 1, "EQ", k), solved, rest)]

    return hlo.reshape(_for_each_column(order, [_stacked(rhs)], step)[0], rhs.shape)


@op
def Cholesky(input: Matrices) -> Tensor:
    """The lower triangle L for which `L @ adjoint(L)` is the input. NaNs, if that is not positive definite."""
    order = _order("input", input)
    if 0 in input.shape:
        return input

    def step(k: Tensor, x: Tensor, spoiler: Tensor) -> list[Tensor]:
        column = _line(x, k, 2)
        square = _line(hlo.unary("real", column) if x.dtype.kind == "c" else column, k, 1)
        root = _like(hlo.unary("sqrt", square), x)
        column = hlo.select(_places(order, 1, "EQ", k), root, column / root)
        rest = hlo.select(_places(order, 2, "GT", k), x - column * conjugate(hlo.transpose(column, (0, 2, 1))), x)
        spoiler = hlo.select(hlo.compare(square, "GT", 0), spoiler, np.nan)
        return [hlo.select(_places(order, 2, "EQ", k), column, rest), spoiler]

    matrices = _stacked(input)
    x, spoiler = _for_each_column(order, [matrices, hlo.full((matrices.shape[0], 1, 1), 0, input.dtype)], step)
    return hlo.reshape(hlo.select(_places(order, 1, "GE", indexing.count(order)), x + spoiler, 0), input.shape)


def _like(real: Tensor, x: Tensor) -> Tensor:
    """Real values in x's dtype, which may be complex."""
    return hlo.make_complex(real, hlo.constant(0, real.dtype)) if x.dtype.kind == "c" else real


def _determinant(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The product of the pivots, its sign and the logarithm of its magnitude."""
    order = _order("input", x)
    batch: Shape = x.shape[:-2]
    if 0 in x.shape:
        return hlo.full(batch, 1, x.dtype), hlo.full(batch, 1, x.dtype), hlo.full(batch, 0, np.finfo(x.dtype).dtype)
    _, pivots, sign = _eliminate(_stacked(x), order)
    pivots, sign = hlo.reshape(pivots, (*batch, order)), hlo.reshape(sign, batch)
    sizes, axes = hlo.unary("abs", pivots), (len(batch),)
    if x.dtype.kind == "c":
        signs = pivots / _like(hlo.select(hlo.compare(sizes, "EQ", 0), 1, sizes), x)
    else:
        signs = hlo.unary("sign", pivots)
    whole, sign = (sign * hlo.reduce(factors, "multiply", axes) for factors in (pivots, signs))
    return whole, sign, hlo.total(hlo.unary("log", sizes), axes)


@op
def MatrixDeterminant(input: Matrices) -> Tensor:
    """The determinant of each matrix."""
    whole, sign, logarithm = _determinant(input)
    # The product is the more precise, unless it has left the dtype's range on the way.
    size = hlo.unary("abs", whole)
    is_in_range = hlo.binary("and", hlo.compare(size, "GT", 0), hlo.compare(size, "LT", np.inf))
    return hlo.select(is_in_range, whole, sign * _like(hlo.unary("exponential", logarithm), input))


@op
def LogMatrixDeterminant(input: Matrices) -> LogDeterminant:
    """The sign of each determinant, and the logarithm of its magnitude."""
    _, sign, logarithm = _determinant(input)
    return LogDeterminant(sign, _like(logarithm, input))
