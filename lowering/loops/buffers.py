"""Where the tensors that leave a loop's step or a branch are kept."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import flow

from opkiln.dialects.stablehlo import hlo, mlir, regions, tensor
from opkiln.dialects.stablehlo.mlir import Operation, Value
from opkiln.dialects.stablehlo.sizes import Shape, is_fixed, product
from opkiln.dialects.stablehlo.tensor import CONTROL_FLOW, Tensor, adopt
from opkiln.lowering import open_sizes
from opkiln.lowering.kernels.gpu import alignment
from opkiln.lowering.loops import rows, scalars
from opkiln.lowering.loops.hoisting import is_outside
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import rewrite

_DONE = "opkiln.done"
_Placing = Callable[[Value, Shape], Value]


def _as_it_is(value: Value, shape: Shape) -> Value:
    return value


def _at_offset_zero(value: Value, shape: Shape) -> Any:
    dimensions, corner = open_sizes.open_dimensions(shape), [open_sizes.natural(0)] * len(shape)
    return flow.tensor_update(flow.tensor_empty(value.type, dimensions), dimensions, corner, value, dimensions)


def _copied(value: Value, shape: Shape) -> Any:
    """IREE drops a plain copy. It cannot see through one that goes by way of a longer tensor."""
    count, dtype, start = product(shape), mlir.dtype_of(value.type), [open_sizes.natural(0)]
    own, flat, longer = map(open_sizes.open_dimensions, (shape, (count,), (count + 1,)))
    vector = flow.tensor_reshape(mlir.tensor_type((count,), dtype), value, own, flat)
    room = flow.tensor_update(
        flow.tensor_alloca(mlir.tensor_type((count + 1,), dtype), longer), longer, start, vector, flat
    )
    copy = flow.tensor_slice(vector.type, room, longer, start, [open_sizes.natural(count)], flat)
    for part, length in ((vector, count), (room, count + 1), (copy, count)):
        tensor.annotate(part.owner, [(length,)])
    return flow.tensor_reshape(value.type, copy, flat, own)


def _held(xs: Sequence[Tensor], shapes: Sequence[Shape], placings: Sequence[_Placing]) -> list[Value]:
    """IREE finishes these tensors, and afterwards knows nothing of where they came from."""
    held = []
    # Each is placed only after the barrier of the one before, or else they would share a buffer.
    for place, shape, x in zip(placings, shapes, xs, strict=True):
        placed = place(hlo.bitcast(x, mlir.signed(x.dtype)).value, shape)
        value = adopt(mlir.create("util.optimization_barrier", placed.type, placed), shape).value
        own = open_sizes.open_dimensions(shape)
        held.append(hlo.bitcast(adopt(flow.tensor_tie_shape(value, own), shape) if own else Tensor.of(value), x.dtype))
    return [x.value for x in held]


def _hold(giver: Operation, shapes: Sequence[Shape], placings: Mapping[int, _Placing]) -> None:
    """For the operands at these places."""
    if placings:
        with ir.InsertionPoint(giver):
            xs, own = [Tensor.of(giver.operands[k]) for k in placings], [shapes[k] for k in placings]
            for place, value in zip(placings, _held(xs, own, [*placings.values()]), strict=True):
                giver.operands[place] = value


def _may_be_a_slice(value: Value) -> bool:
    """A row counts, though it is not yet the slice that it will be."""
    while op := tensor.producer(value, "reshape") or tensor.producer(value, "bitcast_convert"):
        value = op.operands[0]
    return alignment.may_be_a_slice(value) or tensor.producer(value, "custom_call") is not None


@rewrite(*CONTROL_FLOW, several=True)
def carry_own_buffers(op: Operation) -> list[Tensor] | None:
    """Open tensors that leave a block share a buffer, and IREE takes their offsets for 0 if it cannot bound them.

    It also crashes on a loop unless it computes each size in the same way before and after a step. And it copies
    all of a loop's variable to write a row, unless it cannot see where that came from. And a loop's result may
    take the register of its first value while that is still needed, so each variable starts as a copy.
    """
    if _DONE in op.attributes:
        return None
    copy = op.clone()
    copy.attributes[_DONE] = ir.UnitAttr.get()
    ends = [list(region.blocks[0])[-1].operation for region in copy.regions]
    shapes, is_loop = [y.shape for y in regions.results(op)], driver.kind(op) == "while"
    written = [place for place in range(len(shapes)) if is_loop and rows.writes_to(copy, place)]
    for place in written:
        _hide_argument(copy.regions[1].blocks[0], place)
    for giver in [copy, ends[1]] if is_loop else ends:
        placings: dict[int, _Placing] = {}
        for place, shape in enumerate(shapes):
            value = giver.operands[place]
            if is_loop and is_outside(value, copy) and 0 not in shape and not scalars.is_carried_by_host(value):
                placings[place] = _copied
            elif place in written:
                placings[place] = _as_it_is
            elif not is_fixed(shape):
                placings[place] = _at_offset_zero
            # A GPU's kernels count on the alignment of a loop's variables.
            elif is_loop and product(shape) not in (0, 1) and _may_be_a_slice(value):
                placings[place] = _copied
        _hold(giver, shapes, placings)
    return regions.results(copy)


def _hide_argument(body: Any, place: int) -> None:
    x = Tensor.of(body.arguments[place])
    uses = [(use.owner, use.operand_number) for use in x.value.uses]
    with ir.InsertionPoint.at_block_begin(body):
        (own,) = _held([x], [x.shape], [_as_it_is])
    for user, number in uses:
        user.operands[number] = own
