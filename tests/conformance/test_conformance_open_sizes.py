"""Which sizes each op takes open. The cases find that by tracing, so only this table notices when an op takes fewer."""

import re
from dataclasses import replace

import numpy as np
import pytest

from opkiln.conformance import cases, runner
from opkiln.conformance.cases import open_sizes
from opkiln.conformance.outcomes import Backend
from opkiln.conformance.workers import Fault

# What stays fixed, and in which ops. `x:C` is the channels of `x`, `x:1` any one of its sizes, and `x` several.
FIXED = {
    "arr size:C": "Bincount",
    "b:1": (
        "QuantizedMatMulWithBias QuantizedMatMulWithBiasAndDequantize QuantizedMatMulWithBiasAndRelu "
        "QuantizedMatMulWithBiasAndReluAndRequantize QuantizedMatMulWithBiasAndRequantize"
    ),
    "boxes scores": "CombinedNonMaxSuppression",
    "counter:C": (
        "StatelessRandomNormalV2 StatelessRandomUniformFullIntV2 StatelessRandomUniformIntV2 StatelessRandomUniformV2 "
        "StatelessTruncatedNormalV2"
    ),
    "cs_prev:C h_prev:C x": "BlockLSTM BlockLSTMV2",
    "cs_prev:C h_prev:C x:C": "LSTMBlockCell",
    "filter input:1": "Conv",
    "filter input:C": (
        "Conv2D Conv3D DepthwiseConv2dNative Dilation2D QuantizedConv2D QuantizedConv2DAndRelu "
        "QuantizedConv2DAndReluAndRequantize QuantizedConv2DAndRequantize QuantizedConv2DPerChannel "
        "QuantizedConv2DWithBias QuantizedConv2DWithBiasAndRelu QuantizedConv2DWithBiasAndReluAndRequantize "
        "QuantizedConv2DWithBiasAndRequantize QuantizedConv2DWithBiasSignedSumAndReluAndRequantize "
        "QuantizedConv2DWithBiasSumAndRelu QuantizedConv2DWithBiasSumAndReluAndRequantize QuantizedDepthwiseConv2D "
        "QuantizedDepthwiseConv2DWithBias QuantizedDepthwiseConv2DWithBiasAndRelu "
        "QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize _FusedConv2D _FusedConv3D _FusedDepthwiseConv2dNative"
    ),
    "filter input:C paddings": "FusedPadConv2D FusedResizeAndPadConv2D",
    "filter input_sizes:C": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "grads:C": "ResizeBilinearGrad ResizeNearestNeighborGrad",
    "h_prev:C x:C": "GRUBlockCell",
    "images:C": "ExtractImagePatches ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor",
    "indices:C": (
        "GatherNd ScatterNd TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate"
    ),
    "input": "Cholesky FFT2D FFT3D IFFT2D IFFT3D LogMatrixDeterminant MatrixDeterminant MatrixInverse Squeeze",
    "input size:C": "DenseBincount",
    "input:1": "QuantizeAndDequantizeV4 QuantizeV2 UniformDequantize UniformQuantize UniformRequantize",
    "input:C": (
        "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter ExtractVolumePatches LRN "
        "MaxPoolV2 QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizedBiasAdd RequantizationRangePerChannel "
        "RequantizePerChannel FFT IFFT"
    ),
    "input_image:C": "LRNGrad",
    "inputs:C": "FakeQuantWithMinMaxVarsPerChannel",
    "lhs:1 rhs": "UniformQuantizedConvolution XlaConv XlaConvV2",
    "lhs:C rhs": "UniformQuantizedConvolutionHybrid",
    "lhs:C rhs:C": "UniformQuantizedAdd",
    "matrix rhs:1": "MatrixSolve MatrixTriangularSolve",
    "operand:1": "UniformQuantizedClipByValue",
    "paddings": "MirrorPadGrad",
    "rhs:C": "UniformQuantizedDot UniformQuantizedDotHybrid",
    "scores:C": "NonMaxSuppressionV4 NonMaxSuppressionV5",
    "seed:C": (
        "StatelessRandomGetKeyCounter StatelessRandomGetKeyCounterAlg StatelessRandomNormal StatelessRandomUniform "
        "StatelessRandomUniformFullInt StatelessRandomUniformInt StatelessTruncatedNormal"
    ),
    "spectrogram:C": "Mfcc",
    "t:C": "BatchNormWithGlobalNormalization",
    "value_range:C values": "HistogramFixedWidth",
    "x:C": (
        "FusedBatchNorm FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3 FusedBatchNormV2 FusedBatchNormV3 "
        "_FusedBatchNormEx"
    ),
}
EXPECTED = {op: fixed for fixed, ops in FIXED.items() for op in ops.split()}
# Quantization parameters have no size but a channel count, so the table leaves them out.
PER_CHANNEL = re.compile("min|max|scales|zero_points")


def channels(case, name):
    """The place of the channels in an operand, or in a shape operand."""
    rank = case.operands[name].ndim if name in case.operands else np.size(case.arguments[name])
    is_first = str(case.arguments.get("data_format")).startswith(("NC", "CHANNELS_FIRST"))
    return 1 if is_first else rank - 1


def what_stays_fixed(op):
    suffixes = {}
    for case, places in open_sizes.refusals(op, cases.GENERATORS[op], 2):
        for name in {place.name for place in places if not PER_CHANNEL.search(place.name)}:
            positions = [place.position for place in places if place.name == name]
            suffix = ":C" if positions == [channels(case, name)] else ":1" if len(positions) == 1 else ""
            suffixes.setdefault(name.partition("[")[0], []).append(suffix)
    return " ".join(name + min(found) for name, found in sorted(suffixes.items()))


@pytest.mark.parametrize("op", sorted(cases.GENERATORS))
def test_what_stays_fixed(op):
    assert what_stays_fixed(op) == EXPECTED.get(op, "")


def test_the_table_names_only_ops():
    assert EXPECTED.keys() <= cases.GENERATORS.keys()


def outcome(case):
    (found,) = runner.run([case], Backend())
    return found


def test_a_wrong_later_call_and_an_accepted_invalid_one_fail():
    (case,) = cases.opened("Relu", 1)
    larger = case.calls[1]
    assert larger.expected[0].size > case.expected[0].size
    assert outcome(case).passed
    assert (
        outcome(replace(case, later_calls=(replace(larger, expected=[larger.expected[0] + 1]),))).fault
        is Fault.MISMATCH
    )
    assert outcome(replace(case, later_calls=(replace(larger, expected=None),))).fault is Fault.ACCEPTED


def test_the_calls_have_every_batch_and_sizes_that_do_not_fit():
    suite = list(cases.opened("Conv2D", 3))
    assert {len(call.arguments["input"]) for call in suite[0].calls} == set(open_sizes.BATCHES)
    assert any(call.expected is None for case in suite for call in case.calls)
