"""Vectors are written with LLVM's ops. On GPUs, IREE wants some spelled as MLIR's, and for Vulkan all of them."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import vector

from opkiln.dialects.stablehlo.mlir import Operation, create

_MATH = {
    "llvm.intr.fabs": "math.absf",
    "llvm.intr.floor": "math.floor",
    "llvm.intr.ceil": "math.ceil",
    "llvm.intr.sqrt": "math.sqrt",
    "llvm.intr.rint": "math.roundeven",
    "llvm.intr.round": "math.round",
}
_NAMES = _MATH | {"llvm.bitcast": "arith.bitcast"}


def respell(function: Any, is_cuda: bool) -> None:
    found: list[Operation] = []

    def visit(op: Operation) -> Any:
        if op.name in _MATH or (op.name.startswith("llvm.") and not is_cuda):
            found.append(op)
        return ir.WalkResult.ADVANCE

    function.operation.walk(visit)
    for op in found:
        with ir.InsertionPoint(op):
            new = (
                _shuffled(op)
                if op.name == "llvm.shufflevector"
                else create(_NAMES[op.name], op.result.type, *op.operands)
            )
        op.result.replace_all_uses_with(new)
        op.erase()


def _shuffled(op: Operation) -> Any:
    (lanes,) = op.operands[0].type.shape
    places = [divmod(max(0, lane), lanes) for lane in op.attributes["mask"]]
    return vector.from_elements(op.result.type, [vector.extract(op.operands[i], [], [lane]) for i, lane in places])
