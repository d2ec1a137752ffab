"""Resizing and mirroring, and the convolutions that have them built in."""

from typing import Annotated, Literal

from opkiln.dialects.stablehlo import hlo, resizing
from opkiln.dialects.stablehlo.attributes import Ints
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Edges, Range, Shape, allows, every
from opkiln.dialects.stablehlo.tensor import Tensor, check_size
from opkiln.dialects.tensorflow.declare import Anything, Float, KnownEdges, KnownPairs, KnownShape, Number, Operand, op
from opkiln.dialects.tensorflow.ops import windows
from opkiln.dialects.tensorflow.ops.arrays import require_paddings
from opkiln.dialects.tensorflow.ops.convolutions import Conv2D
from opkiln.dialects.tensorflow.ops.windows import Padding
from opkiln.errors import UnsupportedError
from opkiln.signature import dtypes, sum_dtype

# Beyond this, float32 cannot tell neighbouring pixels apart.
_MOST_PIXELS = 2**24
MirrorMode = Literal["REFLECT", "SYMMETRIC"]
Resizable = Annotated[Tensor, Operand(dtypes("float32 float64 float16"))]


def require_resizable(images: Tensor, size: Shape) -> None:
    require(
        len(size) == 2 and every(n >= 1 for n in size),
        f"size must be a height and a width of at least 1, got {list(size)}",
    )
    require(every(n >= 1 for n in images.shape[1:3]), f"cannot resize an image without pixels, got {images}")
    fits = every(n <= _MOST_PIXELS for n in (*size, *images.shape[1:3]))
    rule = f"cannot resize {images} to {list(size)}: the limit for a side is {_MOST_PIXELS}"
    if not allows(fits):
        raise UnsupportedError(rule)
    require(fits, rule)
    check_size((images.shape[0], *size, images.shape[3]), images.dtype)


def resize_bilinear(images: Tensor, size: Shape, align_corners: bool, half_pixel_centers: bool = False) -> Tensor:
    wide = hlo.convert(images, sum_dtype(images.dtype))
    return hlo.convert(resizing.bilinear(wide, size, align_corners, half_pixel_centers), images.dtype)


def require_mirrorable(x: Tensor, paddings: Edges, mode: str) -> list[int]:
    """Gives the axes that are padded."""
    axes = [axis for axis, edge in enumerate(paddings) if edge != (0, 0)]
    for axis in axes:
        most = x.shape[axis] - (mode == "REFLECT")
        require(
            every(n <= most for n in paddings[axis]),
            f"{mode} padding of axis {axis}, of size {x.shape[axis]}, can be at most {most}, "
            f"got {list(paddings[axis])}",
        )
    return axes


@op
def MirrorPad(input: Anything, paddings: KnownEdges, mode: MirrorMode) -> Tensor:
    """Pad with mirror images. SYMMETRIC repeats the edge element, and REFLECT does not."""
    require_paddings(input, paddings)
    require_mirrorable(input, paddings, mode)
    return resizing.mirror_pad(input, paddings, mode == "SYMMETRIC")


@op
def MirrorPadGrad(input: Number, paddings: KnownPairs, mode: MirrorMode) -> Tensor:
    """The gradient of MirrorPad: the borders are folded back and added."""
    require_paddings(input, paddings)
    shape = tuple(size - sum(edge) for size, edge in zip(input.shape, paddings, strict=True))
    require(every(size >= 0 for size in shape), f"paddings {list(map(list, paddings))} do not fit in {input}")
    x, skipped = input, int(mode == "REFLECT")
    for axis in require_mirrorable(Tensor(shape, input.dtype), paddings, mode):
        (before, after), size = paddings[axis], shape[axis]
        inner = hlo.slice(x, {axis: Range(before, size)})
        for border, start in ((Range(0, before), skipped), (Range(before + size, after), size - skipped - after)):
            edges = tuple((start, size - start - border.size) if i == axis else (0, 0) for i in range(x.ndim))
            if border.size:
                inner += hlo.pad(hlo.reverse(hlo.slice(x, {axis: border}), (axis,)), edges)
        x = inner
    return x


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
    size: KnownShape,
    paddings: KnownPairs,
    filter: Resizable,
    mode: MirrorMode,
    strides: Ints,
    padding: Padding,
    resize_align_corners: bool = False,
) -> Tensor:
    """A bilinear resize to `size`, MirrorPad, then Conv2D on NHWC images."""
    windows.require_rank(4, input=input, filter=filter)
    require_resizable(input, size)
    resized = resize_bilinear(input, size, resize_align_corners)
    return FusedPadConv2D(resized, paddings, filter, mode, strides, padding)
