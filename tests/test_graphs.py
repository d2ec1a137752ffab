import numpy as np
import pytest
from google.protobuf import text_format
from helpers import GraphWriter, assert_close, dims, normal, small_model

import opkiln
from opkiln.dialects import graphdef, protos

X = normal(2, 6, 6, 2)


def run(path, *arrays, **cut):
    return opkiln.compile(opkiln.import_graph(path, **cut))(*arrays)


def test_any_order_and_either_encoding(tmp_path):
    graph, meaning = small_model()
    graph.proto.node.reverse()
    text = text_format.MessageToString(graph.proto) + "versions { producer: 27 }\n"
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    for path in (graph.save(tmp_path / "binary"), tmp_path / "text"):
        assert_close(run(path, X, inputs={"x:0": X.shape}), meaning(X))


def test_ops_outside_the_cut_do_not_matter(tmp_path):
    graph, _ = small_model()
    graph.node("label", "DecodeJpeg", "y")
    graph.proto.node[2].op = "Einsum"
    y, conv = run(graph.save(tmp_path / "m.pb"), X, inputs={"conv": X}, outputs=["y:0", "conv"])
    assert np.array_equal(y, np.maximum(X, 0)) and np.array_equal(conv, X)


def test_inputs_keep_the_order_given(tmp_path):
    graph = GraphWriter()
    graph.node("sum", "BiasAdd", graph.placeholder("a", [1, 2]), graph.placeholder("b", [2]))
    path = graph.save(tmp_path / "m.pb")
    assert [spec.name for spec in opkiln.import_graph(path).inputs] == ["a", "b"]
    assert run(path, [1, 2], [[10, 20]], inputs=["b", "a"]).tolist() == [[11, 22]]


def test_jit_takes_a_graphs_shapes_from_the_data(tmp_path):
    graph, meaning = small_model()
    function = opkiln.jit(opkiln.import_graph(graph.save(tmp_path / "m.pb"), {"x": (1, 6, 6, 2)}))
    assert_close(function(X), meaning(X))


def test_all_unsupported_ops_are_listed(tmp_path):
    graph, _ = small_model()
    for name, op, source in [("a", "Unique", "y"), ("b", "Unique", "a"), ("c", "Where", "b")]:
        graph.node(name, op, source)
    with pytest.raises(opkiln.Error, match="Unique: 2 nodes, such as 'a'\n  Where: 1 node"):
        opkiln.import_graph(graph.save(tmp_path / "m.pb"), {"x": X.shape})


@pytest.mark.parametrize(
    ("change", "cut", "message"),
    [
        (None, {"inputs": None}, r"input 'x': .*\[\?, 6, 6, 2\].*--input x=1x6x6x2"),
        (None, {"inputs": {"x": (1, 7, 6, 2)}}, r"takes shape \[\?, 6, 6, 2\], got \[1, 7, 6, 2\]"),
        (None, {"inputs": {"x": X.astype("d")}}, "takes dtype float32, got float64"),
        (None, {"outputs": ["convv"]}, "did you mean 'conv'"),
        (None, {"outputs": ["y:1"]}, "'y' has no output 1"),
        (lambda nodes: nodes[2].attr["strides"].list.i.pop(), {}, "node 'conv': Conv2D: strides must have 4 values"),
        (lambda nodes: nodes[2].input.pop(), {"outputs": ["y"]}, "Conv2D takes 2 inputs, got 1"),
        (lambda nodes: nodes[2].input.append("y"), {"outputs": ["y"]}, "cycle"),
        (lambda nodes: nodes[2].input.append("gone"), {}, "'conv' reads 'gone'"),
        (lambda nodes: nodes.add(name="x", op="Relu"), {}, "two nodes are named 'x'"),
        (lambda nodes: nodes[1].attr["value"].tensor.tensor_shape.dim.add(size=2), {}, "node 'w': .* needs 576 bytes"),
        (lambda nodes: nodes[1].attr["value"].tensor.tensor_shape.dim.add(size=10**15), {}, "the limit is"),
    ],
)
def test_refusals(tmp_path, change, cut, message):
    graph, _ = small_model()
    if change:
        change(graph.proto.node)
    with pytest.raises(opkiln.Error, match=message):
        opkiln.lower(opkiln.import_graph(graph.save(tmp_path / "m.pb"), **{"inputs": {"x": X.shape}} | cut))


@pytest.mark.parametrize(
    "content", [b"", b"\x89HDF\r\n", b"hello", small_model()[0].proto.SerializeToString(deterministic=True)[:99]]
)
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "m.pb").write_bytes(content)
    with pytest.raises(opkiln.Error, match=r"m\.pb: is "):
        opkiln.import_graph(tmp_path / "m.pb")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"dtype": "DT_FLOAT"}, [0, 0, 0]),
        ({"dtype": "DT_DOUBLE", "double_val": [0.1]}, [0.1] * 3),
        ({"dtype": "DT_QINT8", "int_val": [1, -2]}, [1, -2, -2]),
        ({"dtype": "DT_HALF", "half_val": [0x3C00, 0xC000]}, [1, -2, -2]),
        ({"dtype": "DT_BFLOAT16", "half_val": [0x3F80]}, [1, 1, 1]),
        ({"dtype": "DT_COMPLEX64", "scomplex_val": [1, 2, 3, 4]}, [1 + 2j, 3 + 4j, 3 + 4j]),
        ({"dtype": "DT_UINT64", "uint64_val": [1, 2**64 - 1, 2**63 + 1]}, [1, 2**64 - 1, 2**63 + 1]),
        ({"dtype": "DT_BOOL", "bool_val": [True, False]}, [True, False, False]),
    ],
)
def test_encodings_of_a_constant(fields, expected):
    node = protos.GraphDef().node.add(attr={"value": {"tensor": fields | {"tensor_shape": dims([3])}}})
    assert graphdef.tensor(node.attr["value"].tensor).tolist() == expected


@pytest.mark.parametrize(("other_op", "expected"), [("Relu", [-128, 95]), ("QuantizedConv2DAndRequantize", [-128, 96])])
def test_onednn_graphs_quantize_as_onednn_does(tmp_path, other_op, expected):
    graph = GraphWriter()
    bounds = graph.constant("low", np.float32(-1)), graph.constant("high", np.float32(1))
    attrs = {"T": {"type": "DT_QINT8"}, "mode": {"s": b"SCALED"}, "round_mode": {"s": b"HALF_TO_EVEN"}}
    graph.node("after", other_op, graph.node("q", "QuantizeV2", graph.placeholder("x", [2]), *bounds, **attrs))
    assert run(graph.save(tmp_path / "m.pb"), [-2, 0.75], outputs=["q"]).tolist() == expected


def test_a_nodes_name_stays_text(tmp_path):
    name = 'a "b" \\ \n} [red]层'
    graph, meaning = small_model()
    graph.proto.node[2].name = graph.proto.node[3].input[0] = name
    module = opkiln.compile(opkiln.import_graph(graph.save(tmp_path / "m.pb"), {"x": X.shape}))
    assert module.manifest.layers[0].node == name
    assert_close(module(X), meaning(X))
