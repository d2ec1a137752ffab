"""Cases recorded from TensorFlow. docs/conformance.md has the format of the files."""

import json
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import numpy as np

from opkiln.conformance.cases.case import Case
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import BFLOAT16, Array

# The attribute that says whether a result stored as float32 is bfloat16, where that is not `T`.
_RESULT_TYPES = {
    "Dequantize": "dtype",
    "ResizeBilinear": "",
    "XlaConvV2": "preferred_element_type",
    "XlaDotV2": "preferred_element_type",
}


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

    def array(key: str, type_attribute: str) -> Any:
        if f"{name}/{key}" not in arrays:
            return [array(f"{key}/{i}", type_attribute) for i in range(attrs["N"])]
        stored = arrays[f"{name}/{key}"]
        is_bfloat16 = stored.dtype == np.float32 and attrs.get(type_attribute) == "bfloat16"
        return stored.astype(BFLOAT16) if is_bfloat16 else stored

    arguments = {key: array(f"in/{key}", "T" if "T" in attrs else f"{key.capitalize()}T") for key in entry["inputs"]}
    for key in attrs.keys() & OPS[op].parameters.keys():
        arguments[key] = bytes.fromhex(attrs[key]["hex"]) if isinstance(attrs[key], dict) else attrs[key]
    result_type = _RESULT_TYPES.get(op, "T")
    outputs = [array(f"out/{i}", result_type) for i in range(entry.get("n_outputs", 0))]
    return Case(op, name, arguments, None if "error" in entry else outputs)
