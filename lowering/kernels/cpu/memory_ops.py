"""A CPU's kernels for the ops that are one pass over their data: moves, resizes and reductions."""

from dataclasses import dataclass

import numpy as np

from opkiln.dialects.stablehlo import composites, hlo, resizing, sizes
from opkiln.dialects.stablehlo.composites import recognised
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Size, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.resampling import resampled
from opkiln.lowering.kernels import code, elementwise
from opkiln.lowering.kernels.calls import call, is_worth_a_kernel
from opkiln.lowering.kernels.code import INT64
from opkiln.lowering.kernels.cpu import search
from opkiln.lowering.kernels.cpu.concatenate import Concatenate
from opkiln.lowering.kernels.cpu.convolutions import emit_resample
from opkiln.lowering.kernels.cpu.copy import Copy
from opkiln.lowering.kernels.cpu.gather import Gather
from opkiln.lowering.kernels.cpu.max_gradient import MaxGradient
from opkiln.lowering.kernels.cpu.reduction import Reduction
from opkiln.lowering.kernels.cpu.top_k import LAST_INDEX, TopK
from opkiln.lowering.kernels.cpu.units import INT32, VectorUnit
from opkiln.lowering.kernels.memory_ops import MemoryOps, is_mirrored
from opkiln.lowering.kernels.views import MOVES, View
from opkiln.lowering.layers import Image
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import Declined, Rewrite, rewrite
from opkiln.signature import DType

# More, added in a row, would lose accuracy.
_MOST_TERMS = 128


@dataclass(frozen=True)
class CpuMemoryOps(MemoryOps):
    unit: VectorUnit

    def rewrites(self) -> list[Rewrite]:
        return [
            *map(rewrite("composite"), (self.resample, self.blend, self.top_k, self.max_gradient, self.inline)),
            rewrite(*MOVES)(self.copy),
            rewrite("concatenate")(self.concatenate),
            rewrite("gather", "dynamic_gather")(self.gather),
            rewrite("reduce")(self.reduce),
        ]

    def resample(self, op: Operation) -> Tensor | None:
        if is_mirrored(op) or not (found := resampled(driver.result(op))):
            return None
        x, axes = found
        if kernel := search.best_resample(self.unit, x.shape, x.dtype, axes, None, False):
            return emit_resample(kernel, x, axes)
        raise Declined("its rows do not fit in scratch")

    def top_k(self, op: Operation) -> Tensor | None:
        if not (found := recognised(y := driver.result(op), composites.TOP_K)):
            return None
        ((keys,), _) = found
        if keys.dtype.itemsize > 4:
            raise Declined("a key and its index must fit in 64 bits")
        kernel = TopK(self.unit.lanes(INT32), product(y.shape[:-1]), keys.shape[-1], y.size(-1))
        return hlo.convert(LAST_INDEX - hlo.binary("and", call(kernel, [keys], y.shape, INT64), LAST_INDEX), y.dtype)

    def pass_back(self, image: Image, x: Tensor, dy: Tensor) -> Tensor:
        kernel = MaxGradient(image.geometry, image.batch, image.channels, code.LINE // max(4, dy.dtype.itemsize))
        return call(kernel, [x, dy], x.shape, dy.dtype)

    def copy_kernel(self, view: View) -> Copy:
        return Copy(self.unit, view.merged(), view.source.dtype.itemsize, view.pad_value or 0)

    def concatenate_kernel(self, pixels: Size, widths: tuple[Size, ...], dtype: DType) -> Concatenate:
        return Concatenate(self.unit.lanes(dtype), pixels, widths)

    def reduction_kernel(
        self, combiner: str, outer: Size, length: Size, inner: Size, dtype: DType
    ) -> tuple[Reduction, Size]:
        kernel = Reduction(self.unit, combiner, outer, length, sizes.fixed(inner), dtype)
        return kernel, kernel.parts

    def gather(self, op: Operation) -> Tensor | None:
        (x, indices, *_), y, form = driver.operands(op), driver.result(op), driver.gather_form(op)
        if form is None or form[0] != (form[1],):
            return None
        if (axis := form[1]) == x.ndim - 1 or not is_worth_a_kernel(y) or not elementwise.is_stored(y.dtype):
            return None
        if not np.can_cast(indices.dtype, INT64):
            return None
        last = resizing.scalar(x.shape[axis] - 1, INT64)
        return self._by_table(x, axis, y, [hlo.clip(hlo.convert(indices, INT64), 0, last)])

    def blend(self, op: Operation) -> Tensor | None:
        if not (found := recognised(y := driver.result(op), composites.BLEND)):
            return None
        (x, indices, weights), settings = found
        if not isinstance(terms := weights.shape[1], int) or terms > _MOST_TERMS:
            raise Declined(f"it may add more than {_MOST_TERMS} terms in a row")
        return self._by_table(x, settings["axis"], y, [hlo.convert(indices, INT64), weights], terms)

    def _by_table(self, x: Tensor, axis: int, y: Tensor, tables: list[Tensor], terms: int = 0) -> Tensor:
        count, pixels = product(tables[0].shape) // max(1, terms), product(x.shape[axis + 1 : -1])
        lanes = self.unit.lanes(y.dtype) * (4 if terms else 1)
        kernel = Gather(lanes, product(x.shape[:axis]), x.shape[axis], count, pixels, x.shape[-1], terms)
        return call(kernel, [x, *tables], y.shape, y.dtype)
