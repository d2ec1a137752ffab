"""Tensors out of a checkpoint's files, in both of TensorFlow's formats.

A partitioned variable is stored in pieces, and may be restored in others. So a tensor is read by its box: a range of
indices on each axis.
"""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opkiln.dialects.importer import graphdef, sorted_table
from opkiln.dialects.importer.checkpoint_protos import parse
from opkiln.dialects.importer.sorted_table import check, damaged
from opkiln.dialects.stablehlo.tensor import check_size
from opkiln.errors import FileError, UnsupportedError
from opkiln.signature import Array, DType

Box = tuple[range, ...]
_BUNDLE_VERSION = 1
_BIG_ENDIAN = 1
_MAX_RANK = 64


class Stored(NamedTuple):
    """A tensor that is not read yet: each piece's box, and how to read that piece."""

    dtype: DType
    whole: Box
    pieces: Sequence[tuple[Box, Callable[[], Array]]]

    def read(self, wanted: Box) -> Array:
        shape = _shape(wanted)
        check_size(shape, self.dtype)
        shares = [(box, load, _overlap(box, wanted)) for box, load in self.pieces]
        found: list[tuple[Box, Array]] = [
            (common, load()[_within(common, box)]) for box, load, common in shares if all(common)
        ]
        count = sum(values.size for _, values in found)
        check(count == math.prod(shape), f"its pieces hold {count} of the values of {list(shape)}")
        if len(found) == 1:
            return found[0][1]
        array, filled = np.empty(shape, self.dtype), np.zeros(shape, bool)
        for common, values in found:
            array[_within(common, wanted)], filled[_within(common, wanted)] = values, True
        check(filled.all(), "its pieces overlap")
        return array


class Bundle:
    """Today's format: PREFIX.index lists the tensors, whose bytes are in the shards PREFIX.data-*."""

    def __init__(self, index: Path) -> None:
        self._index, self._entries = index, dict(sorted_table.entries(index.read_bytes()))
        check(b"" in self._entries, "its index has no header")
        self._header = parse("BundleHeaderProto", self._entries[b""])
        if (needed := self._header.version.min_consumer) > _BUNDLE_VERSION:
            raise UnsupportedError(f"the checkpoint needs version {needed} of its format, not {_BUNDLE_VERSION}")

    def find(self, key: bytes) -> Stored:
        entry = self._entry(key)
        dtype, whole = graphdef.dtype(entry.dtype), _whole(entry.shape)
        places = [(_box(part, whole), _piece_key(key, part)) for part in entry.slices] or [(whole, key)]
        return Stored(dtype, whole, [(box, partial(self._load, name, dtype, _shape(box))) for box, name in places])

    def _entry(self, key: bytes) -> Any:
        if not key or key not in self._entries:
            raise FileError("is not in the checkpoint, which is incomplete or belongs to another model")
        return parse("BundleEntryProto", self._entries[key])

    def _load(self, key: bytes, dtype: DType, shape: tuple[int, ...]) -> Array:
        entry, needed = self._entry(key), math.prod(shape) * dtype.itemsize
        check(entry.size == needed, f"{dtype}{list(shape)} needs {needed} bytes, got {entry.size}")
        suffix = f".data-{entry.shard_id:05}-of-{self._header.num_shards:05}"
        shard = self._index.with_name(self._index.name.removesuffix(".index") + suffix)
        check(shard.is_file(), f"{shard.name} is missing")
        with shard.open("rb") as stream:
            end, length = entry.offset + entry.size, stream.seek(0, os.SEEK_END)
            check(end <= length, f"the entry ends at byte {end} of {shard.name}, which has {length}")
            stream.seek(entry.offset)
            content = stream.read(entry.size)
        check(sorted_table.checksum(content) == entry.crc32c, f"its checksum in {shard.name} does not match")
        array = graphdef.from_bytes(content, dtype, shape)
        return array.byteswap() if self._header.endianness == _BIG_ENDIAN else array


class FirstFormat:
    """That of TensorFlow 0, and of `SaverDef.V1`: each shard is a table that holds the values themselves."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self._listed: dict[bytes, Any] = {}
        self._pieces: dict[bytes, list[Any]] = {}
        for shard in shards:
            for key, content in sorted_table.entries(shard.read_bytes()):
                saved = parse("SavedTensorSlices", content)
                self._listed |= {tensor.name: tensor for tensor in saved.meta.tensor}
                if key:
                    self._pieces.setdefault(saved.data.name, []).append(saved.data)

    def find(self, key: bytes) -> Stored:
        if key not in self._listed:
            raise FileError("is not in the checkpoint, which is incomplete or belongs to another model")
        code, whole = self._listed[key].type, _whole(self._listed[key].shape)

        def load(proto: Any, shape: tuple[int, ...]) -> Array:
            values = graphdef.listed_values(proto, graphdef.dtype(code))
            check(values.size == math.prod(shape), f"a piece of shape {list(shape)} has {values.size} values")
            return values.reshape(shape)

        places = [(_box(piece.slice, whole), piece.data) for piece in self._pieces.get(key, [])]
        return Stored(graphdef.dtype(code), whole, [(box, partial(load, data, _shape(box))) for box, data in places])


def box_of(extents: Sequence[tuple[int, int] | None], whole: Box) -> Box:
    """From each axis's start and length, or None for all of it."""
    fault = f"a part with the starts and lengths {list(extents)} does not fit in the shape {list(_shape(whole))}"
    if len(extents) != len(whole):
        raise damaged(fault)
    box = tuple(
        axis if extent is None else range(extent[0], sum(extent)) for extent, axis in zip(extents, whole, strict=True)
    )
    check(all(0 <= part.start <= part.stop <= axis.stop for part, axis in zip(box, whole, strict=True)), fault)
    return box


def _box(part: Any, whole: Box) -> Box:
    return box_of(
        [(extent.start, extent.length) if extent.HasField("length") else None for extent in part.extent], whole
    )


def _whole(shape: Any) -> Box:
    sizes = [dim.size for dim in shape.dim]
    check(len(sizes) <= _MAX_RANK and min(sizes, default=0) >= 0, f"a tensor cannot have shape {sizes[:_MAX_RANK]}")
    return tuple(map(range, sizes))


def _shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def _overlap(a: Box, b: Box) -> Box:
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))


def _within(inner: Box, outer: Box) -> tuple[Any, ...]:
    # The ellipsis keeps a scalar an array.
    return (*(slice(x.start - y.start, x.stop - y.start) for x, y in zip(inner, outer, strict=True)), ...)


def _piece_key(name: bytes, part: Any) -> bytes:
    """The name, the rank, and each axis's start and length, in TensorFlow's `OrderedCode`."""
    escapes = {0x00: b"\x00\xff", 0xFF: b"\xff\x00"}
    rank = bytes([1, len(part.extent)]) if part.extent else b"\x00"
    key = b"\x00" + b"".join(escapes.get(byte, bytes([byte])) for byte in name) + b"\x00\x01" + rank
    for extent in part.extent:
        for number in (extent.start, extent.length) if extent.HasField("length") else (0, -1):
            # A number of n bytes has its first n bits flipped.
            size = max(number, ~number).bit_length() // 7 + 1
            key += (number % 256**size ^ (2**size - 1) << 7 * size).to_bytes(size, "big")
    return key
