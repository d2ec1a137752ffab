"""Conformance bundles: exported here, and replayed where there is only IREE's runtime."""

import importlib.metadata
import json
import platform
import shutil
import subprocess
import venv

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import ROOT

from opkiln.conformance import bundle
from opkiln.conformance.outcomes import Result
from opkiln.conformance.replay import replay
from opkiln.errors import FileError
from opkiln.tools.cli import main

EXPORT = ["conformance", "--op", "Pad", "--op", "Relu", "--only", "co*", "--only", "edge-*", "--jobs", "1", "--export"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles") / "my bundle"
    done = CliRunner().invoke(main, [*EXPORT, str(folder)])
    assert done.exit_code == 0, done.output
    return folder


@pytest.fixture
def copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


def bare_python(folder):
    """A new environment with links to the files of NumPy, IREE's runtime and what that requires."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for name in ("numpy", "ml_dtypes", "iree-base-runtime"):
        for file in importlib.metadata.files(name):
            if ".." not in file.parts and file.suffix != ".pyc":
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                (packages / file).symlink_to(file.locate())
    return folder / "bin/python"


@pytest.mark.xdist_group("bundles")
class TestAnExportedBundle:
    def test_replays_with_no_compiler_and_no_opkiln(self, exported, tmp_path):
        python = bare_python(tmp_path / "bare")
        for name in ("opkiln", "iree.compiler", "click"):
            assert subprocess.run([python, "-E", "-c", f"import {name}"], capture_output=True).returncode
        command = [python, "-E", exported / "replay.py", "--json", "--junit", tmp_path / "r.xml"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        cases = json.loads(done.stdout)["cases"]
        assert len(cases) == sum(len(entry.cases) for entry in bundle.read_index(exported)) > 10
        assert all(case["result"] == "pass" and case["seconds"] for case in cases)
        assert (tmp_path / "r.xml").read_text().count("<testcase") == len(cases)

    def test_fails_on_a_wrong_result_and_on_a_damaged_module(self, copy):
        arrays = dict(np.load(copy / "arrays/Relu.npz"))
        arrays["edge-ones/out/0"] += 1
        np.savez(copy / "arrays/Relu.npz", **arrays)
        for module in copy.glob("modules/Pad-*"):
            module.write_bytes(module.read_bytes()[:-9])
        outcomes = replay(copy)
        assert [outcome.case for outcome in outcomes if outcome.op == "Relu" and not outcome.passed] == ["edge-ones"]
        assert all(outcome.failed and "is damaged" in outcome.detail for outcome in outcomes if outcome.op == "Pad")

    def test_of_a_later_format_is_refused(self, copy):
        (copy / "bundle.json").write_text('{"format": 99}')
        with pytest.raises(FileError, match="bundle format 99 is newer"):
            replay(copy)

    def test_is_not_written_over(self, exported):
        done = CliRunner().invoke(main, [*EXPORT, str(exported)])
        assert done.exit_code == 1 and "is not empty" in done.output


@pytest.mark.parametrize(("version", "count"), [(1, 8), (2, 4)])
def test_a_bundle_of_each_format_replays(version, count):
    """It was exported for both kinds of processor, so one half runs and the other has no device."""
    outcomes = replay(ROOT / f"tests/data/bundle{version}")
    own = "aarch64" if platform.machine() in ("aarch64", "arm64") else "x86-64-v2"
    assert len(outcomes) == count
    assert all(o.result is (Result.PASS if o.backend.arch == own else Result.UNAVAILABLE) for o in outcomes)


def test_a_bundle_keeps_the_limit_of_each_element():
    folder = ROOT / "tests/data/bundle2"
    _, expected = bundle.read_arrays(folder, bundle.read_index(folder)[0])
    assert all(tolerance.limits.shape == output.shape for (output,), (tolerance,) in expected)
