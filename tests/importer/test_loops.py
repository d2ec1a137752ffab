"""Loops and lists in graphs that TensorFlow writes, against what it computes."""

import numpy as np
import pytest
from gpu_helpers import first_device
from helpers import normal, python

import opkiln
from opkiln.dialects.stablehlo.program import flatten

tf = pytest.importorskip("tensorflow", reason="needs the `models` extra")
FORMS = ["While", "frames"]


def graph_of(function, folder, *specs, form="While"):
    """In TensorFlow 1's form, loops are frames and lists are TensorArrays."""
    if form == "frames":
        tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            xs = [tf.compat.v1.placeholder(spec.dtype, spec.shape, f"x{i}") for i, spec in enumerate(specs)]
            names = [tf.identity(y).name for y in flatten(function(*xs))]
    finally:
        tf.compat.v1.enable_control_flow_v2()
    (path := folder / f"{function.__name__}.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert (form == "frames") == any(op.type in ("Enter", "TensorArrayV3") for op in graph.get_operations())

    def expected(*arrays):
        return tf.compat.v1.Session(graph=graph).run(names, dict(zip(xs, arrays, strict=True)))

    return opkiln.import_graph(path, [x.name for x in xs], names), expected


def agrees(function, folder, *calls, specs=None, form="While", target="cpu"):
    graph, expected = graph_of(function, folder, *(specs or calls[0]), form=form)
    module = opkiln.compile(graph, target=target)
    for arrays in calls:
        before = [x.copy() for x in arrays]
        for got, wanted in zip(flatten(module(*arrays)), expected(*arrays), strict=True):
            np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, strict=True)
        assert all(map(np.array_equal, arrays, before))
    return module


def recurrence(x, reverse=False):
    """For [step, batch, 8]."""
    w, u, steps = normal(8, 16) / 3, normal(16, 16) / 4, tf.shape(x)[0]
    inputs = tf.TensorArray(x.dtype, steps).unstack(x[::-1] if reverse else x)

    def step(i, h, outputs):
        h = tf.tanh(inputs.read(i) @ w + h @ u)
        return i + 1, h, outputs.write(i, h)

    start = [0, tf.zeros([tf.shape(x)[1], 16]), tf.TensorArray(x.dtype, steps)]
    _, h, outputs = tf.while_loop(lambda i, *_: i < steps, step, start)
    return h, outputs.stack()


def both_ways(x):
    return recurrence(x), recurrence(x, reverse=True)


def collatz(n, x):
    """A loop in a branch in a loop, and then one that would never end in the branch that is not taken."""

    def step(n, count, x):
        def halve():
            return n // 2, tf.while_loop(lambda k, x: k < n, lambda k, x: (k + 3, x * 0.9 + 1), [0, x])[1]

        n, x = tf.cond(tf.equal(n % 2, 0), halve, lambda: (3 * n + 1, -x))
        return n, count + 1, x

    _, count, y = tf.while_loop(lambda n, *_: n > 1, step, [n, 0, x])
    grown = tf.cond(n > 1, lambda: tf.while_loop(lambda k, _: k < 100, lambda k, _: (k * n, k), [1, 1])[0], lambda: -1)
    return count, y, grown


def in_place(x, n):
    """Two lists that start as the argument. Each step reads a row that an earlier one wrote."""
    first, second = (tf.TensorArray(x.dtype, 6, clear_after_read=False).unstack(x) for _ in range(2))

    def step(i, last, a, b):
        old = a.read(i)
        return i + 1, old + last, a.write(i, a.read(i - 1) + old), b.write(5 - i, old)

    _, last, a, b = tf.while_loop(lambda i, *_: i < n, step, [1, x[3], first, second])
    return last, a.stack(), b.stack(), x * 2


@pytest.mark.parametrize("form", FORMS)
def test_recurrences_with_open_sizes(tmp_path, form):
    specs = [opkiln.TensorSpec((None, None, 8))]
    agrees(both_ways, tmp_path, [normal(5, 3, 8)], [normal(1, 1, 8)], [normal(40, 2, 8)], specs=specs, form=form)


@pytest.mark.parametrize("form", FORMS)
def test_nested_loops_and_conditionals(tmp_path, form):
    agrees(collatz, tmp_path, *([np.int32(n), normal(3)] for n in (6, 1, 27)), form=form)


@pytest.mark.parametrize("target", ["cpu", "vulkan", "cuda"])
def test_lists_are_values_though_written_in_place(tmp_path, target):
    if target != "cpu":
        first_device(target)

    def together(x, n, sequence):
        return in_place(x, n), both_ways(sequence)

    agrees(together, tmp_path, *([normal(6, 3), np.int32(n), normal(4, 3, 8)] for n in (6, 0, 3)), target=target)


def checked(x, n, limit):
    def step(i, total):
        with tf.control_dependencies([tf.Assert(total < limit, ["too much"])]):
            return i + 1, total + rows.read(i)

    rows = tf.TensorArray(x.dtype, 4).unstack(x)
    return tf.while_loop(lambda i, _: i < n, step, [0, 0.0])[1]


