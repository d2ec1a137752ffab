"""The shapes at which a GPU's rewrites take over, with generated kernels and without."""

import numpy as np
import pytest
from gpu_helpers import convolve, cuda_for_children, first_device, with_open_batch
from helpers import assert_close, check, codes, normal

import opkiln
from opkiln import compiler
from opkiln.conformance.workers import Pool
from opkiln.errors import UnsupportedError
from opkiln.lowering import pipeline


def positive(*shape):
    """Nothing cancels, so that a term that is lost or rounded away shows."""
    return abs(normal(*shape)) + np.float32(0.5)


def conv(x, w, **options):
    return lambda ops, *xs: convolve(ops, *xs, **options), x, w


def pool(ops, x, size):
    return ops.AvgPool(value=x, ksize=[1, *size, 1], strides=[1, 3, 2, 1], padding="SAME")


def enlarge(ops, x, w, padding, stride=1):
    window = {"strides": [1, stride, 1, 1], "padding": padding, "mode": "REFLECT"}
    return ops.FusedResizeAndPadConv2D(
        input=x, size=[21, 17], paddings=[[0, 0], [2, 1], [0, 1], [0, 0]], filter=w, **window
    )


PROGRAMS = {
    "enlarged": (lambda ops, x, w: enlarge(ops, x, w, "VALID"), normal(2, 5, 7, 16), normal(3, 3, 16, 5)),
    "enlarged and padded": (lambda ops, x, w: enlarge(ops, x, w, "SAME", 2), normal(1, 4, 6, 17), normal(2, 4, 17, 3)),
    "transposed": conv(normal(2, 5, 6, 3), normal(4, 4, 3, 5), lhs_dilation=2, edges=2),
    "transposed, a phase with no tap": conv(normal(1, 7, 3), normal(2, 3, 2), lhs_dilation=3, edges=(-2, 4)),
    "transposed and strided": conv(normal(1, 7, 3), normal(3, 3, 2), lhs_dilation=3, stride=2, edges=(-1, 1)),
    "one tap, strided": conv(normal(2, 7, 7, 8), normal(1, 1, 8, 12), stride=2, edges=(1, 0)),
    "many groups": conv(normal(2, 6, 6, 24), normal(3, 3, 2, 36), groups=12, edges=1),
    "depth multiplier in 3-D": conv(normal(2, 4, 4, 5, 3), normal(2, 2, 2, 1, 6), groups=3),
    "batch groups": conv(normal(4, 6, 3), normal(2, 3, 6), batch_groups=2),
    "many channels": conv(positive(1, 4, 40001), positive(3, 40001, 3)),
    "many taps": conv(positive(1, 70200, 1), positive(70000, 1, 1), edges=3),
    "many taps, depthwise": conv(positive(1, 9100, 2), positive(9000, 1, 2), groups=2),
    "long product": (lambda ops, a, b: ops.MatMul(a=a, b=b, transpose_a=True), positive(70001, 3), positive(70001, 2)),
    "long integer product": conv(codes(1, 2, 70001), codes(1, 70001, 2), dtype=np.int32),
    "long sum": (lambda ops, x: ops.Sum(input=x, axis=[0, 2]), positive(301, 2, 1003)),
    "long maximum": (lambda ops, x: ops.Max(input=x, axis=0), -np.arange(70001, 0, -1, dtype=np.float32)),
    "sort with ties": (lambda ops, x: ops.TopKV2(input=x, k=300)[1], np.round(normal(2, 300) * 8)),
    "large window": (lambda ops, x: pool(ops, x, (12, 13)), positive(2, 20, 21, 3)),
}


def together(ops, *arrays):
    supply = iter(arrays)
    return [function(ops, *(next(supply) for _ in inputs)) for function, *inputs in PROGRAMS.values()]


ARRAYS = [array for _, *inputs in PROGRAMS.values() for array in inputs]


def compiled(**options):
    return opkiln.compile(lambda *xs: together(opkiln.raw_ops, *xs), *ARRAYS, **options)


@pytest.fixture(scope="module", params=[True, False], ids=["kernels", "iree"])
def results(request):
    first_device("vulkan")
    module = compiled(target="vulkan", kernels=request.param)
    assert "long loops" not in module.manifest.device_features
    return dict(zip(PROGRAMS, module(*ARRAYS), strict=True))


