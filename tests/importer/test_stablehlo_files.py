"""StableHLO as a model. Those that JAX writes are in test_models.py."""

import sys

import numpy as np
import pytest
from helpers import GraphWriter, assert_close, normal, small_model

import opkiln

X = normal(2, 6, 6, 2)


def imported(folder, content, **cut):
    (folder / "m").write_bytes(content.encode() if isinstance(content, str) else content)
    return opkiln.import_graph(folder / "m", **cut)


def function(body, name="main", kind="tensor<2xf32>"):
    return f"func.func @{name}(%x: {kind}) -> {kind} {{\n{body}\nreturn %y : {kind}\n}}\n"


def call(name, result="%y", operand="%x"):
    return f"{result} = func.call @{name}({operand}) : (tensor<2xf32>) -> tensor<2xf32>\n"


@pytest.mark.parametrize("batch", [2, None])
def test_our_own_output_gets_the_same_kernels(tmp_path, batch):
    graph, meaning = small_model()
    lowered = opkiln.lower(opkiln.import_graph(graph.save(tmp_path / "m.pb"), {"x": (batch, 6, 6, 2)}))
    text = ("// A comment\n" + lowered.stablehlo).replace("\n", "\r\n").encode("utf-8-sig")
    for content in (text, lowered.bytecode):
        module = opkiln.compile(imported(tmp_path, content, inputs={"input0": (batch, 6, 6, 2)}))
        assert list(module.manifest.executables) == list(lowered.plan().executables) != []
        assert_close(module(X), meaning(X))


def test_forms_that_our_builders_never_write(tmp_path):
    """A reversed window, a pool that starts from 1, two results, a loop that calls and captures, and odd constants."""
    text = """
    func.func private @twice(%x: tensor<f32>) -> tensor<f32> {
      %y = stablehlo.add %x, %x : tensor<f32>
      return %y : tensor<f32>
    }
    func.func @main(%x: tensor<1x4x1x1xf32> loc("image"), %s: tensor<f32> loc("start"))
      -> (tensor<1x3x1x1xf32>, tensor<1x2x1x1xf32>, tensor<f32>, tensor<f32>, tensor<2xcomplex<f32>>, tensor<2xbf16>) {
      %w = stablehlo.constant dense<[[[[1.0]]], [[[10.0]]]]> : tensor<2x1x1x1xf32>
      %conv = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f],
        window = {reverse = [true, false]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
        : (tensor<1x4x1x1xf32>, tensor<2x1x1x1xf32>) -> tensor<1x3x1x1xf32>
      %limit = stablehlo.constant dense<3.0> : tensor<f32>
      %loop:2 = stablehlo.while(%a = %s, %b = %s) : tensor<f32>, tensor<f32> cond {
        %go = stablehlo.compare LT, %a, %limit : (tensor<f32>, tensor<f32>) -> tensor<i1>
        stablehlo.return %go : tensor<i1>
      } do {
        %c = func.call @twice(%a) : (tensor<f32>) -> tensor<f32>
        %d = stablehlo.add %b, %limit : tensor<f32>
        stablehlo.return %c, %d : tensor<f32>, tensor<f32>
      }
      %pool = "stablehlo.reduce_window"(%x, %limit)
        <{window_dimensions = array<i64: 1, 2, 1, 1>, window_strides = array<i64: 1, 2, 1, 1>}> ({
        ^bb0(%a: tensor<f32>, %b: tensor<f32>):
          %c = stablehlo.maximum %a, %b : tensor<f32>
          stablehlo.return %c : tensor<f32>
      }) : (tensor<1x4x1x1xf32>, tensor<f32>) -> tensor<1x2x1x1xf32>
      %z = stablehlo.constant dense<[(1.0, 2.0), (3.0, 4.0)]> : tensor<2xcomplex<f32>>
      %h = stablehlo.constant dense<[1.5, -2.0]> : tensor<2xbf16>
      return %conv, %pool, %loop#0, %loop#1, %z, %h
        : tensor<1x3x1x1xf32>, tensor<1x2x1x1xf32>, tensor<f32>, tensor<f32>, tensor<2xcomplex<f32>>, tensor<2xbf16>
    }
    """
    module = opkiln.compile(imported(tmp_path, text))
    assert [spec.name for spec in module.inputs] == ["image", "start"]
    results = [y.ravel().tolist() for y in module(np.float32([1, 2, 3, 4]).reshape(1, 4, 1, 1), 1)]
    assert results == [[12, 23, 34], [3, 4], [4], [7], [1 + 2j, 3 + 4j], [1.5, -2]]


def doubling(levels):
    steps = [function(call(f"f{i + 1}", "%a") + call(f"f{i + 1}", "%y", "%a"), f"f{i}") for i in range(levels)]
    return function(call("f0")) + "".join(steps) + function("%y = stablehlo.abs %x : tensor<2xf32>", f"f{levels}")


