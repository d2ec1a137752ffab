"""TensorFlow's raw ops, under the names and keywords of `tf.raw_ops`."""

from typing import Any

from opkiln.dialects.tensorflow.ops import OPS
from opkiln.eager import as_function
from opkiln.errors import UnsupportedError, suggestion


class _NoSuchOpError(UnsupportedError, AttributeError):
    pass


def __getattr__(name: str) -> Any:
    raise _NoSuchOpError(f"opkiln does not support the op {name!r}{suggestion(name, OPS)}")


__all__ = sorted(OPS)
globals().update({name: as_function(op) for name, op in OPS.items()})
