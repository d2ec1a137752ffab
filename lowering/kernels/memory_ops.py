"""The rewrites that give kernels to the ops that are one pass over their data, on any target."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from opkiln.dialects.stablehlo import composites, hlo
from opkiln.dialects.stablehlo.attributes import Window
from opkiln.dialects.stablehlo.composites import recognised
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Size, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.resampling import resampled
from opkiln.lowering.kernels import calls, elementwise
from opkiln.lowering.kernels.calls import call, is_worth_a_kernel
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.lowering.kernels.selection import narrowest
from opkiln.lowering.kernels.views import MOVES, View
from opkiln.lowering.layers import Image
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.algebra import inline_composite
from opkiln.lowering.rewrites.driver import Rewrite
from opkiln.signature import DType

# A dispatch has room for few bindings.
_MOST_PARTS = 8


class MemoryOps(ABC):
    def formulas(self) -> list[Rewrite]:
        """For runs of ops that have a kernel as a whole, before their parts get any."""
        return []

    @abstractmethod
    def rewrites(self) -> list[Rewrite]: ...

    @abstractmethod
    def copy_kernel(self, view: View) -> Kernel: ...

    @abstractmethod
    def concatenate_kernel(self, pixels: Size, widths: tuple[Size, ...], dtype: DType) -> Kernel: ...

    @abstractmethod
    def reduction_kernel(
        self, combiner: str, outer: Size, length: Size, inner: Size, dtype: DType
    ) -> tuple[Kernel, Size]:
        """From [outer, length, inner] to [outer, part, inner], and the number of parts."""

    @abstractmethod
    def pass_back(self, image: Image, x: Tensor, dy: Tensor) -> Tensor:
        """The gradient of a max pool."""

    def max_gradient(self, op: Operation) -> Tensor | None:
        if not (found := recognised(driver.result(op), composites.MAX_GRADIENT)):
            return None
        (x, dy), settings = found
        window = replace(Window.dense(x.ndim - 2), strides=settings["strides"], padding=settings["padding"])
        return self.pass_back(Image(x.shape, settings["taps"], window), x, dy)

    def inline(self, op: Operation) -> Tensor | Sequence[Tensor] | None:
        """A composite that no kernel has taken may hold ops that one can. A resize waits for its mirror pad."""
        return None if is_mirrored(op) else inline_composite.replace(op)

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
        return call(self.copy_kernel(view), [view.source], y.shape, y.dtype, view.offset)

    def concatenate(self, op: Operation) -> Tensor | None:
        y, axis = driver.result(op), op.attributes["dimension"].value
        parts = [x for x in driver.operands(op) if 0 not in x.shape]
        if not is_worth_a_kernel(y) or not elementwise.is_stored(y.dtype):
            return None
        if len(parts) > _MOST_PARTS:
            groups = [parts[i : i + _MOST_PARTS] for i in range(0, len(parts), _MOST_PARTS)]
            return hlo.concatenate([hlo.concatenate(xs, axis) if xs[1:] else xs[0] for xs in groups], axis)
        widths = tuple(product(x.shape[axis:]) for x in parts)
        kernel = self.concatenate_kernel(product(y.shape[:axis]), widths, y.dtype)
        return hlo.reshape(call(kernel, parts, (*y.shape[:axis], sum(widths)), y.dtype), y.shape)

    def reduce(self, op: Operation) -> Tensor | None:
        """The last run of reduced axes goes to a kernel. What is left is a reduction again."""
        (x, start), combiner = driver.operands(op), driver.combiner(op)
        axes = sorted(op.attributes["dimensions"])
        is_plain = combiner in ("add", "maximum", "minimum") and x.dtype in elementwise.DTYPES
        if not axes or not is_plain or start.array != hlo.identity_of(combiner, x.dtype) or 0 in x.shape:
            return None
        first = end = axes[-1] + 1
        while first - 1 in axes:
            first -= 1
        if not (is_worth_a_kernel(x) or calls.is_result(x)):
            return None
        outer, length, inner = map(product, (x.shape[:first], x.shape[first:end], x.shape[end:]))
        kernel, count = self.reduction_kernel(combiner, outer, length, inner, x.dtype)
        parts = () if count == 1 else (count,)
        y = call(kernel, [narrowest(x, x.dtype)], (*x.shape[:first], *parts, inner), x.dtype)
        left = tuple(axis for axis in axes if axis < first) + (first,) * len(parts)
        return hlo.reshape(hlo.reduce(y, combiner, left), driver.result(op).shape)


def is_mirrored(op: Operation) -> bool:
    """Whether only mirror pads read it, whose kernels can do it too."""
    readers = [resampled(driver.result(user)) if user.name == op.name else None for user in driver.users(op.result)]
    return bool(readers) and all(found and found[0].value != op.result for found in readers)
