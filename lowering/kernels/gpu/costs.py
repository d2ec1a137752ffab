"""The cost model of GPUs, in cycles of an H100. It only ranks choices."""

import math
from typing import TYPE_CHECKING

from opkiln.dialects.stablehlo.sizes import fixed, product
from opkiln.lowering.kernels.gpu.tiles import WarpTile
from opkiln.lowering.kernels.gpu.units import WARP

if TYPE_CHECKING:
    from opkiln.lowering.kernels.gpu.gemm import Gemm

# From the end of one kernel to the first results of the next.
LAUNCH_CYCLES = 4000
# Bytes that the whole GPU moves in a cycle, and that one multiprocessor gets from the L2 cache.
MEMORY_RATE, CACHE_RATE = 1800, 28
LATENCY = 700  # Of a load from the L2 cache.
# What a multiprocessor holds at once.
REGISTERS, SHARED_BYTES, THREADS = 65536, 200 << 10, 2048
BUSY_THREADS = 512  # So many keep one busy.
_MOST_REGISTERS = 240  # Of one thread.
# The share of a warp's time in which it can start instructions, if it is alone.
_ALONE = 0.6


def of_a_pass(size: int) -> float:
    """For a kernel that only moves so many bytes."""
    return LAUNCH_CYCLES + size / MEMORY_RATE


def of_a_product(kernel: "Gemm") -> float:
    p, tile, unit = kernel.product, kernel.tile, kernel.unit
    itemsize, warps, pair = p.multiplier.lhs.itemsize, tile.threads / WARP, tile.panels(p.lhs, p.rhs)
    words, is_direct = tile.terms * min(4, itemsize) / 4, all(panel.is_direct(unit) for panel in pair)
    loads = sum(panel.size / panel.lanes(unit) for panel in pair) / WARP
    # These count for one step of one workgroup, in cycles of its multiprocessor.
    if isinstance(tile, WarpTile):
        blocks = tile.rows * tile.columns * words / (16 * 8 * 8)
        reads = tile.grid[0] * tile.grid[1] * sum(tile.own) / 16 * words / 8
        arithmetic, banks, instructions = 1.6 * blocks, 4 * reads, blocks + 2 * reads
    else:
        reads = tile.team / WARP * sum(tile.own) * words / 4
        instructions = 1.15 * tile.rows * tile.columns * words / WARP + reads
        arithmetic, banks = 0, 2.5 * reads
    size = (tile.rows + tile.columns) * tile.terms * itemsize
    issue = (instructions + 9 * loads + 40 * warps) / 4
    step = max(arithmetic, banks + size / 128, issue, size / CACHE_RATE)
    registers = tile.sums * p.multiplier.sum.itemsize // 4 + 64 + loads / warps * (1 if is_direct else 3)
    if registers > _MOST_REGISTERS:
        return math.inf
    room = min(REGISTERS // (registers * tile.threads), SHARED_BYTES // kernel.shared_bytes, THREADS // tile.threads)
    count = math.ceil(fixed(kernel.items) / unit.processors)
    alone = max(max(issue, arithmetic) * 4 / min(4, warps) / _ALONE, LATENCY / max(1, kernel.stages - 1))
    steps, ending = (
        fixed(kernel.steps),
        tile.rows * tile.columns * (0.05 + 0.03 * tile.slices + 0.1 * p.multiplier.is_bytes),
    )
    busy, waiting = count * (steps * step + ending), math.ceil(count / room) * (steps * alone + 2 * LATENCY + ending)
    total: float = LAUNCH_CYCLES + (busy**3 + waiting**3) ** (1 / 3)
    if (parts := fixed(kernel.parts)) == 1:
        return total
    return total + of_a_pass(4 * (2 * parts + 1) * fixed(product((p.pixels, p.groups, p.columns))))
