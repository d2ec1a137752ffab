"""Drawn cases for batch normalization and local response normalization."""

from typing import Any

from opkiln import reference
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.images import arrange, layout
from opkiln.conformance.cases.pools import NARROW_FLOATS
from opkiln.signature import FLOATS, Array


def _images(draw: Draw, data_format: str, dtype: Any) -> Array:
    rank = len(data_format) - 2
    sizes = [draw.extent(rank) for _ in range(rank)]
    return draw.data(arrange(data_format, draw.batch(), sizes, draw.channels()), dtype)


def _vectors(draw: Draw, names: str, channels: int, dtype: Any) -> Arguments:
    """The last is a variance."""
    *others, last = names.split()
    return {name: draw.array([channels], dtype) for name in others} | {last: abs(draw.array([channels], dtype))}


def _batch_norm(draw: Draw, version: int) -> Arguments:
    data_format = layout(draw, draw.one_of(2, 2, 3) if version == 3 else 2)
    x = _images(draw, data_format, draw.dtype(NARROW_FLOATS) if version > 1 else "float32")
    arguments = _vectors(draw, "scale offset mean variance", x.shape[data_format.index("C")], "float32")
    is_training, rate = draw.chance(0.5), draw.one_of(1.0, 0.25)
    if is_training and rate == 1 and draw.chance(0.5):
        arguments |= {name: arguments[name][:0] for name in ("mean", "variance")}
    attributes = {"epsilon": draw.one_of(1e-3, 0.125), "exponential_avg_factor": rate, "is_training": is_training}
    return arguments | attributes | {"x": x, "data_format": data_format}


def _batch_norm_gradient(draw: Draw, version: int) -> Arguments:
    forward = _batch_norm(draw, version)
    reserves = reference.FusedBatchNormV3(**forward)[3 : 6 if version == 3 else 5]
    arguments = {name: forward[name] for name in ("x", "scale", "epsilon", "data_format", "is_training")}
    arguments |= {f"reserve_space_{i}": reserve for i, reserve in enumerate(reserves, 1)}
    return arguments | {"y_backprop": draw.array(forward["x"].shape, forward["x"].dtype)}


def _global_normalization(draw: Draw) -> Arguments:
    t = _images(draw, "NHWC", draw.dtype(FLOATS))
    attributes = {"variance_epsilon": draw.one_of(1e-3, 0.125), "scale_after_normalization": draw.chance(0.5)}
    return {"t": t, **_vectors(draw, "m beta gamma v", t.shape[3], t.dtype), **attributes}


def _response(draw: Draw) -> Arguments:
    return {
        "input": _images(draw, "NHWC", draw.dtype(NARROW_FLOATS)),
        "depth_radius": draw.between(0, 6),
        "bias": draw.one_of(1.0, 2.0),
        "alpha": draw.one_of(1.0, 0.125, 1e-4),
        "beta": draw.one_of(0.5, 0.75, 0.625, 1.0),
    }


def _response_gradient(draw: Draw) -> Arguments:
    arguments = _response(draw)
    y, x = reference.LRN(**arguments), arguments.pop("input")
    return arguments | {"input_grads": draw.array(y.shape, y.dtype), "input_image": x, "output_image": y}


GENERATORS: dict[str, CaseGenerator] = {
    "BatchNormWithGlobalNormalization": _global_normalization,
    "FusedBatchNorm": lambda draw: _batch_norm(draw, 1),
    "FusedBatchNormGrad": lambda draw: _batch_norm_gradient(draw, 1),
    "FusedBatchNormGradV2": lambda draw: _batch_norm_gradient(draw, 2),
    "FusedBatchNormGradV3": lambda draw: _batch_norm_gradient(draw, 3),
    "FusedBatchNormV2": lambda draw: _batch_norm(draw, 2),
    "FusedBatchNormV3": lambda draw: _batch_norm(draw, 3),
    "LRN": _response,
    "LRNGrad": _response_gradient,
}
