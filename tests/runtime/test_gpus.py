"""Devices, transfers, and what a GPU module holds."""

import dataclasses
import gc
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from gpu_helpers import first_device
from helpers import ONES, assert_close, check, iree_run_module, normal, python

import opkiln
from opkiln import raw_ops, signature
from opkiln.errors import UnavailableError, UnsupportedError
from opkiln.runtime import gpus, module_file, ptx, vulkan
from opkiln.tools.listing import devices_command

X = normal(2, 9, 9, 4)
NO_VULKAN = {"VK_ICD_FILENAMES": "none", "VK_DRIVER_FILES": "none"}


def layer(ops, x):
    return ops.Relu(features=ops.Conv2D(input=x, filter=normal(3, 3, 4, 4), strides=ONES, padding="SAME"))


EXPECTED = layer(opkiln.reference, X)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Compiling needs no device."""
    paths = {api: tmp_path_factory.mktemp(api) / "layer.vmfb" for api in gpus.APIS}
    for api, path in paths.items():
        opkiln.compile(lambda x: layer(raw_ops, x), X, target=api).save(path)
    return paths


@pytest.fixture(params=gpus.APIS)
def api(request):
    first_device(request.param)
    return request.param


def test_a_saved_module_runs_here_and_under_irees_own_runner(files, api, tmp_path):
    runner = [Path(sys.executable).with_name("iree-run-module"), f"--device={api}"]
    assert_close(iree_run_module(files[api], [X], 1, tmp_path, runner), EXPECTED)
    module = opkiln.load(files[api], device=f"{api}:0")
    for x in (X, X.astype(">f4"), np.asfortranarray(X), np.broadcast_to(X, X.shape)):
        assert_close(module(x), EXPECTED)
    assert_close(pickle.loads(pickle.dumps(module))(X), EXPECTED)


def test_results_may_stay_on_the_device(files, api):
    module = opkiln.load(files[api])
    once = module.call_on_device(module.to_device(X))
    twice = module.call_on_device(once)
    assert repr(twice) == f"<opkiln.DeviceArray float32[2, 9, 9, 4] on {api}:0>"
    assert_close(module(once), layer(opkiln.reference, EXPECTED))
    with pytest.raises(opkiln.Error, match=r"expected shape \[2, 9, 9, 4\], got \[9, 9, 4\]"):
        module(module.to_device(X[0]))
    del module
    gc.collect()
    assert_close([np.asarray(once), pickle.loads(pickle.dumps(once))], [EXPECTED] * 2)
    on_cpu = opkiln.compile(lambda x: layer(raw_ops, x), X)
    assert_close([np.asarray(twice), on_cpu.call_on_device(once)], [layer(opkiln.reference, EXPECTED)] * 2)


def test_every_dtype_at_odd_and_empty_sizes(api):
    has = first_device(api).features if api == "vulkan" else ["float64"]
    dtypes = [dtype for dtype in signature.DTYPES if "float64" in has or dtype.name not in ("float64", "complex128")]
    arrays = [np.arange(size).astype(dtype) for dtype in dtypes for size in (0, 7)]
    module = opkiln.compile(lambda *xs: [xs, [raw_ops.ReverseV2(tensor=x, axis=[0]) for x in xs]], *arrays, target=api)
    for got, want in zip(module(*arrays), arrays + [x[::-1] for x in arrays], strict=True):
        assert got.dtype == want.dtype and np.array_equal(got, want) and got.flags.writeable


def test_many_callers(files, api):
    module = opkiln.load(files[api])
    with ThreadPoolExecutor(4) as pool:
        for scale, result in enumerate(pool.map(lambda scale: module(X * np.float32(2**scale)), range(24))):
            assert_close(result, EXPECTED * np.float32(2**scale))


def test_a_forked_child_is_refused_and_its_parent_goes_on(files, api):
    script = """
        import os, signal, sys, numpy as np, opkiln
        module = opkiln.load(sys.argv[1])
        x = np.ones(module.inputs[0].shape, np.float32)
        before = module.call_on_device(x)
        if pid := os.fork():
            assert os.waitpid(pid, 0)[1] == 0 and np.array_equal(module(x), before)
        else:
            signal.alarm(60)
            for use in (lambda: module(x), lambda: np.asarray(before)):
                try:
                    use()
                except opkiln.Error as error:
                    print(error, flush=True)
            os._exit(0)
        assert "iree.compiler" not in sys.modules
    """
    assert python(script, files[api]).stdout.count("with the 'spawn' or 'forkserver' method") == 2


def test_a_missing_driver_is_an_error_and_never_the_cpu(files, monkeypatch):
    for name, value in (NO_VULKAN | {"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(name, value)
    script = """
        import sys, opkiln, opkiln.errors
        for path in sys.argv[1:]:
            try:
                opkiln.load(path)
            except opkiln.errors.UnavailableError as error:
                print(error)
    """
    said = python(script, *files.values()).stdout
    assert "no vulkan device" in said and "lavapipe" in said and "no cuda device" in said


def test_choosing_a_device(files):
    for device in ("cuda:0", -1, "first", 0.5):
        with pytest.raises(ValueError, match="device must be a number such as 0 or 'vulkan:0'"):
            opkiln.load(files["vulkan"], device=device)
    with pytest.raises(ValueError, match="for target 'cpu', device must be 'cpu'"):
        opkiln.compile(lambda x: x, X, device="vulkan:0")
    first_device("vulkan")
    with pytest.raises(UnavailableError, match="no device vulkan:99; this machine has vulkan:0"):
        opkiln.compile(lambda x: layer(raw_ops, x), X, target="vulkan", device=99)(X)


def test_a_module_records_the_dtypes_that_it_needs():
    def needs(dtype):
        lowered = opkiln.lower(lambda x: raw_ops.Sum(input=x, axis=0), opkiln.TensorSpec((1000,), dtype))
        return lowered.plan(target="vulkan").device_features

    assert needs("float32") == needs("int32") == needs("complex64") == ()
    assert [needs(dtype) for dtype in ("float64", "float16", "bfloat16", "int64")] == [
        ("float64",),
        ("float16",),
        ("int16",),
        ("int64",),
    ]


def test_a_device_that_lacks_a_feature_refuses(files, api, tmp_path):
    code, manifest, _ = module_file.read(files[api])
    module_file.write(tmp_path / "m", code, dataclasses.replace(manifest, device_features=("float128",)))
    with pytest.raises(UnsupportedError, match=f"needs float128, which {api}:0 .* lacks") as raised:
        opkiln.load(tmp_path / "m")
    assert not isinstance(raised.value, UnavailableError)


def test_vulkans_limits_are_read_and_kept(files, monkeypatch):
    gpu = first_device("vulkan")
    assert gpu.limits in vulkan.limits_by_uuid().values() and 32 in gpu.limits.exact_widths
    assert gpu.limits.buffer_bytes >= 128 << 20 and gpu.limits.shared_bytes % 1024 == gpu.limits.threads % 64 == 0
    module = opkiln.load(files["vulkan"])
    monkeypatch.setattr(gpu, "limits", vulkan.Limits(buffer_bytes=2000, exact_widths=(32,)))
    with pytest.raises(UnsupportedError, match=r"'input0' has 2,592 bytes, but .* at most 2,000"):
        module(X)
    assert not {"float16", "float64", "large workgroups"} & set(gpus.Gpu.features.func(gpu))
    monkeypatch.setattr(gpu, "limits", vulkan.Limits(shared_bytes=32 << 10, threads=256, exact_widths=()))
    assert "large workgroups" in gpus.Gpu.features.func(gpu)
    with pytest.raises(UnsupportedError, match="cannot promise to keep float32's infinities"):
        opkiln.load(files["vulkan"])


def test_an_array_on_vulkan_reaches_dlpack_only_as_a_copy(files):
    first_device("vulkan")
    array = opkiln.load(files["vulkan"]).to_device(X)
    assert np.array_equal(np.from_dlpack(array, device="cpu"), X)
    with pytest.raises(BufferError, match="only an array on CUDA"):
        array.__dlpack__()


def test_the_list_of_devices():
    listed = json.loads(CliRunner().invoke(devices_command, ["--json"], catch_exceptions=False).stdout)
    names, table = [entry["device"] for entry in listed["devices"]], CliRunner().invoke(devices_command).stdout
    assert names[0] == "cpu" and all(name in table for name in names)
    assert all((f"{api}:0" in names) != (api in listed["unavailable"]) for api in gpus.APIS)


class CudaDriver:
    """Answers as IREE's CUDA driver does, for a machine with two GPUs."""

    def query_available_devices(self):
        return [{"device_id": 75, "name": "Tesla T4"}, {"device_id": 90, "name": "NVIDIA H100"}]

    def dump_device_info(self, number):
        return f"\n- gpu-compute-capability: {number / 10}\n- driver-max-cuda-version: 12.4\n"


