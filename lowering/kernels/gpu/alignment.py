"""Finding tensors that IREE may keep inside others, at any offset. A GPU's wide accesses must be aligned.

It reads a slice where that lies, and has a kernel write straight into its part of a concatenation.
"""

from typing import Any

from iree.compiler import ir

from opkiln.dialects.stablehlo import tensor
from opkiln.dialects.stablehlo.mlir import Value
from opkiln.dialects.stablehlo.sizes import product
from opkiln.lowering.rewrites import driver

_CUTTING = {*driver.SLICES, *driver.PADS, *tensor.CONTROL_FLOW, "dynamic_slice", "gather", "dynamic_gather"}
_CUTTING |= {"tensor.extract_slice", "flow.tensor.slice"}
_JOINING = (*driver.PADS, "concatenate", "dynamic_update_slice", "scatter", "tensor.insert_slice", "flow.tensor.update")


def may_be_a_slice(value: Value) -> bool:
    pending, seen = [value], set()
    while pending:
        if isinstance(op := pending.pop().owner, ir.Block) or op.operation in seen or op.name == "flow.dispatch":
            continue
        if driver.kind(op) in _CUTTING:
            return True
        seen.add(op.operation)
        pending += [x for x in op.operands if _may_pass(x, op)]
    return False


def may_be_a_part(value: Value) -> bool:
    pending, seen = [value], set()
    while pending:
        for op in driver.users(x := pending.pop()):
            if driver.kind(op) in _JOINING:
                return True
            if op.name != "flow.dispatch" and op not in seen and _may_pass(x, op):
                seen.add(op)
                pending.append(op.result)
    return False


def _may_pass(x: Value, op: Any) -> bool:
    """Whether IREE could find that the op's result is just `x`, as with a reshape or a product with 1."""
    values = [x, *op.results]
    if len(values) != 2 or not all(isinstance(value.type, ir.RankedTensorType) for value in values):
        return False
    if not all(value.type.has_static_shape for value in values):
        return True
    a, b = (product(own.shape) * own.dtype.itemsize for own in map(tensor.Tensor.of, values))
    return a == b
