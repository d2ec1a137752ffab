"""opkiln compiles TensorFlow's ops and frozen graphs ahead of time, without TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opkiln import raw_ops
    from opkiln.compiler import Lowered, compile, import_graph, lower
    from opkiln.conformance import reference
    from opkiln.dialects.importer.graph import Graph
    from opkiln.dialects.tensorflow.xla_protos import ConvDimensionNumbers, DotDimensionNumbers, PrecisionConfig
    from opkiln.errors import Error
    from opkiln.jitting import jit
    from opkiln.runtime.device_array import DeviceArray
    from opkiln.runtime.module import Module, load
    from opkiln.signature import TensorSpec

__all__ = [
    "ConvDimensionNumbers",
    "DeviceArray",
    "DotDimensionNumbers",
    "Error",
    "Graph",
    "Lowered",
    "Module",
    "PrecisionConfig",
    "TensorSpec",
    "compile",
    "import_graph",
    "jit",
    "load",
    "lower",
    "raw_ops",
    "reference",
]

# Names load on first use: running a module must not import the compiler.
_HOMES = {
    "compiler": ("Lowered", "compile", "import_graph", "lower"),
    "dialects.importer.graph": ("Graph",),
    "dialects.tensorflow.xla_protos": ("ConvDimensionNumbers", "DotDimensionNumbers", "PrecisionConfig"),
    "errors": ("Error",),
    "jitting": ("jit",),
    "runtime.device_array": ("DeviceArray",),
    "runtime.module": ("Module", "load"),
    "signature": ("TensorSpec",),
}
_MODULES = {"raw_ops": "raw_ops", "reference": "conformance.reference"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        globals()[name] = importlib.import_module(f"opkiln.{_MODULES[name]}")
    elif name == "__version__":
        globals()[name] = importlib.import_module("importlib.metadata").version("opkiln")
    elif home := next((home for home, names in _HOMES.items() if name in names), None):
        globals()[name] = getattr(importlib.import_module(f"opkiln.{home}"), name)
    else:
        raise AttributeError(f"module 'opkiln' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
