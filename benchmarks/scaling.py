"""Show how a compile's time and memory grow, on ResNet-50 with each stage made some times as deep. Linux only."""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from opkiln.dialects.tensorflow import protos

# The width of each stage, and its number of blocks.
_STAGES = {64: 3, 128: 4, 256: 6, 512: 3}


def deep_resnet(depth: int) -> Any:
    graph, rng = protos.GraphDef(), np.random.default_rng(0)

    def node(op: str, *inputs: str, **attrs: Any) -> str:
        return graph.node.add(name=f"{op}{len(graph.node)}", op=op, input=inputs, attr=attrs).name

    def weights(*shape: int) -> str:
        values = rng.standard_normal(shape, np.float32) / math.sqrt(2 * math.prod(shape[:-1]))
        sizes = {"dim": [{"size": size} for size in shape]}
        tensor = {"dtype": "DT_FLOAT", "tensor_shape": sizes, "tensor_content": values.tobytes()}
        return node("Const", value={"tensor": tensor})

    def conv(x: str, taps: int, inputs: int, outputs: int, stride: int = 1) -> str:
        steps = {"strides": {"list": {"i": [1, stride, stride, 1]}}, "padding": {"s": b"SAME"}}
        return node("BiasAdd", node("Conv2D", x, weights(taps, taps, inputs, outputs), **steps), weights(outputs))

    x, channels = conv(node("Placeholder", dtype={"type": "DT_FLOAT"}), 7, 3, 64, stride=2), 64
    for width, blocks in _STAGES.items():
        for block in range(blocks * depth):
            stride = 1 if block else 2
            y = node("Relu", conv(node("Relu", conv(x, 1, channels, width, stride)), 3, width, width))
            shortcut = x if block else conv(x, 1, channels, 4 * width, stride)
            x, channels = node("Relu", node("AddV2", conv(y, 1, width, 4 * width), shortcut)), 4 * width
    return graph


@click.command(help=__doc__)
@click.argument("depths", nargs=-1, type=int)
def main(depths: tuple[int, ...]) -> None:
    print("| Nodes | Graph, MB | Module, MB | Seconds | Largest process, MB |\n|---|---|---|---|---|")
    for depth in depths or (1, 3, 12):
        with tempfile.TemporaryDirectory() as folder:
            model, module = Path(folder, "model.pb"), Path(folder, "model.vmfb")
            nodes = len((graph := deep_resnet(depth)).node)
            model.write_bytes(graph.SerializeToString())
            del graph
            command = [
                sys.executable,
                "-m",
                "opkiln",
                "compile",
                model,
                "--input=Placeholder0=1x224x224x3",
                "-o",
                module,
            ]
            start = time.perf_counter()
            compiler = subprocess.Popen(command, env=os.environ | {"OPKILN_CACHE_DIR": folder})
            _, status, usage = os.wait4(compiler.pid, 0)
            if status:
                raise click.ClickException(f"the compile failed at depth {depth}")
            seconds, sizes = time.perf_counter() - start, [path.stat().st_size / 1e6 for path in (model, module)]
            print(f"| {nodes} | {sizes[0]:.0f} | {sizes[1]:.0f} | {seconds:.1f} | {usage.ru_maxrss / 1e3:.0f} |")


if __name__ == "__main__":
    main()
