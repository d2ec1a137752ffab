"""The ops that Grappler, TensorFlow's graph optimiser, makes of a layer and what follows it."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from opkiln.dialects.stablehlo import hlo, special
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import OPS, Operand, op
from opkiln.dialects.tensorflow.ops.activations import LeakyRelu
from opkiln.dialects.tensorflow.ops.arithmetic import BiasAdd, MatMul
from opkiln.dialects.tensorflow.ops.convolutions import Conv2D, Conv3D, DepthwiseConv2dNative
from opkiln.dialects.tensorflow.ops.normalization import AnyFormat, BatchNormV3, FusedBatchNormV3
from opkiln.dialects.tensorflow.ops.rules import FLOAT32, require_dtype, widened
from opkiln.dialects.tensorflow.ops.windows import (
    UNDILATED,
    UNDILATED_3D,
    AnyPadding,
    DataFormat,
    Padding,
    VolumeFormat,
)
from opkiln.errors import UnsupportedError
from opkiln.signature import FLOATS, dtypes

_T, _NARROW = Operand(FLOATS), dtypes("float32 float16 bfloat16")
Float = Annotated[Tensor, _T]
Floats = Annotated[list[Tensor], _T]
Statistic = Annotated[Tensor, Operand((FLOAT32,))]
Steps = tuple[str, ...]

# How many of `args` a step takes.
_ARGUMENT_COUNTS = {"BiasAdd": 1, "Add": 1, "FusedBatchNorm": 4}
_PLAIN_ACTIVATIONS = ("Relu", "Relu6", "Elu", "LeakyRelu", "Sigmoid", "Tanh")
_COMPOUND_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "GeluExact": lambda x: x * 0.5 * special.erfc(x * -math.sqrt(0.5)),
    "GeluApproximate": lambda x: x * hlo.unary("logistic", (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi)),
    "_MklSwish": lambda x: x * hlo.unary("logistic", x),
    "_FusedHardSwish": lambda x: x * hlo.clip(x + 3, 0, 6) / 6,
}


def _finish(y: Tensor, args: list[Tensor], steps: Steps, layout: AnyFormat, epsilon: float, alpha: float) -> Tensor:
    """Applies `fused_ops` to a layer's result. They stay apart, since the lowering fuses for itself."""
    known = [*_ARGUMENT_COUNTS, *_PLAIN_ACTIVATIONS, *_COMPOUND_ACTIVATIONS]
    if unknown := [step for step in steps if step not in known]:
        raise UnsupportedError(f"fused_ops may hold {', '.join(known)}, got {unknown[0]!r}")
    needed, supply = sum(_ARGUMENT_COUNTS.get(step, 0) for step in steps), iter(args)
    require(needed == len(args), f"fused_ops {list(steps)} take {needed} args, got {len(args)}")
    for step in steps:
        if step == "BiasAdd":
            y = BiasAdd(y, next(supply), "NCHW" if layout.startswith("NC") else "NHWC")
        elif step == "Add":
            addend = next(supply)
            total = y + addend
            require(same(total.shape, y.shape), f"the addend must broadcast to {y}, got {addend}")
            y = total
        elif step == "FusedBatchNorm":
            require(y.ndim >= 4, "only a convolution can be fused with FusedBatchNorm")
            scale, offset, mean, variance = (next(supply) for _ in range(4))
            y = FusedBatchNormV3(y, scale, offset, mean, variance, epsilon, 1, layout, is_training=False).y
        elif step == "LeakyRelu":
            y = LeakyRelu(y, alpha)
        elif step in _PLAIN_ACTIVATIONS:
            y = OPS[step].emitter(y)
        else:
            y = widened(_COMPOUND_ACTIVATIONS[step])(y)
    return y


@op
def _FusedConv2D(
    input: Float,
    filter: Float,
    args: Floats,
    strides: Ints,
    padding: AnyPadding,
    explicit_paddings: Ints = (),
    data_format: DataFormat = "NHWC",
    filter_format: Literal["HWIO"] = "HWIO",
    dilations: Ints = UNDILATED,
    fused_ops: Steps = (),
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
) -> Tensor:
    """Conv2D, then the steps in `fused_ops`, which take their operands from `args`."""
    y = Conv2D(input, filter, strides, padding, True, explicit_paddings, data_format, dilations)
    return _finish(y, args, fused_ops, data_format, epsilon, leakyrelu_alpha)


@op
def _FusedConv3D(
    input: Float,
    filter: Float,
    args: Floats,
    strides: Ints,
    padding: Padding,
    data_format: VolumeFormat = "NDHWC",
    dilations: Ints = UNDILATED_3D,
    padding_list: Ints = (),
    fused_ops: Steps = (),
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
) -> Tensor:
    """Conv3D, then the steps in `fused_ops`."""
    if any(padding_list):
        raise UnsupportedError(f"padding_list must be empty, got {list(padding_list)}")
    y = Conv3D(input, filter, strides, padding, data_format, dilations)
    return _finish(y, args, fused_ops, data_format, epsilon, leakyrelu_alpha)


@op
def _FusedDepthwiseConv2dNative(
    input: Float,
    filter: Float,
    args: Floats,
    strides: Ints,
    padding: Padding,
    data_format: DataFormat = "NHWC",
    dilations: Ints = UNDILATED,
    fused_ops: Steps = (),
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
) -> Tensor:
    """DepthwiseConv2dNative, then the steps in `fused_ops`."""
    y = DepthwiseConv2dNative(input, filter, strides, padding, (), data_format, dilations)
    return _finish(y, args, fused_ops, data_format, epsilon, leakyrelu_alpha)


@op
def _FusedMatMul(
    a: Float,
    b: Float,
    args: Floats,
    transpose_a: bool = False,
    transpose_b: bool = False,
    fused_ops: Steps = (),
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
) -> Tensor:
    """MatMul, then the steps in `fused_ops`."""
    return _finish(MatMul(a, b, transpose_a, transpose_b), args, fused_ops, "NHWC", epsilon, leakyrelu_alpha)


@op
def _FusedBatchNormEx(
    x: Annotated[Tensor, Operand(_NARROW)],
    scale: Statistic,
    offset: Statistic,
    mean: Statistic,
    variance: Statistic,
    side_input: Annotated[Sequence[Tensor], Operand(_NARROW)] = (),
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    activation_mode: Literal["Identity", "Relu"] = "Identity",
    data_format: DataFormat = "NHWC",
    is_training: bool = True,
) -> BatchNormV3:
    """FusedBatchNormV3, then the sum with a side input if there is one, and an activation."""
    require(len(side_input) <= 1, f"there can be one side input at most, got {len(side_input)}")
    results = FusedBatchNormV3(
        x, scale, offset, mean, variance, epsilon, exponential_avg_factor, data_format, is_training
    )
    y = results.y
    for addend in side_input:
        require_dtype("side_input", addend.dtype, [x.dtype])
        require(same(addend.shape, x.shape), f"side_input must have the shape of {x}, got {addend}")
        y += addend
    return results._replace(y=hlo.maximum(y, 0) if activation_mode == "Relu" else y)
