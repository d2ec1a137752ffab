"""Options and output that several commands share."""

import json
import math
import re
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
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
signature = click.option("--signature", metavar="NAME", help="A SavedModel's signature.  [default: serving_default]")
target = click.option("--target", default="cpu", show_default=True, help="The kind of device: cpu, vulkan or cuda.")
arch = click.option("--arch", help="The processor, such as x86-64-v3, aarch64 or sm_80.  [default: this CPU; any GPU]")
threads = click.option("--threads", type=click.IntRange(1), help="Threads to run on.  [default: all usable cores]")
device = click.option("--device", metavar="N", help="Which GPU, as `opkiln devices` lists them.  [default: the first]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for a script.")
shapes = click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="NAME=1x224x224x3",
    help="An input and its shape, with ? for any size; or true, false or 1.0 to fix its value.",
)


def _levels(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    with suppress(ValueError):
        black, white = map(float, text.split(":"))
        if black != white and math.isfinite(white - black):
            return black, white
    raise click.BadParameter(f"must be two different numbers, such as 0:1 or -1:1, got {text!r}")


levels = partial(click.option, metavar="BLACK:WHITE", callback=_levels)
pixels = levels("--pixels", help="The values that an image's black and white become.  [default: 0:255]")
resize = click.option("--resize", type=click.Choice(["crop", "stretch"]), help="How to fit an image of another size.")


def shape_of(text: str) -> tuple[int | None, ...] | None:
    """The shape that the text spells, if it does. The empty text is a scalar's."""
    sizes = text.split("x") if text else []
    if all(size == "?" or (size.isdecimal() and len(size) < 20) for size in sizes):
        return tuple(None if size == "?" else int(size) for size in sizes)
    return None


def literal_of(text: str) -> bool | float | None:
    """The value that the text spells, if it does. A number needs a point, which tells it from a shape."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return float(text) if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?", text) else None


def parse_shapes(texts: Sequence[str]) -> dict[str, Any]:
    """Each input's shape, or the value that it is fixed to."""
    parsed: dict[str, Any] = {}
    for name, equals, text in (text.partition("=") for text in texts):
        require(name and equals, f"--input must have the form NAME=1x224x224x3, got {name + equals!r}")
        require(name not in parsed, f"--input names {name!r} twice")
        parsed[name] = literal_of(text) if shape_of(text) is None else shape_of(text)
        require(parsed[name] is not None, f"--input {name}: a shape has the form 1x224x224x3, got {text!r}")
    return parsed


def refuse_for_module(**flags: object) -> None:
    """These options shape a compile, so for a module they would be ignored."""
    for flag, is_given in flags.items():
        require(not is_given, f"a module is already compiled: leave out --{flag}")


def is_given(parameter: str) -> bool:
    return click.get_current_context().get_parameter_source(parameter) != click.core.ParameterSource.DEFAULT


def check_destination(destination: Path | None, sources: Iterable[Path] = ()) -> None:
    """Refuse now what would fail, or destroy an input, after the work is done."""
    if destination is None:
        return
    if destination.is_dir():
        raise FileError(f"{destination}: is a folder; name a file to write")
    if not destination.parent.is_dir():
        raise FileError(f"{destination}: the folder {destination.parent} does not exist")
    # A SavedModel is a folder, whose graph and variables are inputs too.
    inner = (path for top in sources for path in (top, *top.glob("saved_model.*"), *top.glob("variables/*")))
    if destination.exists() and any(path.exists() and destination.samefile(path) for path in inner):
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


@contextmanager
def compiling(message: str = "Compiling") -> Iterator[None]:
    """Like `working`, but `kill` unwinds the stack, which stops the compiler's process and removes any drafts."""
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with working(message):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)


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
