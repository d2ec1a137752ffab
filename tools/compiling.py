"""`opkiln compile`."""

from collections.abc import Sequence
from pathlib import Path

import click

import opkiln
from opkiln.runtime.files import replacing
from opkiln.tools import options


@click.command("compile")
@click.argument("model", type=options.PATH)
@click.option("-o", "destination", type=options.PATH, required=True, metavar="OUT.vmfb", help="The file to write.")
@options.shapes
@options.outputs
@options.signature
@options.target
@options.arch
@click.option("--emit", type=click.Choice(["module", "stablehlo"]), default="module", help="What to write.")
@click.option(
    "--dump-passes", type=options.PATH, metavar="FOLDER", help="Write the IR after each pass, and their times."
)
def compile_command(
    model: Path,
    destination: Path,
    inputs: Sequence[str],
    outputs: Sequence[str],
    signature: str | None,
    target: str,
    arch: str | None,
    emit: str,
    dump_passes: Path | None,
) -> None:
    """Compile a model into one file.

    \b
    opkiln compile model.pb --input x=1x224x224x3 --output y -o model.vmfb
    opkiln compile model.pb --input 'x=1x?x?x3' --arch aarch64 -o arm.vmfb
    """
    options.check_destination(destination, [model])
    shapes = options.parse_shapes(inputs)
    with options.working("Reading"):
        graph = opkiln.import_graph(model, shapes, outputs, signature=signature)
    with options.compiling():
        if emit == "module":
            opkiln.compile(graph, target=target, arch=arch, dump_passes=dump_passes).save(destination)
        else:
            with replacing(destination) as stream:
                stream.write(opkiln.lower(graph).stablehlo.encode())
