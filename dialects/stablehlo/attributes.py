"""StableHLO's own attributes, which have no Python accessors, between dataclasses and their text."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from iree.compiler import ir

from opkiln.dialects.stablehlo import mlir
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Edges, Size, Symbolic

Ints = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]


class Layout(NamedTuple):
    """The roles of a convolution operand's axes. For the kernel, `batch` is the output feature axis."""

    batch: int
    feature: int
    spatial: Ints

    @property
    def channels_last(self) -> Ints:
        return (self.batch, *self.spatial, self.feature)

    def to_text(self, batch: str, feature: str) -> str:
        roles = {self.batch: batch, self.feature: feature} | {axis: str(i) for i, axis in enumerate(self.spatial)}
        return "[" + ", ".join(roles[axis] for axis in sorted(roles)) + "]"

    @classmethod
    def from_roles(cls, roles: Sequence[str], batch: str, feature: str, spatial: Sequence[str]) -> "Layout":
        return cls(roles.index(batch), roles.index(feature), tuple(map(roles.index, spatial)))


class ConvDimensions(NamedTuple):
    lhs: Layout
    rhs: Layout
    out: Layout

    def to_text(self) -> str:
        lhs, rhs, out = self.lhs.to_text("b", "f"), self.rhs.to_text("o", "i"), self.out.to_text("b", "f")
        return f"#stablehlo.conv<{lhs}x{rhs}->{out}>"

    @classmethod
    def from_text(cls, text: str) -> "ConvDimensions":
        groups = [group.split(", ") for group in re.findall(r"\[(.*?)\]", text)]
        spatial = [str(i) for i in range(len(groups[0]) - 2)]
        letters = zip(groups, "bob", "fif", strict=True)
        return cls(*(Layout.from_roles(roles, batch, feature, spatial) for roles, batch, feature in letters))

    @classmethod
    def channels_last(cls, spatial: int) -> "ConvDimensions":
        """NHWC and HWIO, for any number of spatial axes."""
        image = Layout(0, spatial + 1, tuple(range(1, spatial + 1)))
        return cls(image, Layout(spatial + 1, spatial, tuple(range(spatial))), image)


@dataclass(frozen=True)
class DotDimensions:
    lhs_batching_dimensions: Ints = ()
    rhs_batching_dimensions: Ints = ()
    lhs_contracting_dimensions: Ints = ()
    rhs_contracting_dimensions: Ints = ()

    def to_text(self) -> str:
        lists = {field.name: list(getattr(self, field.name)) for field in fields(self)}
        return "#stablehlo.dot<" + ", ".join(f"{name} = {axes}" for name, axes in lists.items() if axes) + ">"

    @classmethod
    def from_text(cls, text: str) -> "DotDimensions":
        return cls(**_entries(text))


@dataclass(frozen=True)
class ScatterDimensions:
    update_window_dims: Ints = ()
    inserted_window_dims: Ints = ()
    input_batching_dims: Ints = ()
    scatter_indices_batching_dims: Ints = ()
    scatter_dims_to_operand_dims: Ints = ()
    index_vector_dim: int = 0

    @classmethod
    def from_text(cls, text: str) -> "ScatterDimensions":
        return cls(**_entries(text))


@dataclass(frozen=True)
class GatherDimensions:
    offset_dims: Ints = ()
    collapsed_slice_dims: Ints = ()
    operand_batching_dims: Ints = ()
    start_indices_batching_dims: Ints = ()
    start_index_map: Ints = ()
    index_vector_dim: int = 0

    @classmethod
    def from_text(cls, text: str) -> "GatherDimensions":
        return cls(**_entries(text))


