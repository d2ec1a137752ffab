"""Counts of instructions and of memory traffic, as docs/emulator.md defines them."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from emulator.flow import BasicBlock
from emulator.lanes import WARP, Array, by_warp
from emulator.ptx import Kernel
from emulator.state import Launch, Threads

_SECTOR, _BANKS = 32, 32
_TRAFFIC = [
    f"global_{way}_{unit}" for way in ("load", "store") for unit in ("requests", "bytes", "unique_bytes", "sectors")
]
_TRAFFIC += [f"shared_{way}_{unit}" for way in ("load", "store") for unit in ("requests", "wavefronts", "conflicts")]


def sample_of(total: int, sample: int | None) -> Array:
    """Blocks drawn at random, since even steps could keep to one edge of the grid."""
    if sample is None or sample >= total:
        return np.arange(total)
    return np.sort(np.random.default_rng(0).choice(total, sample, replace=False))


def warps(threads: Threads) -> int:
    """How many have an active thread."""
    active = threads.active
    return int(by_warp(active, len(active)).any(axis=1).sum()) * threads.batch.shape[1] // int(active.shape[1])


def _requests(threads: Threads, *values: Array) -> tuple[list[Array], int]:
    """A row of 32 lanes for each warp, with -1 in idle lanes, and the number of blocks that each row stands for."""
    active, *full = np.broadcast_arrays(threads.active, *values)
    rows = [np.where(active, value.astype(np.int64), -1).T.reshape(-1, WARP) for value in full]
    return rows, threads.batch.shape[1] // active.shape[1]


def _distinct(rows: Array) -> tuple[Array, Array]:
    """Each row sorted, and where a value that is not negative first appears in it."""
    rows = np.sort(rows, axis=1)
    return rows, np.diff(rows, axis=1, prepend=-1) != 0


def global_traffic(threads: Threads, way: str, addresses: Array, sizes: Array) -> dict[str, int]:
    """An aligned access of up to 16 bytes lies in one sector."""
    (starts, sizes), repeats = _requests(threads, addresses, sizes)
    # The size rides in the low bits, so that one sort serves all three counts.
    keys, first = _distinct(np.where(sizes > 0, starts * _SECTOR + sizes, -1))
    found = {
        "requests": (starts >= 0).any(axis=1).sum(),
        "bytes": sizes[sizes > 0].sum(),
        "unique_bytes": (keys[first] % _SECTOR).sum(),
        "sectors": np.count_nonzero(np.diff(keys // _SECTOR**2, axis=1, prepend=-1)),
    }
    return {f"global_{way}_{unit}": int(count) * repeats for unit, count in found.items()}


def _phases(units: Array, lanes: int, size: int) -> tuple[Array, Array]:
    """For each warp that is served `lanes` lanes at a time: its wavefronts, and its phases that have any."""
    rows, first = _distinct(units.reshape(-1, lanes))
    groups = 4 * _BANKS // size
    places = np.arange(len(rows))[:, None] * groups + rows % groups
    depth = np.bincount(places[first], minlength=len(rows) * groups).reshape(len(units), -1, groups).max(axis=2)
    return depth.sum(axis=1), np.count_nonzero(depth, axis=1)


def shared_traffic(threads: Threads, way: str, addresses: Array, size: int, pairing: bool) -> dict[str, int]:
    """A phase is a warp for up to 4 bytes a lane, half a warp for 8, and a quarter for 16."""
    size = max(size, 4)
    (units,), repeats = _requests(threads, addresses // size)
    lanes = WARP * 4 // size
    wavefronts, phases = _phases(units, lanes, size)
    if pairing and lanes < WARP:
        # Where lanes share their addresses in pairs, a phase takes twice as many.
        partners = np.stack([units[:, np.arange(WARP) ^ distance] for distance in (1, 2)])
        paired = ((units == partners) | (units < 0) | (partners < 0)).all(axis=2).any(axis=0)
        wavefronts = np.where(paired, _phases(units, 2 * lanes, size)[0], wavefronts)
    conflicts = np.maximum(wavefronts - phases, 0)
    found = {"requests": np.count_nonzero(phases), "wavefronts": wavefronts.sum(), "conflicts": conflicts.sum()}
    return {f"shared_{way}_{unit}": int(count) * repeats for unit, count in found.items()}


def report(kernel: Kernel, launch: Launch, blocks_run: int, executions: dict[BasicBlock, int]) -> dict[str, Any]:
    """Also clears the instructions' counts for the next launch."""

    def totals(blocks: Iterable[BasicBlock]) -> dict[str, Any]:
        opcodes: Counter[str] = Counter()
        traffic = Counter(dict.fromkeys(_TRAFFIC, 0))
        for block in blocks:
            for instruction in block.instructions:
                opcodes[instruction.opcode] += executions[block]
                traffic.update(instruction.traffic)
        return {"instructions": dict(opcodes.most_common()), **traffic}

    def part(blocks: list[BasicBlock]) -> dict[str, Any]:
        lines = [instruction.line for block in blocks for instruction in block.instructions]
        head = {"label": blocks[0].label, "lines": [min(lines), max(lines)], "depth": len(blocks[0].loops)}
        return {**head, "executions": executions[blocks[0]], **totals(blocks)}

    run = [block for block, count in executions.items() if count]
    bodies = [[block for block in run if header in block.loops] for header in run if header in header.loops]
    result = {
        "kernel": kernel.name,
        "grid": launch.grid,
        "block": launch.block,
        "shared_bytes": kernel.sizes["shared"] + launch.dynamic_shared,
        "local_bytes": kernel.sizes["local"],
        "blocks": math.prod(launch.grid),
        "blocks_run": blocks_run,
        **totals(run),
        "loops": [{"innermost": all(each.loops == body[0].loops for each in body), **part(body)} for body in bodies],
        "basic_blocks": [part([block]) for block in run],
    }
    for block in run:
        for instruction in block.instructions:
            instruction.traffic.clear()
    return result
