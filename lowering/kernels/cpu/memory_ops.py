"""Choosing kernels for the ops that are one pass over their data: moves, resizes, reductions and the like."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opkiln.dialects.stablehlo import composites, hlo
from opkiln.dialects.stablehlo.attributes import Window
from opkiln.dialects.stablehlo.composites import recognised
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.kernels import code, elementwise
from opkiln.lowering.kernels.code import INT64
from opkiln.lowering.kernels.cpu import reduction
from opkiln.lowering.kernels.cpu.concatenate import Concatenate
from opkiln.lowering.kernels.cpu.copy import MOVES, Copy, View
from opkiln.lowering.kernels.cpu.gather import Gather
from opkiln.lowering.kernels.cpu.max_gradient import MaxGradient
from opkiln.lowering.kernels.cpu.planner import Planner, narrowest, spatial
from opkiln.lowering.kernels.cpu.top_k import LAST_INDEX, TopK
from opkiln.lowering.kernels.cpu.units import INT32
from opkiln.lowering.kernels.launch import is_worth_a_kernel, outer_sizes
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.algebra import inline_composite
from opkiln.lowering.rewrites.driver import Rewrite, rewrite
from opkiln.lowering.rewrites.resampling import resampling

# A dispatch has room for few bindings.
_MOST_PARTS = 8
# More, added in a row, would lose accuracy.
_MOST_TERMS = 128


@dataclass(frozen=True)
class MemoryOps:
    planner: Planner

    def rewrites(self) -> list[Rewrite]:
        return [
            rewrite("composite")(self._resample),
            rewrite("composite")(self._blend),
            rewrite("composite")(self._largest),
            rewrite("composite")(self._max_gradient),
            rewrite(*MOVES)(self._move),
            rewrite("concatenate")(self._join),
            rewrite("gather", "dynamic_gather")(self._take),
            rewrite("reduce")(self._reduce),
        ]

    def _resample(self, op: Operation) -> Tensor | None:
        is_last = any(user.name != op.name or not resampling(driver.result(user)) for user in driver.users(op.result))
        if not is_last or not (found := resampling(driver.result(op))):
            return None
        source, (rows, columns), blends = found
        lowered = self.planner.resample(source, rows, columns, None, blends)
        return lowered[0] if lowered else None

    def _largest(self, op: Operation) -> Tensor | Sequence[Tensor] | None:
        if not (found := recognised(y := driver.result(op), composites.TOP_K)):
            return None
        ((keys,), _) = found
        if keys.dtype.itemsize > 4 or None in keys.shape[1:]:
            return inline_composite.replace(op)
        kernel = TopK(self.planner.unit.lanes(INT32), *outer_sizes(y, y.ndim - 1), keys.size(-1), y.size(-1))
        entries = self.planner.launcher.call(kernel, [keys], y.shape, INT64)
        return hlo.convert(LAST_INDEX - hlo.binary("and", entries, LAST_INDEX), y.dtype)

    def _max_gradient(self, op: Operation) -> Tensor | None:
        if not (found := recognised(y := driver.result(op), composites.MAX_GRADIENT)):
            return None
        (x, dy), settings = found
        window = replace(Window.dense(x.ndim - 2), strides=settings["strides"], padding=settings["padding"])
        geometry = Geometry.of(spatial(x), x.size(-1), settings["taps"], window)
        kernel = MaxGradient(geometry, x.shape[0], x.size(-1), code.LINE // max(4, y.dtype.itemsize))
        return self.planner.launcher.call(kernel, [x, dy], y.shape, y.dtype)

    def _move(self, op: Operation) -> Tensor | None:
        """A kernel for the last of a run of moves."""
        y, users = driver.result(op), driver.users(op.result)
        if y.dtype.kind in "bc" or 0 in y.shape or not y.ndim:
            return None
        is_repeat = driver.kind(op) in driver.BROADCASTS
        if is_repeat and not (is_worth_a_kernel(y) and all(driver.kind(user) in driver.RESHAPES for user in users)):
            return None
        readers = [driver.result(user) for user in users if driver.kind(user) in set(MOVES) - set(driver.BROADCASTS)]
        passed_by = [z for z in readers if View.of(z).source.value not in (z.value, y.value)]
        if len(passed_by) == len(users) or (view := View.of(y)).source is y:
            return None
        is_open, spans = None in y.shape, view.merged()
        size = product(view.source.shape)
        if view.offset == 0 and spans[0].size == 1 and spans[1:] == ((size, 1, 0, size),):
            return hlo.reshape(view.source, y.shape)
        kernel = Copy(
            self.planner.unit, None if is_open else 1, size * is_open, spans, y.dtype.itemsize, view.pad_value or 0
        )
        return self.planner.launcher.call(kernel, [view.source], y.shape, y.dtype, view.offset)

    def _join(self, op: Operation) -> Tensor | None:
        y, axis = driver.result(op), op.attributes["dimension"].value
        parts = [x for x in driver.operands(op) if 0 not in x.shape]
        if not is_worth_a_kernel(y) or not elementwise.is_stored(y.dtype) or None in y.shape[axis:]:
            return None
        if len(parts) > _MOST_PARTS:
            groups = [parts[i : i + _MOST_PARTS] for i in range(0, len(parts), _MOST_PARTS)]
            return hlo.concatenate([hlo.concatenate(xs, axis) if xs[1:] else xs[0] for xs in groups], axis)
        widths = tuple(math.prod(map(x.size, range(axis, y.ndim))) for x in parts)
        kernel = Concatenate(self.planner.unit.lanes(y.dtype), *outer_sizes(y, axis), widths)
        return hlo.reshape(self.planner.launcher.call(kernel, parts, (*y.shape[:axis], sum(widths)), y.dtype), y.shape)

    def _take(self, op: Operation) -> Tensor | None:
        (x, indices, *_), y, form = driver.operands(op), driver.result(op), driver.gather_form(op)
        if None in indices.shape or form is None or form[0] != (form[1],) or None in x.shape[form[1] :]:
            return None
        if (axis := form[1]) == x.ndim - 1 or not is_worth_a_kernel(y) or not elementwise.is_stored(y.dtype):
            return None
        if not np.can_cast(indices.dtype, INT64):
            return None
        return self._by_table(x, axis, y, [hlo.clip(hlo.convert(indices, INT64), 0, x.size(axis) - 1)])

    def _blend(self, op: Operation) -> Tensor | Sequence[Tensor] | None:
        if not (found := recognised(y := driver.result(op), composites.BLEND)):
            return None
        (x, indices, weights), settings = found
        indices = hlo.convert(indices, INT64)
        if weights.size(1) > _MOST_TERMS:
            return inline_composite.replace(op)
        return self._by_table(x, settings["axis"], y, [indices, weights], terms=weights.size(1))

    def _by_table(self, x: Tensor, axis: int, y: Tensor, tables: list[Tensor], terms: int = 0) -> Tensor:
        count, pixels = product(tables[0].shape) // max(1, terms), product(x.shape[axis + 1 : -1])
        lanes = self.planner.unit.lanes(y.dtype) * (4 if terms else 1)
        kernel = Gather(lanes, *outer_sizes(x, axis), x.size(axis), count, pixels, x.size(-1), terms)
        return self.planner.launcher.call(kernel, [x, *tables], y.shape, y.dtype)

    def _reduce(self, op: Operation) -> Tensor | None:
        """The last run of reduced axes goes to a kernel. What is left is a reduction again."""
        (x, start), combiner = driver.operands(op), driver.combiner(op)
        axes = sorted(op.attributes["dimensions"])
        is_plain = combiner in reduction.COMBINERS and x.dtype in elementwise.DTYPES
        if not axes or not is_plain or start.array != hlo.identity_of(combiner, x.dtype) or 0 in x.shape:
            return None
        first = end = axes[-1] + 1
        while first - 1 in axes and x.shape[first - 1] is not None:
            first -= 1
        if first == end or None in x.shape[1:] or not (is_worth_a_kernel(x) or self.planner.launcher.made(x)):
            return None
        length, inner = (math.prod(map(x.size, part)) for part in (range(first, end), range(end, x.ndim)))
        kernel = reduction.Reduction(self.planner.unit, combiner, *outer_sizes(x, first), length, inner, x.dtype)
        parts = (kernel.parts,) if kernel.parts > 1 else ()
        source = narrowest(x, x.dtype)
        y = self.planner.launcher.call(kernel, [source], (*x.shape[:first], *parts, inner), x.dtype)
        left = tuple(axis for axis in axes if axis < first) + (first,) * len(parts)
        return hlo.reshape(hlo.reduce(y, combiner, left), driver.result(op).shape)
