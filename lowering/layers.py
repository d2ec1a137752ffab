"""Layers as plain descriptions, which hold no IR. A target chooses a plan from one, and only then emits anything."""

from dataclasses import dataclass, field, replace
from typing import Any

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import Ints, Window
from opkiln.dialects.stablehlo.sizes import Edges, Shape, Size
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering.algorithms.geometry import Geometry
from opkiln.signature import Array, DType


@dataclass(frozen=True)
class Image:
    """A channels-last image and the window that slides over it, with the pads that must be written out first."""

    shape: Shape
    taps: Ints
    window: Window
    pads: tuple[tuple[Edges, int, Ints], ...] = ()  # The arguments of `hlo.pad`.

    @property
    def batch(self) -> Size:
        return self.shape[0]

    @property
    def channels(self) -> int:
        return int(self.shape[-1])

    @property
    def geometry(self) -> Geometry:
        return Geometry.of(self.shape[1:-1], self.shape[-1], self.taps, self.window)

    def padded(self, edges: Edges, value: int = 0, gaps: Ints = ()) -> "Image":
        """With one more pad, of the last axes. The window stays as it is."""
        rank = len(self.shape)
        edges, gaps = ((0, 0),) * (rank - len(edges)) + edges, (0,) * (rank - len(gaps)) + gaps
        shape = hlo.padded_shape(self.shape, edges, gaps)
        return replace(self, shape=shape, pads=(*self.pads, (edges, value, gaps)))

    def with_window(self, **changes: Any) -> "Image":
        return replace(self, window=replace(self.window, **changes))

    def emit(self, x: Tensor) -> Tensor:
        for pad in self.pads:
            x = hlo.pad(x, *pad)
        return x


@dataclass(frozen=True)
class ConvolutionLayer:
    """A canonical convolution. A product is one with a single tap, and a stack of products has a group for each."""

    image: Image
    outputs: int
    groups: int
    input_dtype: DType
    weight_dtype: DType
    dtype: DType
    exact: bool  # Whether it asks for the direct sum.
    weights: Array | None = field(compare=False)  # As [taps..., input, output], if they are constants.

    @classmethod
    def of(cls, x: Tensor, w: Tensor, window: Window, groups: int, dtype: DType, exact: bool) -> "ConvolutionLayer":
        image = Image((*x.shape[:-1], x.size(-1)), w.sizes[:-2], window)
        return cls(image, w.size(-1), groups, x.dtype, w.dtype, dtype, exact, w.array)

    @property
    def depth(self) -> int:
        """Input channels in a group."""
        return self.image.channels // self.groups
