"""What the emulated device is, and its limits."""

import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from emulator.errors import DriverError, Status
from emulator.ptx import Kernel, Module

MAX_THREADS, MAX_BLOCK, MAX_GRID = 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535)
STATIC_SHARED = 48 * 1024
# The opcodes that need a target later than sm_60.
_FIRST_TARGETS = {
    61: r"dp[24]a\.",
    75: r"ldmatrix\.|mma\.|tanh\.",
    80: r"cp\.async|redux\.|mma\..*m16n8k(16|32)|.*\.(bf16|NaN|relu)|(min|max)\..*f16|cvt\..*f16x2",
    90: r"(add|sub|mul|setp?)\..*bf16|.*\.[us]16x2",
}


class Architecture(NamedTuple):
    model: str
    multiprocessors: int
    shared_kib_per_block: int
    shared_kib_per_multiprocessor: int
    threads_per_multiprocessor: int


ARCHITECTURES = {
    "sm_60": Architecture("P100", 56, 48, 64, 2048),
    "sm_61": Architecture("P40", 30, 48, 96, 2048),
    "sm_70": Architecture("V100", 80, 96, 96, 2048),
    "sm_75": Architecture("T4", 40, 64, 64, 1024),
    "sm_80": Architecture("A100", 108, 163, 164, 2048),
    "sm_86": Architecture("A10", 72, 99, 100, 1536),
    "sm_89": Architecture("L4", 58, 99, 100, 1536),
    "sm_90": Architecture("H100", 132, 227, 228, 2048),
}


@dataclass(frozen=True)
class Settings:
    arch: str
    devices: int
    counts: Path | None
    sample: int | None
    keep_going: bool
    faults: Path

    @property
    def level(self) -> int:
        return int(self.arch.removeprefix("sm_"))

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    def attributes(self) -> dict[int, int]:
        """By their numbers in `CUdevice_attribute`."""
        model = self.architecture
        return {
            **dict(enumerate((MAX_THREADS, *MAX_BLOCK, *MAX_GRID, STATIC_SHARED), start=1)),
            9: 65536,  # TOTAL_CONSTANT_MEMORY
            10: 32,  # WARP_SIZE
            12: 65536,  # MAX_REGISTERS_PER_BLOCK
            16: model.multiprocessors,
            39: model.threads_per_multiprocessor,
            41: 1,  # UNIFIED_ADDRESSING
            75: self.level // 10,
            76: self.level % 10,
            81: model.shared_kib_per_multiprocessor * 1024,
            82: 65536,  # MAX_REGISTERS_PER_MULTIPROCESSOR
            83: 1,  # MANAGED_MEMORY
            89: 1,  # CONCURRENT_MANAGED_ACCESS
            97: model.shared_kib_per_block * 1024,
            113: 1,  # READ_ONLY_HOST_REGISTER_SUPPORTED
            115: 1,  # MEMORY_POOLS_SUPPORTED
        }

    def record_fault(self, message: str) -> None:
        print(f"emulate-cuda: fault in {message}", file=sys.stderr, flush=True)
        with self.faults.open("a") as file:
            file.write(message + "\n")


def check_module(module: Module, level: int) -> None:
    if not module.target or module.target > level:
        raise DriverError(Status.INVALID_PTX, f"PTX for sm_{module.target} cannot run on sm_{level}")
    too_new = [(first, pattern) for first, pattern in _FIRST_TARGETS.items() if first > module.target]
    for name, kernel in module.kernels.items():
        if (size := kernel.sizes["shared"]) > STATIC_SHARED:
            reason = f"kernel {name} has {size} bytes of static shared memory, over {STATIC_SHARED}"
            raise DriverError(Status.INVALID_PTX, reason)
        for opcode in {statement.opcode for statement in kernel.statements}:
            if first := max((first for first, pattern in too_new if re.match(pattern, opcode)), default=0):
                reason = f"kernel {name} is for sm_{module.target}, but {opcode} needs sm_{first}"
                raise DriverError(Status.INVALID_PTX, reason)


def check_launch(kernel: Kernel, grid: tuple[int, ...], block: tuple[int, ...]) -> None:
    def refuse(rule: str) -> DriverError:
        return DriverError(Status.INVALID_VALUE, f"kernel {kernel.name} has grid {grid} and block {block}, but {rule}")

    for name, sizes, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
        if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
            raise refuse(f"a {name} must be from (1, 1, 1) to {limits}")
    most = min(MAX_THREADS, math.prod(kernel.directives.get("maxntid", [MAX_THREADS])))
    if math.prod(block) > most:
        raise refuse(f"may have at most {most} threads")
    if (required := kernel.directives.get("reqntid")) and (*required, 1, 1)[:3] != block:
        raise refuse(f"requires the block {required}")
