"""The Uniform ops on single tensors. They take scales and zero points where the others take ranges."""

from typing import Annotated

from opkiln.dialects.stablehlo import hlo, quantized_types
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.quantized_types import Scheme
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Shape
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float32, Operand, op
from opkiln.dialects.tensorflow.ops import quantization
from opkiln.dialects.tensorflow.ops.quantization import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, require_dtype
from opkiln.dialects.tensorflow.ops.quantize import QInt32
from opkiln.signature import DType, format_shape

Int32 = Annotated[Tensor, Operand((INT32,))]


def scheme_of(prefix: str, shape: Shape, dtype: DType, scales: Tensor, zero_points: Tensor, axis: int) -> Scheme:
    """The checked scheme of a tensor. `prefix` starts the names of its parameters."""
    where = f"shape {format_shape(shape)}"
    require(-1 <= axis < len(shape), f"{prefix}quantization_axis must be -1 or an axis of {where}, got {axis}")
    wanted = () if axis < 0 else (Tensor(shape, dtype).size(axis),)
    require(
        scales.sizes == zero_points.sizes == wanted,
        f"{prefix}scales and {prefix}zero_points must have shape {list(wanted)} for axis {axis} of {where}, "
        f"got {scales} and {zero_points}",
    )
    require_all(hlo.compare(scales, "GT", 0), f"{prefix}scales must be positive", scales)
    return Scheme(dtype, scales, zero_points, axis)


def limited(prefix: str, scheme: Scheme, least: int, most: int) -> Scheme:
    first, last = scheme.bounds
    require(
        first <= least <= most <= last,
        f"{prefix}quantization_min_val and {prefix}quantization_max_val must be in order and fit {scheme.dtype}, "
        f"got {least} and {most}",
    )
    return Scheme(scheme.dtype, scheme.scale, scheme.zero, scheme.axis, (least, most))


def wide_scale(scheme: Scheme, rank: int) -> Tensor:
    return hlo.convert(scheme.along(rank)[0], FLOAT64)


def _times(x: Tensor, ratio: Tensor) -> Tensor:
    """int32 times a float64 cut to 31 bits, rounded with halves up, as int64 within int32's limits."""
    # Past these limits every product is 0, or saturates.
    bits = hlo.bitcast(hlo.clip(ratio, 2.0**-33, 2.0**30 - 0.5), INT64)
    factor = hlo.binary("shift_right_arithmetic", hlo.binary("and", bits, 2**52 - 1) + (2**52 + 2**21), 22)
    shift = (31 + 1022) - hlo.binary("shift_right_arithmetic", bits, 52)
    product = hlo.convert(x, INT64) * factor + hlo.binary("shift_left", 1, shift - 1)
    return hlo.clip(hlo.binary("shift_right_arithmetic", product, shift), -(2**31), 2**31 - 1)


def _offset(steps: Tensor, output: Scheme) -> Tensor:
    """int64 steps from the zero point, as quantized values."""
    integers = hlo.clip(steps + hlo.convert(output.along(steps.ndim)[1], INT64), *output.bounds)
    if output.dtype != INT32 and quantized_types.wanted(output):
        return quantization.as_quantized(hlo.convert(integers, FLOAT32), output)
    return hlo.convert(integers, output.dtype)


def rescale(steps: Tensor, scale: Tensor, output: Scheme) -> Tensor:
    """int32 multiples of a float64 scale, as quantized values."""
    return _offset(_times(steps, scale / wide_scale(output, steps.ndim)), output)


def _steps(x: Tensor, scheme: Scheme) -> Tensor:
    return hlo.convert(x, INT32) - scheme.along(x.ndim)[1]


@op
def UniformQuantize(
    input: Float32,
    scales: Float32,
    zero_points: Int32,
    Tout: DType,
    quantization_min_val: int,
    quantization_max_val: int,
    quantization_axis: int = -1,
) -> Tensor:
    """input / scale + zero point, with halves rounded up."""
    require_dtype("Tout", Tout, (INT8, UINT8, INT32))
    scheme = scheme_of("", input.shape, Tout, scales, zero_points, quantization_axis)
    scheme = limited("", scheme, quantization_min_val, quantization_max_val)
    scale, zero = scheme.along(input.ndim)
    steps = quantization.round_up(input * (1 / scale))
    if Tout != INT32:
        return quantization.as_quantized(steps + hlo.convert(zero, FLOAT32), scheme)
    return hlo.clip(quantization.saturating_add(quantization.saturate(steps, INT32), zero), *scheme.bounds)


