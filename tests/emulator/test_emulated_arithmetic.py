import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from ptx_kernels import apply, launch

from emulator.lanes import TYPES

NAN, INF = math.nan, math.inf
# An instruction, the types of its result and operands, and rows of a result and its operands.
KNOWN = [
    ("div.s32", "s32 s32 s32", [(-3, -7, 2), (-3, 7, -2), (3, -7, -2), (-(2**30), -(2**31), 2)]),
    ("rem.s32", "s32 s32 s32", [(-1, -7, 2), (1, 7, -2)]),
    ("mul.hi.u64", "u64 u64 u64", [(2**64 - 2, 2**64 - 1, 2**64 - 1), (3, 2**63, 6)]),
    ("mul.hi.s64", "s64 s64 s64", [(-1, -1, 1), (0, -1, -1), (2**62, -(2**63), -(2**63))]),
    ("mul.hi.s32", "s32 s32 s32", [(-2, -(2**31), 3)]),
    ("mad.wide.s16", "s32 s16 s16 s32", [(-89999, -300, 300, 1)]),
    ("shr.s32", "s32 s32 u32", [(-1, -8, 40), (-2, -8, 2), (0, 8, 2**31)]),
    ("shl.b16", "u16 u16 u32", [(0, 1, 16), (0x8000, 3, 15), (0, 1, 65536)]),
    ("shf.l.wrap.b32", "u32 u32 u32 u32", [(0xBCDEF012, 0x12345678, 0x9ABCDEF0, 40), (2, 1, 2, 0)]),
    ("shf.r.clamp.b32", "u32 u32 u32 u32", [(2, 1, 2, 40), (0xF0123456, 0x12345678, 0x9ABCDEF0, 8)]),
    ("bfe.s32", "s32 s32 u32 u32", [(-128, 0x8000, 8, 8), (0, -1, 4, 0), (-8, -(2**31), 28, 8), (7, 0x70, 4, 4)]),
    ("bfe.u32", "u32 u32 u32 u32", [(128, 0x8000, 8, 8), (8, 2**31, 28, 8)]),
    ("bfi.b32", "u32 u32 u32 u32 u32", [(0x1234CD78, 0xABCD, 0x12345678, 8, 8), (5, 5, 9, 0, 32)]),
    ("prmt.b32", "u32 u32 u32 u32", [(0x88114400, 0x44332211, 0x88776655, 0x7038)]),
    ("prmt.b32", "u32 u32 u32 u32", [(0xFF556622, 0x44332211, 0x88776655, 0xF451), (0x01010101, 1, 2, 0)]),
    ("clz.b64", "u32 u64", [(64, 0), (63, 1), (0, 2**63), (10, 2**54 - 1)]),
    ("popc.b32", "u32 u32", [(32, 2**32 - 1), (2, 5)]),
    ("brev.b32", "u32 u32", [(0x80000000, 1), (0x1E6A2C48, 0x12345678)]),
    ("bfind.s32", "s32 s32", [(-1, -1), (-1, 0), (2, 5), (2, -6)]),
    ("dp4a.u32.s32", "s32 u32 u32 s32", [(10 - 255 + 2 * 127 - 3 * 128 + 4, 0xFF020304, 0xFF7F8001, 10)]),
    ("dp4a.s32.u32", "s32 u32 u32 s32", [(-255 + 2 * 127 + 3 * 128 + 4, 0xFF020304, 0xFF7F8001, 0)]),
    ("cvt.s32.s8", "s32 u32", [(-1, 0x1FF), (127, 0x17F)]),
    ("cvt.sat.u8.s32", "u32 s32", [(0, -4), (255, 300), (7, 7)]),
    ("cvt.rni.s32.f32", "s32 f32", [(2, 2.5), (-4, -3.5), (0, NAN), (2**31 - 1, 3e9), (-(2**31), -INF)]),
    ("cvt.rzi.u64.f64", "u64 f64", [(0, -5), (2**64 - 1, 1e30), (2**63, 2.0**63), (2, 2.9)]),
    ("cvt.rn.f32.s64", "f32 s64", [(2**60 + 2**37, 2**60 + 2**36 + 1), (-1, -1)]),
    ("cvt.rz.f32.u32", "f32 u32", [(2**32 - 256, 2**32 - 1)]),
    ("cvt.rmi.f32.f32", "f32 f32", [(-3, -2.1), (2, 2.9)]),
    ("cvt.sat.f32.f32", "f32 f32", [(0, NAN), (1, 7), (0, -1), (0.5, 0.5)]),
    ("cvt.rn.bf16.f64", "bf16 f64", [(1 + 2**-7, 1 + 2**-8 + 2**-40)]),
    ("cvt.rz.f16.f32", "f16 f32", [(65504, 1e9), (-INF, -INF)]),
    ("cvt.rn.f16x2.f32", "u32 f32 f32", [(0x3C00C000, 1, -2)]),
    ("add.rn.bf16x2", "u32 u32 u32", [(0x40404080, 0x3F804000, 0x40004000)]),
    ("add.rm.f32", "f32 f32 f32", [(-0.0, 1, -1), (0.0, 0, 0), (1 - 2**-24, 1, -1e-30)]),
    ("add.ftz.f32", "f32 f32 f32", [(0, 1e-40, 1e-40)]),
    ("min.f32", "f32 f32 f32", [(1, NAN, 1), (-0.0, 0.0, -0.0), (-0.0, -0.0, 0.0)]),
    ("max.NaN.f32", "f32 f32 f32", [(NAN, NAN, 1), (0.0, -0.0, 0.0), (2, 1, 2)]),
    ("copysign.f32", "f32 f32 f32", [(-2, -1, 2)]),
    ("set.ne.u32.f32", "s32 f32 f32", [(0, NAN, 1), (-1, 2, 1)]),
    ("set.ltu.u32.f32", "s32 f32 f32", [(-1, NAN, 1), (0, 2, 1)]),
    ("ex2.approx.ftz.f32", "f32 f32", [(8, 3), (0, -130)]),
    # Rounding the sum to float64 first would make each of these a tie.
    ("fma.rn.f32", "f32 f32 f32 f32", [(1 + 2**-23, 2**-24 + 2**-47, 1 - 2**-23, 1 + 2**-23)]),
    ("fma.rn.f32", "f32 f32 f32 f32", [(2**-127 + 2**-149, 2**-75 + 2**-98, 2**-75 - 2**-98, 2**-127 + 2**-149)]),
    ("fma.rn.f64", "f64 f64 f64 f64", [(1e308, 1e308, 2, -1e308), (-INF, 1e300, 1e300, -INF), (-0.0, -1, 0, -0.0)]),
]


