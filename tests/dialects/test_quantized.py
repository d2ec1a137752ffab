"""What the conformance cases of the quantized ops do not show: where they run, their corners, and their refusals."""

import numpy as np
import pytest
from helpers import ONES, GraphWriter, assert_close, check, codes, normal, passes

import opkiln
from opkiln import TensorSpec, raw_ops
from opkiln.conformance import cases
from opkiln.conformance.reference.onednn import ONEDNN_FORMS
from opkiln.dialects.stablehlo import program
from opkiln.dialects.tensorflow.ops import OPS

IMAGE, FILTER = codes(2, 9, 9, 16, dtype=np.uint8), codes(3, 3, 16, 32, dtype=np.uint8)
QUANTIZED = [op for op in OPS if "uantiz" in op or op.startswith("FakeQuant")]


def stock_layer(ops, x, low=-1.0, high=3.0):
    ranges = {"min_input": low, "max_input": high, "min_filter": -0.3, "max_filter": 0.5}
    return ops.QuantizedConv2D(input=x, filter=FILTER, strides=ONES, padding="SAME", **ranges)


def requantized(ops, sums):
    ranges = {"input_min": sums[1], "input_max": sums[2], "requested_output_min": -9, "requested_output_max": 20}
    return ops.Requantize(input=sums[0], out_type="quint8", **ranges)


def valid_case(op, accepts=lambda arguments: True):
    return next(case for case in cases.drawn(op, 40) if case.expected[0].size and accepts(case.arguments))


@pytest.mark.parametrize("op", [op for op in QUANTIZED if any(word in op for word in ("Conv", "MatMul", "Dot"))])
def test_products_reach_a_kernel_as_bytes(op):
    case = valid_case(op)
    lowered = opkiln.lower(lambda *xs: getattr(raw_ops, op)(**case.fed(xs)), *case.data.values())
    product = lowered.plan().layers[0]
    assert product.kernel and product.shapes.count("int8[") == 2, product


def test_a_known_zero_point_and_requantize_fuse_into_the_convolution():
    def layer(ops, x):
        # 128 is the zero point of these weights, which as signed bytes have none.
        ranges = {"min_input": -1, "max_input": 3, "min_filter": -1.28, "max_filter": 1.27}
        return requantized(ops, ops.QuantizedConv2D(input=x, filter=FILTER, strides=ONES, padding="SAME", **ranges))[0]

    assert not [name for name in passes(layer, IMAGE) if name.startswith("stablehlo.")]
    check(layer, IMAGE, op="Requantize")


@pytest.mark.parametrize("op", [op for op in QUANTIZED if "Hybrid" not in op and "Range" not in op.split("Quant")[-1]])
def test_known_ranges_leave_no_float64(op):
    case = valid_case(op, lambda arguments: np.asarray(arguments.get("input", 0)).dtype != np.float64)
    data = OPS[op].operand_names[0]
    specs = program.flatten(case.arguments[data])
    call = getattr(raw_ops, op)
    lowered = opkiln.lower(lambda *xs: call(**case.arguments | {data: xs if len(xs) > 1 else xs[0]}), *specs)
    assert "f64" not in lowered.stablehlo


def test_zero_points_on_a_half_and_outside_the_codes():
    """These are TensorFlow's. Which way 127.5 goes depends on the last bit of a float64."""
    one = np.array([[255]], np.uint8)

    def zero_point(low, high):
        return 255 - raw_ops.QuantizedMatMul(a=one, b=one, min_a=low, max_a=high, min_b=0, max_b=1).out.item() // 255

    assert [zero_point(*bounds) for bounds in [(-1, 1), (-0.3, 0.3), (1, 3), (-3, -1)]] == [128, 127, -128, 383]


