"""Counts of values in bins."""

from typing import Any

import numpy as np

from opkiln.conformance.reference.values import Array, dtype_named, raw_op, tensor, tensors, widen


@raw_op
def Bincount(arr: Any, size: Any, weights: Any) -> Array:
    bins, given = np.ravel(arr), tensor(weights)
    amounts = widen(given.ravel() if given.size else np.ones(len(bins), given.dtype))
    sums = np.zeros(int(size), amounts.dtype)
    np.add.at(sums, bins[bins < size], amounts[bins < size])
    return sums.astype(given.dtype)


@raw_op
def DenseBincount(input: Any, size: Any, weights: Any, binary_output: bool = False) -> Array:
    bins, given = np.asarray(input), tensor(weights)
    sums = np.zeros((*bins.shape[:-1], int(size)), given.dtype)
    for row in np.ndindex(bins.shape[:-1]):
        counted = Bincount(arr=bins[row], size=size, weights=given[row] if given.size else given)
        sums[row] = np.isin(np.arange(size), bins[row]) if binary_output else counted
    return sums


@raw_op
def HistogramFixedWidth(values: Any, value_range: Any, nbins: Any, dtype: Any = "int32") -> Array:
    x, (low, high) = (array.astype(np.float64) for array in tensors(values, value_range))
    bins = np.clip((x - low) / ((high - low) / nbins), 0, nbins - 1).astype(np.int64)
    return np.bincount(bins.ravel(), minlength=int(nbins)).astype(dtype_named(dtype))
