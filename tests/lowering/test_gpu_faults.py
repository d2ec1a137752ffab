"""Each of IREE's GPU faults, with and without what goes around it.

Generated kernels are off, since they would take most of these programs from IREE's own code generator.

When `test_the_fault_is_still_there` fails for a new IREE, delete that workaround. But some faults are races, which may
pass by luck: before deleting one of those, read the shader for its missing barrier.
"""

import dataclasses
import shutil
import subprocess

import numpy as np
import pytest
from gpu_helpers import convolve, first_device, with_open_batch, without
from helpers import ONES, check, codes, normal
from iree.compiler import ir

import opkiln
from opkiln import compiler, raw_ops
from opkiln.dialects.stablehlo import program
from opkiln.errors import BackendError
from opkiln.lowering import iree, pipeline, shaders, targets
from opkiln.lowering.rewrites import canonical, gpu_faults, iree_faults, vulkan_math
from opkiln.runtime import ptx

IMAGE = normal(2, 6, 5, 4)
W = normal(3, 2, 2, 4)
SPECIAL = np.float32([1e-9, -2, 0, np.nan, np.inf])
WIDE = normal(9).astype(np.float64)
ON_VULKAN, ON_CUDA = ({"target": target, "kernels": False} for target in ("vulkan", "cuda"))


# The rewrites that go around it, the program, its inputs, and whether its batch is open.
VULKAN = {
    "groups race": ([gpu_faults.separate_groups], lambda ops, x: convolve(ops, x, W, groups=2), [IMAGE], False),
    "four axes race": (
        [gpu_faults.many_axes_as_product],
        convolve,
        [normal(2, 4, 3, 5, 4, 3), normal(2, 2, 2, 2, 3, 4)],
        False,
    ),
    "open concatenation reads one operand": (
        [gpu_faults.concatenate_by_copies],
        lambda ops, x: ops.Pack(values=[x, x + x], axis=2),
        [IMAGE],
        True,
    ),
    "channels-first int8 loses signs": (
        [canonical.channels_last, gpu_faults.widen_operands],
        lambda ops, x, w: convolve(ops, x, w, dtype=np.int32, layout=("NCW", "OIW", "NCW")),
        [codes(1, 32, 64), codes(64, 32, 1)],
        False,
    ),
    "pool with input left over": (
        [gpu_faults.pad_before_pooling, gpu_faults.pool_channels_last],
        lambda ops, x: ops.MaxPool(
            input=x, ksize=[1, 1, 3, 3], strides=[1, 1, 3, 1], padding="VALID", data_format="NCHW"
        ),
        [normal(2, 1, 5, 5)],
        False,
    ),
    "no float64 exp": ([vulkan_math.exponential_by_series], lambda ops, x: ops.Exp(x=x), [WIDE], False),
    "no float64 sigmoid": ([vulkan_math.logistic_by_exponential], lambda ops, x: ops.Sigmoid(x=x), [WIDE], False),
    "no float64 log": ([vulkan_math.logarithm_by_series], lambda ops, x: ops.Log(x=x), [WIDE], False),
    "zero hides NaNs": (
        [vulkan_math.zero_keeps_nans],
        lambda ops, x: (ops.Mul(x=x, y=np.float32(0)), ops.RealDiv(x=np.float32(0), y=x)),
        [SPECIAL],
        False,
    ),
    "int16 to bfloat16": (
        [vulkan_math.bfloat16_by_way_of_float32],
        lambda ops, x: ops.Cast(x=x, DstT="bfloat16"),
        [np.array(-259, np.int16)],
        False,
    ),
    "remainder of the least integer": (
        [vulkan_math.remainder_by_division],
        lambda ops, x, y: ops.TruncateMod(x=x, y=y),
        [np.int32([-(2**31), -(2**31), -7, 7]), np.int32([3, -1, 2, -(2**31)])],
        False,
    ),
    "inexact remainder": (
        [vulkan_math.remainder_of_mantissas],
        lambda ops, x, y: ops.Mod(x=x, y=y),
        [np.float32([3e38, -1e9, 5, 5, np.inf, 0.75]), np.float32([7, 3, np.inf, 0, 2, -0.5])],
        False,
    ),
    "joining a slice of an open batch": (
        [iree_faults.slice_by_known_sizes],
        lambda ops, x: ops.ConcatV2(values=[x, ops.Slice(input=x, begin=[0] * 4, size=[-1, 2, -1, -1])], axis=1),
        [IMAGE],
        True,
    ),
}


