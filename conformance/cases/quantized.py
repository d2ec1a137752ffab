"""Drawn cases for QuantizeV2 and the oneDNN ops. Values take their whole range, where a saturating multiply fails."""

import math
from functools import partial
from typing import Any

import numpy as np

from opkiln import reference
from opkiln.conformance.cases.basic import matmul_shapes, shape
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.images import explicit_paddings, window
from opkiln.dialects.tensorflow.declare import Operand
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import DType


def drawn_range(draw: Draw, name: str, size: float, sizes: Any = ()) -> Arguments:
    low, high = (np.asarray(size * draw.rng.uniform(least, 1, sizes), np.float32) for least in (0, 0.3))
    return {f"min_{name}": np.asarray(-low * draw.chance(0.6)), f"max_{name}": high}


def _modes(draw: Draw, sizes: list[int]) -> Arguments:
    mode = draw.one_of("MIN_COMBINED", "MIN_FIRST", "SCALED")
    axis = -1 if mode == "MIN_FIRST" else draw.mostly(-1, -1, len(sizes) - 1)
    bounds = drawn_range(draw, "range", 3, [sizes[axis]] if axis >= 0 else [])
    return bounds | {"mode": mode, "axis": axis, "narrow_range": draw.chance(0.3)}


def _quantize(draw: Draw) -> Arguments:
    sizes = shape(draw)
    arguments = _modes(draw, sizes) | {"T": draw.one_of("quint8", "qint8", "quint16", "qint16")}
    if arguments["mode"] == "SCALED":
        arguments["round_mode"] = draw.one_of("HALF_TO_EVEN", "HALF_AWAY_FROM_ZERO")
    return arguments | {"input": draw.array(sizes, "float32")}


def _dequantize(draw: Draw) -> Arguments:
    sizes = [*shape(draw), 4]
    quantized = draw.array(sizes, draw.one_of("quint8", "qint8", "quint16", "qint16", "qint32"))
    return _modes(draw, sizes) | {"input": quantized, "dtype": draw.one_of("float32", "float32", "bfloat16")}


def _pool(draw: Draw) -> Arguments:
    taps, sizes, attributes = window(draw, dilates=False)
    quantized = draw.array([draw.batch(), *sizes, draw.channels()], draw.one_of("quint8", "qint8"))
    return attributes | drawn_range(draw, "input", 3) | {"input": quantized, "ksize": [1, *taps, 1]}


def _fused(draw: Draw, lhs: str, rhs: str, terms: int, channels: int) -> Arguments:
    """A bias, and ranges that spread sums of so many terms over the output's values."""
    deviation = math.sqrt(terms) * 0.4
    floats = draw.array([channels], "float32") * np.float32(deviation / 4)
    return {
        "bias": floats if draw.chance(0.5) else (floats * 30000).astype(np.int32),
        **drawn_range(draw, lhs, 1),
        **drawn_range(draw, rhs, 1, draw.one_of([], [channels])),
        **drawn_range(draw, "freezed_output", deviation),
    }


def _taken_by(op: str, arguments: Arguments) -> Arguments:
    taken = {name: value for name, value in arguments.items() if name in OPS[op].parameters}
    if "bias" in taken and taken["bias"].dtype not in _dtypes(op, "bias"):
        taken["bias"] = (taken["bias"] / 30000).astype(np.float32)
    return taken


def _dtypes(op: str, operand: str) -> tuple[DType, ...]:
    role = OPS[op].parameters[operand].role
    assert isinstance(role, Operand)
    return role.dtypes


def onednn_convolution(op: str, draw: Draw) -> Arguments:
    (taps, sizes, arguments), (groups, depth, outputs) = window(draw), draw.groups()
    weights = [depth, groups * outputs]
    if "Depthwise" in op:
        groups, depth, outputs = draw.channels(), 1, draw.mostly(1, 1, 3)
        weights = [groups, outputs]
    if draw.chance(0.3):
        arguments["padding_list"] = explicit_paddings(draw, "NHWC", [2, 2])
    inputs = _dtypes(op, "input")
    arguments |= _fused(draw, "input", "filter", math.prod(taps) * depth, groups * outputs) | {
        "input": draw.array([draw.batch(), *sizes, groups * depth], draw.one_of(*inputs)),
        "filter": draw.array([*taps, *weights], "qint8"),
        "out_type": draw.one_of(*inputs) if op.endswith("Requantize") else "qint32",
    }
    if "Sum" in op:
        y = reference.QuantizedConv2DWithBiasAndRequantize(**arguments).output
        arguments["summand"] = draw.array(y.shape, *_dtypes(op, "summand"))
        arguments |= drawn_range(draw, "summand", float(arguments["max_freezed_output"]) / 2)
    return _taken_by(op, arguments)


def _matmul(op: str, draw: Draw) -> Arguments:
    a, b, flips = matmul_shapes(draw)
    depth, columns = b[:: -1 if flips["transpose_b"] else 1]
    arguments = {
        "a": draw.array(a, "quint8"),
        "b": draw.array(b, "qint8"),
        "Toutput": "float32" if op.endswith("Dequantize") else "quint8" if op.endswith("Requantize") else "qint32",
        "input_quant_mode": draw.one_of("MIN_FIRST", "SCALED"),
    }
    return _taken_by(op, arguments | flips | _fused(draw, "a", "b", depth, columns))


def _channel_sums(draw: Draw) -> Arguments:
    channels = draw.channels()
    sums = draw.array([draw.batch(), draw.extent(), draw.extent(), channels], "qint32") >> 12
    low, high = drawn_range(draw, "input", 2**12 * 8, [channels]).values()
    return {"input": abs(sums) if draw.chance(0.3) else sums, "input_min": low, "input_max": high}


def _requantize_channels(draw: Draw) -> Arguments:
    top, dtype = np.float32(draw.rng.uniform(2, 8)), draw.one_of("quint8", "qint8")
    low = np.float32(top * -draw.rng.uniform(0.5, 1.2) if dtype == "qint8" else 0)
    return _channel_sums(draw) | {"requested_output_min": low, "requested_output_max": top, "out_type": dtype}


_FUSED = [op for op in OPS if OPS[op].needs_onednn]
GENERATORS: dict[str, CaseGenerator] = {
    "QuantizeV2": _quantize,
    "Dequantize": _dequantize,
    "QuantizedMaxPool": _pool,
    "QuantizedAvgPool": _pool,
    "RequantizePerChannel": _requantize_channels,
    "RequantizationRangePerChannel": lambda draw: _channel_sums(draw) | {"clip_value_max": draw.one_of(6.0, 1e3)},
    **{op: partial(onednn_convolution, op) for op in _FUSED if "Conv2D" in op},
    **{op: partial(_matmul, op) for op in _FUSED if "MatMul" in op},
}
EXACT = {"QuantizedMaxPool", "QuantizedAvgPool"}
