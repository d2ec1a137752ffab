"""Products whose weights arrive at run time, and those of bfloat16."""

import numpy as np
import pytest
from helpers import ARCHS, ONES, assert_close, check, codes, normal, xla_conv

import opkiln
from opkiln.compiler import runnable_archs
from opkiln.dialects.stablehlo import hlo
from opkiln.signature import BFLOAT16


def product(ops, a, b):
    return ops.MatMul(a=a, b=b)


def whole_product(ops, a, b):
    numbers = opkiln.DotDimensionNumbers("ij", "jk")
    return ops.XlaDotV2(lhs=a, rhs=b, dimension_numbers=numbers, precision_config=b"", preferred_element_type="int32")


def floats(dtype, *shapes):
    return [normal(*shape).astype(dtype) for shape in shapes]


PACKED_IN_TURN = [
    (product, *floats(np.float32, (1, 700), (700, 333))),
    (product, *floats(np.float32, (3, 40), (40, 9001))),
    (product, *floats(np.float32, (2, 20001), (20001, 330))),
    (product, *floats(BFLOAT16, (17, 130), (130, 410))),
    (lambda ops, x, w: xla_conv(ops, x, w), *floats(np.float32, (1, 3, 4, 21), (3, 3, 21, 350))),
    (product, *floats(np.float64, (50, 301), (301, 77))),
    (product, *floats(np.float16, (9, 300), (300, 131))),
    (product, *floats(BFLOAT16, (20, 602), (602, 150))),
    (whole_product, codes(7, 1200, dtype=np.uint8), codes(1200, 91)),
    (lambda ops, a, b: ops.BatchMatMulV2(x=a, y=b), *floats(np.float32, (5, 13, 200), (5, 200, 70))),
    (lambda ops, x, w: xla_conv(ops, x, w, lhs_dilation=[2, 2]), *floats(np.float32, (1, 2, 2, 40), (3, 2, 40, 50))),
]


@pytest.mark.parametrize("arch", ARCHS)
def test_weights_are_packed_as_they_are_used(arch):
    def together(ops, *arrays):
        return [layer(ops, *arrays[2 * i : 2 * i + 2]) for i, (layer, *_) in enumerate(PACKED_IN_TURN)]

    module = check(together, *(array for _, *arrays in PACKED_IN_TURN for array in arrays), arch=arch)
    assert [layer.detail.endswith("packing") for layer in module.manifest.layers] == [True] * len(PACKED_IN_TURN)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, BFLOAT16])
def test_a_product_with_one_column_is_a_weighted_sum(dtype):
    def layers(ops, a, b, x):
        y = ops.Conv2D(input=x, filter=normal(1, 1, 37, 1).astype(dtype), strides=ONES, padding="VALID")
        return (
            product(ops, a, b),
            ops.MatMul(a=ops.Transpose(x=b, perm=[1, 0]), b=a, transpose_b=True),
            ops.Relu(features=y),
        )

    arrays = floats(dtype, (9, 20011), (20011, 1), (2, 5, 6, 37))
    module = check(layers, *arrays, specs=[*arrays[:2], opkiln.TensorSpec((None, 5, 6, 37), dtype)])
    assert [layer.kernel for layer in module.manifest.layers] == ["reduction"] * 3


def test_truth_values_are_counted():
    a, b = normal(3, 200) > 0, normal(200, 90) > 0
    module = opkiln.compile(lambda a, b: hlo.matmul(a, b, np.dtype(np.int32)), a, b)
    assert np.array_equal(module(a, b), a.astype(int) @ b)


def test_packing_with_an_open_batch():
    b = normal(300, 250)
    module = check(product, normal(2, 300), b, specs=[opkiln.TensorSpec((None, 300)), b])
    assert module.manifest.layers[0].detail.endswith("packing")
    for a in (normal(rows, 300) for rows in (0, 1, 3000)):
        assert_close(module(a, b), product(opkiln.reference, a, b))


@pytest.mark.parametrize("stack", [(), (3,)])
def test_a_large_transposed_operand_is_read_where_it_lies(stack):
    def layer(ops, a, b):
        return ops.Relu(features=ops.BiasAdd(value=ops.BatchMatMulV2(x=a, y=b, adj_y=True), bias=normal(500)))

    module = check(layer, normal(*stack, 3, 400), normal(*stack, 500, 400))
    assert not module.manifest.layers[0].detail.endswith("packing")


@pytest.mark.skipif("znver4" not in runnable_archs(), reason="needs AVX-512 with bfloat16")
@pytest.mark.parametrize(("channels", "multiplier"), [(34, "bfloat16"), (33, "float32")])
def test_bfloat16_keeps_a_nan_to_its_own_windows(channels, multiplier):
    x, weights = floats(BFLOAT16, (2, 5, 9, channels), (1, 3, channels, 70))
    x[0, 2, 4, 0], x[1, 0, 0, -1] = np.nan, np.inf
    module = check(lambda ops, x: ops.Conv2D(input=x, filter=weights, strides=ONES, padding="VALID"), x, arch="znver4")
    assert module.manifest.layers[0].detail.startswith(multiplier)
