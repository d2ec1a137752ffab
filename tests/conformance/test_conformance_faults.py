"""The conformance suite can fail: faults put into the lowering are caught, shrunk and left to be repeated."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from helpers import normal

from opkiln.conformance import cases, matrix, reproducers, runner
from opkiln.conformance.cases import Case
from opkiln.conformance.outcomes import Backend, Result
from opkiln.conformance.workers import Fault, Pool, Trouble, in_process
from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.tensorflow.ops import windows
from opkiln.errors import UnsupportedError
from opkiln.lowering.kernels import accuracy
from opkiln.lowering.kernels.cpu import convolutions
from opkiln.lowering.kernels.cpu.patch_guard import PatchGuard

SIGNED_SUM = "QuantizedConv2DWithBiasSignedSumAndReluAndRequantize"


def flipped_kernel(patch):
    right = hlo.convolution
    patch(hlo, "convolution", lambda x, w, conv, t: right(x, hlo.reverse(w, conv.dimensions.rhs.spatial), conv, t))


def padding_off_by_one(patch):
    """An odd amount of SAME padding gets its extra cell in front. All shapes stay right."""
    right = windows.same_padding
    patch(windows, "same_padding", lambda *sizes: right(*sizes)[::-1])


def wrong_rounding(patch):
    """Only exact halves show this."""
    right, other = hlo._elementwise, {"round_nearest_afz": "round_nearest_even"}
    patch(hlo, "_elementwise", lambda name, *rest, **more: right(other.get(name, name), *rest, **more))


def unsigned_read_as_signed(patch):
    right = hlo.dot
    patch(hlo, "dot", lambda a, *rest: right(hlo.bitcast(a, np.dtype(np.int8)), *rest))


@pytest.mark.parametrize(
    ("fault", "op"),
    [
        (flipped_kernel, "Conv2D"),
        (padding_off_by_one, "MaxPool"),
        (wrong_rounding, "QuantizeV2"),
        (unsigned_read_as_signed, "QuantizedMatMulWithBiasAndRequantize"),
    ],
)
def test_the_default_cases_catch(fault, op, monkeypatch):
    suite = matrix.Selection()(op)
    fault(monkeypatch.setattr)
    # Modules are compiled one at a time, so those after the first failure cost nothing.
    assert next(outcome.fault for outcome in runner.run(suite, Backend()) if outcome.failed) is Fault.MISMATCH


def no_patch_guard(patch):
    patch(PatchGuard, "passes", lambda *_: True)


def no_classing_of_constant_weights(patch):
    patch(accuracy, "any_needs_plain_sum", lambda weights: False)


def no_classing_at_run_time(patch):
    patch(accuracy.Summary, "needs_plain_sum", property(lambda summary: summary.magnitude <= -1))


def nothing_is_dominated(patch):
    patch(accuracy, "is_dominated", lambda largest, magnitude: magnitude <= -1)


def no_headroom(patch):
    patch(convolutions, "headroom", lambda weights: hlo.constant(1, weights.dtype))


@pytest.mark.parametrize(
    ("fault", "op", "scene"),
    [
        (no_patch_guard, "Conv2D", "no-data"),
        (no_patch_guard, "Conv2DBackpropInput", "letterbox"),
        (no_classing_of_constant_weights, "Conv2D", "counts"),
        (no_classing_at_run_time, "Conv2D", "counts-run-time"),
        (no_classing_at_run_time, "Conv2DBackpropFilter", "counts-run-time"),
        (nothing_is_dominated, "MatMul", "peaked"),
        (no_headroom, "FusedResizeAndPadConv2D", "lowest-float"),
    ],
)
def test_the_default_cases_need_each_guard_of_a_fast_algorithm(fault, op, scene, monkeypatch, any_zen):
    suite = [next(case for case in cases.layers(op) if case.name == f"layer0-{scene}")]
    fault(monkeypatch.setattr)
    (outcome,) = runner.run(suite, Backend(arch="znver5" if op == "MatMul" else None))
    assert outcome.fault is Fault.MISMATCH


def test_a_failure_is_shrunk_and_irees_runner_repeats_it(monkeypatch, tmp_path):
    arguments = {"input": normal(2, 9, 8, 4), "filter": normal(3, 3, 4, 5), "strides": [1] * 4, "padding": "VALID"}
    case = Case.from_reference("Conv2D", "large", arguments | {"use_cudnn_on_gpu": False})

    def repeat(folder):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return subprocess.run([folder / "repeat.sh"], env=os.environ | {"PATH": path}, capture_output=True, text=True)

    with monkeypatch.context() as faulty:
        flipped_kernel(faulty.setattr)
        (outcome,) = runner.run([case], Backend())
        folder = reproducers.keep(outcome, [case], tmp_path / "my failures", in_process, shrinks=True).folder
    x, w, y = (np.load(folder / f"{name}.npy") for name in ("input0", "input1", "expected_output0"))
    assert (x.size, w.size, y.size) == (2, 2, 1)
    assert "stablehlo.reverse" in (folder / "program.mlir").read_text()
    done = repeat(folder)
    assert done.returncode == 1 and "[FAILED] result[0]" in done.stdout

    # The same line is content once the fault is gone.
    mended = Case.from_reference("Conv2D", "small", arguments | {"input": x, "filter": w})
    runner.compile_cases([mended], Backend()).save(folder / "module.vmfb")
    assert "[SUCCESS]" in repeat(folder).stdout


def relu(name, kind=Case, dtype="float32"):
    return kind("Relu", name, {"features": np.ones(3, dtype)}, [np.ones(3, dtype)])


class Crashing(Case):
    def fed(self, tensors):
        os.kill(os.getpid(), signal.SIGSEGV)


class Refused(Case):
    def fed(self, tensors):
        raise UnsupportedError("not here")


@dataclass(frozen=True, eq=False)
class Hanging(Case):
    """Waits on a process of its own, as for a compiler that hangs, which holds a pipe open for as long as it lives."""

    pipe: Path = Path()

    def fed(self, tensors):
        with self.pipe.open("w") as stream:
            subprocess.run(["sh", "-c", "echo started; exec sleep 900"], stdout=stream)


def faults(outcomes):
    return {outcome.case: outcome.fault for outcome in outcomes}


def test_a_crash_is_that_cases_result():
    with Pool(1) as pool:
        outcomes = list(runner.run([relu("a"), relu("b", Crashing), relu("c")], Backend(), pool.attempt))
    assert faults(outcomes) == {"a": None, "b": Fault.CRASH, "c": None}
    assert outcomes[1].failed and "Segmentation fault" in outcomes[1].detail


def test_a_hang_is_that_cases_result_and_leaves_no_process(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    suite = [replace(relu("a", Hanging), pipe=tmp_path / "pipe"), relu("b")]
    runner.compile_cases(suite[1:], Backend())  # Into the cache, to stay far from the time limit.
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe, Pool(1, seconds=4) as pool:
        assert faults(runner.run(suite, Backend(), pool.attempt)) == {"a": Fault.HANG, "b": None}
        os.set_blocking(pipe.fileno(), True)
        assert pipe.read() == "started\n" * 2  # It ends only when no writer is left.


def test_a_fault_that_needs_company_is_not_lost_in_halving():
    def attempt(job, suite, backend):
        if len(suite) > 1 and job is runner.check_together:
            raise Trouble(Fault.ERROR, "fused wrongly")
        return job(suite, backend)

    outcomes = runner.run([relu("a"), relu("b")], Backend(), attempt)
    assert faults(outcomes) == {"a": None, "b": None, "a+others": Fault.ERROR}


@pytest.mark.parametrize(
    ("target", "dtype", "result"),
    [("cpu", "float64", Result.FAIL), ("vulkan", "float32", Result.FAIL), ("vulkan", "float64", Result.REFUSED)],
)
def test_only_a_gpu_may_refuse_and_only_an_unusual_dtype(target, dtype, result):
    (outcome,) = runner.run([relu("a", Refused, dtype)], Backend(target))
    assert outcome.result is result and not outcome.passed and outcome.detail == "not here"


def test_accepting_invalid_input_is_caught():
    assert faults(runner.run([replace(relu("a"), expected=None)], Backend())) == {"a": Fault.ACCEPTED}


def test_ptx_that_does_not_assemble_is_caught(monkeypatch):
    if not runner.shutil.which("ptxas"):
        pytest.skip("ptxas is not on the PATH")
    backend, texts = Backend("cuda", "sm_90", runs=False), runner.ptx.texts
    (outcome,) = runner.run([relu("a")], backend)
    assert (outcome.result, outcome.detail) == (Result.COMPILED, "assembled by ptxas for sm_90")
    monkeypatch.setattr(runner.ptx, "texts", lambda module: [text.replace("ret;", "rot;") for text in texts(module)])
    (outcome,) = runner.run([relu("a")], backend)
    assert outcome.failed and "ptxas cannot assemble" in outcome.detail


def test_the_edges_are_what_they_are_named():
    pool = {case.name: case.arguments for case in cases.edges("MaxPool")}
    assert pool["edge-empty-batch"]["input"].shape[0] == 0
    assert np.isnan(pool["edge-not-finite"]["input"]).any()
    wide = pool["edge-wide-window"]
    assert wide["input"].size and np.greater(wide["ksize"], wide["input"].shape).any()
    (quantized,) = (case.arguments for case in cases.edges(SIGNED_SUM) if case.name == "edge-extreme-codes")
    assert (set(quantized["input"].flat), set(quantized["filter"].flat)) == ({0, 255}, {-128, 127})


def test_the_suite_has_every_dtype_and_calls_to_reject():
    suite = cases.suite("MatMul", 0)
    declared = set(cases.case.OPS["MatMul"].parameters["a"].role.dtypes)
    assert {case.arguments["a"].dtype for case in suite if case.expected} == declared
    assert {case.name for case in cases.layers("MatMul")} <= {case.name for case in suite}
    assert {"reject-a-bool", "reject-b-longer-axis0"} <= {case.name for case in suite if case.expected is None}
