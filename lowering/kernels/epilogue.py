"""The elementwise steps that a kernel's results pass through before they are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, Self, TypeVar

from opkiln.dialects.stablehlo.sizes import Size
from opkiln.lowering.kernels import elementwise
from opkiln.lowering.kernels.code import Index, Vec
from opkiln.signature import DType


class Memory(Protocol):
    """A place in a tensor. Offsets count elements."""

    def __add__(self, offset: Index) -> Self: ...
    def load(self, lanes: int) -> Vec: ...
    def repeat(self, lanes: int) -> Vec: ...
    def store(self, vector: Vec) -> None: ...


_M = TypeVar("_M", bound=Memory)


@dataclass(frozen=True)
class Step:
    """One value of an epilogue: the kernel's own, an elementwise op on earlier ones, or one that is read.

    Those that are read are a `number` (a dispatch constant, so that layers which differ only in their scales
    share code), or a tensor with one value for `each` element, or with rows. A row has one value for `all` channels
    or one for each `channel`. `runs` says which row a pixel takes.
    """

    kind: Literal["kernel", "number", "all", "channel", "each"] | str
    dtype: DType
    operands: tuple[int, ...] = ()
    # For each run of axes that rows differ along: the pixels in one step along it, and its length unless it is first.
    runs: tuple[tuple[Size, Size | None], ...] = ()

    def row(self, pixel: Index) -> Index:
        row: Index = 0
        for period, count in self.runs:
            row = pixel // period if count is None else row * count + pixel // period % count
        return row


@dataclass(frozen=True)
class Epilogue:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    channels: Size
    nontemporal: Size = 0  # Of every four pages of results, how many are stored past the caches.

    @property
    def numbers(self) -> list[DType]:
        return [step.dtype for step in self.steps if step.kind == "number"]

    @property
    def tensors(self) -> list[DType]:
        return [step.dtype for step in self.steps if step.kind in ("all", "channel", "each")]

    @property
    def results(self) -> list[DType]:
        return [self.steps[i].dtype for i in self.outputs]

    @property
    def widest(self) -> DType:
        """Of the tensors that have a value for each result."""
        read = [step.dtype for step in self.steps if step.kind == "each"]
        return max(read + self.results, key=lambda dtype: dtype.itemsize)

    @property
    def is_flat(self) -> bool:
        """Whether all channels and pixels are treated alike, so that a vector may run on into the next pixels."""
        return all(step.kind != "channel" and not step.runs for step in self.steps)


class Writer(Generic[_M]):
    """Where a kernel puts its results, seen as [pixel, channel]. They pass through the epilogue."""

    def __init__(
        self, epilogue: Epilogue, numbers: Sequence[Vec], tensors: Sequence[_M], results: Sequence[_M]
    ) -> None:
        self.epilogue, self._results = epilogue, results
        supplies = {"number": iter(numbers), **dict.fromkeys(("all", "channel", "each"), iter(tensors))}
        self._sources: list[Any] = [next(supplies[s.kind]) if s.kind in supplies else None for s in epilogue.steps]

    @property
    def memory(self) -> _M:
        """The result itself, for kernels that fuse no epilogue."""
        return self._results[0]

    def write(self, vector: Vec, pixel: Index, channel: Index) -> None:
        element, lanes = pixel * self.epilogue.channels + channel, vector.lanes
        values: list[Vec] = []
        for step, source in zip(self.epilogue.steps, self._sources, strict=True):
            match step.kind:
                case "kernel":
                    values.append(vector)
                case "number":
                    values.append(source.pick([0] * lanes))
                case "all":
                    values.append((source + step.row(pixel)).repeat(lanes))
                case "channel":
                    values.append((source + (step.row(pixel) * self.epilogue.channels + channel)).load(lanes))
                case "each":
                    values.append((source + element).load(lanes))
                case _:
                    values.append(self._compute(step, [values[i] for i in step.operands]))
        for result, index in zip(self._results, self.epilogue.outputs, strict=True):
            self.store(result + element, values[index])

    def store(self, place: _M, vector: Vec) -> None:
        place.store(vector)

    def _compute(self, step: Step, operands: list[Vec]) -> Vec:
        if step.kind in ("maximum", "minimum"):
            is_number = self.epilogue.steps[step.operands[1]].kind == "number"
            return elementwise.compute(step.kind, operands, step.dtype, is_number=is_number)
        return elementwise.compute(step.kind, operands, step.dtype)
