"""Drawn cases for the ops on shapes, and those that move data by them."""

import math
from functools import partial

import numpy as np

from opkiln import reference
from opkiln.conformance.cases.basic import shape, some_axes, some_axis
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.elementwise import broadcasting
from opkiln.signature import DTYPES, FLOATS, Array, dtypes


def anything(draw: Draw, least_rank: int = 0) -> Array:
    return draw.data(shape(draw, least_rank), draw.dtype(DTYPES))


def _out_type(draw: Draw) -> Arguments:
    return {"out_type": draw.one_of("int32", "int64")}


def _ensure_shape(draw: Draw) -> Arguments:
    x = anything(draw)
    return {"input": x, "shape": [draw.one_of(size, None) for size in x.shape]}


def _reshape(draw: Draw) -> Arguments:
    x = anything(draw)
    factors, cut = draw.rng.permutation([*x.shape, 1]).tolist(), draw.between(0, x.ndim)
    sizes = [math.prod(factors[:cut]), *factors[cut:]]
    if draw.chance(0.6):
        sizes[draw.between(0, len(sizes) - 1)] = -1
    return {"tensor": x, "shape": sizes}


def _squeeze(draw: Draw) -> Arguments:
    sizes = [draw.one_of(size, 1) for size in shape(draw)]
    axes = [axis for axis in some_axes(draw, len(sizes)) if sizes[axis] == 1]
    return {"input": draw.data(sizes, draw.dtype(DTYPES)), "axis": axes}


def _expand(draw: Draw) -> Arguments:
    x = anything(draw)
    return {"input": x, "axis": some_axis(draw, x.ndim + 1)}


def _broadcast_to(draw: Draw) -> Arguments:
    first, second = broadcasting(draw, 2)
    return {"input": draw.data(first, draw.dtype(DTYPES)), "shape": list(np.broadcast_shapes(first, second))}


def _range(draw: Draw) -> Arguments:
    dtype = draw.one_of(*dtypes("int32 int64 float32 float64"))
    unit, direction = draw.one_of(0.1, 0.25) if dtype in FLOATS else 1, draw.one_of(1, -1)
    start, length, step = draw.between(-9, 9), draw.between(0, 20000 if draw.large else 20), draw.between(1, 4)
    numbers = {"start": start, "limit": start + direction * length, "delta": direction * step}
    return {name: np.array(number * unit, dtype) for name, number in numbers.items()}


def _linspace(draw: Draw) -> Arguments:
    start, stop = draw.rng.uniform(-9, 9, 2).astype(draw.dtype(dtypes("float32 float64")))
    return {"start": np.array(start), "stop": np.array(stop), "num": max(1, draw.extent(1))}


def _two_shapes(draw: Draw) -> Arguments:
    dtype = draw.one_of("int32", "int64")
    return {name: np.array(sizes, dtype) for name, sizes in zip(("s0", "s1"), broadcasting(draw, 2), strict=True)}


def _list_difference(draw: Draw) -> Arguments:
    x, y = draw.rng.integers(-4, 5, (2, draw.extent())).astype(draw.one_of("int32", "int64"))
    return {"x": x, "y": y[1:], "out_idx": draw.one_of("int32", "int64")}


def _pad(draw: Draw) -> Arguments:
    sizes = [draw.batch(), *shape(draw)]
    return {"input": draw.data(sizes, draw.dtype(DTYPES)), "paddings": [draw.several(2, 0, 2) for _ in sizes]}


def _pad_v2(draw: Draw) -> Arguments:
    arguments = _pad(draw)
    return arguments | {"constant_values": draw.data([], arguments["input"].dtype)}


def _transpose(draw: Draw) -> Arguments:
    x = anything(draw)
    return {"x": x, "perm": draw.rng.permutation(x.ndim).tolist()}


def _reverse(draw: Draw) -> Arguments:
    x = anything(draw)
    return {"tensor": x, "axis": some_axes(draw, x.ndim)}


def _roll(draw: Draw) -> Arguments:
    x, count = anything(draw, 1), draw.between(1, 3)
    return {"input": x, "shift": draw.several(count, -20, 20), "axis": [some_axis(draw, x.ndim) for _ in range(count)]}


def _tile(draw: Draw) -> Arguments:
    x = anything(draw)
    return {"input": x, "multiples": [draw.batch() for _ in x.shape]}


def _parts(draw: Draw) -> tuple[list[list[int]], int]:
    """Shapes that differ along one axis, and that axis."""
    sizes = shape(draw, 1)
    axis = some_axis(draw, len(sizes))
    lengths = [draw.mostly(draw.extent(), 0, 1) for _ in range(draw.between(2, 4))]
    return [[length if i == axis % len(sizes) else n for i, n in enumerate(sizes)] for length in lengths], axis


def _concat(axis_name: str, draw: Draw) -> Arguments:
    (shapes, axis), dtype = _parts(draw), draw.dtype(DTYPES)
    return {"values": [draw.data(sizes, dtype) for sizes in shapes], axis_name: axis}


def _concat_offset(draw: Draw) -> Arguments:
    shapes, axis = _parts(draw)
    return {"concat_dim": axis, "shape": list(np.array(shapes, draw.one_of("int32", "int64")))}


def _pack(draw: Draw) -> Arguments:
    x = anything(draw)
    others = [draw.data(x.shape, x.dtype) for _ in range(draw.between(0, 3))]
    return {"values": [x, *others], "axis": some_axis(draw, x.ndim + 1)}


