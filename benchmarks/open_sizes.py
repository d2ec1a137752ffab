"""What open sizes cost: one module for all sizes, beside a module compiled for each. docs/speed.md has the method."""

import os
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click
import numpy as np

import opkiln
from opkiln.runtime.profiling import time_calls

DATA = Path(os.environ.get("OPKILN_TEST_DATA", Path(__file__).resolve().parent.parent.parent / "shared"))
_ROUNDS = 5


class Model(NamedTuple):
    function: Callable[[Path], Any]  # From a folder for its files, to something that can be compiled.
    spec: opkiln.TensorSpec
    sizes: list[tuple[int, ...]]  # Values for the open ones.


def graph(path: str, *outputs: str) -> Callable[[Path], Any]:
    return lambda folder: opkiln.import_graph(DATA / path, outputs=outputs)


def attention(folder: Path) -> opkiln.Graph:
    import keras

    x = keras.Input((None, 256))
    y = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(4, 64)(x, x))
    z = keras.layers.Dense(256)(keras.layers.Dense(1024, activation="gelu")(y))
    keras.Model(x, keras.layers.LayerNormalization()(y + z)).export(folder / "attention", verbose=False)
    return opkiln.import_graph(folder / "attention")


def layer(name: str, taps: int, depth: int, outputs: int, stride: int = 1) -> Callable[[Path], Any]:
    weights = np.random.default_rng(0).standard_normal((taps, taps, depth, outputs), np.float32)
    op = getattr(opkiln.raw_ops, name)
    return lambda folder: lambda x: op(input=x, filter=weights, strides=[1, stride, stride, 1], padding="SAME")


def image(channels: int, dtype: str = "float32") -> opkiln.TensorSpec:
    return opkiln.TensorSpec((1, None, None, channels), dtype)


PHOTOS, MAPS = [(32, 32), (120, 160), (480, 640)], [(7, 7), (30, 41), (150, 200)]
MODELS = {
    "deeplab": Model(
        graph("published/deeplab/frozen_inference_graph.pb", "SemanticProbabilities"),
        image(3, "uint8"),
        [(32, 32), (120, 160), (513, 513)],
    ),
    "FSRCNN": Model(graph("graphs/model_fsrcnn_x3/graph.pb"), image(1), PHOTOS),
    "FSRCNN, small": Model(graph("graphs/model_fsrcnn_small_x3/graph.pb"), image(1), PHOTOS),
    "ResNet-50, int8": Model(graph("models/resnet50_int8.pb"), image(3), [(32, 32), (97, 150), (224, 224), (480, 640)]),
    "attention block": Model(attention, opkiln.TensorSpec((1, None, 256)), [(4,), (33,), (200,), (1500,)]),
    "3x3, 64 to 64": Model(layer("Conv2D", 3, 64, 64), image(64), MAPS),
    "3x3, 256 to 256": Model(layer("Conv2D", 3, 256, 256), image(256), MAPS),
    "3x3, 64 to 128, stride 2": Model(layer("Conv2D", 3, 64, 128, stride=2), image(64), MAPS),
    "1x1, 256 to 64": Model(layer("Conv2D", 1, 256, 64), image(256), MAPS),
    "depthwise 3x3, 96": Model(layer("DepthwiseConv2dNative", 3, 96, 1), image(96), MAPS),
}


def best_times(modules: list[opkiln.Module], x: np.ndarray) -> list[float]:
    """They take turns, so that a busy spell hits both."""
    rounds = [[statistics.median(time_calls(lambda m=m: m(x), 0.15)) for m in modules] for _ in range(_ROUNDS)]
    return [1e3 * min(times) for times in zip(*rounds, strict=True)]


@click.command(help=__doc__)
@click.option("--only", default="", help="A regular expression for the models to run.")
@click.option("--target", default="cpu", show_default=True)
def main(only: str, target: str) -> None:
    folder = Path(click.get_current_context().with_resource(TemporaryDirectory()))
    print("| Milliseconds a call | Sizes | Open | Fixed | Ratio |\n" + "|---" * 5 + "|")
    for name in filter(re.compile(only).search, MODELS):
        make, spec, sizes = MODELS[name]
        function = make(folder)
        general = opkiln.compile(function, spec, target=target)
        for values in map(iter, sizes):
            shape = [next(values) if size is None else size for size in spec.shape]
            x = (np.random.default_rng(0).standard_normal(shape) * 40).astype(np.float32)
            x = abs(x).astype(spec.dtype) if spec.dtype.kind == "u" else x
            special = opkiln.compile(function, x, target=target)
            for got, expected in zip(general.run([x]), special.run([x]), strict=True):
                np.testing.assert_allclose(got, expected, 0, 1e-4 * abs(expected).max())
            ours, fixed = best_times([general, special], x)
            print(
                f"| {name} | {' x '.join(map(str, shape))} | {ours:.3g} | {fixed:.3g} | {ours / fixed:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
