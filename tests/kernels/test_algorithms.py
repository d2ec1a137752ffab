"""Every kernel that the search could pick is right, and the fast ones are picked where they should be."""

import random

import numpy as np
import pytest
from helpers import ARCHS, FLOAT_ARCHS, ONES, assert_close, check, normal, xla_conv

import opkiln
from opkiln.conformance import cases, runner
from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import ConvDimensions, Convolution, Window
from opkiln.lowering.algorithms import toom_cook
from opkiln.lowering.kernels.cpu import kernel


@pytest.fixture
def any_kernel(pick_kernels):
    pick_kernels(lambda options: random.Random(0).choice(options))


@pytest.mark.parametrize("arch", FLOAT_ARCHS[-2:])
@pytest.mark.parametrize("op", ["XlaConv", "Conv2D", "Conv2DBackpropFilter", "FusedResizeAndPadConv2D"])
def test_any_candidate(op, arch, any_kernel):
    suite = [case for case in cases.drawn(op, 20, seed=3) if case.expected[0].dtype == np.float32]
    assert not [str(outcome) for outcome in runner.run(suite, runner.Backend(arch=arch)) if not outcome.passed]


@pytest.mark.parametrize("points", toom_cook.SIZES)
def test_transforms_are_exact_in_float32_and_give_the_correlation(points):
    for taps in range(2, points):
        algorithm = toom_cook.algorithm(points - taps + 1, taps)
        x, w = (normal(n).astype(np.float64) for n in (points, taps))
        products = np.multiply(toom_cook.transform([algorithm.input], list(map(Number, x))), algorithm.filter @ w)
        np.testing.assert_allclose(algorithm.output @ products, np.correlate(x, w), atol=1e-12)
        assert all(np.array_equal(matrix, matrix.astype(np.float32)) for matrix in (algorithm.input, algorithm.output))


class Number(float):
    def __add__(self, other):
        return Number(float(self) + other)

    def __sub__(self, other):
        return Number(float(self) - other)

    def __mul__(self, other):
        return Number(float(self) * other)

    def add_product(self, a, b):
        return self + a * b

    def like(self, number):
        return number


def convolution(*shape, **changes):
    return lambda ops, x: xla_conv(ops, x, normal(*shape), **changes)


