"""Turns a statement's operands into functions that read and write registers."""

import re
from collections import Counter
from collections.abc import Callable
from operator import itemgetter

import numpy as np

from emulator.errors import KernelFault
from emulator.lanes import TYPES, UNSIGNED, Array, DType, bits, uniform
from emulator.ptx import Kernel, Statement, literal
from emulator.state import SPECIAL_REGISTERS, Registers, Threads

Reader = Callable[[Registers], Array]
Writer = Callable[[Registers, Array], None]
Step = Callable[[Threads], None]
Decoder = Callable[["Instruction"], Step]

DECODERS: dict[str, list[tuple[re.Pattern[str], Decoder]]] = {}
_SHORTHANDS = {
    "INTEGER": "[us](?:16|32|64)",
    "BITS": "b(?:16|32|64)",
    "FLOAT": "(?:b?f16(?:x2)?|f32|f64)",
    "SCALAR": "(?:[bus](?:8|16|32|64)|b?f16|f32|f64)",
    "ROUNDING": "r[nzmp]",
}
_ADDRESS = re.compile(r"\[\s*([^\s+\]]+)\s*(?:\+\s*(\S+?))?\s*\]")


def decodes(names: str, modifiers: str = "") -> Callable[[Decoder], Decoder]:
    """Registers a decoder for every form that it knows. `modifiers` is a pattern in which a dot stands for itself."""
    for shorthand, pattern in _SHORTHANDS.items():
        modifiers = modifiers.replace(shorthand, pattern)

    def register(decoder: Decoder) -> Decoder:
        compiled = re.compile(modifiers.replace(".", r"\."))
        for name in names.split():
            DECODERS.setdefault(name, []).append((compiled, decoder))
        return decoder

    return register


def elements(operand: str) -> list[str]:
    return operand.strip("{}").replace(",", " ").split()


class Instruction:
    """Asking for a reader or a writer also records the register's use."""

    step: Step

    def __init__(self, kernel: Kernel, statement: Statement) -> None:
        self.kernel = kernel
        self.line, self.guard, self.opcode, self.operands = statement
        self.name, *self.modifiers = self.opcode.split(".")
        self.types = [modifier for modifier in self.modifiers if modifier in TYPES or modifier == "bf16"]
        self.is_barrier = self.name in ("bar", "barrier")
        self.is_branch = self.name in ("bra", "ret", "exit")
        self.targets = self.operands if self.name == "bra" else []
        self.reads: set[str] = set()
        self.writes: set[str] = set()
        self.dead: tuple[str, ...] = ()
        self.traffic: Counter[str] = Counter()
        self.condition = self.reader(self.guard, TYPES["pred"]) if self.guard else None

    def __contains__(self, modifier: str) -> bool:
        return modifier in self.modifiers

    @property
    def dtype(self) -> DType:
        return TYPES[self.types[-1]]

    def reader(self, operand: str, dtype: DType) -> Reader:
        """A register that is wider than `dtype` gives its low bits."""
        if operand[0] == "!":
            positive = self.reader(operand[1:], dtype)
            return lambda registers: ~positive(registers)
        declared = TYPES["u32"] if operand in SPECIAL_REGISTERS else self.kernel.registers.get(operand)
        if declared is None:
            value = self._constant(operand, dtype)
            return lambda registers: value
        self.reads.add(operand)
        if dtype.kind == "b":
            return itemgetter(operand)
        if declared.itemsize > dtype.itemsize:
            return lambda registers: bits(registers[operand]).astype(UNSIGNED[dtype.itemsize]).view(dtype)
        if declared.itemsize < dtype.itemsize:
            raise KernelFault(f"register {operand} is too narrow")
        return lambda registers: value if (value := registers[operand]).dtype is dtype else value.view(dtype)

    def _constant(self, operand: str, dtype: DType) -> Array:
        name, _, offset = operand.partition("+")
        if variable := self.kernel.variables.get(name):
            return uniform(variable.address + int(offset or 0), dtype)
        if operand[0] not in "-0123456789":
            raise KernelFault(f"unknown operand {operand}")
        value = literal(operand)
        if size := {"0f": 4, "0d": 8}.get(operand[:2].lower()):
            spelt = uniform(value, UNSIGNED[size])
            return spelt.view(dtype) if size == dtype.itemsize else spelt.view(f"f{size}").astype(dtype)
        if isinstance(value, int) and dtype.kind != "b":
            return uniform(value, UNSIGNED[dtype.itemsize]).view(dtype)
        return uniform(value, dtype)

    def writer(self, operand: str, dtype: DType) -> Writer:
        """A register that is wider than `dtype` gets the value extended."""
        if operand == "_":
            return lambda registers, value: None
        if (declared := self.kernel.registers.get(operand)) is None or declared.itemsize < dtype.itemsize:
            raise KernelFault(f"{operand} is not a register of {dtype.itemsize} bytes or more")
        self.writes.add(operand)
        if declared.itemsize == dtype.itemsize:
            return lambda registers, value: registers.__setitem__(operand, value)
        narrow, wide = dtype if dtype.kind == "i" else UNSIGNED[dtype.itemsize], UNSIGNED[declared.itemsize]
        return lambda registers, value: registers.__setitem__(operand, value.view(narrow).astype(wide))

    def readers(self, operand: str, dtype: DType) -> list[Reader]:
        return [self.reader(element, dtype) for element in elements(operand)]

    def writers(self, operand: str, dtype: DType) -> list[Writer]:
        return [self.writer(element, dtype) for element in elements(operand)]

    def address_parts(self, operand: str) -> tuple[str, int]:
        if not (match := _ADDRESS.fullmatch(operand)):
            raise KernelFault(f"unknown address {operand}")
        return match[1], int(match[2] or "0", 0)

    def address(self, operand: str) -> Reader:
        """Gives uint64."""
        base, offset = self.address_parts(operand)
        dtype = UNSIGNED[self.kernel.registers.get(base, UNSIGNED[8]).itemsize]
        read, added = self.reader(base, dtype), uniform(offset, dtype)
        return lambda registers: (read(registers) + added if offset else read(registers)).astype(np.uint64, copy=False)

    def compute(self, function: Callable[..., Array], *dtypes: DType, result: DType | None = None) -> Step:
        """The first operand becomes a function of the others, which have the instruction's type unless told."""
        target, *sources = self.operands
        write = self.writer(target, self.dtype if result is None else result)
        reads = [self.reader(*each) for each in zip(sources, dtypes or [self.dtype] * len(sources), strict=True)]

        def step(threads: Threads) -> None:
            registers = threads.registers
            write(registers, function(*[read(registers) for read in reads]))

        return step
