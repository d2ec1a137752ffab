"""A small typed layer over MLIR's builders, so that kernels read like loops.

An `Index` is a Python int where it is known while generating, and arithmetic on it then emits nothing.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, scf

from opkiln.dialects import mlir
from opkiln.dialects.mlir import create
from opkiln.signature import BFLOAT16, DType

LINE = 64  # Bytes in a cache line.
BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)


def _stored_as(dtype: DType) -> DType:
    # `Vec` remembers the sign, and that 16 bits are a bfloat16.
    return np.dtype(np.int16) if dtype == BFLOAT16 else mlir.signed(dtype)


def scalar_type(dtype: DType) -> Any:
    return mlir.element_type(_stored_as(dtype))


def vector_type(dtype: DType, lanes: int) -> Any:
    return ir.VectorType.get([lanes], scalar_type(dtype))


# Integers, for addressing.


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


Condition = bool | Flag


def raw(index: Index) -> Any:
    return (
        index.value if isinstance(index, Int) else arith.constant(scalar_type(INT64), (index + 2**63) % 2**64 - 2**63)
    )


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


# Vectors and memory.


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
    def join(cls, parts: Sequence["Vec"]) -> "Vec":
        if len(parts) == 1:
            return parts[0]
        half = (len(parts) + 1) // 2
        first, second = cls.join(parts[:half]), cls.join(parts[half:])
        return first.pick(range(first.lanes + second.lanes), second.widened(first.lanes))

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

    def is_finite(self) -> Flag:
        """Whether every lane is."""
        zero = self - self
        ordered = arith.cmpf(arith.CmpFPredicate.ORD, zero.value, zero.value)
        return Flag(create("llvm.intr.vector.reduce.and", scalar_type(BOOL), ordered))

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


def scalar_constant(number: Any, dtype: DType) -> Any:
    return arith.constant(scalar_type(dtype), np.array(number, dtype).view(_stored_as(dtype)).item())


def intrinsic(name: str, like: Vec, *operands: Vec) -> Vec:
    """An instruction that LLVM does not find by itself."""
    sizes = ir.DenseI32ArrayAttr.get
    value = create(
        "llvm.call_intrinsic",
        like.value.type,
        *(x.value for x in operands),
        intrin=ir.StringAttr.get(name),
        operandSegmentSizes=sizes([len(operands), 0]),
        op_bundle_sizes=sizes([]),
    )
    return replace(like, value=value)


@dataclass(frozen=True)
class Pointer:
    """An address, of no particular alignment. Offsets count elements."""

    value: Any
    dtype: DType
    masks: bool  # Whether the processor loads and stores part of a register at no cost.

    @classmethod
    def into(cls, memref: Any, dtype: DType, masks: bool) -> "Pointer":
        address = create("memref.extract_aligned_pointer_as_index", ir.IndexType.get(), memref)
        return cls(create("llvm.inttoptr", ir.Type.parse("!llvm.ptr"), from_index(address).value), dtype, masks)

    def __add__(self, offset: Index) -> "Pointer":
        if offset == 0:
            return self
        inline = isinstance(offset, int) and abs(offset) < 1 << 24
        value = create(
            "llvm.getelementptr",
            self.value.type,
            *([self.value] if inline else [self.value, raw(offset)]),
            rawConstantIndices=ir.DenseI32ArrayAttr.get([offset if inline else -(1 << 31)]),
            elem_type=ir.TypeAttr.get(scalar_type(self.dtype)),
        )
        return replace(self, value=value)

    @property
    def address(self) -> Int:
        return Int(create("llvm.ptrtoint", scalar_type(INT64), self.value))

    def where(self, condition: Condition, otherwise: "Pointer") -> "Pointer":
        if isinstance(condition, bool):
            return self if condition else otherwise
        return replace(self, value=create("llvm.select", self.value.type, condition.value, self.value, otherwise.value))

    def load(self, lanes: int) -> Vec:
        if not (whole := self._masked_lanes(lanes)):
            return Vec(self._load(vector_type(self.dtype, lanes)), self.dtype, lanes)
        zeros, mask = Vec.full(0, self.dtype, whole).value, _first_lanes(lanes, whole)
        value = create("llvm.intr.masked.load", zeros.type, self.value, mask, zeros, alignment=mlir.integer(1))
        return Vec(value, self.dtype, whole).pick(range(lanes))

    def load_index(self) -> Int:
        return Int(self._load(scalar_type(INT64)))

    def repeat(self, lanes: int, group: int = 1) -> Vec:
        """`group` elements from here, `lanes` times over."""
        word = self.dtype if group == 1 else np.dtype(f"i{self.dtype.itemsize * group}")
        return Vec.splat(self._load(scalar_type(word)), word, lanes).bitcast(self.dtype)

    def store(self, vector: Vec) -> None:
        if not (whole := self._masked_lanes(vector.lanes)):
            create("llvm.store", None, vector.value, self.value, alignment=mlir.integer(1))
        else:
            filled, mask = vector.widened(whole), _first_lanes(vector.lanes, whole)
            create("llvm.intr.masked.store", None, filled.value, self.value, mask, alignment=mlir.integer(1))

    def stream(self, vector: Vec) -> None:
        """Store past the caches where that is whole lines, which saves reading them first. Needs a `fence`."""
        if vector.lanes * vector.dtype.itemsize % LINE:
            return self.store(vector)
        attributes = {"alignment": mlir.integer(LINE), "nontemporal": ir.UnitAttr.get()}
        is_aligned = less(self.address % LINE, 1)
        return branch(
            is_aligned,
            lambda: create("llvm.store", None, vector.value, self.value, **attributes),
            lambda: self.store(vector),
        )

    def _masked_lanes(self, lanes: int) -> int:
        """The power of two to mask `lanes` out of, or 0 to let LLVM split the access into powers of two."""
        is_odd = lanes & (lanes - 1) and lanes * self.dtype.itemsize % LINE
        return 1 << lanes.bit_length() if self.masks and is_odd else 0

    def prefetch(self, write: bool = False) -> None:
        """Start loading this line into the cache. Harmless at any address."""
        i32 = ir.IntegerType.get_signless(32)
        rw, hint, cache = (ir.IntegerAttr.get(i32, n) for n in (int(write), 3 if write else 2, 1))
        create("llvm.intr.prefetch", None, self.value, rw=rw, hint=hint, cache=cache)

    def prefetch_run(self, count: int, write: bool = False) -> None:
        step = LINE // self.dtype.itemsize
        for offset in range(0, count, step) if count <= 8 * step else loop(0, count, step):
            (self + offset).prefetch(write)

    def _load(self, type_: Any) -> Any:
        return create("llvm.load", type_, self.value, alignment=mlir.integer(1))


def fence() -> None:
    llvm.FenceOp(llvm.AtomicOrdering.seq_cst)


def _first_lanes(count: int, lanes: int) -> Any:
    flags = [ir.BoolAttr.get(i < count) for i in range(lanes)]
    type_ = vector_type(BOOL, lanes)
    return create("arith.constant", type_, value=ir.DenseElementsAttr.get(flags, type_))


def scratch(count: int, like: Pointer, dtype: DType | None = None) -> Pointer:
    """Memory that a workgroup has to itself, for elements like those of `like`. Ask for it outside any loop."""
    dtype = dtype or like.dtype
    space = ir.Attribute.parse("#iree_codegen.workgroup_local")
    type_ = ir.MemRefType.get([count * dtype.itemsize], ir.IntegerType.get_signless(8), memory_space=space)
    segments = ir.DenseI32ArrayAttr.get([0, 0])
    memory = create("memref.alloc", type_, alignment=mlir.integer(LINE), operandSegmentSizes=segments)
    return Pointer.into(memory, dtype, like.masks)


def fill(memory: Pointer, count: int, value: Any, lanes: int) -> None:
    for start, width in cover(count, lanes):
        (memory + start).store(Vec.full(value, memory.dtype, width))


def filled_scratch(count: int, like: Pointer, value: Any = 0) -> Pointer:
    lanes = LINE // like.dtype.itemsize
    count = round_up(count, lanes)
    memory = scratch(count, like)
    fill(memory, count, value, lanes)
    return memory


def from_index(value: Any) -> Int:
    return Int(arith.index_cast(scalar_type(INT64), value))


def to_index(index: Index) -> Any:
    kind = ir.IndexType.get()
    return arith.index_cast(kind, index.value) if isinstance(index, Int) else arith.constant(kind, index)


# Control flow.


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
    """`for i in loop(...)` emits the block under it once, as the body of a loop."""
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start + step >= stop:
        yield from range(start, stop, step)
        return
    op = scf.ForOp(raw(start), raw(stop), raw(step))
    with ir.InsertionPoint(op.body):
        yield Int(op.induction_variable)
        scf.YieldOp([])


def rows(start: Index, stop: Index, length: Index) -> Iterator[tuple[Index, Index, Index]]:
    """Loop over a range of items that lie in rows of `length`: each row, with the range of it that is taken."""
    for row in loop(start // length, ceil_div(stop, length)):
        yield row, *taken(start, stop, row, length)


def taken(start: Index, stop: Index, row: Index, length: Index) -> tuple[Index, Index]:
    """The part of a row that lies within a range of items."""
    return larger(start - row * length, 0), smaller(stop - row * length, length)


def blocks(start: Index, stop: Index, most: int) -> Iterator[tuple[Index, Index]]:
    """Loop over a range that is not empty in even blocks of at most `most`: each start and length."""
    size = even_part(stop - start, most)
    for first in loop(start, stop, size):
        yield first, smaller(size, stop - first)


def cover(count: int, lanes: int) -> Iterator[tuple[Index, int]]:
    """Loop over `count` elements in vectors: each start and width. The last may overlap the one before."""
    width = min(count, lanes)
    for start in loop(0, count, lanes):
        yield (smaller(start, count - width) if count % width else start), width


def _rebound(state: Sequence[Vec], values: Any) -> list[Vec]:
    return [replace(vector, value=value) for vector, value in zip(state, values, strict=True)]


def fold(start: Index, stop: Index, state: list[Vec], step: Callable[[Index, list[Vec]], list[Vec]]) -> list[Vec]:
    """A loop that carries vectors, in registers, from each step to the next."""
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= 1:
        return step(start, state) if stop > start else state
    op = scf.ForOp(raw(start), raw(stop), raw(1), [vector.value for vector in state])
    with ir.InsertionPoint(op.body):
        after = step(Int(op.induction_variable), _rebound(state, op.inner_iter_args))
        scf.YieldOp([vector.value for vector in after])
    return _rebound(state, op.results)


def update_if(condition: Condition, state: list[Vec], update: Callable[[], list[Vec]]) -> list[Vec]:
    if isinstance(condition, bool):
        return update() if condition else state
    op = scf.IfOp(condition.value, [vector.value.type for vector in state], has_else=True)
    for block, vectors in ((op.then_block, update), (op.else_block, lambda: state)):
        with ir.InsertionPoint(block):
            scf.YieldOp([vector.value for vector in vectors()])
    return _rebound(state, op.results)


def branch(condition: Condition, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None) -> None:
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    op = scf.IfOp(condition.value, has_else=True)
    for block, emit in ((op.then_block, then), (op.else_block, otherwise)):
        with ir.InsertionPoint(block):
            emit()
            scf.YieldOp([])
    return None
