"""Each of IREE's faults, with and without the rewrite that goes around it.

When `test_the_fault_is_still_there` fails for a new IREE, delete that rewrite.
"""

import dataclasses

import numpy as np
import pytest
from gpu_helpers import convolve, without
from helpers import normal
from iree.compiler import ir

import opkiln
from opkiln import compiler
from opkiln.dialects.importer import rebuilding
from opkiln.dialects.stablehlo import hlo, mlir, program, regions
from opkiln.dialects.stablehlo.attributes import DotDimensions, Window
from opkiln.errors import BackendError
from opkiln.lowering.rewrites import driver, iree_faults, iree_math, open_shapes
from opkiln.runtime.memory import aligned_empty
from opkiln.signature import dtypes

GROUPS = "{batch_group_count = 1 : i64, feature_group_count = %d : i64}"
CONV_1D = "stablehlo.convolution(%a, %b) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}"
CONV_2D = "stablehlo.convolution(%a, %b) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"


def elementwise(rewrite, name, element, values, expected):
    tensor, names = f"tensor<3x{element}>", ["%a", "%b"][: len(values)]
    text = f"""func.func @main({", ".join(f"{x}: {tensor}" for x in names)}) -> {tensor} {{
      %y = stablehlo.{name} {", ".join(names)} : {tensor}
      return %y : {tensor} }}"""
    return rewrite, text, values, expected


def pool(tensor, start, taps=2):
    """The largest of each element and those just before it, along the second axis."""
    rank, scalar = tensor.count("x"), f"tensor<{tensor.rpartition('x')[2]}>"
    window, padding = ["1", str(taps), "1", "1"][:rank], [[0, 0], [taps - 1, 0], [0, 0], [0, 0]][:rank]
    return f"""func.func @main(%x: tensor<{tensor}>) -> tensor<{tensor}> {{
      %start = stablehlo.constant dense<{start}> : {scalar}
      %y = "stablehlo.reduce_window"(%x, %start)
        <{{window_dimensions = array<i64: {", ".join(window)}>, padding = dense<{padding}> : tensor<{rank}x2xi64>}}> ({{
        ^bb0(%a: {scalar}, %b: {scalar}):
          %c = stablehlo.maximum %a, %b : {scalar}
          stablehlo.return %c : {scalar}
      }}) : (tensor<{tensor}>, {scalar}) -> tensor<{tensor}>
      return %y : tensor<{tensor}> }}"""


