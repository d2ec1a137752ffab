"""Resizing and mirroring, and the convolutions that have them built in."""

from typing import Annotated, Literal

import numpy as np

from opkiln.dialects import hlo
from opkiln.dialects.attributes import Ints
from opkiln.dialects.declare import Anything, Float, KnownInts, KnownPairs, Operand, op
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops import windows
from opkiln.dialects.ops.arrays import require_paddings
from opkiln.dialects.ops.convolutions import Conv2D
from opkiln.dialects.ops.windows import Padding
from opkiln.errors import require
from opkiln.signature import Array, dtypes

RESIZE, MIRROR_PAD = "opkiln.resize_bilinear", "opkiln.mirror_pad"
MirrorMode = Literal["REFLECT", "SYMMETRIC"]
Resizable = Annotated[Tensor, Operand(dtypes("float32 float64 float16"))]


def bilinear_samples(old: int, new: int, align_corners: bool) -> tuple[Array, Array, Array]:
    """For each new pixel: the two old ones that it lies between, and the share of the second."""
    ends = int(align_corners and new > 1)
    # TensorFlow places samples in float32, whatever the image's dtype.
    at = np.arange(new, dtype=np.float32) * (np.float32(old - ends) / np.float32(new - ends))
    low, high = (np.minimum(rounded(at), old - 1).astype(np.int32) for rounded in (np.floor, np.ceil))
    return low, high, at - np.floor(at)


def mirrored_indices(size: int, edge: tuple[int, int], symmetric: bool) -> Array:
    return np.pad(np.arange(size), edge, "symmetric" if symmetric else "reflect")


def _resize_bilinear(images: Tensor, size: Ints, align_corners: bool) -> Tensor:
    def meaning(x: Tensor) -> Tensor:
        y = hlo.convert(x, windows.sum_dtype(x.dtype))
        for axis in (2, 1):
            low, high, share = bilinear_samples(x.size(axis), size[axis - 1], align_corners)
            first, second = hlo.take(y, low, axis), hlo.take(y, high, axis)
            y = first + (second - first) * hlo.along(hlo.constant(share, y.dtype), axis, 4)
        return hlo.convert(y, x.dtype)

    return hlo.composite(RESIZE, images, {"size": size, "align_corners": align_corners}, meaning)


@op
def MirrorPad(input: Anything, paddings: KnownPairs, mode: MirrorMode) -> Tensor:
    """Pad with mirror images. SYMMETRIC repeats the edge element, and REFLECT does not."""
    require_paddings(input, paddings)
    symmetric = mode == "SYMMETRIC"
    axes = [axis for axis, edge in enumerate(paddings) if any(edge)]
    for axis in axes:
        most = input.size(axis) - (not symmetric)
        require(
            max(paddings[axis]) <= most,
            f"{mode} padding of axis {axis}, of size {input.shape[axis]}, can be at most {max(most, 0)}, "
            f"got {list(paddings[axis])}",
        )

    def meaning(x: Tensor) -> Tensor:
        for axis in axes:
            x = hlo.take(x, mirrored_indices(x.size(axis), paddings[axis], symmetric), axis)
        return x

    return hlo.composite(MIRROR_PAD, input, {"paddings": paddings, "symmetric": symmetric}, meaning) if axes else input


@op
def FusedPadConv2D(
    input: Float, paddings: KnownPairs, filter: Float, mode: MirrorMode, strides: Ints, padding: Padding
) -> Tensor:
    """MirrorPad, then Conv2D on NHWC images."""
    windows.require_rank(4, input=input, filter=filter)
    require_paddings(input, paddings)
    windows.explicit_pairs("paddings", sum(paddings, ()), windows.layout("NHWC"))
    require(
        input.size(3) == filter.size(2),
        f"the input has {input.shape[3]} channels, but the filter takes {filter.shape[2]}",
    )
    return Conv2D(MirrorPad(input, paddings, mode), filter, strides, padding)


@op
def FusedResizeAndPadConv2D(
    input: Resizable,
    size: KnownInts,
    paddings: KnownPairs,
    filter: Resizable,
    mode: MirrorMode,
    strides: Ints,
    padding: Padding,
    resize_align_corners: bool = False,
) -> Tensor:
    """A bilinear resize to `size`, MirrorPad, then Conv2D on NHWC images."""
    windows.require_rank(4, input=input, filter=filter)
    require(
        len(size) == 2 and min(size) >= 1,
        f"size must be a height and a width of at least 1, got {list(size)}",
    )
    require(input.size(1) and input.size(2), f"cannot resize an image without pixels, got {input}")
    hlo.check_size((input.shape[0], *size, input.shape[3]), input.dtype)
    resized = _resize_bilinear(input, size, resize_align_corners)
    return FusedPadConv2D(resized, paddings, filter, mode, strides, padding)
