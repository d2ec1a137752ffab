"""The ops between layers: that they fuse, and stay right wherever they do."""

import numpy as np
import pytest
from helpers import FLOAT_ARCHS, ONES, check, normal, passes

import opkiln
from opkiln.conformance.cases.draw import Draw


def conv(ops, x, *shape, **options):
    return ops.Conv2D(input=x, filter=normal(*shape) / 8, strides=ONES, padding="SAME", **options)


def swish(ops, x):
    return ops.Mul(x=x, y=ops.Sigmoid(x=x))


def squeeze_and_excite(ops, x):
    y = swish(ops, conv(ops, x, 1, 1, 24, 40))
    gate = ops.Sigmoid(x=conv(ops, ops.Mean(input=y, axis=[1, 2], keep_dims=True), 1, 1, 40, 40))
    return ops.Mul(x=y, y=gate)


def dense_block(ops, x):
    joined = ops.ConcatV2(values=[x, ops.Elu(features=conv(ops, x, 1, 1, 24, 9))], axis=3)
    return joined, ops.Relu(features=ops.AddV2(x=ops.Mul(x=joined, y=normal(33)), y=normal(33, seed=1)))


def channels_first(ops, x):
    for channels in (9, 20):
        y = conv(ops, x, 1, 1, channels, 20, data_format="NCHW")
        x = ops.Tanh(x=ops.BiasAdd(value=y, bias=normal(20), data_format="NCHW"))
    return x


def dense_on_sequences(ops, x):
    y = ops.MatMul(a=ops.Reshape(tensor=x, shape=[-1, 24]), b=normal(24, 20))
    return ops.LeakyRelu(features=ops.BiasAdd(value=ops.Reshape(tensor=y, shape=[2, 81, 20]), bias=normal(20)))


def cropped(ops, x):
    return ops.Relu(features=ops.Slice(input=conv(ops, x, 3, 3, 24, 8), begin=[0, 2, 0, 0], size=[2, 6, 5, 8]))


def gelu(ops, x):
    y = conv(ops, x, 1, 1, 24, 24)
    return ops.Mul(x=y, y=ops.AddV2(x=ops.Erf(x=ops.Mul(x=y, y=0.5**0.5)), y=1.0))


def cubed(ops, x):
    return ops.Tanh(x=ops.Pow(x=conv(ops, x, 1, 1, 24, 24), y=3.0))


def resized(ops, x):
    return ops.BiasAdd(value=ops.ResizeNearestNeighbor(images=x, size=[13, 7]), bias=normal(24))


def softmax(ops, x):
    return ops.Softmax(logits=x)


@pytest.mark.parametrize(
    ("block", "count"),
    [
        (squeeze_and_excite, 4),
        (dense_block, 2),
        (channels_first, 4),
        (dense_on_sequences, 1),
        (cropped, 1),
        (gelu, 2),
        (cubed, 1),
        (resized, 2),
        (softmax, 4),
    ],
)
def test_blocks_take_few_passes(block, count):
    check(block, normal(2, 9, 9, 24))
    assert passes(block, normal(2, 9, 9, 24)) == ["flow.dispatch"] * count


@pytest.mark.parametrize("arch", FLOAT_ARCHS)
def test_exponentials_are_accurate_at_every_magnitude(arch):
    sizes = np.geomspace(1e-30, 86, 20_000)
    x = np.concatenate([sizes, -sizes, [0, 1, -1, 3e38, 88.7, 88.8, 200, -200, np.inf, -np.inf, np.nan]]).astype(
        np.float32
    )
    names = ("Exp", "Expm1", "Tanh", "Sigmoid", "Log", "Log1p")
    results = opkiln.compile(lambda x: [getattr(opkiln.raw_ops, name)(x=x) for name in names], x, arch=arch)(x)
    for name, got in zip(names, results, strict=True):
        expected = getattr(opkiln.reference, name)(x=x.astype(np.float64))
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(got, expected.astype(np.float32), rtol=1e-6, atol=3e-38, err_msg=name)


@pytest.mark.parametrize("arch", FLOAT_ARCHS)
def test_reductions_along_any_axes(arch):
    def reductions(ops, x):
        axes = ([0], [1], [3], [1, 2], [0, 2, 3], [0, 1, 2], [0, 1, 2, 3])
        return [op(input=x, axis=axis) for axis in axes for op in (ops.Sum, ops.Max)]

    check(reductions, normal(3, 25, 23, 37) + 1, arch=arch)


