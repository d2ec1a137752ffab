"""Grappler's fused ops, as graphs hold them."""

import numpy as np
import pytest
from helpers import GraphWriter, assert_close, normal

import opkiln
from opkiln import raw_ops, reference


@pytest.mark.parametrize("sides", [0, 1])
def test_a_graph_may_leave_out_the_side_input(tmp_path, sides):
    x, graph = normal(1, 2, 3, 4), GraphWriter()
    vectors = {name: normal(4, seed=i) ** 2 for i, name in enumerate(("scale", "offset", "mean", "variance"))}
    inputs = [graph.placeholder("x", x.shape), *(graph.constant(name, value) for name, value in vectors.items())]
    graph.node(
        "y", "_FusedBatchNormEx", *inputs, *["x"] * sides, activation_mode={"s": b"Relu"}, is_training={"b": False}
    )
    module = opkiln.compile(opkiln.import_graph(graph.save(tmp_path / "graph.pb"), {"x": x}, ["y"]))
    assert_close(module(x), np.maximum(reference.FusedBatchNormV3(x=x, **vectors, is_training=False).y + sides * x, 0))


@pytest.mark.parametrize(
    ("steps", "args", "message"),
    [
        (["BiasAdd", "Requantize"], [normal(3)], "may hold BiasAdd, .*, got 'Requantize'"),
        (["BiasAdd", "Add"], [normal(3)], "take 2 args, got 1"),
        (["Add"], [normal(4, 2, 3)], r"must broadcast to float32\[2, 3\]"),
        ("BiasAdd", [normal(3)], "must be a list of strings"),
    ],
)
def test_refusals(steps, args, message):
    with pytest.raises(opkiln.Error, match=f"_FusedMatMul: .*{message}"):
        raw_ops._FusedMatMul(a=normal(2, 4), b=normal(4, 3), args=args, fused_ops=steps)
