"""A bundle: compiled modules with their inputs and expected outputs. docs/conformance.md has the format."""

import gzip
import json
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.conformance.judging import Tolerance
from opkiln.errors import FileError, accessing
from opkiln.runtime import module_file
from opkiln.runtime.files import replacing
from opkiln.runtime.module import Module
from opkiln.signature import BFLOAT16, Array

FORMAT_VERSION = 2
INDEX = "bundle.json"


@dataclass(frozen=True)
class StoredCase:
    name: str
    inputs: int
    tolerances: tuple[Tolerance, ...]  # One for each output. Their `limits` are kept with the arrays.


@dataclass(frozen=True)
class Entry:
    """One module, which takes the inputs of all its cases in turn and gives all their outputs."""

    op: str
    target: str
    arch: str | None
    kernels: bool
    module: str  # Paths within the bundle.
    arrays: str
    ordinary: bool  # Whether a device that refuses it fails.
    cases: tuple[StoredCase, ...]


def write_index(folder: Path, entries: Sequence[Entry]) -> None:
    with replacing(folder / INDEX) as stream:
        stream.write(json.dumps({"format": FORMAT_VERSION, "modules": list(map(asdict, entries))}).encode())


def read_index(folder: Path) -> list[Entry]:
    with accessing(folder / INDEX):
        text = (folder / INDEX).read_bytes()
        try:
            index = json.loads(text)
            if index["format"] > FORMAT_VERSION:
                raise FileError(f"bundle format {index['format']} is newer than this opkiln's, {FORMAT_VERSION}")
            return [Entry(**fields | {"cases": tuple(map(_case, fields["cases"]))}) for fields in index["modules"]]
        except FileError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise FileError(f"is not the index of a bundle: {error!r}") from None


def _case(fields: dict[str, Any]) -> StoredCase:
    return StoredCase(fields["name"], fields["inputs"], tuple(Tolerance(**each) for each in fields["tolerances"]))


def write_module(path: Path, module: Module) -> None:
    """Code is most of a bundle, and shrinks to a third."""
    with tempfile.TemporaryDirectory() as folder, accessing(path):
        module.save(Path(folder, "module"))
        path.write_bytes(gzip.compress(Path(folder, "module").read_bytes(), mtime=0))


def read_module(path: Path, device: str | None) -> Module:
    with tempfile.TemporaryDirectory() as folder, accessing(path):
        try:
            Path(folder, "module").write_bytes(gzip.decompress(path.read_bytes()))
        except (EOFError, zlib.error) as error:
            raise FileError(f"is damaged: {error}") from None
        return Module(*module_file.read(Path(folder, "module"))[:2], device=device)


def write_arrays(path: Path, cases: dict[str, tuple[list[Array], list[Array], list[Tolerance]]]) -> None:
    """For each case's name: its inputs, its expected outputs and their tolerances."""
    named: dict[str, Any] = {}
    for case, (inputs, outputs, tolerances) in cases.items():
        sides: dict[str, Sequence[Array | None]] = {"in": inputs, "out": outputs}
        for side, arrays in (sides | {"limits": [each.limits for each in tolerances]}).items():
            named |= {f"{case}/{side}/{i}": np.array(x, order="C") for i, x in enumerate(arrays) if x is not None}
    with accessing(path):
        np.savez_compressed(path, **named)


def read_arrays(folder: Path, entry: Entry) -> tuple[list[Array], list[tuple[list[Array], list[Tolerance]]]]:
    """The module's inputs, and for each case the expected outputs and their tolerances."""
    with accessing(folder / entry.arrays):
        try:
            with np.load(folder / entry.arrays) as archive:

                def arrays(case: StoredCase, side: str, count: int) -> list[Array]:
                    stored = [archive[f"{case.name}/{side}/{i}"] for i in range(count)]
                    return [x.view(BFLOAT16) if x.dtype.kind == "V" else x for x in stored]

                def tolerances(case: StoredCase) -> list[Tolerance]:
                    numbered = enumerate(case.tolerances)
                    return [replace(each, limits=archive.get(f"{case.name}/limits/{i}")) for i, each in numbered]

                inputs = [x for case in entry.cases for x in arrays(case, "in", case.inputs)]
                return inputs, [(arrays(case, "out", len(case.tolerances)), tolerances(case)) for case in entry.cases]
        except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise FileError(f"is damaged: {error}") from None
