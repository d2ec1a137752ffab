"""Ways around IREE's faults on GPUs. tests/test_gpu_faults.py fails for each one that is no longer needed."""

from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import flow

from opkiln.dialects import hlo, mlir
from opkiln.dialects.attributes import Window
from opkiln.dialects.hlo import Tensor
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.algebra import with_operands
from opkiln.lowering.rewrites.driver import operands, result, rewrite
from opkiln.lowering.rewrites.gpu_algebra import as_product, padded, plain_convolution

_MOST_SLICED_GROUPS = 8
_FENCE = "stablehlo.optimization_barrier"


@rewrite("convolution")
def crop_first(op: Any) -> Tensor | None:
    """Negative padding becomes a slice that is fused with the sum and misread. It cannot take an open batch at all."""
    (x, w), conv = operands(op), plain_convolution(op)
    if conv is None or min(map(min, conv.window.padding), default=0) >= 0:
        return None
    dense = Window.dense(x.ndim - 2)
    window = replace(conv.window, padding=dense.padding, lhs_dilation=dense.lhs_dilation)
    return hlo.convolution(padded(x, conv.window), w, replace(conv, window=window), result(op).dtype)


def _without_groups(op: Any) -> Tensor | None:
    (x, w), y, conv = operands(op), result(op), plain_convolution(op)
    if conv is None or (groups := conv.feature_groups) == 1:
        return None
    inputs, outputs, last = w.size(-2), w.size(-1) // groups, x.ndim - 1
    if inputs == 1 and None not in x.shape:
        if outputs == 1:
            return None
        repeated = hlo.reshape(hlo.broadcast(x, (*x.shape, outputs), tuple(range(x.ndim))), (*x.shape[:-1], w.size(-1)))
        return hlo.convolution(repeated, w, replace(conv, feature_groups=w.size(-1)), y.dtype)
    if groups > _MOST_SLICED_GROUPS and None not in x.shape:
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
def separate_groups(op: Any) -> Tensor | None:
    """On Vulkan, zeroing a grouped result races with summing into it. Only plain depthwise may stay."""
    return _without_groups(op)


@rewrite("convolution")
def separate_open_groups(op: Any) -> Tensor | None:
    """Groups with an open batch fail to compile."""
    return _without_groups(op) if None in result(op).shape else None


@rewrite("convolution")
def many_axes_as_product(op: Any) -> Tensor | None:
    """With four spatial axes or more, Vulkan has the same race as with groups."""
    return as_product(op) if result(op).ndim > 5 and plain_convolution(op) else None


@rewrite("convolution", "dot_general")
def widen_operands(op: Any) -> Tensor | None:
    """On Vulkan, narrow operands lose their signs in some layouts, and hang the driver if they are constants."""
    xs, y = operands(op), result(op)
    return None if xs[0].dtype == y.dtype else with_operands(op, [hlo.convert(x, y.dtype) for x in xs], y)


@rewrite("convolution", "dot_general", "reduce", "reduce_window")
def sum_alone(op: Any) -> Tensor | None:
    """On Vulkan, what is fused with a sum passes values between threads with no barrier, and slices are misread."""
    sources = operands(op)[: 1 if len(op.regions) else 2]
    loose = [i for i, x in enumerate(sources) if x.array is None and not _is_fenced(x.value.owner)]
    if not loose and all(map(_is_fenced, driver.users(op.result))):
        return None
    fenced, copy = {i: hlo.barrier(sources[i]) for i in loose}, op.clone()
    for i, x in fenced.items():
        copy.operands[i] = x.value
    return hlo.barrier(Tensor.of(copy.result))


def _is_fenced(neighbour: Any) -> bool:
    return isinstance(neighbour, ir.Block) or neighbour.name == _FENCE


@rewrite("optimization_barrier")
def fence_without_waiting(op: Any) -> Tensor:
    """At a barrier, the host waits for the GPU. A clone stops fusion just as well, and IREE later drops the copy."""
    (x,) = operands(op)
    signless = hlo.bitcast(x, mlir.signed(x.dtype))
    clone = flow.tensor_clone(signless.value, [driver.batch_index() for size in x.shape if size is None])
    return hlo.bitcast(Tensor.of(clone), x.dtype)


VULKAN_FAULTS = (crop_first, separate_groups, many_axes_as_product, widen_operands)
CUDA_FAULTS = (crop_first, separate_open_groups)
