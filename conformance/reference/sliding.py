"""Sliding a window over a channels-last array, one tap at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opkiln.conformance.reference.values import Array

Pairs = Sequence[Sequence[int]]


def frame(x: Array, edges: Pairs, filler: Any = 0) -> Array:
    """Pad the spatial axes. A negative amount crops."""
    grown = np.pad(x, [(0, 0), *([max(n, 0) for n in edge] for edge in edges), (0, 0)], constant_values=filler)
    kept = [
        slice(max(-low, 0), max(n + min(high, 0), 0)) for (low, high), n in zip(edges, grown.shape[1:-1], strict=True)
    ]
    return grown[(slice(None), *kept)]


def taps(
    x: Array, window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each tap: what it sees of `x` at every place that the window fits in."""
    starts = [
        np.arange(0, n - (k - 1) * d, s) for n, k, s, d in zip(x.shape[1:-1], window, strides, dilations, strict=True)
    ]
    for tap in np.ndindex(*window):
        seen = x
        for axis, (first, k, d) in enumerate(zip(starts, tap, dilations, strict=True), 1):
            seen = np.take(seen, first + k * d, axis)
        yield tap, seen


def correlate(x: Array, kernel: Array, strides: Sequence[int], dilations: Sequence[int], groups: int) -> Array:
    """With a kernel [taps..., input, output], and no padding."""
    total: Any = 0
    for tap, seen in taps(x, kernel.shape[:-2], strides, dilations):
        parts = zip(np.split(seen, groups, -1), np.split(kernel[tap], groups, -1), strict=True)
        total = total + np.concatenate([np.tensordot(part, weights, 1) for part, weights in parts], -1)
    return np.asarray(total)


class ImageWindow:
    """The attributes of one of TensorFlow's 2-D ops, as they apply to an NHWC image."""

    def __init__(
        self,
        strides: Any,
        padding: str,
        dilations: Any = (1, 1, 1, 1),
        explicit: Any = (),
        data_format: str = "NHWC",
    ) -> None:
        self.order = [data_format.index(letter) for letter in "NHWC"]
        self.strides, self.dilations, self.padding = self.spatial(strides), self.spatial(dilations), padding
        self.explicit = self.spatial(np.reshape(explicit, (4, 2))) if padding == "EXPLICIT" else [(0, 0)] * 2

    def spatial(self, values: Any) -> list[Any]:
        return [values[axis] for axis in self.order[1:3]]

    def to_nhwc(self, x: Array) -> Array:
        return x.transpose(self.order)

    def from_nhwc(self, x: Array) -> Array:
        return x.transpose(np.argsort(self.order))

    def framed(self, x: Array, window: Sequence[int], filler: Any = 0) -> Array:
        x, edges = self.to_nhwc(x), list(self.explicit)
        if self.padding == "SAME":
            for i, size in enumerate(x.shape[1:3]):
                last_start = (size - 1) // self.strides[i] * self.strides[i]
                overhang = max(last_start + (window[i] - 1) * self.dilations[i] - (size - 1), 0)
                edges[i] = (overhang // 2, (overhang + 1) // 2)
        return frame(x, edges, filler)

    def convolve(self, x: Array, kernel: Array) -> Array:
        framed = self.framed(x, kernel.shape[:2])
        groups = framed.shape[3] // kernel.shape[2]
        return self.from_nhwc(correlate(framed, kernel, self.strides, self.dilations, groups))
