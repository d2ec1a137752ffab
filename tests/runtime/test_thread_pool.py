"""The threads that share a kernel's items with its caller."""

import ctypes
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import ONES, assert_close, iree_run_module, normal, python

import opkiln
from opkiln import raw_ops
from opkiln.lowering.kernels.cpu.executable import Job
from opkiln.runtime import devices

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the thread pool")
WORD = ctypes.c_int64
CALLERS_SCRATCH = 64


def fork(size, body, items, threads, grain=1):
    """Hand a Python function to a thread pool, as a kernel hands its body."""
    pool, callback = devices.pool(size), ctypes.CFUNCTYPE(None, *[WORD] * 4)(lambda _, *rest: body(*rest))
    address = ctypes.cast(callback, ctypes.c_void_p).value
    job = Job(WORD.from_address(pool).value, pool, address, 0, CALLERS_SCRATCH, items, threads, grain)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(job.fork)((WORD * len(job))(*job))


@pytest.mark.parametrize("size", [1, 2, 7])
def test_each_item_is_done_once(size):
    def jobs(seed):
        for items, threads, grain in np.random.default_rng(seed).integers(1, (200, 20, 12), (300, 3)).tolist():
            done = []
            fork(size, lambda _, start, stop, done=done: done.append(range(start, stop)), items, threads, grain)
            assert all(done) and sorted(item for part in done for item in part) == list(range(items))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(jobs, range(3)))


def test_sleepers_wake_and_have_scratch_of_their_own():
    for _ in range(3):
        meeting, seen = threading.Barrier(5, timeout=60), []

        def body(scratch, start, stop, meeting=meeting, seen=seen):
            meeting.wait()
            # The workers outlast the caller's watch, so it sleeps too.
            time.sleep(0 if scratch == CALLERS_SCRATCH else 0.01)
            seen.append(scratch)

        fork(5, body, items=5, threads=100)
        assert len(seen) == 5 and min(np.diff(sorted(seen))) >= 1 << 20 and not any(at % 64 for at in seen)
        time.sleep(0.01)


def test_the_others_take_over_from_a_thread_that_is_held_up():
    done, is_last = [], threading.Event()

    def body(scratch, start, stop):
        if start == 0:
            is_last.wait(60)
        done.append(start)
        if stop == 50:
            is_last.set()

    fork(2, body, items=100, threads=100)
    assert done.index(0) > done.index(25)


def layers(ops, x):
    for _ in range(3):
        x = ops.Relu(features=ops.Conv2D(input=x, filter=normal(3, 3, 24, 24) / 16, strides=ONES, padding="SAME"))
    return x


@pytest.mark.parametrize("batch", [3, None])
def test_any_threads_give_the_same_bits(batch, tmp_path):
    x, path = normal(3, 21, 19, 24), tmp_path / "m.vmfb"
    alone = opkiln.compile(lambda x: layers(raw_ops, x), opkiln.TensorSpec((batch, 21, 19, 24)), threads=1)
    alone.save(path)
    assert alone.manifest.team
    assert_close(alone(x), layers(opkiln.reference, x))
    assert np.array_equal(iree_run_module(path, [x], 1, tmp_path)[0], alone(x))
    modules = [opkiln.load(path, threads=threads) for threads in (2, 3, 3, 16)]

    def call(i):
        scaled = x * np.float32(1 + i)
        return np.array_equal(modules[i % 4](scaled), alone(scaled))

    with ThreadPoolExecutor(3) as pool:
        assert all(map(call, range(200))) and all(pool.map(call, range(200)))


def test_workers_treat_subnormal_numbers_as_the_caller_does():
    x = np.full((20_000, 64), 1e-40, np.float32)
    module = opkiln.compile(lambda x: raw_ops.MatMul(a=x, b=np.eye(64, dtype=np.float32) * 2**30), x, threads=4)
    assert module.manifest.team and not any(module(x).any() for _ in range(20))


def test_work_that_is_left_to_iree_gets_its_workers():
    x = normal(2000, 512)
    manifest = opkiln.lower(lambda x: raw_ops.TopKV2(input=raw_ops.Cast(x=x, DstT="float64"), k=400), x).plan()
    assert manifest.executables and manifest.threaded and not manifest.team


def test_one_pool_outlives_its_modules_sleeps_and_starts_anew_in_a_child():
    script = """
        import gc, os, signal, time, numpy as np, opkiln
        from pathlib import Path

        def states():
            tasks = Path("/proc/self/task").iterdir()
            return {task.name: (task / "stat").read_text().rpartition(") ")[2][0] for task in tasks}

        def call(threads):
            module = opkiln.compile(lambda x: opkiln.raw_ops.MatMul(a=x, b=x), x, threads=threads)
            assert (module(x) == 256).all()

        x = np.ones((256, 256), np.float32)
        for _ in range(2):
            signal.alarm(120)
            call(1)
            before = states()
            for _ in range(3):
                call(4)
                gc.collect()
            assert len(workers := states().keys() - before) == 3
            while any(states()[worker] != "S" for worker in workers):
                time.sleep(0.01)
            if pid := os.fork():
                assert os.waitpid(pid, 0)[1] == 0
                break
    """
    python(script)
