"""Ops that cut a block out of a tensor, and the gradient that puts it back."""

from typing import Annotated, NamedTuple

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Range, Shape, Size, choose, larger, proves, same, smaller
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Anything, Known, KnownShape, op
from opkiln.dialects.tensorflow.ops.rules import require_sizes
from opkiln.signature import format_shape

Steps = Annotated[Ints, Known((1,), saturates=True)]
Bounds = Annotated[Shape, Known((1,), open=True, saturates=True)]
# Where bounds saturate. It stands for the end of an axis of any size.
_ENDLESS = 2**31 - 1


@op
def Slice(input: Anything, begin: KnownShape, size: KnownShape) -> Tensor:
    """The block that starts at `begin`. A size of -1 takes the rest of its axis."""
    require(
        len(begin) == len(size) == input.ndim,
        f"begin and size must have a value for each axis of {input}, got {list(begin)} and {format_shape(size)}",
    )
    ranges = {}
    for axis, (start, length, whole) in enumerate(zip(begin, size, input.shape, strict=True)):
        ranges[axis] = part = Range(start, whole - start if length == -1 else length)
        require(
            (start >= 0) * (part.size >= 0) * (start + part.size <= whole),
            f"begin {list(begin)} and size {format_shape(size)} do not fit axis {axis} of {input}",
        )
    return hlo.slice(input, ranges)


class _Selection(NamedTuple):
    """What a strided slice takes from the axes that it names, which of those it reverses, and its result's shape."""

    ranges: dict[int, Range]
    reversed_axes: Ints
    shape: Shape


def _python_slice(size: Size, start: Size, stop: Size, step: int) -> Range:
    """The elements of `range(size)[start:stop:step]`, in rising order.

    Each bound is clamped only on the side where elements can remain, which keeps open sizes simple.
    """
    low, high, shift = (start, stop, 0) if step > 0 else (stop, start, -1)
    low = shift if low == -_ENDLESS else choose(low < 0, larger(low + size, shift), low)
    high = size + shift if high == _ENDLESS else choose(high < 0, high + size, smaller(high, size + shift))
    count = -((low - high) // abs(step))
    if proves(count <= 0):
        return Range(0, 0)
    return Range(low if step > 0 else high + (count - 1) * step, count, abs(step))


def _selection(x: Tensor, begin: Shape, end: Shape, strides: Ints, masks: Ints) -> _Selection:
    count = len(begin)
    require(
        count == len(end) == len(strides) < 32,
        f"begin, end and strides must be equally long, and shorter than 32, got {count}, {len(end)} and {len(strides)}",
    )
    from_start, to_end, ellipses, new, shrunk = ({i for i in range(count) if mask >> i & 1} for mask in masks)
    require(masks[2] & (masks[2] - 1) == 0, f"ellipsis_mask must have at most one bit, got {masks[2]}")
    spare = x.ndim - (count - len(ellipses | new))
    require(spare >= 0, f"{x.ndim - spare} axes are sliced, but the input is {x}")
    ranges, reversed_axes, shape, axis = dict[int, Range](), list[int](), list[Size](), 0
    for i, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        if i in ellipses:
            shape += x.shape[axis : axis + spare]
            axis += spare
            continue
        if i in new:
            shape.append(1)
            continue
        require(step != 0, f"strides must not be 0, got {list(strides)}")
        size = x.shape[axis]
        if i in shrunk:
            require(step > 0, f"a shrunk axis needs a positive stride, got {list(strides)}")
            require((start >= -size) * (start < size), f"index {start} is out of range for axis {axis} of {x}")
            ranges[axis] = Range(choose(start < 0, start + size, start), 1)
        else:
            far = _ENDLESS if step > 0 else -_ENDLESS
            ranges[axis] = _python_slice(size, -far if i in from_start else start, far if i in to_end else stop, step)
            reversed_axes += [axis] * (step < 0)
            shape.append(ranges[axis].size)
        axis += 1
    return _Selection(ranges, tuple(reversed_axes), (*shape, *x.shape[axis:]))


@op
def StridedSlice(
    input: Anything,
    begin: Bounds,
    end: Bounds,
    strides: Steps,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """NumPy's basic indexing. Bit i of a mask speaks of entry i of begin, end and strides."""
    masks = (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    ranges, reversed_axes, shape = _selection(input, begin, end, strides, masks)
    return hlo.reshape(hlo.reverse(hlo.slice(input, ranges), reversed_axes), shape)


@op
def StridedSliceGrad(
    shape: KnownShape,
    begin: Bounds,
    end: Bounds,
    strides: Steps,
    dy: Anything,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """Zeros, with dy where StridedSlice would read."""
    require_sizes("shape", shape)
    masks = (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    ranges, reversed_axes, expected = _selection(Tensor(shape, dy.dtype), begin, end, strides, masks)
    require(same(dy.shape, expected), f"dy must have the slice's shape, {format_shape(expected)}, got {dy}")
    if 0 in dy.shape:
        return hlo.full(shape, 0, dy.dtype)
    parts = [ranges.get(axis, Range(0, size)) for axis, size in enumerate(shape)]
    block = hlo.reshape(dy, tuple(part.size for part in parts))
    edges = tuple((part.start, size - part.stop) for part, size in zip(parts, shape, strict=True))
    gaps = tuple(0 if part.size == 1 else part.step - 1 for part in parts)
    return hlo.pad(hlo.reverse(block, reversed_axes), edges, 0, gaps)
