import os
from dataclasses import replace

import pytest
import tiers
from hypothesis import settings

from opkiln.compiler import find_target, runnable_archs
from opkiln.lowering import iree, targets
from opkiln.lowering.kernels import costs
from opkiln.lowering.kernels.cpu import search

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Runs before `-m` selects."""
    tiers.mark_slow(items)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The workers of pytest-xdist share it, or each would compile the same fixtures."""
    own = tmp_path_factory.getbasetemp()
    os.environ["OPKILN_CACHE_DIR"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """A list that grows by one each time IREE's compiler runs, from an empty cache."""
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    calls, run = [], iree.run_compiler
    monkeypatch.setattr(iree, "run_compiler", lambda *args: calls.append(args) or run(*args))
    return calls


@pytest.fixture
def pick_kernels(monkeypatch):
    """Takes a function that picks from the search's options, however slow its pick."""

    def install(pick):
        monkeypatch.setattr(search, "fastest", lambda options, cost=None: pick(list(options)))
        monkeypatch.setattr(costs, "LEAST_WINOGRAD_CYCLES", 0)
        for name in ("best_direct", "best_convolution"):
            monkeypatch.setattr(search, name, getattr(search, name).__wrapped__)

    return install


@pytest.fixture
def any_zen(monkeypatch):
    """Lets this processor run the float kernels of Zen 4 and Zen 5, as LLVM splits vectors that are too wide for it."""
    own = find_target("cpu", None)
    for arch in {"znver4", "znver5"} - set(runnable_archs()):
        monkeypatch.setitem(targets.CPUS, arch, replace(own, arch=arch, unit=targets.CPUS[arch].unit, tuned_for=arch))
