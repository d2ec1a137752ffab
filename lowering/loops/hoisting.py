"""Moving work out of loops."""

from typing import Any

from iree.compiler import ir

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.attributes import DotDimensions
from opkiln.dialects.stablehlo.mlir import Module, Operation, Value
from opkiln.dialects.stablehlo.tensor import CONTROL_FLOW, Tensor, producer
from opkiln.lowering.loops import rows
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import operands, result, rewrite

# Of the products for all steps.
_MOST_BYTES = 1 << 28


def is_outside(value: Value, loop: Operation) -> bool:
    """Whether it is defined anywhere but in the loop's own two blocks."""
    block = value.owner if isinstance(value.owner, ir.Block) else value.owner.operation.block
    return bool(block.owner.operation != loop)


def _read_by(op: Any) -> list[Value]:
    """A reduction's body may read values from around it too."""
    inside = [inner for region in op.regions for inner in region.blocks[0].operations]
    return [*op.operands, *(value for inner in inside for value in _read_by(inner))]


def hoist(module: Module) -> None:
    """What reads nothing that a loop computes goes before it. No op does harm if its result is then not needed."""
    for loop in driver.loops(module):
        for op in [op.operation for region in loop.regions for op in region.blocks[0].operations]:
            can_move = len(op.results) and driver.kind(op) not in CONTROL_FLOW
            if can_move and all(is_outside(value, loop) for value in _read_by(op)):
                op.move_before(loop)


def _is_counter(value: Any, loop: Operation) -> bool:
    body = loop.regions[1].blocks[0]
    if not isinstance(value.owner, ir.Block) or value.owner != body:
        return False
    step = producer(list(body.operations)[-1].operands[ir.BlockArgument(value).arg_number], "add")
    return step is not None and step.operands[0] == value and operands(step)[1].array == 1


def _is_counted(loop: Operation) -> bool:
    return all(not value.type.rank for op in loop.regions[0].blocks[0].operations for value in op.operands)


@rewrite("dot_general")
def multiply_all_rows(op: Operation) -> Tensor | None:
    """A recurrent layer multiplies each step's input by the same weights. One large product is faster."""
    (a, w), y, loop = operands(op), result(op), op.parent
    numbers = DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
    if loop.name != "stablehlo.while" or not is_outside(w.value, loop) or a.ndim != 2 or w.ndim != 2:
        return None
    read = driver.producer_if(a, lambda op: rows.is_call(op, rows.READ))
    if read is None or numbers.lhs_contracting_dimensions != (1,) or numbers.lhs_batching_dimensions:
        return None
    x, index = operands(read)
    if not is_outside(x.value, loop) or not _is_counter(index.value, loop) or not _is_counted(loop):
        return None
    shape = (x.shape[0], *y.shape)
    if sizes.proves(sizes.product(shape) * y.dtype.itemsize > _MOST_BYTES):
        return None
    with ir.InsertionPoint(loop):
        matrix = hlo.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))
        products = driver.with_operands(op, [matrix, w], Tensor((matrix.shape[0], y.shape[1]), y.dtype))
        products = hlo.reshape(products, shape)
    return rows.read(products, index)
