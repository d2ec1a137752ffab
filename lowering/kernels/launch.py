"""Putting generated kernels into a module, as IREE executables and dispatches.

A rewrite asks for a kernel with `Launcher.call`, which leaves a stand-in op. Once all rewrites are done,
`Launcher.finish` fuses an epilogue into each, generates its code, and dispatches it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, builtin, flow, func, iree_codegen, stream, tensor

from opkiln.dialects import hlo, mlir, program
from opkiln.dialects.hlo import Tensor
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Pointer
from opkiln.lowering.kernels.epilogue import Epilogue, Fusion, Output
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.lowering.kernels.units import VectorUnit
from opkiln.lowering.rewrites import driver
from opkiln.signature import DType, Shape

_STAND_IN = "opkiln.kernel"
_WORKERS = "workers"
# IREE hands out workgroups eight at a time once there are eight for each worker, which balances badly.
_MOST_ROUNDS = 7
_ROUND_CYCLES = 4_000_000
# A kernel that touches more than this would only flush the shared cache with its results.
_STREAMED_BYTES = int(__import__("os").environ.get("NT", 24)) << 20


class Launcher:
    def __init__(self, module: Any, unit: VectorUnit) -> None:
        self.unit = unit
        # For each executable, the nodes that it runs for.
        self.nodes: dict[str, list[str]] = {}
        self._module = module
        self._kernels: list[tuple[Kernel, int]] = []
        self._executables: dict[Any, str] = {}

    def call(self, kernel: Kernel, operands: Sequence[Tensor], shape: Shape, dtype: DType, offset: int = 0) -> Tensor:
        """What `kernel` writes. It sees its first operand from `offset` on, and an open batch is that one's."""
        self._kernels.append((kernel, offset))
        attributes = {"call_target_name": ir.StringAttr.get(_STAND_IN), "index": mlir.integer(len(self._kernels) - 1)}
        return hlo.emit("custom_call", operands, shape, dtype, attributes)

    def finish(self) -> float:
        """Gives about how many cycles all the kernels take."""
        ops = [op.operation for op in driver.body(self._module).operations if op.name == "stablehlo.custom_call"]
        stand_ins = [op for op in ops if op.attributes["call_target_name"].value == _STAND_IN]
        calls = [self._kernels[op.attributes["index"].value] for op in stand_ins]
        if calls:
            self._define_workers()
        # Last first, so that the sum of two branches joins the later one.
        for op, call in reversed(list(zip(stand_ins, calls, strict=True))):
            with op.location:
                self._dispatch(op, *call)
        for op in list(driver.body(self._module).operations):
            if op.operation.name in ("flow.dispatch", "tensor.dim"):
                _take_signs_off(op.operation)
        return sum(kernel.cycles for kernel, _ in calls)

    def _dispatch(self, op: Any, kernel: Kernel, offset: int) -> None:
        fusion = Fusion(op.result, kernel.fuses)
        with ir.InsertionPoint([op, *fusion.ops][-1]):
            inputs = [*driver.operands(op), *fusion.tensors]
            outputs = [Tensor.of(value) for value in fusion.outputs]
            numbers = [code.scalar_constant(number, number.dtype) for number in fusion.numbers]
            index = ir.IndexType.get()
            batch = []
            if kernel.batch is None:
                batch = [tensor.dim(inputs[0].value, arith.constant(index, inputs[0].shape.index(None)))]
            workers = code.create("util.global.load", index, **{"global": ir.FlatSymbolRefAttr.get(_WORKERS)})
            streams = _bytes(outputs) > _STREAMED_BYTES / 4 and _bytes([*inputs, *outputs]) > _STREAMED_BYTES
            key = (kernel, replace(fusion.epilogue, streams=streams), tuple(x.dtype for x in inputs))
            if key not in self._executables:
                self._executables[key] = f"{kernel.name}_{len(self._executables)}"
                with ir.InsertionPoint.at_block_begin(self._module.body):
                    _executable(self._executables[key], self.unit, *key)
            name = self._executables[key]
            self.nodes.setdefault(name, []).insert(0, program.name_of(op))
            dispatch = flow.DispatchOp(
                [y.value.type for y in outputs],
                [workers, *batch],
                ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])]),
                [*batch, arith.constant(index, offset), *numbers, *(x.value for x in inputs)],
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

    def _define_workers(self) -> None:
        """A global that holds how many workers the device has, so that one module suits any machine."""
        index, symbol = ir.IndexType.get(), ir.StringAttr.get
        with ir.InsertionPoint.at_block_begin(self._module.body):
            attributes = {
                "sym_name": symbol(_WORKERS),
                "sym_visibility": symbol("private"),
                "type": ir.TypeAttr.get(index),
            }
            ir.Operation.create("util.global", attributes=attributes)
            signature = {"function_type": ir.TypeAttr.get(ir.FunctionType.get([], []))}
            initializer = ir.Operation.create("util.initializer", attributes=signature, regions=1)
        with ir.InsertionPoint(initializer.regions[0].blocks.append()):
            device = code.create("hal.devices.get", ir.Type.parse("!hal.device"), arith.constant(index, 0))
            query = ir.Operation.create(
                "hal.device.query",
                [ir.IntegerType.get_signless(1), index],
                [device],
                {
                    "category": symbol("hal.dispatch"),
                    "key": symbol("concurrency"),
                    "default_value": ir.IntegerAttr.get(index, 1),
                },
            )
            code.create("util.global.store", None, query.results[1], **{"global": ir.FlatSymbolRefAttr.get(_WORKERS)})
            code.create("util.return", None)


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


