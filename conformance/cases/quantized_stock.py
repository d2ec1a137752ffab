"""Drawn cases for the stock quantized ops, and for the ops that fake them in floats."""

import math
from functools import partial
from typing import Any

import numpy as np

from opkiln.conformance.cases.basic import matmul_shapes, shape
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.images import window
from opkiln.conformance.cases.quantized import drawn_range, onednn_convolution
from opkiln.signature import Array


def _bounds(draw: Draw, size: float = 4) -> tuple[Array, Array]:
    """Some are symmetric, which puts the zero point on a half, and some do not hold 0."""
    low, high = -size * draw.rng.uniform(0, 1), size * draw.rng.uniform(0.2, 1)
    low = draw.one_of(low, low, 0, -high, high / 3)
    return np.asarray(low, np.float32), np.asarray(high, np.float32)


def _ranged(draw: Draw, name: str, sizes: Any, dtype: str = "quint8", size: float = 4) -> Arguments:
    return {name: draw.array(sizes, dtype)} | dict(
        zip((f"min_{name}", f"max_{name}"), _bounds(draw, size), strict=True)
    )


def _convolution(draw: Draw) -> Arguments:
    if draw.chance(0.25):
        return onednn_convolution("QuantizedConv2D", draw) | drawn_range(draw, "filter", 1)
    (taps, sizes, arguments), depth, stride = window(draw, dilates=False), draw.channels(), draw.mostly(1, 1, 3)
    return {
        **arguments,
        "strides": [1, stride, stride, 1],
        **_ranged(draw, "input", [draw.batch(), *sizes, depth]),
        **_ranged(draw, "filter", [*taps, depth, draw.channels()]),
    }


def _matmul(draw: Draw) -> Arguments:
    a, b, flips = matmul_shapes(draw)
    return flips | _ranged(draw, "a", a) | _ranged(draw, "b", b)


def _pair(draw: Draw) -> Arguments:
    sizes = shape(draw)
    x, y = [sizes, sizes[draw.mostly(0, 0, len(sizes)) :]][:: draw.one_of(1, -1)]
    return _ranged(draw, "x", x) | _ranged(draw, "y", y)


def _bias_add(draw: Draw) -> Arguments:
    sizes, dtype = [*shape(draw, 1), draw.between(1, 9)], draw.one_of("quint8", "qint8")
    return _ranged(draw, "input", sizes, dtype) | _ranged(draw, "bias", sizes[-1:], dtype) | {"out_type": "qint32"}


def _relu(draw: Draw) -> Arguments:
    dtype = draw.one_of("quint8", "qint32")
    return _ranged(draw, "features", shape(draw), dtype, 12) | {"out_type": dtype}


def _sums(draw: Draw) -> Arguments:
    """qint32 values that stand for up to about 4. Like a convolution's, they mostly use little of a symmetric range."""
    unused = draw.one_of(0, 8, 14)
    low, high = _bounds(draw, 4 * 2**unused)
    sums = np.asarray(draw.array(shape(draw), "qint32") >> unused)
    return {"input": sums, "input_min": np.asarray(-high if unused else low), "input_max": high}


def _requantize(draw: Draw) -> Arguments:
    low, high = _bounds(draw)
    requested = {"requested_output_min": np.asarray(np.minimum(low, 0)), "requested_output_max": high}
    return _sums(draw) | requested | {"out_type": draw.one_of("quint8", "qint8")}


def _reshape(draw: Draw) -> Arguments:
    sizes, (low, high) = shape(draw), _bounds(draw)
    new = draw.one_of(sizes[::-1], [-1], [1, math.prod(sizes)])
    quantized = draw.array(sizes, draw.one_of("quint8", "qint32"))
    return {"tensor": quantized, "shape": np.array(new, np.int32), "input_min": low, "input_max": high}


