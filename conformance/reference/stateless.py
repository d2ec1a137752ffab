"""Stateless random values, drawn one by one in Python's integers."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opkiln.conformance.reference.values import Array, dtype_named, limits, raw_op, tensors

_WORD = 2**32
Values = Callable[[int, int, np.dtype[Any]], Iterator[Any]]


class KeyCounter(NamedTuple):
    key: Array
    counter: Array


class KeyCounterAlg(NamedTuple):
    key: Array
    counter: Array
    alg: Array


def _words(key: int, first: int) -> Iterator[int]:
    """Philox 4x32 with ten rounds, at each counter from the first."""
    for counter in itertools.count(first):
        a, b, c, d = (counter // _WORD**i % _WORD for i in range(4))
        high_key, low_key = divmod(key, _WORD)
        for _ in range(10):
            p, q = a * 0xD2511F53, c * 0xCD9E8D57
            a, b, c, d = (q // _WORD) ^ b ^ low_key, q % _WORD, (p // _WORD) ^ d ^ high_key, p % _WORD
            low_key, high_key = (low_key + 0x9E3779B9) % _WORD, (high_key + 0xBB67AE85) % _WORD
        yield from (a, b, c, d)


def _integers(key: int, counter: int, dtype: np.dtype[Any]) -> Iterator[int]:
    for word in (words := _words(key, counter)):
        yield word + next(words) * _WORD if dtype.itemsize == 8 else word


def _uniform(key: int, counter: int, dtype: np.dtype[Any]) -> Iterator[float]:
    steps = 2 ** int(limits(dtype).nmant)
    for word in (words := _words(key, counter)):
        yield (word * _WORD + next(words) if dtype.itemsize == 8 else word) % steps / steps


def _normal(key: int, counter: int, dtype: np.dtype[Any]) -> Iterator[float]:
    for first in (fractions := _uniform(key, counter, np.promote_types(dtype, np.float32))):
        radius, angle = math.sqrt(-2 * math.log(max(first, 1e-7))), 2 * math.pi * next(fractions)
        yield from (radius * math.sin(angle), radius * math.cos(angle))


def _truncated(key: int, counter: int, dtype: np.dtype[Any]) -> Iterator[float]:
    group = 2 if dtype.itemsize == 8 else 4
    for start in itertools.count(counter, 64 * group):
        yield from itertools.islice((x for x in _normal(key, start, dtype) if abs(x) < 2), group)


def _filled(values: Values, shape: Any, key: Any, counter: Any, dtype: np.dtype[Any]) -> Array:
    drawn = values(int(key[0]), int(counter[0]) + int(counter[1]) * _WORD**2, dtype)
    wide = np.fromiter(drawn, np.uint64 if dtype.kind in "iu" else np.float64, math.prod(shape))
    return wide.astype(dtype).reshape(shape)


@raw_op
def StatelessRandomGetKeyCounter(seed: Any) -> KeyCounter:
    low, high = (int(x) % _WORD**2 for x in seed)
    key, counter = itertools.islice(_integers(0x02461E293EC8F720, low + high * _WORD**2, np.dtype(np.uint64)), 2)
    return KeyCounter(np.array([key], np.uint64), np.array([0, counter], np.uint64))


@raw_op
def StatelessRandomGetKeyCounterAlg(seed: Any) -> KeyCounterAlg:
    return KeyCounterAlg(*StatelessRandomGetKeyCounter(seed=seed), np.array(1, np.int32))


def _keyed(values: Values, usual: str = "float32") -> Callable[..., Array]:
    def sample(shape: Any, key: Any, counter: Any, alg: Any, dtype: Any = usual) -> Array:
        return _filled(values, shape, key, counter, dtype_named(dtype))

    return raw_op(sample)


@raw_op
def StatelessRandomUniformIntV2(shape: Any, key: Any, counter: Any, alg: Any, minval: Any, maxval: Any) -> Array:
    low, high = tensors(minval, maxval)

    def values(key: int, counter: int, dtype: np.dtype[Any]) -> Iterator[int]:
        return ((int(low) + x % (int(high) - int(low))) % _WORD**2 for x in _integers(key, counter, dtype))

    return _filled(values, shape, key, counter, low.dtype)


def _seeded(keyed: Callable[..., Array]) -> Callable[..., Array]:
    def sample(seed: Any, **arguments: Any) -> Array:
        return keyed(**StatelessRandomGetKeyCounterAlg(seed=seed)._asdict(), **arguments)

    return raw_op(sample)


StatelessRandomUniformV2 = _keyed(_uniform)
StatelessRandomNormalV2 = _keyed(_normal)
StatelessTruncatedNormalV2 = _keyed(_truncated)
StatelessRandomUniformFullIntV2 = _keyed(_integers, "uint64")
StatelessRandomUniform = _seeded(StatelessRandomUniformV2)
StatelessRandomNormal = _seeded(StatelessRandomNormalV2)
StatelessTruncatedNormal = _seeded(StatelessTruncatedNormalV2)
StatelessRandomUniformFullInt = _seeded(StatelessRandomUniformFullIntV2)
StatelessRandomUniformInt = _seeded(StatelessRandomUniformIntV2)
