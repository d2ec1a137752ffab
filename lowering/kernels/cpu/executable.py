"""A kernel as an IREE executable. Its workload is the number of workers, and then the variables of its open sizes."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Generic, NamedTuple, TypeVar

from iree.compiler import ir
from iree.compiler.dialects import arith, builtin, func, iree_codegen, stream

from opkiln.dialects.stablehlo import mlir, sizes
from opkiln.dialects.stablehlo.mlir import Module, Value
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.lowering import entry_points
from opkiln.lowering.kernels import code, costs
from opkiln.lowering.kernels.code import Index, Int, Pointer, Vec
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.units import VectorUnit
from opkiln.lowering.kernels.epilogue import Epilogue
from opkiln.lowering.kernels.samples import variables_in
from opkiln.signature import DType

WORKERS, POOL = "workers", "team"
_T = TypeVar("_T")


class Arguments(NamedTuple, Generic[_T]):
    """Something for each of an executable's arguments, in their order."""

    variables: list[_T]
    offset: _T  # Into the first operand.
    pool: _T  # The address of a thread pool, or 0.
    numbers: list[_T]  # The epilogue's.
    inputs: list[_T]  # The kernel's operands, and then the epilogue's tensors.
    results: list[_T]

    def flat(self) -> list[_T]:
        return [*self.variables, self.offset, self.pool, *self.numbers, *self.inputs, *self.results]

    def numbered(self) -> "Arguments[int]":
        places = iter(range(len(self.flat())))
        return Arguments(*([next(places) for _ in part] if isinstance(part, list) else next(places) for part in self))  # type: ignore[arg-type]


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


def load(name: str) -> Value:
    type_ = ir.IndexType.get() if name == WORKERS else code.word_type()
    value: Value = entry_points.load(name, type_)
    return value


