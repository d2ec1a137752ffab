"""Models that TensorFlow, Keras and JAX write, each against its framework."""

import inspect
import json
import runpy
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import ROOT, normal

import opkiln
from opkiln.dialects.importer import reading
from opkiln.dialects.importer.nodes import Port
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import as_dtype
from opkiln.tools.cli import main

tf = pytest.importorskip("tensorflow", reason="needs the `models` extra")
v1 = tf.compat.v1
models = runpy.run_path(str(ROOT / "benchmarks/models.py"))
# One worker imports TensorFlow's kernels and Keras for all of these.
pytestmark = pytest.mark.xdist_group("models")
X = normal(2, 4)


def assert_near(got, expected):
    expected = np.asarray(expected)
    np.testing.assert_allclose(got, expected, 0, 1e-4 * abs(expected).max(), strict=True)


def run(path, *arrays, **cut):
    return opkiln.compile(opkiln.import_graph(path, **cut), *arrays)(*arrays)


@pytest.mark.parametrize(
    ("name", "size", "batch"),
    [
        ("MobileNetV2", 96, None),
        ("EfficientNetB0", 96, 2),
        ("InceptionV3", 139, 2),
        ("DenseNet121", 64, 2),
        ("UNet", 48, None),
    ],
)
def test_keras(tmp_path, name, size, batch):
    network = models["network"](name, size)
    network.export(str(tmp_path), verbose=False)
    module = opkiln.compile(opkiln.import_graph(tmp_path, {"images": (batch, size, size, 3)}))
    assert [spec.name for spec in (*module.inputs, *module.outputs)] == ["images", "output_0"]
    images = models["images"](name, batch or 3, size)
    expected = np.asarray(network(images))
    # Or else any network with the right biases would pass.
    assert abs(expected[0] - expected[1]).max() > 0.05 * abs(expected).max()
    assert_near(module(images), expected)
    if batch is None:
        assert_near(module(images[1:2]), expected[1:2])


def test_training_step(tmp_path):
    step, arguments = models["training_step"](16, 8)
    models["save_function"](step, arguments, tmp_path)
    module = opkiln.compile(opkiln.import_graph(tmp_path))
    results = module(*(arguments[spec.name] for spec in module.inputs))
    expected = step(**{name: tf.constant(array) for name, array in arguments.items()})
    assert sorted(expected) == [spec.name for spec in module.outputs]
    for spec, got in zip(module.outputs, results, strict=True):
        # The change is compared, since the old weights would hide a wrong gradient.
        old = arguments.get(spec.name.removeprefix("new_"), np.float32(0))
        assert_near(got - old, expected[spec.name] - old)


class Served(tf.Module):
    def __init__(self):
        self.table = tf.Variable(normal(5, 4))
        self.calls = tf.Variable(0.0)
        self.training = tf.Variable(False)

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="x"), tf.TensorSpec([None], tf.int32, name="ids")])
    def embed(self, x, ids):
        y = tf.cond(self.training, lambda: tf.nn.dropout(x, 0.5), lambda: x + tf.gather(self.table, ids))
        values, indices = tf.math.top_k(y, 2)
        return {"top10": indices, "top9": values}

    @tf.function(input_signature=[tf.TensorSpec([2, 4], name="x")])
    def branch(self, x):
        tf.debugging.assert_greater(x, -100.0)
        y = tf.cond(tf.reduce_sum(x) > 0, lambda: x @ tf.transpose(self.table), lambda: tf.zeros([2, 5]))
        return tf.switch_case(tf.cast(x[0, 0] > 0, tf.int32), [lambda: y + 1, lambda: y * 3])

    @tf.function(input_signature=[tf.TensorSpec([2, 4], name="x")])
    def count(self, x):
        self.calls.assign_add(1.0)
        return x + self.calls


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("served") / "my model [v2]* 层", Served()
    plain = folder.with_name("plain")
    tf.saved_model.save(module, str(plain), {name: getattr(module, name) for name in ("embed", "branch", "count")})
    return plain.rename(folder), module


def test_a_signature_names_inputs_and_outputs(served):
    folder, module = served
    ids = np.int32([4, 1])
    compiled = opkiln.compile(opkiln.import_graph(folder, {"x": (None, 4), "ids": (None,)}, signature="embed"))
    assert [spec.name for spec in compiled.outputs] == ["top9", "top10"]
    expected = module.embed(X, ids)
    for got, name in zip(compiled(X, ids), ("top9", "top10"), strict=True):
        assert_near(got, expected[name])


