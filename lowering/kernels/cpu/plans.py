"""Choosing how a CPU does a convolution. All of this is a function of the layer's description, and emits nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.attributes import Window
from opkiln.dialects.stablehlo.sizes import product
from opkiln.lowering.algorithms.indices import ceil_div
from opkiln.lowering.algorithms.phases import phases_as_groups, with_phases
from opkiln.lowering.kernels import accuracy, costs
from opkiln.lowering.kernels.cpu import pairing, search
from opkiln.lowering.kernels.cpu.channelwise import Channelwise
from opkiln.lowering.kernels.cpu.direct import Direct
from opkiln.lowering.kernels.cpu.reduction import Reduction
from opkiln.lowering.kernels.cpu.search import ValueLimits, WeightCost
from opkiln.lowering.kernels.cpu.tile import Tile
from opkiln.lowering.kernels.cpu.units import FLOAT32, INT32, Multiplier, VectorUnit
from opkiln.lowering.kernels.cpu.winograd import Winograd
from opkiln.lowering.kernels.samples import samples, specialised
from opkiln.lowering.kernels.versions import Version
from opkiln.lowering.layers import ConvolutionLayer, Image
from opkiln.signature import BFLOAT16, Array, DType


class Machine(NamedTuple):
    """What a plan depends on beside its layer."""

    unit: VectorUnit
    model_bytes: int

    def weight_cost(self, layer: ConvolutionLayer) -> WeightCost:
        if layer.weights is None:
            return WeightCost(making=costs.PACKING_CYCLES, fetching=0)
        # A large model's weights come from main memory at each call.
        is_large = self.model_bytes > costs.SHARED_CACHE
        return WeightCost(making=0, fetching=is_large / (costs.MEMORY_RATE * self.unit.beats))

    def may_pair(self, weights: Array | None, dtype: DType) -> bool:
        return bool(self.unit.adders) and dtype == FLOAT32 and weights is not None


class DensePlan(NamedTuple):
    image: Image  # As the kernels read it.
    plain: Direct  # Says what a tap reads, and how bytes are shifted.
    versions: Sequence[Version[Direct | Winograd]]


class PlainPlan(NamedTuple):
    image: Image
    kernel: Channelwise | Reduction


def plan_convolution(layer: ConvolutionLayer, machine: Machine) -> DensePlan | PlainPlan:
    unit, image = machine.unit, layer.image
    multiplier = unit.multiplier(layer.input_dtype, layer.weight_dtype, layer.dtype)
    lanes = unit.lanes(multiplier.sum)
    is_depthwise = layer.depth == 1 and layer.groups > 1 and layer.outputs // layer.groups <= lanes // 2
    # Phases need the padding to be zero.
    image = with_phases(image, is_depthwise or not _shift(layer, multiplier))
    if is_depthwise:
        geometry = replace(image, shape=(*image.shape[:-1], layer.outputs)).geometry
        return PlainPlan(image, Channelwise(unit, "convolve", geometry, image.batch, layer.outputs, multiplier.sum))
    # A tile would use one lane in each register.
    is_one_sum = image.window == Window.dense(len(image.taps)) and math.prod(image.taps) * layer.outputs == 1
    if is_one_sum and multiplier.sum.kind == "f" and layer.depth >= 2 * lanes:
        return PlainPlan(image, Reduction(unit, "add", product(image.shape[:-1]), layer.depth, 1, multiplier.sum))
    # An odd channel out would be multiplied along with the next pixel's first, which may be a NaN.
    halves = unit.halves if layer.input_dtype == layer.weight_dtype == BFLOAT16 and layer.depth % 2 == 0 else None
    options = [multiplier, halves] if halves and halves.sum == multiplier.sum else [multiplier]
    plans = [_dense_plan(replace(layer, image=image), machine, option) for option in options]
    largest = samples([image.shape, image.geometry.outputs], plans)[-1]
    cost = machine.weight_cost(layer).total
    return search.fastest(plans, lambda plan: cost(specialised(plan.versions[-1].kernel, largest)))


def _dense_plan(layer: ConvolutionLayer, machine: Machine, multiplier: Multiplier) -> DensePlan:
    weights, groups, shift = layer.weights, layer.groups, _shift(layer, multiplier)
    is_bytes = layer.input_dtype.itemsize == layer.weight_dtype.itemsize == 1 and multiplier.sum == INT32
    limits = ValueLimits.of(weights) if is_bytes and weights is not None and math.prod(layer.image.taps) > 1 else None
    (image, run), depth = lay_out(layer.image, groups, multiplier.depth, shift), layer.depth
    if groups == 1 and image.channels > depth:
        # Winograd takes only whole steps, so the channels that fill the last one count as real.
        depth = run = image.channels
    geometry, any_tile = image.geometry, Tile(machine.unit, multiplier, 1, 1)
    runs = geometry.with_last(taps=1) if run > depth else geometry
    plain = Direct(any_tile, runs, image.batch, run, groups, depth, layer.outputs // groups, shift)
    job = search.Job(plain, geometry, machine.weight_cost(layer), limits)

    def plan(may_transform: bool, may_pair: bool = False) -> DensePlan:
        return DensePlan(image, plain, search.convolution_versions(job, image.shape, may_transform, may_pair))

    if layer.exact or not (multiplier.input == FLOAT32 or limits):
        return plan(may_transform=False)
    best = plan(True, groups == 1 and machine.may_pair(weights, multiplier.sum))
    # These read all the weights, so they are asked only once they matter.
    if weights is None or limits or all(type(kernel) is Direct for kernel, _ in best.versions):
        return best
    if needs_plain_sum(phases_as_groups(hlo.constant(weights), geometry, groups).array):
        return plan(may_transform=False)
    return (
        plan(True) if any(kernel.tile.is_paired for kernel, _ in best.versions) and not pairing.suits(weights) else best
    )


def needs_plain_sum(weights: Array | None) -> bool:
    """From [group, taps..., input, output]. Kernels judge for themselves those that arrive at run time."""
    return weights is not None and accuracy.any_needs_plain_sum(weights.reshape(len(weights), -1, weights.shape[-1]))


def _shift(layer: ConvolutionLayer, multiplier: Multiplier) -> int:
    """Bytes of the wrong sign are moved by 128, padding included, and the sums are moved back."""
    if multiplier.input.itemsize > 1 or layer.input_dtype == multiplier.input:
        return 0
    return 128 if multiplier.input.kind == "u" else -128


def lay_out(image: Image, groups: int, step: int, pad_value: int) -> tuple[Image, int]:
    """The image as it is best read, and how many elements in a row one tap can then take.

    A row of taps with nothing between them can be read as one long tap. With few channels, that is worth a pass to
    write the padding out. A tap's last `step` may read on, against weights of zero, so that memory must exist.
    """
    geometry, depth = image.geometry, image.channels // groups
    row = geometry.axes[-1] if image.taps else None
    is_long = sizes.allows(image.batch * geometry.pixels * geometry.taps > costs.DISPATCH_CYCLES // 8)
    is_dense = row and row.taps > 1 and row.dilation == groups == 1 and not row.lhs_dilation
    if not row or not is_dense or (row.is_padded and not (depth < costs.FEW_CHANNELS and is_long)):
        return image.padded(((0, -depth % step),), pad_value), depth
    run = depth * row.taps
    if row.is_padded or run % step or (depth < costs.FEW_CHANNELS and 1 < row.stride < row.taps):
        # Cut to what is read, and fill up to whole strides, which Winograd may take as one pixel.
        used, spare = row.before + row.reach, ceil_div(-run % step, depth)
        image = image.padded(((row.before, row.reach - row.size), (0, 0)), pad_value)
        image = image.padded(((0, spare + -(used + spare) % min(row.stride, row.taps)), (0, 0)), pad_value)
        image = image.with_window(padding=(*image.window.padding[:-1], (0, used - image.shape[-2])))
    return image, run
