"""Ways around IREE's faults on CPU. tests/test_iree_faults.py fails for each one that is no longer needed."""

from dataclasses import replace
from typing import Any

import numpy as np

from opkiln.dialects import attributes, hlo, mlir
from opkiln.dialects.attributes import Convolution
from opkiln.dialects.hlo import Tensor
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.algebra import with_operands
from opkiln.lowering.rewrites.driver import operands, result, rewrite


@rewrite("convolution")
def reverse_filter_first(op: Any) -> Tensor | None:
    """`window_reversal` fails to compile at some shapes."""
    if "window_reversal" not in op.attributes:
        return None
    (lhs, rhs), conv = operands(op), Convolution.from_op(op)
    flags = zip(conv.dimensions.rhs.spatial, op.attributes["window_reversal"], strict=True)
    flipped = hlo.reverse(rhs, tuple(axis for axis, flag in flags if flag))
    return hlo.convolution(
        lhs, flipped if flipped.array is not None else hlo.barrier(flipped), conv, result(op).dtype
    )


@rewrite("convolution")
def tighten_padding(op: Any) -> Tensor | None:
    """Input that no window reads fails to compile, if the output is one wide."""
    (lhs, rhs), conv = operands(op), Convolution.from_op(op)
    window, (image, kernel, _), edges = conv.window, conv.dimensions, []
    for i, (before, after) in enumerate(window.padding):
        room = window.padded(i, lhs.size(image.spatial[i])) - window.span(i, rhs.size(kernel.spatial[i]))
        edges.append((before, after - room % window.strides[i]))
    if tuple(edges) == window.padding:
        return None
    return hlo.convolution(
        lhs, rhs, replace(conv, window=replace(window, padding=tuple(edges))), result(op).dtype
    )


@rewrite("convolution", "dot_general")
def widen_behind_barrier(op: Any) -> Tensor | None:
    """Unsigned operands are read as signed, even through a `convert`. Depthwise cannot widen at all."""
    xs, y = operands(op), result(op)
    unsigned = any(driver.before_widening(x).dtype.kind == "u" for x in xs)
    grouped = driver.kind(op) == "convolution" and Convolution.from_op(op).feature_groups > 1
    if not unsigned and not (grouped and xs[0].dtype != y.dtype):
        return None
    wide = mlir.signed(y.dtype)
    widened = [hlo.barrier(hlo.convert(x, wide)) for x in xs]
    return hlo.convert(with_operands(op, widened, Tensor(y.shape, wide)), y.dtype)


@rewrite("gather")
def clamp_gather_indices(op: Any) -> Tensor | None:
    """An index out of range is not clamped, and reads other memory."""
    x, indices = operands(op)
    if hlo.producer(indices.value, "optimization_barrier"):
        return None
    axes, vector_axis = attributes.gather_indexing(op)
    sizes = list(op.attributes["slice_sizes"])
    last = np.minimum([x.size(axis) - sizes[axis] for axis in axes], np.iinfo(indices.dtype).max)
    limit = hlo.constant(last, indices.dtype)
    limit = (
        hlo.along(limit, vector_axis, indices.ndim) if vector_axis < indices.ndim else hlo.reshape(limit, ())
    )
    clamped = hlo.clip(indices, 0, limit)
    if indices.array is not None and np.array_equal(np.asarray(clamped.array), indices.array):
        return None
    # The barrier marks the indices as done.
    return with_operands(op, [x, hlo.barrier(clamped)], result(op))


@rewrite("dynamic_update_slice")
def update_a_copy(op: Any) -> Tensor | None:
    """Updating an argument changes the caller's array. So update zeros and a mask, and select."""
    x, update, *starts = operands(op)
    if driver.uniform_value(x) is not None:
        return None

    def placed(values: Tensor) -> Tensor:
        blank = hlo.full(x.shape, 0, values.dtype, like=[x])
        return with_operands(op, [blank, values, *starts], blank)

    mask = placed(hlo.full(update.shape, True, np.dtype(np.bool_), like=[update]))
    return hlo.select(mask, placed(update), x)


CPU_FAULTS = [
    reverse_filter_first,
    tighten_padding,
    widen_behind_barrier,
    clamp_gather_indices,
    update_a_copy,
]
