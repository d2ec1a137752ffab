"""A loop over tensors and lists, as a `stablehlo.while`. Each list is carried as one tensor."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from opkiln.dialects.importer.counting import Counters
from opkiln.dialects.importer.lists import PartialShape, TensorList, Value
from opkiln.dialects.stablehlo import hlo, regions, size_rules, sizes
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import InvalidTypeError, UnsupportedError

Condition = Callable[[list[Value]], Tensor]
Step = Callable[[list[Value]], list[Value]]


def as_flag(x: Value) -> Tensor:
    """What a While makes of its condition's result."""
    if isinstance(x, TensorList):
        raise InvalidTypeError(f"a loop's condition must be a tensor, got {x}")
    if x.ndim:
        return hlo.compare(hlo.of_sizes(sizes.product(x.shape)), "GT", 0)
    return x if x.dtype.kind == "b" else hlo.compare(x, "NE", 0)


def emit(
    names: Sequence[str],
    initial: list[Value],
    condition: Condition,
    step: Step,
    draft: Step,
    check: Callable[[list[Value]], None],
) -> list[Value]:
    """`draft` does the same as `step`, but leaves no trace outside the ops that it makes.

    `check` is called on the state after each step.
    """
    given = initial
    if any(isinstance(x, TensorList) for x in initial):
        initial = _prepared(initial, condition, draft)

    def values(xs: list[Tensor]) -> list[Value]:
        return [replace(x, items=y) if isinstance(x, TensorList) else y for x, y in zip(initial, xs, strict=True)]

    def body(xs: list[Tensor]) -> list[Tensor]:
        ys = list(map(_kept, names, before := values(xs), step(before)))
        check(values(ys))
        return ys

    results = values(regions.loop(list(map(_tensor, initial)), lambda xs: [condition(values(xs))], body))
    return [
        replace(y, is_reserved=x.is_reserved) if isinstance(x, TensorList) and isinstance(y, TensorList) else y
        for x, y in zip(given, results, strict=True)
    ]


def _tensor(x: Value) -> Tensor:
    return x.stacked() if isinstance(x, TensorList) else x


def _prepared(initial: list[Value], condition: Condition, draft: Step) -> list[Value]:
    """Only the body tells the shape of the elements of a list that starts blank, and whether a list grows."""
    found: dict[int, tuple[PartialShape, Size | None]] = {}
    with regions.discarded(), size_rules.collecting():
        after = draft(before := list(map(_unknown, initial)))
        scalars = [(x, y, z) for x, y, z in zip(initial, before, after, strict=True) if isinstance(x, Tensor)]
        counters = Counters([tuple(map(_tensor, values)) for values in scalars])
        for place, y in enumerate(after):
            if isinstance(y, TensorList):
                reaches = [counters.reach(index, condition(before)) for index in y.overruns or ()]
                length = functools.reduce(sizes.larger, reaches, y.length) if reaches else None
                found[place] = None if y.is_blank else y.stacked().shape[1:], length
    prepared = list(initial)
    for place, (shape, length) in found.items():
        if isinstance(x := initial[place], TensorList):
            x = x if length is None else replace(x.resized(length), is_reserved=True)
            prepared[place] = x.expecting(shape)
    return prepared


def _unknown(x: Value) -> Value:
    if isinstance(x, Tensor):
        return hlo.barrier(x)
    return replace(x, items=x.items if x.is_blank else hlo.barrier(x.stacked()), overruns=())


def _kept(name: str, before: Value, after: Value) -> Tensor:
    if type(before) is not type(after) or before.dtype != after.dtype:
        raise InvalidTypeError(f"loop variable {name!r} is {before}, but a step makes it {after}")
    x, y = _tensor(before), _tensor(after)
    if not sizes.allows(sizes.same(x.shape, y.shape)):
        raise UnsupportedError(f"loop variable {name!r} must keep its shape, but goes from {before} to {after}")
    return y
