"""Drawn cases for quantized ops. Codes take their whole range, where a saturating multiply goes wrong."""

import math
from functools import partial
from typing import Any

import numpy as np

from opkiln import reference
from opkiln.conformance.cases.basic import matmul_shapes, shape
from opkiln.conformance.cases.draw import Arguments, Draw, Drawer
from opkiln.conformance.cases.images import explicit_paddings, window
from opkiln.dialects.ops import OPS


def _range(draw: Draw, name: str, size: float, sizes: Any = ()) -> Arguments:
    low, high = (np.asarray(size * draw.rng.uniform(least, 1, sizes), np.float32) for least in (0, 0.3))
    return {f"min_{name}": np.asarray(-low * draw.chance(0.6)), f"max_{name}": high}


def _modes(draw: Draw, sizes: list[int]) -> Arguments:
    mode = draw.one_of("MIN_COMBINED", "MIN_FIRST", "SCALED")
    axis = -1 if mode == "MIN_FIRST" else draw.mostly(-1, -1, len(sizes) - 1)
    bounds = _range(draw, "range", 3, [sizes[axis]] if axis >= 0 else [])
    return bounds | {"mode": mode, "axis": axis, "narrow_range": draw.chance(0.3)}


def _quantize(draw: Draw) -> Arguments:
    sizes = shape(draw)
    arguments = _modes(draw, sizes) | {"T": draw.one_of("quint8", "qint8", "quint16", "qint16")}
    if arguments["mode"] == "SCALED":
        arguments["round_mode"] = draw.one_of("HALF_TO_EVEN", "HALF_AWAY_FROM_ZERO")
    return arguments | {"input": draw.array(sizes, "float32")}


def _dequantize(draw: Draw) -> Arguments:
    sizes = [*shape(draw), 4]
    codes = draw.array(sizes, draw.one_of("quint8", "qint8", "quint16", "qint16", "qint32"))
    return _modes(draw, sizes) | {"input": codes, "dtype": draw.one_of("float32", "float32", "bfloat16")}


def _max_pool(draw: Draw) -> Arguments:
    taps, sizes, attributes = window(draw, dilates=False)
    codes = draw.array([draw.batch(), *sizes, draw.channels()], draw.one_of("quint8", "qint8"))
    return attributes | _range(draw, "input", 3) | {"input": codes, "ksize": [1, *taps, 1]}


def _fused(draw: Draw, lhs: str, rhs: str, terms: int, channels: int) -> Arguments:
    """A bias, and ranges that spread sums of so many terms over the output's codes."""
    spread = math.sqrt(terms) * 0.4
    floats = draw.array([channels], "float32") * np.float32(spread / 4)
    return {
        "bias": floats if draw.chance(0.5) else (floats * 30000).astype(np.int32),
        **_range(draw, lhs, 1),
        **_range(draw, rhs, 1, draw.one_of([], [channels])),
        **_range(draw, "freezed_output", spread),
    }


def _convolution(op: str, draw: Draw) -> Arguments:
    (taps, sizes, arguments), (groups, depth, outputs) = window(draw), draw.groups()
    if draw.chance(0.3):
        arguments["padding_list"] = explicit_paddings(draw, "NHWC", [2, 2])
    sums = "Sum" in op
    arguments |= _fused(draw, "input", "filter", math.prod(taps) * depth, groups * outputs) | {
        "input": draw.array(
            [draw.batch(), *sizes, groups * depth], draw.one_of("quint8", "quint8" if sums else "qint8")
        ),
        "filter": draw.array([*taps, depth, groups * outputs], "qint8"),
        "out_type": draw.one_of("quint8", "quint8" if sums else "qint8"),
    }
    if "Bias" not in op:
        del arguments["bias"]
    if sums:
        y = reference.QuantizedConv2DWithBiasAndRequantize(**arguments).output
        arguments["summand"] = draw.array(y.shape, "qint8" if "Signed" in op else "quint8")
        arguments |= _range(draw, "summand", float(arguments["max_freezed_output"]) / 2)
    return arguments


def _matmul(op: str, draw: Draw) -> Arguments:
    a, b, flips = matmul_shapes(draw)
    depth, columns = b[:: -1 if flips["transpose_b"] else 1]
    return {
        "a": draw.array(a, "quint8"),
        "b": draw.array(b, "qint8"),
        "Toutput": "float32" if op.endswith("Dequantize") else "quint8",
        "input_quant_mode": draw.one_of("MIN_FIRST", "SCALED"),
        **flips,
        **_fused(draw, "a", "b", depth, columns),
    }


DRAWERS: dict[str, Drawer] = {
    "QuantizeV2": _quantize,
    "Dequantize": _dequantize,
    "QuantizedMaxPool": _max_pool,
    **{op: partial(_convolution, op) for op in OPS if op.startswith("QuantizedConv2D")},
    **{op: partial(_matmul, op) for op in OPS if op.startswith("QuantizedMatMul")},
}
EXACT = {"QuantizedMaxPool"}
