"""Compiled code on disk, shared between a user's processes, and the reproducers of compiles that failed."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock
import platformdirs

from opkiln.errors import accessing, require

_DIGEST = hashlib.sha256().digest_size
_DEFAULT_MIB = 2048
# Every write lists the folder, so tiny entries must not fill the size limit.
_MOST_FILES = 4096
# The folder is the user's choice, and may hold files that are not ours to delete.
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.(bin|lock|mlirbc|flags)")


def folder() -> Path:
    # Not `Path.expanduser`, which raises for a user who has no home.
    chosen = os.path.expanduser(os.environ.get("OPKILN_CACHE_DIR", ""))  # noqa: PTH111
    return Path(chosen or platformdirs.user_cache_dir("opkiln"))


def limit() -> int:
    """In bytes."""
    text = os.environ.get("OPKILN_CACHE_MIB") or str(_DEFAULT_MIB)
    require(text.isdecimal(), f"OPKILN_CACHE_MIB must be a whole number of mebibytes, got {text!r}")
    return int(text) << 20


def key_of(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """The entry for `key`, made by one of the processes that want it.

    An entry ends in a checksum, so one that was cut short, damaged or renamed is a miss. A cache that cannot be
    written only costs time.
    """
    if not limit():
        return make()
    entry, lock = folder() / f"{key}.bin", folder() / f"{key}.lock"
    if (content := _read(entry)) is not None:
        return content
    with ExitStack() as held:
        with suppress(OSError):
            folder().mkdir(0o700, parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(lock, mode=0o600))
            # The lock only saves work. At worst, deleting it lets two processes make the same entry.
            held.callback(_remove, [lock])
        if (content := _read(entry)) is None:
            content = make()
            store({entry: [content, _checksum(entry, content)]})
        return content


def store(contents: Mapping[Path, Sequence[bytes]]) -> bool:
    """Write all of these files or none, in place of the least recently used. Only their owner can read them."""
    room = limit() - sum(len(part) for parts in contents.values() for part in parts)
    if room < 0:
        return False
    _remove(contents)
    try:
        folder().mkdir(0o700, parents=True, exist_ok=True)
        _trim(room, _MOST_FILES - len(contents))
        for path, parts in contents.items():
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
                stream.writelines(parts)
    except OSError:
        _remove(contents)
        return False
    return True


def sizes() -> dict[Path, int]:
    """The cache's files, the most recently used first."""
    found = {}
    for path in folder().glob("*"):
        with suppress(FileNotFoundError):  # Another process has just removed it.
            if _OUR_NAMES.fullmatch(path.name) and _is_ours(status := path.lstat()):
                found[path] = status
    return {path: found[path].st_size for path in sorted(found, key=lambda path: -found[path].st_mtime_ns)}


def clear() -> None:
    for path in sizes():
        with accessing(path):
            path.unlink(missing_ok=True)


def _trim(room: int, most_files: int) -> None:
    for count, (path, size) in enumerate(sizes().items(), 1):
        room -= size
        if room < 0 or count > most_files:
            _remove([path])


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _is_ours(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid()


def _checksum(entry: Path, content: bytes) -> bytes:
    return bytes.fromhex(key_of([entry.name.encode(), content]))


def _read(entry: Path) -> bytes | None:
    try:
        with entry.open("rb") as stream:
            status = os.fstat(stream.fileno())
            # An entry is native code, so one that another user could have written is never run.
            if not _is_ours(status) or status.st_mode & 0o022:
                return None
            content = stream.read(max(0, status.st_size - _DIGEST))
            if _checksum(entry, content) != stream.read():
                return None
    except OSError:
        return None
    with suppress(OSError):
        os.utime(entry)
    return content
