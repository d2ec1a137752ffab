"""What single ops do not show: fusion across ops, and the extremes of the kernels."""

import numpy as np
import pytest
from helpers import ARCHS, ONES, check, codes, normal, passes, xla_conv

import opkiln
from opkiln.lowering import targets


def conv(ops, x, *shape, padding="SAME", seed=0):
    return ops.Conv2D(input=x, filter=normal(*shape, seed=seed), strides=ONES, padding=padding)


def quantized(ops, x, weights, top, op="QuantizedConv2DAndReluAndRequantize", **more):
    ranges = {
        "min_input": 0.0,
        "max_input": 255.0,
        "min_filter": -127.0,
        "max_filter": 127.0,
        "min_freezed_output": 0.0,
    }
    arguments = {"input": x, "filter": weights, "max_freezed_output": top, "strides": ONES, "padding": "VALID"}
    return getattr(ops, op)(**ranges | arguments | more)


def test_pad_bias_sum_and_relu_take_no_pass():
    def block(ops, x):
        padded = ops.Pad(input=x, paddings=[[0, 0], [1, 1], [1, 1], [0, 0]])
        y = ops.BiasAdd(value=conv(ops, padded, 3, 3, 24, 24, padding="VALID"), bias=normal(24))
        return ops.Relu(features=ops.AddV2(x=conv(ops, x, 1, 1, 24, 24), y=y))

    check(block, normal(1, 5, 5, 24))
    assert passes(block, normal(1, 5, 5, 24)) == ["flow.dispatch"] * 2


def test_dequantize_pad_quantize_takes_no_pass():
    def first(ops, x):
        return quantized(ops, x, codes(1, 1, 16, 32), 255.0 * 256)

    def chain(ops, x):
        q = first(ops, x)
        real = ops.Dequantize(input=q.output, min_range=q.min_output, max_range=q.max_output, mode="SCALED")
        padded = ops.Pad(input=real, paddings=[[0, 0], [1, 1], [1, 1], [0, 0]])
        again = ops.QuantizeV2(
            input=padded, min_range=0.0, max_range=255.0 * 256, T="quint8", mode="SCALED", round_mode="HALF_TO_EVEN"
        )
        return quantized(ops, again.output, codes(3, 3, 32, 16), 255.0 * 512).output

    x = codes(1, 4, 4, 16, dtype=np.uint8)
    check(chain, x, op="Quantized")
    for arch in targets.CPUS:
        # Some multipliers need the first input converted. After that, only the two layers may take a pass.
        assert len(passes(chain, x, arch=arch)) == len(passes(first, x, arch=arch)) + 1, arch


def test_values_inside_a_fused_chain_stay_available():
    def branches(ops, x, gate):
        y = conv(ops, x, 3, 3, 5, 20)
        z = ops.Relu(features=y)
        pooled = ops.MaxPool(input=z, ksize=[1, 3, 3, 1], strides=ONES, padding="SAME")
        return y, z, ops.AddV2(x=z, y=pooled), ops.AddV2(x=y, y=y), ops.AddV2(x=pooled, y=gate)

    check(branches, normal(2, 6, 6, 5), normal(2, 1, 1, 20))


def test_a_pad_that_is_not_zero_is_kept():
    def shifted(ops, x):
        return conv(ops, ops.AddV2(x=ops.Pad(input=x, paddings=[[0, 0], [2, 1], [1, 0], [0, 0]]), y=1.0), 3, 3, 4, 4)

    check(shifted, normal(1, 4, 4, 4))


@pytest.mark.parametrize("channels", [3, 37])
def test_a_transposed_depthwise_layer_multiplies_no_inserted_zeros(channels):
    def layers(ops, x):
        forms = [((3, 3), [2, 2], [1, 1]), ((4, 5), [3, 2], [1, 1]), ((2, 19), [1, 4], [2, 1])]
        same = {"padding": [[2, 1], [3, -1]], "feature_group_count": channels}
        return [xla_conv(ops, x, normal(*k, 1, channels), lhs_dilation=n, rhs_dilation=d, **same) for k, n, d in forms]

    x = normal(2, 6, 31, channels)
    x[0, 0, 0, 0], x[1, 3, 15, -1] = np.nan, np.inf
    check(layers, x)
    assert passes(layers, x) == ["flow.dispatch"] * 3


@pytest.mark.parametrize("kernels", [True, False])
def test_a_pad_before_a_transposed_convolution(kernels):
    def layer(ops, x):
        padded = ops.Pad(input=x, paddings=[[0, 0], [1, 2], [1, 0], [0, 0]])
        return xla_conv(ops, padded, normal(3, 3, 3, 5), lhs_dilation=[2, 3])

    check(layer, normal(2, 4, 4, 3), kernels=kernels)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("extreme", [np.uint8(255), np.int8(-128)])
def test_int8_sums_do_not_saturate(arch, extreme):
    """Products of one sign cancel those of the other to leave a few units, and each unit is a code."""
    weights = np.concatenate([np.full((3, 3, 128, 40), -128), np.full((3, 3, 129, 40), 127)], 2).astype(np.int8)
    x, leftover = np.full((1, 12, 12, 257), extreme), -9 * int(extreme)
    bias = np.arange(40, dtype=np.int32) - leftover
    ranges = {"max_input": 255.0 if extreme > 0 else 127.0, "bias": bias}
    op = "QuantizedConv2DWithBiasAndReluAndRequantize"
    module = opkiln.compile(lambda x: quantized(opkiln.raw_ops, x, weights, 255.0, op, **ranges).output, x, arch=arch)
    assert (module(x) == np.arange(40)).all()


def test_halves_round_to_even():
    x = np.arange(64, dtype=np.uint8).reshape(1, 8, 8, 1)
    y = quantized(opkiln.raw_ops, x, np.ones((1, 1, 1, 1), np.int8), 510.0).output
    assert np.array_equal(y, np.rint(x / 2))


def test_long_float_sums_stay_accurate():
    a, b = np.full((3, 200_003), 0.1, np.float32), np.full((200_003, 5), 0.7, np.float32)
    check(lambda ops, a, b: ops.MatMul(a=a, b=b), a, b)
    check(lambda ops, x: ops.Mean(input=x, axis=[0]), b)
    check(lambda ops, x: ops.Mean(input=x, axis=[1]), a)
