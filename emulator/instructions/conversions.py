"""The forms of cvt."""

import numpy as np

from emulator import rounding
from emulator.decoding import Instruction, Step, decodes
from emulator.instructions.floating import clamped, flushed, mode_of
from emulator.lanes import TYPES, Array, DType, join

_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ANY_INTEGER, _ANY_FLOAT = ".[us](8|16|32|64)", ".(b?f16|f32|f64)"


def _saturated(value: Array, dtype: DType) -> Array:
    limits, own = np.iinfo(dtype), np.iinfo(value.dtype)
    return np.clip(value, max(limits.min, own.min), min(limits.max, own.max)).astype(dtype)


def _source(value: Array, instruction: Instruction) -> Array:
    """A float as one that NumPy computes with."""
    if value.itemsize == 4 and "ftz" in instruction:
        return flushed(value)
    return value.astype(np.float32) if value.itemsize < 4 else value


@decodes("cvt", "(.sat)?" + _ANY_INTEGER * 2)
def _between_integers(instruction: Instruction) -> Step:
    dtype = TYPES[instruction.types[0]]
    if "sat" in instruction:
        return instruction.compute(lambda a: _saturated(a, dtype), result=dtype)
    return instruction.compute(lambda a: a.astype(dtype), result=dtype)


@decodes("cvt", ".ROUNDINGi(.ftz)?(.sat)?" + _ANY_INTEGER + _ANY_FLOAT)
def _to_integer(instruction: Instruction) -> Step:
    dtype, whole = TYPES[instruction.types[0]], _WHOLE[instruction.modifiers[0]]
    limits = np.iinfo(dtype)
    # A NaN gives 0, but only the top bit if either type has 64 bits.
    for_nan = np.array(1 << limits.bits - 1 if 8 in (dtype.itemsize, instruction.dtype.itemsize) else 0).astype(dtype)

    def convert(a: Array) -> Array:
        value = whole(_source(a, instruction))
        result: Array = np.maximum(value, limits.min).astype(dtype)
        result[value >= float(limits.max + 1)] = limits.max
        result[np.isnan(value)] = for_nan
        return result

    return instruction.compute(convert, result=dtype)


@decodes("cvt", ".ROUNDING(.ftz)?" + _ANY_FLOAT + _ANY_INTEGER)
def _from_integer(instruction: Instruction) -> Step:
    dtype, mode = TYPES[instruction.types[0]], mode_of(instruction)

    def convert(a: Array) -> Array:
        if a.itemsize < 8:
            return rounding.narrowed(a.astype(np.float64), dtype, mode)
        return rounding.add((a >> 32) * 2.0**32, a & 0xFFFFFFFF, dtype, mode)

    return instruction.compute(convert, result=dtype)


@decodes("cvt", "(.ROUNDINGi?)?(.ftz)?(.sat|.relu)?" + _ANY_FLOAT * 2)
@decodes("cvt", ".r[nz](.relu)?.b?f16x2.f32")
def _between_floats(instruction: Instruction) -> Step:
    name, whole, mode = instruction.types[0], _WHOLE.get(instruction.modifiers[0]), mode_of(instruction)
    dtype = TYPES[name.removesuffix("x2")]

    def convert(a: Array) -> Array:
        value = _source(a, instruction)
        result = rounding.narrowed(whole(value) if whole else value, dtype, mode)
        return clamped(flushed(result) if dtype.itemsize == 4 and "ftz" in instruction else result, instruction)

    if name.endswith("x2"):
        return instruction.compute(lambda high, low: join([convert(low), convert(high)]), result=TYPES[name])
    return instruction.compute(convert, result=dtype)


@decodes("cvt", ".pack.sat.([us]16.s32|[us]8.s32.b32)")
def _pack(instruction: Instruction) -> Step:
    dtype, word = TYPES[instruction.types[0]], TYPES["s32"]

    def pack(high: Array, low: Array, rest: Array | None = None) -> Array:
        packed = join([_saturated(low, dtype), _saturated(high, dtype)])
        return packed if rest is None else join([packed, rest.astype(np.uint16)])

    return instruction.compute(pack, *[word] * (len(instruction.operands) - 1), result=word)
