"""What single conformance cases cannot show of convolutions, pools, resizes and normalizations."""

import re

import numpy as np
import pytest
from helpers import ONES, GraphWriter, assert_close, check, normal

import opkiln
from opkiln import TensorSpec, raw_ops, reference
from opkiln.conformance import cases, runner
from opkiln.conformance.outcomes import Backend

TWOS, NO_EDGES = [1, 2, 2, 1], [[0, 0], [0, 0]]
X, W, DEPTHWISE = normal(2, 8, 10, 4), normal(3, 3, 4, 6), normal(3, 3, 4, 2)
OPEN = TensorSpec((None, *X.shape[1:]))
STATISTICS = {"scale": normal(4), "offset": normal(4, seed=1), "mean": normal(4, seed=2), "variance": normal(4) ** 2}


def lowered(function, *specs):
    return opkiln.lower(lambda *xs: function(raw_ops, *xs), *specs)


def in_blocks(ops, x, layer, crops=((1, 0), (0, 2))):
    """A dilated layer, as TensorFlow spells it."""
    parts = ops.SpaceToBatchND(input=x, block_shape=[2, 3], paddings=[[2, 2], [3, 5]])
    return ops.BatchToSpaceND(input=layer(parts), block_shape=[2, 3], crops=crops)


def dilated_layers(ops, x):
    def depthwise(parts):
        return ops.DepthwiseConv2dNative(input=parts, filter=DEPTHWISE, strides=ONES, padding="SAME")

    return [
        in_blocks(ops, x, lambda parts: ops.Conv2D(input=parts, filter=W, strides=ONES, padding="VALID")),
        in_blocks(ops, x, depthwise),
    ]


def after_algebra(function, spec, folder):
    """The StableHLO ops that move data or convolve, once the rewrites for all targets are done."""
    lowered(function, spec).compile(dump_passes=folder)
    (dump,) = folder.glob("*algebra*")
    main = dump.read_text().partition("@main(")[2].partition("func.func")[0]
    return re.findall(r"stablehlo\.(convolution|composite|transpose|pad|slice|real_dynamic_slice)\b", main)


@pytest.mark.parametrize("spec", [X, OPEN], ids=["fixed", "open"])
def test_a_convolution_in_blocks_is_one_dilated_convolution(spec, tmp_path):
    assert after_algebra(dilated_layers, spec, tmp_path) == ["convolution"] * 2
    check(dilated_layers, X, specs=[spec])


def keras_conv1d(ops, x):
    """With a dilation of 4 and SAME padding, and the arithmetic of `required_space_to_batch_paddings`."""
    length = ops.Slice(input=ops.Shape(input=x), begin=[1], size=[1])
    extra = ops.FloorMod(x=ops.Sub(x=4, y=ops.FloorMod(x=ops.AddV2(x=length, y=8), y=4)), y=4)
    paddings, crops = (ops.Pack(values=[np.int32([n]), ops.AddV2(x=extra, y=n)], axis=1) for n in (4, 0))
    parts = ops.ExpandDims(input=ops.SpaceToBatchND(input=x, block_shape=[4], paddings=paddings), axis=-3)
    y = ops.Squeeze(input=ops.Conv2D(input=parts, filter=W[:1], strides=ONES, padding="VALID"), axis=[-3])
    return ops.BatchToSpaceND(input=y, block_shape=[4], crops=crops)


@pytest.mark.parametrize("shape", [(2, 10, 4), (None, None, 4)])
def test_a_dilated_conv1d_moves_no_data(shape, tmp_path):
    assert after_algebra(keras_conv1d, TensorSpec(shape), tmp_path) == ["convolution"]
    module = check(keras_conv1d, X[:, 0], specs=[TensorSpec(shape)])
    for x in (X[:1, 0, :1], X[:, 0, :8]) if None in shape else ():
        assert_close(module(x), keras_conv1d(reference, x))


def test_elementwise_ops_may_stand_among_the_blocks(tmp_path):
    def layer(ops, x):
        def activated(parts):
            y = ops.Conv2D(input=parts, filter=W, strides=ONES, padding="VALID")
            return ops.Relu6(features=ops.BiasAdd(value=y, bias=W[0, 0, 0]))

        return in_blocks(ops, x, activated)

    assert not {"composite", "transpose"} & set(after_algebra(layer, OPEN, tmp_path))
    check(layer, X, specs=[OPEN])


