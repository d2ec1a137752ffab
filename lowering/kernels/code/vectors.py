"""Vectors, with the operators of numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import vector as vector_dialect

from opkiln.dialects.stablehlo import mlir
from opkiln.dialects.stablehlo.mlir import create
from opkiln.lowering.algorithms.indices import Flag, Int, raw, word_type
from opkiln.signature import BFLOAT16, Array, DType

BOOL = np.dtype(np.bool_)


def _stored_as(dtype: DType) -> DType:
    # `Vec` remembers the sign, and that 16 bits are a bfloat16.
    return np.dtype(np.int16) if dtype == BFLOAT16 else mlir.signed(dtype)


def scalar_type(dtype: DType) -> Any:
    return mlir.element_type(_stored_as(dtype))


def vector_type(dtype: DType, lanes: int) -> Any:
    return ir.VectorType.get([lanes], scalar_type(dtype))


@dataclass(frozen=True)
class Vec:
    """A vector of any length, which LLVM cuts into registers.

    One that is longer than a register must have a power of two lanes to live across a branch or a loop. LLVM
    would take any other apart into single elements.
    """

    value: Any
    dtype: DType
    lanes: int

    @classmethod
    def splat(cls, scalar: Any, dtype: DType, lanes: int) -> "Vec":
        """From an IR scalar."""
        return cls(create("vector.broadcast", vector_type(dtype, lanes), scalar), dtype, lanes)

    @classmethod
    def full(cls, number: Any, dtype: DType, lanes: int) -> "Vec":
        return cls.splat(scalar_constant(number, dtype), dtype, lanes)

    @classmethod
    def of(cls, numbers: Array) -> "Vec":
        """A constant."""
        type_, scalar = vector_type(numbers.dtype, len(numbers)), scalar_type(numbers.dtype)
        kind = ir.FloatAttr if numbers.dtype.kind == "f" else ir.IntegerAttr
        value = ir.DenseElementsAttr.get([kind.get(scalar, number) for number in numbers.tolist()], type_)
        return cls(create("arith.constant", type_, value=value), numbers.dtype, len(numbers))

    @classmethod
    def join(cls, parts: Sequence["Vec"]) -> "Vec":
        if len(parts) == 1:
            return parts[0]
        half = (len(parts) + 1) // 2
        first, second = cls.join(parts[:half]), cls.join(parts[half:])
        return first.pick(range(first.lanes + second.lanes), second.widened(first.lanes))

    def scalars(self) -> list[Any]:
        """Its lanes, as IR scalars."""
        return [vector_dialect.extract(self.value, [], [i]) for i in range(self.lanes)]

    def with_scalars(self, scalars: Sequence[Any]) -> "Vec":
        value = vector_dialect.from_elements(vector_type(self.dtype, len(scalars)), scalars)
        return Vec(value, self.dtype, len(scalars))

    def widened(self, lanes: int) -> "Vec":
        """With further lanes, of any value."""
        return self.pick([*range(self.lanes), *[-1] * (lanes - self.lanes)])

    def pick(self, lanes: Sequence[int], following: "Vec | None" = None) -> "Vec":
        """Those lanes of this vector and the one following it. Lane -1 is any value."""
        if list(lanes) == list(range(self.lanes)):
            return self
        type_, mask = vector_type(self.dtype, len(lanes)), ir.DenseI32ArrayAttr.get(list(lanes))
        value = create("llvm.shufflevector", type_, self.value, (following or self).value, mask=mask)
        return Vec(value, self.dtype, len(lanes))

    def filled(self, lanes: int, number: float) -> "Vec":
        """With further lanes that hold `number`."""
        return self.pick([min(i, self.lanes) for i in range(lanes)], self.like(number))

    def sum(self, lanes: int) -> "Vec":
        """Of all lanes, in each of a power of two of them."""
        return total(self.registers(lanes)).across(Vec.__add__)

    def registers(self, lanes: int) -> list["Vec"]:
        """In parts of so many lanes, the last filled up with zeros."""
        starts, zeros = range(0, self.lanes, lanes), self.like(-0.0)
        return [self.pick([min(i, self.lanes) for i in range(at, at + lanes)], zeros) for at in starts]

    def across(self, combine: Callable[["Vec", "Vec"], "Vec"]) -> "Vec":
        """All of a power of two of lanes combined, in each of them."""
        result = self
        for shift in reversed(range(self.lanes.bit_length() - 1)):
            result = combine(result, result.pick([i ^ 1 << shift for i in range(self.lanes)]))
        return result

    def is_finite(self) -> Flag:
        """Whether every lane is."""
        zero = self - self
        return zero.compare("ORD", zero).is_all()

    def is_all(self) -> Flag:
        """Whether every lane is true."""
        return Flag(create("llvm.intr.vector.reduce.and", scalar_type(BOOL), self.value))

    def is_any(self) -> Flag:
        return Flag(create("llvm.intr.vector.reduce.or", scalar_type(BOOL), self.value))

    def first(self) -> Int:
        """Of 64-bit integers."""
        return Int(create("llvm.extractelement", word_type(), self.value, raw(0)))

    def apply(self, name: str, *others: "Vec", dtype: DType | None = None) -> "Vec":
        """An elementwise MLIR op."""
        dtype = dtype or self.dtype
        operands = [x.value for x in (self, *others)]
        return Vec(create(name, vector_type(dtype, self.lanes), *operands), dtype, self.lanes)

    def bitcast(self, dtype: DType) -> "Vec":
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        if scalar_type(dtype) == scalar_type(self.dtype):
            return replace(self, dtype=dtype)
        return Vec(create("llvm.bitcast", vector_type(dtype, lanes), self.value), dtype, lanes)

    def like(self, number: "Vec | float") -> "Vec":
        return number if isinstance(number, Vec) else Vec.full(number, self.dtype, self.lanes)

    def _arithmetic(self, name: str, other: "Vec | float") -> "Vec":
        return self.apply(f"arith.{name}{'f' if self.dtype.kind == 'f' else 'i'}", self.like(other))

    def __add__(self, other: "Vec | float") -> "Vec":
        return self._arithmetic("add", other)

    def __sub__(self, other: "Vec | float") -> "Vec":
        return self._arithmetic("sub", other)

    def __mul__(self, other: "Vec | float") -> "Vec":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: "Vec | float") -> "Vec":
        return self.apply("arith.divf", self.like(other))

    def __neg__(self) -> "Vec":
        return self.apply("arith.negf")

    def __abs__(self) -> "Vec":
        return self.apply("llvm.intr.fabs")

    def round(self) -> "Vec":
        """Halves go to even. Unlike `roundeven`, LLVM merges this with a conversion that follows."""
        return self.apply("llvm.intr.rint")

    def __and__(self, other: "Vec") -> "Vec":
        return self.apply("arith.andi", other)

    def __or__(self, other: "Vec") -> "Vec":
        return self.apply("arith.ori", other)

    def __gt__(self, other: "Vec | float") -> "Vec":
        return self.is_ordered("GT", self.like(other))

    def __ge__(self, other: "Vec | float") -> "Vec":
        return self.is_ordered("GE", self.like(other))

    def __le__(self, other: "Vec | float") -> "Vec":
        return self.is_ordered("LE", self.like(other))

    def is_ordered(self, direction: str, other: "Vec") -> "Vec":
        """By one of StableHLO's directions of comparison. A NaN is only ever unequal."""
        if self.dtype.kind == "f":
            return self.compare("UNE" if direction == "NE" else f"O{direction}", other)
        sign = "" if direction in ("EQ", "NE") else "u" if self.dtype.kind == "u" else "s"
        return self.compare(sign + direction.lower(), other)

    def compare(self, predicate: str, other: "Vec") -> "Vec":
        """By one of `arith`'s predicates for the dtype."""
        if self.dtype.kind == "f":
            return Vec(arith.cmpf(getattr(arith.CmpFPredicate, predicate), self.value, other.value), BOOL, self.lanes)
        return Vec(arith.cmpi(getattr(arith.CmpIPredicate, predicate), self.value, other.value), BOOL, self.lanes)

    def select(self, a: "Vec", b: "Vec") -> "Vec":
        return self.apply("arith.select", a, b, dtype=a.dtype)

    def _extreme(self, name: str, predicate: str, other: "Vec", is_number: bool) -> "Vec":
        if self.dtype.kind != "f":
            return self.apply(f"arith.{name}{'u' if self.dtype.kind == 'u' else 's'}i", other)
        # One instruction, which passes on a NaN in this vector. One in the other takes two more.
        chosen = other.compare(predicate, self).select(other, self)
        return chosen if is_number else other.compare("UNO", other).select(other, chosen)

    def maximum(self, other: "Vec", is_number: bool = False) -> "Vec":
        return self._extreme("max", "OGT", other, is_number)

    def minimum(self, other: "Vec", is_number: bool = False) -> "Vec":
        return self._extreme("min", "OLT", other, is_number)

    def add_product(self, a: "Vec", b: "Vec") -> "Vec":
        return a.apply("vector.fma", b, self) if self.dtype.kind == "f" else self + a * b