def run(name):
    _, function, arrays, is_open = VULKAN[name]
    check(function, *arrays, specs=list(map(with_open_batch, arrays)) if is_open else None, **ON_VULKAN)


def test_every_vulkan_workaround_has_a_reproducer():
    shown = {rewrite for fault in VULKAN.values() for rewrite in fault[0]}
    assert shown | {gpu_faults.crop_first} >= {*gpu_faults.VULKAN_FAULTS}


@pytest.mark.parametrize("name", VULKAN)
def test_the_workaround_gives_the_right_result(name):
    first_device("vulkan")
    run(name)


@pytest.mark.parametrize("name", VULKAN)
def test_the_fault_is_still_there(name, monkeypatch):
    if first_device("vulkan").kind != "cpu":
        pytest.skip("these faults were seen on lavapipe, and a race may pass on another device")
    if name == "zero hides NaNs" and "long loops" in first_device("vulkan").features:
        pytest.skip("only older lavapipe has this fault")
    bare = without(targets.VULKAN, VULKAN[name][0])
    monkeypatch.setattr(compiler, "find_target", lambda *_: bare)
    with pytest.raises((AssertionError, BackendError)):
        run(name)


def test_a_crop_is_fused_with_the_sum_unless_it_goes_first():
    """IREE's own Vulkan targets then misread it."""
    lowered = opkiln.lower(lambda x: convolve(raw_ops, x, normal(2, 2, 4, 3), edges=(0, -1)), IMAGE)
    for target, is_fused in ((without(targets.VULKAN, [gpu_faults.crop_first]), True), (targets.VULKAN, False)):
        kernels = stopped_at("flow", lowered, target).split("flow.executable private")
        cropped = (
            "sizes = [2, 5, 4, 4], strides = [1, 1, 1, 1] : !iree_tensor_ext.dispatch.tensor<readonly:tensor<2x7x6x4"
        )
        assert any(cropped in text and '"reduction"' in text for text in kernels) == is_fused


def two_pools(x, ops=raw_ops):
    settings = {"strides": ONES, "padding": "SAME", "data_format": "NCHW"}
    return [ops.MaxPool(input=x, ksize=[1, 1, *size], **settings) for size in ([3, 3], [1, 5])]


def test_pools_that_are_alike_run_on_vulkan():
    first_device("vulkan")
    check(lambda ops, *xs: [two_pools(x, ops) for x in xs], normal(2, 3, 9, 8), codes(2, 3, 9, 8), **ON_VULKAN)


@pytest.mark.parametrize(
    ("rewrite", "function", "spec"),
    [
        (
            gpu_faults.fence_operands,
            lambda x: raw_ops.SegmentSum(data=x, segment_ids=[0, 2, 5]),
            opkiln.TensorSpec((3, 8, 6), "bfloat16"),
        ),
        (gpu_faults.pool_channels_last, two_pools, opkiln.TensorSpec((1, 3, 9, 9))),
        (gpu_faults.start_pools_apart, two_pools, opkiln.TensorSpec((1, 3, 9, 9), "int32")),
    ],
    ids=["a convert in a scatter", "two pools alike", "two integer pools alike"],
)
def test_cuda_compiles_only_with_the_workaround(rewrite, function, spec, monkeypatch):
    lowered = opkiln.lower(function, spec)
    lowered.compile(**ON_CUDA)
    bare = without(compiler.find_target("cuda", "sm_80"), [rewrite])
    monkeypatch.setattr(compiler, "find_target", lambda *_: bare)
    with pytest.raises(BackendError):
        lowered.compile(**ON_CUDA)


def stopped_at(phase, lowered, target, kernels=False):
    """IREE's own text for a program, part of the way through its compiler."""
    source = pipeline.prepare(lowered.bytecode, target, kernels).bytecode
    return iree.run_compiler(source, [*iree.FLAGS, *target.flags, f"--compile-to={phase}"]).decode()


