"""The module file, and calling a module."""

import dataclasses
import gc
import importlib.util
import multiprocessing
import pickle
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from helpers import ONES, ROOT, assert_close, iree_run_module, normal, python

import opkiln
from opkiln.runtime import module_file, processor
from opkiln.runtime.files import replacing

X = normal(8, 64, 64, 24)


def layers(ops, x):
    """One result from a kernel, and one from IREE's own code, which wants aligned memory."""
    return ops.Conv2D(input=x, filter=normal(3, 3, 24, 8), strides=ONES, padding="SAME"), ops.Sin(x=x)


EXPECTED = layers(opkiln.reference, X)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "a module.vmfb"
    opkiln.compile(lambda x: layers(opkiln.raw_ops, x), opkiln.TensorSpec(X.shape, name='in "é"')).save(path)
    return path


def test_a_saved_module_describes_itself_and_runs(saved, tmp_path):
    module = opkiln.load(saved)
    assert module.inputs == (opkiln.TensorSpec(X.shape, "float32", 'in "é"'),)
    assert [spec.shape for spec in module.outputs] == [(8, 64, 64, 8), X.shape]
    assert module.manifest.versions == {"opkiln": opkiln.__version__, "iree": "3.14.0"}
    assert module.manifest.threaded
    assert_close(module(X), EXPECTED)
    assert_close(iree_run_module(saved, [X], 2, tmp_path), EXPECTED)
    module.save(tmp_path / "again.vmfb")
    assert (tmp_path / "again.vmfb").read_bytes() == saved.read_bytes()


@pytest.mark.parametrize(
    ("version", "expected"), [(1, [[7, 10], [0, 0]]), (2, [[37, 54], [0, 0]]), (3, [[7, 10], [0, 0]])]
)
def test_every_format_still_opens(version, expected, tmp_path):
    """Never write these files again: they stand for the modules that users have kept."""
    path = ROOT / f"tests/data/format{version}.vmfb"
    assert module_file.read(path).version == version
    assert module_file.read(path)[1].inputs == (opkiln.TensorSpec((None, 2), "float32", "x"),)
    if processor.machine() != "x86_64":
        pytest.skip("the stored module holds x86-64 code")
    opkiln.load(path).save(tmp_path / "again.vmfb")
    for file in (path, tmp_path / "again.vmfb"):
        # Enough rows for several threads.
        assert (
            opkiln.load(file, threads=3)(np.tile(np.float32([[1, 2], [-3, 1]]), (50_000, 1))).tolist()
            == expected * 50_000
        )


def test_format_4_still_opens():
    """Never write this file again either."""
    path = ROOT / "tests/data/format4.vmfb"
    assert module_file.read(path).version == 4
    if processor.machine() != "x86_64":
        pytest.skip("the stored module holds x86-64 code")
    module = opkiln.load(path, threads=3)
    assert np.array_equal(module(np.ones((2, 301, 70, 2), np.float32)), np.full((2, 300, 70, 1), 10))
    with pytest.raises(opkiln.Error, match="the window spans 2, but the padded height is 1"):
        module(np.ones((1, 1, 2, 2), np.float32))


def test_format_5_still_opens():
    """Nor this one."""
    path = ROOT / "tests/data/format5.vmfb"
    assert module_file.read(path).version == 5
    if processor.machine() != "x86_64":
        pytest.skip("the stored module holds x86-64 code")
    module = opkiln.load(path)
    assert [spec.ignored for spec in module.inputs] == [False, True]
    assert module({"x": np.float32([[1, -2]])})["y"].tolist() == [[-1, 2]]


def test_a_workspace_grows_with_the_batch():
    def layers(ops, x):
        return ops.MatMul(a=ops.Tanh(x=ops.MatMul(a=x, b=normal(8, 300))), b=normal(300, 5))

    module = opkiln.compile(lambda x: layers(opkiln.raw_ops, x), opkiln.TensorSpec((None, 8)))
    assert module.manifest.workspace
    inputs = [normal(batch, 8) for batch in (0, 2, 700, 3, 5000)]
    for x, y in zip(inputs, [module(x) for x in inputs], strict=True):
        assert_close(y, layers(opkiln.reference, x))


def test_any_damage_is_refused(saved, tmp_path):
    content, rng, path = saved.read_bytes(), np.random.default_rng(0), tmp_path / "damaged.vmfb"
    places = [0, *rng.integers(len(content), size=40), *range(len(content) - 60, len(content))]
    flipped = [content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :] for i in places]
    for damaged in [*flipped, *(content[:i] for i in places), content + b"\n"]:
        path.write_bytes(damaged)
        with pytest.raises(opkiln.Error, match=r"damaged\.vmfb: .*(checksum|truncated)"):
            opkiln.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cpu_features": ("avx9000",)}, "lacks avx9000"),
        ({"machine": "riscv64"}, "this processor is"),
        ({"target": "metal"}, "for target 'metal'"),
        ({"versions": {"iree": "99.0.0"}}, "IREE 99.0.0 compiled"),
    ],
)
def test_a_module_for_another_machine_is_refused(saved, tmp_path, change, message):
    code, manifest, _ = module_file.read(saved)
    module_file.write(tmp_path / "other.vmfb", code, dataclasses.replace(manifest, **change))
    with pytest.raises(opkiln.Error, match=message):
        opkiln.load(tmp_path / "other.vmfb")


def test_a_newer_format_is_refused(saved, tmp_path, monkeypatch):
    code, manifest, _ = module_file.read(saved)
    with monkeypatch.context() as patch:
        patch.setattr(module_file, "FORMAT_VERSION", 99)
        module_file.write(tmp_path / "new.vmfb", code, manifest)
    with pytest.raises(opkiln.Error, match="format 99 is newer"):
        opkiln.load(tmp_path / "new.vmfb")


