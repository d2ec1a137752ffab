"""The instructions of PTX, a family to a file."""

import numpy as np

from emulator.decoding import DECODERS, Instruction, Reader, Step
from emulator.errors import KernelFault
from emulator.instructions import accesses, conversions, floating, integer, tensor_cores, warps  # noqa: F401
from emulator.lanes import both, select
from emulator.ptx import Kernel, Statement
from emulator.state import Threads


def decode(kernel: Kernel, statement: Statement) -> Instruction:
    instruction = Instruction(kernel, statement)
    modifiers = instruction.opcode.removeprefix(instruction.name)
    decoder = next((each for pattern, each in DECODERS.get(instruction.name, ()) if pattern.fullmatch(modifiers)), None)
    if not decoder or (instruction.guard and instruction.is_barrier):
        raise KernelFault(f"unknown instruction {instruction.opcode}")
    with np.errstate(all="ignore"):
        instruction.step = decoder(instruction)
    if instruction.condition and not instruction.is_branch:
        instruction.reads |= instruction.writes
        instruction.step = _guarded(instruction.step, instruction.condition, instruction.writes)
    return instruction


def _guarded(step: Step, condition: Reader, written: set[str]) -> Step:
    def guarded(threads: Threads) -> None:
        registers = threads.registers
        wanted = condition(registers)
        if wanted.all():
            step(threads)
        elif (mask := both(threads.mask, wanted)).any():
            before = {name: registers[name] for name in written}
            step(Threads(threads.batch, mask, registers))
            for name, value in before.items():
                registers[name] = select(wanted, registers[name], value)

    return guarded
