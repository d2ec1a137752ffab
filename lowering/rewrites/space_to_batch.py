"""Dilated convolutions, which TensorFlow spells as SpaceToBatchND, a plain convolution, and BatchToSpaceND.

A block has a size for every axis. Keras's Conv1D also adds an axis before the convolution and drops it afterwards, so
these rewrites see through reshapes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.composites import BATCH_TO_SPACE, SPACE_TO_BATCH, recognised
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Range, Shape, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import Declined, operands, result, rewrite


def _counterparts(shape: Shape, axes: Sequence[int], other: Shape) -> Iterator[dict[int, int]]:
    """Where a reshape to `other` keeps these axes whole. Among axes of size 1 there may be several answers."""
    for places in itertools.combinations(range(len(other)), len(axes)):
        pairs = dict(zip(places, axes, strict=True))
        if all(other[i] == shape[j] and product(other[:i]) == product(shape[:j]) for i, j in pairs.items()):
            yield pairs


def _own_producer(x: Tensor, kinds: Sequence[str]) -> Operation | None:
    """The op that made `x`, if it is of such a kind and only one op needs its result."""
    return driver.producer_if(x, lambda op: driver.kind(op) in kinds and len(set(driver.users(x.value))) == 1)


def _in_space(y: Tensor, block: Ints) -> Tensor | None:
    """BatchToSpaceND of `y`, computed from what SpaceToBatchND took, so that no data moves."""
    if found := recognised(y, SPACE_TO_BATCH):
        (x,), settings = found
        return x if tuple(settings["block"]) == block else None
    shape = (y.shape[0] // math.prod(block), *(size * n for size, n in zip(y.shape[1:], block[1:], strict=True)))
    if op := _own_producer(y, ["convolution"]):
        return _dilated(op, block)
    if op := _own_producer(y, driver.RESHAPES):
        return _reshaped(op, block, shape)
    if op := _own_producer(y, driver.ELEMENTWISE):
        return _elementwise(op, block, shape)
    return None


def _dilated(op: Operation, block: Ints) -> Tensor | None:
    lhs, rhs, conv = driver.read_convolution(op)
    (image, _, out), window = conv.dimensions, conv.window
    if image != out or image.batch != 0 or conv.batch_groups > 1 or block[image.feature] > 1:
        return None
    if set(window.strides + window.lhs_dilation) != {1}:
        raise Declined("the convolution has a stride or an lhs dilation")
    if (x := _in_space(lhs, block)) is None:
        return None
    steps = [block[axis] for axis in image.spatial]
    padding = tuple((before * n, after * n) for (before, after), n in zip(window.padding, steps, strict=True))
    dilations = tuple(dilation * n for dilation, n in zip(window.rhs_dilation, steps, strict=True))
    window = replace(window, padding=padding, rhs_dilation=dilations)
    return hlo.convolution(x, rhs, replace(conv, window=window), result(op).dtype)


def _reshaped(op: Operation, block: Ints, shape: Shape) -> Tensor | None:
    source, axes = operands(op)[0], [axis for axis, n in enumerate(block) if axis == 0 or n > 1]
    for pairs in _counterparts(result(op).shape, axes, source.shape):
        inner = tuple(block[pairs[axis]] if axis in pairs else 1 for axis in range(source.ndim))
        if 0 in pairs and (x := _in_space(source, inner)) is not None:
            return hlo.reshape(x, shape)
    return None


def _elementwise(op: Operation, block: Ints, shape: Shape) -> Tensor | None:
    def operand(x: Tensor) -> Tensor | None:
        if (value := driver.uniform_value(x)) is not None:
            return hlo.full(shape, value, x.dtype)
        source, axes = driver.before_broadcast(x)
        if all(size == 1 or (axis and block[axis] == 1) for size, axis in zip(source.shape, axes, strict=True)):
            return hlo.broadcast(source, shape, axes)
        return _in_space(x, block)

    xs = [x for x in map(operand, operands(op)) if x is not None]
    return driver.with_operands(op, xs, Tensor(shape, result(op).dtype)) if len(xs) == len(op.operands) else None


@rewrite("composite")
def blocks_as_dilation(op: Operation) -> Tensor | None:
    """A convolution of each place in a block is one dilated convolution of the whole image."""
    if not (found := recognised(result(op), BATCH_TO_SPACE)):
        return None
    (x,), settings = found
    return _in_space(x, tuple(settings["block"]))


@rewrite(*driver.RESHAPES)
def pad_after_reshape(op: Operation) -> Tensor | None:
    """So that the pad can join the convolution after it."""
    y, pad = result(op), _own_producer(operands(op)[0], driver.PADS)
    if pad is None or any(driver.kind(user) != "convolution" for user in driver.users(y.value)):
        return None
    (source, value, *_), (edges, gaps) = operands(pad), driver.padding(pad)
    padded = [axis for axis, edge in enumerate(edges) if edge != (0, 0)]
    if any(gaps) or (pairs := next(_counterparts(result(pad).shape, padded, y.shape), None)) is None:
        return None
    shape = tuple(source.shape[pairs[axis]] if axis in pairs else size for axis, size in enumerate(y.shape))
    moved = tuple(edges[pairs[axis]] if axis in pairs else (0, 0) for axis in range(y.ndim))
    return hlo.pad(hlo.reshape(source, shape), moved, value)


@rewrite(*driver.SLICES)
def crop_before_reshape(op: Operation) -> Tensor | None:
    """So that the crop can join the convolution before it."""
    x, y = operands(op)[0], result(op)
    reshape, found = _own_producer(x, driver.RESHAPES), driver.slicing(op)
    if reshape is None or found is None or not _own_producer(source := operands(reshape)[0], ["convolution"]):
        return None
    ranges = list(map(Range, found[0], y.shape, found[1]))
    cropped = [axis for axis, size in enumerate(x.shape) if y.shape[axis] != size]
    if (pairs := next(_counterparts(x.shape, cropped, source.shape), None)) is None:
        return None
    return hlo.reshape(hlo.slice(source, {axis: ranges[own] for axis, own in pairs.items()}), y.shape)


SPACE_TO_BATCH_REWRITES = [blocks_as_dilation, pad_after_reshape, crop_before_reshape]
