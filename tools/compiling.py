"""`opkiln compile` and `opkiln run`."""

from collections.abc import Sequence
from pathlib import Path

import click

import opkiln
from opkiln.errors import require
from opkiln.runtime.files import replacing
from opkiln.tools import options


@click.command("compile")
@click.argument("model", type=options.PATH)
@click.option("-o", "destination", type=options.PATH, required=True, metavar="OUT.vmfb", help="The file to write.")
@options.shapes
@options.outputs
@options.target
@click.option("--arch", help="The processor, such as x86-64-v3 or aarch64.  [default: this machine's]")
@click.option("--emit", type=click.Choice(["module", "stablehlo"]), default="module", help="What to write.")
def compile_command(
    model: Path,
    destination: Path,
    inputs: Sequence[str],
    outputs: Sequence[str],
    target: str,
    arch: str | None,
    emit: str,
) -> None:
    """Compile a frozen graph into one file.

    \b
    opkiln compile model.pb --input input=1x224x224x3 --output logits -o model.vmfb
    """
    options.check_destination(destination, [model])
    with options.working("Compiling"):
        graph = opkiln.import_graph(model, options.parse_shapes(inputs), outputs)
        if emit == "module":
            opkiln.compile(graph, target=target, arch=arch).save(destination)
        else:
            with replacing(destination) as stream:
                stream.write(opkiln.lower(graph).stablehlo.encode())


@click.command("run")
@click.argument("model_or_module", type=options.PATH)
@click.option("--input", "inputs", multiple=True, metavar="NAME=FILE.npy", help="An input and the array to feed it.")
@options.outputs
@click.option("-o", "destination", type=options.PATH, metavar="OUT.npz", help="Save the results, by name.")
@options.threads
def run_command(
    model_or_module: Path,
    inputs: Sequence[str],
    outputs: Sequence[str],
    destination: Path | None,
    threads: int | None,
) -> None:
    """Run a module, or compile a graph for the given arrays and run it.

    \b
    opkiln run model.vmfb --input input=photo.npy -o logits.npz
    """
    from opkiln.runtime.module_file import looks_like_module
    from opkiln.tools import array_files

    files = {name: Path(file).expanduser() for name, file in options.assignments(inputs, "NAME=FILE.npy").items()}
    options.check_destination(destination, [model_or_module, *files.values()])
    arrays = {name: array_files.read(file) for name, file in files.items()}
    if looks_like_module(model_or_module):
        module = opkiln.load(model_or_module, threads=threads)
    else:
        with options.working("Compiling"):
            module = opkiln.compile(opkiln.import_graph(model_or_module, arrays, outputs), threads=threads)

    fed = {_position("input", name, module.inputs): array for name, array in arrays.items()}
    require(len(fed) == len(arrays), "--input names a tensor twice")
    for index, spec in enumerate(module.inputs):
        require(index in fed, f"input {spec.name!r}, {spec}, needs a value: pass --input {spec.name}=FILE.npy")
    names = outputs or [str(spec.name) for spec in module.outputs]
    wanted = {name: _position("output", name, module.outputs) for name in names}
    is_npy = destination is not None and destination.suffix == ".npy"
    require(not is_npy or len(wanted) == 1, f"a .npy file holds one array, not {len(wanted)}: write to a .npz")

    results = module.run([fed[index] for index in sorted(fed)])
    if destination:
        array_files.write(destination, {name: results[index] for name, index in wanted.items()})
    for name, index in wanted.items():
        options.show(f"{name}: {opkiln.TensorSpec.of(results[index])}", *([] if destination else [str(results[index])]))


def _position(role: str, name: str, specs: Sequence["opkiln.TensorSpec"]) -> int:
    names = [str(spec.name) for spec in specs]
    found = name if name in names else name.removesuffix(":0")
    require(found in names, f"the module has no {role} {name!r}; its {role}s are {', '.join(names) or 'none'}")
    return names.index(found)
