"""What one node computes, for all but conditionals and loops."""

from collections.abc import Callable, Sequence
from typing import Any

from opkiln.dialects.importer import graphdef, list_ops, stablehlo
from opkiln.dialects.importer.lists import Value
from opkiln.dialects.importer.nodes import CONSTANTS, FORWARDING, GROUP, PLACEHOLDERS, STATE, VARIABLES, Node
from opkiln.dialects.stablehlo import hlo, program
from opkiln.dialects.stablehlo.checks import Check
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Op
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.errors import UnsupportedError, blame, require

Observer = Callable[[str, Op, dict[str, Any], list[Tensor]], None]

# TensorFlow runs these for their checks alone, if they are control inputs.
ASSERTS = ("Assert", "CheckNumerics")
_STRUCTURE = {*PLACEHOLDERS, *CONSTANTS, *VARIABLES, *FORWARDING, GROUP, STATE, "NoOp", "Assert", stablehlo.CALL}
# Ops on a variable, and the same on its value.
_ON_VALUES = {"ResourceGather": "GatherV2", "ResourceGatherNd": "GatherNd", "VariableShape": "Shape"}


def is_supported(node: Node) -> bool:
    is_structure = node.branches or node.loop or node.op in _STRUCTURE
    return bool(is_structure) or node.op in list_ops.OPS or _ON_VALUES.get(node.op, node.op) in OPS


def tensors(values: Sequence[Value], reader: str) -> list[Tensor]:
    for x in values:
        if not isinstance(x, Tensor):
            raise UnsupportedError(f"{reader} must be a tensor, got {x}")
    return [x for x in values if isinstance(x, Tensor)]


def assertion(condition: Tensor, printed: Sequence[Node | None]) -> Check:
    require(condition.dtype.kind == "b", f"the condition must be a bool, got {condition}")
    constants = [x.attrs["value"].tensor for x in printed if x and x.op in CONSTANTS and "value" in x.attrs]
    text = b" ".join(words for tensor in constants for words in tensor.string_val).decode(errors="replace")
    return Check(condition, f"the condition is false{': ' * bool(text)}{text[:500]}")


def emit(node: Node, values: Sequence[Value], onednn: bool, observe: Observer | None) -> Sequence[Value]:
    if node.op in list_ops.OPS and not node.problem:
        return list_ops.emit(node, values)
    operands = tensors(values, f"an input of {node.op}")
    if node.op == stablehlo.CALL:
        return stablehlo.call(node, operands)
    if node.problem or (op := OPS.get(_ON_VALUES.get(node.op, node.op))) is None:
        raise UnsupportedError(node.problem or f"opkiln cannot compute {node.op}")
    arguments = {}
    for name, parameter in op.parameters.items():
        if not parameter.is_input and parameter.graph_name in node.attrs:
            with blame(name):
                arguments[name] = graphdef.attribute(node.attrs[parameter.graph_name])
    if node.op == "ResourceGather":
        operands = [*operands, hlo.constant(arguments.get("batch_dims", 0))]
    arguments |= op.name_inputs(operands)
    try:
        with program.named(node.name):
            results = program.flatten(op.emit(arguments, onednn))
    except MemoryError as error:
        raise UnsupportedError(f"its constant result does not fit in memory: {error}") from None
    if observe:
        observe(node.name, op, arguments, results)
    return results
