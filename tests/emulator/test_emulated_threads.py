import ml_dtypes
import numpy as np
import pytest
from ptx_kernels import launch, own

from emulator.lanes import TYPES

STORE = own(0, 4) + "st.global.b32 [%a0], %r2;"
TILE = ".shared .align 16 .b8 tile[4096];"
LANE = np.arange(32)
# The manual's groupID and threadID_in_group.
GROUP, PLACE = LANE[:, None] // 4, LANE[:, None] % 4


def results(body, threads=32, blocks=1, **options):
    return launch(body + STORE, np.zeros(threads * blocks, np.int32), threads=threads, blocks=blocks, **options)[0][0]


def test_threads_leave_a_loop_at_different_times():
    body = """
    add.u32 %r3, %i, 1; mov.u32 %r2, 0;
    again: setp.eq.u32 %p0, %r3, 1; @%p0 bra done;
    add.u32 %r2, %r2, 1; and.b32 %r4, %r3, 1; setp.eq.u32 %p1, %r4, 0; @!%p1 bra odd;
    shr.u32 %r3, %r3, 1; bra.uni again;
    odd: mad.lo.u32 %r3, %r3, 3, 1; bra again;
    done:"""

    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    assert results(body, threads=40, blocks=3).tolist() == [collatz(n + 1) for n in range(120)]


def test_calls_local_memory_and_constants():
    before = """.const .align 4 .b8 table[8] = {3, 0, 0, 0, 5};
    .func (.param .b32 out) times(.param .b64 pointer) {
    .reg .b32 %r<3>; .reg .b64 %d<2>;
    ld.param.b64 %d1, [pointer]; ld.b32 %r1, [%d1+4]; ld.const.b32 %r2, [table+4]; mul.lo.s32 %r2, %r1, %r2;
    st.param.b32 [out], %r2; ret; }"""
    body = """.local .align 8 .b8 depot[8];
    mov.u32 %r1, 100; st.local.b32 [depot+4], %i; mov.u64 %d1, depot; cvta.local.u64 %d1, %d1;
    { .param .b64 param0; .param .b32 retval0; st.param.b64 [param0], %d1;
      call.uni (retval0), times, (param0); ld.param.b32 %r2, [retval0]; }
    add.s32 %r2, %r2, %r1;"""
    assert results(body, blocks=2, before=before).tolist() == [5 * n + 100 for n in range(64)]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("shfl.sync.bfly.b32 %r2, %i, 5, 31, -1;", LANE ^ 5),
        ("shfl.sync.down.b32 %r2, %i, 3, 0x181f, -1;", np.where(LANE % 8 < 5, LANE + 3, LANE)),
        ("shfl.sync.up.b32 %r2|%p0, %i, 2, 0, -1; @!%p0 add.s32 %r2, %r2, 9;", np.where(LANE < 2, LANE + 9, LANE - 2)),
        ("shfl.sync.idx.b32 %r2, %i, 3, 0x101f, -1;", LANE // 16 * 16 + 3),
        ("redux.sync.max.u32 %r2, %i, -1;", np.full(32, 31)),
    ],
)
def test_exchanges_stay_in_their_warp(instruction, expected):
    assert (
        results(instruction, threads=64, blocks=2).tolist() == (expected + 32 * np.arange(4)[:, None]).ravel().tolist()
    )


def test_votes_and_reducing_barriers():
    few = "setp.lt.u32 %p0, %i, 35;"
    assert results(few + "vote.sync.ballot.b32 %r2, %p0, -1;", 64, 2)[::32].tolist() == [-1, 7, 0, 0]
    assert results(few + "bar.red.popc.u32 %r2, 0, %p0;", 64, 2)[::32].tolist() == [35, 35, 0, 0]
    for kind, expected in (("or", [1, 1, 0]), ("and", [1, 0, 0])):
        assert (
            results(few + f"bar.red.{kind}.pred %p1, 0, %p0; selp.b32 %r2, 1, 0, %p1;", 32, 3)[::32].tolist()
            == expected
        )


def test_atomics_take_turns():
    body = "and.b32 %r3, %i, 1; mad.wide.u32 %d0, %r3, 4, %a1; atom.global.add.u32 %r2, [%d0], 1;" + STORE
    (tickets, totals), _ = launch(body, np.zeros(96, np.int32), np.zeros(2, np.int32), blocks=3)
    assert totals.tolist() == [48, 48]
    assert sorted(tickets[::2]) == sorted(tickets[1::2]) == list(range(48))


def test_blocks_pass_different_numbers_of_barriers():
    """Each block rotates its values through dynamic shared memory as often as its number says."""
    body = """
    mov.u32 %r2, %t; mov.u32 %r3, dynamic; mad.lo.u32 %r4, %t, 4, %r3;
    add.u32 %r5, %t, 1; and.b32 %r5, %r5, 63; mad.lo.u32 %r5, %r5, 4, %r3;
    again: setp.eq.u32 %p0, %r0, 0; @%p0 bra done;
    st.shared.b32 [%r4], %r2; bar.sync 0; ld.shared.b32 %r2, [%r5]; bar.sync 0;
    sub.u32 %r0, %r0, 1; bra again;
    done:"""
    found = results(body, 64, 4, before=".extern .shared .align 16 .b8 dynamic[];", shared=256)
    assert found.tolist() == [(thread + block) % 64 for block in range(4) for thread in range(64)]


