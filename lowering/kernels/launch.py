"""Putting generated kernels into a module, as IREE executables and dispatches.

A rewrite asks for a kernel with `Launcher.call`, which leaves a placeholder op. Once all rewrites are done,
`Launcher.finish` fuses an epilogue into each, generates its code, and dispatches it. The elementwise ops that are
left then get kernels of their own.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import flow

from opkiln.dialects.stablehlo import hlo, mlir, program
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.sizes import Shape, product
from opkiln.dialects.stablehlo.tensor import Tensor, producer
from opkiln.lowering.kernels import code, executable
from opkiln.lowering.kernels.cpu.concatenate import Concatenate
from opkiln.lowering.kernels.cpu.units import FLOAT32, VectorUnit
from opkiln.lowering.kernels.executable import Executable
from opkiln.lowering.kernels.fusion import Fusion, is_elementwise, reading
from opkiln.lowering.kernels.kernel import USUAL_BATCH, Kernel
from opkiln.lowering.rewrites import driver
from opkiln.signature import DType

_PLACEHOLDER = "opkiln.kernel"
# On less, IREE's own code is as good, and it merges more kinds of op.
_LEAST_ELEMENTS = 1024


def is_worth_a_kernel(x: Tensor) -> bool:
    elements = math.prod(USUAL_BATCH if size is None else size for size in x.shape)
    return elements >= _LEAST_ELEMENTS and None not in x.shape[1:] and x.shape[-1] is not None


def outer_sizes(x: Tensor, axis: int) -> tuple[int | None, int]:
    """The axes before `axis`, as a kernel's batch and a count for each of its images."""
    return None if None in x.shape else 1, product(x.shape[:axis])


class Launcher:
    def __init__(self, module: Module, unit: VectorUnit) -> None:
        self.unit = unit
        # For each executable, the nodes that it runs for.
        self.nodes: dict[str, list[str]] = {}
        self._module = module
        self._kernels: list[tuple[Kernel, int]] = []
        self._dispatched: list[Kernel] = []
        self._executables: dict[Executable, str] = {}

    def call(self, kernel: Kernel, operands: Sequence[Tensor], shape: Shape, dtype: DType, offset: int = 0) -> Tensor:
        """What `kernel` writes. It sees its first operand from `offset` on."""
        self._kernels.append((kernel, offset))
        attributes = {
            "call_target_name": ir.StringAttr.get(_PLACEHOLDER),
            "index": mlir.integer(len(self._kernels) - 1),
        }
        return hlo.emit("custom_call", operands, shape, dtype, attributes)

    @staticmethod
    def made(x: Tensor) -> bool:
        op = producer(x.value, "custom_call")
        return op is not None and op.attributes["call_target_name"].value == _PLACEHOLDER

    def finish(self) -> list[Kernel]:
        """Gives the kernel of each dispatch."""
        ops = [op.operation for op in driver.body(self._module).operations if op.name == "stablehlo.custom_call"]
        # Last first, so that the sum of two branches joins the later one.
        for op in reversed([op for op in ops if op.attributes["call_target_name"].value == _PLACEHOLDER]):
            self._replace_placeholder(op)
        self._fuse_the_rest()
        for op in list(driver.body(self._module).operations):
            if op.operation.name == "flow.dispatch":
                _take_signs_off(op.operation)
        if self.nodes:
            executable.define_globals(self._module)
        return self._dispatched

    def _replace_placeholder(self, op: Operation) -> None:
        (kernel, offset), users = self._kernels[op.attributes["index"].value], driver.users(op.result)
        fusion = Fusion(op.result, users if kernel.fuses else [])
        is_kept = any(user not in fusion.ops for user in users)
        self._dispatch(op, kernel, driver.operands(op), offset, fusion, [op.result] * is_kept + fusion.outputs)
        op.erase()

    def _fuse_the_rest(self) -> None:
        # A pass erases ops further on, so each is held by its result, and the erased are crossed out.
        ops = [op.operation for op in driver.body(self._module).operations]
        waiting = {op.result: op for op in reversed(ops) if is_elementwise(op)}
        while waiting:
            for value in self._start_pass(waiting.popitem()[1]):
                waiting.pop(value, None)

    def _start_pass(self, op: Operation) -> list[Any]:
        """Gives the values that it has done away with."""
        whole = [x for x in driver.operands(op) if (step := reading(x)) and step.kind == "each"]
        x = next((x for x in whole if x.dtype.kind != "b" and is_worth_a_kernel(x)), None)
        if x is None:
            return []
        later = [user for user in driver.in_order(driver.users(x.value)) if not user.is_before_in_block(op)]
        fusion = Fusion(x.value, [user for user in later if is_elementwise(user)], is_pass=True)
        if not fusion.outputs:
            return []
        kernel = Concatenate(self.unit.lanes(FLOAT32), *outer_sizes(x, x.ndim - 1), (x.size(-1),))
        return self._dispatch(op, kernel, [x], 0, fusion, fusion.outputs)

    def _dispatch(
        self, op: Operation, kernel: Kernel, operands: list[Tensor], offset: int, fusion: Fusion, values: Sequence[Any]
    ) -> list[Any]:
        """Put the kernel in the place of the fused ops. Gives the values that are gone."""
        self._dispatched.append(kernel)
        with ir.InsertionPoint([op, *fusion.ops][-1]), op.location:
            inputs, epilogue = [*operands, *fusion.tensors], fusion.epilogue(values)
            outputs = [Tensor.of(value) for value in values]
            numbers = [code.scalar_constant(number, number.dtype) for number in fusion.numbers]
            batch = []
            # Streaming only some lines of each pixel is slower than streaming none.
            is_lines = not kernel.fuses or all(epilogue.channels * y.dtype.itemsize % code.LINE == 0 for y in outputs)
            nontemporal = kernel.nontemporal(_bytes(inputs[:1]), _bytes(outputs)) if is_lines else 0
            key = Executable(
                self.unit, kernel, replace(epilogue, nontemporal=nontemporal), tuple(x.dtype for x in inputs)
            )
            if key not in self._executables:
                self._executables[key] = f"{kernel.name}_{len(self._executables)}"
                with ir.InsertionPoint.at_block_begin(self._module.body):
                    key.define(self._executables[key])
            name = self._executables[key]
            self.nodes.setdefault(name, []).insert(0, program.name_of(op))
            pool = executable.load(executable.POOL) if executable.is_shared(kernel) else code.raw(0)
            words = [*(code.from_index(size).value for size in batch), code.raw(offset), pool]
            dispatch = flow.DispatchOp(
                [y.value.type for y in outputs],
                [executable.load(executable.WORKERS), *batch],
                ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])]),
                [*words, *numbers, *(x.value for x in inputs)],
                batch * sum(None in x.shape for x in inputs),
                batch * sum(None in y.shape for y in outputs),
            )
            for old, new in zip(outputs, dispatch.results, strict=True):
                old.value.replace_all_uses_with(new)
        gone, unsure = [], {value: value.owner.operation for value in fusion.absorbed}
        for value, fused in [*((op.result, op) for op in reversed(fusion.ops)), *unsure.items()]:
            if not driver.users(value):
                gone.append(value)
                fused.erase()
        return gone


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(product(x.shape) * x.dtype.itemsize for x in tensors)


def _take_signs_off(op: Operation) -> None:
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