def test_without_an_arch_cuda_takes_the_devices(monkeypatch):
    monkeypatch.setattr(gpus.rt, "get_driver", lambda api: CudaDriver())
    monkeypatch.setattr(gpus, "_present", gpus._present.__wrapped__)
    monkeypatch.setattr(gpus, "started_in", {})
    old, new = (opkiln.compile(lambda x: x, X, target="cuda", device=device).manifest for device in (None, 1))
    assert (old.arch, old.device_features, new.arch, new.device_features) == ("sm_75", ("sm_61",), "sm_90", ("sm_80",))
    with pytest.raises(UnsupportedError, match=r"needs sm_80, which cuda:0 \(Tesla T4\) lacks. Compile it for sm_75"):
        gpus.find("cuda", 0).require(new.device_features)


@pytest.mark.parametrize(("dtype", "operands"), [("float16", "f16.f16"), ("bfloat16", "bf16.bf16"), ("float32", None)])
def test_only_half_precision_convolutions_use_tensor_cores(dtype, operands):
    def stem(x, w):
        return raw_ops.Conv2D(input=x, filter=w, strides=[1, 2, 2, 1], padding="SAME")

    for x, w in [((2, 28, 28, 64), (3, 3, 64, 64)), ((1, 64, 64, 3), (7, 7, 3, 64)), ((2, 28, 28, 64), (1, 1, 64, 96))]:
        specs = (opkiln.TensorSpec(shape, dtype) for shape in (x, w))
        texts = ptx.texts(opkiln.compile(stem, *specs, target="cuda", arch="sm_90"))
        assert texts and all(".target sm_80" in text for text in texts)
        if operands:
            assert any(f"mma.sync.aligned.m16n8k16.row.col.f32.{operands}.f32" in text for text in texts)
        else:
            assert not any("mma." in text for text in texts)


def test_ops_that_work_in_place_leave_a_shared_constant_alone(api):
    def pools_and_scatters(ops, x, rows, ids):
        windows = ((9, 3), (0, 3), (-9, 2), (-20, 2))
        pools = [
            ops.MaxPool(input=ops.AddV2(x=x, y=shift), ksize=[1, side, side, 1], strides=ONES, padding="VALID")
            for shift, side in windows
        ]
        parts = ((rows, 6), (ops.ConcatV2(values=[rows, rows], axis=1), 3), (ops.Neg(x=rows), 6))
        return pools + [ops.UnsortedSegmentSum(data=data, segment_ids=ids, num_segments=n) for data, n in parts]

    image = np.arange(9, dtype=np.int32).reshape(1, 3, 3, 1)
    check(pools_and_scatters, image, normal(4, 2), np.int32([0, 2, 1, 2]), target=api)
