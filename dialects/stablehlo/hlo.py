"""Typed builders for StableHLO, at MLIR's current insertion point.

A builder whose operands are all known at compile time computes with NumPy and emits nothing,
unless that would make a large constant out of small ones. Arithmetic on open sizes stays symbolic.
Builders trust their callers: the rules that users can break are checked by the ops. But where open sizes have to
agree, or to leave a tensor with elements, a builder adds that rule itself, since memory is at stake.
"""

import builtins
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from iree.compiler import ir

from opkiln.dialects.stablehlo import attributes, folding, mlir, size_folding, size_rules, sizes
from opkiln.dialects.stablehlo.attributes import Convolution, DotDimensions, Ints, Window
from opkiln.dialects.stablehlo.folding import BINARY as BINARY
from opkiln.dialects.stablehlo.folding import UNARY as UNARY
from opkiln.dialects.stablehlo.folding import identity_of as identity_of
from opkiln.dialects.stablehlo.sizes import Edges, Range, Shape, Size, Symbolic, is_fixed
from opkiln.dialects.stablehlo.tensor import MAX_TENSOR_BYTES, Tensor, check_size, create
from opkiln.errors import InvalidTypeError
from opkiln.signature import Array, DType, as_array, dtypes, format_shape

_MOVES = ("reshape", "transpose", "reverse", "slice", "concatenate")
_BOOL, _INT32 = dtypes("bool int32")


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    array = np.asarray(value, dtype)
    return Tensor(array.shape, array.dtype, array=array)


def of_sizes(values: Any, dtype: DType = _INT32) -> Tensor:
    """A size, or nested sequences of them, as a tensor. Floats are given as `size_floats.py` has them."""
    array = np.array(values, object)
    if is_fixed(list(array.flat)):
        return constant(size_folding.from_sizes(array, dtype))
    return Tensor(array.shape, dtype, symbolic=array)


def on_sizes(function: Callable[..., Size], xs: Sequence[Tensor], dtype: DType) -> Tensor | None:
    """`function` of each element, if some operands hold open sizes and the rest are known. They broadcast."""
    arrays = _symbolic(xs)
    try:
        return of_sizes(np.frompyfunc(function, len(xs), 1)(*arrays), dtype) if arrays else None
    except sizes.OpenSizeError:  # Too intricate for an expression, but it can still be computed as data.
        return None


def unfused(product: Tensor) -> Tensor:
    """The product, rounded. Compilers would merge it with a sum that follows, which can move a result across a half."""
    return maximum(product, float(np.finfo(product.dtype).min))


def opaque(x: Tensor) -> Tensor:
    """`x` as data, even if it holds open sizes, so that a long table made from it is left to the device."""
    return x if x.symbolic is None else Tensor(x.shape, x.dtype, x.value)


def _symbolic(xs: Sequence[Tensor]) -> list[Array] | None:
    if all(x.symbolic is None for x in xs):
        return None
    arrays = [array for array in map(Tensor.as_sizes, xs) if array is not None]
    return arrays if len(arrays) == len(xs) else None


def full(shape: Shape, value: Any, dtype: DType) -> Tensor:
    if not is_fixed(shape):
        return broadcast(constant(value, dtype), shape, ())
    check_size(shape, dtype)
    return constant(np.broadcast_to(np.asarray(value, dtype), shape))


def emit(
    name: str,
    operands: Sequence[Tensor],
    shape: Shape,
    dtype: DType,
    attrs: Mapping[str, Any] | None = None,
    fold: Callable[..., Any] | None = None,
) -> Tensor:
    """One op, or its result if that is empty or if `fold` can compute it now."""
    check_size(shape, dtype)
    if not is_fixed(shape):
        _require_room(shape, dtype)
    elif 0 in shape:
        return full(shape, 0, dtype)
    # Rearranging one array gives a view of it, or a copy that is no larger.
    elif fold and (arrays := _foldable(operands, () if name in _MOVES and len(operands) == 1 else shape)):
        with np.errstate(all="ignore"):
            return constant(fold(*arrays), dtype)
    elif fold and name in (*_MOVES, "pad") and (arrays := _symbolic(operands)):
        return of_sizes(fold(*arrays), dtype)
    return Tensor(shape, dtype, create(name, [x.value for x in operands], shape, dtype, attrs or {}))


