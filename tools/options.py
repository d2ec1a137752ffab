"""Options and output that several commands share."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from opkiln.errors import FileError, require

if TYPE_CHECKING:
    from rich.progress import Progress
    from rich.table import Table

_Item = TypeVar("_Item")

PATH = click.Path(path_type=Path)
outputs = click.option("--output", "outputs", multiple=True, metavar="NAME", help="A tensor to compute.")
signature = click.option("--signature", metavar="NAME", help="Which signature of a SavedModel to use.")
target = click.option("--target", default="cpu", show_default=True, help="The kind of device: cpu, vulkan or cuda.")
arch = click.option("--arch", help="The processor, such as x86-64-v3 or aarch64.  [default: this machine's]")
threads = click.option("--threads", type=click.IntRange(1), help="Threads to run on.  [default: all usable cores]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for a script.")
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


def _display(*extra_columns: Any) -> "Progress":
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    return Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        *extra_columns,
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )


@contextmanager
def working(message: str) -> Iterator[None]:
    """On a terminal, show what is being done and for how long."""
    if not sys.stderr.isatty():
        yield
        return
    with _display() as display:
        display.add_task(message, total=None)
        yield


def progress(items: Sequence[_Item], message: str) -> Iterator[_Item]:
    """The items, with a bar on a terminal."""
    from rich.progress import BarColumn, MofNCompleteColumn

    if not sys.stderr.isatty():
        yield from items
        return
    with _display(BarColumn(), MofNCompleteColumn()) as display:
        yield from display.track(items, description=message)


def show(*items: Any) -> None:
    """Print users' names as they are, with no markup, and with no wrapping in a pipe."""
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000
    for item in items:
        console.print(item, soft_wrap=isinstance(item, str))


def show_json(value: Any) -> None:
    """Dtypes and paths become strings. So do NaN and the infinities, for which JSON has no numbers."""
    click.echo(json.dumps(json.loads(json.dumps(value, default=str), parse_constant=str)))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    from rich.table import Table

    result = Table(box=None, pad_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*map(str, row))
    return result
