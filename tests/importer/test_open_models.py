"""One module for each of some real models, at any height and width or any length."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SHARED, iree_run_module, needs_shared, normal

import opkiln

pytestmark = pytest.mark.xdist_group("models")
DEEPLAB = SHARED / "published/deeplab"


def assert_near(got, expected):
    expected = np.asarray(expected)
    np.testing.assert_allclose(got, expected, 0, 1e-4 * abs(expected).max(), strict=True)


def in_tensorflow(path, feeds, output):
    tf = pytest.importorskip("tensorflow", reason="needs the `models` extra")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
        return session.run(f"{output}:0", {f"{name}:0": x for name, x in feeds.items()})


@needs_shared
def test_deeplab(tmp_path):
    module = opkiln.compile(
        opkiln.import_graph(DEEPLAB / "frozen_inference_graph.pb", outputs=["SemanticProbabilities"])
    )
    assert all(layer.kernel for layer in module.manifest.layers)
    module.save(path := tmp_path / "deeplab.vmfb")
    for call in map(np.load, sorted(DEEPLAB.glob("call*.npz"))):
        image, expected = call["in/ImageTensor"], call["out/SemanticProbabilities"]
        assert_near(module(image), expected)
        assert_near(iree_run_module(path, [image], 1, tmp_path)[0], expected)

    # Its paddings are constants, so TensorFlow refuses most images that are larger than its 513 pixels, too.
    with pytest.raises(opkiln.Error, match=r"expanded_conv_7.*SpaceToBatchND.* 93 .*blocks of 2"):
        module(np.zeros((1, 700, 300, 3), np.uint8))
    runner = [Path(sys.executable).with_name("iree-run-module"), f"--module={path}", "--function=main"]
    done = subprocess.run([*runner, "--input=1x700x300x3xui8=0"], capture_output=True, text=True)
    assert done.returncode and "INVALID_ARGUMENT" in done.stderr and "expanded_conv_7" in done.stderr


@needs_shared
@pytest.mark.parametrize("name", ["model_fsrcnn_x3", "model_fsrcnn_small_x3"])
def test_fsrcnn(name):
    path = SHARED / "graphs" / name / "graph.pb"
    graph = opkiln.import_graph(path, {"IteratorGetNext": (None, None, None, 1)})
    module = opkiln.compile(graph)
    for size in [(1, 1, 1), (2, 9, 31), (1, 150, 97)]:
        image = abs(normal(*size, 1)) / 3
        assert_near(module(image), in_tensorflow(path, {"IteratorGetNext": image}, graph.output_names[0]))


@needs_shared
def test_int8_resnet():
    """TensorFlow's own int8 sums saturate without VNNI, so other sizes are compared with modules of fixed size."""
    graph, photos = SHARED / "models/resnet50_int8.pb", np.load(SHARED / "models/photos.npy")
    module = opkiln.compile(opkiln.import_graph(graph, {"input": (None, None, None, 3)}))
    assert all(layer.kernel for layer in module.manifest.layers)
    expected = np.load(SHARED / "models/resnet50_logits.npz")["int8"]
    assert (np.linalg.norm(module(photos) - expected, axis=1) < 0.015 * np.linalg.norm(expected, axis=1)).all()
    crop = photos[:1, 60:127, 20:181]
    assert_near(module(crop), opkiln.compile(opkiln.import_graph(graph), crop)(crop))


def keras_module(network, folder):
    network.export(folder, verbose=False)
    module = opkiln.compile(opkiln.import_graph(folder))
    assert all(layer.kernel for layer in module.manifest.layers)
    return module


def test_keras_attention(tmp_path):
    keras = pytest.importorskip("keras", reason="needs the `models` extra")
    x = keras.Input((None, 48))
    y = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(3, 16)(x, x, use_causal_mask=True))
    network = keras.Model(x, y + keras.layers.Dense(48)(keras.layers.Dense(96, activation="gelu")(y)))
    module = keras_module(network, tmp_path)
    for size in [(1, 1), (3, 7), (2, 64), (1, 601)]:
        assert_near(module(tokens := 3 * normal(*size, 48)), network(tokens))


def test_keras_dilated_convolutions(tmp_path):
    keras = pytest.importorskip("keras", reason="needs the `models` extra")
    layers = [
        keras.layers.Conv1D(24, 3, padding=padding, dilation_rate=n)
        for padding, n in [("causal", 2), ("same", 8), ("valid", 3)]
    ]
    network = keras.Sequential([keras.Input((None, 16)), *layers])
    module = keras_module(network, tmp_path)
    for size in [(1, 7), (2, 50), (1, 1001)]:
        assert_near(module(signal := normal(*size, 16)), network(signal))
    with pytest.raises(opkiln.Error, match="conv1d"):
        module(normal(1, 6, 16))


@needs_shared
def test_an_unrolled_bidirectional_lstm():
    folder = SHARED / "more_graphs/report_masked_bilstm_unrolled"
    arrays = np.load(folder / "io.npz")
    inputs, outputs = ({k[len(p) :]: arrays[k] for k in arrays if k.startswith(p)} for p in ("in/", "out/"))
    shapes = {name: (None, *x.shape[1:]) for name, x in inputs.items()}
    module = opkiln.compile(opkiln.import_graph(folder / "graph.pb", shapes, list(outputs)))
    for got, expected in zip(module.run(list(inputs.values())), outputs.values(), strict=True):
        assert_near(got, expected)
