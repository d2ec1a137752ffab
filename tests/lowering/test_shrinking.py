"""Pixels that a later layer drops or merges are not convolved one by one."""

import numpy as np
import pytest
from helpers import assert_close, check, normal

import opkiln


def conv(ops, x, taps, outputs, stride=1, layout="NHWC"):
    weights = normal(taps, taps, x.shape[layout.index("C")], outputs)
    strides = [stride if axis in "HW" else 1 for axis in layout]
    return ops.Conv2D(input=x, filter=weights, strides=strides, padding="SAME", data_format=layout)


def block(ops, x, layout="NHWC"):
    y = conv(ops, ops.Relu(features=conv(ops, x, 3, 5, layout=layout)), 1, 6, layout=layout)
    return ops.Relu(features=ops.AddV2(x=ops.Mul(x=y, y=normal(1, *y.shape[1:3], 1)), y=x))


def results(module):
    return [layer.shapes.rpartition("float32")[2] for layer in module.manifest.layers]


@pytest.mark.parametrize("size", [9, 10, 11])
@pytest.mark.parametrize("stride", [2, 3])
def test_strides_move_up_through_a_residual_block(size, stride):
    def layers(ops, x):
        y = block(ops, x)
        return conv(ops, y, 1, 4, stride), conv(ops, y, 1, 7, stride)

    x, kept = normal(2, size, size, 6), -(-size // stride)
    x[0, 0, 0, 0], x[1, 4, 4, 1] = np.inf, np.nan
    module = check(layers, x, specs=[opkiln.TensorSpec((None, *x.shape[1:]))])
    assert results(module) == [f"[?, {kept}, {kept}, {channels}]" for channels in (5, 6, 4, 7)]


def test_strides_move_up_with_channels_first():
    module = check(lambda ops, x: conv(ops, block(ops, x, "NCHW"), 1, 4, 2, "NCHW"), normal(1, 6, 8, 9))
    assert results(module) == ["[1, 4, 5, 5]", "[1, 4, 5, 6]", "[1, 4, 5, 4]"]


@pytest.mark.parametrize("other", [lambda ops, y: y, lambda ops, y: conv(ops, y, 1, 4, 3)])
def test_pixels_that_something_else_reads_are_made_once(other):
    def layers(ops, x):
        y = block(ops, x)
        return conv(ops, y, 1, 4, 2), other(ops, y)

    assert results(check(layers, normal(1, 8, 8, 6)))[:3] == ["[1, 8, 8, 5]", "[1, 8, 8, 6]", "[1, 4, 4, 4]"]


@pytest.mark.parametrize("spread", [1, 2])
def test_a_strided_slice_of_a_convolution(spread):
    def layer(ops, x):
        sizes, strides = [1, 7 * spread, 8 * spread, 4], [1, spread, spread, 1]
        y = ops.Conv2DBackpropInput(
            input_sizes=sizes, filter=normal(3, 3, 4, 3), out_backprop=x, strides=strides, padding="SAME"
        )
        return ops.StridedSlice(input=y, begin=[0, 1, 2, 0], end=[1, 7, 6, 4], strides=[1, 4, 2, 1])

    assert (results(check(layer, normal(1, 7, 8, 3))) == ["[1, 2, 2, 4]"]) == (spread == 1)


@pytest.mark.parametrize(("taps", "first"), [(1, "pool"), (3, "convolution")])
def test_a_mean_moves_before_a_pointwise_layer(taps, first):
    def layers(ops, x):
        return ops.AvgPool(value=conv(ops, x, taps, 5), ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], padding="SAME")

    x = normal(2, 9, 10, 8)
    module = check(layers, x)
    assert module.manifest.layers[0].kind == first
    x[0, 0, 0, 0], x[0, 0, 1, 0], x[1, 4, 4, :2] = np.inf, -np.inf, np.inf
    assert_close(module(x), layers(opkiln.reference, x))


def test_sentinels_do_not_overflow_in_a_pool_that_is_moved_first():
    def transition(ops, x):
        weights = normal(1, 1, 8, 4) / 100
        y = ops.Conv2D(input=x, filter=weights * np.float32(np.arange(8) > 0)[:, None], strides=[1] * 4, padding="SAME")
        return ops.AvgPool(value=y, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID")

    x = normal(1, 4, 4, 8)
    x[..., 0] = np.finfo(np.float32).min
    check(transition, x)
