"""How a CPU kernel stores its results."""

from collections.abc import Sequence
from functools import partial

from opkiln.dialects.stablehlo.sizes import Size, allows, proves
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Scratch, Vec
from opkiln.lowering.kernels.epilogue import Epilogue, Writer

_PAGE = 4096
_PART = 16  # A line of floats.


class Output(Writer[Pointer]):
    """What a kernel needs only meanwhile goes in `scratch`."""

    def __init__(
        self,
        epilogue: Epilogue,
        numbers: Sequence[Vec],
        tensors: Sequence[Pointer],
        results: Sequence[Pointer],
        scratch: Scratch,
    ) -> None:
        super().__init__(epilogue, numbers, tensors, results)
        self.scratch = scratch

    @property
    def is_nontemporal(self) -> Size:
        """Whether results are stored past the caches."""
        return self.epilogue.nontemporal > 0

    @property
    def least_lanes(self) -> int:
        """That are best written at a time, since only whole lines are stored past the caches."""
        return _PART if proves(self.is_nontemporal) else 1

    def write(self, vector: Vec, pixel: Index, channel: Index) -> None:
        # A non-temporal store branches, which a long vector survives only with a power of two lanes.
        lanes = vector.lanes
        size = _PART if allows(self.is_nontemporal) and lanes & (lanes - 1) else lanes
        parts = {start: vector.pick(range(start, min(start + size, lanes))) for start in range(0, lanes, size)}
        for start, part in parts.items():
            super().write(part, pixel, channel + start)

    def store(self, place: Pointer, vector: Vec) -> None:
        if allows(quarters := self.epilogue.nontemporal):
            place.store_nontemporal(vector, quarters == 4 or code.less(place.address // _PAGE % 4, quarters))
        else:
            place.store(vector)

    def prefetch(self, pixel: Index, channel: Index, lanes: int) -> None:
        """Start fetching what `write` will touch."""
        element = pixel * self.epilogue.channels + channel
        reads = [source for step, source in zip(self.epilogue.steps, self._sources, strict=True) if step.kind == "each"]
        for pointer in reads:
            (pointer + element).prefetch_run(lanes)
        for pointer in self._results:
            fetch = partial((pointer + element).prefetch_run, lanes, write=True)
            code.branch(code.holds(1 - self.is_nontemporal), fetch)
