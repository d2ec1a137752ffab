"""TensorFlow's stock quantized ops. Zero points are subtracted first, and sums are exact."""

from typing import Any, NamedTuple

import numpy as np

from opkiln.conformance.reference import onednn
from opkiln.conformance.reference.quantize import Quantized, QuantizedProduct, Requantized, Span, away, clamp_to, floats
from opkiln.conformance.reference.sliding import ImageWindow
from opkiln.conformance.reference.values import Array, dtype_named, raw_op, tensor

_SUMS = np.dtype(np.int32)


class Activations(NamedTuple):
    activations: Array
    min_activations: Array
    max_activations: Array


class Combined(NamedTuple):
    z: Array
    min_z: Array
    max_z: Array


class Biased(NamedTuple):
    output: Array
    min_out: Array
    max_out: Array


class Resized(NamedTuple):
    resized_images: Array
    out_min: Array
    out_max: Array


def _quantized(value: Any, natural: Any = np.uint8) -> Array:
    return np.asarray(value, getattr(value, "dtype", natural))


class _Ruler:
    """The values of a dtype, laid over a range. TensorFlow reads one number in float64, and a tensor in float32."""

    def __init__(self, dtype: Any, low: Any, high: Any) -> None:
        self.dtype, self.low, self.high = dtype, floats(low).reshape(()), floats(high).reshape(())
        self.first, self.count = np.iinfo(dtype).min, 2.0 ** np.iinfo(dtype).bits
        self.width = float(self.high - self.low)
        self.full_width = self.width * (self.count / (self.count - 1))
        self.step = floats(self.width / (self.count - 1))

    def quantize(self, real: Any) -> Array:
        per_unit = self.count / self.full_width if self.width else 0
        return np.asarray(away(np.float64(real) * per_unit) - away(np.float64(self.low) * per_unit) + self.first)

    def _start(self) -> Array:
        return floats(away(self.low / self.step)) * self.step if self.width else self.low

    def real(self, quantized: Any) -> Array:
        return floats(self._start() + (np.float64(quantized) - self.first) * (self.full_width / self.count))

    def dequantize_all(self, quantized: Array) -> Array:
        return floats((self._start() - floats(self.first) * self.step) + floats(quantized) * self.step)

    def quantize_all(self, reals: Array) -> Array:
        per_unit = floats((self.count - 1) / self.width if self.width else 0)
        whole = floats(away(reals * per_unit)) - (floats(away(self.low * per_unit)) - floats(self.first))
        return clamp_to(np.minimum(whole, np.nextafter(floats(2**31), floats(0))), self.dtype)

    def centred(self, quantized: Any) -> Array:
        return np.asarray(np.asarray(quantized, np.float64) - self.quantize(0))


def _product(sums: Array, a: _Ruler, b: _Ruler) -> tuple[Array, Array, Array]:
    top = floats(a.step * b.step * floats(2**31))
    return np.asarray(sums).astype(np.int64).astype(_SUMS), floats(-top), top


@raw_op
def QuantizedConv2D(
    input: Any, filter: Any, min_input: Any, max_input: Any, min_filter: Any, max_filter: Any, **settings: Any
) -> Quantized:
    if _quantized(filter).dtype == np.int8:
        ranges = {"min_input": min_input, "max_input": max_input, "min_filter": min_filter, "max_filter": max_filter}
        return onednn.QuantizedConv2DPerChannel(input=input, filter=filter, **ranges, **settings)
    a, b = _Ruler(np.uint8, min_input, max_input), _Ruler(np.uint8, min_filter, max_filter)
    sums = ImageWindow(settings["strides"], settings["padding"]).convolve(a.centred(input), b.centred(filter))
    return Quantized(*_product(sums, a, b))


