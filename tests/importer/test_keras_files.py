"""Keras files: their results, and that they cannot run code. keras2/record.py wrote those of Keras 2."""

import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SHARED, needs_shared, normal

import opkiln

pytest.importorskip("tensorflow", reason="needs the `models` extra")
keras = pytest.importorskip("keras", reason="needs the `models` extra")
h5py = pytest.importorskip("h5py", reason="needs the `models` extra")
from opkiln.dialects.importer.keras_files import conversion, exporting  # noqa: E402

pytestmark = pytest.mark.xdist_group("models")
KERAS2 = Path(__file__).with_name("keras2")


@pytest.fixture
def in_process(monkeypatch):
    """Another process would import TensorFlow again for each file."""

    def convert(file, folder):
        try:
            return conversion.Converted(**exporting.export(file, folder, conversion.OPS))
        except Exception as error:
            raise exporting.explained(error) from None

    monkeypatch.setattr(conversion, "convert", convert)


def assert_as_recorded(module, path):
    sides = {
        side: {k.removeprefix(side): x for k, x in np.load(path).items() if k.startswith(side)}
        for side in ("in/", "out/")
    }
    results = module(sides["in/"])
    assert list(results) == list(sides["out/"])
    for name, expected in sides["out/"].items():
        np.testing.assert_allclose(results[name], expected, 0, 1e-4 * abs(expected).max(), strict=True)


@pytest.mark.parametrize("file", ["plain.h5", "pictures.h5", "sequences.h5", "sequences.keras"])
def test_keras_2(in_process, file):
    graph = opkiln.import_graph(KERAS2 / file)
    assert [f"in/{name}" for name in graph.input_names] == list(np.load(KERAS2 / f"{file}.npz"))[: len(graph.inputs)]
    assert_as_recorded(opkiln.jit(graph), KERAS2 / f"{file}.npz")


@pytest.mark.parametrize("file", ["m.h5", "m.keras"])
def test_keras_3_at_other_sizes_than_the_files(in_process, tmp_path, file):
    def network(*size):
        layers = [keras.layers.Conv2D(2, 3), keras.layers.Dropout(0.5), keras.layers.Reshape((-1, 2))]
        return keras.Sequential([keras.Input((*size, 3), name="Photo"), *layers])

    saved, larger, x = network(4, 4), network(7, 5), normal(2, 7, 5, 3)
    larger.set_weights(saved.get_weights())
    saved.compile("adam", "mse")
    saved.save(tmp_path / file)
    graph = opkiln.import_graph((tmp_path / file).rename(tmp_path / "model.pb"))
    assert graph.inputs == (opkiln.TensorSpec((None, 4, 4, 3), name="Photo"),)
    np.testing.assert_allclose(opkiln.jit(graph)({"Photo": x})["output_0"], larger(x), atol=1e-5)


def test_a_recurrent_model_takes_any_length(in_process, tmp_path):
    network = keras.Sequential(
        [keras.Input((None,), dtype="int32", name="words"), keras.layers.Embedding(9, 4), keras.layers.LSTM(3)]
    )
    network.save(tmp_path / "m.keras")
    module = opkiln.compile(opkiln.import_graph(tmp_path / "m.keras"))
    for words in (np.int32([[1, 8, 3], [0, 2, 2]]), np.int32([[5] * 7])):
        np.testing.assert_allclose(module(words), network(words), atol=1e-6)


@needs_shared
def test_a_published_file_with_an_open_image_size(capfd):
    folder = SHARED / "published/fast_srgan"
    module = opkiln.compile(opkiln.import_graph(folder / "generator.h5", {"input_3": (None, None, None, 3)}))
    for call in ("call0.npz", "call1.npz"):
        assert_as_recorded(module, folder / call)
    assert capfd.readouterr() == ("", "")


def test_the_other_process_is_quiet_and_passes_refusals_on(tmp_path, capfd):
    with h5py.File(tmp_path / "m.h5", "w"):
        pass
    with pytest.raises(opkiln.Error, match=r"m\.h5: is an HDF5 file without a model"):
        opkiln.import_graph(tmp_path / "m.h5")
    assert capfd.readouterr() == ("", "")


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    with pytest.raises(opkiln.Error, match=r"pip install 'opkiln\[keras\]'"):
        opkiln.import_graph(KERAS2 / "plain.h5")


@pytest.mark.parametrize("file", ["m.h5", "m.keras"])
def test_a_lambda_is_not_run(in_process, tmp_path, file):
    layer = keras.layers.Lambda(lambda x, mark: open(mark, "w").close() or x, name="trap")  # noqa: PTH123
    layer.arguments = {"mark": str(mark := tmp_path / "mark")}
    keras.Sequential([keras.Input((2,)), layer]).save(tmp_path / file)
    mark.unlink()
    with pytest.raises(opkiln.Error, match=r"'trap' \(Lambda\) holds or loads Python code.*model\.export"):
        opkiln.import_graph(tmp_path / file)
    assert not mark.exists()


def edited(file, tmp_path, old, new):
    with h5py.File(path := shutil.copy(KERAS2 / file, tmp_path), "r+") as content:
        assert old in content.attrs["model_config"]
        content.attrs["model_config"] = content.attrs["model_config"].replace(old, new, 1)
    return path


FOREIGN = json.dumps({"module": "keras.config", "class_name": "function", "config": "enable_unsafe_deserialization"})


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("plain.h5", '"Dropout"', '"Lambda"', "holds or loads Python code"),
        ("plain.h5", '"Dropout"', '"TFSMLayer"', "holds or loads Python code"),
        ("plain.h5", '"Dropout"', '"MyLayer"', "'MyLayer' is not a part of a model"),
        ("plain.h5", '"hard_sigmoid"', FOREIGN, "'keras.config.enable_unsafe_deserialization' is not a part"),
        ("plain.h5", '"units": 3', '"units": 4', "Keras cannot load it.*Shape mismatch"),
        ("pictures.h5", '"nn.relu"', '"load_library"', "calls 'load_library'"),
        ("sequences.h5", '"time_major": false', '"time_major": true', "time_major"),
    ],
)
def test_refusals(in_process, tmp_path, file, old, new, message):
    with pytest.raises(opkiln.Error, match=message):
        opkiln.import_graph(edited(file, tmp_path, old, new))


def test_damaged_archives_are_refused(in_process, tmp_path):
    content, rng = (KERAS2 / "sequences.keras").read_bytes(), random.Random(0)
    for _ in range(50):
        # Any later byte may be in the archive's directory, where not all matter.
        at = rng.randrange(len(content) // 10, len(content) * 9 // 10)
        (tmp_path / "m").write_bytes(content[:at] + rng.choice([b"", rng.randbytes(64) + content[at + 64 :]]))
        with pytest.raises(opkiln.Error, match="damaged"):
            opkiln.import_graph(tmp_path / "m")
