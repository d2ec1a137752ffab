"""Ops as `linalg.generic`, for those that IREE cannot lower with open sizes.

`contract` leaves a sum to IREE. `tabulate` has only parallel loops: its body works out where to read, and does any sum
by itself. So on a GPU one thread has each element, and shares nothing with the others.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, scf

from opkiln.dialects.stablehlo import hlo, mlir, sizes
from opkiln.dialects.stablehlo.mlir import Operation, Value, create
from opkiln.dialects.stablehlo.sizes import Shape, Size, product
from opkiln.dialects.stablehlo.tensor import Tensor, adopt, producer
from opkiln.lowering import open_sizes
from opkiln.signature import DType

# The attribute that says how many terms each element combines.
TERMS = "opkiln.terms"
_FLOAT_OPS = {"add": "addf", "multiply": "mulf", "maximum": "maximumf", "minimum": "minimumf"}
_SIGNED_OPS = {"add": "addi", "multiply": "muli", "maximum": "maxsi", "minimum": "minsi", "and": "andi", "or": "ori"}
_UNSIGNED_OPS = _SIGNED_OPS | {"maximum": "maxui", "minimum": "minui"}
_OPS = {"i": _SIGNED_OPS, "u": _UNSIGNED_OPS, "b": _UNSIGNED_OPS | {"add": "ori"}}
# An open sum is one of partial sums, each of this many terms.
_BLOCK = 256


@dataclass(frozen=True)
class Coordinate:
    """An integer of type `index`, which is as narrow as the device likes. `//` and `%` take it as unsigned."""

    value: Value

    def _with(self, name: str, other: "Place") -> "Coordinate":
        return Coordinate(create(f"arith.{name}", self.value.type, self.value, _index(other)))

    def __add__(self, other: "Place") -> "Coordinate":
        return self if other == 0 else self._with("addi", other)

    def __sub__(self, other: "Place") -> "Coordinate":
        return self if other == 0 else self._with("subi", other)

    def __rsub__(self, other: Size) -> "Coordinate":
        return Coordinate(_index(other)) - self

    def __mul__(self, other: Size) -> "Coordinate":
        return self if other == 1 else self._with("muli", other)

    def __floordiv__(self, other: Size) -> "Coordinate":
        return self if other == 1 else self._with("divui", other)

    def __mod__(self, other: Size) -> "Coordinate":
        return self._with("remui", other)

    def at_most(self, other: "Place") -> "Coordinate":
        return self._with("minsi", other)

    def is_within(self, size: Size) -> Value:
        """0 <= self < size."""
        flag: Value = arith.cmpi(arith.CmpIPredicate.ult, self.value, _index(size))
        return flag


Place = Coordinate | Size


def _index(place: Place) -> Value:
    if isinstance(place, Coordinate):
        return place.value
    if isinstance(place, int):
        constant: Value = arith.constant(ir.IndexType.get(), place)
        return constant
    with ir.InsertionPoint(mlir.enclosing_block("linalg.generic").owner):
        return open_sizes.index_of(place)


def _signless(x: Tensor) -> Value:
    return hlo.bitcast(x, mlir.signed(x.dtype)).value


def _fenced(x: Tensor) -> Tensor:
    is_stored = x.array is not None or isinstance(x.value.owner, ir.Block)
    return x if is_stored or producer(x.value, "optimization_barrier") else hlo.barrier(x)


class Table:
    """A tensor that the body of a loop nest reads. Make it before the nest."""

    def __init__(self, x: Tensor) -> None:
        # IREE would fuse a slice with the reads, and then ignore its strides.
        self._value = _signless(_fenced(x))

    def __getitem__(self, at: Sequence[Place]) -> Value:
        element: Value = create("tensor.extract", self._value.type.element_type, self._value, *map(_index, at))
        return element

    def coordinate(self, at: Sequence[Place]) -> Coordinate:
        """An element that is known to be a valid index."""
        return Coordinate(arith.index_castui(ir.IndexType.get(), self[at]))


def _generic(
    inputs: Sequence[tuple[Value, Sequence[Any]]], start: Value, summed: int, body: Callable[[list[Value]], Value]
) -> Operation:
    """Each input comes with its subscripts. The loops are those of `start`'s axes, and then `summed` more."""
    kinds = ["parallel"] * start.type.rank + ["reduction"] * summed
    operands = [*inputs, (start, loops(start.type.rank))]
    maps = [ir.AffineMapAttr.get(ir.AffineMap.get(len(kinds), 0, list(subscripts))) for _, subscripts in operands]
    attributes = {
        "indexing_maps": ir.ArrayAttr.get(maps),
        "iterator_types": ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds]),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(inputs), 1]),
    }
    op: Operation = ir.Operation.create("linalg.generic", [start.type], [x for x, _ in operands], attributes, regions=1)
    block = op.regions[0].blocks.append(*(x.type.element_type for x, _ in operands))
    with ir.InsertionPoint(block):
        create("linalg.yield", None, body(list(block.arguments)))
    return op


