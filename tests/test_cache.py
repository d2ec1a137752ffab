import subprocess
import sys

import numpy as np
import pytest

import opkiln
from opkiln.lowering import cache, iree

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


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-40], lambda old: b"x" + old[1:]])
def test_a_damaged_entry_is_a_miss(compiles, damage):
    cache.fetch(KEY, lambda: b"first" * 20)
    (entry,) = cache.folder().glob("*.bin")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch(KEY, lambda: b"second") == b"second" == cache.fetch(KEY, lambda: b"third")
    assert entry.stat().st_mode & 0o077 == 0


def test_a_cache_that_cannot_be_written_is_no_error(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cache.fetch(KEY, lambda: b"made") == b"made"


def test_processes_share_one_compile(compiles):
    script = (
        "import os, time; from opkiln.lowering import cache;"
        "print(cache.fetch('key', lambda: time.sleep(1) or str(os.getpid()).encode()))"
    )
    workers = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(4)]
    assert len({worker.communicate()[0] for worker in workers}) == 1
    assert all(worker.returncode == 0 for worker in workers)
