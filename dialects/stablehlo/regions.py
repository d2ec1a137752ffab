"""Ops that hold other ops: loops, branches, and those that apply a function of scalars."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from iree.compiler import ir

from opkiln.dialects.stablehlo import hlo, mlir, size_rules, sizes, tensor
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Shape
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import Error
from opkiln.signature import DType, format_shape

Body = Callable[[list[Tensor]], Sequence[Tensor]]
COMBINERS = ("add", "multiply", "maximum", "minimum", "and", "or")


def only_step(region: Any) -> Operation | None:
    """The one op of a region, if it takes both arguments and gives the result."""
    block = region.blocks[0]
    step, *rest = (inner.operation for inner in block)
    is_plain = len(rest) == 1 and set(step.operands) == set(block.arguments) and [*rest[0].operands] == [*step.results]
    return step if is_plain else None


def combiner(region: Any, start: Tensor) -> str | None:
    """The one op that a reduction applies, if it starts from that op's identity as those of our builders do."""
    step = only_step(region)
    name = "" if step is None else step.name.removeprefix("stablehlo.")
    if name not in COMBINERS or start.array is None or (name == "and" and start.dtype.kind != "b"):
        return None
    return name if start.array == hlo.identity_of(name, start.dtype) else None


def of_shape(x: Tensor, shape: Shape) -> Tensor:
    """`x`, with a rule that it has that shape."""
    size_rules.require(sizes.same(x.shape, shape), f"needs shape {format_shape(shape)}, got {x}")
    return hlo.conform(x, shape)


def common_shape(xs: Sequence[Tensor]) -> Shape:
    rule = f"the shapes must be equal, got {' and '.join(map(str, xs))}"
    return tuple(size_rules.common(options, rule) for options in zip(*(x.shape for x in xs), strict=True))


def operation(
    name: str, xs: Sequence[Tensor], likes: Sequence[Tensor], attributes: Mapping[str, Any], regions: int = 0
) -> Operation:
    """Any op, with results of the shapes and dtypes of `likes`. Its regions are yet to be filled."""
    types, operands = [mlir.tensor_type(y.shape, y.dtype) for y in likes], [x.value for x in xs]
    op: Operation = ir.Operation.create(f"stablehlo.{name}", types, operands, dict(attributes), regions=regions)
    tensor.annotate(op, [y.shape for y in likes])
    return op


def results(op: Operation) -> list[Tensor]:
    return list(map(Tensor.of, op.results))


def fill(region: Any, parameters: Sequence[Tensor], body: Body) -> None:
    block = region.blocks.append(*(mlir.tensor_type(x.shape, x.dtype) for x in parameters))
    with ir.InsertionPoint(block):
        _give(body(list(map(Tensor.of, block.arguments))))


def _give(ys: Sequence[Tensor]) -> None:
    ir.Operation.create("stablehlo.return", [], [y.value for y in ys])


def scalars(dtypes: Sequence[DType]) -> list[Tensor]:
    return [Tensor((), dtype) for dtype in dtypes]


def loop(initial: Sequence[Tensor], condition: Body, step: Body) -> list[Tensor]:
    """Each step must keep the shapes."""
    op = operation("while", initial, initial, {}, regions=2)
    try:
        fill(op.regions[0], initial, condition)
        fill(op.regions[1], initial, lambda xs: [of_shape(y, x.shape) for x, y in zip(xs, step(xs), strict=True)])
    except Error:
        # The trace may go on, if the loop is in a branch that is not taken.
        op.erase()
        raise
    return results(op)


@contextmanager
def discarded() -> Iterator[None]:
    """The ops made inside are erased afterwards."""
    draft = operation("case", [], [], {}, regions=1)
    try:
        with ir.InsertionPoint(draft.regions[0].blocks.append()):
            yield
    finally:
        draft.erase()


def branch(name: str, choice: Tensor, options: Sequence[Body]) -> list[Tensor]:
    """An `if` or a `case`. All options must give the same shapes."""
    draft, given = operation(name, [choice], [], {}, regions=len(options)), []
    for region, option in zip(draft.regions, options, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            given.append(option([]))
    likes = [Tensor(common_shape(ys), ys[0].dtype) for ys in zip(*given, strict=True)]
    # Only now are the types of the results known.
    op = operation(name, [choice], likes, {}, regions=len(options))
    for old, new, ys in zip(draft.regions, op.regions, given, strict=True):
        old.blocks[0].append_to(new)
        with ir.InsertionPoint(new.blocks[0]):
            _give([hlo.conform(y, like.shape) for y, like in zip(ys, likes, strict=True)])
    draft.erase()
    return results(op)
