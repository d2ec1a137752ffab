"""How far a loop's counters get, where that follows from shapes. A list that grows is made that long at the start."""

from collections.abc import Sequence

from opkiln.dialects.stablehlo import attributes, sizes
from opkiln.dialects.stablehlo.mlir import Value
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.dialects.stablehlo.tensor import Tensor, producer
from opkiln.errors import UnsupportedError


def _size(x: Tensor) -> Size | None:
    known = x.as_sizes() if x.dtype.kind == "i" and not x.ndim else None
    return None if known is None else known.item()


class Counters:
    """The variables that start at a size and gain a positive number in each step, read from the trace of one step."""

    def __init__(self, variables: Sequence[Sequence[Tensor]]) -> None:
        """Each has its first value, and those before and after the step."""
        self._counters: dict[Value, tuple[Size, int]] = {}
        for first, x, y in variables:
            op, start = producer(y.value, "add"), _size(first)
            gain = _size(Tensor.of(op.operands[1])) if op and op.operands[0] == x.value else None
            if start is not None and isinstance(gain, int) and gain > 0:
                self._counters[x.value] = start, gain

    def _steps(self, condition: Value) -> Size | None:
        if op := producer(condition, "and"):
            parts = [self._steps(x) for x in op.operands if Tensor.of(x).array != 1]
            known = [part for part in parts if part is not None]
            return sizes.smaller(known[0], known[-1]) if known and known == parts else None
        op = producer(condition, "compare")
        direction = op and attributes.enum_case(op.attributes["comparison_direction"])
        if not op or direction not in ("LT", "LE") or op.operands[0] not in self._counters:
            return None
        (start, gain), bound = self._counters[op.operands[0]], _size(Tensor.of(op.operands[1]))
        return None if bound is None else sizes.larger(0, -((start - bound - (direction == "LE")) // gain))

    def reach(self, index: Tensor, condition: Tensor) -> Size:
        """One more than the last value that `index` has in a step, or 0 if there is no step."""
        if index.value not in self._counters or (steps := self._steps(condition.value)) is None:
            raise UnsupportedError(
                "a list can grow in a loop only at the loop's counter, for a number of steps that follows from shapes"
            )
        start, gain = self._counters[index.value]
        return sizes.choose(steps > 0, start + (steps - 1) * gain + 1, 0)