def test_asynchronous_copies_fill_with_zeros_and_finish_by_group():
    """The last thread reads nothing, from beyond the buffer."""
    body = f"""{own(0, 16)} {own(1, 16)} mov.u32 %r3, tile; mad.lo.u32 %r3, %t, 16, %r3; sub.u32 %r4, 16, %t;
    cp.async.cg.shared.global [%r3], [%a1], 16, %r4; cp.async.commit_group;
    cp.async.ca.shared.global [%r3+2048], [%a0], 4; cp.async.commit_group;
    cp.async.wait_group 1;
    ld.shared.v2.b64 {{%d0, %d1}}, [%r3]; st.global.v2.b64 [%a0], {{%d0, %d1}};"""
    data = np.arange(1, 257).astype(np.uint8)
    (found, _), _ = launch(body, np.ones((17, 16), np.uint8), data, threads=17, before=TILE)
    assert (
        found.tolist() == np.where(np.arange(16) < 16 - np.arange(17)[:, None], np.resize(data, (17, 16)), 0).tolist()
    )


def registers(first, count):
    return "{" + ", ".join(f"%r{first + index}" for index in range(count)) + "}"


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(count, transposed):
    """Lane l names row 31 - l of its warp's 32."""
    body = f"""{own(0, 4 * count)} {own(1, 16)} mov.u32 %r3, tile; mad.lo.u32 %r4, %t, 16, %r3;
    ld.global.v4.b32 {registers(8, 4)}, [%a1]; st.shared.v4.b32 [%r4], {registers(8, 4)}; bar.sync 0;
    xor.b32 %r4, %t, 31; mad.lo.u32 %r4, %r4, 16, %r3;
    ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16 {registers(8, count)}, [%r4];
    st.global{f".v{count}" * (count > 1)}.b32 [%a0], {registers(8, count)};"""
    data = np.arange(6 * 32 * 8, dtype=np.uint16).reshape(6, 32, 8)
    (found, _), counts = launch(body, np.zeros((6, 32, count, 2), np.uint16), data, threads=64, blocks=3, before=TILE)
    matrices = data[:, ::-1].reshape(6, 4, 8, 8)[:, :count]
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    assert found.tolist() == matrices[:, :, GROUP, 2 * PLACE + np.arange(2)].swapaxes(1, 2).tolist()
    assert (counts["shared_load_wavefronts"], counts["shared_load_conflicts"]) == (6 * count, 0)


def fragment_places(depth, size):
    """The manual's formulas for the rows and columns of the elements a0, a1... and b0, b1..."""
    a, b = np.arange(depth // 2), np.arange(depth // 4)
    if size == 1:
        rows = np.where((a < 4) | ((a >= 8) & (a < 12)), GROUP, GROUP + 8)
        return (rows, PLACE * 4 + (a & 3) + 16 * (a >= 8)), (PLACE * 4 + (b & 3) + 16 * (b >= 4), GROUP)
    rows = np.where((a < 2) | ((a >= 4) & (a < 6)), GROUP, GROUP + 8)
    return (rows, PLACE * 2 + (a & 1) + 8 * (a >= 4)), (PLACE * 2 + (b & 1) + 8 * (b >= 2), GROUP)


FLOAT_FORMS = [(depth, "f32", kind, kind) for depth in (8, 16) for kind in ("f16", "bf16")]
INTEGER_FORMS = [(depth, "s32", left, right) for depth in (16, 32) for left in ("s8", "u8") for right in ("s8", "u8")]


@pytest.mark.parametrize(("depth", "sums", "left", "right"), [*FLOAT_FORMS, (16, "f16", "f16", "f16"), *INTEGER_FORMS])
def test_mma(depth, sums, left, right):
    random, limit = np.random.default_rng(0), 128 if sums == "s32" else 8
    shapes = (((16, depth), left), ((depth, 8), right), ((16, 8), sums))
    a, b, c = (random.integers(-limit, limit, (6, *shape)).astype(TYPES[kind]) for shape, kind in shapes)
    index = np.arange(4)
    places = (*fragment_places(depth, a.itemsize), (GROUP + 8 * (index >= 2), PLACE * 2 + (index & 1)))
    fragments = [matrix[:, rows, columns] for matrix, (rows, columns) in zip((a, b, c), places, strict=True)]
    body, names = "", []
    for buffer, fragment in enumerate(fragments):
        count = fragment[0, 0].nbytes // 4
        names.append(registers(4 + 4 * buffer, count))
        width = f".v{count}" * (count > 1)
        body += own(buffer, 4 * count) + f"ld.global{width}.b32 {names[-1]}, [%a{buffer}];"
    body += f"mma.sync.aligned.m16n8k{depth}.row.col.{sums}.{left}.{right}.{sums} {names[2]}, {', '.join(names)};"
    (_, _, found), _ = launch(body + f"st.global{width}.b32 [%a2], {names[2]};", *fragments, threads=64, blocks=3)
    assert found.tolist() == (a.astype(float) @ b.astype(float) + c)[:, *places[2]].tolist()


def test_fresh_memory_is_not_a_number():
    found = results("ld.shared.b32 %r2, [tile];", before=TILE)
    assert all(np.isnan(found.view(dtype)).all() for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))


def test_a_parameter_is_chosen_by_its_address():
    body = """mov.b64 %d1, p1; mov.b64 %d2, p2; setp.eq.u32 %p0, %t, 1; selp.b64 %d1, %d1, %d2, %p0;
    ld.param.b64 %d0, [%d1]; ld.global.b32 %r2, [%d0];"""
    found, _ = launch(body + STORE, np.zeros(3, np.int32), np.int32([7]), np.int32([9]), threads=3)
    assert found[0].tolist() == [9, 7, 9]
