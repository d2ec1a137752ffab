"""`opkiln conformance`."""

import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opkiln.errors import require, require_compiler, suggestion
from opkiln.tools import options

if TYPE_CHECKING:
    from opkiln.conformance.outcomes import Backend, Outcome

_NOT_FOR_REPLAY = ("archs", "count", "seed", "patterns", "no_kernels", "compile_only", "export", "failures")


@click.command("conformance")
@click.option("--target", "targets", multiple=True, help="A kind of device: cpu, vulkan or cuda.  [default: cpu]")
@click.option("--arch", "archs", multiple=True, help="A processor, such as x86-64-v3 or sm_90.  [default: this one]")
@click.option("--device", help="Which GPU, as `opkiln devices` lists them.  [default: the first]")
@click.option("--op", "ops", multiple=True, metavar="NAME", help="An op to check.  [default: all]")
@click.option("--cases", "count", type=click.IntRange(0), default=16, show_default=True, help="Drawn cases per op.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--only", "patterns", multiple=True, metavar="PATTERN", help="Only cases so named, such as 'edge-*'.")
@click.option("--no-kernels", is_flag=True, help="Check IREE's own code generator in place of the generated kernels.")
@click.option("--compile-only", is_flag=True, help="Compile the cases, and run none.")
@click.option("--jobs", "-j", type=click.IntRange(1), help="Worker processes.  [default: all usable cores]")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="After this long, a module has hung.",
)
@click.option("--failures", type=options.PATH, metavar="DIR", help="Where failures leave files.  [default: temporary]")
@click.option("--no-shrink", is_flag=True, help="Keep failing cases as they are, which is quicker.")
@click.option("--report", "page", type=options.PATH, metavar="OUT.html", help="Write the results as a page.")
@click.option("--junit", type=options.PATH, metavar="OUT.xml", help="Write the results as JUnit XML.")
@options.as_json
@click.option("--export", type=options.PATH, metavar="DIR", help="Write a bundle for another machine, and run nothing.")
@click.option("--export-size", type=click.IntRange(1), default=25, show_default=True, metavar="MB", help="Its size.")
@click.option("--replay", "bundle", type=options.PATH, metavar="DIR", help="Run and time a bundle.")
@click.pass_context
def conformance_command(
    context: click.Context, /, bundle: Path | None, page: Path | None, junit: Path | None, as_json: bool, **given: Any
) -> None:
    """Compare compiled ops with TensorFlow's recorded results and with NumPy references.

    Exits with status 1 if a case fails, or else with 3 if a device is unavailable.

    \b
    opkiln conformance --target cpu --target vulkan --report report.html
    opkiln conformance --target cuda --arch sm_90 --export bundle
    """
    from opkiln.conformance import replay, report

    options.check_destination(page)
    options.check_destination(junit)
    if bundle:
        for option in context.command.params:
            is_default = context.get_parameter_source(option.name or "") is click.core.ParameterSource.DEFAULT
            require(is_default or option.name not in _NOT_FOR_REPLAY, f"{option.opts[0]} means nothing with --replay")
        with _bar("Replaying") as advance:
            outcomes = replay.replay(bundle, given["ops"], given["targets"], given["device"], given["timeout"], advance)
    else:
        outcomes = _check(**given)
    click.echo(report.as_json(outcomes) if as_json else report.text(outcomes))
    if junit:
        report.write(junit, report.junit(outcomes))
    if page:
        report.write(page, report.page(outcomes))
    context.exit(report.exit_status(outcomes))


def _check(
    ops: Sequence[str],
    count: int,
    seed: int,
    patterns: tuple[str, ...],
    jobs: int | None,
    timeout: float,
    failures: Path | None,
    no_shrink: bool,
    export: Path | None,
    export_size: int,
    **hardware: Any,
) -> list["Outcome"]:
    require_compiler()
    from opkiln.conformance import cases, exporting, matrix, workers
    from opkiln.runtime import processor

    for op in ops:
        require(op in cases.GENERATORS, f"there is no op {op!r}{suggestion(op, cases.GENERATORS)}")
    require(not (failures and failures.is_file()), f"{failures}: is a file; --failures takes a folder")
    require(not (export and hardware["device"]), "a bundle is for any device: give --device when you replay it")
    ops, suite = sorted(set(ops or cases.GENERATORS)), matrix.Selection(count, seed, patterns)
    wanted = _backends(**hardware)
    with workers.Pool(jobs or processor.usable_cores(), timeout) as pool, _bar("Checking") as advance:
        backends = list(dict.fromkeys(matrix.settled(backend, pool) for backend in wanted))
        if export:
            outcomes = exporting.export(export, ops, backends, suite, pool, export_size, advance)
        else:
            failures = failures or Path(tempfile.gettempdir(), f"opkiln-failures-{uuid.uuid4().hex[:8]}")
            outcomes = matrix.run(ops, backends, suite, pool, failures, not no_shrink, advance)
    require(outcomes, f"no case to check has a name like {' or '.join(patterns)}")
    return outcomes


def _backends(
    targets: Sequence[str], archs: Sequence[str], device: str | None, no_kernels: bool, compile_only: bool
) -> list["Backend"]:
    from opkiln.compiler import find_target
    from opkiln.conformance.outcomes import Backend
    from opkiln.runtime import gpus

    targets = targets or ["cpu"]
    # Among several targets, an architecture goes to the one that has it.
    owners = {arch: targets[0] if len(targets) == 1 else "cuda" if arch.startswith("sm_") else "cpu" for arch in archs}
    for arch, owner in owners.items():
        require(owner in targets, f"--arch {arch} needs --target {owner}")
    require(device is None or set(targets) != {"cpu"}, "--device picks a GPU: give --target vulkan or cuda")
    backends = []
    for target in targets:
        is_cpu = target == "cpu"
        for chosen in [arch for arch, owner in owners.items() if owner == target] or ["host"]:
            find_target(target, chosen)
            gpus.index_of(None if is_cpu else device, target)
            backends.append(Backend(target, chosen, not no_kernels, None if is_cpu else device, not compile_only))
    return backends


@contextmanager
def _bar(message: str) -> Iterator[Callable[[float], None]]:
    """On a terminal, a bar that the function given moves on by a fraction."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as display:
        task = display.add_task(message, total=1)
        yield lambda fraction: display.advance(task, fraction)
