"""Several versions of a kernel in one, of which a call takes the one that suits its sizes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.versions import Version


@dataclass(frozen=True)
class Multiversioned(CpuKernel):
    """Operands: the first that all versions share, and then `counts` more for each version in turn."""

    versions: tuple[Version[CpuKernel], ...]
    counts: tuple[int, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.versions[-1].kernel.name

    @property
    def cycles(self) -> float:
        return sum(kernel.cycles for kernel, is_taken in self.versions if is_taken)

    @property
    def items(self) -> Size:
        return sum(sizes.choose(is_taken, kernel.items, 0) for kernel, is_taken in self.versions)

    @property
    def grain(self) -> Size:
        return sum(sizes.choose(is_taken, kernel.grain, 0) for kernel, is_taken in self.versions)

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        supply, ends = iter(operands[1:]), []
        free = output.scratch.used
        for (kernel, is_taken), count in zip(self.versions, self.counts, strict=True):
            # Only one of them runs, so they share their scratch.
            output.scratch.used, own = free, [operands[0], *itertools.islice(supply, count)]
            code.branch(code.holds(is_taken), partial(kernel.emit, start, stop, own, output))
            ends.append(output.scratch.used)
        output.scratch.used = max(ends)

    def __str__(self) -> str:
        return "by size: " + "; or ".join(f"{kernel.name} {kernel}" for kernel, _ in self.versions)