@pytest.mark.parametrize(("opcode", "types", "rows"), KNOWN, ids=[each[0] for each in KNOWN])
def test_known_answers(opcode, types, rows):
    columns = zip(zip(*rows, strict=True), types.split(), strict=True)
    expected, *operands = (np.array(column, TYPES[name]) for column, name in columns)
    assert list(map(str, apply(opcode, types.split()[0], *operands))) == list(map(str, expected))


def rounded(exact, dtype, mode):
    info = ml_dtypes.finfo(dtype)
    exponent = abs(exact).numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    return float({"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / step) * step)


EXACT = {"fma": lambda a, b, c: a * b + c, "add": lambda a, b: a + b, "mul": lambda a, b: a * b}
EXACT["div"] = lambda a, b: a / b
ROUNDED = [f"{name}.{mode}.{kind}" for name in EXACT for mode in ("rn", "rz", "rm", "rp") for kind in ("f32", "f64")]


@pytest.mark.parametrize("opcode", [*ROUNDED, "fma.rn.f16", "fma.rn.bf16", "mul.rn.bf16", "add.rn.f16"])
def test_results_are_rounded_once(opcode):
    name, mode, kind = opcode.split(".")
    random = np.random.default_rng(0)
    a, b, c = (random.normal(size=(3, 300)) * 2.0 ** random.integers(-4, 4, (3, 300))).astype(TYPES[kind])
    c[::2] = -(a * b)[::2]
    operands = (a, b, c) if name == "fma" else (a, b)
    exact = [EXACT[name](*(Fraction(float(each)) for each in row)) for row in zip(*operands, strict=True)]
    assert apply(opcode, kind, *operands).astype(float).tolist() == [rounded(each, a.dtype, mode) for each in exact]


def test_carries_lookup_tables_and_packing():
    body = """
    add.cc.u32 %r2, 0xFFFFFFFF, 2; addc.u32 %r3, 5, 0;
    lop3.b32 %r4, 0xF0, 0xCC, 0xAA, 0x1E;
    { .reg .b16 low; mov.b32 {low, %h1}, 0x00070009; mov.b32 %r5, {%h1, low}; }
    st.global.v4.b32 [%a0], {%r2, %r3, %r4, %r5};"""
    assert launch(body, np.zeros(4, np.uint32))[0][0].tolist() == [1, 6, 0x1E, 0x00090007]
