"""Ways around IREE's faults on CPU. tests/lowering/test_iree_faults.py fails for each one that is no longer needed."""

from dataclasses import astuple, replace

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import flow, tensor

from opkiln.dialects.stablehlo import attributes, hlo, mlir
from opkiln.dialects.stablehlo.attributes import Convolution, Window
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import fixed, product, proves
from opkiln.dialects.stablehlo.tensor import Tensor, adopt, producer
from opkiln.lowering import open_sizes
from opkiln.lowering.loops.buffers import carry_own_buffers
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import operands, result, rewrite, with_operands
from opkiln.lowering.rewrites.iree_math import MATH_FAULTS, power_in_float64
from opkiln.lowering.rewrites.open_shapes import clamp_vectors
from opkiln.signature import FLOATS

_LONG = 256
_MOST_JOINED = 8
_POOLING = ("add", "multiply", "maximum", "minimum")
# Marks an op that its rewrite has dealt with.
_DONE = "opkiln.done"


@rewrite("convolution")
def tighten_padding(op: Operation) -> Tensor | None:
    """Input that no window reads fails to compile, if the output is one wide."""
    (lhs, rhs), conv = operands(op), Convolution.from_op(op)
    window, (image, kernel, _), edges = conv.window, conv.dimensions, []
    for i, (before, after) in enumerate(window.padding):
        room = window.padded(i, lhs.size(image.spatial[i])) - window.span(i, rhs.size(kernel.spatial[i]))
        edges.append((before, after - room % window.strides[i]))
    if tuple(edges) == window.padding:
        return None
    return hlo.convolution(lhs, rhs, replace(conv, window=replace(window, padding=tuple(edges))), result(op).dtype)


@rewrite("convolution")
def gather_dilated_taps(op: Operation) -> Tensor | None:
    """With groups or many axes, a dilated filter is filled with zeros, so an infinity between taps gives NaN."""
    (x, w), y, conv = operands(op), result(op), Convolution.from_op(op)
    window, (image, kernel, out) = conv.window, conv.dimensions
    is_depthwise = w.size(kernel.feature) == 1 and conv.feature_groups > 1
    is_filled = conv.batch_groups > 1 or x.ndim > 5 or (conv.feature_groups > 1 and not is_depthwise)
    dilated = [i for i, axis in enumerate(kernel.spatial) if w.size(axis) > 1 and window.rhs_dilation[i] > 1]
    if not is_filled or not dilated or x.dtype not in FLOATS:
        return None
    i, dense = dilated[0], Window.dense(1)
    axis, taps, (before, after) = image.spatial[i], w.size(kernel.spatial[i]), window.padding[i]
    edges = tuple((max(0, before), max(0, after)) if j == axis else (0, 0) for j in range(x.ndim))
    x = hlo.pad(x, edges, interior=tuple((window.lhs_dilation[i] - 1) * (j == axis) for j in range(x.ndim)))
    starts = np.arange(y.size(out.spatial[i])) * window.strides[i] + max(0, -fixed(before))
    x = hlo.take(x, np.add.outer(starts, np.arange(taps) * window.rhs_dilation[i]).ravel(), axis)
    pairs = zip(astuple(window), astuple(replace(dense, strides=(taps,))), strict=True)
    window = Window(*((*old[:i], *new, *old[i + 1 :]) for old, new in pairs))
    return hlo.convolution(x, w, replace(conv, window=window), y.dtype)


@rewrite("convolution", "dot_general")
def widen_behind_barrier(op: Operation) -> Tensor | None:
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
def clamp_gather_indices(op: Operation) -> Tensor | None:
    """An index out of range is not clamped, and reads other memory."""
    x, indices = operands(op)
    if _DONE in op.attributes:
        return None
    axes, vector_axis = attributes.gather_indexing(op)
    sizes = list(op.attributes["slice_sizes"])
    clamped = clamp_vectors(indices, [x.shape[axis] - sizes[axis] for axis in axes], vector_axis)
    if indices.array is not None and clamped.array is not None and np.array_equal(clamped.array, indices.array):
        return None
    op.attributes[_DONE] = ir.UnitAttr.get()
    return with_operands(op, [x, clamped], result(op))


