"""Fourier transforms, and the features that speech models take from them."""

import math
from typing import Annotated

import numpy as np

from opkiln.dialects.stablehlo import fourier, hlo, indexing, sizes
from opkiln.dialects.stablehlo.attributes import DotDimensions, Ints
from opkiln.dialects.stablehlo.checks import require_all
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Range
from opkiln.dialects.stablehlo.tensor import Tensor, check_size
from opkiln.dialects.tensorflow.declare import Float32, KnownInts, Operand, alias, op
from opkiln.dialects.tensorflow.ops.casts import ComplexNumber, Part
from opkiln.dialects.tensorflow.ops.rules import FLOAT32, FLOAT64, INT32, require_dtype, require_least_rank
from opkiln.dialects.tensorflow.ops.windows import require_rank
from opkiln.errors import UnsupportedError
from opkiln.signature import COMPLEXES, Array, DType

# A prime factor costs its own size in products for each element. Past this one, Bluestein's algorithm costs fewer.
_LARGEST_DIRECT_PRIME = 512
# Tables as long as a transform are made at compile time.
MAX_LENGTH = 1 << 24
_MEL_CORNER_HERTZ, _LEAST_MEL_ENERGY = 700, 1e-12


def _has_large_prime(length: int) -> bool:
    for factor in range(2, _LARGEST_DIRECT_PRIME + 1):
        while length % factor == 0:
            length //= factor
    return length > 1


def _times(x: Tensor, factors: Array) -> Tensor:
    """A complex product, in the real arithmetic that kernels take."""
    a, b = hlo.unary("real", x), hlo.unary("imag", x)
    c, d = hlo.constant(factors.real, a.dtype), hlo.constant(factors.imag, a.dtype)
    return hlo.make_complex(a * c - b * d, a * d + b * c)


def _lengthened(x: Tensor, length: int) -> Tensor:
    edges = ((0, 0),) * (x.ndim - 1) + ((0, length - x.size(-1)),)
    return hlo.make_complex(*(hlo.pad(hlo.unary(part, x), edges) for part in ("real", "imag")))


def _cropped(x: Tensor, length: int) -> Tensor:
    return hlo.make_complex(*(hlo.slice(hlo.unary(part, x), {x.ndim - 1: range(length)}) for part in ("real", "imag")))


def _bluestein(x: Tensor, is_inverse: bool) -> Tensor:
    """A transform of the last axis as a convolution with a chirp, which can be padded to a power of two."""
    length = x.size(-1)
    padded, places = 1 << (2 * length - 2).bit_length(), np.arange(length)
    chirp = np.exp((1j if is_inverse else -1j) * np.pi * (places**2 % (2 * length)) / length)
    taps = np.zeros(padded, complex)
    taps[places] = taps[-places] = chirp.conj()
    spectrum = fourier.transform(_lengthened(_times(x, chirp), padded), "FFT", (padded,))
    convolved = fourier.transform(_times(spectrum, np.fft.fft(taps)), "IFFT", (padded,))
    return _times(_cropped(convolved, length), chirp / length if is_inverse else chirp)


def _require_length(lengths: Ints) -> None:
    if max(lengths) > MAX_LENGTH:
        raise UnsupportedError(f"a transform has length {max(lengths)}; the limit is {MAX_LENGTH}")


