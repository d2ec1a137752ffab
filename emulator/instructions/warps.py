"""Control, barriers, and the instructions in which a warp's threads exchange values."""

import numpy as np

from emulator.decoding import Instruction, Step, decodes
from emulator.errors import KernelFault
from emulator.instructions.integer import UFUNCS
from emulator.lanes import TYPES, WARP, Array, by_warp, first_lane
from emulator.memory import POISON
from emulator.state import Threads

_U32, _PRED = TYPES["u32"], TYPES["pred"]
WHOLE_WARP = np.full((1, 1), 0xFFFFFFFF, _U32)


@decodes("bra ret exit", "(.uni)?")
@decodes("membar fence", "(.sc|.acq_rel)?.(cta|gl|gpu|sys)")
@decodes("prefetch", "(.global)?.L[12]")
def _nothing(instruction: Instruction) -> Step:
    """The scheduler takes branches, and every access is seen at once."""
    return lambda threads: None


@decodes("trap")
def _trap(instruction: Instruction) -> Step:
    def trap(threads: Threads) -> None:
        raise KernelFault("trap", first_lane(threads.active))

    return trap


@decodes("bar barrier", "(.cta)?(.sync(.aligned)?|.red.(popc|and|or)(.aligned)?.(u32|pred))")
def _barrier(instruction: Instruction) -> Step:
    """The scheduler has already gathered every live thread of these blocks."""
    reduces = "red" in instruction
    if len(instruction.operands) != (3 if reduces else 1):
        raise KernelFault("unknown instruction: a barrier for a part of a block")
    if reduces:
        write = instruction.writer(instruction.operands[0], instruction.dtype)
        read = instruction.reader(instruction.operands[2], _PRED)

    def step(threads: Threads) -> None:
        active = threads.active
        threads.batch.shared.synchronize(np.atleast_2d(active.any(axis=0)))
        if reduces:
            count = (active & read(threads.registers)).sum(axis=0, keepdims=True, dtype=_U32)
            needed = active.sum(axis=0) if "and" in instruction else 1
            write(threads.registers, count if "popc" in instruction else count >= needed)

    return step


def _ballot(threads: Threads, condition: Array) -> Array:
    """Each lane gets a bit from every lane of its warp."""
    flags = by_warp(condition, threads.batch.shape[0]).astype(_U32) << np.arange(WARP, dtype=_U32)[:, None]
    return np.repeat(flags.sum(axis=1, dtype=_U32), WARP, axis=0)


def require_members(threads: Threads, members: Array, exited_too: bool = False) -> None:
    if threads.mask is None:
        return
    absent = ~threads.active if exited_too else threads.batch.live & ~threads.active
    lacking = (_ballot(threads, absent) & members != 0) & threads.active
    if lacking.any():
        raise KernelFault("not all the threads of the warp that must take part are here", first_lane(lacking))


@decodes("shfl", ".sync.(up|down|bfly|idx).b32")
def _shuffle(instruction: Instruction) -> Step:
    targets, *sources = instruction.operands
    target, _, flag = targets.partition("|")
    write, write_flag = instruction.writer(target, _U32), instruction.writer(flag or "_", _PRED)
    reads = [instruction.reader(source, _U32) for source in sources]
    mode = instruction.modifiers[1]

    def step(threads: Threads) -> None:
        value, b, c, members = (read(threads.registers) for read in reads)
        require_members(threads, members)
        thread = np.arange(threads.batch.shape[0])[:, None]
        lane, b, segment = thread % WARP, b & 31, c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
        valid = source >= bound if mode == "up" else source <= bound
        source = np.where(valid, source, lane)
        if threads.mask is not None or (members != WHOLE_WARP).any():
            # What comes from a thread that takes no part is undefined.
            defined = (_ballot(threads, threads.active) & members) >> source & 1
        else:
            defined = np.ones((1, 1), bool)
        value, source = np.broadcast_to(value, (len(thread), value.shape[1])), thread - lane + source
        result = value[source[:, 0]] if source.shape[1] == 1 else np.take_along_axis(value, source, axis=0)
        write(threads.registers, result if defined.all() else np.where(defined, result, np.uint32(POISON)))
        write_flag(threads.registers, valid)

    return step


@decodes("vote", ".sync.((all|any|uni).pred|ballot.b32)")
def _vote(instruction: Instruction) -> Step:
    target, source, mask = instruction.operands
    write = instruction.writer(target, instruction.dtype)
    read, read_members = instruction.reader(source, _PRED), instruction.reader(mask, _U32)

    def step(threads: Threads) -> None:
        members = read_members(threads.registers)
        require_members(threads, members)
        voters = _ballot(threads, threads.active) & members
        votes = _ballot(threads, read(threads.registers)) & voters
        results = {"ballot": votes, "any": votes != 0, "all": votes == voters, "uni": (votes == 0) | (votes == voters)}
        write(threads.registers, results[instruction.modifiers[1]])

    return step


@decodes("activemask", ".b32")
def _active_mask(instruction: Instruction) -> Step:
    write = instruction.writer(instruction.operands[0], _U32)
    return lambda threads: write(threads.registers, _ballot(threads, threads.active))


@decodes("redux", ".sync.((add|min|max).[us]32|(and|or|xor).b32)")
def _reduce(instruction: Instruction) -> Step:
    target, source, mask = instruction.operands
    dtype, function = instruction.dtype, UFUNCS[instruction.modifiers[1]]
    write, read = instruction.writer(target, dtype), instruction.reader(source, dtype)
    read_members = instruction.reader(mask, _U32)

    def step(threads: Threads) -> None:
        members, total = read_members(threads.registers), read(threads.registers)
        require_members(threads, members)
        members, values = _ballot(threads, threads.active) & members, by_warp(total, threads.batch.shape[0])
        own = threads.batch.special["%laneid"]
        for lane in range(WARP):
            combined = function(total, values[:, lane].repeat(WARP, axis=0))
            total = np.where((members >> lane & 1 == 1) & (own != lane), combined, total)
        write(threads.registers, total)

    return step
