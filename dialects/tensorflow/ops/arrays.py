"""Ops that move data without computing on it."""

import itertools
import math

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Edges, Range, Size, equal, every, larger, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import (
    Anything,
    Anythings,
    Float,
    KnownEdges,
    KnownInt,
    KnownInts,
    KnownShape,
    alias,
    op,
)
from opkiln.dialects.tensorflow.ops.arithmetic import conjugate
from opkiln.dialects.tensorflow.ops.rules import (
    Axes,
    axes_of,
    axis_of,
    listed,
    require_alike,
    require_least_rank,
    require_parts,
    require_sizes,
)
from opkiln.dialects.tensorflow.ops.windows import require_rank


def require_paddings(x: Tensor, paddings: Edges) -> None:
    listed = [list(edge) for edge in paddings]
    require(len(paddings) == x.ndim, f"paddings must have a pair for each axis of {x}, got {listed}")
    require(every(n >= 0 for edge in paddings for n in edge), f"paddings must not be negative, got {listed}")


@op
def Identity(input: Anything) -> Tensor:
    """The input, unchanged."""
    return input


alias("StopGradient", Identity, "The input, unchanged.")
alias("Snapshot", Identity, "The input, unchanged.")


@op
def PreventGradient(input: Anything, message: str = "") -> Tensor:
    """The input, unchanged."""
    return input


@op
def CheckNumerics(tensor: Float, message: str) -> Tensor:
    """The input, unchanged. It is refused if it holds a NaN or an infinity."""
    require_all(hlo.compare(hlo.unary("abs", tensor), "LT", math.inf), f"{message}: the tensor is not finite")
    return tensor


@op
def Pad(input: Anything, paddings: KnownEdges) -> Tensor:
    """Pad each axis with zeros."""
    require_paddings(input, paddings)
    return hlo.pad(input, paddings)


@op
def PadV2(input: Anything, paddings: KnownEdges, constant_values: Anything) -> Tensor:
    """Pad each axis with one value."""
    require_paddings(input, paddings)
    require_rank(0, constant_values=constant_values)
    return hlo.pad(input, paddings, constant_values)


@op
def Transpose(x: Anything, perm: KnownInts) -> Tensor:
    """Axis i of the result is axis perm[i] of x."""
    order = [axis_of(x, axis, "perm") for axis in perm]
    require(sorted(order) == list(range(x.ndim)), f"perm must name each axis of {x} once, got {list(perm)}")
    return hlo.transpose(x, order)


@op
def ConjugateTranspose(x: Anything, perm: KnownInts) -> Tensor:
    """The complex conjugate of Transpose."""
    return conjugate(Transpose(x, perm))


@op
def ReverseV2(tensor: Anything, axis: KnownInts) -> Tensor:
    """Reverse some axes."""
    return hlo.reverse(tensor, axes_of(tensor, axis))


@op
def Tile(input: Anything, multiples: KnownShape) -> Tensor:
    """Repeat the whole input along each axis."""
    require(len(multiples) == input.ndim, f"multiples must have a value for each axis of {input}, got {len(multiples)}")
    require_sizes("multiples", multiples)
    # Each axis that is both long and repeated is two for the time being.
    narrow, wide = list[Size](), list[Size]()
    for times, size in zip(multiples, input.shape, strict=True):
        narrow += [size] if 1 in (times, size) else [1, size]
        wide += [times * size] if 1 in (times, size) else [times, size]
    shape = tuple(times * size for times, size in zip(multiples, input.shape, strict=True))
    return hlo.reshape(indexing.broadcast_to(hlo.reshape(input, tuple(narrow)), tuple(wide)), shape)


@op
def ConcatV2(values: Anythings, axis: Axes) -> Tensor:
    """Join tensors along an axis."""
    require(len(values) >= 2, f"values must hold at least two tensors, got {len(values)}")
    first = values[0]
    axis = axis_of(first, axis)
    for x in values:
        fits = x.ndim == first.ndim and same(indexing.replaced(x.shape, axis), indexing.replaced(first.shape, axis))
        require(fits, f"the values must agree on all sizes but that of axis {axis}, got {first} and {x}")
    return hlo.concatenate(values, axis)


@op
def Concat(concat_dim: Axes, values: Anythings) -> Tensor:
    """ConcatV2, with the axis first."""
    return ConcatV2(values, concat_dim)


@op
def Pack(values: Anythings, axis: int = 0) -> Tensor:
    """Stack tensors of one shape along a new axis."""
    for i, x in enumerate(values[1:], 1):
        require_alike(**{"values[0]": values[0], f"values[{i}]": x})
    return indexing.stack(values, axis_of(values[0], axis, extra=1))


@op
def Unpack(value: Anything, num: int, axis: int = 0) -> list[Tensor]:
    """The slices along an axis, without that axis."""
    axis = axis_of(value, axis)
    require(equal(num, value.shape[axis]), f"num must be the size of axis {axis} of {value}, got {num}")
    require_parts("num", num)
    return [indexing.pick(value, axis, i) for i in range(num)]


@op
def Split(axis: KnownInt, value: Anything, num_split: int) -> list[Tensor]:
    """Cut an axis into equal parts."""
    axis = axis_of(value, axis)
    require(num_split >= 1, f"num_split must be at least 1, got {num_split}")
    require_parts("num_split", num_split)
    if num_split == 1:
        return [value]
    size = value.shape[axis]
    require(equal(size % num_split, 0), f"axis {axis} of {value} does not divide into {num_split} equal parts")
    return _parts(value, axis, [size // num_split] * num_split)


def _parts(x: Tensor, axis: int, sizes: list[Size]) -> list[Tensor]:
    starts = itertools.accumulate(sizes[:-1], initial=0)
    return [hlo.slice(x, {axis: Range(start, size)}) for start, size in zip(starts, sizes, strict=True)]


@op
def SplitV(value: Anything, size_splits: KnownShape, axis: Axes, num_split: int) -> list[Tensor]:
    """Cut an axis into parts of the given sizes, one of which may be -1."""
    axis, sizes = axis_of(value, axis), list(size_splits)
    require(len(sizes) == num_split >= 1, f"size_splits must have num_split values, {num_split}, got {sizes}")
    require_parts("num_split", num_split)
    if -1 in sizes:
        sizes[sizes.index(-1)] = value.shape[axis] - sum(sizes) - 1
    require(
        every(size >= 0 for size in sizes) * equal(sum(sizes), value.shape[axis]),
        f"size_splits must add up to the size of axis {axis} of {value}, with at most one -1, got {list(size_splits)}",
    )
    return _parts(value, axis, sizes)


def _rolled(x: Tensor, amount: int, axis: int) -> Tensor:
    size = x.shape[axis]
    first = -amount % larger(size, 1)
    if isinstance(size, int):
        return hlo.concatenate([hlo.slice(x, {axis: part}) for part in (range(first, size), range(first))], axis)
    # A call could leave one of the two parts empty, which an open size must not be.
    sources = indexing.count(size) + first
    return hlo.take(x, hlo.select(hlo.compare(sources, "LT", size), sources, sources - size), axis)


@op
def Roll(input: Anything, shift: Axes, axis: Axes) -> Tensor:
    """Move elements along axes. Those that pass the end come back at the start."""
    require_least_rank(1, input=input)
    require(np.shape(shift) == np.shape(axis), f"shift and axis must be equally long, got {shift} and {axis}")
    for amount, along in zip(listed(shift), listed(axis), strict=True):
        input = _rolled(input, amount, axis_of(input, along))
    return input
