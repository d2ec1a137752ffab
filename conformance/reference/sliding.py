"""Sliding a window over a channels-last array, one tap at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from opkiln.conformance.reference.values import Array

Pairs = Sequence[Sequence[int]]


def frame(x: Array, edges: Pairs, padding_value: Any = 0) -> Array:
    """Pad the spatial axes. A negative amount crops."""
    grown = np.pad(x, [(0, 0), *([max(n, 0) for n in edge] for edge in edges), (0, 0)], constant_values=padding_value)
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


def rows(x: Array) -> Array:
    """A row for each pixel."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def product(x: Array, weights: Array) -> Array:
    """Not `np.dot`, which takes a NaN times a lone weight of zero to be zero."""
    return np.reshape(rows(x) @ weights, (*x.shape[:-1], weights.shape[1]))


def correlate(x: Array, kernel: Array, strides: Sequence[int], dilations: Sequence[int], groups: int) -> Array:
    """With a kernel [taps..., input, output], and no padding."""
    total: Any = 0
    for tap, seen in taps(x, kernel.shape[:-2], strides, dilations):
        parts = zip(np.split(seen, groups, -1), np.split(kernel[tap], groups, -1), strict=True)
        total = total + np.concatenate([product(part, weights) for part, weights in parts], -1)
    return np.asarray(total)


class ImageWindow:
    """The attributes of one of TensorFlow's 2-D or 3-D ops, as they apply to a channels-last image."""

    def __init__(
        self, strides: Any, padding: str, dilations: Any = (), explicit: Any = (), data_format: str = "NHWC"
    ) -> None:
        self.order = [data_format.index(letter) for letter in "NDHWC" if letter in data_format]
        self.strides, self.padding = self.spatial(strides), padding
        self.dilations = self.spatial(dilations if len(dilations) else [1] * len(data_format))
        self.explicit = self.spatial(np.reshape(explicit, (-1, 2)) if padding == "EXPLICIT" else [(0, 0)] * 5)

    def spatial(self, values: Any) -> list[Any]:
        return [values[axis] for axis in self.order[1:-1]]

    def to_nhwc(self, x: Array) -> Array:
        return x.transpose(self.order)

    def from_nhwc(self, x: Array) -> Array:
        return x.transpose(np.argsort(self.order))

    def edges(self, x: Array, window: Sequence[int]) -> Pairs:
        edges = list(self.explicit)
        if self.padding == "SAME":
            for i, size in enumerate(self.spatial(x.shape)):
                last_start = (size - 1) // self.strides[i] * self.strides[i]
                overhang = max(last_start + (window[i] - 1) * self.dilations[i] - (size - 1), 0)
                edges[i] = (overhang // 2, (overhang + 1) // 2)
        return edges

    def framed(self, x: Array, window: Sequence[int], padding_value: Any = 0) -> Array:
        return frame(self.to_nhwc(x), self.edges(x, window), padding_value)

    def seen(self, x: Array, window: Sequence[int], padding_value: Any = 0) -> Array:
        """What each tap sees, with the taps in row-major order along a new first axis."""
        framed = self.framed(x, window, padding_value)
        return np.stack([part for _, part in taps(framed, window, self.strides, self.dilations)])

    def real(self, x: Array, window: Sequence[int]) -> Array:
        """Where `seen` is not padding."""
        return self.seen(np.ones(x.shape, bool), window, False)

    def returned(self, shape: Any, window: Sequence[int], per_tap: Iterable[Array]) -> Array:
        """The adjoint of `seen`: add each tap's values to the pixels that it sees, in an image of `shape`."""
        total: Any = 0
        blank = np.zeros(shape, np.int64)
        framed = self.framed(blank, window)
        for tap, values in zip(np.ndindex(*window), per_tap, strict=True):
            steps = zip(tap, self.dilations, self.strides, values.shape[1:-1], strict=True)
            total = total + framed.astype(values.dtype)
            total[(slice(None), *(slice(k * d, k * d + n * s, s) for k, d, s, n in steps))] += values
        return self.from_nhwc(frame(total, [(-before, -after) for before, after in self.edges(blank, window)]))

    def convolve(self, x: Array, kernel: Array) -> Array:
        framed = self.framed(x, kernel.shape[:-2])
        groups = framed.shape[-1] // kernel.shape[-2]
        return self.from_nhwc(correlate(framed, kernel, self.strides, self.dilations, groups))
