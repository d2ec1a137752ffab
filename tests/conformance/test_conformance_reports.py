"""How results are judged, and how they are told."""

import json
import math
import os
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from opkiln.conformance import judging, report, tolerances
from opkiln.conformance.judging import Tolerance, Verdict
from opkiln.conformance.outcomes import Backend, Outcome, Result, pooled

SIGNED_SUM = "QuantizedConv2DWithBiasSignedSumAndReluAndRequantize"
ZEROS, ONE, NEARLY_ONE = np.zeros(1000, np.uint8), np.float32(1), np.float32(1.000003)


def missing(count, size=1000, dtype=np.uint8):
    return (np.arange(size) < count).astype(dtype)


@pytest.mark.parametrize(
    ("op", "got", "expected"),
    [
        ("Conv2D", [np.float32([1, 1.0001])], [np.float32([1, 1])]),
        ("Conv2D", [np.float32([1, np.nan])], [np.float32([1, 1])]),
        ("Conv2D", [np.float32([1, np.nan])], [np.float32([1, np.inf])]),
        ("Conv2D", [np.float32([2, np.inf])], [np.float32([1, np.inf])]),
        ("Conv2D", [np.float64([1])], [np.float32([1])]),
        ("Conv2D", [np.float32([[1]])], [np.float32([1])]),
        ("Conv2D", [ONE, ONE], [ONE]),
        ("XlaConv", [np.int64([0, 2**62 + 1])], [np.int64([0, 2**62])]),
        ("XlaSplitND", [np.float32([1.0000001])], [np.float32([1])]),
        (SIGNED_SUM, [2 * missing(1)], [ZEROS]),
        (SIGNED_SUM, [missing(10)], [ZEROS]),
        (SIGNED_SUM, [ZEROS, NEARLY_ONE], [ZEROS, ONE]),
        ("RequantizationRange", [NEARLY_ONE, ONE], [ONE, ONE]),
        ("QuantizedMatMul", [missing(1, dtype=np.int32)], [ZEROS.astype(np.int32)]),
        ("UniformQuantizedDot", [missing(1, dtype=np.int32)], [ZEROS.astype(np.int32)]),
    ],
)
def test_tolerances_refuse(op, got, expected):
    assert tolerances.compare(op, got, expected)[0] > 1


@pytest.mark.parametrize(
    ("op", "got", "expected"),
    [
        ("Conv2D", np.float32([1e-6, 1, np.nan, np.inf]), np.float32([0, 1, np.nan, np.inf])),
        ("Dequantize", NEARLY_ONE, ONE),
        (SIGNED_SUM, missing(9), ZEROS),
    ],
)
def test_tolerances_allow(op, got, expected):
    assert 0 < tolerances.compare(op, [got], [expected])[0] <= 1


def test_lone_misses_count_over_all_of_an_ops_cases():
    def outcome(count, size):
        verdict = judging.judge([missing(count, size)], [ZEROS[:size]], [Tolerance(rounded=True)])
        return Outcome.judged("QuantizeV2", "a", Backend(), verdict)

    assert [each.passed for each in pooled([outcome(1, 10), outcome(0, 91)])] == [True, True]
    assert [each.passed for each in pooled([outcome(1, 10), outcome(0, 90)])] == [False, True]


def test_a_view_shows_where_an_output_differs():
    expected = np.ones((1, 2, 3, 64), np.float32)
    got = expected.copy()
    got[0, 0, 0, 0], got[0, 1, 1, 2], got[0, 1, 2, 63] = NEARLY_ONE, 2, np.nan
    first, second = judging.judge([got], [expected], [Tolerance(1e-5)]).views
    assert (first.caption, first.rows) == ("axis 1 (2) down, axis 2 (3) across", ("100", "023"))
    assert second.rows == ("1" + "0" * 31, "02" + "0" * 30, "0" * 31 + "3")


OUTCOMES = [
    Outcome("Relu", result.name, Backend(), result, Verdict(math.inf * failed if failed else 0, "<script>\x1b[1m&"))
    for result in Result
    for failed in [result is Result.FAIL]
]


def test_every_report_keeps_the_five_results_apart():
    summary = "1 passed, 1 failed, 1 refused, 1 compiled only, 1 unavailable"
    assert report.text(OUTCOMES).endswith(summary) and summary in report.page(OUTCOMES)
    assert json.loads(report.as_json(OUTCOMES), parse_constant=pytest.fail)["counts"] == dict.fromkeys(Result, 1)
    suite = ElementTree.fromstring(report.junit(OUTCOMES)).find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["5", "1", "3"]
    reasons = [note.get("message").partition(":")[0] for note in suite.iter("skipped")]
    assert reasons == ["unavailable", "refused", "compiled only"]
    assert [report.exit_status(OUTCOMES[start:]) for start in range(3)] == [1, 3, 0]


def test_every_report_calls_emulated_results_so():
    outcomes = [Outcome("Relu", "a", Backend("cuda", "sm_90", emulated=True), Result.PASS)]
    for write in (report.text, report.page, report.junit, report.as_json):
        assert write(outcomes).count("emulated cuda") == write(outcomes).count("cuda") > 0
    assert "emulated" in report.summary(outcomes) and json.loads(report.as_json(outcomes))["emulated"] == 1


def test_the_page_keeps_text_as_text_and_needs_no_other_file():
    page = report.page(OUTCOMES)
    assert "&lt;script&gt;" in page and "<script>" not in page and "src=" not in page and "url(" not in page


def test_without_a_driver_vulkan_is_unavailable_and_a_board_is_compiled_for(tmp_path):
    board = "x86-64-v2" if os.uname().machine == "aarch64" else "aarch64"
    arguments = f"conformance --op Relu --only edge-ones --target cpu --target vulkan --arch {board} --json -j 1"
    no_driver = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    done = subprocess.run(
        [sys.executable, "-m", "opkiln", *arguments.split()], env=os.environ | no_driver, capture_output=True
    )
    assert done.returncode == 3, done.stderr
    compiled, absent = json.loads(done.stdout)["cases"]
    assert (compiled["backend"], compiled["result"]) == (f"cpu {board}", "compiled only")
    assert absent["result"] == "unavailable" and "no vulkan device" in absent["detail"]
