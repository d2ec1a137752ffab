"""The cases of each op: those recorded from TensorFlow, and those drawn from a seed."""

import importlib
import pkgutil
import zlib
from collections.abc import Iterator

import numpy as np

from opkiln import reference
from opkiln.conformance.cases.case import Case
from opkiln.conformance.cases.draw import Draw, Drawer
from opkiln.conformance.cases.recordings import recorded
from opkiln.dialects.ops import OPS
from opkiln.dialects.program import flatten

__all__ = ["DRAWERS", "EXACT", "Case", "drawn", "recorded"]

_FAMILIES = [vars(importlib.import_module(f"{__name__}.{file.name}")) for file in pkgutil.iter_modules(__path__)]
DRAWERS: dict[str, Drawer] = {op: draw for family in _FAMILIES for op, draw in family.get("DRAWERS", {}).items()}
# The ops that only move or pick values, and so get no tolerance.
EXACT = {op for family in _FAMILIES for op in family.get("EXACT", ())}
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
