"""Every op on every back end. `pytest tests/conformance/test_conformance.py -k "cpu-Conv2D]"` checks one."""

import inspect
import re
from pathlib import Path

import pytest
from gpu_helpers import cuda_for_children
from helpers import FLOAT_ARCHS, OLDER_ARCHS

import opkiln
from opkiln.conformance import cases, matrix, report, runner
from opkiln.conformance.cases.elementwise import GENERATORS as ELEMENTWISE
from opkiln.conformance.outcomes import Backend, Result, pooled
from opkiln.conformance.workers import Pool
from opkiln.dialects.tensorflow.ops import OPS

SIGNED_SUM = "QuantizedConv2DWithBiasSignedSumAndReluAndRequantize"
HEADLINE = ["XlaConv", "XlaSplitND", SIGNED_SUM, "FusedResizeAndPadConv2D", "Conv2DBackpropFilter"]
WITH_KERNELS = [
    *HEADLINE,
    "Conv2D",
    "MatMul",
    "MaxPool",
    "MaxPoolGrad",
    "TopKV2",
    "QuantizedConv2DWithBiasAndRequantize",
]
# These take the kernels of the other quantized products, with fewer or the same steps after them.
SAME_PRODUCTS = {op for op in OPS if re.match("Quantized(Conv2D|DepthwiseConv2D|MatMul).*(Bias|And)", op)} - {
    *WITH_KERNELS,
    "QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize",
    "QuantizedMatMulWithBiasAndReluAndRequantize",
}
# Each case of these takes over a second to compile, and they share most of their code.
SLOW_TO_COMPILE = {op for op in OPS if re.match("Stateless|.*FFT.D", op)}
RECORDED = sorted(path.stem for path in Path(cases.__file__).with_name("recorded").glob("*.npz"))
# Their open cases met limits of Vulkan: a cast from uint32 to bfloat16, and 128 bytes of push constants.
OPEN_ON_VULKAN = ("Cast", "MaxPool3DGrad")
# Neighbours share modules, which saves most of the time, so pytest-xdist has to keep them together.
GROUPS = {op: index // 12 for index, op in enumerate(sorted(OPS))}


def layer_sized(op):
    """Recorded cases and edges are small."""
    return list(cases.drawn(op, 2))[1]


def is_among(op, step):
    """What is slow to compile is done for the ops with kernels, and for every so many of the others."""
    return op in WITH_KERNELS or (sorted(OPS).index(op) % step == 0 and op not in SLOW_TO_COMPILE)


def opened(op, step):
    return cases.opened(op, is_among(op, step))


def cpu_cases(op):
    if op in SLOW_TO_COMPILE:
        return [*list(cases.recorded(op))[:2], *cases.rejected(op)]
    is_repeat = op in SAME_PRODUCTS or (op in ELEMENTWISE and not is_among(op, 2))
    if op in RECORDED and not is_among(op, 2):
        drawn = []
    else:
        drawn = [next(cases.drawn(op, 1)) if is_repeat else layer_sized(op)]
    return [*cases.recorded(op), *cases.edges(op), *drawn, *opened(op, 8), *cases.rejected(op)]


def edges(op, *names):
    return [case for case in cases.edges(op) if case.name.removeprefix("edge-") in names]


def vulkan_cases(op):
    open_cases = opened(op, 1 if op in OPEN_ON_VULKAN else 16)
    if op in SAME_PRODUCTS or not is_among(op, 10):
        return [*cases.drawn(op, 1), *edges(op, "not-finite", "extreme-codes"), *open_cases]
    found = [case for case in cases.edges(op) if case.name not in ("edge-ones", "edge-empty-batch")]
    return [*found, layer_sized(op), *open_cases]


def cuda_cases(op):
    """Small cases, for the most part, since the emulator takes seconds for a layer."""
    if op in WITH_KERNELS:
        return [*cases.drawn(op, 2), *cases.edges(op), *opened(op, 1)]
    return [*cases.drawn(op, 1), *opened(op, 20)]


# The part of `opkiln conformance` that fits CI's time.
SUITES = {"cpu": cpu_cases, "vulkan": vulkan_cases, "cuda": cuda_cases}


def failures(suite, backend):
    outcomes = pooled(runner.run(suite, backend))
    assert len(outcomes) >= len(suite) > 0
    return [str(outcome) for outcome in outcomes if not outcome.passed]


@pytest.fixture(scope="module")
def outcomes_of(request):
    """Gives an op's outcomes on a target, which are found along with those of the selected ops in its group."""
    selected = [item.callspec.params for item in request.session.items if item.originalname == "test_op"]
    known = {}

    def outcomes(target, op):
        if (target, GROUPS[op]) not in known:
            ops = [each["op"] for each in selected if (each["target"], GROUPS[each["op"]]) == (target, GROUPS[op])]
            backend = matrix.settled(Backend(target), pool)
            known[target, GROUPS[op]] = matrix.run(ops, [backend], SUITES[target], pool)
        return [outcome for outcome in known[target, GROUPS[op]] if outcome.op == op]

    with cuda_for_children(), Pool(1, seconds=300) as pool:
        yield outcomes


@pytest.mark.parametrize(
    ("target", "op"),
    [
        pytest.param(target, op, marks=pytest.mark.xdist_group(f"{target}{group}"))
        for target in SUITES
        for op, group in GROUPS.items()
        # Lavapipe is slow to compile shaders, and the emulator runs the same kernels.
        if target != "vulkan" or group % 2 == 0 or op in (*WITH_KERNELS, *OPEN_ON_VULKAN)
    ],
)
def test_op(target, op, outcomes_of):
    """With no GPU, CUDA is emulated, and its PTX also assembled where ptxas is on the PATH."""
    outcomes = outcomes_of(target, op)
    assert outcomes
    if any(outcome.failed for outcome in outcomes):
        pytest.fail(report.text(outcomes), pytrace=False)
    if not any(outcome.result in (Result.PASS, Result.COMPILED) for outcome in outcomes):
        pytest.skip(f"{outcomes[0].result}: {outcomes[0].detail}")


def test_layer_sized_cases_compile_for_cuda():
    """IREE picks its tiles by size, so a small case does not show that a large one compiles."""
    suite = [
        layer_sized(op)
        for op in sorted(OPS.keys() - {*ELEMENTWISE, *SAME_PRODUCTS, *WITH_KERNELS, *SLOW_TO_COMPILE})[::4]
    ]
    outcomes = list(runner.run(suite, Backend("cuda", "sm_90", runs=False)))
    assert len(outcomes) >= len(suite) and not [str(outcome) for outcome in outcomes if outcome.failed]


def test_every_op_has_a_reference_and_cases():
    assert set(OPS) == set(cases.GENERATORS) == set(opkiln.reference.__all__)
    assert set(HEADLINE) <= set(RECORDED) <= set(OPS)


@pytest.mark.parametrize("op", RECORDED)
def test_reference_matches_tensorflow(op):
    outcomes = [
        outcome
        for case in cases.recorded(op)
        if case.expected is not None
        for outcome in runner.judge([case], cases.Case.from_reference(op, "", case.arguments).expected, Backend())
    ]
    assert outcomes
    assert not [str(outcome) for outcome in pooled(outcomes) if not outcome.passed]


@pytest.mark.parametrize("op", WITH_KERNELS)
def test_generated_kernels(op):
    assert not failures([*list(cases.drawn(op, 16))[2:], *cases.opened(op, 2, seed=1)], Backend())


@pytest.mark.parametrize(
    ("op", "plan"),
    [
        ("Conv2D", "winograd"),
        ("Conv2DBackpropFilter", "F("),
        ("Conv2DBackpropInput", "winograd"),
        ("MatMul", "paired"),
        ("FusedResizeAndPadConv2D", "paired"),
        ("QuantizedConv2DAndReluAndRequantize", "F(4x4"),
    ],
)
def test_layers_reach_the_rarer_kernels(op, plan, any_zen):
    suite = list(cases.layers(op))
    assert plan in str(runner.lower_cases(suite[:1]).plan(arch="znver5").layers)
    assert not failures(suite, Backend(arch="znver5" if plan == "paired" else None))


@pytest.mark.parametrize("op", HEADLINE)
def test_on_irees_own_code_generator(op):
    assert not failures([*cases.recorded(op), *cases.drawn(op, 4, seed=1)], Backend(kernels=False))


@pytest.mark.parametrize("arch", OLDER_ARCHS)
def test_on_older_instruction_sets(arch):
    suite = [case for op in WITH_KERNELS for case in cases.drawn(op, 4, seed=2)]
    if arch not in FLOAT_ARCHS:  # Only its kernels for integers differ from this processor's.
        suite = [case for case in suite if any(x.dtype.kind in "iu" for x in case.data.values())]
    assert not failures(suite, Backend(arch=arch))


def test_signatures_show_tensorflows_keywords():
    assert str(inspect.signature(opkiln.raw_ops.XlaSplitND)) == "(*, input, N, num_splits, paddings=(), name=None)"
