"""Modules away from the process and the machine that compiled them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import iree._runtime_libs
import pytest
from helpers import ONES, ROOT, assert_close, iree_run_module, normal, python, small_model
from iree.compiler.tools.binaries import find_tool

import opkiln
from opkiln.runtime import module_file, processor

X = normal(1, 6, 6, 2)
RUNNER = Path(iree._runtime_libs.__file__).with_name("iree-run-module")


def test_the_same_input_gives_the_same_bytes(tmp_path):
    graph, _ = small_model()
    window = {"list": {"i": [1, 2, 2, 1]}}
    for i in range(6):
        graph.node(f"pool{i}", "MaxPool", "y", ksize=window, strides={"list": {"i": ONES}}, padding={"s": b"SAME"})
        graph.node(f"sum{i}", "Add", f"pool{i}", graph.constant(f"bias{i}", normal(4, seed=i)))
    contents = set()
    for seed, name in enumerate(["a", "another földer"]):
        (folder := tmp_path / name).mkdir()
        model = graph.save(folder / f"{name}.pb")
        changes = {"PYTHONHASHSEED": str(seed + 1), "OPKILN_CACHE_DIR": str(folder), "TMPDIR": str(folder)}
        # As in an install whose path has a space, which IREE would pass to a shell.
        (folder / "iree-lld").symlink_to(find_tool("iree-lld"))
        changes["IREE_TOOL_PATH"] = str(folder)
        command = [sys.executable, "-m", "opkiln", "compile", model, "--input", "x=?x6x6x2", "-o", f"{name}.vmfb"]
        subprocess.run(command, cwd=folder, env=os.environ | changes, check=True)
        contents.add((folder / f"{name}.vmfb").read_bytes())
    assert len(contents) == 1


@pytest.fixture(scope="module")
def crossed(tmp_path_factory):
    """The small model for each processor."""
    folder = tmp_path_factory.mktemp("crossed")
    graph = opkiln.import_graph(small_model()[0].save(folder / "m.pb"), {"x": X})
    for arch in ("x86-64-v3", "x86-64-v4", "aarch64"):
        opkiln.compile(graph, arch=arch).save(folder / arch)
        assert module_file.read(folder / arch)[1].arch == arch
    return folder


def test_cross_compiled_code_is_for_its_machine(crossed):
    for arch, elf_machine in [("x86-64-v3", 62), ("x86-64-v4", 62), ("aarch64", 183)]:
        content = (crossed / arch).read_bytes()
        assert content[content.index(b"\x7fELF") + 18] == elf_machine


@pytest.mark.skipif(
    processor.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86-64"
)
def test_irees_own_runner_refuses_the_wrong_processor(crossed, tmp_path):
    haswell = ["qemu-x86_64", "-cpu", "Haswell", RUNNER]
    assert_close(iree_run_module(crossed / "x86-64-v3", [X], 1, tmp_path, haswell), small_model()[1](X))
    for cpu, arch, message in [
        ("Haswell", "x86-64-v4", "compiled for x86-64-v4, but this processor lacks avx512f"),
        ("Nehalem", "x86-64-v3", "compiled for x86-64-v3, but this processor lacks avx2"),
        ("Haswell", "aarch64", "arm_64"),
    ]:
        flags = [f"--module={crossed / arch}", "--function=main", "--input=1x6x6x2xf32=1"]
        done = subprocess.run(["qemu-x86_64", "-cpu", cpu, RUNNER, *flags], capture_output=True, text=True)
        assert 0 < done.returncode < 128 and message in done.stderr


def test_saving_over_a_private_module_keeps_it_private(crossed, tmp_path):
    (path := tmp_path / "private.vmfb").touch(0o600)
    opkiln.Module(*module_file.read(crossed / "aarch64")[:2]).save(path)
    assert path.stat().st_mode & 0o777 == 0o600 and path.read_bytes() == (crossed / "aarch64").read_bytes()


def test_the_dask_example_runs_and_listens_only_on_loopback():
    pytest.importorskip("distributed", reason="needs the dask extra")
    script = """
        import runpy, sys, distributed, psutil
        close = distributed.Client.close

        def showing_sockets(client, *arguments, **options):
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                for link in process.net_connections():
                    if link.status == "LISTEN":
                        print("listens on", link.laddr.ip)
            return close(client, *arguments, **options)

        distributed.Client.close = showing_sockets
        runpy.run_path(sys.argv[1], run_name="__main__")
    """
    lines = python(script, ROOT / "examples/dask_cluster.py").stdout.splitlines()
    assert "float32[200, 28, 28, 3]" in lines[0] and "float32[1, 996, 1497, 3]" in lines[1]
    assert set(lines[2:]) == {"listens on 127.0.0.1"}
