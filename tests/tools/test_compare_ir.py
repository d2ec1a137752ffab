"""scripts/compare_ir.py, between this tree and a copy of it that each test changes."""

import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

# Each change is appended to the copy's `__init__.py`.
RENAME_KERNELS = """
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
import opkiln.compiler

def rename(kernel):
    kernel.name = f"renamed_{getattr(kernel, 'name', '')}"
    for subclass in kernel.__subclasses__():
        rename(subclass)

rename(CpuKernel)
"""
CHANGE_ONE_WEIGHT = """
from opkiln import raw_ops
conv2d = raw_ops.Conv2D

def changed(*, filter, **others):
    if hasattr(filter, "flat"):
        filter = filter.copy()
        filter.flat[-1] += 1
    return conv2d(filter=filter, **others)

raw_ops.Conv2D = changed
"""


@pytest.fixture
def compare(tmp_path):
    def run(change, *options):
        for folder in ("api", "dialects", "lowering", "runtime", "conformance", "tools"):
            shutil.copytree(ROOT / folder, tmp_path / folder)
        with (tmp_path / "api/__init__.py").open("a") as stream:
            stream.write(change)
        command = [sys.executable, ROOT / "scripts/compare_ir.py", tmp_path, "--op=Conv2D", "--only=seed*", *options]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_trees_that_differ_only_in_names_are_the_same(compare):
    done = compare(RENAME_KERNELS, "--cases=4")
    assert (done.returncode, done.stdout) == (0, "cpu: 4 same\nvulkan: 4 same\ncuda: 4 same\n"), done.stderr


def test_one_changed_weight_is_a_difference(compare):
    done = compare(CHANGE_ONE_WEIGHT, "--cases=4", "--target=cpu")
    assert done.returncode == 1 and "differs on cpu" in done.stdout
    assert "+++ working tree" in done.stdout and max(map(len, done.stdout.splitlines())) < 1000


def test_comparing_nothing_is_an_error(compare):
    done = compare("", "--only=no-such-case")
    assert done.returncode == 2 and "no IR was compared" in done.stderr
