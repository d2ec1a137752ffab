"""A kernel as an IREE executable.

Its workload is the number of workers and any open batch. Its arguments are that batch, an offset into the first
operand, the epilogue's numbers, the operands, the epilogue's tensors, and the results.
"""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, builtin, func, iree_codegen, stream

from opkiln.dialects import mlir
from opkiln.lowering import entry_points
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Pointer
from opkiln.lowering.kernels.epilogue import Epilogue, Output
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.lowering.kernels.units import VectorUnit
from opkiln.signature import DType

_WORKERS = "workers"
# Each worker gets a workgroup for each round. More rounds even out a busy core, and fewer make better use of the
# caches. From eight on, IREE hands workgroups out eight at a time, which balances badly.
_ROUNDS, _ROUND_CYCLES = (1, 2, 4), 4_000_000


def define_workers(module: Any) -> None:
    """A global that holds how many workers the device has, so that one module suits any machine."""
    index, text = ir.IndexType.get(), ir.StringAttr.get
    with entry_points.on_load(module):
        count = entry_points.ask_device("hal.dispatch", "concurrency", ir.IntegerAttr.get(index, 1))
        mlir.create("util.global.store", None, count, **{"global": ir.FlatSymbolRefAttr.get(_WORKERS)})
    with ir.InsertionPoint.at_block_begin(module.body):
        mlir.create(
            "util.global", None, sym_name=text(_WORKERS), sym_visibility=text("private"), type=ir.TypeAttr.get(index)
        )


def workers() -> Any:
    return mlir.create("util.global.load", ir.IndexType.get(), **{"global": ir.FlatSymbolRefAttr.get(_WORKERS)})


def define(name: str, unit: VectorUnit, kernel: Kernel, epilogue: Epilogue, inputs: Sequence[DType]) -> None:
    workload = [ir.IndexType.get()] * (1 + (kernel.batch is None))
    with ir.InsertionPoint(stream.ExecutableOp(name, sym_visibility="private").body.blocks.append()):
        counting = stream.ExecutableExportOp(name, name).workgroup_count.blocks.append(*workload)
        with ir.InsertionPoint(counting):
            count, *batch = map(code.from_index, counting.arguments)
            rounds = max(n for n in _ROUNDS if n == 1 or n * _ROUND_CYCLES < kernel.cycles)
            items = kernel.items(batch[0] if kernel.batch is None else kernel.batch)
            stream.ReturnOp([code.to_index(n) for n in (code.smaller(items, count * rounds), 1, 1)])
        with ir.InsertionPoint(builtin.ModuleOp().body):
            _function(name, unit, kernel, epilogue, inputs)
        stream.ExecutableEndOp()


def _function(name: str, unit: VectorUnit, kernel: Kernel, epilogue: Epilogue, inputs: Sequence[DType]) -> None:
    index = ir.IndexType.get()
    numbers = [code.scalar_type(step.dtype) for step in epilogue.steps if step.kind == "number"]
    buffers = [*inputs, *(epilogue.steps[i].dtype for i in epilogue.outputs)]
    types = [index] * (1 + (kernel.batch is None)) + numbers + [ir.Type.parse("!stream.binding")] * len(buffers)
    function = func.FuncOp(name, (types, []))
    # IREE then neither tiles nor vectorises the body, and only lowers it to LLVM.
    function.attributes["translation_info"] = iree_codegen.TranslationInfoAttr.get(iree_codegen.NoPipelineAttr.get())
    with ir.InsertionPoint(function.add_entry_block()):
        arguments = iter(function.arguments)
        batch = code.from_index(next(arguments)) if kernel.batch is None else kernel.batch
        offset, scalars = code.from_index(next(arguments)), [next(arguments) for _ in numbers]
        start = ir.MemRefType.get([1], ir.IntegerType.get_signless(8))
        pointers = [
            Pointer.into(stream.binding_subspan(start, binding, arith.constant(index, 0), []), dtype, unit.masks)
            for binding, dtype in zip(arguments, buffers, strict=True)
        ]
        pointers[0] += offset
        own = len(inputs) - sum(step.kind in ("all", "channel", "each") for step in epilogue.steps)
        output = Output(epilogue, scalars, pointers[own : len(inputs)], pointers[len(inputs) :])
        group, groups = map(code.from_index, (stream.dispatch_workgroup_id(0), stream.dispatch_workgroup_count(0)))
        items = kernel.items(batch)
        kernel.emit(group * items // groups, (group + 1) * items // groups, batch, pointers[:own], output)
        if epilogue.streams:
            code.fence()
        func.ReturnOp([])
