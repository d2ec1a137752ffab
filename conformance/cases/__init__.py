"""The cases of each op: those recorded from TensorFlow, and those drawn from a seed."""

import zlib
from collections.abc import Iterator

import numpy as np

from opkiln import reference
from opkiln.conformance.cases import basic, images, quantized, xla
from opkiln.conformance.cases.case import Case
from opkiln.conformance.cases.draw import Draw
from opkiln.conformance.cases.recordings import recorded
from opkiln.dialects.ops import OPS
from opkiln.dialects.program import flatten

__all__ = ["DRAWERS", "Case", "drawn", "recorded"]

DRAWERS = basic.DRAWERS | images.DRAWERS | quantized.DRAWERS | xla.DRAWERS
_DATA = ("summand", "out_backprop")


def drawn(op: str, count: int, seed: int = 0) -> Iterator[Case]:
    """Every other case is layer-sized. Data always arrives at run time, and in some cases weights do not."""
    for index in range(count):
        draw = Draw(np.random.default_rng([seed, zlib.crc32(op.encode()), index]), large=index % 2 == 1)
        arguments = DRAWERS[op](draw)
        others = OPS[op].operand_names[1:]
        constants = [name for name in others if name not in _DATA] if draw.chance(0.5) else []
        expected = flatten(getattr(reference, op)(**arguments))
        yield Case(op, f"seed{seed}-{index}", arguments, expected, frozenset(constants))
