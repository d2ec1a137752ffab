"""Activation functions, and their gradients."""

import functools
from collections.abc import Callable

import numpy as np

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, op, table
from opkiln.dialects.tensorflow.ops.arithmetic import conjugate, unless_zero
from opkiln.dialects.tensorflow.ops.rules import Inexact, Real, require_alike, widened

_SELU_SCALE, _SELU_FLOOR = 1.0507009873554804934193349852946, 1.7580993408473768599402175208123


def _below_zero(x: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return hlo.select(hlo.compare(x, "LT", 0), then, otherwise)


def _elu(features: Tensor) -> Tensor:
    return _below_zero(features, hlo.unary("exponential_minus_one", features), features)


def _selu(features: Tensor) -> Tensor:
    return _below_zero(features, hlo.unary("exponential_minus_one", features) * _SELU_FLOOR, features * _SELU_SCALE)


def _softplus(features: Tensor) -> Tensor:
    tail = hlo.unary("exponential", -hlo.unary("abs", features))
    return hlo.maximum(features, 0) + hlo.unary("log_plus_one", tail)


def _softsign_divisor(features: Tensor) -> Tensor:
    return hlo.unary("abs", features) + 1


table(
    Real,
    {
        "Relu": (lambda features: hlo.maximum(features, 0), "max(features, 0). A NaN stays a NaN."),
        "Relu6": (lambda features: hlo.clip(features, 0, 6), "Relu, but at most 6."),
    },
)
table(
    Float,
    {
        "Sigmoid": (widened(lambda x: hlo.unary("logistic", x)), "1 / (1 + exp(-x))."),
        "Elu": (widened(_elu), "exp(features) - 1 below zero, and features above."),
        "Selu": (widened(_selu), "Elu, scaled so that a layer keeps its mean and variance."),
        "Softplus": (widened(_softplus), "log(1 + exp(features))."),
        "Softsign": (
            widened(lambda features: features / _softsign_divisor(features)),
            "features / (1 + abs(features)).",
        ),
    },
)


def _leak(values: Tensor, features: Tensor, alpha: float) -> Tensor:
    # An attribute is a float32, whatever the operand is.
    return hlo.select(hlo.compare(features, "GT", 0), values, values * float(np.float32(alpha)))


@op
def LeakyRelu(features: Float, alpha: float = 0.2) -> Tensor:
    """features above zero, and alpha times features elsewhere."""
    return _leak(features, features, alpha)


@op
def LeakyReluGrad(gradients: Float, features: Float, alpha: float = 0.2) -> Tensor:
    """The gradient of LeakyRelu."""
    require_alike(gradients=gradients, features=features)
    return _leak(gradients, features, alpha)


def _gradients(annotation: object, rows: dict[str, Callable[..., Tensor]]) -> None:
    def checked(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(formula)
        def emit(**operands: Tensor) -> Tensor:
            require_alike(**operands)
            return widened(formula)(**operands)

        return emit

    table(annotation, {f"{name}Grad": (checked(formula), f"The gradient of {name}.") for name, formula in rows.items()})


def _gate(gradients: Tensor, *conditions: Tensor) -> Tensor:
    """A product, as in TensorFlow: a gradient that is not finite gives NaN even where the gate is shut."""
    for condition in conditions:
        gradients = gradients * hlo.convert(condition, gradients.dtype)
    return gradients


def _reciprocal_gradient(y: Tensor, dy: Tensor) -> Tensor:
    return unless_zero(dy, -dy * conjugate(y * y))


_gradients(
    Real,
    {
        "Relu": lambda gradients, features: _gate(gradients, hlo.compare(features, "GT", 0)),
        "Relu6": lambda gradients, features: _gate(
            gradients, hlo.compare(features, "GT", 0), hlo.compare(features, "LT", 6)
        ),
    },
)
_gradients(
    Float,
    {
        "Elu": lambda gradients, outputs: _below_zero(outputs, gradients * (outputs + 1), gradients),
        "Selu": lambda gradients, outputs: (
            gradients * hlo.select(hlo.compare(outputs, "GE", 0), _SELU_SCALE, outputs + _SELU_FLOOR)
        ),
        "Softplus": lambda gradients, features: gradients / (hlo.unary("exponential", -features) + 1),
        "Softsign": lambda gradients, features: gradients / (_softsign_divisor(features) * _softsign_divisor(features)),
    },
)
_gradients(
    Inexact,
    {
        "Sigmoid": lambda y, dy: dy * y * (1 - y),
        "Tanh": lambda y, dy: dy * (1 - y * y),
        "Sqrt": lambda y, dy: unless_zero(dy, dy * 0.5 / conjugate(y)),
        "Rsqrt": lambda y, dy: unless_zero(dy, conjugate(y) * -0.5 * (dy * conjugate(y * y))),
        "Reciprocal": _reciprocal_gradient,
        "Inv": _reciprocal_gradient,
    },
)
