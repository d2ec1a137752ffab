"""Arithmetic on shapes, axes and masks that are known at compile time, as gradients do it."""

from typing import Annotated, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import KnownInt, KnownValues, Values, op
from opkiln.dialects.tensorflow.ops.rules import INDICES, INT32, INT64, common_dtype, require_dtype
from opkiln.signature import DTYPES, INTEGERS, DType, format_shape

_SHAPE = KnownValues((1,), open=True, dtypes=INDICES)
ShapeValues = Annotated[Values, _SHAPE]
Integers = Annotated[Values, KnownValues((1,), dtypes=INTEGERS)]


class ReducedAxes(NamedTuple):
    r0: Tensor
    r1: Tensor


class Difference(NamedTuple):
    out: Tensor
    idx: Tensor


@op
def BroadcastArgs(s0: ShapeValues, s1: ShapeValues) -> Tensor:
    """The shape that two shapes broadcast to."""
    return hlo.convert(hlo.of_sizes(hlo.broadcast_shape(s0.flat, s1.flat)), common_dtype(s0=s0, s1=s1))


@op
def BroadcastGradientArgs(s0: ShapeValues, s1: ShapeValues) -> ReducedAxes:
    """For each of two shapes that were broadcast, the axes to sum its gradient over."""
    rank, dtype = len(hlo.broadcast_shape(s0.flat, s1.flat)), common_dtype(s0=s0, s1=s1)
    padded = [(1,) * (rank - len(s.flat)) + s.flat for s in (s0, s1)]
    axes = [[axis for axis, size in enumerate(sizes) if size == 1 and s0.flat != s1.flat] for sizes in padded]
    return ReducedAxes(*(hlo.constant(listed, dtype) for listed in axes))


@op
def ConcatOffset(concat_dim: KnownInt, shape: Annotated[list[Values], _SHAPE]) -> list[Tensor]:
    """Where tensors of these shapes start in their concatenation."""
    require(len(shape) >= 2, f"shape must hold at least two shapes, got {len(shape)}")
    dtype = common_dtype(**{f"shape[{i}]": part for i, part in enumerate(shape)})
    first, offsets, start = shape[0].flat, [], hlo.constant(0, dtype)
    require(-len(first) <= concat_dim < len(first), f"concat_dim {concat_dim} is out of range for rank {len(first)}")
    axis = concat_dim % len(first)
    for sizes in (part.flat for part in shape):
        require(
            len(sizes) == len(first) and same(indexing.replaced(sizes, axis), indexing.replaced(first, axis)),
            f"the shapes must agree but on axis {axis}, got {format_shape(first)} and {format_shape(sizes)}",
        )
        offsets.append(hlo.select(hlo.compare(indexing.count(len(first)), "EQ", axis), start, 0))
        start = start + indexing.extent(sizes[axis], dtype)
    return offsets


@op
def ListDiff(x: Integers, y: Integers, out_idx: DType = INT32) -> Difference:
    """The numbers of x that y lacks, and their places."""
    require_dtype("out_idx", out_idx, INDICES)
    taken = set(y.flat)
    places = [i for i, number in enumerate(x.flat) if number not in taken]
    return Difference(hlo.constant([x.flat[i] for i in places], common_dtype(x=x, y=y)), hlo.constant(places, out_idx))


@op
def Where(condition: Annotated[Values, KnownValues((), dtypes=DTYPES)]) -> Tensor:
    """The index of each element that is not zero. How many there are fixes shapes, so the condition must be known."""
    places = [place for place, value in zip(np.ndindex(condition.shape), condition.flat, strict=True) if value]
    return hlo.constant(np.reshape(places, (len(places), len(condition.shape))), INT64)
