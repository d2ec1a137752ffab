"""Drawn cases for pools, their gradients, and other ops on the pixels under a window."""

from collections.abc import Sequence

import numpy as np

from opkiln import reference
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.images import arrange, explicit_paddings, layout, window
from opkiln.signature import DTYPES, FLOATS, HALVES, INTEGERS, DType, dtypes

NARROW_FLOATS, _REALS = dtypes("float32") + HALVES, FLOATS + INTEGERS


def _pool(draw: Draw, data_format: str, options: Sequence[DType], dilates: bool = False) -> Arguments:
    taps, sizes, attributes = window(draw, data_format, dilates)
    if draw.chance(0.3):
        attributes["strides"] = arrange(data_format, 1, taps, 1)
    x = draw.data(arrange(data_format, draw.batch(), sizes, draw.channels()), draw.dtype(options))
    return attributes | {"input": x, "ksize": arrange(data_format, 1, taps, 1)}


def _formatted(draw: Draw, rank: int, options: Sequence[DType]) -> Arguments:
    data_format = layout(draw, rank)
    return _pool(draw, data_format, options) | {"data_format": data_format}


def _renamed(arguments: Arguments, **names: str) -> Arguments:
    return {names.get(key, key): value for key, value in arguments.items()}


def _max_pool(draw: Draw, may_be_explicit: bool = True) -> Arguments:
    arguments = _formatted(draw, 2, _REALS)
    data_format = arguments["data_format"]
    if may_be_explicit and draw.chance(0.3):
        most = [arguments["ksize"][data_format.index(letter)] - 1 for letter in "HW"]
        arguments |= {"padding": "EXPLICIT", "explicit_paddings": explicit_paddings(draw, data_format, most)}
    return arguments


def _across_channels(draw: Draw) -> Arguments:
    data_format, count = layout(draw), draw.between(2, 4)
    shape = arrange(data_format, draw.batch(), [draw.extent(), draw.extent()], count * max(draw.channels(), 1))
    ksize, x = arrange(data_format, 1, [1, 1], count), draw.data(shape, draw.dtype(_REALS))
    padding = draw.one_of("SAME", "VALID")
    return {"input": x, "ksize": ksize, "strides": ksize, "padding": padding, "data_format": data_format}


def _with_ties(draw: Draw, arguments: Arguments) -> Arguments:
    """Often with few different values, one of them the least there is, which padding must not beat."""
    x = arguments["input"]
    if draw.chance(0.5):
        least = np.iinfo(x.dtype).min if x.dtype in INTEGERS else -np.inf
        x = np.array([least, least, 1, 2], x.dtype)[draw.rng.integers(0, 4, x.shape)]
    return arguments | {"input": x}


def _max_gradient(draw: Draw, op: str, forward: Arguments) -> Arguments:
    arguments = _with_ties(draw, forward)
    y = getattr(reference, op)(**arguments)
    return _renamed(arguments, input="orig_input") | {"orig_output": y, "grad": draw.data(y.shape, y.dtype)}


def _argmax(draw: Draw) -> Arguments:
    attributes = {"Targmax": draw.one_of("int64", "int64", "int32"), "include_batch_in_index": draw.chance(0.5)}
    return _with_ties(draw, _pool(draw, "NHWC", _REALS)) | attributes


def _average_gradient(draw: Draw, rank: int) -> Arguments:
    arguments = _formatted(draw, rank, FLOATS)
    y, shape = reference.MaxPool3D(**arguments), arguments.pop("input").shape
    return arguments | {"orig_input_shape": list(shape), "grad": draw.data(y.shape, y.dtype)}


def _image_patches(draw: Draw) -> Arguments:
    return _renamed(_pool(draw, "NHWC", DTYPES, dilates=True), input="images", ksize="ksizes", dilations="rates")


def _dilation(draw: Draw) -> Arguments:
    arguments = _renamed(_pool(draw, "NHWC", _REALS, dilates=True), dilations="rates")
    x, taps = arguments["input"], arguments.pop("ksize")[1:3]
    return arguments | {"filter": draw.array([*taps, x.shape[3]], x.dtype)}


GENERATORS: dict[str, CaseGenerator] = {
    "AvgPool": lambda draw: _renamed(_formatted(draw, 2, FLOATS), input="value"),
    "AvgPool3D": lambda draw: _formatted(draw, 3, FLOATS),
    "AvgPool3DGrad": lambda draw: _average_gradient(draw, 3),
    "AvgPoolGrad": lambda draw: _average_gradient(draw, 2),
    "Dilation2D": _dilation,
    "ExtractImagePatches": _image_patches,
    "ExtractVolumePatches": lambda draw: _renamed(_pool(draw, "NDHWC", _REALS), ksize="ksizes"),
    "MaxPool": lambda draw: _max_pool(draw) if draw.chance(0.85) else _across_channels(draw),
    "MaxPool3D": lambda draw: _formatted(draw, 3, NARROW_FLOATS),
    "MaxPool3DGrad": lambda draw: _max_gradient(draw, "MaxPool3D", _formatted(draw, 3, NARROW_FLOATS)),
    "MaxPoolGrad": lambda draw: _max_gradient(draw, "MaxPool", _max_pool(draw)),
    "MaxPoolGradV2": lambda draw: _max_gradient(draw, "MaxPool", _max_pool(draw, may_be_explicit=False)),
    "MaxPoolV2": lambda draw: _max_pool(draw, may_be_explicit=False) if draw.chance(0.7) else _across_channels(draw),
    "MaxPoolWithArgmax": _argmax,
}
EXACT = {"ExtractImagePatches", "ExtractVolumePatches", "MaxPool", "MaxPool3D", "MaxPoolV2", "MaxPoolWithArgmax"}
