"""Dispatching kernels on a GPU."""

from iree.compiler import ir
from iree.compiler.dialects import arith

from opkiln.dialects.stablehlo import program, size_rules, sizes
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.sizes import Size, Symbolic, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import UnsupportedError
from opkiln.lowering import open_sizes
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.dispatch import Dispatcher, Launch
from opkiln.lowering.kernels.epilogue import Epilogue, Step
from opkiln.lowering.kernels.fusion import Room
from opkiln.lowering.kernels.gpu import alignment
from opkiln.lowering.kernels.gpu.copy import Copy, Elementwise
from opkiln.lowering.kernels.gpu.executable import GpuExecutable
from opkiln.lowering.kernels.gpu.kernel import GpuKernel
from opkiln.lowering.kernels.gpu.units import MOST_ELEMENTS, GpuUnit, common_lanes
from opkiln.lowering.kernels.views import Span
from opkiln.lowering.rewrites import driver, loop_nests


class GpuDispatcher(Dispatcher):
    def __init__(self, module: Module, unit: GpuUnit) -> None:
        super().__init__(module)
        self._unit = unit
        self._defined: dict[GpuExecutable, GpuExecutable] = {}
        self._open_counts: dict[Symbolic, None] = {}

    def finish(self) -> None:
        for op in self._ops():
            if op.name == "flow.dispatch":
                self._align(op)
        counts, main = list(self._open_counts), driver.function(self._module)
        for count in counts:
            is_covered = any(other != count and sizes.proves(other >= count) for other in counts)
            if not is_covered and isinstance(condition := count <= MOST_ELEMENTS, Symbolic):
                size_rules.append(
                    main,
                    condition,
                    (f"on a GPU, a tensor may have up to {MOST_ELEMENTS} elements, but one has ", count),
                )

    def _align(self, op: Operation) -> None:
        """A copy that takes one element at a time stands between a kernel and each tensor that may not be aligned."""
        for i, value in enumerate(op.operands):
            if isinstance(value.type, ir.RankedTensorType) and alignment.may_be_a_slice(value):
                with ir.InsertionPoint(op), op.location:
                    op.operands[i] = self._copy(op, Tensor.of(value)).result
        for value in filter(alignment.may_be_a_part, op.results):
            with ir.InsertionPoint.after(op), op.location:
                copy = self._copy(op, Tensor.of(value))
            value.replace_all_uses_except(copy.result, copy.operation)

    def _copy(self, beside: Operation, x: Tensor) -> Operation:
        count = product(x.shape)
        kernel, epilogue = Copy((Span(count, 1, 0, count),), 0, 1), Epilogue((Step("kernel", x.dtype),), (0,), 1)
        return self._launch(Launch(program.name_of(beside), kernel, epilogue, 0, [], [x], [x]))

    def _elementwise(self, x: Tensor, epilogue: Epilogue) -> Elementwise:
        pixels, channels = (1, product(x.shape)) if epilogue.is_flat else (product(x.shape[:-1]), x.shape[-1])
        widest = max(x.dtype, epilogue.widest, key=lambda dtype: dtype.itemsize)
        return Elementwise(pixels, (channels,), common_lanes(self._unit.lanes(widest), channels))

    def _room(self, operands: int) -> Room:
        # CUDA allows 16 bindings. Vulkan allows 32 words of constants, of which a tensor's offset may take two.
        tensors, number_bytes = (13, 96) if self._unit.is_cuda else (9, 40)
        return Room(max(2, tensors - operands), number_bytes)

    def _launch(self, launch: Launch) -> Operation:
        kernel, inputs = launch.kernel, launch.inputs
        assert isinstance(kernel, GpuKernel)
        for x in (*inputs, *launch.outputs):
            self._limit(launch.node, product(x.shape))
        chosen = GpuExecutable(self._unit, kernel, launch.epilogue, tuple(x.dtype for x in inputs))
        chosen = self._defined.setdefault(chosen, chosen)
        name, word = self._define(chosen, launch), ir.IntegerType.get_signless(32)
        with open_sizes.on_host(launch.offset, kernel.items, *chosen.sizes):
            offset, *given = (arith.trunci(word, code.raw(size)) for size in (launch.offset, *chosen.sizes))
        arguments = [offset, *launch.numbers, *(x.value for x in inputs), *given]
        op = launch.dispatch(name, [open_sizes.natural(kernel.items)], arguments)
        op.attributes[loop_nests.TERMS] = ir.StringAttr.get(sizes.text(kernel.terms))
        return op

    def _limit(self, node: str, count: Size) -> None:
        if isinstance(count, Symbolic):
            self._open_counts[count] = None
        elif count > MOST_ELEMENTS:
            rule = f"a GPU's kernels take tensors of up to {MOST_ELEMENTS} elements, got {count}"
            raise UnsupportedError(f"{node}: {rule}. Compile with kernels=False")
