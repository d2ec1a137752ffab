"""Moving blocks of pixels to the batch or to the channels, and back."""

import math
from collections.abc import Callable

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.composites import BATCH_TO_SPACE, SPACE_TO_BATCH, composite
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Edges, Range, Size, equal, every, product
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Anything, KnownEdges, KnownInts, op
from opkiln.dialects.tensorflow.ops import windows
from opkiln.dialects.tensorflow.ops.windows import DataFormat


def _to_batch(x: Tensor, block: Ints) -> Tensor:
    """`block` has a size for every axis."""
    batch, *sizes = (size // count for size, count in zip(x.shape, block, strict=True))
    split = hlo.reshape(x, (batch, *(n for pair in zip(sizes, block[1:], strict=True) for n in pair)))
    moved = hlo.transpose(split, (*range(2, split.ndim, 2), 0, *range(1, split.ndim, 2)))
    return hlo.reshape(moved, (math.prod(block) * batch, *sizes))


def _to_space(x: Tensor, block: Ints) -> Tensor:
    batch, sizes, rank = x.shape[0] // math.prod(block), x.shape[1:], x.ndim - 1
    split = hlo.reshape(x, (*block[1:], batch, *sizes))
    moved = hlo.transpose(split, (rank, *(axis for i in range(rank) for axis in (rank + 1 + i, i))))
    return hlo.reshape(moved, (batch, *(a * b for a, b in zip(sizes, block[1:], strict=True))))


def _moved(name: str, move: Callable[[Tensor, Ints], Tensor], x: Tensor, block: Ints) -> Tensor:
    """As a composite, since TensorFlow spells a dilated convolution as a plain one between the two moves."""
    return composite(name, [x], {"block": block}, lambda x: move(x, block)) if math.prod(block) > 1 else x


def _for_every_axis(x: Tensor, block_shape: Ints, name: str, edges: Edges) -> tuple[Ints, Edges]:
    count, listed = len(block_shape), [list(edge) for edge in edges]
    require(all(size >= 1 for size in block_shape), f"block_shape must be at least 1, got {list(block_shape)}")
    require(x.ndim > count, f"input must have a batch axis and {count} more, got rank {x.ndim}")
    require(len(edges) == count, f"{name} must have a pair for each of {count} axes, got {listed}")
    require(every(n >= 0 for edge in edges for n in edge), f"{name} must not be negative, got {listed}")
    rest = x.ndim - 1 - count
    return (1, *block_shape) + (1,) * rest, ((0, 0), *edges) + ((0, 0),) * rest


def _require_block(input: Tensor, block_size: int) -> None:
    windows.require_rank(4, input=input)
    require(block_size >= 2, f"block_size must be at least 2, got {block_size}")


@op
def SpaceToBatchND(input: Anything, block_shape: KnownInts, paddings: KnownEdges) -> Tensor:
    """Pad the axes after the batch with zeros, and make a batch of each place in a block."""
    block, edges = _for_every_axis(input, block_shape, "paddings", paddings)
    padded = hlo.pad(input, edges)
    for axis, count in enumerate(block_shape, 1):
        size = padded.shape[axis]
        require(
            equal(size % count, 0), f"axis {axis}, of size {size} when padded, does not divide into blocks of {count}"
        )
    return _moved(SPACE_TO_BATCH, _to_batch, padded, block)


@op
def BatchToSpaceND(input: Anything, block_shape: KnownInts, crops: KnownEdges) -> Tensor:
    """Undo SpaceToBatchND, and crop."""
    block, edges = _for_every_axis(input, block_shape, "crops", crops)
    batch, count = input.shape[0], math.prod(block)
    require(equal(batch % count, 0), f"the batch, {batch}, must be a multiple of the {count} places in a block")
    image = _moved(BATCH_TO_SPACE, _to_space, input, block)
    kept = {axis: Range.between(before, image.shape[axis] - after) for axis, (before, after) in enumerate(edges)}
    for axis, part in kept.items():
        require(part.size >= 0, f"cannot crop {list(edges[axis])} from axis {axis} of {image}")
    return hlo.slice(image, kept)


@op
def SpaceToBatch(input: Anything, paddings: KnownEdges, block_size: int) -> Tensor:
    """SpaceToBatchND with square blocks, on NHWC images."""
    _require_block(input, block_size)
    return SpaceToBatchND(input, (block_size, block_size), paddings)


@op
def BatchToSpace(input: Anything, crops: KnownEdges, block_size: int) -> Tensor:
    """BatchToSpaceND with square blocks, on NHWC images."""
    _require_block(input, block_size)
    return BatchToSpaceND(input, (block_size, block_size), crops)


def _rearranged(x: Tensor, source: str, target: str, sizes: dict[str, Size]) -> Tensor:
    """Each word is an axis after the batch, and its letters are the axes that it is made of."""
    before, after = source.replace(" ", ""), target.replace(" ", "")
    split = hlo.reshape(x, (x.shape[0], *(sizes[letter] for letter in before)))
    moved = hlo.transpose(split, (0, *(1 + before.index(letter) for letter in after)))
    return hlo.reshape(moved, (x.shape[0], *(product(sizes[letter] for letter in word) for word in target.split())))


# With y and x the place in a block: the axes of an image whose blocks lie in space, and in its channels.
_IN_SPACE, _IN_DEPTH = {"NHWC": "hy wx c", "NCHW": "c hy wx"}, {"NHWC": "h w yxc", "NCHW": "yxc h w"}


@op
def SpaceToDepth(input: Anything, block_size: int, data_format: DataFormat = "NHWC") -> Tensor:
    """Make each square block of pixels one pixel, with all of their channels."""
    _require_block(input, block_size)
    height, width, channels = (input.shape[data_format.index(letter)] for letter in "HWC")
    require(
        equal(height % block_size, 0) * equal(width % block_size, 0),
        f"the height and width, {height} and {width}, must be multiples of block_size, {block_size}",
    )
    sizes = {"h": height // block_size, "w": width // block_size, "c": channels, "y": block_size, "x": block_size}
    return _rearranged(input, _IN_SPACE[data_format], _IN_DEPTH[data_format], sizes)


@op
def DepthToSpace(input: Anything, block_size: int, data_format: DataFormat = "NHWC") -> Tensor:
    """Undo SpaceToDepth."""
    _require_block(input, block_size)
    height, width, channels = (input.shape[data_format.index(letter)] for letter in "HWC")
    area = block_size**2
    require(equal(channels % area, 0), f"the {channels} channels must be a multiple of block_size squared, {area}")
    sizes = {"h": height, "w": width, "c": channels // area, "y": block_size, "x": block_size}
    return _rearranged(input, _IN_DEPTH[data_format], _IN_SPACE[data_format], sizes)