def test_conditionals_at_run_time(served):
    folder, module = served
    compiled = opkiln.compile(opkiln.import_graph(folder / "saved_model.pb", signature="branch"))
    for x in (abs(X), -abs(X), np.float32([[-1, 1, 2, 3]] * 2)):
        assert_near(compiled(x), module.branch(x))


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ({}, "no default signature; choose one of branch, count, embed"),
        ({"signature": "serve"}, "no signature 'serve'"),
        ({"signature": "embed", "inputs": ["xs"]}, "did you mean 'x'.*its signature has ids, x"),
        ({"signature": "count"}, "changes variable 'Variable.*keeps no state"),
    ],
)
def test_saved_model_refusals(served, cut, message):
    with pytest.raises(opkiln.Error, match=message):
        opkiln.lower(opkiln.import_graph(served[0], **cut))


@pytest.mark.parametrize("file", ["variables.index", "variables.data-00000-of-00001"])
@pytest.mark.parametrize("damage", [None, lambda content: content[:60], lambda content: content[::-1]])
def test_damaged_checkpoints(served, tmp_path, file, damage):
    path = shutil.copytree(served[0], tmp_path / "m") / "variables" / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(opkiln.Error, match=r"variables\.index: .*(damaged|missing)"):
        opkiln.import_graph(tmp_path / "m", signature="branch")


def test_inspect_lists_signatures(served):
    report = json.loads(CliRunner().invoke(main, ["inspect", str(served[0]), "--signature", "embed", "--json"]).stdout)
    assert list(report["signatures"]) == ["branch", "count", "embed"]
    assert report["inputs"][0] == {"name": "ids", "dtype": "int32", "shape": [None]}
    assert report["outputs"][1] == {"name": "top10", "dtype": "int32", "shape": [None, 2]}
    assert "SaveV2" not in report["ops"] and report["plan"]["outputs"][0]["shape"] == [None, 2]


@pytest.fixture
def old_conditionals():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


@pytest.mark.parametrize("resources", [False, True])
def test_tensorflow_1(tmp_path, old_conditionals, resources):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, training = v1.placeholder(tf.float32, [None, 4], "x"), v1.placeholder_with_default(False, [], "training")
        parts = v1.get_variable("w", [4, 6], partitioner=v1.fixed_size_partitioner(2, 1), use_resource=resources)
        bias = v1.get_variable("b", [6], use_resource=resources)

        def train():
            with tf.control_dependencies([bias.assign_add(tf.ones(6))]):
                return tf.nn.dropout(x @ parts, 0.5)

        y = tf.cond(training, train, lambda: tf.cond(x[0, 0] > 0, lambda: x @ parts, lambda: x @ parts + bias))
        y = tf.identity(y, "y")
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"rows": x}, {"scores": y})
        v1.train.Saver().save(session, str(tmp_path / "model.ckpt"))
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
        tf.io.write_graph(frozen, str(tmp_path), "frozen.pbtxt")
        tf.io.write_graph(graph, str(tmp_path), "unfrozen.pbtxt")
        expected = [session.run(y, {x: rows}) for rows in (X, -X)]
    for file, outputs in [("saved", None), ("model.ckpt.meta", ["y"]), ("frozen.pbtxt", None)]:
        function = opkiln.jit(opkiln.import_graph(tmp_path / file, outputs=outputs))
        assert_near([function(X), function(-X)], expected)
    for file in ("model.ckpt", "model.ckpt.index", "model.ckpt.data-00000-of-00001", "checkpoint", "."):
        with pytest.raises(opkiln.Error, match=r"TensorFlow checkpoint|did you mean .*saved"):
            opkiln.import_graph(tmp_path / file)
    with pytest.raises(opkiln.Error, match="is not frozen"):
        opkiln.import_graph(tmp_path / "unfrozen.pbtxt", outputs=["y"])


def test_every_tensor_has_tensorflows_dtype(tmp_path):
    @tf.function
    def inner(x):
        return tf.math.top_k(x, 2).indices, x > 0

    @tf.function
    def function(x):
        images = tf.cast(tf.reshape(x, [1, 2, 2, 2]), tf.float16)
        quantized = tf.quantization.quantize(x, -1, 1, tf.quint8)
        norm = v1.nn.fused_batch_norm(images, x[0, :2], x[1, :2])
        resized = tf.raw_ops.ResizeBilinear(images=images, size=[3, 3])
        return inner(x), tf.argmax(x), tf.shape(x), tf.unique(x[0]), tf.split(images, 2, 3), quantized, norm, resized

    graph = function.get_concrete_function(tf.TensorSpec([2, 4])).graph
    proto = graph.as_graph_def()
    meta = v1.train.export_meta_graph(graph_def=proto, graph=graph, strip_default_attrs=True)
    (tmp_path / "m").write_bytes(meta.SerializeToString())
    model = reading.read(tmp_path / "m")
    for tensor in (tensor for op in graph.get_operations() for tensor in op.outputs):
        assert model.dtype(Port.parse(tensor.name)) == as_dtype(tensor.dtype), tensor.name


