"""Layers that are just large enough for the kernels which drawn cases seldom reach."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from opkiln.conformance.cases import textures
from opkiln.conformance.cases.case import Case
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.seeded import seeded_rng

_DENSE = {"strides": [1, 1, 1, 1], "padding": "SAME"}


def _product(draw: Draw) -> Arguments:
    return {"a": draw.data((59, 251), "float32"), "b": draw.array((251, 250), "float32")}


def _enlargement(draw: Draw) -> Arguments:
    x, weights = draw.data((1, 5, 20, 128), "float32"), draw.array((3, 3, 128, 32), "float32")
    edges = [[0, 0], [1, 0], [0, 2], [0, 0]]
    return {"input": x, "size": [20, 70], "paddings": edges, "filter": weights, "mode": "REFLECT", **_DENSE}


def _images(*shapes: tuple[int, ...], names: str = "input filter", **attributes: Any) -> CaseGenerator:
    def generate(draw: Draw) -> Arguments:
        arrays = (draw.array(shape, "float32") for shape in shapes)
        return _DENSE | attributes | dict(zip(names.split(), arrays, strict=True))

    return generate


def _bytes(draw: Draw) -> Arguments:
    x, weights = draw.array((1, 23, 28, 70), "uint8"), draw.array((3, 3, 70, 60), "int8")
    ranges = {"min_input": 0.0, "max_input": 6.0, "min_filter": -1.0, "max_filter": 1.0}
    ranges |= {"min_freezed_output": 0.0, "max_freezed_output": 200.0}
    return {"input": x, "filter": weights, **ranges, **_DENSE}


_LAYERS: dict[str, CaseGenerator] = {
    "Conv2D": _images((1, 22, 27, 40), (3, 3, 40, 64)),
    "Conv2DBackpropFilter": _images(
        (2, 30, 27, 32), (2, 30, 27, 48), names="input out_backprop", filter_sizes=[3, 3, 32, 48]
    ),
    "Conv2DBackpropInput": _images(
        (4, 4, 32, 64), (1, 15, 18, 64), names="filter out_backprop", input_sizes=[1, 30, 36, 32], strides=[1, 2, 2, 1]
    ),
    "MatMul": _product,
    "FusedResizeAndPadConv2D": _enlargement,
    "QuantizedConv2DAndReluAndRequantize": _bytes,
}


def layers(op: str, seed: int = 0) -> Iterator[Case]:
    """On noise, and a sum of products also on each kind of data, with constant and with run-time weights."""
    if op not in _LAYERS:
        return
    draw = Draw(seeded_rng(seed, f"{op} layer", 0), large=True)
    arguments = _LAYERS[op](draw)
    data = textures.PRODUCTS.get(op, list(arguments))[0]
    constants = [name for name in arguments if name != data]
    yield Case.from_reference(op, f"layer{seed}", arguments, constants)
    for scene in textures.SCENES if textures.suits(op, arguments) else ():
        case = Case.from_reference(op, f"layer{seed}-{scene}", textures.textured(op, arguments, scene, draw), constants)
        yield from (case, replace(case, name=f"{case.name}-run-time", constants=frozenset()))
