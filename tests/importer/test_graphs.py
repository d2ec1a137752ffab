import json

import numpy as np
import pytest
from click.testing import CliRunner
from google.protobuf import text_format
from helpers import GraphWriter, assert_close, dims, normal, small_model

import opkiln
from opkiln.compiler import find_target
from opkiln.dialects.importer import graphdef
from opkiln.dialects.importer.nodes import definitions
from opkiln.dialects.stablehlo import program
from opkiln.dialects.tensorflow import protos
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.lowering import pipeline
from opkiln.tools.cli import main

X = normal(2, 6, 6, 2)


def run(path, *arrays, **cut):
    return opkiln.compile(opkiln.import_graph(path, **cut))(*arrays)


def test_any_order_and_either_encoding(tmp_path):
    graph, meaning = small_model()
    graph.proto.node.reverse()
    text = "# A comment\n" + text_format.MessageToString(graph.proto) + "versions { producer: 27 }\n"
    text = text.replace('op: "Relu"', 'op: "Relu" device: "/device:GPU:0"')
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
    function = opkiln.jit(opkiln.import_graph(graph.save(tmp_path / "m.pb")))
    assert_close(function(X), meaning(X))


def test_all_unsupported_ops_are_listed(tmp_path):
    graph, _ = small_model()
    for name, op, source in [("a", "Unique", "y"), ("b", "Unique", "a"), ("c", "AsString", "b")]:
        graph.node(name, op, source)
    with pytest.raises(opkiln.Error, match="AsString: 1 node, such as 'c'\n  Unique: 2 nodes"):
        opkiln.import_graph(graph.save(tmp_path / "m.pb"), {"x": X.shape})


