"""Moves and elementwise passes: any run of pads, slices, transposes, reversals and broadcasts, and concatenation."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from opkiln.dialects.stablehlo.sizes import Size, fixed, product
from opkiln.lowering.algorithms.geometry import coordinates
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Condition, Index, Vec, ceil_div
from opkiln.lowering.kernels.gpu import costs
from opkiln.lowering.kernels.gpu.kernel import GpuKernel, Output, ThreadKernel, Workgroup, fits
from opkiln.lowering.kernels.gpu.memory import Place
from opkiln.lowering.kernels.views import Span

_SIDE = 32  # Of a transpose's tile.


def _read(
    source: Place, spans: Sequence[Span], at: Sequence[Index], pad_value: int, lanes: int, exists: Condition
) -> Vec:
    places = list(zip(spans, at, strict=True))
    is_inside = code.every(code.within(i - span.low, span.high - span.low) for span, i in places if not span.is_whole)
    pad = np.array(pad_value, f"i{source.dtype.itemsize}").view(source.dtype)
    return (source + sum(i * span.pitch for span, i in places)).load_if(is_inside & exists, lanes, pad)


@dataclass(frozen=True)
class Copy(ThreadKernel):
    """Operand: the source, from the view's offset on."""

    spans: tuple[Span, ...]
    pad_value: int  # As bits.
    lanes: int
    name = "copy"
    fuses = False

    @property
    def count(self) -> Size:
        return product(span.size for span in self.spans) // self.lanes

    def emit_thread(self, index: Index, operands: Sequence[Place], output: Output) -> None:
        at = coordinates(index * self.lanes, [span.size for span in self.spans])
        (output.memory + index * self.lanes).store(_read(operands[0], self.spans, at, self.pad_value, self.lanes, True))


@dataclass(frozen=True)
class Transpose(GpuKernel):
    """A copy whose source runs along another axis. Tiles are turned in shared memory, so both sides move in runs."""

    spans: tuple[Span, ...]
    pad_value: int
    axis: int
    name = "transpose"
    fuses = False

    @property
    def _grid(self) -> list[Size]:
        turned = (self.axis, len(self.spans) - 1)
        return [ceil_div(span.size, _SIDE if i in turned else 1) for i, span in enumerate(self.spans)]

    @property
    def items(self) -> Size:
        return product(self._grid)

    @property
    def cycles(self) -> float:
        return costs.of_a_pass(8 * _SIDE**2 * fixed(self.items))

    def emit(self, group: Workgroup, operands: Sequence[Place], output: Output) -> None:
        shape, corner = [span.size for span in self.spans], coordinates(group.number, self._grid)
        # The odd pitch puts a column's elements in different banks.
        memory, pitch = group.shared(_SIDE * (_SIDE + 1), operands[0].dtype, 1), _SIDE + 1
        (slow, fast), turns = code.unravel(group.thread, [_SIDE]), range(0, _SIDE, self.threads // _SIDE)

        def element(row: Index, column: Index) -> tuple[list[Index], Condition]:
            at = list(corner)
            at[self.axis], at[-1] = at[self.axis] * _SIDE + row, at[-1] * _SIDE + column
            return at, code.every(fits(at[i], shape[i], _SIDE) for i in (self.axis, -1))

        places = [element(fast, slow + turn) for turn in turns]
        values = [_read(operands[0], self.spans, at, self.pad_value, 1, exists) for at, exists in places]
        for turn, value in zip(turns, values, strict=True):
            (memory + (fast * pitch + slow) + turn).store(value)
        group.barrier()
        for turn in turns:
            (at, exists), value = element(slow + turn, fast), (memory + (slow * pitch + fast) + turn * pitch).load(1)
            code.branch(exists, partial((output.memory + code.ravel(at, shape[1:])).store, value))


@dataclass(frozen=True)
class Concatenate(ThreadKernel):
    """Operands: the parts, each as [pixel, channel]."""

    pixels: Size
    widths: tuple[Size, ...]
    lanes: int
    name = "concatenate"

    @property
    def count(self) -> Size:
        return self.pixels * (sum(self.widths) // self.lanes)

    def emit_thread(self, index: Index, operands: Sequence[Place], output: Output) -> None:
        pixel, channel = coordinates(index * self.lanes, [self.pixels, sum(self.widths)])
        value, firsts = Vec.full(0, operands[0].dtype, self.lanes), itertools.accumulate((0, *self.widths))
        # Not a tree of branches: in SPIR-V, IREE merges two sides that look alike, and the first then wins.
        for source, width, first in zip(operands, self.widths, firsts, strict=False):
            is_here = len(operands) == 1 or code.within(channel - first, width)
            value = (source + (pixel * width + channel - first)).load_if(is_here, self.lanes, value)
        output.write(value, pixel, channel)


@dataclass(frozen=True)
class Elementwise(Concatenate):
    """With one part, it does nothing but its epilogue."""

    name = "elementwise"
