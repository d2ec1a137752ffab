"""Ops that combine the values along axes."""

from typing import Annotated, Any

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, regions
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, KnownInt, Number, Operand, alias, op
from opkiln.dialects.tensorflow.ops.rules import (
    BOOL,
    INDICES,
    INT32,
    INT64,
    Axes,
    Bool,
    Real,
    axes_of,
    axis_of,
    require_dtype,
    require_least_rank,
    widened,
)
from opkiln.dialects.tensorflow.ops.windows import DataFormat
from opkiln.signature import FLOATS, INTEGERS, DType, dtypes, sum_dtype

Ordered = Annotated[Tensor, Operand((*FLOATS, *INTEGERS, BOOL))]


def reduce(x: Tensor, combiner: str, axes: Ints, keep_dims: bool = False) -> Tensor:
    result = widened(lambda x: hlo.reduce(x, combiner, axes))(x)
    return hlo.reshape(result, tuple(1 if i in axes else n for i, n in enumerate(x.shape))) if keep_dims else result


def _reduction(name: str, combiner: str, operand: Any, doc: str) -> None:
    def emit(input: operand, axis: Axes, keep_dims: bool = False) -> Tensor:
        return reduce(input, combiner, axes_of(input, axis), keep_dims)

    alias(name, emit, doc)


_reduction("Sum", "add", Number, "The sum over some axes.")
_reduction("Prod", "multiply", Number, "The product over some axes.")
_reduction("Max", "maximum", Real, "The largest value over some axes, or NaN if there is one.")
_reduction("Min", "minimum", Real, "The smallest value over some axes, or NaN if there is one.")
_reduction("All", "and", Bool, "Whether all values over some axes are true.")
_reduction("Any", "or", Bool, "Whether any value over some axes is true.")


@op
def Mean(input: Number, axis: Axes, keep_dims: bool = False) -> Tensor:
    """The mean over some axes. For integers it is rounded toward zero."""
    axes = axes_of(input, axis)
    wide = np.dtype(f"{input.dtype.kind}8") if input.dtype in INTEGERS else sum_dtype(input.dtype)
    count = indexing.extent(product(input.shape[i] for i in axes), INT64)
    divisor = hlo.convert(hlo.maximum(count, 1) if input.dtype in INTEGERS else count, wide)
    total = reduce(hlo.convert(input, wide), "add", axes)
    mean = hlo.convert(hlo.binary("divide", total, divisor), input.dtype)
    return hlo.reshape(mean, tuple(1 if i in axes else n for i, n in enumerate(input.shape))) if keep_dims else mean


@op
def EuclideanNorm(input: Float, axis: Axes, keep_dims: bool = False) -> Tensor:
    """The root of the sum of squares over some axes."""
    return widened(lambda x: hlo.unary("sqrt", reduce(x * x, "add", axes_of(x, axis), keep_dims)))(input)


@op
def L2Loss(t: Float) -> Tensor:
    """Half the sum of squares."""
    return widened(lambda x: hlo.total(x * x * 0.5, tuple(range(x.ndim))))(t)


@op
def BiasAddGrad(out_backprop: Number, data_format: DataFormat = "NHWC") -> Tensor:
    """The sum of each channel."""
    require_least_rank(2, out_backprop=out_backprop)
    channels = 1 if data_format == "NCHW" else out_backprop.ndim - 1
    return reduce(out_backprop, "add", tuple(axis for axis in range(out_backprop.ndim) if axis != channels))


def _place_of(combiner: str, x: Tensor, dimension: int, output_type: DType) -> Tensor:
    axis = axis_of(x, dimension, "dimension")
    require(x.shape[axis] >= 1, f"axis {axis} of {x} is empty")
    x = hlo.convert(x, INT32 if x.dtype == BOOL else sum_dtype(x.dtype))
    if x.dtype in FLOATS:
        # A NaN never wins.
        x = hlo.select(hlo.compare(x, "EQ", x), x, hlo.identity_of(combiner, x.dtype))
    found = hlo.compare(x, "EQ", reduce(x, combiner, (axis,), keep_dims=True))
    candidates = hlo.select(found, indexing.places(x.shape, axis), np.iinfo(INT32).max)
    return hlo.convert(hlo.reduce(candidates, "minimum", (axis,)), output_type)


@op
def ArgMax(input: Ordered, dimension: KnownInt, output_type: DType = INT64) -> Tensor:
    """The first index of the largest value along an axis. NaNs are passed over."""
    require_dtype("output_type", output_type, INDICES + dtypes("int16 uint16"))
    return _place_of("maximum", input, dimension, output_type)


@op
def ArgMin(input: Ordered, dimension: KnownInt, output_type: DType = INT64) -> Tensor:
    """The first index of the smallest value along an axis. NaNs are passed over."""
    require_dtype("output_type", output_type, INDICES)
    return _place_of("minimum", input, dimension, output_type)


def _scan_unrolled(x: Tensor, combiner: str, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """Each step doubles the run of values that an element has combined."""
    size = x.size(axis)

    def shifted(y: Tensor, by: int) -> Tensor:
        rest = hlo.slice(y, {axis: range(by, size) if reverse else range(size - by)})
        blank = hlo.full(indexing.replaced(y.shape, axis, by), hlo.identity_of(combiner, y.dtype), y.dtype)
        return hlo.concatenate([rest, blank] if reverse else [blank, rest], axis)

    y = shifted(x, 1) if exclusive and size else x
    for step in range(max(size - 1, 0).bit_length()):
        y = hlo.binary(combiner, y, shifted(y, 1 << step))
    return y


def _scan_in_a_loop(x: Tensor, combiner: str, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """The same steps, where an open size decides how many there are."""
    size, one = x.shape[axis], hlo.constant(1, INT32)

    def shifted(y: Tensor, by: Tensor) -> Tensor:
        sources = indexing.count(size) + (by if reverse else -by)
        exists = hlo.along(indexing.is_within(sources, size), axis, y.ndim)
        return hlo.select(exists, hlo.take(y, sources, axis), hlo.identity_of(combiner, y.dtype))

    def step(state: list[Tensor]) -> list[Tensor]:
        run, y = state
        return [run * 2, hlo.binary(combiner, y, shifted(y, run))]

    initial = [one, shifted(x, one) if exclusive else x]
    return regions.loop(initial, lambda state: [hlo.compare(state[0], "LT", size)], step)[1]


def _scan(name: str, combiner: str, doc: str) -> None:
    def emit(x: Number, axis: KnownInt, exclusive: bool = False, reverse: bool = False) -> Tensor:
        axis = axis_of(x, axis)
        scan = _scan_unrolled if isinstance(x.shape[axis], int) else _scan_in_a_loop
        return hlo.convert(scan(hlo.convert(x, sum_dtype(x.dtype)), combiner, axis, exclusive, reverse), x.dtype)

    alias(name, emit, doc)


_scan("Cumsum", "add", "The running sum along an axis.")
_scan("Cumprod", "multiply", "The running product along an axis.")
