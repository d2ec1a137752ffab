"""Parses PTX into flat kernels: calls are inlined, scoped names are made unique, and variables get addresses."""

import itertools
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from emulator.errors import KernelFault
from emulator.lanes import TYPES, UNSIGNED, DType
from emulator.memory import GlobalMemory

# The distance between the addresses of a kernel's parameters.
PARAMETER_STRIDE = 1 << 16
_COMMENTS = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*?\.(?:loc|file)\s[^\n]*", re.S | re.M)
_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+\s*:(?!:)|[^;]*;)")
_VARIABLE = re.compile(
    r"(\.extern\s+)?\.(global|const|shared|local|param)\s+(?:\.align\s+(\d+)\s+)?\.(\w+)\s+(?:\.[\w.\s]*\s)?"
    r"([\w$%]+)\s*(?:\[(\d*)\])?\s*(?:=\s*\{?([^;}]*)\}?)?\s*(?:[;,]|$)"
)
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*);", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+")
_NAME = re.compile(r"(?<![\w.])[%$A-Za-z_][\w$]*")


class Variable(NamedTuple):
    space: str
    address: int


class Statement(NamedTuple):
    line: int
    guard: str | None
    opcode: str
    operands: list[str]


class _Function(NamedTuple):
    is_kernel: bool
    results: str
    parameters: str
    directives: str
    body: int


