"""Float arithmetic, and comparisons of every type."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from emulator import rounding
from emulator.decoding import Instruction, Step, decodes
from emulator.instructions.integer import UFUNCS
from emulator.lanes import TYPES, Array, DType, bits, join, split, uniform
from emulator.state import Threads

Function = Callable[..., Array]
_PRED = TYPES["pred"]
_ORDERS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
_ORDERS |= {"ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
# Each comes with something that has the sign of a result's error.
_ROUNDED: dict[str, tuple[Function, Callable[..., Fraction]]] = {
    "mul": (np.multiply, lambda result, a, b: a * b - result),
    "div": (np.divide, lambda result, a, b: a / b - result),
    "rcp": (np.reciprocal, lambda result, a: 1 / a - result),
    "sqrt": (np.sqrt, lambda result, a: a - result * result),
}
_APPROXIMATE: dict[str, Function] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def mode_of(instruction: Instruction) -> str:
    return next((mode for mode in ("rz", "rm", "rp") if mode in instruction), "rn")


def flushed(value: Array) -> Array:
    """Subnormals become zeros of their sign."""
    exponent = bits(value) & bits(uniform(np.inf, value.dtype))
    return np.where(exponent == 0, value * value.dtype.type(0), value)


def clamped(value: Array, instruction: Instruction) -> Array:
    """What .sat and .relu do to a float."""
    zero, one = uniform(0, value.dtype), uniform(1, value.dtype)
    if "sat" in instruction:
        return np.where(value > zero, np.minimum(value, one), zero)
    return np.where(value <= zero, zero, value) if "relu" in instruction else value


def _element(instruction: Instruction) -> DType:
    return TYPES[instruction.types[-1].removesuffix("x2")]


def _halves(value: Array, dtype: DType) -> list[Array]:
    return [half.view(dtype) for half in split(value, 2)]


def _compute(instruction: Instruction, function: Function) -> Step:
    """Adds the modifiers that all float instructions share, and the packed forms."""
    dtype = _element(instruction)

    def modified(*values: Array) -> Array:
        result = flushed(function(*map(flushed, values))) if "ftz" in instruction else function(*values)
        return clamped(result, instruction)

    scalar = modified if {"ftz", "sat", "relu"} & set(instruction.modifiers) else function
    if dtype == instruction.dtype:
        return instruction.compute(scalar)
    return instruction.compute(lambda *values: join(list(map(scalar, *(_halves(each, dtype) for each in values)))))


def _in_float64(function: Function, dtype: DType, mode: str = "rn") -> Function:
    return lambda *values: rounding.narrowed(function(*(each.astype(np.float64) for each in values)), dtype, mode)


@decodes("add sub", "(.ROUNDING)?(.ftz)?(.sat)?.FLOAT")
def _add(instruction: Instruction) -> Step:
    mode, negates = mode_of(instruction), instruction.name == "sub"
    if mode == "rn":
        return _compute(instruction, UFUNCS[instruction.name])
    return _compute(instruction, lambda a, b: rounding.add(a, -b if negates else b, a.dtype, mode))


@decodes("mul", "(.ROUNDING)?(.ftz)?(.sat)?.FLOAT")
@decodes("div", ".(ROUNDING|full)(.ftz)?.f(32|64)")
@decodes("rcp sqrt", ".ROUNDING(.ftz)?.f(32|64)")
def _rounded(instruction: Instruction) -> Step:
    function, error = _ROUNDED[instruction.name]
    if (mode := mode_of(instruction)) == "rn":
        return _compute(instruction, function)
    if "f64" in instruction:
        return _compute(instruction, lambda *values: rounding.in_float64(function(*values), mode, error, *values))
    return _compute(instruction, _in_float64(function, _element(instruction), mode))


@decodes("fma mad", ".ROUNDING(.ftz)?(.sat|.relu)?.FLOAT")
def _fused(instruction: Instruction) -> Step:
    mode = mode_of(instruction)
    common = mode == "rn" and "f32" in instruction
    return _compute(instruction, rounding.fma32 if common else partial(rounding.fma, mode=mode))


@decodes(" ".join(_APPROXIMATE), ".approx(.ftz)?.FLOAT")
def _approximate(instruction: Instruction) -> Step:
    """These are rounded correctly, which is within the error that PTX allows."""
    function = _in_float64(_APPROXIMATE[instruction.name], _element(instruction))
    if "f64" in instruction and "ftz" in instruction:
        # These forms read and write only the upper word.
        upper = np.uint64(0xFFFFFFFF << 32)
        return _compute(instruction, lambda a: (bits(function((bits(a) & upper).view(a.dtype))) & upper).view(a.dtype))
    return _compute(instruction, function)


@decodes("div", ".approx(.ftz)?.f32")
def _fast_divide(instruction: Instruction) -> Step:
    """PTX defines it as a product with the reciprocal, which is 0 for a divisor over 2**126."""
    return _compute(instruction, lambda a, b: a * flushed(1 / b))


@decodes("neg abs", "(.ftz)?.FLOAT")
def _sign(instruction: Instruction) -> Step:
    return _compute(instruction, UFUNCS[instruction.name])


@decodes("copysign", ".f(32|64)")
def _copy_sign(instruction: Instruction) -> Step:
    return instruction.compute(lambda sign, magnitude: np.copysign(magnitude, sign))


@decodes("min max", "(.ftz)?(.NaN)?.FLOAT")
def _extreme(instruction: Instruction) -> Step:
    smaller = instruction.name == "min"
    function = UFUNCS[instruction.name] if "NaN" in instruction else np.fmin if smaller else np.fmax
    # -0 is less than +0.
    on_a_tie = np.bitwise_or if smaller else np.bitwise_and

    def extreme(a: Array, b: Array) -> Array:
        equal, result = a == b, function(a, b)
        return np.where(equal, on_a_tie(bits(a), bits(b)).view(a.dtype), result) if equal.any() else result

    return _compute(instruction, extreme)


@decodes("testp", ".(finite|infinite|number|notanumber|normal|subnormal).f(32|64)")
def _test(instruction: Instruction) -> Step:
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & (flushed(a) == a),
        "subnormal": lambda a: np.isfinite(a) & (flushed(a) != a),
    }
    return instruction.compute(tests[instruction.modifiers[0]], result=_PRED)


def _comparison(instruction: Instruction) -> Function:
    name = instruction.modifiers[0]
    order = _ORDERS.get(name[:2])
    if _element(instruction).kind in "iu" and order:
        return order

    def compare(a: Array, b: Array) -> Array:
        a, b = (flushed(a), flushed(b)) if "ftz" in instruction else (a, b)
        if order and name in ("eq", "lt", "le", "gt", "ge"):
            return np.asarray(order(a, b))
        unordered: Array = np.isnan(a) | np.isnan(b)
        if not order:
            return unordered if name == "nan" else ~unordered
        return np.asarray(order(a, b) | unordered if name.endswith("u") else order(a, b) & ~unordered)

    return compare


_CONDITIONS = f".(({'|'.join(_ORDERS)})u?|num|nan)"


@decodes("setp", _CONDITIONS + "(.and|.or|.xor)?(.ftz)?.(BITS|INTEGER|FLOAT)")
def _set_predicate(instruction: Instruction) -> Step:
    """A second target gets the opposite, or for packed floats the upper halves' result."""
    targets, a, b, *third = instruction.operands
    compare, dtype = _comparison(instruction), _element(instruction)
    if "|" not in targets and not third:
        return instruction.compute(compare, result=_PRED)
    writes = [instruction.writer(target, _PRED) for target in targets.split("|")]
    reads = [instruction.reader(source, instruction.dtype) for source in (a, b)]
    other = instruction.reader(third[0], _PRED) if third else None

    def step(threads: Threads) -> None:
        values = [read(threads.registers) for read in reads]
        if dtype == instruction.dtype:
            results = [result := compare(*values), ~result]
        else:
            results = list(map(compare, *(_halves(value, dtype) for value in values)))
        if other:
            results = [UFUNCS[instruction.modifiers[1]](result, other(threads.registers)) for result in results]
        for write, result in zip(writes, results, strict=False):
            write(threads.registers, result)

    return step


@decodes("set", _CONDITIONS + "(.ftz)?.([us]32|f32).(BITS|INTEGER|b?f16|f32|f64)")
def _set(instruction: Instruction) -> Step:
    compare, result = _comparison(instruction), TYPES[instruction.types[0]]
    true = uniform(1 if result.kind == "f" else -1, result)
    return instruction.compute(lambda a, b: compare(a, b) * true, result=result)
