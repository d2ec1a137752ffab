"""Random values that are a function of a seed, or of a key and a counter."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Shape
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import KnownInt, KnownShape, Operand, alias, op
from opkiln.dialects.tensorflow.ops import philox
from opkiln.dialects.tensorflow.ops.philox import UINT32, UINT64, Stream
from opkiln.dialects.tensorflow.ops.rules import FLOAT32, INDICES, INT32, Index, require_dtype, require_sizes
from opkiln.dialects.tensorflow.ops.windows import require_rank
from opkiln.errors import UnsupportedError
from opkiln.signature import FLOATS, DType

_WORDS = (*INDICES, UINT32, UINT64)
Seed = Annotated[Tensor, Operand(INDICES)]
Word = Annotated[Tensor, Operand(_WORDS)]
Unsigned = Annotated[Tensor, Operand((UINT64,))]
Distribution = Callable[[Stream, Shape, DType], Tensor]
_PHILOX, _AUTO_SELECT = 1, 3


class KeyCounter(NamedTuple):
    key: Tensor
    counter: Tensor


class KeyCounterAlg(NamedTuple):
    key: Tensor
    counter: Tensor
    alg: Tensor


def _seeded(seed: Tensor) -> Stream:
    require(seed.sizes == (2,), f"seed must have shape [2], got {seed}")
    return Stream.seeded(seed)


def _keyed(key: Tensor, counter: Tensor, alg: int) -> Stream:
    if alg not in (_PHILOX, _AUTO_SELECT):
        raise UnsupportedError(f"alg must be {_PHILOX} or {_AUTO_SELECT}, which both mean Philox, got {alg}")
    require(key.sizes == (1,), f"key must have shape [1], got {key}")
    require(counter.ndim == 1 and counter.size(0) >= 2, f"counter must be a vector of 2 or more, got {counter}")
    return Stream(indexing.pick(key, 0, 0), indexing.pick(counter, 0, 0), indexing.pick(counter, 0, 1))


def _whole_range(stream: Stream, shape: Shape, dtype: DType) -> Tensor:
    return hlo.bitcast(philox.bits(stream, shape, dtype), dtype)


def _declare(name: str, distribution: Distribution, options: tuple[DType, ...], usual: DType, doc: str) -> None:
    def sample(stream: Stream, shape: Shape, dtype: DType) -> Tensor:
        require_sizes("shape", shape)
        require_dtype("dtype", dtype, options)
        return distribution(stream, shape, dtype)

    def seeded(shape: KnownShape, seed: Seed, dtype: DType = usual) -> Tensor:
        return sample(_seeded(seed), shape, dtype)

    def keyed(shape: KnownShape, key: Unsigned, counter: Unsigned, alg: KnownInt, dtype: DType = usual) -> Tensor:
        return sample(_keyed(key, counter, alg), shape, dtype)

    alias(name, seeded, doc)
    alias(f"{name}V2", keyed, f"{name}, from a key and a counter.")


_declare("StatelessRandomUniform", philox.uniform, FLOATS, FLOAT32, "Values from 0 to below 1, set by the seed.")
_declare("StatelessRandomNormal", philox.normal, FLOATS, FLOAT32, "Standard normal values, set by the seed.")
_declare("StatelessTruncatedNormal", philox.truncated_normal, FLOATS, FLOAT32, "Normal values between -2 and 2.")
_declare("StatelessRandomUniformFullInt", _whole_range, _WORDS, UINT64, "Integers of any size, set by the seed.")


def _between(stream: Stream, shape: Shape, minval: Tensor, maxval: Tensor) -> Tensor:
    require_sizes("shape", shape)
    require_rank(0, minval=minval, maxval=maxval)
    if 0 in shape:
        return hlo.full(shape, 0, minval.dtype)
    require_all(hlo.compare(minval, "LT", maxval), "minval must be below maxval", minval, maxval)
    low, high = (hlo.bitcast(x, np.dtype(f"u{x.dtype.itemsize}")) for x in (minval, maxval))
    offsets = hlo.binary("remainder", philox.bits(stream, shape, minval.dtype), hlo.maximum(high - low, 1))
    return hlo.bitcast(low + offsets, minval.dtype)


@op
def StatelessRandomUniformInt(shape: KnownShape, seed: Seed, minval: Index, maxval: Index) -> Tensor:
    """Integers from minval to below maxval, set by the seed."""
    return _between(_seeded(seed), shape, minval, maxval)


@op
def StatelessRandomUniformIntV2(
    shape: KnownShape, key: Unsigned, counter: Unsigned, alg: KnownInt, minval: Word, maxval: Word
) -> Tensor:
    """StatelessRandomUniformInt, from a key and a counter."""
    return _between(_keyed(key, counter, alg), shape, minval, maxval)


@op
def StatelessRandomGetKeyCounter(seed: Seed) -> KeyCounter:
    """The key and the counter that a seed stands for."""
    key, low, high = _seeded(seed)
    return KeyCounter(indexing.stack([key], 0), indexing.stack([low, high], 0))


@op
def StatelessRandomGetKeyCounterAlg(seed: Seed) -> KeyCounterAlg:
    """StatelessRandomGetKeyCounter, with the number of the generator, which is always Philox."""
    return KeyCounterAlg(*StatelessRandomGetKeyCounter(seed), hlo.constant(_PHILOX, INT32))