@raw_op
def QuantizedMatMul(
    a: Any,
    b: Any,
    min_a: Any,
    max_a: Any,
    min_b: Any,
    max_b: Any,
    Toutput: Any = "qint32",
    transpose_a: bool = False,
    transpose_b: bool = False,
    Tactivation: Any = "quint8",
) -> QuantizedProduct:
    left, right = _Ruler(np.uint8, min_a, max_a), _Ruler(np.uint8, min_b, max_b)
    a, b = left.centred(a), right.centred(b)
    return QuantizedProduct(*_product((a.T if transpose_a else a) @ (b.T if transpose_b else b), left, right))


@raw_op
def QuantizedMul(x: Any, y: Any, min_x: Any, max_x: Any, min_y: Any, max_y: Any, Toutput: Any = "qint32") -> Combined:
    left, right = _Ruler(np.uint8, min_x, max_x), _Ruler(np.uint8, min_y, max_y)
    return Combined(*_product(left.centred(x) * right.centred(y), left, right))


@raw_op
def QuantizedAdd(x: Any, y: Any, min_x: Any, max_x: Any, min_y: Any, max_y: Any, Toutput: Any = "qint32") -> Combined:
    top = floats(abs(floats([min_x, max_x, min_y, max_y])).max() * 2**14)
    wide, terms = _Ruler(_SUMS, -top, top), [(_quantized(x), min_x, max_x), (_quantized(y), min_y, max_y)]
    single = next((quantized for quantized, _, _ in terms if quantized.size == 1), None)
    total: Any = 0
    for quantized, low, high in terms:
        table = wide.quantize(_Ruler(np.uint8, low, high).real(np.arange(256)))
        if quantized is not single:
            table = table[0] + np.arange(256) * (table[1] - table[0])
        total = total + table[quantized]
    return Combined(clamp_to(total, _SUMS), wide.low, wide.high)


@raw_op
def QuantizedBiasAdd(
    input: Any, bias: Any, min_input: Any, max_input: Any, min_bias: Any, max_bias: Any, out_type: Any
) -> Biased:
    top = floats(max(floats(max_input), -floats(min_input), floats(max_bias), -floats(min_bias)) * 2**17)
    wide, dtype = _Ruler(_SUMS, -top, top), getattr(input, "dtype", _quantized(bias).dtype)
    total = wide.quantize(0)
    for quantized, low, high in ((input, min_input, max_input), (bias, min_bias, max_bias)):
        total = total + wide.quantize_all(_Ruler(dtype, low, high).dequantize_all(np.asarray(quantized)))
    return Biased(total.astype(np.int64).astype(_SUMS), wide.low, wide.high)


def _between(ceiling: float | None) -> Any:
    @raw_op
    def relu(features: Any, min_features: Any, max_features: Any, out_type: Any = "quint8") -> Activations:
        ruler = _Ruler(dtype_named(out_type), min_features, max_features)
        kept = np.clip(
            np.asarray(features, np.float64), ruler.quantize(0), ruler.quantize(ceiling) if ceiling else np.inf
        )
        return Activations(clamp_to(kept, ruler.dtype), ruler.low, ruler.high)

    return relu


QuantizedRelu, QuantizedRelu6 = _between(None), _between(6)


@raw_op
def Requantize(
    input: Any, input_min: Any, input_max: Any, requested_output_min: Any, requested_output_max: Any, out_type: Any
) -> Requantized:
    old = _Ruler(_SUMS, input_min, input_max)
    new = _Ruler(dtype_named(out_type), requested_output_min, requested_output_max)
    if new.dtype == np.int8:
        return Requantized(new.quantize_all(old.dequantize_all(np.asarray(input))), new.low, new.high)
    factor = offset = 0
    if new.width:
        factor = int(255 * 65536 * old.width / new.width)
        offset = int((old.low + old.high) / 2 * floats(255 / new.width) * 65536)
        offset -= int(away(65536 * (float(new.low) * 255) / new.width))
    # Python's integers, since the product can pass 64 bits.
    fixed = (((np.asarray(input).astype(object) * factor) >> 32) + offset + 32768) >> 16
    return Requantized(clamp_to(np.asarray(fixed), np.uint8), new.low, new.high)


