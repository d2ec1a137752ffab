"""Time whole models beside TensorFlow and OpenVINO.

A model is a SavedModel folder or a frozen graph. Its arguments are in a .npz file of the same name, by input name.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
from racing import OPENVINO_SETTINGS, chart_option, median_time, race, rounds_option

import opkiln

Arrays = dict[str, np.ndarray]
# Gives the results in the order of the outputs.
Call = Callable[[], Any]


def with_opkiln(path: Path, feeds: Arrays, outputs: list[str]) -> Call:
    module, arrays = opkiln.compile(opkiln.import_graph(path, feeds, outputs)), list(feeds.values())
    return lambda: module.run(arrays)


def with_tensorflow(path: Path, feeds: Arrays, outputs: list[str]) -> Call:
    """Frozen, so that it can fold constants, and through a session's callable, its cheapest way to be called."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    inputs = [f"{name}:0" for name in feeds]
    if path.is_dir():
        model = tf.saved_model.load(str(path))
        frozen = convert_variables_to_constants_v2(signature := model.signatures["serving_default"])
        tensors = dict(zip(sorted(signature.structured_outputs), frozen.outputs, strict=True))
        definition, results = frozen.graph.as_graph_def(), [tensors[name].name for name in outputs]
    else:
        definition, results = tf.compat.v1.GraphDef.FromString(path.read_bytes()), [f"{name}:0" for name in outputs]
    with tf.Graph().as_default() as graph:
        fixed = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in feeds.values()]
        results = tf.import_graph_def(definition, dict(zip(inputs, fixed, strict=True)), results)
    call = tf.compat.v1.Session(graph=graph).make_callable(results, fixed)
    return lambda: call(*feeds.values())


def with_openvino(path: Path, feeds: Arrays, outputs: list[str]) -> Call | None:
    import openvino

    suffix, core = "" if path.is_dir() else ":0", openvino.Core()
    try:
        model = core.read_model(path)
        model.reshape({name + suffix: list(x.shape) for name, x in feeds.items()})
        request = core.compile_model(model, "CPU", OPENVINO_SETTINGS).create_infer_request()
    except RuntimeError as error:
        click.echo(f"OpenVINO refuses {path.stem}: {' '.join(str(error).split())[-300:]}", err=True)
        return None
    arrays = {name + suffix: x for name, x in feeds.items()}

    def call() -> list[np.ndarray]:
        results = request.infer(arrays, share_inputs=True, share_outputs=True)
        return [results[name + suffix] for name in outputs]

    return call


ENGINES = {"opkiln": with_opkiln, "TensorFlow": with_tensorflow, "OpenVINO": with_openvino}


def measure(engine: str, jobs: tuple[list[Path], Path]) -> dict[str, float]:
    """opkiln leaves its results in a folder. Each peer says how far its own are from them."""
    (paths, folder), medians = jobs, {}
    for path in paths:
        feeds, kept = dict(np.load(path.with_suffix(".npz"))), folder / f"{path.stem}.npz"
        outputs = list(opkiln.import_graph(path, feeds).output_names if engine == "opkiln" else np.load(kept))
        if (call := ENGINES[engine](path, feeds, outputs)) is None:
            continue
        seconds, results = median_time(call)
        medians[path.stem] = 1e3 * seconds
        if engine == "opkiln":
            np.savez(kept, **dict(zip(outputs, results, strict=True)))
            continue
        pairs = zip(np.load(kept).values(), map(np.float64, results), strict=True)
        distance = max(abs(ours - theirs).max() / max(1, abs(theirs).max()) for ours, theirs in pairs)
        click.echo(f"{path.stem}: {distance:.1g} from {engine}", err=True)
    return medians


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@rounds_option
@chart_option
def main(models: tuple[Path, ...], rounds: int, chart: Path | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        race(measure, list(ENGINES), (list(models), Path(folder)), rounds, chart)


if __name__ == "__main__":
    main()
