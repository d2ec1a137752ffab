"""Reading and writing one row of a tensor in a loop, at a cost that does not grow with the other rows.

Until IREE's own ops take their place, these are custom calls, so that no kernel or workaround takes them.
"""

from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, flow
from iree.compiler.dialects import tensor as tensor_dialect

from opkiln.dialects.stablehlo import hlo, indexing, mlir, tensor
from opkiln.dialects.stablehlo.mlir import Operation, Value
from opkiln.dialects.stablehlo.sizes import Shape
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering import open_sizes
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import operands, result, rewrite

READ, WRITE = "opkiln.read_row", "opkiln.write_row"
_INT32 = np.dtype(np.int32)


def _call(target: str, xs: list[Tensor], shape: Shape) -> Tensor:
    return hlo.emit("custom_call", xs, shape, xs[0].dtype, {"call_target_name": ir.StringAttr.get(target)})


def is_call(op: Any, target: str) -> bool:
    return driver.kind(op) == "custom_call" and op.attributes["call_target_name"].value == target


def read(x: Tensor, index: Tensor) -> Tensor:
    return _call(READ, [x, index], x.shape[1:])


def _is_plain(x: Tensor, index: Tensor) -> bool:
    return x.dtype.kind != "c" and index.dtype.kind == "i" and x.ndim > 0


def _is_in_a_loop(op: Operation) -> bool:
    return op.parent.name == "stablehlo.while"


@rewrite("gather", "dynamic_gather", "dynamic_slice")
def read_a_row(op: Operation) -> Tensor | None:
    if not _is_in_a_loop(op) or len(op.operands) < 2:
        return None
    (x, index, *_), y = operands(op), result(op)
    if driver.kind(op) == "dynamic_slice":
        is_row = y.shape == (1, *x.shape[1:])
    else:
        form = driver.gather_form(op)
        is_row = set(index.shape) == {1} and form is not None and form[0] == (0,) and (form[1] == 0 or index.ndim == 1)
    if not is_row or not _is_plain(x, index):
        return None
    while reshape := tensor.producer(index.value, "reshape"):
        index = operands(reshape)[0]
    return hlo.reshape(read(x, hlo.reshape(index, ())), y.shape)


def _updates_a_row(op: Operation) -> bool:
    if driver.kind(op) != "dynamic_update_slice" or len(op.operands) < 3:
        return False
    x, update, index, *_ = operands(op)
    return update.shape == (1, *x.shape[1:]) and _is_plain(x, index)


def writes_to(loop: Operation, place: int) -> list[Operation]:
    """The ops that lead from a variable to its next value, if all write rows and nothing else may keep a view of it."""
    body = loop.regions[1].blocks[0]
    value, end, found = body.arguments[place], body.operations[len(body.operations) - 1].operation, list[Operation]()
    while True:
        uses = [use for use in value.uses if not is_call(use.owner.operation, READ)]
        if len(uses) != 1 or (user := uses[0].owner.operation).block != body:
            return []
        if user == end:
            return found if uses[0].operand_number == place else []
        if uses[0].operand_number or not (_updates_a_row(user) or is_call(user, WRITE)):
            return []
        found.append(user)
        value = user.result


@rewrite("dynamic_update_slice")
def write_a_row(op: Operation) -> Tensor | None:
    if _is_in_a_loop(op) and any(op in writes_to(op.parent, place) for place in range(len(op.parent.results))):
        x, row, index, *_ = operands(op)
        return _call(WRITE, [x, row, index], x.shape)
    return None


@rewrite("dynamic_update_slice")
def update_by_selecting(op: Operation) -> Tensor | None:
    """For the others, if a size is open."""
    x, update, *starts = operands(op)
    return indexing.updated_at(x, update, starts) if x.is_open else None


def _corner(x: Tensor, index: Tensor) -> list[Value]:
    last = indexing.extent(x.shape[0] - 1, index.dtype if index.dtype.itemsize >= 4 else _INT32)
    clamped = hlo.clip(hlo.convert(index, last.dtype), 0, last)
    start = arith.index_cast(ir.IndexType.get(), tensor_dialect.extract(clamped.value, []))
    return [start, *[open_sizes.natural(0)] * (x.ndim - 1)]


@rewrite("custom_call")
def rows_in_flow(op: Operation) -> Tensor | None:
    if not is_call(op, READ) and not is_call(op, WRITE):
        return None
    x, *row, index = operands(op)
    y, signed, one = result(op), mlir.signed(x.dtype), (1, *x.shape[1:])
    whole, corner = hlo.bitcast(x, signed).value, _corner(x, index)
    dimensions, inner = map(open_sizes.open_dimensions, (x.shape, one))
    if row:
        made = flow.tensor_update(whole, dimensions, corner, hlo.bitcast(row[0], signed).value, inner)
    else:
        lengths = list(map(open_sizes.natural, one))
        part = flow.tensor_slice(mlir.tensor_type(one, signed), whole, dimensions, corner, lengths, inner)
        made = flow.tensor_reshape(mlir.tensor_type(y.shape, signed), tensor.adopt(part, one).value, inner, inner)
    return hlo.bitcast(tensor.adopt(made, y.shape), y.dtype)
