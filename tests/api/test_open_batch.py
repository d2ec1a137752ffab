"""Shapes that hold the open batch: what is computed from them folds, and still fixes other shapes."""

import pytest
from helpers import assert_close, normal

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
    spread = ops.BroadcastTo(input=ops.Reshape(tensor=ops.Mean(input=x, axis=[1, 2]), shape=kept), shape=shape)
    return ops.RealDiv(x=spread, y=ops.Cast(x=ops.Size(input=x), DstT="float32"))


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


def codes(ops, x):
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
    "gather bytes": lambda ops, x: ops.GatherV2(params=codes(ops, x), indices=[3, 0], axis=1),
    "move bytes": lambda ops, x: ops.Tile(input=ops.ReverseV2(tensor=codes(ops, x), axis=[3]), multiples=[1, 2, 1, 1]),
    "slice bytes": lambda ops, x: ops.Roll(input=codes(ops, x), shift=1, axis=2),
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


@pytest.mark.parametrize("kernels", [True, False])
def test_one_module_serves_any_batch(kernels):
    module = opkiln.compile(lambda x: [function(raw_ops, x) for function in PROGRAMS.values()], SPEC, kernels=kernels)
    for size in (1, 5):
        x = normal(size, *SHAPE)
        results = iter(module(x))
        for function in PROGRAMS.values():
            expected = flatten(function(opkiln.reference, x))
            assert_close([next(results) for _ in expected], expected)


def rows(x):
    return raw_ops.Reshape(tensor=x, shape=[-1, 8], name="rows")


IMPOSSIBLE = {
    "'rows' makes a leading size of 24 times": rows,
    "Sum: 'rows' makes": lambda x: raw_ops.Sum(input=rows(x), axis=0),
    "AddV2: 'rows' makes": lambda x: raw_ops.AddV2(x=rows(x), y=raw_ops.Mean(input=x, axis=[1, 2])),
    "Softmax: 'Reshape' makes": lambda x: raw_ops.Softmax(logits=raw_ops.Reshape(tensor=x, shape=[-1])),
    "Reshape: cannot reshape float32[?, 4, 6, 8] to [-1, 384]": lambda x: raw_ops.Reshape(tensor=x, shape=[-1, 384]),
    "Reshape: cannot reshape float32[?, 4, 6, 8] to [1, 192]": lambda x: raw_ops.Reshape(tensor=x, shape=[1, 192]),
    "Fill: dims: fixes shapes": lambda x: raw_ops.Fill(dims=raw_ops.Shape(input=x) + 1, value=0),
    "Tile: multiples: fixes shapes": lambda x: raw_ops.Tile(input=W[:1], multiples=batch_and(raw_ops, x, 1) * 2),
    "ConcatV2: needs a fixed size": lambda x: raw_ops.ConcatV2(values=[x, x], axis=0),
    "Squeeze: needs a fixed size": lambda x: raw_ops.Squeeze(input=x),
    "StridedSlice: needs a fixed size": lambda x: raw_ops.StridedSlice(input=x, begin=[0], end=[1], strides=[1]),
}


@pytest.mark.parametrize("message", IMPOSSIBLE)
def test_what_needs_a_fixed_batch_says_so(message):
    with pytest.raises(opkiln.Error, match="give the batch a size") as caught:
        opkiln.lower(IMPOSSIBLE[message], SPEC)
    assert message in str(caught.value)


def test_sizes_beside_the_batch_are_constants():
    text = opkiln.lower(lambda x: part(raw_ops, x, 1, 3) * 2, SPEC).stablehlo
    assert "dense<[8, 12]>" in text


def test_slices_with_two_open_sizes_are_refused():
    def pick(x):
        columns = raw_ops.Transpose(x=x, perm=[1, 0])
        pairs = raw_ops.ExpandDims(input=columns, axis=2) * raw_ops.ExpandDims(input=columns, axis=1)
        return raw_ops.GatherV2(params=pairs, indices=[2, 0, 1, 1], axis=0)

    with pytest.raises(opkiln.Error, match=r"GatherV2: .* only one open size.*float32\[4, \?, \?\]"):
        opkiln.compile(pick, opkiln.TensorSpec((None, 4)))


@pytest.mark.parametrize(("op", "outputs"), [("Conv2D", 8), ("DepthwiseConv2dNative", 1)])
def test_a_convolution_with_no_output(op, outputs):
    def layer(x):
        return getattr(opkiln.raw_ops, op)(input=x, filter=normal(3, 3, 8, outputs), strides=[1] * 4, padding="VALID")

    assert opkiln.compile(layer, opkiln.TensorSpec((None, 2, 5, 8)))(normal(3, 2, 5, 8)).shape == (3, 0, 3, 8)
