"""The kernels that choose among values: TopK, and the gradient of a max pool."""

import numpy as np
import pytest
from helpers import assert_close, check, codes, normal

import opkiln
from opkiln.compiler import runnable_archs


def kernels(module):
    return {name.rpartition("_")[0] for name in module.manifest.executables}


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64])
def test_the_largest_of_extreme_and_ordered_integers(dtype):
    x, ends = codes(5, 333, dtype=dtype), np.iinfo(dtype)
    x[0], x[1], x[2], x[3] = ends.min, ends.max, np.sort(x[2]), np.sort(x[3])[::-1]
    module = check(lambda ops, x: [ops.TopKV2(input=x, k=k) for k in (1, 2, 7, 16, 333)], x, op="TopKV2")
    assert ("largest" in kernels(module)) == (dtype != np.int64)


@pytest.mark.parametrize("arch", runnable_archs()[:2])
@pytest.mark.parametrize(("window", "stride"), [(3, 2), (2, 3), (5, 1)])
def test_the_first_maximum_or_nan_gets_the_gradient(window, stride, arch):
    def gradient(ops, x, dy):
        pool = {"ksize": [1, window, window, 1], "strides": [1, stride, stride, 1], "padding": "SAME"}
        return ops.MaxPoolGrad(orig_input=x, orig_output=dy, grad=dy, **pool)

    x, dy = np.round(normal(3, 11, 14, 37)), normal(3, -(-11 // stride), -(-14 // stride), 37)
    x[0, :6], x[1, 3:5, 4:6, ::2], dy[2, 1, 1] = -np.inf, np.nan, np.inf
    specs = [opkiln.TensorSpec((None, *array.shape[1:])) for array in (x, dy)]
    module = check(gradient, x, dy, specs=specs, arch=arch)
    assert kernels(module) == {"max_gradient"}
    assert_close(module(x[1:2], dy[1:2]), gradient(opkiln.reference, x[1:2], dy[1:2]))
