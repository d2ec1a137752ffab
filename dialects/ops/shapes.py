"""Ops that read shapes, change them, or make tensors from them."""

import math
from typing import Annotated

import numpy as np

from opkiln.dialects import hlo, indexing
from opkiln.dialects.attributes import Ints
from opkiln.dialects.declare import (
    Anything,
    Anythings,
    Batches,
    GraphName,
    Known,
    KnownShape,
    KnownValues,
    Values,
    op,
)
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops.rules import FLOAT32, INDICES, INT32, INT64, Axes, axis_of, require_dtype, require_sizes
from opkiln.dialects.ops.windows import sum_dtype
from opkiln.errors import UnsupportedError, require
from opkiln.signature import FLOATS, INTEGERS, DType, as_array, format_shape

Sizes = tuple[int | Batches | None, ...]
Bound = Annotated[Values, KnownValues((0,), batch=True, dtypes=INTEGERS + FLOATS)]


@op
def Shape(input: Anything, out_type: DType = INT32) -> Tensor:
    """The sizes of the axes."""
    require_dtype("out_type", out_type, INDICES)
    if None in input.shape:
        return hlo.convert(hlo.extents(input.shape), out_type)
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
    require(_elements(input.shape) <= np.iinfo(out_type).max, f"the size of {input} does not fit {out_type}")
    return hlo.reduce(shape, "multiply", (0,))


def _elements(sizes: Sizes) -> int:
    """For each image, if the batch is open."""
    return math.prod(size.times if isinstance(size, Batches) else 1 if size is None else size for size in sizes)


@op
def Reshape(tensor: Anything, shape: Annotated[Sizes | int, Known((1, 0), batch=True, multiples=True)]) -> Tensor:
    """The same elements in another shape, in which one size may be -1."""
    sizes = list(shape) if isinstance(shape, tuple) else [shape]
    wish = f"cannot reshape {tensor} to {format_shape(sizes)}"
    require(sizes.count(-1) <= 1, f"{wish}: only one size may be -1")
    require(all(size >= -1 for size in sizes if isinstance(size, int)), f"{wish}: sizes must not be negative")
    opens = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
    if -1 in sizes:
        # Where both shapes are empty, TensorFlow works the size out from the others.
        passed_over = (-1, 0) if 0 in sizes else (-1,)
        have, given = (_elements(tuple(n for n in s if n not in passed_over)) for s in (tensor.shape, sizes))
        axis = sizes.index(-1)
        if None in tensor.shape and not opens:
            if have % given:
                raise UnsupportedError(f"{wish} with an open batch; give the batch a size")
            sizes[axis], opens = None if have == given else Batches(have // given), [axis]
        else:
            sizes[axis] = have // given
    if opens or None in tensor.shape:
        return _reshape_open(tensor, tuple(sizes), opens, wish)
    require(_elements(tuple(sizes)) == _elements(tensor.shape), f"{wish}: the numbers of elements differ")
    return hlo.reshape(tensor, tuple(size for size in sizes if isinstance(size, int)))


def _reshape_open(x: Tensor, sizes: Sizes, opens: list[int], wish: str) -> Tensor:
    plain = tuple(size for size in sizes if not isinstance(size, Batches))
    if len(opens) != 1 or x.shape.count(None) != 1 or plain != sizes:
        raise UnsupportedError(f"{wish} with an open batch; give the batch a size")
    require(_elements(sizes) == _elements(x.shape), f"{wish}: the numbers of elements differ")
    return hlo.reshape(x, plain)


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
def Fill(dims: KnownShape, value: Anything) -> Tensor:
    """One value throughout."""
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
    bounds = (start, limit, delta)
    typed = list(dict.fromkeys(bound.dtype for bound in bounds if bound.dtype is not None))
    require(len(typed) <= 1, f"start, limit and delta must have one dtype, got {' and '.join(map(str, typed))}")
    first, last, step = numbers = [bound.flat[0] for bound in bounds]
    dtype = typed[0] if typed else FLOAT32 if any(isinstance(n, float) for n in numbers) else INT32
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
