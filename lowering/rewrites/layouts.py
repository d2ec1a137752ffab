"""Moving transposes and reshapes past elementwise ops, which can then join the kernel before them.

In a channels-first graph, the transpose after one layer so meets the one before the next, and both go.
"""

from collections.abc import Callable

import numpy as np

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Shape, product
from opkiln.dialects.stablehlo.tensor import Tensor, producer
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import operands, result, rewrite, with_operands


def _redone(op: Operation, shape: Shape, undo: Callable[[Tensor], Tensor | None]) -> Tensor | None:
    """The op in another shape, if all of its operands can be had in that shape at no cost."""
    xs = [x for x in map(undo, operands(op)) if x is not None]
    xs = [hlo.conform(x, shape) for x in xs]
    return with_operands(op, xs, Tensor(shape, result(op).dtype)) if len(xs) == len(op.operands) else None


def _varying(x: Tensor) -> tuple[Tensor, list[int]] | None:
    """If `x` is a broadcast or one number: what it repeats, without axes of one, and the axes that those became."""
    if (number := driver.uniform_value(x)) is not None:
        return hlo.constant(number), []
    source, axes = driver.before_broadcast(x)
    kept = [i for i, size in enumerate(source.shape) if size != 1]
    if source is x:
        return None
    return hlo.reshape(source, tuple(source.shape[i] for i in kept)), [axes[i] for i in kept]


@rewrite(*driver.ELEMENTWISE)
def transpose_last(op: Operation) -> Tensor | None:
    first = next(filter(None, (producer(value, "transpose") for value in op.operands)), None)
    if first is None:
        return None
    order, shape = list(first.attributes["permutation"]), operands(first)[0].shape

    def undo(x: Tensor) -> Tensor | None:
        if (own := producer(x.value, "transpose")) and list(own.attributes["permutation"]) == order:
            return operands(own)[0]
        if (varying := _varying(x)) is None:
            return None
        source, axes = varying[0], [order[axis] for axis in varying[1]]
        return hlo.broadcast(hlo.transpose(source, np.argsort(axes).tolist()), shape, tuple(sorted(axes)))

    y = _redone(op, shape, undo)
    return None if y is None else hlo.transpose(y, order)


@rewrite(*driver.ELEMENTWISE)
def reshape_last(op: Operation) -> Tensor | None:
    """The op takes the shape of the operand that a kernel makes last, if that has the same channels."""
    makers = [x.value.owner.operation for x in map(_before_reshape, operands(op)) if _is_fusing(x)]
    if not (made := driver.in_order(makers, op.block)):
        return None
    y, shape = result(op), Tensor.of(made[-1].result).shape
    if shape == y.shape or shape[-1:] != y.shape[-1:]:
        return None
    if product(shape) != product(y.shape):
        return None

    def undo(x: Tensor) -> Tensor | None:
        if (varying := _varying(x)) is None:
            return hlo.reshape(_before_reshape(x), shape) if x.ndim == y.ndim else None
        source, axes = varying
        return hlo.broadcast(source, shape, (len(shape) - 1,) * len(axes)) if axes in ([], [y.ndim - 1]) else None

    redone = _redone(op, shape, undo)
    return None if redone is None else hlo.reshape(redone, y.shape)


def _before_reshape(x: Tensor) -> Tensor:
    op = next(filter(None, (producer(x.value, name) for name in driver.RESHAPES)), None)
    return x if op is None else Tensor.of(op.operands[0])


def _is_fusing(x: Tensor) -> bool:
    fuses = ("custom_call", *driver.ELEMENTWISE)
    return (
        x.symbolic is None
        and driver.producer_if(x, lambda op: len(op.results) == 1 and driver.kind(op) in fuses) is not None
    )


@rewrite("transpose")
def merge_transposes(op: Operation) -> Tensor | None:
    if (first := producer(op.operands[0], "transpose")) is None:
        return None
    before = list(first.attributes["permutation"])
    return hlo.transpose(operands(first)[0], [before[axis] for axis in op.attributes["permutation"]])


@rewrite(*driver.RESHAPES)
def merge_reshapes(op: Operation) -> Tensor | None:
    source = _before_reshape(x := Tensor.of(op.operands[0]))
    return None if source is x else hlo.reshape(source, result(op).shape)


@rewrite("concatenate")
def concatenate_before_transposing(op: Operation) -> Tensor | None:
    firsts = [producer(value, "transpose") for value in op.operands]
    orders = {first and tuple(first.attributes["permutation"]) for first in firsts}
    if len(orders) > 1 or not (order := orders.pop()):
        return None
    joined = hlo.concatenate([operands(first)[0] for first in firsts if first], order[op.attributes["dimension"].value])
    return hlo.transpose(joined, order)


LAYOUTS = [transpose_last, reshape_last, merge_transposes, merge_reshapes, concatenate_before_transposing]
