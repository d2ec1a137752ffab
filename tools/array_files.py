"""Arrays in .npy and .npz files. Nothing is ever unpickled."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from opkiln.errors import FileError, accessing
from opkiln.runtime.files import replacing
from opkiln.signature import BFLOAT16, Array, as_array


def read(path: Path) -> Array:
    with accessing(path), path.open("rb") as stream:
        try:
            array = np.lib.format.read_array(stream, allow_pickle=False)
        except (ValueError, EOFError, SyntaxError) as error:
            raise FileError(f"is not a whole .npy file of numbers: {error}") from None
        # The format has no name for bfloat16, so NumPy saves that as two opaque bytes.
        return as_array(array.view(BFLOAT16) if array.dtype == np.dtype("V2") else array)


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """An .npz file, or a single array to a path that ends in .npy."""
    with replacing(path) as stream:
        if path.suffix == ".npy":
            (array,) = arrays.values()
            return np.save(stream, array)
        # Not `savez`, which takes the names as keywords, and so cannot save a tensor named "file".
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
    return None
