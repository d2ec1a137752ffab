"""The direct convolution for weights that arrive at run time, and that no two threads would share.

Each chunk of them is packed into scratch as its turn comes, so they are read once and never written out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size, fixed
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop
from opkiln.lowering.kernels.cpu.direct import Direct, DirectBody, Turn
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.output import Output
from opkiln.lowering.kernels.cpu.tile import Chunks, Fetch
from opkiln.lowering.kernels.elementwise import convert

# With open sizes, weights of fewer bytes are packed beforehand, which suits large images and costs small ones little.
_FEW_BYTES = 256 << 10
_THIN_TILES, _THIN_COLUMNS = 8, 4
# A thin product's chunks are this short, unless there would be more than can be added in a row with accuracy.
_THIN_STEPS, _MOST_CHUNKS = 32, 512
_THIN_GRAIN, _THIN_LEAD = 64, 4  # Panels: that one thread takes at a time, and that it fetches ahead.


@dataclass(frozen=True)
class Packing(Direct):
    """Operands: the image, and weights as [group, tap, input, output]. A run is a whole number of steps."""

    @staticmethod
    def suits(kernel: CpuKernel) -> bool:
        if not isinstance(kernel, Direct) or sizes.proves(kernel.shares_weights):
            return False
        if sizes.allows(kernel.shares_weights) and kernel.weight_bytes < _FEW_BYTES:
            return False
        depth = kernel.tile.multiplier.depth
        is_packed_already = depth == 1 and kernel.outputs == kernel.tile.width
        return kernel.run % depth == 0 and not is_packed_already

    @property
    def shares_weights(self) -> Size:
        return False

    @classmethod
    def instead_of(cls, plain: Direct) -> Direct:
        is_thin = sizes.proves(plain.tiles <= _THIN_TILES) and plain.columns >= _THIN_COLUMNS
        return (Thin if is_thin else cls)(*(getattr(plain, field.name) for field in fields(plain)))

    def body(self, operands: Sequence[Pointer], output: Output) -> DirectBody:
        return _Body(self, operands, output, self.block_tiles)

    def __str__(self) -> str:
        return f"{super().__str__()}, packing"


@dataclass(frozen=True)
class Thin(Packing):
    """With few rows, time goes to reading the weights. So a short chunk crosses all panels, in the order of memory.

    An item is a panel.
    """

    @cached_property
    def chunks(self) -> Chunks:
        whole = super().chunks
        steps = max(_THIN_STEPS, ceil_div(whole.runs * whole.steps, _MOST_CHUNKS))
        return replace(whole, most_steps=min(steps, whole.most_steps))

    @cached_property
    def block_panels(self) -> int:
        tile = self.tile
        return tile.unit.cache // 2 // (fixed(self.tiles) * tile.rows * tile.width * tile.multiplier.sum.itemsize)

    @property
    def grain(self) -> Size:
        return code.even_part(self.panels, _THIN_GRAIN)

    @property
    def items(self) -> Size:
        return self.panels

    def emit(self, start: Index, stop: Index, operands: Sequence[Pointer], output: Output) -> None:
        tiles = self.tiles
        body = _ThinBody(self, operands, output, self.block_panels * tiles)
        for first, count in code.blocks(start, stop, self.block_panels):
            for chunk in loop(0, self.chunks.count):
                for i in loop(0, count):
                    body.begin(first + i, chunk)
                    for index in loop(0, tiles):
                        body.tile(self.pixels(index), first + i, chunk, Turn(i * tiles + index, 1, 0))


class _Body(DirectBody):
    def __init__(self, plan: Packing, operands: Sequence[Pointer], output: Output, slots: Size) -> None:
        super().__init__(plan, operands[0], operands[1], output, slots)
        steps = plan.chunks.chunk_runs * plan.chunks.chunk_steps
        self.packed = output.scratch.take(steps * plan.tile.step_weights, plan.tile.multiplier.weight)
        self.pitch = plan.tile.multiplier.depth * plan.outputs

    def source(self, panel: Index, chunk: Index) -> Pointer:
        plan, (group, column) = self.plan, code.unravel(panel, [self.plan.columns])
        tap, _, step, _ = plan.chunks[chunk]
        row = code.ravel([group, tap, step], [plan.geometry.taps, plan.chunks.steps])
        return self.weights + (row * self.pitch + column * plan.tile.width)

    def begin(self, panel: Index, chunk: Index) -> None:
        plan, tile, depth = self.plan, self.plan.tile, self.plan.tile.multiplier.depth
        source, (_, taps, _, steps) = self.source(panel, chunk), plan.chunks[chunk]

        def emit(width: int) -> None:
            # Lanes past the last output repeat the first, and are never stored.
            lanes = [i * (i < width) for i in range(code.round_up(width, tile.lanes))]
            for step in loop(0, taps * steps):
                rows = Vec.join([(source + (step * self.pitch + i * plan.outputs)).load(width) for i in range(depth)])
                woven = rows.pick([row * width + i for i in lanes for row in range(depth)])
                (self.packed + step * tile.step_weights).store(convert(woven, self.packed.dtype))

        tile.by_width(plan.outputs, panel % plan.columns, emit)

    def chunk_weights(self, panel: Index, chunk: Index) -> Pointer:
        return self.packed

    def weight_fetch(self, panel: Index, chunk: Index, steps: Index, turn: Turn, steps_done: Index) -> Fetch:
        """Each tile takes one line of every step."""
        plan, line = self.plan, code.LINE // self.weights.dtype.itemsize
        upcoming = self.source(*code.unravel(panel * plan.chunks.count + chunk + 1, [plan.chunks.count]))
        lines = ceil_div(plan.tile.width, line)
        row, part = code.unravel(turn.slot % (lines * plan.tile.multiplier.depth), [lines])
        return Fetch(upcoming + (steps_done * self.pitch + row * plan.outputs + part * line), self.pitch)


class _ThinBody(_Body):
    def fetches(self, panel: Index, chunk: Index, steps: Index, turn: Turn, steps_done: Index) -> list[Fetch]:
        tile, line = self.plan.tile, code.LINE // self.weights.dtype.itemsize
        ahead = self.source(panel, chunk) + (steps_done * self.pitch + _THIN_LEAD * tile.width)
        rows = range(0, self.pitch, self.plan.outputs)
        return [Fetch(ahead + (row + i), self.pitch) for row in rows for i in range(0, tile.width, line)]