def test_an_open_batch_with_ranges_at_run_time():
    def layers(ops, x, low, high):
        sums = stock_layer(ops, x, low, high)
        flat = ops.QuantizedReshape(tensor=x, shape=[-1, 9 * 9 * 16], input_min=low, input_max=high)[0]
        weights = codes(9 * 9 * 16, 5, dtype=np.uint8)
        return sums[0], ops.QuantizedMatMul(a=flat, b=weights, min_a=low, max_a=high, min_b=-1, max_b=2)[0]

    bounds = np.float32(-1), np.float32(3)
    check(layers, IMAGE, *bounds, op="QuantizedConv2D", specs=[TensorSpec((None, 9, 9, 16), "quint8"), *bounds])


def test_a_bias_far_beyond_qint32_saturates():
    """As in a trained channel whose weights have all but died."""
    sizes = np.float32([1e-12, 1e-12, 0, 0])
    sums = raw_ops.QuantizedConv2DWithBias(
        input=np.full((1, 1, 1, 8), 255, np.uint8),
        filter=np.int8([[[[127, -127, 0, 0]] * 8]]),
        min_input=0,
        max_input=1,
        min_filter=-sizes,
        max_filter=sizes,
        bias=[1, -1, 0, -1],
        strides=ONES,
        padding="VALID",
    ).output
    assert sums.ravel().tolist() == [2**31 - 1, -(2**31), 0, -(2**31)]


@pytest.mark.parametrize("filter_type", ["DT_QINT8", "DT_QUINT8"])
def test_a_signed_filter_in_the_graph_gives_onednns_forms(tmp_path, filter_type):
    graph, window = GraphWriter(), {"ksize": [1, 2, 2, 1], "strides": ONES, "padding": "VALID"}
    bounds = graph.constant("low", np.float32(-1.1)), graph.constant("high", np.float32(2.3))
    attrs = {"strides": {"list": {"i": ONES}}, "padding": {"s": b"VALID"}}
    graph.placeholder("x", [1, 6, 6, 16])
    graph.node("q", "QuantizeV2", "x", *bounds, T={"type": "DT_QUINT8"}, mode={"s": b"MIN_FIRST"})
    graph.node("pool", "QuantizedAvgPool", "q", "q:1", "q:2", ksize={"list": {"i": window["ksize"]}}, **attrs)
    weights = graph.constant("w", FILTER, filter_type)
    graph.node("conv", "QuantizedConv2D", "q", weights, *bounds, *bounds, Tfilter={"type": filter_type}, **attrs)
    x = normal(1, 6, 6, 16)
    got = opkiln.compile(opkiln.import_graph(graph.save(tmp_path / "graph.pb"), outputs=["pool"]))(x)

    def pooled(forms):
        q, low, high = forms["QuantizeV2"](input=x, min_range=-1.1, max_range=2.3, T="quint8", mode="MIN_FIRST")
        return forms["QuantizedAvgPool"](input=q, min_input=low, max_input=high, **window).output

    onednn, stock = pooled(ONEDNN_FORMS), pooled(vars(opkiln.reference))
    assert (onednn != stock).mean() > 0.2
    assert_close(got, onednn if filter_type == "DT_QINT8" else stock, "QuantizeV2")