# The rewrite, the program, its inputs, and its right result.
FAULTS = {
    "unsigned read as signed": (
        iree_faults.widen_behind_barrier,
        f"""func.func @main(%x: tensor<1x3x2xui8>, %w: tensor<2x2x1xui8>) -> tensor<1x2x1xi32> {{
          %a = stablehlo.convert %x : (tensor<1x3x2xui8>) -> tensor<1x3x2xi32>
          %b = stablehlo.convert %w : (tensor<2x2x1xui8>) -> tensor<2x2x1xi32>
          %y = {CONV_1D} {GROUPS % 1} : (tensor<1x3x2xi32>, tensor<2x2x1xi32>) -> tensor<1x2x1xi32>
          return %y : tensor<1x2x1xi32> }}""",
        [200, 1],
        800,
    ),
    "depthwise with a wider result": (
        iree_faults.widen_behind_barrier,
        f"""func.func @main(%a: tensor<1x3x2xi8>, %b: tensor<2x1x2xi8>) -> tensor<1x2x2xi32> {{
          %y = {CONV_1D} {GROUPS % 2} : (tensor<1x3x2xi8>, tensor<2x1x2xi8>) -> tensor<1x2x2xi32>
          return %y : tensor<1x2x2xi32> }}""",
        [100, -100],
        -20000,
    ),
    "unused input": (
        iree_faults.tighten_padding,
        f"""func.func @main(%a: tensor<2x4x4x3xf32>, %b: tensor<3x3x3x6xf32>) -> tensor<2x1x1x6xf32> {{
          %y = {CONV_2D}, window = {{stride = [2, 2]}} {GROUPS % 1}
            : (tensor<2x4x4x3xf32>, tensor<3x3x3x6xf32>) -> tensor<2x1x1x6xf32>
          return %y : tensor<2x1x1x6xf32> }}""",
        [1, 2],
        54,
    ),
    # The gather reads from the middle of the argument, so that the fault stays within that.
    "gather out of range": (
        iree_faults.clamp_gather_indices,
        """func.func @main(%x: tensor<4x2xf32>, %i: tensor<3x1xi32>) -> tensor<3x2xf32> {
          %s = stablehlo.slice %x [0:2, 0:2] : (tensor<4x2xf32>) -> tensor<2x2xf32>
          %y = "stablehlo.gather"(%s, %i) {slice_sizes = array<i64: 1, 2>, dimension_numbers = #stablehlo.gather<
            offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}
            : (tensor<2x2xf32>, tensor<3x1xi32>) -> tensor<3x2xf32>
          return %y : tensor<3x2xf32> }""",
        [[[0], [1], [2], [3]], 3],
        1,
    ),
    "update overwrites the input": (
        iree_faults.update_a_copy,
        """func.func @main(%x: tensor<16384xf32>, %u: tensor<1xf32>, %i: tensor<i32>) -> tensor<16384xf32> {
          %y = stablehlo.dynamic_update_slice %x, %u, %i
            : (tensor<16384xf32>, tensor<1xf32>, tensor<i32>) -> tensor<16384xf32>
          return %y : tensor<16384xf32> }""",
        [0, 1, 0],
        np.eye(1, 16384)[0],
    ),
    "long sum": (
        iree_faults.long_sums_in_float64,
        """func.func @main(%x: tensor<65536x2xf32>) -> tensor<2xf32> {
          %z = stablehlo.constant dense<0.0> : tensor<f32>
          %y = stablehlo.reduce(%x init: %z) applies stablehlo.add across dimensions = [0]
            : (tensor<65536x2xf32>, tensor<f32>) -> tensor<2xf32>
          return %y : tensor<2xf32> }""",
        [np.float32(0.7)],
        np.float32(0.7) * 65536,
    ),
    "complex pad": (
        iree_faults.pad_complex_in_parts,
        """func.func @main(%x: tensor<2xcomplex<f32>>) -> tensor<3xcomplex<f32>> {
          %z = stablehlo.constant dense<(0.0, 0.0)> : tensor<complex<f32>>
          %y = stablehlo.pad %x, %z, low = [1], high = [0], interior = [0]
            : (tensor<2xcomplex<f32>>, tensor<complex<f32>>) -> tensor<3xcomplex<f32>>
          return %y : tensor<3xcomplex<f32>> }""",
        [1j],
        [0, 1j, 1j],
    ),
    "reverse of unsigned": (
        iree_faults.reverse_without_sign,
        """func.func @main(%x: tensor<3x4xui8>) -> tensor<3x4xui8> {
          %y = stablehlo.reverse %x, dims = [0] : tensor<3x4xui8>
          return %y : tensor<3x4xui8> }""",
        [[[1], [2], [200]]],
        [[200], [2], [1]],
    ),
    # An angle that lies within 2e-9 of an odd multiple of pi / 2.
    "sine of a large angle": elementwise(iree_math.sine_by_half_turns, "sine", "f32", [16367173 * 2.0**72], 1),
    "zero to the power of zero": elementwise(iree_math.power_by_logarithm, "power", "f64", [0, 0], 1),
    "large power": elementwise(iree_math.power_in_float64, "power", "f32", [1.5, 200], np.float32(1.5**200)),
    "large exponent": elementwise(iree_math.power_by_squaring, "power", "i32", [3, 64], 3**64 % 2**32),
    "angle of the origin": elementwise(iree_math.atan2_by_octants, "atan2", "f32", [0, 0], 0),
    "small expm1": elementwise(iree_math.expm1_by_series, "exponential_minus_one", "f64", [1e-30], 1e-30),
    "small log1p": elementwise(iree_math.log1p_corrected, "log_plus_one", "f64", [1e-30], 1e-30),
    "float64 tanh": elementwise(iree_math.tanh_by_expm1, "tanh", "f64", [30], 1),
    "float64 remainder": elementwise(iree_math.remainder_by_long_division, "remainder", "f64", [1e20, 7], 2),
    "infinity times a mask": (
        iree_faults.mask_by_selecting,
        """func.func @main(%x: tensor<3xf32>, %m: tensor<3xi1>) -> tensor<3xi1> {
          %f = stablehlo.convert %m : (tensor<3xi1>) -> tensor<3xf32>
          %p = stablehlo.multiply %x, %f : tensor<3xf32>
          %y = stablehlo.compare NE, %p, %p : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xi1>
          return %y : tensor<3xi1> }""",
        [np.inf, False],
        True,
    ),
    "dilated groups make NaN of an infinity": (
        iree_faults.gather_dilated_taps,
        f"""func.func @main(%a: tensor<1x3x4xf32>, %b: tensor<2x2x2xf32>) -> tensor<1x1x2xf32> {{
          %y = {CONV_1D.replace("{}", "{rhs_dilate = [2]}")} {GROUPS % 2}
            : (tensor<1x3x4xf32>, tensor<2x2x2xf32>) -> tensor<1x1x2xf32>
          return %y : tensor<1x1x2xf32> }}""",
        [[[1], [np.inf], [2]], 1],
        6,
    ),
    "pool of unsigned integers": (iree_faults.pool_without_sign, pool("5x9xui8", 0, taps=9), [200], 200),
    "pad of a dilating pad": (
        iree_faults.pad_behind_barrier,
        """func.func @main(%x: tensor<2x2xf32>) -> tensor<3x4xf32> {
          %z = stablehlo.constant dense<0.0> : tensor<f32>
          %p = stablehlo.pad %x, %z, low = [0, 0], high = [0, 0], interior = [1, 0]
            : (tensor<2x2xf32>, tensor<f32>) -> tensor<3x2xf32>
          %y = stablehlo.pad %p, %z, low = [0, 1], high = [0, 1], interior = [0, 0]
            : (tensor<3x2xf32>, tensor<f32>) -> tensor<3x4xf32>
          return %y : tensor<3x4xf32> }""",
        [1],
        [[0, 1, 1, 0], [0, 0, 0, 0], [0, 1, 1, 0]],
    ),
}


