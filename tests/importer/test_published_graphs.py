"""Graphs that others published, against TensorFlow's recorded outputs, with the tolerances of their SOURCES.md."""

import numpy as np
import pytest
from helpers import SHARED, needs_shared

import opkiln
from opkiln.dialects.stablehlo.program import flatten

pytestmark = needs_shared
NAMES = sorted(file.parent.name for file in SHARED.glob("graphs/*/graph.pb"))
# A compile costs half a second however small the graph, so those of a few nodes share modules.
SMALL = [name for name in NAMES if not name.startswith("model_")]
GROUPS = [SMALL[i : i + 12] for i in range(0, len(SMALL), 12)] + [[name] for name in NAMES if name not in SMALL]


def load(name):
    arrays = np.load(SHARED / "graphs" / name / "io.npz")
    inputs, outputs = ({k[len(p) :]: arrays[k] for k in arrays if k.startswith(p)} for p in ("in/", "out/"))
    return opkiln.import_graph(SHARED / "graphs" / name / "graph.pb", inputs, list(outputs)), inputs, outputs


def assert_matches(name, tensor, got, expected):
    if "magenta" in name and expected.dtype == np.uint8:
        # One changed rounding spreads through this network: TensorFlow differs from itself by up to 9.3.
        assert got.shape == expected.shape and abs(got - expected.astype(int)).mean() < 9.3
    else:
        tolerance = (1e-2 if "fp16" in name or "magenta" in name else 1e-4) * max(1, abs(expected).max())
        np.testing.assert_allclose(got, expected, 0, tolerance, err_msg=f"{name}: {tensor}", strict=True)


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: names[0])
def test_outputs(names):
    graphs, inputs, outputs = zip(*map(load, names), strict=True)

    def side_by_side(*tensors):
        supply = iter(tensors)
        return [flatten(graph(*(next(supply) for _ in graph.inputs))) for graph in graphs]

    results = opkiln.jit(side_by_side)(*(array for arrays in inputs for array in arrays.values()))
    for name, got, expected in zip(names, results, outputs, strict=True):
        for array, tensor in zip(got, expected, strict=True):
            assert_matches(name, tensor, array, expected[tensor])
