"""Integer arithmetic, logic, bit fields and moves."""

from collections.abc import Callable

import numpy as np

from emulator.decoding import Instruction, Step, decodes, elements
from emulator.lanes import TYPES, UNSIGNED, Array, bits, join, select, split
from emulator.state import Threads

_U32, _PRED = TYPES["u32"], TYPES["pred"]
UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "rem": np.fmod,
}


@decodes("add sub neg abs min max rem", ".INTEGER")
@decodes("and or xor not", ".(BITS|pred)")
def _plain(instruction: Instruction) -> Step:
    return instruction.compute(UFUNCS[instruction.name])


@decodes("add min max", ".[us]16x2")
def _paired(instruction: Instruction) -> Step:
    half, function = TYPES[instruction.modifiers[-1][:3]], UFUNCS[instruction.name]

    def pairwise(a: Array, b: Array) -> Array:
        return join([function(x.view(half), y.view(half)) for x, y in zip(split(a, 2), split(b, 2), strict=True)])

    return instruction.compute(pairwise, _U32, _U32, result=_U32)


@decodes("div", ".INTEGER")
def _divide(instruction: Instruction) -> Step:
    """PTX leaves a division by zero unspecified, and GPUs set every bit."""

    def divide(a: Array, b: Array) -> Array:
        quotient: Array = (a - np.fmod(a, b)) // b if a.dtype.kind == "i" else a // b
        return quotient if b.all() else np.where(b == 0, ~np.zeros_like(b), quotient)

    return instruction.compute(divide)


def _wide_product(a: Array, b: Array) -> Array:
    wide = np.dtype(f"{a.dtype.kind}{2 * a.itemsize}")
    product: Array = a.astype(wide) * b.astype(wide)
    return product


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (_wide_product(a, b) >> 8 * a.itemsize).astype(a.dtype)
    (a0, a1), (b0, b1) = ((bits(each) & 0xFFFFFFFF, bits(each) >> 32) for each in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high: Array = (a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)).view(a.dtype)
    return high - (a < 0) * b - (b < 0) * a if a.dtype.kind == "i" else high


_PRODUCTS: dict[str, Callable[..., Array]] = {"lo": np.multiply, "hi": _high_product, "wide": _wide_product}


@decodes("mul mad", ".(lo|hi).INTEGER|.wide.[us](16|32)")
def _multiply(instruction: Instruction) -> Step:
    product, dtype = _PRODUCTS[instruction.modifiers[0]], instruction.dtype
    result = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}") if "wide" in instruction else dtype
    if instruction.name == "mul":
        return instruction.compute(product, result=result)
    return instruction.compute(lambda a, b, c: product(a, b) + c, dtype, dtype, result, result=result)


@decodes("add sub", ".cc.INTEGER")
@decodes("addc subc", "(.cc)?.INTEGER")
@decodes("mad", ".(lo|hi).cc.INTEGER")
@decodes("madc", ".(lo|hi)(.cc)?.INTEGER")
def _with_carry(instruction: Instruction) -> Step:
    """The carry flag is one more predicate."""
    instruction.kernel.registers["carry flag"] = _PRED
    target, *sources = instruction.operands
    write = instruction.writer(target, instruction.dtype)
    reads = [instruction.reader(source, instruction.dtype) for source in sources]
    carry_in = instruction.reader("carry flag" if instruction.name.endswith("c") else "0", _PRED)
    carry_out = instruction.writer("carry flag" if "cc" in instruction else "_", _PRED)

    def step(threads: Threads) -> None:
        registers = threads.registers
        *first, second = (read(registers) for read in reads)
        a, b = bits(_PRODUCTS[instruction.modifiers[0]](*first) if first[1:] else first[0]), bits(second)
        carry, subtracts = carry_in(registers), instruction.name.startswith("sub")
        result = a - b - carry if subtracts else a + b + carry
        low, high = (a, b) if subtracts else (result, a)
        write(registers, result)
        carry_out(registers, (low < high) | (carry & (low == high)))

    return step


