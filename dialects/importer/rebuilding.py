"""Another producer's StableHLO ops, made again by our own builders. Each function gives None for what it leaves."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opkiln.dialects.stablehlo import attributes, fourier, hlo, indexing
from opkiln.dialects.stablehlo.attributes import ConvDimensions, Convolution, DotDimensions, Window, precision_of
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Known
from opkiln.dialects.tensorflow.ops import pool_gradients
from opkiln.dialects.tensorflow.ops.casts import Cast
from opkiln.dialects.tensorflow.ops.pools import Pool
from opkiln.errors import UnsupportedError, require
from opkiln.signature import FLOATS, dtypes

_INT32, _INT64 = dtypes("int32 int64")
SHAPE = Known((1,), open=True)
_COMBINERS = ("add", "multiply", "maximum", "minimum", "and", "or")


def elementwise(op: Operation, kind: str, like: Tensor) -> Callable[..., Tensor] | None:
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
    return hlo.select if kind == "select" else partial(Cast, DstT=like.dtype) if kind == "convert" else None


def moved(op: Operation, kind: str, xs: list[Tensor], like: Tensor) -> Tensor | None:
    def listed(*names: str) -> list[tuple[int, ...]]:
        return [tuple(op.attributes[name]) for name in names]

    match kind:
        case "reshape":
            return hlo.reshape(xs[0], like.shape)
        case "transpose":
            return hlo.transpose(xs[0], *listed("permutation"))
        case "reverse":
            return hlo.reverse(xs[0], *listed("dimensions"))
        case "concatenate":
            return hlo.concatenate(xs, op.attributes["dimension"].value)
        case "get_dimension_size":
            return indexing.extent(xs[0].shape[op.attributes["dimension"].value])
        case "pad":
            low, high, interior = listed("edge_padding_low", "edge_padding_high", "interior_padding")
            return hlo.pad(xs[0], tuple(zip(low, high, strict=True)), xs[1], interior)
        case "dynamic_update_slice" if None in like.shape:
            return _updated_by_selecting(*xs)
        case "real_dynamic_slice" if xs[1].array is None:
            return _slice_at(xs, like)
        case "slice" | "real_dynamic_slice":
            bounds: Any = listed("start_indices", "limit_indices", "strides") if kind == "slice" else map(SHAPE, xs[1:])
            parts = {axis: part for axis, part in enumerate(zip(*bounds, strict=True)) if part != (0, None, 1)}
            if any(None in part for part in parts.values()):
                raise UnsupportedError("depends on the open batch; give the batch a size")
            for axis, (start, stop, step) in parts.items():
                require(0 <= start <= stop <= xs[0].size(axis) and step > 0, f"leaves axis {axis} of {xs[0]}")
            return hlo.slice(xs[0], {axis: range(*part) for axis, part in parts.items()})
    return None


def _slice_at(xs: list[Tensor], like: Tensor) -> Tensor:
    """How JAX writes a `dynamic_slice` of a tensor with an open size. It has clamped the starts."""
    x, starts, _, strides = xs
    if SHAPE(strides) != (1,) * x.ndim or [size is None for size in x.shape] != [size is None for size in like.shape]:
        raise UnsupportedError("depends on the open batch; give the batch a size")
    for axis, size in enumerate(like.shape):
        if size != x.shape[axis]:
            x = indexing.take_along(x, indexing.pick(starts, 0, axis) + indexing.count(size, starts.dtype), axis, 0)
    return x


def _updated_by_selecting(x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    if 0 in update.shape:
        return x
    is_inside = hlo.constant(True)
    for axis, size in enumerate(update.shape):
        if size != x.shape[axis]:
            start = hlo.convert(starts[axis], _INT64 if starts[axis].dtype.itemsize > 4 else _INT32)
            start = hlo.clip(start, 0, x.size(axis) - update.size(axis))
            places = indexing.count(x.size(axis), start.dtype) - start
            is_inside = hlo.binary("and", is_inside, hlo.along(indexing.is_within(places, size), axis, x.ndim))
            update = update if size == 1 else indexing.take_along(update, places, axis, 0)
    return hlo.select(is_inside, update, x)


def reduced(op: Operation, kind: str, xs: list[Tensor], like: Tensor) -> Tensor | None:
    if kind == "dot":
        return hlo.dot(xs[0], xs[1], DotDimensions((), (), (xs[0].ndim - 1,), (0,)), like.dtype, precision_of(op))
    if kind == "dot_general":
        numbers = DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
        return hlo.dot(xs[0], xs[1], numbers, like.dtype, precision_of(op))
    if kind == "convolution":
        conv = Convolution.from_op(op)
        flags = list(op.attributes["window_reversal"]) if "window_reversal" in op.attributes else []
        flipped = tuple(axis for axis, flag in zip(conv.dimensions.rhs.spatial, flags, strict=False) if flag)
        return hlo.convolution(xs[0], hlo.reverse(xs[1], flipped), conv, like.dtype)
    if kind == "fft":
        form, lengths = attributes.enum_case(op.attributes["fft_type"]), tuple(op.attributes["fft_length"])
        return hlo.full(like.shape, 0, like.dtype) if 0 in xs[0].shape else fourier.transform(xs[0], form, lengths)
    if kind == "select_and_scatter":
        return _pool_gradient(op, *xs)
    if kind not in ("reduce", "reduce_window") or (combiner := _combiner(op, xs, like)) is None:
        return None
    if kind == "reduce":
        return hlo.reduce(xs[0], combiner, tuple(sorted(op.attributes["dimensions"])))
    taps = tuple(op.attributes["window_dimensions"])
    window = Window.from_op(op, like.ndim, "base_dilations", "window_dilations")
    opens = [axis for axis, size in enumerate(xs[0].shape) if size is None]
    slides = any(taps[axis] > 1 for axis in opens) or window.along(opens) != Window.dense(len(opens))
    if slides:
        return None
    if like.dtype.kind == "b":
        order = "minimum" if combiner in ("and", "multiply", "minimum") else "maximum"
        return hlo.compare(hlo.reduce_window(hlo.convert(xs[0], _INT32), order, taps, window), "GT", 0)
    return hlo.reduce_window(xs[0], combiner, taps, window)


def _pool_gradient(op: Operation, x: Tensor, dy: Tensor, start: Tensor) -> Tensor:
    chooser, adder = (_only_step(region) for region in op.regions)
    is_comparison = chooser is not None and chooser.name == "stablehlo.compare"
    direction = attributes.enum_case(chooser.attributes["comparison_direction"]) if is_comparison else ""
    is_in_order = is_comparison and list(chooser.operands) == list(op.regions[0].blocks[0].arguments)
    is_sum = adder is not None and adder.name == "stablehlo.add"
    if not is_in_order or direction not in ("GE", "LE") or not is_sum or x.dtype not in FLOATS:
        raise UnsupportedError("is supported only as the gradient of a max pool or a min pool of floats")
    taps = tuple(op.attributes["window_dimensions"])
    window, shape = Window.from_op(op, x.ndim, "base_dilations", "window_dilations"), x.shape

    def stays(axis: int) -> bool:
        return taps[axis] == 1 and window.along([axis]) == Window.dense(1)

    # A batch and channels, each the axis at that end if the window stays along it, and else a new one.
    first = int(x.ndim > 1 and stays(0))
    end = x.ndim - (x.ndim > first + 1 and stays(x.ndim - 1))
    sizes = tuple(map(x.size, range(first, end)))
    x, dy = (hlo.reshape(y, (1,) * (1 - first) + y.shape + (1,) * (end == len(shape))) for y in (x, dy))
    layout = ConvDimensions.channels_last(end - first).lhs
    pool = Pool(layout, sizes, taps[first:end], window.along(range(first, end)), dy.shape)
    dx = hlo.reshape(pool_gradients.max_gradient(pool, x if direction == "GE" else -x, dy, dy), shape)
    return dx if start.array == 0 else dx + start


def _only_step(region: Any) -> Any:
    """The one op of a region, if it takes both arguments and gives the result."""
    block = region.blocks[0]
    step, *rest = (inner.operation for inner in block)
    is_plain = len(rest) == 1 and set(step.operands) == set(block.arguments) and [*rest[0].operands] == [*step.results]
    return step if is_plain else None


def _combiner(op: Operation, xs: list[Tensor], like: Tensor) -> str | None:
    """The one op that a reduction applies, if it starts from that op's identity."""
    step = _only_step(op.regions[0])
    name = "" if step is None else str(step.name).removeprefix("stablehlo.")
    if name not in _COMBINERS or xs[0].dtype != like.dtype or xs[1].array is None:
        return None
    if name == "and" and like.dtype.kind != "b":
        return None
    return name if xs[1].array == hlo.identity_of(name, like.dtype) else None
