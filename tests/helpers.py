import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from iree.compiler import ir

import opkiln
from opkiln.compiler import find_target, runnable_archs
from opkiln.conformance import tolerances
from opkiln.dialects.stablehlo import program
from opkiln.dialects.stablehlo.program import flatten
from opkiln.dialects.tensorflow import protos
from opkiln.lowering import pipeline, targets
from opkiln.lowering.rewrites import driver

ROOT = Path(__file__).resolve().parent.parent
SHARED = Path(os.environ.get("OPKILN_TEST_DATA", ROOT.parent / "shared"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="third-party test data is absent: set OPKILN_TEST_DATA")
NHWC = opkiln.ConvDimensionNumbers("NHWC", "HWIO", "NHWC")
ONES = [1, 1, 1, 1]
# This processor's own, and those before it whose kernels differ from it: for integers, and for floats.
_OWN = find_target("cpu", None)
OLDER_ARCHS = [arch for arch in runnable_archs() if targets.CPUS[arch].unit.bytes is None and arch != _OWN.arch]
ARCHS = [*OLDER_ARCHS, _OWN.arch]
FLOAT_ARCHS = [arch for arch in OLDER_ARCHS if targets.CPUS[arch].unit.width < _OWN.unit.width] + [_OWN.arch]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def codes(*shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_close(got, expected, op="Conv2D"):
    error, detail = tolerances.compare(op, flatten(got), flatten(expected))
    assert error <= 1, detail


def check(function, *arrays, op="Conv2D", specs=None, **options):
    """Compile `function(ops, ...)`, compare it with the references, and give the module."""
    module = opkiln.compile(lambda *xs: function(opkiln.raw_ops, *xs), *(specs or arrays), **options)
    assert_close(module(*arrays), function(opkiln.reference, *arrays), op)
    return module


def passes(function, *arrays, arch=None):
    """The ops of `main` that touch a tensor's memory, by name."""
    lowered = opkiln.lower(lambda *xs: function(opkiln.raw_ops, *xs), *arrays)
    with program.new_context():
        module = ir.Module.parse(pipeline.prepare(lowered.bytecode, find_target("cpu", arch)).bytecode)
        names = [op.operation.name for op in driver.body(module).operations]
    free = ("constant", "bitcast_convert", "reshape", "return", "load")
    return [name for name in names if not name.endswith(free)]


def xla_conv(ops, lhs, rhs, **changes):
    defaults = {"window_strides": [1, 1], "lhs_dilation": [1, 1], "rhs_dilation": [1, 1], "padding": [[1, 1], [1, 1]]}
    defaults |= {"feature_group_count": 1, "dimension_numbers": NHWC, "precision_config": b""}
    return ops.XlaConv(lhs=lhs, rhs=rhs, **defaults | changes)


def python(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def iree_run_module(path, arrays, outputs, folder, runner=None):
    """What IREE's own tool gives for a saved module, with no flags but those for the data."""
    flags = [f"--module={path}", "--function=main"]
    for i, array in enumerate(arrays):
        np.save(folder / f"in{i}.npy", array)
        flags.append(f"--input=@{folder}/in{i}.npy")
    flags += [f"--output=@{folder}/out{i}.npy" for i in range(outputs)]
    done = subprocess.run(
        [*(runner or [Path(sys.executable).with_name("iree-run-module")]), *flags], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return [np.load(folder / f"out{i}.npy") for i in range(outputs)]


class GraphWriter:
    """Builds GraphDef files. An attribute is given as `name={"field": value}`, in AttrValue's fields."""

    def __init__(self):
        self.proto = protos.GraphDef()

    def node(self, name, op, *inputs, **attrs):
        self.proto.node.add(name=name, op=op, input=inputs, attr=attrs)
        return name

    def placeholder(self, name, shape, dtype="DT_FLOAT"):
        return self.node(name, "Placeholder", dtype={"type": dtype}, shape={"shape": dims(shape)})

    def constant(self, name, array, dtype="DT_FLOAT"):
        array = np.asarray(array)
        tensor = {"dtype": dtype, "tensor_shape": dims(array.shape), "tensor_content": array.tobytes()}
        return self.node(name, "Const", value={"tensor": tensor})

    def save(self, path):
        path.write_bytes(self.proto.SerializeToString())
        return path


def dims(shape):
    return {"dim": [{"size": size} for size in shape]}


def small_model():
    """A graph from `x` through `conv` to `y`, and its meaning."""
    graph, weights = GraphWriter(), normal(3, 3, 2, 4)
    graph.placeholder("x", [-1, 6, 6, 2])
    graph.constant("w", weights)
    graph.node(
        "conv", "Conv2D", "x", "w", strides={"list": {"i": ONES}}, padding={"s": b"SAME"}, T={"type": "DT_FLOAT"}
    )
    graph.node("y", "Relu", "conv:0", "^w")
    return graph, lambda x: np.maximum(
        opkiln.reference.Conv2D(input=x, filter=weights, strides=ONES, padding="SAME"), 0
    )
