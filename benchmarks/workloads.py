"""The jobs that are timed, each for TensorFlow's raw ops (which opkiln shares) and for PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

import opkiln


@dataclass(frozen=True)
class Workload:
    """`raw(ops, *inputs)` takes the inputs as they are, and `torch(torch, *tensors)` takes them channels first."""

    inputs: tuple[np.ndarray, ...]
    raw: Callable[..., Any]
    torch: Callable[..., Any] | None = None
    is_channels_last: bool = True
    has_tensorflow: bool = True


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _weights(taps: tuple[int, ...], inputs: int, outputs: int) -> np.ndarray:
    return normal(*taps, inputs, outputs) / np.float32(math.sqrt(math.prod(taps) * inputs))


def _for_torch(weights: np.ndarray) -> Callable[[Any], Any]:
    """[output, input, taps...] over channels-last memory, made once."""
    return cache(lambda torch: torch.from_numpy(np.moveaxis(weights, -1, 0).copy()).movedim(-1, 1))


def conv(
    shape: tuple[int, ...], taps: int, outputs: int, stride: int = 1, dilation: int = 1, groups: int = 1
) -> Workload:
    rank, edge = len(shape) - 2, taps // 2 * dilation
    weights, letters = _weights((taps,) * rank, shape[-1] // groups, outputs), "DHW"[:rank]
    kernel = _for_torch(weights)

    def raw(ops: Any, x: Any) -> Any:
        if rank == 2:
            steps = {"strides": [1, stride, stride, 1], "dilations": [1, dilation, dilation, 1]}
            return ops.Conv2D(
                input=x, filter=weights, padding="EXPLICIT", explicit_paddings=[0, 0, *[edge] * 4, 0, 0], **steps
            )
        return _xla_conv(ops, x, weights, letters, edge, 1)

    def in_torch(torch: Any, x: Any) -> Any:
        return getattr(torch, f"conv{rank}d")(x, kernel(torch), None, stride, edge, dilation, groups)

    return Workload((normal(*shape),), raw, in_torch, has_tensorflow=rank == 2)


def _xla_conv(ops: Any, x: Any, weights: np.ndarray, letters: str, edge: int, spread: int) -> Any:
    rank, numbers = len(letters), opkiln.ConvDimensionNumbers(f"N{letters}C", f"{letters}IO", f"N{letters}C")
    steps = {"window_strides": [1] * rank, "lhs_dilation": [spread] * rank, "rhs_dilation": [1] * rank}
    return ops.XlaConv(
        lhs=x,
        rhs=weights,
        padding=[[edge, edge]] * rank,
        feature_group_count=1,
        dimension_numbers=numbers,
        precision_config=b"",
        **steps,
    )


def transposed(shape: tuple[int, ...], outputs: int) -> Workload:
    weights = _weights((4, 4), shape[-1], outputs)
    kernel = _for_torch(weights[::-1, ::-1].swapaxes(2, 3))
    return Workload(
        (normal(*shape),),
        lambda ops, x: _xla_conv(ops, x, weights, "HW", 2, 2),
        lambda torch, x: torch.conv_transpose2d(x, kernel(torch), None, 2, 1),
        has_tensorflow=False,
    )


def training(shape: tuple[int, ...], outputs: int, dtype: Any = np.float32) -> Workload:
    """A 3x3 convolution whose filter arrives with each call."""
    inputs = (normal(*shape).astype(dtype), _weights((3, 3), shape[-1], outputs).astype(dtype))
    return Workload(
        inputs,
        lambda ops, x, w: ops.Conv2D(input=x, filter=w, strides=[1, 1, 1, 1], padding="SAME"),
        lambda torch, x, w: torch.conv2d(x, w.permute(1, 3, 0, 2), None, 1, 1),
    )


def channels_first(shape: tuple[int, ...], outputs: int) -> Workload:
    weights = _weights((3, 3), shape[1], outputs)
    kernel = _for_torch(weights)
    return Workload(
        (normal(*shape),),
        lambda ops, x: ops.Conv2D(input=x, filter=weights, strides=[1, 1, 1, 1], padding="SAME", data_format="NCHW"),
        lambda torch, x: torch.conv2d(x, kernel(torch), None, 1, 1),
        is_channels_last=False,
    )


def matmul(rows: int, depth: int, columns: int, is_constant: bool, dtype: Any = np.float32) -> Workload:
    weights = _weights((), depth, columns)
    if is_constant:
        raw, in_torch = (lambda ops, a: ops.MatMul(a=a, b=weights)), (lambda torch, a: a @ torch.from_numpy(weights))
        return Workload((normal(rows, depth),), raw, in_torch, is_channels_last=False)
    inputs = (normal(rows, depth).astype(dtype), weights.astype(dtype))
    return Workload(inputs, lambda ops, a, b: ops.MatMul(a=a, b=b), lambda torch, a, b: a @ b, is_channels_last=False)


def gradient(shape: tuple[int, ...], taps: int, outputs: int, stride: int = 1) -> Workload:
    sizes, edge = [taps, taps, shape[3], outputs], taps // 2
    kernel, dy = _for_torch(normal(*sizes)), normal(shape[0], -(-shape[1] // stride), -(-shape[2] // stride), outputs)
    window = {"strides": [1, stride, stride, 1], "padding": "EXPLICIT", "explicit_paddings": [0, 0, *[edge] * 4, 0, 0]}

    def in_torch(torch: Any, x: Any, dy: Any) -> Any:
        steps, wanted = ([stride] * 2, [edge] * 2, [1, 1], False, [0, 0], 1), [False, True, False]
        return torch.ops.aten.convolution_backward(dy, x, kernel(torch), None, *steps, wanted)[1].permute(2, 0, 3, 1)

    return Workload(
        (normal(*shape), dy),
        lambda ops, x, dy: ops.Conv2DBackpropFilter(input=x, filter_sizes=sizes, out_backprop=dy, **window),
        in_torch,
    )


def input_gradient(shape: tuple[int, ...], outputs: int) -> Workload:
    """Of a 3x3 convolution with a stride of 2, on an image of even size."""
    inputs = (normal(shape[0], shape[1] // 2, shape[2] // 2, outputs), _weights((3, 3), shape[3], outputs))
    window = {"strides": [1, 2, 2, 1], "padding": "EXPLICIT", "explicit_paddings": [0, 0, *[1] * 4, 0, 0]}
    return Workload(
        inputs,
        lambda ops, dy, w: ops.Conv2DBackpropInput(input_sizes=shape, filter=w, out_backprop=dy, **window),
        lambda torch, dy, w: torch.conv_transpose2d(dy, w.permute(1, 3, 0, 2), None, 2, 1, 1),
    )


def resize(shape: tuple[int, ...], size: int, outputs: int) -> Workload:
    weights, edges = _weights((3, 3), shape[3], outputs), [[0, 0], [1, 1], [1, 1], [0, 0]]
    kernel, window = _for_torch(weights), {"mode": "REFLECT", "strides": [1, 1, 1, 1], "padding": "VALID"}

    def raw(ops: Any, x: Any) -> Any:
        return ops.FusedResizeAndPadConv2D(
            input=x, size=[size, size], paddings=edges, filter=weights, resize_align_corners=True, **window
        )

    def in_torch(torch: Any, x: Any) -> Any:
        large = torch.nn.functional.interpolate(x, (size, size), mode="bilinear", align_corners=True)
        return torch.conv2d(torch.nn.functional.pad(large, [1] * 4, "reflect"), kernel(torch))

    return Workload((normal(*shape),), raw, in_torch)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "3x3, 8x56x56x64 to 64": lambda: conv((8, 56, 56, 64), 3, 64),
    "3x3, 8x14x14x256 to 256": lambda: conv((8, 14, 14, 256), 3, 256),
    "3x3, 3x45x61x90 to 70": lambda: conv((3, 45, 61, 90), 3, 70),
    "3x3 dilated, 2x64x64x128 to 128": lambda: conv((2, 64, 64, 128), 3, 128, dilation=2),
    "3x3 stride 2, 4x56x56x96 to 192": lambda: conv((4, 56, 56, 96), 3, 192, stride=2),
    "3x3 in 4 groups, 2x64x64x192 to 192": lambda: conv((2, 64, 64, 192), 3, 192, groups=4),
    "3x3 NCHW, 8x64x56x56 to 64": lambda: channels_first((8, 64, 56, 56), 64),
    "3x3 run-time filter, 8x28x28x128 to 128": lambda: training((8, 28, 28, 128), 128),
    "3x3 float16, 8x28x28x128 to 128": lambda: training((8, 28, 28, 128), 128, np.float16),
    "3x3 depthwise, 8x56x56x144": lambda: conv((8, 56, 56, 144), 3, 144, groups=144),
    "3x3 tiny, 1x8x8x8 to 8": lambda: conv((1, 8, 8, 8), 3, 8),
    "5x5, 2x48x48x64 to 96": lambda: conv((2, 48, 48, 64), 5, 96),
    "7x7 stride 2, 8x224x224x3 to 64": lambda: conv((8, 224, 224, 3), 7, 64, stride=2),
    "1x1, 8x14x14x256 to 1024": lambda: conv((8, 14, 14, 256), 1, 1024),
    "1-D 9 taps, 4x2000x96 to 96": lambda: conv((4, 2000, 96), 9, 96),
    "3-D 3x3x3, 1x16x32x32x48 to 48": lambda: conv((1, 16, 32, 32, 48), 3, 48),
    "transposed 4x4, 4x32x32x128 to 64": lambda: transposed((4, 32, 32, 128), 64),
    "matmul, 512x768x1024": lambda: matmul(512, 768, 1024, is_constant=True),
    "matmul run-time, 512x768x1024": lambda: matmul(512, 768, 1024, is_constant=False),
    "matmul bfloat16, 512x768x1024": lambda: matmul(512, 768, 1024, is_constant=False, dtype=ml_dtypes.bfloat16),
    "matmul run-time, 4x2048x2048": lambda: matmul(4, 2048, 2048, is_constant=False),
    "gradient 3x3, 8x56x56x64 to 64": lambda: gradient((8, 56, 56, 64), 3, 64),
    "gradient 3x3 stride 2, 8x56x56x128 to 128": lambda: gradient((8, 56, 56, 128), 3, 128, 2),
    "gradient 1x1, 8x14x14x1024 to 256": lambda: gradient((8, 14, 14, 1024), 1, 256),
    "input gradient 3x3 stride 2, 8x56x56x128 to 128": lambda: input_gradient((8, 56, 56, 128), 128),
    "resize 128 to 255 and 3x3, 128 to 64": lambda: resize((1, 128, 128, 128), 255, 64),
    "resize 33 to 129 and 3x3, 64 to 32": lambda: resize((1, 33, 33, 64), 129, 32),
}
