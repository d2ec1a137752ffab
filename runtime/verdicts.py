"""Telling a call that broke a rule about values (`lowering/checks.py`) from one that failed for another reason."""

import json
from collections.abc import Callable
from typing import Any

import iree.runtime as rt
import numpy as np

from opkiln.errors import InvalidValueError, breach

TAKE_VERDICT = "take_verdict"


def checked(context: Any, function: Any, take_verdict: Any) -> Callable[..., None]:
    """A call of `function` whose error, for a broken rule, gives that rule and the values."""

    def invoke(arguments: Any, results: Any) -> None:
        try:
            context.invoke(function, arguments, results)
        except (RuntimeError, ValueError):
            context.invoke(take_verdict, rt.VmVariantList(0), verdict := rt.VmVariantList(3))
            number, *words = map(verdict.get_variant, range(len(verdict)))
            if not number:
                raise
            rule, dtypes = json.loads(take_verdict.reflection["rules"])[number - 1]
            raise InvalidValueError(breach(rule, list(map(_value, dtypes, words)))) from None

    return invoke


def _value(dtype: str, bits: int) -> Any:
    return np.array(bits, f"i{np.dtype(dtype).itemsize}").view(dtype)[()]
