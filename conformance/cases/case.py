"""One call of one op, with what it should give."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from opkiln.dialects.ops import OPS
from opkiln.signature import Array


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    name: str
    arguments: dict[str, Any]
    expected: list[Array] | None  # None: the call must be refused.
    constants: frozenset[str] = frozenset()

    @property
    def data(self) -> dict[str, Array]:
        """The operands that arrive at run time, so that folding cannot stand in for a back end."""
        operands = OPS[self.op].spread(self.arguments)
        return {key: array for key, array in operands.items() if key.partition("[")[0] not in self.constants}

    def fed(self, tensors: Iterable[Any]) -> dict[str, Any]:
        """The arguments, with the next of `tensors` in the places of `data`."""
        return self.arguments | OPS[self.op].gather(dict(zip(self.data, tensors, strict=False)))

    def __str__(self) -> str:
        return f"{self.op}/{self.name}"