@rewrite("convert")
def mask_by_selecting(op: Operation) -> Tensor | None:
    """A product with converted truth values becomes a select, in which NaN or infinity times 0 is 0."""
    (x,), dtype = operands(op), result(op).dtype
    return hlo.select(x, hlo.constant(1, dtype), 0) if x.dtype.kind == "b" and dtype in FLOATS else None


def pooled_after_padding(op: Operation) -> Tensor | None:
    """The same pool, on an image that is padded first and cropped to what it reads. None if it is so already."""
    (x, start), y, taps = operands(op), result(op), tuple(op.attributes["window_dimensions"])
    window = Window.from_op(op, x.ndim, "base_dilations", "window_dilations")
    padded = hlo.pad(x, window.padding, start, tuple(n - 1 for n in window.lhs_dilation))
    tight = hlo.slice(
        padded, {axis: range(window.span(axis, taps[axis])) for axis in range(x.ndim) if y.shape[axis] == 1}
    )
    if tight is x:
        return None
    dense, copy = Window.dense(x.ndim), op.clone()
    window = replace(window, padding=dense.padding, lhs_dilation=dense.lhs_dilation)
    copy.operands[0] = tight.value
    for name, value in window.to_attributes("base_dilations", "window_dilations").items():
        copy.attributes[name] = value
    return Tensor.of(copy.result)


@rewrite("reduce_window")
def pool_without_sign(op: Operation) -> Tensor | None:
    """A pool of unsigned integers fails to compile in some layouts. Flipping the top bit keeps their order."""
    (x, start), combiner = operands(op), driver.combiner(op)
    if x.dtype.kind != "u" or combiner not in _POOLING or start.array != hlo.identity_of(combiner, x.dtype):
        return None
    signless = mlir.signed(x.dtype)
    top = np.iinfo(signless).min * (combiner in ("maximum", "minimum"))
    window = Window.from_op(op, x.ndim, "base_dilations", "window_dilations")
    flipped = hlo.binary("xor", hlo.bitcast(x, signless), top)
    pooled = hlo.reduce_window(flipped, combiner, tuple(op.attributes["window_dimensions"]), window)
    return hlo.bitcast(hlo.binary("xor", pooled, top), x.dtype)


@rewrite("reverse")
def reverse_without_sign(op: Operation) -> Tensor | None:
    """Reversing an unsigned tensor fails to compile."""
    (x,) = operands(op)
    if x.dtype.kind != "u":
        return None
    signless = hlo.bitcast(x, mlir.signed(x.dtype))
    return hlo.bitcast(with_operands(op, [signless], signless), x.dtype)


def joined_by_copies(op: Operation) -> Tensor:
    """A concatenation in which each operand is copied by itself."""
    y = result(op)
    signless = mlir.signed(y.dtype)
    parts = [hlo.bitcast(x, signless).value for x in operands(op)]
    joined = tensor.concat(mlir.tensor_type(y.shape, signless), op.attributes["dimension"], parts)
    return hlo.bitcast(adopt(joined, y.shape), y.dtype)


@rewrite("concatenate")
def concatenate_many_by_copies(op: Operation) -> Tensor | None:
    """With an open batch one kernel reads all the operands, which may be more than can be bound to it."""
    return joined_by_copies(op) if result(op).is_open and len(op.operands) > _MOST_JOINED else None


@rewrite("dynamic_update_slice")
def update_a_copy(op: Operation) -> Tensor | None:
    """Updating an argument changes the caller's array. So update zeros and a mask, and select."""
    x, update, *starts = operands(op)
    if driver.uniform_value(x) is not None:
        return None

    def placed(values: Tensor) -> Tensor:
        blank = hlo.full(x.shape, 0, values.dtype)
        return with_operands(op, [blank, values, *starts], blank)

    mask = placed(hlo.full(update.shape, True, np.dtype(np.bool_)))
    return hlo.select(mask, placed(update), x)


@rewrite("pad")
def pad_complex_in_parts(op: Operation) -> Tensor | None:
    """Padding complex numbers crashes the compiler."""
    if result(op).dtype.kind != "c":
        return None
    parts = [[hlo.unary(part, x) for x in operands(op)] for part in ("real", "imag")]
    return hlo.make_complex(*(with_operands(op, xs, Tensor(result(op).shape, xs[0].dtype)) for xs in parts))


