"""Softmax and its logarithm along the last axis, in one pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Size, fixed, product
from opkiln.dialects.stablehlo.tensor import Tensor, producer
from opkiln.lowering.kernels import code, exponentials
from opkiln.lowering.kernels.calls import call
from opkiln.lowering.kernels.code import Index, Vec, ceil_div
from opkiln.lowering.kernels.elementwise import convert
from opkiln.lowering.kernels.gpu import costs
from opkiln.lowering.kernels.gpu.kernel import GpuKernel, Output, Workgroup, fits
from opkiln.lowering.kernels.gpu.memory import Place
from opkiln.lowering.kernels.gpu.units import common_lanes, power_above
from opkiln.lowering.kernels.selection import narrowest
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import Declined, rewrite
from opkiln.signature import dtypes

(_FLOAT32,) = dtypes("float32")
# The vectors that a thread keeps in registers. It reads a longer row again, from the cache.
_MOST_KEPT = 8
# One workgroup would take too long over a longer row.
_LONGEST = 1 << 17


@dataclass(frozen=True)
class Softmax(GpuKernel):
    rows: Size
    length: Size
    is_log: bool
    name = "softmax"

    @property
    def _lanes(self) -> int:
        return common_lanes(4, self.length)

    @property
    def _strands(self) -> int:
        """Threads that share a row."""
        vectors = self.length // self._lanes
        return max(power_above(vectors, 8), power_above(ceil_div(vectors, 4), self.threads))

    @property
    def terms(self) -> Size:
        return ceil_div(self.length, self._lanes * self._strands)

    @property
    def items(self) -> Size:
        return ceil_div(self.rows, self.threads // self._strands)

    @property
    def cycles(self) -> float:
        return costs.of_a_pass(8 * fixed(self.rows * self.length))

    def emit(self, group: Workgroup, operands: Sequence[Place], output: Output) -> None:
        lanes, strands, source = self._lanes, self._strands, operands[0]
        row, strand = code.unravel(group.number * self.threads + group.thread, [strands])
        is_kept = isinstance(self.terms, int) and self.terms <= _MOST_KEPT

        def locate(step: Index) -> tuple[Index, code.Condition]:
            column = strand * lanes + step * strands * lanes
            return column, fits(row, self.rows, self.threads // strands) & fits(column, self.length, strands * lanes)

        def load(step: Index) -> Vec:
            column, exists = locate(step)
            return convert((source + (row * self.length + column)).load_if(exists, lanes, -float("inf")), _FLOAT32)

        kept = list(map(load, range(fixed(self.terms)))) if is_kept else []

        def read(step: Index) -> Vec:
            return kept[step] if isinstance(step, int) and kept else load(step)

        def reduce(term: Callable[[Vec], Vec], combine: Callable[[Vec, Vec], Vec], start: float) -> Vec:
            first = [Vec.full(start, _FLOAT32, lanes)]
            (own,) = code.fold(0, self.terms, first, lambda i, total: [combine(total[0], term(read(i)))], is_kept)
            return group.combine(own.across(combine).pick([0]), combine, strands).pick([0] * lanes)

        largest = reduce(lambda x: x, Vec.maximum, -float("inf"))
        total = reduce(lambda x: exponentials.exponential(x - largest), Vec.__add__, 0)
        scale = exponentials.log(total) if self.is_log else total.like(1) / total
        for step in range(len(kept)) or code.loop(0, self.terms):
            shifted, (column, exists) = read(step) - largest, locate(step)
            y = shifted - scale if self.is_log else exponentials.exponential(shifted) * scale
            code.branch(exists, partial(output.write, y, row, column))


def _operands(x: Tensor | None, kind: str) -> list[Tensor] | None:
    op = None if x is None else producer(x.value, kind)
    return None if op is None else driver.operands(op)


def _reduced(column: Tensor, combiner: str, function: str | None = None) -> Tensor | None:
    """The tensor that was reduced along its last axis, if `column` repeats that result, or a function of it."""
    x, axes = driver.before_broadcast(column)
    if [axis for axis, size in zip(axes, x.shape, strict=True) if size != 1] != [
        axis for axis, size in enumerate(column.shape[:-1]) if size != 1
    ]:
        return None
    for kind in (*driver.RESHAPES, function, *driver.RESHAPES):
        if kind and (found := _operands(x, kind)):
            x, function = found[0], None if kind == function else function
    if function or (op := producer(x.value, "reduce")) is None or driver.combiner(op) != combiner:
        return None
    source, start = driver.operands(op)
    is_plain = list(op.attributes["dimensions"]) == [source.ndim - 1] and start.array == hlo.identity_of(
        combiner, x.dtype
    )
    return source if is_plain and source.shape == column.shape else None


def _same(a: Tensor | None, b: Tensor) -> bool:
    return a is not None and bool(a.value == b.value)


@rewrite("divide", "subtract")
def fuse_softmax(op: Operation) -> Tensor | None:
    (first, second), y, is_log = driver.operands(op), driver.result(op), driver.kind(op) == "subtract"
    if y.dtype != _FLOAT32 or not y.ndim or 0 in y.shape:
        return None
    powers = _reduced(second, "add", "log" if is_log else None)
    if not (shifted := _operands(powers, "exponential")) or not _same(shifted[0] if is_log else powers, first):
        return None
    if not (parts := _operands(shifted[0], "subtract")) or not _same(_reduced(parts[1], "maximum"), parts[0]):
        return None
    if sizes.proves(y.shape[-1] > _LONGEST):
        raise Declined(f"a row of {y.shape[-1]} is too long for one workgroup")
    return call(Softmax(product(y.shape[:-1]), y.shape[-1], is_log), [narrowest(parts[0], y.dtype)], y.shape, y.dtype)
