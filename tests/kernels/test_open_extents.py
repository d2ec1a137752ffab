"""One module of generated kernels serves every size, with each version that it holds."""

import ctypes
import mmap
import random

import numpy as np
import pytest
from helpers import ARCHS, ONES, assert_close, codes, normal, xla_conv

import opkiln
from opkiln.dialects.stablehlo.program import flatten

IMAGES = [(1, 3, 3), (2, 7, 10), (1, 34, 17), (3, 4, 53), (1, 131, 94), (0, 5, 6)]


def before_a_guard_page(array):
    """A copy that ends where memory does, so that a read past its end stops the test."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def serve(layers, specs, calls, op="Conv2D", **options):
    """Compile all the layers into one module, and compare each call with the references."""

    def function(ops, *xs):
        return [layer(ops, *xs) for layer in layers]

    module = opkiln.compile(lambda *xs: function(opkiln.raw_ops, *xs), *specs, **options)
    for arrays in calls:
        results = flatten(module(*map(before_a_guard_page, arrays)))
        for got, expected in zip(results, flatten(function(opkiln.reference, *arrays)), strict=True):
            assert_close(got, expected, op)
    assert all(layer.kernel for layer in module.manifest.layers), module.manifest.layers
    return module


def serve_images(layers, channels, make=normal, sizes=IMAGES, **options):
    spec = opkiln.TensorSpec((None, None, None, channels), make(1).dtype)
    return serve(layers, [spec], [[make(*size, channels)] for size in sizes], **options)


def conv(taps, depth, outputs, stride=1, dilation=1, padding="SAME"):
    w, bias = normal(taps, taps, depth, outputs), normal(outputs)
    settings = {"strides": [1, stride, stride, 1], "dilations": [1, dilation, dilation, 1], "padding": padding}
    return lambda ops, x: ops.Relu(features=ops.BiasAdd(value=ops.Conv2D(input=x, filter=w, **settings), bias=bias))


def scaled(ops, x, factors, offsets=0):
    """Its height and width, times some numbers."""
    size = ops.StridedSlice(input=ops.Shape(input=x), begin=[1], end=[3], strides=[1])
    return ops.AddV2(x=ops.Mul(x=size, y=np.int32(factors)), y=np.int32(offsets))


CONVOLUTIONS = {
    "plain": (40, [conv(3, 40, 36), conv(1, 40, 24), conv(3, 40, 17, padding="VALID")]),
    "strided": (32, [conv(3, 32, 32, stride=2), conv(1, 32, 48, stride=2), conv(5, 32, 16, stride=3)]),
    "dilated": (32, [conv(3, 32, 24, dilation=2), conv(3, 16, 32)]),
    "stem": (3, [conv(7, 3, 32, stride=2), conv(3, 3, 16)]),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    channels, layers = CONVOLUTIONS[name]
    module = serve_images(layers, channels)
    assert name == "strided" or "winograd" in str(module.manifest.layers)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_any_candidate(name, pick_kernels):
    rng = random.Random(1)
    pick_kernels(rng.choice)
    serve_images(CONVOLUTIONS[name][1][:2], CONVOLUTIONS[name][0], sizes=IMAGES[:4])


def test_paired_products(any_zen):
    module = serve_images([conv(1, 256, 128)], 256, arch="znver5")
    assert "paired" in str(module.manifest.layers)


def test_a_deep_layer_has_versions_for_small_and_large_images():
    module = serve_images([conv(3, 256, 256, stride=1)], 256, sizes=[(1, 1, 1), (1, 2, 3), (1, 9, 8), (1, 40, 37)])
    assert module.manifest.layers[0].kernel == "winograd"

    def deep(ops, x):
        return conv(3, 256, 256)(ops, ops.MaxPool(input=x, ksize=ONES, strides=[1, 16, 16, 1], padding="SAME"))

    module = serve_images([deep], 256, sizes=[(1, n, n + 3) for n in (1, 30, 70, 150, 330)])
    assert module.manifest.layers[1].detail.startswith("by size")


@pytest.mark.parametrize("arch", ARCHS[-2:])
def test_bytes(arch):
    def layer(taps, stride, depth=32):
        return lambda ops, x: ops.XlaConvV2(
            lhs=x,
            rhs=codes(taps, taps, depth, 32),
            window_strides=[stride] * 2,
            padding=[[1, 1], [2, 0]],
            lhs_dilation=[1, 1],
            rhs_dilation=[1, 1],
            feature_group_count=32 // depth,
            dimension_numbers=opkiln.ConvDimensionNumbers("NHWC", "HWIO", "NHWC"),
            precision_config=b"",
            preferred_element_type="int32",
        )

    serve_images([layer(3, 1), layer(3, 2), layer(1, 1), layer(3, 1, depth=1)], 32, codes, arch=arch)


def test_weights_at_run_time():
    specs = [opkiln.TensorSpec((None, None, None, 320)), opkiln.TensorSpec((1, 1, 320, 256)), normal(3, 3, 320, 16)]
    layers = [
        lambda ops, x, w, v: ops.Conv2D(input=x, filter=w, strides=ONES, padding="SAME"),
        lambda ops, x, w, v: ops.Conv2D(input=x, filter=v, strides=ONES, padding="SAME"),
    ]
    serve(layers, specs, [[normal(*size, 320), normal(1, 1, 320, 256), specs[2]] for size in IMAGES[:4]])


@pytest.mark.parametrize("channels", [3, 44])
def test_windows_that_keep_channels_apart(channels):
    def depthwise(taps, stride, dilation=1):
        settings = {"strides": [1, stride, stride, 1], "dilations": [1, dilation, dilation, 1], "padding": "SAME"}
        return lambda ops, x: ops.DepthwiseConv2dNative(input=x, filter=normal(taps, taps, channels, 1), **settings)

    pools = [
        lambda ops, x: ops.MaxPool(input=x, ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], padding="SAME"),
        lambda ops, x: ops.AvgPool(value=x, ksize=[1, 2, 3, 1], strides=ONES, padding="VALID"),
        lambda ops, x: ops.AvgPool(value=x, ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], padding="SAME"),
    ]
    serve_images([depthwise(3, 1), depthwise(5, 2), depthwise(3, 1, dilation=4), *pools], channels)


@pytest.mark.parametrize("length", [None, 5000])
def test_a_long_lone_row_is_shared_out(length):
    def layer(ops, x):
        return ops.DepthwiseConv2dNative(input=x, filter=normal(1, 7, 20, 1), strides=ONES, padding="SAME")

    lengths = [length] if length else [3, 1024, 1025, 5000]
    serve([layer], [opkiln.TensorSpec((2, 1, length, 20))], [[normal(2, 1, n, 20)] for n in lengths])


def test_transposed_convolutions():
    def layer(taps, depth, stride):
        def transposed(ops, x):
            shape = ops.Mul(x=ops.Shape(input=x), y=np.int32([1, stride, stride, 1]))
            shape = ops.Sub(x=shape, y=np.int32([0, 1, 0, 0]))
            gradient = ops.DepthwiseConv2dNativeBackpropInput if depth == 1 else ops.Conv2DBackpropInput
            strides, w = [1, stride, stride, 1], normal(taps, taps, 32, depth)
            return gradient(input_sizes=shape, filter=w, out_backprop=x, strides=strides, padding="SAME")

        return transposed

    dilating = lambda ops, x: xla_conv(ops, x, normal(3, 3, 32, 8), lhs_dilation=[2, 3], window_strides=[2, 1])  # noqa: E731
    serve_images([layer(4, 32, 2), layer(3, 32, 2), layer(3, 1, 2), dilating], 32)


@pytest.mark.parametrize(("taps", "stride", "depth"), [(3, 1, 32), (3, 2, 32), (1, 1, 32), (3, 1, 1)])
def test_filter_gradients(taps, stride, depth):
    def gradient(ops, x, dy):
        op = ops.DepthwiseConv2dNativeBackpropFilter if depth == 1 else ops.Conv2DBackpropFilter
        return op(
            input=x,
            filter_sizes=[taps, taps, 32, depth],
            out_backprop=dy,
            strides=[1, stride, stride, 1],
            padding="SAME",
        )

    calls = [[normal(n, h, w, 32), normal(n, -(-h // stride), -(-w // stride), 32, seed=1)] for n, h, w in IMAGES]
    serve([gradient], [opkiln.TensorSpec((None, None, None, 32))] * 2, calls, "Conv2DBackpropFilter")


def test_resizes():
    def fused(factors, offsets):
        return lambda ops, x: ops.FusedResizeAndPadConv2D(
            input=x,
            size=scaled(ops, x, factors, offsets),
            paddings=[[0, 0], [1, 1], [2, 1], [0, 0]],
            filter=normal(3, 3, 32, 24),
            mode="REFLECT",
            strides=ONES,
            padding="VALID",
        )

    layers = [
        fused(4, 0),
        fused([3, 2], [0, 1]),
        fused(0, [20, 9]),
        lambda ops, x: ops.ResizeBilinear(images=x, size=scaled(ops, x, 3, -2), align_corners=True),
        lambda ops, x: ops.ResizeBilinear(images=x, size=[11, 40], half_pixel_centers=True),
        lambda ops, x: ops.ResizeNearestNeighbor(images=x, size=scaled(ops, x, 2)),
        lambda ops, x: ops.MirrorPad(input=x, paddings=[[0, 0], [2, 2], [0, 3], [0, 0]], mode="SYMMETRIC"),
    ]
    module = serve_images(layers, 32, sizes=[*IMAGES[:4], (1, 6, 300), IMAGES[-1]])
    assert [layer.kernel for layer in module.manifest.layers[:2]] == ["resample"] * 2


@pytest.mark.parametrize("channels", [1, 5, 32])
def test_moves_and_reductions(channels):
    layers = [
        lambda ops, x: ops.Transpose(x=x, perm=[0, 3, 1, 2]),
        lambda ops, x: ops.Transpose(x=ops.Transpose(x=x, perm=[0, 1, 3, 2]) * 2, perm=[0, 2, 3, 1]),
        lambda ops, x: ops.Pad(input=ops.ReverseV2(tensor=x, axis=[0, 2]), paddings=[[0, 0], [1, 0], [2, 9], [0, 1]]),
        lambda ops, x: ops.StridedSlice(input=x, begin=[0, 1, -2], end=[0, -1, 0], strides=[1, 2, 1], end_mask=5),
        lambda ops, x: ops.ConcatV2(values=[x, x * 2], axis=2),
        lambda ops, x: ops.ConcatV2(values=[x, x * 2], axis=3),
        lambda ops, x: x - ops.Mean(input=x, axis=[1, 2], keep_dims=True),
        lambda ops, x: ops.Sum(input=x, axis=[0, 1, 2, 3]) * 0.01,
        lambda ops, x: ops.Max(input=x, axis=[2, 3]),
    ]
    serve_images(layers, channels)


def test_attention():
    def attend(ops, q, k):
        scores = ops.BatchMatMulV2(x=q, y=k, adj_y=True)
        return ops.BatchMatMulV2(x=ops.Softmax(logits=scores * 0.2), y=k)

    calls = [[normal(n, 3, a, 24), normal(n, 3, b, 24, seed=1)] for n, a, b in [*IMAGES, (1, 1, 1), (1, 150, 1100)]]
    serve([attend], [opkiln.TensorSpec((None, 3, None, 24))] * 2, calls)


def test_a_product_that_sums_over_the_batch():
    def gram(ops, x):
        return ops.MatMul(a=x, b=x, transpose_a=True)

    serve([gram], [opkiln.TensorSpec((None, 21))], [[normal(n, 21)] for n in (0, 1, 1500)])
