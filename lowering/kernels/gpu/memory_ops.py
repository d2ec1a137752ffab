"""A GPU's kernels for the ops that are one pass over their data: moves, resizes and reductions."""

from dataclasses import dataclass

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.resampling import resampled
from opkiln.lowering.kernels.calls import call
from opkiln.lowering.kernels.gpu.copy import Concatenate, Copy, Transpose
from opkiln.lowering.kernels.gpu.max_gradient import INT32, MaxGradient, Winners
from opkiln.lowering.kernels.gpu.reduction import Reduction
from opkiln.lowering.kernels.gpu.resample import resample
from opkiln.lowering.kernels.gpu.softmax import fuse_softmax
from opkiln.lowering.kernels.gpu.units import GpuUnit, common_lanes
from opkiln.lowering.kernels.memory_ops import MemoryOps, is_mirrored
from opkiln.lowering.kernels.views import MOVES, View
from opkiln.lowering.layers import Image
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import Rewrite, rewrite
from opkiln.signature import DType

# Along a shorter axis, the cache does as well as a transpose's tile.
_LEAST_TRANSPOSED = 8


@dataclass(frozen=True)
class GpuMemoryOps(MemoryOps):
    unit: GpuUnit

    def formulas(self) -> list[Rewrite]:
        return [fuse_softmax, rewrite("composite")(self.resample_halves)]

    def rewrites(self) -> list[Rewrite]:
        return [
            *map(rewrite("composite"), (self.resample, self.max_gradient, self.inline)),
            rewrite(*MOVES)(self.copy),
            rewrite("concatenate")(self.concatenate),
            rewrite("reduce")(self.reduce),
        ]

    def resample(self, op: Operation) -> Tensor | None:
        if is_mirrored(op) or not (found := resampled(driver.result(op))):
            return None
        return resample(self.unit, *found, found[0].size(3))[0]

    def resample_halves(self, op: Operation) -> Tensor | None:
        found = resampled(y := driver.result(op), halves=True)
        return found and hlo.convert(resample(self.unit, *found, y.size(3))[0], y.dtype)

    def pass_back(self, image: Image, x: Tensor, dy: Tensor) -> Tensor:
        lanes = common_lanes(min(4, self.unit.lanes(x.dtype), self.unit.lanes(dy.dtype)), x.shape[-1])
        layer = image.geometry, image.batch, x.shape[-1], lanes
        return call(MaxGradient(*layer), [call(Winners(*layer), [x], dy.shape, INT32), dy], x.shape, dy.dtype)

    def copy_kernel(self, view: View) -> Copy | Transpose:
        (*outer, last), pad_value = view.merged(), view.pad_value or 0
        if last.pitch == 1:
            edges = (last.size, last.low, last.high, view.offset, *(span.pitch for span in outer if span.size != 1))
            return Copy((*outer, last), pad_value, common_lanes(self.unit.lanes(view.source.dtype), *edges))
        for axis, span in enumerate(outer):
            if span.pitch == 1 and all(sizes.allows(side.size >= _LEAST_TRANSPOSED) for side in (span, last)):
                return Transpose((*outer, last), pad_value, axis)
        return Copy((*outer, last), pad_value, 1)

    def concatenate_kernel(self, pixels: Size, widths: tuple[Size, ...], dtype: DType) -> Concatenate:
        return Concatenate(pixels, widths, common_lanes(min(4, self.unit.lanes(dtype)), *widths))

    def reduction_kernel(
        self, combiner: str, outer: Size, length: Size, inner: Size, dtype: DType
    ) -> tuple[Reduction, Size]:
        kernel = Reduction(self.unit, combiner, outer, length, inner, dtype)
        return kernel, kernel.parts
