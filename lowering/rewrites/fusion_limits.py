"""Keeping IREE from fusing more ops than it can compile, or than a device can launch, as one kernel."""

from typing import Any

from iree.compiler import ir

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.rewrites import driver

# IREE fuses a chain of elementwise ops one at a time, and copies all that it has so far at each.
LONGEST_CHAIN = 200
_UNFUSED = ("optimization_barrier", "convolution", "dot_general", "reduce_window")


def _is_fusable(op: Operation) -> bool:
    return op.name.startswith("stablehlo.") and driver.kind(op) not in _UNFUSED and len(op.results) == 1


def _fence(op: Operation) -> None:
    with ir.InsertionPoint.after(op), op.location:
        fenced = hlo.barrier(Tensor.of(op.result)).value
    op.result.replace_all_uses_except(fenced, fenced.owner.operation)


def cut_long_chains(module: Module) -> None:
    """Put a barrier wherever `LONGEST_CHAIN` ops that IREE may fuse lead one to the next."""
    lengths: dict[Any, int] = {}
    for op in filter(_is_fusable, list(driver.ops(driver.body(module), nested=True))):
        length = 1 + max((lengths.get(value, 0) for value in op.operands), default=0)
        if length < LONGEST_CHAIN:
            lengths[op.result] = length
        else:
            _fence(op)


def cut_wide_trees(module: Module, most: int) -> None:
    """Put barriers so that no ops that IREE may fuse read more than `most` tensors between them."""
    read: dict[Any, set[Any]] = {}

    def read_by(values: Any) -> set[Any]:
        return set().union(*(read.get(value, {value}) for value in values))

    for op in filter(_is_fusable, list(driver.ops(driver.body(module), nested=True))):
        for value in sorted(dict.fromkeys(op.operands), key=lambda value: -len(read.get(value, ()))):
            if len(read_by(op.operands)) > most and len(read.get(value, ())) > 1:
                _fence(value.owner.operation)
        # All constants lie in one buffer, so they count as none.
        read[op.result] = read_by(op.operands)
