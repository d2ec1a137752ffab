import json
import os
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import opkiln
from opkiln.lowering import cache, iree, targets
from opkiln.tools.cli import main

KEY = cache.key_of([b"key"])
X = np.float32([1, 2])


def test_the_key_covers_ir_target_and_versions(compiles, monkeypatch):
    for _ in range(2):
        assert opkiln.compile(lambda x: x + 1, X)(X).tolist() == [2, 3]
    assert len(compiles) == 1
    assert opkiln.compile(lambda x: x + 2, X)(X).tolist() == [3, 4]
    for arch in ("x86-64-v2", "aarch64"):
        opkiln.compile(lambda x: x * 3, X, arch=arch)
    monkeypatch.setattr(iree, "versions", lambda: {"iree": "3.13.0"})
    opkiln.compile(lambda x: x + 1, X)
    assert len(compiles) == 5


def test_mended_code_has_its_own_entry(compiles):
    bytecode, flags, seen = opkiln.lower(lambda x: x + 1, X).bytecode, targets.CPUS["x86-64-v2"].flags, []
    for patch in (None, *[lambda halfway: seen.append(halfway) or halfway] * 2):
        assert b"\x7fELF" in iree.compile_bytecode(bytecode, flags, patch)
    assert (len(compiles), len(seen)) == (3, 1)


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-40], lambda old: b"x" + old[1:]])
def test_a_damaged_entry_is_a_miss(compiles, damage):
    cache.fetch(KEY, lambda: b"first" * 20)
    (entry,) = cache.folder().glob("*.bin")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch(KEY, lambda: b"second") == b"second" == cache.fetch(KEY, lambda: b"third")
    assert entry.stat().st_mode & 0o077 == 0


def test_processes_share_one_compile_and_leave_no_lock(compiles):
    script = (
        "import os, sys, time; from opkiln.lowering import cache;"
        "print(cache.fetch(sys.argv[1], lambda: time.sleep(1) or str(os.getpid()).encode()))"
    )
    workers = [subprocess.Popen([sys.executable, "-c", script, KEY], stdout=subprocess.PIPE) for _ in range(4)]
    assert len({worker.communicate()[0] for worker in workers}) == 1
    assert all(worker.returncode == 0 for worker in workers)
    assert [path.suffix for path in cache.folder().iterdir()] == [".bin"]
    assert cache.folder().stat().st_mode & 0o077 == 0


def test_an_entry_that_another_user_could_have_placed_is_a_miss(compiles, monkeypatch):
    entry, other = cache.folder() / f"{KEY}.bin", cache.key_of([b"other"])
    cache.fetch(other, lambda: b"renamed")
    entry.with_stem(other).rename(entry)
    assert cache.fetch(KEY, lambda: b"writable") == b"writable"
    entry.chmod(0o666)
    assert cache.fetch(KEY, lambda: b"foreign") == b"foreign"
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert cache.fetch(KEY, lambda: b"mine") == b"mine"


def test_the_least_recently_used_entries_go_first(compiles, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_MIB", "1")
    keys = [cache.key_of([bytes([i])]) for i in range(5)]
    for age, key in enumerate(keys[:3]):
        cache.fetch(key, lambda: bytes(300_000))
        os.utime(cache.folder() / f"{key}.bin", (age, age))
    assert cache.fetch(keys[0], bytes) == bytes(300_000)
    cache.fetch(keys[3], lambda: bytes(300_000))
    assert len(cache.fetch(keys[4], lambda: bytes(2 << 20))) == 2 << 20
    assert {path.stem for path in cache.folder().iterdir()} == {keys[0], keys[2], keys[3]}
    monkeypatch.setattr(cache, "_MOST_FILES", 3)  # While an entry is made, its lock is one.
    cache.fetch(KEY, bytes)
    assert len(cache.sizes()) == 2


def test_the_limit_can_turn_the_cache_off(compiles, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_MIB", "0")
    assert cache.fetch(KEY, lambda: b"made") == b"made" and not cache.folder().exists()
    monkeypatch.setenv("OPKILN_CACHE_MIB", "2GB")
    with pytest.raises(opkiln.Error, match="OPKILN_CACHE_MIB must be a whole number"):
        cache.fetch(KEY, bytes)


def test_clearing_spares_other_files(compiles):
    cache.fetch(KEY, lambda: b"code")
    (cache.folder() / "weights.bin").touch()
    shown = [json.loads(CliRunner().invoke(main, ["cache", "--json", *flags]).output) for flags in ([], ["--clear"])]
    assert [(state["files"], state["bytes"]) for state in shown] == [(1, 36), (0, 0)]
    assert [path.name for path in cache.folder().iterdir()] == ["weights.bin"]


def test_a_home_that_cannot_be_written_is_no_error(monkeypatch, tmp_path):
    # Permissions do not stop root, but a file in place of a folder does.
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("OPKILN_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache.folder().is_relative_to(tmp_path)
    assert opkiln.compile(lambda x: x + 1, X)(X).tolist() == [2, 3] and not cache.sizes()
