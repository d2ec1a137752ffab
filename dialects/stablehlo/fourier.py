"""Discrete Fourier transforms of any length, as matrix products. Complex numbers are pairs of real tensors here."""

import math
from typing import NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.attributes import DotDimensions, Ints
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import UnsupportedError
from opkiln.signature import Array

# Up to this length one product is faster than two shorter ones.
_DIRECT_LENGTH = 64
# Its matrix has the square of this many elements.
MAX_PRIME_FACTOR = 2048


class _Parts(NamedTuple):
    real: Tensor
    imaginary: Tensor


def transform(x: Tensor, kind: str, lengths: Ints) -> Tensor:
    """StableHLO's `fft` over the last axes, whose `kind` is FFT, IFFT, RFFT or IRFFT."""
    if kind == "RFFT":
        parts = _Parts(x, hlo.full(x.shape, 0, x.dtype))
    else:
        parts = _Parts(hlo.unary("real", x), hlo.unary("imag", x))
    is_inverse, last = kind.startswith("I"), x.ndim - 1
    for axis in range(x.ndim - len(lengths), x.ndim):
        if kind == "IRFFT" and axis == last:
            parts = _whole_spectrum(parts, lengths[-1])
        moved = _along_last(_Parts(*(indexing.move_axis(y, axis, last) for y in parts)), 1 if is_inverse else -1)
        parts = _Parts(*(indexing.move_axis(y, last, axis) for y in moved))
    if is_inverse:
        parts = _Parts(*(y / math.prod(lengths) for y in parts))
    if kind == "RFFT":
        parts = _Parts(*(hlo.slice(y, {last: range(lengths[-1] // 2 + 1)}) for y in parts))
    return parts.real if kind == "IRFFT" else hlo.make_complex(*parts)


def _whole_spectrum(half: _Parts, length: int) -> _Parts:
    """That of a real signal, whose second half mirrors the first, conjugated."""
    places = np.arange(length)
    real, imaginary = (hlo.take(y, np.minimum(places, length - places), y.ndim - 1) for y in half)
    return _Parts(real, imaginary * hlo.constant(np.where(2 * places > length, -1, 1), real.dtype))


def _roots(sign: int, rows: int, columns: int, length: int) -> Array:
    return np.asarray(np.exp(sign * 2j * np.pi * (np.outer(range(rows), range(columns)) % length / length)))


def _along_last(x: _Parts, sign: int) -> _Parts:
    """A long transform is two short ones, across and along the rows of a matrix, as in Cooley and Tukey's."""
    *outer, _ = x.real.shape
    length, last, dtype = x.real.size(-1), len(outer), x.real.dtype
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _DIRECT_LENGTH or rows == 1:
        if length > MAX_PRIME_FACTOR:
            raise UnsupportedError(f"its length has the prime factor {length}; the limit is {MAX_PRIME_FACTOR}")
        roots, numbers = _roots(sign, length, length, length), DotDimensions((), (), (last,), (0,))
        weights = [hlo.constant(part, dtype) for part in (roots.real, roots.imag)]
        return _multiplied(*(hlo.dot(y, w, numbers, dtype) for y in x for w in weights))

    def flipped(parts: _Parts) -> _Parts:
        return _Parts(*(indexing.move_axis(y, last, last + 1) for y in parts))

    matrix = _Parts(*(hlo.reshape(y, (*outer, rows, length // rows)) for y in x))
    across, twiddles = flipped(_along_last(flipped(matrix), sign)), _roots(sign, rows, length // rows, length)
    turned = _multiplied(*(y * hlo.constant(w, dtype) for y in across for w in (twiddles.real, twiddles.imag)))
    return _Parts(*(hlo.reshape(y, (*outer, length)) for y in flipped(_along_last(turned, sign))))


def _multiplied(real_real: Tensor, real_imaginary: Tensor, imaginary_real: Tensor, both_imaginary: Tensor) -> _Parts:
    return _Parts(real_real - both_imaginary, real_imaginary + imaginary_real)
