"""Drawn cases for the cells of recurrent networks."""

from functools import partial

import numpy as np

from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.elementwise import dtypes_of
from opkiln.dialects.tensorflow.ops import OPS


def _cell(op: str, draw: Draw) -> Arguments:
    """The arguments of all the cells, of which each takes some."""
    batch, inputs, cells = (max(1, size) for size in (draw.batch(), draw.channels(), draw.channels()))
    steps, depth, dtype = draw.between(1, 3), inputs + cells, draw.dtype(dtypes_of(op))
    shapes = {
        "x": [steps] * op.startswith("Block") + [batch, inputs],
        **{name: [batch, cells] for name in ("cs_prev", "h_prev")},
        **{name: [cells] for name in ("wci", "wcf", "wco", "b_c")},
        "b": [4 * cells],
        "b_ru": [2 * cells],
        "w": [depth, 4 * cells],
        "w_ru": [depth, 2 * cells],
        "w_c": [depth, cells],
    }
    # Weights as small as an initialiser makes them, so that the gates do not saturate.
    scales = dict.fromkeys(("w", "w_ru", "w_c"), depth**-0.5)
    every: Arguments = {
        name: draw.rng.normal(0, scales.get(name, 1), sizes).astype(dtype) for name, sizes in shapes.items()
    }
    # TensorFlow leaves most results past `seq_len_max` as it finds them in memory.
    every |= {"seq_len_max": np.array(steps, np.int64), "forget_bias": draw.one_of(1.0, 0.0)}
    every |= {"cell_clip": draw.one_of(3.0, 0.5, -1.0), "use_peephole": draw.chance(0.5)}
    return {name: every[name] for name in OPS[op].parameters}


GENERATORS: dict[str, CaseGenerator] = {
    op: partial(_cell, op) for op in ("BlockLSTM", "BlockLSTMV2", "LSTMBlockCell", "GRUBlockCell")
}
