"""Every way in which opkiln says no."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec


class Error(Exception):
    """The base of all of opkiln's errors."""

    # The files, nodes and ops that its message starts with.
    culprits: tuple[str, ...] = ()


class InvalidValueError(Error, ValueError):
    """An argument breaks a rule about shapes or values."""


class InvalidTypeError(Error, TypeError):
    """An argument is missing, unknown, or of the wrong type or dtype."""


class UnsupportedError(Error, ValueError):
    """The request may be valid, but opkiln cannot carry it out."""


class UnavailableError(UnsupportedError):
    """This machine lacks the device, the driver or the package that the request needs."""


class FileError(Error, ValueError):
    """A file cannot be read or written, or does not hold what it should."""


class BackendError(Error):
    """IREE failed to compile or to run a program that passed opkiln's checks."""


def require(condition: object, rule: str) -> None:
    """Refuse with `rule` unless `condition` holds."""
    if not condition:
        raise InvalidValueError(rule)


def breach(rule: str, values: Sequence[object]) -> str:
    """The message for a rule, and the values that broke it."""
    return f"{rule}, got {' and '.join(map(str, values))}" if values else rule


def require_compiler() -> None:
    """Refuse to go on in an install that only runs modules."""
    if not (find_spec("iree") and find_spec("iree.compiler")):
        raise UnavailableError(
            "this install only runs modules: it lacks iree-base-compiler. "
            "To compile, repeat the `pip install` of opkiln without --no-deps"
        )


def suggestion(name: str, options: Iterable[str]) -> str:
    """What to add to a message about a name that may be mistyped."""
    spellings = {option.lower(): option for option in options}
    close = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f" (did you mean {spellings[close[0]]!r}?)" if close else ""


@contextmanager
def blame(culprit: str) -> Iterator[None]:
    """Put the op, node or file at fault in front of any error raised inside."""
    try:
        yield
    except Error as error:
        error.args = (f"{culprit}: {error}",)
        error.culprits = (culprit, *error.culprits)
        raise


@contextmanager
def accessing(path: object) -> Iterator[None]:
    """Blame `path` for any error raised inside, the operating system's included."""
    with blame(str(path)):
        try:
            yield
        except OSError as error:
            raise FileError(error.strerror or str(error)) from None
