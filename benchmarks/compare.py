"""Time opkiln beside TensorFlow, PyTorch and OpenVINO. docs/speed.md has the method and the latest figures."""

import multiprocessing
import os
import re
import statistics
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
from workloads import WORKLOADS, Workload

import opkiln
from opkiln.runtime.profiling import time_calls

# A call to time, and how to read its result as opkiln lays it out; or None if the engine cannot do the job.
Prepared = tuple[Callable[[], Any], Callable[[Any], np.ndarray]] | None


def with_opkiln(job: Workload) -> Prepared:
    module = opkiln.compile(lambda *xs: job.raw(opkiln.raw_ops, *xs), *job.inputs)
    return lambda: module(*job.inputs), np.asarray


def with_tensorflow(job: Workload) -> Prepared:
    import tensorflow as tf

    if not job.has_tensorflow:
        return None
    with tf.Graph().as_default() as graph:
        feeds = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in job.inputs]
        call = tf.compat.v1.Session(graph=graph).make_callable(job.raw(tf.raw_ops, *feeds), feeds)
    return lambda: call(*job.inputs), np.asarray


def with_torch(job: Workload) -> Prepared:
    import torch

    torch.set_grad_enabled(False)
    tensors = [torch.from_numpy(x).movedim(-1, 1) if job.is_channels_last else torch.from_numpy(x) for x in job.inputs]
    return lambda: job.torch(torch, *tensors), lambda y: (y.movedim(1, -1) if job.is_channels_last else y).numpy()


def with_openvino(job: Workload) -> Prepared:
    import openvino
    import torch

    if len(job.inputs) > 1:
        return None

    class Model(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            if not job.is_channels_last:
                return job.torch(torch, x)
            spatial = range(1, x.ndim - 1)
            return job.torch(torch, x.permute(0, x.ndim - 1, *spatial)).permute(0, *(i + 1 for i in spatial), 1)

    warnings.simplefilter("ignore", torch.jit.TracerWarning)
    example = torch.from_numpy(job.inputs[0])
    Model()(example)
    model = openvino.convert_model(Model(), example_input=example, input=list(example.shape))
    # Left alone, it drops to bfloat16 where the processor has that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(job.inputs, share_inputs=True, share_outputs=True), lambda results: results[0]


ENGINES = {"opkiln": with_opkiln, "TensorFlow": with_tensorflow, "PyTorch": with_torch, "OpenVINO": with_openvino}


def median_time(call: Callable[[], Any]) -> tuple[float, Any]:
    """With the last result. Each is held through the next call, as in a user's loop."""
    last: deque[Any] = deque(maxlen=1)
    return statistics.median(time_calls(lambda: last.append(call()), 0.6)), last[0]


def measure(engine: str, names: list[str]) -> dict[str, float]:
    """Median milliseconds a call, for the workloads that the engine can do."""
    medians = {}
    for name in names:
        job = WORKLOADS[name]()
        if (prepared := ENGINES[engine](job)) is None:
            continue
        call, read = prepared
        seconds, result = median_time(call)
        expected = job.raw(opkiln.reference, *job.inputs).astype(np.float64)
        error = abs(read(result) - expected).max() / abs(expected).max()
        # Peers get some slack: this only shows that they did the same job.
        limit = (4e-3 if job.inputs[0].dtype == np.float16 else 1e-5) * (1 if engine == "opkiln" else 10)
        if not error <= limit:
            raise click.ClickException(f"{engine} is off by {error:.2g} on {name}")
        medians[name] = 1e3 * seconds
    return medians


def draw_chart(ratios: dict[str, float], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "opkiln", "font.size": 9}
    ordered = dict(sorted(ratios.items(), key=lambda item: item[1]))
    figure, axes = plt.subplots(figsize=(8, 0.8 + 0.23 * len(ordered)), layout="constrained")
    colours = ["#2f7ed8" if ratio >= 1 else "#d9822b" for ratio in ordered.values()]
    axes.bar_label(axes.barh(list(ordered), list(ordered.values()), color=colours), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("The fastest peer's time over opkiln's (above 1, opkiln is faster)")
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


@click.command(help=__doc__)
@click.option("--only", default="", help="A regular expression for the workloads to run.")
@click.option(
    "--engine", "engines", multiple=True, type=click.Choice(list(ENGINES)[1:]), help="A peer.  [default: all]"
)
@click.option("--rounds", default=2, show_default=True, help="A figure is the best of so many medians.")
@click.option("--chart", type=click.Path(path_type=Path), help="An image to draw the ratios in.")
def main(only: str, engines: tuple[str, ...], rounds: int, chart: Path | None) -> None:
    # The references' BLAS threads would still be spinning when the next timing starts.
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    names, columns = [name for name in WORKLOADS if re.search(only, name)], ["opkiln", *(engines or list(ENGINES)[1:])]
    best: dict[str, dict[str, float]] = {name: {} for name in names}
    for engine in columns * rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as alone:
            for name, ms in alone.submit(measure, engine, names).result().items():
                best[name][engine] = min(ms, best[name].get(engine, ms))

    ratios = {name: min(list(row.values())[1:]) / row["opkiln"] for name, row in best.items() if len(row) > 1}
    print("| Milliseconds a call |", " | ".join(columns), "| Ratio |\n" + "|---" * (len(columns) + 2) + "|")
    for name, ratio in ratios.items():
        cells = [f"{best[name][engine]:.3g}" if engine in best[name] else "" for engine in columns]
        print(f"| {name} |", " | ".join(cells), f"| {ratio:.2f} |")
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}")
    if chart:
        draw_chart(ratios, chart)


if __name__ == "__main__":
    main()
