"""Pooling."""

from opkiln.dialects import hlo
from opkiln.dialects.attributes import Ints, Window
from opkiln.dialects.declare import Float32, op
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops import windows
from opkiln.dialects.ops.arithmetic import Real
from opkiln.dialects.ops.quantize import Codes8, Quantized, scalar_range
from opkiln.dialects.ops.windows import AnyPadding, DataFormat, Padding
from opkiln.errors import require


@op
def MaxPool(
    input: Real,
    ksize: Ints,
    strides: Ints,
    padding: AnyPadding,
    explicit_paddings: Ints = (),
    data_format: DataFormat = "NHWC",
) -> Tensor:
    """The largest value under each window. Padding is never the largest."""
    windows.require_rank(4, input=input)
    image = windows.layout(data_format)
    taps = windows.spatial_values("ksize", ksize, image)
    spatial = windows.window(input, taps, image, strides, padding, explicit_paddings=explicit_paddings)
    require(
        all(max(edge) < count for edge, count in zip(spatial.padding, taps, strict=True)),
        f"explicit_paddings {list(explicit_paddings)} must be smaller than the window, {list(taps)}",
    )
    edges = dict(zip(image.spatial, spatial.padding, strict=True))
    window = Window(strides, tuple(edges.get(axis, (0, 0)) for axis in range(4)), (1,) * 4, (1,) * 4)
    return hlo.reduce_window(input, "maximum", ksize, window)


@op
def QuantizedMaxPool(
    input: Codes8, min_input: Float32, max_input: Float32, ksize: Ints, strides: Ints, padding: Padding
) -> Quantized:
    """MaxPool on codes. The range passes through."""
    return Quantized(MaxPool(input, ksize, strides, padding), *scalar_range("input", min_input, max_input))
