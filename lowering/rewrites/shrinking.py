"""Shrinking an image before a convolution rather than after it, which saves most of its products."""

import math

from iree.compiler import ir

from opkiln.dialects.stablehlo import hlo, mlir
from opkiln.dialects.stablehlo.attributes import Convolution, Window
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Range, product
from opkiln.dialects.stablehlo.tensor import Tensor, producer
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import operands, result, rewrite, with_operands
from opkiln.signature import FLOATS, HALVES

# How many elementwise ops a sampling is carried through. Requantising a sum takes about a dozen.
_DEEPEST = 24
Ranges = dict[int, Range]


def _sampling(op: Operation, x: Tensor) -> Ranges:
    """The places that a convolution reads of `x`, along the axes where its one tap skips pixels."""
    if op.name != "stablehlo.convolution" or op.operands[1] == x.value:
        return {}
    conv, w = Convolution.from_op(op), operands(op)[1]
    (image, kernel, _), window = conv.dimensions, conv.window
    return {
        axis: Range.between(0, x.shape[axis], window.strides[i])
        for i, axis in enumerate(image.spatial)
        if window.strides[i] > 1 == w.shape[kernel.spatial[i]] == window.lhs_dilation[i] and window.padding[i] == (0, 0)
    }


def _elementwise_producer(x: Tensor) -> Operation | None:
    return driver.producer_if(
        x, lambda op: driver.kind(op) in driver.ELEMENTWISE and all(y.ndim == x.ndim for y in operands(op))
    )


def _own(x: Tensor) -> bool:
    return len(driver.users(x.value)) == 1


def _follows_convolution(x: Tensor, depth: int = _DEEPEST) -> bool:
    if depth and (op := _elementwise_producer(x)):
        return any(_own(y) and _follows_convolution(y, depth - 1) for y in operands(op))
    return producer(x.value, "convolution") is not None


def _sampled(x: Tensor, ranges: Ranges, depth: int = _DEEPEST) -> Tensor:
    """A slice of `x`, taken before the elementwise ops that nothing else needs."""
    shape = tuple(ranges[axis].size if axis in ranges else size for axis, size in enumerate(x.shape))
    source, axes = driver.before_broadcast(x)
    if source is not x:
        varying = {i: ranges[axis] for i, axis in enumerate(axes) if axis in ranges and source.shape[i] != 1}
        return hlo.broadcast(hlo.slice(source, varying), shape, axes)
    if depth and (op := _elementwise_producer(x)):
        xs = [_sampled(y, ranges, depth - 1 if _own(y) else 0) for y in operands(op)]
        return with_operands(op, xs, Tensor(shape, x.dtype))
    return hlo.slice(x, ranges)


@rewrite("convolution")
def skip_unread_pixels(op: Operation) -> Tensor | None:
    """Strided 1x1 layers drop most pixels, as in Keras's ResNets. If nothing else reads those, they are never made."""
    x = operands(op)[0]
    ranges, readers = _sampling(op, x), driver.users(x.value)
    if not ranges or any(_sampling(reader, x) != ranges for reader in readers) or not _follows_convolution(x):
        return None
    with ir.InsertionPoint.after(x.value.owner):
        sampled = _sampled(x, ranges)
    for reader in readers:
        conv = Convolution.from_op(reader)
        strides = zip(conv.dimensions.lhs.spatial, conv.window.strides, strict=True)
        reader.attributes["window_strides"] = mlir.integers(1 if axis in ranges else n for axis, n in strides)
        reader.operands[0] = sampled.value
    return with_operands(op, operands(op), result(op))


@rewrite("reduce_window")
def sum_before_mixing(op: Operation) -> Tensor | None:
    """A sum over pixels commutes with a 1x1 convolution, as in DenseNet's transitions."""
    (y, start), source = operands(op), producer(op.operands[0], "convolution")
    if source is None or not _own(y) or driver.combiner(op) != "add" or start.array != 0:
        return None
    (x, w), conv, pooled = operands(source), Convolution.from_op(source), result(op)
    (image, kernel, out), taps = conv.dimensions, tuple(op.attributes["window_dimensions"])
    is_pointwise = conv.window == Window.dense(x.ndim - 2) and all(w.shape[axis] == 1 for axis in kernel.spatial)
    if not is_pointwise or image != out or conv.batch_groups > 1 or x.dtype != y.dtype or y.dtype in HALVES:
        return None
    window, others = Window.from_op(op, y.ndim, "base_dilations", "window_dilations"), (out.batch, out.feature)
    if window.along(others) != Window.dense(2) or any(taps[axis] > 1 for axis in others):
        return None
    if math.prod(window.strides) < 2 if y.is_open else 2 * product(pooled.shape) > product(y.shape):
        return None
    if x.dtype not in FLOATS:
        return with_operands(source, [hlo.reduce_window(x, "add", taps, window), w], pooled)
    # A sum of sentinels such as -3.4e38 would be infinite, which even a weight of zero does not get rid of.
    scale = 2.0 ** (math.prod(taps) - 1).bit_length()
    return with_operands(source, [hlo.reduce_window(x * (1 / scale), "add", taps, window), w], pooled) * scale


SHRINKING = [skip_unread_pixels, sum_before_mixing]
