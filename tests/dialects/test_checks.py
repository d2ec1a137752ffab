"""Where TensorFlow raises an error over a value, so does a module."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gpu_helpers import first_device
from helpers import GraphWriter, normal
from importer.test_control_flow import define

import opkiln
from opkiln import raw_ops

TABLE, IDS = normal(10, 4), np.int32([3, 0, 9])
F32 = np.float32

# An op, its arguments, and its error's message.
REFUSED = [
    ("GatherV2", {"params": TABLE, "indices": np.int32([3, 10, -5]), "axis": 0}, "below 10, got 10"),
    ("Gather", {"params": TABLE, "indices": np.int64([[0, -(2**40)]])}, f"at least 0 .* got {-(2**40)}"),
    ("Gather", {"params": TABLE, "indices": np.int32(-(2**31))}, f"got {-(2**31)}"),
    ("GatherNd", {"params": TABLE, "indices": np.int16([[9, 3], [1, 4]])}, "along axis 1 .* below 4, got 4"),
    ("ScatterNd", {"indices": np.int32([[7]]), "updates": F32([1]), "shape": [7]}, "below 7, got 7"),
    ("TensorScatterAdd", {"tensor": TABLE, "indices": np.int32([[-1]]), "updates": TABLE[:1]}, "got -1"),
    ("UnsortedSegmentSum", {"data": TABLE[:3], "segment_ids": IDS - 1, "num_segments": 8}, "below 8, got 8"),
    ("ReverseSequence", {"input": TABLE[:3], "seq_lengths": IDS, "seq_dim": 1}, "below 5, got 9"),
    ("InvertPermutation", {"x": np.int32([0, 2, 2])}, "twice, got 2"),
    ("SparseSoftmaxCrossEntropyWithLogits", {"features": TABLE[:3], "labels": IDS}, "labels .* got 9"),
    ("FloorDiv", {"x": IDS, "y": IDS}, "integer division by zero"),
    ("FloorMod", {"x": np.uint8([3]), "y": np.uint8(0)}, "integer division by zero"),
    ("Pow", {"x": IDS, "y": IDS - 2}, "negative power, got -2"),
    ("CheckNumerics", {"tensor": F32([0, np.nan]), "message": 'a "%s" loss'}, 'a "%s" loss: .* not finite'),
    ("CheckNumerics", {"tensor": np.float16([-np.inf]), "message": "loss"}, "not finite"),
    ("QuantizeV2", {"input": TABLE, "min_range": F32(2.5), "max_range": F32(-1), "T": "quint8"}, "got 2.5 and -1.0"),
]


@pytest.mark.parametrize(
    ("op", "arguments", "message"), REFUSED, ids=[f"{op} {i}" for i, (op, *_) in enumerate(REFUSED)]
)
def test_a_bad_value_is_refused_at_run_time_as_while_compiling(op, arguments, message):
    with pytest.raises(ValueError, match=f"^{op}: (?!{op}).*{message}") as at_run_time:
        getattr(raw_ops, op)(**arguments)
    with pytest.raises(opkiln.Error) as while_compiling:
        opkiln.lower(lambda: getattr(raw_ops, op)(**arguments))
    assert isinstance(at_run_time.value, opkiln.Error) and str(at_run_time.value) == str(while_compiling.value)


def test_what_tensorflow_passes_over_is_no_error():
    ignored = raw_ops.GatherNd(params=TABLE, indices=np.int32([[1], [10]]), bad_indices_policy="IGNORE")
    assert np.array_equal(ignored, [TABLE[1], [0] * 4])
    assert raw_ops.UnsortedSegmentSum(data=IDS, segment_ids=np.int32([-1, 0, 0]), num_segments=1) == [9]
    assert raw_ops.FloorDiv(x=np.int32([-(2**31)]), y=np.int32([-1])) == [-(2**31)]


def lookup(ids, divisors):
    return raw_ops.Gather(params=TABLE, indices=raw_ops.FloorDiv(x=ids, y=divisors, name="share"), name="embed")


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
@pytest.mark.parametrize("size", [3, None])
def test_the_first_broken_rule_is_named_and_the_module_stays_usable(target, size):
    if target != "cpu":
        first_device(target)
    module, ones = opkiln.compile(lookup, *[opkiln.TensorSpec((size,), "int32")] * 2, target=target), IDS * 0 + 1
    for divisors, ids, message in ((IDS, IDS + 50, "^share: integer"), (ones, IDS + 7, "^embed: indices .* got 10$")):
        with pytest.raises(opkiln.Error, match=message):
            module(ids, divisors)
        assert np.array_equal(module(IDS, ones), TABLE[IDS])


def test_irees_runner_fails_too(tmp_path):
    opkiln.compile(lookup, IDS, IDS).save(tmp_path / "m")
    command = [
        Path(sys.executable).with_name("iree-run-module"),
        f"--module={tmp_path / 'm'}",
        "--function=main",
        "--input=3xi32=1,2,30",
    ]
    good, bad = (subprocess.run([*command, f"--input=3xi32={n}"], capture_output=True, text=True) for n in (4, 3))
    assert (good.returncode, bad.returncode) == (0, 1) and "embed: indices must be" in bad.stderr


def test_checks_survive_as_stablehlo(tmp_path):
    (tmp_path / "m").write_text(opkiln.lower(lookup, IDS, IDS).stablehlo)
    with pytest.raises(opkiln.Error, match="share: integer division by zero"):
        opkiln.compile(opkiln.import_graph(tmp_path / "m"))(IDS, IDS)


def test_an_empty_batch_is_not_indexed():
    module = opkiln.compile(lambda x: raw_ops.Gather(params=x, indices=IDS), opkiln.TensorSpec((None, 4)))
    for rows, numbers in ((0, "3 and 0"), (9, "9 and 9")):
        with pytest.raises(opkiln.Error, match=f"^Gather: indices must be .* below the open size, got {numbers}"):
            module(TABLE[:rows])
    assert np.array_equal(module(TABLE), TABLE[IDS])


def compiled(graph, folder, **cut):
    return opkiln.compile(opkiln.import_graph(graph.save(folder / "m.pb"), outputs=["y"], **cut))


def asserting(graph, condition):
    text = graph.node("text", "Const", value={"tensor": {"dtype": "DT_STRING", "string_val": [b"x is too small"]}})
    return graph.node("guard", "Assert", condition, text, graph.node("shown", "Unique", "x"))


def test_an_assert_that_the_outputs_depend_on(tmp_path):
    graph = GraphWriter()
    graph.node("large", "Greater", graph.placeholder("x", []), graph.constant("one", F32(1)))
    graph.node("unrelated", "Assert", graph.constant("no", False, "DT_BOOL"))
    graph.node("middle", "Identity", "x", "^" + graph.node("group", "NoOp", "^" + asserting(graph, "large")))
    graph.node("y", "Neg", "middle")
    module = compiled(graph, tmp_path)
    assert module(2) == -2
    with pytest.raises(opkiln.Error, match="node 'guard': Assert: the condition is false: x is too small"):
        module(0)
    with pytest.raises(opkiln.Error, match="node 'guard'"):
        compiled(graph, tmp_path, inputs={"x": 0.5})
    assert compiled(graph, tmp_path, inputs={"middle": ()})(0) == 0


def test_an_assert_behind_a_switch(tmp_path):
    """As TensorFlow 1 writes it: the Assert runs only on the side where its condition is false."""
    graph = GraphWriter()
    graph.node("large", "Greater", graph.placeholder("x", []), graph.constant("one", F32(1)))
    graph.node("switch", "Switch", "large", "large")
    graph.node("failed", "Identity", "switch:0", "^" + asserting(graph, graph.constant("no", False, "DT_BOOL")))
    graph.node(
        "y", "Neg", "x", "^" + graph.node("merge", "Merge", "failed", graph.node("kept", "Identity", "switch:1"))
    )
    module = compiled(graph, tmp_path)
    assert module(2) == -2
    with pytest.raises(opkiln.Error, match="node 'guard'"):
        module(0)


def test_only_the_branch_that_is_taken_is_checked(tmp_path):
    graph, divide = GraphWriter(), GraphWriter()
    branches = {
        "then_branch": define(graph, "divide", ["a"], divide, divide.node("n", "FloorDiv", "a", "a") + ":z:0"),
        "else_branch": define(graph, "keep", ["a"], GraphWriter(), "a"),
    }
    graph.node("y", "If", graph.placeholder("flag", [], "DT_BOOL"), graph.placeholder("x", [], "DT_INT32"), **branches)
    module = compiled(graph, tmp_path)
    assert (module(True, 5), module(False, 0)) == (1, 0)
    with pytest.raises(opkiln.Error, match="node 'y/then/n': FloorDiv: integer division by zero"):
        module(True, 0)
    assert compiled(graph, tmp_path, inputs={"flag": False})(0) == 0


@pytest.mark.parametrize("holder", ["Const", "Placeholder"])
def test_a_write_to_a_frozen_variable_is_refused(tmp_path, holder):
    graph = GraphWriter()
    state = graph.constant("state", F32(0)) if holder == "Const" else graph.placeholder("state", [])
    graph.node("sum", "AddV2", graph.placeholder("x", []), graph.node("read", "Identity", state))
    graph.node("y", "Identity", "sum", "^" + graph.node("write", "AssignVariableOp", state, "sum"))
    with pytest.raises(opkiln.Error, match="node 'write' changes variable 'state'"):
        compiled(graph, tmp_path)
    assert compiled(graph, tmp_path, inputs={"read": (), "x": ()})(1, 2) == 3
