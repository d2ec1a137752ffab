"""Batch normalization and local response normalization, and their gradients."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.attributes import Ints, Window
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, Float32, Operand, op
from opkiln.dialects.tensorflow.ops import windows
from opkiln.dialects.tensorflow.ops.pools import NarrowFloat
from opkiln.dialects.tensorflow.ops.windows import DataFormat
from opkiln.signature import dtypes, sum_dtype

AnyFormat = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]
Statistic = Annotated[Tensor, Operand(dtypes("float32 bfloat16"))]
_FLOAT32 = np.dtype(np.float32)


class BatchNorm(NamedTuple):
    y: Tensor
    batch_mean: Tensor
    batch_variance: Tensor
    reserve_space_1: Tensor
    reserve_space_2: Tensor


class BatchNormV3(NamedTuple):
    y: Tensor
    batch_mean: Tensor
    batch_variance: Tensor
    reserve_space_1: Tensor
    reserve_space_2: Tensor
    reserve_space_3: Tensor


class BatchNormGradients(NamedTuple):
    x_backprop: Tensor
    scale_backprop: Tensor
    offset_backprop: Tensor
    reserve_space_3: Tensor
    reserve_space_4: Tensor


class BatchNormGradientsV3(NamedTuple):
    x_backprop: Tensor
    scale_backprop: Tensor
    offset_backprop: Tensor
    reserve_space_4: Tensor
    reserve_space_5: Tensor


@dataclass(frozen=True)
class _Channels:
    """Going between a batch of images and vectors with a value for each of its channels."""

    x: Tensor
    axis: int

    @classmethod
    def of(cls, x: Tensor, data_format: str, **vectors: Tensor) -> "_Channels":
        windows.require_rank(len(data_format), x=x)
        axis = data_format.index("C")
        for name, vector in vectors.items():
            windows.require_shape(name, vector, "a value for each channel", (x.size(axis),))
        return cls(x, axis)

    @property
    def _others(self) -> Ints:
        return tuple(axis for axis in range(self.x.ndim) if axis != self.axis)

    @property
    def count(self) -> Tensor:
        """How many values each channel has."""
        return indexing.extent(product(self.x.shape[axis] for axis in self._others), _FLOAT32)

    def total(self, values: Tensor) -> Tensor:
        return hlo.total(values, self._others)

    def broadcast(self, vector: Tensor) -> Tensor:
        return hlo.along(vector, self.axis, self.x.ndim)

    def normalized(self, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
        """One product and one sum for each element. The rest folds, or is done once for each channel."""
        wide = sum_dtype(self.x.dtype)
        x, scale, offset, mean, variance = (hlo.convert(v, wide) for v in (self.x, scale, offset, mean, variance))
        factor = scale * hlo.unary("rsqrt", variance + epsilon)
        return hlo.convert(x * self.broadcast(factor) + self.broadcast(offset - mean * factor), self.x.dtype)


@op
def FusedBatchNormV3(
    x: NarrowFloat,
    scale: Statistic,
    offset: Statistic,
    mean: Statistic,
    variance: Statistic,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: AnyFormat = "NHWC",
    is_training: bool = True,
) -> BatchNormV3:
    """Normalize each channel by the given statistics or, in training, by the batch's, and update them."""
    rate, unused = exponential_avg_factor, hlo.constant(0, scale.dtype)
    given = {} if is_training and rate == 1 else {"mean": mean, "variance": variance}
    channels = _Channels.of(x, data_format, scale=scale, offset=offset, **given)
    if not is_training:
        y = channels.normalized(scale, offset, mean, variance, epsilon)
        return BatchNormV3(y, mean, variance, mean, variance, unused)

    values, gain, shift = (hlo.convert(v, _FLOAT32) for v in (x, scale, offset))
    count = channels.count
    centre = channels.total(values) / count
    centred = values - channels.broadcast(centre)
    biased = channels.total(centred * centred) / count
    y = centred * channels.broadcast(gain * hlo.unary("rsqrt", biased + epsilon)) + channels.broadcast(shift)
    running = [centre, biased * (count / hlo.maximum(count - 1, 1))]
    for i, old in enumerate(given.values()):
        running[i] = hlo.convert(old, _FLOAT32) * (1 - rate) + running[i] * rate
    new_mean, new_variance, centre, biased = (hlo.convert(v, scale.dtype) for v in (*running, centre, biased))
    return BatchNormV3(hlo.convert(y, x.dtype), new_mean, new_variance, centre, biased, unused)


@op
def FusedBatchNormV2(
    x: NarrowFloat,
    scale: Float32,
    offset: Float32,
    mean: Float32,
    variance: Float32,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: DataFormat = "NHWC",
    is_training: bool = True,
) -> BatchNorm:
    """FusedBatchNormV3 on images, without its last result."""
    settings = (epsilon, exponential_avg_factor, data_format, is_training)
    return BatchNorm(*FusedBatchNormV3(x, scale, offset, mean, variance, *settings)[:5])


@op
def FusedBatchNorm(
    x: Float32,
    scale: Float32,
    offset: Float32,
    mean: Float32,
    variance: Float32,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: DataFormat = "NHWC",
    is_training: bool = True,
) -> BatchNorm:
    """FusedBatchNormV2 for float32."""
    return FusedBatchNormV2(x, scale, offset, mean, variance, epsilon, exponential_avg_factor, data_format, is_training)


