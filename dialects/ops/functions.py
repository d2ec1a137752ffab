"""Roots, exponentials, logarithms, trigonometry and special functions."""

from collections.abc import Callable

from opkiln.dialects import hlo
from opkiln.dialects.declare import Float, table
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops.rules import widened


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
}
table(Float, {name: (widened(function), doc) for name, (function, doc) in _FUNCTIONS.items()})
