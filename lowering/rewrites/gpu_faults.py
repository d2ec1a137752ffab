"""Ways around IREE's faults on GPUs. tests/lowering/test_gpu_faults.py fails for each one that is no longer needed."""

import math
from dataclasses import astuple, replace
from typing import Any

from iree.compiler import ir

from opkiln.dialects.stablehlo import hlo, mlir
from opkiln.dialects.stablehlo.attributes import Window
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.canonical import canonical_convolution
from opkiln.lowering.rewrites.driver import operands, result, rewrite, with_operands
from opkiln.lowering.rewrites.fusion_limits import LONGEST_CHAIN
from opkiln.lowering.rewrites.gpu_algebra import as_product, padded
from opkiln.lowering.rewrites.iree_faults import joined_by_copies, pooled_after_padding
from opkiln.lowering.rewrites.vulkan_math import VULKAN_MATH

_MOST_SLICED_GROUPS = 8
_LOOPING = ("convolution", "dot_general", "reduce", "reduce_window", "scatter", "sort")
_FENCE = "stablehlo.optimization_barrier"


@rewrite("convolution")
def crop_first(op: Operation) -> Tensor | None:
    """Negative padding becomes a slice that is fused with the sum and misread."""
    (x, w), conv = operands(op), canonical_convolution(op)
    if conv is None or min(map(min, conv.window.padding), default=0) >= 0:
        return None
    dense = Window.dense(x.ndim - 2)
    window = replace(conv.window, padding=dense.padding, lhs_dilation=dense.lhs_dilation)
    return hlo.convolution(padded(x, conv.window), w, replace(conv, window=window), result(op).dtype)


@rewrite("reduce_window")
def pad_before_pooling(op: Operation) -> Tensor | None:
    """A pool with a single place and input left over fails to compile."""
    return pooled_after_padding(op)


@rewrite("reduce_window")
def pool_channels_last(op: Operation) -> Tensor | None:
    """Pools in other layouts share the tensor that they start from if their results are alike, which CUDA rejects."""
    x, y, taps = operands(op)[0], result(op), tuple(op.attributes["window_dimensions"])
    window, combiner = Window.from_op(op, x.ndim, "base_dilations", "window_dilations"), driver.combiner(op)
    axes = [
        axis for axis in range(x.ndim) if taps[axis] > 1 or x.shape[axis] != y.shape[axis] or any(window.padding[axis])
    ]
    if not axes or combiner not in ("add", "maximum", "minimum") or x.dtype.kind in "bciu":
        return None
    first, end = axes[0], axes[-1] + 1
    if end - first > 3 or (x.ndim in (4, 5) and first > 0 and end < x.ndim):
        return None
    # The batch, then an axis of 1 to make two spatial ones if need be.
    front, dense = 1 + (end - first == 1), Window.dense(1)
    shape = (math.prod(x.sizes[:first]), *(1,) * (front - 1), *x.sizes[first:end], math.prod(x.sizes[end:]))
    pairs = zip(astuple(dense), astuple(window), strict=True)
    window = Window(*(plain * front + given[first:end] + plain for plain, given in pairs))
    pooled = hlo.reduce_window(hlo.reshape(x, shape), combiner, (1,) * front + taps[first:end] + (1,), window)
    return hlo.reshape(pooled, y.shape)


@rewrite("convolution")
def separate_groups(op: Operation) -> Tensor | None:
    """On Vulkan, zeroing a grouped result races with summing into it. Only plain depthwise may stay."""
    (x, w), y, conv = operands(op), result(op), canonical_convolution(op)
    if conv is None or (groups := conv.feature_groups) == 1:
        return None
    inputs, outputs, last = w.size(-2), w.size(-1) // groups, x.ndim - 1
    if inputs == 1:
        if outputs == 1:
            return None
        repeated = hlo.reshape(hlo.broadcast(x, (*x.shape, outputs), tuple(range(x.ndim))), (*x.shape[:-1], w.size(-1)))
        return hlo.convolution(repeated, w, replace(conv, feature_groups=w.size(-1)), y.dtype)
    if groups > _MOST_SLICED_GROUPS:
        return as_product(op)
    parts = [
        hlo.convolution(
            hlo.slice(x, {last: range(i * inputs, (i + 1) * inputs)}),
            hlo.slice(w, {last: range(i * outputs, (i + 1) * outputs)}),
            replace(conv, feature_groups=1),
            y.dtype,
        )
        for i in range(groups)
    ]
    return hlo.concatenate(parts, last)


