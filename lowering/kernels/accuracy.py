"""Which operands need the plain sum of products, because a fast algorithm would show in the result.

Winograd's algorithms add values up before they multiply, so each result is rounded at the scale of its neighbours.
That is as good as the plain sum only for dense values of like size. docs/ops.md states what is promised.
"""

from typing import Any, NamedTuple

import numpy as np

from opkiln.lowering.kernels.code import Pointer, Vec
from opkiln.signature import Array

# Values are dominated by a few if their magnitudes add up to no more than this many times the largest.
FEW = 4
# Multiples of one part in this many count as whole numbers, since their plain sums are exact too.
_FINEST_FRACTION = 16
# The most that a pixel's norm may be, over that of the average pixel of any window in its patch. On even data, the
# worst filters use up an eighth of their tolerance.
_MOST_CONTRAST = 6.5
# Below this, squares may have underflowed.
_LEAST_ENERGY = 1e-30


def is_dominated(largest: Any, magnitude: Any) -> Any:
    """From arrays or from vectors. Zeros alone are not, since every algorithm gives 0 for them."""
    return (magnitude > 0) & (magnitude <= largest * FEW)


def can_be_fit(terms: int) -> bool:
    """In a shorter window, a few values would dominate even in noise."""
    return terms >= 6 * FEW


def least_energy(brightest: Vec, magnitude: Vec, taps: int) -> Vec:
    """What a window must have, in a patch with a pixel of that energy, or sum of squares. It is 0 only for zeros."""
    return (brightest * (taps / _MOST_CONTRAST**2)).maximum(
        magnitude.minimum(magnitude.like(_LEAST_ENERGY), True), True
    )


def is_fit(magnitude: Vec, energy: Vec, least: Vec) -> Vec:
    """Whether a window is bright and even enough for Winograd's algorithm not to show."""
    # So many equal values have a squared magnitude of so many times their energy. Overflow gives a NaN here.
    return (energy - least >= 0) & (magnitude * magnitude >= energy * (FEW + 0.1))


class Summary(NamedTuple):
    """Of the weights of each filter: arrays where they are constants, and else vectors with a lane for each."""

    low: Any
    high: Any
    magnitude: Any  # The sum of magnitudes.
    fraction: Any  # 0 for whole numbers.

    @classmethod
    def of_filters(cls, weights: Array) -> "Summary":
        """From [..., weight, filter]."""
        x = weights.astype(np.float32, copy=False)
        return cls(x.min(-2), x.max(-2), abs(x).sum(-2), _fraction(x).max(-2))

    @classmethod
    def of_one(cls, weights: Vec) -> "Summary":
        return cls(weights, weights, abs(weights), _fraction(weights))

    @classmethod
    def load(cls, place: Pointer, pitch: int, lanes: int) -> "Summary":
        return cls(*((place + i * pitch).load(lanes) for i in range(len(cls._fields))))

    def store(self, place: Pointer, pitch: int) -> None:
        for i, vector in enumerate(self):
            (place + i * pitch).store(vector)

    def merged(self, other: "Summary") -> "Summary":
        """Of vectors. A NaN may be passed over, since it reaches the result anyway."""
        low, high = self.low.minimum(other.low, is_number=True), self.high.maximum(other.high, is_number=True)
        return Summary(low, high, self.magnitude + other.magnitude, self.fraction + other.fraction)

    @property
    def needs_plain_sum(self) -> Any:
        """Whether a filter counts, selects or blurs. Its users rely on exact zeros and whole numbers."""
        is_special = (self.fraction <= 0) | (self.low >= 0) | (self.high <= 0)
        is_sparse = is_dominated(self.high, self.magnitude) | is_dominated(-self.low, self.magnitude)
        return (is_special & (self.magnitude > 0)) | is_sparse


def _fraction(weights: Any) -> Any:
    steps = weights * _FINEST_FRACTION
    return abs(steps - steps.round())


def any_needs_plain_sum(weights: Array) -> bool:
    """For constants, as [..., weight, filter]."""
    with np.errstate(all="ignore"):
        return bool(Summary.of_filters(weights).needs_plain_sum.any())
