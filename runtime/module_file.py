"""The module file: IREE's bytecode, then a manifest, then a trailer. docs/modules.md has the format."""

import hashlib
import json
import struct
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opkiln.errors import FileError, accessing
from opkiln.runtime.files import FilePath, replacing
from opkiln.runtime.memory import aligned_empty
from opkiln.signature import Array, TensorSpec

FORMAT_VERSION = 5
_MAGIC = b"\nopkiln\n"
_SIZES = struct.Struct("<QI")  # The manifest's length and the format version.
_SEAL = struct.Struct("<32s8s")  # The SHA-256 of all that precedes it, and the magic.


@dataclass(frozen=True)
class Layer:
    """Where one convolution, matmul or pool went, and why."""

    node: str
    kind: str
    shapes: str
    kernel: str | None  # None: IREE's own code generator.
    detail: str


@dataclass(frozen=True)
class Manifest:
    """What a module says about itself."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    target: str
    arch: str
    machine: str
    cpu_features: tuple[str, ...]
    input_alignments: tuple[int, ...]
    threaded: bool
    versions: dict[str, str]
    layers: tuple[Layer, ...]
    executables: dict[str, list[str]]  # Each generated kernel, and the nodes that it runs for.
    device_features: tuple[str, ...] = ()  # What a GPU must have.
    workspace: bool = False  # Whether `main_into` takes one.
    team: bool = False  # Whether its kernels are best shared by our thread pool, and the rest left to the caller.

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), default=str).encode()

    @classmethod
    def from_json(cls, text: bytes) -> "Manifest":
        fields: dict[str, Any] = json.loads(text)
        for name, kind in (("inputs", TensorSpec), ("outputs", TensorSpec), ("layers", Layer)):
            fields[name] = [kind(**entry) for entry in fields[name]]
        frozen: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
        return cls(**frozen)


def write(path: FilePath, code: Array, manifest: Manifest) -> None:
    text = manifest.to_json()
    checksum = hashlib.sha256()
    with replacing(path) as stream:
        for part in (code.data, text, _SIZES.pack(len(text), FORMAT_VERSION)):
            checksum.update(part)
            stream.write(part)
        stream.write(_SEAL.pack(checksum.digest(), _MAGIC))


class Contents(NamedTuple):
    code: Array
    manifest: Manifest
    version: int


def read(path: FilePath) -> Contents:
    """Those of a module whose checksum and format version hold."""
    with accessing(path), Path(path).open("rb") as stream:
        content = aligned_empty([Path(path).stat().st_size], np.dtype(np.uint8))
        stream.readinto(content.data)
        sealed = content[: -_SEAL.size]
        if len(sealed) < _SIZES.size or content[-len(_MAGIC) :].tobytes() != _MAGIC:
            raise FileError("no opkiln manifest at its end: it is truncated, or `opkiln compile` did not write it")
        if hashlib.sha256(sealed.data).digest() != _SEAL.unpack(content[-_SEAL.size :].data)[0]:
            raise FileError("the module is damaged: its checksum does not match. Copy or compile it again")
        length, version = _SIZES.unpack(sealed[-_SIZES.size :].data)
        if version > FORMAT_VERSION:
            raise FileError(f"module format {version} is newer than this opkiln's, {FORMAT_VERSION}: upgrade it")
        end = len(sealed) - _SIZES.size
        try:
            return Contents(content[: end - length], Manifest.from_json(content[end - length : end].tobytes()), version)
        except (KeyError, TypeError, ValueError) as error:
            raise FileError(f"the module's manifest is malformed: {error}") from None


def looks_like_module(path: FilePath) -> bool:
    """Whether `path` holds a module, even a damaged one, rather than a model."""
    if Path(path).is_dir():
        return False
    with accessing(path), Path(path).open("rb") as stream:
        head = stream.read(12)
        stream.seek(max(0, stream.seek(0, 2) - len(_MAGIC)))
        return stream.read() == _MAGIC or head[8:] == b"IREE"
