"""The data that people have, for convolutions and products. Noise alone hides most of a fast algorithm's errors."""

from collections.abc import Callable

import numpy as np

from opkiln.conformance.cases.draw import Arguments, Draw
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import Array

# The ops that are sums of products, each with the operand whose windows are read and the one that weighs them.
PRODUCTS = {
    **dict.fromkeys(("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative"), ("input", "filter")),
    **dict.fromkeys(("FusedPadConv2D", "FusedResizeAndPadConv2D"), ("input", "filter")),
    **dict.fromkeys(
        ("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter"),
        ("input", "out_backprop"),
    ),
    **dict.fromkeys(
        ("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"),
        ("out_backprop", "filter"),
    ),
    **dict.fromkeys(("XlaConv", "XlaConvV2", "XlaDot", "XlaDotV2"), ("lhs", "rhs")),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), ("x", "y")),
    "MatMul": ("a", "b"),
    "Einsum": ("inputs[0]", "inputs[1]"),
}

Shape = tuple[int, ...]
# Each takes the last axis for the channels, and the others for places.
Texture = Callable[[Draw, Shape], Array]


def _noise(draw: Draw, shape: Shape) -> Array:
    return draw.rng.standard_normal(shape)


def _boxes(draw: Draw, shape: Shape, count: int = 3) -> Array:
    inside = np.zeros(shape, bool)
    for _ in range(count):
        starts = [draw.between(0, size - 1) for size in shape[:-1]]
        inside[tuple(slice(at, at + 1 + size // 3) for at, size in zip(starts, shape, strict=False))] = True
    return inside


def _scattered(draw: Draw, shape: Shape, count: float) -> Array:
    """About `count` elements for each place."""
    return np.asarray(draw.rng.random(shape) < count / shape[-1])


def _mask(draw: Draw, shape: Shape) -> Array:
    return ~_boxes(draw, shape)


def _counts(draw: Draw, shape: Shape) -> Array:
    return draw.rng.poisson(2, shape)


def _one_hot(draw: Draw, shape: Shape) -> Array:
    return np.asarray(draw.rng.integers(shape[-1], size=(*shape[:-1], 1)) == np.arange(shape[-1]))


def _peaked(draw: Draw, shape: Shape) -> Array:
    """As a confident softmax is."""
    return np.asarray(_one_hot(draw, shape) + 1e-8 * draw.rng.random(shape))


def _impulses(draw: Draw, shape: Shape) -> Array:
    """Every window of 3 by 3 places holds one."""
    grid = np.zeros(shape, bool)
    grid[(slice(None, None, 3),) * (len(shape) - 1)] = True
    return np.asarray(grid * _one_hot(draw, shape) * (1 + draw.rng.random(shape)))


def _no_data(draw: Draw, shape: Shape) -> Array:
    sentinel = draw.one_of(-9999, 65535, 1e20)
    return np.where(_boxes(draw, shape, 2) | _scattered(draw, shape, 0.02), sentinel, draw.rng.random(shape))


def _lowest_float(draw: Draw, shape: Shape) -> Array:
    return np.where(_boxes(draw, shape, 1), np.finfo(np.float32).min, draw.rng.random(shape))


def _letterbox(draw: Draw, shape: Shape) -> Array:
    picture = np.zeros(shape, bool)
    picture[tuple(slice(size // 4, size - size // 4) for size in shape[:-1])] = True
    return np.asarray(picture * draw.rng.random(shape))


def _causal(draw: Draw, shape: Shape) -> Array:
    """Silent, and then loud."""
    places = np.arange(np.prod(shape[:-1])).reshape(*shape[:-1], 1)
    return np.asarray(_noise(draw, shape) * np.where(places < places.size * draw.rng.uniform(0.3, 0.7), 1e-6, 1))


def _wide_range(draw: Draw, shape: Shape) -> Array:
    return np.asarray(_noise(draw, shape) * 10 ** draw.rng.uniform(-4, 4, (*shape[:-1], 1)))


def _first_row(draw: Draw, shape: Shape) -> Array:
    """Only some taps ever meet it."""
    x = np.zeros(shape)
    row = (slice(None),) * (len(shape) > 2) + (0,)
    x[row] = _noise(draw, x[row].shape)
    return x


def _whole(draw: Draw, shape: Shape) -> Array:
    return draw.rng.integers(-40, 41, shape)


def _ones(draw: Draw, shape: Shape) -> Array:
    return np.ones(shape)


def _blur(draw: Draw, shape: Shape) -> Array:
    return 0.5 + draw.rng.random(shape)


def _sparse_blur(draw: Draw, shape: Shape) -> Array:
    return np.asarray(draw.rng.random(shape) * (draw.rng.random(shape) < 0.85))


def _few_in_a_row(draw: Draw, shape: Shape) -> Array:
    return np.asarray(_scattered(draw, shape, 6) * (1 + draw.rng.random(shape)))


# The data, and then the weights.
SCENES: dict[str, tuple[Texture, Texture]] = {
    "mask": (_mask, _ones),
    "counts": (_counts, _whole),
    "one-hot": (_one_hot, _noise),
    "peaked": (_peaked, _noise),
    "impulses": (_impulses, _noise),
    "few-hot": (_few_in_a_row, _sparse_blur),
    "no-data": (_no_data, _noise),
    "lowest-float": (_lowest_float, _blur),
    "letterbox": (_letterbox, _noise),
    "causal": (_causal, _noise),
    "wide-range": (_wide_range, _noise),
    "first-row": (_first_row, _noise),
}


def suits(op: str, arguments: Arguments) -> bool:
    """Whether the call multiplies two float32 tensors that have something in them."""
    operands = [np.asarray(OPS[op].flatten(arguments).get(name, ())) for name in PRODUCTS.get(op, ())]
    return bool(operands) and all(x.dtype == np.float32 and x.ndim and x.size for x in operands)


def textured(op: str, arguments: Arguments, scene: str, draw: Draw) -> Arguments:
    """The same call on other values."""
    operands = OPS[op].flatten(arguments)
    for name, texture in zip(PRODUCTS[op], SCENES[scene], strict=True):
        operands[name] = texture(draw, operands[name].shape).astype(np.float32)
    return arguments | OPS[op].unflatten(operands)
