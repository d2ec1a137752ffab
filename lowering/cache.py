"""Compiled code on disk, shared between processes."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock
import platformdirs

_DIGEST = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("OPKILN_CACHE_DIR") or platformdirs.user_cache_dir("opkiln"))


def key_of(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """The entry for `key`, made by at most one of the processes that want it.

    An entry ends in its own checksum, so one that was cut short or damaged is a miss. A cache that cannot be
    written only costs time.
    """
    entry = folder() / f"{key}.bin"
    if (content := _read(entry)) is not None:
        return content
    with ExitStack() as held:
        with suppress(OSError):
            # Private, since entries are native code and hold the user's weights.
            entry.parent.mkdir(0o700, parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(entry.with_suffix(".lock")))
        if (content := _read(entry)) is None:
            content = make()
            with (
                suppress(OSError),
                open(entry, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream,
            ):
                stream.writelines([content, hashlib.sha256(content).digest()])
        return content


def _read(entry: Path) -> bytes | None:
    try:
        with entry.open("rb") as stream:
            content = stream.read(max(0, entry.stat().st_size - _DIGEST))
            return content if hashlib.sha256(content).digest() == stream.read() else None
    except OSError:
        return None
