"""A chosen kernel in the IR: a custom call that holds it, until the last pass generates its code."""

import math
import pickle
from collections.abc import Sequence

import numpy as np
from iree.compiler import ir

from opkiln.dialects.stablehlo import hlo, mlir, sizes, tensor
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Shape, Size
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.kernels import costs
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.signature import DType

_TARGET = "opkiln.kernel"


def call(kernel: Kernel, operands: Sequence[Tensor], shape: Shape, dtype: DType, offset: Size = 0) -> Tensor:
    """What `kernel` writes. It sees its first operand from `offset` on."""
    # No model can bring such a call, since the importer refuses custom calls. So the pickle is always our own.
    plan = mlir.dense(np.frombuffer(pickle.dumps((kernel, offset)), np.uint8))
    words = {"call_target_name": _TARGET, "kernel": kernel.name}
    attributes = {name: ir.StringAttr.get(text) for name, text in words.items()} | {"plan": plan}
    return hlo.emit("custom_call", operands, shape, dtype, attributes)


def is_call(op: Operation) -> bool:
    return op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == _TARGET


def is_result(x: Tensor) -> bool:
    return (op := tensor.producer(x.value, "custom_call")) is not None and is_call(op)


def read(op: Operation) -> tuple[Kernel, Size]:
    """The kernel and the offset."""
    plan: tuple[Kernel, Size] = pickle.loads(np.asarray(memoryview(op.attributes["plan"])).tobytes())
    return plan


def is_worth_a_kernel(x: Tensor) -> bool:
    if sizes.is_fixed(x.shape):
        return math.prod(x.shape) >= costs.LEAST_ELEMENTS
    return 0 not in x.shape and _depends_on_data(x)


def _depends_on_data(x: Tensor) -> bool:
    """Or else it is a table that is made from sizes, which is short."""
    pending, seen = [x.value], set()
    while pending:
        if isinstance(op := pending.pop().owner, ir.Block) or op.name == "flow.dispatch" or is_call(op):
            return True
        if tensor.VALUES not in op.attributes and op.operation not in seen:
            seen.add(op.operation)
            pending += reversed(op.operands)
    return False
