"""Shapes that hold open sizes: what is computed from them folds, and still fixes other shapes."""

import numpy as np
import pytest
from helpers import assert_close, check, normal

import opkiln
from opkiln import raw_ops
from opkiln.dialects.stablehlo.program import flatten

SHAPE = (4, 6, 8)
SPEC = opkiln.TensorSpec((None, *SHAPE))
W = normal(8, 5)


def part(ops, x, begin, end, **masks):
    return ops.StridedSlice(input=ops.Shape(input=x), begin=[begin], end=[end], strides=[1], **masks)


def batch(ops, x):
    return part(ops, x, 0, 1, shrink_axis_mask=1)


def batch_and(ops, x, *sizes):
    return ops.Pack(values=[batch(ops, x), *sizes])


def dense_on_rows(ops, x):
    """As `tf.tensordot` spells it."""
    outer = ops.GatherV2(params=ops.Shape(input=x), indices=[0, 1, 2], axis=0)
    rows = ops.Reshape(tensor=x, shape=ops.Pack(values=[ops.Prod(input=outer, axis=[0]), 8]))
    y = ops.Softmax(logits=ops.Tanh(x=ops.BiasAdd(value=ops.MatMul(a=rows, b=W), bias=W[0])))
    return ops.Reshape(tensor=y, shape=ops.ConcatV2(values=[outer, [5]], axis=0))


def rows_and_back(ops, x):
    rows = ops.Relu(features=ops.Reshape(tensor=x, shape=[-1, 8]))
    images = ops.FloorDiv(x=batch(ops, rows), y=24)
    return ops.Reshape(tensor=ops.Mul(x=rows, y=rows), shape=ops.Pack(values=[images, -1, 2]))


def squeeze_and_excite(ops, x):
    pooled = ops.Mean(input=x, axis=[1, 2])
    return ops.Mul(x=x, y=ops.Sigmoid(x=ops.Reshape(tensor=pooled, shape=batch_and(ops, pooled, 1, 1, 8))))


def scaled_through_floats(ops, x):
    sizes = ops.Cast(x=ops.Mul(x=ops.Cast(x=ops.Shape(input=x), DstT="float32"), y=1.5), DstT="int32")
    return ops.Fill(dims=ops.Slice(input=sizes, begin=[1], size=[2]), value=ops.Max(input=x, axis=[0, 1, 2, 3]))


def mean_gradient(ops, x):
    shape = ops.Shape(input=x)
    kept = ops.DynamicStitch(indices=[[0, 1, 2, 3], [1, 2]], data=[shape, [1, 1]])
    repeated = ops.BroadcastTo(input=ops.Reshape(tensor=ops.Mean(input=x, axis=[1, 2]), shape=kept), shape=shape)
    return ops.RealDiv(x=repeated, y=ops.Cast(x=ops.Size(input=x), DstT="float32"))


def bias_gradient(ops, x):
    _, axes = ops.BroadcastGradientArgs(s0=ops.Shape(input=x), s1=[8])
    return ops.Sum(input=ops.Square(x=x), axis=axes)


def concat_gradient(ops, x):
    shapes = ops.ShapeN(input=[x, x])
    offsets = ops.ConcatOffset(concat_dim=3, shape=shapes)
    return ops.Slice(input=ops.ConcatV2(values=[x, ops.Neg(x=x)], axis=3), begin=offsets[1], size=shapes[1])


def flat(ops, x):
    return ops.Reshape(tensor=x, shape=[-1, 192])


def classes(ops, x):
    return ops.ArgMax(input=flat(ops, x), dimension=1)


def as_bytes(ops, x):
    return ops.Cast(x=ops.Mul(x=ops.Abs(x=x), y=20), DstT="uint8")


