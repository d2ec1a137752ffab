"""A small kit, built and then run with none of the compiler's half of opkiln."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_kit_runs_emulated_and_reports_each_bad_module(tmp_path):
    kit, modules, output = tmp_path / "kit", tmp_path / "kit/modules", tmp_path / "results.json"
    parts = ["--part=tilings", "--part=conformance-cuda", "--op=Rank", "--only=conv_tiny float32"]
    build = [sys.executable, ROOT / "benchmarks/gpu.py", kit, "--no-wheel", "--size=small", "--tilings=2", "-j1"]
    subprocess.run([*build, *parts], check=True)
    # This one is cut short, and is run first.
    good = (modules / "conv_tiny-float32-small-cuda-0.vmfb.xz").read_bytes()
    (modules / "conv_tiny-float16-small-cuda-0.vmfb.xz").write_bytes(good[:99])

    run = [sys.executable, ROOT / "scripts/emulate-cuda", sys.executable, kit / "run.py", "--seconds=0", "-o", output]
    done = subprocess.run(run, capture_output=True, text=True, check=False, env=os.environ | {"PYTHONPATH": ""})
    report = json.loads(output.read_text())
    damaged, *tilings = report["modules"]
    assert done.returncode == 1 and "LZMAError" in damaged["failed"], done.stdout + done.stderr
    assert [(each["rank"], each["right"], each["emulated"]) for each in tilings] == [(0, True, True), (1, True, True)]
    assert tilings[0]["tilings"] != tilings[1]["tilings"] and tilings[0]["launches_directly"]
    cases = report["conformance"]["cuda"]["cases"]
    assert cases and all(case["result"] == "pass" for case in cases)
    assert "Conformance on cuda, emulated" in done.stdout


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