def carried(x):
    def step(state):
        return [x + state[1], state[0] * 2, state[2] + 1]

    start = hlo.constant(0, INT32)
    return regions.loop([x, x + 1, start], lambda state: [hlo.compare(state[2], "LT", 3)], step)[:2]


def convolved(x):
    return convolve(opkiln.raw_ops, hlo.reshape(x, (1, *x.shape, 1)), normal(2, 2, 1, 3), stride=2)


def pooled(x):
    window = Window((1, 2), ((0, 0), (1, 1)), (1, 1), (1, 1))
    return hlo.reduce_window(x, "maximum", (1, 3), window)


def multiplied(x):
    return hlo.dot(hlo.broadcast(x, (*x.shape, 4), (0, 1)), hlo.constant(normal(4, 5)), INNER, x.dtype)


def rounded(x):
    bits = {"exponent_bits": 5, "mantissa_bits": 3}
    attributes = {name: ir.IntegerAttr.get(ir.IntegerType.get_signless(32), n) for name, n in bits.items()}
    return hlo.emit("reduce_precision", [x], x.shape, x.dtype, attributes)


INT32, UINT8 = dtypes("int32 uint8")
INNER = DotDimensions((), (), (2,), (0,))
# The rewrites, any of which is enough, and a function of a matrix whose sizes are both open.
OPEN_FAULTS = {
    "reshape": ([iree_faults.reshape_in_flow], lambda x: hlo.reshape(x, x.shape[::-1])),
    "size after a barrier": (
        [iree_faults.fence_without_waiting],
        lambda x: hlo.pad(hlo.barrier(hlo.convert(x * x, UINT8)), ((0, 0), (1, 0)), 9),
    ),
    "many operands": (
        [iree_faults.concatenate_many_by_copies],
        lambda x: hlo.concatenate([hlo.barrier(x + i) for i in range(40)], 1),
    ),
    "loop": ([iree_faults.carry_own_buffers], carried),
    "pad": ([open_shapes.pad_by_loops], lambda x: hlo.pad(x, ((0, 0), (x.shape[0], -1)), 1, (0, 1))),
    "gather": ([open_shapes.gather_by_loops], lambda x: hlo.take(x, np.array([2, 0]), 1)),
    "convolution": ([open_shapes.convolve_in_linalg, open_shapes.convolve_by_loops], convolved),
    "product": ([open_shapes.multiply_in_linalg, open_shapes.multiply_by_loops], multiplied),
    "pool": ([open_shapes.pool_in_linalg, open_shapes.pool_by_loops], pooled),
    "unused result of a sort": (
        [open_shapes.sort_open_by_network],
        lambda x: rebuilding.top_k(x, hlo.constant(2))[1],
    ),
    "cast to bytes": (
        [open_shapes.bitcast_by_shifts],
        lambda x: hlo.emit("bitcast_convert", [x], (*x.shape, 4), UINT8),
    ),
    "reduced precision": ([open_shapes.reduce_precision_in_a_map], rounded),
}


