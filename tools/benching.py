"""`opkiln bench`."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import click

import opkiln
from opkiln.tools import options


@click.command("bench")
@click.argument("model_or_module", type=options.PATH)
@click.option("--input", "inputs", multiple=True, metavar="NAME=SHAPE", help="An input's shape, or a file to feed it.")
@options.outputs
@options.resize
@options.pixels
@options.signature
@options.target
@options.device
@options.threads
@click.option("--batch", type=click.IntRange(1), default=1, show_default=True, help="The size of an open batch.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=2, show_default=True, help="How long to time for.")
@options.as_json
def bench_command(
    model_or_module: Path,
    inputs: Sequence[str],
    outputs: Sequence[str],
    resize: str | None,
    pixels: tuple[float, float] | None,
    signature: str | None,
    target: str,
    device: str | None,
    threads: int | None,
    batch: int,
    seconds: float,
    as_json: bool,
) -> None:
    """Time a model or a module, whole and layer by layer.

    \b
    opkiln bench model.vmfb --threads 1
    opkiln bench model.pb --input x=8x224x224x3 --json
    """
    from opkiln.runtime import module_file, profiling
    from opkiln.tools import feeds

    given = feeds.Feeds(inputs, pixels, resize)
    if module_file.looks_like_module(model_or_module):
        module = opkiln.load(model_or_module, threads=threads, device=device)
        is_other = options.is_given("target") and target != module.manifest.target
        options.refuse_for_module(output=outputs, signature=signature, target=is_other)
        arrays = given.arrays(module, invent=True, batch=batch)
    else:
        graph = given.open_graph(model_or_module, outputs, signature)
        arrays = given.arrays(graph, invent=True, batch=batch)
        with options.compiling():
            module = opkiln.compile(graph, *arrays, target=target, threads=threads, device=device)

    with options.working("Timing"):
        times = profiling.time_calls(lambda: module.run(arrays), seconds)
        kernels = profiling.time_kernels(module, arrays, threads if module.manifest.threaded else 1)

    if as_json:
        timing = {"calls": len(times), "median_seconds": statistics.median(times), "best_seconds": min(times)}
        entries = [
            {"name": name, "runs": count, "seconds": spent, "nodes": module.manifest.executables.get(name, [])}
            for name, count, spent in kernels
        ]
        options.show_json(timing | {"device": module.device, "kernels": entries})
        return
    shapes = {layer.node: layer.shapes for layer in module.manifest.layers}
    total, rows = sum(kernel.seconds for kernel in kernels) or 1, []
    for name, count, spent in kernels:
        nodes = list(dict.fromkeys(module.manifest.executables.get(name, [""])))
        layer = nodes[0] + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
        rows.append((f"{spent * 1e3:.3f}", f"{spent / total:.1%}", count, name, layer, shapes.get(nodes[0], "")))
    if rows:
        options.show(options.table(["ms", "Share", "Runs", "Kernel", "Layers", "Shapes"], rows), "")
    median, best = statistics.median(times) * 1e3, min(times) * 1e3
    options.show(f"{median:.4g} ms a call (median of {len(times)}; best {best:.4g} ms)")
