"""How far each output of an op may be from the expected one."""

from collections.abc import Sequence
from dataclasses import replace

from opkiln.conformance import judging, product_limits
from opkiln.conformance.cases import EXACT, Case
from opkiln.conformance.judging import Tolerance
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
# The quantized ops whose values come from integer arithmetic alone, though their ranges do not.
_INTEGER_ARITHMETIC = {
    "QuantizedAdd",
    "QuantizedAvgPool",
    "QuantizedConv2D",
    "QuantizedConv2DAndRelu",
    "QuantizedConv2DPerChannel",
    "QuantizedDepthwiseConv2D",
    "QuantizedMatMul",
    "QuantizedMul",
    "QuantizedRelu",
    "QuantizedRelu6",
    "UniformQuantizedAdd",
    "UniformQuantizedClipByValue",
    "UniformQuantizedConvolution",
    "UniformQuantizedDot",
    "UniformRequantize",
}


def of(op: str, expected: Sequence[Array]) -> list[Tolerance]:
    return [_of(op, index, output.dtype.name) for index, output in enumerate(expected)]


def of_case(case: Case) -> list[Tolerance]:
    """Those of its op, and for sums of products a limit for each element."""
    limits = product_limits.of(case)
    return [replace(tolerance, limits=limits) for tolerance in of(case.op, case.expected or [])]


def compare(op: str, results: Sequence[Array], expected: Sequence[Array]) -> tuple[float, str]:
    """The worst error as a multiple of its tolerance, so that up to 1 passes, and what it is."""
    verdict = judging.judge(results, expected, of(op, expected))
    return verdict.error, verdict.detail


def _of(op: str, index: int, dtype: str) -> Tolerance:
    is_quantized = "quantiz" in op.lower()
    if op in EXACT:
        return Tolerance()
    if dtype not in RELATIVE:
        return Tolerance(rounded=is_quantized and op not in _INTEGER_ARITHMETIC)
    is_range = is_quantized and (index > 0 or op.startswith("RequantizationRange"))
    return Tolerance(min(RANGES, RELATIVE[dtype]) if is_range else RELATIVE[dtype])
