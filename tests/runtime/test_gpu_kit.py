"""A small kit, built and then run with none of the compiler's half of opkiln."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build(kit, *options):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", kit, "--no-wheel", "--size=small", "-j1", *options]
    subprocess.run(command, check=True)


def run_emulated(kit):
    command = [sys.executable, ROOT / "scripts/emulate-cuda", sys.executable, "run.py", "--seconds=0"]
    environment = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=kit, env=environment)
    return done, json.loads((kit / "results.json").read_text())


def test_a_kit_times_tilings_and_goes_on_after_a_bad_module(tmp_path):
    build(tmp_path, "--part=tilings", "--tilings=2", "--only=conv_tiny float32")
    # This one is run first.
    (tmp_path / "modules/conv_tiny-float16-small-cuda-0.vmfb.xz").write_bytes(b"no module")
    done, report = run_emulated(tmp_path)
    damaged, *tilings = report["modules"]
    assert done.returncode == 1 and "LZMAError" in damaged["failed"], done.stdout + done.stderr
    assert [(each["rank"], each["right"], each["emulated"]) for each in tilings] == [(0, True, True), (1, True, True)]
    assert tilings[0]["tilings"] != tilings[1]["tilings"] and tilings[0]["launches_directly"]


def test_a_kit_replays_conformance(tmp_path):
    build(tmp_path, "--part=conformance-cuda", "--op=Relu")
    done, report = run_emulated(tmp_path)
    assert done.returncode == 0 and "Conformance on cuda, emulated" in done.stdout, done.stdout + done.stderr
    assert {case["result"] for case in report["conformance"]["cuda"]["cases"]} == {"pass"}


def test_a_wrong_result_is_caught(tmp_path):
    script = """
import pathlib, sys, numpy as np, contents, timing
scratch = pathlib.Path(sys.argv[1])
faults = ("conv_tiny", "float32", 1e-3), ("conv_tiny", "float16", np.nan), ("int8_sum_1x1", "int8", 2)
for name, dtype, nudge in faults:
    timing.save_expected(problem := contents.Problem(name, dtype, "small"), scratch)
    right = np.load(timing._expected_path(problem, scratch))
    (wrong := right.copy()).flat[7] += nudge
    print(*(timing._verdict(results, problem, scratch)["right"] for results in ([right], [right, wrong])))
"""
    said = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=ROOT / "benchmarks/gpu_kit", text=True)
    assert said.splitlines() == ["True False"] * 3
