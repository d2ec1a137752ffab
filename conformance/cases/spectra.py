"""Drawn cases for Fourier transforms, spectrograms and cepstra."""

from functools import partial

import numpy as np

from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.signature import dtypes

# Powers of two, products of small primes, a prime that one matrix serves, and two that need Bluestein's algorithm.
_LONG = (128, 400, 512, 1000, 97, 521, 2 * 523)


def _transform(kind: str, rank: int, draw: Draw) -> Arguments:
    real = draw.dtype(dtypes("float32 float64"))
    complex_dtype = np.result_type(real, np.complex64)
    lengths = [draw.between(1, 9 - 2 * rank) + (rank == 1) * draw.between(0, 8) for _ in range(rank)]
    if draw.large:
        lengths[draw.between(0, rank - 1)] = draw.one_of(*_LONG)
    batch = [draw.batch(), draw.between(1, 2)][: draw.mostly(1, 0, 2)]
    if kind in ("FFT", "IFFT"):
        return {"input": draw.array(batch + lengths, complex_dtype)}
    needed = lengths if kind == "RFFT" else [*lengths[:-1], lengths[-1] // 2 + 1]
    x = draw.array(batch + [n + draw.mostly(0, 0, 2) for n in needed], real if kind == "RFFT" else complex_dtype)
    return {"input": x, "fft_length": lengths} | ({"Tcomplex": complex_dtype} if kind == "RFFT" else {"Treal": real})


def _spectrogram(draw: Draw) -> Arguments:
    window = draw.one_of(256, 400, 480) if draw.large else draw.between(2, 12)
    stride = draw.between(window // 3 + 1, window + 2)
    samples = window + (draw.extent() - 1) * stride + draw.between(0, stride - 1)
    x = draw.array([max(samples, 1), draw.between(1, 2)], "float32")
    return {"input": x, "window_size": window, "stride": stride, "magnitude_squared": draw.chance(0.5)}


def _cepstrum(draw: Draw) -> Arguments:
    bins, bands = (draw.one_of(257, 513), 40) if draw.large else (draw.one_of(17, 20, 33), draw.between(1, 5))
    return {
        "spectrogram": draw.array([draw.batch(), draw.extent(), bins], "float32") ** 2 + np.float32(0.25),
        "sample_rate": np.array(draw.one_of(8000, 11025, 16000), np.int32),
        "upper_frequency_limit": draw.one_of(4000.0, 3800.0),
        "lower_frequency_limit": draw.one_of(20.0, 0.0, 125.0),
        "filterbank_channel_count": bands,
        "dct_coefficient_count": draw.between(1, bands),
    }


GENERATORS: dict[str, CaseGenerator] = {
    **{
        kind + suffix: partial(_transform, kind, rank)
        for kind in ("FFT", "IFFT", "RFFT", "IRFFT")
        for rank, suffix in enumerate(("", "2D", "3D"), 1)
    },
    "AudioSpectrogram": _spectrogram,
    "Mfcc": _cepstrum,
}