def test_a_graph_in_blocks_takes_an_open_batch(tmp_path):
    graph = GraphWriter()
    graph.placeholder("x", [-1, *X.shape[1:]])
    block, edges = (graph.constant(name, np.int32(v), "DT_INT32") for name, v in (("b", [2, 2]), ("e", NO_EDGES)))
    graph.node("parts", "SpaceToBatchND", "x", block, edges)
    graph.node(
        "conv", "Conv2D", "parts", graph.constant("w", W), strides={"list": {"i": ONES}}, padding={"s": b"VALID"}
    )
    graph.node("y", "BatchToSpaceND", "conv", block, edges)
    module = opkiln.compile(opkiln.import_graph(graph.save(tmp_path / "g.pb"), inputs={"x": OPEN.shape}))
    assert_close(module(X), reference.Conv2D(input=X, filter=W, strides=ONES, padding="VALID", dilations=TWOS))


def test_blocks_are_made_where_they_are_needed():
    def layers(ops, x):
        parts = ops.SpaceToBatchND(input=x, block_shape=[2, 2], paddings=NO_EDGES)
        y = ops.Conv2D(input=parts, filter=W, strides=ONES, padding="VALID")
        strided = ops.Conv2D(input=parts, filter=W, strides=TWOS, padding="SAME")
        return [
            y,
            ops.BatchToSpaceND(input=y, block_shape=[4, 1], crops=NO_EDGES),
            ops.BatchToSpaceND(input=strided, block_shape=[2, 2], crops=NO_EDGES),
            ops.Conv2D(input=parts, filter=W[:2, :2], strides=ONES, padding="SAME", data_format="NCHW"),
        ]

    check(layers, normal(2, 8, 10, 4))
    check(layers, normal(2, 8, 10, 4), specs=[OPEN])


def test_a_transposed_convolution_takes_its_batch_from_a_shape():
    def layer(ops, x):
        sizes = ops.Mul(x=ops.Shape(input=x), y=np.int32(TWOS))
        return ops.Conv2DBackpropInput(
            input_sizes=sizes, filter=W[..., :4], out_backprop=x, strides=TWOS, padding="SAME"
        )

    module = check(layer, X, specs=[OPEN])
    assert_close(module(X[:1]), layer(reference, X[:1]))


# Each op's operands that have the batch as their first axis.
BATCHED = {
    "input": "Conv3D DepthwiseConv2dNative AvgPool3D MaxPool3D MaxPoolV2 MaxPoolWithArgmax Dilation2D LRN "
    "SpaceToDepth DepthToSpace ExtractVolumePatches",
    "images": "ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea ExtractImagePatches",
    "value": "AvgPool",
    "x": "FusedBatchNormV3",
    "t": "BatchNormWithGlobalNormalization",
}


@pytest.mark.parametrize("operand", BATCHED)
def test_open_batch(operand):
    def some(op):
        small = list(cases.drawn(op, 24, seed=5))[::2]
        return [case for case in small if len(case.arguments[operand]) == 2][:2]

    ops = BATCHED[operand].split()
    suite = [case for op in ops for case in some(op)]
    assert {case.op for case in suite} == set(ops)
    data = [(name, x) for case in suite for name, x in case.data.items()]
    specs = [TensorSpec((None, *x.shape[1:]), x.dtype) if name == operand else x for name, x in data]

    def calls(*tensors):
        supply = iter(tensors)
        return [getattr(raw_ops, case.op)(**case.fed(supply)) for case in suite]

    outcomes = runner.judge(suite, opkiln.compile(calls, *specs).run([x for _, x in data]), Backend())
    assert not [str(outcome) for outcome in outcomes if not outcome.passed]


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_narrow_images_are_mirrored_and_resized_with_an_open_batch(dtype):
    def layers(ops, x):
        mirrored = ops.MirrorPad(input=x, paddings=[[0, 0], [2, 1], [0, 3], [1, 1]], mode="REFLECT")
        return mirrored, ops.ResizeBilinear(images=x, size=[5, 13], half_pixel_centers=True)

    check(layers, abs(50 * X).astype(dtype), specs=[TensorSpec(OPEN.shape, dtype)])


