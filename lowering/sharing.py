"""Which threads a program's work is worth."""

from collections.abc import Sequence
from typing import NamedTuple

from opkiln.dialects.stablehlo import tensor
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.sizes import BATCH, fixed, product
from opkiln.lowering.kernels.costs import DISPATCH_CYCLES, WAKING_CYCLES
from opkiln.lowering.kernels.cpu.executable import Executable
from opkiln.lowering.kernels.fusion import is_elementwise
from opkiln.lowering.kernels.samples import Sample, specialised
from opkiln.lowering.rewrites import driver

# For an element of an op's largest tensor, where IREE generates the code.
_CYCLES: dict[str, float] = dict.fromkeys(("constant", "bitcast_convert", "get_dimension_size", *driver.RESHAPES), 0)
_CYCLES |= dict.fromkeys((*driver.PADS, "concatenate", "iota", "dynamic_iota", *driver.SLICES, *driver.BROADCASTS), 0.5)
_CYCLES |= dict.fromkeys(("convolution", "dot_general", "reduce_window", "sort"), 16)
# What is inside these counts once, since each step would wake the workers again.
_CYCLES |= dict.fromkeys((*tensor.CONTROL_FLOW, "return"), 0)
_ELEMENTWISE_CYCLES, _OTHER_CYCLES = 0.5, 4
# An open size may be any. Up to this one, the choice of a thread pool costs little.
_LARGE = 256
# A loop is taken to make at least this many steps.
_LEAST_STEPS = 32


class Sharing(NamedTuple):
    threaded: bool  # Whether it is worth IREE's workers.
    pool: bool  # Whether a thread pool is better. That shares only our kernels, and leaves IREE's code to the caller.

    @classmethod
    def of(cls, module: Module, dispatched: Sequence[Executable]) -> "Sharing":
        names = tensor.variables(driver.function(module))
        large = {BATCH: 1} | dict.fromkeys(names.keys() - {BATCH} or names, _LARGE)
        rest = sum(_cycles(op, large) for op in driver.ops(driver.body(module), nested=True))
        own, shared = (
            sum(values) for values in zip((0, 0), *((x.cycles, x.is_shared) for x in dispatched), strict=True)
        )
        if driver.loops(module) and rest < _LEAST_STEPS * WAKING_CYCLES:
            return cls(threaded=False, pool=shared > 0)
        return cls(
            threaded=bool(names) or rest + own > WAKING_CYCLES,
            pool=shared > 0 and rest < WAKING_CYCLES + shared * DISPATCH_CYCLES,
        )


def _cycles(op: Operation, sample: Sample) -> float:
    """A rough cost, if this is an op that IREE's own code generator gets."""
    if not op.name.startswith("stablehlo."):
        return 0
    each = _CYCLES.get(driver.kind(op), _ELEMENTWISE_CYCLES if is_elementwise(op) else _OTHER_CYCLES)
    counts = (fixed(specialised(product(tensor.shape_of(x)), sample)) for x in (*op.operands, *op.results))
    return each * max([1, *counts])
