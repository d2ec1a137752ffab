"""Typed builders for StableHLO, at MLIR's current insertion point.

A builder whose operands are all known at compile time computes with NumPy and emits nothing,
unless that would make a large constant out of small ones. What is known but for the open batch stays so.
Builders trust their callers: the rules that users can break are checked by the ops.
"""

import builtins
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from iree.compiler import ir

from opkiln.dialects.stablehlo import attributes, folding, mlir, partial
from opkiln.dialects.stablehlo.attributes import Convolution, DotDimensions, Ints, Pairs, Window
from opkiln.dialects.stablehlo.folding import BINARY as BINARY
from opkiln.dialects.stablehlo.folding import UNARY as UNARY
from opkiln.dialects.stablehlo.folding import identity_of as identity_of
from opkiln.dialects.stablehlo.partial import Partial
from opkiln.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from opkiln.signature import BFLOAT16, Array, DType, Shape, as_array, format_shape

MAX_TENSOR_BYTES = 1 << 35
CONTROL_FLOW = ("while", "if", "case")
_MOVES = ("reshape", "transpose", "reverse", "slice", "concatenate")
_BOOL, _INT32 = np.dtype(np.bool_), np.dtype(np.int32)


class Tensor:
    """A value in a program being traced: an IR value, or an array that becomes one at its first use."""

    # Makes NumPy leave `array + tensor` to us.
    __array_ufunc__ = None
    # What is known of a value that depends on the open batch alone.
    partial: Partial | None = None

    def __init__(self, shape: Shape, dtype: DType, value: Any = None, array: Array | None = None) -> None:
        check_size(shape, dtype)
        self.shape, self.dtype, self.array, self._value = shape, dtype, array, value

    @classmethod
    def of(cls, value: Any) -> "Tensor":
        return cls(mlir.shape_of(value.type), mlir.dtype_of(value.type), value, _known(value))

    @property
    def value(self) -> Any:
        if self._value is not None and self._value.context is ir.Context.current:
            return self._value
        if self.array is None:
            raise InvalidValueError("a traced tensor was used outside the function that it was traced in")
        # At the top of the block, outside any loop or branch, where it comes before any later use too.
        block = ir.InsertionPoint.current.block
        while block.owner.operation.name.removeprefix("stablehlo.") in CONTROL_FLOW:
            block = block.owner.operation.block
        with ir.InsertionPoint.at_block_begin(block):
            self._value = _materialise(self.array)
        return self._value

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, axis: int) -> int:
        """The size along an axis that cannot be the open batch."""
        size = self.shape[axis]
        if size is None:
            raise UnsupportedError(f"needs a fixed size along axis {axis} of {self}; give the batch a size")
        return size

    @property
    def sizes(self) -> Ints:
        return tuple(map(self.size, range(self.ndim)))

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"

    def __repr__(self) -> str:
        return f"<traced {self}>"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidTypeError(f"{self!r} has no value until the compiled function runs; use raw_ops on it")

    def __bool__(self) -> NoReturn:
        self.__array__()

    def __add__(self, other: Any) -> "Tensor":
        return binary("add", self, other)

    def __sub__(self, other: Any) -> "Tensor":
        return binary("subtract", self, other)

    def __mul__(self, other: Any) -> "Tensor":
        return binary("multiply", self, other)

    def __truediv__(self, other: Any) -> "Tensor":
        return binary("divide", self._floating(), other)

    def __radd__(self, other: Any) -> "Tensor":
        return binary("add", other, self)

    def __rsub__(self, other: Any) -> "Tensor":
        return binary("subtract", other, self)

    def __rmul__(self, other: Any) -> "Tensor":
        return binary("multiply", other, self)

    def __rtruediv__(self, other: Any) -> "Tensor":
        return binary("divide", other, self._floating())

    def __neg__(self) -> "Tensor":
        return unary("negate", self)

    def _floating(self) -> "Tensor":
        if self.dtype.kind in "biu":
            raise InvalidTypeError(f"`/` takes floating-point tensors, got {self}")
        return self


def elements(shape: Shape) -> int:
    """How many there are for each image, if the batch is open. An empty axis counts as 1."""
    return math.prod(size or 1 for size in shape)


def check_size(shape: Shape, dtype: DType) -> None:
    size = elements(shape) * dtype.itemsize
    if size > MAX_TENSOR_BYTES:
        raise UnsupportedError(
            f"a {dtype}{format_shape(shape)} tensor takes {size} bytes; the limit is {MAX_TENSOR_BYTES} (32 GiB)"
        )


