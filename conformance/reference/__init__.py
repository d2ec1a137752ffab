"""What each op computes, in NumPy alone. The functions take the keywords of `raw_ops`, and valid input only.

They are written to be plainly right, and share no code with the compiler.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# A reference is a function of a family's file that has `raw_op` around it and is named as an op is.
_REFERENCES = {
    name: function
    for family in pkgutil.iter_modules(__path__)
    for name, function in vars(importlib.import_module(f"{__name__}.{family.name}")).items()
    if name.lstrip("_")[:1].isupper() and hasattr(function, "__wrapped__")
}
__all__ = sorted(_REFERENCES)
globals().update(_REFERENCES)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