def total(vectors: Sequence[Vec]) -> Vec:
    """Added in pairs, so that the additions need not wait for each other."""
    half = len(vectors) // 2
    return total(vectors[:half]) + total(vectors[half:]) if half else vectors[0]


def largest(vectors: Sequence[Vec]) -> Vec:
    """Lane by lane, and in pairs like `total`. A NaN may be passed over."""
    half = len(vectors) // 2
    return largest(vectors[:half]).maximum(largest(vectors[half:]), is_number=True) if half else vectors[0]


def lane_sums(vectors: Sequence[Vec]) -> list[Vec]:
    """The sum of each vector's lanes, one after another in as few vectors of that length as hold them."""
    lanes, sums = vectors[0].lanes, list(vectors)
    evens, odds = (range(first, 2 * lanes, 2) for first in (0, 1))
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
        sums = [a.pick(evens, b) + a.pick(odds, b) for a, b in pairs]
    return sums


def scalar_constant(number: Any, dtype: DType) -> Any:
    return arith.constant(scalar_type(dtype), np.array(number, dtype).view(_stored_as(dtype)).item())


def intrinsic(name: str, like: Vec, *operands: Vec) -> Vec:
    """An instruction that LLVM does not find by itself."""

    def typed(x: Vec) -> Any:
        type_ = ir.VectorType.get([x.lanes], mlir.element_type(BFLOAT16))
        return create("llvm.bitcast", type_, x.value) if x.dtype == BFLOAT16 else x.value

    values = list(map(typed, operands))
    return replace(like, value=call_op("llvm.call_intrinsic", like.value.type, values, intrin=ir.StringAttr.get(name)))


def call_op(name: str, result: Any, operands: Sequence[Any], **attributes: Any) -> Any:
    """One of LLVM's two ops that call, on IR values."""
    sizes = ir.DenseI32ArrayAttr.get
    attributes |= {"operandSegmentSizes": sizes([len(operands), 0]), "op_bundle_sizes": sizes([])}
    return create(name, result, *operands, **attributes)
