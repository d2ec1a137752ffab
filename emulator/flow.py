"""Basic blocks, their loops, the order in which threads reconverge, and which registers are live."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from emulator.decoding import Instruction
from emulator.ptx import Kernel


@dataclass(eq=False)
class BasicBlock:
    label: str | None
    instructions: list[Instruction]
    # The target of its branch comes first. None is the kernel's end.
    successors: list["BasicBlock | None"] = field(default_factory=list)
    # The headers of the loops around it, the outermost first.
    loops: list["BasicBlock"] = field(default_factory=list)
    # Sorting by this puts each loop's blocks together, and before all that follows the loop.
    order: tuple[int, ...] = ()
    live: set[str] = field(default_factory=set)

    def order_from(self, source: "BasicBlock") -> tuple[int, ...]:
        """Threads that go round a loop wait for the rest at the end of its body."""
        return (*self.order[:-1], 2**31) if self in source.loops else self.order


def basic_blocks(kernel: Kernel, instructions: list[Instruction]) -> list[BasicBlock]:
    """Those that can be reached, the entry first. A barrier starts a block."""
    starts = {0, len(instructions), *kernel.labels.values()}
    for index, instruction in enumerate(instructions):
        if instruction.is_barrier or instruction.is_branch:
            starts.add(index + instruction.is_branch)
    labels = {index: label for label, index in reversed(kernel.labels.items())}
    blocks = {start: BasicBlock(labels.get(start), instructions[start:end]) for start, end in pairwise(sorted(starts))}
    for start, block in blocks.items():
        last = block.instructions[-1]
        if last.is_branch:
            block.successors += [blocks.get(kernel.labels[label]) for label in last.targets] or [None]
        if not last.is_branch or last.guard:
            block.successors.append(blocks.get(start + len(block.instructions)))
    ordered = _reverse_postorder(blocks[0]) if blocks else []
    _find_loops(ordered)
    _find_live_registers(ordered)
    return ordered


def _following(block: BasicBlock) -> Iterator[BasicBlock]:
    return filter(None, block.successors)


def _reverse_postorder(entry: BasicBlock) -> list[BasicBlock]:
    finished, seen, path = [], {entry}, [(entry, _following(entry))]
    while path:
        if successor := next((each for each in path[-1][1] if each not in seen), None):
            seen.add(successor)
            path.append((successor, _following(successor)))
        else:
            finished.append(path.pop()[0])
    return finished[::-1]


def _find_loops(blocks: list[BasicBlock]) -> None:
    rank = {block: index for index, block in enumerate(blocks)}
    predecessors: dict[BasicBlock, list[BasicBlock]] = {block: [] for block in blocks}
    for block in blocks:
        for successor in _following(block):
            predecessors[successor].append(block)
    for header in blocks:
        waiting = [block for block in predecessors[header] if rank[block] >= rank[header]]
        while waiting:
            block = waiting.pop()
            if header not in block.loops and rank[block] >= rank[header]:
                block.loops.append(header)
                waiting += predecessors[block] if block is not header else []
    for block in blocks:
        block.order = tuple(rank[each] for each in (*block.loops, block))


def _find_live_registers(blocks: list[BasicBlock]) -> None:
    """Also tells each instruction which registers die with it, so that few arrays compete for the cache."""
    written: dict[BasicBlock, set[str]] = {block: set() for block in blocks}
    for block in blocks:
        for instruction in block.instructions:
            block.live |= instruction.reads - written[block]
            written[block] |= instruction.writes
    total = None
    while total != (total := sum(len(block.live) for block in blocks)):
        for block in reversed(blocks):
            for successor in _following(block):
                block.live |= successor.live - written[block]
    for block in blocks:
        live = {name for successor in _following(block) for name in successor.live}
        for instruction in reversed(block.instructions):
            instruction.dead = tuple((instruction.reads | instruction.writes) - live)
            live -= instruction.writes
            live |= instruction.reads
