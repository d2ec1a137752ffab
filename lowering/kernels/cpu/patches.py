"""Where the pixels of Winograd's patches lie in memory, and what their transforms cost on a CPU."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

from opkiln.dialects.stablehlo import sizes
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.lowering.algorithms import toom_cook
from opkiln.lowering.algorithms.winograd_tiling import PatchLine, Tiling
from opkiln.lowering.kernels import code
from opkiln.lowering.kernels.code import Condition, Index, Pointer, Vec, ceil_div
from opkiln.signature import Array

# A transform with more values than this keeps some on the stack.
_REGISTERS = 32
_Line = list[tuple[Index, Condition]]


def transform_cycles(matrices: Sequence[Array]) -> float:
    """To load, transform and store one vector of channels of one patch."""
    loads, stores = (math.prod(matrix.shape[i] for matrix in matrices) for i in (1, 0))
    return toom_cook.operations(matrices) / 2.5 + loads + stores + 1.5 * max(0, loads - _REGISTERS, stores - _REGISTERS)


def fetch_inputs(tiling: Tiling, image: Pointer, patch: Index, turn: Index, turns: int, patches: int) -> None:
    """One of `turns` parts of what `patches` patches newly read, a row of patches after `patch`."""
    cut, pitch = tiling.cuts[0], tiling.geometry.batch_pitch
    lead = ((cut.points + cut.size) * cut.step * cut.axis.stride - cut.axis.before) * cut.axis.pitch
    part = ceil_div(patches * pitch, tiling.patches * turns)
    (image + (patch * pitch // tiling.patches + lead + turn * part)).prefetch_run(part)


def input_pixels(tiling: Tiling, image: Pointer, zeros: Pointer, patch: Index, phase: Index) -> list[Pointer]:
    """The pixel at each point of a patch, or `zeros` where that is padding or no window reads it."""
    origin, lines = tiling.inputs(patch, phase)
    return _grid(
        image + origin, zeros, [_points(line, cut.points) for line, cut in zip(lines, tiling.cuts, strict=True)]
    )


def output_pixels(tiling: Tiling, outputs: Pointer, channels: int, zeros: Pointer, patch: Index) -> list[Pointer]:
    """The same for a patch's outputs, in a tensor of the output's shape."""
    _, index, first = tiling.locate(patch)
    shape, lines = tiling.geometry.outputs, []
    for i, (cut, at) in enumerate(zip(tiling.cuts, first, strict=True)):
        limit = shape[i] if cut.overhangs else None
        lines.append(_points(PatchLine(at, cut.step, sizes.product(shape[i + 1 :]) * channels, limit), cut.size))
    return _grid(outputs + index * (tiling.geometry.pixels * channels), zeros, lines)


def _points(line: PatchLine, count: int) -> _Line:
    return list(map(line.at, range(count)))


def _grid(origin: Pointer, zeros: Pointer, lines: Sequence[_Line]) -> list[Pointer]:
    return [
        (origin + sum((offset for offset, _ in point), 0)).where(code.every(inside for _, inside in point), zeros)
        for point in itertools.product(*lines)
    ]


def transform_into(matrices: Sequence[Array], values: Sequence[Vec], place: Pointer, pitch: Size) -> None:
    for i, value in enumerate(toom_cook.transform(matrices, values)):
        (place + i * pitch).store(value)


_Size = TypeVar("_Size", int, Size)


def odd_pitch(count: _Size) -> _Size:
    """At least `count` floats, in an odd number of cache lines, so that rows spread over the cache's sets."""
    return (count + 15) // 32 * 32 + 16
