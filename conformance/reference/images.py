"""Mirroring, and the convolutions that have it built in."""

from typing import Any

import numpy as np

from opkiln.conformance.reference.basic import MirrorPad
from opkiln.conformance.reference.convolutions import Conv2D
from opkiln.conformance.reference.resizes import bilinear
from opkiln.conformance.reference.values import Array, raw_op, tensor, tensors, widen


@raw_op
def MirrorPadGrad(input: Any, paddings: Any, mode: str) -> Array:
    dy = tensor(input)
    shape = [size - sum(edge) for size, edge in zip(dy.shape, paddings, strict=True)]
    total = np.zeros(int(np.prod(shape)), widen(dy).dtype)
    np.add.at(total, MirrorPad(input=np.arange(total.size).reshape(shape), paddings=paddings, mode=mode), widen(dy))
    return total.reshape(shape).astype(dy.dtype)


@raw_op
def FusedPadConv2D(input: Any, paddings: Any, filter: Any, mode: str, strides: Any, padding: str) -> Array:
    x, kernel = tensors(input, filter)
    return Conv2D(
        input=MirrorPad(input=x, paddings=paddings, mode=mode),
        filter=kernel,
        strides=strides,
        padding=padding,
    )


@raw_op
def FusedResizeAndPadConv2D(
    input: Any,
    size: Any,
    paddings: Any,
    filter: Any,
    mode: str,
    strides: Any,
    padding: str,
    resize_align_corners: bool = False,
) -> Array:
    x, kernel = tensors(input, filter)
    resized = bilinear(x, size, resize_align_corners)
    return FusedPadConv2D(input=resized, paddings=paddings, filter=kernel, mode=mode, strides=strides, padding=padding)
