import dataclasses
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from helpers import ROOT

import opkiln
from opkiln.errors import UnavailableError
from opkiln.runtime import gpus


def first_device(api):
    """Skips the test, with the reason, where there is none."""
    try:
        return gpus.present(api)[0]
    except UnavailableError as error:
        pytest.skip(str(error))


@contextmanager
def cuda_for_children():
    """Meanwhile, new processes find a CUDA device: this machine's, or else an emulated one."""
    if gpus.arch_of("cuda"):
        yield
        return
    waiting = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
    command = [sys.executable, ROOT / "scripts/emulate-cuda", sys.executable, "-c", waiting]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as emulator:
        theirs = json.loads(emulator.stdout.readline())
        with mock.patch.dict(os.environ, {name: theirs[name] for name in ("LD_LIBRARY_PATH", "EMULATED_CUDA_SOCKET")}):
            yield


def convolve(ops, x, w, edges=0, stride=1, lhs_dilation=1, groups=1, batch_groups=1, dtype=None, layout=None):
    """XlaConvV2 of any rank, the same along each spatial axis; channels last unless `layout` spells three others."""
    rank = len(w.shape) - 2
    letters = "WXYZ"[:rank]
    numbers = opkiln.ConvDimensionNumbers(*(layout or (f"N{letters}C", f"{letters}IO", f"N{letters}C")))
    return ops.XlaConvV2(
        lhs=x,
        rhs=w,
        window_strides=[stride] * rank,
        padding=np.broadcast_to(np.int32(edges), (rank, 2)),
        lhs_dilation=[lhs_dilation] * rank,
        rhs_dilation=[1] * rank,
        feature_group_count=groups,
        batch_group_count=batch_groups,
        dimension_numbers=numbers,
        precision_config=b"",
        preferred_element_type=dtype or x.dtype,
    )


def with_open_batch(x):
    return opkiln.TensorSpec((None, *x.shape[1:]), x.dtype)


def without(target, rewrites):
    kept = [tuple(rewrite for rewrite in stage if rewrite not in rewrites) for stage in target.stages]
    return dataclasses.replace(target, workarounds=kept[0], last=tuple(kept[1:]))
