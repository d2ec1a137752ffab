"""The GPU kernels, also in tilings that the search would not take. The last test emulates a CUDA device."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from gpu_helpers import convolve, cuda_for_children, first_device
from helpers import ONES, SHARED, assert_close, check, codes, needs_shared, normal, python

import opkiln
from opkiln.conformance.cases import textures
from opkiln.conformance.cases.draw import Draw
from opkiln.errors import InvalidValueError, UnsupportedError
from opkiln.lowering.kernels.gpu import search, winograd
from opkiln.runtime import gpus
from opkiln.signature import BFLOAT16

BOTH = [("vulkan", "portable"), ("cuda", "sm_90")]
# Between them, every way to multiply and to fill shared memory.
PRODUCT_DTYPES = {
    ("vulkan", "portable"): [np.float32],
    ("vulkan", "desktop"): [BFLOAT16],
    ("cuda", "sm_61"): [np.int8],
    ("cuda", "sm_90"): [np.float32, np.float64, np.float16, BFLOAT16, np.int8],
}


def on(archs):
    return pytest.mark.parametrize("backend", archs, indirect=True, ids="-".join)


@pytest.fixture
def backend(request):
    first_device(request.param[0])
    return dict(zip(("target", "arch"), request.param, strict=True))


def kernels_of(module):
    return {name.rpartition("_")[0] for name in module.manifest.executables}


def data(dtype, *shape):
    return codes(*shape, dtype=dtype) if np.dtype(dtype).kind in "iu" else normal(*shape).astype(dtype)


def product(ops, a, b, **options):
    return ops.BatchMatMulV3(x=a, y=b, Tout=np.int32 if a.dtype.itemsize == 1 else a.dtype, **options)


@pytest.fixture
def any_tiling(monkeypatch):
    """Each product takes a random one of its candidates, and now and then more parts."""
    rng = random.Random(0)

    def pick(unit, job, may_split=True):
        kernel = rng.choice(search._ranked(unit, job, may_split))
        return replace(kernel, splits=rng.choice([1, 1, 3])) if may_split else kernel

    monkeypatch.setattr(search, "best_gemm", pick)
    monkeypatch.setattr(winograd, "_LEAST_GAIN", np.inf)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [(arch, np.dtype(dtype)) for arch, dtypes in PRODUCT_DTYPES.items() for dtype in dtypes],
    indirect=["backend"],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else value.name,
)
def test_products_in_any_layout_and_tiling(backend, dtype, any_tiling):
    flips = list(itertools.product([False, True], repeat=2))
    shapes = [(40, 144, 48), (33, 70, 22), (72, 136, 80), (7, 45, 131)]
    arrays = []
    for (flip_a, flip_b), (rows, terms, columns) in zip(flips, shapes, strict=True):
        arrays += [
            data(dtype, 2, *(rows, terms)[:: 1 - 2 * flip_a]),
            data(dtype, 2, *(terms, columns)[:: 1 - 2 * flip_b]),
        ]

    def products(ops, *xs):
        return [product(ops, xs[2 * i], xs[2 * i + 1], adj_x=a, adj_y=b) for i, (a, b) in enumerate(flips)]

    assert "gemm" in kernels_of(check(products, *arrays, op="MatMul", **backend))


@on(BOTH)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8], ids=lambda dtype: np.dtype(dtype).name)
def test_convolutions_in_any_tiling_write_no_copy_of_the_image(backend, dtype, any_tiling):
    weights, result = (np.int8, np.int32) if dtype == np.uint8 else (dtype, dtype)
    x, w = data(dtype, 2, 9, 8, 32), data(weights, 3, 3, 32, 48)

    def layers(ops, x):
        return (
            convolve(ops, x, w, edges=1, dtype=result),
            convolve(ops, x, w[..., :16, :42], edges=(2, 0), stride=2, groups=2, dtype=result),
            convolve(ops, x, w[..., :9], edges=(1, 2), lhs_dilation=2, dtype=result),
        )

    assert kernels_of(check(layers, x, **backend)) <= {"gemm", "reduction"}


@on(BOTH)
def test_an_input_gradient_reads_its_filter_where_it_lies(backend):
    def gradient(ops, dy, w):
        steps = {"strides": [1, 2, 2, 1], "padding": "SAME"}
        return ops.Conv2DBackpropInput(input_sizes=[2, 11, 10, 12], filter=w, out_backprop=dy, **steps)

    assert kernels_of(check(gradient, normal(2, 6, 5, 16), normal(3, 3, 12, 16), **backend)) == {"gemm"}


@on(BOTH)
def test_open_sizes(backend):
    w, few = normal(3, 3, 8, 16), normal(3, 3, 3, 8)

    def network(ops, x):
        first = ops.Relu(features=ops.Conv2D(input=x, filter=few, strides=[1, 2, 2, 1], padding="SAME"))
        second = ops.Conv2D(input=first, filter=w, strides=ONES, padding="SAME")
        pooled = ops.MaxPool(input=second, ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], padding="SAME")
        gradient = ops.Conv2DBackpropFilter(
            input=first, filter_sizes=w.shape, out_backprop=second, strides=ONES, padding="SAME"
        )
        return ops.Max(input=pooled, axis=[1, 2]), ops.Transpose(x=second, perm=[0, 3, 1, 2]), gradient

    spec = opkiln.TensorSpec((2, None, None, 3))
    module = check(network, normal(2, 1, 1, 3), specs=[spec], **backend)
    assert kernels_of(module) == {"halo", "gemm", "channelwise", "reduction", "transpose"}
    assert_close(module(x := normal(2, 45, 38, 3)), network(opkiln.reference, x))


@pytest.fixture
def always_winograd(monkeypatch):
    monkeypatch.setattr(winograd, "_LEAST_GAIN", 1e-3)


WINOGRAD_WEIGHTS = normal(3, 3, 24, 10)


def dense_layer(ops, x, w=WINOGRAD_WEIGHTS):
    return ops.Conv2D(input=x, filter=w, strides=ONES, padding="SAME")


@on(BOTH)
def test_winograd_does_not_show_on_any_kind_of_data(backend, always_winograd):
    x = normal(2, 21, 18, 24)
    module = check(dense_layer, x, specs=[opkiln.TensorSpec((None, *x.shape[1:]))], **backend)
    assert module.manifest.layers[0].kernel == "winograd"
    for scene, (texture, _) in textures.SCENES.items():
        image = texture(Draw(np.random.default_rng(0), large=False), x.shape).astype(np.float32)
        got, expected = (
            module(image),
            dense_layer(opkiln.reference, image.astype(np.float64), WINOGRAD_WEIGHTS.astype(np.float64)),
        )
        energies = dense_layer(opkiln.reference, image.astype(np.float64) ** 2, np.ones((3, 3, 24, 1)))
        bound = 1e-5 * np.sqrt(energies * (WINOGRAD_WEIGHTS**2).sum((0, 1, 2)))
        is_in_range = bound < 1e30
        assert (abs(got - expected) <= bound)[is_in_range].all(), scene
    x[0, 7, 7, 3], x[1, 0, 17, 0] = np.nan, np.inf
    assert_close(module(x), dense_layer(opkiln.reference, x))


def test_filters_that_count_take_the_plain_sum(always_winograd):
    def kernel(w):
        lowered = opkiln.lower(lambda x: dense_layer(opkiln.raw_ops, x, w), normal(1, 16, 16, 24))
        return lowered.plan(target="cuda", arch="sm_90").layers[0].kernel

    assert (kernel(WINOGRAD_WEIGHTS), kernel(np.round(WINOGRAD_WEIGHTS))) == ("winograd", "gemm")


@on(BOTH)
def test_softmax_is_one_kernel(backend):
    short, long = normal(37, 12) * 30, normal(3, 5001)
    short[1, :11], short[2, 3], long[1, 7:] = -np.inf, np.nan, -1e30

    def both(ops, a, b):
        return [op(logits=x) for op in (ops.Softmax, ops.LogSoftmax) for x in (a, b)]

    assert kernels_of(check(both, short, long, op="Softmax", **backend)) == {"softmax"}


@on(BOTH)
def test_a_result_that_iree_keeps_inside_another_tensor(backend):
    def joined(ops, x, head):
        flat = ops.Reshape(tensor=ops.MatMul(a=x, b=normal(16, 32)), shape=[-1])
        return ops.ConcatV2(values=[head, flat], axis=0)

    check(joined, normal(4, 16), normal(3), **backend)


@on(BOTH)
def test_like_parts_of_a_concatenation_stay_apart(backend):
    def patches(ops, x):
        return ops.ExtractVolumePatches(input=x, ksizes=[1, 3, 3, 3, 1], strides=[1] * 5, padding="SAME")

    assert "concatenate" in kernels_of(check(patches, normal(2, 8, 9, 5, 1), **backend))


@on(BOTH)
def test_an_epilogue_keeps_to_the_limits_of_a_dispatch(backend):
    def fan(ops, x, *others):
        results = [ops.MatMul(a=x, b=normal(8, 8))]
        for i, other in enumerate(others):
            results.append(ops.AddV2(x=ops.Mul(x=results[-1], y=np.float32(1 + i / 16)), y=other))
        return results

    arrays = [normal(5, 8, seed=i) for i in range(14)]
    check(fan, *arrays, specs=[opkiln.TensorSpec((None, 8))] * 14, **backend)


@on(BOTH)
def test_halves_are_rounded_after_each_step_of_an_epilogue(backend):
    x, w, bias = (np.round(normal(*shape) * 8).astype(np.float16) for shape in ((40, 32), (32, 32), (32,)))

    def layer(ops, x):
        return ops.Relu(features=ops.BiasAdd(value=ops.MatMul(a=x, b=w * np.float16(4)), bias=bias / np.float16(8)))

    module = check(layer, x, **backend)
    assert np.array_equal(module(x), layer(opkiln.reference, x)) and len(module.manifest.executables) == 1


@needs_shared
@on(BOTH)
def test_int8_resnet(backend):
    graph = opkiln.import_graph(SHARED / "models/resnet50_int8.pb", {"input": (1, 224, 224, 3)}, ["logits"])
    module = opkiln.compile(graph, **backend)
    assert [layer.kernel for layer in module.manifest.layers if layer.kind == "convolution"].count(None) == 0
    logits = module(np.load(SHARED / "models/photos.npy")[:1])
    expected = np.load(SHARED / "models/resnet50_logits.npz")["int8"][:1]
    assert np.linalg.norm(logits - expected) < 0.015 * np.linalg.norm(expected) and logits.argmax() == 285


def test_a_tensor_too_large_for_32_bit_offsets_is_refused():
    def outer(x):
        return opkiln.raw_ops.MatMul(a=x, b=x, transpose_b=True)

    with pytest.raises(UnsupportedError, match=r"MatMul.* up to 2146435072 elements, got 2500000000"):
        opkiln.lower(outer, opkiln.TensorSpec((50_000, 1))).plan(target="cuda", arch="sm_90")
    first_device("vulkan")
    module = opkiln.compile(outer, opkiln.TensorSpec((None, 1)), target="vulkan")
    with pytest.raises(InvalidValueError, match="up to 2146435072 elements, but one has 2500000000"):
        module(normal(50_000, 1))


def test_emulated():
    if gpus.arch_of("cuda"):
        pytest.skip("the other tests have had a device")
    # The first command fails if there is no device, for lack of which the tests would only be skipped.
    script = "import sys, pytest, opkiln.runtime.gpus as g; g.present('cuda'); sys.exit(pytest.main(sys.argv[1:]))"
    with cuda_for_children():
        python(script, "-q", "-p", "no:cacheprovider", __file__, "-k", "cuda")
