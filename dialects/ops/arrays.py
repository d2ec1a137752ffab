"""Ops that move data without computing on it."""

from opkiln.dialects import hlo
from opkiln.dialects.attributes import Pairs
from opkiln.dialects.declare import Anything, KnownPairs, op
from opkiln.dialects.hlo import Tensor
from opkiln.errors import require


def require_paddings(x: Tensor, paddings: Pairs) -> None:
    listed = [list(edge) for edge in paddings]
    require(len(paddings) == x.ndim, f"paddings must have a pair for each axis of {x}, got {listed}")
    require(all(min(edge) >= 0 for edge in paddings), f"paddings must not be negative, got {listed}")


@op
def Identity(input: Anything) -> Tensor:
    """The input, unchanged."""
    return input


@op
def Pad(input: Anything, paddings: KnownPairs) -> Tensor:
    """Pad each axis with zeros."""
    require_paddings(input, paddings)
    return hlo.pad(input, paddings)