def test_layers_get_kernels():
    def layers(ops, x):
        up = {"input_sizes": [2, 16, 20, 4], "out_backprop": x, "strides": TWOS, "padding": "SAME"}
        return [
            ops.Conv2DBackpropInput(filter=W[..., :4], **up),
            ops.DepthwiseConv2dNativeBackpropInput(filter=DEPTHWISE[..., :1], **up),
            ops.DepthwiseConv2dNative(input=x, filter=DEPTHWISE, strides=TWOS, padding="SAME"),
            ops.AvgPool(value=x, ksize=[1, 3, 3, 1], strides=ONES, padding="SAME"),
            ops.LRN(input=x),
        ]

    placed = lowered(layers, X).plan().layers
    assert len(placed) == 5 and all(layer.kernel for layer in placed)


def test_inference_batch_norm_is_a_product_and_a_sum():
    text = lowered(lambda ops, x: ops.FusedBatchNormV3(x=x, **STATISTICS, is_training=False).y, X).stablehlo
    assert [text.count(f"stablehlo.{name} ") for name in ("multiply", "add", "subtract", "rsqrt")] == [1, 1, 0, 0]


def test_training_batch_norm_keeps_its_precision_far_from_zero():
    x = X + np.float32(4096)
    got, expected = (ops.FusedBatchNormV3(x=x, **STATISTICS) for ops in (raw_ops, reference))
    np.testing.assert_allclose(got.batch_variance, expected.batch_variance, rtol=1e-4)


@pytest.mark.parametrize("ops", [raw_ops, reference])
def test_the_first_maximum_gets_the_gradient_and_padding_none(ops):
    x, window = np.uint8([[0, 0, 0], [0, 7, 7], [0, 7, 0]])[None, :, :, None], {"ksize": TWOS, "strides": ONES}
    window |= {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 1, 0, 0, 0]}
    y, dy = reference.MaxPool(input=x, **window), np.arange(1, 10, dtype=np.uint8).reshape(x.shape)
    dx = ops.MaxPoolGrad(orig_input=x, orig_output=y, grad=dy, **window)
    assert dx[0, :, :, 0].tolist() == [[1 + 2 + 4, 3, 0], [7, 5 + 6 + 8 + 9, 0], [0, 0, 0]]


def test_a_window_costs_no_more_than_the_image():
    window = {"ksize": [1, 2**30, 2**30, 1], "strides": [1, 2**30, 2**30, 1], "padding": "SAME"}
    y, dy = X.max((1, 2), keepdims=True), normal(2, 1, 1, 4)

    def pools(x):
        return raw_ops.AvgPool(value=x, **window), raw_ops.MaxPoolGrad(orig_input=x, orig_output=y, grad=dy, **window)

    assert_close(opkiln.jit(pools)(X), [X.mean((1, 2), keepdims=True), (y == X) * dy])


def test_patches_that_tile_an_image_are_one_transpose():
    window = {"ksizes": [1, 16, 16, 1], "strides": [1, 16, 16, 1], "rates": ONES, "padding": "VALID"}
    text = lowered(lambda ops, x: ops.ExtractImagePatches(images=x, **window), TensorSpec((1, 224, 224, 3))).stablehlo
    assert text.count("stablehlo.transpose") == 1 and "slice" not in text


def test_dot_dimension_numbers_read_as_einsum():
    a, b = normal(3, 2, 4), normal(4, 5, 2)
    numbers = opkiln.DotDimensionNumbers("ibj", "jkb", batch="b")
    y = reference.XlaDot(lhs=a, rhs=b, dimension_numbers=numbers, precision_config=b"")
    assert_close(y, np.einsum("ibj,jkb->bik", a, b))


