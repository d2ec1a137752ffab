"""ResNet-50 on one image, with synthetic weights."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from layers import ONES, Job, normal, weight_range, weights, window

DTYPES = ("float32", "float16", "int8")
# The width of each stage, and its number of blocks.
_STAGES, _SMALL_STAGES = {64: 3, 128: 4, 256: 6, 512: 3}, {8: 2, 16: 1}
# The range of every quantized activation.
_RANGE = 16.0
# Rounding adds up over 50 layers, and in int8 one value that is off by one moves all later ones.
_TOLERANCES = {"float32": 2e-5, "float16": 1e-2, "int8": 5e-2}
_POOL = {"ksize": [1, 3, 3, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}


@dataclass(frozen=True)
class _Conv:
    shape: tuple[int, int, int, int]
    dtype: str
    seed: int  # Equal weights would be stored once, and so stay in the cache.
    stride: int = 1
    gain: float = 2**0.5
    has_relu: bool = True

    @cached_property
    def filter(self) -> np.ndarray:
        return weights(self.shape, self.dtype, self.gain, self.seed)

    @cached_property
    def bias(self) -> np.ndarray:
        return weights(self.shape[3:], "float32" if self.dtype == "int8" else self.dtype, 0.1, 100 + self.seed)

    @property
    def real_filter(self) -> np.ndarray:
        return self.filter * (weight_range(self.shape, self.gain) / 127) if self.dtype == "int8" else self.filter


def _blocks(stages: dict[int, int], dtype: str) -> Iterator[tuple[_Conv | None, _Conv, _Conv, _Conv]]:
    channels = first = min(stages)
    seeds = itertools.count(1)
    for width, count in stages.items():
        for block in range(count):
            stride = 1 if block or width == first else 2
            yield (
                None
                if block
                else _Conv((1, 1, channels, 4 * width), dtype, next(seeds), stride, gain=1, has_relu=False),
                _Conv((1, 1, channels, width), dtype, next(seeds)),
                _Conv((3, 3, width, width), dtype, next(seeds), stride),
                _Conv((1, 1, width, 4 * width), dtype, next(seeds), gain=0.3),
            )
            channels = 4 * width


def resnet(dtype: str, is_small: bool) -> Job:
    stages, side = (_SMALL_STAGES, 16) if is_small else (_STAGES, 224)
    real = "float32" if dtype == "int8" else dtype
    stem, blocks = _Conv((7, 7, 3, min(stages)), dtype, seed=0, stride=2), list(_blocks(stages, dtype))
    dense = weights((4 * max(stages), 1000), real)

    def body(x: Any, conv: Callable[..., Any], pool: Callable[[Any], Any]) -> Any:
        x = pool(conv(stem, x))
        for shortcut, narrow, spatial, wide in blocks:
            x = conv(wide, conv(spatial, conv(narrow, x)), conv(shortcut, x) if shortcut else x)
        return x

    def raw(ops: Any, x: Any) -> Any:
        x = (_in_int8 if dtype == "int8" else _in_floats)(ops, body, x)
        return ops.MatMul(a=ops.Mean(input=x, axis=[1, 2]), b=dense)

    def in_torch(peer: Any) -> Callable[..., Any]:
        torch, head = peer.torch, peer.tensor(dense)
        layers = [stem, *(layer for block in blocks for layer in block if layer)]
        tensors = {id(layer): (peer.filter(layer.real_filter), peer.tensor(layer.bias)) for layer in layers}

        def conv(layer: _Conv, x: Any, summand: Any = None) -> Any:
            y = torch.conv2d(x, *tensors[id(layer)], layer.stride, layer.shape[0] // 2)
            y = y if summand is None else y.add_(summand)
            return y.relu_() if layer.has_relu else y

        return lambda x: body(x, conv, lambda x: torch.max_pool2d(x, 3, 2, ceil_mode=True)).mean((2, 3)) @ head

    return Job((normal((1, side, side, 3), real),), raw, in_torch, _TOLERANCES[dtype])


def _in_floats(ops: Any, body: Callable[..., Any], x: Any) -> Any:
    def conv(layer: _Conv, x: Any, summand: Any = None) -> Any:
        y = ops.Conv2D(input=x, filter=layer.filter, **window(layer.shape[0], layer.stride))
        y = ops.BiasAdd(value=y, bias=layer.bias)
        y = y if summand is None else ops.AddV2(x=y, y=summand)
        return ops.Relu(features=y) if layer.has_relu else y

    return body(x, conv, lambda x: ops.MaxPool(input=x, **_POOL))


def _in_int8(ops: Any, body: Callable[..., Any], x: Any) -> Any:
    """With the ops that Intel's Neural Compressor writes."""

    def low(x: Any) -> float:
        return -_RANGE if x.dtype == np.int8 else 0.0

    def conv(layer: _Conv, x: Any, summand: Any = None) -> Any:
        filter_max, edges = weight_range(layer.shape, layer.gain), window(layer.shape[0])["explicit_paddings"]
        given = {"input": x, "min_input": low(x), "max_input": _RANGE, "bias": layer.bias}
        given |= {"filter": layer.filter, "min_filter": -filter_max, "max_filter": filter_max}
        given |= {"strides": [1, layer.stride, layer.stride, 1], "padding": "VALID", "padding_list": edges}
        given |= {"dilations": ONES, "max_freezed_output": _RANGE}
        if not layer.has_relu:
            return ops.QuantizedConv2DWithBiasAndRequantize(**given, min_freezed_output=-_RANGE, out_type="qint8")[0]
        name = "" if summand is None else "SignedSum" if low(summand) else "Sum"
        if name:
            given |= {"summand": summand, "min_summand": low(summand), "max_summand": _RANGE}
        op = getattr(ops, f"QuantizedConv2DWithBias{name}AndReluAndRequantize")
        return op(**given, min_freezed_output=0.0, out_type="quint8")[0]

    x = ops.QuantizeV2(input=x, min_range=-_RANGE, max_range=_RANGE, T="qint8", mode="SCALED")[0]
    x = body(x, conv, lambda x: ops.QuantizedMaxPool(input=x, min_input=0.0, max_input=_RANGE, **_POOL)[0])
    return ops.Dequantize(input=x, min_range=0.0, max_range=_RANGE, mode="SCALED")
