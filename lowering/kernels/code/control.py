"""Loops and branches, which emit nothing of their own where the outcome is known while generating."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import scf

from opkiln.dialects.stablehlo.sizes import Size
from opkiln.lowering.algorithms.indices import (
    Condition,
    Flag,
    Index,
    Int,
    ceil_div,
    choose,
    even_part,
    larger,
    less,
    raw,
    smaller,
)
from opkiln.lowering.kernels.code.vectors import Vec


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
    """`for i in loop(...)` emits the block under it once, as the body of a loop."""
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start + step >= stop:
        yield from range(start, stop, step)
        return
    op = scf.ForOp(raw(start), raw(stop), raw(step))
    with ir.InsertionPoint(op.body):
        yield Int(op.induction_variable)
        scf.YieldOp([])


def repeat(step: Callable[[], Condition]) -> None:
    """Take a step, and another for as long as it says so."""
    op = scf.WhileOp([], [])
    with ir.InsertionPoint(op.before.blocks.append()):
        again = step()
        assert isinstance(again, Flag)
        scf.ConditionOp(again.value, [])
    with ir.InsertionPoint(op.after.blocks.append()):
        scf.YieldOp([])


def rows(start: Index, stop: Index, length: Index) -> Iterator[tuple[Index, Index, Index]]:
    """Loop over a range of items that lie in rows of `length`: each row, with the range of it that is taken."""
    for row in loop(start // length, ceil_div(stop, length)):
        yield row, *taken(start, stop, row, length)


def taken(start: Index, stop: Index, row: Index, length: Index) -> tuple[Index, Index]:
    """The part of a row that lies within a range of items."""
    return larger(start - row * length, 0), smaller(stop - row * length, length)


def blocks(start: Index, stop: Index, most: Size) -> Iterator[tuple[Index, Index]]:
    """Loop over a range that is not empty in even blocks of at most `most`: each start and length."""
    size = even_part(stop - start, most)
    for first in loop(start, stop, size):
        yield first, smaller(size, stop - first)


def cover(count: Index, lanes: int) -> Iterator[tuple[Index, int]]:
    """Loop over `count` elements in vectors: each start and width. The last may overlap the one before."""
    if isinstance(count, int):
        width = min(count, lanes)
        for start in loop(0, count, lanes):
            yield (smaller(start, count - width) if count % width else start), width
        return
    # Fewer than a vector's worth go one by one.
    few = choose(less(count, lanes), count, 0)
    for start in loop(0, count - few, lanes):
        yield smaller(start, count - lanes), lanes
    for start in loop(0, few):
        yield start, 1


def pieces(count: int, lanes: int, emit: Callable[[Index, int], None]) -> None:
    """Like `cover`, for work that must not be done twice: the last vector is short instead."""
    whole, rest = divmod(count, lanes)
    for first in loop(0, whole * lanes, lanes):
        emit(first, lanes)
    if rest:
        emit(whole * lanes, rest)


def _rebound(state: Sequence[Vec], values: Any) -> list[Vec]:
    return [replace(vector, value=value) for vector, value in zip(state, values, strict=True)]


def fold(
    start: Index, stop: Index, state: list[Vec], step: Callable[[Index, list[Vec]], list[Vec]], unroll: bool = False
) -> list[Vec]:
    """A loop that carries vectors, in registers, from each step to the next."""
    if isinstance(start, int) and isinstance(stop, int) and (unroll or stop - start <= 1):
        return functools.reduce(lambda state, i: step(i, state), range(start, stop), state)
    op = scf.ForOp(raw(start), raw(stop), raw(1), [vector.value for vector in state])
    with ir.InsertionPoint(op.body):
        after = step(Int(op.induction_variable), _rebound(state, op.inner_iter_args))
        scf.YieldOp([vector.value for vector in after])
    return _rebound(state, op.results)


def either(condition: Condition, then: Callable[[], list[Vec]], otherwise: Callable[[], list[Vec]]) -> list[Vec]:
    """The vectors of one branch or of the other."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    # The op needs its result types, which are known only once a branch is built.
    draft = scf.IfOp(condition.value, has_else=True)
    for block, emit in ((draft.then_block, then), (draft.else_block, otherwise)):
        with ir.InsertionPoint(block):
            vectors = emit()
            scf.YieldOp([vector.value for vector in vectors])
    if not vectors:
        return []
    op = ir.Operation.create("scf.if", [vector.value.type for vector in vectors], [condition.value], regions=2)
    for old, new in zip(draft.regions, op.regions, strict=True):
        old.blocks[0].append_to(new)
    draft.erase()
    return _rebound(vectors, op.results)


def update_if(condition: Condition, state: list[Vec], update: Callable[[], list[Vec]]) -> list[Vec]:
    return either(condition, update, lambda: state)


def branch(condition: Condition, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None) -> None:
    def block(emit: Callable[[], None]) -> list[Vec]:
        emit()
        return []

    either(condition, functools.partial(block, then), functools.partial(block, otherwise))
