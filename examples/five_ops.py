"""Compile five ops that converters refuse into one file, load it, and check it against NumPy."""

import tempfile
import time
from pathlib import Path

import numpy as np

import opkiln

rng = np.random.default_rng(0)
upsampling_filter = rng.standard_normal((3, 3, 3, 16), np.float32) / 5
dilated_filter = rng.standard_normal((3, 3, 16, 16), np.float32) / 12
int8_filter = rng.integers(-127, 128, (3, 3, 16, 16), np.int8)
bias = rng.standard_normal(16, np.float32)


def model(ops, image, quantized, shortcut):
    """`ops` is `opkiln.raw_ops` to compile this, or `opkiln.reference` to run it in NumPy."""
    large = ops.FusedResizeAndPadConv2D(
        input=image,
        size=[64, 64],
        paddings=[[0, 0], [1, 1], [1, 1], [0, 0]],
        filter=upsampling_filter,
        mode="REFLECT",
        strides=[1, 1, 1, 1],
        padding="VALID",
    )
    features = ops.XlaConv(
        lhs=large,
        rhs=dilated_filter,
        window_strides=[1, 1],
        padding=[[2, 2], [2, 2]],
        lhs_dilation=[1, 1],
        rhs_dilation=[2, 2],
        feature_group_count=1,
        dimension_numbers=opkiln.ConvDimensionNumbers("NHWC", "HWIO", "NHWC"),
        precision_config=b"",
    )
    gradient = ops.Conv2DBackpropFilter(
        input=large, filter_sizes=[3, 3, 16, 16], out_backprop=features, strides=[1, 1, 1, 1], padding="SAME"
    )
    tiles = ops.XlaSplitND(input=features, N=2, num_splits=[1, 2, 1, 1])
    quantized = ops.QuantizedConv2DWithBiasSignedSumAndReluAndRequantize(
        input=quantized,
        filter=int8_filter,
        bias=bias,
        min_input=0.0,
        max_input=6.0,
        min_filter=-0.5,
        max_filter=0.5,
        min_freezed_output=0.0,
        max_freezed_output=60.0,
        summand=shortcut,
        min_summand=-8.0,
        max_summand=8.0,
        strides=[1, 1, 1, 1],
        padding="SAME",
    )
    return gradient, *tiles, quantized.output


inputs = (
    rng.standard_normal((2, 32, 32, 3), np.float32),
    rng.integers(0, 256, (2, 32, 32, 16), np.uint8),
    rng.integers(-128, 128, (2, 32, 32, 16), np.int8),
)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "five_ops.vmfb")
    start = time.perf_counter()
    opkiln.compile(lambda *xs: model(opkiln.raw_ops, *xs), *inputs).save(path)
    print(f"Compiled {path.name}, {path.stat().st_size // 1024} KiB, in {time.perf_counter() - start:.1f} s")
    results = opkiln.load(path)(*inputs)

names = ("filter gradient", "upper tile", "lower tile", "int8 layer")
for name, result, expected in zip(names, results, model(opkiln.reference, *inputs), strict=True):
    error = abs(result.astype(np.float64) - expected).max()
    print(f"{name:16}{opkiln.TensorSpec.of(result)!s:24} largest difference from NumPy: {error:.2g}")
    assert error <= (1 if result.dtype == np.uint8 else 1e-5 * abs(expected).max())
