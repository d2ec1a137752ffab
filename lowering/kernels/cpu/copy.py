"""Any run of pads, slices, transposes, reversals and broadcasts, in one parallel pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed, product
from opkiln.lowering.algorithms.geometry import coordinates
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop, smaller
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.units import VectorUnit
from opkiln.lowering.kernels.views import Span


@dataclass(frozen=True)
class Copy(CpuKernel):
    """Operand: the source, from the view's offset on. An item is a row of the result, or a band of rows."""

    unit: VectorUnit
    spans: tuple[Span, ...]
    itemsize: int
    pad_value: int
    name = "copy"
    fuses = False

    @cached_property
    def across(self) -> int | None:
        """The axis that is contiguous in the source, if this is a plain transpose that moves it off the end."""
        if self.spans[-1].pitch == 1 or not all(span.is_whole for span in self.spans):
            return None
        return next((i for i, span in enumerate(self.spans) if span.pitch == 1 and span.size != 1), None)

    @cached_property
    def lanes(self) -> int:
        if self.spans[-1].pitch == 1:
            return code.LINE // self.itemsize
        return 1 if self.across is None else min(self.unit.width // self.itemsize, 16)

    @cached_property
    def counts(self) -> list[Size]:
        """Items along each axis but the last."""
        return [ceil_div(s.size, self.lanes if i == self.across else 1) for i, s in enumerate(self.spans[:-1])]

    @property
    def cycles(self) -> float:
        rows = product(span.size for span in self.spans[:-1])
        return fixed(rows * (4 + ceil_div(self.spans[-1].size, self.lanes) * 4))

    def nontemporal(self, input_bytes: Size, output_bytes: Size, cycles: Size) -> Size:
        # The slices of a split are each small, but together as large as their source.
        return super().nontemporal(input_bytes, sizes.larger(input_bytes, output_bytes), cycles)

    @property
    def items(self) -> Size:
        return product(self.counts)

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        bits = np.dtype(f"i{self.itemsize}")
        source, result = (replace(pointer, dtype=bits) for pointer in (operands[0], output.memory))
        for outer, first, end in code.rows(start, stop, self.counts[-1]):
            leading = coordinates(outer, self.counts[:-1])
            for row in loop(first, end):
                at = [*leading, row]
                if self.across is not None:
                    size = self.spans[self.across].size
                    at[self.across] = smaller(at[self.across] * self.lanes, sizes.larger(0, size - self.lanes))
                places = list(zip(self.spans, at, strict=False))
                origin = source + sum((i * span.pitch for span, i in places), 0)
                target = result + code.ravel([*at, 0], [span.size for span in self.spans[1:]])
                if self.across is not None:
                    for band, height in code.cover(sizes.smaller(self.spans[self.across].size, self.lanes), self.lanes):
                        self._transpose(origin + band, target, self.across, band, height)
                    continue
                inside = code.every(code.within(i - s.low, s.high - s.low) for s, i in places if not s.is_whole)
                code.branch(
                    inside,
                    partial(self._copy, origin, target, output),
                    partial(self._fill, target, self.spans[-1].size),
                )

    def _fill(self, target: Pointer, count: Size) -> None:
        code.fill(target, count, self.pad_value, self.unit.lanes(target.dtype))

    def _copy(self, source: Pointer, target: Pointer, output: Output) -> None:
        size, pitch, low, high = self.spans[-1]
        self._fill(target, low)
        source, target, count = source + low * pitch, target + low, high - low

        def by_lines() -> None:
            # Whole lines of the target, between two ends that overlap them.
            for end in (0, count - self.lanes):
                (target + end).store((source + end).load(self.lanes))
            skipped = (code.LINE - target.address % code.LINE) // self.itemsize
            for start in loop(skipped, count - self.lanes, self.lanes):
                output.store(target + start, (source + start).load(self.lanes))

        def by_vectors() -> None:
            for start, width in code.cover(count, self.lanes):
                (target + start).store((source + start * pitch).load(width))

        code.branch(pitch == 1 and code.holds(count >= 8 * self.lanes), by_lines, by_vectors)
        self._fill(target + count, size - high)

    def _transpose(self, source: Pointer, target: Pointer, across: int, band: Index, height: int) -> None:
        last, target_pitch = self.spans[-1], product(span.size for span in self.spans[across + 1 :])
        target += band * target_pitch
        for start, width in code.cover(last.size, self.lanes):
            count = 1 << (width - 1).bit_length()
            lines = [(source + (start + min(i, width - 1)) * last.pitch).load(height) for i in range(count)]
            # Each perfect shuffle rotates the bits of an element's index by one place.
            weave = [i + half * height for i in range(height) for half in (0, 1)]
            for _ in range(count.bit_length() - 1):
                pairs = zip(lines[: count // 2], lines[count // 2 :], strict=True)
                lines = [a.pick(part, b) for a, b in pairs for part in (weave[:height], weave[height:])]
            whole = Vec.join(lines)
            rows = [whole.pick(range(row * count, row * count + width)) for row in range(height)]
            for row, vector in enumerate([Vec.join(rows)] if target_pitch == width else rows):
                (target + (row * target_pitch + start)).store(vector)