@decodes("dp4a", ".[us]32.[us]32")
@decodes("dp2a", ".(lo|hi).[us]32.[us]32")
def _dot_product(instruction: Instruction) -> Step:
    width, first = 8 if instruction.name == "dp4a" else 16, 16 * ("hi" in instruction)

    def field(value: Array, start: int, width: int) -> Array:
        return ((value << 32 - width - start) >> 32 - width).view(np.int32)

    def dot(a: Array, b: Array, total: Array) -> Array:
        for index in range(32 // width):
            total = total + field(a, width * index, width) * field(b, first + 8 * index, 8)
        return total

    return instruction.compute(dot, *(TYPES[name] for name in instruction.types), TYPES["s32"])


@decodes("shl shr", ".(BITS|INTEGER)")
def _shift(instruction: Instruction) -> Step:
    """NumPy, like PTX, shifts everything out when the count is too large."""
    shift, dtype = np.left_shift if instruction.name == "shl" else np.right_shift, instruction.dtype
    return instruction.compute(lambda a, count: shift(a, np.minimum(count, 64).astype(dtype)), dtype, _U32)


@decodes("shf", ".[lr].(wrap|clamp).b32")
def _funnel_shift(instruction: Instruction) -> Step:
    def shift(low: Array, high: Array, count: Array) -> Array:
        count = count & 31 if "wrap" in instruction else np.minimum(count, 32)
        return (join([low, high]) >> (32 - count if "l" in instruction else count)).astype(_U32)

    return instruction.compute(shift)


@decodes("bfe", ".[us](32|64)")
def _extract(instruction: Instruction) -> Step:
    dtype, width = instruction.dtype, 8 * instruction.dtype.itemsize

    def extract(a: Array, start: Array, length: Array) -> Array:
        start, length = (start & 255).astype(dtype), (length & 255).astype(dtype)
        spare = width - np.minimum(length, width)
        field: Array = ((a >> start) << spare) >> spare
        return field

    return instruction.compute(extract, dtype, _U32, _U32)


@decodes("bfi", ".b(32|64)")
def _insert(instruction: Instruction) -> Step:
    dtype = instruction.dtype

    def insert(field: Array, base: Array, start: Array, length: Array) -> Array:
        mask = ((np.ones((1, 1), dtype) << (length & 255)) - 1) << (start & 255)
        inserted: Array = base & ~mask | (field << (start & 255)) & mask
        return inserted

    return instruction.compute(insert, dtype, dtype, _U32, _U32)


@decodes("prmt", ".b32")
def _permute(instruction: Instruction) -> Step:
    def permute(a: Array, b: Array, selector: Array) -> Array:
        total = np.zeros((1, 1), _U32)
        for index in range(4):
            choice = selector >> 4 * index
            if choice.size == 1:
                source, signed = b if choice.item() & 4 else a, choice.item() & 8
                byte = source >> 8 * (choice.item() & 3)
                byte = (byte >> 7 & 1) * 255 if signed else byte & 255
            else:
                byte = np.where(choice & 4, b, a) >> 8 * (choice & 3) & 255
                byte = np.where(choice & 8, (byte >> 7) * 255, byte)
            total = total | byte << 8 * index
        return total

    return instruction.compute(permute)


@decodes("lop3", ".b32")
def _lookup(instruction: Instruction) -> Step:
    def lookup(a: Array, b: Array, c: Array, table: Array) -> Array:
        total = np.zeros((1, 1), _U32)
        for row in range(8):
            if table.item() >> row & 1:
                total = total | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return total

    return instruction.compute(lookup)


def _bit_length(value: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        value = value | value >> shift
    return np.bitwise_count(value).astype(_U32)


@decodes("popc clz", ".b(32|64)")
@decodes("bfind", "(.shiftamt)?.[us](32|64)")
def _count_bits(instruction: Instruction) -> Step:
    width = 8 * instruction.dtype.itemsize

    def count(a: Array) -> Array:
        if instruction.name == "popc":
            return np.bitwise_count(a).astype(_U32)
        length = _bit_length(bits(np.where(a < 0, ~a, a)))
        if instruction.name == "clz":
            return width - length
        return np.where(length > 0, width - length, length - 1) if "shiftamt" in instruction else length - 1

    return instruction.compute(count, result=_U32)


@decodes("brev", ".b(32|64)")
def _reverse(instruction: Instruction) -> Step:
    table = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")
    return instruction.compute(lambda a: join([table[byte] for byte in split(a, a.itemsize)[::-1]]))


@decodes("selp", ".SCALAR")
def _select(instruction: Instruction) -> Step:
    def choose(a: Array, b: Array, condition: Array) -> Array:
        return (a if condition.item() else b) if condition.size == 1 else select(condition, a, b)

    return instruction.compute(choose, instruction.dtype, instruction.dtype, _PRED)


@decodes("mov", ".(SCALAR|pred)")
def _move(instruction: Instruction) -> Step:
    target, source = instruction.operands
    if "{" not in target + source:
        return instruction.compute(lambda value: value)
    targets, sources, size = elements(target), elements(source), instruction.dtype.itemsize
    writes = instruction.writers(target, UNSIGNED[size // len(targets)])
    reads = instruction.readers(source, UNSIGNED[size // len(sources)])

    def step(threads: Threads) -> None:
        values = [read(threads.registers) for read in reads]
        for write, value in zip(writes, split(values[0], len(writes)) if writes[1:] else [join(values)], strict=True):
            write(threads.registers, value)

    return step