def gradient(taps, stride, outputs):
    def layer(ops, x):
        dy = normal(x.shape[0], -(-x.shape[1] // stride), -(-x.shape[2] // stride), outputs)
        sizes, strides = [taps, taps, x.shape[3], outputs], [1, stride, stride, 1]
        return ops.Conv2DBackpropFilter(input=x, filter_sizes=sizes, out_backprop=dy, strides=strides, padding="SAME")

    return layer


def enlargement(ops, x):
    edges, weights = [[0, 0], [2, 1], [1, 2], [0, 0]], normal(3, 3, 40, 37)
    return ops.FusedResizeAndPadConv2D(
        input=x, size=[70, 61], paddings=edges, filter=weights, mode="REFLECT", strides=ONES, padding="SAME"
    )


# An input shape, a layer, and what its plan says.
LAYERS = {
    "3x3": ((2, 37, 30, 70), convolution(3, 3, 70, 45), "winograd F("),
    "deep": ((8, 14, 14, 640), convolution(3, 3, 640, 256), "two passes"),
    "5x5": ((1, 40, 33, 48), convolution(5, 5, 48, 64, padding=[[0, 3], [2, -1]]), "winograd F("),
    "dilated": ((1, 50, 47, 64), convolution(3, 3, 64, 64, rhs_dilation=[2, 3]), "winograd F("),
    "transposed": ((2, 24, 25, 96), convolution(4, 4, 96, 50, lhs_dilation=[2, 2]), "winograd F("),
    "transposed 3x3": ((4, 28, 25, 96), convolution(3, 3, 96, 70, lhs_dilation=[2, 2]), "winograd F("),
    "transposed 7x5": ((2, 30, 25, 64), convolution(7, 5, 64, 40, lhs_dilation=[3, 2]), "winograd F("),
    "stem": ((1, 120, 122, 3), convolution(7, 7, 3, 64, window_strides=[2, 2], padding=[[3, 2]] * 2), "winograd F("),
    "groups": ((1, 40, 40, 96), convolution(3, 3, 48, 70, feature_group_count=2), "winograd F("),
    "gradient": ((4, 40, 37, 50), gradient(3, 1, 70), "gradient F("),
    "strided gradient": ((8, 41, 40, 128), gradient(3, 2, 128), "gradient "),
    "enlargement": ((2, 17, 20, 40), enlargement, "resample "),
}


@pytest.mark.parametrize("arch", FLOAT_ARCHS)
@pytest.mark.parametrize("name", LAYERS)
def test_extreme_pixels_reach_only_their_own_outputs(name, arch):
    shape, layer, plan = LAYERS[name]
    x, rng = normal(*shape), np.random.default_rng(0)
    module = check(layer, x, arch=arch)
    (chosen,) = module.manifest.layers
    assert plan in f"{chosen.kernel} {chosen.detail}"
    usual = module(x)
    for values in ([np.nan], [np.inf, -np.inf, np.inf], [3e4], [1e7, -3e6, 1e7], [1e36]):
        spoiled = x.copy()
        spoiled.flat[rng.integers(x.size, size=len(values))] = values
        spoiled[-1, -1, -1, 0] = values[0]
        got, expected = module(spoiled), layer(opkiln.reference, spoiled)
        assert_close(got, expected)
        is_apart = np.isfinite(layer(opkiln.reference, np.where(spoiled == x, x, np.nan)))
        assert_close(got[is_apart], usual[is_apart])


def test_one_filter_that_counts_among_others_is_exact():
    x, weights = np.round(normal(1, 40, 40, 32) * 9), normal(3, 3, 32, 48)
    assert opkiln.lower(lambda x: xla_conv(opkiln.raw_ops, x, weights), x).plan().layers[0].kernel == "winograd"
    weights[..., 37] = np.round(weights[..., 37] * 3)
    expected = xla_conv(opkiln.reference, x, weights)[..., 37]
    assert np.array_equal(xla_conv(opkiln.raw_ops, x, weights)[..., 37], expected)
    assert np.array_equal(opkiln.jit(lambda x: xla_conv(opkiln.raw_ops, x, weights))(x)[..., 37], expected)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_bright_pixels_under_filters_that_match_the_image_keep_to_the_tolerance(scale):
    """Sums that do not cancel are the largest that Winograd's transforms ever round."""
    rng, weights = np.random.default_rng(0), normal(3, 3, 64, 16) + 1
    gains = np.where(rng.random((4, 40, 40, 1)) < 0.015, np.reshape([5, 12, 60, 1e4], (4, 1, 1, 1)), 1)
    x = np.float32((1 + normal(4, 40, 40, 64) / 20) * gains * scale)
    module = opkiln.compile(lambda x: xla_conv(opkiln.raw_ops, x, weights), x)
    assert module.manifest.layers[0].kernel == "winograd"
    x64, w64 = x.astype(np.float64), weights.astype(np.float64)
    norms = np.sqrt(xla_conv(opkiln.reference, x64**2, w64**0) * (w64**2).sum((0, 1, 2)))
    assert (abs(module(x) - xla_conv(opkiln.reference, x64, w64)) <= 1e-5 * norms).all()


def check_integer_sums(x, weights, arch=None, strides=(1, 1), dilation=(1, 1), groups=1):
    def sums(x):
        window = Window(strides, ((1, 1), (1, 1)), (1, 1), dilation)
        form = Convolution(ConvDimensions.channels_last(2), window, groups)
        return hlo.convolution(x, hlo.constant(weights), form, np.dtype("i4"))

    module, wide = opkiln.compile(sums, x, arch=arch), (array.astype(np.float64) for array in (x, weights))
    changes = {"window_strides": strides, "rhs_dilation": dilation, "feature_group_count": groups}
    assert np.array_equal(module(x), xla_conv(opkiln.reference, *wide, **changes))
    return module.manifest.layers[0].detail


def extreme_codes(rng, shape, dtype):
    return rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max], shape).astype(dtype)


