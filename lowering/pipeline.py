"""From a program's StableHLO to IREE's input for one target, as a list of named passes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from iree.compiler import ir

from opkiln.dialects.stablehlo import program
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering import checks, entry_points, open_sizes
from opkiln.lowering.dumps import PassDump
from opkiln.lowering.kernels.cpu.dispatch import CpuDispatcher
from opkiln.lowering.kernels.cpu.memory_ops import CpuMemoryOps
from opkiln.lowering.kernels.cpu.plans import Machine
from opkiln.lowering.kernels.cpu.select import CpuSelector
from opkiln.lowering.kernels.cpu.units import VectorUnit
from opkiln.lowering.kernels.dispatch import Dispatcher
from opkiln.lowering.kernels.gpu.dispatch import GpuDispatcher
from opkiln.lowering.kernels.gpu.memory_ops import GpuMemoryOps
from opkiln.lowering.kernels.gpu.select import GpuSelector
from opkiln.lowering.kernels.gpu.units import GpuUnit
from opkiln.lowering.kernels.memory_ops import MemoryOps
from opkiln.lowering.kernels.selection import Selector, is_filter_gradient
from opkiln.lowering.loops import hoisting, rows, scalars
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.algebra import ALGEBRA, inline_composite
from opkiln.lowering.rewrites.canonical import channels_last
from opkiln.lowering.rewrites.driver import Declined, Remark, Rewrite
from opkiln.lowering.rewrites.fusion_limits import cut_long_chains, cut_wide_trees
from opkiln.lowering.rewrites.layouts import LAYOUTS, merge_reshapes, reshape_last
from opkiln.lowering.rewrites.shrinking import SHRINKING
from opkiln.lowering.sharing import Sharing
from opkiln.lowering.targets import Target

_LAYERS = {"convolution": "convolution", "dot_general": "matmul", "reduce_window": "pool"}


class Placement(NamedTuple):
    """Where one convolution, matmul or pool went, and why."""

    node: str
    kind: str
    shapes: str
    kernel: str | None
    detail: str


class Generator(NamedTuple):
    """What gives a back end's kernels to a program."""

    layers: Selector
    memory_ops: MemoryOps
    dispatcher: Callable[[Module], Dispatcher]

    @classmethod
    def of(cls, unit: VectorUnit | GpuUnit, model_bytes: int) -> "Generator":
        if isinstance(unit, GpuUnit):
            return cls(GpuSelector(unit), GpuMemoryOps(unit), partial(GpuDispatcher, unit=unit))
        return cls(CpuSelector(Machine(unit, model_bytes)), CpuMemoryOps(unit), partial(CpuDispatcher, unit=unit))


@dataclass
class Compilation:
    """A module on its way through the passes, and what they find out for its manifest."""

    module: Module
    target: Target
    # None where all is left to IREE's own code generator.
    generator: Generator | None
    rules: Sequence[checks.Rule] = ()
    placements: dict[object, Placement] = field(default_factory=dict)
    dispatcher: Dispatcher | None = None
    executables: dict[str, list[str]] = field(default_factory=dict)
    device_features: tuple[str, ...] = ()
    sharing: Sharing = Sharing(threaded=False, pool=False)  # noqa: RUF009
    workspace: bool = False
    input_alignments: tuple[int, ...] = ()
    bytecode: bytes = b""


class Pass(NamedTuple):
    name: str
    run: Callable[[Compilation], Sequence[Remark] | None]


def _rewriting(name: str, rewrites: Sequence[Rewrite]) -> Pass:
    return Pass(name, lambda state: driver.apply(state.module, rewrites))


def passes(target: Target, generator: Generator | None, has_loops: bool = False) -> list[Pass]:
    found = [
        Pass("gather-checks", _gather_checks),
        *([Pass("plan-loops", _plan_loops)] if has_loops else []),
        _rewriting("algebra", [*ALGEBRA, *SHRINKING]),
        _rewriting("canonicalize", [channels_last_but_gradients if generator else channels_last]),
        Pass("select-layers", _select_layers),
    ]
    if generator:
        found += [
            _rewriting("sink-layouts", LAYOUTS),
            Pass("select-memory-ops", partial(_select_memory_ops, generator.memory_ops)),
            _rewriting("sink-reshapes", [reshape_last, merge_reshapes]),
            Pass("generate-kernels", _generate_kernels),
        ]
    found.append(Pass("limit-fusion", _limit_fusion))
    for number, stage in enumerate(target.stages, 1):
        found.append(_rewriting(f"prepare-for-iree-{number}", [inline_composite, *stage]))
    if has_loops:
        found.append(_rewriting("move-rows", [rows.rows_in_flow]))
    return [*found, Pass("plan-threads-and-memory", _plan_resources), Pass("add-entry-points", _add_entry_points)]


