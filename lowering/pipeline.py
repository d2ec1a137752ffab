"""From a program's StableHLO to code for one target."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from iree.compiler import ir

from opkiln.dialects.stablehlo import program, tensor
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering import checks, entry_points, open_sizes
from opkiln.lowering.kernels.cpu.memory_ops import MemoryOps
from opkiln.lowering.kernels.cpu.planner import Planner
from opkiln.lowering.kernels.cpu.select import Declined, Selector
from opkiln.lowering.kernels.launch import Launcher
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.algebra import ALGEBRA, inline_composite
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


@dataclass(frozen=True)
class Prepared:
    """A program that is ready for IREE."""

    bytecode: bytes
    placements: tuple[Placement, ...]
    executables: dict[str, list[str]]
    input_alignments: tuple[int, ...]
    sharing: Sharing
    workspace: bool
    device_features: tuple[str, ...]


def prepare(stablehlo: bytes, target: Target, kernels: bool = True) -> Prepared:
    with program.new_context(), ir.Location.unknown():
        module = ir.Module.parse(stablehlo)
        rules = checks.return_verdict(module)
        driver.apply(module, [*ALGEBRA, *SHRINKING, *target.first])
        selector = None
        if kernels and target.unit and not tensor.variables(driver.function(module)):
            selector = Selector(Planner(Launcher(module, target.unit), len(stablehlo)))
        placements, dispatched, executables = _place_layers(module, selector, target), [], {}
        if selector:
            driver.apply(module, LAYOUTS)
            driver.apply(module, MemoryOps(selector.planner).rewrites())
            driver.apply(module, [reshape_last, merge_reshapes])
            dispatched, executables = selector.planner.launcher.finish(), selector.planner.launcher.nodes
        cut_long_chains(module)
        cut_wide_trees(module, target.most_inputs)
        for stage in target.stages:
            driver.apply(module, [inline_composite, *stage], nested=True)
        driver.run_passes(module, "symbol-dce")
        features = target.device_features(module)
        sharing = Sharing.of(module, dispatched)
        workspace = target.name == "cpu" and entry_points.needs_a_workspace(module)
        checks.fail_on_verdict(module, rules)
        open_sizes.add_checks(module)
        open_sizes.compute_on_host(module)
        alignments = entry_points.input_alignments(module)
        open_sizes.forget(module)
        # On a GPU, results stay in the device's memory.
        if target.name == "cpu":
            entry_points.add_main_into(module, workspace)
            entry_points.add_processor_check(module, target.arch, target.features)
        return Prepared(program.bytecode(module), placements, executables, alignments, sharing, workspace, features)


def _place_layers(module: Module, selector: Selector | None, target: Target) -> tuple[Placement, ...]:
    placements: dict[Any, Placement] = {}

    @driver.rewrite(*_LAYERS)
    def to_kernel(op: Operation) -> Tensor | None:
        sources = driver.operands(op)[: 1 if driver.kind(op) == "reduce_window" else 2]
        shapes = f"{' * '.join(str(driver.before_widening(x)) for x in sources)} -> {driver.result(op)}"
        layer = (program.name_of(op), _LAYERS[driver.kind(op)], shapes)
        try:
            if selector is None:
                raise Declined(
                    "generated kernels are turned off" if target.unit else "kernels are generated only for CPUs"
                )
            result, kernel = selector.layer(op)
        except Declined as reason:
            placements[op.result] = Placement(*layer, None, str(reason))
            return None
        placements[object()] = Placement(*layer, kernel.name, str(kernel))
        return result

    driver.apply(module, [to_kernel])
    return tuple(placements.values())
