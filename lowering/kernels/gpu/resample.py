"""Bilinear resizes and mirror pads, alone or as the second half of a convolution that follows them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.sizes import Shape, Size, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.resampling import Resampling
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.calls import call
from opkiln.lowering.kernels.code import Condition, Index, Vec
from opkiln.lowering.kernels.elementwise import convert
from opkiln.lowering.kernels.gpu.kernel import Output, ThreadKernel
from opkiln.lowering.kernels.gpu.memory import Place
from opkiln.lowering.kernels.gpu.units import GpuUnit, common_lanes
from opkiln.lowering.kernels.selection import narrowest
from opkiln.signature import HALVES, DType, dtypes

_INT32, _FLOAT32 = dtypes("int32 float32")
_MOST_UNROLLED = 9


@dataclass(frozen=True)
class Resample(ThreadKernel):
    """Operands: [batch, height, width, tap, channel], and then each axis's `samples`. It blends, and adds the taps.

    Resizing mixes pixels and a tap mixes channels, so the two commute: the small image is multiplied by every tap.
    """

    batch: Size
    axes: tuple[Resampling, ...]
    channels: int
    dtype: DType
    lanes: int
    name = "resample"

    @property
    def shape(self) -> Shape:
        return self.batch, *(axis.outputs for axis in self.axes), self.channels

    @property
    def count(self) -> Size:
        return product(self.shape[:-1]) * (self.channels // self.lanes)

    def emit_thread(self, index: Index, operands: Sequence[Place], output: Output) -> None:
        pixel, channel = code.unravel(index * self.lanes, [self.channels])
        (image, *at), (down, across) = code.unravel(pixel, self.shape[1:-1]), self.axes
        source, pitches = operands[0], (down.old, across.old, down.taps, across.taps, self.channels)

        def samples(axis: int, tap: Index) -> tuple[list[tuple[Index, Condition]], Vec]:
            own = self.axes[axis]
            *ends, share = (table + (at[axis] * own.taps + tap) for table in operands[1 + 3 * axis : 4 + 3 * axis])
            is_padded = any(sizes.allows(edge > 0) for edge in own.window.padding[0])
            found = [end.load_index() for end in ends[: 2 if own.flags else 1]]
            return [(i, not is_padded or code.less(-1, i)) for i in found], share.repeat(self.lanes)

        def blend(values: list[Vec], share: Vec) -> Vec:
            return values[0] + (values[1] - values[0]) * share if values[1:] else values[0]

        def add(tap: Index, total: list[Vec]) -> list[Vec]:
            i, j = code.unravel(tap, [across.taps])
            (rows, downward), (columns, sideways) = samples(0, i), samples(1, j)
            corners = [
                convert(
                    (source + code.ravel([image, y, x, i, j, channel], pitches)).load_if(has_y & has_x, self.lanes),
                    self.dtype,
                )
                for (y, has_y), (x, has_x) in itertools.product(rows, columns)
            ]
            lines = [blend(corners[k : k + len(columns)], sideways) for k in range(0, len(corners), len(columns))]
            return [total[0] + blend(lines, downward)]

        taps, start = down.taps * across.taps, Vec.full(-0.0, self.dtype, self.lanes)
        output.write(code.fold(0, taps, [start], add, unroll=taps <= _MOST_UNROLLED)[0], pixel, channel)


def resample(unit: GpuUnit, x: Tensor, axes: Sequence[Resampling], channels: int) -> tuple[Tensor, Resample]:
    """Halves give float32."""
    wide = _FLOAT32 if x.dtype in HALVES else x.dtype
    kernel = Resample(x.shape[0], tuple(axes), channels, wide, common_lanes(unit.lanes(wide), channels))
    kinds = (_INT32, _INT32, wide)
    tables = [hlo.convert(table, dtype) for axis in axes for table, dtype in zip(axis.samples(), kinds, strict=True)]
    return call(kernel, [narrowest(x, wide), *tables], kernel.shape, wide), kernel
