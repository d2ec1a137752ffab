"""TensorFlow's ops, a file per family. Importing a family declares its ops."""

import importlib
import pkgutil

from opkiln.dialects.tensorflow.declare import OPS

__all__ = ["OPS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
