"""The rewrites that give kernels to the ops that are one pass over their data: moves, resizes and reductions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opkiln.dialects.stablehlo import composites, hlo, resizing, sizes
from opkiln.dialects.stablehlo.attributes import Window
from opkiln.dialects.stablehlo.composites import recognised
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.resampling import resampled
from opkiln.lowering.kernels import calls, code, elementwise
from opkiln.lowering.kernels.calls import call, is_worth_a_kernel
from opkiln.lowering.kernels.code import INT64
from opkiln.lowering.kernels.cpu import reduction, search
from opkiln.lowering.kernels.cpu.concatenate import Concatenate
from opkiln.lowering.kernels.cpu.convolutions import emit_resample, narrowest
from opkiln.lowering.kernels.cpu.copy import MOVES, Copy, View
from opkiln.lowering.kernels.cpu.gather import Gather
from opkiln.lowering.kernels.cpu.max_gradient import MaxGradient
from opkiln.lowering.kernels.cpu.top_k import LAST_INDEX, TopK
from opkiln.lowering.kernels.cpu.units import INT32, VectorUnit
from opkiln.lowering.layers import Image
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.algebra import inline_composite
from opkiln.lowering.rewrites.driver import Declined, Rewrite, rewrite

# A dispatch has room for few bindings.
_MOST_PARTS = 8
# More, added in a row, would lose accuracy.
_MOST_TERMS = 128


@dataclass(frozen=True)
class MemoryOps:
    unit: VectorUnit

    def rewrites(self) -> list[Rewrite]:
        return [
            *map(rewrite("composite"), (self.resample, self.blend, self.top_k, self.max_gradient, self.inline)),
            rewrite(*MOVES)(self.copy),
            rewrite("concatenate")(self.concatenate),
            rewrite("gather", "dynamic_gather")(self.gather),
            rewrite("reduce")(self.reduce),
        ]

    def inline(self, op: Operation) -> Tensor | Sequence[Tensor] | None:
        """A composite that no kernel has taken may hold ops that one can. A resize waits for its mirror pad."""
        return None if _is_mirrored(op) else inline_composite.replace(op)

    def resample(self, op: Operation) -> Tensor | None:
        if _is_mirrored(op) or not (found := resampled(driver.result(op))):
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

    def max_gradient(self, op: Operation) -> Tensor | None:
        if not (found := recognised(y := driver.result(op), composites.MAX_GRADIENT)):
            return None
        (x, dy), settings = found
        window = replace(Window.dense(x.ndim - 2), strides=settings["strides"], padding=settings["padding"])
        image = Image(x.shape, settings["taps"], window)
        kernel = MaxGradient(image.geometry, image.batch, image.channels, code.LINE // max(4, y.dtype.itemsize))
        return call(kernel, [x, dy], y.shape, y.dtype)

    def copy(self, op: Operation) -> Tensor | None:
        """A kernel for the last of a run of moves."""
        y, users = driver.result(op), driver.users(op.result)
        if y.dtype.kind in "bc" or 0 in y.shape or not y.ndim or (y.is_open and not is_worth_a_kernel(y)):
            return None
        is_repeat = driver.kind(op) in driver.BROADCASTS
        if is_repeat and not (is_worth_a_kernel(y) and all(driver.kind(user) in driver.RESHAPES for user in users)):
            return None
        readers = [driver.result(user) for user in users if driver.kind(user) in set(MOVES) - set(driver.BROADCASTS)]
        passed_by = [z for z in readers if View.of(z).source.value not in (z.value, y.value)]
        if len(passed_by) == len(users) or (view := View.of(y)).source is y:
            return None
        spans, size = view.merged(), product(view.source.shape)
        if view.offset == 0 and spans[0].size == 1 and spans[1:] == ((size, 1, 0, size),):
            return hlo.reshape(view.source, y.shape)
        kernel = Copy(self.unit, spans, y.dtype.itemsize, view.pad_value or 0)
        return call(kernel, [view.source], y.shape, y.dtype, view.offset)

    def concatenate(self, op: Operation) -> Tensor | None:
        y, axis = driver.result(op), op.attributes["dimension"].value
        parts = [x for x in driver.operands(op) if 0 not in x.shape]
        if not is_worth_a_kernel(y) or not elementwise.is_stored(y.dtype):
            return None
        if len(parts) > _MOST_PARTS:
            groups = [parts[i : i + _MOST_PARTS] for i in range(0, len(parts), _MOST_PARTS)]
            return hlo.concatenate([hlo.concatenate(xs, axis) if xs[1:] else xs[0] for xs in groups], axis)
        widths = tuple(product(x.shape[axis:]) for x in parts)
        kernel = Concatenate(self.unit.lanes(y.dtype), product(y.shape[:axis]), widths)
        return hlo.reshape(call(kernel, parts, (*y.shape[:axis], sum(widths)), y.dtype), y.shape)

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

    def reduce(self, op: Operation) -> Tensor | None:
        """The last run of reduced axes goes to a kernel. What is left is a reduction again."""
        (x, start), combiner = driver.operands(op), driver.combiner(op)
        axes = sorted(op.attributes["dimensions"])
        is_plain = combiner in reduction.COMBINERS and x.dtype in elementwise.DTYPES
        if not axes or not is_plain or start.array != hlo.identity_of(combiner, x.dtype) or 0 in x.shape:
            return None
        first = end = axes[-1] + 1
        while first - 1 in axes:
            first -= 1
        if not (is_worth_a_kernel(x) or calls.is_result(x)):
            return None
        outer, length, inner = map(product, (x.shape[:first], x.shape[first:end], x.shape[end:]))
        kernel = reduction.Reduction(self.unit, combiner, outer, length, sizes.fixed(inner), x.dtype)
        parts = () if kernel.parts == 1 else (kernel.parts,)
        y = call(kernel, [narrowest(x, x.dtype)], (*x.shape[:first], *parts, inner), x.dtype)
        left = tuple(axis for axis in axes if axis < first) + (first,) * len(parts)
        return hlo.reshape(hlo.reduce(y, combiner, left), driver.result(op).shape)


def _is_mirrored(op: Operation) -> bool:
    """Whether only mirror pads read it, whose kernels can do it too."""
    readers = [resampled(driver.result(user)) if user.name == op.name else None for user in driver.users(op.result)]
    return bool(readers) and all(found and found[0].value != op.result for found in readers)
