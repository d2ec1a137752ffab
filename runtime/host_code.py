"""Following the host's side of a module, to learn what it would ask of a device.

This knows the part of IREE's bytecode that computes sizes and records commands. IREE has verified the module by then.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from opkiln.runtime.flatbuffer import Table

# The fields of IREE's BytecodeModuleDef.
_IMPORTS, _EXPORTS, _RODATA, _DESCRIPTORS, _VERSION, _BYTECODE = 6, 7, 9, 12, 13, 14
_KNOWN_VERSION = 17
_DESCRIPTOR, _RODATA_ALIGNMENT = struct.Struct("<ii12x"), 64
# Bits of a register's number, and of a function's.
_IS_REFERENCE, _IS_MOVED, _IS_IMPORT = 0x8000, 0x4000, 0x8000_0000

_LOAD_GLOBAL, _STORE_GLOBAL, _RODATA_CONSTANT, _SELECT_REFERENCE, _DISCARD = 0x08, 0x09, 0x11, 0x1E, 0x85
_BLOCK, _BRANCH, _BRANCH_IF, _RETURN = 0x79, 0x56, 0x57, 0x5A
# The layout of each constant's value.
_CONSTANTS = {0x0D: "i", 0x0F: "q"}
# For each kind of call, whether it is variadic and whether it may yield.
_CALLS = {0x58: (False, False), 0x59: (True, False), 0x87: (False, True), 0x88: (True, True)}
# For each instruction on integers: its opcodes for 32 and 64 bits, how many operands it has, and what it computes.
_Arithmetic = tuple[tuple[int | None, int | None, int, Callable[..., int]], ...]
_SIGNED: _Arithmetic = (
    (0x0C, 0x0E, 0, int),
    (0x1C, 0x1D, 3, lambda condition, x, y: x if condition else y),
    (0x22, 0x2A, 2, operator.add),
    (0x23, 0x2B, 2, operator.sub),
    (0x24, 0x2C, 2, operator.mul),
    (0x25, 0x2D, 2, lambda x, y: math.trunc(Fraction(x, y))),
    (0x27, 0x2F, 2, lambda x, y: x - y * math.trunc(Fraction(x, y))),
    (0x29, 0x31, 3, lambda x, y, z: x * y + z),
    (0x32, 0x36, 1, operator.invert),
    (0x33, 0x37, 2, operator.and_),
    (0x34, 0x38, 2, operator.or_),
    (0x35, 0x39, 2, operator.xor),
    (0x3B, 0x3E, 2, operator.rshift),
    (0x42, 0x47, 1, int),  # To that many bits.
    (0x49, 0x4E, 2, operator.eq),
    (0x4A, 0x4F, 2, operator.ne),
    (0x4B, 0x50, 2, operator.lt),
    (0x4D, 0x52, 1, bool),
    (0x77, 0x78, 1, abs),
    (0x7A, 0x7E, 2, min),
    (0x7C, 0x80, 2, max),
    (None, 0x48, 1, lambda x: x % 2**32),
)
_UNSIGNED: _Arithmetic = (
    (0x26, 0x2E, 2, operator.floordiv),
    (0x28, 0x30, 2, operator.mod),
    (0x3A, 0x3D, 2, operator.lshift),
    (0x3C, 0x3F, 2, operator.rshift),
    (0x4C, 0x51, 2, operator.lt),
    (0x7B, 0x7F, 2, min),
    (0x7D, 0x81, 2, max),
)


def _wrapping(function: Callable[..., int], bits: int, is_signed: bool) -> Callable[..., int]:
    """A register holds a signed number."""
    half = 1 << (bits - 1)
    return lambda *xs: (function(*(x if is_signed else x % (2 * half) for x in xs)) + half) % (2 * half) - half


# The instructions that compute one register from so many others.
_PURE: dict[int, tuple[int, Callable[..., Any]]] = {
    opcode: (count, _wrapping(function, bits, table is _SIGNED))
    for table in (_SIGNED, _UNSIGNED)
    for narrow, wide, count, function in table
    for opcode, bits in ((narrow, 32), (wide, 64))
    if opcode is not None
}
_PURE |= {0x10: (0, lambda: None), 0x55: (1, lambda x: int(x is not None)), 0x86: (1, lambda x: x)}


class CannotFollow(Exception):
    """The module does something that only IREE can."""


class _Cursor:
    def __init__(self, code: memoryview) -> None:
        self._code, self.position = code, 0

    def take(self, layout: str) -> int:
        (value,) = struct.unpack_from(f"<{layout}", self._code, self.position)
        self.position += struct.calcsize(layout)
        return int(value)

    def register(self) -> int:
        return self.take("H") & ~_IS_MOVED

    def list_of(self, item: Callable[[], Any]) -> list[Any]:
        self.position += self.position % 2
        return [item() for _ in range(self.take("H"))]

    def branch(self) -> tuple[int, list[tuple[int, int]]]:
        """Where it goes, and which registers it copies to which."""
        return self.take("I"), self.list_of(lambda: (self.register(), self.register()))


class HostCode:
    def __init__(self, code: memoryview) -> None:
        module, end = Table(code, 4), 4 + struct.unpack_from("<I", code)[0]
        if (version := module.numbers(_VERSION, "I")[0] >> 16) != _KNOWN_VERSION:
            raise CannotFollow(f"bytecode version {version}")
        external, bytecode = code[end + -end % _RODATA_ALIGNMENT :], module.content(_BYTECODE)
        self._rodata = [
            each.content(2) or external[each.numbers(3, "Q")[0] :][: each.numbers(4, "Q")[0]]
            for each in module.tables(_RODATA)
        ]
        places = _DESCRIPTOR.iter_unpack(module.content(_DESCRIPTORS, _DESCRIPTOR.size))
        self._functions = [bytecode[start : start + size] for start, size in places]
        self._imports = [each.text(0) for each in module.tables(_IMPORTS)]
        self._exports = {each.text(0): each.numbers(1, "i")[0] for each in module.tables(_EXPORTS)}
        self._globals: dict[int, Any] = {}
        self._is_initialized = False

    def initialize(self, host: Any) -> None:
        """The import `hal.fence.await` is the method `hal_fence_await` of `host`, and so on."""
        if "__init" in self._exports:
            self.call("__init", [], host)
        self._is_initialized = True

    def call(self, name: str, arguments: Sequence[Any], host: Any) -> list[Any]:
        """The arguments and the results are references."""
        return self._run(self._exports[name], arguments, host)

    def _run(self, function: int, arguments: Sequence[Any], host: Any) -> list[Any]:
        at = _Cursor(self._functions[function])
        # A number of 64 bits has two registers. Here it is all in the first.
        registers: dict[int, Any] = dict(enumerate(arguments, _IS_REFERENCE))
        while (opcode := at.take("B")) != _RETURN:
            if opcode in (_BRANCH, _BRANCH_IF):
                is_taken = opcode == _BRANCH or registers[at.register()]
                first = at.branch()
                at.position, copies = first if is_taken else at.branch()
                for source, target in copies:
                    registers[target] = registers.get(source)
            elif opcode in _CALLS:
                self._call(at, registers, host, *_CALLS[opcode])
            elif opcode == _STORE_GLOBAL and not self._is_initialized:
                number, _ = at.take("I"), at.take("I")
                self._globals[number] = registers.get(at.register())
            elif opcode == _DISCARD:
                at.list_of(at.register)
            elif opcode != _BLOCK:
                value = self._evaluate(opcode, at, registers)
                registers[at.register()] = value
        return _references(at.list_of(at.register), registers)

    def _evaluate(self, opcode: int, at: _Cursor, registers: dict[int, Any]) -> Any:
        if opcode in _PURE:
            count, function = _PURE[opcode]
            return function(*(registers.get(at.register()) for _ in range(count)))
        if opcode in _CONSTANTS:
            return at.take(_CONSTANTS[opcode])
        if opcode == _RODATA_CONSTANT:
            return self._rodata[at.take("I")]
        if opcode == _LOAD_GLOBAL:
            number, _ = at.take("I"), at.take("I")
            return self._globals.get(number)
        if opcode == _SELECT_REFERENCE:
            condition, _, first, second = at.register(), at.take("I"), at.register(), at.register()
            return registers.get(first if registers[condition] else second)
        raise CannotFollow(f"instruction {opcode:#x}")

    def _call(self, at: _Cursor, registers: dict[int, Any], host: Any, is_variadic: bool, may_yield: bool) -> None:
        function = at.take("I")
        # How many items each operand has, or -1 for a plain one.
        counts = at.list_of(lambda: at.take("h")) if is_variadic else []
        operands, resume = at.list_of(at.register), at.take("I") if may_yield else None
        targets = at.list_of(at.register)
        if function & _IS_IMPORT:
            name = self._imports[function & ~_IS_IMPORT]
            if not (method := getattr(host, name.replace(".", "_"), None)):
                raise CannotFollow(name)
            lengths = {"lengths": [count for count in counts if count >= 0]} if is_variadic else {}
            answer = method(*map(registers.get, operands), **lengths)
            results = list(answer) if len(targets) > 1 else [answer] * len(targets)
        else:
            results = self._run(function, _references(operands, registers), host)
        registers.update(zip(targets, results, strict=True))
        if resume is not None:
            at.position = resume


def _references(numbers: Sequence[int], registers: dict[int, Any]) -> list[Any]:
    if not all(number & _IS_REFERENCE for number in numbers):
        raise CannotFollow("a function that takes or gives numbers")
    return [registers.get(number) for number in numbers]
