"""Giving convolutions, products and pools to a GPU's kernels."""

import math
from dataclasses import astuple, dataclass, replace
from typing import Literal

from opkiln.dialects.stablehlo import hlo, sizes
from opkiln.dialects.stablehlo.attributes import DotDimensions, Ints, Window
from opkiln.dialects.stablehlo.sizes import Shape, product
from opkiln.dialects.stablehlo.tensor import Tensor, producer
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.lowering.algorithms.phases import phases_as_groups, with_phases
from opkiln.lowering.algorithms.resampling import Resampling, headroom
from opkiln.lowering.algorithms.winograd_tiling import Tiling
from opkiln.lowering.kernels.calls import call
from opkiln.lowering.kernels.gpu import search
from opkiln.lowering.kernels.gpu.channelwise import Channelwise
from opkiln.lowering.kernels.gpu.gemm import MOST_TERMS, Gemm, Product
from opkiln.lowering.kernels.gpu.halo import Halo
from opkiln.lowering.kernels.gpu.matrices import Filter, Matrix, Patches, Strided
from opkiln.lowering.kernels.gpu.panels import chunk_of
from opkiln.lowering.kernels.gpu.reduction import DepthwiseGradient, Reduction
from opkiln.lowering.kernels.gpu.resample import resample
from opkiln.lowering.kernels.gpu.tiles import Multiplier
from opkiln.lowering.kernels.gpu.units import GpuUnit
from opkiln.lowering.kernels.gpu.winograd import best_winograd
from opkiln.lowering.kernels.selection import Lowered, Selector, readable
from opkiln.lowering.kernels.views import View
from opkiln.lowering.layers import ConvolutionLayer, Image
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import Declined
from opkiln.signature import DType, dtypes

(_FLOAT32,) = dtypes("float32")
# From this many outputs of each channel on, a depthwise layer fills enough of a product's tile.
_LEAST_COLUMNS = 16
# With less than this growth or fewer channels, blending a resize's products costs what it saves.
_LEAST_GROWTH, _LEAST_CHANNELS = 2, 16
# A longer sum in one thread would lose accuracy.
_MOST_POOLED = 1024


