"""Ops that read shapes, change them, or make tensors from them."""

import math
from collections.abc import Hashable, Iterable
from typing import Annotated, Any

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, sizes
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import (
    Anything,
    Anythings,
    Float,
    GraphName,
    Known,
    KnownInt,
    KnownShape,
    KnownValues,
    Numbers,
    Values,
    op,
)
from opkiln.dialects.tensorflow.ops.arithmetic import AddN
from opkiln.dialects.tensorflow.ops.rules import (
    INDICES,
    INT32,
    INT64,
    Axes,
    axis_of,
    common_dtype,
    require_dtype,
    require_sizes,
)
from opkiln.dialects.tensorflow.ops.windows import require_rank, sum_dtype
from opkiln.errors import UnsupportedError
from opkiln.signature import FLOATS, INTEGERS, DType, as_array, format_shape, is_typed

Sizes = tuple[sizes.Size, ...]
Bound = Annotated[Values, KnownValues((0,), open=True, dtypes=INTEGERS + FLOATS)]


@op
def Shape(input: Anything, out_type: DType = INT32) -> Tensor:
    """The sizes of the axes."""
    require_dtype("out_type", out_type, INDICES)
    if input.is_open:
        return hlo.of_sizes(input.shape, out_type)
    return hlo.constant(as_array(list(input.shape), out_type))


@op
def ShapeN(input: Anythings, out_type: DType = INT32) -> list[Tensor]:
    """The Shape of each tensor."""
    return [Shape(x, out_type) for x in input]


@op
def Rank(input: Anything) -> Tensor:
    """The number of axes."""
    return hlo.constant(input.ndim, INT32)


@op
def Size(input: Anything, out_type: DType = INT32) -> Tensor:
    """The number of elements."""
    shape = Shape(input, out_type)
    require(sizes.product(input.shape) <= np.iinfo(out_type).max, f"the size of {input} does not fit {out_type}")
    return hlo.reduce(shape, "multiply", (0,))


@op
def Reshape(tensor: Anything, shape: Annotated[Sizes | sizes.Size, Known((1, 0), open=True)]) -> Tensor:
    """The same elements in another shape, in which one size may be -1."""
    wanted = list(shape) if isinstance(shape, tuple) else [shape]
    wish = f"cannot reshape {tensor} to {format_shape(wanted)}"
    require(wanted.count(-1) <= 1, f"{wish}: only one size may be -1")
    require(sizes.every(size >= 0 for size in wanted if size != -1), f"{wish}: sizes must not be negative")
    if -1 in wanted:
        # Where both shapes are empty, TensorFlow works the size out from the others.
        passed_over = (-1, 0) if 0 in wanted else (-1,)
        have, given = (sizes.product(n for n in s if n not in passed_over) for s in (tensor.shape, wanted))
        wanted[wanted.index(-1)] = have // given
    require(sizes.equal(*map(sizes.product, (wanted, tensor.shape))), f"{wish}: the numbers of elements differ")
    return hlo.reshape(tensor, tuple(wanted))


@op
def Squeeze(input: Anything, axis: Annotated[Ints, GraphName("squeeze_dims")] = ()) -> Tensor:
    """Drop the given axes of size 1, or all of them."""
    axes = {axis_of(input, i) for i in axis} if axis else {i for i, size in enumerate(input.shape) if size == 1}
    # Without `axis`, the rank would depend on whether an open batch is 1.
    for i in axes if axis else range(input.ndim):
        require(input.size(i) == 1 or not axis, f"cannot squeeze axis {i} of {input}: its size is not 1")
    return hlo.reshape(input, tuple(size for i, size in enumerate(input.shape) if i not in axes))


@op
def ExpandDims(input: Anything, axis: Axes) -> Tensor:
    """Insert an axis of size 1."""
    return indexing.expand(input, axis_of(input, axis, extra=1))


