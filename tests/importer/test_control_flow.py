"""Function calls and conditionals in GraphDefs."""

import numpy as np
import pytest
from helpers import GraphWriter

import opkiln


def define(graph, name, parameters, body, *results):
    """Add a function, whose body is a GraphWriter."""
    names = [f"result{i}" for i in range(len(results))]
    signature = {
        "name": name,
        "input_arg": [{"name": p} for p in parameters],
        "output_arg": [{"name": n} for n in names],
    }
    graph.proto.library.function.add(
        signature=signature, node_def=body.proto.node, ret=dict(zip(names, results, strict=True))
    )
    return {"func": {"name": name}}


def one_op(graph, name, op, *inputs, **attrs):
    body = GraphWriter()
    return define(graph, name, ["a"], body, body.node("n", op, *(inputs or ["a"]), **attrs) + ":output:0")


def flag(graph, value):
    constant = graph.constant("default", value, "DT_BOOL")
    return graph.node("training", "PlaceholderWithDefault", constant, dtype={"type": "DT_BOOL"})


def run(graph, folder, *arrays, **cut):
    return opkiln.compile(opkiln.import_graph(graph.save(folder / "m.pb"), **cut))(*arrays)


def with_calls():
    graph, inner, outer = GraphWriter(), GraphWriter(), GraphWriter()
    inner.node("top", "TopKV2", "a", inner.constant("k", np.int32(1), "DT_INT32") + ":output:0")
    inner.node("cast", "Cast", "top:indices:0", DstT={"placeholder": "U"})
    inner.node("unused", "Unique", "a")
    define(graph, "Largest", ["a"], inner, "unused:y:0", "top:values:0", "cast:y:0")
    outer.node("n", "Largest", "a", U={"type": "DT_DOUBLE"})
    function = define(graph, "outer", ["a", "b"], outer, "n:result2:0", "n:result1:0", "b")
    graph.node("call", "StatefulPartitionedCall", graph.placeholder("x", [3]), "x", f=function)
    return graph


def test_nested_calls(tmp_path):
    index, value, same = run(with_calls(), tmp_path, [1, 7, 3])
    assert index.dtype == np.float64 and (index, value) == (1, 7) and same.tolist() == [1, 7, 3]


def test_tensors_inside_calls_have_names(tmp_path):
    graph = with_calls()
    graph.node("call/n/cast", "Neg", "call")
    assert run(graph, tmp_path, [4], inputs={"call/n/top:1": (1,)}, outputs=["call/n/cast"]) == -4


def nested(levels, calls):
    graph = GraphWriter()
    one_op(graph, "f0", "Identity")
    for level in range(levels):
        body, last = GraphWriter(), "a"
        for i in range(calls):
            last = body.node(f"n{i}", f"f{level}", last) + ":result0:0"
        define(graph, f"f{level + 1}", ["a"], body, last)
    graph.node("y", f"f{levels}", graph.node("fine", "Neg", graph.placeholder("x", [1])))
    return graph


def recursive():
    graph = nested(1, 1)
    graph.proto.library.function[0].node_def[0].op = "f1"
    return graph


def miscalled(*inputs, name="f1"):
    graph = nested(1, 1)
    graph.node("z", "PartitionedCall", *inputs, f={"func": {"name": name}})
    return graph


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (recursive(), "function 'f.' is recursive"),
        (nested(60, 2), "expand past 1000000 nodes"),
        (nested(2000, 1), "more than 100 deep"),
        (miscalled("y", name="g"), "calls function 'g', which is not in the file"),
        (miscalled("y", "y"), "'f1' takes 1 inputs, got 2"),
    ],
)
def test_bad_calls_matter_only_inside_the_cut(tmp_path, graph, message):
    with pytest.raises(opkiln.Error, match=message):
        opkiln.lower(opkiln.import_graph(graph.save(tmp_path / "m.pb")))
    assert opkiln.lower(opkiln.import_graph(tmp_path / "m.pb", outputs=["fine"])).outputs[0].shape == (1,)


def with_switches(training_op):
    """y = training ? op(x, rate) + 10 : -x + 20, as TensorFlow 1 writes it."""
    graph = GraphWriter()
    x, rate, predicate = graph.placeholder("x", [1]), graph.placeholder("rate", []), flag(graph, False)
    graph.node("pivot", "Switch", predicate, predicate)
    graph.node("switch", "Switch", x, graph.node("pred_id", "Identity", predicate))
    graph.node("merge", "Merge", graph.node("t", training_op, "switch:1", rate), graph.node("f", "Neg", "switch"))
    for side, value in enumerate((20, 10)):
        graph.constant(f"offset{side}", np.float32(value))
        graph.proto.node[-1].input.append("^" + graph.node(f"side{side}", "Identity", f"pivot:{side}"))
    graph.node("y", "AddV2", "merge", graph.node("offset", "Merge", "offset0", "offset1"))
    return graph


def with_if(training_op):
    graph, sides = GraphWriter(), {}
    for key, op, inputs, value in [("then_branch", training_op, "ab", 10), ("else_branch", "Neg", "a", 20)]:
        body = GraphWriter()
        body.node("sum", "AddV2", body.node("n", op, *inputs) + (":y:0" if op == "Neg" else ":z:0"), "c:output:0")
        body.constant("c", np.float32(value))
        sides[key] = define(graph, key, "ab", body, "sum:z:0")
    graph.node("y", "If", flag(graph, False), graph.placeholder("x", [1]), graph.placeholder("rate", []), **sides)
    return graph


@pytest.mark.parametrize("conditional", [with_switches, with_if])
def test_the_dead_side_does_not_matter(tmp_path, conditional):
    assert run(conditional("Dropout"), tmp_path, [3]) == 17
    assert run(conditional("Mul"), tmp_path, [3], 2, inputs={"training": True}) == 16


@pytest.mark.parametrize("conditional", [with_switches, with_if])
def test_a_predicate_at_run_time(tmp_path, conditional):
    module = opkiln.compile(opkiln.import_graph(conditional("Mul").save(tmp_path / "m.pb"), {"training": ()}))
    assert (module(True, [3], 2), module(False, [3], 2)) == (16, 17)
    with pytest.raises(opkiln.Error, match=r"chooses at run time.*--input training=false.*Dropout"):
        run(conditional("Dropout"), tmp_path, inputs={"training": ()})


def test_a_predicate_on_shapes(tmp_path):
    graph = GraphWriter()
    rank = graph.node("rank", "Rank", graph.node("x", "Placeholder", dtype={"type": "DT_FLOAT"}))
    is_matrix = graph.node("is", "Equal", rank, graph.constant("two", np.int32(2), "DT_INT32"))
    graph.node("switch", "Switch", "x", is_matrix)
    graph.node("y", "Merge", graph.node("f", "Neg", "switch:0"), graph.node("t", "MatMul", "switch:1", "switch:1"))
    function = opkiln.jit(opkiln.import_graph(graph.save(tmp_path / "m.pb")))
    assert function([3.0]).tolist() == [-3] and function([[3.0]]).tolist() == [[9]]


def test_a_frame_without_a_name_is_unsupported(tmp_path):
    graph = GraphWriter()
    graph.node("merge", "Merge", graph.node("enter", "Enter", graph.placeholder("x", [])), "next")
    graph.node("switch", "Switch", "merge", graph.node("go", "LoopCond", "merge"))
    graph.node("next", "NextIteration", "switch:1")
    graph.node("y", "Exit", "switch")
    with pytest.raises(opkiln.Error, match=r"Enter: 1 node.*\n  Exit: 1 node"):
        run(graph, tmp_path)
