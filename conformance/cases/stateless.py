"""Drawn cases for the stateless random ops."""

from functools import partial

import numpy as np

from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import FLOATS, dtypes


def _arguments(op: str, draw: Draw) -> Arguments:
    """The arguments of all the ops, of which each takes some."""
    integers = dtypes("int32 int64" if op == "StatelessRandomUniformInt" else "int32 int64 uint32 uint64")
    dtype, counter = draw.dtype(integers if "Int" in op else FLOATS), draw.array([2], "uint64")
    if draw.chance(0.5):
        # The count then carries from word to word.
        counter[0] = 2 ** draw.one_of(32, 64) - 2
    every: Arguments = {
        "shape": [draw.batch(), draw.extent(), draw.between(1, 7)][draw.mostly(0, 0, 3) :],
        "seed": draw.array([2], draw.one_of("int32", "int64")),
        "key": draw.array([1], "uint64"),
        "counter": counter,
        "alg": draw.one_of(1, 3),
        "dtype": dtype,
    }
    if "minval" in OPS[op].parameters:
        ends = draw.one_of(sorted(draw.array([2], dtype)), (3, 10))
        every |= {"minval": np.array(ends[0], dtype), "maxval": np.array(ends[1], dtype)}
    return {name: every[name] for name in OPS[op].parameters}


GENERATORS: dict[str, CaseGenerator] = {op: partial(_arguments, op) for op in OPS if op.startswith("Stateless")}
EXACT = {op for op in GENERATORS if "Normal" not in op}
