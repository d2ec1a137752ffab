"""What drawn cases cannot show: each element's own precision over a function's whole domain, and opkiln's own
answers where TensorFlow has none."""

import numpy as np
import pytest
from helpers import check, normal

import opkiln
from opkiln import raw_ops, reference

UNARY = """Exp Expm1 Log Log1p Sigmoid Tanh Softplus Elu Erf Erfc Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh
Atanh Lgamma Digamma"""
BINARY = "Pow Atan2 Mod FloorMod"
EDGES = [0, -0.0, 1, -1, 2, -2, 3, 0.5, -1.5, 88, 89, -100, 1e30, -1e30, 1e-30, np.pi, np.inf, -np.inf, np.nan]
# These have zeros that no formula keeps exact, so near them the error is judged against 1.
ABSOLUTE = ("Lgamma", "Digamma")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_functions_are_precise_at_every_scale(dtype, tolerance):
    rng = np.random.default_rng(0)
    scales = np.concatenate([np.full(1000, 3), 10 ** rng.uniform(-12, 12, 1000)])
    x = np.concatenate([np.repeat(EDGES, len(EDGES)), scales * rng.standard_normal(2000)]).astype(dtype)
    y = np.concatenate([np.tile(EDGES, len(EDGES)), 3 * rng.standard_normal(2000)]).astype(dtype)

    def calls(ops, x, y):
        unary = {op: {"features" if op in ("Softplus", "Elu") else "x": x} for op in UNARY.split()}
        every = unary | {op: {"x": x, "y": y} for op in BINARY.split()}
        return {op: getattr(ops, op)(**arguments) for op, arguments in every.items()}

    results = opkiln.compile(lambda x, y: list(calls(raw_ops, x, y).values()), x, y)(x, y)
    for got, (op, expected) in zip(results, calls(reference, x, y).items(), strict=True):
        floor = tolerance if op in ABSOLUTE else 2 * np.finfo(dtype).tiny
        np.testing.assert_allclose(got, expected, tolerance, floor, err_msg=op)


def test_floats_out_of_range_saturate_as_integers():
    x = np.float32([np.nan, np.inf, -np.inf, 1e20, -1e20, 2.0**31, -(2.0**31), 256, 255.9, -1.5, -0.5])
    dtypes = ("int8", "uint8", "int32", "uint32", "int64", "uint64")
    module = check(lambda ops, x: [ops.Cast(x=x, DstT=dtype) for dtype in dtypes], x, op="Cast")
    assert module(x)[1].tolist() == [0, 255, 0, 255, 0, 255, 0, 255, 255, 0, 0]


def test_the_largest_of_a_long_row_with_ties():
    x = np.round(normal(2, 20000))
    check(lambda ops, x: [ops.TopKV2(input=x, k=k) for k in (1, 100)], x, op="TopKV2")


def test_equal_numbers_of_two_types_are_different_calls():
    counts = [raw_ops.Range(start=start, limit=2, delta=1) for start in (0, 0.0, np.int64(0))]
    assert [(x.dtype, x.tolist()) for x in counts] == [(dtype, [0, 1]) for dtype in ("int32", "float32", "int64")]