def _transform(x: Tensor, kind: str, lengths: Ints) -> Tensor:
    """`fourier.transform`, in O(n log n) time whatever the factors of the lengths."""
    _require_length(lengths)
    if not any(map(_has_large_prime, lengths)):
        return fourier.transform(x, kind, lengths)
    last, is_inverse = x.ndim - 1, kind.startswith("I")
    if kind == "RFFT":
        x = hlo.make_complex(x, hlo.constant(0, x.dtype))
    if kind == "IRFFT":
        # A frequency and its missing mirror image add the same to the real part.
        counts = np.where(2 * np.arange(x.size(-1)) % lengths[-1] == 0, 1, 2)
        x = _lengthened(_times(x, counts), lengths[-1])
    for axis, length in enumerate(lengths, x.ndim - len(lengths)):
        x = indexing.move_axis(x, axis, last)
        if _has_large_prime(length):
            x = _bluestein(x, is_inverse)
        else:
            x = fourier.transform(x, "IFFT" if is_inverse else "FFT", (length,))
        x = indexing.move_axis(x, last, axis)
    return hlo.unary("real", x) if kind == "IRFFT" else _cropped(x, lengths[-1] // 2 + 1) if kind == "RFFT" else x


def _complex_transform(x: Tensor, kind: str, rank: int) -> Tensor:
    require_least_rank(rank, input=x)
    return x if 0 in x.shape else _transform(x, kind, tuple(x.size(axis) for axis in range(-rank, 0)))


def _real_transform(x: Tensor, kind: str, rank: int, lengths: Ints, dtype: DType) -> Tensor:
    require_least_rank(rank, input=x)
    require(
        len(lengths) == rank and min(lengths) >= 1,
        f"fft_length must have shape [{rank}] and be positive, got {list(lengths)}",
    )
    half = (*lengths[:-1], lengths[-1] // 2 + 1)
    taken, given = (lengths, half) if kind == "RFFT" else (half, lengths)
    require(
        sizes.every(size >= least for size, least in zip(x.shape[-rank:], taken, strict=True) if size != 0),
        f"for fft_length {list(lengths)}, the last sizes must be at least {list(taken)}, got {x}",
    )
    if 0 in x.shape:
        return hlo.full(x.shape[:-rank] + given, 0, dtype)
    return _transform(hlo.slice(x, {axis: Range(0, n) for axis, n in enumerate(taken, x.ndim - rank)}), kind, lengths)


def _declare_transforms(rank: int, suffix: str, axes: str) -> None:
    def forward(input: ComplexNumber) -> Tensor:
        return _complex_transform(input, "FFT", rank)

    def inverse(input: ComplexNumber) -> Tensor:
        return _complex_transform(input, "IFFT", rank)

    def from_real(input: Part, fft_length: KnownInts, Tcomplex: DType = COMPLEXES[0]) -> Tensor:
        require_dtype(f"Tcomplex for {input.dtype}", Tcomplex, [np.result_type(input.dtype, np.complex64)])
        return _real_transform(input, "RFFT", rank, fft_length, Tcomplex)

    def to_real(input: ComplexNumber, fft_length: KnownInts, Treal: DType = FLOAT32) -> Tensor:
        require_dtype(f"Treal for {input.dtype}", Treal, [np.finfo(input.dtype).dtype])
        return _real_transform(input, "IRFFT", rank, fft_length, Treal)

    alias(f"FFT{suffix}", forward, f"The discrete Fourier transform over the last {axes}.")
    alias(f"IFFT{suffix}", inverse, f"The inverse of FFT{suffix}.")
    alias(f"RFFT{suffix}", from_real, f"FFT{suffix} of real values cropped to `fft_length`, without the mirrored half.")
    alias(f"IRFFT{suffix}", to_real, f"The inverse of RFFT{suffix}.")


_declare_transforms(1, "", "axis")
_declare_transforms(2, "2D", "two axes")
_declare_transforms(3, "3D", "three axes")


@op
def AudioSpectrogram(input: Float32, window_size: int, stride: int, magnitude_squared: bool = False) -> Tensor:
    """From [samples, channels] to the magnitudes [channels, frames, frequencies], under a Hann window."""
    require_rank(2, input=input)
    require(window_size >= 2, f"window_size must be at least 2, got {window_size}")
    require(stride >= 1, f"stride must be at least 1, got {stride}")
    length = 1 << (window_size - 1).bit_length()
    _require_length((length,))
    frames = sizes.larger((input.shape[0] - window_size) // stride + 1, 0)
    if 0 in (frames, input.shape[1]):
        return hlo.full((input.shape[1], frames, length // 2 + 1), 0, FLOAT32)
    places = indexing.expand(indexing.count(frames) * min(stride, 2**31 - 1), 1) + indexing.count(window_size)
    hann = hlo.constant(np.sin(np.pi * np.arange(window_size) / window_size) ** 2, FLOAT32)
    windowed = hlo.take(hlo.transpose(input, (1, 0)), places, 1) * hann
    spectrum = _transform(hlo.pad(windowed, ((0, 0), (0, 0), (0, length - window_size))), "RFFT", (length,))
    real, imaginary = hlo.unary("real", spectrum), hlo.unary("imag", spectrum)
    power = real * real + imaginary * imaginary
    return power if magnitude_squared else hlo.unary("sqrt", power)


def _mel_triangles(sample_rate: Tensor, bins: int, bands: int, low: float, high: float) -> Tensor:
    """The weights [bins, bands]. They are made in float64 only where that leaves none for the device."""
    dtype = FLOAT64 if sample_rate.array is not None and bins * bands <= 1 << 20 else FLOAT32
    rate, place = hlo.convert(sample_rate, dtype), hlo.constant(np.arange(bins)[:, None], dtype)
    spacing = math.log((_MEL_CORNER_HERTZ + high) / (_MEL_CORNER_HERTZ + low)) / (bands + 1)
    centres = (_MEL_CORNER_HERTZ + low) * np.exp(spacing * np.arange(1, bands + 1))
    # The logarithm of a ratio keeps the digits that a difference of logarithms would lose.
    hertz = place * rate / (2 * (bins - 1))
    above = (hertz - hlo.constant(centres - _MEL_CORNER_HERTZ, dtype)) / hlo.constant(centres, dtype)
    weights = hlo.maximum(1 - hlo.unary("abs", hlo.unary("log_plus_one", above)) / spacing, 0)
    # TensorFlow leaves out a bin whose lower edge is not above the lowest frequency.
    is_used = hlo.compare((place - 0.5) * rate, "GT", 2 * (bins - 1) * low)
    return hlo.convert(hlo.select(is_used, weights, 0), FLOAT32)


@op
def Mfcc(
    spectrogram: Float32,
    sample_rate: Annotated[Tensor, Operand((INT32,))],
    upper_frequency_limit: float = 4000,
    lower_frequency_limit: float = 20,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Tensor:
    """The mel-frequency cepstral coefficients of squared magnitudes, as AudioSpectrogram gives them."""
    require_rank(3, spectrogram=spectrogram)
    require_rank(0, sample_rate=sample_rate)
    low, high = (float(np.float32(limit)) for limit in (lower_frequency_limit, upper_frequency_limit))
    bins, bands, kept = spectrogram.size(2), filterbank_channel_count, dct_coefficient_count
    require(bins >= 2, f"spectrogram must have at least 2 frequencies, got {spectrogram}")
    require(0 <= low < high < math.inf, f"the frequency limits must rise from 0 or more, got {low} and {high}")
    require(1 <= kept <= bands, f"dct_coefficient_count must be from 1 to the {bands} filterbank channels, got {kept}")
    check_size((bands, max(bins, kept)), FLOAT64)
    # Past half the sample rate, the bands would reach bins that the spectrogram lacks.
    least = min(math.floor(2 * high * (bins - 1) / bins) + 1, 2**31 - 1)
    rule = f"sample_rate must be at least {least} for an upper_frequency_limit of {high}"
    require_all(hlo.compare(sample_rate, "GE", least), rule, sample_rate)
    rows, triangles = DotDimensions((), (), (2,), (0,)), _mel_triangles(sample_rate, bins, bands, low, high)
    energies = hlo.dot(hlo.unary("sqrt", spectrogram), triangles, rows, FLOAT32)
    cosines = math.sqrt(2 / bands) * np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(kept)))
    logarithms = hlo.unary("log", hlo.maximum(energies, _LEAST_MEL_ENERGY))
    return hlo.dot(logarithms, hlo.constant(cosines, FLOAT32), rows, FLOAT32)
