"""The elementwise steps that a kernel's results pass through before they are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from opkiln.dialects.stablehlo.sizes import Size, allows, proves
from opkiln.lowering.kernels import code, elementwise
from opkiln.lowering.kernels.code import Index, Pointer, Scratch, Vec
from opkiln.signature import DType

_PAGE = 4096
_PART = 16  # A line of floats.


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


class Output:
    """Where a kernel puts its results, seen as [pixel, channel]. They pass through the epilogue.

    What it needs only meanwhile goes in `scratch`.
    """

    def __init__(
        self,
        epilogue: Epilogue,
        numbers: Sequence[Vec],
        tensors: Sequence[Pointer],
        results: Sequence[Pointer],
        scratch: Scratch,
    ) -> None:
        self._epilogue, self._results, self.scratch = epilogue, results, scratch
        supplies = {"number": iter(numbers), **dict.fromkeys(("all", "channel", "each"), iter(tensors))}
        self._sources: list[Any] = [next(supplies[s.kind]) if s.kind in supplies else None for s in epilogue.steps]

    @property
    def memory(self) -> Pointer:
        """The result itself, for kernels that fuse no epilogue."""
        return self._results[0]

    @property
    def is_nontemporal(self) -> Size:
        """Whether results are stored past the caches."""
        return self._epilogue.nontemporal > 0

    @property
    def least_lanes(self) -> int:
        """That are best written at a time, since only whole lines are stored past the caches."""
        return _PART if proves(self.is_nontemporal) else 1

    @property
    def is_flat(self) -> bool:
        """Whether all channels and pixels are treated alike, so that a vector may run on into the next pixels."""
        return all(step.kind != "channel" and not step.runs for step in self._epilogue.steps)

    def write(self, vector: Vec, pixel: Index, channel: Index) -> None:
        # A non-temporal store branches, which a long vector survives only with a power of two lanes.
        lanes = vector.lanes
        size = _PART if allows(self.is_nontemporal) and lanes & (lanes - 1) else lanes
        parts = {start: vector.pick(range(start, min(start + size, lanes))) for start in range(0, lanes, size)}
        for start, part in parts.items():
            self._write(part, pixel, channel + start)

    def _write(self, vector: Vec, pixel: Index, channel: Index) -> None:
        element, lanes = pixel * self._epilogue.channels + channel, vector.lanes
        values: list[Vec] = []
        for step, source in zip(self._epilogue.steps, self._sources, strict=True):
            match step.kind:
                case "kernel":
                    values.append(vector)
                case "number":
                    values.append(source.pick([0] * lanes))
                case "all":
                    values.append((source + step.row(pixel)).repeat(lanes))
                case "channel":
                    values.append((source + (step.row(pixel) * self._epilogue.channels + channel)).load(lanes))
                case "each":
                    values.append((source + element).load(lanes))
                case _:
                    values.append(self._compute(step, [values[i] for i in step.operands]))
        for result, index in zip(self._results, self._epilogue.outputs, strict=True):
            self.store(result + element, values[index])

    def store(self, place: Pointer, vector: Vec) -> None:
        if allows(quarters := self._epilogue.nontemporal):
            place.store_nontemporal(vector, quarters == 4 or code.less(place.address // _PAGE % 4, quarters))
        else:
            place.store(vector)

    def prefetch(self, pixel: Index, channel: Index, lanes: int) -> None:
        """Start fetching what `write` will touch."""
        element = pixel * self._epilogue.channels + channel
        reads = [
            source for step, source in zip(self._epilogue.steps, self._sources, strict=True) if step.kind == "each"
        ]
        for pointer in reads:
            (pointer + element).prefetch_run(lanes)
        for pointer in self._results:
            fetch = partial((pointer + element).prefetch_run, lanes, write=True)
            code.branch(code.holds(1 - self.is_nontemporal), fetch)

    def _compute(self, step: Step, operands: list[Vec]) -> Vec:
        if step.kind in elementwise.CASTS:
            return elementwise.CASTS[step.kind](operands[0], step.dtype)
        function = elementwise.FUNCTIONS[step.kind]
        if step.kind in ("maximum", "minimum"):
            return function(*operands, is_number=self._epilogue.steps[step.operands[1]].kind == "number")
        return function(*operands)
