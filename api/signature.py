"""Shapes and dtypes, as every layer spells them."""

import operator
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opkiln.errors import Error, InvalidTypeError, require, suggestion

Array = NDArray[Any]
DType = np.dtype[Any]
# None is an open size: one that each call may choose.
Shape = tuple[int | None, ...]


def dtypes(names: str) -> tuple[DType, ...]:
    return tuple(np.dtype(name) for name in names.split())


BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
HALVES = (np.dtype("float16"), BFLOAT16)
FLOATS = dtypes("float32 float64") + HALVES
INTEGERS = dtypes("int32 int64 int8 int16 uint8 uint16 uint32 uint64")
COMPLEXES = dtypes("complex64 complex128")
NUMBERS = FLOATS + INTEGERS + COMPLEXES
DTYPES = NUMBERS + dtypes("bool")
# As MLIR and IREE's tools spell them.
MLIR_NAMES = {
    np.dtype(name): text
    for name, text in {
        "bool": "i1",
        "bfloat16": "bf16",
        **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
        **{f"complex{2 * bits}": f"complex<f{bits}>" for bits in (32, 64)},
        **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
        **{f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    }.items()
}

_BY_NAME = {dtype.name: dtype for dtype in DTYPES}
_BY_NAME |= {f"q{name}": _BY_NAME[name] for name in ("int8", "uint8", "int16", "uint16", "int32")}
_BY_NAME |= {"half": _BY_NAME["float16"], "float": _BY_NAME["float32"], "double": _BY_NAME["float64"]}
_NARROWED = dict(zip(dtypes("float64 int64"), dtypes("float32 int32"), strict=True))


def as_dtype(dtype: Any) -> DType:
    """The NumPy dtype for a NumPy dtype or scalar type, a `tf.DType`, or TensorFlow's name for one."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else getattr(dtype, "name", dtype)
    if not isinstance(name, str) or name not in _BY_NAME:
        raise InvalidTypeError(f"dtype {name!r} is not supported; the dtypes are {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def sum_dtype(dtype: DType) -> DType:
    """What to add values of `dtype` up in: 16-bit floats would lose too much."""
    return np.dtype(np.float32) if dtype in HALVES else dtype


def is_typed(value: Any) -> bool:
    """Whether `value` has a dtype of its own, unlike a Python number or a list of them."""
    return hasattr(value, "dtype") or hasattr(value, "__dlpack__")


def _to_numpy(value: Any) -> Array:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        # Neither of NumPy's protocols takes one that is bfloat16, has a gradient or is on a GPU.
        if value.dtype == torch.bfloat16:
            return np.asarray(value.view(torch.int16).numpy(force=True)).view(BFLOAT16)
        return np.asarray(value.numpy(force=True))
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def as_array(value: Any, natural: DType | None = None) -> Array:
    """`value` as an array of a supported dtype, in the machine's byte order.

    Python numbers and lists take the dtype `natural`. Without one they are float32 or int32, as in TensorFlow.
    """
    try:
        array = _to_numpy(value)
    except Error:
        raise
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidTypeError(f"expected an array of numbers: {error}") from None
    if array.dtype not in DTYPES:
        array = array.astype(as_dtype(array.dtype))
    if is_typed(value):
        return array
    if natural is None:
        natural = _NARROWED.get(array.dtype, array.dtype)
    if natural in INTEGERS and array.dtype in INTEGERS:
        cast = array.astype(natural)
        require((cast == array).all(), f"a value is outside the range of {natural}")
        return cast
    fits = np.can_cast(array.dtype, np.float32 if natural in FLOATS else natural, "same_kind")
    return array.astype(natural) if fits or array.size == 0 else array


def format_shape(shape: Iterable[object]) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The shape and dtype of an argument or result. A size of None is open: each call may choose it."""

    shape: Shape
    dtype: DType
    name: str | None
    # An input that nothing reads keeps its place in a call, but needs no value.
    ignored: bool = field(compare=False, repr=False)

    def __init__(
        self, shape: Iterable[int | None], dtype: Any = "float32", name: str | None = None, *, ignored: bool = False
    ) -> None:
        try:
            sizes = tuple(None if size is None else operator.index(size) for size in shape)
        except TypeError:
            raise InvalidTypeError(f"a shape is a sequence of whole numbers, got {shape!r}") from None
        require(all(size is None or size >= 0 for size in sizes), f"shape {list(sizes)} has a negative size")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "ignored", ignored)

    @classmethod
    def of(cls, example: Any) -> "TensorSpec":
        """`example` itself if it is a spec, or else the spec of that array."""
        if isinstance(example, TensorSpec):
            return example
        if isinstance(example, tuple):
            raise InvalidTypeError(f"expected a TensorSpec or an array; for a shape, pass TensorSpec({example})")
        array = as_array(example)
        return cls(array.shape, array.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"


def stand_in(spec: TensorSpec, known: Iterable[tuple[Shape | None, Any]]) -> Array:
    """Zeros for an ignored input. An open batch has to match the other inputs', each a declared shape and an array."""
    batch = next((x.shape[0] for shape, x in known if shape and shape[0] is None and x.shape), 1)
    sizes = [(1 if axis else batch) if size is None else size for axis, size in enumerate(spec.shape)]
    return np.zeros(sizes, spec.dtype)


def in_order(values: Mapping[Any, Any], names: Sequence[str], ignored: Collection[str]) -> list[Any]:
    """The values for `names`, whose keys may end in `:0`. A record may hold more, and lack those that are ignored."""
    keys = {name: next((key for key in (name, f"{name}:0") if key in values), None) for name in names}
    if missing := [name for name, key in keys.items() if key is None and name not in ignored]:
        others = [str(key) for key in values if key not in keys.values()]
        hints = "".join(f"; there is no input {key!r}{hint}" for key in others if (hint := suggestion(key, missing)))
        raise InvalidTypeError(f"the dict needs a value for {', '.join(map(repr, missing))}{hints}")
    return [None if key is None else values[key] for key in keys.values()]