def _unpack(draw: Draw) -> Arguments:
    sizes, count = shape(draw), draw.between(1, 4)
    sizes.insert(axis := draw.between(0, len(sizes)), count)
    return {"value": draw.data(sizes, draw.dtype(DTYPES)), "num": count, "axis": axis - len(sizes) * draw.chance(0.3)}


def _split(draw: Draw) -> Arguments:
    sizes, count = shape(draw, 1), draw.between(1, 4)
    sizes[axis := some_axis(draw, len(sizes))] *= count
    return {"axis": axis, "value": draw.data(sizes, draw.dtype(DTYPES)), "num_split": count}


def _split_v(draw: Draw) -> Arguments:
    shapes, axis = _parts(draw)
    sizes, lengths = shapes[0].copy(), [part[axis] for part in shapes]
    sizes[axis] = sum(lengths)
    if draw.chance(0.5):
        lengths[draw.between(0, len(lengths) - 1)] = -1
    x = draw.data(sizes, draw.dtype(DTYPES))
    return {"value": x, "size_splits": lengths, "axis": axis, "num_split": len(lengths)}


def _slice(draw: Draw) -> Arguments:
    x = anything(draw)
    begin = [draw.between(0, size // 2) for size in x.shape]
    rests = [size - start for size, start in zip(x.shape, begin, strict=True)]
    return {"input": x, "begin": begin, "size": [draw.one_of(-1, rest, draw.between(0, rest)) for rest in rests]}


def _strided_slice(draw: Draw) -> Arguments:
    x = anything(draw, 1)
    entries: list[int | str] = list(x.shape[: draw.mostly(x.ndim, 1, x.ndim)])
    if draw.chance(0.3):
        cut = draw.between(0, x.ndim)
        entries = [*x.shape[:cut], "ellipsis", *x.shape[draw.between(cut, x.ndim) :]]
    if draw.chance(0.3):
        entries.insert(draw.between(0, len(entries)), "new_axis")
    masks, rows = dict.fromkeys(("begin", "end", "ellipsis", "new_axis", "shrink_axis"), 0), []
    for i, entry in enumerate(entries):
        masks["begin"] |= draw.chance(0.4) << i
        masks["end"] |= draw.chance(0.4) << i
        if isinstance(entry, str):
            masks[entry] |= 1 << i
            rows.append([0, 0, 1])
        elif entry and draw.chance(0.2):
            masks["shrink_axis"] |= 1 << i
            rows.append([start := some_axis(draw, entry), start + 1, 1])
        else:
            ends = [draw.between(-2, entry // 2), draw.between(entry // 2, entry + 2)]
            step = draw.one_of(1, 1, 2, 3, -1, -2)
            rows.append([*(end - entry * draw.chance(0.3) for end in ends[:: 1 if step > 0 else -1]), step])
    begin, end, strides = map(list, zip(*rows, strict=True))
    return {"input": x, "begin": begin, "end": end, "strides": strides, **{f"{k}_mask": v for k, v in masks.items()}}


def _strided_slice_gradient(draw: Draw) -> Arguments:
    arguments = _strided_slice(draw)
    dy = reference.StridedSlice(**arguments)
    return {"shape": list(arguments.pop("input").shape), "dy": dy, **arguments}


GENERATORS: dict[str, CaseGenerator] = {
    **dict.fromkeys(("Identity", "Snapshot", "StopGradient", "Rank"), lambda draw: {"input": anything(draw)}),
    **dict.fromkeys(("Shape", "Size"), lambda draw: {"input": anything(draw), **_out_type(draw)}),
    **dict.fromkeys(("ZerosLike", "OnesLike"), lambda draw: {"x": anything(draw)}),
    **dict.fromkeys(("BroadcastArgs", "BroadcastGradientArgs"), _two_shapes),
    **dict.fromkeys(("Transpose", "ConjugateTranspose"), _transpose),
    "BroadcastTo": _broadcast_to,
    "CheckNumerics": lambda draw: {
        "tensor": draw.rng.random(shape(draw, 1)).astype(draw.dtype(FLOATS)),
        "message": "x",
    },
    "Concat": partial(_concat, "concat_dim"),
    "ConcatOffset": _concat_offset,
    "ConcatV2": partial(_concat, "axis"),
    "EnsureShape": _ensure_shape,
    "ExpandDims": _expand,
    "Fill": lambda draw: {"dims": shape(draw), "value": draw.data([], draw.dtype(DTYPES))},
    "LinSpace": _linspace,
    "ListDiff": _list_difference,
    "Pack": _pack,
    "Pad": _pad,
    "PadV2": _pad_v2,
    "PreventGradient": lambda draw: {"input": anything(draw), "message": "no gradient"},
    "Range": _range,
    "Reshape": _reshape,
    "ReverseV2": _reverse,
    "Roll": _roll,
    "ShapeN": lambda draw: {"input": _concat("axis", draw)["values"], **_out_type(draw)},
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split_v,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_gradient,
    "Tile": _tile,
    "Unpack": _unpack,
    "Where": lambda draw: {"condition": draw.array(shape(draw, 1), draw.one_of("bool", "float32", "int8"))},
}
EXACT = GENERATORS.keys() - {"LinSpace", "Range"}
