"""Putting generated kernels into a module, as IREE executables and dispatches.

A rewrite asks for a kernel with `Launcher.call`, which leaves a stand-in op. Once all rewrites are done,
`Launcher.finish` fuses an epilogue into each, generates its code, and dispatches it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import flow

from opkiln.dialects import hlo, mlir, program
from opkiln.dialects.hlo import Tensor
from opkiln.lowering.kernels import code, executable
from opkiln.lowering.kernels.epilogue import Fusion
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.lowering.kernels.units import VectorUnit
from opkiln.lowering.rewrites import driver
from opkiln.signature import DType, Shape

_STAND_IN = "opkiln.kernel"


class Launcher:
    def __init__(self, module: Any, unit: VectorUnit) -> None:
        self.unit = unit
        # For each executable, the nodes that it runs for.
        self.nodes: dict[str, list[str]] = {}
        self._module = module
        self._kernels: list[tuple[Kernel, int]] = []
        self._executables: dict[Any, str] = {}

    def call(self, kernel: Kernel, operands: Sequence[Tensor], shape: Shape, dtype: DType, offset: int = 0) -> Tensor:
        """What `kernel` writes. It sees its first operand from `offset` on."""
        self._kernels.append((kernel, offset))
        attributes = {"call_target_name": ir.StringAttr.get(_STAND_IN), "index": mlir.integer(len(self._kernels) - 1)}
        return hlo.emit("custom_call", operands, shape, dtype, attributes)

    def finish(self) -> float:
        """Gives about how many cycles all the kernels take."""
        ops = [op.operation for op in driver.body(self._module).operations if op.name == "stablehlo.custom_call"]
        stand_ins = [op for op in ops if op.attributes["call_target_name"].value == _STAND_IN]
        calls = [self._kernels[op.attributes["index"].value] for op in stand_ins]
        if calls:
            executable.define_workers(self._module)
        # Last first, so that the sum of two branches joins the later one.
        for op, call in reversed(list(zip(stand_ins, calls, strict=True))):
            with op.location:
                self._dispatch(op, *call)
        for op in list(driver.body(self._module).operations):
            if op.operation.name == "flow.dispatch":
                _take_signs_off(op.operation)
        return sum(kernel.cycles for kernel, _ in calls)

    def _dispatch(self, op: Any, kernel: Kernel, offset: int) -> None:
        fusion = Fusion(op.result, kernel.fuses)
        with ir.InsertionPoint([op, *fusion.ops][-1]):
            inputs = [*driver.operands(op), *fusion.tensors]
            outputs = [Tensor.of(value) for value in fusion.outputs]
            numbers = [code.scalar_constant(number, number.dtype) for number in fusion.numbers]
            batch = [driver.batch_index()] if kernel.batch is None else []
            # Streaming only some lines of each pixel is slower than streaming none.
            is_lines = not kernel.fuses or all(
                fusion.epilogue.channels * y.dtype.itemsize % code.LINE == 0 for y in outputs
            )
            streams = is_lines and kernel.streams(_bytes(inputs[:1]), _bytes(outputs))
            key = (kernel, replace(fusion.epilogue, streams=streams), tuple(x.dtype for x in inputs))
            if key not in self._executables:
                self._executables[key] = f"{kernel.name}_{len(self._executables)}"
                with ir.InsertionPoint.at_block_begin(self._module.body):
                    executable.define(self._executables[key], self.unit, *key)
            name = self._executables[key]
            self.nodes.setdefault(name, []).insert(0, program.name_of(op))
            dispatch = flow.DispatchOp(
                [y.value.type for y in outputs],
                [executable.workers(), *batch],
                ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])]),
                [*batch, code.to_index(offset), *numbers, *(x.value for x in inputs)],
                batch * sum(None in x.shape for x in inputs),
                batch * sum(None in y.shape for y in outputs),
            )
            for old, new in zip(outputs, dispatch.results, strict=True):
                old.value.replace_all_uses_with(new)
        for fused in reversed([op, *fusion.ops]):
            fused.erase()
        for value in fusion.absorbed:
            if not driver.users(value):
                value.owner.operation.erase()


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(math.prod(size or 1 for size in x.shape) * x.dtype.itemsize for x in tensors)


def _take_signs_off(op: Any) -> None:
    """IREE does so for StableHLO's ops only. It then finds these casts to be nothing, and drops them."""

    def unsigned(values: Any) -> list[tuple[int, Tensor]]:
        tensors = [(i, Tensor.of(v)) for i, v in enumerate(values) if isinstance(v.type, ir.RankedTensorType)]
        return [(i, x) for i, x in tensors if x.dtype.kind == "u"]

    with ir.InsertionPoint(op), op.location:
        for i, x in unsigned(op.operands):
            op.operands[i] = hlo.bitcast(x, mlir.signed(x.dtype)).value
    with ir.InsertionPoint.after(op), op.location:
        for _, y in unsigned(op.results):
            y.value.set_type(mlir.tensor_type(y.shape, mlir.signed(y.dtype)))
            restored = hlo.bitcast(Tensor.of(y.value), y.dtype).value
            y.value.replace_all_uses_except(restored, restored.owner.operation)
