"""Layers that are just large enough for the kernels which drawn cases seldom reach."""

from collections.abc import Iterator

from opkiln.conformance.cases.case import Case
from opkiln.conformance.cases.draw import Arguments, Draw, Drawer
from opkiln.conformance.cases.seeded import generator

_DENSE = {"strides": [1, 1, 1, 1], "padding": "SAME"}


def _product(draw: Draw) -> Arguments:
    return {"a": draw.data((59, 251), "float32"), "b": draw.array((251, 250), "float32")}


def _enlargement(draw: Draw) -> Arguments:
    x, weights = draw.data((1, 5, 20, 128), "float32"), draw.array((3, 3, 128, 32), "float32")
    edges = [[0, 0], [1, 0], [0, 2], [0, 0]]
    return {"input": x, "size": [20, 70], "paddings": edges, "filter": weights, "mode": "REFLECT", **_DENSE}


def _bytes(draw: Draw) -> Arguments:
    x, weights = draw.array((1, 23, 28, 70), "uint8"), draw.array((3, 3, 70, 60), "int8")
    ranges = {"min_input": 0.0, "max_input": 6.0, "min_filter": -1.0, "max_filter": 1.0}
    ranges |= {"min_freezed_output": 0.0, "max_freezed_output": 200.0}
    return {"input": x, "filter": weights, **ranges, **_DENSE}


_LAYERS: dict[str, Drawer] = {
    "MatMul": _product,
    "FusedResizeAndPadConv2D": _enlargement,
    "QuantizedConv2DAndReluAndRequantize": _bytes,
}


def layers(op: str, seed: int = 0) -> Iterator[Case]:
    """All but the first operand are constants."""
    if op in _LAYERS:
        arguments = _LAYERS[op](Draw(generator(seed, f"{op} layer", 0), large=True))
        yield Case.from_reference(op, f"layer{seed}", arguments, list(arguments)[1:])
