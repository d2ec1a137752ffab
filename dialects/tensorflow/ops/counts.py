"""How often values fall into each of some bins."""

from typing import Annotated

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Size, equal, product, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import KnownInt, Operand, op
from opkiln.dialects.tensorflow.ops.rules import FLOAT64, INDICES, INT32, Index, require_dtype
from opkiln.signature import DType, dtypes

Amount = Annotated[Tensor, Operand(dtypes("float32 float64 int32 int64"))]


def _sums(bins: Tensor, size: int, weights: Tensor, rows: Size = 1) -> Tensor:
    """For each row of `bins`, the sum of the weights in each bin below `size`. No weights count as ones."""
    if 0 in (size, *bins.shape):
        return hlo.full((rows, size), 0, weights.dtype)
    # IREE cannot compile this scatter with open sizes, so they are refused.
    count = product(bins.sizes)
    amounts = hlo.full((count,), 1, weights.dtype) if 0 in weights.shape else hlo.reshape(weights, (count,))
    bins = hlo.reshape(bins, (rows, count if rows == 1 else bins.shape[1]))
    row = indexing.broadcast_to(indexing.places(bins.shape, 0, bins.dtype), bins.shape)
    places = hlo.reshape(indexing.stack([row, hlo.clip(bins, 0, size - 1)], 2), (count, 2))
    amounts = indexing.zero_unless(hlo.reshape(indexing.is_within(bins, size), (count,)), amounts)
    return indexing.scatter_rows(hlo.full((rows, size), 0, weights.dtype), places, amounts, "add")


def _require_bins(name: str, bins: Tensor, size: int) -> None:
    require(size >= 0, f"size must not be negative, got {size}")
    require_all(hlo.compare(bins, "GE", 0), f"{name} must not be negative", bins)


@op
def Bincount(arr: Annotated[Tensor, Operand((INT32,))], size: KnownInt, weights: Amount) -> Tensor:
    """How often each number below `size` occurs, or the sum of its weights if there are any."""
    _require_bins("arr", arr, size)
    is_matched = 0 in weights.shape or equal(product(weights.shape), product(arr.shape))
    require(is_matched, f"weights must be empty or as many as {arr}, got {weights}")
    return hlo.reshape(_sums(arr, size, weights), (size,))


@op
def DenseBincount(input: Index, size: KnownInt, weights: Amount, binary_output: bool = False) -> Tensor:
    """Bincount of a vector, or of each row of a matrix. `binary_output` tells only whether a number occurs."""
    require(input.ndim <= 2, f"input must have rank 2 at most, got {input}")
    _require_bins("input", input, size)
    is_matched = 0 in weights.shape or same(weights.shape, input.shape)
    require(is_matched, f"weights must be empty or have the shape of {input}, got {weights}")
    amounts = hlo.full((0,), 0, INT32) if binary_output else weights
    sums = hlo.reshape(_sums(input, size, amounts, product(input.shape[:-1])), (*input.shape[:-1], size))
    return hlo.convert(hlo.minimum(sums, 1), weights.dtype) if binary_output else sums


@op
def HistogramFixedWidth(values: Amount, value_range: Amount, nbins: KnownInt, dtype: DType = INT32) -> Tensor:
    """How many values lie in each of `nbins` equal parts of a range. Those outside count for the nearest."""
    require_dtype("dtype", dtype, INDICES)
    require(value_range.sizes == (2,), f"value_range must have shape [2], got {value_range}")
    require(nbins >= 1, f"nbins must be positive, got {nbins}")
    ends = [indexing.pick(value_range, 0, i) for i in (0, 1)]
    # Any narrower type would move values that lie near an edge into the next bin.
    x, low, high = (hlo.convert(v, FLOAT64) for v in (values, *ends))
    step = (high - low) / nbins
    is_proper = hlo.binary("and", hlo.compare(step, "GT", 0), hlo.compare(step, "LT", np.inf))
    require_all(is_proper, "value_range must rise and be finite", *ends)
    if values.dtype.kind == "f":
        require_all(hlo.compare(values, "EQ", values), "values must not be NaN")
    bins = hlo.convert(hlo.clip((x - low) / step, 0, nbins - 1), INT32)
    return hlo.reshape(_sums(bins, nbins, hlo.full((0,), 0, dtype)), (nbins,))
