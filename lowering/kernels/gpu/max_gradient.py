"""The gradient of a max pool. Each window names its winner, and then each pixel collects the shares that it has won."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.sizes import Size, product
from opkiln.lowering.algorithms.geometry import Geometry, coordinates
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Vec, ceil_div
from opkiln.lowering.kernels.gpu.kernel import Output, ThreadKernel
from opkiln.lowering.kernels.gpu.memory import Place
from opkiln.signature import dtypes

(INT32,) = dtypes("int32")
_MOST_UNROLLED = 9


@dataclass(frozen=True)
class _Pooling(ThreadKernel):
    geometry: Geometry
    batch: Size
    channels: Size
    lanes: int

    @property
    def terms(self) -> Size:
        return self.geometry.taps // 3

    def _number(self, tap: Index) -> Vec:
        return Vec.splat(code.raw(tap), INT32, self.lanes)


class Winners(_Pooling):
    """For each window of the image, the first tap that holds its maximum, or a NaN."""

    name = "max_winners"
    fuses = False

    @property
    def count(self) -> Size:
        return self.batch * self.geometry.pixels * (self.channels // self.lanes)

    def emit_thread(self, index: Index, operands: Sequence[Place], output: Output) -> None:
        geometry, (pixel, channel) = self.geometry, code.unravel(index * self.lanes, [self.channels])
        image, corner = operands[0], geometry.corner(geometry.pixel(pixel))

        def step(turn: Index, best: list[Vec]) -> list[Vec]:
            """From the last tap, so that the first of equal maxima has the last word."""
            tap = geometry.tap(number := geometry.taps - 1 - turn)

            def compare() -> list[Vec]:
                x = (image + (corner.offset + tap.offset + channel)).load(self.lanes)
                wins = (x >= best[0]) | x.is_ordered("NE", x)
                return [wins.select(x, best[0]), wins.select(self._number(number), best[1])]

            return code.update_if(geometry.is_inside(corner, tap), best, compare)

        first = [Vec.full(hlo.identity_of("maximum", image.dtype), image.dtype, self.lanes), self._number(-1)]
        _, winner = code.fold(0, geometry.taps, first, step, unroll=geometry.taps <= _MOST_UNROLLED)
        (output.memory + index * self.lanes).store(winner)


class MaxGradient(_Pooling):
    """Operands: the winners, and the output's gradient."""

    name = "max_gradient"

    @property
    def count(self) -> Size:
        return self.batch * product(axis.size for axis in self.geometry.axes) * (self.channels // self.lanes)

    def emit_thread(self, index: Index, operands: Sequence[Place], output: Output) -> None:
        axes, (pixel, channel) = self.geometry.axes, code.unravel(index * self.lanes, [self.channels])
        image, *at = code.unravel(pixel, [axis.size for axis in axes])
        # Along each axis: the last window that starts at or before the pixel, and the pixel's tap in that.
        lasts = [code.unravel(i + axis.before, [axis.stride]) for i, axis in zip(at, axes, strict=True)]
        covering = [ceil_div(axis.taps, axis.stride) for axis in axes]

        def add(turn: Index, total: list[Vec]) -> list[Vec]:
            steps = list(zip(axes, lasts, coordinates(turn, covering), strict=True))
            window = [last - back for _, (last, _), back in steps]
            taps = [tap + back * axis.stride for axis, (_, tap), back in steps]
            exists = code.every(
                code.within(i, axis.outputs) & code.less(tap, axis.taps)
                for i, tap, axis in zip(window, taps, axes, strict=True)
            )
            offset = self.geometry.pixel_at(image, window).number * self.channels + channel
            winner, share = ((operand + offset).load_if(exists, self.lanes) for operand in operands)
            own = self._number(code.ravel([0, *taps], [axis.taps for axis in axes]))
            return [total[0] + winner.is_ordered("EQ", own).select(share, share.like(0))]

        count, zero = math.prod(covering), Vec.full(0, operands[1].dtype, self.lanes)
        output.write(code.fold(0, count, [zero], add, unroll=count <= _MOST_UNROLLED)[0], pixel, channel)
