"""A compile that crashes, is stopped, or runs out of disk."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import python, small_model

import opkiln
from opkiln.lowering import cache, iree

X = np.float32([1, 2])


def stand_in(folder, commands):
    """A program that does this in place of IREE's compiler, for the folder that IREE_TOOL_PATH names."""
    (folder / "iree-compile").write_text(f"#!/bin/sh\n{commands}\n")
    (folder / "iree-compile").chmod(0o700)
    return str(folder)


def reproduce(error):
    tools = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        str(error).splitlines()[-1], shell=True, env=os.environ | tools, capture_output=True, text=True
    )


@pytest.mark.parametrize(("name", "message"), [("SEGV", "crashed .Segmentation fault"), ("KILL", "lack of memory")])
def test_a_crash_is_an_error_with_a_private_reproducer(compiles, tmp_path, monkeypatch, name, message):
    with monkeypatch.context() as patch, pytest.raises(opkiln.Error, match=message) as caught:
        patch.setenv("IREE_TOOL_PATH", stand_in(tmp_path, f"ulimit -c 0; printf half; kill -{name} $$"))
        opkiln.compile(lambda x: x + 1, X)
    kept = {path.suffix: path.stat().st_mode & 0o777 for path in cache.folder().iterdir()}
    assert kept == {".mlirbc": 0o600, ".flags": 0o600} and len(cache.sizes()) == 2
    assert reproduce(caught.value).returncode == 0
    assert opkiln.compile(lambda x: x + 1, X)(X).tolist() == [2, 3]


def test_a_failed_link_points_at_the_temporary_folder(compiles, tmp_path, monkeypatch):
    monkeypatch.setenv("IREE_TOOL_PATH", stand_in(tmp_path, "echo 'Linking failed; escaped command' >&2; exit 1"))
    with pytest.raises(opkiln.Error, match="is full; TMPDIR"):
        opkiln.compile(lambda x: x + 1, X)


def test_a_reproducer_reproduces(compiles, monkeypatch, tmp_path):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "it's a cache"))
    flags = ['--iree-hal-target-device=#hal.device.target<"no such device", []>']
    with pytest.raises(opkiln.Error, match="no such device") as caught:
        iree.compile_bytecode(opkiln.lower(lambda x: x + 1, X).bytecode, flags)
    assert "no such device" in reproduce(caught.value).stderr
    monkeypatch.setenv("OPKILN_CACHE_MIB", "1")
    with pytest.raises(opkiln.Error, match="No reproducer was kept"):
        iree.compile_bytecode(b"?" * (2 << 20), [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_compile_leaves_nothing_behind(compiles, tmp_path, number):
    model, out, scratch = small_model()[0].save(tmp_path / "m.pb"), tmp_path / "out", tmp_path / "scratch"
    out.mkdir(), scratch.mkdir(), (out / "m.vmfb").write_text("old")
    os.mkfifo(started := tmp_path / "started")
    tools = stand_in(tmp_path, f'touch "$TMPDIR/x.o"; echo $$ > {shlex.quote(str(started))}; exec sleep 600')
    command = [sys.executable, "-m", "opkiln", "compile", model, "--input", "x=1x6x6x2", "-o", out / "m.vmfb"]
    process = subprocess.Popen(
        command,
        env=os.environ | {"IREE_TOOL_PATH": tools, "TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        # A shell's background jobs ignore Ctrl-C, and so would this.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    compiler = int(started.read_text())
    try:
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=60)[1] and process.returncode
        if number != signal.SIGKILL:
            assert not [*scratch.iterdir(), *cache.folder().iterdir()] and has_ended(compiler)
    finally:
        if not has_ended(compiler):
            os.kill(compiler, signal.SIGKILL)
    assert [path.read_text() for path in out.iterdir()] == ["old"]
    assert opkiln.compile(opkiln.import_graph(model, {"x": (1, 6, 6, 2)})) and len(compiles) == 1
    assert [path.suffix for path in cache.folder().iterdir()] == [".bin"]


def has_ended(pid):
    with suppress(FileNotFoundError), open(f"/proc/{pid}/stat") as status:  # noqa: PTH123
        return status.read().split()[2] == "Z"
    return True


def test_a_full_disk_leaves_the_old_module_and_a_clean_cache(compiles, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "m.vmfb").write_text("old")
    script = """
        import resource, sys, numpy as np, opkiln
        weights = np.arange(1 << 18, dtype=np.float32)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
        module = opkiln.compile(lambda x: x + weights, weights)
        assert np.array_equal(module(weights), 2 * weights)
        try:
            module.save(sys.argv[1])
        except opkiln.Error as error:
            print(error)
    """
    assert "m.vmfb: File too large" in python(script, out / "m.vmfb").stdout
    assert [path.read_text() for path in out.iterdir()] == ["old"] and not list(cache.folder().iterdir())
