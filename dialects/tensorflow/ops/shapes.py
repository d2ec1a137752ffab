"""Ops that read shapes, change them, or make tensors from them."""

from collections.abc import Hashable, Iterable
from typing import Annotated, Any

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, sizes
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import OpenSizeError, Symbolic
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import (
    Anything,
    Anythings,
    Float,
    GraphName,
    Known,
    KnownShape,
    KnownSize,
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
    has_shape,
    require_dtype,
    require_sizes,
)
from opkiln.dialects.tensorflow.ops.windows import require_rank
from opkiln.signature import FLOATS, INTEGERS, Array, DType, as_array, format_shape, is_typed, sum_dtype

# A shape, or one size that TensorFlow takes for a list of one.
LooseShape = Annotated[sizes.Shape | sizes.Size, Known((1, 0), open=True)]
Step = Annotated[Values, KnownValues((0,), dtypes=INTEGERS + FLOATS)]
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
def Reshape(tensor: Anything, shape: LooseShape) -> Tensor:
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
    if input.is_open and not axis:
        raise OpenSizeError(f"needs `axis` for {input}, since the rank would depend on which open sizes are 1")
    for i in axes:
        require(sizes.equal(input.shape[i], 1), f"cannot squeeze axis {i} of {input}: its size is not 1")
    return hlo.reshape(input, tuple(size for i, size in enumerate(input.shape) if i not in axes))


@op
def ExpandDims(input: Anything, axis: Axes) -> Tensor:
    """Insert an axis of size 1."""
    return indexing.expand(input, axis_of(input, axis, extra=1))


@op
def Fill(dims: LooseShape, value: Anything) -> Tensor:
    """One value throughout."""
    dims = dims if isinstance(dims, tuple) else (dims,)
    require_sizes("dims", dims)
    require(has_shape(value, (), (1,)), f"value must be a scalar, got {value}")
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
    fits = sizes.same(hlo.broadcast_shape(input.shape, shape), shape)
    require(fits, f"cannot broadcast {input} to {format_shape(shape)}")
    return indexing.broadcast_to(input, shape)


def _steps_between(first: Tensor, last: Tensor, step: Array) -> sizes.Size:
    """How many floats a range has. Its bounds may be computed from open sizes."""
    steps = hlo.unary("ceil", (last - first) / step)
    if steps.array is not None:
        return int(min(float(steps.array), 2.0**62))
    if (known := hlo.convert(steps, INT64).as_sizes()) is None:
        raise OpenSizeError(f"needs fixed bounds for a delta of {step}")
    count: sizes.Size = known.item()
    return count


@op
def Range(start: Bound, limit: Bound, delta: Step) -> Tensor:
    """From start up to limit, which is left out, in steps of delta."""
    numbers, dtype = [*start.flat, *limit.flat, *delta.flat], common_dtype(start=start, limit=limit, delta=delta)
    arrays = [as_array(number, dtype) for number in numbers if not isinstance(number, Symbolic)]
    step = arrays[-1]
    require(all(x.dtype == dtype for x in arrays), f"start, limit and delta must have one dtype, got {numbers}")
    require(all(map(np.isfinite, arrays)) and step != 0, f"the numbers must be finite and delta not 0, got {numbers}")
    first, last = (hlo.of_sizes(n, dtype) if isinstance(n, Symbolic) else hlo.constant(n, dtype) for n in numbers[:2])
    is_ordered = hlo.compare(first, "LE" if step > 0 else "GE", last)
    require_all(is_ordered, f"delta {step} does not lead from start to limit", first, last)
    if dtype in INTEGERS:
        return indexing.count(-((numbers[0] - numbers[1]) // numbers[2]), dtype) * step + first
    wide = sum_dtype(dtype)
    steps = hlo.convert(indexing.count(_steps_between(first, last, step), INT64), wide)
    return hlo.convert(steps * step.astype(wide) + hlo.convert(first, wide), dtype)


@op
def LinSpace(start: Float, stop: Float, num: KnownSize) -> Tensor:
    """`num` evenly spaced values, from start to stop."""
    require_rank(0, start=start, stop=stop)
    require(num >= 1, f"num must be at least 1, got {num}")
    places, (first, last) = indexing.count(num), (hlo.convert(x, sum_dtype(x.dtype)) for x in (start, stop))
    between = first + (last - first) / sizes.larger(num - 1, 1) * hlo.convert(places, first.dtype)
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
    if shape is None:
        return input
    rule = f"{input} does not have shape {format_shape(None if size == -1 else size for size in shape)}"
    require(len(shape) == input.ndim, rule)
    wanted = tuple(own if size == -1 else size for size, own in zip(shape, input.shape, strict=True))
    require(sizes.same(input.shape, wanted), rule)
    return hlo.conform(input, wanted)


@op
def AccumulateNV2(inputs: Numbers, shape: PartialShape) -> Tensor:
    """AddN, for tensors that fit a shape."""
    return EnsureShape(AddN(inputs), shape)
