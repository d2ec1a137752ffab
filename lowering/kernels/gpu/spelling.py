"""Vectors are written with LLVM's ops. IREE refuses some of those for CUDA, and all of them for Vulkan."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import vector

from opkiln.dialects.stablehlo.mlir import Operation, create
from opkiln.lowering.kernels import code

_SPIRV_NAMES = {
    "llvm.bitcast": "arith.bitcast",
    "llvm.intr.fabs": "math.absf",
    "llvm.intr.floor": "math.floor",
    "llvm.intr.ceil": "math.ceil",
    "llvm.intr.sqrt": "math.sqrt",
    "llvm.intr.rint": "math.roundeven",
    "llvm.intr.round": "math.round",
}


def respell(function: Any, is_cuda: bool) -> None:
    found: list[Operation] = []

    def visit(op: Operation) -> Any:
        if op.name.startswith("llvm.intr." if is_cuda else "llvm."):
            found.append(op)
        return ir.WalkResult.ADVANCE

    function.operation.walk(visit)
    for op in found:
        with ir.InsertionPoint(op):
            op.result.replace_all_uses_with(_for_cuda(op) if is_cuda else _for_vulkan(op))
        op.erase()


def _for_cuda(op: Operation) -> Any:
    name = ir.StringAttr.get(op.name.replace(".intr", ""))
    return code.call_op("llvm.call_intrinsic", op.result.type, list(op.operands), intrin=name)


def _for_vulkan(op: Operation) -> Any:
    if op.name != "llvm.shufflevector":
        return create(_SPIRV_NAMES[op.name], op.result.type, *op.operands)
    (lanes,) = op.operands[0].type.shape
    places = [divmod(max(0, lane), lanes) for lane in op.attributes["mask"]]
    return vector.from_elements(op.result.type, [vector.extract(op.operands[i], [], [lane]) for i, lane in places])