def _require_room(shape: Shape, dtype: DType) -> None:
    shown = f"{dtype}{format_shape(shape)}"
    size_rules.require_elements(shape, f"an open size must come out at 1 or more, but the result would be {shown}")
    each = sizes.evaluate(sizes.product(shape), {sizes.BATCH: 1}) * dtype.itemsize
    size_rules.require(each <= MAX_TENSOR_BYTES, f"the result would be {shown}, past the limit of 32 GiB")


def _foldable(operands: Sequence[Tensor], shape: Shape) -> list[Array] | None:
    """The operands' arrays, if all are known and a result of that shape is worth storing."""
    arrays = [x.array for x in operands if x.array is not None]
    if len(arrays) < len(operands) or not is_fixed(shape):
        return None
    return arrays if folding.is_worthwhile(arrays, math.prod(size or 1 for size in shape)) else None


# Elementwise ops.


def unary(name: str, x: Tensor) -> Tensor:
    dtype = np.zeros(0, x.dtype).real.dtype if name in ("abs", "real", "imag") else x.dtype
    return _elementwise(name, [x], dtype, UNARY[name])


def binary(name: str, a: Any, b: Any) -> Tensor:
    """Operands broadcast as in NumPy, and one of them may be a Python number or a size."""
    a, b = _alike(name, a, b)
    return _elementwise(name, [a, b], a.dtype, BINARY[name])


Tensor.arithmetic = lambda name, *operands: (unary if name in UNARY else binary)(name, *operands)


def maximum(a: Any, b: Any) -> Tensor:
    return binary("maximum", a, b)


def minimum(a: Any, b: Any) -> Tensor:
    return binary("minimum", a, b)


def clip(x: Tensor, low: Any, high: Any) -> Tensor:
    return minimum(maximum(x, low), high)


def compare(a: Any, direction: str, b: Any) -> Tensor:
    attrs = {"comparison_direction": attributes.enum("comparison_direction", direction)}
    xs = _alike("compare", a, b)
    return _elementwise("compare", xs, _BOOL, folding.COMPARISONS[direction], attrs, direction)


def select(condition: Tensor, a: Any, b: Any) -> Tensor:
    a, b = _alike("select", a, b)
    return _elementwise("select", [condition, a, b], a.dtype, np.where)


def make_complex(real: Tensor, imaginary: Tensor) -> Tensor:
    dtype = np.result_type(real.dtype, np.complex64)

    def fold(*parts: Array) -> Any:
        return np.stack(np.broadcast_arrays(*parts), -1).view(dtype)[..., 0]

    return _elementwise("complex", [real, imaginary], dtype, fold)