@op
def BatchNormWithGlobalNormalization(
    t: Float, m: Float, v: Float, beta: Float, gamma: Float, variance_epsilon: float, scale_after_normalization: bool
) -> Tensor:
    """Batch normalization of NHWC images by a given mean and variance, as the earliest graphs have it."""
    channels = _Channels.of(t, "NHWC", m=m, v=v, beta=beta, gamma=gamma)
    scale = gamma if scale_after_normalization else hlo.full(gamma.shape, 1, gamma.dtype)
    return channels.normalized(scale, beta, m, v, variance_epsilon)


@op
def FusedBatchNormGradV3(
    y_backprop: NarrowFloat,
    x: NarrowFloat,
    scale: Float32,
    reserve_space_1: Float32,
    reserve_space_2: Float32,
    reserve_space_3: Float32,
    epsilon: float = 0.0001,
    data_format: AnyFormat = "NHWC",
    is_training: bool = True,
) -> BatchNormGradientsV3:
    """The gradients of FusedBatchNormV3. The first two reserves are the mean and variance that it used."""
    channels = _Channels.of(
        x, data_format, scale=scale, reserve_space_1=reserve_space_1, reserve_space_2=reserve_space_2
    )
    windows.require_shape("y_backprop", y_backprop, "the shape of x", x.shape)
    dy, inverse = hlo.convert(y_backprop, _FLOAT32), hlo.unary("rsqrt", reserve_space_2 + epsilon)
    normalized = (hlo.convert(x, _FLOAT32) - channels.broadcast(reserve_space_1)) * channels.broadcast(inverse)
    d_scale, d_offset = channels.total(dy * normalized), channels.total(dy)
    if is_training:
        count = channels.count
        dy = dy - channels.broadcast(d_offset / count) - normalized * channels.broadcast(d_scale / count)
    dx, unused = hlo.convert(dy * channels.broadcast(scale * inverse), x.dtype), hlo.full((0,), 0, _FLOAT32)
    return BatchNormGradientsV3(dx, d_scale, d_offset, unused, unused)


@op
def FusedBatchNormGradV2(
    y_backprop: NarrowFloat,
    x: NarrowFloat,
    scale: Float32,
    reserve_space_1: Float32,
    reserve_space_2: Float32,
    epsilon: float = 0.0001,
    data_format: DataFormat = "NHWC",
    is_training: bool = True,
) -> BatchNormGradients:
    """The gradients of FusedBatchNormV2."""
    reserves = (reserve_space_1, reserve_space_2, hlo.constant(0, _FLOAT32))
    return BatchNormGradients(*FusedBatchNormGradV3(y_backprop, x, scale, *reserves, epsilon, data_format, is_training))


@op
def FusedBatchNormGrad(
    y_backprop: Float32,
    x: Float32,
    scale: Float32,
    reserve_space_1: Float32,
    reserve_space_2: Float32,
    epsilon: float = 0.0001,
    data_format: DataFormat = "NHWC",
    is_training: bool = True,
) -> BatchNormGradients:
    """The gradients of FusedBatchNorm."""
    reserves = (reserve_space_1, reserve_space_2)
    return FusedBatchNormGradV2(y_backprop, x, scale, *reserves, epsilon, data_format, is_training)


def _nearby_sums(x: Tensor, radius: int) -> Tensor:
    """For each channel, the sum of those within `radius` of it."""
    require(radius >= 0, f"depth_radius must not be negative, got {radius}")
    radius = min(radius, max(x.size(3) - 1, 0))
    window = replace(Window.dense(4), padding=((0, 0),) * 3 + ((radius, radius),))
    return hlo.reduce_window(x, "add", (1, 1, 1, 2 * radius + 1), window)


def _inverse_power(x: Tensor, beta: float) -> Tensor:
    """The usual exponents take roots, which are much faster than a power."""
    if beta not in (0.5, 0.75):
        return hlo.binary("power", x, -beta)
    root = hlo.unary("rsqrt", x)
    return root if beta == 0.5 else root * hlo.unary("sqrt", root)


@op
def LRN(input: NarrowFloat, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5) -> Tensor:
    """input / (bias + alpha * s) ** beta, where s sums the squares of the channels within `depth_radius`."""
    windows.require_rank(4, input=input)
    x = hlo.convert(input, _FLOAT32)
    return hlo.convert(x * _inverse_power(_nearby_sums(x * x, depth_radius) * alpha + bias, beta), input.dtype)


@op
def LRNGrad(
    input_grads: NarrowFloat,
    input_image: NarrowFloat,
    output_image: NarrowFloat,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
) -> Tensor:
    """The gradient of LRN."""
    windows.require_rank(4, input_image=input_image)
    for name, other in (("input_grads", input_grads), ("output_image", output_image)):
        windows.require_shape(name, other, "the shape of input_image", input_image.shape)
    dy, x, y = (hlo.convert(v, _FLOAT32) for v in (input_grads, input_image, output_image))
    norm = _nearby_sums(x * x, depth_radius) * alpha + bias
    through_norms = x * _nearby_sums(dy * y / norm, depth_radius) * (2 * alpha * beta)
    return hlo.convert(dy * _inverse_power(norm, beta) - through_norms, input_image.dtype)
