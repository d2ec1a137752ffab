"""Drawn cases for XLA's primitives."""

import math

from opkiln import ConvDimensionNumbers, PrecisionConfig
from opkiln.conformance.cases.basic import shape
from opkiln.conformance.cases.draw import Arguments, Draw, Drawer
from opkiln.signature import DTYPES, NUMBERS


def _conv(draw: Draw) -> Arguments:
    rank, dtype = draw.mostly(2, 0, 3 if draw.large else 4), draw.dtype(NUMBERS)
    letters, (groups, depth, outputs) = "WXYZ"[:rank], draw.groups()
    usual = (f"N{letters}C", f"{letters}IO", f"N{letters}C")
    lhs, rhs, out = ("".join(draw.rng.permutation(list(text))) if draw.chance(0.4) else text for text in usual)
    image = {"N": draw.batch(), "C": groups * depth} | {letter: draw.extent(rank) for letter in letters}
    kernel = {"I": depth, "O": groups * outputs} | {letter: draw.mostly(3, 1, 7 - rank) for letter in letters}
    is_plain = draw.large and draw.chance(0.4)
    steps = [[1 if is_plain else draw.mostly(1, 1, most) for _ in letters] for most in (3, 2, 3)]
    return {
        "lhs": draw.data([image[letter] for letter in lhs], dtype),
        "rhs": draw.array([kernel[letter] for letter in rhs], dtype),
        **dict(zip(("window_strides", "lhs_dilation", "rhs_dilation"), steps, strict=True)),
        "padding": [[draw.mostly(1, -2, 4) for _ in "ab"] for _ in letters],
        "feature_group_count": groups,
        "dimension_numbers": ConvDimensionNumbers(lhs, rhs, out).SerializeToString(),
        "precision_config": draw.one_of(b"", b"", PrecisionConfig("HIGHEST", "HIGHEST").SerializeToString()),
    }


def _split(draw: Draw) -> Arguments:
    sizes = shape(draw)
    counts = [draw.mostly(1, 2, 3) for _ in sizes]
    paddings = [-size % count + count * draw.mostly(0, 0, 2) for size, count in zip(sizes, counts, strict=True)]
    x = draw.data(sizes, draw.dtype(DTYPES))
    return {"input": x, "N": math.prod(counts), "num_splits": counts, "paddings": paddings * any(paddings)}


DRAWERS: dict[str, Drawer] = {"XlaConv": _conv, "XlaSplitND": _split}
EXACT = {"XlaSplitND"}
