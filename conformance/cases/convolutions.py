"""Drawn cases for convolutions and their gradients."""

from collections.abc import Sequence

from opkiln import reference
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.images import arrange, explicit_paddings, layout, window
from opkiln.signature import FLOATS, DType, dtypes

_CONVOLVABLE = FLOATS + dtypes("int32")


def _conv(draw: Draw, rank: int, options: Sequence[DType], is_depthwise: bool = False) -> Arguments:
    data_format, dtype = layout(draw, rank), draw.dtype(options)
    taps, sizes, attributes = window(draw, data_format)
    groups, depth, outputs = (max(draw.channels(), 1), 1, draw.mostly(1, 1, 3)) if is_depthwise else draw.groups()
    if is_depthwise:
        attributes["strides"] = arrange(data_format, 1, [max(attributes["strides"])] * 2, 1)
    if rank == 2 and draw.chance(0.3):
        attributes |= {"padding": "EXPLICIT", "explicit_paddings": explicit_paddings(draw, data_format, [3, 3])}
    return attributes | {
        "input": draw.data(arrange(data_format, draw.batch(), sizes, groups * depth), dtype),
        "filter": draw.array([*taps, groups, outputs] if is_depthwise else [*taps, depth, groups * outputs], dtype),
        "data_format": data_format,
    }


def _conv2d(draw: Draw, options: Sequence[DType] = _CONVOLVABLE) -> Arguments:
    return _conv(draw, 2, options) | {"use_cudnn_on_gpu": draw.chance(0.5)}


def _conv3d(draw: Draw) -> Arguments:
    return _conv(draw, 3, FLOATS)


def _depthwise(draw: Draw) -> Arguments:
    return _conv(draw, 2, FLOATS, is_depthwise=True)


def _any_rank(draw: Draw) -> Arguments:
    arguments = _conv(draw, draw.one_of(2, 2, 3), _CONVOLVABLE)
    x, order = arguments["input"], arguments["data_format"]
    batch = draw.one_of((len(x),), (len(x),), (1, len(x)), (len(x), 1, 1), () if len(x) == 1 else (len(x),))
    if max(arguments["dilations"]) == 1 and draw.chance(0.5):
        del arguments["dilations"]
    return arguments | {
        "input": x.reshape(batch + x.shape[1:]),
        "data_format": "CHANNELS_LAST" if order.endswith("C") else "CHANNELS_FIRST",
        "batch_dims": len(batch),
        "groups": x.shape[order.index("C")] // arguments["filter"].shape[-2],
    }


def _gradient(op: str, forward: CaseGenerator, wrt: str) -> CaseGenerator:
    """The forward op's arguments, with only the sizes of `wrt`."""

    def generate(draw: Draw) -> Arguments:
        arguments = forward(draw)
        y, sizes = getattr(reference, op)(**arguments), list(arguments.pop(wrt).shape)
        order = arguments["data_format"]
        if (op, wrt) == ("Conv2D", "input") and arguments["filter"].shape[2] == sizes[order.index("C")]:
            sizes = draw.one_of(sizes, sizes, [sizes[order.index(letter)] for letter in "HW"])
        dy = (draw.data if wrt == "input" else draw.array)(y.shape, y.dtype)
        return arguments | {f"{wrt}_sizes": sizes, "out_backprop": dy}

    return generate


GENERATORS: dict[str, CaseGenerator] = {
    "Conv": _any_rank,
    "Conv2D": _conv2d,
    "Conv2DBackpropFilter": _gradient("Conv2D", lambda draw: _conv2d(draw, FLOATS), "filter"),
    "Conv2DBackpropInput": _gradient("Conv2D", _conv2d, "input"),
    "Conv3D": _conv3d,
    "Conv3DBackpropFilterV2": _gradient("Conv3D", _conv3d, "filter"),
    "Conv3DBackpropInputV2": _gradient("Conv3D", _conv3d, "input"),
    "DepthwiseConv2dNative": _depthwise,
    "DepthwiseConv2dNativeBackpropFilter": _gradient("DepthwiseConv2dNative", _depthwise, "filter"),
    "DepthwiseConv2dNativeBackpropInput": _gradient("DepthwiseConv2dNative", _depthwise, "input"),
}
