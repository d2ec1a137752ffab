"""Integers and conditions, for addressing.

An `Index` is a Python int where it is known while generating, and a symbolic size where only open sizes decide it.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from opkiln.dialects.stablehlo import size_floats, sizes
from opkiln.dialects.stablehlo.mlir import Value, create
from opkiln.dialects.stablehlo.sizes import Size, Symbolic

INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class Int:
    """An integer that is known at run time. `//` and `%` are for values that are not negative."""

    value: Value

    def _with(self, name: str, other: "Index") -> "Int":
        return Int(create(name, self.value.type, self.value, raw(other)))

    def __add__(self, other: "Index") -> "Index":
        return self if other == 0 else self._with("arith.addi", other)

    def __sub__(self, other: "Index") -> "Index":
        return self if other == 0 else self._with("arith.subi", other)

    def __rsub__(self, other: Size) -> "Index":
        return Int(raw(other)) - self

    def __mul__(self, other: "Index") -> "Index":
        return 0 if other == 0 else self if other == 1 else self._with("arith.muli", other)

    def __floordiv__(self, other: "Index") -> "Index":
        if not isinstance(other, Symbolic):
            return self if other == 1 else self._with("arith.divui", other)
        # LLVM avoids a slow division only for constants. The reciprocal's quotient is right or one short.
        estimate = Int(arith.mului_extended(self.value, _extents.get().reciprocal(other).value)[1])
        return choose(within(self - estimate * other, other), estimate, estimate + 1)

    def __rfloordiv__(self, other: Size) -> "Index":
        return Int(raw(other)) // self

    def __mod__(self, other: "Index") -> "Index":
        if isinstance(other, Symbolic):
            return self - self // other * other
        return 0 if other == 1 else self._with("arith.remui", other)

    def __rmod__(self, other: Size) -> "Index":
        return Int(raw(other)) % self

    __radd__, __rmul__ = __add__, __mul__


Index = int | Symbolic | Int


@dataclass(frozen=True)
class Flag:
    """A condition that is known at run time."""

    value: Value

    def __and__(self, other: "Condition") -> "Condition":
        if isinstance(other, bool):
            return self if other else False
        return Flag(create("arith.andi", self.value.type, self.value, other.value))

    __rand__ = __and__

    def negated(self) -> "Flag":
        return Flag(arith.xori(self.value, arith.constant(self.value.type, 1)))


Condition = bool | Flag


_bits: ContextVar[int] = ContextVar("bits", default=64)


@contextmanager
def in_32_bits() -> Iterator[None]:
    """The width of the integers that are emitted inside. Elsewhere they have 64 bits."""
    token = _bits.set(32)
    try:
        yield
    finally:
        _bits.reset(token)


def word_type() -> Any:
    return ir.IntegerType.get_signless(_bits.get())


def raw(index: Index) -> Value:
    if isinstance(index, Symbolic):
        return raw(_extents.get().value(index))
    half = 1 << (_bits.get() - 1)
    return index.value if isinstance(index, Int) else arith.constant(word_type(), (index + half) % (2 * half) - half)


def opaque(size: Index) -> Index:
    """Arithmetic on the result is emitted step by step, where an expression would be multiplied out."""
    return Int(raw(size)) if isinstance(size, Symbolic) else size


class _Extents:
    """Open sizes as run-time integers. Each is worked out once, ahead of all the code that uses it."""

    def __init__(self, evaluate: Callable[[Symbolic], Index]) -> None:
        self._evaluate, self._ahead = evaluate, raw(0).owner
        self.value, self.reciprocal = functools.cache(self._value), functools.cache(self._reciprocal)

    def _value(self, size: Symbolic) -> Index:
        with ir.InsertionPoint(self._ahead):
            return self._evaluate(size)

    def _reciprocal(self, size: Symbolic) -> Int:
        with ir.InsertionPoint(self._ahead):
            return Int(arith.divui(raw(-1), raw(larger(self.value(size), 1))))


_extents: ContextVar[_Extents] = ContextVar("extents")


def extents(variables: Mapping[str, Int]) -> AbstractContextManager[None]:
    """Lets the code that is emitted inside use open sizes, given the values of their variables."""
    return _using(lambda size: sizes.evaluate(size, variables, _call))


def given_extents(given: Callable[[Size], Int]) -> AbstractContextManager[None]:
    """The same, where `given` supplies each atom, once. Only sums and products are emitted, which may be narrow."""
    atom = functools.cache(lambda own: given(Symbolic({(own,): 1})))
    return _using(
        lambda size: sum(functools.reduce(operator.mul, map(atom, term), n) for term, n in size.terms.items())
    )


@contextmanager
def _using(evaluate: Callable[[Symbolic], Index]) -> Iterator[None]:
    token = _extents.set(_Extents(evaluate))
    try:
        yield
    finally:
        _extents.reset(token)


_FLOAT_OPS = {"fadd": "arith.addf", "fmul": "arith.mulf", "fdiv": "arith.divf", "ffloor": "math.floor"}


def _call(name: str, a: Index, b: Index = 0, c: Index = 0) -> Index:
    """One of the functions in a symbolic size."""
    if name == "choose":
        return choose(less(0, a), b, c)
    if name in ("max", "min"):
        return (larger if name == "max" else smaller)(a, b)
    if name == "holds":
        return choose(less(a, 0), 0, 1)
    if name == "div" and isinstance(b, int) and b.bit_count() == 1:
        return Int(arith.shrsi(raw(a), raw(b.bit_length() - 1)))
    if name == "div":
        divisor = raw(choose(within(b, 1), 1, b))
        quotient, rest = Int(arith.divsi(raw(a), divisor)), arith.remsi(raw(a), divisor)
        # That rounded toward zero, which is upward if the remainder and the divisor differ in sign.
        return quotient - choose(less(Int(arith.xori(rest, divisor)), 0) & _compare("ne", Int(rest), 0), 1, 0)
    if name == "single":
        # IREE's host code cannot narrow a float, so this rounds its bits, with ties to even.
        unit = 1 << size_floats.EXTRA_BITS
        return (a + (unit // 2 - 1) + a // unit % 2) // unit * unit
    return _call_on_floats(name, raw(a), raw(b))


def _call_on_floats(name: str, a: Value, b: Value) -> Index:
    double = ir.F64Type.get()
    x, y = arith.bitcast(double, a), arith.bitcast(double, b)
    if name == "fless":
        return choose(Flag(arith.cmpf(arith.CmpFPredicate.OLT, x, y)), 1, 0)
    if name == "int":
        # IREE's host code cannot convert a float64. But adding 2 ** 52 leaves a whole number in the low bits.
        limit, shift = (arith.constant(double, number) for number in (size_floats.LARGEST, 2.0**52))
        magnitude = create("math.floor", double, create("math.absf", double, x))
        limited = arith.select(arith.cmpf(arith.CmpFPredicate.OLT, magnitude, limit), magnitude, limit)
        whole = Int(arith.bitcast(word_type(), arith.addf(limited, shift))) % 2**52
        return choose(less(Int(a), 0), 0 - whole, whole)
    if name == "float":
        x = arith.sitofp(double, a)
    elif name == "fround":
        x = create("math.roundeven", double, x)
    else:
        x = create(_FLOAT_OPS[name], double, *(x, y)[: 1 if name == "ffloor" else 2])
    return Int(arith.bitcast(word_type(), x))


def _compare(predicate: str, a: Index, b: Index) -> Flag:
    return Flag(arith.cmpi(getattr(arith.CmpIPredicate, predicate), raw(a), raw(b)))


def holds(condition: Size) -> Condition:
    """A condition on sizes, for a branch."""
    return _compare("ne", condition, 0) if isinstance(condition, Symbolic) else bool(condition)


def less(a: Index, b: Index) -> Condition:
    return _compare("slt", a, b) if isinstance(a, Int) or isinstance(b, Int) else holds(a < b)


def within(index: Index, size: Index) -> Condition:
    """0 <= index < size."""
    if isinstance(index, Int) or isinstance(size, Int):
        return _compare("ult", index, size)
    return holds((index >= 0) * (index < size))


def choose(condition: Condition, a: Index, b: Index) -> Index:
    if isinstance(condition, bool):
        return a if condition else b
    return Int(arith.select(condition.value, raw(a), raw(b)))


def xor(a: Index, b: Index) -> Index:
    return Int(arith.xori(raw(a), raw(b)))


def smaller(a: Index, b: Index) -> Index:
    return Int(arith.minsi(raw(a), raw(b))) if isinstance(a, Int) or isinstance(b, Int) else sizes.smaller(a, b)


def larger(a: Index, b: Index) -> Index:
    return Int(arith.maxsi(raw(a), raw(b))) if isinstance(a, Int) or isinstance(b, Int) else sizes.larger(a, b)


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Size, b: Size) -> Size: ...
@overload
def ceil_div(a: Index, b: Index) -> Index: ...
def ceil_div(a: Index, b: Index) -> Index:
    return (a + (b - 1)) // b


@overload
def round_up(count: int, multiple: int) -> int: ...
@overload
def round_up(count: Size, multiple: int) -> Size: ...
def round_up(count: Size, multiple: int) -> Size:
    return ceil_div(count, multiple) * multiple


@overload
def even_part(total: int, most: int) -> int: ...
@overload
def even_part(total: Size, most: Size) -> Size: ...
@overload
def even_part(total: Index, most: Size) -> Index: ...
def even_part(total: Index, most: Size) -> Index:
    """The least size that cuts `total` into as few parts as `most` does."""
    if isinstance(total, Symbolic):
        # The same, in a form that does not repeat the number of parts.
        return (total - 1) // ceil_div(total, most) + 1
    return ceil_div(total, ceil_div(total, most))


def part(whole: Size, start: Index, size: Size) -> Index:
    """The length of the part at `start`, of a whole that is cut into parts of `size`."""
    return size if whole % size == 0 else smaller(size, whole - start)


def ravel(coordinates: Sequence[Index], shape: Sequence[Size]) -> Index:
    """The inverse of `unravel`."""
    index = coordinates[0]
    for coordinate, size in zip(coordinates[1:], shape, strict=True):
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


def unravel(index: Index, shape: Sequence[Size]) -> list[Index]:
    """Row-major coordinates. There is one more than `shape` has: the first, which has no bound."""
    coordinates = []
    for size in reversed(shape):
        index, remainder = index // size, index % size
        coordinates.append(remainder)
    return [index, *reversed(coordinates)]


def from_index(value: Value) -> Int:
    return Int(arith.index_cast(word_type(), value))


def to_index(index: Index) -> Value:
    kind = ir.IndexType.get()
    value: Value = arith.constant(kind, index) if isinstance(index, int) else arith.index_cast(kind, raw(index))
    return value
