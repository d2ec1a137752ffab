"""A GPU kernel as an IREE executable. Its workload is the number of workgroups.

Its arguments are an offset into the first input, the epilogue's numbers, the inputs, the results, and the open sizes
that its code turned out to use.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import builtin, func, gpu, iree_codegen, stream

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.lowering.algorithms import indices
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Int, Vec, ceil_div
from opkiln.lowering.kernels.epilogue import Epilogue, Writer
from opkiln.lowering.kernels.gpu import spelling
from opkiln.lowering.kernels.gpu.kernel import GpuKernel, Workgroup
from opkiln.lowering.kernels.gpu.memory import CudaPlace, Place, VulkanPlace
from opkiln.lowering.kernels.gpu.units import GpuUnit
from opkiln.signature import DType

# Along one axis, the most that Vulkan promises.
_MOST_WORKGROUPS = 65535


@dataclass(frozen=True)
class GpuExecutable:
    unit: GpuUnit
    kernel: GpuKernel
    epilogue: Epilogue
    inputs: tuple[DType, ...]
    # The open sizes that it takes, once it is defined.
    sizes: list[Size] = field(default_factory=list, compare=False)

    @property
    def _has_rows(self) -> bool:
        return not self.unit.is_cuda and sizes.allows(self.kernel.items > _MOST_WORKGROUPS)

    def define(self, name: str) -> None:
        with ir.InsertionPoint(stream.ExecutableOp(name, sym_visibility="private").body.blocks.append()):
            counting = stream.ExecutableExportOp(name, name).workgroup_count.blocks.append(ir.IndexType.get())
            with ir.InsertionPoint(counting):
                items = self.kernel.items
                total = items if isinstance(items, int) else code.larger(code.from_index(counting.arguments[0]), 1)
                rows = ceil_div(total, _MOST_WORKGROUPS) if self._has_rows else 1
                stream.ReturnOp(list(map(code.to_index, (ceil_div(total, rows), rows, 1))))
            with ir.InsertionPoint(builtin.ModuleOp().body), indices.in_32_bits():
                self._entry(name)
            stream.ExecutableEndOp()

    def _entry(self, name: str) -> None:
        function, numbers = func.FuncOp(name, ([], [])), self.epilogue.numbers
        # IREE then neither tiles nor vectorises the body.
        function.attributes["translation_info"] = iree_codegen.TranslationInfoAttr.get(
            iree_codegen.NoPipelineAttr.get(), None, [self.kernel.threads, 1, 1]
        )
        block = function.add_entry_block()

        def argument(type_: Any) -> Any:
            return block.add_argument(type_, ir.Location.current)

        def size(atom: Size) -> Int:
            self.sizes.append(atom)
            return Int(argument(code.word_type()))

        def place(dtype: DType, is_input: bool) -> Place:
            kind = CudaPlace if self.unit.is_cuda else VulkanPlace
            return kind.of_binding(argument(ir.Type.parse("!stream.binding")), dtype, is_input)

        with ir.InsertionPoint(block), indices.given_extents(size):
            offset = Int(argument(code.word_type()))
            values = [Vec.splat(argument(code.scalar_type(dtype)), dtype, 1) for dtype in numbers]
            inputs = [place(dtype, True) for dtype in self.inputs]
            results = [place(dtype, False) for dtype in self.epilogue.results]
            inputs[0] += offset
            own, number = len(inputs) - len(self.epilogue.tensors), self._number()
            # The remainder tells LLVM the range.
            thread = code.from_index(gpu.thread_id(gpu.Dimension.x)) % self.kernel.threads
            group = Workgroup(self.unit, number, thread, self.kernel.threads, block)
            emit = partial(self.kernel.emit, group, inputs[:own], Writer(self.epilogue, values, inputs[own:], results))
            is_exact = isinstance(self.kernel.items, int) and not self._has_rows
            code.branch(is_exact or code.less(number, self.kernel.items), emit)
            func.ReturnOp([])
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(list(block.arguments.types), []))
        spelling.respell(function, self.unit.is_cuda)

    def _number(self) -> Index:
        column, row = (code.from_index(stream.dispatch_workgroup_id(axis)) for axis in range(2))
        return row * code.from_index(stream.dispatch_workgroup_count(0)) + column if self._has_rows else column
