"""How far each float32 output of a convolution or a product may be off, which follows from its own terms alone.

The references measure those terms: an op on squares and ones gives the square of each window's norm, for example.
"""

import numpy as np

import opkiln
from opkiln.conformance.cases import Case
from opkiln.conformance.cases.textures import PRODUCTS
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import Array

# Of the norm of an output's window times the norm of its filter.
OF_NORMS = 1e-5
_EPSILON = float(np.finfo(np.float32).eps)
# A window with no more values than this is dominated by a few, and so is one whose sum of magnitudes, squared, is
# no more than half as many times its norm squared.
_FEW = 4


def of(case: Case) -> Array | None:
    """For the case's one output, if it is such an op."""
    names, operands = PRODUCTS.get(case.op, ()), case.operands
    if not names or not case.expected or case.expected[0].dtype != np.float32 or not set(names) <= operands.keys():
        return None
    x, w = (operands[name].astype(np.float64) for name in names)
    wide = {key: "float64" for key in ("preferred_element_type", "Tout") if key in OPS[case.op].parameters}

    def product(*pair: Array) -> Array:
        changed = OPS[case.op].unflatten(operands | dict(zip(names, pair, strict=True)))
        return np.asarray(getattr(opkiln.reference, case.op)(**case.arguments | changed | wide))

    with np.errstate(all="ignore"):
        every_x, every_w = np.ones_like(x), np.ones_like(w)
        window = product(x * x, every_w)
        limits = OF_NORMS * np.sqrt(window * product(every_x, w * w))
        if "size" in case.arguments:  # A resize rounds before any product is taken.
            return np.asarray(limits, np.float32)
        magnitude, terms = product(abs(x), abs(w)), product(every_x * (x != 0), every_w * (w != 0))
        # No order of adding so many rounded products loses more, and a lone product is rounded correctly.
        plain = np.where(terms > 1, terms * _EPSILON * magnitude, 0)
        if _is_whole(x) and _is_whole(w):
            plain = np.where(magnitude <= 2**24, 0, plain)
        is_plain = _is_whole(w) or w.min(initial=0) == 0 or w.max(initial=0) == 0
        if not is_plain:
            is_few = product(every_x * (x != 0), every_w) <= _FEW
            is_plain = is_few | (product(abs(x), every_w) ** 2 <= _FEW / 2 * window)
        return np.asarray(np.where(is_plain, np.fmin(limits, plain), limits), np.float32)


def _is_whole(x: Array) -> bool:
    return bool((x == np.rint(x)).all())
