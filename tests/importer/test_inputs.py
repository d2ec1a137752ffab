"""Inputs by name, inputs that nothing reads, and inputs that lack a shape."""

import json
import pickle

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import SHARED, GraphWriter, needs_shared, normal, python

import opkiln
from opkiln.dialects.tensorflow import protos
from opkiln.tools.cli import main

X, Z = normal(3, 2), normal(3, 2, seed=1)


@pytest.fixture
def model(tmp_path):
    """It reads `x` and `z`, but not `genre`, `label` or `vague`."""
    graph = GraphWriter()
    graph.placeholder("genre", [-1, 1], "DT_STRING")
    graph.placeholder("label", [-1, 1], "DT_INT32")
    graph.node("vague", "Placeholder", dtype={"type": "DT_FLOAT"})
    graph.node("gap", "Sub", graph.placeholder("x", [-1, 2]), graph.placeholder("z", [-1, 2]))
    graph.node("flipped", "Neg", "x")
    inputs = {name: {"name": f"{name}:0"} for name in ("genre", "label", "vague", "x", "z")}
    signature = {"inputs": inputs, "outputs": {name: {"name": name} for name in ("gap", "flipped")}}
    meta = protos.MetaGraphDef(graph_def=graph.proto, signature_def={"serving_default": signature})
    (tmp_path / "m.meta").write_bytes(meta.SerializeToString())
    return tmp_path / "m.meta"


def assert_results(results):
    assert list(results) == ["flipped", "gap"]
    np.testing.assert_array_equal(list(results.values()), [-X, X - Z])


def test_a_dict_gives_a_dict(model, tmp_path):
    opkiln.compile(graph := opkiln.import_graph(model)).save(tmp_path / "m.vmfb")
    module = opkiln.load(tmp_path / "m.vmfb")
    for function in (module, module.call_on_device, pickle.loads(pickle.dumps(module)), opkiln.jit(graph)):
        assert_results(function({"z:0": Z, "x": X}))
        assert_results(function({"z": Z, "x": X, "genre": np.array(["Drama"]), "label": "anything"}))
        with pytest.raises(TypeError, match=r"needs a value for 'x', 'z'; there is no input 'zz' \(did you mean 'z'"):
            function({"zz": Z})
    with pytest.raises(opkiln.Error, match="input 'z': expected dtype float32, got float64"):
        module({"x": X, "z": Z.astype(np.float64)})


def test_an_unread_number_keeps_its_place(model):
    module = opkiln.compile(opkiln.import_graph(model))
    assert [(x.name, x.ignored) for x in module.inputs] == [
        ("label", True),
        ("vague", True),
        ("x", False),
        ("z", False),
    ]
    for label in (np.ones((3, 1), np.int32), None):
        np.testing.assert_array_equal(module(label, normal(7), X, Z), [-X, X - Z])
    np.testing.assert_array_equal(module(None, None, X[:1], Z[:1]), [-X[:1], (X - Z)[:1]])
    assert opkiln.import_graph(model, {"genre": (3, 1), "z": None}, ["gap"]).input_names == ("z", "x")


def test_what_is_read_is_not_ignored(tmp_path):
    graph = GraphWriter()
    graph.node("check", "Assert", graph.placeholder("fine", [], "DT_BOOL"))
    graph.node("y", "Neg", graph.placeholder("x", [3, 2]), "^check")
    graph.node("words", "Identity", graph.placeholder("text", [1], "DT_STRING"))
    path = graph.save(tmp_path / "m.pb")
    assert opkiln.import_graph(path, ["fine", "x"], ["y"]).ignored_inputs == ()
    with pytest.raises(opkiln.Error, match="input 'text': dtype 'string' is not supported"):
        opkiln.lower(opkiln.import_graph(path, outputs=["words"]))


def test_the_command_line_ignores_them_too(model, tmp_path):
    np.savez(tmp_path / "in.npz", x=X, z=Z, genre=np.array(["Drama"] * 3))
    opkiln.compile(opkiln.import_graph(model)).save(tmp_path / "m.vmfb")
    for path in (model, tmp_path / "m.vmfb"):
        done = CliRunner().invoke(main, ["run", str(path), "--input", str(tmp_path / "in.npz"), "--json"])
        assert_results({name: np.float32(y["values"]) for name, y in json.loads(done.stdout).items()})
        message = CliRunner().invoke(main, ["run", str(path)]).stderr
        assert "--input x=FILE" in message and "--input z=FILE" in message and "label" not in message


def test_one_message_names_every_missing_shape(tmp_path):
    graph = GraphWriter()
    names = [graph.node(name, "Placeholder", dtype={"type": "DT_FLOAT"}) for name in "abcde"]
    graph.node("y", "AddN", *names, graph.placeholder("image", [-1] * 4), graph.placeholder("known", [1]))
    with pytest.raises(opkiln.Error, match=r"inputs 'a', 'c', 'd', 'e': .* --input e=\S+ --input image=\S+ or inputs"):
        opkiln.lower(opkiln.import_graph(graph.save(tmp_path / "m.pb"), {"b": (1,)}))


@needs_shared
def test_a_published_model_with_unread_strings_needs_no_tensorflow():
    script = """
        import sys
        sys.modules["tensorflow"] = None
        import numpy as np, opkiln
        call = np.load(f"{sys.argv[1]}/call0.npz")
        module = opkiln.compile(opkiln.import_graph(f"{sys.argv[1]}/saved_model"))
        results = module({key[3:]: call[key] for key in call if key.startswith("in/")})
        print(max(abs(results[k[4:]] - call[k]).max() / abs(call[k]).max() for k in call if k.startswith("out/")))
    """
    done = python(script, SHARED / "published/sparrow_mlp")
    assert float(done.stdout) < 1e-5 and not done.stderr
