"""Reading GraphDef files, and the values inside them."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from opkiln.dialects import hlo, protos
from opkiln.errors import FileError, UnsupportedError, accessing, require
from opkiln.signature import HALVES, Array, DType, Shape, as_dtype

# Where a tensor that has no `tensor_content` keeps its values; narrower integers are in `int_val`.
_VALUE_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "float16": "half_val",
    "bfloat16": "half_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    "bool": "bool_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
}
# Protobuf itself cannot hold a larger message.
_MAX_FILE_BYTES = 2**31


def read(path: str | os.PathLike[str]) -> Any:
    """The GraphDef in a binary or text file."""
    with accessing(path):
        if Path(path).is_dir():
            raise FileError("is a folder; pass a frozen GraphDef file (SavedModels are not supported)")
        if (size := Path(path).stat().st_size) >= _MAX_FILE_BYTES:
            raise FileError(f"has {size} bytes, but a GraphDef holds less than 2 GiB")
        content = Path(path).read_bytes()
        graph = _parse(content)
        if not graph.node or not all(node.name and node.op for node in graph.node):
            cause = "it is truncated, or another kind of file" if content else "it is empty"
            raise FileError(f"is not a frozen GraphDef: {cause}")
        return graph


def _parse(content: bytes) -> Any:
    try:
        return protos.GraphDef.FromString(content)
    except DecodeError:
        pass
    try:
        return text_format.Parse(content.decode("utf-8-sig"), protos.GraphDef(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError, RecursionError):
        return protos.GraphDef()


def dtype(code: int) -> DType:
    if code not in protos.DataType.values_by_number:
        raise UnsupportedError(f"TensorFlow's dtype number {code} is not supported")
    return as_dtype(protos.DataType.values_by_number[code].name.removeprefix("DT_").lower())


def shape(proto: Any) -> Shape | None:
    """None for an unknown rank, and for each unknown size."""
    return None if proto.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def tensor(proto: Any) -> Array:
    kind, sizes = dtype(proto.dtype), tuple(dim.size for dim in proto.tensor_shape.dim)
    require(len(sizes) <= 64 and min(sizes, default=0) >= 0, f"a constant cannot have shape {list(sizes)}")
    hlo.check_size(sizes, kind)
    count, content = math.prod(sizes), proto.tensor_content
    if content:
        needed = count * kind.itemsize
        require(len(content) == needed, f"a {kind}{list(sizes)} constant needs {needed} bytes, got {len(content)}")
        return np.frombuffer(content, kind).reshape(sizes)
    field = _VALUE_FIELDS.get(kind.name, "int_val")
    values = np.array(getattr(proto, field), np.uint64 if field == "uint64_val" else None)
    if kind in HALVES:
        values = values.astype(np.uint16).view(kind)
    elif kind.kind == "c":
        require(len(values) % 2 == 0, f"a complex constant needs pairs of numbers, got {len(values)}")
        values = values.astype(np.finfo(kind).dtype).view(kind)
    values = values.astype(kind)
    require(len(values) <= count, f"a constant of shape {list(sizes)} cannot hold {len(values)} values")
    # The last value listed fills the rest, and zero does if there is none.
    if len(values) <= 1:
        return np.broadcast_to(values[0] if len(values) else np.zeros((), kind), sizes)
    return np.pad(values, (0, count - len(values)), "edge").reshape(sizes)


def attribute(proto: Any) -> Any:
    """An attribute as `raw_ops` takes it."""
    kind = proto.WhichOneof("value")
    if kind in ("list", None):
        return list(proto.list.i)
    return dtype(proto.type) if kind == "type" else getattr(proto, kind)