def _concat(draw: Draw) -> Arguments:
    sizes, dtype, shared = shape(draw, 1), draw.one_of("quint8", "quint8", "qint32"), _bounds(draw)
    axis, count = draw.between(0, len(sizes) - 1), draw.between(2, 4)
    parts = [draw.array([*sizes[:axis], draw.between(1, 5), *sizes[axis + 1 :]], dtype) for _ in range(count)]
    lows, highs = zip(*(shared if draw.chance(0.5) else _bounds(draw) for _ in parts), strict=True)
    return {"concat_dim": axis, "values": parts, "input_mins": list(lows), "input_maxes": list(highs)}


def _resize(draw: Draw) -> Arguments:
    sizes, flag = [draw.batch(), draw.extent(), draw.extent(), draw.between(1, 9)], draw.between(0, 2)
    return dict(zip(("min", "max"), _bounds(draw), strict=True)) | {
        "images": draw.array(sizes, draw.one_of("quint8", "quint8", "qint32", "float32")),
        "size": [max(draw.extent(), 1), max(draw.extent(), 1)],
        "align_corners": flag == 1,
        "half_pixel_centers": flag == 2,
    }


def _fake_quant(form: str, draw: Draw) -> Arguments:
    sizes = [*shape(draw), draw.between(1, 5)] if form == "PerChannel" else shape(draw)
    pairs = np.array([_bounds(draw) for _ in range(sizes[-1] if form == "PerChannel" else 1)])
    if form != "Args" and draw.chance(0.2):
        pairs[0] = 0
    low, high = {"Args": pairs[0].tolist(), "Vars": map(np.asarray, pairs[0]), "PerChannel": pairs.T.copy()}[form]
    bits = {"num_bits": draw.mostly(8, 2, 16), "narrow_range": draw.chance(0.3)}
    return bits | {"inputs": draw.array(sizes, "float32"), "min": low, "max": high}


def _round_trip(bits_as_tensor: bool, draw: Draw) -> Arguments:
    sizes, dtype = shape(draw), draw.one_of("float32", "float32", "float64")
    axis, bits = draw.mostly(-1, -1, len(sizes) - 1), draw.mostly(8, 2, 20)
    low, high = drawn_range(draw, "input", 3, [sizes[axis]] if axis >= 0 else []).values()
    return {
        "input": draw.array(sizes, dtype),
        "input_min": low.astype(dtype),
        "input_max": high.astype(dtype),
        "signed_input": draw.chance(0.7),
        "range_given": draw.chance(0.6),
        "narrow_range": draw.chance(0.3),
        "axis": axis,
        "num_bits": np.asarray(bits, np.int32) if bits_as_tensor else bits,
        **({} if bits_as_tensor else {"round_mode": draw.one_of("HALF_TO_EVEN", "HALF_UP")}),
    }


GENERATORS: dict[str, CaseGenerator] = {
    "QuantizedConv2D": _convolution,
    "QuantizedMatMul": _matmul,
    "QuantizedAdd": _pair,
    "QuantizedMul": _pair,
    "QuantizedBiasAdd": _bias_add,
    "QuantizedRelu": _relu,
    "QuantizedRelu6": _relu,
    "Requantize": _requantize,
    "RequantizationRange": _sums,
    "QuantizeDownAndShrinkRange": lambda draw: _sums(draw) | {"out_type": "quint8"},
    "QuantizedReshape": _reshape,
    "QuantizedConcat": _concat,
    "QuantizedResizeBilinear": _resize,
    "FakeQuantWithMinMaxArgs": partial(_fake_quant, "Args"),
    "FakeQuantWithMinMaxVars": partial(_fake_quant, "Vars"),
    "FakeQuantWithMinMaxVarsPerChannel": partial(_fake_quant, "PerChannel"),
    "QuantizeAndDequantizeV2": partial(_round_trip, False),
    "QuantizeAndDequantizeV3": partial(_round_trip, True),
    "QuantizeAndDequantizeV4": partial(_round_trip, False),
}
EXACT = {"QuantizedRelu", "QuantizedRelu6", "QuantizedReshape"}