@dataclass(frozen=True)
class GpuSelector(Selector):
    unit: GpuUnit

    def convolve(self, layer: ConvolutionLayer, x: Tensor, w: Tensor) -> Lowered:
        multiplier, image = self._multiplier(x, w, layer.dtype), with_phases(layer.image)
        x, geometry, outputs = image.emit(x), image.geometry, layer.outputs // layer.groups
        shape = (image.batch, *geometry.real_outputs, layer.outputs)
        if layer.depth == 1 and outputs < _LEAST_COLUMNS and image.taps and geometry.taps <= MOST_TERMS:
            kernel = Channelwise(self.unit, "convolve", geometry, image.batch, layer.outputs, multiplier.sum, outputs)
            return call(kernel, [readable(t, multiplier.sum) for t in (x, w)], shape, multiplier.sum), kernel
        x, terms = readable(x, multiplier.lhs), geometry.taps * layer.depth
        is_plain = multiplier.lhs == _FLOAT32 and layer.groups == geometry.phases == 1
        if is_plain and (halo := Halo.best(self.unit, geometry, image.batch, layer.depth, outputs)):
            filled = hlo.pad(hlo.convert(w, _FLOAT32), (*((0, 0),) * 3, (0, -outputs % 4)))
            return call(halo, [x, filled], shape, _FLOAT32), halo
        packed, weights = self._filter(w, geometry, layer.groups, multiplier)
        patches = Patches(x.dtype, True, geometry, layer.groups, layer.depth)
        rows, phased = image.batch * geometry.pixels, geometry if geometry.phases > 1 else None
        job = Product(multiplier, patches, weights, rows, outputs, terms, geometry.phases, layer.groups, phased)
        if is_plain and not layer.exact and x.dtype == _FLOAT32 and w.array is not None and geometry.taps > 1:
            direct, w = search.best_gemm(self.unit, job), hlo.convert(w, _FLOAT32)
            if plan := best_winograd(self.unit, direct, list(Tiling.options(geometry)), image.batch, w):
                return plan.emit(x, w, packed), plan
        return self.gemm(job, x, packed, shape)

    def convolve_resized(self, x: Tensor, axes: list[Resampling], w: Tensor, exact: bool) -> Lowered | None:
        is_growing = sizes.allows(product(axis.outputs for axis in axes) >= _LEAST_GROWTH * product(x.shape[1:3]))
        if x.size(3) < _LEAST_CHANNELS or not is_growing:
            return None
        w = hlo.convert(w, x.dtype)
        scale = headroom(w)
        taps = hlo.reshape(hlo.transpose(w / scale, (2, 0, 1, 3)), (1, 1, x.size(3), math.prod(w.sizes) // x.size(3)))
        products, _ = self.convolve(ConvolutionLayer.of(x, taps, Window.dense(2), 1, x.dtype, exact), x, taps)
        y, kernel = resample(self.unit, products, axes, w.size(3))
        return y * scale, kernel

    def multiply(self, a: Tensor, b: Tensor, numbers: DotDimensions, y: Tensor, exact: bool) -> Lowered:
        multiplier, (a_stack, b_stack, a_sum, b_sum) = self._multiplier(a, b, y.dtype), astuple(numbers)
        stack, terms = (tuple(a.shape[axis] for axis in axes) for axes in (a_stack, a_sum))
        end = a.ndim - len(a_sum)
        rows, columns = y.shape[len(stack) : end], y.shape[end:]
        a, lhs = self._matrix(a, a_stack, a_sum, multiplier.lhs)
        if b.array is None:
            b, rhs = self._matrix(b, b_stack, b_sum, multiplier.rhs)
        else:
            b = hlo.transpose(b, (*b_stack, *b_sum, *_others(b, b_stack + b_sum)))
            b, rhs = self._weights(hlo.reshape(b, (product(stack), product(terms), product(columns))), multiplier)
        job = Product(multiplier, lhs, rhs, product(rows), product(columns), product(terms), product(stack))
        result, kernel = self.gemm(job, a, b, (*stack, *rows, job.columns))
        return hlo.convert(hlo.reshape(result, y.shape), y.dtype), kernel

    def filter_gradient(self, image: Image, x: Tensor, dy: Tensor, groups: int, exact: bool) -> Lowered:
        multiplier, geometry = self._multiplier(x, dy, _FLOAT32), image.geometry
        depth, outputs, pixels = x.size(-1) // groups, dy.size(-1), image.batch * geometry.pixels
        shape, columns = (*image.taps, depth, outputs), outputs // groups
        if depth == 1 < groups and columns < _LEAST_COLUMNS:
            kernel = DepthwiseGradient(self.unit, "add", 1, pixels, math.prod(shape), _FLOAT32, None, geometry, columns)
            parts = call(kernel, [readable(t, _FLOAT32) for t in (x, dy)], (kernel.parts, kernel.inner), _FLOAT32)
            return hlo.reshape(self._total(parts), shape), kernel
        x, dy = readable(x, multiplier.lhs), readable(dy, multiplier.rhs)
        lhs, rhs = Patches(x.dtype, False, geometry, groups, depth), Strided(dy.dtype, False, columns, outputs, columns)
        return self.gemm(Product(multiplier, lhs, rhs, geometry.taps * depth, columns, pixels, 1, groups), x, dy, shape)

    def pool(self, image: Image, x: Tensor, combiner: Literal["add", "maximum"], dtype: DType) -> Lowered:
        if not image.taps:
            raise Declined("its window is one element")
        if image.geometry.taps > (_MOST_POOLED if combiner == "add" else MOST_TERMS):
            raise Declined(f"a window of {image.geometry.taps} elements is too long for one thread")
        kernel = Channelwise(self.unit, combiner, image.geometry, image.batch, image.channels, dtype)
        return call(kernel, [x], (image.batch, *image.geometry.outputs, image.channels), dtype), kernel

    def gemm(self, job: Product, a: Tensor, b: Tensor, shape: Shape) -> tuple[Tensor, Gemm]:
        kernel = search.best_gemm(self.unit, job)
        if kernel.parts == 1:
            return call(kernel, [a, b], shape, job.multiplier.sum), kernel
        return self._total(call(kernel, [a, b], (kernel.parts, *shape), job.multiplier.sum)), kernel

    def _total(self, parts: Tensor) -> Tensor:
        """Along the first axis, by a kernel that gives its epilogue the other axes as they are."""
        if parts.shape[0] == 1:
            return hlo.reshape(parts, parts.shape[1:])
        kernel = Reduction(self.unit, "add", 1, parts.shape[0], product(parts.shape[1:]), parts.dtype, parts.shape[-1])
        return call(kernel, [parts], parts.shape[1:], parts.dtype)

    def _multiplier(self, a: Tensor, b: Tensor, result: DType) -> Multiplier:
        if result.kind == "c":
            raise Declined("no kernel multiplies complex numbers")
        return Multiplier.of(self.unit, a.dtype, b.dtype, result)

    def _filter(self, w: Tensor, geometry: Geometry, groups: int, multiplier: Multiplier) -> tuple[Tensor, Matrix]:
        if w.array is None and (view := View.of(readable(w, multiplier.rhs))).is_whole:
            pitches = tuple(span.pitch for span in view.spans)
            matrix = Filter(view.source.dtype, geometry, groups, w.size(-2), w.size(-1) // groups, view.offset, pitches)
            if matrix.along_sum or not multiplier.is_bytes:
                return view.source, matrix
        return self._weights(phases_as_groups(w, geometry, groups), multiplier)

    def _weights(self, w: Tensor, multiplier: Multiplier) -> tuple[Tensor, Strided]:
        """From [group, terms..., column]. Constants are laid out as they are best read, in whole chunks."""
        w = hlo.reshape(w, (w.shape[0], product(w.shape[1:-1]), w.shape[-1]))
        along_sum = multiplier.is_bytes or (w.array is not None and multiplier.rhs != multiplier.sum)
        w = readable(hlo.transpose(w, (0, 2, 1)) if along_sum else w, multiplier.rhs)
        if w.array is not None:
            w = hlo.pad(hlo.convert(w, multiplier.rhs), ((0, 0), (0, 0), (0, -w.size(2) % chunk_of(multiplier.rhs))))
        return w, _strided(w, along_sum)

    def _matrix(self, x: Tensor, stack: Ints, summed: Ints, dtype: DType) -> tuple[Tensor, Strided]:
        """An operand of a product, where it lies if that can be."""
        lines = _others(x, stack + summed)
        if (moved := producer(x.value, "transpose")) is not None:
            x, order = driver.operands(moved)[0], list(moved.attributes["permutation"])
            stack, summed, lines = (tuple(order[axis] for axis in axes) for axes in (stack, summed, lines))
        along_sum = dtype.itemsize == 1 or x.ndim - 1 not in lines
        runs = (stack, lines, summed) if along_sum else (stack, summed, lines)
        shape = tuple(product(x.shape[axis] for axis in axes) for axes in runs)
        x = readable(hlo.reshape(hlo.transpose(x, sum(runs, ())), shape), dtype)
        return x, _strided(x, along_sum)


def _others(x: Tensor, axes: Ints) -> Ints:
    return tuple(axis for axis in range(x.ndim) if axis not in axes)


def _strided(x: Tensor, along_sum: bool) -> Strided:
    """Of [group, run, element]."""
    matrix = Strided(x.dtype, along_sum, x.shape[2], x.shape[2], product(x.shape[1:]))
    return replace(matrix, group_pitch=0) if x.shape[0] == 1 else matrix
