"""Fusing the elementwise ops after a kernel into it: bias, sum, ReLU, requantisation, and their like."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opkiln.dialects import hlo
from opkiln.dialects.hlo import Tensor
from opkiln.lowering.kernels import elementwise
from opkiln.lowering.kernels.code import Index, Pointer, Vec
from opkiln.lowering.rewrites import driver
from opkiln.signature import Array, DType

# A step's code is repeated for each row of a tile, and a dispatch has room for few bindings.
_MOST_STEPS, _MOST_TENSORS = 32, 12
_PART = 16  # A line of floats.


@dataclass(frozen=True)
class Step:
    """One value of an epilogue: the kernel's own, an elementwise op on earlier ones, or one that is read.

    Those that are read are a `number` (a dispatch constant, so that layers which differ only in their scales
    share code), or a tensor with one element in `all`, one for each `channel`, or one for `each` element.
    """

    kind: Literal["kernel", "number", "all", "channel", "each"] | str
    dtype: DType
    operands: tuple[int, ...] = ()


@dataclass(frozen=True)
class Epilogue:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    channels: int
    # Whether results are too large to be of use in the cache.
    streams: bool = False


class Fusion:
    """The elementwise ops that a kernel's result flows into, up to its first user of any other kind."""

    def __init__(self, start: Any, fuses: bool) -> None:
        self._shape = Tensor.of(start).shape
        self._steps = [Step("kernel", Tensor.of(start).dtype)]
        self._index = {start: 0}
        self.numbers: list[Array] = []
        self.tensors: list[Tensor] = []
        self.ops: list[Any] = []
        # Values from before the kernel that the epilogue works out again, the latest first.
        self.absorbed: list[Any] = []
        computed, waiting = [start], driver.users(start)
        # In program order: all that is fused then comes before all that is not, and the dispatch fits between.
        while waiting and fuses:
            op = _first(waiting)
            if not self._can_fuse(op):
                break
            self._add(op)
            self.ops.append(op)
            computed.append(op.result)
            waiting = [user for user in waiting if user != op] + driver.users(op.result)
        self.outputs = [value for value in computed if any(user not in self.ops for user in driver.users(value))]
        self.epilogue = Epilogue(
            tuple(self._steps), tuple(self._index[value] for value in self.outputs), self._shape[-1] or 1
        )

    def _can_fuse(self, op: Any) -> bool:
        if len(self._steps) > _MOST_STEPS or len(self.tensors) > _MOST_TENSORS or not _is_elementwise(op):
            return False
        # Any other broadcast would have to be written out in full, which IREE's own fusion avoids.
        others = [x for x in driver.operands(op) if x.value not in self._index]
        return all(self._reading(x) and x.dtype in elementwise.DTYPES for x in others)

    def _reading(self, x: Tensor) -> str | None:
        number = driver.uniform_value(x)
        if number is not None and not np.isnan(number):
            return "number"
        source, axes = driver.before_broadcast(x)
        varying = [axis for axis, size in zip(axes, source.shape, strict=True) if size != 1]
        if source is x:
            return "each"
        return "all" if not varying else "channel" if varying == [x.ndim - 1] else None

    def _add(self, op: Any) -> int:
        operands = tuple(self._operand(x) for x in driver.operands(op))
        return self._append(op.result, Step(driver.kind(op), driver.result(op).dtype, operands))

    def _operand(self, x: Tensor) -> int:
        if x.value in self._index:
            return self._index[x.value]
        if self._is_widened(x):
            self.absorbed.append(x.value)
            return self._add(x.value.owner.operation)
        reading = self._reading(x)
        assert reading
        if (number := driver.uniform_value(x)) is not None and reading == "number":
            self.numbers.append(number)
        else:
            self.tensors.append(driver.before_broadcast(x)[0])
        return self._append(x.value, Step(reading, x.dtype))

    def _is_widened(self, x: Tensor, depth: int = 4) -> bool:
        """Whether `x` is a few cheap ops away from a narrower tensor, which is then the one to read."""
        op = x.value.owner
        if not depth or not hasattr(op, "operation") or not _is_elementwise(op.operation):
            return False
        source, *others = driver.operands(op)
        if self._reading(source) != "each" or any(self._reading(other) in ("each", None) for other in others):
            return False
        return source.dtype.itemsize < x.dtype.itemsize or self._is_widened(source, depth - 1)

    def _append(self, value: Any, step: Step) -> int:
        self._index[value] = len(self._steps)
        self._steps.append(step)
        return self._index[value]


