"""The program that loads a Keras file in safe mode, and exports it. `conversion` runs it."""

import json
import re
import shutil
import sys
import zipfile
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import keras
import tensorflow as tf

from opkiln.dialects.importer.keras_files import configs, old_layers, upgrading
from opkiln.dialects.importer.keras_files.configs import Config
from opkiln.errors import Error, FileError, UnavailableError, UnsupportedError

# As in the extra. Safe mode had gaps in older releases, for .h5 files most of all.
_LEAST_KERAS = (3, 16)
_MAX_UNPACKED_BYTES = 2**32


class _Copy(NamedTuple):
    """A file's working copy, in which the configuration can be replaced."""

    path: Path
    version: str
    config: Config
    rewrite: Callable[[str], object]


def export(file: Path, folder: Path, known_ops: Collection[str]) -> dict[str, Any]:
    if tuple(map(int, keras.__version__.split(".")[:2])) < _LEAST_KERAS:
        raise UnavailableError(f"Keras {keras.__version__} is too old to load it safely: pip install 'opkiln[keras]'")
    copy = _copy_hdf5(file, folder) if h5py.is_hdf5(file) else _unpack(file, folder)
    if copy.version.startswith(("0.", "1.")):
        raise UnsupportedError(f"is from Keras {copy.version}; load it in Keras 2 and save it again")
    configs.refuse_code(config := configs.without_training(copy.config))
    if copy.version.startswith("2."):
        config = upgrading.upgraded(config)
    custom = old_layers.custom_objects(known_ops)

    def attempt(variant: Config) -> dict[str, Any]:
        copy.rewrite(json.dumps(variant))
        model = keras.saving.load_model(copy.path, custom, compile=False, safe_mode=True)
        if copy.version.startswith("2."):
            _check_order(model, variant)
        return _write(model, configs.input_shapes(config), folder / "saved_model")

    # The user may give other sizes than the file's, so none is built into the graph unless the model needs it.
    with suppress(Exception):
        return attempt(configs.opened(config))
    return attempt(config)


def _copy_hdf5(file: Path, folder: Path) -> _Copy:
    path = Path(shutil.copyfile(file, folder / "model.h5"))
    with h5py.File(path) as content:
        found = {key: content.attrs.get(key, "") for key in ("keras_version", "backend", "model_config")}
    version, backend, text = (value.decode() if isinstance(value, bytes) else value for value in found.values())
    if not text:
        raise FileError("is an HDF5 file without a model, such as save_weights writes; save it with model.save(FILE)")
    if backend == "theano":
        raise UnsupportedError("is from Keras on Theano, whose filters are flipped; convert it to TensorFlow's first")

    def rewrite(text: str) -> None:
        with h5py.File(path, "r+") as content:
            content.attrs["model_config"] = text

    return _Copy(path, version, json.loads(text), rewrite)


def _unpack(file: Path, folder: Path) -> _Copy:
    with zipfile.ZipFile(file) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > _MAX_UNPACKED_BYTES:
            raise FileError(f"unpacks to {size} bytes; the limit is {_MAX_UNPACKED_BYTES}")
        archive.extractall(path := folder / "unpacked")
    metadata, config = (json.loads((path / name).read_bytes()) for name in ("metadata.json", "config.json"))
    return _Copy(path, metadata["keras_version"], config, (path / "config.json").write_text)


def _check_order(model: Any, config: Config) -> None:
    """Weights go to layers by position, so in another order they could load without an error and be wrong."""
    listed = {layer["config"]["name"]: layer for layer in config["config"]["layers"]}
    names = [layer.name for layer in model.layers if layer.weights]
    if names != [name for name in listed if name in names]:
        raise UnsupportedError(
            f"Keras 3 orders the layers of {model.name!r} otherwise than the file. {configs.EXPORTING}"
        )
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            _check_order(layer, listed[layer.name])


def _write(model: Any, shapes: dict[str, list[int | None]], folder: Path) -> dict[str, Any]:
    if not shapes:
        raise UnsupportedError("the model has no Input layer, so its inputs are unknown; add one and save it again")
    functional = model._functional if isinstance(model, keras.Sequential) else model
    inputs, names = {x._keras_history.operation.name: x for x in functional.inputs}, list[str]()

    def serve(*tensors: Any) -> dict[str, Any]:
        results = functional(keras.tree.pack_sequence_as(functional.input, tensors), training=False)
        flat = keras.tree.flatten(results)
        is_named = isinstance(results, dict) and len(results) == len(flat)
        # The names are those that `model.export` gives.
        names[:] = sorted(results) if is_named else [f"output_{i}" for i in range(len(flat))]
        return {f"output{i}": y for i, y in enumerate([results[name] for name in names] if is_named else flat)}

    archive = keras.export.ExportArchive()
    archive.track(model)
    specs = [tf.TensorSpec(x.shape, x.dtype, f"input{i}") for i, x in enumerate(inputs.values())]
    archive.add_endpoint("serving_default", tf.function(serve, input_signature=specs, autograph=False))
    archive.write_out(str(folder), verbose=False)
    return {"inputs": {name: shapes[name] for name in inputs}, "outputs": names}


def explained(error: BaseException) -> Error:
    """Keras wraps an error in others, each with a whole configuration in its message."""
    while not isinstance(error, Error) and (inner := error.__cause__ or error.__context__):
        error = inner
    if isinstance(error, Error):
        return error
    text = re.sub(r"\x1b\[\d+m|Full object config.*", "", str(error), flags=re.DOTALL)
    if unknown := re.search(r"(?:Could not locate \w+|Unknown \w+:|Could not deserialize \w+) '(.+?)'", text):
        return configs.not_in_keras(unknown[1])
    return FileError(
        f"Keras cannot load it, so it may be damaged: {type(error).__name__}: {' '.join(text.split())[:400]}"
    )


def main(file: Path, folder: Path) -> None:
    try:
        report = export(file, folder, sys.stdin.read().split())
    except Exception as error:
        refusal = explained(error)
        report = {"error": type(refusal).__name__, "message": str(refusal)}
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
