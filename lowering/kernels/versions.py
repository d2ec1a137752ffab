"""Multiversioning: where no one kernel suits all the sizes that a call may bring, a few that it picks from."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.kernels import costs
from opkiln.lowering.kernels.kernel import Kernel
from opkiln.lowering.kernels.samples import Sample, specialised

_K = TypeVar("_K", bound=Kernel)
# Searching is slow, so only every so many samples propose a kernel.
_SEARCH_STEP = 3


class Version(NamedTuple, Generic[_K]):
    kernel: _K
    is_taken: Size = 1


def choose_versions(
    best_at: Callable[[Sample], _K], cost: Callable[[_K], float], samples: Sequence[Sample], measure: Size, most: int
) -> list[Version[_K]]:
    """Up to `most` kernels that between them are nearly the best at every sample. A call picks one by `measure`."""
    samples = sorted(samples, key=lambda sample: fixed(specialised(measure, sample)))
    options = list(dict.fromkeys(map(best_at, samples[::-_SEARCH_STEP])))
    # A difference that is small beside a dispatch does not show.
    times = {k: [cost(specialised(k, sample)) + costs.DISPATCH_CYCLES for sample in samples] for k in options}
    least = [min(column) for column in zip(*times.values(), strict=True)]

    def loss(kernels: Sequence[_K]) -> float:
        """A mean of the slowdowns in which the worst count most."""
        ratios = [min(times[k][i] for k in kernels) / best for i, best in enumerate(least)]
        return float((sum(ratio**8 for ratio in ratios) / len(ratios)) ** (1 / 8))

    subsets = (subset for count in range(1, most + 1) for subset in itertools.combinations(options, count))
    chosen = min(subsets, key=lambda subset: loss(subset) * costs.LEAST_VERSION_GAIN ** len(subset))
    winners = [min(chosen, key=lambda k: times[k][i]) for i in range(len(samples))]
    marks = [fixed(specialised(measure, sample)) for sample in samples]
    is_past = [1, *(measure > math.isqrt(a * b) for a, b in itertools.pairwise(marks)), 0]
    shares = [a - b for a, b in itertools.pairwise(is_past)]
    return [
        Version(kernel, sum(share for share, winner in zip(shares, winners, strict=True) if winner == kernel))
        for kernel in dict.fromkeys(winners)
    ]
