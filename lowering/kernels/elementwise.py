"""StableHLO's elementwise ops on vectors. Kernels fuse exactly these."""

import operator
from collections.abc import Callable

from iree.compiler.dialects import arith

from opkiln.lowering.kernels.code import BOOL, Vec
from opkiln.signature import BFLOAT16, HALVES, INTEGERS, DType, dtypes

DTYPES = dtypes("float32 float64") + INTEGERS
_INT32, _UINT16, _UINT32, _FLOAT32 = dtypes("int32 uint16 uint32 float32")


def convert(x: Vec, dtype: DType) -> Vec:
    old, grows = x.dtype, dtype.itemsize > x.dtype.itemsize
    if old == dtype:
        return x
    if old == BFLOAT16:
        return convert((convert(x.bitcast(_UINT16), _UINT32) * 0x10000).bitcast(_FLOAT32), dtype)
    if dtype == BFLOAT16:
        return _to_bfloat16(x)
    if old.kind == "f" and dtype.kind == "f":
        return x.apply("arith.extf" if grows else "arith.truncf", dtype=dtype)
    if "f" in (old.kind, dtype.kind) and min(old.itemsize, dtype.itemsize) < 4:
        # Vector units convert between floats and 32-bit integers only.
        return convert(convert(x, _INT32), dtype)
    if old.kind == "f":
        return x.apply("arith.fptoui" if dtype.kind == "u" else "arith.fptosi", dtype=dtype)
    if dtype.kind == "f":
        return x.apply("arith.uitofp" if old.kind == "u" else "arith.sitofp", dtype=dtype)
    if old.itemsize == dtype.itemsize:
        return x.bitcast(dtype)
    return x.apply(("arith.extui" if old.kind == "u" else "arith.extsi") if grows else "arith.trunci", dtype=dtype)


def _to_bfloat16(x: Vec) -> Vec:
    """Round to even by adding just under half a unit, plus the last bit kept."""
    bits = x.bitcast(_UINT32)
    odd = bits.apply("arith.shrui", bits.like(16)).apply("arith.andi", bits.like(1))
    rounded = select(compare(x, "UNO", x), bits.like(0x7FC00000), bits + odd + 0x7FFF)
    return convert(rounded.apply("arith.shrui", bits.like(16)), _UINT16).bitcast(BFLOAT16)


def compare(a: Vec, predicate: str, b: Vec) -> Vec:
    return Vec(arith.cmpf(getattr(arith.CmpFPredicate, predicate), a.value, b.value), BOOL, a.lanes)


def select(mask: Vec, a: Vec, b: Vec) -> Vec:
    return mask.apply("arith.select", a, b, dtype=a.dtype)


def _extreme(name: str, predicate: str) -> Callable[..., Vec]:
    def pick(a: Vec, b: Vec, b_is_number: bool = False) -> Vec:
        if a.dtype.kind != "f":
            return a.apply(f"arith.{name}{'u' if a.dtype.kind == 'u' else 's'}i", b)
        # One instruction, which passes on a NaN in `a`. One in `b` takes two more.
        chosen = select(compare(b, predicate, a), b, a)
        return chosen if b_is_number else select(compare(b, "UNO", b), b, chosen)

    return pick


maximum, minimum = _extreme("max", "OGT"), _extreme("min", "OLT")


def _op(name: str) -> Callable[..., Vec]:
    return lambda x, *others: x.apply(name, *others)


ANY_DTYPE: dict[str, Callable[..., Vec]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": maximum,
    "minimum": minimum,
    "xor": _op("arith.xori"),
    "and": _op("arith.andi"),
}
FLOATS_ONLY: dict[str, Callable[..., Vec]] = {
    "divide": _op("arith.divf"),
    "negate": _op("arith.negf"),
    "abs": _op("llvm.intr.fabs"),
    "floor": _op("llvm.intr.floor"),
    # Rounds to even by default. Unlike `roundeven`, LLVM merges it with the conversion that follows.
    "round_nearest_even": _op("llvm.intr.rint"),
    "round_nearest_afz": _op("llvm.intr.round"),
}
CASTS: dict[str, Callable[[Vec, DType], Vec]] = {"convert": convert, "bitcast_convert": Vec.bitcast}


def supports(name: str, operand: DType, result: DType) -> bool:
    if name == "convert" and any({operand, result} == {half, _FLOAT32} for half in HALVES):
        return True
    known = name in ANY_DTYPE or name in CASTS or (name in FLOATS_ONLY and result.kind == "f")
    return known and operand in DTYPES and result in DTYPES
