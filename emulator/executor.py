"""Runs a kernel on many blocks at once. Threads part at a branch, and merge where they meet again."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from emulator import counts
from emulator.decoding import Instruction
from emulator.errors import KernelFault
from emulator.flow import BasicBlock, basic_blocks
from emulator.instructions import decode
from emulator.lanes import UNSIGNED, Array, both, compact, first_lane, select, uniform
from emulator.memory import POISON
from emulator.ptx import Kernel
from emulator.state import Batch, Launch, Threads, coordinates

# Fewer lanes leave NumPy's overhead to dominate, and more fall out of the cache.
_LANES = 32768


class Program:
    """A kernel, which is decoded at its first launch."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    @cached_property
    def blocks(self) -> list[BasicBlock]:
        instructions = []
        for statement in self.kernel.statements:
            try:
                instructions.append(decode(self.kernel, statement))
            except KernelFault as fault:
                raise KernelFault(f"{_place(self.kernel, statement.line)}: {fault}") from None
        return basic_blocks(self.kernel, instructions)

    def run(self, launch: Launch, sample: int | None = None, counting: bool = False) -> dict[str, Any] | None:
        total = math.prod(launch.grid)
        chosen = counts.sample_of(total, sample)
        batches = -(-len(chosen) * launch.threads // _LANES)
        executions = dict.fromkeys(self.blocks, 0)
        with np.errstate(all="ignore"):
            for blocks in np.array_split(chosen, batches) if self.blocks else ():
                _Scheduler(self.kernel, Batch(self.kernel, launch, blocks, counting), executions).run(self.blocks[0])
        return counts.report(self.kernel, launch, len(chosen), executions) if counting else None


def _place(kernel: Kernel, line: int) -> str:
    return f"kernel {kernel.name}, PTX line {line} `{' '.join(kernel.source[line - 1].split())}`"


class _Scheduler:
    def __init__(self, kernel: Kernel, batch: Batch, executions: dict[BasicBlock, int]) -> None:
        self._kernel, self._batch, self._executions = kernel, batch, executions
        self._waiting: dict[tuple[int, ...], tuple[BasicBlock, Threads]] = {}

    def run(self, entry: BasicBlock) -> None:
        batch, declared = self._batch, self._kernel.registers
        registers = {name: _poison(declared[name]) if name in declared else batch.special[name] for name in entry.live}
        self._waiting[entry.order] = entry, Threads(batch, None if batch.live.all() else batch.live, registers)
        while self._waiting:
            self._execute(*self._next())

    def _next(self) -> tuple[BasicBlock, Threads]:
        """The threads that are furthest behind, but for those at a barrier that others have yet to reach."""
        if len(self._waiting) == 1:
            return self._waiting.popitem()[1]
        for order in sorted(self._waiting):
            block, threads = self._waiting.pop(order)
            if not block.instructions[0].is_barrier:
                return block, threads
            complete = (threads.active | ~self._batch.live).all(axis=0, keepdims=True)
            ready, rest = threads.active & complete, threads.active & ~complete
            if rest.any():
                self._send(block, block.order, Threads(self._batch, rest, dict(threads.registers)))
            if ready.any():
                threads.mask = compact(ready)
                return block, threads
        if len(self._waiting) == 1:
            return self._waiting.popitem()[1]
        block, threads = self._waiting[min(self._waiting)]
        absent = self._batch.live & ~threads.active & threads.active.any(axis=0)
        fault = KernelFault("this thread is live, but waits at another barrier", first_lane(absent))
        raise self._located(fault, block.instructions[0])

    def _execute(self, block: BasicBlock, threads: Threads) -> None:
        if self._batch.counting:
            self._executions[block] += counts.warps(threads)
        registers = threads.registers
        taken = None
        for instruction in block.instructions:
            if instruction.is_branch and instruction.condition:
                taken = instruction.condition(registers)
            try:
                instruction.step(threads)
            except KernelFault as fault:
                raise self._located(fault, instruction) from None
            for name in instruction.dead:
                del registers[name]
        if taken is None:
            self._leave(block, block.successors[0], threads)
            return
        if taken.size == 1:
            self._leave(block, block.successors[not taken.item()], threads)
            return
        going, staying = both(threads.mask, taken), both(threads.mask, ~taken)
        if not going.any() or not staying.any():
            self._leave(block, block.successors[not going.any()], threads)
            return
        for successor, mask in zip(block.successors, (going, staying), strict=True):
            live = {name: registers[name] for name in successor.live} if successor else {}
            self._leave(block, successor, Threads(self._batch, compact(mask), live))

    def _leave(self, source: BasicBlock, target: BasicBlock | None, threads: Threads) -> None:
        if target:
            self._send(target, target.order_from(source), threads)
        else:
            self._batch.live = compact(self._batch.live & ~threads.active)

    def _send(self, block: BasicBlock, order: tuple[int, ...], threads: Threads) -> None:
        if order in self._waiting:
            others, registers = self._waiting[order][1], threads.registers
            assert threads.mask is not None and others.mask is not None
            for name in block.live:
                if registers[name] is not others.registers[name]:
                    registers[name] = select(others.mask, others.registers[name], registers[name])
            mask = threads.mask | others.mask
            threads.mask = None if mask.all() else compact(mask)
        self._waiting[order] = block, threads

    def _located(self, fault: KernelFault, instruction: Instruction) -> KernelFault:
        place = _place(self._kernel, instruction.line)
        if fault.lane:
            special, shape = self._batch.special, self._batch.shape
            thread = tuple(int(each) for each in coordinates(np.array(fault.lane[0]), self._batch.launch.block))
            block = tuple(int(np.broadcast_to(special[f"%ctaid.{axis}"], shape)[fault.lane]) for axis in "xyz")
            place += f", thread {thread} of block {block}"
        return KernelFault(f"{place}: {fault}")


def _poison(dtype: np.dtype[Any]) -> Array:
    return uniform(POISON << 32 | POISON, dtype if dtype.kind == "b" else UNSIGNED[dtype.itemsize])
