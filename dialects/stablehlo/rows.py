"""Tensors whose leading size is a multiple of the open batch, as when a dense layer flattens [?, 7, 64] to [-1, 64].

Every open size in a module is the batch itself. So such a tensor is kept as [?, 7, 64], for the ops that treat all
rows alike, until it is reshaped back. Any other op refuses it.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from opkiln.dialects.stablehlo import program
from opkiln.dialects.stablehlo.hlo import Tensor
from opkiln.errors import UnsupportedError


class Rows(Tensor):
    def __init__(self, grouped: Tensor, origin: str | None = None) -> None:
        super().__init__((None, *grouped.shape[2:]), grouped.dtype)
        self.grouped, self.times = grouped, grouped.size(1)
        self.origin = origin or program.current_name() or "Reshape"

    @property
    def value(self) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise UnsupportedError(
            f"{self.origin!r} makes a leading size of {self.times} times the open batch, which only elementwise ops, "
            "Softmax, MatMul and Reshape can take; give the batch a size"
        )


def rowwise(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a function take `Rows`, if it treats all leading axes alike and broadcasts as NumPy does."""

    @functools.wraps(function)
    def call(*positional: Any, **named: Any) -> Tensor:
        rows = next((x for x in (*positional, *named.values()) if isinstance(x, Rows)), None)
        if rows is None:
            return function(*positional, **named)

        def grouped(x: Any) -> Any:
            if isinstance(x, Rows) and (x.times, x.ndim) == (rows.times, rows.ndim):
                return x.grouped
            if isinstance(x, Tensor) and (None in x.shape or x.shape[::-1][rows.ndim - 1 :] not in ((), (1,))):
                rows.refuse()
            return x

        return Rows(function(*map(grouped, positional), **{k: grouped(x) for k, x in named.items()}), rows.origin)

    return call
