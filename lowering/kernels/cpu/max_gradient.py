"""The gradient of a max pool: each window adds its share to the first pixel that holds its maximum, or a NaN."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.algorithms.geometry import Geometry, Place
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.units import INT32
from opkiln.lowering.kernels.elementwise import FUNCTIONS

_MOST_UNROLLED = 16


@dataclass(frozen=True)
class MaxGradient(CpuKernel):
    """Operands: the image and the output's gradient. An item is `width` channels of one image."""

    geometry: Geometry
    batch: Size
    channels: int
    width: int
    name = "max_gradient"
    fuses = False

    @property
    def blocks(self) -> int:
        return ceil_div(self.channels, self.width)

    @property
    def cycles(self) -> float:
        return fixed(self.items * self.geometry.pixels) * (10 + 8 * self.geometry.taps)

    @property
    def grain(self) -> Size:
        """Memory is best taken in whole pixels."""
        return self.blocks

    @property
    def items(self) -> Size:
        return self.batch * self.blocks

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        geometry, result = self.geometry, output.memory
        for image, first, end in code.rows(start, stop, self.blocks):
            for offset in loop(image * geometry.batch_pitch, (image + 1) * geometry.batch_pitch, self.channels):
                self._each_block(first, end, partial(_clear, result + offset))
            for pixel in loop(image * geometry.pixels, (image + 1) * geometry.pixels):
                corner, share = geometry.corner(geometry.pixel(pixel)), operands[1] + pixel * self.channels
                self._each_block(first, end, partial(self._pass_back, corner, operands[0], share, result))

    def _each_block(self, first: Index, end: Index, emit: Callable[[Index, int], None]) -> None:
        """The last block is short, since one that overlapped would be added twice."""
        whole, rest = divmod(self.channels, self.width)
        for block in loop(first, code.smaller(end, whole)):
            emit(block * self.width, self.width)
        code.branch(bool(rest) and code.less(whole, end), partial(emit, whole * self.width, rest))

    def _pass_back(
        self, corner: Place, image: Pointer, share: Pointer, result: Pointer, channel: Index, lanes: int
    ) -> None:
        geometry, dy = self.geometry, (share + channel).load(lanes).widened(self.width)

        def over_taps(state: list[Vec], visit: Callable[[Vec, Index, list[Vec]], list[Vec]]) -> list[Vec]:
            """From the last tap, so that the first of equal maxima has the last word."""

            def step(turn: Index, state: list[Vec]) -> list[Vec]:
                tap = geometry.tap(index := geometry.taps - 1 - turn)
                number = Vec.splat(code.raw(index), code.INT64, self.width).apply("arith.trunci", dtype=INT32)
                offset = corner.offset + tap.offset + channel
                return code.update_if(geometry.is_inside(corner, tap), state, partial(visit, number, offset, state))

            if geometry.taps > _MOST_UNROLLED:
                return code.fold(0, geometry.taps, state, step)
            for turn in range(geometry.taps):
                state = step(turn, state)
            return state

        def compare(number: Vec, offset: Index, best: list[Vec]) -> list[Vec]:
            x = (image + offset).load(lanes).widened(self.width)
            wins = FUNCTIONS["or"](FUNCTIONS["GE"](x, best[0]), FUNCTIONS["NE"](x, x))
            return [wins.select(x, best[0]), wins.select(number, best[1])]

        def add(number: Vec, offset: Index, nothing: list[Vec]) -> list[Vec]:
            own = winner.compare("eq", number).select(dy, dy.like(0)).pick(range(lanes))
            (result + offset).store((result + offset).load(lanes) + own)
            return nothing

        lowest = Vec.full(hlo.identity_of("maximum", image.dtype), image.dtype, self.width)
        _, winner = over_taps([lowest, Vec.full(0, INT32, self.width)], compare)
        over_taps([], add)


def _clear(pixel: Pointer, channel: Index, lanes: int) -> None:
    (pixel + channel).store(Vec.full(0, pixel.dtype, lanes))
