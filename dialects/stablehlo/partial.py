"""Values that are known but for the open batch: a shape such as [batch, 7, 7, 64], and what is computed from it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkiln.signature import Array, DType

FIXED, TIMES_BATCH, UNKNOWN = 0, 1, 2


class Partial(NamedTuple):
    """Each element is its value, or its value times the batch, or unknown, as its kind says."""

    values: Array
    kinds: Array

    @classmethod
    def fixed(cls, array: Array) -> "Partial":
        return cls(array, np.broadcast_to(np.int8(FIXED), array.shape))


def moved(move: Callable[..., Any], operands: Sequence[Partial]) -> Partial:
    """After a function that only rearranges elements."""
    values, kinds = (np.asarray(move(*arrays)) for arrays in zip(*operands, strict=True))
    return Partial(values, kinds)


def computed(name: str, fold: Callable[..., Any], operands: Sequence[Partial], dtype: DType) -> Partial:
    """After the elementwise StableHLO op of that name."""
    values, kinds = zip(*operands, strict=True)
    with np.errstate(all="ignore"):
        result = np.asarray(fold(*values)).astype(dtype)
        # Anything narrower or inexact would not stay a multiple of the batch.
        exact = _exact_kinds(name, values, kinds) if dtype.kind == "i" and dtype.itemsize >= 4 else UNKNOWN
    is_fixed = sum(kinds) == FIXED
    return Partial(result, np.broadcast_to(np.where(is_fixed, FIXED, exact), result.shape).astype(np.int8))


def _exact_kinds(name: str, values: Sequence[Array], kinds: Sequence[Array]) -> Any:
    if name in ("convert", "negate"):
        return kinds[0]
    if name == "multiply":
        return np.minimum(kinds[0] + kinds[1], UNKNOWN)
    if name in ("add", "subtract"):
        return np.where(kinds[0] == kinds[1], kinds[0], UNKNOWN)
    if name in ("divide", "remainder"):
        divides = (kinds[0] == TIMES_BATCH) & (kinds[1] == FIXED) & (values[1] != 0) & (values[0] % values[1] == 0)
        return np.where(divides, TIMES_BATCH if name == "divide" else FIXED, UNKNOWN)
    if name == "select":
        return np.where(kinds[0] == FIXED, np.where(values[0], kinds[1], kinds[2]), UNKNOWN)
    return UNKNOWN


def reduced(combiner: str, fold: Callable[[Array], Any], x: Partial, axes: tuple[int, ...]) -> Partial:
    opens = x.kinds.sum(axes)
    kinds = np.minimum(opens, UNKNOWN) if combiner == "multiply" else np.where(opens, UNKNOWN, FIXED)
    return Partial(np.asarray(fold(x.values)), np.asarray(kinds, np.int8))
