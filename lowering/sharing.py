"""Which threads a program's work is worth."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opkiln.dialects.stablehlo import mlir
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.lowering.kernels import executable
from opkiln.lowering.kernels.cpu.search import DISPATCH_CYCLES
from opkiln.lowering.kernels.fusion import is_elementwise
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.lowering.rewrites import driver

# Waking IREE's workers takes about as long as this much work.
_WAKING_CYCLES = 500_000
# For an element of an op's largest tensor, where IREE generates the code.
_CYCLES: dict[str, float] = dict.fromkeys(("constant", "bitcast_convert", "get_dimension_size", *driver.RESHAPES), 0)
_CYCLES |= dict.fromkeys(("pad", "concatenate", "iota", *driver.SLICES, *driver.BROADCASTS), 0.5)
_CYCLES |= dict.fromkeys(("convolution", "dot_general", "reduce_window", "sort"), 16)
_CYCLES |= dict.fromkeys(("while", "if", "case"), math.inf)
_ELEMENTWISE_CYCLES, _OTHER_CYCLES = 0.5, 4
# An open batch may be any size. Up to this one, the choice of a thread pool costs little.
_LARGE_BATCH = 256


class Sharing(NamedTuple):
    threaded: bool  # Whether it is worth IREE's workers.
    pool: bool  # Whether a thread pool is better. That shares only our kernels, and leaves IREE's code to the caller.

    @classmethod
    def of(cls, module: Module, kernels: Sequence[Kernel]) -> "Sharing":
        rest = sum(_cycles(op) for op in driver.ops(driver.body(module), nested=False))
        shared = sum(map(executable.is_shared, kernels))
        is_open = any(None in mlir.shape_of(x.type) for x in driver.body(module).arguments)
        return cls(
            threaded=is_open or rest + sum(kernel.cycles for kernel in kernels) > _WAKING_CYCLES,
            pool=shared > 0 and rest < _WAKING_CYCLES + shared * DISPATCH_CYCLES,
        )


def _cycles(op: Operation) -> float:
    """A rough cost, if this is an op that IREE's own code generator gets."""
    if not op.name.startswith("stablehlo."):
        return 0
    each = _CYCLES.get(driver.kind(op), _ELEMENTWISE_CYCLES if is_elementwise(op) else _OTHER_CYCLES)
    shapes = [mlir.shape_of(value.type) for value in (*op.operands, *op.results)]
    elements = max(math.prod(_LARGE_BATCH if size is None else size for size in shape) for shape in shapes)
    return each * max(1, elements)
