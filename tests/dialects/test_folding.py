"""Known values are computed at compile time, to the same results, and constants do not blow up."""

import numpy as np
import pytest
from helpers import assert_close, normal

import opkiln
from opkiln import raw_ops
from opkiln.conformance import cases
from opkiln.conformance.cases import arrays, elementwise, indexed, reductions
from opkiln.dialects.stablehlo.program import flatten

# Products are left to the kernels.
UNFOLDED = {"BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"}


@pytest.mark.parametrize("family", [arrays, elementwise, indexed, reductions], ids=lambda family: family.__name__)
def test_constants_fold_to_tensorflows_results(family):
    def folds(x):
        for op in sorted(family.GENERATORS.keys() - UNFOLDED):
            for case in cases.recorded(op):
                if case.expected is not None:
                    results = [y.array for y in flatten(getattr(raw_ops, op)(**case.arguments))]
                    assert all(y is not None for y in results), case
                    assert_close(results, case.expected, op)
        return x

    opkiln.lower(folds, normal(1))


ROW = normal(1, 4096)
LARGE = {
    "Fill": lambda: raw_ops.Exp(x=raw_ops.Fill(dims=[4096, 4096], value=1.0)) + 1,
    "Tile": lambda: raw_ops.Tile(input=ROW, multiples=[4096, 1]),
    "BroadcastTo": lambda: raw_ops.BroadcastTo(input=ROW, shape=[4096, 4096]),
    "Mul": lambda: raw_ops.Mul(x=ROW, y=ROW.T),
    "Pad": lambda: raw_ops.Pad(input=ROW, paddings=[[0, 4095], [0, 0]]),
    "ConcatV2": lambda: raw_ops.ConcatV2(values=[ROW, raw_ops.Fill(dims=[4095, 4096], value=1.0)], axis=0),
    "Range": lambda: raw_ops.Range(start=0, limit=2**24, delta=1),
    "OneHot": lambda: raw_ops.OneHot(indices=np.arange(4096), depth=4096, on_value=1.0, off_value=0.0),
    "MatrixDiag": lambda: raw_ops.MatrixDiag(diagonal=ROW),
}


@pytest.mark.parametrize("op", LARGE)
def test_small_constants_do_not_make_large_ones(op):
    lowered = opkiln.lower(lambda _: LARGE[op](), normal(1))
    assert np.prod(lowered.outputs[0].shape) == 2**24 and len(lowered.bytecode) < 10 * ROW.nbytes