def random_network(ops, x, seed):
    """Ops that each take any earlier value, so that fusion meets branches, joins and values with several users.

    None of them needs to know the batch.
    """
    draw, values = Draw(np.random.default_rng(seed), large=False), [x]

    def weights(*shape):
        return draw.array(shape, x.dtype) if x.dtype.kind == "i" else draw.array(shape, x.dtype) / x.dtype.type(4)

    def alike(y, axes=4):
        return draw.one_of(*[other for other in values if other.shape[1:axes] == y.shape[1:axes]])

    def convolve(y):
        taps, step, first = draw.one_of(1, 3), draw.mostly(1, 1, 2), draw.chance(0.25)
        channels = y.shape[1 if first else 3]
        kernel = weights(taps, taps, channels, draw.one_of(channels, channels, 5, 20))
        strides, layout = ([1, 1, step, step], "NCHW") if first else ([1, step, step, 1], "NHWC")
        return ops.Conv2D(input=y, filter=kernel, strides=strides, padding="SAME", data_format=layout)

    def split(y):
        parts = ops.XlaSplitND(input=y, N=2, num_splits=[1, 1, 2, 1], paddings=[0, 0, y.shape[2] % 2, 0])
        return draw.one_of(*parts)

    def below_the_largest(y):
        return ops.Sub(x=y, y=ops.Max(input=y, axis=draw.one_of([1], [3], [1, 2], [2, 3], [1, 3]), keep_dims=True))

    def select(y):
        # On the input, since rounding could tip a comparison of computed values.
        return ops.SelectV2(condition=ops.Greater(x=x, y=0), t=y, e=alike(y)) if y.shape == x.shape else y

    steps = [
        convolve,
        convolve,
        convolve,
        split,
        below_the_largest,
        select,
        lambda y: ops.Relu(features=y),
        lambda y: ops.LeakyRelu(features=y) if x.dtype.kind == "f" else ops.Neg(x=y),
        lambda y: swish(ops, y) if x.dtype.kind == "f" else ops.Abs(x=y),
        lambda y: ops.BiasAdd(value=y, bias=weights(y.shape[3])),
        lambda y: ops.AddV2(x=y, y=alike(y)),
        lambda y: ops.AddV2(x=weights(*[draw.one_of(1, size) for size in y.shape[1:]]), y=y),
        lambda y: ops.AddV2(x=y, y=draw.between(-1, 2)),
        lambda y: ops.ConcatV2(values=[y, alike(y, 3), alike(y, 3)], axis=3),
        lambda y: ops.ConcatV2(values=[alike(y), y], axis=draw.between(1, 2)),
        lambda y: ops.Transpose(x=y, perm=[0, *draw.rng.permutation([1, 2, 3]).tolist()]),
        lambda y: ops.Reshape(tensor=y, shape=[-1, y.shape[2], y.shape[1], y.shape[3]]),
        lambda y: ops.ReverseV2(tensor=y, axis=[draw.between(1, 3)]),
        lambda y: ops.Tile(input=y, multiples=[1, 1, 2, 1]),
        lambda y: ops.Pad(
            input=y, paddings=[[0, 0], draw.several(2, 0, 2), draw.several(2, 0, 2), [0, draw.mostly(0, 0, 2)]]
        ),
        lambda y: ops.MaxPool(input=y, ksize=[1, 2, 3, 1], strides=ONES, padding="SAME"),
    ]
    if x.dtype.kind == "f":
        steps.append(lambda y: ops.MirrorPad(input=y, paddings=[[0, 0], [1, 0], [0, 1], [0, 0]], mode="SYMMETRIC"))
    for _ in range(16):
        values.append(draw.one_of(*steps)(draw.one_of(values[-1], values[-1], draw.one_of(*values))))
    return [value for value in values[:-1] if draw.chance(0.25)] + values[-1:]


@pytest.mark.parametrize("seed", range(20))
def test_random_networks(seed):
    x = (normal(2, 7, 9, 20) * 4).astype([np.float32, np.float32, np.float64, np.int32][seed % 4])
    batch = None if seed % 3 == 0 else 2
    check(lambda ops, x: random_network(ops, x, seed), x, specs=[opkiln.TensorSpec((batch, 7, 9, 20), x.dtype)])