@op
def UniformDequantize(
    input: Annotated[Tensor, Operand((INT8, UINT8, INT32))],
    scales: Float32,
    zero_points: Int32,
    Tout: DType,
    quantization_min_val: int,
    quantization_max_val: int,
    quantization_axis: int = -1,
) -> Tensor:
    """(input - zero point) * scale."""
    require_dtype("Tout", Tout, (FLOAT32,))
    scheme = scheme_of("", input.shape, input.dtype, scales, zero_points, quantization_axis)
    if quantized_types.wanted(scheme):
        return quantized_types.dequantize(input, scheme)
    return hlo.convert(_steps(input, scheme), FLOAT32) * scheme.along(input.ndim)[0]


@op
def UniformRequantize(
    input: Annotated[Tensor, Operand((INT8, INT32))],
    input_scales: Float32,
    input_zero_points: Int32,
    output_scales: Float32,
    output_zero_points: Int32,
    Tout: DType,
    input_quantization_min_val: int,
    input_quantization_max_val: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
    input_quantization_axis: int = -1,
    output_quantization_axis: int = -1,
) -> Tensor:
    """Quantized values to qint8 values with other scales and zero points."""
    require_dtype("Tout", Tout, (INT8,))
    old = scheme_of("input_", input.shape, input.dtype, input_scales, input_zero_points, input_quantization_axis)
    new = scheme_of("output_", input.shape, Tout, output_scales, output_zero_points, output_quantization_axis)
    require(
        old.axis == new.axis or -1 in (old.axis, new.axis),
        f"the input's and the output's quantization axes must be equal, or one -1, got {old.axis} and {new.axis}",
    )
    new = limited("output_", new, output_quantization_min_val, output_quantization_max_val)
    return rescale(_steps(input, old), wide_scale(old, input.ndim), new)


@op
def UniformQuantizedAdd(
    lhs: QInt32,
    rhs: QInt32,
    lhs_scales: Float32,
    lhs_zero_points: Int32,
    rhs_scales: Float32,
    rhs_zero_points: Int32,
    output_scales: Float32,
    output_zero_points: Int32,
    lhs_quantization_min_val: int,
    lhs_quantization_max_val: int,
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
    lhs_quantization_axis: int = -1,
    rhs_quantization_axis: int = -1,
    output_quantization_axis: int = -1,
) -> Tensor:
    """lhs + rhs, each first brought to the output's scale. They broadcast as in NumPy."""
    shape = hlo.broadcast_shape(lhs.shape, rhs.shape)
    output = scheme_of("output_", shape, INT32, output_scales, output_zero_points, output_quantization_axis)
    output = limited("output_", output, output_quantization_min_val, output_quantization_max_val)

    def term(name: str, x: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
        scheme = scheme_of(f"{name}_", x.shape, INT32, scales, zero_points, axis)
        require(
            output.axis < 0 or (axis >= 0 and x.ndim - axis == len(shape) - output.axis),
            f"{name}_quantization_axis must be the axis that broadcasts to the output's, {output.axis}, got {axis}",
        )
        return _times(_steps(x, scheme), wide_scale(scheme, x.ndim) / wide_scale(output, len(shape)))

    left = term("lhs", lhs, lhs_scales, lhs_zero_points, lhs_quantization_axis)
    return _offset(left + term("rhs", rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis), output)


@op
def UniformQuantizedClipByValue(
    operand: QInt32,
    min: QInt32,
    max: QInt32,
    scales: Float32,
    zero_points: Int32,
    quantization_min_val: int,
    quantization_max_val: int,
    quantization_axis: int = -1,
) -> Tensor:
    """Keep quantized values between `min` and `max`, which have their scales and zero points."""
    scheme_of("", operand.shape, INT32, scales, zero_points, quantization_axis)
    require(
        min.sizes == max.sizes == scales.sizes,
        f"min and max must have the shape of scales, {format_shape(scales.shape)}, got {min} and {max}",
    )
    least, most = (hlo.along(bound, quantization_axis, operand.ndim) for bound in (min, max))
    return hlo.minimum(hlo.maximum(operand, least), most)