@op
def Fill(dims: Annotated[tuple[int | None, ...] | int | None, Known((1, 0), open=True)], value: Anything) -> Tensor:
    """One value throughout."""
    dims = dims if isinstance(dims, tuple) else (dims,)
    require_sizes("dims", dims)
    require(value.shape in ((), (1,)), f"value must be a scalar, got {value}")
    return indexing.broadcast_to(hlo.reshape(value, ()), dims)


@op
def ZerosLike(x: Anything) -> Tensor:
    """Zeros, in the shape and dtype of x."""
    return hlo.full(x.shape, 0, x.dtype)


@op
def OnesLike(x: Anything) -> Tensor:
    """Ones, in the shape and dtype of x."""
    return hlo.full(x.shape, 1, x.dtype)


@op
def BroadcastTo(input: Anything, shape: KnownShape) -> Tensor:
    """Repeat the input along new axes and those of size 1."""
    require_sizes("shape", shape)
    require(hlo.broadcast_shape(input.shape, shape) == shape, f"cannot broadcast {input} to {format_shape(shape)}")
    return indexing.broadcast_to(input, shape)


@op
def Range(start: Bound, limit: Bound, delta: Bound) -> Tensor:
    """From start up to limit, which is left out, in steps of delta."""
    numbers, dtype = [*start.flat, *limit.flat, *delta.flat], common_dtype(start=start, limit=limit, delta=delta)
    if None in numbers:
        if numbers != [0, None, 1]:
            raise UnsupportedError("with an open batch, it can only count from 0 to the batch; give the batch a size")
        return indexing.count(None, dtype)
    first, last, step = arrays = [as_array(number, dtype) for number in numbers]
    require(all(x.dtype == dtype for x in arrays), f"start, limit and delta must have one dtype, got {numbers}")
    require(all(map(np.isfinite, arrays)) and step != 0, f"the numbers must be finite and delta not 0, got {numbers}")
    require(first <= last if step > 0 else first >= last, f"delta {step} does not lead from {first} to {last}")
    if dtype in INTEGERS:
        return indexing.count(len(range(int(first), int(last), int(step))), dtype) * step + first
    wide = sum_dtype(dtype)
    with np.errstate(over="ignore"):
        size = math.ceil(min(float(abs((last - first) / step)), 2.0**62))
    steps = hlo.convert(indexing.count(size, INT64), wide)
    return hlo.convert(steps * step.astype(wide) + first.astype(wide), dtype)


@op
def LinSpace(start: Float, stop: Float, num: KnownInt) -> Tensor:
    """`num` evenly spaced values, from start to stop."""
    require_rank(0, start=start, stop=stop)
    require(num >= 1, f"num must be at least 1, got {num}")
    places, (first, last) = indexing.count(num), (hlo.convert(x, sum_dtype(x.dtype)) for x in (start, stop))
    between = first + (last - first) / max(num - 1, 1) * hlo.convert(places, first.dtype)
    ends = hlo.select(hlo.compare(places, "EQ", num - 1), last, between)
    return hlo.convert(hlo.select(hlo.compare(places, "EQ", 0), first, ends), start.dtype)


def _partial_shape(value: Any) -> Hashable:
    """Sizes, with None or -1 for any size. None for any rank."""
    if value is None or getattr(value, "rank", 0) is None:
        return None
    sizes = list(value) if isinstance(value, Iterable) and not is_typed(value) else value
    return Known((1,))([-1 if size is None else size for size in sizes] if isinstance(sizes, list) else sizes)


PartialShape = Annotated[Ints | None, _partial_shape]


@op
def EnsureShape(input: Anything, shape: PartialShape) -> Tensor:
    """The input, which must fit a shape in which None is any size."""
    if shape is not None:
        fits = len(shape) == input.ndim and all(size == -1 or size == input.size(i) for i, size in enumerate(shape))
        require(fits, f"{input} does not have shape {format_shape(None if size == -1 else size for size in shape)}")
    return input


@op
def AccumulateNV2(inputs: Numbers, shape: PartialShape) -> Tensor:
    """AddN, for tensors that fit a shape."""
    return EnsureShape(AddN(inputs), shape)
