"""Fourier transforms, spectrograms and cepstra."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkiln.conformance.reference.values import Array, dtype_named, raw_op, tensor, widen


def _complex(function: Callable[..., Any], rank: int) -> Callable[..., Array]:
    def transform(input: Any) -> Array:
        x = tensor(input)
        return np.asarray(function(widen(x), axes=range(-rank, 0)), x.dtype) if x.size else x

    return raw_op(transform)


def _from_real(rank: int) -> Callable[..., Array]:
    def transform(input: Any, fft_length: Any, Tcomplex: Any = "complex64") -> Array:
        return np.fft.rfftn(widen(tensor(input)), list(fft_length), range(-rank, 0)).astype(dtype_named(Tcomplex))

    return raw_op(transform)


def _to_real(rank: int) -> Callable[..., Array]:
    def transform(input: Any, fft_length: Any, Treal: Any = "float32") -> Array:
        return np.fft.irfftn(widen(tensor(input)), list(fft_length), range(-rank, 0)).astype(dtype_named(Treal))

    return raw_op(transform)


FFT, FFT2D, FFT3D = (_complex(np.fft.fftn, rank) for rank in (1, 2, 3))
IFFT, IFFT2D, IFFT3D = (_complex(np.fft.ifftn, rank) for rank in (1, 2, 3))
RFFT, RFFT2D, RFFT3D = map(_from_real, (1, 2, 3))
IRFFT, IRFFT2D, IRFFT3D = map(_to_real, (1, 2, 3))


@raw_op
def AudioSpectrogram(input: Any, window_size: int, stride: int, magnitude_squared: bool = False) -> Array:
    x, length = widen(tensor(input)), 2 ** int(np.ceil(np.log2(window_size)))
    hann = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(window_size) / window_size)
    starts = range(0, len(x) - window_size + 1, stride)
    result = np.zeros((x.shape[1], len(starts), length // 2 + 1))
    for frame, start in enumerate(starts):
        result[:, frame] = abs(np.fft.rfft(x[start : start + window_size].T * hann, length))
    return (result**2 if magnitude_squared else result).astype(np.float32)


@raw_op
def Mfcc(
    spectrogram: Any,
    sample_rate: Any,
    upper_frequency_limit: float = 4000,
    lower_frequency_limit: float = 20,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Array:
    def mel(hertz: Any) -> Any:
        return 1127 * np.log1p(hertz / 700)

    x, bands = np.sqrt(widen(tensor(spectrogram))), filterbank_channel_count
    step = int(sample_rate) / 2 / (x.shape[2] - 1)
    used = np.arange(int(1.5 + lower_frequency_limit / step), int(upper_frequency_limit / step) + 1)
    corners = np.linspace(mel(lower_frequency_limit), mel(upper_frequency_limit), bands + 2)
    energies = [x[:, :, used] @ np.interp(mel(used * step), corners[i : i + 3], [0, 1, 0]) for i in range(bands)]
    logarithms = np.log(np.maximum(np.stack(energies, 2), 1e-12))
    cosines = [np.cos(np.pi * k * (np.arange(bands) + 0.5) / bands) for k in range(dct_coefficient_count)]
    return np.asarray(np.sqrt(2 / bands) * logarithms @ np.stack(cosines, 1), np.float32)
