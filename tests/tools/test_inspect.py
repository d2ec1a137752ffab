"""`inspect` says what `compile` would."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import GraphWriter

import opkiln
from opkiln.tools.cli import main


def inspected(path, *options):
    return json.loads(CliRunner().invoke(main, ["inspect", str(path), "--json", *options]).stdout)


@pytest.mark.parametrize("last", ["Neg", "Mystery"])
def test_a_fixed_input_removes_a_branch(tmp_path, last):
    graph = GraphWriter()
    graph.node("fork", "Switch", graph.placeholder("x", [2]), graph.placeholder("training", [], "DT_BOOL"))
    graph.node("join", "Merge", graph.node("served", "Relu", "fork:0"), graph.node("trained", "Noise", "fork:1"))
    graph.node("y", last, "join")
    path, others = graph.save(tmp_path / "m.pb"), ["Mystery"] * (last == "Mystery")
    assert inspected(path)["unsupported"] == [*others, "Noise"]
    report = inspected(path, "--input", "training=false")
    assert report["unsupported"] == others and "Noise" not in report["ops"] and "Relu" in report["ops"]


def test_an_op_that_needs_a_constant_behind_one_that_is_unsupported(tmp_path):
    graph = GraphWriter()
    shape = graph.node("shape", "Shape", graph.placeholder("x", [2], "DT_INT32"))
    for source in ("x", shape):
        graph.node(f"of_{source}", "Mystery", graph.node(f"axes_{source}", "BroadcastGradientArgs", source, shape))
    path = graph.save(tmp_path / "m.pb")
    assert inspected(path, "--output", "of_x")["unsupported"] == ["BroadcastGradientArgs", "Mystery"]
    assert inspected(path, "--output", "of_shape")["unsupported"] == ["Mystery"]


def test_an_op_that_needs_a_constant(tmp_path):
    graph = GraphWriter()
    graph.node("y", "Transpose", graph.placeholder("x", [2, 3]), graph.placeholder("order", [2], "DT_INT32"))
    report = inspected(graph.save(tmp_path / "m.pb"))
    assert report["unsupported"] == ["Transpose"] and "known at compile time" in report["problem"]


@pytest.mark.xdist_group("models")
def test_an_op_inside_a_loop(tmp_path):
    tf = pytest.importorskip("tensorflow", reason="needs the `models` extra")

    @tf.function(autograph=False)
    def function(x):
        return tf.while_loop(lambda x: x < 9, lambda x: [x + tf.strings.to_number(tf.as_string(x))], [x])

    graph = function.get_concrete_function(tf.TensorSpec([])).graph
    (tmp_path / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    report = inspected(tmp_path / "m.pb")
    assert report["unsupported"] == ["AsString", "StringToNumber"] and "AsString: 1 node" in report["problem"]


@pytest.mark.xdist_group("models")
@pytest.mark.parametrize("loss", ["entropy", "squares", None])
def test_the_outputs_of_a_checkpoint(tmp_path, loss):
    tf = pytest.importorskip("tensorflow", reason="needs the `models` extra")
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        y = v1.placeholder(tf.float32, [None, 3], "x")
        for i in range(12):
            y = tf.nn.relu(y) @ v1.get_variable(f"w{i}", [3, 3]) + v1.get_variable(f"b{i}", [3])
        best = ([] if loss == "squares" else [tf.nn.softmax(y).op.name]) + [y.op.name] * bool(loss)
        if loss:
            wanted = v1.placeholder(tf.float32, [None, 3], "wanted")
            tf.reduce_mean(tf.cast(tf.equal(y > 0, wanted > 0), tf.float32))
            errors = (y - wanted) ** 2 if loss == "squares" else tf.nn.softmax_cross_entropy_with_logits(wanted, y)
            v1.train.AdamOptimizer().minimize(tf.reduce_mean(errors))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "m"))
    report = inspected(tmp_path / "m.meta")
    names = [output["name"] for output in report["outputs"]]
    assert names[: len(best)] == best and len(names) <= 8 and not report["unsupported"]
    if loss:
        with pytest.raises(opkiln.Error, match=f"name its outputs.*in order: {', '.join(names)}$"):
            opkiln.import_graph(tmp_path / "m.meta")
    else:
        assert opkiln.import_graph(tmp_path / "m.meta").inputs == (opkiln.TensorSpec((None, 3), np.float32, "x"),)
