"""From a path to a model. What kind of file it is follows from its content."""

import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from opkiln.dialects.importer import other_files, stablehlo
from opkiln.dialects.importer.checkpoints import Checkpoint
from opkiln.dialects.importer.keras_files import conversion
from opkiln.dialects.importer.model import DEFAULT_SIGNATURE, Model, Signature
from opkiln.dialects.tensorflow import protos
from opkiln.errors import FileError, InvalidTypeError, accessing

# Protobuf itself cannot hold a larger message.
_MAX_FILE_BYTES = 2**31
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
# A text file's first field, after any comments, tells which message it is.
_FIRST_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+(\w+)\s*[:{<]")
_MESSAGES = (protos.GraphDef, protos.MetaGraphDef, protos.SavedModel)


def read(path: str | os.PathLike[str]) -> Model:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"expected the path of a model, got {type(path).__name__}")
    file = Path(path)
    with accessing(path):
        if file.is_dir():
            file = next((file / name for name in _SAVED_MODEL_FILES if (file / name).is_file()), file)
        if file.is_dir() or not file.exists():
            raise FileError(other_files.describe_path(file))
    with accessing(file):
        if (size := file.stat().st_size) >= _MAX_FILE_BYTES:
            raise FileError(f"has {size} bytes, but a model file holds less than 2 GiB")
        content = file.read_bytes()
        if stablehlo.is_module(content):
            return stablehlo.StableHloModel(content)
        if conversion.is_keras(content, file):
            return _KerasModel(file)
        message = _parse(content)
        if message is None:
            raise FileError(other_files.describe(content, file))
        if isinstance(message, protos.GraphDef):
            return Model("GraphDef", message)
        if isinstance(message, protos.MetaGraphDef):
            return _with_signatures("MetaGraphDef", message, file.parent, file.name.rsplit(".", 1)[0])
        return _with_signatures("SavedModel", _served(message), file.parent / "variables", "variables")


class _KerasModel(Model):
    """The SavedModel that Keras makes of a file, with that file's names, order and shapes."""

    def __init__(self, file: Path) -> None:
        # It holds the checkpoint, so it has to last as long as the model.
        folder = Path(tempfile.mkdtemp(prefix="opkiln-keras-"))
        weakref.finalize(self, _remove, folder, os.getpid())
        converted = conversion.convert(file, folder)
        meta_graph = _served(protos.SavedModel.FromString((folder / "saved_model/saved_model.pb").read_bytes()))
        served = Signature.of(meta_graph.signature_def[DEFAULT_SIGNATURE])
        inputs = dict(zip(converted.inputs, served.inputs.values(), strict=True))
        nodes = {node.name: node for node in meta_graph.graph_def.node}
        for name, shape in converted.inputs.items():
            for dim, size in zip(nodes[inputs[name].node].attr["shape"].shape.dim, shape, strict=True):
                dim.size = -1 if size is None else size
        signature = Signature(inputs, dict(zip(converted.outputs, served.outputs.values(), strict=True)))
        checkpoint = Checkpoint(folder / "saved_model/variables", "variables", meta_graph.saver_def.restore_op_name)
        super().__init__("Keras model", meta_graph.graph_def, {DEFAULT_SIGNATURE: signature}, checkpoint)


def _remove(folder: Path, owner: int) -> None:
    # A forked child must leave it to its parent.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _parse(content: bytes) -> Any:
    first = _FIRST_FIELD.match(content)
    for kind in _MESSAGES:
        if first and first[1].decode() in kind.DESCRIPTOR.fields_by_name:
            try:
                message = text_format.Parse(content.decode("utf-8-sig"), kind(), allow_unknown_field=True)
            except (text_format.ParseError, ValueError, RecursionError) as error:
                cause = str(error) if len(str(error)) < 300 else f"{str(error)[:150]} ... {str(error)[-150:]}"
                raise FileError(f"is a text {kind.DESCRIPTOR.name} that is truncated or damaged: {cause}") from None
        else:
            try:
                message = kind.FromString(content)
            except DecodeError:
                continue
        if _is_whole(message):
            return message
    return None


def _is_whole(message: Any) -> bool:
    """Bytes of another kind may parse too, since protobuf skips what it does not know."""
    if isinstance(message, protos.SavedModel):
        return bool(message.meta_graphs) and all(map(_is_whole, message.meta_graphs))
    if isinstance(message, protos.MetaGraphDef):
        return _is_whole(message.graph_def)
    return bool(message.node) and all(node.name and node.op.isprintable() and node.op for node in message.node)


def _served(saved_model: Any) -> Any:
    """TensorFlow 1 may also save graphs for training, or for other devices, under other tags."""
    return min(saved_model.meta_graphs, key=lambda g: ("serve" not in g.meta_info_def.tags, len(g.meta_info_def.tags)))


def _with_signatures(kind: str, meta_graph: Any, folder: Path, stem: str) -> Model:
    names = sorted(name for name in meta_graph.signature_def if not name.startswith("__saved_model"))
    signatures = {name: Signature.of(meta_graph.signature_def[name]) for name in names}
    restore_op = meta_graph.saver_def.restore_op_name
    checkpoint = Checkpoint(folder, stem, restore_op) if restore_op else None
    return Model(kind, meta_graph.graph_def, signatures, checkpoint)
