"""`opkiln check`, on a right compiler and on ones with a seeded fault."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import normal, small_model

import opkiln
from opkiln.conformance import reference
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.lowering import pipeline
from opkiln.lowering.rewrites import driver
from opkiln.tools.cli import main


@pytest.fixture
def check(tmp_path):
    """Checks x -> conv -> y -> shifted -> scaled -> out, where out magnifies any error in `shifted`."""
    graph, _ = small_model()
    graph.node("shifted", "Sub", "y", graph.constant("shift", np.float32(4096)))
    graph.node("scaled", "Mul", "shifted", graph.constant("scale", np.float32(2)))
    graph.node("out", "AddV2", "scaled", graph.constant("back", np.float32(8192)))
    model = graph.save(tmp_path / "m.pb")

    def check(*flags, status):
        result = CliRunner().invoke(main, ["check", str(model), *flags], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in flags else result.output

    return check


def fault_when_fused(monkeypatch, factor):
    """Scale the subtraction's result, but only if the module does not return it."""

    @driver.rewrite("subtract")
    def fault(op):
        if all(user.name != "func.return" for user in driver.users(op.result)) and not any(
            user.name == "func.return" for user in driver.users(op.operands[0])
        ):
            left, right = driver.operands(op)
            return (left + right * -1) * factor
        return None

    monkeypatch.setattr(pipeline, "ALGEBRA", [fault, *pipeline.ALGEBRA])


def test_a_right_model_passes(check):
    assert "Passed: 5 nodes" in check(status=0)
    assert check("--json", status=0) == {"passed": True, "agreed": 5, "first_difference": None, "not_compared": []}


def test_the_first_wrong_node_is_named(check, monkeypatch):
    for name in ("Sub", "AddV2"):
        for attribute in ("emitter", "onednn_emitter"):
            right = getattr(OPS[name], attribute)
            monkeypatch.setattr(OPS[name], attribute, lambda right=right, **arguments: right(**arguments) * 1.0001)
    assert "after 2 nodes that agree: node 'shifted' (Sub): output 0: " in check(status=1)


def test_a_fault_that_only_fusion_shows_is_traced_to_its_node(check, monkeypatch):
    fault_when_fused(monkeypatch, 1.01)
    verdict = check("--json", status=1)
    # With `shifted` as the last node it is returned, so the fault first shows at the node that it is fused with.
    assert verdict["agreed"] == 5 and verdict["first_difference"]["node"] == "scaled"


def test_rounding_that_later_nodes_magnify_is_no_fault(check, monkeypatch, tmp_path):
    graph, x = opkiln.import_graph(tmp_path / "m.pb", {"x": (1, 6, 6, 2)}), normal(1, 6, 6, 2)
    before = opkiln.compile(graph)(x)
    fault_when_fused(monkeypatch, 1 + 2**-22)
    assert abs(opkiln.compile(graph)(x) - before).max() > 1e-4
    check(status=0)


def test_a_node_that_cannot_be_compared_is_listed(check, monkeypatch):
    monkeypatch.setattr(reference, "AddV2", lambda x, y: x[99])
    shown = check(status=0)
    assert "Not compared: node 'out' (AddV2)" in shown and "Passed: 4 nodes" in shown