def is_right_if_open(function):
    x = normal(3, 9)
    try:
        results = opkiln.compile(function, opkiln.TensorSpec((None, None)), kernels=False).run([x])
    except BackendError:
        return False
    expected = opkiln.compile(function, x, kernels=False).run([x])
    return all(np.allclose(got, want, 1e-5, 1e-6) for got, want in zip(results, expected, strict=True))


@pytest.mark.parametrize("name", OPEN_FAULTS)
def test_open_sizes_work_only_with_the_workaround(name, monkeypatch):
    rewrites, function = OPEN_FAULTS[name]
    assert is_right_if_open(function)
    bare = without(compiler.find_target("cpu", None), rewrites)
    monkeypatch.setattr(compiler, "find_target", lambda *_: bare)
    assert not is_right_if_open(function)


def is_right(text, values, expected):
    with program.new_context():
        module = ir.Module.parse(text)
        signature = driver.function(module).type
        inputs, outputs = (
            tuple(opkiln.TensorSpec(mlir.shape_of(t), mlir.dtype_of(t)) for t in types)
            for types in (signature.inputs, signature.results)
        )
        lowered = opkiln.Lowered(inputs, outputs, program.bytecode(module))
    arrays = [aligned_empty(spec.shape, spec.dtype) for spec in inputs]
    for array, value in zip(arrays, values, strict=True):
        array[...] = value
    try:
        result = lowered.compile(kernels=False)(*arrays)
    except opkiln.Error:
        return False
    return (result == expected).all() and all(
        (array == value).all() for array, value in zip(arrays, values, strict=True)
    )


def test_every_workaround_has_a_reproducer():
    shown = {fault[0] for fault in FAULTS.values()}.union(*(fault[0] for fault in OPEN_FAULTS.values()))
    # The fault of slices shows only on a GPU.
    assert shown | {iree_faults.slice_by_known_sizes} == set().union(*compiler.find_target("cpu", None).stages)


@pytest.mark.parametrize("name", FAULTS)
def test_the_workaround_gives_the_right_result(name):
    assert is_right(*FAULTS[name][1:])


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_still_there(name, monkeypatch):
    bare = dataclasses.replace(compiler.find_target("cpu", None), workarounds=(), last=())
    monkeypatch.setattr(compiler, "find_target", lambda *_: bare)
    assert not is_right(*FAULTS[name][1:])