def prepare(stablehlo: bytes, target: Target, kernels: bool = True, dump: PassDump | None = None) -> Compilation:
    generator = Generator.of(target.unit, len(stablehlo)) if kernels else None
    with program.new_context(), ir.Location.unknown():
        state = Compilation(ir.Module.parse(stablehlo), target, generator)
        for name, run in [Pass("input", lambda state: None), *passes(target, generator, _has_loops(state.module))]:
            start = time.perf_counter()
            remarks = run(state)
            if dump:
                dump.add(name, time.perf_counter() - start, state.module, remarks or ())
        state.bytecode = program.bytecode(state.module)
    return state


def _gather_checks(state: Compilation) -> None:
    state.rules = checks.return_verdict(state.module)


def _has_loops(module: Module) -> bool:
    """A row that is set outside any loop counts too."""
    return any(
        driver.kind(op) in ("while", "dynamic_update_slice") for op in driver.ops(driver.body(module), nested=True)
    )


def _plan_loops(state: Compilation) -> list[Remark]:
    hoisting.hoist(state.module)
    stages = ([rows.read_a_row], [rows.write_a_row, rows.update_by_selecting, hoisting.multiply_all_rows])
    return [remark for stage in stages for remark in driver.apply(state.module, stage)]


@driver.rewrite("convolution")
def channels_last_but_gradients(op: Operation) -> Tensor | Sequence[Tensor] | None:
    """A filter's gradient has a kernel of its own, which sums over the batch where it lies."""
    return None if is_filter_gradient(op) else channels_last.replace(op)


def _select_layers(state: Compilation) -> list[Remark]:
    @driver.rewrite(*_LAYERS)
    def to_kernel(op: Operation) -> Tensor:
        layer = (program.name_of(op), _LAYERS[driver.kind(op)], _shapes(op))
        try:
            if state.generator is None:
                raise Declined("generated kernels are turned off")
            result, kernel = state.generator.layers.layer(op)
        except Declined as reason:
            state.placements[op.result] = Placement(*layer, None, str(reason))
            raise
        state.placements[object()] = Placement(*layer, kernel.name, str(kernel))
        return result

    return driver.apply(state.module, [to_kernel])


def _select_memory_ops(ops: MemoryOps, state: Compilation) -> list[Remark]:
    return [
        remark for stage in (ops.formulas(), ops.rewrites()) if stage for remark in driver.apply(state.module, stage)
    ]


def _shapes(op: Operation) -> str:
    sources = driver.operands(op)[: 1 if driver.kind(op) == "reduce_window" else 2]
    *specs, y = map(program.spec_of, (*map(driver.before_widening, sources), driver.result(op)))
    return f"{' * '.join(map(str, specs))} -> {y}"


def _generate_kernels(state: Compilation) -> None:
    assert state.generator
    # Such as the packing of weights.
    hoisting.hoist(state.module)
    state.dispatcher = state.generator.dispatcher(state.module)
    state.dispatcher.run()


def _limit_fusion(state: Compilation) -> None:
    cut_long_chains(state.module)
    cut_wide_trees(state.module, state.target.most_inputs)


def _plan_resources(state: Compilation) -> None:
    module, dispatcher = state.module, state.dispatcher
    if dispatcher:
        dispatcher.finish()
        state.executables = dispatcher.nodes
    driver.run_passes(module, "symbol-dce")
    dispatched = dispatcher.dispatched if isinstance(dispatcher, CpuDispatcher) else ()
    state.device_features, state.sharing = state.target.device_features(module), Sharing.of(module, dispatched)
    state.workspace = state.target.is_host and entry_points.needs_a_workspace(module)


def _add_entry_points(state: Compilation) -> None:
    module, target = state.module, state.target
    checks.fail_on_verdict(module, state.rules)
    open_sizes.add_checks(module)
    open_sizes.compute_on_host(module)
    state.input_alignments = entry_points.input_alignments(module)
    open_sizes.forget(module)
    entry_points.add_stop_loops(module)
    scalars.keep_on_host(module)
    if target.is_host:
        entry_points.add_main_into(module, state.workspace)
        entry_points.add_processor_check(module, target.arch, target.features)
