"""Measuring how far results are from the expected ones. Needs no compiler."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opkiln.signature import Array

# Quantized values that are rounded from floats may be off by one in fewer than one element of this many.
VALUES_PER_MISS = 100
_MOST_CELLS = 32  # Along one side of a view.
_MOST_VIEWS = 4


@dataclass(frozen=True)
class Tolerance:
    """What one output is allowed. By default, nothing."""

    relative: float = 0  # Of the largest finite magnitude in the expected output.
    rounded: bool = False  # Whether it holds quantized values that are rounded from floats.
    # For each element, a further limit of its own.
    limits: Array | None = field(default=None, compare=False, repr=False)

    def distance(self, expected: Array) -> float:
        """How far any one element may be off."""
        if not self.relative:
            return float(self.rounded)
        sizes = abs(expected.astype(np.complex128))
        return self.relative * float(sizes[np.isfinite(sizes)].max(initial=0))


@dataclass(frozen=True)
class View:
    """Where an output differs, seen along two of its axes. A cell shows the worst of the elements behind it."""

    caption: str
    rows: tuple[str, ...]  # Of digits: 0 equal, 1 close enough, 2 too far, 3 a NaN or an infinity on one side only.


@dataclass(frozen=True)
class Verdict:
    error: float = 0  # As a multiple of the tolerance, so that up to 1 passes.
    detail: str = ""
    views: tuple[View, ...] = ()
    quantized: int = 0  # How many elements were rounded from floats,
    misses: int = 0  # and how many of those are off.


def judge(results: Sequence[Array], expected: Sequence[Array], tolerances: Sequence[Tolerance]) -> Verdict:
    """The verdict on the worst output."""
    if len(results) != len(expected):
        return Verdict(math.inf, f"{len(results)} outputs, expected {len(expected)}")
    verdicts = list(itertools.starmap(_judge, zip(results, expected, tolerances, strict=True)))
    index, worst = max(enumerate(verdicts), key=lambda pair: pair[1].error)
    return replace(
        worst,
        detail=worst.detail and f"output {index}: {worst.detail}",
        quantized=sum(verdict.quantized for verdict in verdicts),
        misses=sum(verdict.misses for verdict in verdicts),
    )


def _judge(got: Array, want: Array, tolerance: Tolerance) -> Verdict:
    got, want = np.asarray(got), np.asarray(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return Verdict(math.inf, f"{got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}")
    quantized = want.size * tolerance.rounded
    with np.errstate(all="ignore"):
        differs = np.asarray((got != want) & ~((got != got) & (want != want)))
        if not (count := int(differs.sum())):
            return Verdict(quantized=quantized)
        distances = np.where(differs, abs(got.astype(np.complex128) - want.astype(np.complex128)), 0)
        is_finite, own_limits = np.isfinite(distances), math.inf if tolerance.limits is None else tolerance.limits
        limits = np.broadcast_to(np.fmin(tolerance.distance(want), own_limits, dtype=np.float64), want.shape)
        distances[~is_finite] = math.inf
        errors = np.where(differs, np.where(limits > 0, distances / limits, math.inf), 0)
    # 64-bit integers that differ can be the same float.
    are_worst = differs & (errors == errors.max())
    worst = tuple(np.argwhere(are_worst & (distances == distances[are_worst].max()))[0].tolist())
    error = float(errors[worst])
    allowed = f"{limits[worst]:.3g} is allowed" if limits[worst] else "no error is allowed"
    if tolerance.rounded:
        # One miss in a small output says nothing about the share: `outcomes.pooled` judges that over all of an op.
        most = max(1, (want.size - 1) // VALUES_PER_MISS)
        error, allowed = count / most if error <= 1 else math.inf, f"{most} may be off by 1"
    detail = f"{count} of {want.size} differ; at {list(worst)} got {got[worst]!s}, expected {want[worst]!s}; {allowed}"
    views: tuple[View, ...] = ()
    if error > 1:
        views = _views(differs.astype(np.uint8) + (errors > 1) + ~is_finite)
    return Verdict(error, detail, views, quantized, count * tolerance.rounded)


def _views(levels: Array) -> tuple[View, ...]:
    """One for each two axes that are next to each other, since the layout is not known here."""
    axes = [axis for axis, size in enumerate(levels.shape) if size > 1]
    views = []
    for pair in [axes[i : i + 2] for i in range(max(1, len(axes) - 1))][-_MOST_VIEWS:]:
        cells = np.atleast_2d(levels.max(tuple(axis for axis in range(levels.ndim) if axis not in pair)))
        for side, size in enumerate(cells.shape):
            count = min(size, _MOST_CELLS)
            cells = np.maximum.reduceat(cells, np.arange(count) * size // count, side)
        directions = ("down", "across")[2 - len(pair) :]
        parts = [f"axis {axis} ({levels.shape[axis]}) {way}" for axis, way in zip(pair, directions, strict=True)]
        views.append(View(", ".join(parts) or "one element", tuple("".join(map(str, row)) for row in cells)))
    return tuple(views)
