"""Drawn cases for counts of values in bins."""

import numpy as np

from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.signature import dtypes

_AMOUNTS = dtypes("float32 float64 int32 int64")


def _bins(draw: Draw, name: str, dtype: str) -> Arguments:
    shape, size = [draw.batch(), draw.extent()][draw.between(0, 1) :], draw.channels()
    weights = draw.array(draw.one_of(shape, [0]), draw.dtype(_AMOUNTS))
    return {name: draw.indices(shape, size + 2).astype(dtype), "size": np.array(size, dtype), "weights": weights}


def _histogram(draw: Draw) -> Arguments:
    dtype, low = draw.dtype(_AMOUNTS), draw.between(-20, 5)
    # Coarse values, many of which lie on an edge.
    values = (draw.array([draw.batch(), draw.extent(), draw.between(1, 4)], "float32") * 16).astype(dtype)
    limits = np.array([low, low + draw.between(1, 30)], dtype)
    return {"values": values, "value_range": limits, "nbins": draw.between(1, 20), "dtype": draw.dtype(_AMOUNTS[2:])}


GENERATORS: dict[str, CaseGenerator] = {
    "Bincount": lambda draw: _bins(draw, "arr", "int32"),
    "DenseBincount": lambda draw: (
        _bins(draw, "input", draw.one_of("int32", "int64")) | {"binary_output": draw.chance(0.4)}
    ),
    "HistogramFixedWidth": _histogram,
}
