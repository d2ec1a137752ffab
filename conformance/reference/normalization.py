"""Batch normalization and local response normalization, and their gradients."""

from typing import Any, NamedTuple

import numpy as np

from opkiln.conformance.reference.values import Array, raw_op, tensor, tensors, widen


class BatchNorm(NamedTuple):
    y: Array
    batch_mean: Array
    batch_variance: Array
    reserve_space_1: Array
    reserve_space_2: Array


class BatchNormV3(NamedTuple):
    y: Array
    batch_mean: Array
    batch_variance: Array
    reserve_space_1: Array
    reserve_space_2: Array
    reserve_space_3: Array


class Gradients(NamedTuple):
    x_backprop: Array
    scale_backprop: Array
    offset_backprop: Array
    reserve_space_3: Array
    reserve_space_4: Array


class GradientsV3(NamedTuple):
    x_backprop: Array
    scale_backprop: Array
    offset_backprop: Array
    reserve_space_4: Array
    reserve_space_5: Array


def _per_channel(x: Array) -> Array:
    return np.asarray(x.sum(tuple(range(x.ndim - 1))))


def _batch_norm(
    x: Any, scale: Any, offset: Any, mean: Any, variance: Any, epsilon: float, rate: float, order: str, training: bool
) -> list[Array]:
    x, vectors = tensor(x), tensors(scale, offset, mean, variance)
    values, (scale, offset, mean, variance) = np.moveaxis(widen(x), order.index("C"), -1), map(widen, vectors)
    running = [mean, variance]
    if training:
        count = np.prod(values.shape[:-1])
        mean = _per_channel(values) / count
        variance = _per_channel((values - mean) ** 2) / count
        news = [mean, variance * count / max(count - 1, 1)]
        running = news if rate == 1 else [(1 - rate) * old + rate * new for old, new in zip(running, news, strict=True)]
    y = np.moveaxis((values - mean) / np.sqrt(variance + epsilon) * scale + offset, -1, order.index("C"))
    return [y.astype(x.dtype), *(v.astype(vectors[0].dtype) for v in (*running, mean, variance, np.zeros(())))]


def _gradients(
    dy: Any, x: Any, scale: Any, mean: Any, variance: Any, epsilon: float, order: str, training: bool
) -> list[Array]:
    images, (scale, mean, variance) = tensors(dy, x), map(widen, tensors(scale, mean, variance))
    dy, x = (np.moveaxis(widen(image), order.index("C"), -1) for image in images)
    deviation = np.sqrt(variance + epsilon)
    normalized = (x - mean) / deviation
    d_scale, d_offset = _per_channel(dy * normalized), _per_channel(dy)
    if training:
        dy = dy - (d_offset + normalized * d_scale) / np.prod(x.shape[:-1])
    dx = np.moveaxis(dy * scale / deviation, -1, order.index("C"))
    return [dx.astype(images[0].dtype), *(v.astype(np.float32) for v in (d_scale, d_offset, np.zeros(0), np.zeros(0)))]


@raw_op
def FusedBatchNorm(
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any,
    variance: Any,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> BatchNorm:
    results = _batch_norm(x, scale, offset, mean, variance, epsilon, exponential_avg_factor, data_format, is_training)
    return BatchNorm(*results[:5])


@raw_op
def FusedBatchNormV2(
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any,
    variance: Any,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> BatchNorm:
    results = _batch_norm(x, scale, offset, mean, variance, epsilon, exponential_avg_factor, data_format, is_training)
    return BatchNorm(*results[:5])


@raw_op
def FusedBatchNormV3(
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any,
    variance: Any,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> BatchNormV3:
    results = _batch_norm(x, scale, offset, mean, variance, epsilon, exponential_avg_factor, data_format, is_training)
    return BatchNormV3(*results)


@raw_op
def BatchNormWithGlobalNormalization(
    t: Any, m: Any, v: Any, beta: Any, gamma: Any, variance_epsilon: float, scale_after_normalization: bool
) -> Array:
    scale = gamma if scale_after_normalization else np.ones_like(gamma)
    return _batch_norm(t, scale, beta, m, v, variance_epsilon, 1, "NHWC", False)[0]


@raw_op
def FusedBatchNormGrad(
    y_backprop: Any,
    x: Any,
    scale: Any,
    reserve_space_1: Any,
    reserve_space_2: Any,
    epsilon: float = 0.0001,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> Gradients:
    results = _gradients(y_backprop, x, scale, reserve_space_1, reserve_space_2, epsilon, data_format, is_training)
    return Gradients(*results)


@raw_op
def FusedBatchNormGradV2(
    y_backprop: Any,
    x: Any,
    scale: Any,
    reserve_space_1: Any,
    reserve_space_2: Any,
    epsilon: float = 0.0001,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> Gradients:
    results = _gradients(y_backprop, x, scale, reserve_space_1, reserve_space_2, epsilon, data_format, is_training)
    return Gradients(*results)


@raw_op
def FusedBatchNormGradV3(
    y_backprop: Any,
    x: Any,
    scale: Any,
    reserve_space_1: Any,
    reserve_space_2: Any,
    reserve_space_3: Any,
    epsilon: float = 0.0001,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> GradientsV3:
    results = _gradients(y_backprop, x, scale, reserve_space_1, reserve_space_2, epsilon, data_format, is_training)
    return GradientsV3(*results)


def _norms(x: Array, radius: int, bias: float, alpha: float) -> list[tuple[slice, Array]]:
    """For each channel: its neighbours, and what it is divided by a power of."""
    nearby = [slice(max(c - radius, 0), c + radius + 1) for c in range(x.shape[3])]
    return [(near, bias + alpha * (x[..., near] ** 2).sum(3)) for near in nearby]


@raw_op
def LRN(input: Any, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5) -> Array:
    x = tensor(input)
    y = widen(x)
    for c, (_, norm) in enumerate(_norms(y, depth_radius, bias, alpha)):
        y[..., c] /= norm**beta
    return y.astype(x.dtype)


@raw_op
def LRNGrad(
    input_grads: Any,
    input_image: Any,
    output_image: Any,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
) -> Array:
    operands = tensors(input_grads, input_image, output_image)
    dy, x, y = map(widen, operands)
    dx = np.zeros(x.shape)
    for c, (near, norm) in enumerate(_norms(x, depth_radius, bias, alpha)):
        dx[..., c] += dy[..., c] / norm**beta
        dx[..., near] -= 2 * alpha * beta * x[..., near] * (y[..., c] * dy[..., c] / norm)[..., None]
    return dx.astype(operands[0].dtype)
