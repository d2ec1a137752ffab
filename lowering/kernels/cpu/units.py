"""Descriptions of vector units: all that the generators know about a processor."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import mlir
from opkiln.lowering.kernels.code import Vec, intrinsic
from opkiln.lowering.kernels.elementwise import convert
from opkiln.signature import BFLOAT16, DType, dtypes

INT8, UINT8, INT16, INT32, FLOAT32 = dtypes("int8 uint8 int16 int32 float32")


@dataclass(frozen=True)
class Multiplier:
    """A step that adds to each lane of sums the exact products of `depth` inputs and `depth` weights."""

    input: DType
    weight: DType
    sum: DType
    depth: int = 1
    instruction: str | None = None  # LLVM's name, where it would not find it.
    adds: bool = True  # Whether that instruction also does the adding.

    @property
    def name(self) -> str:
        return f"{self.input} x {self.weight}"

    def step(self, sums: Vec, inputs: Vec, weights: Vec) -> Vec:
        if self.instruction is None:
            products = convert(inputs, self.sum), convert(weights, self.sum)
            if self.depth == 1:
                return sums.add_product(*products)
            wide = products[0] * products[1]
            return sum((wide.pick(range(i, wide.lanes, self.depth)) for i in range(self.depth)), sums)
        if self.adds:
            return intrinsic(self.instruction, sums, sums, inputs, weights)
        return sums + intrinsic(self.instruction, sums, inputs, weights)


class Adders(NamedTuple):
    """Units that add floats beside the multipliers, and so can take some of their work: see `pairing.py`."""

    period: int  # One pair in so many products keeps them busy.
    gain: float
    least_vectors: int = 1  # In a tile that gains.


@dataclass(frozen=True)
class VectorUnit:
    width: int  # Bytes in a register.
    registers: int
    # The smallest L2 cache of such processors: all that `iree-run-module` gives a worker for scratch.
    cache: int
    words: Multiplier
    bytes: Multiplier | None = None
    halves: Multiplier | None = None  # For bfloat16, where that is faster than widening it.
    masks: bool = False  # Whether part of a register loads and stores as cheaply as the whole.
    adders: Adders | None = None
    # Estimates count two multiplications of whole registers as a cycle. Where that takes two, memory seems faster.
    beats: int = 1

    @property
    def scratch(self) -> int:
        """Bytes that a kernel may plan with. The rest is for its arguments, for padding values and for alignment."""
        return self.cache - (8 << 10)

    def lanes(self, dtype: DType) -> int:
        return self.width // dtype.itemsize

    def multiplier(self, lhs: DType, rhs: DType, result: DType) -> Multiplier:
        """The fastest multiplier whose sums give the exact `result`. Integers wrap, so wider ones do."""
        if result.kind not in "iu":
            wide = result if result.itemsize > 4 else FLOAT32
            return Multiplier(wide, wide, wide)
        if result.itemsize <= 4:
            if self.bytes and lhs.itemsize == 1 and rhs == INT8:
                return self.bytes
            if result.itemsize <= 2 or all(np.can_cast(dtype, INT16) for dtype in (lhs, rhs)):
                return self.words
        wide = mlir.signed(result)
        return Multiplier(wide, wide, wide)


def _pairs(instruction: str, adds: bool = False) -> Multiplier:
    # Never `pmaddubsw`, which saturates at 16 bits.
    return Multiplier(INT16, INT16, INT32, 2, f"llvm.x86.{instruction}", adds)


_KIB = 1024
SSE = VectorUnit(16, 16, 256 * _KIB, _pairs("sse2.pmadd.wd"))
AVX2 = VectorUnit(32, 16, 256 * _KIB, _pairs("avx2.pmadd.wd"))
AVX512 = VectorUnit(64, 32, 512 * _KIB, _pairs("avx512.pmaddw.d.512"), masks=True)
AVX512_VNNI = VectorUnit(
    64,
    32,
    512 * _KIB,
    _pairs("avx512.vpdpwssd.512", adds=True),
    Multiplier(UINT8, INT8, INT32, 4, "llvm.x86.avx512.vpdpbusd.512"),
    masks=True,
)
_ZEN = replace(AVX512_VNNI, halves=Multiplier(BFLOAT16, BFLOAT16, FLOAT32, 2, "llvm.x86.avx512bf16.dpbf16ps.512"))
ZEN4, ZEN5 = replace(_ZEN, adders=Adders(6, 1.17, 4), beats=2), replace(_ZEN, adders=Adders(3, 1.35))
NEON = VectorUnit(16, 32, 128 * _KIB, Multiplier(INT16, INT16, INT32))
NEON_DOT = VectorUnit(
    16, 32, 128 * _KIB, NEON.words, Multiplier(INT8, INT8, INT32, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8")
)
