"""Memory, launches and DLPack on CUDA. Where there is no such device, the last test runs the others emulated."""

import ctypes
import gc
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from gpu_helpers import first_device
from helpers import ONES, assert_close, normal, python

import opkiln
from opkiln import raw_ops, signature
from opkiln.errors import BackendError
from opkiln.runtime import connection, cuda, dlpack, gpu_session, gpus, launch_plan, memory

X, W = normal(1, 4, 4, 4), normal(3, 3, 4, 4) / 6


def layer(ops, x):
    return ops.Tanh(x=ops.Conv2D(input=x, filter=W, strides=ONES, padding="SAME"))


def assorted(ops, x, y):
    """Fills, copies, constants, a workspace, and results that share a buffer or are not computed."""
    joined = ops.ConcatV2(values=[layer(ops, x), y, X], axis=0)
    return joined, ops.Sum(input=joined, axis=1), ops.Pad(input=y, paddings=[[1, 2], *[[0, 0]] * 3]), ops.Neg(x=y), x, X


def compiled(function, *specs):
    return opkiln.compile(lambda *xs: function(raw_ops, *xs), *specs, target="cuda", arch="sm_60")


@pytest.fixture
def gpu():
    return first_device("cuda")


@pytest.fixture(params=["launcher", "iree"])
def module(request, gpu, monkeypatch):
    monkeypatch.setattr(gpu_session, "CALLS_BEFORE_LAUNCHER", 0 if request.param == "launcher" else None)
    return compiled(layer, X)


class Foreign:
    """Another library's tensor, which shows only DLPack's protocol. `changes` are to its description."""

    def __init__(self, array, **changes):
        self._array, self._changes, self.streams = array, changes, []

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, stream):
        self.streams.append(stream)
        tensor = dlpack.tensor_in(capsule := self._array.__dlpack__())
        for name, value in self._changes.items():
            setattr(tensor, name, value)
        return capsule


def allocated(gpu, what="device_bytes_allocated"):
    return gpu.connect().device.allocator.statistics[what]


def test_a_plan_needs_no_device():
    planner = launch_plan.Planner(compiled(assorted, X, X).code.data)
    plan = planner.plan((X.shape,) * 2, [X.dtype] * 2)
    uploads = b"".join(work.content for work, _ in planner.setup if isinstance(work, launch_plan.Upload))
    launches = [work for work, _ in plan.commands if isinstance(work, launch_plan.Launch)]
    assert X.tobytes() in uploads and len(plan.results) == 6 and launches
    assert all(f".entry {launch.kernel.name}(".encode() in launch.kernel.ptx for launch in launches)


def test_a_launcher_leaves_a_broken_rule_to_iree(gpu):
    module = compiled(lambda ops, x: ops.Neg(x=ops.CheckNumerics(tensor=x, message="look")), X)
    for _ in range(3):
        assert_close(module(X), -X)
        with pytest.raises(ValueError, match="look"):
            module(X * np.float32("nan"))
    assert module._idle[0].launches_directly


def test_a_launcher_takes_over_and_gives_the_same(gpu):
    module, kept = compiled(assorted, X, X), []
    for turn in range(5):
        x, y = X * np.float32(turn + 1), X - np.float32(turn)
        kept.append((module.call_on_device(x, y), assorted(opkiln.reference, x, y)))
        assert module._idle[0].launches_directly == (turn > 0)
    for got, expected in kept:
        assert_close(list(map(np.asarray, got)), list(expected))
    # A result that starts inside its buffer is an argument like any other, to IREE too.
    fresh = compiled(layer, X)
    assert_close(fresh(kept[-1][0][3]), layer(opkiln.reference, kept[-1][1][3]))
    with pytest.raises(opkiln.Error, match="expected shape"):
        module(X[0], X)


def test_each_shape_of_an_open_size_gets_its_own_launches(gpu):
    def function(ops, x):
        return layer(ops, x), ops.Sum(input=ops.Pad(input=x, paddings=[[0, 0], [1, 2], [0, 0], [0, 0]]), axis=2)

    module = compiled(function, opkiln.TensorSpec((None, None, 4, 4), "float32"))
    for turn, shape in enumerate([(1, 4), (3, 5), (2, 1)] * 3):
        x = normal(*shape, 4, 4) + np.float32(turn)
        assert_close(list(module(x)), list(function(opkiln.reference, x)))
    assert all(case.direct for case in module._idle[0]._loaded.cases.values())


def test_a_loop_of_calls_allocates_nothing(gpu):
    module = compiled(layer, X)
    state, expected = module.to_device(X), X
    for turn in range(16):
        if turn == 8:
            before = allocated(gpu), allocated(gpu, "device_bytes_freed")
        state, expected = module.call_on_device(state), layer(opkiln.reference, expected)
        module(X)
    assert (allocated(gpu), allocated(gpu, "device_bytes_freed")) == before
    np.testing.assert_allclose(state, expected, atol=1e-5)


def test_a_module_that_another_thread_drops_gives_its_memory_back(gpu):
    gc.collect()
    gpu.connect().trim()
    before = allocated(gpu) - allocated(gpu, "device_bytes_freed")
    for calls in (0, 3):
        held = [compiled(layer, X)]
        held[0]._idle.append(held[0]._new_session())
        for _ in range(calls):
            held[0](X)
        (thread := threading.Thread(target=held.clear)).start()
        thread.join()
        assert allocated(gpu) - allocated(gpu, "device_bytes_freed") == before


