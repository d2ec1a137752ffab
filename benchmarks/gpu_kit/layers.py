"""The layers that a kit times, each for TensorFlow's raw ops and for PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

ONES = [1, 1, 1, 1]
# Weights repeat after this prime, so that modules compress well and yet no tile's size hides a wrong index.
_PERIOD = 1021
INPUT_MAX, SUMMAND_MAX = 6.0, 8.0


@dataclass(frozen=True)
class Job:
    """`raw(ops, *inputs)` computes it, and so does the function that `torch(peer)` gives, with channels first."""

    inputs: tuple[np.ndarray, ...]
    raw: Callable[..., Any]
    torch: Callable[[Any], Callable[..., Any]]
    # Of the largest result. An integer result may be off by one instead.
    tolerance: float | None = None


def normal(shape: tuple[int, ...], dtype: str, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def weights(shape: tuple[int, ...], dtype: str, gain: float = 1, seed: int = 0) -> np.ndarray:
    """The same on the machine that compiles and on the one that checks: NumPy never changes `RandomState`."""
    values = np.random.RandomState(seed).uniform(-1, 1, _PERIOD)
    values = values - values.mean()
    scaled = values / abs(values).max() * (127 if dtype == "int8" else weight_range(shape, gain))
    return np.resize((np.rint(scaled) if dtype == "int8" else scaled).astype(dtype), shape)


def weight_range(shape: tuple[int, ...], gain: float = 1) -> float:
    """That of uniform weights which multiply a signal's size by `gain`."""
    return gain * math.sqrt(3 / math.prod(shape[:-1]))


