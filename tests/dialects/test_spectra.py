"""What the conformance cases do not show of Fourier transforms and audio features."""

import numpy as np
import pytest
from helpers import assert_close, check, normal

import opkiln
from opkiln import TensorSpec, raw_ops, reference


@pytest.mark.parametrize("length", [4099, 2 * 521])
def test_lengths_with_a_large_prime_factor(length):
    def there_and_back(ops, x):
        spectrum = ops.RFFT(input=x, fft_length=[length])
        return spectrum, ops.IRFFT(input=spectrum, fft_length=[length])

    module = check(there_and_back, normal(2, length), specs=[TensorSpec((None, length))])
    x = normal(3, length)
    assert_close(module(x), there_and_back(reference, x))


def test_a_spectrogram_of_any_length():
    def features(ops, samples):
        power = ops.AudioSpectrogram(input=samples, window_size=480, stride=160, magnitude_squared=True)
        return ops.Mfcc(spectrogram=power, sample_rate=16000)

    module = check(features, normal(1000, 1), specs=[TensorSpec((None, 1))])
    for samples in (normal(480, 1), normal(16000, 1), np.zeros((800, 1), np.float32)):
        assert_close(module(samples), features(reference, samples))


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("RFFT", {"input": normal(7), "fft_length": [8]}, r"must be at least \[8\], got float32\[7\]"),
        ("FFT", {"input": np.broadcast_to(np.complex64(0), 2**24 + 1)}, "the limit is 16777216"),
        ("AudioSpectrogram", {"input": normal(8, 1), "window_size": 1, "stride": 1}, "at least 2, got 1"),
        ("Mfcc", {"spectrogram": normal(1, 1, 17), "sample_rate": 7000}, "at least 7530 for .*, got 7000"),
    ],
)
def test_refusals(op, arguments, message):
    with pytest.raises(opkiln.Error, match=f"{op}: .*{message}"):
        opkiln.lower(lambda: getattr(raw_ops, op)(**arguments))