PROGRAMS = {
    function.__name__: function
    for function in (
        dense_on_rows,
        rows_and_back,
        squeeze_and_excite,
        scaled_through_floats,
        mean_gradient,
        bias_gradient,
        concat_gradient,
    )
} | {
    "shape": lambda ops, x: ops.Shape(input=x, out_type="int64"),
    "flatten": lambda ops, x: ops.Reshape(tensor=x, shape=batch_and(ops, x, -1)),
    "unpacked shape": lambda ops, x: ops.Reshape(
        tensor=x, shape=ops.Pack(values=ops.Unpack(value=ops.Shape(input=x), num=4)[::-1])
    ),
    "fill": lambda ops, x: ops.Fill(dims=batch_and(ops, x, 3), value=2.5),
    "tile": lambda ops, x: ops.Tile(input=W[:1], multiples=batch_and(ops, x, 2)),
    "range": lambda ops, x: ops.Range(start=0, limit=batch(ops, x), delta=1),
    "ones": lambda ops, x: ops.OnesLike(x=x),
    "mean of the batch": lambda ops, x: ops.Mean(input=x, axis=[0]),
    "strided": lambda ops, x: ops.StridedSlice(
        input=x, begin=[0, 3, 1], end=[0, 0, 2], strides=[1, -2, 1], begin_mask=1, end_mask=1, shrink_axis_mask=4
    ),
    "strided gradient": lambda ops, x: ops.StridedSliceGrad(
        shape=batch_and(ops, x, 9, 6, 8), begin=[0, 1], end=[0, 9], strides=[1, 2], dy=x, begin_mask=1, end_mask=1
    ),
    "split": lambda ops, x: ops.Split(axis=3, value=x, num_split=2),
    "pack": lambda ops, x: ops.Pack(values=[x, ops.Exp(x=x)], axis=2),
    "pad": lambda ops, x: ops.PadV2(input=x, paddings=[[0, 0], [1, 0], [0, 2], [0, 0]], constant_values=3),
    "time major": lambda ops, x: ops.Unpack(value=ops.Transpose(x=x, perm=[1, 0, 2, 3]), num=4),
    "gather": lambda ops, x: ops.GatherV2(params=x, indices=[[5, 0], [2, 2]], axis=2),
    "gather bytes": lambda ops, x: ops.GatherV2(params=as_bytes(ops, x), indices=[3, 0], axis=1),
    "move bytes": lambda ops, x: ops.Tile(
        input=ops.ReverseV2(tensor=as_bytes(ops, x), axis=[3]), multiples=[1, 2, 1, 1]
    ),
    "slice bytes": lambda ops, x: ops.Roll(input=as_bytes(ops, x), shift=1, axis=2),
    "embedding": lambda ops, x: ops.Gather(params=normal(192, 3), indices=classes(ops, x)),
    "own class": lambda ops, x: ops.GatherV2(params=flat(ops, x), indices=classes(ops, x), axis=1, batch_dims=1),
    "one hot": lambda ops, x: ops.OneHot(indices=classes(ops, x), depth=192, on_value=1.0, off_value=0.0),
    "loss": lambda ops, x: ops.SparseSoftmaxCrossEntropyWithLogits(features=flat(ops, x), labels=classes(ops, x)),
    "top": lambda ops, x: ops.TopKV2(input=flat(ops, x), k=20),
    "segments": lambda ops, x: ops.UnsortedSegmentSum(data=x, segment_ids=classes(ops, x), num_segments=192),
    "running sum": lambda ops, x: ops.Cumsum(x=x, axis=2),
    "attention": lambda ops, x: ops.BatchMatMulV2(x=x, y=x, adj_y=True),
    "einsum": lambda ops, x: ops.Einsum(inputs=[x, W], equation="abcd,de->acbe"),
    "weights first": lambda ops, x: ops.Einsum(inputs=[W, x], equation="de,abcd->eabc"),
    "einsum gradient": lambda ops, x: ops.Einsum(inputs=[x, x], equation="abcd,abce->de"),
    "weight gradient": lambda ops, x: ops.MatMul(a=flat(ops, x), b=flat(ops, x), transpose_a=True),
}


def assert_serves(programs, spec, shapes, kernels):
    module = opkiln.compile(lambda x: [function(raw_ops, x) for function in programs.values()], spec, kernels=kernels)
    for shape in shapes:
        x = normal(*shape)
        results = iter(module(x))
        for name, function in programs.items():
            expected = flatten(function(opkiln.reference, x))
            try:
                assert_close([next(results) for _ in expected], expected)
            except AssertionError as error:
                raise AssertionError(f"{name} at {shape}") from error


@pytest.mark.parametrize("kernels", [True, False])
def test_one_module_serves_any_batch(kernels):
    assert_serves(PROGRAMS, SPEC, [(1, *SHAPE), (5, *SHAPE)], kernels)


def size(ops, x, axis):
    return part(ops, x, axis, axis + 1, shrink_axis_mask=1)


def sliced(start, stop, step):
    """`x[:, start:stop:step]`, where a bound may be a function of the height."""

    def function(ops, x):
        begin, end = (ops.Pack(values=[0, n(size(ops, x, 1)) if callable(n) else n or 0]) for n in (start, stop))
        masks = {"begin_mask": 1 + 2 * (start is None), "end_mask": 1 + 2 * (stop is None)}
        y = ops.StridedSlice(input=x, begin=begin, end=end, strides=[1, step], **masks)
        return y, ops.StridedSliceGrad(shape=ops.Shape(input=x), begin=begin, end=end, strides=[1, step], dy=y, **masks)

    return function


def resized(op, times, plus=0, **flags):
    return lambda ops, x: getattr(ops, op)(images=x, size=part(ops, x, 1, 3) * times + plus, **flags)