def test_declarations_agree_with_tensorflows():
    """A node's inputs go by position, and an attribute that an op does not declare would be ignored."""
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops
    from tensorflow.python.framework import op_def_registry

    differences = []
    for name, op in OPS.items():
        inputs = [key for key, parameter in op.parameters.items() if parameter.is_input]
        definition = op_def_registry.get(name)
        if name.startswith("_"):  # Only graphs hold these, so TensorFlow has no function for them.
            # `host_args` comes last, and is empty for the float types that are taken.
            keywords = [arg.name for arg in definition.input_arg if arg.name != "host_args"]
            keywords += [key for key in op.parameters if key not in inputs]
        else:
            theirs = getattr(tf.raw_ops, name, None) or getattr(gen_xla_ops, name)
            keywords = [key for key in inspect.signature(theirs).parameters if key != "name"]
        attributes = {parameter.graph_name for parameter in op.parameters.values() if not parameter.is_input}
        if inputs != keywords[: sum(arg.name != "host_args" for arg in definition.input_arg)] or set(keywords) != set(
            op.parameters
        ):
            differences.append((name, keywords, list(op.parameters)))
        assert attributes <= {attr.name for attr in definition.attr}, name
    assert not differences


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax", reason="needs the `models` extra")


def jax_network(jax):
    lax, jnp, layout = jax.lax, jax.numpy, ("NHWC", "HWIO", "NHWC")
    weights = {"conv": normal(3, 3, 3, 16) / 5, "variance": normal(16) ** 2, "dense": normal(16 * 16, 10) / 16}

    def network(weights, x):
        y = lax.conv_general_dilated(x, weights["conv"], (1, 1), "SAME", dimension_numbers=layout)
        y = jax.nn.relu(y * lax.rsqrt(jnp.asarray(weights["variance"]) + 0.1) + normal(16))
        y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        logits = jax.nn.gelu(y.reshape(y.shape[0], -1) @ weights["dense"], False)
        return jax.nn.softmax(logits), jnp.argmax(logits, 1), lax.top_k(logits, 2)[0]

    return network, weights


@pytest.mark.parametrize("form", ["text", "portable", "lowered", "bytecode", "open", "refined"])
def test_jax_export(tmp_path, jax, form):
    network, weights = jax_network(jax)
    function, x = jax.jit(lambda x: network(weights, x)), normal(3, 8, 8, 3)
    shape = jax.export.symbolic_shape("b, 8, 8, 3") if form in ("open", "refined") else x.shape
    exported = jax.export.export(function)(jax.ShapeDtypeStruct(shape, x.dtype))
    with (tmp_path / "m").open("wb") as stream:
        if form == "bytecode":
            function.lower(x).compiler_ir().operation.write_bytecode(stream)
        elif form == "portable":
            stream.write(exported.mlir_module_serialized)
        else:
            stream.write((function.lower(x).as_text() if form == "lowered" else exported.mlir_module()).encode())
    graph = opkiln.import_graph(tmp_path / "m")
    module = opkiln.compile(graph, opkiln.TensorSpec((None if form == "open" else 3, 8, 8, 3)))
    assert [layer.kind for layer in module.manifest.layers if layer.kernel] == ["convolution", "pool", "matmul"]
    for got, expected in zip(module(x), function(x), strict=True):
        assert_near(got, expected)


def test_jax_gradients_loops_and_weights_as_arguments(tmp_path, jax):
    network, weights = jax_network(jax)

    def function(weights, x):
        gradients = jax.grad(lambda weights: network(weights, x)[0][:, 3].sum())(weights)
        rows = jax.numpy.reshape(x, (-1, 3))[:5]
        last, steps = jax.lax.scan(lambda state, row: (jax.nn.relu(state @ normal(3, 3) + row), state), rows[0], rows)
        chosen = jax.lax.cond(last.sum() > 0, lambda: rows.cumsum(0), lambda: rows * 2)
        return gradients, steps, chosen, jax.lax.top_k(rows, 2), rows.at[1].set(7.0), rows[jax.numpy.argsort(last)]

    x = normal(2, 8, 8, 3)
    (tmp_path / "m").write_text(jax.export.export(jax.jit(function))(weights, x).mlir_module())
    results = run(tmp_path / "m", *jax.tree.leaves((weights, x)))
    for got, expected in zip(results, jax.tree.leaves(jax.jit(function)(weights, x)), strict=True):
        assert_near(got, expected)


def test_jax_inside_a_saved_model(tmp_path, jax):
    from jax.experimental import jax2tf

    module = tf.Module()
    module.weights = tf.Variable(normal(4, 3))
    converted = jax2tf.convert(lambda w, x: jax.nn.tanh(x @ w), polymorphic_shapes=[None, "b, 4"], with_gradient=False)
    function = tf.function(lambda x: converted(module.weights, x), autograph=False)
    tf.saved_model.save(module, str(tmp_path), function.get_concrete_function(tf.TensorSpec([None, 4], name="x")))
    for shape in ((None, 4), (2, 4)):
        assert_near(opkiln.compile(opkiln.import_graph(tmp_path, {"x": shape}))(X), np.tanh(X @ normal(4, 3)))
