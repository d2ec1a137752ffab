"""Whole commands under scripts/emulate-cuda."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ptx_kernels import source

import opkiln
from opkiln import raw_ops

SCRIPT = Path(__file__).parents[2] / "scripts" / "emulate-cuda"
PRELUDE = """
import ctypes, os, threading
from ctypes import byref, c_size_t, c_void_p
cuda, context, memory = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_void_p()
assert cuda.cuDeviceGetCount(byref(ctypes.c_int())) == 3 and cuda.cuInit(0) == 0
cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
cuda.cuCtxSetCurrent(context)
allocate = lambda: cuda.cuMemAlloc_v2(byref(memory), c_size_t(64))
allocate()
def load(text):
    global function
    module, function = c_void_p(), c_void_p()
    status = cuda.cuModuleLoadData(byref(module), text.encode())
    return status or cuda.cuModuleGetFunction(byref(function), module, b"probe")
def launch(grid=(1, 1, 1), block=(32, 1, 1), shared=0):
    arguments = (c_void_p * 1)(ctypes.addressof(memory))
    return cuda.cuLaunchKernel(function, *grid, *block, shared, None, arguments, None)
"""


def emulate(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def drive(program, *options):
    return emulate(*options, sys.executable, "-c", PRELUDE + program)


def test_a_module_runs_through_opkiln_and_through_iree(tmp_path):
    x = np.random.default_rng(0).integers(-3, 4, (64, 64)).astype(np.float16)
    module, given, counts = tmp_path / "m.vmfb", tmp_path / "x.npy", tmp_path / "counts.jsonl"
    np.save(given, x)
    opkiln.compile(lambda x: raw_ops.Add(x=raw_ops.MatMul(a=x, b=x), y=x), x, target="cuda", arch="sm_90").save(module)
    runner = [Path(sys.executable).with_name("iree-run-module"), "--device=cuda", f"--module={module}"]
    program = (
        f"import numpy, opkiln; numpy.save('{tmp_path}/b', opkiln.load('{module}', device=1)(numpy.load('{given}')))"
    )
    for command in (
        ["--counts", counts, *runner, "--function=main", f"--input=@{given}", f"--output=@{tmp_path}/a.npy"],
        ["--devices", 2, sys.executable, "-c", program],
    ):
        done = emulate(*command)
        assert (done.returncode, done.stderr) == (0, "")
    for name in "ab":
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), x @ x + x)
    assert sum(json.loads(line)["global_store_bytes"] for line in counts.read_text().splitlines()) >= x.nbytes


def test_the_drivers_limits():
    fits, too_large = (source("st.shared.b8 [s], 0;", before=f".shared .b8 s[{size}];") for size in (49152, 49153))
    dot = source("dp4a.u32.u32 %r2, %t, %t, %t;")
    done = drive(f"""
assert load({dot.replace("sm_90", "sm_60")!r}) == 218 and load({dot.replace("sm_90", "sm_61")!r}) == 0
assert load({too_large!r}) == 218 and load({fits.replace("sm_90", "sm_100")!r}) == 218 and load({fits!r}) == 0
assert launch(block=(32, 32, 1)) == 0 and launch(block=(32, 33, 1)) == launch(block=(1, 1, 65)) == 1
assert launch(grid=(1, 65536, 1)) == launch(grid=(0, 1, 1)) == launch(shared=1) == 1
assert cuda.cuFuncSetAttribute(function, 8, 180 * 1024) == 1
assert cuda.cuFuncSetAttribute(function, 8, 179 * 1024) == launch(shared=179 * 1024) == 0
assert cuda.cuMemsetD8Async(memory, 0, c_size_t(65), None) == 1
statuses = []
thread = threading.Thread(target=lambda: statuses.extend([allocate(), launch()]))
thread.start(), thread.join()
assert statuses == [201, 201]
if not os.fork():
    os._exit(allocate())
assert os.waitstatus_to_exitcode(os.wait()[1]) == 3 and allocate() == 0
""")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("options", "printed"), [((), ""), (("--keep-going",), "0 719\n")])
def test_a_fault_fails_the_command(options, printed):
    kernel = source("st.global.b32 [%a0], %t;").replace("sm_90", "sm_60")
    program = f"load({kernel!r}); launch(); cuda.cuMemFree(memory); print(launch(), cuda.cuCtxSynchronize())"
    done = drive(program, "--arch", "sm_60", *options)
    assert (done.returncode, done.stdout) == (70, printed)
    assert "kernel probe, PTX line 10 `st.global.b32 [%a0], %t;`, thread (0, 0, 0)" in done.stderr


def test_the_commands_own_status_is_kept():
    assert emulate("sh", "-c", "exit 5").returncode == 5
