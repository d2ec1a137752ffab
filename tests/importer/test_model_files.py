"""Telling kinds of file apart, and files that are damaged or ask for too much."""

import contextlib
import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from google.protobuf import text_format
from helpers import GraphWriter, dims, normal, python, small_model
from hypothesis import given, settings
from hypothesis import strategies as st
from importer.test_control_flow import nested, recursive, with_calls, with_if, with_switches

import opkiln
from opkiln.dialects.importer import calls
from opkiln.dialects.tensorflow import protos
from opkiln.dialects.tensorflow.ops import OPS

GRAPH = small_model()[0].proto
BINARY = GRAPH.SerializeToString(deterministic=True)


def zipped(name):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, BINARY)
    return stream.getvalue()


def tarred():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pb"))
    return stream.getvalue()


def saved_model(*meta_graphs):
    return protos.SavedModel(saved_model_schema_version=1, meta_graphs=meta_graphs)


OTHER_FILES = [
    (b"", "is empty"),
    (b"hello", "truncated, damaged or not a model"),
    (BINARY[:99], "a GraphDef that is truncated"),
    (saved_model({"graph_def": GRAPH}).SerializeToString()[:99], "a SavedModel's graph that is truncated"),
    (text_format.MessageToBytes(GRAPH)[:99], "a text GraphDef that is truncated"),
    (text_format.MessageToString(GRAPH).encode("utf-16"), "UTF-16 text; save it as UTF-8"),
    (b"node { " + b"a { " * 100_000, "a text GraphDef that is truncated"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer.*git lfs pull"),
    (zipped("metadata.json"), r"Keras \.keras"),
    (zipped("model/data.pkl"), "PyTorch"),
    (pickle.dumps([1]), "a pickle"),
    (b"\x1c\0\0\0TFL3\x14\0", "TensorFlow Lite"),
    (b"\x08\x08\x12\x07pytorch\x1a\x032.1:\x00", "an ONNX model"),
    (b"\x08\x07:\x02\x12\x00", "an ONNX model"),
    (zipped("model.pb"), "an archive; unpack"),
    (gzip.compress(BINARY), "an archive; unpack"),
    (tarred(), "an archive; unpack"),
    (b'model_checkpoint_path: "model.ckpt"\n', "TensorFlow checkpoint"),
    (b"\n\n<!DOCTYPE html>\n<html>", "a web page"),
    (b'{"format": "graph-model"}', "TensorFlow.js"),
    (b"ML\xefR\x0dcut short", "StableHLO is truncated"),
]


@pytest.mark.parametrize(("content", "message"), OTHER_FILES, ids=[message for _, message in OTHER_FILES])
def test_other_files_are_named(tmp_path, content, message):
    (tmp_path / "m.pb").write_bytes(content)
    with pytest.raises(opkiln.Error, match=rf"m\.pb: .*{message}"):
        opkiln.import_graph(tmp_path / "m.pb")


def test_folders(tmp_path):
    with pytest.raises(opkiln.Error, match=r"a folder without a saved_model\.pb"):
        opkiln.import_graph(tmp_path)
    (tmp_path / "1").mkdir()
    (tmp_path / "1/saved_model.pb").write_bytes(saved_model({"graph_def": GRAPH}).SerializeToString())
    with pytest.raises(opkiln.Error, match=r"did you mean .*/1\?"):
        opkiln.import_graph(tmp_path)
    with pytest.raises(opkiln.Error, match="has no signatures; pass signatures="):
        opkiln.import_graph(tmp_path / "1")


@pytest.mark.parametrize("encode", [lambda proto: proto.SerializeToString(), text_format.MessageToBytes])
def test_the_kind_follows_from_the_content(tmp_path, encode):
    signature = {"inputs": {"images": {"name": "x:0"}}, "outputs": {"features": {"name": "y:0"}}}
    meta = {"meta_info_def": {"tags": ["serve"]}, "graph_def": GRAPH, "signature_def": {"predict": signature}}
    training = {"meta_info_def": {"tags": ["train"]}, "graph_def": with_calls().proto}
    for proto in (protos.MetaGraphDef(**meta), saved_model(training, meta)):
        (tmp_path / "m.onnx").write_bytes(encode(proto))
        lowered = opkiln.lower(opkiln.import_graph(tmp_path / "m.onnx", {"images": (1, 6, 6, 2)}))
        assert [spec.name for spec in lowered.inputs + lowered.outputs] == ["images", "features"]


def test_too_many_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "MAX_NODES", 3)
    with pytest.raises(opkiln.Error, match="has 4 nodes; the limit is 3"):
        opkiln.import_graph(small_model()[0].save(tmp_path / "m.pb"))