UNSIGNED_FILTER = {"input": IMAGE, "filter": FILTER, "strides": ONES, "dilations": ONES}
SUMS = codes(2, 3, dtype=np.int32)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("QuantizedConv2D", UNSIGNED_FILTER | {"strides": [1, 1, 2, 1]}, "strides must be equal"),
        ("QuantizedConv2D", UNSIGNED_FILTER | {"dilations": [1, 2, 2, 1]}, "dilations must be 1"),
        ("QuantizedConv2D", UNSIGNED_FILTER | {"filter": FILTER[:, :, :8]}, "same input channels"),
        ("QuantizedConv2D", {"min_filter": [0.0, 1.0]}, "min_filter must be a scalar"),
        ("QuantizedConv2D", {"out_type": "quint8"}, "out_type must be qint32"),
        ("QuantizedConv2DAndRelu", {"input": IMAGE.view(np.int8)}, "must have dtype uint8"),
        ("QuantizedConv2DWithBias", {"bias": np.zeros(999, np.float32)}, "bias must have a value for each"),
        ("QuantizedDepthwiseConv2D", {"input": IMAGE, "filter": codes(1, 1, 8, 2)}, "16 channels, but .* 8"),
        ("QuantizedMatMul", {"min_a": 1, "max_a": 1}, "min_a must be below max_a"),
        ("QuantizedAdd", {"x": IMAGE, "y": FILTER}, "do not broadcast"),
        ("QuantizedBiasAdd", {"input": IMAGE, "bias": IMAGE[0, 0, 0, :3]}, "a value for each channel"),
        ("QuantizedRelu", {"features": SUMS, "out_type": "quint8"}, "must be qint32"),
        ("QuantizedConcat", {"concat_dim": -1}, "concat_dim must be an axis"),
        ("QuantizedConcat", {"input_mins": [0.0] * 9}, "equally long"),
        ("Requantize", {"requested_output_min": 0.5}, "must not be positive, got 0.5"),
        ("Requantize", {"requested_output_min": -1, "requested_output_max": -2}, "must not be reversed"),
        ("RequantizePerChannel", {"input": SUMS}, "must have rank 4"),
        ("RequantizationRangePerChannel", {"input_min": 0, "input_max": 1}, "a value for each of"),
        ("FakeQuantWithMinMaxArgs", {"num_bits": 17}, "from 2 to 16"),
        ("FakeQuantWithMinMaxArgs", {"min": 1.0, "max": 1.0}, "min must be below max"),
        ("FakeQuantWithMinMaxVarsPerChannel", {"min": 0, "max": 1}, "a value for each place"),
        ("QuantizeAndDequantizeV2", {"num_bits": 62, "signed_input": True}, "from 1 to 61"),
        ("QuantizeAndDequantizeV2", {"input_min": 2, "input_max": 1, "axis": -1, "range_given": True}, "not exceed"),
        ("UniformQuantize", {"scales": 0, "zero_points": 0, "quantization_axis": -1}, "must be positive"),
        ("UniformQuantize", {"Tout": "qint8", "quantization_max_val": 128}, "fit int8"),
        ("UniformDequantize", {"quantization_axis": 7}, "must be -1 or an axis"),
        ("UniformQuantizedDot", {"rhs_quantization_axis": 0}, "that of the output channels, 1"),
        ("UniformQuantizedDot", {"lhs_quantization_axis": 0}, "lhs_quantization_axis must be -1"),
        ("UniformQuantizedConvolution", {"padding": "EXPLICIT", "explicit_padding": [1]}, "explicit_padding must be"),
        ("UniformQuantizedConvolutionHybrid", {"dimension_numbers": b"\xff"}, "is not a serialized"),
    ],
)
def test_refusals(op, changes, message):
    arguments = next(cases.drawn(op, 1)).arguments | changes
    with pytest.raises(opkiln.Error, match=f"{op}.*{message}"):
        opkiln.lower(lambda: getattr(raw_ops, op)(**arguments))


def test_an_open_batch_through_pools_ranges_and_hybrids():
    weights = {
        "rhs_scales": 0.1,
        "rhs_zero_points": 3,
        "rhs_quantization_min_val": -128,
        "rhs_quantization_max_val": 127,
    }

    def layers(ops, q, x):
        window = {"ksize": [1, 3, 3, 1], "strides": ONES, "padding": "SAME"}
        sums, low, high = stock_layer(ops, ops.QuantizedAvgPool(input=q, min_input=-1, max_input=3, **window).output)
        shrunk = ops.QuantizeDownAndShrinkRange(input=sums, input_min=low, input_max=high, out_type="quint8")
        hybrid = {"lhs": x, "rhs": codes(3, 2, 2, 2), "Tout": "float32", "padding": "SAME"}
        return shrunk.output, ops.UniformQuantizedConvolutionHybrid(**hybrid, **weights)

    specs = [TensorSpec((None, 9, 9, 16), "quint8"), TensorSpec((None, 2, 5, 5))]
    check(layers, IMAGE, normal(2, 2, 5, 5), op="Requantize", specs=specs)