REFUSED = [
    (function(call("main")), "function 'main' is recursive"),
    (doubling(60), "expand past 1000000 ops"),
    (function("%y = stablehlo.abs %x : tensor<2xf32>")[:-20], "truncated, invalid.*: 3:8: error"),
    ("module {" * 100_000, "truncated, invalid"),
    (function("%y = arith.negf %x : tensor<2xf32>"), "arith.negf: is not a StableHLO op"),
    (function("%y = stablehlo.custom_call @system(%x) : (tensor<2xf32>) -> tensor<2xf32>"), "calls 'system'"),
    (function("%y = stablehlo.cholesky %x : tensor<2x2xf32>", kind="tensor<2x2xf32>"), "cholesky: is not supported"),
    (function("%y = stablehlo.constant dense_resource<__elided__> : tensor<2xf32>"), "dense_resource"),
    (function("%y = stablehlo.abs %x : tensor<2xi4>", kind="tensor<2xi4>"), "type tensor<2xi4> is not supported"),
    (function(call("b"), "a") + function(call("a"), "b"), "2 functions, and no `main`"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refusals(tmp_path, text, message):
    with pytest.raises(opkiln.Error, match=message):
        opkiln.lower(imported(tmp_path, text))


RESHAPE = """
func.func @main(%x: tensor<?x?xf32>, %data: tensor<i32>) -> tensor<?xf32> {
  %b = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?x?xf32>) -> tensor<i32>
  %n = stablehlo.add %b, TERM {opkiln.values = "[\\"batch*n1\\"]"} : tensor<i32>
  %s = stablehlo.reshape %n : (tensor<i32>) -> tensor<1xi32>
  %flat = stablehlo.dynamic_reshape %x, %s : (tensor<?x?xf32>, tensor<1xi32>) -> tensor<?xf32>
  %y = stablehlo.cbrt %flat {opkiln.shapes = "[[\\"1000*batch\\"]]"} : tensor<?xf32>
  return %y : tensor<?xf32>
}
"""


def test_open_sizes_are_inferred_and_checked_whatever_the_file_claims(tmp_path):
    module = opkiln.compile(imported(tmp_path, RESHAPE.replace("TERM", "%b")))
    assert_close(module(np.full((3, 2), 8, np.float32), 0), np.full(6, 2, np.float32))
    with pytest.raises(opkiln.Error, match=r"dynamic_reshape: cannot reshape float32\[3, 5\] to \[6\]"):
        module(normal(3, 5), 0)
    with pytest.raises(opkiln.Error, match="shape that depends on the values"):
        opkiln.lower(imported(tmp_path, RESHAPE.replace("TERM", "%data")))


def test_our_own_output_keeps_its_open_sizes(tmp_path):
    def layers(ops, x):
        for _ in range(3):
            x = ops.Conv2D(input=x, filter=normal(3, 3, 2, 2), strides=[1, 2, 2, 1], padding="SAME")
        return ops.ResizeBilinear(images=x, size=[5, 4])

    lowered = opkiln.lower(lambda x: layers(opkiln.raw_ops, x), opkiln.TensorSpec((None, None, None, 2)))
    module = opkiln.compile(imported(tmp_path, lowered.stablehlo))
    for x in (X, normal(1, 33, 20, 2)):
        assert_close(module(x), layers(opkiln.reference, x))


def test_a_portable_artifact_without_jaxlib(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    with pytest.raises(opkiln.Error, match=r"pip install 'opkiln\[jax\]'"):
        imported(tmp_path, b"ML\xefR\rStableHLO_v1.15.0\0")


@pytest.mark.parametrize("index", ["i32", "i64"])
def test_a_module_for_several_platforms_takes_the_cpus_side(tmp_path, index):
    def call_on(*platforms):
        graph, names = GraphWriter(), {"list": {"s": platforms}}
        graph.node("y", "XlaCallModule", graph.placeholder("x", []), module={"s": text.encode()}, platforms=names)
        return opkiln.compile(opkiln.import_graph(graph.save(tmp_path / "m.pb"), outputs=["y"]))(10)

    text = f"""func.func @main(%platform: tensor<{index}>, %x: tensor<f32>) -> tensor<f32> {{
      %p = stablehlo.convert %platform : (tensor<{index}>) -> tensor<f32>
      %y = stablehlo.add %x, %p : tensor<f32>
      return %y : tensor<f32> }}"""
    assert call_on(b"TPU", b"CPU") == 11
    with pytest.raises(opkiln.Error, match="is for TPU, CUDA; export it with 'cpu'"):
        call_on(b"TPU", b"CUDA")


def test_constants_divide_by_zero_as_run_time_values_do(tmp_path):
    body = """%n = stablehlo.constant dense<[7, -7]> : tensor<2xi32>
      %zero = stablehlo.constant dense<0> : tensor<2xi32>
      %folded = stablehlo.OP %n, %zero : tensor<2xi32>
      %computed = stablehlo.OP %n, %x : tensor<2xi32>
      %y = stablehlo.subtract %folded, %computed : tensor<2xi32>"""
    for op in ("divide", "remainder"):
        assert not opkiln.compile(imported(tmp_path, function(body.replace("OP", op), kind="tensor<2xi32>")))(
            [0, 0]
        ).any()