def producer(value: Any, name: str) -> Any:
    """The op that made an IR value, if it is the StableHLO op of that name."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) or owner.name != f"stablehlo.{name}" else owner


# Rewrites have to read weights, and the bindings cannot read a bfloat16 or complex attribute back.
# So those constants are made from ones that they can.


def _materialise(array: Array) -> Any:
    if array.dtype == BFLOAT16:
        name, parts = "bitcast_convert", [array.view(np.int16)]
    elif array.dtype.kind == "c":
        name, parts = "complex", [array.real, array.imag]
    else:
        return _create("constant", [], array.shape, array.dtype, {"value": mlir.dense(array)})
    return _create(name, [_materialise(part) for part in parts], array.shape, array.dtype, {})


def _known(value: Any) -> Array | None:
    dtype = mlir.dtype_of(value.type)
    if dtype != BFLOAT16 and dtype.kind != "c":
        op = producer(value, "constant")
        return None if op is None else np.asarray(memoryview(op.attributes["value"]))
    op = producer(value, "bitcast_convert" if dtype == BFLOAT16 else "complex")
    parts = [] if op is None else [part for part in map(_known, op.operands) if part is not None]
    if op is None or len(parts) < len(op.operands):
        return None
    joined = np.stack(np.broadcast_arrays(*map(folding.stored, parts)), -1).view(dtype)[..., 0]
    return np.broadcast_to(joined, value.type.shape)


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    array = np.asarray(value, dtype)
    return Tensor(array.shape, array.dtype, array=array)


def full(shape: Shape, value: Any, dtype: DType) -> Tensor:
    if None in shape:
        return broadcast(constant(value, dtype), shape, ())
    check_size(shape, dtype)
    return constant(np.broadcast_to(np.asarray(value, dtype), [size or 0 for size in shape]))


def _create(
    name: str, operands: Sequence[Any], shape: Shape, dtype: DType, attrs: Mapping[str, Any], regions: int = 0
) -> Any:
    result = mlir.tensor_type(shape, dtype)
    return ir.Operation.create(f"stablehlo.{name}", [result], operands, dict(attrs), regions=regions).result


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
    if 0 in shape and None not in shape:
        return full(shape, 0, dtype)
    # Rearranging one array gives a view of it, or a copy that is no larger.
    if fold and (arrays := _foldable(operands, () if name in _MOVES and len(operands) == 1 else shape)):
        with np.errstate(all="ignore"):
            return constant(fold(*arrays), dtype)
    result = Tensor(shape, dtype, _create(name, [x.value for x in operands], shape, dtype, attrs or {}))
    parts = partials(operands) if name in _MOVES else None
    return knowing(result, partial.moved(fold, parts)) if fold and parts else result


def _foldable(operands: Sequence[Tensor], shape: Shape) -> list[Array] | None:
    """The operands' arrays, if all are known and a result of that shape is worth storing."""
    arrays = [x.array for x in operands if x.array is not None]
    is_known = len(arrays) == len(operands)
    return arrays if is_known and folding.is_worthwhile(arrays, math.prod(size or 1 for size in shape)) else None


def partials(operands: Sequence[Tensor]) -> list[Partial] | None:
    """What is known of the operands, if some are partly known and the rest wholly."""
    if not any(x.partial for x in operands):
        return None
    parts = [x.partial if x.array is None else Partial.fixed(x.array) for x in operands]
    return [part for part in parts if part] if all(parts) else None


def knowing(x: Tensor, known: Partial) -> Tensor:
    """`x` with what is known of it: a constant, if that is everything."""
    if not known.kinds.any():
        return constant(known.values, x.dtype)
    x.partial = known
    return x


# Elementwise ops.


def unary(name: str, x: Tensor) -> Tensor:
    dtype = np.zeros(0, x.dtype).real.dtype if name in ("abs", "real", "imag") else x.dtype
    return _elementwise(name, [x], dtype, UNARY[name])


def binary(name: str, a: Any, b: Any) -> Tensor:
    """Operands broadcast as in NumPy, and one of them may be a Python number."""
    a, b = _alike(name, a, b)
    return _elementwise(name, [a, b], a.dtype, BINARY[name])


def maximum(a: Any, b: Any) -> Tensor:
    return binary("maximum", a, b)


def minimum(a: Any, b: Any) -> Tensor:
    return binary("minimum", a, b)


def clip(x: Tensor, low: Any, high: Any) -> Tensor:
    return minimum(maximum(x, low), high)


