"""Random choices for cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opkiln.signature import Array, DType, as_dtype

_T = TypeVar("_T")
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Draw:
    """A `large` case has the sizes of a real layer, at which kernels split their work and leave remainders."""

    rng: np.random.Generator
    large: bool

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def several(self, count: int, low: int, high: int) -> list[int]:
        return [self.between(low, high) for _ in range(count)]

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def one_of(self, *options: _T) -> _T:
        return options[self.between(0, len(options) - 1)]

    def mostly(self, usual: int, low: int, high: int) -> int:
        return usual if self.chance(0.6) else self.between(low, high)

    def dtype(self, options: Sequence[DType]) -> DType:
        usual = as_dtype("float32")
        return usual if self.chance(0.6 if self.large else 0.3) and usual in options else self.one_of(*options)

    def batch(self) -> int:
        return 0 if self.chance(0.03) else self.between(1, 3)

    def extent(self, rank: int = 2) -> int:
        """A spatial size, for an image with that many spatial axes."""
        return self.between(1, int(1600 ** (1 / max(rank, 1))) if self.large else 8)

    def channels(self) -> int:
        if not self.large:
            return self.between(1, 5)
        return self.one_of(16, 32, 64, 128) if self.chance(0.4) else self.between(1, 150)

    def groups(self) -> tuple[int, int, int]:
        """Groups, and the input and output channels of each."""
        if self.chance(0.15):
            return self.channels(), 1, self.mostly(1, 1, 3)
        groups = 1 if self.chance(0.75) else self.between(2, 3)
        return groups, -(-self.channels() // groups), -(-self.channels() // groups)

    def array(self, shape: Sequence[int], dtype: Any) -> Array:
        dtype = as_dtype(dtype)
        if dtype.kind in "iu":
            return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        values = self.rng.standard_normal((2, *shape))
        if not self.large:
            # A few outputs may all cancel to nearly nothing. Sums of coarse values are exact, so that is no harm.
            values = np.round(values * 16) / 16
        parts = {"c": values[0] + 1j * values[1], "b": values[0] > 0}
        return np.asarray(parts.get(dtype.kind, values[0])).astype(dtype)

    def indices(self, shape: Sequence[int], below: Any) -> Array:
        return np.asarray(self.rng.integers(0, below, shape), self.one_of("int32", "int64"))

    def data(self, shape: Sequence[int], dtype: Any) -> Array:
        """Like `array`, but floats now and then hold a NaN or an infinity, which must reach no other output."""
        array = self.array(shape, dtype)
        if array.dtype.kind == "f" and array.size and self.chance(0.2):
            for _ in range(self.between(1, 3)):
                array.flat[self.between(0, array.size - 1)] = self.one_of(np.nan, np.inf, -np.inf)
        return array


CaseGenerator = Callable[[Draw], Arguments]