@rewrite("convolution")
def many_axes_as_product(op: Operation) -> Tensor | None:
    """With four spatial axes or more, Vulkan has the same race as with groups."""
    return as_product(op) if result(op).ndim > 5 and canonical_convolution(op) else None


@rewrite("concatenate")
def concatenate_by_copies(op: Operation) -> Tensor | None:
    """With an open batch a branch picks the operand. In SPIR-V, like branches are merged, and the first wins."""
    return joined_by_copies(op) if result(op).is_open else None


@rewrite("convolution", "dot_general")
def widen_operands(op: Operation) -> Tensor | None:
    """On Vulkan, narrow operands lose their signs in some layouts, and hang the driver if they are constants."""
    xs, y = operands(op), result(op)
    return None if xs[0].dtype == y.dtype else with_operands(op, [hlo.convert(x, y.dtype) for x in xs], y)


@rewrite(*_LOOPING, several=True)
def fence_operands(op: Operation) -> list[Tensor] | None:
    """Fused into one of these, a convert or a slice may race on Vulkan, and may fail to compile on CUDA."""
    loose = {i: x for i, x in enumerate(operands(op)) if _may_be_fused(x) and not _is_fenced(x.value.owner)}
    if not loose:
        return None
    fenced, copy = {i: hlo.barrier(x) for i, x in loose.items()}, op.clone()
    for i, x in fenced.items():
        copy.operands[i] = x.value
    return [Tensor.of(value) for value in copy.results]


@rewrite(*_LOOPING, several=True)
def fence_results(op: Operation) -> list[Tensor] | None:
    """On Vulkan, an op that is fused with one of these passes values between threads with no barrier."""
    if all(_is_fenced(user) for value in op.results for user in driver.users(value)):
        return None
    return [hlo.barrier(Tensor.of(value)) for value in op.clone().results]


@rewrite("gather", "reverse", "dynamic_slice")
def fence_sliced_table(op: Operation) -> Tensor | None:
    """Fused with a slice of its first operand, on CUDA one of these reads it as if contiguous, or fails to compile."""
    table, *indices = operands(op)
    pending, seen = [table.value], set[Operation]()
    while pending:
        source = pending.pop().owner
        if _is_fenced(source) or source.operation in seen or driver.kind(source) in _LOOPING:
            continue
        # Searches with no limit would take quadratic time in all, and a fence too many costs little.
        if driver.kind(source) in (*driver.SLICES, "dynamic_slice") or len(seen) > LONGEST_CHAIN:
            return with_operands(op, [hlo.barrier(table), *indices], result(op))
        seen.add(source.operation)
        pending += source.operands
    return None


@rewrite("reduce_window")
def start_pools_apart(op: Operation) -> Tensor | None:
    """Integer pools have the fault of `pool_channels_last` in any layout. So each starts from a value of its own."""
    start = operands(op)[1]
    # A pool with one result would sum into its start, and barriers of equal constants share their memory.
    if start.array is None or start.dtype.kind not in "iu" or set(result(op).shape) == {1}:
        return None
    number = sum(map(_is_fenced, driver.users(start.value)))
    own, copy = hlo.barrier(start), op.clone()
    # Or else the barriers would be merged.
    own.value.owner.attributes["opkiln.pool"] = mlir.integer(number)
    copy.operands[1] = own.value
    return Tensor.of(copy.result)


def _may_be_fused(x: Tensor) -> bool:
    """A constant that repeats one value is computed, as a fill."""
    return x.ndim > 0 and (x.array is None or driver.uniform_value(x) is not None)


def _is_fenced(neighbour: Any) -> bool:
    return isinstance(neighbour, ir.Block) or neighbour.name == _FENCE


_ANY_GPU = (crop_first, pad_before_pooling, pool_channels_last)
VULKAN_FAULTS = (*VULKAN_MATH, *_ANY_GPU, separate_groups, many_axes_as_product, concatenate_by_copies, widen_operands)
CUDA_FAULTS = _ANY_GPU
