"""Words of memory that threads share."""

from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import llvm

from opkiln.dialects.stablehlo import mlir
from opkiln.lowering.algorithms.indices import Flag, Index, Int, raw, word_type
from opkiln.lowering.kernels.code.memory import Pointer

_ORDER = llvm.AtomicOrdering


@dataclass(frozen=True)
class Word:
    """A thread that sees a store to it also sees all that came before that store."""

    address: Index

    @property
    def _pointer(self) -> Any:
        return Pointer.at(self.address).value

    def load(self) -> Int:
        return Int(llvm.LoadOp(word_type(), self._pointer, alignment=8, ordering=_ORDER.acquire).result)

    def store(self, value: Index) -> None:
        llvm.StoreOp(raw(value), self._pointer, alignment=8, ordering=_ORDER.release)

    def subtract(self, amount: Index) -> Int:
        """Gives the value before. No later load passes this."""
        before = llvm.AtomicRMWOp(llvm.AtomicBinOp.sub, self._pointer, raw(amount), _ORDER.acq_rel).result
        llvm.FenceOp(_ORDER.seq_cst)
        return Int(before)

    def replace(self, old: Index, new: Index) -> Flag:
        """Store `new` if the word is `old`, and say whether it was."""
        pair = llvm.AtomicCmpXchgOp(self._pointer, raw(old), raw(new), _ORDER.acq_rel, _ORDER.acquire).result
        flag, position = ir.IntegerType.get_signless(1), mlir.integers([1])
        return Flag(mlir.create("llvm.extractvalue", flag, pair, position=position))
