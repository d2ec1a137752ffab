"""Where the tensors that leave a loop's step or a branch are kept."""

from iree.compiler import ir
from iree.compiler.dialects import flow

from opkiln.dialects.stablehlo import hlo, mlir, regions
from opkiln.dialects.stablehlo.mlir import Operation, Value
from opkiln.dialects.stablehlo.sizes import Shape
from opkiln.dialects.stablehlo.tensor import CONTROL_FLOW, Tensor, adopt
from opkiln.lowering import open_sizes
from opkiln.lowering.loops import rows
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import rewrite

_DONE = "opkiln.done"


def _held(x: Tensor, shape: Shape, copy: bool) -> Value:
    """IREE finishes `x` here, and afterwards knows nothing of where it came from."""
    value, dimensions = hlo.bitcast(x, mlir.signed(x.dtype)).value, open_sizes.open_dimensions(shape)
    if copy:
        corner = [open_sizes.natural(0)] * x.ndim
        value = flow.tensor_update(flow.tensor_empty(value.type, dimensions), dimensions, corner, value, dimensions)
    held = mlir.create("util.optimization_barrier", value.type, value)
    return hlo.bitcast(adopt(flow.tensor_tie_shape(held, dimensions) if dimensions else held, shape), x.dtype).value


def _hold(giver: Operation, place: int, shape: Shape, copy: bool = True) -> None:
    with ir.InsertionPoint(giver):
        giver.operands[place] = _held(Tensor.of(giver.operands[place]), shape, copy)


def _is_made_by_a_kernel(value: Value) -> bool:
    return not isinstance(value.owner, ir.Block) and value.owner.name == "flow.dispatch"


@rewrite(*CONTROL_FLOW, several=True)
def carry_own_buffers(op: Operation) -> list[Tensor] | None:
    """Open tensors that leave a block share a buffer, and IREE takes their offsets for 0 if it cannot bound them.

    It also crashes on a loop unless it computes each size in the same way before and after a step. And it copies
    all of a loop's variable to write a row, unless it cannot see where that came from.
    """
    if _DONE in op.attributes:
        return None
    copy = op.clone()
    copy.attributes[_DONE] = ir.UnitAttr.get()
    ends = [list(region.blocks[0])[-1].operation for region in copy.regions]
    is_loop = driver.kind(op) == "while"
    for place, like in enumerate(regions.results(op)):
        if is_loop and rows.writes_to(copy, place):
            _write_in_place(copy, place, like.shape)
            continue
        for giver in [copy, ends[1]] if is_loop else ends:
            # A kernel in the loop may count on the alignment of what it reads.
            if like.is_open or (is_loop and like.ndim and not _is_made_by_a_kernel(giver.operands[place])):
                _hold(giver, place, like.shape)
    return regions.results(copy)


def _write_in_place(loop: Operation, place: int, shape: Shape) -> None:
    body = loop.regions[1].blocks[0]
    uses = [(use.owner, use.operand_number) for use in body.arguments[place].uses]
    with ir.InsertionPoint.at_block_begin(body):
        own = _held(Tensor.of(body.arguments[place]), shape, copy=False)
    for user, number in uses:
        user.operands[number] = own
    _hold(loop, place, shape)
    _hold(list(body)[-1].operation, place, shape, copy=False)
