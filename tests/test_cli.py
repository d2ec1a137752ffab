import re

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import SHARED, assert_close, iree_run_module, needs_shared, normal, small_model

from opkiln.tools.cli import main

X = normal(2, 6, 6, 2)


def opkiln(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def meaning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph, meaning = small_model()
    graph.save(tmp_path / "my model.pb")
    np.save("x.npy", X)
    return meaning


def test_compile_inspect_run(meaning):
    opkiln("compile", "my model.pb", "--input", "x=?x6x6x2", "-o", "m.vmfb")
    for source in ("m.vmfb", "my model.pb"):
        shown = opkiln("inspect", source)
        assert "Input: x float32[?, 6, 6, 2]" in shown and "1 of 1 convolutions on generated kernels" in shown
        opkiln("run", source, "--input", "x:0=x.npy", "--output", "y", "-o", "y.npz")
        assert_close(np.load("y.npz")["y"], meaning(X))
    assert "y: float32[2, 6, 6, 4]" in opkiln("run", "m.vmfb", "--input", "x=x.npy", "-o", "y.npy")
    assert_close(np.load("y.npy"), meaning(X))


def test_emit_stablehlo(meaning, tmp_path):
    opkiln("compile", "my model.pb", "--input", "x=1x6x6x2", "-o", "m.mlir", "--emit", "stablehlo")
    assert "stablehlo.convolution" in (tmp_path / "m.mlir").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "my model.pb"], "--input x=1x6x6x2"),
        (["compile", "my model.pb", "--input", "x=1,6,6,2"], "has the form 1x224x224x3"),
        (["compile", "my model.pb", "--input", "x"], "must have the form NAME="),
        (["compile", "absent.pb"], "absent.pb: No such file"),
        (["compile", "x.npy"], "is not a frozen GraphDef"),
        (["compile", "kept"], "is also an input"),
        (["run", "my model.pb", "--input", "x=my model.pb"], "is not a whole .npy file"),
        (["run", "my model.pb", "--input", "z=x.npy"], "no node 'z'"),
    ],
)
def test_an_error_leaves_the_output_intact(meaning, tmp_path, arguments, message):
    (tmp_path / "kept").write_text("old")
    assert message in opkiln(*arguments, "-o", "kept", status=1)
    assert (tmp_path / "kept").read_text() == "old"


def test_pickles_are_not_loaded(meaning):
    np.save("objects.npy", np.array([{}]))
    assert "is not a whole .npy file" in opkiln("run", "my model.pb", "--input", "x=objects.npy", status=1)


def test_inspect_marks_unsupported_ops(tmp_path):
    graph, _ = small_model()
    graph.node("[bold]z", "Erf", "y")
    shown = opkiln("inspect", graph.save(tmp_path / "m.pb"))
    assert "Likely output: [bold]z" in shown and "unsupported" in shown


def test_bench(meaning):
    shown = opkiln("bench", "my model.pb", "--seconds", 0)
    assert "ms a call" in shown and re.search(r"direct_0 +conv +float32\[1, 6, 6, 2\]", shown)


def test_conformance(tmp_path):
    assert "2 passed, 0 failed" in opkiln("conformance", "--op", "Relu", "--cases", 2, "--report", tmp_path / "r.html")
    assert "2 of 2 cases passed" in (tmp_path / "r.html").read_text()
    assert "did you mean 'Relu'" in opkiln("conformance", "--op", "relu", status=1)


@needs_shared
def test_int8_resnet_under_irees_own_runner(tmp_path):
    module, photos = tmp_path / "m.vmfb", np.load(SHARED / "models/photos.npy").astype(np.float32)
    opkiln(
        "compile",
        SHARED / "models/resnet50_int8.pb",
        "--input",
        "input=4x224x224x3",
        "--output",
        "logits",
        "-o",
        module,
    )
    assert "53 of 53 convolutions on generated kernels" in opkiln("inspect", module)
    (logits,), expected = (
        iree_run_module(module, [photos], 1, tmp_path),
        np.load(SHARED / "models/resnet50_logits.npz")["int8"],
    )
    assert logits.argmax(1).tolist() == [285, 967, 812, 657]
    assert (np.linalg.norm(logits - expected, axis=1) < 0.015 * np.linalg.norm(expected, axis=1)).all()
