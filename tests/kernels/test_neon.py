"""The Arm kernels. Any machine compiles them; `scripts/test --all` also runs them, under emulation."""

import os
import shlex

import pytest
from helpers import iree_run_module

from opkiln.conformance import cases, runner
from opkiln.signature import BFLOAT16

RUNNER = shlex.split(os.environ.get("OPKILN_AARCH64_RUNNER", ""))
# The two instruction sets differ only in how they multiply bytes, so only these ops need to run on both.
WITH_BYTES = [
    "QuantizedConv2DWithBiasAndRequantize",
    "QuantizedConv2DWithBiasSignedSumAndReluAndRequantize",
    "XlaConv",
]
OPS = [
    "Conv2D",
    "Conv2DBackpropFilter",
    "FusedResizeAndPadConv2D",
    "MaxPool",
    *WITH_BYTES,
    "XlaSplitND",
    "ConcatV2",
    "DepthwiseConv2dNativeBackpropFilter",
    "ResizeBicubic",
    "Softmax",
    "Softplus",
    "MaxPoolGrad",
    "TopKV2",
]


@pytest.mark.parametrize("arch", ["aarch64", "aarch64-dotprod"])
def test_compiles(arch):
    module = runner.compile_cases([case for op in OPS for case in cases.drawn(op, 1)], runner.Backend(arch=arch))
    assert module.manifest.machine == "aarch64" and all(layer.kernel for layer in module.manifest.layers[:3])


@pytest.mark.skipif(not RUNNER, reason="needs scripts/test --all, qemu-user and libstdc++6-arm64-cross")
@pytest.mark.parametrize(
    ("arch", "op"), [("aarch64", op) for op in OPS] + [("aarch64-dotprod", op) for op in WITH_BYTES]
)
def test_runs(arch, op, tmp_path):
    # iree-run-module cannot write bfloat16 to a .npy file.
    suite = [case for case in cases.drawn(op, 14) if case.expected[0].dtype != BFLOAT16]
    backend = runner.Backend(arch=arch)
    module = runner.compile_cases(suite, backend)
    module.save(tmp_path / "m.vmfb")
    arrays = [array.copy(order="C") for array in runner.data_of(suite)]
    results = iree_run_module(tmp_path / "m.vmfb", arrays, len(module.outputs), tmp_path, RUNNER)
    assert not [str(outcome) for outcome in runner.judge(suite, results, backend) if not outcome.passed]