@raw_op
def RequantizationRange(input: Any, input_min: Any, input_max: Any) -> Span:
    ruler, quantized = _Ruler(_SUMS, input_min, input_max), np.asarray(input)
    return Span(
        floats(min(0, ruler.real(quantized.min(initial=2**31 - 1)))), ruler.real(quantized.max(initial=-(2**31)))
    )


@raw_op
def QuantizeDownAndShrinkRange(out_type: Any, **given: Any) -> Requantized:
    low, high = RequantizationRange(**given)
    return Requantize(**given, requested_output_min=low, requested_output_max=high, out_type=out_type)


@raw_op
def QuantizedAvgPool(input: Any, min_input: Any, max_input: Any, **window: Any) -> Quantized:
    quantized = _quantized(input)
    means = onednn.window_means(quantized, **window)
    rounded = np.floor(means) if quantized.dtype == np.uint8 else np.rint(means)
    return Quantized(rounded.astype(quantized.dtype), floats(min_input), floats(max_input))


@raw_op
def QuantizedReshape(tensor: Any, shape: Any, input_min: Any, input_max: Any) -> Requantized:
    return Requantized(_quantized(tensor).reshape(shape), floats(input_min), floats(input_max))


@raw_op
def QuantizedConcat(concat_dim: Any, values: Any, input_mins: Any, input_maxes: Any) -> Requantized:
    dtype = _quantized(values[0]).dtype
    rulers = [_Ruler(dtype, low, high) for low, high in zip(input_mins, input_maxes, strict=True)]
    low, high = min(0, *(float(old.low) for old in rulers)), max(float(old.high) for old in rulers)
    new = _Ruler(dtype, low, high) if dtype == np.uint8 else _Ruler(dtype, -max(-low, high), max(-low, high))
    parts = [
        _quantized(part) if (old.low, old.high) == (new.low, new.high) else new.quantize_all(old.dequantize_all(part))
        for part, old in zip(values, rulers, strict=True)
    ]
    return Requantized(np.concatenate(parts, int(concat_dim)), new.low, new.high)


def _neighbours(old: int, new: int, align_corners: bool, half: float) -> tuple[Array, Array, Array]:
    scale = floats(old - 1) / floats(new - 1) if align_corners and new > 1 else floats(old) / floats(new)
    at = (np.arange(new, dtype=np.float32) + half) * scale - half
    return np.floor(at).astype(int).clip(0, old - 1), np.ceil(at).astype(int).clip(0, old - 1), at - np.floor(at)


@raw_op
def QuantizedResizeBilinear(
    images: Any, size: Any, min: Any, max: Any, align_corners: bool = False, half_pixel_centers: bool = False
) -> Resized:
    x = tensor(images)
    if x.shape[1:3] == tuple(size):
        return Resized(x, floats(min), floats(max))
    (up, down, dy), (left, right, dx) = (
        _neighbours(old, new, align_corners, half_pixel_centers / 2)
        for old, new in zip(x.shape[1:3], size, strict=True)
    )
    if is_fixed := x.dtype.kind != "f":
        x = clamp_to(floats(x), x.dtype)
    one, wide = (2 ** (7 if x.itemsize == 1 else 30), np.int64) if is_fixed else (1, np.float64)
    dx, dy = (dx * one).astype(wide)[:, None], (dy * one).astype(wide)[:, None, None]
    top, bottom = (
        rows[:, :, left] * one + (rows[:, :, right] - rows[:, :, left]) * dx
        for rows in (x[:, up].astype(wide), x[:, down].astype(wide))
    )

    def cut(value: Array) -> Array:
        return np.asarray(np.sign(value) * (abs(value) // one))

    blend = cut(top + cut(bottom - top) * dy + one // 2) if is_fixed else top + (bottom - top) * dy
    return Resized(blend.astype(x.dtype), floats(min), floats(max))