def _blank(shape: Shape, dtype: DType) -> Any:
    return create("tensor.empty", mlir.tensor_type(shape, mlir.signed(dtype)), *open_sizes.open_dimensions(shape))


def _identity(combiner: str, dtype: DType) -> Any:
    number = np.asarray(hlo.identity_of(combiner, dtype), dtype).view(mlir.signed(dtype)).item()
    return arith.constant(mlir.element_type(mlir.signed(dtype)), number if dtype.kind == "f" else int(number))


def loops(count: int) -> list[Any]:
    """Their variables, for subscripts."""
    return [ir.AffineDimExpr.get(i) for i in range(count)]


def contract(
    combiner: str, inputs: Sequence[tuple[Tensor, Sequence[Any]]], shape: Shape, dtype: DType, lengths: Shape
) -> Tensor:
    """Combine one input, or the products of two, in loops of these lengths that IREE itself tiles and vectorises."""
    operands = [(_signless(_fenced(x)), subscripts) for x, subscripts in inputs]
    if len(inputs) == 1:
        # The length of a loop must be that of some operand's axis.
        operands.append((_blank(lengths, dtype), loops(len(shape) + len(lengths))[len(shape) :]))

    def step(values: list[Value]) -> Value:
        a, b, total = (x if x.type == values[-1].type else _widened(x, values[-1].type) for x in values)
        return combine(combiner, dtype, total, a if len(inputs) == 1 else combine("multiply", dtype, a, b))

    start = linalg.fill(_identity(combiner, dtype), outs=[_blank(shape, dtype)])
    return hlo.bitcast(adopt(_generic(operands, start, len(lengths), step).result, shape), dtype)


def _widened(x: Value, type_: Any) -> Any:
    return create("arith.extsi" if isinstance(type_, ir.IntegerType) else "arith.extf", type_, x)


def tabulate(shape: Shape, dtype: DType, element: Callable[[list[Coordinate]], Value], terms: Size = 1) -> Tensor:
    """The tensor that has `element(at)` at each place. `terms` bounds the steps of the loops in that."""

    def body(_: list[Value]) -> Value:
        at = [create("linalg.index", ir.IndexType.get(), dim=mlir.integer(axis)) for axis in range(len(shape))]
        return element(list(map(Coordinate, at)))

    op = _generic([], _blank(shape, dtype), 0, body)
    y = hlo.bitcast(adopt(op.result, shape), dtype)
    if terms == 1:
        return y
    op.attributes[TERMS] = ir.StringAttr.get(sizes.text(terms))
    # IREE takes the op for a cheap one, and would repeat its loops for each element of a broadcast.
    return hlo.barrier(y)


def combine(combiner: str, dtype: DType, a: Value, b: Value) -> Value:
    value: Value = create(f"arith.{_OPS.get(dtype.kind, _FLOAT_OPS)[combiner]}", a.type, a, b)
    return value


