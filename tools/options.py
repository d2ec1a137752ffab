"""Options and output that several commands share."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from opkiln.errors import FileError, require

PATH = click.Path(path_type=Path)
outputs = click.option("--output", "outputs", multiple=True, metavar="NAME", help="A tensor to compute.")
target = click.option("--target", default="cpu", show_default=True, help="The kind of device.")
threads = click.option("--threads", type=click.IntRange(1), help="Threads to run on.  [default: all usable cores]")
shapes = click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="NAME=1x224x224x3",
    help="An input and its shape; ? for any batch size.",
)


def assignments(texts: Sequence[str], form: str) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    for name, equals, _ in pairs:
        require(name and equals, f"--input must have the form {form}, got {name + equals!r}")
    found = {name: value for name, _, value in pairs}
    require(len(found) == len(pairs), "--input names a tensor twice")
    return found


def parse_shapes(texts: Sequence[str]) -> dict[str, tuple[int | None, ...]]:
    parsed = {}
    for name, text in assignments(texts, "NAME=1x224x224x3").items():
        sizes = text.split("x") if text else []
        valid = all(size == "?" or (size.isdecimal() and len(size) < 20) for size in sizes)
        require(valid, f"--input {name}: a shape has the form 1x224x224x3, got {text!r}")
        parsed[name] = tuple(None if size == "?" else int(size) for size in sizes)
    return parsed


def check_destination(destination: Path | None, sources: Iterable[Path] = ()) -> None:
    """Refuse now what would fail, or destroy an input, after the work is done."""
    if destination is None:
        return
    if destination.is_dir():
        raise FileError(f"{destination}: is a folder; name a file to write")
    if not destination.parent.is_dir():
        raise FileError(f"{destination}: the folder {destination.parent} does not exist")
    if destination.exists() and any(source.exists() and destination.samefile(source) for source in sources):
        raise FileError(f"{destination}: is also an input; write to another file")


def working(message: str) -> AbstractContextManager[Any]:
    console = Console(stderr=True, markup=False)
    return console.status(message) if console.is_terminal else nullcontext()


def show(*items: Any) -> None:
    """Print users' names as they are, with no markup, and with no wrapping in a pipe."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000
    for item in items:
        console.print(item, soft_wrap=isinstance(item, str))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*map(str, row))
    return result
