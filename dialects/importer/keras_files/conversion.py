"""From a Keras file to a SavedModel, in another process.

So TensorFlow's log lines, its memory, and any crash on a damaged file stay away from the caller.
"""

import json
import os
import re
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from opkiln.dialects.tensorflow.ops import OPS
from opkiln.errors import FileError, UnavailableError, UnsupportedError
from opkiln.signature import Shape

_INSTALL = "reading a Keras file takes Keras and TensorFlow: pip install 'opkiln[keras]'. The module does not need them"
_ERRORS = {error.__name__: error for error in (FileError, UnavailableError, UnsupportedError)}


class Converted(NamedTuple):
    """The SavedModel calls its tensors `input0` and `output0` on, in the order of the names here."""

    # As the file has them. The SavedModel's own may be more open.
    inputs: dict[str, Shape]
    outputs: list[str]


def is_keras(content: bytes, file: Path) -> bool:
    if not content.startswith(b"PK\x03\x04"):
        return content.startswith(b"\x89HDF")
    try:
        with zipfile.ZipFile(file) as archive:
            return {"config.json", "metadata.json"} <= set(archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False


def convert(file: Path, folder: Path) -> Converted:
    """Writes `folder / "saved_model"`."""
    if not all(map(find_spec, ("keras", "tensorflow", "h5py"))):
        raise UnavailableError(_INSTALL)
    # Keras's settings for the user's own work must not change what a file means.
    settings = {"KERAS_BACKEND": "tensorflow", "KERAS_HOME": str(folder), "TF_USE_LEGACY_KERAS": "0"}
    done = subprocess.run(
        [sys.executable, "-P", "-m", f"{__package__}.exporting", file.absolute(), folder],
        input=" ".join(OPS).encode(),
        env=os.environ | settings | {"CUDA_VISIBLE_DEVICES": "-1"},
        capture_output=True,
    )
    if done.returncode:
        last = re.split(r"[\r\n]+", done.stderr.decode(errors="replace").strip())[-1][:300]
        if last.startswith(("ImportError", "ModuleNotFoundError")):
            raise UnavailableError(f"{_INSTALL} ({last})")
        raise FileError(f"Keras stopped with status {done.returncode} on this file, which may be damaged: {last}")
    report = json.loads((folder / "report.json").read_text())
    if "error" in report:
        raise _ERRORS[report["error"]](report["message"])
    return Converted({name: tuple(shape) for name, shape in report["inputs"].items()}, report["outputs"])
