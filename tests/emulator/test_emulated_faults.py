import numpy as np
import pytest
from ptx_kernels import launch, own

from emulator.errors import KernelFault

# %r3 is the thread's own word of the tile, and %r4 is that of a thread in the other warp.
START = "mov.u32 %r2, tile; mad.lo.u32 %r3, %t, 4, %r2; xor.b32 %r4, %r3, 128; setp.eq.u32 %p0, %i, 70;\n"
WRITE, READ, BARRIER = "st.shared.b32 [%r3], %t;", "ld.shared.b32 %r5, [%r4];", "bar.sync 0;"
COPY, COMMIT = "cp.async.ca.shared.global [%r3], [%a0], 4;", "cp.async.commit_group;"
MATRIX = "and.b32 %r6, %r3, 240; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r5}, [%r6];"
# What is said, a kernel that earns it, and the same kernel mended.
SEEDED = {
    "read past the end": (
        r"thread \(63, 0, 0\) of block \(1, 0, 0\): out of bounds in global .* offset 512 of an allocation of 512",
        own(0, 4) + "ld.global.b32 %r5, [%a0+4];",
        own(0, 4) + "setp.lt.u32 %p1, %i, 127; @%p1 ld.global.b32 %r5, [%a0+4];",
    ),
    "write before the start": ("offset -1 of", "st.global.b8 [%a0+-1], %t;", "st.global.b8 [%a0], 1;"),
    "null": ("out of bounds in global", "mov.u64 %d0, 0; ld.global.b32 %r5, [%d0];", "ld.global.b32 %r5, [%a0];"),
    "misaligned": ("misaligned in global", "ld.global.v2.b32 {%r5, %r6}, [%a0+4];", "ld.global.b64 %d0, [%a0+8];"),
    "shared misaligned": ("misaligned in shared", "ld.shared.b32 %r5, [%r3+2];", "ld.shared.b16 %h0, [%r3+2];"),
    "shared past the end": ("out of bounds in shared", "ld.shared.b8 %h0, [%r3+4];", "ld.shared.b8 %h0, [%r3+3];"),
    "local": ("out of bounds in local", *(f".local .b32 cell; st.local.b32 [cell+{at}], %t;" for at in (4, 0))),
    "read after write": ("reads byte 128, which thread 32 wrote", WRITE + READ, WRITE + BARRIER + READ),
    "write after read": ("writes byte 0, which thread 32 read", READ + WRITE, READ + BARRIER + WRITE),
    "write after a broadcast": (
        "other threads read",
        "ld.shared.b32 %r5, [tile+252];" + WRITE,
        "ld.shared.b32 %r5, [%r3];" + WRITE,
    ),
    "writes at once": ("race .* writes", "st.shared.b32 [tile], %t;", "st.shared.b32 [tile], %r0;"),
    "writes in turn": (
        "race .* writes",
        *(WRITE + f"xor.b32 %r5, %t, {n}; st.shared.b32 [%r4], %r5;" for n in (1, 32)),
    ),
    "one byte of one block": (
        r"thread \(38, 0, 0\) of block \(1, 0, 0\): race .* reads byte 25, which thread 6 wrote",
        *(f"@%p0 st.shared.b8 [%r3+1], %t; ld.shared.b16 %h0, [%r4+{at}];" for at in (0, 2)),
    ),
    "a barrier in another block": (
        r"block \(1, 0, 0\): race",
        *(f"{WRITE} setp.eq.u32 %p1, %r0, {n}; @%p1 bra on; {BARRIER} on: {READ}" for n in (1, 2)),
    ),
    "ldmatrix": ("race .* reads", WRITE + MATRIX, WRITE + BARRIER + MATRIX),
    "no wait": ("not been waited for", COPY + COMMIT + BARRIER + READ, COPY + "cp.async.wait_all;" + BARRIER + READ),
    "no commit": (
        "not been waited for",
        *(COPY + commit + "cp.async.wait_group 0;" + BARRIER + READ for commit in ("", COMMIT)),
    ),
    "the wrong group": (
        "not been waited for",
        *(COPY + COMMIT * count + "cp.async.wait_group 1;" + BARRIER + READ for count in (1, 2)),
    ),
    "a barrier before the wait": (
        "thread 32 wrote",
        COPY + BARRIER + "cp.async.wait_all;" + READ,
        COPY + "cp.async.wait_all; ld.shared.b32 %r5, [%r3];",
    ),
    "a copy over what is read": ("copies to byte 0", READ + COPY, READ + BARRIER + COPY),
    "two barriers": (
        r"thread \(6, 0, 0\) of block \(1, 0, 0\): .* another barrier",
        f"@%p0 bra aside; {BARRIER} ret; aside: {BARRIER}",
        f"@%p0 bra aside; {BARRIER} aside: add.u32 %r5, %t, 1;",
    ),
    "a part of a warp": (
        "not all the threads of the warp",
        *(f"@%p0 bra on; shfl.sync.bfly.b32 %r5, %t, 1, 31, {mask}; on: {BARRIER}" for mask in (-1, -65)),
    ),
    "unknown instruction": (r"kernel probe, PTX line 11 `frob.b32 %r5;`: unknown instruction", "frob.b32 %r5;", ""),
    "unknown modifier": ("unknown instruction add.sat.s32", "add.sat.s32 %r5, %t, 1;", "add.s32 %r5, %t, 1;"),
}


@pytest.mark.parametrize("name", SEEDED)
def test_a_seeded_fault_is_found(name):
    def run(body):
        launch(START + body, np.zeros(128, np.int32), threads=64, blocks=2, before=".shared .align 16 .b8 tile[256];")

    message, faulty, mended = SEEDED[name]
    run(mended)
    with pytest.raises(KernelFault, match=message):
        run(faulty)
