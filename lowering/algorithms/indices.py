"""Integers and conditions, for addressing. An `Index` is a Python int where it is known while generating."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from opkiln.dialects.stablehlo import mlir
from opkiln.dialects.stablehlo.mlir import create

INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class Int:
    """A 64-bit integer that is known at run time. `//` and `%` are for values that are not negative."""

    value: Any

    def _with(self, name: str, other: "Index") -> "Int":
        return Int(create(name, self.value.type, self.value, raw(other)))

    def __add__(self, other: "Index") -> "Index":
        return self if other == 0 else self._with("arith.addi", other)

    def __sub__(self, other: "Index") -> "Index":
        return self if other == 0 else self._with("arith.subi", other)

    def __rsub__(self, other: int) -> "Index":
        return Int(raw(other)) - self

    def __mul__(self, other: "Index") -> "Index":
        return 0 if other == 0 else self if other == 1 else self._with("arith.muli", other)

    def __floordiv__(self, other: "Index") -> "Index":
        return self if other == 1 else self._with("arith.divui", other)

    def __rfloordiv__(self, other: int) -> "Index":
        return Int(raw(other)) // self

    def __mod__(self, other: "Index") -> "Index":
        return 0 if other == 1 else self._with("arith.remui", other)

    def __rmod__(self, other: int) -> "Index":
        return Int(raw(other)) % self

    __radd__, __rmul__ = __add__, __mul__


Index = int | Int


@dataclass(frozen=True)
class Flag:
    """A condition that is known at run time."""

    value: Any

    def __and__(self, other: "Condition") -> "Condition":
        if isinstance(other, bool):
            return self if other else False
        return Flag(create("arith.andi", self.value.type, self.value, other.value))

    __rand__ = __and__

    def negated(self) -> "Flag":
        return Flag(arith.xori(self.value, arith.constant(self.value.type, 1)))


Condition = bool | Flag


def word_type() -> Any:
    return mlir.element_type(INT64)


def raw(index: Index) -> Any:
    return index.value if isinstance(index, Int) else arith.constant(word_type(), (index + 2**63) % 2**64 - 2**63)


def _compare(predicate: str, a: Index, b: Index) -> Flag:
    return Flag(arith.cmpi(getattr(arith.CmpIPredicate, predicate), raw(a), raw(b)))


def less(a: Index, b: Index) -> Condition:
    return a < b if isinstance(a, int) and isinstance(b, int) else _compare("slt", a, b)


def within(index: Index, size: Index) -> Condition:
    """0 <= index < size."""
    return 0 <= index < size if isinstance(index, int) and isinstance(size, int) else _compare("ult", index, size)


def choose(condition: Condition, a: Index, b: Index) -> Index:
    if isinstance(condition, bool):
        return a if condition else b
    return Int(arith.select(condition.value, raw(a), raw(b)))


def smaller(a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else Int(arith.minsi(raw(a), raw(b)))


def larger(a: Index, b: Index) -> Index:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else Int(arith.maxsi(raw(a), raw(b)))


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Index, b: Index) -> Index: ...
def ceil_div(a: Index, b: Index) -> Index:
    return (a + (b - 1)) // b


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


@overload
def even_part(total: int, most: int) -> int: ...
@overload
def even_part(total: Index, most: int) -> Index: ...
def even_part(total: Index, most: int) -> Index:
    """The least size that cuts `total` into as few parts as `most` does."""
    return ceil_div(total, ceil_div(total, most))


def part(whole: int, start: Index, size: int) -> Index:
    """The length of the part at `start`, of a whole that is cut into parts of `size`."""
    return size if whole % size == 0 else smaller(size, whole - start)


def ravel(coordinates: Sequence[Index], sizes: Sequence[int]) -> Index:
    """The inverse of `unravel`."""
    index = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes, strict=True):
        index = index * size + coordinate
    return index


def every(conditions: Iterable[Condition]) -> Condition:
    result: Condition = True
    for condition in conditions:
        result = result & condition
    return result


def some(conditions: Sequence[Condition]) -> Condition:
    flags = [condition.value for condition in conditions if isinstance(condition, Flag)]
    return True in conditions or (bool(flags) and Flag(functools.reduce(arith.ori, flags)))


def unravel(index: Index, sizes: Sequence[int]) -> list[Index]:
    """Row-major coordinates. There is one more than `sizes`: the first, which has no bound."""
    coordinates = []
    for size in reversed(sizes):
        index, remainder = index // size, index % size
        coordinates.append(remainder)
    return [index, *reversed(coordinates)]


def from_index(value: Any) -> Int:
    return Int(arith.index_cast(word_type(), value))


def to_index(index: Index) -> Any:
    kind = ir.IndexType.get()
    return arith.index_cast(kind, index.value) if isinstance(index, Int) else arith.constant(kind, index)
