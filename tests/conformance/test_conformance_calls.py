"""On CUDA, conformance judges both IREE's first call and the launcher's later ones."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from gpu_helpers import cuda_for_children

from opkiln.conformance import bundle, cases, exporting, matrix, replay, runner
from opkiln.conformance.outcomes import Backend
from opkiln.conformance.workers import Pool
from opkiln.runtime import gpu_session, launcher

pytestmark = pytest.mark.xdist_group("calls")
CUDA = Backend("cuda", "sm_90")
FAULTS = {
    None: nullcontext,
    "launcher": lambda: mock.patch.object(launcher.Call, "_step", lambda self, command: lambda: 0),
    "iree": lambda: mock.patch.object(gpu_session._Iree, "main", lambda self, views: views),
}


def suite(op):
    return [cases.Case.from_reference(op, "edge-floats", {"x": np.float32([1, -2, 3])})]


def outcomes_with(fault, backend, folder):
    """Runs in a worker. The first is of `opkiln conformance`, and the second of a replay."""
    with FAULTS[fault]():
        return [*runner.run(suite("Neg"), backend), *replay._run(folder, *bundle.read_index(folder), backend)]


@pytest.fixture(scope="module")
def pool():
    with cuda_for_children(), Pool(1) as pool:
        yield pool


@pytest.fixture(scope="module")
def folder(pool, tmp_path_factory):
    exporting.export(folder := tmp_path_factory.mktemp("bundle"), ["Neg"], [matrix.settled(CUDA, pool)], suite, pool, 1)
    return folder


@pytest.mark.parametrize(("fault", "emulated"), [*((fault, False) for fault in FAULTS), ("launcher", True)])
def test_a_fault_in_either_call_fails_a_case(fault, emulated, pool, folder):
    checked, replayed = pool.attempt(outcomes_with, fault, replace(CUDA, emulated=emulated), folder)
    for outcome in (checked, replayed):
        assert outcome.passed == (fault is None)
        assert outcome.detail.startswith("from the second call on") == (fault == "launcher" and not emulated)


def test_a_replay_knows_an_emulated_device(pool, folder):
    (outcome,) = replay.replay(folder)
    assert outcome.passed and outcome.backend == matrix.settled(CUDA, pool)
    assert (outcome.seconds is None) == outcome.backend.emulated
