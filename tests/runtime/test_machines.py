"""What a process learns of the machine and the runtime under it."""

import dataclasses
import math
import os
import sys

import numpy as np
import pytest
from helpers import iree_run_module, python

import opkiln
from opkiln import compiler, raw_ops
from opkiln.errors import UnsupportedError
from opkiln.runtime import devices, processor, quotas, session

X = np.arange(6, dtype=np.float32)
VERSION_1 = {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/a.slice/b:c\n", {"a.slice/cpu.max": "200000 100000\n", "a.slice/b:c/cpu.max": "max 100000\n"}, 2),
        ("0::/a/b\n", {"a/cpu.max": "400000 100000\n", "a/b/cpu.max": "50000 100000\n", "z/cpu.max": "1 9\n"}, 0.5),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/1f\n0::/\n", VERSION_1, 3),
        ("4:cpu,cpuacct:/\n", VERSION_1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, math.inf),
        (None, {}, math.inf),
    ],
    ids=["container", "systemd", "the least", "version 1", "no limit", "no cgroups"],
)
def test_quotas(tmp_path, membership, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert quotas.cores(tmp_path) == cores


@pytest.mark.parametrize(("quota", "nodes", "workers"), [(math.inf, 1, 0), (math.inf, 2, 8), (2.5, 2, 3)])
def test_iree_chooses_its_workers_only_where_it_sees_the_whole_machine(monkeypatch, quota, nodes, workers):
    monkeypatch.setattr(quotas, "cores", lambda: quota)
    for name, count in {"allowed_cores": 16, "physical_cores": 8, "memory_nodes": nodes}.items():
        monkeypatch.setattr(processor, name, lambda count=count: count)
    monkeypatch.setattr(devices, "_cpu", lambda threads, pid: threads)
    assert devices.cpu(None) == workers


def reshaped(x):
    return raw_ops.Reshape(tensor=x, shape=[2, 3])


def test_a_module_with_no_kernel_can_be_the_first(tmp_path, monkeypatch):
    opkiln.compile(reshaped, X).save(tmp_path / "new")
    assert np.array_equal(iree_run_module(tmp_path / "new", [X], 1, tmp_path), [X.reshape(2, 3)])
    # Users have saved such modules with the check of the processor in them.
    monkeypatch.setattr(compiler, "_MACHINE_CODE", b"")
    opkiln.compile(reshaped, X).save(tmp_path / "old")
    python("import opkiln, sys; assert opkiln.load(sys.argv[1])([0] * 6).shape == (2, 3)", tmp_path / "old")


def test_another_version_of_irees_bytecode(monkeypatch):
    def refuse(*arguments):
        raise ValueError("verifier.c:180: INVALID_ARGUMENT; bytecode version mismatch; runtime supports 17.0")

    module = opkiln.compile(reshaped, X)
    module.manifest = dataclasses.replace(module.manifest, versions={"opkiln": "0.1.0", "iree": "3.9.0"})
    monkeypatch.setattr(session, "loaded", refuse)
    with pytest.raises(UnsupportedError, match=r"IREE 3\.9\.0 compiled .* compile it again"):
        module(X)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a batch class")
def test_an_interrupt_leaves_the_scheduling_class_as_it_was(monkeypatch):
    def interrupted(pid, policy, priority, switch=os.sched_setscheduler):
        switch(pid, policy, priority)
        if policy == os.SCHED_BATCH:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "sched_setscheduler", interrupted)
    with pytest.raises(KeyboardInterrupt):
        devices.politely(lambda: None)
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
