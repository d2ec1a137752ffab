"""What to say about a file that is not a model we can read: what it is, and what to do."""

import re
from pathlib import Path

from opkiln.dialects.importer import sorted_table

_ORIGINAL = "pass the SavedModel or frozen graph that it was converted from"
_CHECKPOINT = (
    "a TensorFlow checkpoint, which has weights but no graph; pass the .meta file beside it if there is one, "
    "or else restore the model and export it as a SavedModel"
)
_KINDS = "opkiln reads GraphDefs, MetaGraphDefs, SavedModel folders, Keras files and StableHLO"
# By how a file starts. The first match holds.
_STARTS = {
    rb"(\xef\xbb\xbf)?\s*\Z": "empty; download or export the model again",
    rb"version https://git-lfs": "a Git LFS pointer, not the model itself; run `git lfs pull` in its repository",
    rb"(/annex/objects/|\.git/annex/)": "a git-annex pointer, not the model itself; run `git annex get` on it",
    rb"PK\x03\x04.{26}(metadata|config)\.json": "a Keras .keras file that is truncated or damaged; save it again",
    rb"PK\x03\x04.{26,300}data\.pkl|\x80[\x02-\x05]": "a pickle, such as PyTorch writes; export the model as StableHLO",
    rb".{4}TFL3": f"a TensorFlow Lite (.tflite) model; {_ORIGINAL}",
    rb"\x08[\x02-\x20][\x12\x1a\x22\x28\x32\x3a]": f"an ONNX model; {_ORIGINAL}, or compile it with iree-import-onnx",
    rb"PK\x03\x04|\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|Rar!|.{257}ustar": (
        "an archive; unpack it, and pass the model inside"
    ),
    rb"(\xef\xbb\xbf)?model_checkpoint_path": f"part of {_CHECKPOINT}",
    rb".{8}IREE": "a compiled module already; open it with opkiln.load or `opkiln run`",
    rb"\x93NUMPY": "a NumPy array, not a model; arrays go to `opkiln run MODEL --input NAME=FILE.npy`",
    rb"(?i)\s*<(!doctype html|html)": "a web page; download the raw file that it shows",
    rb"\s*\{\s*\"": f"JSON, such as a TensorFlow.js model or a Keras configuration; {_ORIGINAL}",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text; save it as UTF-8",
    rb"\x08\x01\x12": "a SavedModel's graph that is truncated or damaged; download or export it again",
    rb"\x0a.{1,5}\x0a": "a GraphDef that is truncated or damaged; download or export it again",
}


def describe(content: bytes, file: Path) -> str:
    # A checkpoint's data file is bare numbers, which only its name gives away.
    if content.endswith(sorted_table.MAGIC) or re.search(r"\.data-\d+-of-\d+$", file.name):
        return f"is part of {_CHECKPOINT}"
    for start, kind in _STARTS.items():
        if re.match(start, content, re.DOTALL):
            return f"is {kind}"
    if b"StableHLO_v" in content:
        return "is a whole serialized JAX export; save its mlir_module() or mlir_module_serialized instead"
    return f"is truncated, damaged or not a model; {_KINDS}"


def describe_path(path: Path) -> str:
    """For a folder that is no SavedModel, and for a path where nothing is."""
    if not path.is_dir():
        return f"names {_CHECKPOINT}" if Path(f"{path}.index").exists() else "No such file or directory"
    inside = sorted(file.parent for file in path.glob("*/saved_model.pb"))
    if inside := inside or sorted(path.glob("*.pb")) or sorted(path.glob("*.meta")):
        return f"is a folder without a saved_model.pb; did you mean {inside[-1]}?"
    if any(path.glob("*.index")):
        return f"holds {_CHECKPOINT}"
    return f"is a folder without a saved_model.pb; {_KINDS}"
