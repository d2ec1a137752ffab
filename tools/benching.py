"""`opkiln bench`."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import click

import opkiln
from opkiln.errors import require
from opkiln.tools import options


@click.command("bench")
@click.argument("model_or_module", type=options.PATH)
@options.shapes
@options.outputs
@options.threads
@click.option("--batch", type=click.IntRange(1), default=1, show_default=True, help="The size of an open batch.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=2, show_default=True, help="How long to time for.")
def bench_command(
    model_or_module: Path,
    inputs: Sequence[str],
    outputs: Sequence[str],
    threads: int | None,
    batch: int,
    seconds: float,
) -> None:
    """Time a graph or a module on random data, as a whole and layer by layer."""
    import numpy as np

    from opkiln.runtime import module_file, profiling

    if module_file.looks_like_module(model_or_module):
        require(not inputs and not outputs, "a module's inputs and outputs are fixed: leave out --input and --output")
        module = opkiln.load(model_or_module, threads=threads)
    else:
        from opkiln.dialects.graph import Model

        with options.working("Compiling"):
            model = Model(model_or_module)
            graph = opkiln.Graph(model, options.parse_shapes(inputs) or model.usual_shapes(batch), outputs)
            module = opkiln.compile(graph, threads=threads)

    rng, arrays = np.random.default_rng(0), []
    for spec in module.inputs:
        shape = [batch if size is None else size for size in spec.shape]
        values = rng.integers(0, 256, shape) if spec.dtype.kind in "iu" else rng.standard_normal(shape, np.float32)
        arrays.append(np.asarray(values).astype(spec.dtype))
    with options.working("Timing"):
        times = profiling.time_calls(lambda: module.run(arrays), seconds)
        kernels = profiling.time_kernels(module, arrays, threads if module.manifest.threaded else 1)

    shapes = {layer.node: layer.shapes for layer in module.manifest.layers}
    total, rows = sum(kernel.seconds for kernel in kernels) or 1, []
    for name, count, spent in kernels:
        nodes = list(dict.fromkeys(module.manifest.executables.get(name, [""])))
        layer = nodes[0] + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
        rows.append((f"{spent * 1e3:.3f}", f"{spent / total:.1%}", count, name, layer, shapes.get(nodes[0], "")))
    options.show(
        options.table(["ms", "Share", "Runs", "Kernel", "Layers", "Shapes"], rows),
        "",
        f"{statistics.median(times) * 1e3:.4g} ms a call (median of {len(times)}; best {min(times) * 1e3:.4g} ms)",
    )
