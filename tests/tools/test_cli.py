import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import SHARED, GraphWriter, assert_close, codes, iree_run_module, needs_shared, normal, small_model
from PIL import Image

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
        assert "Generated kernels in all: 1 direct" in shown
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
        (["compile", "my model.pb", "--input", "x=1x6x6x?"], "--input x=1x6x6x"),
        (["compile", "my model.pb", "--input", "x=1,6,6,2"], "has the form 1x224x224x3"),
        (["compile", "my model.pb", "--input", "x"], "must have the form NAME="),
        (["compile", "absent.pb"], "absent.pb: No such file"),
        (["compile", "x.npy"], "is a NumPy array, not a model"),
        (["compile", "kept"], "is also an input"),
        (["run", "my model.pb", "--input", "x=my model.pb"], "is not a .npy file, a .npz file or an image"),
        (["run", "my model.pb", "--input", "z=x.npy"], "no node 'z'"),
    ],
)
def test_an_error_leaves_the_output_intact(meaning, tmp_path, arguments, message):
    (tmp_path / "kept").write_text("old")
    assert message in opkiln(*arguments, "-o", "kept", status=1)
    assert (tmp_path / "kept").read_text() == "old"


def test_pickles_are_not_loaded(meaning):
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", x=np.array([{}]))
    for file in ("objects.npy", "objects.npz"):
        assert "is not a whole .npy file" in opkiln("run", "my model.pb", "--input", f"x={file}", status=1)


def test_every_way_to_give_an_array(meaning, tmp_path):
    opkiln("compile", "my model.pb", "--input", "x=2x6x6x2", "-o", "my module.vmfb")
    np.savez_compressed("two arrays.npz", labels=[1], x=X)
    np.savez("named.npz", x=np.asfortranarray(X).astype(">f4"))
    np.savez("unnamed.npz", X)
    np.save("rate=1.npy", X)
    for given in ("x.npy", "rate=1.npy", "x=rate=1.npy", "x=two arrays.npz", "named.npz", "unnamed.npz"):
        for source in ("my module.vmfb", "my model.pb"):
            (y,) = json.loads(opkiln("run", source, "--input", given, "--json")).values()
            assert_close(np.array(y["values"], y["dtype"]), meaning(X))

    content = (tmp_path / "two arrays.npz").read_bytes()
    for end in range(2, len(content), 50):
        (tmp_path / "cut.npz").write_bytes(content[:end])
        assert "is not a whole .npz file" in opkiln("run", "my module.vmfb", "--input", "x=cut.npz", status=1)
    for flags, message in [
        ([], "needs a value: pass --input x=FILE"),
        (["--input", "xx=x.npy"], "no input 'xx' (did you mean 'x'?)"),
        (["--input", "x.npy", "--input", "x=x.npy"], "twice"),
        (["--input", "x.npy", "--output", "yy"], "no output 'yy' (did you mean 'y'?)"),
        (["--input", "x.npy", "--target", "cuda"], "leave out --target"),
        (["--input", "x.npy", "-o", "y.png"], "is not one image"),
    ]:
        assert message in opkiln("run", "my module.vmfb", *flags, status=1)


def test_an_image_in_and_out(meaning, tmp_path):
    graph, photo = GraphWriter(), codes(4, 6, 3, dtype=np.uint8)
    graph.node("out", "Mul", graph.placeholder("x", [-1, 4, 6, 3]), graph.placeholder("gain", []))
    Image.fromarray(photo).save("a photo.png")
    command = ["run", graph.save(tmp_path / "m.pb"), "--input", "x=a photo.png", "--input", "gain=-1.0"]
    assert "black as 0 and white as 255" in opkiln(*command, "-o", "y.npy")
    assert np.array_equal(np.load("y.npy")[0], photo * -1.0)
    assert opkiln(*command, "--pixels", "-1:1", "-o", "y.png") == "out: float32[1, 4, 6, 3]\n"
    assert np.array_equal(Image.open("y.png"), 255 - photo)
    assert "were clipped" in opkiln(*command, "--pixels", "0:1", "-o", "y.jpg")
    assert "is also an input" in opkiln(*command, "-o", "a photo.png", status=1)
    assert "two different numbers" in opkiln(*command, "--pixels", "1", status=2)


def test_json_has_no_bare_nan(meaning):
    np.save("nan.npy", X * np.nan)
    shown = opkiln("run", "my model.pb", "--input", "nan.npy", "--output", "conv", "--json")
    assert json.loads(shown, parse_constant=pytest.fail)["conv"]["values"][0][0][0][0] == "NaN"


def test_mistyped_names_get_suggestions(meaning):
    assert "Did you mean 'compile'" in opkiln("compil", status=2)
    assert "'--input'" in opkiln("run", "--inptu", status=2)
    assert "did you mean 'conv'" in opkiln("compile", "my model.pb", "--output", "cnv", "-o", "m.vmfb", status=1)


def test_progress_shows_only_on_a_terminal(meaning):
    command = [sys.executable, "-m", "opkiln", "compile", "my model.pb", "--input", "x=2x6x6x2", "-o", "m.vmfb"]
    piped = subprocess.run(command, capture_output=True, env=os.environ | {"FORCE_COLOR": "1"}, check=True)
    assert piped.stdout == piped.stderr == b""
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}):
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # How a terminal says that its program has ended.
            while True:
                shown += os.read(screen, 4096)
    os.close(screen)
    assert b"Compiling" in shown


def test_inspect_marks_unsupported_ops(tmp_path):
    graph, _ = small_model()
    graph.node("[bold]z", "Unique", "y")
    shown = opkiln("inspect", graph.save(tmp_path / "m.pb"))
    assert "Likely output: [bold]z" in shown and "unsupported" in shown


def test_bench(meaning):
    shown = opkiln("bench", "my model.pb", "--seconds", 0)
    assert "ms a call" in shown and re.search(r"direct_0 +conv +float32\[1, 6, 6, 2\]", shown)
    timing = json.loads(opkiln("bench", "my model.pb", "--seconds", 0, "--json"))
    assert 0 < timing["best_seconds"] <= timing["median_seconds"] and timing["kernels"][0]["nodes"] == ["conv"]


def test_conformance(tmp_path):
    assert " passed, 0 failed" in opkiln("conformance", "--op", "Relu", "--cases", 2, "--report", tmp_path / "r.html")
    assert "Relu" in (tmp_path / "r.html").read_text()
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
