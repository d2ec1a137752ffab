"""The shapes of one call: whether the arguments fit a module's open sizes, and how large its results then are."""

import json
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt

from opkiln.errors import InvalidValueError, blame, require
from opkiln.signature import TensorSpec, format_shape

RESULT_SIZES = "result_sizes"
Shapes = tuple[tuple[int, ...], ...]


def open_sizes(specs: Sequence[TensorSpec], shapes: Shapes) -> tuple[int | None, list[int]]:
    """The batch if that is open, and all the open sizes in order, with the batch among them only once."""
    batch, found = None, []
    for spec, shape in zip(specs, shapes, strict=True):
        if batch is None and spec.shape[:1] == (None,) and shape:
            found.append(batch := shape[0])
        expected = [batch if size is None and not axis else size for axis, size in enumerate(spec.shape)]
        with blame(f"input {spec.name!r}"):
            fits = len(shape) == len(expected) and all(a in (None, b) for a, b in zip(expected, shape, strict=True))
            require(fits, f"expected shape {format_shape(expected)}, got {list(shape)}")
            own = [size for want, size in zip(expected, shape, strict=True) if want is None]
            require(0 not in own, f"only the batch may be an open size of 0, got shape {list(shape)}")
        found += own
    return batch, found


def integers(values: Sequence[int]) -> Any:
    """As the arguments of a module's function."""
    arguments = rt.VmVariantList(len(values))
    for value in values:
        arguments.push_int(value)
    return arguments


class ResultShapes:
    def __init__(self, specs: Sequence[TensorSpec], context: Any, function: Any) -> None:
        """Before module format 4 there was no such function, and every open size was the batch."""
        self._specs, self._context, self._function = specs, context, function

    def __call__(self, variables: Sequence[int]) -> Shapes:
        sizes = iter(self._ask(variables) if self._function else [*variables] * sum(len(s.shape) for s in self._specs))
        return tuple(tuple(next(sizes) if size is None else size for size in spec.shape) for spec in self._specs)

    def _ask(self, variables: Sequence[int]) -> Any:
        self._context.invoke(self._function, integers(variables), answer := rt.VmVariantList(0))
        if broken := answer.get_variant(0):
            message = json.loads(self._function.reflection["rules"])[broken - 1]
            raise InvalidValueError("".join(p if isinstance(p, str) else str(answer.get_variant(p)) for p in message))
        return map(answer.get_variant, range(1, len(answer)))
