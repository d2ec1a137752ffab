"""Emitting a convolution's plan: shaping its operands, and calling its kernels.

What the weights need is plain StableHLO, which folds for constants and runs in the module otherwise.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.algorithms.phases import phases_as_groups
from opkiln.lowering.algorithms.resampling import Resampling, headroom
from opkiln.lowering.kernels.calls import call
from opkiln.lowering.kernels.cpu.channelwise import Channelwise
from opkiln.lowering.kernels.cpu.direct import Direct
from opkiln.lowering.kernels.cpu.gradient import Gradient, GradientTransform
from opkiln.lowering.kernels.cpu.kernel import CpuKernel
from opkiln.lowering.kernels.cpu.multiversioned import Multiversioned
from opkiln.lowering.kernels.cpu.packing import Packing
from opkiln.lowering.kernels.cpu.plans import DensePlan, PlainPlan
from opkiln.lowering.kernels.cpu.resample import Resample
from opkiln.lowering.kernels.cpu.summary import Summarize
from opkiln.lowering.kernels.cpu.transforms import FilterTransform
from opkiln.lowering.kernels.cpu.units import FLOAT32
from opkiln.lowering.kernels.cpu.winograd import Winograd
from opkiln.lowering.kernels.selection import Lowered, narrowest, readable, repeat_channels
from opkiln.lowering.kernels.versions import Version


def emit_convolution(plan: DensePlan | PlainPlan, x: Tensor, w: Tensor) -> Lowered:
    """With weights [taps..., input, output]. The result has the dtype of the sums."""
    if isinstance(plan, DensePlan):
        return _dense(plan, x, w)
    x, kernel, dtype = plan.image.emit(x), plan.kernel, plan.kernel.dtype
    if isinstance(kernel, Channelwise):
        operands = [readable(repeat_channels(x, kernel.channels), dtype), hlo.convert(w, dtype)]
        return call(kernel, operands, (x.shape[0], *kernel.geometry.real_outputs, kernel.channels), dtype), kernel
    operands = [readable(operand, dtype) for operand in (x, w)]
    if kernel.parts == 1:
        return call(kernel, operands, (*x.shape[:-1], 1), dtype), kernel
    return hlo.total(call(kernel, operands, (*x.shape[:-1], kernel.parts, 1), dtype), (x.ndim - 1,)), kernel


def _dense(plan: DensePlan, x: Tensor, w: Tensor) -> Lowered:
    (image, plain, versions), multiplier, geometry = plan, plan.plain.tile.multiplier, plan.image.geometry
    if plain.pad_value:
        x = hlo.binary("xor", hlo.bitcast(x, multiplier.input), plain.pad_value)
    x = image.emit(hlo.convert(x, multiplier.input))
    w = hlo.pad(w, (*((0, 0),) * (w.ndim - 2), (0, plain.group_pitch - w.size(-2)), (0, 0)))
    weights = phases_as_groups(w, geometry, plain.groups)
    if all(isinstance(kernel, Winograd) and kernel.is_integer for kernel, _ in versions):
        x = narrowest(x, versions[0].kernel.tile.multiplier.input)
    kernels, operands = zip(*(_with_operands(version, plan, x, weights) for version in versions), strict=True)
    chosen = kernels[0].kernel if len(kernels) == 1 else Multiversioned(kernels, tuple(map(len, operands)))
    shape = (x.shape[0], *geometry.real_outputs, w.size(-1))
    y = call(chosen, [x, *(operand for own in operands for operand in own)], shape, multiplier.sum)
    if plain.pad_value:
        y = y - hlo.total(hlo.convert(w, y.dtype), tuple(range(w.ndim - 1))) * plain.pad_value
    return y, chosen


def _with_operands(
    version: Version[Direct | Winograd], plan: DensePlan, x: Tensor, weights: Tensor
) -> tuple[Version[CpuKernel], list[Tensor]]:
    """The operands after the image."""
    (kernel, is_taken), plain = version, plan.plain
    by_runs = hlo.reshape(weights, (weights.size(0), plain.geometry.taps, plain.run, plain.outputs))
    if isinstance(kernel, Winograd):
        operands = [_transformed_weights(kernel, weights, plan.image.geometry)]
        operands += [] if kernel.is_integer else kernel.direct.pack(by_runs)
        operands += [] if kernel.is_fused else [_transformed_input(kernel, x, is_taken)]
    elif weights.array is None and Packing.suits(kernel):
        kernel, operands = Packing.instead_of(kernel), [readable(by_runs, plain.tile.multiplier.weight)]
    else:
        operands = kernel.pack(by_runs)
    return Version(kernel, is_taken), operands


def _transformed_input(kernel: Winograd, x: Tensor, is_taken: Size) -> Tensor:
    """At a call that takes another version, this has no items."""
    transform, tiles = replace(kernel.inputs, batch=kernel.batch * is_taken), sizes.choose(is_taken, kernel.tiles, 0)
    return call(transform, [x], (1, sizes.larger(tiles * transform.tile_pitch, 1)), kernel.tile.multiplier.input)


def _transformed_weights(kernel: Winograd, weights: Tensor, geometry: Geometry) -> Tensor:
    tiling, (groups, _, depth, outputs) = kernel.tiling, weights.sizes
    if tiling.geometry != geometry:
        # The kernel takes the pixels of a stride as one.
        last = geometry.axes[-1]
        grid = hlo.reshape(weights, (groups, geometry.taps // last.taps, last.taps, depth * outputs))
        filled = hlo.pad(grid, ((0, 0), (0, 0), (0, -last.taps % last.stride), (0, 0)))
        weights = hlo.reshape(filled, (groups, tiling.geometry.taps, kernel.inputs.channels, outputs))
    panels, elements = kernel.direct.panels, kernel.depth * kernel.tile.width
    packed = hlo.reshape(kernel.tile.pack(tiling.split_taps(weights)), (panels, tiling.taps, elements))
    if packed.array is None:
        summary = Summarize(kernel.tile.lanes, panels, tiling.taps * kernel.depth, kernel.tile.width)
        operands = [packed] if kernel.is_integer else [packed, call(summary, [packed], summary.shape, packed.dtype)]
        transform = FilterTransform(tiling, summary, kernel.depth, kernel.tile.lanes)
        return call(transform, operands, (panels, tiling.points, elements), packed.dtype)
    matrix = functools.reduce(np.kron, tiling.matrices("filter"))
    with np.errstate(all="ignore"):
        return hlo.constant(np.stack([(matrix @ panel).astype(packed.dtype) for panel in packed.array]))


def emit_gradient(kernel: Gradient, x: Tensor, dy: Tensor, shape: Sequence[int]) -> Tensor:
    """A filter's gradient, of that shape."""
    operands = [x, dy]
    if summary := kernel.summary:
        operands.append(call(summary, [dy], summary.shape, FLOAT32))
    if not kernel.is_fused:
        operands.append(call(GradientTransform(kernel), [dy], (kernel.blocks[2], kernel.column_pitch), FLOAT32))
    shares = call(kernel, operands, (kernel.shares, math.prod(shape)), FLOAT32)
    return hlo.reshape(shares if kernel.shares == 1 else hlo.total(shares, (0,)), tuple(shape))


def emit_resample(kernel: Resample, x: Tensor, axes: Sequence[Resampling], w: Tensor | None = None) -> Tensor:
    operands, shape = [x], (x.shape[0], *kernel.result)
    for low, high, share in (axis.samples() for axis in axes):
        operands += [low, high, hlo.convert(share, x.dtype)]
    if w is None:
        return call(kernel, operands, shape, x.dtype)
    w = hlo.convert(w, x.dtype)
    scale = headroom(w)
    return call(kernel, [*operands, *kernel.pack(w / scale)], shape, x.dtype) * scale
