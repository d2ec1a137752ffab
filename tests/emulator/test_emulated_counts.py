import numpy as np
import pytest
from ptx_kernels import launch

DATA = np.zeros(1 << 14, np.int32)
LOADS = {4: "b32 %r5", 8: "b64 %d0", 16: "v2.b64 {%d0, %d1}"}


@pytest.mark.parametrize(
    ("size", "stride", "offset", "unique", "sectors"),
    [(4, 4, 0, 128, 4), (4, 4, 4, 128, 5), (4, 32, 0, 128, 32), (4, 0, 0, 4, 1), (16, 16, 0, 512, 16)],
)
def test_sectors(size, stride, offset, unique, sectors):
    body = f"mad.wide.u32 %a0, %t, {stride}, %a0; ld.global.nc.{LOADS[size]}, [%a0+{offset}];"
    _, counts = launch(body, DATA, threads=64, blocks=3)
    found = [counts[f"global_load_{unit}"] for unit in ("requests", "bytes", "unique_bytes", "sectors")]
    assert found == [6, 6 * 32 * size, 6 * unique, 6 * sectors]


@pytest.mark.parametrize(
    ("size", "sharing", "stride", "wavefronts", "conflicts"),
    [
        (4, 1, 4, 1, 0),
        (4, 32, 4, 1, 0),
        (4, 1, 8, 2, 1),
        (4, 1, 128, 32, 31),
        (4, 1, 132, 1, 0),
        (8, 1, 8, 2, 0),
        (8, 1, 16, 4, 2),
        (8, 2, 8, 1, 0),
        (16, 1, 16, 4, 0),
        (16, 1, 32, 8, 4),
        (16, 1, 144, 4, 0),
        (16, 8, 16, 2, 0),
        (16, 8, 128, 4, 0),
    ],
)
def test_bank_conflicts(size, sharing, stride, wavefronts, conflicts):
    body = f"div.u32 %r3, %t, {sharing}; mul.lo.u32 %r3, %r3, {stride}; ld.shared.{LOADS[size]}, [%r3];"
    _, counts = launch(body, DATA, blocks=3, shared=8192)
    assert (counts["shared_load_wavefronts"], counts["shared_load_conflicts"]) == (3 * wavefronts, 3 * conflicts)


def test_loops_are_counted_by_the_warp_in_a_sample_of_blocks():
    """One thread of the second warp takes the inner loop five times in each of two rounds."""
    body = """mov.u32 %r3, 0; setp.ne.u32 %p2, %t, 40;
    outer: mov.u32 %r4, 0; @%p2 bra skip;
    inner: st.global.b32 [%a0], %r4; add.u32 %r4, %r4, 1; setp.lt.u32 %p0, %r4, 5; @%p0 bra inner;
    skip: add.u32 %r3, %r3, 1; setp.lt.u32 %p1, %r3, 2; @%p1 bra outer;"""
    _, counts = launch(body, DATA, threads=64, blocks=100, sample=3)
    assert (counts["blocks"], counts["blocks_run"], counts["instructions"]["add.u32"]) == (100, 3, 3 * 14)
    loops = [
        (each["label"], each["innermost"], each["executions"], each["global_store_bytes"]) for each in counts["loops"]
    ]
    assert loops == [("outer", False, 3 * 4, 3 * 40), ("inner", True, 3 * 10, 3 * 40)]
