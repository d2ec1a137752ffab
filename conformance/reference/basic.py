"""The parts of a layer: mirrored padding, a matrix product and a bias."""

from typing import Any

import numpy as np

from opkiln.conformance.reference.values import Array, raw_op, tensor, tensors, widen


@raw_op
def MirrorPad(input: Any, paddings: Any, mode: str) -> Array:
    x, skip = tensor(input), int(mode == "REFLECT")
    for axis, (before, after) in enumerate(paddings):
        rows = np.moveaxis(x, axis, 0)
        head, tail = rows[skip : skip + before][::-1], rows[::-1][skip : skip + after]
        x = np.moveaxis(np.concatenate([head, rows, tail]), 0, axis)
    return x


@raw_op
def BiasAdd(value: Any, bias: Any, data_format: str = "NHWC") -> Array:
    x, offsets = tensors(value, bias)
    axis = 1 if data_format == "NCHW" else -1
    return np.moveaxis(np.moveaxis(x, axis, -1) + offsets, -1, axis)


@raw_op
def BiasAddV1(value: Any, bias: Any) -> Array:
    return BiasAdd(value=value, bias=bias)


@raw_op
def MatMul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    grad_a: bool = False,
    grad_b: bool = False,
) -> Array:
    a, b = tensors(a, b)
    return np.asarray(widen(a.T if transpose_a else a) @ widen(b.T if transpose_b else b)).astype(a.dtype)
