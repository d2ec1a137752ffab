"""Arrays in .npy and .npz files. Nothing is ever unpickled."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from opkiln.errors import FileError, accessing, blame
from opkiln.runtime.files import replacing
from opkiln.signature import BFLOAT16, Array, as_array


def read(path: Path) -> Array | dict[str, Array] | None:
    """The array in a .npy file, those in a .npz file by name, or None for a file of another kind."""
    with accessing(path), path.open("rb") as stream:
        if stream.peek().startswith(np.lib.format.MAGIC_PREFIX):
            return _read_array(stream)
        if not stream.peek().startswith(b"PK"):
            return None
        try:
            with zipfile.ZipFile(stream) as archive:
                return {name.removesuffix(".npy"): _read_member(archive, name) for name in archive.namelist()}
        except (zipfile.BadZipFile, zlib.error, RuntimeError, UnicodeDecodeError) as error:
            raise FileError(f"is not a whole .npz file: {error}") from None


def _read_member(archive: zipfile.ZipFile, name: str) -> Array:
    with blame(name), archive.open(name) as stream:
        return _read_array(stream)


def _read_array(stream: IO[bytes]) -> Array:
    try:
        array = np.lib.format.read_array(stream, allow_pickle=False)
    except (ValueError, TypeError, EOFError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise FileError(f"is not a whole .npy file of numbers: {error}") from None
    if array.dtype.kind in "SU":
        # Strings may be for an input that nothing reads. Any other refuses them.
        return np.asarray(array)
    # The format has no name for bfloat16, so NumPy saves that as two opaque bytes.
    return as_array(array.view(BFLOAT16) if array.dtype == np.dtype("V2") else array)


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """An .npz file, or a single array to a path that ends in .npy."""
    with replacing(path) as stream:
        if path.suffix.lower() == ".npy":
            (array,) = arrays.values()
            return np.save(stream, array)
        # Not `savez`, which takes the names as keywords, and so cannot save a tensor named "file".
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
    return None
