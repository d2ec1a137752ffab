"""The table of keys and values, in LevelDB's format, in which a checkpoint lists its tensors.

A table is a run of blocks, then a block that says where those are, then a footer that says where that one is.
"""

from collections.abc import Iterator

import cramjam
import google_crc32c

from opkiln.errors import FileError

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
# After each block come a byte for its compression, and a checksum.
_TRAILER_BYTES = 5
_PLAIN, _SNAPPY = 0, 1
# Snappy shrinks data 22 times at best, and shared prefixes shrink keys 16 times. A claim of more would waste memory.
_MAX_GROWTH = 32


def damaged(fault: str) -> FileError:
    return FileError(f"the checkpoint is damaged or incomplete: {fault}")


def check(condition: object, fault: str) -> None:
    if not condition:
        raise damaged(fault)


def checksum(content: bytes) -> int:
    """CRC32C, masked as LevelDB does so that a checksum of checksums is not trivial."""
    crc: int = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def entries(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    check(len(content) >= _FOOTER_BYTES and content.endswith(MAGIC), "it does not end as a checkpoint's table does")
    (_, _, start, size), _ = _numbers(content[-_FOOTER_BYTES:], 0, 4)
    done = 0
    for _, place in _pairs(_block(content, start, size)):
        (start, size), _ = _numbers(place, 0, 2)
        check(start >= done, f"the block at byte {start} overlaps the one before it")
        done = start + size + _TRAILER_BYTES
        yield from _pairs(_block(content, start, size))


def _block(content: bytes, start: int, size: int) -> bytes:
    end, where = start + size, f"the block at byte {start}"
    check(end + _TRAILER_BYTES <= len(content), f"{where} has {size} bytes, but the file ends at {len(content)}")
    stored = int.from_bytes(content[end + 1 : end + _TRAILER_BYTES], "little")
    check(checksum(content[start : end + 1]) == stored, f"the checksum of {where} does not match")
    block, compression = content[start:end], content[end]
    if compression == _PLAIN:
        return block
    check(compression == _SNAPPY, f"{where} has the unknown compression {compression}")
    (expanded,), _ = _numbers(block, 0, 1)
    check(expanded <= _MAX_GROWTH * size, f"{where} cannot expand from {size} bytes to {expanded}")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise damaged(f"{where} does not decompress: {error}") from None


def _pairs(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A key is stored as what it adds to a prefix of the last. The offsets at a block's end only serve searches."""
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    check(end >= 0, f"a block of {len(block)} bytes is too short")
    at, key, room = 0, b"", _MAX_GROWTH * len(block)
    while at < end:
        (shared, added, size), at = _numbers(block, at, 3)
        room -= shared
        check(shared <= len(key) and room >= 0 and at + added + size <= end, "an entry does not fit in its block")
        key = key[:shared] + block[at : at + added]
        at += added + size
        yield key, block[at - size : at]


def _numbers(content: bytes, at: int, count: int) -> tuple[list[int], int]:
    """Numbers of seven bits a byte, and the place after them."""
    numbers = []
    for _ in range(count):
        digits = content[at : at + 10]
        length = next((i + 1 for i, digit in enumerate(digits) if digit < 0x80), 0)
        check(length, "a number has no end")
        numbers.append(sum((digit & 0x7F) << 7 * i for i, digit in enumerate(digits[:length])))
        at += length
    return numbers, at
