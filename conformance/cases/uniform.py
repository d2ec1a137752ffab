"""Drawn cases for the Uniform ops."""

from functools import partial
from typing import Any

import numpy as np

from opkiln.conformance.cases.basic import shape
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.dialects.tensorflow import protos
from opkiln.signature import as_dtype


def _scheme(draw: Draw, prefix: str, dtype: str, size: float, axis: int = -1, count: int = 0) -> Arguments:
    """Scales of about that size. Powers of two put many results on exact halves."""
    limits, sizes, reach = np.iinfo(as_dtype(dtype)), [count] if axis >= 0 else [], draw.one_of(0, 100, 100)
    exponents = np.log2(size) + draw.rng.uniform(-1, 1, sizes)
    narrowing = draw.mostly(0, 1, 30)
    return {
        f"{prefix}scales": np.asarray(2 ** (np.rint(exponents) if draw.chance(0.3) else exponents), np.float32),
        f"{prefix}zero_points": np.asarray(draw.rng.integers(max(-reach, limits.min), reach + 1, sizes), np.int32),
        f"{prefix}quantization_axis": axis,
        f"{prefix}quantization_min_val": limits.min + narrowing,
        f"{prefix}quantization_max_val": limits.max - narrowing,
    }


def _either(draw: Draw, prefix: str, dtype: str, size: float, sizes: list[int], axis: int) -> Arguments:
    """One scale, or one for each place along `axis`."""
    along = (axis, sizes[axis]) if axis >= 0 and draw.chance(0.6) else ()
    return _scheme(draw, prefix, dtype, size, *along)


def _sizes(draw: Draw) -> tuple[list[int], int]:
    sizes = shape(draw)
    return sizes, draw.between(0, len(sizes) - 1) if sizes else -1


def _quantized(draw: Draw, sizes: list[int], dtype: str) -> Any:
    """qint32 values stay small enough that bytes can follow them."""
    return np.asarray(draw.array(sizes, dtype) >> (14 if dtype == "qint32" else 0))


def _quantize(draw: Draw) -> Arguments:
    (sizes, axis), dtype = _sizes(draw), draw.one_of("qint8", "quint8", "qint32")
    scheme = _either(draw, "", dtype, draw.one_of(1 / 8, 1 / 64), sizes, axis)
    return scheme | {"input": draw.array(sizes, "float32"), "Tout": dtype}


def _dequantize(draw: Draw) -> Arguments:
    (sizes, axis), dtype = _sizes(draw), draw.one_of("qint8", "quint8", "qint32")
    return _either(draw, "", dtype, 0.1, sizes, axis) | {"input": _quantized(draw, sizes, dtype), "Tout": "float32"}


def _requantize(draw: Draw) -> Arguments:
    (sizes, axis), dtype = _sizes(draw), draw.one_of("qint8", "qint32")
    return {
        "input": _quantized(draw, sizes, dtype),
        "Tout": "qint8",
        **_either(draw, "input_", dtype, 1e-4 if dtype == "qint32" else 0.1, sizes, axis),
        **_either(draw, "output_", "qint8", 0.1, sizes, axis),
    }


def _add(draw: Draw) -> Arguments:
    sizes = shape(draw, 1)
    tail, is_per_axis = sizes[draw.between(0, len(sizes) - 1) :], draw.chance(0.5)
    arguments = {"lhs": _quantized(draw, sizes, "qint32"), "rhs": _quantized(draw, tail, "qint32")}
    for prefix, own in (("lhs_", sizes), ("rhs_", tail), ("output_", sizes)):
        arguments |= _scheme(draw, prefix, "qint32", 0.01, len(own) - 1 if is_per_axis else -1, sizes[-1])
    return arguments


def _clip(draw: Draw) -> Arguments:
    sizes, axis = _sizes(draw)
    scheme = _either(draw, "", "qint32", 0.1, sizes, axis)
    low, high = np.sort(_quantized(draw, [2, *scheme["scales"].shape], "qint32"), 0)
    return scheme | {"min": np.asarray(low), "max": np.asarray(high), "operand": _quantized(draw, sizes, "qint32")}