@rewrite("pad", "convolution", "reduce_window")
def pad_behind_barrier(op: Operation) -> Tensor | None:
    """A pad is fused wrongly with a pad before it that dilates, and may fail to compile with any other op."""
    x = Tensor.of(op.operands[0])
    source = x.value.owner
    if producer(x.value, "bitcast_convert") and x.dtype.kind == "u":
        # IREE's integers have no sign, so this computes nothing.
        before = Tensor.of(source.operands[0])
        source = before.value.owner if before.dtype == mlir.signed(x.dtype) else source
    is_computed = not isinstance(source, ir.Block) and source.name.startswith("stablehlo.")
    if is_computed and x.array is None and not producer(x.value, "optimization_barrier"):
        held, copy = hlo.barrier(x), op.clone()
        copy.operands[0] = held.value
        return Tensor.of(copy.result)
    return None


@rewrite("reduce")
def long_sums_in_float64(op: Operation) -> Tensor | None:
    """Terms are added one by one, and in float32 that soon loses more than TensorFlow's blocked sums do."""
    x, *starts = operands(op)
    axes = tuple(op.attributes["dimensions"])
    is_sum = driver.kind(op.regions[0].blocks[0].operations[0]) == "add" and len(starts) == 1
    if not is_sum or x.dtype != np.float32 or proves(product(x.shape[axis] for axis in axes) < _LONG):
        return None
    return hlo.convert(hlo.total(hlo.convert(x, np.dtype(np.float64)), axes), x.dtype) + starts[0]


@rewrite("dynamic_reshape")
def reshape_in_flow(op: Operation) -> Tensor:
    """IREE has no lowering for this, but an op of its own that does the same."""
    x, y = operands(op)[0], result(op)
    signless, dimensions = hlo.bitcast(x, mlir.signed(x.dtype)), map(open_sizes.open_dimensions, (x.shape, y.shape))
    reshaped = flow.tensor_reshape(mlir.tensor_type(y.shape, signless.dtype), signless.value, *dimensions)
    return hlo.bitcast(adopt(reshaped, y.shape), y.dtype)


@rewrite("real_dynamic_slice")
def slice_by_known_sizes(op: Operation) -> Tensor | None:
    """IREE would work out the sizes from narrow integers, and then fail to count workgroups, or to bound offsets."""
    if (found := driver.slicing(op)) is None:
        return None
    x, y, (starts, steps) = operands(op)[0], result(op), found
    signless, dynamic = hlo.bitcast(x, mlir.signed(x.dtype)), ir.ShapedType.get_dynamic_size()
    places = [[n if isinstance(n, int) else dynamic for n in row] for row in (starts, y.shape)]
    offsets, sizes = map(open_sizes.open_dimensions, (tuple(starts), y.shape))
    part = tensor.extract_slice(
        mlir.tensor_type(y.shape, signless.dtype), signless.value, offsets, sizes, [], *places, steps
    )
    return hlo.bitcast(adopt(part, y.shape), y.dtype)


@rewrite("optimization_barrier")
def fence_without_waiting(op: Operation) -> Tensor | None:
    """At a barrier the caller waits, and an open size is lost. A clone stops fusion too, and IREE drops the copy."""
    (x,) = operands(op)
    if x.array is not None:  # A clone would be folded away.
        return None
    signless = hlo.bitcast(x, mlir.signed(x.dtype))
    clone = flow.tensor_clone(signless.value, open_sizes.open_dimensions(x.shape))
    return hlo.bitcast(adopt(clone, x.shape), x.dtype)


CPU_FAULTS = [
    reshape_in_flow,
    pad_behind_barrier,
    long_sums_in_float64,
    pad_complex_in_parts,
    tighten_padding,
    gather_dilated_taps,
    widen_behind_barrier,
    clamp_gather_indices,
    reverse_without_sign,
    pool_without_sign,
    mask_by_selecting,
    update_a_copy,
    concatenate_many_by_copies,
    *MATH_FAULTS,
]
# Last of all, since the others look for barriers and slices.
FENCES = (fence_without_waiting, slice_by_known_sizes, carry_own_buffers)
# Those that bring float64 into a program without it, which many GPUs lack.
WIDENING_FAULTS = (long_sums_in_float64, power_in_float64)
