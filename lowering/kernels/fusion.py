"""Finding the elementwise ops that a kernel can do on its way out: bias, sum, activation, requantisation."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import attributes
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.kernels import elementwise
from opkiln.lowering.kernels.code import BOOL
from opkiln.lowering.kernels.epilogue import Epilogue, Step
from opkiln.lowering.rewrites import driver
from opkiln.signature import Array

# A step's code is repeated for each row of a kernel's tile, but only once in a pass.
_MOST_STEPS, _MOST_STEPS_OF_A_PASS = 32, 160
_DEEPEST = 4


class Room(NamedTuple):
    """What a dispatch can take for its epilogue. The last op that is fused may go over this by its operands."""

    tensors: int  # That are read or stored.
    number_bytes: int


class Fusion:
    """The elementwise ops that `start` flows into from `users` on, up to its first user of any other kind.

    In a pass of their own, it also takes in the elementwise ops that flow into those and nowhere else.
    """

    def __init__(self, start: Any, users: Sequence[Any], block: Any, room: Room, is_pass: bool = False) -> None:
        self._start, self._block, self._room, self._is_pass = start, block, room, is_pass
        widths = self._grow(users, _MOST_STEPS_OF_A_PASS)
        if not self._has_room():
            # Ending inside a long formula would store all its parts.
            self._grow(users, min(range(1, len(widths)), key=lambda count: (widths[count], -count)))
        # A kernel stores no truth values, so a comparison is fused only along with all its users.
        while stored := [value for value in self.outputs if Tensor.of(value).dtype == BOOL]:
            self._grow(users, self.ops.index(stored[0].owner.operation))

    def epilogue(self, outputs: Sequence[Any]) -> Epilogue:
        channels = Tensor.of(self._start).shape[-1]
        return Epilogue(tuple(self._steps), tuple(self._index[value] for value in outputs), channels)

    def _grow(self, users: Sequence[Any], most: int) -> list[int]:
        """Take up to `most` ops. Gives how many values would be stored, for each number of them."""
        self._steps = [Step("kernel", Tensor.of(self._start).dtype)]
        self._index = {self._start: 0}
        self.numbers: list[Array] = []
        self.tensors: list[Tensor] = []
        self.ops: list[Any] = []
        self._stored = 0
        # Values from before the kernel that the epilogue works out again, the latest first.
        self.absorbed: list[Any] = []
        waiting, made, widths = driver.in_order(users, self._block), {self._start}, [0]
        # In program order: all that is fused then comes before all that is not, and the dispatch fits between.
        while waiting and len(self.ops) < most and self._has_room() and self._can_fuse(op := waiting[0]):
            self._add(op)
            self.ops.append(op)
            made.add(op.result)
            waiting = driver.in_order([user for user in waiting if user != op] + driver.users(op.result), self._block)
            self._stored = len(made.intersection(value for user in waiting for value in user.operands))
            widths.append(self._stored)
        self.outputs = [op.result for op in self.ops if any(user not in self.ops for user in driver.users(op.result))]
        return widths

    def _has_room(self) -> bool:
        return (
            len(self._steps) <= (_MOST_STEPS_OF_A_PASS if self._is_pass else _MOST_STEPS)
            and len(self.tensors) + self._stored <= self._room.tensors
            and sum(max(4, number.itemsize) for number in self.numbers) <= self._room.number_bytes
        )

    def _can_fuse(self, op: Operation) -> bool:
        return is_elementwise(op) and all(x.value in self._index or self._can_read(x) for x in driver.operands(op))

    def _can_read(self, x: Tensor) -> bool:
        if x.dtype == BOOL:
            return (op := _elementwise_producer(x)) is not None and self._can_fuse(op)
        return elementwise.is_stored(x.dtype) and reading(x) is not None

    def _add(self, op: Operation, depth: int = 0) -> int:
        operands = tuple(self._operand(x, depth) for x in driver.operands(op))
        name = driver.kind(op)
        kind = attributes.enum_case(op.attributes["comparison_direction"]) if name == "compare" else name
        return self._append(op.result, Step(kind, driver.result(op).dtype, operands))

    def _operand(self, x: Tensor, depth: int) -> int:
        if x.value in self._index:
            return self._index[x.value]
        if x.dtype == BOOL or _is_widened(x) or self._is_gathered(x, depth):
            self.absorbed.append(x.value)
            return self._add(x.value.owner.operation, depth + 1)
        step = reading(x)
        assert step
        if (number := driver.uniform_value(x)) is not None and step.kind == "number":
            self.numbers.append(number)
        else:
            self.tensors.append(driver.before_broadcast(x)[0])
        return self._append(x.value, step)

    def _is_gathered(self, x: Tensor, depth: int) -> bool:
        if not self._is_pass or depth >= _DEEPEST or not self._has_room() or len(driver.users(x.value)) > 1:
            return False
        return (op := _elementwise_producer(x)) is not None and self._can_fuse(op)

    def _append(self, value: Any, step: Step) -> int:
        self._index[value] = len(self._steps)
        self._steps.append(step)
        return self._index[value]


def reading(x: Tensor) -> Step | None:
    """How an epilogue reads `x`, unless it is a broadcast that also transposes."""
    number = driver.uniform_value(x)
    if number is not None and not np.isnan(number):
        return Step("number", x.dtype)
    source, axes = driver.before_broadcast(x)
    if source is x:
        return Step("each", x.dtype)
    varying = [axis for axis, size in zip(axes, source.shape, strict=True) if size != 1]
    if varying != sorted(varying):
        return None
    runs = []
    for varies, group in itertools.groupby(range(x.ndim - 1), lambda axis: axis in varying):
        if varies and (run := list(group)):
            period = product(x.shape[run[-1] + 1 : -1])
            runs.append((period, product(x.shape[run[0] : run[-1] + 1]) if run[0] else None))
    return Step("channel" if x.ndim - 1 in varying else "all", x.dtype, runs=tuple(runs))


def is_elementwise(op: Operation) -> bool:
    """Whether an epilogue can hold it."""
    name = driver.kind(op)
    if name not in elementwise.NAMES:
        return False
    operands, result = driver.operands(op), driver.result(op)
    if name == "compare" and "TOTALORDER" in str(op.attributes.get("compare_type", "")):
        return False
    return all(x.ndim == result.ndim for x in operands) and elementwise.supports(name, operands[-1].dtype, result.dtype)


def _elementwise_producer(x: Tensor) -> Operation | None:
    return driver.producer_if(x, is_elementwise)


def _is_widened(x: Tensor, depth: int = _DEEPEST) -> bool:
    """Whether `x` is a few cheap ops away from a narrower tensor, which is then the one to read."""
    if not depth or (op := _elementwise_producer(x)) is None:
        return False
    source, *others = driver.operands(op)
    first, *rest = (step and step.kind for step in map(reading, (source, *others)))
    if first != "each" or source.dtype == BOOL or {"each", None} & set(rest):
        return False
    return source.dtype.itemsize < x.dtype.itemsize or _is_widened(source, depth - 1)
