"""Sample values for open sizes, at which a cost model can judge a plan."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import BATCH, Shape, Symbolic
from opkiln.lowering.rewrites.driver import Declined

_T = TypeVar("_T")
Sample = Mapping[str, int]
# From the least to the most that users bring: of a batch alone, of a length, and of each side of an image.
_RANGES = ((1, 128), (4, 50_000), (5, 1200))
_COUNT = 19


def _parts(value: Any) -> Iterable[Any]:
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return value if isinstance(value, tuple | list) else ()


def variables_in(value: Any) -> set[str]:
    """Of a size, or of all those in nested dataclasses and sequences."""
    return sizes.variables_of(value) if isinstance(value, Symbolic) else set().union(*map(variables_in, _parts(value)))


def specialised(value: _T, sample: Sample) -> _T:
    """The same description or kernel, with numbers for its open sizes."""
    if isinstance(value, Symbolic):
        number: _T = sizes.evaluate(value, sample)
        return number
    parts = _parts(value)
    new = [specialised(part, sample) for part in parts]
    if all(a is b for a, b in zip(parts, new, strict=True)):
        return value
    kind: Any = type(value)
    rebuilt: _T = kind(new) if kind in (tuple, list) else kind(*new)
    return rebuilt


def samples(shapes: Iterable[Shape], *others: Any) -> list[Sample]:
    """From small to large, those at which all of `shapes` have elements. They cover the variables of `others` too."""
    shapes = list(shapes)
    if not (names := sorted(variables_in([shapes, others]))):
        return [{}]
    for options in _series(names):
        if found := [sample for sample in options if all(min(specialised(s, sample), default=1) > 0 for s in shapes)]:
            return found
    raise Declined("no usual values of the open sizes give its tensors elements")


def _series(names: list[str]) -> Iterator[list[Sample]]:
    """The batch stays 1 beside other open sizes. Later series are for sizes such as `n1 - n2` and `batch // 256`."""
    others = [name for name in names if name != BATCH]
    values = sorted(set(np.geomspace(*_RANGES[min(len(others), 2)], _COUNT).round().astype(int).tolist()))
    yield [{BATCH: 1} | dict.fromkeys(others or names, value) for value in values]
    for order in (names, names[::-1]):
        yield [{name: value << (8 + place) for place, name in enumerate(order)} for value in values]
