"""Keeping IREE's compile time linear in the depth of a program."""

from typing import Any

from iree.compiler import ir

from opkiln.dialects import hlo
from opkiln.dialects.hlo import Tensor
from opkiln.lowering.rewrites import driver

# IREE fuses a chain of elementwise ops one at a time, and copies all that it has so far at each.
LONGEST_CHAIN = 200
_UNFUSED = ("optimization_barrier", "convolution", "dot_general", "reduce_window")


def cut_long_chains(module: Any) -> None:
    """Put a barrier wherever `LONGEST_CHAIN` ops that IREE may fuse lead one to the next."""
    lengths: dict[Any, int] = {}
    for op in [op.operation for op in driver.body(module).operations]:
        if not op.name.startswith("stablehlo.") or driver.kind(op) in _UNFUSED or len(op.results) != 1:
            continue
        length = 1 + max((lengths.get(value, 0) for value in op.operands), default=0)
        if length < LONGEST_CHAIN:
            lengths[op.result] = length
        else:
            with ir.InsertionPoint.after(op), op.location:
                fenced = hlo.barrier(Tensor.of(op.result)).value
            op.result.replace_all_uses_except(fenced, fenced.owner.operation)
