"""Drawn cases for the ops that work element by element."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opkiln.conformance.cases.basic import shape
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.dialects.tensorflow.declare import Operand
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import COMPLEXES, DTYPES, FLOATS, INTEGERS, Array, DType, dtypes

# Where functions have poles, kinks and ties.
_SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -0.5, 1.5, -1.5, 2, -2, 2.5, 3, -3, 6, 7])


def dtypes_of(op: str) -> tuple[DType, ...]:
    """Those of the first operand."""
    role = OPS[op].parameters[OPS[op].operand_names[0]].role
    assert isinstance(role, Operand)
    return role.dtypes


def values(draw: Draw, sizes: Sequence[int], dtype: DType) -> Array:
    """Floats of several scales and integers of any size, among which some are special."""
    array = draw.array(sizes, dtype)
    if dtype not in FLOATS + INTEGERS:
        return array
    if dtype in FLOATS:
        with np.errstate(all="ignore"):
            array = np.asarray(array * dtype.type(draw.one_of(1, 1, 4, 1 / 8)))
    special = draw.rng.choice(_SPECIAL, sizes) if dtype in FLOATS else draw.rng.integers(-7, 8, sizes)
    return np.where(draw.rng.random(sizes) < draw.one_of(0, 0.3, 0.9), np.asarray(special).astype(dtype), array)


def broadcasting(draw: Draw, count: int) -> list[list[int]]:
    sizes = shape(draw)
    return [[draw.mostly(n, 1, 1) for n in sizes[draw.mostly(0, 0, len(sizes)) :]] for _ in range(count)]


def _operands(op: str, draw: Draw) -> Arguments:
    names, dtype = OPS[op].operand_names, draw.dtype(dtypes_of(op))
    is_strict = op.endswith("Grad") or op == "ApproximateEqual"
    shapes = [shape(draw)] * len(names) if is_strict else broadcasting(draw, len(names))
    return {name: values(draw, sizes, dtype) for name, sizes in zip(names, shapes, strict=True)}


def _division(op: str, draw: Draw) -> Arguments:
    x, y = _operands(op, draw).values()
    # TensorFlow refuses to divide integers by 0. It has no one answer for complex numbers.
    return {"x": x, "y": y if y.dtype in FLOATS else np.where(y == 0, y.dtype.type(3), y)}


def _off_the_origin(op: str, draw: Draw) -> Arguments:
    arguments = _operands(op, draw)
    return {key: np.where(x == 0, x.dtype.type(1j), x) if x.dtype in COMPLEXES else x for key, x in arguments.items()}


def _erf(draw: Draw) -> Arguments:
    """TensorFlow gives NaN for a float64 infinity, though 1 for any other."""
    (x,) = _operands("Erf", draw).values()
    return {"x": np.asarray(np.clip(x, -99, 99)) if x.dtype == np.float64 else x}


def _power(draw: Draw) -> Arguments:
    x, y = _operands("Pow", draw).values()
    return {"x": x, "y": np.asarray(y % 100) if y.dtype in INTEGERS else y}


def _equality(op: str, draw: Draw) -> Arguments:
    x, y = _operands(op, draw).values()
    if draw.chance(0.1):
        return {"x": values(draw, [2, 3], x.dtype), "y": values(draw, [2], x.dtype), "incompatible_shape_error": False}
    return {"x": x, "y": y}


def _leaky(op: str, draw: Draw) -> Arguments:
    return _operands(op, draw) | draw.one_of({}, {"alpha": 0.01}, {"alpha": 1.5}, {"alpha": -0.25})


def _clip(draw: Draw) -> Arguments:
    sizes, dtype = shape(draw), draw.dtype(FLOATS + INTEGERS)
    low, high = (draw.array(draw.one_of(sizes, []), dtype) for _ in range(2))
    return {"t": values(draw, sizes, dtype), "clip_value_min": low, "clip_value_max": high}


def _select(draw: Draw) -> Arguments:
    sizes, dtype = shape(draw), draw.dtype(DTYPES)
    condition = draw.array(draw.one_of(sizes, sizes[:1], []), "bool")
    return {"condition": condition, "x": draw.data(sizes, dtype), "y": draw.data(sizes, dtype)}


def _select_v2(draw: Draw) -> Arguments:
    (condition, t, e), dtype = broadcasting(draw, 3), draw.dtype(DTYPES)
    return {"condition": draw.array(condition, "bool"), "t": draw.data(t, dtype), "e": draw.data(e, dtype)}


def _cast(draw: Draw) -> Arguments:
    source, target = draw.dtype(DTYPES), draw.one_of(*DTYPES)
    x = values(draw, shape(draw), source)
    if source in FLOATS + COMPLEXES and target in INTEGERS:
        # Out of range, TensorFlow's result depends on the processor and on the place in the tensor.
        x = np.asarray(draw.rng.uniform(-100 * (target.kind == "i"), 100, x.shape)).astype(source)
    return {"x": x, "DstT": target.name, "Truncate": source in FLOATS and target in FLOATS and draw.chance(0.5)}


def _bitcast(draw: Draw) -> Arguments:
    source, target = draw.dtype(FLOATS + INTEGERS), draw.one_of(*INTEGERS, *dtypes("float32 float64"))
    parts = [target.itemsize // source.itemsize] * (target.itemsize > source.itemsize)
    # Floats are made from the bytes of floats, as any other bytes may be a number too small to keep.
    x = draw.array(shape(draw) + parts, source)
    if target in FLOATS:
        floats = draw.array([x.nbytes // target.itemsize], target)
        x = floats.view(dtype := source if source in INTEGERS else f"i{source.itemsize}").reshape(x.shape).view(dtype)
    return {"input": x, "type": target.name}


def _complex_part(op: str, draw: Draw) -> Arguments:
    (name, x), *_ = _operands(op, draw).items()
    return {name: x, "Tout": x.real.dtype.name}


def _complex(draw: Draw) -> Arguments:
    arguments = _operands("Complex", draw)
    return arguments | {"Tout": f"complex{16 * arguments['real'].itemsize}"}


_ROUNDED = """Add AddV2 Sub Mul Square SquaredDifference MulNoNan Xlogy Xlog1py Sqrt Rsqrt Exp Expm1 Log Log1p Sigmoid
Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Tanh Asinh Acosh Atanh Erfc Lgamma Digamma Elu Selu Softplus Softsign
EluGrad SeluGrad SoftplusGrad SoftsignGrad SigmoidGrad TanhGrad RsqrtGrad ReciprocalGrad InvGrad DivNoNan"""
_EXACT = """Neg Abs Sign Round Rint Floor Ceil Maximum Minimum Relu Relu6 ReluGrad Relu6Grad Conj Less LessEqual Greater
GreaterEqual IsNan IsInf IsFinite LogicalAnd LogicalOr LogicalNot BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift
RightShift"""
_DIVISIONS = ("Div", "RealDiv", "FloorDiv", "TruncateDiv", "FloorMod", "Mod", "TruncateMod", "Xdivy")

GENERATORS: dict[str, CaseGenerator] = {
    **{op: partial(_operands, op) for op in (*_ROUNDED.split(), *_EXACT.split())},
    **{op: partial(_division, op) for op in _DIVISIONS},
    **{op: partial(_off_the_origin, op) for op in ("Reciprocal", "Inv", "SqrtGrad")},
    **{op: partial(_equality, op) for op in ("Equal", "NotEqual")},
    **{op: partial(_leaky, op) for op in ("LeakyRelu", "LeakyReluGrad")},
    **{op: partial(_complex_part, op) for op in ("Real", "Imag", "ComplexAbs", "Angle")},
    "ApproximateEqual": lambda draw: _operands("ApproximateEqual", draw) | {"tolerance": draw.one_of(1e-5, 0.5)},
    "Bitcast": _bitcast,
    "Cast": _cast,
    "ClipByValue": _clip,
    "Complex": _complex,
    "Erf": _erf,
    "Pow": _power,
    "Select": _select,
    "SelectV2": _select_v2,
}
EXACT = {
    *_EXACT.split(),
    "Bitcast",
    "ClipByValue",
    "Complex",
    "Imag",
    "Mod",
    "Real",
    "Select",
    "SelectV2",
    "TruncateMod",
}
