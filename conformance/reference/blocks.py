"""Moving blocks of pixels to the batch or to the channels, and back."""

from typing import Any

import numpy as np

from opkiln.conformance.reference.values import Array, raw_op, tensor


def _places(block: Any) -> list[tuple[slice, ...]]:
    """For each place in a block, in row-major order: the index of the pixels that have that place."""
    return [(slice(None), *map(slice, place, [None] * len(block), block)) for place in np.ndindex(*block)]


def _interleaved(x: Array, axis: int, block: Any) -> Array:
    parts = np.split(x, int(np.prod(block)), axis)
    steps = [1, *block] + [1] * (x.ndim - 1 - len(block))
    whole = np.zeros(np.multiply(parts[0].shape, steps), x.dtype)
    for place, part in zip(_places(block), parts, strict=True):
        whole[place] = part
    return whole


@raw_op
def SpaceToBatchND(input: Any, block_shape: Any, paddings: Any) -> Array:
    x = tensor(input)
    padded = np.pad(x, [(0, 0), *map(tuple, paddings)] + [(0, 0)] * (x.ndim - 1 - len(block_shape)))
    return np.concatenate([padded[place] for place in _places(block_shape)])


@raw_op
def BatchToSpaceND(input: Any, block_shape: Any, crops: Any) -> Array:
    whole = _interleaved(tensor(input), 0, block_shape)
    return whole[(slice(None), *(slice(a, n - b) for (a, b), n in zip(crops, whole.shape[1:], strict=False)))]


@raw_op
def SpaceToBatch(input: Any, paddings: Any, block_size: int) -> Array:
    return SpaceToBatchND(input=input, block_shape=[block_size] * 2, paddings=paddings)


@raw_op
def BatchToSpace(input: Any, crops: Any, block_size: int) -> Array:
    return BatchToSpaceND(input=input, block_shape=[block_size] * 2, crops=crops)


@raw_op
def SpaceToDepth(input: Any, block_size: int, data_format: str = "NHWC") -> Array:
    x = np.moveaxis(tensor(input), data_format.index("C"), 3)
    return np.moveaxis(np.concatenate([x[place] for place in _places([block_size] * 2)], 3), 3, data_format.index("C"))


@raw_op
def DepthToSpace(input: Any, block_size: int, data_format: str = "NHWC") -> Array:
    x = np.moveaxis(tensor(input), data_format.index("C"), 3)
    return np.moveaxis(_interleaved(x, 3, [block_size] * 2), 3, data_format.index("C"))
