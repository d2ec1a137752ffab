"""Drawn cases for XLA's primitives."""

import math

import numpy as np

from opkiln.conformance.cases.basic import shape
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.dialects.tensorflow.xla_protos import ConvDimensionNumbers, DotDimensionNumbers, PrecisionConfig
from opkiln.signature import DTYPES, NUMBERS, Array, DType, dtypes

_MIXED = [
    *("int8 int8 int32", "uint8 int8 int32", "uint8 uint8 uint32", "int16 int8 int64", "int8 int8 float32"),
    *("float16 float16 float32", "bfloat16 bfloat16 float32", "float32 float32 bfloat16", "float32 float32 float64"),
    *("float32 float16 float32", "float32 int8 float32", "complex64 float32 complex64", "int32 int32 int8"),
]


def _types(draw: Draw, is_v2: bool) -> tuple[DType, DType, Arguments]:
    """The dtypes of the operands, and the attribute for the result's."""
    lhs, rhs, result = dtypes(draw.one_of(*_MIXED)) if is_v2 and draw.chance(0.7) else (draw.dtype(NUMBERS),) * 3
    return lhs, rhs, {"preferred_element_type": result} if is_v2 else {}


def _precision(draw: Draw) -> bytes:
    return draw.one_of(b"", b"", PrecisionConfig("HIGHEST", "HIGHEST").SerializeToString())


def _conv(draw: Draw, is_v2: bool) -> Arguments:
    rank, (lhs_type, rhs_type, attributes) = draw.mostly(2, 0, 3 if draw.large else 4), _types(draw, is_v2)
    letters, (groups, depth, outputs), batches = "WXYZ"[:rank], draw.groups(), 1
    if is_v2 and groups == 1:
        batches = attributes["batch_group_count"] = draw.mostly(1, 2, 3)
    usual = (f"N{letters}C", f"{letters}IO", f"N{letters}C")
    lhs, rhs, out = ("".join(draw.rng.permutation(list(text))) if draw.chance(0.4) else text for text in usual)
    image = {"N": batches * draw.batch(), "C": groups * depth} | {letter: draw.extent(rank) for letter in letters}
    kernel = {"I": depth, "O": batches * groups * outputs} | {letter: draw.mostly(3, 1, 7 - rank) for letter in letters}
    is_plain = draw.large and draw.chance(0.4)
    steps = [[1 if is_plain else draw.mostly(1, 1, most) for _ in letters] for most in (3, 2, 3)]
    return attributes | {
        "lhs": draw.data([image[letter] for letter in lhs], lhs_type),
        "rhs": draw.array([kernel[letter] for letter in rhs], rhs_type),
        **dict(zip(("window_strides", "lhs_dilation", "rhs_dilation"), steps, strict=True)),
        "padding": [[draw.mostly(1, -2, 4) for _ in "ab"] for _ in letters],
        "feature_group_count": groups,
        "dimension_numbers": ConvDimensionNumbers(lhs, rhs, out).SerializeToString(),
        "precision_config": _precision(draw),
    }


def _split(draw: Draw) -> Arguments:
    sizes = shape(draw)
    counts = [draw.mostly(1, 2, 3) for _ in sizes]
    paddings = [-size % count + count * draw.mostly(0, 0, 2) for size, count in zip(sizes, counts, strict=True)]
    x = draw.data(sizes, draw.dtype(DTYPES))
    return {"input": x, "N": math.prod(counts), "num_splits": counts, "paddings": paddings * any(paddings)}


def _dot(draw: Draw, is_v2: bool) -> Arguments:
    batch, summed, rows, columns = (letters[: draw.mostly(1, 0, 2)] for letters in ("ab", "kl", "mn", "pq"))
    sizes = {letter: draw.extent(3) for letter in "abklmnpq"} | {"a": draw.batch(), "k": draw.channels()}
    lhs, rhs = ("".join(draw.rng.permutation(list(batch + summed + own))) for own in (rows, columns))
    lhs_type, rhs_type, attributes = _types(draw, is_v2)
    return attributes | {
        "lhs": draw.data([sizes[letter] for letter in lhs], lhs_type),
        "rhs": draw.array([sizes[letter] for letter in rhs], rhs_type),
        "dimension_numbers": DotDimensionNumbers(lhs, rhs, batch[:: draw.one_of(1, -1)]).SerializeToString(),
        "precision_config": _precision(draw),
    }


def _concat(draw: Draw) -> Arguments:
    sizes, dtype = shape(draw), draw.dtype(DTYPES)
    counts = [draw.mostly(1, 2, 3) if axis < 3 else 1 for axis in range(len(sizes))]
    paddings = [draw.mostly(0, 0, size * count) for size, count in zip(sizes, counts, strict=True)]
    inputs = [draw.data(sizes, dtype) for _ in range(math.prod(counts))]
    return {"inputs": inputs, "num_concats": counts, "paddings": paddings * any(paddings)}


def _pad(draw: Draw) -> Arguments:
    sizes, dtype = shape(draw), draw.dtype(DTYPES)
    gaps, low = ([draw.mostly(0, least, 3) for _ in sizes] for least in (0, -3))
    dilated = [size + gap * max(size - 1, 0) for size, gap in zip(sizes, gaps, strict=True)]
    high = [max(draw.between(-3, 3), -size - before) for size, before in zip(dilated, low, strict=True)]
    edges = {"padding_low": low, "padding_high": high, "padding_interior": gaps}
    return {"input": draw.data(sizes, dtype), "padding_value": draw.array([], dtype)} | edges


def _block(draw: Draw) -> tuple[Array, Array, list[int]]:
    """A tensor, a start that may lie far outside it, and the size of a block that fits in it."""
    sizes, index = shape(draw), draw.one_of(*dtypes("int32 int64"))
    starts = np.array([draw.between(-2, size + 1) for size in sizes], index)
    block = [draw.between(min(size, 1) if draw.chance(0.95) else 0, size) for size in sizes]
    return draw.data(sizes, draw.dtype(DTYPES)), draw.array([len(sizes)], index) if draw.chance(0.2) else starts, block


def _dynamic_slice(draw: Draw) -> Arguments:
    x, starts, block = _block(draw)
    return {"input": x, "start_indices": starts, "size_indices": np.array(block, starts.dtype)}


def _dynamic_update(draw: Draw) -> Arguments:
    x, starts, block = _block(draw)
    return {"input": x, "update": draw.data(block, x.dtype), "indices": starts}


GENERATORS: dict[str, CaseGenerator] = {
    "XlaConcatND": _concat,
    "XlaConv": lambda draw: _conv(draw, is_v2=False),
    "XlaConvV2": lambda draw: _conv(draw, is_v2=True),
    "XlaDot": lambda draw: _dot(draw, is_v2=False),
    "XlaDotV2": lambda draw: _dot(draw, is_v2=True),
    "XlaDynamicSlice": _dynamic_slice,
    "XlaDynamicUpdateSlice": _dynamic_update,
    "XlaPad": _pad,
    "XlaSplitND": _split,
}
EXACT = {"XlaConcatND", "XlaDynamicSlice", "XlaDynamicUpdateSlice", "XlaPad", "XlaSplitND"}
