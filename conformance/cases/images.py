"""Drawn cases for mirroring and resizing, and the windows that convolutions and pools draw."""

from collections.abc import Sequence
from typing import Any

from opkiln.conformance.cases.basic import mirror, shape
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.signature import FLOATS, NUMBERS, DType, dtypes

_PIXELS = FLOATS + dtypes("int8 int16 int32 int64 uint8 uint16")


def arrange(data_format: str, batch: Any, spatial: list[Any], channels: Any) -> list[Any]:
    return [batch, *spatial, channels] if data_format.endswith("C") else [batch, channels, *spatial]


def layout(draw: Draw, rank: int = 2) -> str:
    letters = "DHW"[-rank:]
    return draw.one_of(f"N{letters}C", f"N{letters}C", f"NC{letters}")


def window(draw: Draw, data_format: str = "NHWC", dilates: bool = True) -> tuple[list[int], list[int], Arguments]:
    """A window's size, the size of an image that it fits in, and its attributes."""
    rank = len(data_format) - 2
    most = 5 if rank == 2 else 3
    taps = [draw.one_of(1, 3, 3, most)] * rank if draw.chance(0.6) else draw.several(rank, 1, most)
    is_plain = draw.chance(0.4)
    strides, dilations = ([1 if is_plain else draw.mostly(1, 1, most) for _ in taps] for most in (3, 1 + 2 * dilates))
    sizes = [draw.extent(rank) + (k - 1) * d for k, d in zip(taps, dilations, strict=True)]
    attributes = {"strides": arrange(data_format, 1, strides, 1), "padding": draw.one_of("SAME", "VALID")}
    return taps, sizes, attributes | ({"dilations": arrange(data_format, 1, dilations, 1)} if dilates else {})


def explicit_paddings(draw: Draw, data_format: str, most: list[int]) -> list[int]:
    pairs = arrange(data_format, [0, 0], [draw.several(2, 0, limit) for limit in most], [0, 0])
    return [amount for pair in pairs for amount in pair]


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


def _mirror_gradient(draw: Draw) -> Arguments:
    sizes = shape(draw, 1)
    attributes = mirror(draw, sizes)
    padded = [size + sum(edge) for size, edge in zip(sizes, attributes["paddings"], strict=True)]
    return attributes | {"input": draw.data(padded, draw.dtype(NUMBERS))}


def _resize(draw: Draw, options: Sequence[DType] = _PIXELS) -> Arguments:
    sizes = [max(draw.extent(), 1) for _ in "hw"]
    factor, flag = draw.between(1, 3), draw.one_of("align_corners", "half_pixel_centers")
    size = [draw.one_of(n * factor, n * factor, -(-n // factor), max(draw.extent(), 1)) for n in sizes]
    images = draw.data([draw.batch(), *sizes, max(draw.channels(), 1)], draw.dtype(options))
    return {"images": images, "size": size, flag: draw.chance(0.7)}


def _area(draw: Draw) -> Arguments:
    return {key: value for key, value in _resize(draw).items() if key != "half_pixel_centers"}


def _resize_gradient(draw: Draw, is_nearest: bool) -> Arguments:
    arguments = _resize(draw, FLOATS + dtypes("int8 int32 uint8") * is_nearest)
    images, size = arguments.pop("images"), arguments.pop("size")
    grads = draw.data([len(images), *size, images.shape[3]], images.dtype if is_nearest else "float32")
    return (
        arguments | {"grads": grads} | ({"size": list(images.shape[1:3])} if is_nearest else {"original_image": images})
    )


GENERATORS: dict[str, CaseGenerator] = {
    "FusedPadConv2D": lambda draw: _mirrored_conv(draw, resizes=False),
    "FusedResizeAndPadConv2D": lambda draw: _mirrored_conv(draw, resizes=True),
    "MirrorPadGrad": _mirror_gradient,
    "ResizeArea": _area,
    "ResizeBicubic": _resize,
    "ResizeBilinear": _resize,
    "ResizeBilinearGrad": lambda draw: _resize_gradient(draw, is_nearest=False),
    "ResizeNearestNeighbor": _resize,
    "ResizeNearestNeighborGrad": lambda draw: _resize_gradient(draw, is_nearest=True),
}
EXACT = {"ResizeNearestNeighbor"}
