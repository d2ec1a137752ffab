"""A whole model beside the NumPy references, node by node.

First the model is compiled to return every tensor, and each node is judged on the operands that it really got, so
that no error builds up. Returning a tensor keeps its node from being fused with the next, so the model is then
compiled as a user would get it, and its outputs are compared with the tensors just verified.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import opkiln
from opkiln.conformance import reference, tolerances
from opkiln.conformance.judging import Tolerance
from opkiln.conformance.reference.onednn import ONEDNN_FORMS
from opkiln.dialects.stablehlo.program import flatten
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Op
from opkiln.errors import UnsupportedError
from opkiln.signature import Array

# The tensors of a trace are numbered in the order of their first appearance, which is the same in every trace.
_Values = dict[int, Array]


@dataclass(frozen=True)
class Finding:
    node: str
    op: str
    detail: str

    def __str__(self) -> str:
        return f"node {self.node!r} ({self.op}): {self.detail}"


@dataclass
class Verdict:
    agreed: int = 0
    first_difference: Finding | None = None
    not_compared: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class _Step:
    node: str
    op: str
    attributes: dict[str, Any]
    operands: dict[str, int | list[int]]
    results: list[int]

    @property
    def reads(self) -> list[int]:
        return flatten(list(self.operands.values()))


class _Trace:
    """One walk over a graph."""

    def __init__(self, graph: opkiln.Graph, arguments: Sequence[Tensor]) -> None:
        self.tensors: list[Tensor] = []
        self.steps: list[_Step] = []
        self._numbers: dict[int, int] = {}
        self.outputs = [self._number(x) for x in flatten(graph(*arguments, observe=self._observe))]
        self.known = {i: x.array for i, x in enumerate(self.tensors) if x.array is not None}

    def _number(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]

    def _observe(self, node: str, op: Op, arguments: Mapping[str, Any], results: Sequence[Tensor]) -> None:
        operands: dict[str, int | list[int]] = {
            name: [self._number(x) for x in value] if op.parameters[name].is_list else self._number(value)
            for name, value in arguments.items()
            if op.parameters[name].is_input
        }
        attributes = {name: value for name, value in arguments.items() if name not in operands}
        self.steps.append(_Step(node, op.name, attributes, operands, [self._number(y) for y in results]))

    def live_after(self, count: int) -> list[int]:
        """The results of the first `count` steps that the rest of the model may need."""
        early, late = ({x for step in steps for x in step.reads} for steps in (self.steps[:count], self.steps[count:]))
        internal = early - late - set(self.outputs) | self.known.keys()
        return list(dict.fromkeys(y for step in self.steps[:count] for y in step.results if y not in internal))


class _Checker:
    def __init__(self, graph: opkiln.Graph, arrays: Sequence[Array], options: Mapping[str, Any]) -> None:
        self._graph, self._arrays, self._options = graph, arrays, options
        self._specs = graph.specialised([opkiln.TensorSpec.of(array) for array in arrays])
        self._values = self._run(lambda trace: (i for i in range(len(trace.tensors)) if i not in trace.known))
        self._values |= self._trace.known
        self._perturbed: _Values = {}

    def check(self) -> Verdict:
        verdict = Verdict()
        for step in self._trace.steps:
            try:
                expected = self._reference(step, self._values)
            except (ArithmeticError, LookupError, ValueError) as error:
                # References take valid data only, and an index that comes from random data need not be.
                verdict.not_compared.append(Finding(step.node, step.op, f"the reference refuses its data: {error}"))
                continue
            excess, detail = tolerances.compare(step.op, [self._values[y] for y in step.results], expected)
            if excess > 1:
                verdict.first_difference = Finding(step.node, step.op, detail)
                return verdict
            verdict.agreed += 1
        if not verdict.agreed:
            raise UnsupportedError("nothing was compared: the model has no node that a NumPy reference can compute")
        verdict.first_difference = self._check_fused()
        return verdict

    def _check_fused(self) -> Finding | None:
        results = opkiln.compile(self._graph, *self._arrays, **self._options).run(self._arrays)
        if not (detail := self._difference(dict(zip(self._trace.outputs, results, strict=True)))):
            return None
        steps, details = self._trace.steps, {}

        def is_wrong(last: int) -> bool:
            details[last] = self._difference(self._run(lambda trace: trace.live_after(last + 1)))
            return bool(details[last])

        # The shortest start of the model that goes wrong ends in the node at fault.
        last = bisect.bisect_left(range(len(steps) - 1), True, key=is_wrong)
        where = "right alone, but wrong when compiled with the nodes before it"
        return Finding(steps[last].node, steps[last].op, f"{where}: {details.get(last, detail)}")

    def _run(self, choose: Callable[[_Trace], Iterable[int]]) -> _Values:
        """Compile the model to return just those tensors, and run it."""
        numbers: list[int] = []

        def traced(*arguments: Tensor) -> list[Any]:
            self._trace = _Trace(self._graph, arguments)
            numbers.extend(choose(self._trace))
            # A module must return something.
            return [self._trace.tensors[i] for i in numbers] or [0]

        results = opkiln.compile(traced, *self._specs, **self._options).run(self._arrays)
        return dict(zip(numbers, results, strict=False))

    def _reference(self, step: _Step, values: _Values) -> list[Array]:
        forms = ONEDNN_FORMS if self._graph.onednn else {}
        function = forms.get(step.op) or getattr(reference, step.op)
        operands = {
            name: [values[i] for i in x] if isinstance(x, list) else values[x] for name, x in step.operands.items()
        }
        return [np.asarray(y) for y in flatten(function(**operands, **step.attributes))]

    def _difference(self, fused: _Values) -> str:
        """Fusion may round otherwise, and later nodes may magnify that. Only what rounding cannot explain counts."""
        for number, got in fused.items():
            excess, detail = tolerances.compare("", [got], [expected := self._values[number]])
            if excess > 1:
                self._perturbed = self._perturbed or self._perturb()
                if _distance(got, expected) > 2 * _distance(self._perturbed[number], expected):
                    return detail
        return ""

    def _perturb(self) -> _Values:
        """Every tensor as it would be if each node used up its tolerance."""
        rng, values = np.random.default_rng(0), dict(self._values)
        for step in self._trace.steps:
            try:
                results = self._reference(step, values)
            except (ArithmeticError, LookupError, ValueError):
                continue
            for number, y, tolerance in zip(step.results, results, tolerances.of(step.op, results), strict=True):
                if number not in self._trace.known:
                    values[number] = _with_error(rng, y, tolerance)
        return values


def _with_error(rng: np.random.Generator, y: Array, tolerance: Tolerance) -> Array:
    if tolerance.relative:
        return np.asarray(y * (1 + tolerance.relative * rng.uniform(-1, 1, y.shape))).astype(y.dtype)
    if tolerance.rounded:
        limits, slips = np.iinfo(y.dtype), rng.choice([-1, 0, 1], y.shape, p=[0.005, 0.99, 0.005])
        return np.asarray(np.clip(y + slips, limits.min, limits.max)).astype(y.dtype)
    return y


def _distance(a: Array, b: Array) -> float:
    differs = (a != b) & ~((a != a) & (b != b))
    gaps = abs(a[differs].astype(np.complex128) - b[differs].astype(np.complex128))
    return float(np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).max(initial=0))


def check(graph: opkiln.Graph, arrays: Sequence[Array], **options: Any) -> Verdict:
    """`options` are those of `opkiln.compile`."""
    with np.errstate(all="ignore"):
        return _Checker(graph, arrays, options).check()
