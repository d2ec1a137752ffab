"""Drawn cases for convolutions, pools and resizes."""

from typing import Any

from opkiln import reference
from opkiln.conformance.cases.basic import mirror
from opkiln.conformance.cases.draw import Arguments, Draw, Drawer
from opkiln.signature import FLOATS, INTEGERS, dtypes


def arrange(data_format: str, batch: Any, spatial: list[Any], channels: Any) -> list[Any]:
    return [batch, *spatial, channels] if data_format == "NHWC" else [batch, channels, *spatial]


def window(draw: Draw, data_format: str = "NHWC", dilates: bool = True) -> tuple[list[int], list[int], Arguments]:
    """A window's size, the size of an image that it fits in, and its attributes."""
    taps = [draw.one_of(1, 3, 3, 5)] * 2 if draw.chance(0.6) else draw.several(2, 1, 5)
    is_plain = draw.chance(0.4)
    strides, dilations = ([1 if is_plain else draw.mostly(1, 1, most) for _ in taps] for most in (3, 1 + 2 * dilates))
    sizes = [draw.extent() + (k - 1) * d for k, d in zip(taps, dilations, strict=True)]
    attributes = {"strides": arrange(data_format, 1, strides, 1), "padding": draw.one_of("SAME", "VALID")}
    return taps, sizes, attributes | ({"dilations": arrange(data_format, 1, dilations, 1)} if dilates else {})


def explicit_paddings(draw: Draw, data_format: str, most: list[int]) -> list[int]:
    pairs = arrange(data_format, [0, 0], [draw.several(2, 0, limit) for limit in most], [0, 0])
    return [amount for pair in pairs for amount in pair]


def _conv2d(draw: Draw, options: Any) -> Arguments:
    data_format, dtype = draw.one_of("NHWC", "NHWC", "NCHW"), draw.dtype(options)
    (taps, sizes, attributes), (groups, depth, outputs) = window(draw, data_format), draw.groups()
    if draw.chance(0.3):
        attributes |= {
            "padding": "EXPLICIT",
            "explicit_paddings": explicit_paddings(draw, data_format, [3, 3]),
        }
    return attributes | {
        "input": draw.data(arrange(data_format, draw.batch(), sizes, groups * depth), dtype),
        "filter": draw.array([*taps, depth, groups * outputs], dtype),
        "data_format": data_format,
        "use_cudnn_on_gpu": draw.chance(0.5),
    }


def _filter_gradient(draw: Draw) -> Arguments:
    arguments = _conv2d(draw, FLOATS)
    y, sizes = reference.Conv2D(**arguments), arguments.pop("filter").shape
    return arguments | {"filter_sizes": list(sizes), "out_backprop": draw.array(y.shape, y.dtype)}


def _mirrored_conv(draw: Draw, resizes: bool) -> Arguments:
    taps, sizes, attributes = window(draw, dilates=False)
    dtype, depth = draw.dtype(dtypes("float16 float64") if resizes else FLOATS), draw.channels()
    attributes |= mirror(draw, sizes)
    attributes["paddings"] = [[0, 0], *attributes["paddings"], [0, 0]]
    if resizes:
        attributes |= {"size": sizes, "resize_align_corners": draw.chance(0.5)}
        sizes = [draw.one_of(-(-n // 2), -(-n // 3), draw.extent()) for n in sizes]
    x = draw.data([draw.batch(), *sizes, depth], dtype)
    return attributes | {"input": x, "filter": draw.array([*taps, depth, draw.channels()], dtype)}


def _max_pool(draw: Draw) -> Arguments:
    data_format = draw.one_of("NHWC", "NHWC", "NCHW")
    taps, sizes, attributes = window(draw, data_format, dilates=False)
    if draw.chance(0.3):
        edges = explicit_paddings(draw, data_format, [k - 1 for k in taps])
        attributes |= {"padding": "EXPLICIT", "explicit_paddings": edges}
    x = draw.data(arrange(data_format, draw.batch(), sizes, draw.channels()), draw.dtype(FLOATS + INTEGERS))
    return attributes | {"input": x, "ksize": arrange(data_format, 1, taps, 1), "data_format": data_format}


DRAWERS: dict[str, Drawer] = {
    "Conv2D": lambda draw: _conv2d(draw, FLOATS + dtypes("int32")),
    "Conv2DBackpropFilter": _filter_gradient,
    "FusedPadConv2D": lambda draw: _mirrored_conv(draw, resizes=False),
    "FusedResizeAndPadConv2D": lambda draw: _mirrored_conv(draw, resizes=True),
    "MaxPool": _max_pool,
}
EXACT = {"MaxPool"}
