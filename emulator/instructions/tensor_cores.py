"""ldmatrix and mma, with the fragment layouts of the PTX manual's "Matrix Fragments for mma" sections.

Every fragment is made of tiles of 8 rows and 4 registers, of which lane l holds row l // 4 and register l % 4. A row
of such a tile runs along K in both A and B. A's tiles go down M first, and then along K. A lane holds two neighbouring
sums in each of the rows l // 4 and l // 4 + 8.
"""

import re

import numpy as np

from emulator import counts
from emulator.decoding import Instruction, Step, decodes
from emulator.errors import KernelFault
from emulator.instructions.accesses import resolve, space_of
from emulator.instructions.warps import WHOLE_WARP, require_members
from emulator.lanes import TYPES, WARP, Array, DType, both, by_warp, first_lane, join, split
from emulator.state import Threads

_U32 = TYPES["u32"]


@decodes("ldmatrix", ".sync.aligned(.m8n8|.x[124]|.trans){2,3}(.shared(::cta)?)?.b16")
def _load_matrices(instruction: Instruction) -> Step:
    writes, address = instruction.writers(instruction.operands[0], _U32), instruction.address(instruction.operands[1])

    def step(threads: Threads) -> None:
        require_members(threads, WHOLE_WARP, exited_too=True)
        batch, count = threads.batch, threads.batch.shape[0]
        # Each of the first lanes gives the address of one row of 16 bytes.
        mask = threads.mask if len(writes) == 4 else both(threads.mask, batch.special["%laneid"] < 8 * len(writes))
        givers = Threads(batch, mask, threads.registers)
        space, offsets = resolve(givers, space_of(instruction), address(threads.registers), 16)
        if space != "shared":
            raise KernelFault(f"ldmatrix reads {space} memory", first_lane(threads.active))
        if batch.counting:
            instruction.traffic.update(counts.shared_traffic(givers, "load", offsets, 16, pairing=False))
        words = np.stack([by_warp(word, count) for word in batch.shared.load(offsets, 16, mask, collective=True)], 2)
        for index, write in enumerate(writes):
            tile = words[:, 8 * index : 8 * index + 8]
            if "trans" in instruction:
                # The axes are warp, pair of rows, row in the pair, word, block, and half of the word.
                halves = tile[..., None].view(np.uint16).reshape(len(tile), 4, 2, 4, -1, 2)
                tile = np.ascontiguousarray(halves.transpose(0, 3, 5, 1, 4, 2)).view(_U32)
            write(threads.registers, tile.reshape(count, -1))

    return step


def _tiles(registers: list[Array], count: int) -> Array:
    """Of shape (warps, blocks, registers, 8, 4)."""
    stacked = np.stack([by_warp(each, count) for each in np.broadcast_arrays(*registers)])
    return stacked.reshape(len(registers), count // WARP, 8, 4, -1).transpose(1, 4, 0, 2, 3)


def _matrix(registers: list[Array], count: int, rows: int, dtype: DType, computed: DType) -> Array:
    """Of shape (warps, blocks, rows, K)."""
    tiles = _tiles(registers, count)
    tiles = tiles.reshape(*tiles.shape[:2], -1, rows // 8, 8, 4).transpose(0, 1, 3, 4, 2, 5)
    return np.ascontiguousarray(tiles).reshape(*tiles.shape[:2], rows, -1).view(dtype).astype(computed)


@decodes("mma", ".sync.aligned.m16n8k(8|16).row.col.(f32.f16.f16.f32|f32.bf16.bf16.f32|f16.f16.f16.f16)")
@decodes("mma", ".sync.aligned.(m16n8k(16|32)|m8n8k16).row.col(.satfinite)?.s32.[us]8.[us]8.s32(.satfinite)?")
def _multiply_matrices(instruction: Instruction) -> Step:
    """Float sums are rounded once, to nearest. PTX leaves their order and rounding open."""
    sums, left, right, _ = (TYPES[name] for name in instruction.types)
    rows, _, depth = map(int, re.findall(r"\d+", instruction.modifiers[2]))
    writes = instruction.writers(instruction.operands[0], _U32)
    reads = [instruction.readers(operand, _U32) for operand in instruction.operands[1:]]
    sizes = [rows * depth * left.itemsize, 8 * depth * right.itemsize, *[rows * 8 * sums.itemsize] * 2]
    if [4 * WARP * count for count in (*map(len, reads), len(writes))] != sizes:
        raise KernelFault(
            f"{instruction.opcode} has fragments of {[size // 4 // WARP for size in sizes[:3]]} registers"
        )
    # Thirty-two products of bytes sum exactly in float32.
    computed = TYPES["f32" if sums.kind == "i" else "f64"]

    def accumulate(product: Array, total: Array) -> Array:
        if "satfinite" in instruction:
            return np.clip(product.astype(np.int64) + total, -(2**31), 2**31 - 1).astype(sums)
        return product.astype(sums) + total if sums.kind == "i" else (product + total).astype(sums)

    def step(threads: Threads) -> None:
        require_members(threads, WHOLE_WARP, exited_too=True)
        count = threads.batch.shape[0]
        a, b, c = ([read(threads.registers) for read in fragment] for fragment in reads)
        product = _matrix(a, count, rows, left, computed) @ _matrix(b, count, 8, right, computed).swapaxes(2, 3)
        parts = product.reshape(*product.shape[:2], rows // 8, WARP, 2).transpose(2, 4, 0, 3, 1)
        totals = [part.view(sums) for each in c for part in split(each, 4 // sums.itemsize)]
        results = list(map(accumulate, parts.reshape(len(totals), count, -1), totals))
        if sums.itemsize == 2:
            results = [join(results[:2]), join(results[2:])]
        for write, result in zip(writes, results, strict=True):
            write(threads.registers, result)

    return step