def _product(draw: Draw, hybrid: bool, lhs: list[int], rhs: list[int], rhs_axis: int, out_axis: int) -> Arguments:
    arguments = _either(draw, "rhs_", "qint8", 0.01, rhs, rhs_axis) | {"rhs": draw.array(rhs, "qint8")}
    if hybrid:
        return arguments | {"lhs": draw.array(lhs, "float32"), "Tout": "float32"}
    along = (out_axis, rhs[rhs_axis]) if arguments["rhs_scales"].ndim and draw.chance(0.5) else ()
    arguments |= _scheme(draw, "lhs_", "qint8", 0.1) | _scheme(draw, "output_", "qint32", 1e-3, *along)
    return arguments | {"lhs": draw.array(lhs, "qint8"), "Tout": "qint32"}


def _dot(hybrid: bool, draw: Draw) -> Arguments:
    depth = draw.channels()
    return _product(draw, hybrid, [draw.batch() * draw.extent(), depth], [depth, draw.channels()], 1, 1)


def _dimension_numbers(lhs: str, rhs: str, out: str, letters: str) -> bytes:
    roles = {
        "input": (lhs, {"batch": "N", "feature": "C"}),
        "kernel": (rhs, {"input_feature": "I", "output_feature": "O"}),
        "output": (out, {"batch": "N", "feature": "C"}),
    }
    fields: dict[str, Any] = {}
    for tensor, (layout, named) in roles.items():
        fields |= {f"{tensor}_{role}_dimension": layout.index(letter) for role, letter in named.items()}
        fields[f"{tensor}_spatial_dimensions"] = list(map(layout.index, letters))
    return bytes(protos.UniformQuantizedConvolutionDimensionNumbersAttr(**fields).SerializeToString())


def _convolution(hybrid: bool, draw: Draw) -> Arguments:
    rank, (groups, depth, outputs) = draw.mostly(2, 1, 3), draw.groups()
    letters, splits_batch = "XYZ"[:rank], groups <= 3 and draw.chance(0.4)
    default, usual = (f"NC{letters}", f"OI{letters}", f"NC{letters}"), (f"N{letters}C", f"{letters}IO", f"N{letters}C")
    layouts = draw.one_of(default, usual, usual, tuple("".join(draw.rng.permutation(list(text))) for text in usual))
    strides, gaps, dilations = ([draw.mostly(1, 1, most) for _ in letters] for most in (3, 2, 2))
    kernel = {"I": depth, "O": groups * outputs} | {letter: draw.between(1, 3) for letter in letters}
    image = {"N": draw.batch() * (groups if splits_batch else 1), "C": depth * (1 if splits_batch else groups)}
    image |= {name: draw.extent(rank) + (kernel[name] - 1) * d for name, d in zip(letters, dilations, strict=True)}
    (lhs, rhs, out), padding = layouts, draw.one_of("SAME", "VALID", "EXPLICIT")
    sizes = [image[name] for name in lhs], [kernel[name] for name in rhs]
    steps = {"window_strides": strides, "lhs_dilation": gaps, "rhs_dilation": dilations}
    return {
        **_product(draw, hybrid, *sizes, rhs.index("O"), out.index("C")),
        **{name: values for name, values in steps.items() if max(values) > 1},
        "padding": padding,
        "explicit_padding": draw.several(2 * rank, 0, 2) if padding == "EXPLICIT" else [],
        "batch_group_count" if splits_batch else "feature_group_count": groups,
        "dimension_numbers": b"" if layouts == default else _dimension_numbers(lhs, rhs, out, letters),
    }


GENERATORS: dict[str, CaseGenerator] = {
    "UniformQuantize": _quantize,
    "UniformDequantize": _dequantize,
    "UniformRequantize": _requantize,
    "UniformQuantizedAdd": _add,
    "UniformQuantizedClipByValue": _clip,
    "UniformQuantizedDot": partial(_dot, False),
    "UniformQuantizedDotHybrid": partial(_dot, True),
    "UniformQuantizedConvolution": partial(_convolution, False),
    "UniformQuantizedConvolutionHybrid": partial(_convolution, True),
}
EXACT = {"UniformQuantizedClipByValue"}
