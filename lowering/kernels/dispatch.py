"""Generating the code of the kernels that were chosen, as IREE executables and dispatches.

Each kernel first takes in the elementwise ops after it, as its epilogue. Those that are left get kernels of their own.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from iree.compiler import ir
from iree.compiler.dialects import flow

from opkiln.dialects.stablehlo import hlo, mlir, program, tensor
from opkiln.dialects.stablehlo.mlir import Module, Operation, Value
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering import open_sizes
from opkiln.lowering.kernels import calls, code
from opkiln.lowering.kernels.epilogue import Epilogue
from opkiln.lowering.kernels.fusion import Fusion, Room, is_elementwise, reading
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.lowering.rewrites import driver


class Definable(Hashable, Protocol):
    """A kernel with its epilogue. Equal ones share their code."""

    def define(self, name: str) -> None: ...


class Launch(NamedTuple):
    node: str
    kernel: Kernel
    epilogue: Epilogue
    offset: Size  # Into the first input.
    numbers: list[Value]  # The epilogue's.
    inputs: list[Tensor]  # The kernel's operands, and then the epilogue's tensors.
    outputs: list[Tensor]

    def dispatch(self, name: str, workload: list[Value], arguments: list[Value]) -> Operation:
        sides = (self.inputs, self.outputs)
        dimensions = [[n for x in side for n in open_sizes.open_dimensions(x.shape)] for side in sides]
        entry = ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])])
        op: Operation = flow.DispatchOp([y.value.type for y in self.outputs], workload, entry, arguments, *dimensions)
        tensor.annotate(op, [y.shape for y in self.outputs])
        return op


class Dispatcher(ABC):
    def __init__(self, module: Module) -> None:
        # For each executable, the nodes that it runs for.
        self.nodes: dict[str, list[str]] = {}
        self._module = module
        self._names: dict[Definable, str] = {}

    @abstractmethod
    def _elementwise(self, x: Tensor, epilogue: Epilogue) -> Kernel:
        """A kernel that only passes `x` to its epilogue."""

    @abstractmethod
    def _room(self, operands: int) -> Room:
        """Beside a kernel's own operands."""

    @abstractmethod
    def _launch(self, launch: Launch) -> Operation:
        """The dispatch."""

    def run(self) -> None:
        # Last first, so that the sum of two branches joins the later one.
        for op in reversed(list(filter(calls.is_call, self._ops()))):
            self._replace_call(op)
        self._fuse_the_rest()
        for op in self._ops():
            if op.name == "flow.dispatch":
                _take_signs_off(op)

    def finish(self) -> None:  # noqa: B027
        """Once the other ops are as IREE will get them."""

    def _ops(self) -> list[Operation]:
        return list(driver.ops(driver.body(self._module), nested=True))

    def _replace_call(self, op: Operation) -> None:
        (kernel, offset), users = calls.read(op), driver.users(op.result)
        fusion = Fusion(op.result, users if kernel.fuses else [], op.block, self._room(len(op.operands)))
        is_kept = any(user not in fusion.ops for user in users)
        self._dispatch(op, kernel, driver.operands(op), offset, fusion, [op.result] * is_kept + fusion.outputs)
        op.erase()

    def _fuse_the_rest(self) -> None:
        # A kernel erases ops further on, so each is held by its result, and the erased are crossed out.
        waiting = {op.result: op for op in reversed(self._ops()) if is_elementwise(op)}
        while waiting:
            for value in self._start_elementwise(waiting.popitem()[1]):
                waiting.pop(value, None)

    def _start_elementwise(self, op: Operation) -> list[Value]:
        """Gives the values that it has done away with."""
        whole = [x for x in driver.operands(op) if (step := reading(x)) and step.kind == "each"]
        x = next((x for x in whole if x.dtype.kind != "b" and calls.is_worth_a_kernel(x)), None)
        if x is None:
            return []
        later = [user for user in driver.in_order(driver.users(x.value), op.block) if not user.is_before_in_block(op)]
        fusion = Fusion(
            x.value, [user for user in later if is_elementwise(user)], op.block, self._room(1), is_pass=True
        )
        if not fusion.outputs:
            return []
        return self._dispatch(op, self._elementwise(x, fusion.epilogue(fusion.outputs)), [x], 0, fusion, fusion.outputs)

    def _dispatch(
        self,
        op: Operation,
        kernel: Kernel,
        operands: list[Tensor],
        offset: Size,
        fusion: Fusion,
        values: Sequence[Value],
    ) -> list[Value]:
        """Put the kernel in the place of the fused ops. Gives the values that are gone."""
        with ir.InsertionPoint([op, *fusion.ops][-1]), op.location:
            inputs, epilogue = [*operands, *fusion.tensors], fusion.epilogue(values)
            outputs = [Tensor.of(value) for value in values]
            numbers = [code.scalar_constant(number, number.dtype) for number in fusion.numbers]
            dispatch = self._launch(Launch(program.name_of(op), kernel, epilogue, offset, numbers, inputs, outputs))
            for old, new in zip(outputs, dispatch.results, strict=True):
                old.value.replace_all_uses_with(new)
        gone, unsure = [], {value: value.owner.operation for value in fusion.absorbed}
        for value, fused in [*((op.result, op) for op in reversed(fusion.ops)), *unsure.items()]:
            if not driver.users(value):
                gone.append(value)
                fused.erase()
        return gone

    def _define(self, chosen: Definable, launch: Launch) -> str:
        if chosen not in self._names:
            self._names[chosen] = f"{launch.kernel.name}_{len(self._names)}"
            with ir.InsertionPoint.at_block_begin(self._module.body):
                chosen.define(self._names[chosen])
        self.nodes.setdefault(self._names[chosen], []).insert(0, launch.node)
        return self._names[chosen]


def _take_signs_off(op: Operation) -> None:
    """IREE does so for StableHLO's ops only. It then finds these casts to be nothing, and drops them."""

    def unsigned(values: Sequence[Value]) -> list[tuple[int, Tensor]]:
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