@pytest.mark.parametrize(
    ("change", "cut", "message"),
    [
        (None, {"inputs": {"x": (1, 6, 6, None)}}, r"(?s)'conv'.*fixed size along axis 3.*--input x=1x6x6x"),
        (None, {"inputs": {"x": X.shape, "x:0": X.shape}}, "name the tensor 'x' twice"),
        (None, {"inputs": {"x": 1.0}}, "only a scalar can be fixed"),
        (None, {"inputs": X}, "inputs must name tensors"),
        (None, {"signature": "serve"}, "this GraphDef has no signatures"),
        (lambda nodes: nodes[0].attr["shape"].shape.Clear(), {"inputs": None}, "taken for a scalar.*--input x="),
        (lambda nodes: setattr(nodes[1], "op", "VariableV2"), {}, "not frozen: node 'w' is a variable"),
        (None, {"inputs": {"x": (7, 6, 2)}}, r"takes rank 4, as in \[\?, 6, 6, 2\], got \[7, 6, 2\]"),
        (None, {"inputs": {"x": (1, 6, 6, 3)}}, "'conv'.*3 channels must be a positive multiple of the filter's 2"),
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


def test_attributes_of_every_kind():
    def read(**field):
        return graphdef.attribute(protos.AttrValue(**field))

    assert read(list={"f": [0.5, 2]}) == [0.5, 2] and read(list={"s": [b"a"]}) == [b"a"] and read(list={}) == []
    assert read(list={"type": ["DT_HALF", "DT_INT64_REF"]}) == [np.float16, np.int64]
    assert read(list={"shape": [dims([-1, 2]), {"unknown_rank": True}]}) == [(None, 2), None]
    assert read(func={"name": "f"}) == "f" and read(tensor={"dtype": "DT_INT32", "int_val": [3]}) == 3


def test_an_attribute_whose_keyword_has_another_name(tmp_path):
    graph = GraphWriter()
    graph.node("y", "Squeeze", graph.placeholder("x", [1, 2, 1]), squeeze_dims={"list": {"i": [2]}})
    assert opkiln.lower(opkiln.import_graph(graph.save(tmp_path / "m.pb"))).outputs[0].shape == (1, 2)


@pytest.mark.parametrize(
    ("op", "attrs", "output", "dtype"),
    [
        ("Cast", {"SrcT": {"type": "DT_FLOAT"}, "DstT": {"type": "DT_HALF"}}, 0, "float16"),
        ("Greater", {"T": {"type": "DT_DOUBLE"}}, 0, "bool"),
        ("ArgMax", {"T": {"type": "DT_FLOAT"}}, 0, "int64"),
        ("Unique", {"T": {"type": "DT_DOUBLE"}}, 1, "int32"),
        ("DecodeJpeg", {}, 0, "uint8"),
        ("Requantize", {"out_type": {"type": "DT_QUINT8"}}, 2, "float32"),
        ("IteratorGetNext", {"output_types": {"list": {"type": ["DT_FLOAT", "DT_INT16"]}}}, 1, "int16"),
    ],
)
def test_any_tensor_can_be_fed_in_its_own_dtype(tmp_path, op, attrs, output, dtype):
    graph = GraphWriter()
    graph.node("y", "Identity", f"{graph.node('inner', op, 'missing', **attrs)}:{output}")
    for name in (f"inner:{output}", "y"):
        assert opkiln.import_graph(graph.save(tmp_path / "m.pb"), {name: (2,)}).inputs[0].dtype == dtype


def test_the_outputs_of_every_op_are_recorded():
    assert OPS.keys() <= definitions().keys(), "run scripts/record_op_outputs.py"


def test_defaults_and_fixed_values(tmp_path):
    graph = GraphWriter()
    graph.node("scale", "PlaceholderWithDefault", graph.constant("two", np.float32(2)), dtype={"type": "DT_FLOAT"})
    graph.node("check", "Assert", graph.node("never", "Unique", graph.placeholder("unused", [1])))
    graph.node("y", "Mul", graph.placeholder("x", [1]), "scale", "^check", "^" + graph.node("nothing", "NoOp"))
    path = graph.save(tmp_path / "m.pb")
    assert run(path, [3]) == 6
    assert run(path, [3], inputs={"scale": 5.0}) == 15
    assert run(path, 7, [3], inputs={"scale": ()}) == 21


def test_every_node_can_be_observed(tmp_path):
    graph, seen = opkiln.import_graph(small_model()[0].save(tmp_path / "m.pb")), []
    opkiln.lower(lambda x: graph(x, observe=lambda name, op, _, results: seen.append((name, op.name, results))), X)
    assert [(name, op, x.shape) for name, op, (x,) in seen] == [
        (n, op, (2, 6, 6, 4)) for n, op in [("conv", "Conv2D"), ("y", "Relu")]
    ]


def test_a_graph_100_000_nodes_deep(tmp_path):
    graph = GraphWriter()
    last, one = graph.placeholder("x", [2]), graph.constant("one", np.float32(1))
    for i in range(100_000):
        last = graph.node(f"n{i}", "Identity", last) if i % 100 else graph.node(f"n{i}", "AddV2", last, one)
    graph.proto.node.reverse()
    assert run(graph.save(tmp_path / "m.pb"), [0, 5]).tolist() == [1000, 1005]


@pytest.mark.parametrize(("depth", "barriers"), [(150, 0), (450, 2)])
def test_long_chains_reach_iree_in_pieces(depth, barriers):
    """Its compile time is quadratic in the length of one."""
    lowered = opkiln.lower(lambda x: sum([x] * depth), opkiln.TensorSpec((None, 2)))
    prepared = pipeline.prepare(lowered.bytecode, find_target("cpu", None), kernels=False)
    assert program.text(prepared.bytecode).count("flow.tensor.clone") == barriers


def test_inspect_as_json(tmp_path):
    graph, _ = small_model()
    graph.node("label", "AsString", "y")
    path = str(graph.save(tmp_path / "m.pb"))
    whole, part = (
        json.loads(CliRunner().invoke(main, ["inspect", path, "--json", *cut]).stdout)
        for cut in ([], ["--output", "y"])
    )
    assert whole["inputs"] == [{"name": "x", "dtype": "float32", "shape": [None, 6, 6, 2]}]
    assert whole["outputs"] == [{"name": "label", "dtype": "string", "shape": None}]
    assert whole["unsupported"] == ["AsString"] and whole["plan"] is None and "AsString: 1 node" in whole["problem"]
    assert part["ops"] == {"Placeholder": 1, "Const": 1, "Conv2D": 1, "Relu": 1} and not part["unsupported"]
    assert part["plan"]["outputs"][0]["shape"] == [None, 6, 6, 4] and part["plan"]["layers"][0]["node"] == "conv"


@pytest.mark.parametrize(
    ("shape", "sizes"), [(None, (3, 6, 6, 2)), ((1, 7, 9, 2),) * 2, ((2, None, None, 2), (2, 5, 1, 2))]
)
def test_open_sizes_stay_open_and_a_given_shape_replaces_the_files(tmp_path, shape, sizes):
    graph, meaning = small_model()
    module = opkiln.compile(opkiln.import_graph(graph.save(tmp_path / "m.pb"), {"x": shape}))
    assert module.inputs[0].shape == (shape or (None, 6, 6, 2))
    assert_close(module(normal(*sizes)), meaning(normal(*sizes)))
