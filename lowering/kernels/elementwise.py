"""StableHLO's elementwise ops on vectors. Kernels fuse exactly these."""

import operator
from collections.abc import Callable, Sequence

from opkiln.lowering.kernels import exponentials
from opkiln.lowering.kernels.code import BOOL, Vec
from opkiln.signature import BFLOAT16, HALVES, INTEGERS, DType, dtypes

DTYPES = dtypes("float32 float64") + INTEGERS
_INT32, _UINT16, _UINT32, _FLOAT32 = dtypes("int32 uint16 uint32 float32")


def convert(x: Vec, dtype: DType) -> Vec:
    old, grows = x.dtype, dtype.itemsize > x.dtype.itemsize
    if old == dtype:
        return x
    if old == BOOL:
        return x.select(*(Vec.full(number, dtype, x.lanes) for number in (1, 0)))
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
    rounded = x.compare("UNO", x).select(bits.like(0x7FC00000), bits + odd + 0x7FFF)
    return convert(rounded.apply("arith.shrui", bits.like(16)), _UINT16).bitcast(BFLOAT16)


def _comparison(direction: str) -> Callable[..., Vec]:
    return lambda a, b: a.is_ordered(direction, b)


def _op(name: str) -> Callable[..., Vec]:
    return lambda x, *others: x.apply(name, *others)


ANY_DTYPE: dict[str, Callable[..., Vec]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": Vec.maximum,
    "minimum": Vec.minimum,
    "select": Vec.select,
}
_LOGIC: dict[str, Callable[..., Vec]] = {"xor": _op("arith.xori"), "and": operator.and_, "or": operator.or_}
_SHIFTS: dict[str, Callable[..., Vec]] = {
    # StableHLO shifts by any amount, but LLVM only by less than the width.
    "shift_right_arithmetic": lambda x, by: x.apply(
        "arith.shrsi", by.apply("arith.minui", by.like(8 * x.dtype.itemsize - 1))
    ),
}
_FLOATS_ONLY: dict[str, Callable[..., Vec]] = {
    "divide": operator.truediv,
    "negate": operator.neg,
    "abs": abs,
    "floor": _op("llvm.intr.floor"),
    "ceil": _op("llvm.intr.ceil"),
    "sqrt": _op("llvm.intr.sqrt"),
    "rsqrt": lambda x: x.like(1) / x.apply("llvm.intr.sqrt"),
    "round_nearest_even": Vec.round,
    "round_nearest_afz": _op("llvm.intr.round"),
}
_FLOAT32_ONLY: dict[str, Callable[..., Vec]] = {
    "exponential": exponentials.exponential,
    "exponential_minus_one": exponentials.exponential_minus_one,
    "log": exponentials.log,
    "log_plus_one": exponentials.log_plus_one,
    "logistic": exponentials.logistic,
    "tanh": exponentials.tanh,
}
_COMPARISONS = {direction: _comparison(direction) for direction in ("EQ", "NE", "GT", "GE", "LT", "LE")}
CASTS: dict[str, Callable[[Vec, DType], Vec]] = {"convert": convert, "bitcast_convert": Vec.bitcast}
FUNCTIONS = ANY_DTYPE | _LOGIC | _SHIFTS | _FLOATS_ONLY | _FLOAT32_ONLY | _COMPARISONS
NAMES = {*FUNCTIONS, *CASTS, "compare"}


def compute(name: str, operands: Sequence[Vec], dtype: DType, **options: bool) -> Vec:
    """Halves are computed in float32, which is wide enough for rounding twice to do no harm."""
    if name in CASTS:
        return CASTS[name](operands[0], dtype)
    result = FUNCTIONS[name](*(convert(x, _FLOAT32) if x.dtype in HALVES else x for x in operands), **options)
    return convert(result, dtype) if dtype in HALVES else result


def is_stored(dtype: DType) -> bool:
    """Whether kernels can read and write it, if not compute in it."""
    return dtype in DTYPES or dtype in HALVES


def supports(name: str, operand: DType, result: DType) -> bool:
    if name == "convert" and any({operand, result} == {half, _FLOAT32} for half in HALVES):
        return True
    if operand in HALVES:
        return name in ANY_DTYPE or name in _FLOATS_ONLY or name == "compare"
    if operand == BOOL:
        return name in _LOGIC or (name == "convert" and result in DTYPES)
    if operand not in DTYPES or (result not in DTYPES and name != "compare"):
        return False
    return result == _FLOAT32 if name in _FLOAT32_ONLY else result.kind == "f" or name not in _FLOATS_ONLY
