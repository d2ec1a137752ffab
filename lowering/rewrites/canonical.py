"""The one form of convolution that every target starts from: NHWC images, HWIO filters, and no batch groups."""

from dataclasses import replace

import numpy as np

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import ConvDimensions, Convolution, Ints
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import result, rewrite


def canonical_convolution(op: Operation) -> Convolution | None:
    """The attributes of a convolution that has that form."""
    conv = Convolution.from_op(op)
    is_canonical = conv.batch_groups == 1 and conv.dimensions == ConvDimensions.channels_last(len(conv.window.strides))
    return conv if is_canonical else None


def _transposed(x: Tensor, order: Ints) -> Tensor:
    """Before it is widened, so that a kernel still finds the narrow values."""
    moved = hlo.transpose(driver.before_widening(x), order)
    return moved if moved.dtype == x.dtype else hlo.emit("convert", [moved], moved.shape, x.dtype)


@rewrite("convolution")
def channels_last(op: Operation) -> Tensor | None:
    """Kernels know no other layout. IREE's own code for the others is slower, and some of it is wrong."""
    if canonical_convolution(op):
        return None
    lhs, rhs, conv = driver.read_convolution(op)
    (image, kernel, out), groups = conv.dimensions, conv.batch_groups
    x, w = _transposed(lhs, image.channels_last), _transposed(rhs, (*kernel.spatial, kernel.feature, kernel.batch))
    if groups > 1:
        batch, *spatial, channels = x.shape
        x = hlo.reshape(x, (groups, batch // groups, *spatial, channels))
        x = hlo.transpose(x, (*range(1, x.ndim - 1), 0, x.ndim - 1))
        x = hlo.reshape(x, (batch // groups, *spatial, groups * channels))
    dimensions = ConvDimensions.channels_last(x.ndim - 2)
    conv = replace(conv, dimensions=dimensions, feature_groups=conv.feature_groups * groups, batch_groups=1)
    return hlo.transpose(hlo.convolution(x, w, conv, result(op).dtype), np.argsort(out.channels_last).tolist())