def _loop(start: Place, stop: Place, step: Size, initial: Value, body: Callable[[Coordinate, Value], Value]) -> Value:
    """A loop that carries one value."""
    loop: Any = scf.ForOp(_index(start), _index(stop), _index(step), [initial])
    with ir.InsertionPoint(loop.body):
        scf.YieldOp([body(Coordinate(loop.induction_variable), loop.inner_iter_args[0])])
    result: Value = loop.results[0]
    return result


def provided(conditions: Sequence[Value], value: Callable[[], Value], otherwise: Value) -> Value:
    """`value` is not computed unless all the conditions hold."""
    if not conditions:
        return value()
    branch: Any = scf.IfOp(functools.reduce(arith.andi, conditions), [otherwise.type], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        scf.YieldOp([value()])
    with ir.InsertionPoint(branch.else_block):
        scf.YieldOp([otherwise])
    result: Value = branch.results[0]
    return result


def _unravel(index: Coordinate, shape: Shape) -> list[Coordinate]:
    """The row-major coordinates of an index that lies within the shape."""
    at = []
    for size in shape[:0:-1]:
        index, remainder = index // size, index % size
        at.append(remainder)
    return [index, *reversed(at)]


@dataclass(frozen=True)
class Reduction:
    """A tensor each of whose elements combines a term for each step of a nest of loops."""

    combiner: str
    shape: Shape
    dtype: DType
    lengths: Shape
    # Takes the element's place, and the step of each loop.
    term: Callable[[list[Coordinate], list[Coordinate]], Value]
    # Takes that place, one loop and its step, and gives the conditions for there being terms.
    guard: Callable[[list[Coordinate], int, Coordinate], list[Value]] = lambda at, loop, step: []

    def whole(self) -> Tensor:
        """Each loop has a total of its own, which keeps a sum accurate."""

        def total(at: list[Coordinate], steps: list[Coordinate]) -> Value:
            if (loop := len(steps)) == len(self.lengths):
                return self.term(at, steps)
            start = _identity(self.combiner, self.dtype)

            def value(step: Coordinate) -> Value:
                return provided(self.guard(at, loop, step), lambda: total(at, [*steps, step]), start)

            return self._combined(0, self.lengths[loop], 1, start, value)

        return tabulate(self.shape, self.dtype, lambda at: total(at, []), product(self.lengths))

    def in_parts(self, parts: Size, axis: int) -> Tensor:
        """Partial results along a new axis. They take the terms in turn, so that neighbours read neighbours."""
        terms = product(self.lengths)

        def total(place: list[Coordinate]) -> Value:
            at, start = place[:axis] + place[axis + 1 :], _identity(self.combiner, self.dtype)

            def value(index: Coordinate) -> Value:
                steps = _unravel(index, self.lengths)
                conditions = [flag for loop, step in enumerate(steps) for flag in self.guard(at, loop, step)]
                return provided(conditions, lambda: self.term(at, steps), start)

            return self._combined(place[axis], terms, parts, start, value)

        return tabulate((*self.shape[:axis], parts, *self.shape[axis:]), self.dtype, total, terms // parts + 1)

    def _combined(
        self, first: Place, stop: Size, step: Size, start: Value, value: Callable[[Coordinate], Value]
    ) -> Value:
        def add(index: Coordinate, total: Value) -> Value:
            return combine(self.combiner, self.dtype, total, value(index))

        def add_block(index: Coordinate, total: Value) -> Value:
            block = _loop(index, (index + step * _BLOCK).at_most(stop), step, start, add)
            return combine(self.combiner, self.dtype, total, block)

        if self.dtype.kind != "f" or self.combiner != "add" or (isinstance(stop, int) and stop <= 32 * _BLOCK):
            return _loop(first, stop, step, start, add)
        return _loop(first, stop, step * _BLOCK, start, add_block)