def resize_gradients(ops, x):
    grads = resized("ResizeBilinear", 2, 1)(ops, x)
    return [
        ops.ResizeBilinearGrad(grads=grads, original_image=x, half_pixel_centers=True),
        ops.ResizeNearestNeighborGrad(grads=grads, size=part(ops, x, 1, 3)),
        ops.ResizeNearestNeighborGrad(grads=resized("ResizeBilinear", 2)(ops, x), size=part(ops, x, 1, 3)),
    ]


def pool_gradients(ops, x):
    window = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
    y, places = ops.MaxPoolWithArgmax(input=x, include_batch_in_index=True, **window)
    return [
        places,
        ops.MaxPoolGrad(orig_input=x, orig_output=y, grad=y, **window),
        ops.AvgPoolGrad(orig_input_shape=ops.Shape(input=x), grad=y, **window),
    ]


def causal_mask(ops, x):
    ones = ops.Fill(dims=ops.Pack(values=[size(ops, x, 1)] * 2), value=1.0)
    return ops.MatrixBandPart(input=ones, num_lower=-1, num_upper=0)


def mirrored(ops, x):
    edges = ops.Pack(values=[np.int32([0, 0]), ops.Pack(values=[1, size(ops, x, 1)]), *np.int32([[0, 1], [0, 0]])])
    y = ops.MirrorPad(input=x, paddings=edges, mode="SYMMETRIC")
    return y, ops.MirrorPadGrad(input=y, paddings=[[0, 0], [1, 0], [0, 1], [0, 0]], mode="SYMMETRIC")