def _entries(text: str) -> dict[str, Any]:
    """The `name = [1, 2]` and `name = 3` of an attribute."""
    pairs = ((name, json.loads(value)) for name, value in re.findall(r"(\w+) = (\[.*?\]|\d+)", text))
    return {name: tuple(value) if isinstance(value, list) else value for name, value in pairs}


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool slides, with an entry per axis that it slides along."""

    strides: Ints
    padding: Edges
    lhs_dilation: Ints
    rhs_dilation: Ints

    @classmethod
    def dense(cls, rank: int) -> "Window":
        return cls((1,) * rank, ((0, 0),) * rank, (1,) * rank, (1,) * rank)

    def along(self, axes: Sequence[int]) -> "Window":
        return Window(*(tuple(getattr(self, field.name)[axis] for axis in axes) for field in fields(self)))

    def padded(self, axis: int, size: Size) -> Size:
        before, after = self.padding[axis]
        return _dilated(size, self.lhs_dilation[axis]) + before + after

    def span(self, axis: int, taps: Size) -> Size:
        return _dilated(taps, self.rhs_dilation[axis])

    def extent(self, axis: int, size: Size, taps: Size) -> Size:
        """How many places the window takes along an axis. An open number of them is for a rule to keep above 0."""
        room = self.padded(axis, size) - self.span(axis, taps)
        if not isinstance(room, Symbolic) and (room < 0 or room == taps == 0):
            return 0
        return room // self.strides[axis] + 1

    def to_attributes(self, lhs_dilation: str, rhs_dilation: str) -> dict[str, Any]:
        return {
            "window_strides": mlir.integers(self.strides),
            "padding": mlir.dense(np.array(self.padding, np.int64).reshape(-1, 2)),
            lhs_dilation: mlir.integers(self.lhs_dilation),
            rhs_dilation: mlir.integers(self.rhs_dilation),
        }

    @classmethod
    def from_op(cls, op: Operation, rank: int, lhs_dilation: str, rhs_dilation: str) -> "Window":
        def listed(name: str) -> Ints:
            return tuple(op.attributes[name]) if name in op.attributes else (1,) * rank

        edges = list(op.attributes["padding"]) if "padding" in op.attributes else [0] * 2 * rank
        padding = tuple(zip(edges[::2], edges[1::2], strict=True))
        return cls(listed("window_strides"), padding, listed(lhs_dilation), listed(rhs_dilation))


def _dilated(size: Size, factor: int) -> Size:
    return 0 if size == 0 else (size - 1) * factor + 1


def precision_attributes(precision: tuple[str, ...]) -> dict[str, Any]:
    return {"precision_config": ir.ArrayAttr.get([enum("precision", p) for p in precision])} if precision else {}


def precision_of(op: Operation) -> tuple[str, ...]:
    return tuple(map(enum_case, op.attributes["precision_config"])) if "precision_config" in op.attributes else ()


@dataclass(frozen=True)
class Convolution:
    """All the attributes of a `stablehlo.convolution`, but for `window_reversal`."""

    dimensions: ConvDimensions
    window: Window
    feature_groups: int = 1
    batch_groups: int = 1
    precision: tuple[str, ...] = ()

    def to_attributes(self) -> dict[str, Any]:
        attributes = self.window.to_attributes("lhs_dilation", "rhs_dilation") | {
            "dimension_numbers": ir.Attribute.parse(self.dimensions.to_text()),
            "feature_group_count": mlir.integer(self.feature_groups),
            "batch_group_count": mlir.integer(self.batch_groups),
        }
        return attributes | precision_attributes(self.precision)

    @classmethod
    def from_op(cls, op: Operation) -> "Convolution":
        attributes = op.attributes
        dimensions = ConvDimensions.from_text(str(attributes["dimension_numbers"]))
        return cls(
            dimensions,
            Window.from_op(op, len(dimensions.lhs.spatial), "lhs_dilation", "rhs_dilation"),
            attributes["feature_group_count"].value,
            attributes["batch_group_count"].value,
            precision_of(op),
        )


def enum(kind: str, case: str) -> Any:
    return ir.Attribute.parse(f"#stablehlo<{kind} {case}>")


def enum_case(attribute: Any) -> str:
    return str(attribute).removesuffix(">").split()[-1]


def gather_dimensions(axes: Ints, offsets: Sequence[int], vector_axis: int) -> Any:
    """The numbers of a gather that indexes `axes`, and puts the whole of the others at `offsets` of its result."""
    lists = {"offset_dims": list(offsets), "collapsed_slice_dims": sorted(axes), "start_index_map": list(axes)}
    text = "".join(f"{name} = {values}, " for name, values in lists.items() if values)
    return ir.Attribute.parse(f"#stablehlo.gather<{text}index_vector_dim = {vector_axis}>")


def row_scatter_dimensions(depth: int, updates_rank: int) -> Any:
    """The numbers of a scatter of whole slices, by a matrix of indices into the first `depth` axes."""
    window, indexed = list(range(1, updates_rank)), list(range(depth))
    return ir.Attribute.parse(
        f"#stablehlo.scatter<update_window_dims = {window}, inserted_window_dims = {indexed}, "
        f"scatter_dims_to_operand_dims = {indexed}, index_vector_dim = 1>"
    )


def gather_indexing(op: Operation) -> tuple[Ints, int]:
    """The operand axes that a gather's index vectors address, and the axis along which those vectors lie."""
    numbers = GatherDimensions.from_text(str(op.attributes["dimension_numbers"]))
    return numbers.start_index_map, numbers.index_vector_dim
