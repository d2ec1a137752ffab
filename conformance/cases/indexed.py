"""Drawn cases for the ops that pick or place elements by their indices."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opkiln import reference
from opkiln.conformance.cases.arrays import anything
from opkiln.conformance.cases.basic import shape, some_axis
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.elementwise import dtypes_of
from opkiln.conformance.cases.reductions import terms
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import DTYPES, NUMBERS, Array


def _filled(draw: Draw, least_rank: int = 1) -> list[int]:
    """A shape that has something to point at."""
    return [max(size, 1) for size in shape(draw, least_rank)]


def _picks(draw: Draw, least_rank: int = 0) -> list[int]:
    return [draw.batch(), draw.between(1, 6)][: draw.between(least_rank, 2)]


def _gather(draw: Draw) -> Arguments:
    sizes = _filled(draw)
    return {"params": draw.data(sizes, draw.dtype(DTYPES)), "indices": draw.indices(_picks(draw), sizes[0])}


def _gather_v2(draw: Draw) -> Arguments:
    sizes = _filled(draw)
    axis = some_axis(draw, len(sizes))
    shared = draw.between(0, axis % len(sizes))
    indices = draw.indices(sizes[:shared] + _picks(draw), sizes[axis])
    return {"params": draw.data(sizes, draw.dtype(DTYPES)), "indices": indices, "axis": axis, "batch_dims": shared}


def _vectors(draw: Draw, picks: Sequence[int], sizes: Sequence[int]) -> Arguments:
    """Index vectors, of which some may be out of range if the op is told to pass those over."""
    slack = draw.chance(0.3)
    indices = draw.indices([*picks, len(sizes)], np.array(sizes, int) + 2 * slack) - slack
    return {"indices": indices, "bad_indices_policy": "IGNORE" if slack else ""}


def _gather_nd(draw: Draw) -> Arguments:
    sizes = _filled(draw)
    vectors = _vectors(draw, _picks(draw), sizes[: draw.between(0, len(sizes))])
    return {"params": draw.data(sizes, draw.dtype(DTYPES)), **vectors}


def _scatter(op: str, draw: Draw) -> Arguments:
    sizes, picks = _filled(draw), _picks(draw, 1)
    depth, dtype = draw.between(1, len(sizes)), draw.dtype(NUMBERS if op == "ScatterNd" else dtypes_of(op))
    # Where TensorFlow compares with a NaN, the result depends on the order and on the place in the row.
    make = draw.array if op.endswith(("Max", "Min")) else draw.data
    updates = make(picks + sizes[depth:], dtype)
    if op.endswith(("Max", "Min")):
        updates = np.where(updates == updates, updates, dtype.type(1))
    target = {"shape": sizes} if op == "ScatterNd" else {"tensor": make(sizes, dtype)}
    vectors = _vectors(draw, picks, sizes[:depth])
    if op == "ScatterNd":
        vectors["indices"] = vectors["indices"].astype(np.int32)
    return {"updates": updates, **target, **vectors}


def _unsorted_segments(op: str, draw: Draw) -> Arguments:
    picks, count = _picks(draw, 1), draw.between(1, 5)
    data = terms(draw, picks + shape(draw)[:2], draw.dtype(dtypes_of(op)), op)
    return {"data": data, "segment_ids": draw.indices(picks, count + 1) - 1, "num_segments": count}


def _segments(op: str, draw: Draw) -> Arguments:
    rows = draw.extent()
    data = terms(draw, [rows, *_filled(draw, 0)[:2]], draw.dtype(dtypes_of(op)), op)
    return {"data": data, "segment_ids": np.sort(draw.indices([rows], 6))}


def _one_hot(draw: Draw) -> Arguments:
    picks, depth, dtype = _picks(draw), draw.channels(), draw.dtype(DTYPES)
    indices = (draw.indices(picks, depth + 2) - 1).astype(draw.one_of("int32", "int64", "uint8", "int8"))
    values = {"on_value": draw.data([], dtype), "off_value": draw.data([], dtype)}
    return {"indices": np.asarray(indices), "depth": depth, "axis": draw.between(-1, len(picks)), **values}


def _reverse_sequence(draw: Draw) -> Arguments:
    x = anything(draw, 2)
    batch, along = draw.rng.permutation(x.ndim)[:2].tolist()
    lengths = draw.indices([x.shape[batch]], x.shape[along] + 1)
    return {"input": x, "seq_lengths": lengths, "seq_dim": along, "batch_dim": batch}


def _stitch(draw: Draw) -> Arguments:
    """Every row is named: TensorFlow leaves any other as it finds it in memory."""
    row, dtype, count = shape(draw)[:2], draw.dtype(DTYPES), draw.between(1, 6)
    indices = [draw.rng.permutation(count).astype("i"), np.asarray(draw.indices(_picks(draw), count), "i")]
    return {"indices": indices, "data": [draw.data([*part.shape, *row], dtype) for part in indices]}


def _matrices(draw: Draw) -> Array:
    return draw.data([*_picks(draw), max(1, draw.extent()), max(1, draw.extent())], draw.dtype(DTYPES))


def _band(op: str, draw: Draw) -> Arguments:
    """The arguments of all the ops on diagonals, of which each takes some."""
    x, align = _matrices(draw), draw.one_of("LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT")
    (rows, columns), padding_value = x.shape[-2:], draw.data([], x.dtype)
    k = sorted(draw.several(draw.between(1, 2), 1 - rows, columns - 1)) if "k" in OPS[op].parameters else [0]
    diagonal = draw.data(reference.MatrixDiagPartV3(input=x, k=k, padding_value=padding_value).shape, x.dtype)
    sizes = draw.one_of({"num_rows": rows, "num_cols": columns}, {"num_rows": -1, "num_cols": -1})
    every = {"input": x, "diagonal": diagonal, "k": k, "padding_value": padding_value, "align": align, **sizes}
    return {name: every[name] for name in OPS[op].parameters}


def _band_part(draw: Draw) -> Arguments:
    x = _matrices(draw)
    return {"input": x, "num_lower": draw.between(-1, x.shape[-2]), "num_upper": draw.between(-1, x.shape[-1])}


def _diagonal_shape(draw: Draw) -> list[int]:
    return [draw.extent(4) for _ in range(draw.between(1, 2))]


_SCATTERS = ("ScatterNd", *(f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub", "Max", "Min")))
_KINDS = ("Sum", "Prod", "Max", "Min")
_BANDS = [f"Matrix{kind}{version}" for kind in ("Diag", "DiagPart", "SetDiag") for version in ("", "V2", "V3")]
GENERATORS: dict[str, CaseGenerator] = {
    **{op: partial(_scatter, op) for op in _SCATTERS},
    **{f"UnsortedSegment{kind}": partial(_unsorted_segments, f"UnsortedSegment{kind}") for kind in _KINDS},
    **{f"Segment{kind}": partial(_segments, f"Segment{kind}") for kind in (*_KINDS, "Mean")},
    **{op: partial(_band, op) for op in _BANDS},
    "Diag": lambda draw: {"diagonal": draw.data(_diagonal_shape(draw), draw.dtype(dtypes_of("Diag")))},
    "DiagPart": lambda draw: {"input": draw.data(_diagonal_shape(draw) * 2, draw.dtype(dtypes_of("Diag")))},
    "DynamicStitch": _stitch,
    "Gather": _gather,
    "GatherNd": _gather_nd,
    "GatherV2": _gather_v2,
    "InvertPermutation": lambda draw: {"x": draw.rng.permutation(draw.extent(1)).astype(draw.one_of("i4", "i8"))},
    "MatrixBandPart": _band_part,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
}
EXACT = {op for op in GENERATORS if not op.endswith(("ScatterNd", "Add", "Sub", "Sum", "Prod", "Mean"))}
