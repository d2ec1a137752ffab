"""One call of one op, with what it should give."""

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
        return {name: self.arguments[name] for name in OPS[self.op].operand_names if name not in self.constants}

    def __str__(self) -> str:
        return f"{self.op}/{self.name}"
