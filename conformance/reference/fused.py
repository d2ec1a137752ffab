"""The layers that Grappler fuses with what follows them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkiln.conformance.reference.basic import BiasAdd, MatMul
from opkiln.conformance.reference.convolutions import Conv2D, Conv3D, DepthwiseConv2dNative
from opkiln.conformance.reference.normalization import FusedBatchNormV3
from opkiln.conformance.reference.values import Array, raw_op, tensor, tensors, widen

_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "GeluExact": lambda x: x / 2 * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2))),
    "GeluApproximate": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "_MklSwish": lambda x: x / (1 + np.exp(-x)),
    "_FusedHardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


def _fused(layer: Callable[..., Array], first: str, second: str) -> Callable[..., Array]:
    def call(args: Any, fused_ops: Any, epsilon: float = 0.0001, leakyrelu_alpha: float = 0.2, **given: Any) -> Array:
        a, b, *operands = tensors(given.pop(first), given.pop(second), *args)
        settings = {key: value for key, value in given.items() if key not in ("filter_format", "padding_list")}
        y, supply = layer(**{first: widen(a), second: widen(b)}, **settings), map(widen, operands)
        layout = given.get("data_format", "NHWC")
        for step in fused_ops:
            if step == "BiasAdd":
                y = BiasAdd(value=y, bias=next(supply), data_format="NCHW" if layout[1] == "C" else "NHWC")
            elif step == "Add":
                y = y + next(supply)
            elif step == "FusedBatchNorm":
                shape = (-1, *[1] * (y.ndim - 2)) if layout[1] == "C" else (-1,)
                scale, offset, mean, variance = (next(supply).reshape(shape) for _ in range(4))
                y = (y - mean) / np.sqrt(variance + epsilon) * scale + offset
            elif step == "LeakyRelu":
                y = np.where(y > 0, y, y * np.float32(leakyrelu_alpha))
            else:
                y = _ACTIVATIONS[step](y)
        return np.asarray(y, a.dtype)

    return raw_op(call)


_FusedConv2D = _fused(Conv2D, "input", "filter")
_FusedConv3D = _fused(Conv3D, "input", "filter")
_FusedDepthwiseConv2dNative = _fused(DepthwiseConv2dNative, "input", "filter")
_FusedMatMul = _fused(MatMul, "a", "b")


@raw_op
def _FusedBatchNormEx(side_input: Any = (), activation_mode: str = "Identity", **arguments: Any) -> Any:
    results = FusedBatchNormV3(**arguments)
    y = widen(results.y) + sum(widen(tensor(x)) for x in side_input)
    return results._replace(y=(np.maximum(y, 0) if activation_mode == "Relu" else y).astype(results.y.dtype))
