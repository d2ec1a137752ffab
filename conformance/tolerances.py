"""How far a result may be from the expected one."""

import math
from collections.abc import Sequence

import numpy as np

from opkiln.conformance.cases import EXACT
from opkiln.signature import Array

# Of the largest magnitude in the expected output.
RELATIVE = {
    "float16": 4e-3,
    "bfloat16": 2e-2,
    "float32": 1e-5,
    "complex64": 1e-5,
    "float64": 1e-12,
    "complex128": 1e-12,
}
RANGES = 1e-6


def compare(op: str, results: Sequence[Array], expected: Sequence[Array]) -> tuple[float, str]:
    """The worst error as a multiple of its tolerance, so that up to 1 passes, and what it is."""
    if len(results) != len(expected):
        return math.inf, f"{len(results)} outputs, expected {len(expected)}"
    errors = [_compare(op, index, *pair) for index, pair in enumerate(zip(results, expected, strict=True))]
    index = max(range(len(errors)), key=lambda i: errors[i][0])
    return errors[index][0], f"output {index}: {errors[index][1]}" if errors[index][0] else ""


def _compare(op: str, index: int, got: Array, want: Array) -> tuple[float, str]:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return math.inf, f"{got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    differs = (got != want) & ~((got != got) & (want != want))
    if not (count := int(differs.sum())):
        return 0.0, ""
    first = tuple(np.argwhere(differs)[0].tolist())
    summary = f"{count} of {want.size} differ; at {list(first)} got {got[first]}, expected {want[first]}"
    is_quantized = "quantiz" in op.lower() and not op.startswith("Uniform")
    if op in EXACT or (want.dtype.name not in RELATIVE and not is_quantized):
        return math.inf, summary
    wide_got, wide_want = got.astype(np.complex128), want.astype(np.complex128)
    if not (np.isfinite(wide_got[differs]) & np.isfinite(wide_want[differs])).all():
        return math.inf, f"NaNs or infinities differ: {summary}"
    distance = float(abs(wide_got[differs] - wide_want[differs]).max())
    if want.dtype.name not in RELATIVE:
        # Codes rounded from floats: off by one, in at most one element of a hundred.
        return count / max(1, want.size // 100) if distance <= 1 else math.inf, summary
    allowed = RANGES if is_quantized and index else RELATIVE[want.dtype.name]
    limit = allowed * float(abs(wide_want[np.isfinite(wide_want)]).max())
    return distance / limit if limit else math.inf, f"off by {distance:.3g}, where {limit:.3g} is allowed"
