"""Cases recorded from TensorFlow. docs/conformance.md has the format of the files."""

import json
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import numpy as np

from opkiln.conformance.cases.case import Case
from opkiln.dialects.ops import OPS
from opkiln.signature import BFLOAT16, Array


def recorded(op: str) -> Iterator[Case]:
    path = files("opkiln.conformance.cases").joinpath("recorded", f"{op}.npz")
    if not path.is_file():
        return
    with path.open("rb") as stream, np.load(stream) as archive:
        arrays = dict(archive)
    for entry in json.loads(str(arrays["cases"])):
        yield _case(op, entry, arrays)


def _case(op: str, entry: dict[str, Any], arrays: dict[str, Array]) -> Case:
    name, attrs = entry["name"], entry["attrs"]

    def array(key: str, *type_attributes: str) -> Array:
        stored = arrays[f"{name}/{key}"]
        is_bfloat16 = stored.dtype == np.float32 and "bfloat16" in map(attrs.get, type_attributes)
        return stored.astype(BFLOAT16) if is_bfloat16 else stored

    arguments: dict[str, Any] = {key: array(f"in/{key}", "T") for key in entry["inputs"]}
    for key in attrs.keys() & OPS[op].parameters.keys():
        arguments[key] = bytes.fromhex(attrs[key]["hex"]) if isinstance(attrs[key], dict) else attrs[key]
    outputs = [array(f"out/{i}", "T", "dtype") for i in range(entry.get("n_outputs", 0))]
    return Case(op, name, arguments, None if "error" in entry else outputs)
