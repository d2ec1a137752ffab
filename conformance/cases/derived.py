"""Edge cases, which come from an op's own case generator when its choices are bent one way."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opkiln.conformance.cases.case import Case, is_rejected
from opkiln.conformance.cases.draw import CaseGenerator, Draw
from opkiln.conformance.cases.seeded import seeded_rng, weights
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import FLOATS, Array, DType, as_dtype

_TRIES = 16


class _Plain(Draw):
    """Takes float32 where it can, which no device may refuse, and no empty batch by chance."""

    def dtype(self, options: Sequence[DType]) -> DType:
        return as_dtype("float32") if as_dtype("float32") in options else self.one_of(*options)

    def batch(self) -> int:
        return self.between(1, 3)


class _NoBatch(_Plain):
    def batch(self) -> int:
        return 0


class _EmptyAxis(_Plain):
    def extent(self, rank: int = 2) -> int:
        return 0 if self.chance(0.4) else super().extent(rank)


class _NoRoom(_Plain):
    """An extent is how many places a window has within its image, so with none the window is the larger."""

    def extent(self, rank: int = 2) -> int:
        return 0


class _Ones(_Plain):
    def batch(self) -> int:
        return 1

    def extent(self, rank: int = 2) -> int:
        return 1

    def channels(self) -> int:
        return 1


class _Extremes(_Plain):
    def dtype(self, options: Sequence[DType]) -> DType:
        return self.one_of(*([dtype for dtype in options if dtype.kind in "iu"] or options))

    def array(self, shape: Sequence[int], dtype: Any) -> Array:
        array = super().array(shape, dtype)
        if array.dtype.kind not in "iu":
            return array
        limits = np.iinfo(array.dtype)
        return np.asarray(self.rng.choice(np.array([limits.min, limits.max], array.dtype), array.shape))


class _NotFinite(_Plain):
    def data(self, shape: Sequence[int], dtype: Any) -> Array:
        array = self.array(shape, dtype)
        if array.dtype in FLOATS:
            for place, value in zip(self.rng.permutation(array.size), (np.nan, np.inf, -np.inf), strict=False):
                array.flat[place] = value
        return array


def _is_empty(case: Case) -> bool:
    return any(x.size == 0 for x in case.operands.values())


def _has_wide_window(case: Case) -> bool:
    return "padding" in OPS[case.op].parameters and all(x.size for x in case.arrays)


def _has_no_room(case: Case) -> bool:
    is_windowed = "padding" in OPS[case.op].parameters and not _is_empty(case)
    return is_windowed and (case.expected is None or case.expected[0].size == 0)


def _has_extremes(case: Case) -> bool:
    integers = [x for x in case.operands.values() if x.dtype.kind in "iu"]
    return any({np.iinfo(x.dtype).min, np.iinfo(x.dtype).max} <= set(x.ravel().tolist()) for x in integers)


def _is_not_finite(case: Case) -> bool:
    return any(x.size > 3 and x.dtype in FLOATS and np.isnan(x).any() for x in case.operands.values())


# How the draws are bent, and how to tell that the case generator went along.
_EDGES: dict[str, tuple[type[Draw], Callable[[Case], bool]]] = {
    "empty-batch": (_NoBatch, _is_empty),
    "empty-axis": (_EmptyAxis, _is_empty),
    "wide-window": (_NoRoom, _has_wide_window),
    "empty-output": (_NoRoom, _has_no_room),
    "ones": (_Ones, lambda case: True),
    "extreme-codes": (_Extremes, _has_extremes),
    "not-finite": (_NotFinite, _is_not_finite),
}


def edges(op: str, generate: CaseGenerator, seed: int) -> Iterator[Case]:
    """One case for each edge that the op has."""
    for name, (bent, is_at_edge) in _EDGES.items():
        for index in range(_TRIES):
            draw = bent(seeded_rng(seed, f"{op} {name}", index), large=False)
            if case := _case(op, f"edge-{name}", generate, draw, is_at_edge):
                yield case
                break
    if op == "Conv2D":
        yield _once_wrong("stride2-225", (1, 225, 225, 3), (3, 32), strides=[1, 2, 2, 1], padding="VALID")
        for layout, shape in (("NHWC", (1, 32, 32, 16)), ("NCHW", (1, 16, 32, 32))):
            yield _once_wrong(f"padded-{layout}", shape, (16, 16), strides=[1] * 4, padding="SAME", data_format=layout)


def _case(op: str, name: str, generate: CaseGenerator, draw: Draw, is_at_edge: Callable[[Case], bool]) -> Case | None:
    """A bent draw can be invalid, so it counts only if the op takes it."""
    try:
        arguments = generate(draw)
    except (ValueError, IndexError, ArithmeticError):  # Such as picking an index along an empty axis.
        return None
    if not is_at_edge(Case(op, name, arguments, None)) or is_rejected(op, arguments):
        return None
    case = Case.from_reference(op, name, arguments, weights(op, draw))
    return case if is_at_edge(case) else None


def _once_wrong(name: str, image: Sequence[int], channels: Sequence[int], **attributes: Any) -> Case:
    """A 3x3 convolution that IREE's CUDA code has got wrong. Whole numbers keep it small in a bundle."""
    rng = seeded_rng(0, name, 0)
    x, taps = (rng.integers(-2, 3, shape).astype(np.float32) for shape in (image, (3, 3, *channels)))
    return Case.from_reference("Conv2D", f"edge-{name}", {"input": x, "filter": taps, **attributes})
