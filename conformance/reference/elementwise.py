"""Ops that compute each element from those in the same place."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkiln.conformance.reference.values import Array, dtype_named, limits, raw_op, tensor, tensors, widen

_ALPHA, _LAMBDA = 1.6732632423543772848170429916717, 1.0507009873554804934193349852946


def _precise(x: Array) -> Array:
    """Floats in 64 bits. Integers stay as they are, and so wrap."""
    return x if x.dtype.kind in "biu" else x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _elementwise(formula: Callable[..., Any], precise: bool = True) -> Callable[..., Array]:
    @raw_op
    def call(**arguments: Any) -> Array:
        xs = tensors(*inspect.signature(formula).bind(**arguments).args)
        result = np.asarray(formula(*(map(_precise, xs) if precise else xs)))
        return result if result.dtype == bool else result.astype(xs[0].dtype)

    return call


def _truncated_quotient(x: Array, y: Array) -> Any:
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0))).astype(x.dtype)


def _is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


def _each(function: Callable[[float], float]) -> Callable[..., Any]:
    return lambda x: np.vectorize(function, otypes=[float])(x)


def _lgamma(x: float) -> float:
    return math.inf if math.isinf(x) or x > 1e305 or (x <= 0 and x == int(x)) else math.lgamma(x)


def _digamma(x: float) -> float:
    if x == 0:
        return -math.inf
    if x < 0:
        return (
            math.nan
            if math.isinf(x) or x == int(x)
            else _digamma(1 - x) - math.pi / math.tan(math.pi * math.remainder(x, 1))
        )
    far = x + 200
    return math.fsum([math.log(far), -0.5 / far, -(far**-2) / 12, far**-4 / 120, *(-1 / (x + i) for i in range(200))])


def _shift(x: Array, y: Array) -> Any:
    return np.clip(y, 0, 8 * x.itemsize - 1)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": lambda x, y: x + y,
    "AddV2": lambda x, y: x + y,
    "Sub": lambda x, y: x - y,
    "Mul": lambda x, y: x * y,
    "Div": lambda x, y: _truncated_quotient(x, y) if _is_integer(x) else x / y,
    "RealDiv": lambda x, y: _truncated_quotient(x, y) if _is_integer(x) else x / y,
    "FloorMod": lambda x, y: np.mod(x, y),
    "Mod": lambda x, y: np.fmod(x, y),
    "TruncateMod": lambda x, y: np.fmod(x, y),
    "DivNoNan": lambda x, y: np.where(y == 0, 0, x / y),
    "MulNoNan": lambda x, y: np.where(y == 0, 0, x * y),
    "Xdivy": lambda x, y: np.where(x == 0, 0, x / y),
    "Xlogy": lambda x, y: np.where(x == 0, 0, x * np.log(y)),
    "Xlog1py": lambda x, y: np.where(x == 0, 0, x * np.log1p(y)),
    "Maximum": lambda x, y: np.maximum(x, y),
    "Minimum": lambda x, y: np.minimum(x, y),
    "SquaredDifference": lambda x, y: abs(x - y) ** 2,
    "Pow": lambda x, y: x**y if _is_integer(x) else np.where(np.isinf(x) & (y == 0.5), np.inf, x**y),
    "ClipByValue": lambda t, clip_value_min, clip_value_max: np.maximum(np.minimum(t, clip_value_max), clip_value_min),
    "Square": lambda x: x * x,
    "Neg": lambda x: -x,
    "Abs": lambda x: abs(x),
    "Sign": lambda x: np.sign(x),
    "Round": lambda x: x if _is_integer(x) else np.rint(x),
    "Reciprocal": lambda x: 1 / x,
    "Inv": lambda x: 1 / x,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Atan2": lambda y, x: np.arctan2(y, x),
    "Erf": _each(math.erf),
    "Erfc": _each(math.erfc),
    "Lgamma": _each(_lgamma),
    "Digamma": _each(_digamma),
    "Relu": lambda features: np.where(features < 0, 0, features),
    "Relu6": lambda features: np.clip(features, 0, 6),
    "Elu": lambda features: np.where(features > 0, features, np.expm1(features)),
    "Selu": lambda features: _LAMBDA * np.where(features > 0, features, _ALPHA * np.expm1(features)),
    "Softplus": lambda features: np.logaddexp(features, 0),
    "Softsign": lambda features: features / (1 + abs(features)),
    "ReluGrad": lambda gradients, features: gradients * (features > 0),
    "Relu6Grad": lambda gradients, features: gradients * ((features > 0) & (features < 6)),
    "EluGrad": lambda gradients, outputs: gradients * np.where(outputs < 0, outputs + 1, 1),
    "SeluGrad": lambda gradients, outputs: gradients * np.where(outputs >= 0, _LAMBDA, outputs + _LAMBDA * _ALPHA),
    "SoftplusGrad": lambda gradients, features: gradients / (1 + np.exp(-features)),
    "SoftsignGrad": lambda gradients, features: gradients / (1 + abs(features)) ** 2,
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "TanhGrad": lambda y, dy: dy * (1 - y**2),
    "SqrtGrad": lambda y, dy: np.where(dy == 0, 0, dy / np.conj(2 * y)),
    "RsqrtGrad": lambda y, dy: np.where(dy == 0, 0, -0.5 * dy * np.conj(y**3)),
    "ReciprocalGrad": lambda y, dy: np.where(dy == 0, 0, -dy * np.conj(y**2)),
    "InvGrad": lambda y, dy: np.where(dy == 0, 0, -dy * np.conj(y**2)),
    "Less": lambda x, y: x < y,
    "LessEqual": lambda x, y: x <= y,
    "Greater": lambda x, y: x > y,
    "GreaterEqual": lambda x, y: x >= y,
    "LogicalAnd": lambda x, y: x & y,
    "LogicalOr": lambda x, y: x | y,
    "BitwiseAnd": lambda x, y: x & y,
    "BitwiseOr": lambda x, y: x | y,
    "BitwiseXor": lambda x, y: x ^ y,
    "LeftShift": lambda x, y: x << _shift(x, y),
    "RightShift": lambda x, y: x >> _shift(x, y),
}
_UFUNCS = {
    **{name: name.lower() for name in ("Floor", "Ceil", "Rint", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Invert")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "IsNan", "IsInf", "IsFinite")},
    **{name: f"arc{name[1:]}" for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    "LogicalNot": "logical_not",
}


def _unary(ufunc: str) -> Callable[..., Any]:
    return lambda x: getattr(np, ufunc)(x)


globals().update({name: _elementwise(formula) for name, formula in _FORMULAS.items()})
globals().update({name: _elementwise(_unary(ufunc)) for name, ufunc in _UFUNCS.items()})

# A quotient of floats is rounded to their own dtype before it is made whole.
FloorDiv = _elementwise(lambda x, y: x // y if _is_integer(x) else np.floor(x / y), precise=False)
TruncateDiv = _elementwise(lambda x, y: _truncated_quotient(x, y) if _is_integer(x) else np.trunc(x / y), precise=False)


@raw_op
def LeakyReluGrad(gradients: Any, features: Any, alpha: float = 0.2) -> Array:
    dy, x = tensors(gradients, features)
    return np.asarray(_precise(dy) * np.where(x > 0, 1, float(np.float32(alpha)))).astype(x.dtype)


@raw_op
def LeakyRelu(features: Any, alpha: float = 0.2) -> Array:
    return LeakyReluGrad(gradients=features, features=features, alpha=alpha)


@raw_op
def Equal(x: Any, y: Any, incompatible_shape_error: bool = True) -> Array:
    try:
        return np.asarray(np.equal(*tensors(x, y)))
    except ValueError:
        if incompatible_shape_error:
            raise
        return np.array(False)


@raw_op
def NotEqual(x: Any, y: Any, incompatible_shape_error: bool = True) -> Array:
    return np.asarray(~Equal(x=x, y=y, incompatible_shape_error=incompatible_shape_error))


@raw_op
def ApproximateEqual(x: Any, y: Any, tolerance: float = 1e-05) -> Array:
    x, y = tensors(x, y)
    return np.asarray(abs(x - y) <= np.float32(tolerance).astype(x.dtype))


@raw_op
def SelectV2(condition: Any, t: Any, e: Any) -> Array:
    return np.where(condition, *tensors(t, e))


@raw_op
def Select(condition: Any, x: Any, y: Any) -> Array:
    x, y = tensors(x, y)
    return np.transpose(np.where(np.transpose(condition), x.T, y.T))


@raw_op
def Cast(x: Any, DstT: Any, Truncate: bool = False) -> Array:
    x, dtype = tensor(x), dtype_named(DstT)
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.real
    if x.dtype.kind in "fV" and dtype.kind in "iu":
        low, high = limits(dtype).min, limits(dtype).max
        wholes = [int(min(max(value, low), high)) if value == value else 0 for value in _precise(x).ravel().tolist()]
        return np.array(wholes, dtype).reshape(x.shape)
    if Truncate and x.dtype.kind in "fV" and dtype.kind in "fV" and dtype.itemsize < x.itemsize:
        mantissa, exponent = np.frexp(_precise(x))
        digits = limits(dtype).nmant + 1
        x = np.asarray(np.ldexp(np.trunc(np.ldexp(mantissa, digits)), exponent - digits))
    return np.asarray(x).astype(dtype)


@raw_op
def Bitcast(input: Any, type: Any) -> Array:
    x, dtype = tensor(input), dtype_named(type)
    parts = (x.itemsize // dtype.itemsize,) * (x.itemsize > dtype.itemsize)
    return np.frombuffer(x.tobytes(), dtype).reshape(x.shape[:-1] if x.itemsize < dtype.itemsize else x.shape + parts)


@raw_op
def Real(input: Any, Tout: Any = "float32") -> Array:
    return np.array(np.real(input), dtype_named(Tout))


@raw_op
def Imag(input: Any, Tout: Any = "float32") -> Array:
    return np.array(np.imag(input), dtype_named(Tout))


@raw_op
def ComplexAbs(x: Any, Tout: Any = "float32") -> Array:
    return np.array(np.abs(x), dtype_named(Tout))


@raw_op
def Angle(input: Any, Tout: Any = "float32") -> Array:
    return np.asarray(np.angle(widen(tensor(input))), dtype_named(Tout))


@raw_op
def Conj(input: Any) -> Array:
    return np.asarray(np.conj(input))


@raw_op
def Complex(real: Any, imag: Any, Tout: Any = "complex64") -> Array:
    result = np.empty(np.broadcast_shapes(np.shape(real), np.shape(imag)), dtype_named(Tout))
    result.real, result.imag = real, imag
    return result
