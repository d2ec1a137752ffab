"""Pointers, and the scratch that a thread has to itself."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import llvm

from opkiln.dialects.stablehlo import mlir
from opkiln.dialects.stablehlo.mlir import create
from opkiln.lowering.algorithms.indices import INT64, Condition, Index, Int, less, raw, round_up, word_type
from opkiln.lowering.kernels.code.control import branch, cover, loop
from opkiln.lowering.kernels.code.vectors import Vec, scalar_type, vector_type
from opkiln.signature import DType

LINE = 64  # Bytes in a cache line.


@dataclass(frozen=True)
class Pointer:
    """An address, of no particular alignment. Offsets count elements."""

    value: Any
    dtype: DType
    masks: bool  # Whether the processor loads and stores part of a register at no cost.

    @classmethod
    def at(cls, address: Index, dtype: DType = INT64, masks: bool = False) -> "Pointer":
        return cls(create("llvm.inttoptr", ir.Type.parse("!llvm.ptr"), raw(address)), dtype, masks)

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
        return Int(create("llvm.ptrtoint", word_type(), self.value))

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
        return Int(self._load(word_type()))

    def store_index(self, index: Index) -> None:
        create("llvm.store", None, raw(index), self.value, alignment=mlir.integer(1))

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

    def store_nontemporal(self, vector: Vec, condition: Condition) -> None:
        """On `condition`, store whole lines past the caches, which saves reading them first. Needs a `fence`."""
        if vector.lanes * vector.dtype.itemsize % LINE:
            return self.store(vector)
        attributes = {"alignment": mlir.integer(LINE), "nontemporal": ir.UnitAttr.get()}
        is_aligned = less(self.address % LINE, 1)
        return branch(
            is_aligned & condition,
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

    def prefetch_run(self, count: Index, write: bool = False) -> None:
        step = LINE // self.dtype.itemsize
        for offset in range(0, count, step) if isinstance(count, int) and count <= 8 * step else loop(0, count, step):
            (self + offset).prefetch(write)

    def _load(self, type_: Any) -> Any:
        return create("llvm.load", type_, self.value, alignment=mlir.integer(1))


def fence() -> None:
    llvm.FenceOp(llvm.AtomicOrdering.seq_cst)


def _first_lanes(count: int, lanes: int) -> Any:
    return Vec.of(np.arange(lanes) < count).value


def fill(memory: Pointer, count: Index, value: Any, lanes: int) -> None:
    for start, width in cover(count, lanes):
        (memory + start).store(Vec.full(value, memory.dtype, width))


@dataclass
class Scratch:
    """Hands out whole lines of the memory at `address`."""

    address: Index
    masks: bool
    used: int = 0  # Bytes.

    def take(self, count: int, dtype: DType) -> Pointer:
        memory = Pointer.at(self.address + self.used, dtype, self.masks)
        self.used += round_up(count * dtype.itemsize, LINE)
        return memory

    def filled(self, count: int, dtype: DType, value: Any = 0) -> Pointer:
        memory, lanes = self.take(count, dtype), LINE // dtype.itemsize
        fill(memory, round_up(count, lanes), value, lanes)
        return memory
