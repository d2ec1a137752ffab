"""`opkiln conformance`."""

from collections.abc import Sequence
from pathlib import Path

import click
from rich.console import Console
from rich.progress import track

from opkiln.errors import UnsupportedError, require
from opkiln.runtime.files import replacing
from opkiln.tools import options


@click.command("conformance")
@click.option("--target", "targets", multiple=True, default=["cpu"], show_default=True, help="A kind of device.")
@click.option("--arch", "archs", multiple=True, help="An instruction set that this machine runs.  [default: its best]")
@click.option("--op", "ops", multiple=True, metavar="NAME", help="An op to check.  [default: all]")
@click.option(
    "--cases", "count", type=click.IntRange(1), default=16, show_default=True, help="Drawn cases for each op."
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--no-kernels", is_flag=True, help="Check IREE's own code generator in place of the generated kernels.")
@click.option("--report", "destination", type=options.PATH, metavar="OUT.html", help="Write the results as a page.")
def conformance_command(
    targets: Sequence[str],
    archs: Sequence[str],
    ops: Sequence[str],
    count: int,
    seed: int,
    no_kernels: bool,
    destination: Path | None,
) -> None:
    """Compare compiled ops with TensorFlow's recorded results, and with NumPy references on drawn cases."""
    from opkiln.compiler import find_target, runnable_archs
    from opkiln.conformance import cases, report, runner
    from opkiln.dialects.declare import suggestion

    options.check_destination(destination)
    for op in ops:
        require(op in cases.DRAWERS, f"there is no op {op!r}{suggestion(op, cases.DRAWERS)}")
    found = {find_target(target, arch): None for target in targets for arch in archs or ["host"]}
    backends = [runner.Backend(target.name, target.arch, not no_kernels) for target in found]
    for backend in backends:
        if backend.arch not in runnable_archs():
            raise UnsupportedError(f"this processor cannot run {backend.arch}; it runs {', '.join(runnable_archs())}")

    suite = [
        case
        for op in sorted(set(ops or cases.DRAWERS))
        for case in [*cases.recorded(op), *cases.drawn(op, count, seed)]
    ]
    console = Console(stderr=True)
    results = (outcome for backend in backends for outcome in runner.run(suite, backend))
    total = len(suite) * len(backends)
    outcomes = list(track(results, "Checking", total, console=console, disable=not console.is_terminal))

    rows = [(op, *row.values()) for op, row in report.matrix(outcomes).items()]
    failures = [outcome for outcome in outcomes if not outcome.passed]
    options.show(options.table(["Op", *map(str, backends)], rows), "", *(f"FAILED {failure}" for failure in failures))
    options.show(f"{len(outcomes) - len(failures)} passed, {len(failures)} failed")
    if destination:
        with replacing(destination) as stream:
            stream.write(report.page(outcomes).encode())
    if failures:
        raise SystemExit(1)
