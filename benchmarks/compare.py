"""Time opkiln beside TensorFlow, PyTorch, ONNX Runtime and OpenVINO. docs/speed.md has the method and figures."""

import io
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
from racing import OPENVINO_SETTINGS, chart_option, median_time, race, rounds_option
from workloads import WORKLOADS, Workload

import opkiln
from opkiln.runtime import processor

TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 2e-2}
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
    tensors = [torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name)) for x in job.inputs]
    tensors = [x.movedim(-1, 1) if job.is_channels_last else x for x in tensors]
    return lambda: job.torch(
        torch, *tensors
    ), lambda y: (y.movedim(1, -1) if job.is_channels_last else y).float().numpy()


def traceable(job: Workload) -> tuple[Any, Any]:
    """A job with one input as a PyTorch model in opkiln's layout, and an example for it."""
    import torch

    class Model(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            if not job.is_channels_last:
                return job.torch(torch, x)
            spatial = range(1, x.ndim - 1)
            return job.torch(torch, x.permute(0, x.ndim - 1, *spatial)).permute(0, *(i + 1 for i in spatial), 1)

    warnings.simplefilter("ignore")
    example = torch.from_numpy(job.inputs[0])
    Model()(example)
    return Model(), example


def with_onnxruntime(job: Workload) -> Prepared:
    import onnxruntime
    import torch

    if len(job.inputs) > 1:
        return None
    (model, example), file, options = traceable(job), io.BytesIO(), onnxruntime.SessionOptions()
    torch.onnx.export(model, example, file, input_names=["x"], dynamo=False)
    options.intra_op_num_threads = processor.usable_cores()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda: session.run(None, {"x": job.inputs[0]}), lambda results: results[0]


def with_openvino(job: Workload) -> Prepared:
    import openvino

    if len(job.inputs) > 1:
        return None
    model, example = traceable(job)
    model = openvino.convert_model(model, example_input=example, input=list(example.shape))
    request = openvino.Core().compile_model(model, "CPU", OPENVINO_SETTINGS).create_infer_request()
    return lambda: request.infer(job.inputs, share_inputs=True, share_outputs=True), lambda results: results[0]


ENGINES = {
    "opkiln": with_opkiln,
    "TensorFlow": with_tensorflow,
    "PyTorch": with_torch,
    "ONNX Runtime": with_onnxruntime,
    "OpenVINO": with_openvino,
}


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
        limit = TOLERANCES[job.inputs[0].dtype.name] * (1 if engine == "opkiln" else 10)
        if not error <= limit:
            raise click.ClickException(f"{engine} is off by {error:.2g} on {name}")
        medians[name] = 1e3 * seconds
    return medians


@click.command(help=__doc__)
@click.option("--only", default="", help="A regular expression for the workloads to run.")
@click.option(
    "--engine", "engines", multiple=True, type=click.Choice(list(ENGINES)[1:]), help="A peer.  [default: all]"
)
@rounds_option
@chart_option
def main(only: str, engines: tuple[str, ...], rounds: int, chart: Path | None) -> None:
    names = [name for name in WORKLOADS if re.search(only, name)]
    race(measure, ["opkiln", *(engines or list(ENGINES)[1:])], names, rounds, chart)


if __name__ == "__main__":
    main()
