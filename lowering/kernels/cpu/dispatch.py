"""Dispatching kernels on a CPU."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.sizes import Size, fixed, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering import open_sizes
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.cpu import executable
from opkiln.lowering.kernels.cpu.concatenate import Elementwise
from opkiln.lowering.kernels.cpu.executable import Arguments, Executable
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.units import FLOAT32, VectorUnit
from opkiln.lowering.kernels.dispatch import Dispatcher, Launch
from opkiln.lowering.kernels.epilogue import Epilogue
from opkiln.lowering.kernels.fusion import Room
from opkiln.lowering.kernels.samples import samples, specialised, variables_in
from opkiln.lowering.rewrites import driver


class CpuDispatcher(Dispatcher):
    def __init__(self, module: Module, unit: VectorUnit) -> None:
        super().__init__(module)
        self.dispatched: list[Executable] = []
        self._unit = unit

    def run(self) -> None:
        super().run()
        if self.nodes:
            executable.define_globals(self._module)

    def _elementwise(self, x: Tensor, epilogue: Epilogue) -> Elementwise:
        return Elementwise(self._unit.lanes(FLOAT32), product(x.shape[:-1]), x.shape[-1:])

    def _room(self, operands: int) -> Room:
        # IREE allows 32 bindings, and 64 words of constants.
        return Room(tensors=16, number_bytes=192)

    def _launch(self, launch: Launch) -> Operation:
        _, kernel, epilogue, offset, numbers, inputs, outputs = launch
        assert isinstance(kernel, CpuKernel)
        cycles = _estimate(kernel, [*inputs[:1], *outputs[:1]])
        # Storing only some lines of each pixel past the caches is slower than storing none so.
        is_lines = not kernel.fuses or all(epilogue.channels * y.dtype.itemsize % code.LINE == 0 for y in outputs)
        quarters = kernel.nontemporal(_bytes(inputs[:1]), _bytes(outputs), cycles) if is_lines else 0
        dtypes = tuple(x.dtype for x in inputs)
        chosen = Executable(self._unit, kernel, replace(epilogue, nontemporal=quarters), dtypes, cycles)
        self.dispatched.append(chosen)
        name = self._define(chosen, launch)
        pool = executable.load(executable.POOL) if chosen.is_shared else code.raw(0)
        variables = list(map(sizes.variable, chosen.variables))
        with open_sizes.on_host(offset, *variables):
            arguments = Arguments(
                list(map(code.raw, variables)), code.raw(offset), pool, numbers, [x.value for x in inputs], []
            )
            workload = [executable.load(executable.WORKERS), *map(code.to_index, variables)]
        return launch.dispatch(name, workload, arguments.flat())


def _estimate(kernel: CpuKernel, tensors: Sequence[Tensor]) -> Size:
    """The kernel's cycles. With open sizes, they are taken to grow with the bytes that it reads and writes."""
    if not variables_in(kernel):
        return max(1, math.ceil(kernel.cycles))
    total = _bytes(tensors)
    try:
        places = samples([x.shape for x in tensors], kernel)
    except driver.Declined:
        return total + 1
    rate = max(
        specialised(kernel, at).cycles / fixed(specialised(total, at)) for at in (places[len(places) // 3], places[-1])
    )
    return total * math.ceil(rate * 256) // 256 + 1


def _bytes(tensors: Sequence[Tensor]) -> Size:
    return sum(product(x.shape) * x.dtype.itemsize for x in tensors)
