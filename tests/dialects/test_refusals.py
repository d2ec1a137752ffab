"""Bad input gets an opkiln.Error that names the op, the rule and the numbers, and IREE never sees it."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import ONES, normal, xla_conv
from hypothesis import given, settings
from hypothesis import strategies as st

import opkiln
from opkiln import raw_ops
from opkiln.conformance import cases
from opkiln.errors import BackendError

X, W = normal(1, 5, 5, 4), normal(3, 3, 4, 2)


def conv2d(**changes):
    return raw_ops.Conv2D(**{"input": X, "filter": W, "strides": ONES, "padding": "VALID"} | changes)


REFUSALS = [
    (lambda: xla_conv(raw_ops, X, W[:, :, :3]), ValueError, "XlaConv: lhs has 4 features, but rhs takes 3"),
    (
        lambda: xla_conv(raw_ops, X, W, window_strides=[0, 1]),
        ValueError,
        "window_strides must be at least 1, got [0, 1]",
    ),
    (lambda: xla_conv(raw_ops, X, W, rhs_dilation=[1]), ValueError, "each of 2 spatial axes, got 1"),
    (lambda: xla_conv(raw_ops, X, W, padding=[1, 1]), ValueError, "padding: must have rank 2"),
    (lambda: xla_conv(raw_ops, X, W, window_strides=[1.5, 1]), TypeError, "window_strides: must hold integers"),
    (lambda: xla_conv(raw_ops, X, W, dimension_numbers=b"\xff"), ValueError, "not a serialized Convolution"),
    (lambda: xla_conv(raw_ops, X, W, precision_config=b"\x08\x07"), ValueError, "must be 0, 1 or 2, got [7]"),
    (lambda: xla_conv(raw_ops, X, W, padding=[[0, 10**9]] * 2), ValueError, "the limit is"),
    (lambda: xla_conv(raw_ops, X, W.astype("d")), TypeError, "rhs: must have the dtype of lhs, float32, got float64"),
    (lambda: xla_conv(raw_ops, X > 0, W > 0), TypeError, "got bool"),
    (lambda: conv2d(padding="same"), ValueError, "Conv2D: padding: must be one of SAME, VALID, EXPLICIT, got 'same'"),
    (lambda: conv2d(dilations=[1, 4, 1, 1]), ValueError, "the window spans 9, but the padded height is 5"),
    (lambda: conv2d(stride=ONES), TypeError, "no parameter 'stride' (did you mean 'strides'?)"),
    (lambda: conv2d(input=[[1], [1, 2]]), TypeError, "expected an array of numbers"),
    (lambda: conv2d(input="photo.png"), TypeError, "is not supported"),
    (lambda: raw_ops.Conv2D(input=X), TypeError, "needs a value for filter, strides, padding"),
    (lambda: raw_ops.Relu(X), TypeError, "only keyword arguments"),
    (lambda: raw_ops.Conv2d, AttributeError, "did you mean 'Conv2D'"),
    (lambda: raw_ops.AddV2(x=np.int8([1]), y=300), ValueError, "outside the range of int8"),
    (lambda: raw_ops.AddV2(x=X, y=W), ValueError, "[1, 5, 5, 4] and [3, 3, 4, 2] do not broadcast"),
    (lambda: raw_ops.Reshape(tensor=X, shape=[-1, 3]), ValueError, "reshape float32[1, 5, 5, 4] to [-1, 3]"),
    (lambda: raw_ops.TopKV2(input=X, k=[]), ValueError, "TopKV2: k: must have rank 0, got shape [0]"),
    (lambda: raw_ops.Sum(input=X, axis=[1, -3]), ValueError, "Sum: axis [1, -3] names an axis twice"),
    (lambda: raw_ops.Split(axis=0, value=np.ones(2000), num_split=2000), ValueError, "the limit is 1024"),
    (lambda: raw_ops.Range(start=0.0, limit=1e30, delta=1.0), ValueError, "the limit is"),
    (
        lambda: raw_ops.Range(start=0, limit=5, delta=-1),
        ValueError,
        "delta -1 does not lead from start to limit, got 0 and 5",
    ),
    (lambda: raw_ops.Einsum(inputs=[X], equation="ab->a"), ValueError, "'ab' does not fit input float32[1, 5, 5, 4]"),
    (lambda: opkiln.lower(lambda x: raw_ops.Gather(params=x, indices=[1]), X), ValueError, "below 1, got 1"),
    (lambda: opkiln.lower(lambda x: raw_ops.FloorDiv(x=x, y=0), np.int32([1])), ValueError, "integer division by zero"),
    (lambda: opkiln.lower(lambda x: raw_ops.Pow(x=x, y=-1), np.int32([1])), ValueError, "to a negative power"),
    (lambda: raw_ops.XlaSplitND(input=X, N=2, num_splits=[1, 2, 1, 1]), ValueError, "axis 1, of size 5 plus 0"),
    (
        lambda: opkiln.compile(lambda x, p: raw_ops.Pad(input=x, paddings=p), X, np.zeros((4, 2), "i")),
        ValueError,
        "known at compile time",
    ),
    (lambda: opkiln.compile(lambda x: np.sin(np.asarray(x)), X), TypeError, "has no value until"),
    (lambda: opkiln.compile(lambda x: None, X), ValueError, "must return at least one tensor"),
    (lambda: opkiln.compile(lambda x, y: x, X), TypeError, "cannot take the 1 inputs"),
    (lambda: opkiln.compile(lambda x: x, (1, 2)), TypeError, "pass TensorSpec((1, 2))"),
    (lambda: opkiln.compile(lambda x: x, X, target="tpu"), ValueError, "one of cpu, vulkan, cuda"),
    (lambda: opkiln.compile(lambda x: x, X, target="cuda", arch="sm_35"), ValueError, "sm_60 or later"),
    (lambda: opkiln.compile(lambda x: x, X, arch="x86_64-v3"), ValueError, "did you mean 'x86-64-v3'"),
    (lambda: opkiln.TensorSpec((-1, 2)), ValueError, "negative size"),
    (lambda: opkiln.TensorSpec((2,), "string"), TypeError, "'string' is not supported"),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusal(call, kind, message, compiles):
    with pytest.raises(opkiln.Error) as caught:
        call()
    assert isinstance(caught.value, kind) and message in str(caught.value)
    assert not compiles


def test_a_tensor_cannot_leave_its_trace():
    leaked = []
    opkiln.lower(lambda x: leaked.append(x) or x, X)
    with pytest.raises(opkiln.Error, match="outside the function"):
        opkiln.lower(lambda x: x + leaked[0], X)


NUMBERS = st.sampled_from([-(2**63), -1, 0, 1, 2, 3, 7, 2**31 - 1, 2**40, 2**63 - 1, 2**70])
JUNK = st.one_of(
    NUMBERS,
    st.lists(NUMBERS, max_size=8),
    st.lists(st.lists(NUMBERS, min_size=2, max_size=2), max_size=4),
    st.lists(st.integers(0, 3), max_size=5).map(lambda shape: np.ones(shape, np.float32)),
    st.sampled_from([None, "", "SAME", b"\x01", 0.5, True, {}]),
)


@settings(max_examples=600)
@given(st.sampled_from(sorted(cases.GENERATORS)), st.integers(0, 3), st.data())
def test_any_argument_is_lowered_or_refused(op, seed, data):
    (case,) = cases.drawn(op, 1, seed)
    name = data.draw(st.sampled_from(sorted(case.arguments)))
    old = case.arguments[name]
    new = data.draw(JUNK)
    if isinstance(old, list) and len(set(map(np.shape, old))) == 1 and data.draw(st.booleans()):
        new = np.array(old, object)
        new.flat[data.draw(st.integers(0, new.size - 1))] = data.draw(NUMBERS)
        new = new.tolist()
    case = replace(case, constants=case.constants | {name})

    def call(*xs):
        return getattr(raw_ops, op)(**case.fed(xs) | {name: new})

    try:
        assert opkiln.lower(call, *case.data.values()).outputs
    except opkiln.Error as error:
        assert not isinstance(error, BackendError) and op in str(error)
