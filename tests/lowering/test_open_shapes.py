"""Each op of StableHLO with open sizes, in IREE's own code, beside the same program compiled for fixed sizes."""

import functools

import numpy as np
import pytest
from gpu_helpers import first_device
from helpers import normal

import opkiln
from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.attributes import ConvDimensions, Convolution, DotDimensions, Window
from opkiln.dialects.stablehlo.sizes import Range, larger
from opkiln.signature import dtypes

BOOL, INT8, UINT8, INT32, FLOAT16, FLOAT32 = dtypes("bool int8 uint8 int32 float16 float32")
SHAPES = [(2, 9, 7, 4), (1, 5, 300, 4)]


def small(x, dtype):
    """Integers that are also exact as floats, from all of a byte's range."""
    return hlo.convert(hlo.convert(x * 60, INT32), dtype)


def same(size, taps, stride):
    total = larger((-(-size // stride) - 1) * stride + taps - size, 0)
    return total // 2, total - total // 2


def convolve(x, w, strides=(1, 1), padding=((0, 0),) * 2, lhs=(1, 1), rhs=(1, 1), groups=1, dtype=FLOAT32):
    w = hlo.constant(w) if isinstance(w, np.ndarray) else w
    conv = Convolution(ConvDimensions.channels_last(2), Window(strides, padding, lhs, rhs), groups)
    return hlo.convolution(x, w, conv, dtype)


def pool(x, combiner, taps, stride):
    edges = ((0, 0), *(same(size, taps, stride) for size in x.shape[1:3]), (0, 0))
    return hlo.reduce_window(x, combiner, (1, taps, taps, 1), Window((1, stride, stride, 1), edges, (1,) * 4, (1,) * 4))


def moves(x):
    n, h, w, _ = x.shape
    edges, picks = ((0, 1), (w, -1), (-2, h % 3), (0, 0)), hlo.convert(indexing.pick(x, 3, 0) * 4, INT32)
    kinds = [x, small(x, UINT8), hlo.compare(x, "GT", 0), hlo.make_complex(x, -x)]
    return [
        *(hlo.pad(y, edges, 1, (0, 1, 0, 2)) for y in kinds),
        *(hlo.pad(y, ((0, 0), (1, 2), (0, 3), (0, 0)), 1) for y in kinds),
        *(hlo.slice(y, {1: Range(h // 2, h // 4, 2), 2: Range(1, w - 2)}) for y in kinds),
        *(hlo.reverse(y, (0, 2)) for y in kinds),
        *(hlo.concatenate([y, hlo.reverse(y, (1,)), y], 2) for y in kinds),
        *(hlo.take(y, np.array([3, -1, 99]), 1) for y in kinds),
        *(hlo.reshape(hlo.transpose(y, (2, 0, 3, 1)), (w * n * 2, 2 * h)) for y in kinds),
        hlo.pad(x, ((0, 0), (-1, 2), (1, 1), (0, 0)), 0, (0, 0, 1, 0)),
        hlo.pad(hlo.slice(x, {1: range(2)}), ((0, 0), (0, h), (0, 0), (0, 0))),
        hlo.slice(x, {0: range(1), 1: Range(h - 2, 2), 2: range(3)}),
        hlo.concatenate([x, hlo.slice(x, {1: range(2)})], 1),
        hlo.gather(hlo.constant(normal(5, 3)), (0,), indexing.expand(picks, 3)),
        indexing.take_along(x, picks, 2, 2),
        hlo.broadcast(hlo.slice(x, {2: range(1)}), (n, 2, h, w, 4), (0, 2, 3, 4)),
        indexing.count(h * w) * indexing.extent(h),
        indexing.count(w, FLOAT32) / indexing.extent(h, FLOAT32),
        indexing.count(h, UINT8),
        hlo.of_sizes([[h, 0], [w, n]]),
        hlo.compare(hlo.of_sizes([h, w, n]), "GT", 6),
    ]


def scatters(x):
    rows = hlo.reshape(x, (x.shape[0] * x.shape[1], x.shape[2] * 4))
    places = indexing.expand(indexing.count(x.shape[1]), 1)
    updates = hlo.slice(rows, {0: Range(0, x.shape[1])})
    return [
        indexing.scatter_rows(rows + 1, hlo.binary("divide", places, 2), updates, "add"),
        indexing.scatter_rows(hlo.full(rows.shape, 0, FLOAT32), places, updates, None),
    ]


def reductions(x):
    return [
        *(hlo.total(x, axes) for axes in [(1,), (3,), (1, 2), (0, 2), (0, 1, 2, 3)]),
        x - hlo.broadcast(hlo.reduce(x, "maximum", (2,)), x.shape, (0, 1, 3)),
        hlo.reduce(small(x, UINT8), "minimum", (1, 2)),
        hlo.reduce(hlo.compare(x, "GT", 2), "or", (2,)),
        hlo.total(hlo.make_complex(x, -x), (2,)),
        pool(x, "maximum", 3, 2),
        pool(x, "add", 2, 1),
        pool(small(x, UINT8), "maximum", 3, 2),
        pool(small(x, INT32), "add", 3, 3),
    ]


def products(x):
    tokens = hlo.reshape(x, (x.shape[0], x.shape[1] * x.shape[2], 4))
    scores = hlo.dot(x, x, DotDimensions((0, 1), (0, 1), (3,), (3,)), FLOAT32)
    return [
        hlo.dot(x, hlo.constant(normal(4, 5)), DotDimensions((), (), (3,), (0,)), FLOAT32),
        hlo.dot(scores, x, DotDimensions((0, 1), (0, 1), (3,), (2,)), FLOAT32),
        hlo.dot(tokens, tokens, DotDimensions((), (), (0, 1), (0, 1)), FLOAT32),
        hlo.dot(small(x, UINT8), small(x, INT8), DotDimensions((0,), (0,), (1, 3), (1, 3)), INT32),
        hlo.dot(*[hlo.convert(tokens, FLOAT16)] * 2, DotDimensions((0,), (0,), (1,), (1,)), FLOAT32),
    ]


def convolutions(x):
    edges, ones = tuple(same(size, 3, 2) for size in x.shape[1:3]), ((1, 1),) * 2
    gradient = hlo.transpose(x, (3, 1, 2, 0)), hlo.transpose(x, (1, 2, 0, 3))
    return [
        convolve(x, normal(3, 3, 4, 5), (2, 2), edges),
        convolve(x, normal(1, 1, 4, 8)),
        convolve(x, normal(3, 2, 2, 6), padding=((-1, 2), (0, 1)), rhs=(2, 3), groups=2),
        convolve(x, normal(3, 3, 1, 4), padding=ones, groups=4),
        convolve(x, normal(3, 3, 1, 8), (2, 2), edges, groups=4),
        convolve(x, normal(3, 4, 4, 3), padding=((2, 1), (1, 2)), lhs=(2, 3)),
        convolve(x, normal(3, 3, 4, 3), (2, 2), edges, lhs=(2, 2)),
        convolve(*gradient, padding=ones),
        convolve(small(x, UINT8), small(hlo.constant(normal(3, 3, 4, 2)), INT8), (2, 2), edges, dtype=INT32),
        convolve(small(x, INT8), small(hlo.constant(normal(3, 3, 1, 4)), INT8), padding=ones, groups=4, dtype=INT32),
    ]


FAMILIES = [moves, scatters, reductions, products, convolutions]


@functools.cache
def expected(family, shape):
    return opkiln.compile(family, normal(*shape), kernels=False)(normal(*shape))


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
@pytest.mark.parametrize("family", FAMILIES)
def test_open_sizes_give_what_fixed_ones_do(family, target):
    if target == "vulkan":
        first_device(target)
    spec = opkiln.TensorSpec((None, None, None, 4), "float32")
    module = opkiln.compile(family, spec, target=target, kernels=False)
    for shape in SHAPES:
        for place, (got, want) in enumerate(zip(module(normal(*shape)), expected(family, shape), strict=True)):
            tolerance = 1e-5 * np.abs(want).max() if want.dtype.kind in "fc" else 0
            assert got.dtype == want.dtype
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=f"result {place} at {shape}")


@pytest.mark.parametrize("family", FAMILIES)
def test_open_sizes_compile_for_cuda(family):
    spec = opkiln.TensorSpec((None, None, None, 4), "float32")
    opkiln.compile(family, spec, target="cuda", arch="sm_80", kernels=False)
