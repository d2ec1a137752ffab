"""A loop over tensors and lists, as a `stablehlo.while`. Each list is carried as one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from opkiln.dialects.importer.lists import TensorList, Value
from opkiln.dialects.stablehlo import hlo, regions, size_rules, sizes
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
    if any(isinstance(x, TensorList) and x.is_blank for x in initial):
        initial = _with_shapes(initial, draft)

    def values(xs: list[Tensor]) -> list[Value]:
        return [replace(x, items=y) if isinstance(x, TensorList) else y for x, y in zip(initial, xs, strict=True)]

    def body(xs: list[Tensor]) -> list[Tensor]:
        ys = list(map(_kept, names, before := values(xs), step(before)))
        check(values(ys))
        return ys

    return values(regions.loop(list(map(_tensor, initial)), lambda xs: [condition(values(xs))], body))


def _tensor(x: Value) -> Tensor:
    return x.stacked() if isinstance(x, TensorList) else x


def _with_shapes(initial: list[Value], draft: Step) -> list[Value]:
    """Only the body tells the shape of the elements of a list that starts blank."""
    with regions.discarded(), size_rules.collecting():
        after = draft([x if isinstance(x, TensorList) and x.is_blank else _unknown(x) for x in initial])
        shapes = [_tensor(y).shape[1:] if isinstance(y, TensorList) and not y.is_blank else None for y in after]
    return [x.expecting(shape) if isinstance(x, TensorList) else x for x, shape in zip(initial, shapes, strict=True)]


def _unknown(x: Value) -> Value:
    hidden = hlo.barrier(_tensor(x))
    return replace(x, items=hidden) if isinstance(x, TensorList) else hidden


def _kept(name: str, before: Value, after: Value) -> Tensor:
    if type(before) is not type(after) or before.dtype != after.dtype:
        raise InvalidTypeError(f"loop variable {name!r} is {before}, but a step makes it {after}")
    x, y = _tensor(before), _tensor(after)
    if not sizes.allows(sizes.same(x.shape, y.shape)):
        raise UnsupportedError(f"loop variable {name!r} must keep its shape, but goes from {before} to {after}")
    return y
