"""Writing a file so that a failure leaves what was there before."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from opkiln.errors import accessing

FilePath = str | os.PathLike[str]


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A stream whose content replaces `path` in one step, once the block has ended without an error."""
    with accessing(path):
        if Path(path).exists() and not Path(path).is_file():
            # A pipe or a device, such as /dev/null, has to stay what it is.
            with Path(path).open("wb") as stream:
                yield stream
            return
        target = Path(path).resolve()
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("xb") as stream:
                # Before any content, which may be as private as what it replaces.
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