def test_the_host_waits_once_a_call_only_without_barriers():
    lowered = opkiln.lower(lambda x: raw_ops.Softmax(logits=x + x), normal(4, 5))
    bare = without(targets.VULKAN, [iree_faults.fence_without_waiting])
    for kernels in (True, False):
        assert stopped_at("stream", lowered, targets.VULKAN, kernels).count("stream.timepoint.await") == 1
    assert stopped_at("stream", lowered, bare).count("stream.timepoint.await") > 1


def reused(ops, bias, x):
    wide = ops.Cast(x=bias, DstT=np.float32)
    return x + wide, wide * wide


def transposed(ops, x, w):
    return ops.Transpose(x=ops.Relu(features=convolve(ops, x, w)), perm=[3, 1, 2, 0])


UNMERGED = dataclasses.replace(targets.VULKAN, flags=[f for f in targets.VULKAN.flags if "preprocess" not in f])


@pytest.mark.parametrize(
    ("bare", "function", "arrays"),
    [
        (UNMERGED, reused, [normal(7).astype(np.float16), normal(297, 7)]),
        (without(targets.VULKAN, [gpu_faults.fence_results]), transposed, [normal(2, 6, 5, 3), normal(3, 2, 3, 5)]),
    ],
    ids=["two elementwise ops", "an op after a sum"],
)
def test_fused_ops_would_race(bare, function, arrays):
    """Lavapipe happens to run the threads in an order that hides these races, so the shaders themselves are read."""
    lowered = opkiln.lower(lambda *xs: function(raw_ops, *xs), *arrays)
    safe, racing = (stopped_at("executable-targets", lowered, target) for target in (targets.VULKAN, bare))
    assert "__workgroup_mem" not in safe
    assert "__workgroup_mem" in racing and "ControlBarrier" not in racing


def test_a_dispatch_keeps_to_the_limit_on_operands_only_without_fusion_of_shared_values(monkeypatch):
    def twice():
        x = np.linspace(-3.3, 5, 96, dtype=np.float32)
        check(lambda ops, *xs: [ops.Digamma(x=x) for x in xs], x, x + 1, op="Digamma", **ON_VULKAN)

    gpu = first_device("vulkan")
    twice()
    if gpu.kind == "cpu" and "long loops" not in gpu.features:  # Other devices allow more than Vulkan promises.
        bare = dataclasses.replace(targets.VULKAN, flags=[f for f in targets.VULKAN.flags if "multi-use" not in f])
        monkeypatch.setattr(compiler, "find_target", lambda *_: bare)
        with pytest.raises(BackendError, match="exceeds device limit"):
            twice()


def test_the_driver_reorders_arithmetic_unless_shaders_are_mended(monkeypatch):
    def is_as_written(kernels=False):
        results = opkiln.compile(lambda x: ((x + 1) - 1, x - x), SPECIAL, target="vulkan", kernels=kernels)(SPECIAL)
        return np.array_equal(results, [[0, -2, 0, np.nan, np.inf], [0, 0, 0, np.nan, np.nan]], equal_nan=True)

    gpu = first_device("vulkan")
    assert is_as_written() and is_as_written(kernels=True)
    monkeypatch.setattr(compiler, "find_target", lambda *_: dataclasses.replace(targets.VULKAN, patch=None))
    assert gpu.kind != "cpu" or not is_as_written()


def test_workgroups_keep_to_the_limit_only_in_mended_shaders():
    def most_workgroups(bytecode):
        with program.new_context():
            module = ir.Module.parse(bytecode)
            path = ("hal.executable", "hal.executable.variant", "hal.executable.export", "hal.return")
            (counts,) = shaders._inside(module.operation, *path)
            return max(count.owner.attributes["value"].value for count in counts.operands)

    x = np.arange(65537 * 65, dtype=np.int32)
    lowered = opkiln.lower(lambda x: x + x, x)
    unmended = stopped_at("executable-targets", lowered, targets.VULKAN).encode()
    assert most_workgroups(unmended) > 65535 >= most_workgroups(shaders.patch(unmended))
    first_device("vulkan")
    for kernels in (True, False):
        assert np.array_equal(lowered.compile(target="vulkan", kernels=kernels)(x), x + x)