def constant(shape, *values):
    graph = GraphWriter()
    graph.node(
        "y",
        "Neg",
        graph.node(
            "c", "Const", value={"tensor": {"dtype": "DT_FLOAT", "tensor_shape": dims(shape), "float_val": values}}
        ),
    )
    return graph


def growing(op, *operands):
    graph = GraphWriter()
    dtypes = {"f": "DT_FLOAT", "i": "DT_INT32"}
    graph.node("y", op, *(graph.constant(f"c{i}", x, dtypes[x.dtype.kind]) for i, x in enumerate(operands)))
    return graph


def cycle():
    graph = GraphWriter()
    for i in range(20_000):
        graph.node(f"y{i or ''}", "Identity", f"y{(i + 1) % 20_000 or ''}")
    return graph


def test_tiny_graphs_that_ask_for_too_much_are_refused_under_a_memory_cap(tmp_path):
    huge, block = np.int32([10**5] * 3), normal(2, 2, 2)
    graphs = [
        (constant(huge, 1), "the limit is"),
        (constant([2**32], 1, 2), "the limit is"),
        (growing("Fill", huge, np.float32(1)), "the limit is"),
        (growing("Tile", block, huge), "the limit is"),
        (growing("Pad", block, np.stack([huge, huge], 1)), "the limit is"),
        (growing("BroadcastTo", np.float32(1), huge), "the limit is"),
        (growing("Range", *np.float32([0, 1e15, 1])), "the limit is|smaller than"),
        (cycle(), "cycle"),
        (recursive(), "recursive"),
        (nested(90, 3), "expand past"),
    ]
    script = """
        import resource, sys, opkiln.compiler
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        for path in sys.argv[1:]:
            try:
                print(repr(opkiln.lower(opkiln.import_graph(path, outputs=["y"]))))
            except opkiln.Error as error:
                print(error)
    """
    lines = python(script, *(graph.save(tmp_path / str(i)) for i, (graph, _) in enumerate(graphs))).stdout.splitlines()
    for line, (_, message) in zip(lines, graphs, strict=True):
        assert any(option in line for option in message.split("|")), line


def fixed_batch():
    graph, _ = small_model()
    graph.proto.node[0].attr["shape"].shape.dim[0].size = 1
    return graph


SEEDS = [graph.proto for graph in (fixed_batch(), with_calls(), with_switches("Mul"), with_if("Mul"), nested(2, 2))]
STRUCTURAL = "Const Placeholder PlaceholderWithDefault IdentityN Switch Merge If Case PartitionedCall VarHandleOp"
OP_NAMES = st.sampled_from([*STRUCTURAL.split(), "ResourceGather", "NoOp", "f1"]) | st.sampled_from(sorted(OPS))
NUMBERS = st.sampled_from([0, 1, 2, 3, -1, -2, 2**31, -(2**63)])
SHAPES = st.lists(NUMBERS, max_size=4).map(dims)
TYPES = st.sampled_from([0, 1, 3, 7, 8, 10, 14, 20, 101, 999])
VALUES = st.one_of(
    st.fixed_dictionaries({kind: values})
    for kind, values in {
        "i": NUMBERS,
        "f": st.floats(width=32),
        "b": st.booleans(),
        "s": st.sampled_from([b"SAME", b"NCHW", b"\xff"]),
        "type": TYPES,
        "shape": SHAPES,
        "placeholder": st.just("U"),
        "func": st.sampled_from([{"name": name} for name in ("f0", "f2", "outer", "then_branch")]),
        "list": st.fixed_dictionaries({"i": st.lists(NUMBERS, max_size=5)}),
        "tensor": st.fixed_dictionaries(
            {"dtype": TYPES, "tensor_shape": SHAPES, "int_val": st.lists(st.integers(-2, 3))}
        ),
    }.items()
)


