"""The conformance suite, and that it can fail."""

import inspect

import numpy as np
import pytest

import opkiln
from opkiln.compiler import runnable_archs
from opkiln.conformance import cases, report, runner, tolerances
from opkiln.conformance.runner import Backend, Outcome
from opkiln.dialects import hlo
from opkiln.dialects.ops import OPS
from opkiln.dialects.program import flatten

SIGNED_SUM = "QuantizedConv2DWithBiasSignedSumAndReluAndRequantize"
HEADLINE = ["XlaConv", "XlaSplitND", SIGNED_SUM, "FusedResizeAndPadConv2D", "Conv2DBackpropFilter"]
WITH_KERNELS = [*HEADLINE, "Conv2D", "MatMul", "MaxPool", "QuantizedConv2DWithBiasAndRequantize"]
RECORDED = [op for op in OPS if any(cases.recorded(op))]


def failures(suite, backend):
    outcomes = list(runner.run(suite, backend))
    assert len(outcomes) == len(suite) > 0
    return [str(outcome) for outcome in outcomes if not outcome.passed]


def test_every_op_has_a_reference_and_cases():
    assert set(OPS) == set(cases.DRAWERS) == set(opkiln.reference.__all__)
    assert set(HEADLINE) <= set(RECORDED)


@pytest.mark.parametrize("op", RECORDED)
def test_reference_matches_tensorflow(op):
    for case in cases.recorded(op):
        if case.expected is not None:
            error, detail = tolerances.compare(
                op, flatten(getattr(opkiln.reference, op)(**case.arguments)), case.expected
            )
            assert error <= 1, f"{case}: {detail}"


@pytest.fixture(scope="module")
def outcomes_of(request):
    """An op's outcomes. The selected ops that are next to it share its modules, which saves most of the time."""
    selected = [item.callspec.params["op"] for item in request.session.items if item.originalname == "test_compiled"]
    known = {}

    def outcomes(op):
        if op not in known:
            ops = selected[selected.index(op) :][:6]
            suite = [case for op in ops for case in [*cases.recorded(op), *cases.drawn(op, 8)]]
            results = list(runner.run(suite, Backend()))
            known.update({op: [outcome for outcome in results if outcome.op == op] for op in ops})
        return known[op]

    return outcomes


@pytest.mark.parametrize("op", sorted(OPS))
def test_compiled(op, outcomes_of):
    assert outcomes_of(op)
    assert not [str(outcome) for outcome in outcomes_of(op) if not outcome.passed]


@pytest.mark.parametrize("op", HEADLINE)
def test_on_irees_own_code_generator(op):
    assert not failures([*cases.recorded(op), *cases.drawn(op, 16, seed=1)], Backend(kernels=False))


@pytest.mark.parametrize("op", WITH_KERNELS)
@pytest.mark.parametrize("arch", runnable_archs()[:-1])
def test_on_older_instruction_sets(op, arch):
    assert not failures(list(cases.drawn(op, 8, seed=2)), Backend(arch=arch))


@pytest.mark.parametrize("op", [op for op in sorted(OPS) if op.endswith("Conv2D") or "Pool" in op or op == SIGNED_SUM])
def test_with_an_open_batch(op):
    for case in cases.drawn(op, 10, seed=4):
        specs = [
            opkiln.TensorSpec((None, *x.shape[1:]), x.dtype) if name in ("input", "summand") else x
            for name, x in case.data.items()
        ]

        def call(*tensors, case=case):
            return getattr(opkiln.raw_ops, op)(**case.fed(tensors))

        if op.startswith("Fused") and case.arguments["input"].itemsize == 2:
            with pytest.raises(opkiln.Error, match="give the batch a size"):
                opkiln.compile(call, *specs)
            continue
        results = opkiln.compile(call, *specs).run(list(case.data.values()))
        error, detail = tolerances.compare(op, results, case.expected)
        assert error <= 1, f"{case}: {detail}"


def test_a_flipped_filter_is_caught(monkeypatch):
    convolution = hlo.convolution

    def flipped(lhs, rhs, conv, dtype):
        return convolution(lhs, hlo.reverse(rhs, conv.dimensions.rhs.spatial), conv, dtype)

    monkeypatch.setattr(hlo, "convolution", flipped)
    assert failures(list(cases.drawn("Conv2D", 4)), Backend(kernels=False))


def test_accepting_invalid_input_is_caught():
    (outcome,) = runner.run([cases.Case("Relu", "valid", {"features": np.ones(2, "f")}, None)], Backend())
    assert not outcome.passed


@pytest.mark.parametrize(
    ("op", "got", "expected"),
    [
        ("Conv2D", np.float32([1, 1.0001]), np.float32([1, 1])),
        ("Conv2D", np.float32([1, np.nan]), np.float32([1, 1])),
        ("Conv2D", np.float32([1, np.nan]), np.float32([1, np.inf])),
        ("Conv2D", np.float64([1]), np.float32([1])),
        ("Conv2D", np.float32([[1]]), np.float32([1])),
        ("XlaConv", np.int64([2**62 + 1]), np.int64([2**62])),
        ("XlaSplitND", np.float32([1.0000001]), np.float32([1])),
        (SIGNED_SUM, np.uint8([2] + [0] * 999), np.zeros(1000, np.uint8)),
        (SIGNED_SUM, np.uint8([1] * 11 + [0] * 989), np.zeros(1000, np.uint8)),
    ],
)
def test_tolerances_refuse(op, got, expected):
    assert tolerances.compare(op, [got], [expected])[0] > 1


def test_report_keeps_text_as_text():
    page = report.page([Outcome("Relu", "a", Backend(), 2, "<script>x</script>"), Outcome("Relu", "b", Backend(), 0)])
    assert "&lt;script&gt;" in page and "<script>" not in page and "1 of 2 cases passed" in page


def test_signatures_show_tensorflows_keywords():
    assert str(inspect.signature(opkiln.raw_ops.XlaSplitND)) == "(*, input, N, num_splits, paddings=(), name=None)"