@dataclass(frozen=True)
class Executable:
    unit: VectorUnit
    kernel: CpuKernel
    epilogue: Epilogue
    inputs: tuple[DType, ...]
    cycles: Size  # The kernel's estimate.

    @cached_property
    def variables(self) -> list[str]:
        return sorted(variables_in(self))

    @property
    def is_shared(self) -> bool:
        """Whether a thread pool could make it faster."""
        return sizes.allows(self.cycles >= 2 * costs.SHARE_CYCLES)

    @cached_property
    def _dtypes(self) -> Arguments[DType]:
        word, epilogue = code.INT64, self.epilogue
        return Arguments([word] * len(self.variables), word, word, epilogue.numbers, [*self.inputs], epilogue.results)

    def define(self, name: str) -> None:
        with ir.InsertionPoint(stream.ExecutableOp(name, sym_visibility="private").body.blocks.append()):
            workload = [ir.IndexType.get()] * (1 + len(self.variables))
            counting = stream.ExecutableExportOp(name, name).workgroup_count.blocks.append(*workload)
            with ir.InsertionPoint(counting):
                self._count_workgroups(*map(code.from_index, counting.arguments))
            with ir.InsertionPoint(builtin.ModuleOp().body):
                self._entry(name)
            stream.ExecutableEndOp()

    def _count_workgroups(self, workers: Int, *variables: Int) -> None:
        """Each of IREE's workers gets one for each round.

        More rounds even out a busy core, and fewer make better use of the caches. From eight on, IREE hands
        workgroups out eight at a time, which balances badly.
        """
        with code.extents(dict(zip(self.variables, variables, strict=True))):
            rounds = 1 + (self.cycles > 2 * costs.ROUND_CYCLES) + 2 * (self.cycles > 4 * costs.ROUND_CYCLES)
            groups = code.choose(code.less(1, workers), workers * rounds, 1)
            stream.ReturnOp([code.to_index(n) for n in (code.smaller(self.kernel.items, groups), 1, 1)])

    def _entry(self, name: str) -> None:
        """What IREE calls. It writes its arguments down, a word for each, where other threads can read them too."""
        dtypes, places = self._dtypes.flat(), self._dtypes.numbered()
        buffers, binding = places.inputs + places.results, ir.Type.parse("!stream.binding")
        types = [binding if i in buffers else code.scalar_type(dtype) for i, dtype in enumerate(dtypes)]
        function = func.FuncOp(name, (types, []))
        # IREE then neither tiles nor vectorises the body, and only lowers it to LLVM.
        pipeline = iree_codegen.NoPipelineAttr.get()
        function.attributes["translation_info"] = iree_codegen.TranslationInfoAttr.get(pipeline)
        given = list(function.add_entry_block().arguments)
        variables = {name: Int(given[i]) for name, i in zip(self.variables, places.variables, strict=True)}
        with ir.InsertionPoint(function.entry_block), code.extents(variables):
            scratch = code.Scratch(0, self.unit.masks)
            body = code.Function.define(f"{name}_items", 4, partial(self._body, scratch))
            own = _workgroup_memory(scratch.used + 8 * (len(given) + len(Job._fields)))
            arguments = own + scratch.used
            for i, value in enumerate(given):
                word = _start_of(value) if i in buffers else Vec.splat(value, dtypes[i], 1)
                Pointer.at(arguments + 8 * i, word.dtype).store(word)

            items, pool = code.opaque(self.kernel.items), Int(given[places.pool])
            group, groups = map(code.from_index, (stream.dispatch_workgroup_id(0), stream.dispatch_workgroup_count(0)))

            def together() -> None:
                # The items that are worth a thread.
                least = code.larger(1, code.ceil_div(items * costs.SHARE_CYCLES, code.opaque(self.cycles)))
                grain = code.opaque(self.kernel.grain)
                grain *= code.ceil_div(least, grain)
                job = Job(
                    Pointer.at(pool).load_index(), pool, body.address, arguments, own, items, items // least, grain
                )
                place = Pointer.at(arguments) + len(given)
                for i, word in enumerate(job):
                    (place + i).store_index(word)
                code.call_closure(place)

            alone = partial(body, arguments, own, group * items // groups, (group + 1) * items // groups)
            is_worthwhile = code.holds(self.cycles >= 2 * costs.SHARE_CYCLES)
            code.branch(self.is_shared and code.less(0, pool) & is_worthwhile, together, alone)
            func.ReturnOp([])

    def _body(self, scratch: code.Scratch, arguments: Index, memory: Index, start: Index, stop: Index) -> None:
        """What each thread calls, with `memory` of its own for scratch."""
        words, scratch.address = Pointer.at(arguments), memory
        dtypes, places = self._dtypes.flat(), self._dtypes.numbered()
        numbers = [Pointer.at(arguments + 8 * i, dtypes[i]).load(1) for i in places.numbers]
        inputs, results = (
            [Pointer.at((words + i).load_index(), dtypes[i], self.unit.masks) for i in part]
            for part in (places.inputs, places.results)
        )
        inputs[0] += (words + places.offset).load_index()
        own = len(inputs) - len(self.epilogue.tensors)
        variables = {name: (words + i).load_index() for name, i in zip(self.variables, places.variables, strict=True)}
        with code.extents(variables):
            self.kernel.emit(start, stop, inputs[:own], Output(self.epilogue, numbers, inputs[own:], results, scratch))
            code.branch(code.holds(self.epilogue.nontemporal > 0), code.fence)


def _address(memref: Value) -> Int:
    return code.from_index(mlir.create("memref.extract_aligned_pointer_as_index", ir.IndexType.get(), memref))


def _start_of(binding: Value) -> Vec:
    type_ = ir.MemRefType.get([1], ir.IntegerType.get_signless(8))
    memref = stream.binding_subspan(type_, binding, arith.constant(ir.IndexType.get(), 0), [])
    return Vec.splat(_address(memref).value, code.INT64, 1)


def _workgroup_memory(size: int) -> Int:
    space = ir.Attribute.parse("#iree_codegen.workgroup_local")
    type_ = ir.MemRefType.get([size], ir.IntegerType.get_signless(8), memory_space=space)
    segments = ir.DenseI32ArrayAttr.get([0, 0])
    return _address(mlir.create("memref.alloc", type_, alignment=mlir.integer(code.LINE), operandSegmentSizes=segments))
