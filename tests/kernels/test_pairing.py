"""Products in pairs are as exact as the plain sum, whatever the sizes of inputs and weights."""

import random

import numpy as np
import pytest
from helpers import ONES, assert_close, check, normal, xla_conv

import opkiln
from opkiln import raw_ops
from opkiln.conformance import cases, runner
from opkiln.lowering import targets
from opkiln.lowering.kernels.cpu import search

on_each_design = pytest.mark.parametrize("arch", ["znver4", "znver5"])
runs_anywhere = pytest.mark.usefixtures("any_zen")
ROWS, DEPTH, OUTPUTS = 203, 301, 250
SPREAD = np.float32(10 ** np.random.default_rng(0).uniform(-6, 6, DEPTH))


def kernel_of(function, *specs):
    return opkiln.lower(function, *specs).plan(arch="znver5").layers[0].kernel


def product(weights, arch, rows=ROWS, kernel="paired"):
    module = opkiln.compile(lambda x: raw_ops.MatMul(a=x, b=weights), opkiln.TensorSpec((rows, DEPTH)), arch=arch)
    assert module.manifest.layers[0].kernel == kernel
    return module


@pytest.fixture
def always_paired(monkeypatch):
    def best(job, may_transform, may_pair):
        return search.fastest(search._paired(job.plain)) if may_pair else search.best_direct(job.plain)

    monkeypatch.setattr(search, "best_convolution", best)
    monkeypatch.setattr(search, "_LEAST_PAIRED_TILES", 1)


@on_each_design
def test_only_its_own_design_takes_it_by_default(arch):
    features = set(targets.CPUS[arch].features)
    assert targets.find("cpu", None, "x86_64", features).arch == "x86-64-v4-vnni"
    assert targets.find("cpu", None, "x86_64", features | {f"zen{arch[-1]}"}).arch == arch


def test_what_must_be_exact_is_summed_plainly():
    def dot(weights, precision="DEFAULT"):
        numbers = opkiln.DotDimensionNumbers("ij", "jk")
        config = opkiln.PrecisionConfig(precision, precision)
        return lambda x: raw_ops.XlaDot(lhs=x, rhs=weights, dimension_numbers=numbers, precision_config=config)

    x, dense, infinite = normal(200, 256), normal(256, 256), normal(256, 256)
    infinite[3, 4] = np.inf
    assert kernel_of(dot(dense), x) == "paired"
    assert kernel_of(dot(dense, "HIGHEST"), x) == "direct"
    for weights in (np.eye(256), np.triu(dense), np.kron(np.eye(2), normal(128, 128)), dense * 0, dense**0, infinite):
        assert kernel_of(dot(weights.astype(np.float32)), x) == "direct"


@runs_anywhere
@on_each_design
@pytest.mark.parametrize(
    ("inputs", "kernel"),
    [(1, "paired"), (SPREAD**0.08, "paired"), (SPREAD, "direct")],
    ids=["like", "unlike", "far apart"],
)
def test_each_row_and_column_is_right_at_its_own_scale(arch, inputs, kernel, always_paired):
    rng = np.random.default_rng(0)
    rows, columns = 10 ** rng.uniform(-24, 24, (ROWS, 1)), 10 ** rng.uniform(-5, 5, OUTPUTS)
    weights = np.float32(normal(OUTPUTS, DEPTH) / inputs).T * np.float32(columns)
    module, spikes = product(weights, arch, kernel=kernel), normal(ROWS, DEPTH)
    spikes[:, 6:8] *= 1e5
    for values in (normal(ROWS, DEPTH), normal(ROWS, DEPTH).clip(0), 100 + normal(ROWS, DEPTH), spikes):
        for x in (np.float32(values * inputs), np.float32(values * inputs * rows / 1e5)):
            got, expected = module(x) / columns, x.astype(np.float64) @ weights / columns
            assert (abs(got - expected).max(1) < 3e-6 * abs(expected).max(1)).all()


@runs_anywhere
@on_each_design
def test_zeros_infinities_and_nans_end_as_in_the_plain_sum(arch, always_paired):
    x, weights = normal(ROWS, DEPTH), normal(DEPTH, OUTPUTS)
    weights[:, 7] = weights[9] = weights[200, 11] = 0
    x[3], x[20, 200], x[41, 0], x[60, 9], x[-1, -1], x[80, 9] = 0, np.inf, np.nan, -np.inf, -np.inf, 1e30
    with np.errstate(invalid="ignore"):
        expected = (x[:, :, None].astype(np.float64) * weights).sum(1)
    got = product(weights, arch)(x)
    assert_close(got, np.float32(expected))
    assert (got[expected == 0] == 0).all() and not np.signbit(got[expected == 0]).any()


@runs_anywhere
@on_each_design
def test_only_the_sums_that_are_too_large_overflow(arch, always_paired):
    x, weights = normal(ROWS, DEPTH), normal(DEPTH, OUTPUTS) * np.float32([1e6, 1e-3] * (OUTPUTS // 2))
    x[5, 7] = 3e38
    got = product(weights, arch)(x)[5]
    assert np.isinf(got[::2]).all()
    np.testing.assert_allclose(got[1::2], x[5, 7] * weights[7, 1::2], rtol=1e-6)


@runs_anywhere
@on_each_design
def test_an_open_batch(arch, always_paired):
    weights = normal(DEPTH, OUTPUTS)
    module = product(weights, arch, rows=None)
    for x in (normal(rows, DEPTH) for rows in (0, 1, 7, 1000)):
        assert_close(module(x), opkiln.reference.MatMul(a=x, b=weights))


@runs_anywhere
@on_each_design
def test_windows_keep_an_infinity_to_themselves(arch, always_paired):
    def layer(ops, x):
        return xla_conv(ops, x, normal(3, 2, 150, 140), lhs_dilation=[2, 2], padding=[[2, 1], [1, 2]])

    x = normal(2, 9, 8, 150)
    x[0, 0, 0, 0] = x[1, 4, 4, 100] = np.inf
    assert check(layer, x, arch=arch).manifest.layers[0].kernel == "paired"


@runs_anywhere
@pytest.mark.parametrize(("op", "arch"), [("XlaConv", "znver5"), ("Conv2D", "znver4"), ("MatMul", "znver5")])
def test_any_candidate(arch, op, pick_kernels):
    picked = []

    def any_paired(options):
        paired = [kernel for kernel in options if getattr(kernel, "tile", None) and kernel.tile.is_paired]
        picked.extend(paired[:1])
        return random.Random(len(picked)).choice(paired or options)

    pick_kernels(any_paired)
    suite = [case for case in cases.drawn(op, 48, seed=5) if case.expected[0].dtype == np.float32]
    assert not [str(outcome) for outcome in runner.run(suite, runner.Backend(arch=arch)) if not outcome.passed]
    assert picked


@runs_anywhere
@on_each_design
def test_an_enlargement(arch):
    def layer(ops, x):
        edges, weights = [[0, 0], [1, 1], [1, 1], [0, 0]], normal(3, 3, 301, 70)
        return ops.FusedResizeAndPadConv2D(
            input=x, size=[60, 95], paddings=edges, filter=weights, mode="REFLECT", strides=ONES, padding="VALID"
        )

    x = normal(2, 15, 30, 301)
    x[0, :3], x[1, 5, 5, 300] = 0, np.nan
    assert "paired" in check(layer, x, arch=arch).manifest.layers[0].detail
