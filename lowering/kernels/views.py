"""A run of pads, slices, transposes, reversals and broadcasts, as one strided window on its source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Size, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.kernels.code import ceil_div
from opkiln.lowering.rewrites import driver

MOVES = (*driver.PADS, "transpose", "reverse", *driver.SLICES, *driver.BROADCASTS)


class Span(NamedTuple):
    """An axis of the result. Its elements from `low` to `high` come from the source, and the rest are pad_value."""

    size: Size
    pitch: Size
    low: Size
    high: Size

    @property
    def is_whole(self) -> bool:
        return (self.low, self.high) == (0, self.size)

    def select(self, start: Size, step: int, size: Size, is_inside: bool) -> "Span":
        if is_inside and self.is_whole:
            return Span(size, self.pitch * step, 0, size)
        low, high = (sizes.smaller(size, sizes.larger(0, ceil_div(edge - start, step))) for edge in self[2:])
        return Span(size, self.pitch * step, low, high)


@dataclass(frozen=True)
class View:
    """A tensor as a strided window on another."""

    source: Tensor
    spans: tuple[Span, ...]
    offset: Size = 0
    pad_value: int | None = None  # As bits.

    @classmethod
    def of(cls, x: Tensor, depth: int = 8) -> "View":
        op = x.value.owner
        if depth and getattr(op, "name", "").removeprefix("stablehlo.") in MOVES:
            operand = Tensor.of(op.operands[0])
            if view := cls.of(operand, depth - 1)._then(op) or cls.of(operand, 0)._then(op):
                return view
        return cls(x, tuple(Span(size, product(x.shape[i + 1 :]), 0, size) for i, size in enumerate(x.shape)))

    @property
    def is_whole(self) -> bool:
        """Whether it has no padding."""
        return all(span.is_whole for span in self.spans)

    def _then(self, op: Operation) -> "View | None":
        name, shape, pad_value = driver.kind(op), driver.result(op).shape, self.pad_value
        if name == "transpose":
            return replace(self, spans=tuple(self.spans[axis] for axis in op.attributes["permutation"]))
        if name == "reverse":
            return self._reversed(list(op.attributes["dimensions"]))
        if name in driver.BROADCASTS:
            return self._repeated(list(op.attributes["broadcast_dimensions"]), shape)
        if name in driver.SLICES:
            if (found := driver.slicing(op)) is None:
                return None
            starts, steps = found
        else:
            value, (edges, gaps) = Tensor.of(op.operands[1]).array, driver.padding(op)
            pad_value = None if value is None else int(value.view(f"i{value.itemsize}"))
            if pad_value is None or self.pad_value not in (None, pad_value) or any(gaps):
                return None
            starts, steps = [-low for low, _ in edges], [1] * len(shape)
        places = list(zip(self.spans, starts, steps, shape, strict=True))
        spans = tuple(span.select(start, step, size, name in driver.SLICES) for span, start, step, size in places)
        return View(
            self.source, spans, self.offset + sum(span.pitch * start for span, start, _, _ in places), pad_value
        )

    def _reversed(self, axes: list[int]) -> "View":
        spans = [
            Span(size, -pitch, size - high, size - low) if axis in axes else Span(size, pitch, low, high)
            for axis, (size, pitch, low, high) in enumerate(self.spans)
        ]
        offset = self.offset + sum(self.spans[axis].pitch * (self.spans[axis].size - 1) for axis in axes)
        return replace(self, spans=tuple(spans), offset=offset)

    def _repeated(self, axes: list[int], shape: Sequence[Size]) -> "View | None":
        if not self.is_whole:
            return None
        pitches = {axis: span.pitch for axis, span in zip(axes, self.spans, strict=True) if span.size != 1}
        return replace(self, spans=tuple(Span(n, pitches.get(axis, 0), 0, n) for axis, n in enumerate(shape)))

    def merged(self) -> tuple[Span, ...]:
        """The same with as few axes as can be, but at least two."""
        merged: list[Span] = []
        for span in self.spans:
            if merged and span.is_whole and (span.size == 1 or merged[-1].pitch == span.size * span.pitch):
                outer = merged.pop()
                pitch = outer.pitch if span.size == 1 else span.pitch
                span = Span(outer.size * span.size, pitch, outer.low * span.size, outer.high * span.size)
            merged.append(span)
        return (*[Span(1, 1, 0, 1)] * (2 - len(merged)), *merged)
