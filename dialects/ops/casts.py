"""From one dtype to another."""

import ml_dtypes
import numpy as np

from opkiln.dialects import hlo
from opkiln.dialects.declare import Anything, op
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops.rules import BOOL
from opkiln.dialects.ops.windows import sum_dtype
from opkiln.signature import FLOATS, INTEGERS, DType


def _saturated(x: Tensor, dtype: DType) -> Tensor:
    """StableHLO leaves open what a float out of range becomes."""
    x, limits = hlo.convert(x, sum_dtype(x.dtype)), np.iinfo(dtype)
    above, below = hlo.compare(x, "GE", float(limits.max + 1)), hlo.compare(x, "LE", float(limits.min))
    fits = hlo.binary("and", hlo.compare(x, "LT", float(limits.max + 1)), hlo.compare(x, "GT", float(limits.min)))
    whole = hlo.convert(hlo.select(fits, x, 0), dtype)
    return hlo.select(above, limits.max, hlo.select(below, limits.min, whole))


def _truncated(x: Tensor, dtype: DType) -> Tensor:
    """Without the bits of the mantissa that `dtype` lacks, so that converting rounds toward zero."""
    lost = ml_dtypes.finfo(x.dtype).nmant - ml_dtypes.finfo(dtype).nmant
    if lost <= 0 or x.dtype.itemsize <= dtype.itemsize:
        return x
    bits = hlo.binary("and", hlo.bitcast(x, np.dtype(f"i{x.dtype.itemsize}")), -1 << lost)
    return hlo.select(hlo.compare(x, "EQ", x), hlo.bitcast(bits, x.dtype), x)


@op
def Cast(x: Anything, DstT: DType, Truncate: bool = False) -> Tensor:
    """x as another dtype. A float becomes an integer by rounding toward zero."""
    if x.dtype == DstT:
        return x
    if DstT.kind == "c":
        part = ml_dtypes.finfo(DstT).dtype
        parts = [hlo.unary(name, x) for name in ("real", "imag")] if x.dtype.kind == "c" else [x, hlo.constant(0, part)]
        return hlo.make_complex(*(Cast(y, part, Truncate) for y in parts))
    if x.dtype.kind == "c":
        return Cast(hlo.unary("real", x), DstT, Truncate)
    if DstT == BOOL:
        return hlo.compare(x, "NE", 0)
    if x.dtype in FLOATS and DstT in INTEGERS:
        return _saturated(x, DstT)
    if x.dtype in FLOATS and Truncate:
        x = _truncated(x, DstT)
    return hlo.convert(x, DstT)
