"""Roots, exponentials, logarithms, trigonometry and special functions."""

from collections.abc import Callable

from opkiln.dialects.stablehlo import hlo, special
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, table
from opkiln.dialects.tensorflow.ops.rules import widened


def _primitive(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: hlo.unary(name, x)


_FUNCTIONS: dict[str, tuple[Callable[..., Tensor], str]] = {
    "Sqrt": (_primitive("sqrt"), "The square root."),
    "Rsqrt": (_primitive("rsqrt"), "1 / sqrt(x)."),
    "Exp": (_primitive("exponential"), "e to the power of x."),
    "Expm1": (_primitive("exponential_minus_one"), "exp(x) - 1, precise near zero."),
    "Log": (_primitive("log"), "The natural logarithm."),
    "Log1p": (_primitive("log_plus_one"), "log(1 + x), precise near zero."),
    "Tanh": (_primitive("tanh"), "The hyperbolic tangent."),
    "Sinh": (special.sinh, "The hyperbolic sine."),
    "Cosh": (special.cosh, "The hyperbolic cosine."),
    "Asinh": (special.asinh, "The inverse of Sinh."),
    "Acosh": (special.acosh, "The inverse of Cosh."),
    "Atanh": (special.atanh, "The inverse of Tanh."),
    "Sin": (_primitive("sine"), "The sine."),
    "Cos": (_primitive("cosine"), "The cosine."),
    "Tan": (special.tan, "The tangent."),
    "Asin": (special.asin, "The inverse of Sin."),
    "Acos": (special.acos, "The inverse of Cos."),
    "Atan": (special.atan, "The inverse of Tan."),
    "Atan2": (lambda y, x: hlo.binary("atan2", y, x), "The angle of the point (x, y)."),
    "Erf": (special.erf, "The error function."),
    "Erfc": (special.erfc, "1 - erf(x), precise for large x."),
    "Lgamma": (special.lgamma, "The logarithm of the gamma function's magnitude."),
    "Digamma": (special.digamma, "The derivative of Lgamma."),
}
table(Float, {name: (widened(function), doc) for name, (function, doc) in _FUNCTIONS.items()})