POOL = {"ksize": TWOS, "strides": TWOS, "padding": "VALID"}
BACK = {"filter": W, "out_backprop": normal(2, 8, 10, 6), "strides": ONES, "padding": "SAME"}
DOT = {"lhs": X, "rhs": W, "precision_config": b""}
XLA_PAD = {"input": X[0, 0], "padding_value": 0, "padding_low": [0, 0], "padding_high": [0, 0]}
REFUSALS = [
    ("Conv2DBackpropInput", BACK | {"input_sizes": [2, 8, 9, 4]}, "shape, [2, 8, 9, 6], got [2, 8, 10, 6]"),
    ("Conv2DBackpropInput", BACK | {"input_sizes": [8, 10, 4]}, "input_sizes must be 4 sizes"),
    ("Conv", {"input": X, "filter": W[:, :, :2], "strides": ONES, "padding": "SAME"}, "2 in each of 1 groups"),
    ("DepthwiseConv2dNative", {"input": X, "filter": W, "strides": [1, 2, 1, 1], "padding": "SAME"}, "got 2 and 1"),
    ("DepthwiseConv2dNative", {"input": X, "filter": W[:, :, :2], "strides": ONES, "padding": "SAME"}, "takes 2"),
    ("AvgPool", POOL | {"value": X, "ksize": [1, 2, 2, 2]}, "1 on the batch and channel axes"),
    ("MaxPool", POOL | {"input": X, "ksize": [1, 2, 2, 2]}, "a window across channels must be 1 on the other axes"),
    ("MaxPool", POOL | {"input": X, "ksize": [1, 1, 1, 3], "strides": [1, 1, 1, 3]}, "into windows of 3"),
    ("MaxPoolGrad", POOL | {"orig_input": X, "orig_output": X, "grad": X}, "shape, [2, 4, 5, 4], got [2, 8, 10, 4]"),
    ("ResizeBilinear", {"images": X, "size": [4, 4], "align_corners": True, "half_pixel_centers": True}, "exclude"),
    ("ResizeNearestNeighbor", {"images": X, "size": [0, 4]}, "at least 1, got [0, 4]"),
    ("ResizeArea", {"images": X[:1], "size": [2**24 + 1, 1]}, "the limit for a side is 16777216"),
    ("FusedBatchNormV3", STATISTICS | {"x": X, "mean": [], "is_training": False}, "each channel, [4], got [0]"),
    ("SpaceToBatchND", {"input": X, "block_shape": [2, 3], "paddings": NO_EDGES}, "size 10 when padded"),
    ("BatchToSpaceND", {"input": X, "block_shape": [2], "crops": [[9, 8]]}, "cannot crop [9, 8] from axis 1"),
    ("DepthToSpace", {"input": X, "block_size": 3}, "4 channels must be a multiple of block_size squared, 9"),
    ("XlaDot", DOT | {"dimension_numbers": opkiln.DotDimensionNumbers("abck", "defk")}, "must have the same sizes"),
    ("XlaDot", DOT | {"dimension_numbers": opkiln.DotDimensionNumbers("abcdk", "k")}, "different axes of lhs"),
    ("XlaConcatND", {"inputs": [X, X[:1]], "num_concats": [2, 1, 1, 1]}, "inputs[1] must have the shape of inputs[0]"),
    ("XlaConcatND", {"inputs": [X], "num_concats": ONES, "paddings": [3, 0, 0, 0]}, "cannot drop paddings"),
    ("XlaPad", XLA_PAD | {"padding_interior": [0, -1]}, "padding_interior must not be negative"),
    ("XlaPad", XLA_PAD | {"padding_interior": [0, 1], "padding_low": [0, -8]}, "more than the 7 elements of axis 1"),
    ("XlaDynamicSlice", {"input": X, "start_indices": ONES, "size_indices": [3, 1, 1, 1]}, "does not fit"),
    ("XlaDynamicUpdateSlice", {"input": X, "update": X, "indices": [0]}, "indices must have a value for each axis"),
]


@pytest.mark.parametrize(("op", "arguments", "message"), REFUSALS, ids=[f"{row[0]}: {row[2]}" for row in REFUSALS])
def test_refusal(op, arguments, message):
    with pytest.raises(opkiln.Error) as caught:
        getattr(raw_ops, op)(**arguments)
    assert op in str(caught.value) and message in str(caught.value)
