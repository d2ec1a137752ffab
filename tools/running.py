"""`opkiln run`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

import opkiln
from opkiln.errors import require
from opkiln.tools import options

if TYPE_CHECKING:
    from opkiln.signature import Array


@click.command("run")
@click.argument("model_or_module", type=options.PATH)
@click.option("--input", "inputs", multiple=True, metavar="NAME=FILE", help="A .npy, .npz or image file to feed.")
@options.outputs
@click.option("-o", "destination", type=options.PATH, metavar="OUT", help="Save the results: .npz, .npy or an image.")
@options.resize
@options.pixels
@options.levels("--output-pixels", help="The values that are black and white in a saved image.  [default: --pixels]")
@options.signature
@options.target
@options.device
@options.threads
@options.as_json
def run_command(
    model_or_module: Path,
    inputs: Sequence[str],
    outputs: Sequence[str],
    destination: Path | None,
    resize: str | None,
    pixels: tuple[float, float] | None,
    output_pixels: tuple[float, float] | None,
    signature: str | None,
    target: str,
    device: str | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Run a module, or compile a model and run it.

    \b
    opkiln run model.vmfb --input x=x.npy -o results.npz
    opkiln run model.pb --input photo.jpg --resize crop --pixels 0:1 -o out.png
    """
    from opkiln.runtime.module_file import looks_like_module
    from opkiln.tools import feeds

    given = feeds.Feeds(inputs, pixels, resize)
    options.check_destination(destination, [model_or_module, *given.files])
    if looks_like_module(model_or_module):
        module = opkiln.load(model_or_module, threads=threads, device=device)
        is_other = options.is_given("target") and target != module.manifest.target
        options.refuse_for_module(signature=signature, target=is_other)
        arrays = given.arrays(module)
        names = [str(spec.name) for spec in module.outputs]
        wanted = {name: names.index(feeds.resolve("output", name, names)) for name in outputs or names}
    else:
        graph = given.open_graph(model_or_module, outputs, signature)
        arrays = given.arrays(graph)
        with options.compiling():
            module = opkiln.compile(graph, *arrays, target=target, threads=threads, device=device)
        wanted = {name: index for index, name in enumerate(outputs or graph.output_names)}

    computed = module.run(arrays)
    results = {name: computed[index] for name, index in wanted.items()}
    if destination:
        _save(destination, results, output_pixels or pixels)
    if as_json:
        described = {name: {"shape": y.shape, "dtype": y.dtype} for name, y in results.items()}
        values = {name: {} if destination else {"values": y.tolist()} for name, y in results.items()}
        options.show_json({name: described[name] | values[name] for name in results})
    else:
        for name, result in results.items():
            options.show(f"{name}: {opkiln.TensorSpec.of(result)}", *([] if destination else [str(result)]))


def _save(path: Path, results: Mapping[str, "Array"], levels: tuple[float, float] | None) -> None:
    from opkiln.tools import array_files, image_files

    is_image = image_files.is_image_name(path)
    if is_image or path.suffix.lower() == ".npy":
        advice = f"pick one of {', '.join(results)} with --output, or write to a .npz file"
        require(len(results) == 1, f"a {path.suffix} file holds one array, not {len(results)}: {advice}")
    if not is_image:
        return array_files.write(path, results)
    (result,) = results.values()
    black, white = chosen = levels or image_files.usual_levels(result.dtype)
    clipped = image_files.write(path, result, chosen)
    if clipped or not levels:
        span = f"its values run from {float(result.min()):g} to {float(result.max()):g}, and {clipped} were clipped"
        click.echo(f"{path}: wrote {black:g} as black and {white:g} as white (--output-pixels); {span}", err=True)
    return None
