"""The cost model of GPUs, in cycles. It only ranks choices.

Its constants follow from an H100's published rates, and have not been fitted to measurements.
"""

import math
from typing import NamedTuple

from opkiln.lowering.kernels.gpu.units import WARP

# From the end of one kernel to the first results of the next.
LAUNCH_CYCLES = 4000
# Bytes that the whole GPU moves in a cycle, and that one multiprocessor gets from the L2 cache and from shared memory.
_MEMORY_RATE, _CACHE_RATE, _SHARED_RATE = 1800, 28, 128
_LATENCY = 700  # Of a load from the L2 cache.
# What a multiprocessor holds at once, and how many warps start an instruction in each of its cycles.
_REGISTERS, _SHARED_BYTES, _THREADS, _SCHEDULERS = 65536, 200 << 10, 2048, 4
BUSY_THREADS = 512  # So many keep one busy.
# A thread's registers beside its sums, and the most that it has without spilling.
_OTHER_REGISTERS, _MOST_REGISTERS = 64, 240
# The share of a warp's time in which it can start instructions, if it is alone.
_ALONE = 0.6
# Instructions to address one load from global memory, and to keep a warp's loop going.
_LOAD_INSTRUCTIONS, _LOOP_INSTRUCTIONS = 9, 40
# Cycles of a multiprocessor: for one instruction of its tensor cores, and for a warp's wide load from shared memory.
MMA_CYCLES, MATRIX_LOAD_CYCLES, CHUNK_LOAD_CYCLES = 1.6, 4, 3.5
# And for one result: to store it, to requantise it, and to add one slice's share of it.
STORE_CYCLES, REQUANTISING_CYCLES, JOINING_CYCLES = 0.06, 0.1, 8 / _SHARED_RATE
BARRIER_CYCLES = 30
# Multiplications that wait for their registers' banks.
FMA_SLACK = 1.15


class StepWork(NamedTuple):
    """To multiply one step's panels: cycles of tensor cores and of shared memory, and the instructions of all warps."""

    tensor_cores: float
    shared_memory: float
    instructions: float


class ProductWork(NamedTuple):
    """Of one workgroup."""

    threads: int
    sum_registers: int
    shared_bytes: int
    stages: int
    steps: int
    step: StepWork
    step_bytes: int
    loads: float  # Of one thread in a step.
    holds_loads: bool  # Whether they pass through its registers.
    ending: float  # Cycles after the last step.


def of_a_pass(size: int) -> float:
    """For a kernel that only moves so many bytes."""
    return LAUNCH_CYCLES + size / _MEMORY_RATE


def of_a_product(work: ProductWork, count: int) -> float:
    """For a multiprocessor with so many workgroups. Either its units are the limit, or its threads' waits are."""
    registers = work.sum_registers + _OTHER_REGISTERS + work.loads * (3 if work.holds_loads else 1)
    if registers > _MOST_REGISTERS:
        return math.inf
    warps, (tensor_cores, shared_memory, instructions) = work.threads / WARP, work.step
    issuing = (instructions + warps * (_LOAD_INSTRUCTIONS * work.loads + _LOOP_INSTRUCTIONS)) / _SCHEDULERS
    moving = max(shared_memory + work.step_bytes / _SHARED_RATE, work.step_bytes / _CACHE_RATE)
    busy = count * (work.steps * max(tensor_cores, issuing, moving) + work.ending)
    alone = max(tensor_cores, issuing) * _SCHEDULERS / min(_SCHEDULERS, warps) / _ALONE
    room = min(_REGISTERS // (registers * work.threads), _SHARED_BYTES // work.shared_bytes, _THREADS // work.threads)
    life = work.steps * max(alone, _LATENCY / max(1, work.stages - 1)) + 2 * _LATENCY + work.ending
    return LAUNCH_CYCLES + math.cbrt(busy**3 + (math.ceil(count / room) * life) ** 3)
