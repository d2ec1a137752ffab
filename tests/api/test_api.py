import re

import ml_dtypes
import numpy as np
import pytest
from helpers import ONES, assert_close, check, codes, normal, python, xla_conv

import opkiln
from opkiln import raw_ops, reference


def conv(ops, x, w):
    return ops.Conv2D(input=x, filter=w, strides=ONES, padding="SAME")


def test_eager_call_compiles_once_for_new_values(compiles):
    for seed in range(3):
        x, w = normal(1, 5, 7, 3, seed=seed), normal(3, 3, 3, 11, seed=seed)
        assert_close(conv(raw_ops, x, w), conv(reference, x, w))
    assert len(compiles) == 1


def test_eager_ranges_are_run_time_values(compiles):
    x = codes(3, 13, dtype=np.uint8)
    for top in (1.0, np.float64(6), np.float32(2), 3):
        arguments = {"input": x, "min_range": 0, "max_range": top}
        assert_close(raw_ops.Dequantize(**arguments), reference.Dequantize(**arguments))
    assert len(compiles) == 1


def test_results_come_as_tensorflow_gives_them():
    parts = raw_ops.XlaSplitND(input=[1, 2, 3], N=1, num_splits=[1], name="whole")
    assert type(parts) is list and parts[0].dtype == np.int32 and parts[0].tolist() == [1, 2, 3]
    result = raw_ops.QuantizeV2(input=[0.0, 1.0], min_range=0.0, max_range=1.0, T="quint8")
    assert result._fields == ("output", "output_min", "output_max")
    assert result.output.tolist() == [0, 255] and result.output_max == 1


def test_python_numbers_take_the_other_operands_dtype():
    total = raw_ops.AddV2(x=1, y=np.array([2], ml_dtypes.bfloat16))
    assert total.dtype == ml_dtypes.bfloat16 and total[0] == 3


def test_jit_specialises_and_keeps_structure(compiles):
    traced = []

    @opkiln.jit
    def halves(x, scale):
        traced.append(x.shape)
        return x * scale, raw_ops.XlaSplitND(input=x, N=2, num_splits=[2])

    for size in (4, 4, 6):
        x = normal(size)
        scaled, parts = halves(x, scale=2.0)
        assert type(parts) is list and np.array_equal(scaled, 2 * x) and np.array_equal(np.concatenate(parts), x)
    assert traced == [(4,), (6,)] and len(compiles) == 2


def test_jit_inside_a_compiled_function_is_inlined():
    inner = opkiln.jit(lambda x: raw_ops.Relu(features=x))
    assert opkiln.compile(lambda x: inner(x) + 1, np.float32([0, 0]))([-1, 2]).tolist() == [1, 3]


def test_lowered_text_is_stablehlo_alone():
    def layer(x):
        paddings = [[0, 0], [1, 1], [1, 1], [0, 0]]
        return raw_ops.FusedResizeAndPadConv2D(
            input=x,
            size=[8, 8],
            paddings=paddings,
            filter=normal(3, 3, 2, 2),
            mode="REFLECT",
            strides=ONES,
            padding="VALID",
        )

    text = opkiln.lower(layer, opkiln.TensorSpec((1, 4, 4, 2))).stablehlo
    assert set(re.findall(r'= "?(\w+)\.', text)) == {"stablehlo"}
    assert "stablehlo.convolution" in text and "opkiln.resize_bilinear" in text


def test_known_values_fold():
    text = opkiln.lower(lambda x: x + raw_ops.Relu(features=raw_ops.AddV2(x=[-3.0, 1.0], y=1.0)), normal(2)).stablehlo
    assert "maximum" not in text and "[0.000000e+00, 2.000000e+00]" in text


def test_a_constant_is_read_when_the_op_is_called():
    def reuse(x):
        buffer = np.ones(2, np.float32)
        first = raw_ops.Identity(input=buffer)
        buffer[:] = 5
        return x + first

    assert opkiln.compile(reuse, normal(2))([0, 0]).tolist() == [1, 1]


@pytest.mark.parametrize("kernels", [True, False])
def test_an_open_batch(kernels):
    def network(ops, x):
        y = ops.Relu(features=ops.BiasAdd(value=conv(ops, x, normal(3, 3, 3, 20)), bias=normal(20)))
        if kernels:
            y = ops.MaxPool(input=y, ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], padding="SAME")
        return ops.MatMul(a=ops.Mean(input=y, axis=[1, 2]), b=normal(20, 7))

    module = check(network, normal(2, 9, 9, 3), specs=[opkiln.TensorSpec((None, 9, 9, 3))], kernels=kernels)
    assert module.outputs[0].shape == (None, 7)
    for batch in (0, 1, 37):
        assert_close(module(normal(batch, 9, 9, 3)), network(reference, normal(batch, 9, 9, 3)))


def test_every_image_of_a_batch_is_resized_on_its_own():
    def layer(ops, x):
        return ops.FusedResizeAndPadConv2D(
            input=x,
            size=[5, 6],
            paddings=np.zeros((4, 2), int),
            filter=normal(1, 1, 2, 3),
            mode="SYMMETRIC",
            strides=[1, 4, 4, 1],
            padding="VALID",
        )

    y = check(layer, normal(3, 2, 2, 2))(normal(3, 2, 2, 2))
    assert not np.allclose(y[0], y[1])


def test_unpacked_proto_lists_are_read():
    unpacked = bytes.fromhex("1802 2003 3000 3001 4003 5003 5801 5802 6001 6002")
    x, w = normal(1, 4, 4, 2), normal(2, 2, 2, 3)
    assert_close(xla_conv(raw_ops, x, w, dimension_numbers=unpacked), xla_conv(reference, x, w))


def test_helper_gives_tensorflows_bytes():
    serialized = opkiln.ConvDimensionNumbers("NHWC", "HWIO", "NHWC").SerializeToString()
    assert serialized.hex() == "1802200332020001400350035a02010262020102"
    assert opkiln.PrecisionConfig("HIGHEST", "HIGHEST").SerializeToString().hex() == "0a020202"


def test_importing_opkiln_loads_nothing_heavy():
    python("import opkiln, sys; assert not {'iree', 'numpy'} & set(sys.modules)")
