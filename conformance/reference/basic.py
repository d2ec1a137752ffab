"""Arithmetic and data movement."""

from typing import Any

import numpy as np

from opkiln.conformance.reference.values import Array, raw_op, tensor, tensors, widen


@raw_op
def Identity(input: Any) -> Array:
    return tensor(input).copy()


@raw_op
def Pad(input: Any, paddings: Any) -> Array:
    x = tensor(input)
    return np.pad(x, paddings) if x.ndim else x.copy()


@raw_op
def MirrorPad(input: Any, paddings: Any, mode: str) -> Array:
    x, skip = tensor(input), int(mode == "REFLECT")
    for axis, (before, after) in enumerate(paddings):
        rows = np.moveaxis(x, axis, 0)
        head, tail = rows[skip : skip + before][::-1], rows[::-1][skip : skip + after]
        x = np.moveaxis(np.concatenate([head, rows, tail]), 0, axis)
    return x


@raw_op
def AddV2(x: Any, y: Any) -> Array:
    return np.asarray(np.add(*tensors(x, y)))


Add = AddV2


@raw_op
def BiasAdd(value: Any, bias: Any, data_format: str = "NHWC") -> Array:
    x, offsets = tensors(value, bias)
    axis = 1 if data_format == "NCHW" else -1
    return np.moveaxis(np.moveaxis(x, axis, -1) + offsets, -1, axis)


@raw_op
def Relu(features: Any) -> Array:
    x = tensor(features)
    return np.where(x < 0, np.zeros_like(x), x)


@raw_op
def Mean(input: Any, axis: Any, keep_dims: bool = False) -> Array:
    x, axes = tensor(input), tuple(int(i) for i in np.ravel(axis))
    count = int(np.prod([x.shape[i] for i in axes]))
    total = (x.astype(np.uint64) if x.dtype.kind == "u" else widen(x)).sum(axes, keepdims=keep_dims)
    if x.dtype.kind in "iu":
        return np.asarray(np.sign(total) * (abs(total) // max(count, 1))).astype(x.dtype)
    return np.asarray(total / count).astype(x.dtype)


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
