"""Sorting with many threads."""

from collections.abc import Iterator, Sequence
from typing import Any

from opkiln.dialects.stablehlo import hlo, indexing, mlir, regions
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import operands, rewrite


def sorted_axis(op: Operation) -> int:
    axis: int = op.attributes["dimension"].value if "dimension" in op.attributes else -1
    return axis % operands(op)[0].ndim


def _masks(size: int) -> Iterator[int]:
    """In each step of a bitonic network, place i meets place i ^ mask, and the lesser value goes to the lower place.

    Since no step sorts downwards, places past the end can be left out.
    """
    for level in range(1, (size - 1).bit_length() + 1):
        yield (1 << level) - 1
        yield from (1 << bit for bit in reversed(range(level - 1)))


def _comes_first(op: Operation, these: Sequence[Tensor], those: Sequence[Tensor]) -> Tensor:
    """The sort's comparison of scalars, applied to whole tensors."""
    block, shape = op.regions[0].blocks[0], these[0].shape
    values = dict(zip(block.arguments, (x for pair in zip(these, those, strict=True) for x in pair), strict=True))

    def repeated(value: Any) -> Tensor:
        if value in values:
            return values[value]
        scalar = Tensor.of(value)
        return hlo.broadcast(scalar if scalar.array is None else hlo.constant(scalar.array.copy()), shape, ())

    *steps, end = block.operations
    for step in steps:
        if driver.kind(step) != "constant":
            attributes = {name: step.attributes[name] for name in step.attributes}
            xs, dtype = [repeated(value) for value in step.operands], mlir.dtype_of(step.result.type)
            values[step.result] = hlo.emit(driver.kind(step), xs, shape, dtype, attributes)
    return repeated(end.operands[0])


def _exchanged(op: Operation, xs: Sequence[Tensor], axis: int, mask: Tensor) -> list[Tensor]:
    """One step of the network. The last of `xs` has the places that the values came from."""
    size = xs[0].shape[axis]
    places = indexing.count(size)
    partners = hlo.binary("xor", places, mask)
    partners = hlo.select(hlo.compare(partners, "LT", indexing.extent(size)), partners, places)
    others = [hlo.gather(x, (axis,), indexing.expand(partners, 1), axis) for x in xs]
    is_low = hlo.along(hlo.compare(places, "LT", partners), axis, xs[0].ndim)
    *lows, low_origin = (hlo.select(is_low, x, other) for x, other in zip(xs, others, strict=True))
    *highs, high_origin = (hlo.select(is_low, other, x) for x, other in zip(xs, others, strict=True))
    is_tied_wrongly = hlo.select(_comes_first(op, lows, highs), False, hlo.compare(high_origin, "LT", low_origin))
    swaps = hlo.binary("or", _comes_first(op, highs, lows), is_tied_wrongly)
    return [hlo.barrier(hlo.select(swaps, other, x)) for x, other in zip(xs, others, strict=True)]


def _in_a_loop(op: Operation, xs: Sequence[Tensor], axis: int) -> list[Tensor]:
    """The steps of `_masks`, for an open size. Runs of the length `run` are being merged, at the distance `gap`."""
    size = indexing.extent(xs[0].shape[axis])

    def step(state: list[Tensor]) -> list[Tensor]:
        run, gap, *xs = state
        mask, is_last = hlo.select(hlo.compare(gap, "EQ", run), run * 2 - 1, gap), hlo.compare(gap, "EQ", 1)
        following = hlo.select(is_last, run * 2, run), hlo.select(is_last, run * 2, hlo.binary("divide", gap, 2))
        return [*following, *_exchanged(op, xs, axis, mask)]

    one = hlo.constant(1, size.dtype)
    return regions.loop([one, one, *xs], lambda state: [hlo.compare(state[0], "LT", size)], step)[2:]


@rewrite("sort", several=True)
def sort_by_network(op: Operation) -> list[Tensor]:
    """IREE gives each row to one thread, which bubble-sorts it. This is stable, and takes log(n)^2 parallel steps."""
    xs = operands(op)
    axis = sorted_axis(op)
    places = indexing.count(size := xs[0].shape[axis])
    xs.append(hlo.broadcast(places, xs[0].shape, (axis,)))
    if not isinstance(size, int):
        return _in_a_loop(op, xs, axis)[:-1]
    for mask in _masks(size):
        # Behind a barrier the mask is data, so that all steps share their code.
        xs = _exchanged(op, xs, axis, hlo.barrier(hlo.constant(mask, places.dtype)))
    return xs[:-1]
