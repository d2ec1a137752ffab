"""A filter's taps, dealt out to the phases of a transposed convolution (see `geometry.LhsDilation`)."""

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.geometry import Geometry


def phases_as_groups(w: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """From [taps..., input, output] to [group of each phase, tap of a phase, input, output of a group]."""
    *taps, depth, outputs = w.sizes
    shape, rank = (geometry.phases * groups, geometry.taps, depth, outputs // groups), 2 * len(taps)
    if geometry.phases == groups == 1:
        return hlo.reshape(w, shape)
    filled = hlo.pad(w, (*((0, -axis.real.taps % axis.real.factor) for axis in geometry.axes), (0, 0), (0, 0)))
    split = [size for axis in geometry.axes for size in (axis.taps, axis.real.factor)]
    order = (*range(1, rank, 2), rank + 1, *range(0, rank, 2), rank, rank + 2)
    return hlo.reshape(hlo.transpose(hlo.reshape(filled, (*split, depth, groups, outputs // groups)), order), shape)
