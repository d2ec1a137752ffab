"""Drawn cases for inverses, determinants, factorisations and solves."""

import numpy as np

from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.elementwise import dtypes_of
from opkiln.signature import Array


def _matrices(draw: Draw, is_pivoted: bool = True) -> Array:
    """Well conditioned, so that any sound method is within the tolerance. Most fail without pivoting."""
    order, dtype = draw.extent() if draw.large else min(draw.extent(), 5), draw.dtype(dtypes_of("MatrixInverse"))
    batch = [draw.batch(), draw.between(1, 2)][: draw.mostly(1, 0, 2)]
    shape = [*batch, order, order]
    noise = draw.array(shape, dtype) * (draw.rng.random(shape) < 0.7) / (4 * np.sqrt(max(order, 1)))
    x = noise + np.eye(order) * draw.one_of(1.25, 1.5)
    for place in np.ndindex(*batch) if is_pivoted else ():
        x[place] = draw.rng.permutation(x[place] * draw.rng.choice([-1, 1], (order, 1)))
    return np.asarray(x, dtype)


def _with_junk_above(x: Array, draw: Draw) -> Array:
    return np.asarray(np.tril(x) + np.triu(draw.array(x.shape, x.dtype), 1))


def _positive_definite(draw: Draw) -> Arguments:
    x = _matrices(draw)
    return {"input": _with_junk_above(x @ x.swapaxes(-1, -2).conj(), draw)}


def _system(draw: Draw) -> Arguments:
    x = _matrices(draw)
    return {"matrix": x, "rhs": draw.array([*x.shape[:-1], draw.channels()], x.dtype), "adjoint": draw.chance(0.5)}


def _triangular_system(draw: Draw) -> Arguments:
    x, lower = _with_junk_above(_matrices(draw, is_pivoted=False), draw), draw.chance(0.5)
    batch = draw.one_of(x.shape[:-2], x.shape[:-2], (), (2, *x.shape[:-2]))
    rhs = draw.array([*batch, x.shape[-1], draw.channels()], x.dtype)
    return {
        "matrix": x if lower else x.swapaxes(-1, -2).copy(),
        "rhs": rhs,
        "lower": lower,
        "adjoint": draw.chance(0.5),
    }


GENERATORS: dict[str, CaseGenerator] = {
    "Cholesky": _positive_definite,
    "LogMatrixDeterminant": lambda draw: {"input": _matrices(draw)},
    "MatrixDeterminant": lambda draw: {"input": _matrices(draw)},
    "MatrixInverse": lambda draw: {"input": _matrices(draw), "adjoint": draw.chance(0.5)},
    "MatrixSolve": _system,
    "MatrixTriangularSolve": _triangular_system,
}
