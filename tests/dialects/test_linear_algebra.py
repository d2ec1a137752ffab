"""What the conformance cases, which are all well conditioned, do not show of inverses and determinants."""

import numpy as np
import pytest
from helpers import check

import opkiln
from opkiln import TensorSpec, raw_ops

SINGULAR = np.float32([[1, 2], [2, 4]])


def test_a_singular_matrix_has_no_inverse():
    module = check(lambda ops, x: ops.MatrixInverse(input=x), np.float32([[0, 2], [1, 0]]))
    with pytest.raises(opkiln.Error, match="MatrixInverse: input is not invertible"):
        module(SINGULAR)


def test_only_a_matrix_that_is_not_positive_definite_gives_nans():
    factors = raw_ops.Cholesky(input=np.stack([SINGULAR, 4 * np.eye(2, dtype=np.float32)]))
    np.testing.assert_array_equal(factors, [[[np.nan, 0], [np.nan, np.nan]], [[2, 0], [0, 2]]])


def test_determinants_that_are_zero_or_overflow_on_the_way():
    x = np.float32([np.ones((4, 4)), np.diag([1e25, -1e25, 1e-25, 1e-25])])
    np.testing.assert_allclose(raw_ops.MatrixDeterminant(input=x), [0, -1], 1e-4)


def test_the_program_does_not_grow_with_the_matrix():
    def lines(order):
        return str(opkiln.lower(lambda x: raw_ops.MatrixInverse(input=x), TensorSpec((order, order)))).count("\n")

    assert 20 < lines(500) < 1.2 * lines(5)