def _executable(name: str, unit: VectorUnit, kernel: Kernel, epilogue: Epilogue, input_dtypes: Sequence[DType]) -> None:
    index, is_open = ir.IndexType.get(), kernel.batch is None
    with ir.InsertionPoint(stream.ExecutableOp(name, sym_visibility="private").body.blocks.append()):
        counting = stream.ExecutableExportOp(name, name).workgroup_count.blocks.append(*[index] * (1 + is_open))
        with ir.InsertionPoint(counting):
            workers, *batch = map(code.from_index, counting.arguments)
            rounds = max(
                1, min(_MOST_ROUNDS, int(kernel.cycles / float(__import__("os").environ.get("RC", _ROUND_CYCLES))))
            )
            items = kernel.items(batch[0] if kernel.batch is None else kernel.batch)
            stream.ReturnOp([code.to_index(n) for n in (code.smaller(items, workers * rounds), 1, 1)])
        with ir.InsertionPoint(builtin.ModuleOp().body):
            _function(name, unit, kernel, epilogue, input_dtypes)
        stream.ExecutableEndOp()


def _function(name: str, unit: VectorUnit, kernel: Kernel, epilogue: Epilogue, input_dtypes: Sequence[DType]) -> None:
    index = ir.IndexType.get()
    numbers = [code.scalar_type(step.dtype) for step in epilogue.steps if step.kind == "number"]
    buffers = [*input_dtypes, *(epilogue.steps[i].dtype for i in epilogue.outputs)]
    types = [index] * (1 + (kernel.batch is None)) + numbers + [ir.Type.parse("!stream.binding")] * len(buffers)
    function = func.FuncOp(name, (types, []))
    # IREE then neither tiles nor vectorises the body, and only lowers it to LLVM.
    function.attributes["translation_info"] = iree_codegen.TranslationInfoAttr.get(iree_codegen.NoPipelineAttr.get())
    with ir.InsertionPoint(function.add_entry_block()):
        arguments = iter(function.arguments)
        batch = code.from_index(next(arguments)) if kernel.batch is None else kernel.batch
        offset = code.from_index(next(arguments))
        scalars = [next(arguments) for _ in numbers]
        start = ir.MemRefType.get([1], ir.IntegerType.get_signless(8))
        pointers = [
            Pointer.into(stream.binding_subspan(start, binding, arith.constant(index, 0), []), dtype, unit.masks)
            for binding, dtype in zip(arguments, buffers, strict=True)
        ]
        pointers[0] += offset
        own = len(input_dtypes) - sum(step.kind in ("all", "channel", "each") for step in epilogue.steps)
        output = Output(epilogue, scalars, pointers[own : len(input_dtypes)], pointers[len(input_dtypes) :])
        group, groups = (
            code.from_index(stream.dispatch_workgroup_id(0)),
            code.from_index(stream.dispatch_workgroup_count(0)),
        )
        items = kernel.items(batch)
        kernel.emit(group * items // groups, (group + 1) * items // groups, batch, pointers[:own], output)
        if epilogue.streams:
            code.fence()
        func.ReturnOp([])