def test_the_faults_of_irees_own_vulkan_targets_are_absent():
    """With its flags, the constant hangs the driver, the slice is misread, float16 is corrupted, and converts race."""

    def programs(ops, a, b, c, x, w):
        widened = convolve(ops, *(ops.Cast(x=y, DstT=np.float32) for y in (x, w)))
        part = ops.Slice(input=b, begin=[0] * 5, size=[3, 1, 2, 2, 8])
        return (
            convolve(ops, a, codes(1, 16, 16), dtype=np.int32),
            ops.Sum(input=part, axis=[1, 2, 3, 4]),
            c + c,
            widened,
        )

    first_device("vulkan")
    arrays = [codes(1, 322, 16), normal(3, 3, 2, 2, 8), normal(7).astype(np.float16)]
    check(programs, *arrays, codes(2, 6, 5, 4), codes(3, 2, 4, 4), **ON_VULKAN)


@pytest.mark.parametrize("arch", ["sm_60", "sm_90"])
def test_convolutions_stay_out_of_the_cuda_pipeline_that_got_them_wrong(arch):
    """IREE's old `Vectorize` pipeline gave wrong results for these shapes. Only a GPU can show that they are right."""

    def layers(a, b, c):
        strided = raw_ops.Conv2D(input=a, filter=normal(3, 3, 3, 32), strides=[1, 2, 2, 1], padding="VALID")
        same = {"filter": normal(3, 3, 16, 16), "strides": ONES, "padding": "SAME"}
        return strided, raw_ops.Conv2D(input=b, **same), raw_ops.Conv2D(input=c, data_format="NCHW", **same)

    lowered = opkiln.lower(layers, *map(opkiln.TensorSpec, [(1, 225, 225, 3), (1, 32, 32, 16), (1, 16, 48, 48)]))
    text = stopped_at("executable-configurations", lowered, compiler.find_target("cuda", arch))
    assert "pipeline<TileAndFuse>" in text and "pipeline<Vectorize>" not in text


def test_a_cuda_gather_reads_no_strided_view():
    """On an H100, the first of these programs took its rows from the wrong places."""

    def rows(x):
        return raw_ops.GatherV2(
            params=raw_ops.Slice(input=x, begin=[0, 0, 64], size=[-1, -1, 64]), indices=[3, 1], axis=1
        )

    lowered, cuda = opkiln.lower(rows, opkiln.TensorSpec((32, 32, 192))), compiler.find_target("cuda", "sm_90")
    for target, is_fused in ((without(cuda, [gpu_faults.fence_sliced_table]), True), (cuda, False)):
        kernels = stopped_at("executable-configurations", lowered, target).split("func.func")
        assert any("memref.subview" in text and "tensor.extract " in text for text in kernels) == is_fused


@pytest.mark.parametrize("batch", [4, None])
def test_no_kernel_has_more_buffers_than_iree_can_bind(batch):
    def join(ops, *xs):
        return ops.AddN(inputs=list(xs)), ops.Pack(values=list(xs), axis=2)

    arrays, specs = [normal(4, 8, seed=i) for i in range(40)], [opkiln.TensorSpec((batch, 8))] * 40
    check(join, *arrays, specs=specs, kernels=False)
    for kernels in (True, False):
        module = opkiln.compile(lambda *xs: join(raw_ops, *xs), *specs, target="cuda", kernels=kernels)
        entries = [entry for text in ptx.texts(module) for entry in text.split(".entry")[1:]]
        assert 0 < max(entry.partition(")")[0].count(".ptr") for entry in entries) <= 16


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="needs spirv-val, of the package spirv-tools")
def test_shaders_are_valid_only_once_mended(monkeypatch):
    lowered = opkiln.lower(lambda x: raw_ops.Softmax(logits=raw_ops.MatMul(a=x, b=x)), normal(9, 9))

    def are_valid(kernels=False):
        code = lowered.compile(target="vulkan", kernels=kernels).code
        # A shader starts with this number, and the word before it is its length.
        words = code[: len(code) // 4 * 4].view(np.uint32)
        found = [words[at : at + words[at - 1]].tobytes() for at in np.flatnonzero(words == 0x07230203)]
        command = ["spirv-val", "--target-env", "vulkan1.3", "-"]
        return {subprocess.run(command, input=shader, capture_output=True).returncode == 0 for shader in found}

    assert are_valid() == are_valid(kernels=True) == {True}
    monkeypatch.setattr(compiler, "find_target", lambda *_: dataclasses.replace(targets.VULKAN, patch=None))
    assert are_valid() == {False}