ANY_SIZE = {
    "slices": {
        "backward": sliced(None, None, -2),
        "tail": sliced(-3, None, 1),
        "head": sliced(None, 5, 3),
        "down to": sliced(4, -7, -1),
        "open bounds": sliced(lambda n: n * -1, lambda n: n + 2, 2),
        "last": lambda ops, x: ops.StridedSlice(
            input=x, begin=[0, -1], end=[0, 0], strides=[1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2
        ),
    },
    "arrays": {
        "halves": lambda ops, x: ops.Split(axis=1, value=ops.Tile(input=x, multiples=[1, 2, 3, 1]), num_split=2),
        "two batches": lambda ops, x: ops.Split(axis=0, value=ops.ConcatV2(values=[x, -x], axis=0), num_split=2),
        "roll": lambda ops, x: ops.Roll(input=x, shift=[3, -1], axis=[1, 2]),
        "rows": lambda ops, x: ops.Reshape(tensor=x, shape=[-1, 8]),
        "count down": lambda ops, x: ops.Range(start=size(ops, x, 1), limit=0, delta=-2),
        "count floats": lambda ops, x: ops.Range(start=0, limit=ops.Cast(x=size(ops, x, 1), DstT="float32"), delta=0.5),
        "evenly": lambda ops, x: ops.LinSpace(start=-1.0, stop=1.0, num=size(ops, x, 2)),
        "causal mask": causal_mask,
        "mirrored": mirrored,
    },
    "reductions": {
        "mean": lambda ops, x: ops.Mean(input=x, axis=[1, 2]),
        "running sum": lambda ops, x: ops.Cumsum(x=x, axis=1, exclusive=True, reverse=True),
        "top": lambda ops, x: ops.TopKV2(input=ops.Sum(input=x, axis=[2, 3]), k=1),
        "sort": lambda ops, x: ops.TopKV2(input=ops.Sum(input=x, axis=[2, 3]), k=size(ops, x, 1)),
        "einsum": lambda ops, x: ops.Einsum(inputs=[x, x], equation="abcd,aecd->abe"),
        "pool gradients": pool_gradients,
    },
    "resizes": {
        "repeat": resized("ResizeNearestNeighbor", 3),
        "nearly a repeat": resized("ResizeNearestNeighbor", 41),
        "nearest": resized("ResizeNearestNeighbor", 2, 1, align_corners=True),
        "bicubic": resized("ResizeBicubic", 2, 1, half_pixel_centers=True),
        "area": lambda ops, x: ops.ResizeArea(images=x, size=[3, 4]),
        "gradients": resize_gradients,
    },
}


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("family", ANY_SIZE)
def test_one_module_serves_any_picture(family, kernels):
    shapes = [(1, 1, 1, 8), (2, 9, 6, 8), (3, 4, 11, 8), (0, 3, 2, 8)]
    assert_serves(ANY_SIZE[family], opkiln.TensorSpec((None, None, None, 8)), shapes, kernels)


def quantized_sum(ops, x):
    """TensorFlow rounds in another way where an operand has one element."""
    values = ops.Cast(x=ops.Abs(x=ops.Sum(input=x, axis=1)) * 20, DstT="uint8")
    return ops.QuantizedAdd(x=values, y=np.uint8([7]), min_x=-1.3, max_x=2.7, min_y=0.1, max_y=5.0)


ALONG_THE_BATCH = {
    "quantized sum": quantized_sum,
    "largest": lambda ops, x: ops.Max(input=x, axis=0),
    "integer mean": lambda ops, x: ops.Mean(input=ops.Cast(x=x * 9, DstT="int32"), axis=0),
    "pad": lambda ops, x: ops.Pad(input=x, paddings=[[1, 2], [0, 0]]),
    "roll": lambda ops, x: ops.Roll(input=x, shift=2, axis=0),
    "backward": lambda ops, x: ops.StridedSlice(input=x, begin=[0], end=[0], strides=[-2], begin_mask=1, end_mask=1),
    "diagonal": lambda ops, x: ops.MatrixDiagPart(input=x),
}


def test_ops_along_a_batch_of_0_or_1():
    assert_serves(ALONG_THE_BATCH, opkiln.TensorSpec((None, 4)), [(0, 4), (1, 4), (5, 4)], kernels=True)


# Each takes a length of 6, and refuses one of 3 in these words.
RULES = {
    "Split: axis 1 of float32[2, 3] does not divide into 2": lambda x: raw_ops.Split(axis=1, value=x, num_split=2),
    "Slice: begin [0, 1] and size [-1, 4] do not fit axis 1 of float32[2, 3]": lambda x: raw_ops.Slice(
        input=x, begin=[0, 1], size=[-1, 4]
    ),
    "Reshape: cannot reshape float32[2, 3] to [-1, 4]": lambda x: raw_ops.Reshape(tensor=x, shape=[-1, 4]),
    "ResizeBilinear: cannot resize float32[1, 2, 3, 1] to [1, 16777217]": lambda x: raw_ops.Shape(
        input=raw_ops.ResizeBilinear(
            images=raw_ops.Reshape(tensor=x, shape=[1, 2, -1, 1]), size=[1, 2**24 + 4 - size(raw_ops, x, 1)]
        )
    ),
}


@pytest.mark.parametrize("message", RULES)
def test_a_call_checks_the_rules_of_ops(message):
    module = opkiln.compile(RULES[message], opkiln.TensorSpec((2, None)))
    module(normal(2, 6))
    with pytest.raises(opkiln.Error) as caught:
        module(normal(2, 3))
    assert message in str(caught.value)


def test_a_rank_cannot_depend_on_an_open_size():
    with pytest.raises(opkiln.Error, match="Squeeze: needs `axis`"):
        opkiln.lower(lambda x: raw_ops.Squeeze(input=x), SPEC)


def test_sizes_beside_the_batch_are_constants():
    text = opkiln.lower(lambda x: part(raw_ops, x, 1, 3) * 2, SPEC).stablehlo
    assert "dense<[8, 12]>" in text


def test_slices_with_two_open_sizes():
    def pick(ops, x):
        columns = ops.Transpose(x=x, perm=[1, 0])
        pairs = ops.ExpandDims(input=columns, axis=2) * ops.ExpandDims(input=columns, axis=1)
        return ops.GatherV2(params=pairs, indices=[2, 0, 1, 1], axis=0)

    check(pick, normal(3, 4), specs=[opkiln.TensorSpec((None, 4))])


@pytest.mark.parametrize(("op", "outputs"), [("Conv2D", 8), ("DepthwiseConv2dNative", 1)])
def test_a_convolution_with_no_output(op, outputs):
    def layer(x):
        return getattr(opkiln.raw_ops, op)(input=x, filter=normal(3, 3, 8, outputs), strides=[1] * 4, padding="VALID")

    assert opkiln.compile(layer, opkiln.TensorSpec((None, 2, 5, 8)))(normal(3, 2, 5, 8)).shape == (3, 0, 3, 8)


def test_the_limits_of_int64_beside_an_open_size():
    limits = np.iinfo(np.int64)

    def bounded(ops, x):
        shape = ops.Shape(input=x, out_type="int64")
        room = ops.Sub(x=shape, y=ops.ReverseV2(tensor=shape, axis=[0]))
        return ops.Minimum(x=room, y=np.int64(limits.max)), ops.Maximum(x=room, y=np.int64(limits.min))

    check(bounded, normal(5, 3), specs=[opkiln.TensorSpec((None, None))])


def test_two_scatters_into_the_same_open_zeros():
    def scatters(ops, x, y):
        shape, rows = ops.Shape(input=x), np.int32([[0], [2], [0]])
        updates = (ops.Slice(input=part, begin=[0, 0], size=[3, -1]) for part in (x, y))
        return [ops.ScatterNd(indices=rows, updates=part, shape=shape) for part in updates]

    check(scatters, normal(4, 6), normal(4, 6, seed=1), specs=[opkiln.TensorSpec((None, None))] * 2)
