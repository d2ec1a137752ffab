"""Places in a GPU's memory. CUDA has pointers, and Vulkan has only arrays of one type of vector."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, memref, stream

from opkiln.dialects.stablehlo import mlir
from opkiln.dialects.stablehlo.mlir import Value, create
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Condition, Index, Vec
from opkiln.signature import DType

# LLVM's numbers for CUDA's kinds of memory.
_GLOBAL, _SHARED = 1, 3


@dataclass(frozen=True)
class Place(ABC):
    """Offsets count elements. A vector must lie at a multiple of its length, which is a power of two."""

    dtype: DType

    @abstractmethod
    def __add__(self, offset: Index) -> Self: ...

    @abstractmethod
    def load(self, lanes: int) -> Vec: ...

    @abstractmethod
    def store(self, vector: Vec) -> None: ...

    def repeat(self, lanes: int) -> Vec:
        return self.load(1).pick([0] * lanes)

    def load_if(self, condition: Condition, lanes: int, otherwise: Any = 0) -> Vec:
        """`otherwise` is a number or a vector."""
        kept = otherwise if isinstance(otherwise, Vec) else Vec.full(otherwise, self.dtype, lanes)
        return code.update_if(condition, [kept], lambda: [self.load(lanes)])[0]

    def load_index(self) -> code.Int:
        """Of int32."""
        return code.Int(self.load(1).scalars()[0])

    def holding(self, dtype: DType) -> Self:
        """The same memory. On Vulkan, only the sign may differ."""
        return replace(self, dtype=dtype)


@dataclass(frozen=True)
class CudaPlace(Place):
    pointer: Value
    is_constant: bool = False  # Whether nothing writes it while the kernel runs, so that loads may be moved up.

    @classmethod
    def of_binding(cls, binding: Value, dtype: DType, is_constant: bool) -> Self:
        array = _subspan(binding, ir.IntegerType.get_signless(8), code.to_index(0))
        start = cls(np.dtype(np.int8), _start(array, _GLOBAL), is_constant)
        offset = arith.index_cast(mlir.element_type(code.INT64), memref.ExtractStridedMetadataOp(array).offset)
        return (start + code.Int(offset)).holding(dtype)

    @classmethod
    def shared(cls, count: int, dtype: DType, lanes: int) -> Self:
        return cls(dtype, _start(_allocate(count, code.scalar_type(dtype)), _SHARED))

    def __add__(self, offset: Index) -> Self:
        return replace(self, pointer=(code.Pointer(self.pointer, self.dtype, False) + offset).value)

    def _alignment(self, lanes: int) -> Any:
        return mlir.integer(min(16, lanes * self.dtype.itemsize))

    def load(self, lanes: int) -> Vec:
        promise = {"invariant": ir.UnitAttr.get()} if self.is_constant else {}
        type_ = code.vector_type(self.dtype, lanes)
        return Vec(
            create("llvm.load", type_, self.pointer, alignment=self._alignment(lanes), **promise), self.dtype, lanes
        )

    def store(self, vector: Vec) -> None:
        create("llvm.store", None, vector.value, self.pointer, alignment=self._alignment(vector.lanes))


@dataclass(frozen=True)
class VulkanPlace(Place):
    array: Callable[[int], Value]  # The memory as vectors of so many lanes.
    offset: Index = 0

    @classmethod
    def of_binding(cls, binding: Value, dtype: DType, is_constant: bool) -> Self:
        # IREE wants another type of array where it finds the offset to be 0, so this is a 0 that it cannot see.
        zero = stream.dispatch_workgroup_id(2)
        arrays = {lanes: _subspan(binding, _element(dtype, lanes), zero) for lanes in (1, 2, 4)}
        return cls(dtype, arrays.__getitem__)

    @classmethod
    def shared(cls, count: int, dtype: DType, lanes: int) -> Self:
        return cls(dtype, {lanes: _allocate(count // lanes, _element(dtype, lanes))}.__getitem__)

    def __add__(self, offset: Index) -> Self:
        return replace(self, offset=self.offset + offset)

    def _at(self, lanes: int) -> tuple[Value, Value]:
        return self.array(lanes), code.to_index(code.opaque(self.offset) // lanes)

    def load(self, lanes: int) -> Vec:
        value = create("memref.load", _element(self.dtype, lanes), *self._at(lanes))
        return Vec(value, self.dtype, lanes) if lanes > 1 else Vec.splat(value, self.dtype, 1)

    def store(self, vector: Vec) -> None:
        value = vector.value if vector.lanes > 1 else vector.scalars()[0]
        create("memref.store", None, value, *self._at(vector.lanes))


def _element(dtype: DType, lanes: int) -> Any:
    return code.vector_type(dtype, lanes) if lanes > 1 else code.scalar_type(dtype)


def _subspan(binding: Value, element: Any, offset: Value) -> Value:
    # The length is of no account, as long as IREE does not take it for a bound.
    layout = ir.StridedLayoutAttr.get(ir.ShapedType.get_dynamic_stride_or_offset(), [1])
    type_ = ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], element, layout)
    array: Value = stream.binding_subspan(type_, binding, offset, [code.to_index(2**31 - 1)])
    return array


def _allocate(count: int, element: Any) -> Value:
    type_ = ir.MemRefType.get([count], element, memory_space=ir.Attribute.parse("#gpu.address_space<workgroup>"))
    segments = ir.DenseI32ArrayAttr.get([0, 0])
    array: Value = create("memref.alloc", type_, alignment=mlir.integer(128), operandSegmentSizes=segments)
    return array


def _start(array: Value, space: int) -> Value:
    address = create("memref.extract_aligned_pointer_as_index", ir.IndexType.get(), array)
    number = create("arith.index_cast", mlir.element_type(code.INT64), address)
    pointer: Value = create("llvm.inttoptr", ir.Type.parse(f"!llvm.ptr<{space}>"), number)
    return pointer


def nvvm(name: str, results: Sequence[Any], operands: Sequence[Value]) -> list[Value]:
    """One of CUDA's instructions, by LLVM's name for it."""
    packed = ir.Type.parse(f"!llvm.struct<({', '.join(map(str, results))})>") if results[1:] else None
    type_ = packed or next(iter(results), None)
    value = code.call_op("llvm.call_intrinsic", type_, operands, intrin=ir.StringAttr.get(f"llvm.nvvm.{name}"))
    if packed is None:
        return [value] * len(results)
    places = map(ir.DenseI64ArrayAttr.get, ([i] for i in range(len(results))))
    return [create("llvm.extractvalue", t, value, position=at) for t, at in zip(results, places, strict=True)]
