"""Inverses, determinants, factorisations and solves."""

from typing import Any, NamedTuple

import numpy as np

from opkiln.conformance.reference.values import Array, raw_op, tensor, tensors, widen


class LogDeterminant(NamedTuple):
    sign: Array
    log_abs_determinant: Array


def _wide(x: Array, adjoint: bool = False) -> Array:
    return widen(x).swapaxes(-1, -2).conj() if adjoint else widen(x)


@raw_op
def MatrixInverse(input: Any, adjoint: bool = False) -> Array:
    return np.asarray(np.linalg.inv(_wide(x := tensor(input), adjoint)), x.dtype)


@raw_op
def MatrixSolve(matrix: Any, rhs: Any, adjoint: bool = False) -> Array:
    a, b = tensors(matrix, rhs)
    return np.asarray(np.linalg.solve(_wide(a, adjoint), widen(b)), a.dtype)


@raw_op
def MatrixTriangularSolve(matrix: Any, rhs: Any, lower: bool = True, adjoint: bool = False) -> Array:
    a, b = tensors(matrix, rhs)
    return MatrixSolve(matrix=np.tril(a) if lower else np.triu(a), rhs=b, adjoint=adjoint)


@raw_op
def Cholesky(input: Any) -> Array:
    x = tensor(input)
    result = np.tril(np.full(x.shape, np.nan, x.dtype))
    for place in np.ndindex(x.shape[:-2]):
        if (np.linalg.eigvalsh(widen(x[place])) > 0).all():
            result[place] = np.linalg.cholesky(widen(x[place]))
    return result


@raw_op
def MatrixDeterminant(input: Any) -> Array:
    return np.asarray(np.linalg.det(widen(x := tensor(input))), x.dtype)


@raw_op
def LogMatrixDeterminant(input: Any) -> LogDeterminant:
    x = tensor(input)
    return LogDeterminant(*(np.asarray(part, x.dtype) for part in np.linalg.slogdet(widen(x))))
