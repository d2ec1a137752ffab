"""Another producer's StableHLO ops, made again by our own builders. Each function gives None for what it leaves."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from opkiln.dialects.importer import windows
from opkiln.dialects.stablehlo import attributes, fourier, hlo, indexing, regions, scattering
from opkiln.dialects.stablehlo.attributes import (
    ConvDimensions,
    Convolution,
    DotDimensions,
    GatherDimensions,
    Window,
    precision_of,
)
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Range, Shape, equal, every, fixed
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.ops import pool_gradients
from opkiln.dialects.tensorflow.ops.casts import Cast
from opkiln.dialects.tensorflow.ops.pools import Pool
from opkiln.errors import UnsupportedError
from opkiln.signature import FLOATS, DType, TensorSpec, dtypes

_BOOL, _INT32, _INT64, _FLOAT64 = dtypes("bool int32 int64 float64")


def elementwise(op: Operation, kind: str, dtype: DType) -> Callable[..., Tensor] | None:
    if kind in hlo.UNARY or kind in hlo.BINARY:
        return partial(hlo.unary if kind in hlo.UNARY else hlo.binary, kind)
    if kind == "compare":
        direction = attributes.enum_case(op.attributes["comparison_direction"])
        is_total = (
            "compare_type" in op.attributes and attributes.enum_case(op.attributes["compare_type"]) == "TOTALORDER"
        )
        return None if is_total else lambda a, b: hlo.compare(a, direction, b)
    if kind == "clamp":
        return lambda low, x, high: hlo.clip(x, low, high)
    # A float out of an integer's range saturates in XLA, as in Cast.
    return hlo.select if kind == "select" else partial(Cast, DstT=dtype) if kind == "convert" else None


def sizes_in(x: Tensor) -> Any:
    """The values of an operand that fixes shapes, as nested lists."""
    if (known := x.symbolic if x.array is None else x.array) is None or x.dtype.kind not in "iu":
        raise UnsupportedError("has a shape that depends on the values of a tensor")
    return known.tolist()


def shape_in(x: Tensor) -> Shape:
    shape = tuple(sizes_in(x))
    require(every(size >= 0 for size in shape), f"a size is negative in {list(shape)}")
    return shape


def divided_sizes(xs: list[Tensor], function: regions.Body) -> list[Tensor] | None:
    """JAX divides sizes by a function of a dozen ops, whose expressions would grow tenfold at each use.

    Its last two operands are divided here at once, if it gives what `divmod` does for each sign and remainder.
    """
    if len(xs) < 2 or all(x.symbolic is None for x in xs[-2:]) or any(x.ndim or x.as_sizes() is None for x in xs):
        return None
    if (dtype := xs[-1].dtype).kind != "i" or xs[-2].dtype != dtype:
        return None
    for a, b in itertools.product((-7, -6, 0, 6, 7), (-3, 3)):
        given = function([*xs[:-2], *(hlo.constant(n, dtype) for n in (a, b))])
        if [None if y.array is None else y.array.tolist() for y in given] != list(divmod(a, b)):
            return None
    size, divisor = map(sizes_in, xs[-2:])
    return [hlo.of_sizes(size // divisor, dtype), hlo.of_sizes(size % divisor, dtype)]


def moved(op: Operation, kind: str, xs: list[Tensor], dtype: DType) -> Tensor | None:
    def listed(*names: str) -> list[Any]:
        return list(map(sizes_in, xs[-3:])) if "dynamic" in kind else [tuple(op.attributes[name]) for name in names]

    match kind:
        case "transpose":
            return hlo.transpose(xs[0], *listed("permutation"))
        case "reverse":
            return hlo.reverse(xs[0], *listed("dimensions"))
        case "concatenate":
            return hlo.concatenate(xs, op.attributes["dimension"].value)
        case "get_dimension_size":
            return indexing.extent(xs[0].shape[op.attributes["dimension"].value])
        # Among sizes, a float64 is kept as its bits.
        case "bitcast_convert" if xs[0].symbolic is not None and {xs[0].dtype, dtype} == {_INT64, _FLOAT64}:
            return hlo.of_sizes(xs[0].symbolic, dtype)
        case "pad" | "dynamic_pad":
            low, high, interior = listed("edge_padding_low", "edge_padding_high", "interior_padding")
            require(all(fixed(gap) >= 0 for gap in interior), f"interior padding is negative in {list(interior)}")
            return hlo.pad(xs[0], tuple(zip(low, high, strict=True)), xs[1], tuple(interior))
        case "slice" | "real_dynamic_slice":
            parts = list(zip(*listed("start_indices", "limit_indices", "strides"), strict=True))
            for axis, (start, stop, step) in enumerate(parts):
                is_inside = every([start >= 0, start <= stop, stop <= xs[0].shape[axis], fixed(step) > 0])
                require(is_inside, f"the range from {start} to {stop} leaves axis {axis} of {xs[0]}")
            return hlo.slice(xs[0], {axis: Range.between(*part) for axis, part in enumerate(parts)})
    return None


def indexed(op: Operation, kind: str, xs: list[Tensor]) -> Tensor | None:
    """The ops that are copied as they are if their types fix all sizes."""
    if kind == "dynamic_update_slice":
        return indexing.updated_at(xs[0], xs[1], xs[2:])
    if kind not in ("gather", "dynamic_gather", "dynamic_slice"):
        return None
    shape = shape_in(xs[2]) if kind == "dynamic_gather" else tuple(op.attributes["slice_sizes"])
    if kind == "dynamic_slice":
        return indexing.window_at(xs[0], xs[1:], shape)
    return scattering.gather(xs[0], xs[1], GatherDimensions.from_text(str(op.attributes["dimension_numbers"])), shape)


def slice_at(x: Tensor, starts: Tensor, lengths: Tensor | None, strides: Tensor, spec: TensorSpec) -> Tensor:
    """A `real_dynamic_slice` at a run-time place, as JAX writes a `dynamic_slice` of an open size."""
    shape: Any = spec.shape if lengths is None else shape_in(lengths)
    if None in shape or set(sizes_in(strides)) != {1}:
        raise UnsupportedError("has a shape that depends on the values of a tensor")
    return indexing.window_at(x, [indexing.pick(starts, 0, axis) for axis in range(x.ndim)], shape)


def top_k(x: Tensor, k: Tensor) -> list[Tensor]:
    """The largest values along the last axis and their indices, where `k` may be an open size."""
    require(x.ndim and not k.ndim, f"takes a tensor and a scalar, got {x} and {k}")
    last, (count,) = x.ndim - 1, shape_in(hlo.reshape(k, (1,)))
    require(count <= x.shape[last], f"cannot take the {count} largest of {x}")
    return indexing.largest_by_sorting(x, count)


def reduced(op: Operation, kind: str, xs: list[Tensor], dtype: DType) -> Tensor | None:
    if kind == "dot":
        return hlo.dot(xs[0], xs[1], DotDimensions((), (), (xs[0].ndim - 1,), (0,)), dtype, precision_of(op))
    if kind == "dot_general":
        numbers = DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
        return hlo.dot(xs[0], xs[1], numbers, dtype, precision_of(op))
    if kind in ("convolution", "dynamic_conv"):
        return _convolution(op, dtype, *xs)
    if kind == "fft":
        return _transform(op, xs[0], dtype)
    if kind == "select_and_scatter":
        return _pool_gradient(op, *xs)
    if kind not in ("reduce", "reduce_window") or xs[0].dtype != dtype:
        return None
    if (combiner := regions.combiner(op.regions[0], xs[1])) is None:
        return None
    if kind == "reduce":
        return hlo.reduce(xs[0], combiner, tuple(sorted(op.attributes["dimensions"])))
    return windows.pool(xs[0], combiner, *windows.read(op, xs[0].ndim))


def _convolution(op: Operation, dtype: DType, x: Tensor, w: Tensor, padding: Tensor | None = None) -> Tensor:
    conv = Convolution.from_op(op)
    (image, kernel, _), groups = conv.dimensions, conv.feature_groups * conv.batch_groups
    if padding is not None:
        conv = replace(conv, window=replace(conv.window, padding=tuple(map(tuple, sizes_in(padding)))))
    # MLIR has verified this only as far as the types fix the sizes.
    depth = equal(x.shape[image.feature], w.shape[kernel.feature] * conv.feature_groups)
    shares = equal(x.shape[image.batch] % conv.batch_groups, 0) * equal(w.shape[kernel.batch] % groups, 0)
    require(depth * shares, f"cannot convolve {x} by {w} in {groups} groups")
    flags = list(op.attributes["window_reversal"]) if "window_reversal" in op.attributes else []
    flipped = tuple(axis for axis, flag in zip(kernel.spatial, flags, strict=False) if flag)
    return hlo.convolution(x, hlo.reverse(w, flipped), conv, dtype)


def _transform(op: Operation, x: Tensor, dtype: DType) -> Tensor:
    form, lengths = attributes.enum_case(op.attributes["fft_type"]), tuple(op.attributes["fft_length"])
    half = (*lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1)
    outer = x.shape[: -len(lengths)]
    x = regions.of_shape(x, outer + (half if form == "IRFFT" else lengths))
    return (
        hlo.full(outer + (half if form == "RFFT" else lengths), 0, dtype)
        if 0 in x.shape
        else fourier.transform(x, form, lengths)
    )


def _pool_gradient(op: Operation, x: Tensor, dy: Tensor, start: Tensor) -> Tensor:
    chooser, adder = (regions.only_step(region) for region in op.regions)
    is_comparison = chooser is not None and chooser.name == "stablehlo.compare"
    direction = attributes.enum_case(chooser.attributes["comparison_direction"]) if chooser and is_comparison else ""
    is_in_order = chooser is not None and list(chooser.operands) == list(op.regions[0].blocks[0].arguments)
    is_sum = adder is not None and adder.name == "stablehlo.add"
    if not is_in_order or direction not in ("GE", "LE") or not is_sum or x.dtype not in FLOATS:
        raise UnsupportedError("is supported only as the gradient of a max pool or a min pool of floats")
    taps = tuple(op.attributes["window_dimensions"])
    window, shape = Window.from_op(op, x.ndim, "base_dilations", "window_dilations"), x.shape

    dy = regions.of_shape(dy, tuple(window.extent(axis, size, taps[axis]) for axis, size in enumerate(shape)))

    def stays(axis: int) -> bool:
        return taps[axis] == 1 and window.along([axis]) == Window.dense(1)

    # A batch and channels, each the axis at that end if the window stays along it, and else a new one.
    first = int(x.ndim > 1 and stays(0))
    end = x.ndim - (x.ndim > first + 1 and stays(x.ndim - 1))
    sizes = x.shape[first:end]
    x, dy = (hlo.reshape(y, (1,) * (1 - first) + y.shape + (1,) * (end == len(shape))) for y in (x, dy))
    layout = ConvDimensions.channels_last(end - first).lhs
    pool = Pool(layout, sizes, taps[first:end], window.along(range(first, end)), dy.shape)
    dx = hlo.reshape(pool_gradients.max_gradient(pool, x if direction == "GE" else -x, dy, dy), shape)
    return dx if start.array == 0 else dx + start