def convert(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else _elementwise("convert", [x], dtype, lambda a: a.astype(dtype))


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """The same bits as another dtype of the same width."""
    return x if x.dtype == dtype else emit("bitcast_convert", [x], x.shape, dtype, fold=lambda a: a.view(dtype))


def barrier(x: Tensor) -> Tensor:
    return emit("optimization_barrier", [x], x.shape, x.dtype)


def _alike(name: str, a: Any, b: Any) -> list[Tensor]:
    dtype = (a if isinstance(a, Tensor) else b).dtype
    a, b = (convert(of_sizes(x, np.dtype(np.int64)), dtype) if isinstance(x, Symbolic) else x for x in (a, b))
    a, b = (x if isinstance(x, Tensor) else constant(np.array(as_array(x, dtype))) for x in (a, b))
    if a.dtype != b.dtype:
        raise InvalidTypeError(f"cannot {name} {a} and {b}: the dtypes must be equal")
    return [a, b]


def _elementwise(
    name: str,
    xs: Sequence[Tensor],
    dtype: DType,
    fold: Callable[..., Any],
    attrs: Mapping[str, Any] | None = None,
    direction: str = "",
) -> Tensor:
    shape = broadcast_shape(*(x.shape for x in xs))
    check_size(shape, dtype)
    is_uniform = all(x.array is not None and x.array.size and not any(x.array.strides) for x in xs)
    if arrays := _foldable(xs, () if is_uniform else shape):
        with np.errstate(all="ignore"):
            folded = fold(*(map(folding.stored, arrays) if is_uniform else arrays))
            return full(shape, folded, dtype) if is_uniform else constant(folded, dtype)
    function = size_folding.function(direction or name, xs[-1].dtype, dtype)
    if function and (known := on_sizes(function, xs, dtype)) is not None:
        return known
    repeated = [broadcast(x, shape, tuple(range(len(shape) - x.ndim, len(shape)))) for x in xs]
    return emit(name, repeated, shape, dtype, attrs)


def broadcast_shape(*shapes: Shape) -> Shape:
    """The shape that NumPy would broadcast these to. An open size is never repeated, even where a call makes it 1."""
    if len(set(shapes)) == 1:
        return shapes[0]
    rule = f"shapes {' and '.join(map(format_shape, shapes))} do not broadcast"
    if not all(map(is_fixed, shapes)):
        rule += ", given that an open size is never repeated"
    options = [
        [s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1] for axis in range(-max(map(len, shapes)), 0)
    ]
    return tuple(size_rules.common(found, rule) if found else 1 for found in options)


# Ops that move data.


def conform(x: Tensor, shape: Shape) -> Tensor:
    """`x` in the type of a shape that a rule makes equal to its own. If only the expressions differ, `x` as it is."""
    is_alike = all(
        a == b or isinstance(a, Symbolic) is isinstance(b, Symbolic) for a, b in zip(x.shape, shape, strict=True)
    )
    return x if is_alike else reshape(x, shape)


def broadcast(x: Tensor, shape: Shape, axes: Ints) -> Tensor:
    """Put x's axes at `axes` and repeat it along the others. Never folded: that would grow constants."""
    kept = tuple(1 if size == 1 else shape[axis] for size, axis in zip(x.shape, axes, strict=True))
    size_rules.require(sizes.same(x.shape, kept), f"cannot broadcast {x} to {format_shape(shape)}")
    x = conform(x, kept)
    if kept == shape and axes == tuple(range(x.ndim)):
        return x
    attrs = {"broadcast_dimensions": mlir.integers(axes)}
    if is_fixed(shape):
        return emit("broadcast_in_dim", [x], shape, x.dtype, attrs)
    grows = [size != shape[axis] for size, axis in zip(kept, axes, strict=True)]
    attrs["known_expanding_dimensions"] = mlir.integers(i for i in range(x.ndim) if grows[i])
    attrs["known_nonexpanding_dimensions"] = mlir.integers(i for i in range(x.ndim) if not grows[i])
    return emit("dynamic_broadcast_in_dim", [x, of_sizes(shape)], shape, x.dtype, attrs)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    if not is_fixed(x.shape + shape):
        is_whole = sizes.equal(sizes.product(x.shape), sizes.product(shape))
        size_rules.require(is_whole, f"cannot reshape {x} to {format_shape(shape)}: the numbers of elements differ")
        return emit("dynamic_reshape", [x, of_sizes(shape)], shape, x.dtype)
    return emit("reshape", [x], shape, x.dtype, fold=lambda a: a.reshape(shape))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector (or a scalar), shaped to broadcast along one axis of a tensor of that rank."""
    return reshape(vector, vector.shape + (1,) * (rank - 1 - axis)) if vector.ndim else vector


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return x
    shape, attrs = tuple(x.shape[axis] for axis in order), {"permutation": mlir.integers(order)}
    return emit("transpose", [x], shape, x.dtype, attrs, lambda a: a.transpose(order))


def reverse(x: Tensor, axes: Ints) -> Tensor:
    attrs = {"dimensions": mlir.integers(axes)}
    return emit("reverse", [x], x.shape, x.dtype, attrs, lambda a: np.flip(a, axes)) if axes else x


def slice(x: Tensor, ranges: Mapping[int, range | Range]) -> Tensor:
    """The given ranges of the given axes, and the whole of the others."""
    given = {axis: Range(r.start, len(r), r.step) if isinstance(r, range) else r for axis, r in ranges.items()}
    parts = [given.get(axis, Range(0, size)) for axis, size in enumerate(x.shape)]
    if (shape := tuple(part.size for part in parts)) == x.shape and all(part.start == 0 for part in parts):
        return x
    if 0 in shape:
        return full(shape, 0, x.dtype)
    starts, stops, steps = ([getattr(part, name) for part in parts] for name in ("start", "stop", "step"))
    if x.is_open or not is_fixed((*starts, *shape)):
        for axis, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            is_inside = (start >= 0) * (stop <= x.shape[axis])
            size_rules.require(is_inside, f"the range from {start} to {stop} does not fit axis {axis} of {x}")
        return emit("real_dynamic_slice", [x, *map(of_sizes, (starts, stops, steps))], shape, x.dtype)
    names = ("start_indices", "limit_indices", "strides")
    attrs = dict(zip(names, map(mlir.integers, (starts, stops, steps)), strict=True))
    return emit("slice", [x], shape, x.dtype, attrs, lambda a: a[tuple(map(builtins.slice, starts, stops, steps))])


def concatenate(xs: Sequence[Tensor], axis: int) -> Tensor:
    xs = [x for x in xs if x.shape[axis] != 0] or xs[:1]
    if len(xs) == 1:
        return xs[0]
    shape: list[Size] = []
    for i, options in enumerate(zip(*(x.shape for x in xs), strict=True)):
        rule = f"the parts must agree on axis {i}, got sizes {list(dict.fromkeys(options))}"
        shape.append(sum(options) if i == axis else size_rules.common(options, rule))
    xs = [conform(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :])) for x in xs]
    attrs = {"dimension": mlir.integer(axis)}
    return emit("concatenate", xs, tuple(shape), xs[0].dtype, attrs, lambda *arrays: np.concatenate(arrays, axis))


def padded_shape(shape: Shape, edges: Edges, interior: Ints) -> Shape:
    window = replace(Window.dense(len(shape)), padding=edges, lhs_dilation=tuple(gap + 1 for gap in interior))
    padded = [window.padded(axis, size) for axis, size in enumerate(shape)]
    return tuple(size if isinstance(size, Symbolic) else max(0, size) for size in padded)


def pad(x: Tensor, edges: Edges, value: Any = 0, interior: Ints = ()) -> Tensor:
    """Pad each axis before and after (a negative amount crops), and between elements."""
    interior = interior or (0,) * x.ndim
    if all(edge == (0, 0) for edge in map(tuple, edges)) and not any(interior):
        return x
    lows, highs = zip(*edges, strict=True)
    shape = padded_shape(x.shape, edges, interior)
    pad_value = value if isinstance(value, Tensor) else constant(value, x.dtype)
    if 0 in x.shape:
        return broadcast(pad_value, shape, ())
    if not is_fixed(lows + highs):
        return emit("dynamic_pad", [x, pad_value, *map(of_sizes, (lows, highs, interior))], shape, x.dtype)
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    attrs = dict(zip(names, map(mlir.integers, (lows, highs, interior)), strict=True))

    def fold(array: Array, value: Array) -> Array:
        places = zip(lows, array.shape, interior, strict=True)
        result = np.full(shape, value, array.dtype)
        result[tuple(builtins.slice(low, low + n * (gap + 1), gap + 1) for low, n, gap in places)] = array
        return result

    return emit("pad", [x, pad_value], shape, x.dtype, attrs, fold if min(lows + highs) >= 0 else None)


def take(x: Tensor, indices: Array | Tensor, axis: int) -> Tensor:
    """The slices at `indices` along an axis."""
    known = indices if isinstance(indices, Tensor) else constant(indices, _INT32)
    return gather(x, (axis,), reshape(known, (*known.shape, 1)), axis)


def gather(x: Tensor, axes: Ints, indices: Tensor, at: int = 0) -> Tensor:
    """Index `axes` by the vectors along the last axis of `indices`, whose other axes go to place `at` of the result.

    An index out of range gives the nearest slice.
    """
    kept, picks = tuple(size for axis, size in enumerate(x.shape) if axis not in axes), indices.shape[:-1]
    shape = kept[:at] + picks + kept[at:]
    if 0 in x.shape:
        return full(shape, 0, x.dtype)

    def fold(array: Array, vectors: Any = indices.array) -> Any:
        places = tuple(np.clip(vectors[..., i].astype(np.int64), 0, x.size(axis) - 1) for i, axis in enumerate(axes))
        picked = np.moveaxis(array, axes, range(len(axes)))[places]
        return np.moveaxis(picked, range(len(picks)), range(at, at + len(picks)))

    one = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    offsets = [*range(at), *range(at + len(picks), len(shape))]
    attrs = {"dimension_numbers": attributes.gather_dimensions(axes, offsets, len(picks))}
    # No index into an empty batch is in range, so clamping could not help.
    has_slices = sizes.product(x.shape[axis] for axis in axes if isinstance(x.shape[axis], Symbolic)) >= 1
    if sizes.BATCH not in sizes.variables_of(sizes.product(picks)):
        size_rules.require(has_slices, f"cannot index {x}, which is empty")
    if not is_fixed(one):
        return emit("dynamic_gather", [x, indices, of_sizes(one)], shape, x.dtype, attrs)
    if x.symbolic is not None and indices.array is not None:
        return of_sizes(fold(x.symbolic), x.dtype)
    return emit("gather", [x, indices], shape, x.dtype, attrs | {"slice_sizes": mlir.integers(one)}, fold)


# Ops that reduce.


def _reduction(name: str, x: Tensor, combiner: str, shape: Shape, attrs: Mapping[str, Any]) -> Tensor:
    start = identity_of(combiner, x.dtype)
    if 0 in x.shape or 0 in shape:
        return full(shape, start, x.dtype)
    _require_room(shape, x.dtype)
    result = create(name, [x.value, constant(start, x.dtype).value], shape, x.dtype, attrs, regions=1)
    body = result.owner.regions[0].blocks.append(*[mlir.tensor_type((), x.dtype)] * 2)
    with ir.InsertionPoint(body):
        ir.Operation.create("stablehlo.return", [], [binary(combiner, *map(Tensor.of, body.arguments)).value])
    return Tensor(shape, x.dtype, result)


def reduce(x: Tensor, combiner: str, axes: Ints) -> Tensor:
    """Combine the values along `axes`, in x's dtype."""

    def fold(array: Array) -> Any:
        ufunc: Any = BINARY[combiner]
        # NumPy adds rows one by one, which in float32 soon loses much.
        wide = np.float64 if x.dtype.kind in "fV" else x.dtype
        with np.errstate(all="ignore"):
            return ufunc.reduce(array, axes, wide, initial=identity_of(combiner, x.dtype)).astype(x.dtype)

    if not axes:
        return x
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if arrays := _foldable([x], shape):
        return constant(fold(*arrays))
    if x.symbolic is not None and (function := size_folding.function(combiner, x.dtype, x.dtype)):
        rows = np.moveaxis(x.symbolic, axes, range(len(axes))).reshape(-1, *shape)
        return of_sizes(functools.reduce(np.frompyfunc(function, 2, 1), rows), x.dtype)
    return _reduction("reduce", x, combiner, shape, {"dimensions": mlir.integers(axes)})


def total(x: Tensor, axes: Ints) -> Tensor:
    return reduce(x, "add", axes)


def _with_fixed_padding(x: Tensor, window: Window, axes: Sequence[int], value: Any) -> tuple[Tensor, Window]:
    """A window's padding is an attribute. Where it is open, a pad goes first, which the lowering sees through."""
    if all(map(is_fixed, window.padding)):
        return x, window
    dense, places = Window.dense(len(axes)), {axis: i for i, axis in enumerate(axes)}
    edges = tuple(window.padding[places[axis]] if axis in places else (0, 0) for axis in range(x.ndim))
    gaps = tuple(window.lhs_dilation[places[axis]] - 1 if axis in places else 0 for axis in range(x.ndim))
    return pad(x, edges, value, gaps), replace(window, padding=dense.padding, lhs_dilation=dense.lhs_dilation)


def reduce_window(x: Tensor, combiner: str, taps: Ints, window: Window) -> Tensor:
    x, window = _with_fixed_padding(x, window, range(x.ndim), identity_of(combiner, x.dtype))
    shape = tuple(window.extent(axis, size, taps[axis]) for axis, size in enumerate(x.shape))
    attrs = window.to_attributes("base_dilations", "window_dilations")
    return _reduction("reduce_window", x, combiner, shape, attrs | {"window_dimensions": mlir.integers(taps)})


def _contraction(name: str, lhs: Tensor, rhs: Tensor, shape: Shape, dtype: DType, attrs: Mapping[str, Any]) -> Tensor:
    if 0 in lhs.shape + rhs.shape + shape:
        return full(shape, 0, dtype)
    if lhs.dtype != rhs.dtype:
        # StableHLO wants one operand type. These converts are not folded, so that weights stay narrow.
        lhs, rhs = (x if x.dtype == dtype else emit("convert", [x], x.shape, dtype) for x in (lhs, rhs))
    return emit(name, [lhs, rhs], shape, dtype, attrs)


def convolution(lhs: Tensor, rhs: Tensor, conv: Convolution, dtype: DType) -> Tensor:
    """A convolution that sums in `dtype`."""
    image, kernel, out = conv.dimensions
    lhs, window = _with_fixed_padding(lhs, conv.window, image.spatial, 0)
    if conv.feature_groups == 1:
        depth = size_rules.common(
            (lhs.shape[image.feature], rhs.shape[kernel.feature]), f"cannot convolve {lhs} by {rhs}"
        )
        lhs, rhs = _resized(lhs, {image.feature: depth}), _resized(rhs, {kernel.feature: depth})
    found = {out.batch: lhs.shape[image.batch] // conv.batch_groups, out.feature: rhs.shape[kernel.batch]}
    for i, axis in enumerate(out.spatial):
        found[axis] = window.extent(i, lhs.shape[image.spatial[i]], rhs.shape[kernel.spatial[i]])
    shape = tuple(found[axis] for axis in range(lhs.ndim))
    return _contraction("convolution", lhs, rhs, shape, dtype, replace(conv, window=window).to_attributes())


def _resized(x: Tensor, equal: Mapping[int, Size]) -> Tensor:
    return conform(x, tuple(equal.get(axis, size) for axis, size in enumerate(x.shape)))


def dot(a: Tensor, b: Tensor, numbers: DotDimensions, dtype: DType, precision: tuple[str, ...] = ()) -> Tensor:
    """A product that sums in `dtype`. Its axes are the batch axes, then the others of `a`, then those of `b`."""
    a_taken = numbers.lhs_batching_dimensions + numbers.lhs_contracting_dimensions
    b_taken = numbers.rhs_batching_dimensions + numbers.rhs_contracting_dimensions
    rule = f"axes {list(a_taken)} of {a} must be as long as axes {list(b_taken)} of {b}"
    shared = [size_rules.common((a.shape[i], b.shape[j]), rule) for i, j in zip(a_taken, b_taken, strict=True)]
    a, b = (_resized(x, dict(zip(taken, shared, strict=True))) for x, taken in ((a, a_taken), (b, b_taken)))
    shape = tuple(a.shape[axis] for axis in numbers.lhs_batching_dimensions)
    for x, taken in ((a, a_taken), (b, b_taken)):
        shape += tuple(size for axis, size in enumerate(x.shape) if axis not in taken)
    attrs = {"dot_dimension_numbers": ir.Attribute.parse(numbers.to_text())}
    return _contraction("dot_general", a, b, shape, dtype, attrs | attributes.precision_attributes(precision))


def matmul(a: Tensor, b: Tensor, dtype: DType, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return dot(a, b, DotDimensions((), (), (int(not transpose_a),), (int(transpose_b),)), dtype)
