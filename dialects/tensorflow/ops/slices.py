"""Ops that cut a block out of a tensor, and the gradient that puts it back."""

from typing import Annotated, NamedTuple

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Range, Shape, larger, smaller
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Anything, Known, KnownInts, KnownShape, op
from opkiln.dialects.tensorflow.ops.rules import require_sizes
from opkiln.errors import UnsupportedError
from opkiln.signature import format_shape

Steps = Annotated[Ints, Known((1,), saturates=True)]
Ends = Annotated[Shape, Known((1,), open=True, saturates=True)]
# No batch is this large, so a slice up to here takes all of it.
_ENDLESS = 2**31 - 1


@op
def Slice(input: Anything, begin: KnownInts, size: KnownShape) -> Tensor:
    """The block that starts at `begin`. A size of -1 takes the rest of its axis."""
    require(
        len(begin) == len(size) == input.ndim,
        f"begin and size must have a value for each axis of {input}, got {list(begin)} and {format_shape(size)}",
    )
    ranges = {}
    for axis, (start, length) in enumerate(zip(begin, size, strict=True)):
        if start != 0 or length not in (-1, input.shape[axis]):
            _require_fixed(input, axis, length is None)
            stop = input.size(axis) if length == -1 else start + (length or 0)
            require(
                0 <= start <= stop <= input.size(axis),
                f"begin {list(begin)} and size {format_shape(size)} do not fit axis {axis} of {input}",
            )
            ranges[axis] = range(start, stop)
    return hlo.slice(input, ranges)


class _Cut(NamedTuple):
    """What a strided slice takes from the axes that it does not take whole, and the shape that it gives."""

    ranges: dict[int, range]
    backward: Ints
    shape: Shape


def _cut(x: Tensor, begin: Ints, end: Shape, strides: Ints, masks: Ints) -> _Cut:
    count = len(begin)
    require(
        count == len(end) == len(strides) < 32,
        f"begin, end and strides must be equally long, and shorter than 32, got {count}, {len(end)} and {len(strides)}",
    )
    from_start, to_end, ellipses, new, shrunk = ({i for i in range(count) if mask >> i & 1} for mask in masks)
    require(masks[2] & (masks[2] - 1) == 0, f"ellipsis_mask must have at most one bit, got {masks[2]}")
    spare = x.ndim - (count - len(ellipses | new))
    require(spare >= 0, f"{x.ndim - spare} axes are sliced, but the input is {x}")
    ranges, backward, shape, axis = dict[int, range](), list[int](), list[int | None](), 0
    for i, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        if i in ellipses:
            shape += x.shape[axis : axis + spare]
            axis += spare
            continue
        if i in new:
            shape.append(1)
            continue
        require(step != 0, f"strides must not be 0, got {list(strides)}")
        if i in shrunk:
            size = x.size(axis)
            require(step > 0, f"a shrunk axis needs a positive stride, got {list(strides)}")
            require(-size <= start < size, f"index {start} is out of range for axis {axis} of {x}")
            ranges[axis] = range(start % size, start % size + 1)
        elif step == 1 and (i in from_start or start == 0) and (i in to_end or stop in (x.shape[axis], _ENDLESS)):
            shape.append(x.shape[axis])
        else:
            if not all(isinstance(n, int) for n in (x.shape[axis], stop)):
                n = x.shape[axis]
                lo = 0 if i in from_start else start if start >= 0 else larger(0, n + start)
                hi = n if i in to_end else n + stop if isinstance(stop, int) and stop < 0 else smaller(stop, n)
                ranges[axis] = Range.between(lo, hi, step)
                shape.append(ranges[axis].size)
                axis += 1
                continue
            part = range(x.size(axis))[None if i in from_start else start : None if i in to_end else stop : step]
            ranges[axis] = part[:: 1 if step > 0 else -1] if part else range(0)
            backward += [axis] * (step < 0)
            shape.append(len(part))
        axis += 1
    return _Cut(ranges, tuple(backward), (*shape, *x.shape[axis:]))


def _require_fixed(x: Tensor, axis: int, is_open: bool) -> None:
    if is_open:
        raise UnsupportedError(f"cannot cut axis {axis} of {x} at the open batch; give the batch a size")


@op
def StridedSlice(
    input: Anything,
    begin: Steps,
    end: Ends,
    strides: Steps,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """NumPy's basic indexing. Bit i of a mask speaks of entry i of begin, end and strides."""
    cut = _cut(input, begin, end, strides, (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask))
    return hlo.reshape(hlo.reverse(hlo.slice(input, cut.ranges), cut.backward), cut.shape)


@op
def StridedSliceGrad(
    shape: KnownShape,
    begin: Steps,
    end: Ends,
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
    whole = Tensor(shape, dy.dtype)
    cut = _cut(whole, begin, end, strides, (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask))
    require(dy.shape == cut.shape, f"dy must have the slice's shape, {format_shape(cut.shape)}, got {dy}")
    if 0 in dy.shape:
        return hlo.full(shape, 0, dy.dtype)
    parts = [cut.ranges.get(axis) for axis in range(len(shape))]
    block = hlo.reshape(dy, tuple(len(part) if part else size for part, size in zip(parts, shape, strict=True)))
    edges = tuple((part[0], whole.size(axis) - 1 - part[-1]) if part else (0, 0) for axis, part in enumerate(parts))
    gaps = tuple(part.step - 1 if part and len(part) > 1 else 0 for part in parts)
    return hlo.pad(hlo.reverse(block, cut.backward), edges, 0, gaps)
