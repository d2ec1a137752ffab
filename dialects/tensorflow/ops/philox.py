"""The counter-based generator Philox 4x32-10, and the distributions that TensorFlow's CPU kernels make of its words."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, regions
from opkiln.dialects.stablehlo.attributes import DotDimensions
from opkiln.dialects.stablehlo.sizes import Range, Shape, Size, product
from opkiln.dialects.stablehlo.tensor import Tensor, check_size
from opkiln.dialects.tensorflow.ops.rules import FLOAT32, FLOAT64, float_limits
from opkiln.signature import DType, dtypes, sum_dtype

INT32, UINT32, UINT64 = dtypes("int32 uint32 uint64")
_ROUNDS, _MULTIPLIERS, _KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_SEEDING_KEY = 0x02461E29_3EC8F720
_LEAST_UNIFORM = 1e-7
# A truncated normal keeps this many counters for each result, and draws from them until it has one in range.
_COUNTERS_PER_RESULT = 64
# The chance that a group of results needs more spare draws than these is below 1e-18.
_SPARE_DRAWS = 14


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return hlo.convert(x, UINT32), hlo.convert(hlo.binary("shift_right_logical", x, 32), UINT32)


def _joined(low: Tensor, high: Tensor) -> Tensor:
    return hlo.binary("or", hlo.convert(low, UINT64), hlo.binary("shift_left", hlo.convert(high, UINT64), 32))


class Stream(NamedTuple):
    """A key and the two halves of a first counter, as uint64 scalars."""

    key: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def seeded(cls, seed: Tensor) -> "Stream":
        """From two integers, which are scrambled first."""
        wide = hlo.bitcast(hlo.convert(seed, np.dtype(f"{seed.dtype.kind}8")), UINT64)
        zero = hlo.constant(0, UINT64)
        a, b, c, d = cls(hlo.constant(_SEEDING_KEY, UINT64), *(indexing.pick(wide, 0, i) for i in (0, 1))).words(zero)
        return cls(_joined(a, b), zero, _joined(c, d))

    def words(self, offsets: Tensor) -> list[Tensor]:
        """The four words of the block at each offset from the counter."""
        low = self.low + offsets
        high = self.high + hlo.convert(hlo.compare(low, "LT", offsets), UINT64)
        state = [*_halves(low), *_halves(high), *_halves(self.key)]
        if all(x.array is not None for x in state):
            return functools.reduce(lambda state, _: _round(state), range(_ROUNDS), state)[:4]
        # Written out, each round's words would be fused into both of their readers, and IREE would take minutes.
        return regions.loop(
            [hlo.constant(0, INT32), *state],
            lambda state: [hlo.compare(state[0], "LT", _ROUNDS)],
            lambda state: [state[0] + 1, *_round(state[1:])],
        )[1:5]

    def blocks(self, shape: Shape, dtype: DType) -> list[Tensor]:
        """Enough words for values of that shape and dtype."""
        check_size(shape, dtype)
        return self.words(indexing.count(_groups(shape, dtype), UINT64))


def _round(state: Sequence[Tensor]) -> list[Tensor]:
    """From four words and the two halves of the key, the next ones."""
    a, b, c, d, *keys = state
    (a_low, a_high), (c_low, c_high) = (
        _halves(hlo.convert(x, UINT64) * factor) for x, factor in zip((a, c), _MULTIPLIERS, strict=True)
    )
    stepped = [key + step for key, step in zip(keys, _KEY_STEPS, strict=True)]
    return [_xor(c_high, b, keys[0]), c_low, _xor(a_high, d, keys[1]), a_low, *stepped]


def _xor(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return hlo.binary("xor", hlo.binary("xor", a, b), c)


def _per_block(dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 else 4


def _groups(shape: Shape, dtype: DType) -> Size:
    return (product(shape) + _per_block(dtype) - 1) // _per_block(dtype)


def _shaped(rows: Tensor, shape: Shape) -> Tensor:
    return hlo.reshape(hlo.slice(hlo.reshape(rows, (product(rows.shape),)), {0: Range(0, product(shape))}), shape)


def bits(stream: Stream, shape: Shape, dtype: DType) -> Tensor:
    """Unsigned integers as wide as `dtype`."""
    words = stream.blocks(shape, dtype)
    return _shaped(
        indexing.stack([_joined(*words[:2]), _joined(*words[2:])] if dtype.itemsize == 8 else words, 1), shape
    )


def _fractions(words: list[Tensor], dtype: DType) -> list[Tensor]:
    """Values in [0, 1) whose digits are the words' lowest bits."""
    digits = float_limits(dtype).nmant
    integers = [_joined(words[1], words[0]), _joined(words[3], words[2])] if dtype == FLOAT64 else words
    return [hlo.convert(hlo.binary("and", x, 2**digits - 1), sum_dtype(dtype)) * 2.0**-digits for x in integers]


def uniform(stream: Stream, shape: Shape, dtype: DType) -> Tensor:
    return hlo.convert(_shaped(indexing.stack(_fractions(stream.blocks(shape, dtype), dtype), 1), shape), dtype)


def _box_muller(words: list[Tensor], dtype: DType) -> Tensor:
    """The normal values of each block, along a new last axis."""
    fractions, results = _fractions(words, sum_dtype(dtype)), []
    for first, second in zip(fractions[::2], fractions[1::2], strict=True):
        radius = hlo.unary("sqrt", hlo.unary("log", hlo.maximum(first, _LEAST_UNIFORM)) * -2)
        results += [hlo.unary(name, second * math.tau) * radius for name in ("sine", "cosine")]
    return indexing.stack(results, words[0].ndim)


def normal(stream: Stream, shape: Shape, dtype: DType) -> Tensor:
    return hlo.convert(_shaped(_box_muller(stream.blocks(shape, dtype), dtype), shape), dtype)


def truncated_normal(stream: Stream, shape: Shape, dtype: DType) -> Tensor:
    """Each group of results takes the first of its own draws that lie within two deviations."""
    check_size(shape, dtype)
    width, groups = _per_block(dtype), _groups(shape, dtype)
    blocks = 1 + math.ceil(_SPARE_DRAWS / width)
    starts = indexing.expand(indexing.count(groups, UINT64) * (width * _COUNTERS_PER_RESULT), 1)
    draws = _box_muller(stream.words(starts + indexing.count(blocks, UINT64)), dtype)
    draws = hlo.reshape(draws, (groups, 1, blocks * width))
    is_kept = hlo.compare(hlo.unary("abs", draws), "LT", 2)
    earlier = hlo.constant(np.tri(blocks * width, k=-1), FLOAT32)
    ranks = hlo.dot(hlo.convert(is_kept, FLOAT32), earlier, DotDimensions((), (), (2,), (1,)), FLOAT32)
    is_taken = hlo.binary("and", is_kept, hlo.compare(ranks, "EQ", indexing.expand(indexing.count(width, FLOAT32), 1)))
    return hlo.convert(_shaped(hlo.total(hlo.select(is_taken, draws, 0), (2,)), shape), dtype)