@pytest.mark.parametrize("form", FORMS)
def test_checks_in_a_body_end_the_loop(tmp_path, form):
    x = np.ones(4, np.float32)
    calls = [[x, np.int32(4), np.float32(9)], [x, np.int32(0), np.float32(-1)]]
    module = agrees(checked, tmp_path, *calls, form=form)
    with pytest.raises(opkiln.Error, match="less than the list's length, got 4 and 4"):
        module(x, 2**31 - 1, 1e30)
    with pytest.raises(opkiln.Error, match="too much"):
        module(x, 4, 1.5)


def test_the_program_does_not_grow_with_the_steps(tmp_path):
    lowered = [opkiln.lower(graph_of(recurrence, tmp_path, opkiln.TensorSpec((n, 2, 8)))[0]) for n in (10, 10_000)]
    assert len({each.stablehlo.count("\n") for each in lowered}) == 1
    assert [layer.kernel for layer in lowered[1].plan().layers] == ["direct"] * 2
    assert "[20000, 8]" in lowered[1].plan().layers[0].shapes


def test_lists_outside_loops(tmp_path):
    ops = tf.raw_ops

    def lists(x, index):
        kind = {"element_dtype": x.dtype}
        pushed = ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, **kind)
        for part in (x[:1], x[1:], x):
            pushed = ops.TensorListPushBack(input_handle=pushed, tensor=part)
        popped, last = ops.TensorListPopBack(input_handle=pushed, element_shape=-1, **kind)
        rows = ops.TensorListScatterV2(tensor=x, indices=[4, 0, 2], element_shape=[2], num_elements=6)
        rows = ops.TensorListResize(
            input_handle=ops.TensorListSetItem(input_handle=rows, index=index, item=x[0]), size=7
        )
        parts = ops.TensorListSplit(tensor=x, element_shape=[-1, 2], lengths=[2, 1])
        return [
            last,
            *ops.TensorListConcat(input_handle=popped, **kind),
            ops.TensorListLength(input_handle=popped),
            ops.TensorListStack(input_handle=rows, element_shape=-1, **kind),
            ops.TensorListGather(input_handle=rows, indices=[index, 4], element_shape=-1, **kind),
            ops.TensorListElementShape(input_handle=rows, shape_type=tf.int32),
            ops.TensorListGetItem(input_handle=parts, index=1, element_shape=-1, **kind),
        ]

    agrees(lists, tmp_path, [normal(3, 2), np.int32(1)], [normal(3, 2), np.int32(4)])


def test_a_variable_must_keep_its_shape(tmp_path):
    def doubling(x):
        shapes = [tf.TensorShape([None])]
        return tf.while_loop(lambda x: tf.size(x) < 9, lambda x: [tf.concat([x, x], 0)], [x], shapes)

    with pytest.raises(opkiln.Error, match=r"must keep its shape, but goes from float32\[2\] to float32\[4\]"):
        opkiln.lower(graph_of(doubling, tmp_path, normal(2))[0])


def test_keras_layers_from_a_saved_model(tmp_path):
    keras = pytest.importorskip("keras", reason="needs the `models` extra")
    layers = [keras.layers.GRU(8, return_sequences=True), keras.layers.LSTM(4)]
    model = keras.Sequential([keras.Input((None, 5)), *layers])
    model.export(tmp_path / "model", verbose=False)
    module = opkiln.compile(opkiln.import_graph(tmp_path / "model"))
    for x in (normal(3, 7, 5), normal(1, 2, 5)):
        np.testing.assert_allclose(module(x), model(x), atol=1e-5)


def test_ctrl_c_stops_a_loop(tmp_path):
    def endless(n):
        return tf.while_loop(lambda i, _: tf.not_equal(i, n), lambda i, j: (i + 2, i), [0, 0])[0]

    opkiln.compile(graph_of(endless, tmp_path, np.int32(0))[0]).save(tmp_path / "endless.vmfb")
    script = f"""
        import os, signal, threading, opkiln
        signal.signal(signal.SIGINT, signal.default_int_handler)
        module = opkiln.load({str(tmp_path / "endless.vmfb")!r})
        module(2)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            module(1)
        except KeyboardInterrupt:
            print("stopped", module(6))
    """
    assert python(script).stdout == "stopped 6\n"


def growing(x, count=None):
    count = tf.shape(x)[1] if count is None else count
    sums = tf.TensorArray(x.dtype, 0, dynamic_size=True)

    def step(i, total, sums):
        total += tf.gather(x, i, axis=1)
        return i + 1, total, sums.write(i, total)

    return tf.while_loop(lambda i, *_: i < count, step, [0, x[:, 0], sums])[2].stack()


@pytest.mark.parametrize("form", FORMS)
def test_a_list_grows_for_steps_that_follow_from_shapes(tmp_path, form):
    agrees(growing, tmp_path, [normal(2, 5)], [normal(2, 1)], specs=[opkiln.TensorSpec((2, None))], form=form)
    with pytest.raises(opkiln.Error, match="number of steps that follows from shapes"):
        opkiln.lower(graph_of(growing, tmp_path, normal(2, 5), np.int32(3), form=form)[0])
