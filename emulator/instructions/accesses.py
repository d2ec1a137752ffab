"""Loads, stores, asynchronous copies and atomics."""

from collections.abc import Callable

import numpy as np

from emulator import counts
from emulator.decoding import Instruction, Step, decodes
from emulator.errors import KernelFault
from emulator.instructions.integer import UFUNCS
from emulator.lanes import TYPES, UNSIGNED, Array, both, compact, first_lane, join, select, split, uniform
from emulator.memory import BASE
from emulator.ptx import PARAMETER_STRIDE
from emulator.state import Threads

# Where the other spaces lie among generic addresses.
_WINDOWS = {"shared": 0x1000 << 32, "local": 0x1001 << 32}
_SPACES = {"global": "global", "const": "global", "shared": "shared", "shared::cta": "shared"}
_SPACES |= {"local": "local", "param": "local", "param::func": "local"}
_HINTS = r"volatile|weak|relaxed|acquire|release|acq_rel|cta|gpu|sys|nc|ca|cg|cs|lu|cv|wb|wt|L1::\w+|L2::\d+B"
_QUALIFIERS = f"(.({'|'.join(_SPACES)}|{_HINTS}))*"
_ATOMICS: dict[str, Callable[..., Array]] = {
    **UFUNCS,
    "exch": lambda old, value: value,
    "cas": lambda old, expected, value: select(old == expected, value, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def space_of(instruction: Instruction) -> str | None:
    return next((_SPACES[modifier] for modifier in instruction.modifiers if modifier in _SPACES), None)


def resolve(threads: Threads, space: str | None, addresses: Array, size: int, used_bytes: int = 0) -> tuple[str, Array]:
    """Checks an access, and gives its space and its offsets there. Idle lanes get an active lane's."""
    batch, mask = threads.batch, threads.mask
    if space == "shared":
        addresses = compact(addresses)
    if mask is not None and addresses.size > 1:
        # An address counts if any of the lanes that share it is active.
        axes = tuple(axis for axis in (0, 1) if addresses.shape[axis] == 1)
        used = np.broadcast_to(mask.any(axis=axes, keepdims=True), addresses.shape)
        addresses = np.where(used, addresses, addresses.flat[used.argmax()])
    if not space:
        space = next((name for name, start in _WINDOWS.items() if int(addresses[0, 0]) >> 32 == start >> 32), "global")
        addresses = addresses - _WINDOWS.get(space, 0)
    if size > 1 and np.bitwise_or.reduce(addresses, axis=None) & size - 1:
        raise _fault(
            threads, addresses, addresses % size != 0, f"misaligned in {space} memory: {size} bytes at {{:#x}}"
        )
    if space == "global":
        if (outside := batch.launch.memory.outside(addresses, used_bytes or size)) is not None:
            lane = first_lane(outside, mask)
            raise KernelFault(batch.launch.memory.describe(_at(threads, addresses, lane), size), lane)
        return space, addresses.view(np.int64) - BASE
    limit = batch.shared.size if space == "shared" else batch.local_size
    if int(addresses.max()) + size > limit:
        reason = f"out of bounds in {space} memory: {size} bytes at {{:#x}}, of {limit} bytes"
        raise _fault(threads, addresses, addresses > limit - size, reason)
    if space == "local":
        return space, addresses.view(np.int64) + batch.local_starts
    return space, addresses.view(np.int64)


def _at(threads: Threads, values: Array, lane: tuple[int, int]) -> int:
    return int(np.broadcast_to(values, threads.batch.shape)[lane])


def _fault(threads: Threads, addresses: Array, guilty: Array, reason: str) -> KernelFault:
    lane = first_lane(guilty, threads.mask)
    return KernelFault(reason.format(_at(threads, addresses, lane)), lane)


def _table(threads: Threads, space: str, size: int) -> Array:
    """Global or local memory, with a row of words for each aligned access."""
    memory = threads.batch.local if space == "local" else threads.batch.launch.memory.bytes
    return memory.view(UNSIGNED[min(size, 4)]).reshape(-1, max(size // 4, 1))


def _gather(threads: Threads, space: str, offsets: Array, size: int) -> list[Array]:
    rows = _table(threads, space, size).take(offsets >> size.bit_length() - 1, axis=0, mode="clip")
    return [np.ascontiguousarray(rows[..., word]) for word in range(rows.shape[-1])]


def _regrouped(parts: list[Array], size: int) -> list[Array]:
    """The same bits in parts of another size."""
    if parts[0].itemsize >= size:
        return (
            parts
            if parts[0].itemsize == size
            else [each for part in parts for each in split(part, part.itemsize // size)]
        )
    count = size // parts[0].itemsize
    return [join(parts[start : start + count]) for start in range(0, len(parts), count)]


def _count(instruction: Instruction, threads: Threads, space: str, way: str, offsets: Array, size: int) -> None:
    if threads.batch.counting and space == "global":
        instruction.traffic.update(counts.global_traffic(threads, way, offsets, np.array(size)))
    elif threads.batch.counting and space == "shared":
        instruction.traffic.update(counts.shared_traffic(threads, way, offsets, size, instruction.name == "ld"))


@decodes("ld ldu", _QUALIFIERS + "(.v[24])?.SCALAR")
def _load(instruction: Instruction) -> Step:
    targets, source = instruction.operands
    dtype, declared = instruction.dtype, space_of(instruction)
    writes = instruction.writers(targets, dtype)
    size, address = dtype.itemsize * len(writes), instruction.address(source)

    def load_argument(threads: Threads) -> None:
        """LLVM may choose between parameters by their addresses."""
        arguments, addresses = list(threads.batch.launch.arguments.values()), address(threads.registers)
        places = [divmod(each, PARAMETER_STRIDE) for each in addresses.ravel().tolist()]
        values = np.stack([np.frombuffer(arguments[index], dtype, len(writes), start) for index, start in places], 1)
        for write, value in zip(writes, values, strict=True):
            write(threads.registers, value.reshape(addresses.shape))

    variable = instruction.kernel.variables.get(instruction.address_parts(source)[0])
    if "param" in instruction and not (variable and variable.space == "local"):
        return load_argument

    def load(threads: Threads) -> None:
        # LLVM widens an aligned load past the end of its data, which cannot fault. The extra bytes are poison.
        space, offsets = resolve(threads, declared, address(threads.registers), size, used_bytes=1)
        _count(instruction, threads, space, "load", offsets, size)
        if space == "shared":
            words = threads.batch.shared.load(offsets, size, threads.mask)
        else:
            words = _gather(threads, space, offsets, size)
        for write, value in zip(writes, _regrouped(words, dtype.itemsize), strict=True):
            write(threads.registers, value)

    return load


@decodes("st", _QUALIFIERS + "(.v[24])?.SCALAR")
def _store(instruction: Instruction) -> Step:
    target, sources = instruction.operands
    address, declared = instruction.address(target), space_of(instruction)
    reads = instruction.readers(sources, UNSIGNED[instruction.dtype.itemsize])
    size = instruction.dtype.itemsize * len(reads)

    def store(threads: Threads) -> None:
        space, offsets = resolve(threads, declared, address(threads.registers), size)
        _count(instruction, threads, space, "store", offsets, size)
        words = _regrouped([read(threads.registers) for read in reads], min(size, 4))
        if space == "shared":
            threads.batch.shared.store(offsets, size, words, threads.mask)
            return
        active, rows, *words = np.broadcast_arrays(threads.active, offsets >> size.bit_length() - 1, *words)
        lanes = ... if threads.mask is None else active
        table, rows = _table(threads, space, size), rows[lanes]
        for index, word in enumerate(words):
            table[:, index][rows] = word[lanes]

    return store


@decodes("cvta", "(.to)?.(global|const|shared|shared::cta|local).u64")
def _convert_address(instruction: Instruction) -> Step:
    start = _WINDOWS.get(space_of(instruction) or "", 0)
    shift = uniform(-start if "to" in instruction else start, TYPES["u64"])
    return instruction.compute(lambda address: address + shift)


@decodes("cp", r".async.c[ag].shared(::cta)?.global(.L2::\d+B)?")
def _copy(instruction: Instruction) -> Step:
    target, source = map(instruction.address, instruction.operands[:2])
    size, last = int(instruction.operands[2], 0), instruction.operands[-1]
    if size not in ((16,) if "cg" in instruction else (4, 8, 16)):
        raise KernelFault(f"unknown instruction: {instruction.opcode} cannot copy {size} bytes")
    ignores = instruction.kernel.registers.get(last) == TYPES["pred"]
    read_last = instruction.reader(last, TYPES["pred" if ignores else "u32"])

    def copy(threads: Threads) -> None:
        registers, batch = threads.registers, threads.batch
        sizes = ~read_last(registers) * np.uint32(size) if ignores else read_last(registers)
        if both(threads.mask, sizes > size).any():
            raise _fault(threads, sizes, sizes > size, f"cp.async reads {{}} bytes for a copy of {size}")
        sources = source(registers)
        words = [uniform(0, TYPES["u32"])] * (size // 4)
        # Only the bytes that are read need to be in bounds, so lanes are checked by their size.
        for length in [size] if ((sizes == 0) | (sizes == size)).all() else range(1, size + 1):
            mask = both(threads.mask, sizes == length)
            if length and mask.any():
                _, offsets = resolve(
                    Threads(batch, None if mask.all() else mask, registers), "global", sources, size, length
                )
                for index, word in enumerate(_gather(threads, "global", offsets, size)):
                    kept = np.uint32(256 ** min(max(length - 4 * index, 0), 4) - 1)
                    words[index] = words[index] | word & mask * kept
        _, offsets = resolve(threads, "shared", target(registers), size)
        _count(instruction, threads, "shared", "store", offsets, size)
        if batch.counting:
            instruction.traffic.update(counts.global_traffic(threads, "load", sources & 2**48 - 1, sizes))
        batch.shared.start_copy(offsets, size, words, threads.active)

    return copy


@decodes("cp", ".async.(commit_group|wait_group|wait_all)")
def _order_copies(instruction: Instruction) -> Step:
    groups_left = int(instruction.operands[0], 0) if instruction.operands else 0

    def step(threads: Threads) -> None:
        if "wait_group" not in instruction:
            threads.batch.shared.commit_copies(threads.active)
        if "commit_group" not in instruction:
            threads.batch.shared.finish_copies(threads.active, groups_left)

    return step


@decodes("atom red", _QUALIFIERS + ".(add|min|max|and|or|xor|exch|cas|inc|dec)(.noftz)?" + _QUALIFIERS + ".SCALAR")
def _atomic(instruction: Instruction) -> Step:
    dtype, declared = instruction.dtype, space_of(instruction)
    target, place, *sources = instruction.operands if instruction.name == "atom" else ["_", *instruction.operands]
    write, address = instruction.writer(target, dtype), instruction.address(place)
    reads = [instruction.reader(source, dtype) for source in sources]
    function = next(_ATOMICS[modifier] for modifier in instruction.modifiers if modifier in _ATOMICS)

    def step(threads: Threads) -> None:
        batch = threads.batch
        space, offsets = resolve(threads, declared, address(threads.registers), dtype.itemsize)
        if space == "local":
            raise KernelFault("an atomic cannot work on local memory", first_lane(threads.active))
        _count(instruction, threads, space, "store", offsets, dtype.itemsize)
        table, places = batch.launch.memory.bytes, offsets // dtype.itemsize
        if space == "shared":
            table, places = batch.shared.update(offsets, dtype.itemsize, threads.mask)
        everywhere = (threads.active, places, *(read(threads.registers) for read in reads))
        active, places, *values = (np.broadcast_to(each, batch.shape).ravel() for each in everywhere)
        table, old, lanes = table.view(dtype), np.zeros(active.size, dtype), np.flatnonzero(active)
        # Lanes that name the same place take turns.
        lanes = lanes[np.argsort(places[lanes], kind="stable")]
        turns = np.arange(len(lanes)) - np.searchsorted(places[lanes], places[lanes])
        for turn in np.split(lanes[np.argsort(turns, kind="stable")], np.bincount(turns).cumsum()[:-1]):
            old[turn] = table[places[turn]]
            table[places[turn]] = function(old[turn], *(value[turn] for value in values))
        write(threads.registers, old.reshape(batch.shape))

    return step
