"""The refusals of the ops for boxes, counts and stateless random values."""

import numpy as np
import pytest

import opkiln
from opkiln import raw_ops
from opkiln.conformance import cases

IMAGE = {"image": np.ones((1, 2, 2, 1), np.float32), "boxes": np.float32([[0, 0, 1, 1]]), "box_ind": np.int32([0])}


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("NonMaxSuppressionV4", {"pad_to_max_output_size": False}, "size depends on the data"),
        ("CombinedNonMaxSuppression", {"iou_threshold": 1.5}, "must be from 0 to 1, got 1.5"),
        ("CropAndResize", IMAGE | {"box_ind": np.int32([1])}, "below 1, got 1"),
        ("CropAndResize", IMAGE | {"boxes": np.float32([[0, 0, np.inf, 1]])}, "boxes must be finite"),
        ("Bincount", {"arr": np.int32([-1])}, "must not be negative, got -1"),
        ("HistogramFixedWidth", {"values": [np.nan], "value_range": [0.0, 1.0]}, "must not be NaN"),
        ("HistogramFixedWidth", {"values": [0.0], "value_range": [1.0, 1.0]}, "must rise"),
        ("StatelessRandomUniformV2", {"alg": 2}, "Philox, got 2"),
        ("StatelessRandomUniformInt", {"shape": [1], "minval": 3, "maxval": 3}, "below maxval, got 3 and 3"),
    ],
)
def test_refusals(op, changes, message):
    arguments = next(cases.drawn(op, 1)).arguments | changes
    with pytest.raises(opkiln.Error, match=f"{op}: .*{message}"):
        opkiln.lower(lambda: getattr(raw_ops, op)(**arguments))
