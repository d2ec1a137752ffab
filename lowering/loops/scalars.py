"""Keeping a loop's counters, indices and condition on the host. IREE would run a kernel for each, and wait for it.

This comes last of all, since it turns each `stablehlo.while` into an `scf.while`, which can carry plain integers.
"""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, scf
from iree.compiler.dialects import tensor as tensor_dialect

from opkiln.dialects.stablehlo import attributes, mlir
from opkiln.dialects.stablehlo.mlir import Module, Operation, Value
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.rewrites import driver

_BITWISE = {"and": "andi", "or": "ori", "xor": "xori"}
_ARITHMETIC = {"add": "addi", "subtract": "subi", "multiply": "muli", "maximum": "maxsi", "minimum": "minsi"}
_PREDICATES = {"EQ": "eq", "NE": "ne", "LT": "slt", "LE": "sle", "GT": "sgt", "GE": "sge"}
_PASSING = ("reshape", "broadcast_in_dim", "util.optimization_barrier", "flow.tensor.clone")


def _is_scalar(value: Value) -> bool:
    """The host has no narrower integers than these."""
    type_ = value.type
    is_single = isinstance(type_, ir.RankedTensorType) and set(type_.shape) <= {1}
    return is_single and str(type_.element_type) in ("i1", "i32", "i64")


def is_carried_by_host(value: Value) -> bool:
    return _is_scalar(value) and not value.type.rank


def _is_flag(value: Value) -> bool:
    return str(value.type.element_type) == "i1"


class _Host:
    def __init__(self) -> None:
        self._known: dict[Value, Value] = {}

    def scalar(self, root: Value) -> Value:
        """The one element of a tensor. It is read from the device only if the host cannot work it out."""
        pending = [root]
        while pending:
            op = self._arithmetic(value := pending[-1])
            if missing := [x for x in op.operands if x not in self._known] if op else []:
                pending += missing
                continue
            if pending.pop() not in self._known:
                is_argument = isinstance(value.owner, ir.Block)
                with (
                    ir.InsertionPoint.at_block_begin(value.owner)
                    if is_argument
                    else ir.InsertionPoint.after(value.owner)
                ):
                    self._known[value] = self._computed(op) if op else self._read(value)
        return self._known[root]

    def _arithmetic(self, value: Value) -> Operation | None:
        if value in self._known or isinstance(value.owner, ir.Block) or len(value.owner.results) != 1:
            return None
        op: Operation = value.owner.operation
        if not len(op.operands) or not all(map(_is_scalar, op.operands)):
            return None
        on_any = (*_BITWISE, *_PASSING, "not", "select", "convert")
        is_known = driver.kind(op) in (on_any if _is_flag(op.operands[0]) else (*on_any, *_ARITHMETIC, "compare"))
        return op if is_known else None

    def _read(self, value: Value) -> Any:
        name = "" if isinstance(value.owner, ir.Block) else driver.kind(value.owner.operation)
        if name == "flow.tensor.splat":
            return value.owner.operands[0]
        if name == "constant" and (array := Tensor.of(value).array) is not None:
            return arith.constant(value.type.element_type, int(array.item()))
        return tensor_dialect.extract(value, [arith.constant(ir.IndexType.get(), 0)] * value.type.rank)

    def _computed(self, op: Operation) -> Any:
        name, type_, xs = driver.kind(op), op.result.type.element_type, [self._known[x] for x in op.operands]
        if name == "compare":
            direction = attributes.enum_case(op.attributes["comparison_direction"])
            return arith.cmpi(arith.CmpIPredicate[_PREDICATES[direction]], *xs)
        if name == "not":
            return arith.xori(xs[0], arith.constant(type_, 1 if type_.width == 1 else -1))
        if name in _PASSING or (name == "convert" and xs[0].type == type_):
            return xs[0]
        if name == "convert" and type_.width == 1:
            return arith.cmpi(arith.CmpIPredicate.ne, xs[0], arith.constant(xs[0].type, 0))
        if name == "convert":
            cast = "extui" if xs[0].type.width == 1 else "extsi" if xs[0].type.width < type_.width else "trunci"
            return mlir.create(f"arith.{cast}", type_, *xs)
        return mlir.create(f"arith.{(_BITWISE | _ARITHMETIC).get(name, name)}", type_, *xs)


def _as_tensor(scalar: Value, like: Value) -> Any:
    """IREE makes a splat again for each use, and forgets to schedule some of those that follow a loop."""
    return mlir.create("util.optimization_barrier", like.type, flow.tensor_splat(like.type, scalar, []))


def _convert(loop: Operation) -> None:
    """The same loop, in which each scalar is read by a `tensor.extract` and is then made a tensor again."""
    is_own = [is_carried_by_host(x) for x in loop.operands]

    def carried(values: Any) -> list[Value]:
        return [tensor_dialect.extract(x, []) if own else x for x, own in zip(values, is_own, strict=True)]

    def replace(old: Any, new: Any) -> None:
        for x, y, own in zip(old, new, is_own, strict=True):
            x.replace_all_uses_with(_as_tensor(y, x) if own else y)

    with ir.InsertionPoint(loop):
        initial = carried(loop.operands)
        types = [x.type for x in initial]
        made: Operation = scf.WhileOp(types, initial).operation
        replace(loop.results, made.results)
    for number, (source, target) in enumerate(zip(loop.regions, made.regions, strict=True)):
        old, new = source.blocks[0], target.blocks.append(*types)
        with ir.InsertionPoint(new):
            replace(old.arguments, new.arguments)
            *ops, end = old.operations
            for op in ops:
                new.append(op)
            if number:
                scf.YieldOp(carried(end.operands))
            else:
                scf.ConditionOp(tensor_dialect.extract(end.operands[0], []), list(new.arguments))
    loop.erase()


def keep_on_host(module: Module) -> None:
    loops = driver.loops(module)
    for loop in loops:
        with loop.location:
            _convert(loop)
    if not loops:
        return
    host, reads = _Host(), list(driver.ops(driver.body(module), nested=True))
    for op in reads:
        if op.name == "tensor.extract" and _is_scalar(op.operands[0]):
            op.result.replace_all_uses_with(host.scalar(op.operands[0]))
    driver.drop_dead_ops(module)
