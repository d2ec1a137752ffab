"""Sums, maxima and minima along neighbouring axes, and the gradient of a depthwise filter, which is such a sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.sizes import BATCH, Size, fixed
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Condition, Index, Vec, ceil_div
from opkiln.lowering.kernels.elementwise import FUNCTIONS, convert
from opkiln.lowering.kernels.gpu import costs
from opkiln.lowering.kernels.gpu.channelwise import channel_lanes, read_channels
from opkiln.lowering.kernels.gpu.kernel import GpuKernel, Output, Workgroup, fits
from opkiln.lowering.kernels.gpu.memory import Place
from opkiln.lowering.kernels.gpu.units import GpuUnit, common_lanes, power_above
from opkiln.lowering.kernels.samples import specialised
from opkiln.signature import DType

# A thread has this many loads under way. It takes at most so many steps, unless that would make too many parts.
_UNROLLED, _MOST_STEPS = 4, 32
# One more reduction can then end it.
_MOST_PARTS = 1024
_LEAST_ACROSS = 8  # Neighbouring threads that read one run of memory.


@dataclass(frozen=True)
class Reduction(GpuKernel):
    """From [outer, length, inner] to [outer, part, inner]. More than one part is left to a further reduction.

    Each vector of results has a few threads, its *strands*, which take its terms in turn.
    """

    unit: GpuUnit
    combiner: str
    outer: Size
    length: Size
    inner: Size
    dtype: DType
    # If this is given, `inner` is several axes that end in so many channels, and there is only one part.
    last: Size | None = None
    name = "reduction"

    @property
    def lanes(self) -> int:
        run = self.length if self.is_along else self.inner if self.last is None else self.last
        return common_lanes(min(4, self.unit.lanes(self.dtype)), run)

    @property
    def is_along(self) -> bool:
        """Whether vectors and neighbouring threads lie along the length."""
        return self.inner == 1 and self.last is None

    @property
    def rows(self) -> Size:
        return self.length // self.lanes if self.is_along else self.length

    @property
    def columns(self) -> Size:
        return self.outer if self.is_along else self.outer * (self.inner // self.lanes)

    @cached_property
    def _few_columns(self) -> int | None:
        """With a batch of 1, unless other open sizes make them many."""
        columns = specialised(self.columns, {BATCH: 1})
        return columns if isinstance(columns, int) else None

    @cached_property
    def strands(self) -> int:
        if self.is_along:
            return power_above(ceil_div(self.rows, _UNROLLED), 32 if sizes.proves(self.rows <= 1024) else self.threads)
        most = self.threads // power_above(self.inner // self.lanes, _LEAST_ACROSS)
        wanted = ceil_div(costs.BUSY_THREADS * self.unit.processors, self._few_columns) if self._few_columns else 1
        needed = ceil_div(self.rows, _UNROLLED * _MOST_STEPS)
        return min(power_above(ceil_div(self.rows, _UNROLLED), most), power_above(sizes.larger(wanted, needed), most))

    @cached_property
    def parts(self) -> Size:
        if (
            self.last is not None
            or sizes.proves(self.length <= _MOST_PARTS)
            or (self.is_along and self._few_columns is None)
        ):
            return 1
        is_busy = (
            self._few_columns or costs.BUSY_THREADS**2
        ) * self.strands >= costs.BUSY_THREADS * self.unit.processors
        steps = _MOST_STEPS if is_busy else _MOST_STEPS // 4
        return sizes.smaller(sizes.larger(1, ceil_div(self.rows, self.strands * _UNROLLED * steps)), _MOST_PARTS)

    @property
    def terms(self) -> Size:
        return ceil_div(self.rows, self.parts * self.strands * _UNROLLED) // 3 if self.parts == 1 else 1

    @property
    def _blocks(self) -> Size:
        return ceil_div(self.columns, self.threads // self.strands)

    @property
    def items(self) -> Size:
        return self.parts * self._blocks

    @property
    def cycles(self) -> float:
        return costs.of_a_pass(fixed(self.outer * self.length * self.inner) * self.dtype.itemsize)

    def read(self, operands: Sequence[Place], outer: Index, row: Index, inner: Index, exists: Condition) -> Vec:
        place = operands[0] + ((outer * self.length + row * (self.lanes if self.is_along else 1)) * self.inner + inner)
        return convert(place.load_if(exists, self.lanes, hlo.identity_of(self.combiner, place.dtype)), self.dtype)

    def emit(self, group: Workgroup, operands: Sequence[Place], output: Output) -> None:
        across, combine = self.threads // self.strands, FUNCTIONS[self.combiner]
        part, block = code.unravel(group.number, [self._blocks]) if self.parts != 1 else (0, group.number)
        if self.is_along:
            column, strand = code.unravel(group.thread, [self.strands])
        else:
            strand, column = code.unravel(group.thread, [across])
        column += block * across
        outer, inner = (column, 0) if self.is_along else code.unravel(column * self.lanes, [self.inner])
        exists, turn = fits(column, self.columns, across), self.strands * _UNROLLED
        steps = ceil_div(ceil_div(self.rows, turn), self.parts)

        def add(step: Index, totals: list[Vec]) -> list[Vec]:
            rows = [(part * steps + step) * turn + strand + i * self.strands for i in range(_UNROLLED)]
            terms = [self.read(operands, outer, row, inner, exists & code.less(row, self.rows)) for row in rows]
            return list(map(combine, totals, terms))

        start = Vec.full(hlo.identity_of(self.combiner, self.dtype), self.dtype, self.lanes)
        a, b, c, d = code.fold(0, steps, [start] * _UNROLLED, add)
        total = combine(combine(a, b), combine(c, d))
        total = total.across(combine).pick([0]) if self.is_along else total
        total = group.combine(total, combine, self.strands, 1 if self.is_along else across)
        pixel, channels = outer * self.parts + part, output.epilogue.channels
        at = (pixel, inner) if channels == self.inner else code.unravel(pixel * self.inner + inner, [channels])
        code.branch(exists & code.less(strand, 1), partial(output.write, total, *at))


@dataclass(frozen=True)
class DepthwiseGradient(Reduction):
    """Operands: the image and the output's gradient. It sums over pixels, into [part, tap and channel]."""

    geometry: Geometry = Geometry((), 0)  # noqa: RUF009
    multiplier: int = 1
    name = "depthwise_gradient"

    @property
    def channels(self) -> int:
        return fixed(self.inner) // self.geometry.taps

    @property
    def lanes(self) -> int:
        return channel_lanes(self.unit, self.dtype, self.channels, self.multiplier)

    def read(self, operands: Sequence[Place], outer: Index, row: Index, inner: Index, exists: Condition) -> Vec:
        geometry, (number, channel) = self.geometry, code.unravel(inner, [self.channels])
        corner, tap = geometry.corner(geometry.pixel(row)), geometry.tap(number)
        exists &= geometry.is_inside(corner, tap)
        x = read_channels(operands[0] + (corner.offset + tap.offset), channel, self.multiplier, self.lanes, exists)
        dy = (operands[1] + (row * self.channels + channel)).load_if(exists, self.lanes)
        return convert(x, self.dtype) * convert(dy, self.dtype)