@pytest.mark.parametrize("arch", [arch for arch in ARCHS if not arch.endswith("dotprod")])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("channels", [112, 128])
def test_integer_winograd_is_exact(arch, dtype, channels):
    """One image and one filter give the largest sum there is, which leaves room for F(4x4) with 112 channels only."""
    rng = np.random.default_rng(0)
    x, weights = extreme_codes(rng, (4, 24, 32, channels), dtype), extreme_codes(rng, (3, 3, channels, 70), np.int8)
    x[0], weights[..., 0] = np.iinfo(dtype).max, -128
    assert check_integer_sums(x, weights, arch).startswith("F(4x4") == (channels == 112)


@pytest.mark.parametrize("seed", range(16))
def test_any_integer_candidate(seed, any_kernel):
    rng = np.random.default_rng(seed)
    groups, depth, outputs, *taps = rng.integers((1, 1, 1, 2, 2), (3, 20, 40, 7, 7)).tolist()
    depth = depth * 2 - (groups == 1 and seed % 2)
    x = extreme_codes(rng, (2, 17, 14, groups * depth), rng.choice([np.uint8, np.int8]))
    weights = extreme_codes(rng, (*taps, depth, groups * outputs), rng.choice([np.uint8, np.int8, np.int8]))
    strides, dilation = (tuple(rng.choice([1, 1, 2], 2).tolist()) for _ in range(2))
    check_integer_sums(x, weights, ARCHS[seed % len(ARCHS)], strides, dilation, groups)


@pytest.mark.parametrize("arch", [arch for arch in ARCHS if not arch.endswith("dotprod")])
def test_an_odd_number_of_byte_channels_is_transformed_too(arch):
    rng = np.random.default_rng(0)
    x, weights = extreme_codes(rng, (2, 24, 32, 99), np.uint8), extreme_codes(rng, (3, 3, 99, 70), np.int8)
    assert check_integer_sums(x, weights, arch).startswith("F(")


def test_a_uniform_filter_that_is_too_large_to_store():
    x = extreme_codes(np.random.default_rng(0), (2, 16, 24, 512), np.uint8)
    assert check_integer_sums(x, np.full((3, 3, 512, 500), -2, np.int8), ARCHS[0]).startswith("F(")


def test_highest_precision_takes_the_direct_sum():
    layer = convolution(3, 3, 64, 64, precision_config=opkiln.PrecisionConfig("HIGHEST", "HIGHEST"))
    assert check(layer, normal(1, 40, 40, 64)).manifest.layers[0].kernel == "direct"


@pytest.mark.parametrize("name", ["3x3", "deep", "transposed", "stem", "enlargement"])
def test_an_open_batch(name):
    shape, layer, _ = LAYERS[name]
    module = check(layer, normal(1, *shape[1:]), specs=[opkiln.TensorSpec((None, *shape[1:]))])
    for batch in (0, 5):
        assert_close(module(normal(batch, *shape[1:])), layer(opkiln.reference, normal(batch, *shape[1:])))


@pytest.mark.parametrize("arch", FLOAT_ARCHS[:2])
def test_narrow_vectors_stream_whole_lines(arch, monkeypatch):
    def layers(ops, x):
        return xla_conv(ops, x, normal(3, 3, 48, 80)), xla_conv(ops, x, normal(5, 3, 1, 48), feature_group_count=48)

    monkeypatch.setattr(kernel, "SHARED_CACHE", 0)
    module = check(layers, normal(2, 21, 23, 48), arch=arch)
    assert [layer.kernel for layer in module.manifest.layers] == ["winograd", "channelwise"]


def test_results_too_large_for_the_cache():
    def layers(ops, x):
        parts = ops.XlaSplitND(input=x, N=3, num_splits=[1, 1, 3, 1], paddings=[0, 0, 1, 0])
        return xla_conv(ops, x, normal(1, 1, 5, 48), padding=[[0, 0]] * 2), parts

    check(layers, normal(1, 1000, 701, 5))