@dataclass
class Kernel:
    name: str
    source: list[str]
    directives: dict[str, list[int]]
    variables: dict[str, Variable]
    parameter_sizes: dict[str, int] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    registers: dict[str, DType] = field(default_factory=dict)
    # The bytes taken in each space.
    sizes: dict[str, int] = field(default_factory=lambda: {"shared": 0, "local": 0})

    def place(self, name: str, space: str, size: int, alignment: int) -> None:
        start = -(-self.sizes[space] // alignment) * alignment
        self.variables[name], self.sizes[space] = Variable(space, start), start + size


def literal(text: str) -> int | float:
    """A float that is spelt in hexadecimal gives its bits."""
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    return float(text) if "." in text else int(text.rstrip("U"), 0)


def _layout(declaration: re.Match[str]) -> tuple[int, int]:
    size = TYPES[declaration[4]].itemsize
    return size * (1 if declaration[6] is None else int(declaration[6] or 0)), int(declaration[3] or size)


class Module:
    def __init__(self, text: str, memory: GlobalMemory) -> None:
        self._source = text.split("\n")
        self._text = text = _COMMENTS.sub(lambda comment: "\n" * comment[0].count("\n"), text)
        target = re.search(r"\.target\s+sm_(\d+)", text)
        self.target = int(target[1]) if target else None
        self._scopes = itertools.count()
        self._functions: dict[str, _Function] = {}
        self._shared: list[re.Match[str]] = []
        self.variables: dict[str, Variable] = {}
        start = 0
        while header := _FUNCTION.search(text, start):
            self._declare(text[start : header.start()], memory)
            start = header.end()
            if header[6] == "{":
                kind, results, name, parameters, directives, _ = header.groups("")
                self._functions[name] = _Function(kind == "entry", results, parameters, directives, start)
                start = self._end_of_body(start)
        self._declare(text[start:], memory)
        self.kernels = {name: self._flatten(name) for name, each in self._functions.items() if each.is_kernel}

    def _end_of_body(self, start: int) -> int:
        depth = 1
        for brace in re.compile("[{}]").finditer(self._text, start):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                return brace.end()
        raise KernelFault("a function's body does not end")

    def _declare(self, text: str, memory: GlobalMemory) -> None:
        for declaration in _VARIABLE.finditer(text):
            if declaration[2] == "shared":
                self._shared.append(declaration)
                continue
            size = max(_layout(declaration)[0], 1)
            address = memory.allocate(size)
            self.variables[declaration[5]] = Variable("global", address)
            words = memory.span(address, size).view(UNSIGNED[TYPES[declaration[4]].itemsize])
            values = [int(literal(value)) % 2**64 for value in _OPERAND.findall(declaration[7] or "")]
            words[:] = 0
            words[: len(values)] = np.array(values, np.uint64)

    def _statements(self, start: int) -> Iterator[tuple[int, str]]:
        line, counted, depth = 1, 0, 1
        while depth and (match := _STATEMENT.match(self._text, start)):
            line += self._text.count("\n", counted, match.start(1))
            counted, start = match.start(1), match.end()
            depth += (match[1] == "{") - (match[1] == "}")
            yield line, match[1]

    def _flatten(self, name: str) -> Kernel:
        function = self._functions[name]
        found = re.findall(r"\.(\w+)\s+([\d,\s]+)", function.directives)
        directives = {key: [int(number) for number in numbers.split(",")] for key, numbers in found}
        kernel = Kernel(name, self._source, directives, dict(self.variables))
        kernel.parameter_sizes = {each[5]: _layout(each)[0] for each in _VARIABLE.finditer(function.parameters)}
        for index, parameter in enumerate(kernel.parameter_sizes):
            kernel.variables[parameter] = Variable("param", index * PARAMETER_STRIDE)
        self._inline(kernel, function, {}, "")
        if self._shared:
            used = set(_NAME.findall(" ".join(" ".join(each.operands) for each in kernel.statements)))
            # Dynamic shared memory has no size here, and follows all that is static.
            for declaration in sorted(self._shared, key=lambda each: bool(each[1])):
                if declaration[5] in used:
                    kernel.place(declaration[5], "shared", *_layout(declaration))
        return kernel

    def _inline(self, kernel: Kernel, function: _Function, arguments: dict[str, str], suffix: str) -> None:
        statements = list(self._statements(function.body))
        labels = [text[:-1].strip() for _, text in statements if text.endswith(":")]
        names = ChainMap({label: label + suffix for label in labels if suffix} | arguments)
        suffixes = [suffix]

        def renamed(text: str) -> str:
            return _NAME.sub(lambda name: names.get(name[0], name[0]), text) if suffixes[-1] else text

        def declared(name: str) -> str:
            if suffixes[-1]:
                names[name] = name + suffixes[-1]
            return name + suffixes[-1]

        for line, text in statements[:-1]:
            if text == "{":
                names = names.new_child()
                suffixes.append(f"${next(self._scopes)}")
            elif text == "}":
                names = names.parents
                suffixes.pop()
            elif text.endswith(":"):
                kernel.labels[text[:-1].strip() + suffix] = len(kernel.statements)
            elif registers := re.match(r"\.reg\s*\.(\w+)\s+(.*);", text, re.S):
                for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", registers[2]):
                    for index in range(int(count)) if count else [""]:
                        kernel.registers[declared(f"{name}{index}")] = TYPES[registers[1]]
            elif variable := _VARIABLE.match(text):
                # The arguments of a call live in local memory.
                space = "shared" if variable[2] == "shared" else "local"
                kernel.place(declared(variable[5]), space, *_layout(variable))
            elif instruction := _INSTRUCTION.match(text):
                guard, opcode = instruction[1] and renamed(instruction[1]), instruction[2]
                operands = _OPERAND.findall(renamed(instruction[3]))
                if opcode.startswith("call") and not guard and self._call(kernel, operands):
                    continue
                if opcode.startswith("ret") and suffix:
                    opcode, operands = "bra", ["$return" + suffix]
                if opcode != ".pragma":
                    kernel.statements.append(Statement(line, guard, opcode, operands))
            elif text != ";":
                raise KernelFault(f"kernel {kernel.name}, PTX line {line}: cannot parse `{text}`")
        kernel.labels["$return" + suffix] = len(kernel.statements)

    def _call(self, kernel: Kernel, operands: list[str]) -> bool:
        """A call to what this module does not define stays, as an unknown instruction."""
        callee = self._functions.get(next(operand for operand in operands if operand[0] != "("))
        if callee:
            formal = [each[5] for text in (callee.results, callee.parameters) for each in _VARIABLE.finditer(text)]
            actual = _NAME.findall(" ".join(operand for operand in operands if operand[0] == "("))
            self._inline(kernel, callee, dict(zip(formal, actual, strict=True)), f"${next(self._scopes)}")
        return callee is not None