def window(taps: int, stride: int = 1, dilation: int = 1) -> dict[str, Any]:
    edges = [0, 0, *[taps // 2 * dilation] * 4, 0, 0]
    steps = {"strides": [1, stride, stride, 1], "dilations": [1, dilation, dilation, 1]}
    return {"padding": "EXPLICIT", "explicit_paddings": edges, **steps}


def conv(
    shape: tuple[int, ...], taps: int, outputs: int, dtype: str, stride: int = 1, dilation: int = 1, groups: int = 1
) -> Job:
    w = weights((taps, taps, shape[3] // groups, outputs), dtype)

    def in_torch(peer: Any) -> Callable[..., Any]:
        kernel, conv2d = peer.filter(w), peer.torch.conv2d
        return lambda x: conv2d(x, kernel, None, stride, taps // 2 * dilation, dilation, groups)

    steps = window(taps, stride, dilation)
    return Job((normal(shape, dtype),), lambda ops, x: ops.Conv2D(input=x, filter=w, **steps), in_torch)


def transposed(shape: tuple[int, ...], outputs: int, dtype: str) -> Job:
    w, sizes = weights((4, 4, outputs, shape[3]), dtype), [shape[0], 2 * shape[1], 2 * shape[2], outputs]

    def raw(ops: Any, x: Any) -> Any:
        return ops.Conv2DBackpropInput(input_sizes=sizes, filter=w, out_backprop=x, **window(3, 2))

    def in_torch(peer: Any) -> Callable[..., Any]:
        kernel = peer.filter(w)
        return lambda x: peer.torch.conv_transpose2d(x, kernel, None, 2, 1)

    return Job((normal(shape, dtype),), raw, in_torch)


def gradient(shape: tuple[int, ...], taps: int, outputs: int, dtype: str, stride: int = 1) -> Job:
    sizes = [taps, taps, shape[3], outputs]
    dy = normal((shape[0], -(-shape[1] // stride), -(-shape[2] // stride), outputs), dtype, seed=1)

    def raw(ops: Any, x: Any, dy: Any) -> Any:
        return ops.Conv2DBackpropFilter(input=x, filter_sizes=sizes, out_backprop=dy, **window(taps, stride))

    def in_torch(peer: Any) -> Callable[..., Any]:
        kernel, backward = peer.filter(np.zeros(sizes)), peer.torch.ops.aten.convolution_backward.default
        steps = [stride] * 2, [taps // 2] * 2, [1, 1], False, [0, 0], 1, [False, True, False]
        return lambda x, dy: backward(dy, x, kernel, None, *steps)[1].permute(2, 0, 3, 1)

    return Job((normal(shape, dtype), dy), raw, in_torch)


def resize(shape: tuple[int, ...], size: int, outputs: int, dtype: str, align_corners: bool) -> Job:
    w, edges = weights((3, 3, shape[3], outputs), dtype), [[0, 0], [1, 1], [1, 1], [0, 0]]
    steps = {"mode": "REFLECT", "strides": ONES, "padding": "VALID", "resize_align_corners": align_corners}

    def raw(ops: Any, x: Any) -> Any:
        return ops.FusedResizeAndPadConv2D(input=x, size=[size, size], paddings=edges, filter=w, **steps)

    def in_torch(peer: Any) -> Callable[..., Any]:
        kernel, functional = peer.filter(w), peer.torch.nn.functional

        def run(x: Any) -> Any:
            if align_corners:
                large = functional.interpolate(x, (size, size), mode="bilinear", align_corners=True)
            else:
                # PyTorch lacks TensorFlow's old sampling, which is this with one more row and column.
                wider = functional.pad(x, [0, 1, 0, 1], "replicate")
                large = functional.interpolate(wider, (size + 1,) * 2, mode="bilinear", align_corners=True)
                large = large[..., :size, :size]
            return functional.conv2d(functional.pad(large, [1] * 4, "reflect"), kernel)

        return run

    return Job((normal(shape, dtype),), raw, in_torch)


def int8_sum(shape: tuple[int, ...], taps: int, outputs: int, dtype: str) -> Job:
    """PyTorch has no int8 convolution for CUDA, so it does this in float16."""
    w, bias, rng = (
        weights((taps, taps, shape[3], outputs), dtype),
        normal((outputs,), "float32"),
        np.random.default_rng(0),
    )
    inputs = rng.integers(0, 256, shape, np.uint8), rng.integers(-127, 128, (*shape[:3], outputs), np.int8)
    filter_max, output_max = weight_range(w.shape), 40.0
    ranges = {"min_input": 0.0, "max_input": INPUT_MAX, "min_filter": -filter_max, "max_filter": filter_max}
    ranges |= {"min_freezed_output": 0.0, "max_freezed_output": output_max}
    ranges |= {"min_summand": -SUMMAND_MAX, "max_summand": SUMMAND_MAX}
    steps = {"strides": ONES, "padding": "VALID", "padding_list": window(taps)["explicit_paddings"]}

    def raw(ops: Any, x: Any, summand: Any) -> Any:
        op = ops.QuantizedConv2DWithBiasSignedSumAndReluAndRequantize
        return op(input=x, filter=w, bias=bias, summand=summand, out_type="quint8", **ranges, **steps)[0]

    def in_torch(peer: Any) -> Callable[..., Any]:
        scale = 255 / output_max
        kernel, offset = peer.filter(w * (INPUT_MAX / 255 * filter_max / 127 * scale)), peer.tensor(bias * scale)
        conv2d, alpha = peer.torch.conv2d, SUMMAND_MAX / 127 * scale
        return lambda x, summand: conv2d(x, kernel, offset, 1, taps // 2).add_(summand, alpha=alpha).clamp_(0, 127)

    return Job(inputs, raw, in_torch)


def split(shape: tuple[int, ...], dtype: str) -> Job:
    """Into quarters, from an image of odd size."""

    def in_torch(peer: Any) -> Callable[..., Any]:
        torch = peer.torch

        def run(x: Any) -> Any:
            halves = torch.nn.functional.pad(x, [0, 1, 0, 1]).chunk(2, 2)
            return [y.contiguous(memory_format=torch.channels_last) for half in halves for y in half.chunk(2, 3)]

        return run

    steps = {"N": 4, "num_splits": [1, 2, 2, 1], "paddings": [0, 1, 1, 0]}
    return Job((normal(shape, dtype),), lambda ops, x: ops.XlaSplitND(input=x, **steps), in_torch, tolerance=0)


_FLOATS, _INT8 = ("float32", "float16"), ("int8",)
# For each layer: what makes it, the shape of its input, its other arguments, and its dtypes.
LAYERS: dict[str, tuple[Callable[..., Job], tuple[int, ...], tuple[int, ...], tuple[str, ...]]] = {
    "conv3x3_56": (conv, (8, 56, 56, 64), (3, 64), _FLOATS),
    "conv3x3_14": (conv, (8, 14, 14, 256), (3, 256), _FLOATS),
    "conv3x3_one": (conv, (1, 28, 28, 128), (3, 128), _FLOATS),
    "conv1x1": (conv, (8, 14, 14, 256), (1, 1024), _FLOATS),
    "conv7x7_stem": (partial(conv, stride=2), (8, 224, 224, 3), (7, 64), _FLOATS),
    "conv_dilated": (partial(conv, dilation=2), (2, 64, 64, 128), (3, 128), _FLOATS),
    "conv_transposed": (transposed, (4, 32, 32, 128), (64,), _FLOATS),
    "conv_depthwise": (partial(conv, groups=144), (8, 56, 56, 144), (3, 144), _FLOATS),
    "conv_tiny": (conv, (1, 8, 8, 8), (3, 8), _FLOATS),
    "grad3x3_56": (gradient, (8, 56, 56, 64), (3, 64), _FLOATS),
    "grad3x3_s2": (partial(gradient, stride=2), (8, 56, 56, 128), (3, 128), _FLOATS),
    "grad1x1": (gradient, (8, 14, 14, 1024), (1, 256), _FLOATS),
    "resize2x": (partial(resize, align_corners=False), (1, 128, 128, 128), (256, 64), _FLOATS),
    "resize_corners": (partial(resize, align_corners=True), (2, 33, 33, 64), (129, 32), _FLOATS),
    "int8_sum_1x1": (int8_sum, (8, 56, 56, 64), (1, 256), _INT8),
    "int8_sum_3x3": (int8_sum, (8, 28, 28, 128), (3, 128), _INT8),
    "split_image": (split, (4, 511, 511, 8), (), _FLOATS),
}


def layer(name: str, dtype: str, is_small: bool) -> Job:
    """A small one has one image of a few pixels, and all its channels."""
    make, shape, arguments, _ = LAYERS[name]
    if is_small:
        side = 4 + shape[1] % 2
        if name.startswith("resize"):
            arguments = (arguments[0] * side // shape[1], *arguments[1:])
        shape = (1, side, side, shape[3])
    return make(shape, *arguments, dtype)
