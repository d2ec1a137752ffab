"""`lower(..., quantized_types=True)`."""

import numpy as np
import pytest
from helpers import ONES, SHARED, assert_close, codes, iree_run_module, needs_shared, normal

import opkiln
from opkiln import raw_ops
from opkiln.compiler import find_target
from opkiln.conformance import cases
from opkiln.dialects.stablehlo.program import flatten
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.lowering import iree

SIGNED_SUM = "QuantizedConv2DWithBiasSignedSumAndReluAndRequantize"
PRODUCTS = [op for op in OPS if "Quantized" in op and any(word in op for word in ("Conv", "MatMul", "Dot"))]
TYPED = [
    *(op for op in PRODUCTS if "Hybrid" not in op),
    *(op for op in OPS if op.startswith(("FakeQuant", "QuantizeAndDequantize", "Requantize"))),
    *("QuantizeV2", "Dequantize", "UniformQuantize", "UniformDequantize", "UniformRequantize"),
]


def lower(suite, quantized_types=True):
    """With the first operand of each case at run time, and all others known."""
    names = [OPS[case.op].operand_names[0] for case in suite]

    def calls(*xs):
        return [getattr(raw_ops, c.op)(**c.arguments | {name: x}) for c, name, x in zip(suite, names, xs, strict=True)]

    data = [case.arguments[name] for case, name in zip(suite, names, strict=True)]
    return opkiln.lower(calls, *data, quantized_types=quantized_types), data


def on_stock_iree(lowered, arrays, folder):
    """The text as any other consumer gets it, with none of opkiln's rewrites."""
    path = folder / "typed.vmfb"
    path.write_bytes(iree.compile_bytecode(lowered.stablehlo.encode(), find_target("cpu", None).flags))
    return iree_run_module(path, arrays, len(lowered.outputs), folder)


@pytest.mark.parametrize("op", TYPED)
def test_verifies_and_uses_the_types(op):
    # Printing the text parses the bytecode, which verifies it.
    suite = [case for case in cases.drawn(op, 24 if "AndDequantizeV" in op else 4) if case.expected[0].size]
    text = lower(suite)[0].stablehlo
    assert "!quant.uniform<i" in text and "!quant.uniform<u" not in text
    assert "quant." not in lower(suite[:1], quantized_types=False)[0].stablehlo


def is_within_iree(case):
    """IREE refuses a scale for each slice but along the last axis, and cannot write bfloat16."""
    given = case.arguments
    axis, x = given.get("axis", given.get("quantization_axis", -1)), given[OPS[case.op].operand_names[0]]
    is_unstrided = set(given.get("strides", ONES)) == {1}
    return axis in (-1, x.ndim - 1) and is_unstrided and case.expected[0].dtype.name != "bfloat16" and x.size


def test_stock_iree_gives_tensorflows_values(tmp_path):
    counts = {"QuantizeV2": 10, "Dequantize": 6, "Requantize": 4, SIGNED_SUM: 3, "UniformQuantize": 3}
    ops = ["QuantizedConv2DWithBiasAndRelu", "QuantizedMatMul", "QuantizedMatMulWithBiasAndRequantize"]
    ops += ["QuantizedDepthwiseConv2DWithBias", "QuantizedConv2D"]
    ops += ["RequantizePerChannel", "UniformDequantize", "UniformRequantize", "UniformQuantizedDot"]
    ops += ["FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel", "QuantizeAndDequantizeV3"]
    suite = []
    for op, count in (dict.fromkeys(ops, 2) | counts).items():
        fitting = [case for case in cases.recorded(op) if case.expected and is_within_iree(case)]
        assert fitting, op
        suite += fitting[:count]
    results = iter(on_stock_iree(*lower(suite), tmp_path))
    for case in suite:
        assert_close([next(results) for _ in case.expected], case.expected, case.op)


def test_long_sums_with_both_zero_points_stay_exact(tmp_path):
    def layer(ops, x):
        ranges = {"min_input": -0.1, "max_input": 3, "min_filter": -0.01, "max_filter": 0.5}
        weights = codes(3, 3, 256, 4, dtype=np.uint8)
        return ops.QuantizedConv2D(input=x, filter=weights, strides=ONES, padding="SAME", **ranges).output

    x = codes(1, 4, 4, 256, dtype=np.uint8)
    lowered, expected = opkiln.lower(lambda x: layer(raw_ops, x), x, quantized_types=True), layer(opkiln.reference, x)
    assert "!quant.uniform" in lowered.stablehlo and expected.max() > 2**24
    np.testing.assert_array_equal(on_stock_iree(lowered, [x], tmp_path)[0], expected)


def network(ops, x):
    scaled = {"T": "quint8", "mode": "SCALED", "round_mode": "HALF_TO_EVEN"}
    q, low, high = ops.QuantizeV2(input=x, min_range=0, max_range=255 / 64, **scaled)
    for taps in (3, 1):
        sizes = np.linspace(0.05, 0.2, 8, dtype=np.float32)
        q, low, high = ops.QuantizedConv2DWithBiasAndReluAndRequantize(
            input=q,
            filter=codes(taps, taps, 8, 8),
            bias=normal(8),
            strides=ONES,
            padding="SAME",
            min_input=low,
            max_input=high,
            min_filter=-sizes,
            max_filter=sizes,
            min_freezed_output=0,
            max_freezed_output=3,
        )
    return q, ops.Dequantize(input=q, min_range=low, max_range=high, mode="SCALED")


def test_layers_pass_quantized_tensors_to_each_other(tmp_path):
    x = normal(2, 6, 6, 8)
    lowered = opkiln.lower(lambda x: network(raw_ops, x)[1], x, quantized_types=True)
    text = lowered.stablehlo
    assert "bitcast_convert" not in text
    assert (text.count("uniform_quantize"), text.count("uniform_dequantize")) == (3, 3)
    expected = network(opkiln.reference, x)[0]
    for real in (*on_stock_iree(lowered, [x], tmp_path), lowered.compile()(x)):
        assert_close(np.rint(real * 85).astype(np.uint8), expected, SIGNED_SUM)


def test_open_sizes():
    x, spec = normal(2, 5, 7, 8), opkiln.TensorSpec((None, None, None, 8))
    lowered = opkiln.lower(lambda x: network(raw_ops, x)[1], spec, quantized_types=True)
    assert "tensor<?x?x?x8x!quant" in lowered.stablehlo
    real = lowered.compile()(x)
    assert_close(np.rint(real * 85).astype(np.uint8), network(opkiln.reference, x)[0], SIGNED_SUM)


def test_ranges_at_run_time_keep_their_arithmetic():
    def quantize(x, high):
        return flatten(raw_ops.QuantizeV2(input=x, min_range=0, max_range=high, T="qint8", mode="SCALED"))

    assert "quant." not in opkiln.lower(quantize, normal(4), np.float32(1), quantized_types=True).stablehlo


@needs_shared
def test_resnet50():
    graph = opkiln.import_graph(SHARED / "models/resnet50_int8.pb", {"input": (1, 224, 224, 3)}, ["logits"])
    lines = opkiln.lower(graph, quantized_types=True).stablehlo.splitlines()
    products = [line for line in lines if "stablehlo.convolution" in line[:60] or "stablehlo.dot_general" in line[:60]]
    assert len(products) == 54
    assert all(line.count("!quant.uniform") == 3 for line in products)