def _first(ops: Sequence[Any]) -> Any:
    first = ops[0]
    for op in ops[1:]:
        first = op if op.is_before_in_block(first) else first
    return first


def _is_elementwise(op: Any) -> bool:
    name = driver.kind(op)
    if name not in (*hlo.UNARY, *hlo.BINARY, *elementwise.CASTS):
        return False
    source, result = Tensor.of(op.operands[0]), driver.result(op)
    return source.shape == result.shape and elementwise.supports(name, source.dtype, result.dtype)


class Output:
    """Where a kernel puts its results, seen as [pixel, channel]. They pass through the epilogue."""

    def __init__(
        self,
        epilogue: Epilogue,
        numbers: Sequence[Any],
        tensors: Sequence[Pointer],
        results: Sequence[Pointer],
    ) -> None:
        self._epilogue, self._results = epilogue, results
        supplies = {"number": iter(numbers), **dict.fromkeys(("all", "channel", "each"), iter(tensors))}
        self._sources: list[Any] = [next(supplies[s.kind]) if s.kind in supplies else None for s in epilogue.steps]

    @property
    def memory(self) -> Pointer:
        """The result itself, for kernels that fuse no epilogue."""
        return self._results[0]

    def write(self, vector: Vec, pixel: Index, channel: Index) -> None:
        # Streaming branches, which a long vector survives only with a power of two lanes.
        lanes = vector.lanes
        size = _PART if self._epilogue.streams and lanes & (lanes - 1) else lanes
        parts = {start: vector.pick(range(start, min(start + size, lanes))) for start in range(0, lanes, size)}
        for start, part in parts.items():
            self._write(part, pixel, channel + start)

    def _write(self, vector: Vec, pixel: Index, channel: Index) -> None:
        element, lanes = pixel * self._epilogue.channels + channel, vector.lanes
        values: list[Vec] = []
        for step, source in zip(self._epilogue.steps, self._sources, strict=True):
            match step.kind:
                case "kernel":
                    values.append(vector)
                case "number":
                    values.append(Vec.splat(source, step.dtype, lanes))
                case "all":
                    values.append(source.repeat(lanes))
                case "channel" | "each":
                    values.append((source + (channel if step.kind == "channel" else element)).load(lanes))
                case _:
                    values.append(self._compute(step, [values[i] for i in step.operands]))
        for result, index in zip(self._results, self._epilogue.outputs, strict=True):
            self.store(result + element, values[index])

    def store(self, place: Pointer, vector: Vec) -> None:
        if self._epilogue.streams:
            place.stream(vector)
        else:
            place.store(vector)

    def prefetch(self, pixel: Index, channel: Index, lanes: int) -> None:
        """Start fetching what `write` will touch."""
        element = pixel * self._epilogue.channels + channel
        reads = [
            source for step, source in zip(self._epilogue.steps, self._sources, strict=True) if step.kind == "each"
        ]
        for pointers, write in ((reads, False), ([] if self._epilogue.streams else self._results, True)):
            for pointer in pointers:
                (pointer + element).prefetch_run(lanes, write)

    def _compute(self, step: Step, operands: list[Vec]) -> Vec:
        if step.kind in elementwise.CASTS:
            return elementwise.CASTS[step.kind](operands[0], step.dtype)
        function = (elementwise.ANY_DTYPE | elementwise.FLOATS_ONLY)[step.kind]
        if step.kind in ("maximum", "minimum"):
            return function(*operands, b_is_number=self._epilogue.steps[step.operands[1]].kind == "number")
        return function(*operands)
