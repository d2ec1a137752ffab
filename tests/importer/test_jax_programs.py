"""Imported StableHLO gives what JAX gives, and leaves its arguments alone."""

import re

import numpy as np
import pytest
from gpu_helpers import first_device
from helpers import normal

import opkiln
from opkiln.runtime.memory import aligned_copy

jax = pytest.importorskip("jax", reason="needs the `models` extra")
from jax_programs import POLYMORPHIC, PROGRAMS, TABLE  # noqa: E402

ON_VULKAN = [name for name in PROGRAMS if re.search("scatter of [rw]|scatter in|^casts$|^real|max pool", name)]
WITH_AN_OPEN_BATCH = [
    *("scatter of rows", "scatter of columns", "scatter in a loop", "max pool's gradient", "pools of other dtypes"),
    *("scan along a second axis", "update of columns", "layers in a loop", "barrier"),
]


def imported(folder, function, *arrays, is_open=False):
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    if is_open:
        specs[0] = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *specs[0].shape[1:]), specs[0].dtype)
    (folder / "m").write_text(jax.export.export(jax.jit(function, keep_unused=True))(*specs).mlir_module())
    return opkiln.import_graph(folder / "m")


def polymorphic(folder, name, **options):
    function, shape, _ = POLYMORPHIC[name]
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    (folder / "m").write_text(jax.export.export(jax.jit(function))(spec).mlir_module())
    return opkiln.compile(opkiln.import_graph(folder / "m"), **options)


def assert_as_jax(results, function, *arrays):
    for got, want in zip(results, map(np.asarray, jax.tree.leaves(jax.jit(function)(*arrays))), strict=True):
        is_exact = want.dtype.kind in "biu"
        limit = 0 if is_exact else 1e-5 * abs(want[abs(want) < 1e4]).max(initial=0)
        np.testing.assert_allclose(got, want, 0 if is_exact else 1e-5, limit, strict=True)


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize(
    ("name", "target", "is_open"),
    [(name, "cpu", False) for name in PROGRAMS]
    + [(name, "cpu", True) for name in WITH_AN_OPEN_BATCH]
    + [(name, "vulkan", False) for name in ON_VULKAN],
)
def test_as_jax(tmp_path, name, target, is_open):
    if target != "cpu":
        first_device(target)
    function, *arrays = PROGRAMS[name]
    # Only aligned arrays are read in place.
    arguments = [aligned_copy(np.asarray(x)) for x in arrays]
    results = opkiln.compile(imported(tmp_path, function, *arrays, is_open=is_open), target=target).run(arguments)
    assert_as_jax(results, function, *arrays)
    np.testing.assert_equal(arguments, arrays)


@pytest.mark.parametrize(("name", "target"), [*((name, "cpu") for name in POLYMORPHIC), ("orders", "vulkan")])
def test_symbolic_dimensions_stay_open(tmp_path, name, target):
    if target != "cpu":
        first_device(target)
    module, (function, _, shapes) = polymorphic(tmp_path, name, target=target), POLYMORPHIC[name]
    for x in (normal(*shape) for shape in shapes):
        assert_as_jax(module.run([x]), function, x)


def test_a_shape_assertion_is_checked_with_its_numbers(tmp_path):
    with pytest.raises(opkiln.Error, match="Division had remainder 1 when computing the value of 'b'"):
        polymorphic(tmp_path, "slices and pads")(normal(5, 7))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jax.lax.linalg.triangular_solve(x[:5], x), "calls 'lapack_strsm"),
        (lambda x: jax.numpy.fft.fft(x, 2053), "stablehlo.fft: .* prime factor 2053; the limit is 2048"),
    ],
)
def test_refusals(tmp_path, function, message):
    with pytest.raises(opkiln.Error, match=message):
        opkiln.lower(imported(tmp_path, function, TABLE))
