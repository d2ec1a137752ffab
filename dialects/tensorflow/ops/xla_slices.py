"""The XLA ops that cut, join and pad tensors."""

import itertools
import math

import numpy as np

from opkiln.dialects.stablehlo import hlo, indexing, mlir
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Range, Shape, equal, every, is_fixed, larger
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Anything, Anythings, KnownInts, KnownShape, op
from opkiln.dialects.tensorflow.ops.rules import Index, require_parts
from opkiln.dialects.tensorflow.ops.windows import require_rank, require_shape
from opkiln.signature import Array, format_shape


def _require_per_axis(x: Tensor, **lists: Shape) -> None:
    for name, values in lists.items():
        require(len(values) == x.ndim, f"{name} must have a value for each axis of {x}, got {format_shape(values)}")


def _require_grid(x: Tensor, what: str, blocks: int, name: str, counts: Ints, paddings: Ints) -> None:
    _require_per_axis(x, **{name: counts}, paddings=paddings)
    require(all(count >= 1 for count in counts), f"{name} must be at least 1, got {list(counts)}")
    require(all(amount >= 0 for amount in paddings), f"paddings must not be negative, got {list(paddings)}")
    count = math.prod(counts)
    require(count == blocks, f"{what} must be the product of {name} {list(counts)}, which is {count}, got {blocks}")


@op
def XlaSplitND(input: Anything, N: int, num_splits: Ints, paddings: Ints = ()) -> list[Tensor]:
    """Append `paddings` zeros to each axis, and cut it into `num_splits` equal parts, in row-major order."""
    paddings = paddings or (0,) * input.ndim
    _require_grid(input, "N", N, "num_splits", num_splits, paddings)
    require_parts("N", N)

    padded = hlo.pad(input, tuple((0, amount) for amount in paddings))
    cuts = {}
    for axis, parts in enumerate(num_splits):
        if parts > 1:
            step = padded.shape[axis] // parts
            require(
                equal(step * parts, padded.shape[axis]),
                f"axis {axis}, of size {input.shape[axis]} plus {paddings[axis]} padding, "
                f"does not divide into {parts} equal parts",
            )
            cuts[axis] = [Range(i * step, step) for i in range(parts)]
    return [hlo.slice(padded, dict(zip(cuts, block, strict=True))) for block in itertools.product(*cuts.values())]


@op
def XlaConcatND(inputs: Anythings, num_concats: Ints, paddings: Ints = ()) -> Tensor:
    """Undo XlaSplitND: join blocks in row-major order, and drop `paddings` elements from the end of each axis."""
    first, blocks = inputs[0], inputs
    paddings = paddings or (0,) * first.ndim
    _require_grid(first, "the number of inputs", len(inputs), "num_concats", num_concats, paddings)
    for i, block in enumerate(inputs):
        require_shape(f"inputs[{i}]", block, "the shape of inputs[0]", first.shape)
    for axis, count in reversed(list(enumerate(num_concats))):
        if count > 1:
            blocks = [hlo.concatenate(blocks[i : i + count], axis) for i in range(0, len(blocks), count)]
    (whole,) = blocks
    kept = {axis: Range(0, whole.shape[axis] - amount) for axis, amount in enumerate(paddings) if amount}
    require(every(part.size >= 0 for part in kept.values()), f"cannot drop paddings {list(paddings)} from {whole}")
    return hlo.slice(whole, kept)


@op
def XlaPad(
    input: Anything,
    padding_value: Anything,
    padding_low: KnownShape,
    padding_high: KnownShape,
    padding_interior: KnownInts,
) -> Tensor:
    """Put `padding_value` between elements, and then before and after them. A negative edge crops."""
    require_rank(0, padding_value=padding_value)
    _require_per_axis(input, padding_low=padding_low, padding_high=padding_high, padding_interior=padding_interior)
    require(
        min(padding_interior, default=0) >= 0, f"padding_interior must not be negative, got {list(padding_interior)}"
    )
    x, edges = input, []
    for axis, (low, high, gap) in enumerate(zip(padding_low, padding_high, padding_interior, strict=True)):
        count = input.shape[axis]
        size = count + gap * larger(count - 1, 0)
        require(size + low + high >= 0, f"edges {[low, high]} crop more than the {size} elements of axis {axis}")
        if gap and not isinstance(count >= 1, int):
            # The builders count one gap fewer than elements, which an empty batch lacks. So it gets a spare one.
            x = hlo.pad(x, tuple((0, int(i == axis)) for i in range(x.ndim)), padding_value)
            high += size - (count * (gap + 1) + 1)
        edges.append((low, high))
    return hlo.pad(x, tuple(edges), padding_value, padding_interior)


def _starts(x: Tensor, name: str, indices: Tensor, sizes: Shape) -> list[Tensor]:
    """A scalar for each axis, moved so that a block of `sizes` lies inside `x`."""
    require_shape(name, indices, f"a value for each axis of {x}", (x.ndim,))
    pairs = list(zip(sizes, x.shape, strict=True))
    require(
        every((size >= 0) * (size <= whole) for size, whole in pairs),
        f"a block of shape {format_shape(sizes)} does not fit in {x}",
    )
    room, most = [whole - size for size, whole in pairs], np.iinfo(indices.dtype).max
    room = [min(n, most) if isinstance(n, int) else n for n in room]
    clamped = hlo.clip(hlo.conform(indices, (x.ndim,)), 0, hlo.of_sizes(room, indices.dtype))
    return [indexing.pick(clamped, 0, axis) for axis in range(x.ndim)]


@op
def XlaDynamicSlice(input: Anything, start_indices: Index, size_indices: KnownShape) -> Tensor:
    """A block of a given size. Its start may be found at run time, and is moved until the block fits."""
    _require_per_axis(input, size_indices=size_indices)
    starts = _starts(input, "start_indices", start_indices, size_indices)
    if size_indices == input.shape:
        return input
    known = [array.item() for start in starts if (array := start.as_sizes()) is not None]
    if len(known) == input.ndim:
        return hlo.slice(input, dict(enumerate(map(Range, known, size_indices))))
    if input.is_open or not is_fixed(size_indices):
        return indexing.window_at(input, starts, size_indices)
    attrs = {"slice_sizes": mlir.integers(size_indices)}
    return hlo.emit("dynamic_slice", [input, *starts], size_indices, input.dtype, attrs)


@op
def XlaDynamicUpdateSlice(input: Anything, update: Anything, indices: Index) -> Tensor:
    """A copy with one block replaced. Its start may be found at run time, and is moved until the block fits."""
    require_rank(input.ndim, update=update)
    starts = _starts(input, "indices", indices, update.shape)
    if update.shape == input.shape or 0 in update.shape:
        return update if update.shape == input.shape else input
    if input.is_open or update.is_open:
        return indexing.updated_at(input, update, starts)

    def fold(array: Array, block: Array, *corner: Array) -> Array:
        result = array.copy()
        result[tuple(slice(start, start + size) for start, size in zip(corner, block.shape, strict=True))] = block
        return result

    return hlo.emit("dynamic_update_slice", [input, update, *starts], input.sizes, input.dtype, fold=fold)
