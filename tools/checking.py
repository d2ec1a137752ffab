"""`opkiln check`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from opkiln.errors import require
from opkiln.tools import options


@click.command("check")
@click.argument("model", type=options.PATH)
@click.option("--input", "inputs", multiple=True, metavar="NAME=FILE", help="A file to feed, or the shape to draw.")
@options.outputs
@options.resize
@options.pixels
@options.signature
@options.target
@options.arch
@options.device
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="For the random data.")
@options.as_json
def check_command(
    model: Path,
    inputs: Sequence[str],
    outputs: Sequence[str],
    resize: str | None,
    pixels: tuple[float, float] | None,
    signature: str | None,
    target: str,
    arch: str | None,
    device: str | None,
    seed: int,
    as_json: bool,
) -> None:
    """Compare a compiled model with NumPy, node by node.

    Names the first node that differs, and then exits with status 1.

    \b
    opkiln check model.pb
    opkiln check model.pb --input photo.jpg --resize crop --target vulkan
    """
    from opkiln.runtime.module_file import looks_like_module
    from opkiln.tools import feeds

    require(not looks_like_module(model), f"{model}: a module has no nodes left; check the model that it came from")
    given = feeds.Feeds(inputs, pixels, resize)
    graph = given.open_graph(model, outputs, signature)
    arrays = given.arrays(graph, invent=True, seed=seed)
    with options.compiling("Checking"):
        from opkiln.conformance import nodes

        verdict = nodes.check(graph, arrays, target=target, arch=arch, device=device)

    first = verdict.first_difference
    if as_json:
        options.show_json({"passed": first is None, **asdict(verdict)})
    else:
        options.show(*(f"Not compared: {finding}" for finding in verdict.not_compared))
        agreed = f"{verdict.agreed} node{'s' * (verdict.agreed != 1)}"
        if first:
            options.show(f"First difference, after {agreed} that agree: {first}")
        else:
            options.show(f"Passed: {agreed}, one by one and compiled together, as the NumPy references compute them")
    if first:
        raise SystemExit(1)
