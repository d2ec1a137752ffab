"""One call of one op, with what it should give."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import opkiln
from opkiln.conformance.outcomes import unusual_dtypes
from opkiln.dialects.stablehlo.program import flatten
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.errors import BackendError
from opkiln.signature import Array


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    name: str
    arguments: dict[str, Any]
    expected: list[Array] | None  # None: the call must be rejected.
    constants: frozenset[str] = frozenset()

    @classmethod
    def from_reference(cls, op: str, name: str, arguments: dict[str, Any], constants: Iterable[str] = ()) -> "Case":
        expected = [np.asarray(output) for output in flatten(getattr(opkiln.reference, op)(**arguments))]
        return cls(op, name, arguments, expected, frozenset(constants))

    @property
    def operands(self) -> dict[str, Array]:
        return {key: np.asarray(x) for key, x in OPS[self.op].flatten(self.arguments).items()}

    @property
    def data(self) -> dict[str, Array]:
        """The operands that arrive at run time, so that folding cannot stand in for a back end."""
        operands = OPS[self.op].flatten(self.arguments)
        return {key: array for key, array in operands.items() if key.partition("[")[0] not in self.constants}

    @property
    def specs(self) -> list[opkiln.TensorSpec]:
        return [opkiln.TensorSpec.of(array) for array in self.data.values()]

    @property
    def is_open(self) -> bool:
        return any(None in spec.shape for spec in self.specs)

    @property
    def calls(self) -> list["Case"]:
        """What its module is called with. Only open sizes allow more than one call."""
        return [self]

    @property
    def arrays(self) -> list[Array]:
        return [*self.operands.values(), *(self.expected or [])]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def unusual_dtypes(self) -> list[str]:
        return unusual_dtypes(self.arrays)

    @property
    def call(self) -> str:
        """For a person to read, with types in the place of arrays."""
        words = [f"{key}={'constant ' * (key in self.constants)}{_shown(x)}" for key, x in self.arguments.items()]
        return f"{self.op}({', '.join(words)})"

    def fed(self, tensors: Iterable[Any]) -> dict[str, Any]:
        """The arguments, with the next of `tensors` in the places of `data`."""
        return self.arguments | OPS[self.op].unflatten(dict(zip(self.data, tensors, strict=False)))

    def __str__(self) -> str:
        return f"{self.op}/{self.name}"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, np.ndarray):
        is_short = value.ndim == 0 or (value.dtype.kind == "i" and 0 < value.size <= 8)
        return f"{value.dtype}({value.tolist()})" if is_short else f"{value.dtype}{list(value.shape)}"
    return repr(value)


def data_of(cases: Iterable[Case]) -> list[Array]:
    return [array for case in cases for array in case.data.values()]


def lower_cases(cases: Sequence[Case]) -> opkiln.Lowered:
    """One program that takes the `data` of all the cases and gives all their outputs."""

    def calls(*tensors: Any) -> list[Any]:
        supply = iter(tensors)
        results = [flatten(getattr(opkiln.raw_ops, case.op)(**case.fed(supply))) for case in cases]
        for case, outputs in zip(cases, results, strict=True):
            if case.expected is not None and len(outputs) != len(case.expected):
                raise BackendError(f"{len(outputs)} outputs, expected {len(case.expected)}")
        return results

    return opkiln.lower(calls, *(spec for case in cases for spec in case.specs))


def is_rejected(op: str, arguments: dict[str, Any], constants: Iterable[str] = ()) -> bool:
    """Whether the op calls these arguments invalid. Any other way in which it stops is for the runner to report."""
    try:
        lower_cases([Case(op, "", arguments, None, frozenset(constants))])
    except Exception as error:
        return isinstance(error, opkiln.Error)
    return False
