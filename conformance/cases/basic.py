"""Drawn cases for arithmetic and data movement."""

from opkiln.conformance.cases.draw import Arguments, Draw, Drawer
from opkiln.signature import DTYPES, FLOATS, INTEGERS, NUMBERS


def shape(draw: Draw, least_rank: int = 0) -> list[int]:
    rank = draw.between(least_rank, 4)
    return [draw.extent(rank) for _ in range(rank)]


def _add(draw: Draw) -> Arguments:
    sizes, dtype = shape(draw), draw.dtype(NUMBERS)
    shapes = [[draw.mostly(n, 1, 1) for n in sizes[draw.mostly(0, 0, len(sizes)) :]] for _ in "xy"]
    return {"x": draw.data(shapes[0], dtype), "y": draw.data(shapes[1], dtype)}


def _bias_add(draw: Draw) -> Arguments:
    sizes, dtype, data_format = shape(draw, 2), draw.dtype(NUMBERS), draw.one_of("NHWC", "NCHW")
    bias = draw.array([sizes[1 if data_format == "NCHW" else -1]], dtype)
    return {"value": draw.data(sizes, dtype), "bias": bias, "data_format": data_format}


def _mean(draw: Draw) -> Arguments:
    sizes = shape(draw, 1)
    axes = [axis - len(sizes) * draw.chance(0.3) for axis in range(len(sizes)) if draw.chance(0.5)]
    # Off centre, so that a lone mean is not all rounding error.
    x = draw.data(sizes, draw.dtype(FLOATS + INTEGERS))
    return {"input": x + x.dtype.type(1), "axis": axes, "keep_dims": draw.chance(0.5)}


def matmul_shapes(draw: Draw) -> tuple[list[int], list[int], Arguments]:
    rows, depth, columns = (
        draw.batch() * draw.extent(),
        draw.channels() * draw.mostly(1, 1, 20),
        draw.channels(),
    )
    flip_a, flip_b = draw.chance(0.3), draw.chance(0.3)
    a, b = [rows, depth][:: -1 if flip_a else 1], [depth, columns][:: -1 if flip_b else 1]
    return a, b, {"transpose_a": flip_a, "transpose_b": flip_b}


def _matmul(draw: Draw) -> Arguments:
    (a, b, flips), dtype = matmul_shapes(draw), draw.dtype(NUMBERS)
    return {"a": draw.data(a, dtype), "b": draw.array(b, dtype), **flips}


def _pad(draw: Draw) -> Arguments:
    sizes = [draw.batch(), *shape(draw)]
    return {"input": draw.data(sizes, draw.dtype(DTYPES)), "paddings": [draw.several(2, 0, 2) for _ in sizes]}


def mirror(draw: Draw, sizes: list[int]) -> Arguments:
    mode = draw.one_of("REFLECT", "SYMMETRIC")
    return {"mode": mode, "paddings": [draw.several(2, 0, min(4, n - (mode == "REFLECT"))) for n in sizes]}


def _mirror_pad(draw: Draw) -> Arguments:
    sizes = shape(draw, 1)
    return {"input": draw.data(sizes, draw.dtype(DTYPES)), **mirror(draw, sizes)}


DRAWERS: dict[str, Drawer] = {
    "Add": _add,
    "AddV2": _add,
    "BiasAdd": _bias_add,
    "Identity": lambda draw: {"input": draw.data(shape(draw), draw.dtype(DTYPES))},
    "MatMul": _matmul,
    "Mean": _mean,
    "MirrorPad": _mirror_pad,
    "Pad": _pad,
    "Relu": lambda draw: {"features": draw.data(shape(draw), draw.dtype(FLOATS + INTEGERS))},
}
EXACT = {"Identity", "MirrorPad", "Pad", "Relu"}
