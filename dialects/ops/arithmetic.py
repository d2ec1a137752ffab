"""Elementwise arithmetic, reductions and matrix products."""

import math
from typing import Annotated

import numpy as np

from opkiln.dialects import hlo
from opkiln.dialects.attributes import Ints
from opkiln.dialects.declare import Known, Number, Operand, op
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops.windows import DataFormat, require_rank, sum_dtype
from opkiln.errors import require
from opkiln.signature import FLOATS, INTEGERS, DType

Real = Annotated[Tensor, Operand(FLOATS + INTEGERS)]
Axes = Annotated[Ints | int, Known((1, 0))]


@op
def AddV2(x: Number, y: Number) -> Tensor:
    """x + y, broadcast as in NumPy."""
    return x + y


@op
def Add(x: Number, y: Number) -> Tensor:
    """AddV2, as TensorFlow 1 names it."""
    return AddV2(x, y)


@op
def BiasAdd(value: Number, bias: Number, data_format: DataFormat = "NHWC") -> Tensor:
    """Add a value to each channel."""
    require(value.ndim >= 2, f"value must have rank 2 or more, got {value}")
    axis = 1 if data_format == "NCHW" else value.ndim - 1
    require(
        bias.shape == (value.size(axis),),
        f"bias must have a value for each of {value.shape[axis]} channels, got {bias}",
    )
    return value + hlo.along(bias, axis, value.ndim)


@op
def Relu(features: Real) -> Tensor:
    """max(features, 0). A NaN stays a NaN."""
    return hlo.maximum(features, 0)


@op
def Mean(input: Real, axis: Axes, keep_dims: bool = False) -> Tensor:
    """The mean over some axes. For integers it is rounded toward zero."""
    listed = [axis] if isinstance(axis, int) else list(axis)
    require(all(-input.ndim <= i < input.ndim for i in listed), f"axis {listed} is out of range for {input}")
    axes = tuple(sorted({i % input.ndim for i in listed}))
    require(len(axes) == len(listed), f"axis {listed} names an axis twice")
    count = math.prod(map(input.size, axes))
    if input.dtype in INTEGERS:
        wide, count = np.dtype(f"{input.dtype.kind}8"), max(count, 1)
    else:
        wide = sum_dtype(input.dtype)
    mean = hlo.convert(hlo.binary("divide", hlo.total(hlo.convert(input, wide), axes), count), input.dtype)
    return hlo.reshape(mean, tuple(1 if i in axes else n for i, n in enumerate(input.shape))) if keep_dims else mean


def checked_matmul(a: Tensor, b: Tensor, dtype: DType, transpose_a: bool, transpose_b: bool) -> Tensor:
    require_rank(2, a=a, b=b)
    columns, rows = a.size(not transpose_a), b.size(transpose_b)
    require(
        columns == rows,
        f"a {a} and b {b} must agree on the size that is summed over, got {columns} and {rows}",
    )
    b.size(not transpose_b)  # The result has room for only one open size.
    return hlo.matmul(a, b, dtype, transpose_a, transpose_b)


@op
def MatMul(
    a: Number,
    b: Number,
    transpose_a: bool = False,
    transpose_b: bool = False,
    grad_a: bool = False,
    grad_b: bool = False,
) -> Tensor:
    """The product of two matrices."""
    return hlo.convert(checked_matmul(a, b, sum_dtype(a.dtype), transpose_a, transpose_b), a.dtype)