def test_a_cross_compiled_module_saves_but_does_not_run(tmp_path):
    arch = "aarch64" if processor.machine() == "x86_64" else "x86-64-v3"
    module = opkiln.compile(lambda x: layers(opkiln.raw_ops, x), X, arch=arch)
    module.save(tmp_path / "foreign.vmfb")
    with pytest.raises(opkiln.Error, match=f"compiled for {arch}"):
        module(X)


def test_wrong_arguments(saved):
    module = opkiln.load(saved)
    for arguments, message in [
        ((), "takes 1 arguments"),
        ((X[:1],), r"got \[1, 64"),
        ((X.astype("d"),), "got float64"),
    ]:
        with pytest.raises(opkiln.Error, match=message):
            module(*arguments)


def misaligned(array, offset):
    storage = np.empty(array.nbytes + 128, np.uint8)
    view = np.ndarray(array.shape, array.dtype, storage, -storage.ctypes.data % 64 + offset)
    view[...] = array
    return view


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_memory_layout(saved):
    frozen = X.copy()
    frozen.flags.writeable = False
    strided = [np.asfortranarray(X), np.repeat(X, 2, 3)[..., ::2], X[::-1].copy()[::-1]]
    whole, kernel_only = opkiln.load(saved), opkiln.compile(lambda x: layers(opkiln.raw_ops, x)[0], X)
    assert (whole.manifest.input_alignments, kernel_only.manifest.input_alignments) == ((64,), (1,))
    for x in [*(misaligned(X, offset) for offset in (1, 4, 16)), frozen, *strided, X.astype(">f4"), OnlyDLPack(X)]:
        assert_close(whole(x), EXPECTED)
        assert_close(kernel_only(x), EXPECTED[0])


def test_small_arrays_in_any_layout():
    x = normal(3, 4)
    module = opkiln.compile(lambda x: x + x, x)
    for form in (misaligned(x, 1), np.broadcast_to(x, x.shape), x.T.copy().T, x.astype(">f4"), OnlyDLPack(x)):
        assert np.array_equal(module(form), x + x)
    with pytest.raises(opkiln.Error, match="expected dtype float32, got float64"):
        module(OnlyDLPack(x.astype(np.float64)))


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_tensors_of_other_libraries(library):
    if not importlib.util.find_spec(library.partition(".")[0]):
        pytest.skip(f"{library} is not installed")
    # In a process of its own, since these libraries start threads and later tests fork.
    script = """
        import importlib, sys, numpy as np, opkiln
        library = importlib.import_module(sys.argv[1])
        x = np.arange(12, dtype=np.float32).reshape(3, 4)
        for dtype in ("float32", "bfloat16"):
            options = {"requires_grad": True} if sys.argv[1] == "torch" else {}
            tensor = library.asarray(x, dtype=getattr(library, dtype), **options).T
            y = opkiln.compile(lambda x: x + x, tensor)(tensor)
            assert y.dtype == dtype and y.tolist() == (2 * x.T).tolist()
    """
    python(script, library)


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_results_belong_to_the_caller(size):
    x, constant = normal(size), normal(size, seed=1)
    module = opkiln.compile(lambda x: (x, x, constant, opkiln.raw_ops.XlaSplitND(input=x, N=2, num_splits=[2])), x)
    for result in module(x):
        result[...] = 0
    kept = module(x)
    views = [result[1:] for result in module(x)]
    module(x + 1)
    del module
    gc.collect()
    for result, view, expected in zip(kept, views, [x, x, constant, *np.split(x, 2)], strict=True):
        assert type(result) is np.ndarray and np.array_equal(result, expected) and np.array_equal(view, expected[1:])
    assert np.array_equal(x, normal(size)) and not np.shares_memory(kept[0], kept[1])


def test_a_module_frees_its_weights_without_the_garbage_collector(saved):
    module = opkiln.load(saved)
    module(X)
    code = weakref.ref(module.code)
    gc.disable()
    try:
        del module
        assert code() is None
    finally:
        gc.enable()


def test_a_result_that_is_dropped_lends_its_memory_to_the_next():
    x = normal(12_345)
    module = opkiln.compile(lambda x: x + x, x)
    storage = weakref.ref(module(x).base)
    kept = module(x)
    assert kept.base is storage() and module(x).base is not kept.base


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_many_callers(saved, threads):
    module = opkiln.load(saved, threads=threads)
    with ThreadPoolExecutor(4) as pool:
        for scale, result in enumerate(pool.map(lambda scale: module(X * np.float32(2**scale)), range(24))):
            assert_close(result, [EXPECTED[0] * np.float32(2**scale), np.sin(X * np.float32(2**scale))])


def test_a_forked_child_runs_and_exits_without_the_compiler(saved):
    script = """
        import os, signal, sys, numpy as np, opkiln
        module = opkiln.load(sys.argv[1], threads=2)
        x = np.ones(module.inputs[0].shape, np.float32)
        before = module(x)[0]
        if pid := os.fork():
            assert os.waitpid(pid, 0)[1] == 0
        signal.alarm(60)
        assert np.array_equal(module(x)[0], before) and "iree.compiler" not in sys.modules
    """
    assert python(script, saved).stderr == ""


def test_a_module_pickles_for_a_spawned_worker(saved):
    module = opkiln.load(saved, threads=2)
    assert pickle.loads(pickle.dumps(module)).manifest == module.manifest
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_close(pool.submit(module, X).result(), EXPECTED)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "kept").write_bytes(b"old")
    with pytest.raises(opkiln.Error, match="kept: No space"), replacing(path) as stream:
        stream.write(b"new")
        raise OSError(28, "No space left on device")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
