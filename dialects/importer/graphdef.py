"""The values inside a GraphDef: dtypes, shapes, constants and attributes."""

import math
from typing import Any

import numpy as np

from opkiln.dialects.stablehlo.tensor import check_size
from opkiln.dialects.tensorflow import protos
from opkiln.errors import require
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
# As much as a GraphDef could spell out. One value repeated may be larger, since it is stored once.
_MAX_CONSTANT_BYTES = 2**31


def dtype_name(code: int) -> str:
    known = protos.DataType.values_by_number.get(code)
    return str(known.name).removeprefix("DT_").removesuffix("_REF").lower() if known else f"number {code}"


def dtype(code: int) -> DType:
    return as_dtype(dtype_name(code))


def data_type(kind: DType) -> str:
    names = {"float16": "half", "float32": "float", "float64": "double"}
    return f"DT_{names.get(kind.name, kind.name).upper()}"


def shape(proto: Any) -> Shape | None:
    """None for an unknown rank, and for each unknown size."""
    return None if proto.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def tensor(proto: Any) -> Array:
    kind, sizes = dtype(proto.dtype), tuple(dim.size for dim in proto.tensor_shape.dim)
    require(len(sizes) <= 64 and min(sizes, default=0) >= 0, f"a constant cannot have shape {list(sizes)}")
    check_size(sizes, kind)
    count, content = math.prod(sizes), proto.tensor_content
    if content:
        needed = count * kind.itemsize
        require(len(content) == needed, f"a {kind}{list(sizes)} constant needs {needed} bytes, got {len(content)}")
        return from_bytes(content, kind, sizes)
    values = listed_values(proto, kind)
    require(len(values) <= count, f"a constant of shape {list(sizes)} cannot hold {len(values)} values")
    # The last value listed fills the rest, and zero does if there is none.
    if len(values) <= 1:
        return np.broadcast_to(values[0] if len(values) else np.zeros((), kind), sizes)
    require(
        count * kind.itemsize <= _MAX_CONSTANT_BYTES,
        f"a {kind}{list(sizes)} constant takes {count * kind.itemsize} bytes; the limit is {_MAX_CONSTANT_BYTES}",
    )
    return np.pad(values, (0, count - len(values)), "edge").reshape(sizes)


def from_bytes(content: bytes, kind: DType, sizes: tuple[int, ...]) -> Array:
    array = np.frombuffer(content, kind).reshape(sizes)
    # A stray byte would be true for NumPy and false for code that reads its lowest bit.
    return array.view(np.uint8).astype(kind) if kind.kind == "b" else array


def listed_values(proto: Any, kind: DType) -> Array:
    field = _VALUE_FIELDS.get(kind.name, "int_val")
    values = np.array(getattr(proto, field), np.uint64 if field == "uint64_val" else None)
    if kind in HALVES:
        values = values.astype(np.uint16).view(kind)
    elif kind.kind == "c":
        require(len(values) % 2 == 0, f"a complex constant needs pairs of numbers, got {len(values)}")
        values = values.astype(np.finfo(kind).dtype).view(kind)
    return values.astype(kind)


def attribute(proto: Any) -> Any:
    """An attribute as `raw_ops` takes it."""
    kind = proto.WhichOneof("value")
    if kind in ("list", None):
        return [_item(field.name, item) for field, items in proto.list.ListFields() for item in items]
    return _item(kind, getattr(proto, kind))


def _item(kind: str, value: Any) -> Any:
    if kind == "shape":
        return shape(value)
    if kind == "func":
        return value.name
    return dtype(value) if kind == "type" else tensor(value) if kind == "tensor" else value