@pytest.mark.xdist_group("gpu algebra")
@pytest.mark.parametrize("name", PROGRAMS)
def test_on_vulkan(results, name):
    function, *inputs = PROGRAMS[name]
    assert_close(results[name], function(opkiln.reference, *inputs))


def test_all_on_cuda():
    """Emulated, where there is no GPU."""
    with cuda_for_children(), Pool(1, seconds=300) as workers:
        results = workers.attempt(compiled(target="cuda", arch="sm_90").run, ARRAYS)
    assert_close(results, together(opkiln.reference, *ARRAYS))


def test_all_compile_for_cuda_without_kernels():
    assert len(compiled(target="cuda", arch="sm_90", kernels=False).outputs) == len(PROGRAMS)


def rewritten(name):
    function, *inputs = PROGRAMS[name]
    lowered = opkiln.lower(lambda *xs: function(opkiln.raw_ops, *xs), *inputs)
    bytecode = pipeline.prepare(lowered.bytecode, compiler.find_target("cuda", "sm_90"), kernels=False).bytecode
    return opkiln.Lowered((), (), bytecode).stablehlo


def test_inserted_zeros_are_not_multiplied_and_one_tap_is_a_product():
    text = rewritten("transposed")
    assert text.count("stablehlo.convolution") == text.count("lhs_dilate = [1, 1]") == 4
    assert "stablehlo.convolution" not in rewritten("one tap, strided")


@pytest.mark.parametrize("kernels", [True, False])
def test_an_open_batch(kernels):
    def network(ops, x):
        x = enlarge(ops, convolve(ops, x, normal(3, 3, 4, 16), stride=2), normal(3, 3, 16, 4), "SAME")
        x = convolve(ops, x, normal(4, 4, 4, 6), lhs_dilation=2, edges=2)
        x = convolve(ops, x, normal(3, 3, 1, 6), groups=6, stride=2)
        x = ops.MaxPool(
            input=convolve(ops, x, normal(1, 1, 3, 8), groups=2), ksize=[1, 2, 2, 1], strides=[1] * 4, padding="SAME"
        )
        return ops.MatMul(a=ops.Mean(input=x, axis=[1, 2]), b=normal(8, 3))

    x = normal(3, 14, 14, 4)
    opkiln.compile(
        lambda x: network(opkiln.raw_ops, x), with_open_batch(x), target="cuda", arch="sm_90", kernels=kernels
    )
    first_device("vulkan")
    module = check(network, x, specs=[with_open_batch(x)], target="vulkan", kernels=kernels)
    assert_close(module(x[:1]), network(opkiln.reference, x[:1]))
    assert module(x[:0]).shape == (0, 3)


@pytest.mark.parametrize("kernels", [True, False])
def test_an_open_sum_is_a_tree(kernels):
    first_device("vulkan")
    x = np.full((700_000, 2), 0.7, np.float32)
    module = opkiln.compile(
        lambda x: opkiln.raw_ops.Sum(input=x, axis=0), with_open_batch(x), target="vulkan", kernels=kernels
    )
    for count in (1, 129, len(x)):
        np.testing.assert_allclose(module(x[:count]), [0.7 * count] * 2, 3e-6)
    with pytest.raises(UnsupportedError, match="cannot be computed from a batch of 0"):
        module(x[:0])


def test_a_loop_that_cannot_be_split_is_right_or_refused():
    def count(rows):
        return opkiln.raw_ops.UnsortedSegmentSum(data=rows + 1, segment_ids=rows, num_segments=1)

    gpu, x = first_device("vulkan"), np.zeros(70000, np.int32)
    module = opkiln.compile(count, with_open_batch(x), target="vulkan")
    assert module(x[:21845]).tolist() == [21845]
    if "long loops" in gpu.features:
        assert module(x).tolist() == [70000]
    else:
        with pytest.raises(UnsupportedError, match="ends a loop after 65,535 steps"):
            module(x)


def test_the_batch_limit_of_an_older_module_is_read():
    gpu = first_device("vulkan")
    assert gpu.require(["long loops past batch 7"]) == (np.inf if "long loops" in gpu.features else 7)
