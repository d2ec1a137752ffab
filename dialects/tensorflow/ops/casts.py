"""From one dtype to another."""

from typing import Annotated

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Anything, Operand, op
from opkiln.dialects.tensorflow.ops.arithmetic import conjugate
from opkiln.dialects.tensorflow.ops.rules import BOOL, FLOAT32, FLOAT64, INDICES, float_limits, require_dtype
from opkiln.signature import COMPLEXES, FLOATS, INTEGERS, DType, sum_dtype

ComplexNumber = Annotated[Tensor, Operand(COMPLEXES)]
Part = Annotated[Tensor, Operand((FLOAT32, FLOAT64))]


def _saturated(x: Tensor, dtype: DType) -> Tensor:
    """StableHLO leaves open what a float out of range becomes."""
    x, limits = hlo.convert(x, sum_dtype(x.dtype)), np.iinfo(dtype)
    above, below = hlo.compare(x, "GE", float(limits.max + 1)), hlo.compare(x, "LE", float(limits.min))
    fits = hlo.binary("and", hlo.compare(x, "LT", float(limits.max + 1)), hlo.compare(x, "GT", float(limits.min)))
    integers = hlo.convert(hlo.select(fits, x, 0), dtype)
    return hlo.select(above, limits.max, hlo.select(below, limits.min, integers))


def _truncated(x: Tensor, dtype: DType) -> Tensor:
    """Without the bits of the mantissa that `dtype` lacks, so that converting rounds toward zero."""
    lost = float_limits(x.dtype).nmant - float_limits(dtype).nmant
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
        part = float_limits(DstT).dtype
        parts = [hlo.unary(name, x) for name in ("real", "imag")] if x.dtype.kind == "c" else [x, hlo.constant(0, part)]
        return hlo.make_complex(*(Cast(y, part, Truncate) for y in parts))
    if x.dtype.kind == "c":
        return Cast(hlo.unary("real", x), DstT, Truncate)
    if DstT == BOOL:
        return hlo.compare(x, "NE", 0)
    if x.dtype in FLOATS and DstT in INTEGERS and not (x.symbolic is not None and DstT in INDICES):
        return _saturated(x, DstT)
    if x.dtype in FLOATS and Truncate:
        x = _truncated(x, DstT)
    return hlo.convert(x, DstT)


@op
def Bitcast(input: Annotated[Tensor, Operand(FLOATS + INTEGERS)], type: DType) -> Tensor:
    """The same bytes as another dtype. A narrower one adds a last axis, and a wider one takes it away."""
    require_dtype("type", type, FLOATS + INTEGERS)
    old, new = input.dtype.itemsize, type.itemsize
    if old == new:
        return hlo.bitcast(input, type)
    narrow, wide = (np.dtype(f"u{size}") for size in sorted((old, new)))
    shifts = hlo.constant(np.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize), wide)
    if old > new:
        integers = indexing.expand(hlo.bitcast(input, wide), input.ndim)
        return hlo.bitcast(hlo.convert(hlo.binary("shift_right_logical", integers, shifts), narrow), type)
    require(same(input.shape[-1:], shifts.shape), f"to become {type}, the last size must be {new // old}, got {input}")
    parts = hlo.binary("shift_left", hlo.convert(hlo.bitcast(input, narrow), wide), shifts)
    return hlo.bitcast(hlo.reduce(parts, "or", (input.ndim - 1,)), type)


def _part(name: str, x: Tensor, dtype: DType) -> Tensor:
    require_dtype(f"Tout for {x.dtype}", dtype, [np.finfo(x.dtype).dtype])
    return hlo.unary(name, x)


@op
def Real(input: ComplexNumber, Tout: DType = FLOAT32) -> Tensor:
    """The real part."""
    return _part("real", input, Tout)


@op
def Imag(input: ComplexNumber, Tout: DType = FLOAT32) -> Tensor:
    """The imaginary part."""
    return _part("imag", input, Tout)


@op
def ComplexAbs(x: ComplexNumber, Tout: DType = FLOAT32) -> Tensor:
    """The magnitude."""
    return _part("abs", x, Tout)


@op
def Angle(input: ComplexNumber, Tout: DType = FLOAT32) -> Tensor:
    """The argument, from -pi to pi."""
    return hlo.binary("atan2", _part("imag", input, Tout), _part("real", input, Tout))


@op
def Conj(input: ComplexNumber) -> Tensor:
    """The complex conjugate."""
    return conjugate(input)


@op
def Complex(real: Part, imag: Part, Tout: DType = COMPLEXES[0]) -> Tensor:
    """Complex numbers from their parts."""
    require_dtype(f"Tout for {real.dtype}", Tout, [np.result_type(real.dtype, np.complex64)])
    return hlo.make_complex(real, imag)
