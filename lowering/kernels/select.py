"""Choosing a kernel for each convolution, matmul and pool, and bringing its operands into shape."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opkiln.dialects import hlo
from opkiln.dialects.attributes import Convolution, DotDimensions, Window
from opkiln.dialects.hlo import Tensor
from opkiln.lowering.kernels import direct, elementwise
from opkiln.lowering.kernels.channelwise import Channelwise
from opkiln.lowering.kernels.direct import Direct
from opkiln.lowering.kernels.geometry import Geometry
from opkiln.lowering.kernels.launch import Kernel, Launcher
from opkiln.lowering.kernels.tile import Tile, ceil
from opkiln.lowering.kernels.units import VectorUnit
from opkiln.lowering.rewrites import driver
from opkiln.signature import DType

# Below this many input channels, a tap on its own is too short a loop.
_FEW_CHANNELS = 16


class Declined(Exception):
    """No kernel covers the op, for the reason given."""


@dataclass
class Selector:
    unit: VectorUnit
    launcher: Launcher

    def lower(self, op: Any) -> tuple[Tensor, Kernel]:
        methods = {"convolution": self._convolution, "dot_general": self._matmul, "reduce_window": self._pool}
        return methods[driver.kind(op)](op)

    def _matmul(self, op: Any) -> tuple[Tensor, Kernel]:
        a, b = map(driver.before_widening, driver.operands(op))
        numbers = DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
        if (a.ndim, b.ndim, driver.result(op).ndim) != (2, 2, 2) or numbers.lhs_batching_dimensions:
            raise Declined("only products of two matrices have a kernel")
        (i,), (j,) = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
        a, b = hlo.transpose(a, (1 - i, i)), hlo.transpose(b, (j, 1 - j))
        return self._convolve(a, b, Window.dense(0), 1, driver.result(op).dtype)

    def _convolution(self, op: Any) -> tuple[Tensor, Kernel]:
        lhs, rhs = map(driver.before_widening, driver.operands(op))
        conv = Convolution.from_op(op)
        if "window_reversal" in op.attributes:
            raise Declined("no kernel reverses its window")
        (image, kernel, out), window = conv.dimensions, conv.window
        x = hlo.transpose(lhs, image.channels_last)
        if conv.batch_groups > 1:
            x = _batch_groups_as_features(x, conv.batch_groups)
        if set(window.lhs_dilation) - {1}:
            x = hlo.pad(x, ((0, 0),) * x.ndim, 0, (0, *(n - 1 for n in window.lhs_dilation), 0))
            window = replace(window, lhs_dilation=(1,) * len(image.spatial))
        w = hlo.transpose(rhs, (*kernel.spatial, kernel.feature, kernel.batch))
        y, chosen = self._convolve(x, w, window, conv.feature_groups * conv.batch_groups, driver.result(op).dtype)
        return hlo.transpose(y, np.argsort(out.channels_last).tolist()), chosen

    def _convolve(self, x: Tensor, w: Tensor, window: Window, groups: int, dtype: DType) -> tuple[Tensor, Kernel]:
        """On a channels-last image, with weights [taps..., input, output]."""
        *taps, depth, outputs = w.sizes
        if depth == 1 and outputs == groups > 1:
            wide = self.unit.multiplier(x.dtype, w.dtype, dtype).sum
            x = x if x.dtype in elementwise.DTYPES else hlo.convert(x, wide)
            geometry = Geometry.of(_spatial(x), groups, taps, window)
            kernel: Kernel = Channelwise(self.unit, "convolve", geometry, x.shape[0], groups, wide)
            y = self.launcher.call(kernel, [x, hlo.convert(w, wide)], (x.shape[0], *geometry.outputs, groups), wide)
        else:
            y, kernel = self._direct(x, w, window, groups, dtype)
        return hlo.convert(y, dtype), kernel

    def _direct(self, x: Tensor, w: Tensor, window: Window, groups: int, dtype: DType) -> tuple[Tensor, Kernel]:
        *taps, depth, outputs = w.sizes
        multiplier = self.unit.multiplier(x.dtype, w.dtype, dtype)
        # Bytes of the wrong sign are moved by 128, padding included, and the sums are moved back.
        shift = 0
        if multiplier.input.itemsize == 1 and x.dtype != multiplier.input:
            shift = 128 if multiplier.input.kind == "u" else -128
            x = hlo.binary("xor", hlo.bitcast(x, multiplier.input), shift)
        x = hlo.convert(x, multiplier.input)

        geometry, run = Geometry.of(_spatial(x), x.size(-1), taps, window), depth
        shape, edges = (x.shape[0], *geometry.outputs, outputs), [(0, 0)] * x.ndim
        # A row of taps with nothing between them is read as one long tap.
        joined = bool(taps) and taps[-1] > 1 and window.rhs_dilation[-1] == 1 and groups == 1
        joined = joined and (not geometry.axes[-1].is_padded or depth < _FEW_CHANNELS)
        if joined:
            run *= taps[-1]
            row = geometry.axes[-1]
            # A tap's last step may read on, against weights of zero, so the memory has to be there.
            end = row.position(row.outputs - 1, row.taps) + ceil(-run % multiplier.depth, depth)
            edges[-2] = (max(row.before, 0), max(end - row.size, 0))
        else:
            edges[-1] = (0, -run % multiplier.depth)
        x = hlo.pad(x, tuple(edges), shift)
        axes = list(Geometry.of(_spatial(x), x.size(-1), taps, window).axes)
        axes = [replace(axis, outputs=old.outputs) for axis, old in zip(axes, geometry.axes, strict=True)]
        if joined:
            axes[-1] = replace(axes[-1], taps=1, before=min(axes[-1].before, 0))
        geometry = Geometry(tuple(axes), math.prod(_spatial(x)) * x.size(-1))

        pixels = (x.shape[0] or direct.USUAL_BATCH) * geometry.pixels
        tile = Tile.best(self.unit, multiplier, pixels, outputs // groups, direct.MOST_ROWS)
        kernel = Direct(tile, geometry, x.shape[0], run, groups, depth, outputs // groups, shift)
        grouped = hlo.transpose(hlo.reshape(w, (geometry.taps, run, groups, outputs // groups)), (2, 0, 1, 3))
        y = self.launcher.call(kernel, [x, tile.pack(grouped)], shape, multiplier.sum)
        if shift:
            y = y - hlo.total(hlo.convert(w, y.dtype), tuple(range(w.ndim - 1))) * shift
        return y, kernel

    def _pool(self, op: Any) -> tuple[Tensor, Kernel]:
        x, start = driver.operands(op)
        combiner = driver.kind(op.regions[0].blocks[0].operations[0])
        window = Window.from_op(op, x.ndim, "base_dilations", "window_dilations")
        taps = tuple(op.attributes["window_dimensions"])
        if combiner not in ("add", "maximum") or start.array != hlo.identity_of(combiner, x.dtype):
            raise Declined("only plain sums and maxima have a kernel")
        if x.dtype not in elementwise.DTYPES:
            raise Declined(f"no pooling kernel takes {x.dtype}")
        still = [i for i in range(x.ndim) if (taps[i], window.strides[i], window.padding[i]) == (1, 1, (0, 0))]
        if len(still) < 2 or still[0] != 0 or set(window.lhs_dilation) - {1}:
            raise Declined("the window must leave a batch axis and a channel axis alone")
        channel = still[-1]
        spatial = [i for i in range(1, x.ndim) if i != channel]
        x = hlo.transpose(x, order := (0, *spatial, channel))
        geometry = Geometry.of(_spatial(x), x.size(-1), [taps[i] for i in spatial], window.along(spatial))
        kernel = Channelwise(
            self.unit, "add" if combiner == "add" else "maximum", geometry, x.shape[0], x.size(-1), x.dtype
        )
        y = self.launcher.call(kernel, [x], (x.shape[0], *geometry.outputs, x.size(-1)), x.dtype)
        return hlo.transpose(y, np.argsort(order).tolist()), kernel


def _spatial(x: Tensor) -> list[int]:
    return [x.size(axis) for axis in range(1, x.ndim - 1)]


def _batch_groups_as_features(x: Tensor, groups: int) -> Tensor:
    batch, *spatial, features = x.sizes
    split = hlo.reshape(x, (groups, batch // groups, *spatial, features))
    moved = hlo.transpose(split, (*range(1, x.ndim), 0, x.ndim))
    return hlo.reshape(moved, (batch // groups, *spatial, groups * features))
