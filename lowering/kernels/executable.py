"""A kernel as an IREE executable.

Its workload is the number of workers and any open batch. Its arguments are any open batch, an offset into the first
operand, the address of a thread pool or 0, the epilogue's numbers, the operands, its tensors, and the results.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, builtin, func, iree_codegen, stream

from opkiln.dialects.stablehlo import mlir
from opkiln.dialects.stablehlo.mlir import Module
from opkiln.lowering import entry_points
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Int, Pointer, Vec
from opkiln.lowering.kernels.cpu.units import VectorUnit
from opkiln.lowering.kernels.epilogue import Epilogue, Output
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.signature import DType

WORKERS, POOL = "workers", "team"
# Each of IREE's workers gets a workgroup for each round. More rounds even out a busy core, and fewer make better use
# of the caches. From eight on, IREE hands workgroups out eight at a time, which balances badly.
_ROUNDS, _ROUND_CYCLES = (1, 2, 4), 4_000_000
# The least work that is worth handing to another thread of a pool.
_SHARE_CYCLES = 8_000


class Job(NamedTuple):
    """What a kernel asks of a thread pool. Saved modules hold this layout, so it can never change."""

    fork: Index  # The pool's first word: the function that takes the job.
    pool: Index
    body: Index  # A function of the arguments, a thread's scratch, and a range of items.
    arguments: Index
    scratch: Index  # The calling thread's.
    items: Index
    threads: Index  # How many the items are worth.
    grain: Index  # A range is best a multiple of this many items.


def define_globals(module: Module) -> None:
    """How many workers the device has, so that one module suits any machine, and the pool that `join_team` names."""
    index, text = ir.IndexType.get(), ir.StringAttr.get
    with entry_points.on_load(module):
        entry_points.store(
            WORKERS, entry_points.ask_device("hal.dispatch", "concurrency", ir.IntegerAttr.get(index, 1))
        )
    with ir.InsertionPoint.at_block_begin(module.body):
        private = {"sym_name": text(WORKERS), "sym_visibility": text("private")}
        mlir.create("util.global", None, type=ir.TypeAttr.get(index), **private)
    entry_points.define_variable(module, POOL)
    with ir.InsertionPoint(module.body):
        join = func.FuncOp("join_team", ([code.word_type()], []))
    with ir.InsertionPoint(join.add_entry_block()):
        entry_points.store(POOL, join.arguments[0])
        func.ReturnOp([])


def load(name: str) -> Any:
    type_ = ir.IndexType.get() if name == WORKERS else code.word_type()
    return entry_points.load(name, type_)


def is_shared(kernel: Kernel) -> bool:
    """Whether a thread pool could make it faster."""
    return kernel.batch is None or kernel.cycles >= 2 * _SHARE_CYCLES


@dataclass(frozen=True)
class Executable:
    unit: VectorUnit
    kernel: Kernel
    epilogue: Epilogue
    inputs: tuple[DType, ...]

    def define(self, name: str) -> None:
        kernel = self.kernel
        workload = [ir.IndexType.get()] * (1 + (kernel.batch is None))
        with ir.InsertionPoint(stream.ExecutableOp(name, sym_visibility="private").body.blocks.append()):
            counting = stream.ExecutableExportOp(name, name).workgroup_count.blocks.append(*workload)
            with ir.InsertionPoint(counting):
                workers, *batch = map(code.from_index, counting.arguments)
                rounds = max(n for n in _ROUNDS if n == 1 or n * _ROUND_CYCLES < kernel.cycles)
                groups = code.choose(code.less(1, workers), workers * rounds, 1)
                items = kernel.items(batch[0] if kernel.batch is None else kernel.batch)
                stream.ReturnOp([code.to_index(n) for n in (code.smaller(items, groups), 1, 1)])
            with ir.InsertionPoint(builtin.ModuleOp().body):
                self._entry(name)
            stream.ExecutableEndOp()

    @property
    def _numbers(self) -> list[DType]:
        """The dtypes of the arguments that come before the buffers."""
        epilogue = [step.dtype for step in self.epilogue.steps if step.kind == "number"]
        return [code.INT64] * (2 + (self.kernel.batch is None)) + epilogue

    @property
    def _buffers(self) -> list[DType]:
        return [*self.inputs, *(self.epilogue.steps[i].dtype for i in self.epilogue.outputs)]

    def _entry(self, name: str) -> None:
        """What IREE calls. It writes its arguments down, a word for each, where other threads can read them too."""
        kernel, numbers = self.kernel, self._numbers
        types = [*map(code.scalar_type, numbers), *[ir.Type.parse("!stream.binding")] * len(self._buffers)]
        function = func.FuncOp(name, (types, []))
        # IREE then neither tiles nor vectorises the body, and only lowers it to LLVM.
        pipeline = iree_codegen.NoPipelineAttr.get()
        function.attributes["translation_info"] = iree_codegen.TranslationInfoAttr.get(pipeline)
        with ir.InsertionPoint(function.add_entry_block()):
            given, scratch = list(function.arguments), code.Scratch(0, self.unit.masks)
            body = code.Function.define(f"{name}_items", 4, partial(self._body, scratch))
            own = _workgroup_memory(scratch.used + 8 * (len(given) + len(Job._fields)))
            arguments = own + scratch.used
            for i, value in enumerate(given):
                word = Vec.splat(value, numbers[i], 1) if i < len(numbers) else _start_of(value)
                Pointer.at(arguments + 8 * i, word.dtype).store(word)

            items = kernel.items(Int(given[0]) if kernel.batch is None else kernel.batch)
            group, groups = map(code.from_index, (stream.dispatch_workgroup_id(0), stream.dispatch_workgroup_count(0)))
            pool = Int(given[1 + (kernel.batch is None)])

            def together() -> None:
                fork, least = Pointer.at(pool).load_index(), self._least_items
                threads, grain = items // least, code.round_up(least, kernel.grain)
                job = Job(fork, pool, body.address, arguments, own, items, threads, grain)
                place = Pointer.at(arguments) + len(given)
                for i, word in enumerate(job):
                    (place + i).store_index(word)
                code.call_closure(place)

            alone = partial(body, arguments, own, group * items // groups, (group + 1) * items // groups)
            code.branch(is_shared(kernel) and code.less(0, pool), together, alone)
            func.ReturnOp([])

    @property
    def _least_items(self) -> int:
        """That are worth a thread."""
        items = self.kernel.items(self.kernel.planned_batch)
        assert isinstance(items, int)
        return math.ceil(items * _SHARE_CYCLES / self.kernel.cycles)

    def _body(self, scratch: code.Scratch, arguments: Index, memory: Index, start: Index, stop: Index) -> None:
        """What each thread calls, with `memory` of its own for scratch."""
        kernel, words, scratch.address = self.kernel, Pointer.at(arguments), memory
        first, last = 2 + (kernel.batch is None), len(self._numbers)
        numbers = [Pointer.at(arguments + 8 * i, self._numbers[i]).load(1) for i in range(first, last)]
        pointers = [Pointer.at((words + i).load_index(), t, self.unit.masks) for i, t in enumerate(self._buffers, last)]
        pointers[0] += (words + (first - 2)).load_index()
        own = len(self.inputs) - sum(step.kind in ("all", "channel", "each") for step in self.epilogue.steps)
        output = Output(self.epilogue, numbers, pointers[own : len(self.inputs)], pointers[len(self.inputs) :], scratch)
        kernel.emit(start, stop, words.load_index() if kernel.batch is None else kernel.batch, pointers[:own], output)
        if self.epilogue.nontemporal:
            code.fence()


def _address(memref: Any) -> Int:
    return code.from_index(mlir.create("memref.extract_aligned_pointer_as_index", ir.IndexType.get(), memref))


def _start_of(binding: Any) -> Vec:
    type_ = ir.MemRefType.get([1], ir.IntegerType.get_signless(8))
    memref = stream.binding_subspan(type_, binding, arith.constant(ir.IndexType.get(), 0), [])
    return Vec.splat(_address(memref).value, code.INT64, 1)


def _workgroup_memory(size: int) -> Int:
    space = ir.Attribute.parse("#iree_codegen.workgroup_local")
    type_ = ir.MemRefType.get([size], ir.IntegerType.get_signless(8), memory_space=space)
    segments = ir.DenseI32ArrayAttr.get([0, 0])
    return _address(mlir.create("memref.alloc", type_, alignment=mlir.integer(code.LINE), operandSegmentSizes=segments))
