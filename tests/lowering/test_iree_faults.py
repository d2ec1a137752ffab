"""Each of IREE's faults, with and without the rewrite that goes around it.

When `test_the_fault_is_still_there` fails for a new IREE, delete that rewrite.
"""

import dataclasses

import numpy as np
import pytest
from iree.compiler import ir

import opkiln
from opkiln import compiler
from opkiln.dialects.stablehlo import mlir, program
from opkiln.lowering.rewrites import driver, iree_faults, iree_math
from opkiln.runtime.memory import aligned_empty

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
    "reversed filter": (
        iree_faults.reverse_filter_first,
        f"""func.func @main(%a: tensor<1x8x8x32xf32>, %b: tensor<4x4x32x32xf32>) -> tensor<1x5x5x32xf32> {{
          %y = {CONV_2D}, window = {{reverse = [true, true]}} {GROUPS % 1}
            : (tensor<1x8x8x32xf32>, tensor<4x4x32x32xf32>) -> tensor<1x5x5x32xf32>
          return %y : tensor<1x5x5x32xf32> }}""",
        [1, 2],
        1024,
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
    "open size of unsigned": (
        iree_faults.size_without_sign,
        """func.func @main(%x: tensor<?xui8>) -> tensor<i32> {
          %y = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?xui8>) -> tensor<i32>
          return %y : tensor<i32> }""",
        [0],
        3,
    ),
    "open reshape": (
        iree_faults.reshape_in_flow,
        """func.func @main(%x: tensor<?x2x2xf32>, %s: tensor<2xi32>) -> tensor<?x4xf32> {
          %y = stablehlo.dynamic_reshape %x, %s : (tensor<?x2x2xf32>, tensor<2xi32>) -> tensor<?x4xf32>
          return %y : tensor<?x4xf32> }""",
        [7, [3, 4]],
        7,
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
    "gather of open slices": (
        iree_faults.gather_the_batch_too,
        """func.func @main(%x: tensor<?x2xf32>, %i: tensor<4x1xi32>, %s: tensor<2xi32>) -> tensor<?x4xf32> {
          %y = "stablehlo.dynamic_gather"(%x, %i, %s) {dimension_numbers = #stablehlo.gather<
            offset_dims = [0], collapsed_slice_dims = [1], start_index_map = [1], index_vector_dim = 1>}
            : (tensor<?x2xf32>, tensor<4x1xi32>, tensor<2xi32>) -> tensor<?x4xf32>
          return %y : tensor<?x4xf32> }""",
        [[5, 7], 1, [3, 1]],
        7,
    ),
    "gather of an open number of rows": (
        iree_faults.gather_by_pairs,
        """func.func @main(%x: tensor<2x2xf32>, %i: tensor<?x1xi32>) -> tensor<?x2xf32> {
          %y = "stablehlo.gather"(%x, %i) {slice_sizes = array<i64: 1, 2>, dimension_numbers = #stablehlo.gather<
            offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}
            : (tensor<2x2xf32>, tensor<?x1xi32>) -> tensor<?x2xf32>
          return %y : tensor<?x2xf32> }""",
        [[[5], [7]], 1],
        7,
    ),
    "open size after a barrier": (
        iree_faults.fence_without_waiting,
        """func.func @main(%x: tensor<?x2xui8>) -> tensor<?x3xui8> {
          %z = stablehlo.constant dense<9> : tensor<ui8>
          %b = stablehlo.optimization_barrier %x : tensor<?x2xui8>
          %y = stablehlo.pad %b, %z, low = [0, 1], high = [0, 0], interior = [0, 0]
            : (tensor<?x2xui8>, tensor<ui8>) -> tensor<?x3xui8>
          return %y : tensor<?x3xui8> }""",
        [200],
        [9, 200, 200],
    ),
    "product with an open size": (
        iree_faults.open_axis_as_batching,
        """func.func @main(%a: tensor<?x2x4xf32>, %b: tensor<4x5xf32>) -> tensor<?x2x5xf32> {
          %y = stablehlo.dot_general %a, %b, contracting_dims = [2] x [0]
            : (tensor<?x2x4xf32>, tensor<4x5xf32>) -> tensor<?x2x5xf32>
          return %y : tensor<?x2x5xf32> }""",
        [2, 3],
        24,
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
    "dilated groups spread an infinity": (
        iree_faults.gather_dilated_taps,
        f"""func.func @main(%a: tensor<1x3x4xf32>, %b: tensor<2x2x2xf32>) -> tensor<1x1x2xf32> {{
          %y = {CONV_1D.replace("{}", "{rhs_dilate = [2]}")} {GROUPS % 2}
            : (tensor<1x3x4xf32>, tensor<2x2x2xf32>) -> tensor<1x1x2xf32>
          return %y : tensor<1x1x2xf32> }}""",
        [[[1], [np.inf], [2]], 1],
        6,
    ),
    "pool of unsigned integers": (iree_faults.pool_without_sign, pool("5x9xui8", 0, taps=9), [200], 200),
    "padded pool with an open batch": (iree_faults.pad_before_open_pools, pool("?x3x2x2xf32", "0xFF800000"), [-5], -5),
    "pool of integers with an open batch": (
        iree_faults.open_pool_by_slices,
        pool("?x3xi8", -128),
        [[-5, 7, 1]],
        [-5, 7, 7],
    ),
    "many operands with an open batch": (
        iree_faults.concatenate_many_by_copies,
        f"""func.func @main({", ".join(f"%x{i}: tensor<?x1xf32>" for i in range(40))}) -> tensor<?x40xf32> {{
          %y = stablehlo.concatenate {", ".join(f"%x{i}" for i in range(40))}, dim = 1
            : ({", ".join(["tensor<?x1xf32>"] * 40)}) -> tensor<?x40xf32>
          return %y : tensor<?x40xf32> }}""",
        range(40),
        range(40),
    ),
    "pad of a spreading pad": (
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


def is_right(text, values, expected):
    with program.new_context():
        module = ir.Module.parse(text)
        signature = driver.function(module).type
        inputs, outputs = (
            tuple(opkiln.TensorSpec(mlir.shape_of(t), mlir.dtype_of(t)) for t in types)
            for types in (signature.inputs, signature.results)
        )
        lowered = opkiln.Lowered(inputs, outputs, program.bytecode(module))
    arrays = [aligned_empty([size or 3 for size in spec.shape], spec.dtype) for spec in inputs]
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
    assert {fault[0] for fault in FAULTS.values()} == {*iree_faults.CPU_FAULTS, *iree_faults.FENCES}


@pytest.mark.parametrize("name", FAULTS)
def test_the_workaround_gives_the_right_result(name):
    assert is_right(*FAULTS[name][1:])


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_still_there(name, monkeypatch):
    bare = dataclasses.replace(compiler.find_target("cpu", None), workarounds=(), last=())
    monkeypatch.setattr(compiler, "find_target", lambda *_: bare)
    assert not is_right(*FAULTS[name][1:])
