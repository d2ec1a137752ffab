"""Which sizes each op takes open. The cases find that by tracing, so only this table notices when an op takes fewer."""

import numpy as np
import pytest

from opkiln.conformance import cases
from opkiln.conformance.cases import open_sizes

# What stays fixed, and in which ops. `x:C` is the channels of `x`, `x:1` any one of its sizes, and `x` several.
FIXED = {
}
EXPECTED = {op: fixed for fixed, ops in FIXED.items() for op in ops.split()}


def channels(case, name):
    """The place of the channels in an operand, or in a shape operand."""
    rank = case.operands[name].ndim if name in case.operands else np.size(case.arguments[name])
    is_first = str(case.arguments.get("data_format")).startswith(("NC", "CHANNELS_FIRST"))
    return 1 if is_first else rank - 1


def what_stays_fixed(op):
    suffixes = {}
    for case, places in open_sizes.refusals(op, cases.DRAWERS[op], 2):
        for name in {place.name for place in places}:
            positions = [place.position for place in places if place.name == name]
            suffix = ":C" if positions == [channels(case, name)] else ":1" if len(positions) == 1 else ""
            suffixes.setdefault(name.partition("[")[0], []).append(suffix)
    return " ".join(name + min(found) for name, found in sorted(suffixes.items()))


@pytest.mark.parametrize("op", sorted(cases.DRAWERS))
def test_what_stays_fixed(op):
    assert what_stays_fixed(op) == EXPECTED.get(op, "")


def test_the_table_names_only_ops():
    assert EXPECTED.keys() <= cases.DRAWERS.keys()
