"""The kernels that choose among values: TopK, gathers, blends, and the gradient of a max pool."""

import numpy as np
import pytest
from helpers import FLOAT_ARCHS, assert_close, check, codes, normal

import opkiln


def kernels(module):
    return {name.rpartition("_")[0] for name in module.manifest.executables}


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64])
def test_the_largest_of_extreme_and_ordered_integers(dtype):
    x, ends = codes(5, 333, dtype=dtype), np.iinfo(dtype)
    x[0], x[1], x[2], x[3] = ends.min, ends.max, np.sort(x[2]), np.sort(x[3])[::-1]
    module = check(lambda ops, x: [ops.TopKV2(input=x, k=k) for k in (1, 2, 7, 16, 333)], x, op="TopKV2")
    assert ("top_k" in kernels(module)) == (dtype != np.int64)


@pytest.mark.parametrize("arch", FLOAT_ARCHS[-2:])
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


def test_rows_by_indices_that_arrive_at_run_time():
    table, indices = normal(50, 7, 33), np.array([[3, 49, 0], [48, 3, 1]], np.int32)
    module = opkiln.compile(lambda *xs: opkiln.raw_ops.GatherV2(params=xs[0], indices=xs[1], axis=0), table, indices)
    assert "gather" in kernels(module)
    assert np.array_equal(module(table, indices), table[indices])
    with pytest.raises(opkiln.Error, match="below 50, got 3000000"):
        module(table, indices * 10**6)


@pytest.mark.parametrize("arch", FLOAT_ARCHS[-2:])
@pytest.mark.parametrize("channels", [3, 23, 70])
def test_a_blend_reads_only_its_own_pixels(channels, arch):
    def resizes(ops, x):
        return ops.ResizeArea(images=x, size=[7, 9]), ops.ResizeBicubic(images=x, size=[25, 8])

    x = normal(2, 16, 22, channels)
    x[0, -1, -1, 0], x[1, 0, 0, -1] = np.nan, np.nan
    module = check(resizes, x, specs=[opkiln.TensorSpec((None, *x.shape[1:]))], arch=arch)
    assert kernels(module) == {"gather"}


def test_the_mean_of_a_long_row_stays_accurate():
    check(lambda ops, x: ops.ResizeArea(images=x, size=[1, 1]), np.full((1, 1, 30000, 2), 0.7, np.float32))
