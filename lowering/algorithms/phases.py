"""A filter's taps, dealt out to the phases of a transposed convolution (see `geometry.LhsDilation`)."""

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.layers import Image


def with_phases(image: Image, allowed: bool = True) -> Image:
    """Phases serve an lhs dilation only where the window is dense. Along other axes the zeros are written."""
    window = image.window
    steps = zip(window.lhs_dilation, window.strides, window.rhs_dilation, image.taps, strict=True)
    kept = tuple(n if allowed and s == d == 1 and n <= k else 1 for n, s, d, k in steps)
    gaps = tuple(n // k - 1 for n, k in zip(window.lhs_dilation, kept, strict=True))
    return image.padded((), 0, (*gaps, 0)).with_window(lhs_dilation=kept)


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
