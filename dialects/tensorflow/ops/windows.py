"""TensorFlow's rules for a window that slides over an image, shared by convolutions and pools."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeVar

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import ConvDimensions, Convolution, Ints, Layout, Window
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Shape, Size, every, larger, proves, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.signature import DType, format_shape, sum_dtype

Padding = Literal["SAME", "VALID"]
AnyPadding = Literal["SAME", "VALID", "EXPLICIT"]
DataFormat = Literal["NHWC", "NCHW"]
VolumeFormat = Literal["NDHWC", "NCDHW"]
UNDILATED, UNDILATED_3D = (1,) * 4, (1,) * 5
_T = TypeVar("_T")


def require_rank(rank: int, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        require(x.ndim == rank, f"{name} must have rank {rank}, got {x}")


def require_shape(name: str, x: Tensor, meaning: str, shape: Shape) -> None:
    require(same(x.shape, shape), f"{name} must have {meaning}, {format_shape(shape)}, got {format_shape(x.shape)}")


def placeholder(name: str, sizes: Shape, rank: int, dtype: DType) -> Tensor:
    """A tensor with no value, for a gradient op to check the forward op on."""
    require(
        len(sizes) == rank and every(size >= 0 for size in sizes),
        f"{name} must be {rank} sizes, none negative, got {format_shape(sizes)}",
    )
    return Tensor(sizes, dtype)


def layout(data_format: str) -> Layout:
    return Layout.from_roles(data_format, "N", "C", [letter for letter in data_format if letter not in "NC"])


def spatial_values(name: str, values: Ints, image: Layout) -> Ints:
    """The spatial entries of a list that has one for every axis."""
    rank = len(image.channels_last)
    require(len(values) == rank, f"{name} must have {rank} values, got {list(values)}")
    require(min(values) >= 1, f"{name} must be at least 1, got {list(values)}")
    require(
        values[image.batch] == values[image.feature] == 1,
        f"{name} must be 1 on the batch and channel axes, got {list(values)}",
    )
    return tuple(values[axis] for axis in image.spatial)


def explicit_pairs(name: str, values: Ints, image: Layout) -> tuple[tuple[int, int], ...]:
    count = 2 * len(image.channels_last)
    require(
        len(values) == count, f"{name} must have {count} values, a (before, after) pair per axis, got {list(values)}"
    )
    require(min(values) >= 0, f"{name} must not be negative, got {list(values)}")
    pairs = list(zip(values[::2], values[1::2], strict=True))
    require(
        pairs[image.batch] == pairs[image.feature] == (0, 0),
        f"{name} must be 0 on the batch and channel axes, got {list(values)}",
    )
    return tuple(pairs[axis] for axis in image.spatial)


def same_padding(size: Size, span: Size, stride: int) -> tuple[Size, Size]:
    """The far edge crops what no window reads, so that an open extent comes out in the form ceil(size / stride)."""
    total = (-(-size // stride) - 1) * stride + span - size
    if proves(total <= 0):
        return 0, 0
    before = larger(total, 0) // 2
    return before, total - before


def window(
    x: Tensor,
    taps: Ints,
    image: Layout,
    strides: Ints,
    padding: str,
    dilations: Ints | None = None,
    explicit_paddings: Ints = (),
) -> Window:
    """The checked window over the spatial axes of `x`."""
    require(min(taps) >= 1, f"the window must be at least 1 on every axis, got {' x '.join(map(str, taps))}")
    result = replace(
        Window.dense(len(taps)),
        strides=spatial_values("strides", strides, image),
        rhs_dilation=(1,) * len(taps) if dilations is None else spatial_values("dilations", dilations, image),
    )
    sizes = [x.shape[axis] for axis in image.spatial]
    spans = [result.span(i, count) for i, count in enumerate(taps)]
    if padding == "EXPLICIT":
        result = replace(result, padding=explicit_pairs("explicit_paddings", explicit_paddings, image))
    else:
        require(not explicit_paddings, f"explicit_paddings needs padding='EXPLICIT', got {padding!r}")
    if padding == "SAME":
        return replace(result, padding=tuple(map(same_padding, sizes, spans, result.strides)))
    for i, (name, size, span) in enumerate(zip(("depth", "height", "width")[-len(taps) :], sizes, spans, strict=True)):
        padded = result.padded(i, size)
        # TensorFlow gives an empty result for a window that is at most one stride too large. No open size is empty.
        excess = result.strides[i] if isinstance(padded, int) else 0
        require(span <= padded + excess, f"the window spans {span}, but the padded {name} is {padded}")
    return result


def extents(x: Tensor, taps: Ints, image: Layout, window: Window) -> Shape:
    """How many places the window takes along each spatial axis."""
    return tuple(window.extent(i, x.shape[axis], taps[i]) for i, axis in enumerate(image.spatial))


def arranged(image: Layout, batch: _T, spatial: Sequence[_T], feature: _T) -> tuple[_T, ...]:
    """A value for each role, in the order of the axes."""
    values = dict(zip(image.channels_last, (batch, *spatial, feature), strict=True))
    return tuple(values[axis] for axis in range(len(values)))


def convolution(
    x: Tensor,
    filter_shape: Ints,
    data_format: str,
    strides: Ints,
    padding: str,
    dilations: Ints,
    explicit: Ints,
) -> Convolution:
    """The checked attributes of a convolution of `x` with a filter [taps..., input, output]."""
    image = layout(data_format)
    channels, taps, (depth, outputs) = x.size(image.feature), filter_shape[:-2], filter_shape[-2:]
    require(
        min(depth, channels) >= 1 and channels % depth == 0,
        f"the input's {channels} channels must be a positive multiple of the filter's {depth} input channels",
    )
    groups = channels // depth
    require(outputs % groups == 0, f"the filter's {outputs} output channels must divide into {groups} groups")
    dimensions = ConvDimensions(image, ConvDimensions.channels_last(len(taps)).rhs, image)
    return Convolution(dimensions, window(x, taps, image, strides, padding, dilations, explicit), groups)


def convolve(lhs: Tensor, rhs: Tensor, conv: Convolution) -> Tensor:
    """A convolution whose result has the dtype of its operands."""
    return hlo.convert(hlo.convolution(lhs, rhs, conv, sum_dtype(lhs.dtype)), lhs.dtype)


def repeated(x: Tensor, counts: Ints) -> Tensor:
    """Each element that many times in a row, along each axis."""
    split: list[Size] = []
    axes = []
    for size, count in zip(x.shape, counts, strict=True):
        axes.append(len(split))
        split += [size, count] if count > 1 else [size]
    shape = tuple(size * count for size, count in zip(x.shape, counts, strict=True))
    return hlo.reshape(hlo.broadcast(x, tuple(split), tuple(axes)), shape)