def test_tensors_come_through_dlpack_in_place(module):
    for _ in range(3):
        tensor = Foreign(module.to_device(X))
        assert_close(module(tensor), layer(opkiln.reference, X))
        assert tensor.streams == [1]
    assert opkiln.DeviceArray.borrow(tensor._array.connection, tensor).address == tensor._array.address
    # Kernels could not load from this address four floats at a time.
    shifted = module.to_device(np.roll(np.stack([X, X]), 1))
    shape = (ctypes.c_int64 * 4)(*X.shape)
    assert_close(module(Foreign(shifted, byte_offset=4, ndim=4, shape=shape, strides=None)), module(X))


def test_tensors_that_cannot_be_taken(module):
    array = module.to_device(X)
    for changes, message in (
        (
            {"strides": (ctypes.c_int64 * 4)(64, 1, 4, 16)},
            r"input 'input0': .*must be contiguous, got shape \[1, 4, 4, 4\]",
        ),
        ({"device_id": 1}, "the tensor is on cuda:1, but the module on cuda:0"),
        ({"code": 0}, "expected dtype float32, got int32"),
        ({"bits": 8}, "type 2 with 1 x 8 bits is not supported"),
    ):
        with pytest.raises(opkiln.Error, match=message):
            module(Foreign(array, **changes))


def test_no_array_changes_with_the_tensor_that_it_came_from(gpu):
    module = compiled(lambda ops, x: ops.Reshape(tensor=x, shape=[-1]), X)
    source, zeros = module.to_device(X), np.zeros_like(X)
    arrays = [module.to_device(Foreign(source)), *(module.call_on_device(Foreign(source)) for _ in range(3))]
    cuda.copy(source.address, memory.address(zeros), X.nbytes)
    assert all(np.array_equal(np.ravel(np.asarray(array)), X.ravel()) for array in arrays)


def test_a_capsule_keeps_its_memory_and_waits_for_its_readers(module, monkeypatch):
    waits = []
    monkeypatch.setattr(connection.Connection, "wait_for_all_streams", lambda self: waits.append(self))
    capsules = [module.call_on_device(X).__dlpack__(stream=7, max_version=v) for v in (None, None, (1, 0))]
    for _ in range(3):
        module(-X)
    for address, shape, dtype in map(dlpack.describe, capsules):
        cuda.copy(memory.address(got := np.empty(shape, dtype)), address, got.nbytes)
        assert_close(got, layer(opkiln.reference, X))
    assert not waits
    capsules.clear()
    assert len(waits) == 3


def test_every_dtype_passes_through_dlpack(module):
    for dtype in signature.DTYPES:
        for array in (np.arange(6).astype(dtype).reshape(2, 3), np.ones((), dtype), np.ones((0, 2), dtype)):
            back = np.asarray(module.to_device(Foreign(module.to_device(array))))
            assert back.dtype == dtype and np.array_equal(back, array)
    assert np.array_equal(np.from_dlpack(module.to_device(X), device="cpu"), X)


def test_a_refused_launch_fails_only_its_own_module(module):
    before, broken = module.call_on_device(X), compiled(lambda ops, x: ops.Neg(x=x), np.ones(4096, np.float32))
    block = launch_plan.Planner(broken.code.data).plan(((4096,),), [X.dtype]).commands[0][0].kernel.block
    code = broken.code.tobytes().replace(struct.pack("<3I", *block), struct.pack("<3I", 2048, 1, 1))
    broken.code[:] = np.frombuffer(code, np.uint8)
    with pytest.raises(BackendError):
        broken(np.ones(4096, np.float32))
    assert_close(module(before), layer(opkiln.reference, layer(opkiln.reference, X)))
    assert_close(compiled(layer, X)(X), np.asarray(before))


def test_the_threads_context_is_left_as_it_was(gpu):
    if len(gpus.present("cuda")) < 2:
        pytest.skip("this takes two CUDA devices")
    gpu.connect().enter()
    first = cuda.current_context()
    second = opkiln.compile(lambda x: layer(raw_ops, x), X, target="cuda", arch="sm_60", device=1)
    for x in (X, compiled(layer, X).to_device(X), X):
        assert_close(second(x), layer(opkiln.reference, X))
        assert cuda.current_context() == first
    del second
    assert cuda.current_context() == first


def test_a_driver_without_its_link_is_not_called_missing(gpu, tmp_path, monkeypatch):
    if "emulated" not in gpu.description:
        pytest.skip("a real driver cannot be hidden")
    maps = Path("/proc/self/maps").read_text().split()
    (tmp_path / "libcuda.so.1").symlink_to(next(name for name in maps if "libcuda.so" in name))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    script = """
        import opkiln.runtime.gpus
        try:
            opkiln.runtime.gpus.present("cuda")
        except opkiln.Error as error:
            print(error)
    """
    assert "make a link to it named libcuda.so" in python(script).stdout


def test_emulated():
    if gpus.arch_of("cuda"):
        pytest.skip("the other tests have had a device")
    emulate = [sys.executable, Path(__file__).parents[2] / "scripts/emulate-cuda", "--devices=2"]
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "not test_emulated"]
    done = subprocess.run([*emulate, *tests], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
