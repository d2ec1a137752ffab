"""The gradients of pools, and where their maxima lie. None needs a scatter: every pixel collects its own share."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.attributes import ConvDimensions, Ints, Window
from opkiln.dialects.stablehlo.composites import MAX_GRADIENT, composite
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Edges, Range, Shape, Size, product, proves
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Float, KnownInts, KnownShape, Operand, op
from opkiln.dialects.tensorflow.ops import windows
from opkiln.dialects.tensorflow.ops.pools import NARROW_FLOATS, NarrowFloat, Pool
from opkiln.dialects.tensorflow.ops.rules import INDICES, INT32, INT64, Real, require_dtype, require_parts
from opkiln.dialects.tensorflow.ops.windows import AnyPadding, DataFormat, Padding, VolumeFormat
from opkiln.signature import DType, sum_dtype

OtherNarrowFloat = Annotated[Tensor, Operand(NARROW_FLOATS)]


class Maxima(NamedTuple):
    output: Tensor
    argmax: Tensor


def _steps(pool: Pool) -> Ints:
    """The strides. A window that stays in one place is best taken to move by its own size."""
    return tuple(k if n == 1 else s for n, k, s in zip(pool.places, pool.taps, pool.window.strides, strict=True))


def _pad(x: Tensor, edges: Edges, value: Tensor | int = 0) -> Tensor:
    return hlo.pad(x, ((0, 0), *edges, (0, 0)), value)


@dataclass(frozen=True)
class _Tiles:
    """A padded channels-last image, cut into tiles of a stride each: [batch, tile, place in it, ..., channel].

    A window starts at a tile's corner, so it covers only one tile where windows do not overlap, and else a few.
    """

    pool: Pool

    @cached_property
    def reach(self) -> Ints:
        """How many tiles a window covers along each axis."""
        reach = tuple(-(-taps // step) for taps, step in zip(self.pool.taps, _steps(self.pool), strict=True))
        require_parts("the number of windows that overlap at a pixel", math.prod(reach))
        return reach

    @cached_property
    def edges(self) -> Edges:
        axes = zip(
            self.pool.sizes, self.pool.window.padding, self.pool.places, self.reach, _steps(self.pool), strict=True
        )
        return tuple((low, (places + reach - 1) * step - low - size) for size, (low, _), places, reach, step in axes)

    @cached_property
    def numbers(self) -> Tensor:
        """Each pixel's number in row-major order, and `nowhere` for padding."""
        dtype = INT64 if proves(self.nowhere >= 2**31) else INT32
        require(dtype == INT64 or self.nowhere < 2**31, f"the limit is 2**31 - 1 pixels, got {self.nowhere}")
        grid = hlo.reshape(indexing.count(self.nowhere, dtype), (1, *self.pool.sizes, 1))
        return self._cut(_pad(grid, self.edges, indexing.extent(self.nowhere, dtype)))

    @property
    def nowhere(self) -> Size:
        return product(self.pool.sizes)

    def _shifts(self) -> Iterator[Ints]:
        return itertools.product(*map(range, self.reach))

    def _cut(self, padded: Tensor) -> Tensor:
        split = (n for i, step in enumerate(_steps(self.pool)) for n in (padded.shape[1 + i] // step, step))
        return hlo.reshape(padded, (padded.shape[0], *split, padded.shape[-1]))

    def _per_tile(self, y: Tensor) -> Tensor:
        """A value for each tile, shaped to broadcast over its pixels."""
        return hlo.reshape(y, (y.shape[0], *(n for size in y.shape[1:-1] for n in (size, 1)), y.shape[-1]))

    def _under(self, tiles: Tensor, shift: Ints) -> Tensor:
        """What each window covers of the tile that lies `shift` tiles from its first."""
        ranges = {}
        for i, (j, step) in enumerate(zip(shift, _steps(self.pool), strict=True)):
            ranges[1 + 2 * i] = Range(j, self.pool.places[i])
            ranges[2 + 2 * i] = Range(0, min(step, self.pool.taps[i] - j * step))
        return hlo.slice(tiles, ranges)

    def first_maxima(self, x: Tensor, maxima: Tensor) -> Tensor:
        """The number of the first pixel of each window that holds its maximum, or a NaN."""
        tiles, wanted, firsts = self._cut(_pad(x, self.edges)), self._per_tile(maxima), []
        for shift in self._shifts():
            seen = self._under(tiles, shift)
            is_maximum = hlo.binary("or", hlo.compare(seen, "EQ", wanted), hlo.compare(seen, "NE", seen))
            candidates = hlo.select(is_maximum, self._under(self.numbers, shift), self.nowhere)
            firsts.append(hlo.reduce(candidates, "minimum", tuple(range(2, seen.ndim - 1, 2))))
        return functools.reduce(hlo.minimum, firsts)

    def collected(self, values: Tensor, receivers: Tensor) -> Tensor:
        """For each pixel, the sum of the values of the windows that name it as their receiver."""
        shares = []
        for shift in self._shifts():
            edges = tuple((j, reach - 1 - j) for j, reach in zip(shift, self.reach, strict=True))
            is_named = hlo.compare(self._per_tile(_pad(receivers, edges)), "EQ", self.numbers)
            shares.append(hlo.select(is_named, self._per_tile(_pad(values, edges)), 0))
        tiles = functools.reduce(Tensor.__add__, shares)
        sizes = (size + sum(edge) for size, edge in zip(self.pool.sizes, self.edges, strict=True))
        padded = hlo.reshape(tiles, (tiles.shape[0], *sizes, tiles.shape[-1]))
        return _pad(padded, tuple((-before, -after) for before, after in self.edges))


def max_gradient(pool: Pool, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    for name, other in (("orig_output", y), ("grad", dy)):
        windows.require_shape(name, other, "the forward output's shape", pool.output)
    if 0 in dy.shape or 0 in x.shape:
        return hlo.full(x.shape, 0, dy.dtype)
    # As in TensorFlow, the maxima are found again, so the values of `y` do not count.
    order, layout = pool.image.channels_last, ConvDimensions.channels_last(len(pool.taps)).lhs
    pool = replace(pool, image=layout, output=tuple(pool.output[axis] for axis in order))

    def meaning(x: Tensor, dy: Tensor) -> Tensor:
        tiles = _Tiles(pool)
        return tiles.collected(dy, tiles.first_maxima(x, pool.reduce(x, "maximum")))

    settings = {"taps": pool.taps, "strides": pool.window.strides, "padding": pool.window.padding}
    wide = [hlo.convert(hlo.transpose(z, order), sum_dtype(z.dtype)) for z in (x, dy)]
    dx = composite(MAX_GRADIENT, wide, settings, meaning)
    return hlo.transpose(hlo.convert(dx, dy.dtype), np.argsort(order).tolist())


def _average_gradient(shape: Shape, dy: Tensor, ksize: Ints, strides: Ints, padding: str, data_format: str) -> Tensor:
    x = windows.placeholder("orig_input_shape", shape, len(data_format), dy.dtype)
    pool, wide = Pool.over(x, ksize, strides, padding, data_format), sum_dtype(dy.dtype)
    windows.require_shape("grad", dy, "the forward output's shape", pool.output)
    if 0 in dy.shape or 0 in shape:
        return hlo.full(shape, 0, dy.dtype)
    # The pixels of a cell lie under the same windows, so the sums are done once for each cell.
    image, steps, unpadded = pool.image, _steps(pool), ((0, 0),) * dy.ndim
    cells = tuple(map(math.gcd, pool.taps, steps))
    taps = windows.arranged(image, 1, [k // cell for k, cell in zip(pool.taps, cells, strict=True)], 1)
    gaps = windows.arranged(image, 0, [step // cell - 1 for step, cell in zip(steps, cells, strict=True)], 0)
    sums = hlo.pad(hlo.convert(dy, wide) * pool.shares(wide), unpadded, 0, gaps)
    if max(taps) > 1:
        window = replace(Window.dense(dy.ndim), padding=tuple((k - 1, k - 1) for k in taps))
        sums = hlo.reduce_window(sums, "add", taps, window)
    dx = windows.repeated(hlo.convert(sums, dy.dtype), windows.arranged(image, 1, cells, 1))
    axes = zip(image.spatial, pool.sizes, pool.window.padding, strict=True)
    edges = [(-before, size + before - dx.shape[axis]) for axis, size, (before, _) in axes]
    return hlo.pad(dx, windows.arranged(image, (0, 0), edges, (0, 0)))


@op
def MaxPoolWithArgmax(
    input: Real,
    ksize: Ints,
    strides: Ints,
    padding: Padding,
    Targmax: DType = INT64,
    include_batch_in_index: bool = False,
) -> Maxima:
    """MaxPool on NHWC images, and the flat index of each window's first maximum."""
    require_dtype("Targmax", Targmax, INDICES)
    pool = Pool.over(input, ksize, strides, padding, "NHWC")
    maxima = pool.reduce(input, "maximum")
    if 0 in maxima.shape or 0 in input.shape:
        return Maxima(maxima, hlo.full(maxima.shape, 0, Targmax))
    pixels = hlo.convert(_Tiles(pool).first_maxima(input, maxima), Targmax)
    if include_batch_in_index:
        pixels += indexing.places(input.shape, 0, Targmax) * product(pool.sizes)
    return Maxima(maxima, pixels * input.shape[3] + indexing.places(input.shape, 3, Targmax))


@op
def MaxPoolGrad(
    orig_input: Real,
    orig_output: Real,
    grad: Real,
    ksize: Ints,
    strides: Ints,
    padding: AnyPadding,
    explicit_paddings: Ints = (),
    data_format: DataFormat = "NHWC",
) -> Tensor:
    """The gradient of MaxPool. Among equal maxima, the first in row-major order gets it all."""
    pool = Pool.over(orig_input, ksize, strides, padding, data_format, explicit_paddings)
    return max_gradient(pool, orig_input, orig_output, grad)


@op
def MaxPoolGradV2(
    orig_input: Real,
    orig_output: Real,
    grad: Real,
    ksize: KnownInts,
    strides: KnownInts,
    padding: Padding,
    data_format: DataFormat = "NHWC",
) -> Tensor:
    """MaxPoolGrad, with the window and strides as inputs."""
    return MaxPoolGrad(orig_input, orig_output, grad, ksize, strides, padding, (), data_format)


@op
def MaxPool3DGrad(
    orig_input: NarrowFloat,
    orig_output: NarrowFloat,
    grad: OtherNarrowFloat,
    ksize: Ints,
    strides: Ints,
    padding: Padding,
    data_format: VolumeFormat = "NDHWC",
) -> Tensor:
    """The gradient of MaxPool3D. Among equal maxima, the first in row-major order gets it all."""
    return max_gradient(Pool.over(orig_input, ksize, strides, padding, data_format), orig_input, orig_output, grad)


@op
def AvgPoolGrad(
    orig_input_shape: KnownShape,
    grad: Float,
    ksize: Ints,
    strides: Ints,
    padding: Padding,
    data_format: DataFormat = "NHWC",
) -> Tensor:
    """The gradient of AvgPool."""
    return _average_gradient(orig_input_shape, grad, ksize, strides, padding, data_format)


@op
def AvgPool3DGrad(
    orig_input_shape: KnownShape,
    grad: Float,
    ksize: Ints,
    strides: Ints,
    padding: Padding,
    data_format: VolumeFormat = "NDHWC",
) -> Tensor:
    """The gradient of AvgPool3D."""
    return _average_gradient(orig_input_shape, grad, ksize, strides, padding, data_format)
