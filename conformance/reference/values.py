"""Arguments as arrays, and the wide types that references compute in."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_Result = TypeVar("_Result")


def raw_op(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Take TensorFlow's conventions: `name`, None for a default, and strings as bytes."""

    @functools.wraps(function)
    def call(*, name: str | None = None, **arguments: Any) -> _Result:
        given = {key: value for key, value in arguments.items() if value is not None}
        # Any other bytes are a serialized proto.
        for key in given.keys() - {"dimension_numbers", "precision_config"}:
            given[key] = given[key].decode() if isinstance(given[key], bytes) else given[key]
        with np.errstate(all="ignore"):
            return function(**given)

    return call


def tensors(*values: Any) -> list[Array]:
    """Operands of one dtype. Python numbers take that of the others, or else float32 or int32."""
    dtype = next((value.dtype for value in values if hasattr(value, "dtype")), None)
    if dtype is None:
        dtype = np.asarray(values[0]).dtype
        dtype = {"f": np.float32, "i": np.int32}.get(dtype.kind, dtype)
    return [np.asarray(value, dtype) for value in values]


def tensor(value: Any) -> Array:
    return tensors(value)[0]


def dtype_named(dtype: Any) -> np.dtype[Any]:
    name = getattr(dtype, "name", dtype)
    return np.dtype({"float": "float32"}.get(name, name.removeprefix("q")) if isinstance(name, str) else dtype)


def limits(dtype: np.dtype[Any]) -> Any:
    """NumPy's `iinfo` or `finfo`, for bfloat16 too."""
    info: Callable[..., Any] = np.iinfo if dtype.kind in "iu" else ml_dtypes.finfo
    return info(dtype)


def widen(x: Array) -> Array:
    """Into 64 bits, where floats are nearly exact and integers wrap as narrower ones do."""
    return x.astype({"i": np.int64, "u": np.int64, "c": np.complex128}.get(x.dtype.kind, np.float64))