@st.composite
def mutated_graphs(draw):
    graph = protos.GraphDef()
    graph.CopyFrom(draw(st.sampled_from(SEEDS)))
    for _ in range(draw(st.integers(1, 3))):
        nodes = draw(st.sampled_from([graph.node, *(function.node_def for function in graph.library.function)]))
        node, other = draw(st.sampled_from(list(nodes))), draw(st.sampled_from([node.name for node in nodes]))
        change = draw(st.sampled_from(["op", "rename", "add input", "drop input", "set attribute", "drop attribute"]))
        if change == "op":
            node.op = draw(OP_NAMES)
        elif change == "rename":
            node.name = draw(st.just(other) | st.text(max_size=4))
        elif change == "add input":
            node.input.insert(0, draw(st.sampled_from([other, f"^{other}", f"{other}:1", f"{other}:z:0", ":"])))
        elif change == "drop input":
            del node.input[-1:]
        else:
            key = draw(st.sampled_from(sorted({*node.attr, "f", "value", "dtype", "axis", "branches"})))
            node.attr[key].CopyFrom(protos.AttrValue(**draw(VALUES)))
            if change == "drop attribute":
                del node.attr[key]
    return graph.SerializeToString(deterministic=True)


@st.composite
def damaged_bytes(draw):
    encode = draw(
        st.sampled_from([lambda proto: proto.SerializeToString(deterministic=True), text_format.MessageToBytes])
    )
    content = encode(draw(st.sampled_from(SEEDS)))
    at = draw(st.integers(0, len(content)))
    return content[:at] + draw(st.binary(max_size=2)) + content[at + draw(st.sampled_from([1, 2, len(content)])) :]


@settings(max_examples=1000)
@given(mutated_graphs() | damaged_bytes())
def test_a_mutated_graph_gives_a_plan_or_an_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "mutated.pb"
    path.write_bytes(content)
    with contextlib.suppress(opkiln.Error):
        assert opkiln.lower(opkiln.import_graph(path)).plan().outputs


@settings(max_examples=50)
@given(st.sampled_from(SEEDS), st.randoms())
def test_order_and_control_inputs_change_nothing(tmp_path_factory, seed, random):
    def lowered(graph):
        path = tmp_path_factory.getbasetemp() / "harmless.pb"
        path.write_bytes(graph.SerializeToString())
        return opkiln.lower(opkiln.import_graph(path, outputs=[seed.node[-1].name])).stablehlo

    graph = protos.GraphDef(node=random.sample(list(seed.node), len(seed.node)), library=seed.library)
    for node in graph.node:
        node.input.extend(["^nothing"] * random.randrange(2))
    graph.node.add(name="nothing", op="NoOp")
    assert lowered(graph) == lowered(seed)


def test_a_first_node_named_like_stablehlo(tmp_path):
    """Its two lengths are bytes that text takes for white space."""
    graph = GraphWriter()
    graph.node("y", "Neg", graph.node("module/abc", "Placeholder", "^init"))
    assert graph.save(tmp_path / "m.pb").read_bytes().lstrip().startswith(b"module/")
    assert opkiln.import_graph(tmp_path / "m.pb").input_names == ("module/abc",)
