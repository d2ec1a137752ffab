"""The stock quantized matmul and elementwise ops."""

from typing import Annotated, NamedTuple

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Size, allows, equal, product, proves, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float32, Operand, op
from opkiln.dialects.tensorflow.ops import quantization, zero_points
from opkiln.dialects.tensorflow.ops.quantization import (
    INT32,
    UINT8,
    Range,
    clamped,
    quantized_of,
    require_dtype,
    scalar_range,
    stock_scheme,
)
from opkiln.dialects.tensorflow.ops.quantize import QInt8, QuantizedProduct
from opkiln.dialects.tensorflow.ops.rules import BOOL
from opkiln.signature import DType

Bytes = Annotated[Tensor, Operand((UINT8,))]
BytesOrSums = Annotated[Tensor, Operand((UINT8, INT32))]


class Activations(NamedTuple):
    activations: Tensor
    min_activations: Tensor
    max_activations: Tensor


class Combined(NamedTuple):
    z: Tensor
    min_z: Tensor
    max_z: Tensor


class Biased(NamedTuple):
    output: Tensor
    min_out: Tensor
    max_out: Tensor


def _open_range(name: str, low: Tensor, high: Tensor) -> Range:
    scalar_range(name, low, high)
    require_all(hlo.compare(low, "LT", high), f"min_{name} must be below max_{name}", low, high)
    return low, high


@op
def QuantizedMatMul(
    a: Bytes,
    b: Bytes,
    min_a: Float32,
    max_a: Float32,
    min_b: Float32,
    max_b: Float32,
    Toutput: DType = INT32,
    transpose_a: bool = False,
    transpose_b: bool = False,
    Tactivation: DType = UINT8,
) -> QuantizedProduct:
    """The product of two matrices of quantized values less their zero points, as qint32."""
    require_dtype("Toutput", Toutput, (INT32,))
    require_dtype("Tactivation", Tactivation, quantization.QUANTIZED_DTYPES)
    lhs, rhs = (
        stock_scheme(UINT8, *_open_range("a", min_a, max_a)),
        stock_scheme(UINT8, *_open_range("b", min_b, max_b)),
    )
    sums = zero_points.matmul(a, b, lhs, rhs, transpose_a, transpose_b)
    return QuantizedProduct(sums, *quantization.int32_range(lhs.scale * rhs.scale))


@op
def QuantizedMul(
    x: Bytes, y: Bytes, min_x: Float32, max_x: Float32, min_y: Float32, max_y: Float32, Toutput: DType = INT32
) -> Combined:
    """x * y as qint32, broadcast as in NumPy."""
    require_dtype("Toutput", Toutput, (INT32,))
    lhs, rhs = (
        stock_scheme(UINT8, *_open_range("x", min_x, max_x)),
        stock_scheme(UINT8, *_open_range("y", min_y, max_y)),
    )
    z = (hlo.convert(x, INT32) - lhs.zero) * (hlo.convert(y, INT32) - rhs.zero)
    return Combined(z, *quantization.int32_range(lhs.scale * rhs.scale))


@op
def QuantizedAdd(
    x: Bytes, y: Bytes, min_x: Float32, max_x: Float32, min_y: Float32, max_y: Float32, Toutput: DType = INT32
) -> Combined:
    """x + y as qint32, broadcast as in NumPy, in a range 2^14 times the larger of theirs."""
    require_dtype("Toutput", Toutput, (INT32,))
    x_range, y_range = _open_range("x", min_x, max_x), _open_range("y", min_y, max_y)
    top = hlo.maximum(quantization.magnitude(*x_range), quantization.magnitude(*y_range)) * 2**14

    def widened(term: Tensor, bounds: Range, is_single: Size) -> Tensor:
        def exactly(quantized: Tensor) -> Tensor:
            return clamped(quantized_of(quantization.real_of(quantized, *bounds), INT32, -top, top), INT32)

        if proves(is_single):
            return exactly(term)
        # TensorFlow goes on from quantized values 0 and 1 in whole steps.
        first, second = (exactly(hlo.constant(quantized, UINT8)) for quantized in (0, 1))
        stepped = hlo.convert(term, INT32) * (second - first) + first
        return hlo.select(hlo.of_sizes(is_single, BOOL), exactly(term), stepped) if allows(is_single) else stepped

    x_is_single, y_is_single = (equal(product(term.shape), 1) for term in (x, y))
    return Combined(widened(x, x_range, x_is_single) + widened(y, y_range, y_is_single * (1 - x_is_single)), -top, top)


@op
def QuantizedBiasAdd(
    input: QInt8,
    bias: QInt8,
    min_input: Float32,
    max_input: Float32,
    min_bias: Float32,
    max_bias: Float32,
    out_type: DType,
) -> Biased:
    """Add a quantized value to each channel. Gives qint32, in a range 2^17 times the larger of the two."""
    require_dtype("out_type", out_type, (INT32,))
    require(input.ndim >= 2, f"input must have rank 2 or more, got {input}")
    channels = input.size(-1)
    require(
        channels and same(bias.shape, (channels,)), f"bias must have a value for each channel of {input}, got {bias}"
    )
    scalar_range("input", min_input, max_input), scalar_range("bias", min_bias, max_bias)
    top = hlo.maximum(hlo.maximum(max_input, -min_input), hlo.maximum(max_bias, -min_bias)) * 2**17
    wide_input, wide_bias = (
        quantization.quantize_min_first(quantization.dequantize_min_first(*term), INT32, -top, top)
        for term in ((input, min_input, max_input), (bias, min_bias, max_bias))
    )
    return Biased(wide_input + (wide_bias + clamped(quantized_of(0, INT32, -top, top), INT32)), -top, top)


@op
def QuantizedRelu(
    features: BytesOrSums, min_features: Float32, max_features: Float32, out_type: DType = UINT8
) -> Activations:
    """Raise quantized values to that of 0. The range passes through."""
    require_dtype(f"out_type, for features {features},", out_type, (features.dtype,))
    bounds = scalar_range("features", min_features, max_features)
    return Activations(hlo.maximum(features, clamped(quantized_of(0, out_type, *bounds), out_type)), *bounds)


@op
def QuantizedRelu6(
    features: BytesOrSums, min_features: Float32, max_features: Float32, out_type: DType = UINT8
) -> Activations:
    """Keep quantized values between those of 0 and 6. The range passes through."""
    raised, low, high = QuantizedRelu(features, min_features, max_features, out_type)
    return Activations(hlo.minimum(raised, clamped(quantized_of(6, out_type, low, high), out_type)), low, high)