def compare(a: Any, direction: str, b: Any) -> Tensor:
    attrs = {"comparison_direction": attributes.enum("comparison_direction", direction)}
    return _elementwise("compare", _alike("compare", a, b), _BOOL, folding.COMPARISONS[direction], attrs)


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
) -> Tensor:
    shape = broadcast_shape(*(x.shape for x in xs))
    check_size(shape, dtype)
    is_uniform = all(x.array is not None and x.array.size and not any(x.array.strides) for x in xs)
    if arrays := _foldable(xs, () if is_uniform else shape):
        with np.errstate(all="ignore"):
            folded = fold(*(map(folding.stored, arrays) if is_uniform else arrays))
            return full(shape, folded, dtype) if is_uniform else constant(folded, dtype)
    spread = [broadcast(x, shape, tuple(range(len(shape) - x.ndim, len(shape)))) for x in xs]
    result, parts = emit(name, spread, shape, dtype, attrs), partials(xs)
    return knowing(result, partial.computed(name, fold, parts, dtype)) if parts else result


def broadcast_shape(*shapes: Shape) -> Shape:
    """The shape that NumPy would broadcast these to."""
    if len(set(shapes)) == 1:
        return shapes[0]
    options = [{s[axis] for s in shapes if len(s) >= -axis} - {1} for axis in range(-max(map(len, shapes)), 0)]
    if clashes := [sizes for sizes in options if len(sizes) > 1]:
        advice = "; give the batch a size" * any(None in sizes for sizes in clashes)
        raise InvalidValueError(f"shapes {' and '.join(map(format_shape, shapes))} do not broadcast{advice}")
    return tuple(sizes.pop() if sizes else 1 for sizes in options)


# Ops that move data.


def batch_size() -> Tensor:
    """The open batch of the function being built. All that is open in it is as large."""
    x = next(x for x in map(Tensor.of, mlir.enclosing_block("func.func").arguments) if None in x.shape)
    size = emit("get_dimension_size", [x], (), _INT32, {"dimension": mlir.integer(x.shape.index(None))})
    return knowing(size, Partial(np.array(1, _INT32), np.array(partial.TIMES_BATCH, np.int8)))


def extents(shape: Shape) -> Tensor:
    """A shape as a tensor."""
    if None not in shape:
        return constant(shape, _INT32)
    batch = batch_size()
    return concatenate([reshape(batch, (1,)) if size is None else constant([size], _INT32) for size in shape], 0)


def broadcast(x: Tensor, shape: Shape, axes: Ints) -> Tensor:
    """Put x's axes at `axes` and repeat it along the others. Never folded: that would grow constants."""
    if x.shape == shape:
        return x
    attrs = {"broadcast_dimensions": mlir.integers(axes)}
    if None not in shape:
        return emit("broadcast_in_dim", [x], shape, x.dtype, attrs)
    grows = [size != shape[axis] for size, axis in zip(x.shape, axes, strict=True)]
    attrs["known_expanding_dimensions"] = mlir.integers(i for i in range(x.ndim) if grows[i])
    attrs["known_nonexpanding_dimensions"] = mlir.integers(i for i in range(x.ndim) if not grows[i])
    return emit("dynamic_broadcast_in_dim", [x, extents(shape)], shape, x.dtype, attrs)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    if None in shape:
        return emit("dynamic_reshape", [x, extents(shape)], shape, x.dtype)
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


def slice(x: Tensor, ranges: Mapping[int, range]) -> Tensor:
    """The given ranges of the given axes, and the whole of the others."""
    ranges = {axis: part for axis, part in ranges.items() if part != range(x.size(axis))}
    if not ranges:
        return x
    shape = tuple(len(ranges[axis]) if axis in ranges else size for axis, size in enumerate(x.shape))
    parts = [ranges.get(axis, range(size or 0)) for axis, size in enumerate(x.shape)]
    starts, steps = [part.start for part in parts], [part.step for part in parts]
    stops = [part[-1] + 1 if part else part.start for part in parts]
    if None in shape:
        limits = extents(tuple(None if size is None else stop for size, stop in zip(shape, stops, strict=True)))
        operands = [x, constant(starts, _INT32), limits, constant(steps, _INT32)]
        return emit("real_dynamic_slice", operands, shape, x.dtype)
    names = ("start_indices", "limit_indices", "strides")
    attrs = dict(zip(names, map(mlir.integers, (starts, stops, steps)), strict=True))
    return emit("slice", [x], shape, x.dtype, attrs, lambda a: a[tuple(map(builtins.slice, starts, stops, steps))])


def concatenate(xs: Sequence[Tensor], axis: int) -> Tensor:
    xs = [x for x in xs if x.shape[axis] != 0] or xs[:1]
    if len(xs) == 1:
        return xs[0]
    shape = (*xs[0].shape[:axis], sum(x.size(axis) for x in xs), *xs[0].shape[axis + 1 :])
    attrs = {"dimension": mlir.integer(axis)}
    return emit("concatenate", xs, shape, xs[0].dtype, attrs, lambda *arrays: np.concatenate(arrays, axis))


