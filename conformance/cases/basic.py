"""Shapes and axes for drawn cases, and cases for mirrored padding, matrix products and biases."""

from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.signature import DTYPES, NUMBERS


def shape(draw: Draw, least_rank: int = 0) -> list[int]:
    rank = draw.between(least_rank, 4)
    return [draw.extent(rank) for _ in range(rank)]


def some_axis(draw: Draw, rank: int) -> int:
    return draw.between(0, rank - 1) - rank * draw.chance(0.3)


def some_axes(draw: Draw, rank: int) -> list[int]:
    return [axis - rank * draw.chance(0.3) for axis in draw.rng.permutation(rank).tolist() if draw.chance(0.5)]


def _bias_add(draw: Draw) -> Arguments:
    sizes, dtype, data_format = shape(draw, 2), draw.dtype(NUMBERS), draw.one_of("NHWC", "NCHW")
    bias = draw.array([sizes[1 if data_format == "NCHW" else -1]], dtype)
    return {"value": draw.data(sizes, dtype), "bias": bias, "data_format": data_format}


def _bias_add_v1(draw: Draw) -> Arguments:
    sizes, dtype = shape(draw, 2), draw.dtype(NUMBERS)
    return {"value": draw.data(sizes, dtype), "bias": draw.array(sizes[-1:], dtype)}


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


def mirror(draw: Draw, sizes: list[int]) -> Arguments:
    mode = draw.one_of("REFLECT", "SYMMETRIC")
    return {"mode": mode, "paddings": [draw.several(2, 0, min(4, n - (mode == "REFLECT"))) for n in sizes]}


def _mirror_pad(draw: Draw) -> Arguments:
    sizes = shape(draw, 1)
    return {"input": draw.data(sizes, draw.dtype(DTYPES)), **mirror(draw, sizes)}


GENERATORS: dict[str, CaseGenerator] = {
    "BiasAdd": _bias_add,
    "BiasAddV1": _bias_add_v1,
    "MatMul": _matmul,
    "MirrorPad": _mirror_pad,
}
EXACT = {"MirrorPad"}
