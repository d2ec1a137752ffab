"""The direct convolution for weights that arrive at run time, and that no two threads would share.

Each chunk of them is packed into scratch as its turn comes, so they are read once and never written out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from opkiln.dialects.hlo import Tensor
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Index, Pointer, Vec, ceil_div, loop
from opkiln.lowering.kernels.direct import Direct, DirectBody, Turn
from opkiln.lowering.kernels.elementwise import convert
from opkiln.lowering.kernels.epilogue import Output
from opkiln.lowering.kernels.tile import Fetch


@dataclass(frozen=True)
class Packing(Direct):
    """Operands: the image, and weights as [group, tap, input, output]. A run is a whole number of steps."""

    @classmethod
    def or_else(cls, plain: Direct) -> Direct:
        is_fit = not plain.shares_weights and plain.run % plain.tile.multiplier.depth == 0
        return cls(*(getattr(plain, field.name) for field in fields(plain))) if is_fit else plain

    def pack(self, weights: Tensor) -> list[Tensor]:
        return [weights]

    def body(self, operands: Sequence[Pointer], output: Output) -> DirectBody:
        return _Body(self, operands, output)

    def __str__(self) -> str:
        return f"{super().__str__()}, packing"


class _Body(DirectBody):
    def __init__(self, plan: Packing, operands: Sequence[Pointer], output: Output) -> None:
        super().__init__(plan, operands[0], operands[1], output, plan.block_tiles)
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