def pad(x: Tensor, edges: Pairs, value: Any = 0, interior: Ints = ()) -> Tensor:
    """Pad each axis before and after (a negative amount crops), and between elements."""
    interior = interior or (0,) * x.ndim
    if not any(map(any, edges)) and not any(interior):
        return x
    shape = tuple(
        max(0, x.size(axis) + sum(edge) + gap * max(0, x.size(axis) - 1)) if any(edge) or gap else x.shape[axis]
        for axis, (edge, gap) in enumerate(zip(edges, interior, strict=True))
    )
    filler = value if isinstance(value, Tensor) else constant(value, x.dtype)
    if 0 in x.shape:
        return broadcast(filler, shape, ())
    attrs = {
        "edge_padding_low": mlir.integers(before for before, _ in edges),
        "edge_padding_high": mlir.integers(after for _, after in edges),
        "interior_padding": mlir.integers(interior),
    }

    def fold(array: Array, value: Array) -> Array:
        places = zip(edges, array.shape, interior, strict=True)
        result = np.full([size or 0 for size in shape], value)
        result[tuple(builtins.slice(edge[0], edge[0] + n * (gap + 1), gap + 1) for edge, n, gap in places)] = array
        return result

    return emit("pad", [x, filler], shape, x.dtype, attrs, fold if min(map(min, edges)) >= 0 else None)


def take(x: Tensor, indices: Array, axis: int) -> Tensor:
    """The slices at `indices` along an axis."""
    return gather(x, (axis,), constant(indices[..., None], _INT32), axis)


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
    if None in one:
        return emit("dynamic_gather", [x, indices, extents(one)], shape, x.dtype, attrs)
    attrs["slice_sizes"] = mlir.integers(size or 0 for size in one)
    result = emit("gather", [x, indices], shape, x.dtype, attrs, fold)
    return knowing(result, partial.moved(fold, [x.partial])) if x.partial and indices.array is not None else result


# Ops that reduce.


def _reduction(name: str, x: Tensor, combiner: str, shape: Shape, attrs: Mapping[str, Any]) -> Tensor:
    start = identity_of(combiner, x.dtype)
    if 0 in x.shape or 0 in shape:
        return full(shape, start, x.dtype)
    result = _create(name, [x.value, constant(start, x.dtype).value], shape, x.dtype, attrs, regions=1)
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
    result = _reduction("reduce", x, combiner, shape, {"dimensions": mlir.integers(axes)})
    return knowing(result, partial.reduced(combiner, fold, x.partial, axes)) if x.partial else result


def total(x: Tensor, axes: Ints) -> Tensor:
    return reduce(x, "add", axes)


def reduce_window(x: Tensor, combiner: str, taps: Ints, window: Window) -> Tensor:
    shape = tuple(None if n is None else window.extent(axis, n, taps[axis]) for axis, n in enumerate(x.shape))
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
    batch = lhs.shape[image.batch] if conv.batch_groups == 1 else lhs.size(image.batch) // conv.batch_groups
    sizes = {out.batch: batch, out.feature: rhs.size(kernel.batch)}
    for i, axis in enumerate(out.spatial):
        sizes[axis] = conv.window.extent(i, lhs.size(image.spatial[i]), rhs.size(kernel.spatial[i]))
    shape = tuple(sizes[axis] for axis in range(lhs.ndim))
    return _contraction("convolution", lhs, rhs, shape, dtype, conv.to_attributes())


def dot(a: Tensor, b: Tensor, numbers: DotDimensions, dtype: DType, precision: tuple[str, ...] = ()) -> Tensor:
    """A product that sums in `dtype`. Its axes are the batch axes, then the others of `a`, then those of `b`."""
    a_taken = numbers.lhs_batching_dimensions + numbers.lhs_contracting_dimensions
    b_taken = numbers.rhs_batching_dimensions + numbers.rhs_contracting_dimensions
    shape = tuple(a.shape[axis] for axis in numbers.lhs_batching_dimensions)
    for x, taken in ((a, a_taken), (b, b_taken)):
        shape += tuple(size for axis, size in enumerate(x.shape) if axis not in taken)
    attrs = {"dot_dimension_numbers": ir.Attribute.parse(numbers.to_text())} | attributes.precision_attributes(
        precision
    )
    return _contraction("dot_general", a, b, shape, dtype, attrs)


def matmul(a: Tensor, b: Tensor, dtype: DType, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return dot(a, b, DotDimensions((), (), (int(not transpose_a),), (int(transpose_b),)), dtype)
