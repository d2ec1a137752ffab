"""The value of a TensorList or a TensorArray while a graph is traced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from opkiln.dialects.stablehlo import checks, hlo, indexing, regions, size_rules, sizes
from opkiln.dialects.stablehlo.sizes import Range, Shape, Size
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import InvalidTypeError, UnsupportedError, require
from opkiln.signature import DType, format_shape

# None stands for a rank or a size that is not known.
PartialShape = tuple[Size | None, ...] | None
# Of a list whose elements are taken one by one.
_MOST_ELEMENTS = 1 << 16


@dataclass(frozen=True, eq=False)
class TensorList:
    """An element that was never set is zeros."""

    length: Size
    dtype: DType
    element_shape: PartialShape = None
    # All elements as one tensor. Or, while every index is known, those that are set, which may differ in shape.
    items: Tensor | Mapping[int, Tensor] = field(default_factory=dict)
    # Whether setting an element past its end makes it longer.
    grows: bool = False
    # In the draft of a loop's step, the indices at which it would have grown.
    overruns: tuple[Tensor, ...] | None = None
    # Whether a loop that is still running has given it the length that it will have at the end.
    is_reserved: bool = False

    def __post_init__(self) -> None:
        size_rules.require(self.length >= 0, f"a list's length must not be negative, got {self.length}")

    @classmethod
    def of(cls, rows: Tensor) -> "TensorList":
        require(rows.ndim, f"a list is made from a tensor of rank 1 or more, got {rows}")
        return cls(rows.shape[0], rows.dtype, rows.shape[1:], rows)

    def __str__(self) -> str:
        return f"a list of {self.length} {self.dtype} tensors"

    @property
    def is_blank(self) -> bool:
        return not isinstance(self.items, Tensor) and not self.items

    def expecting(self, shape: PartialShape) -> "TensorList":
        """The same list, with what `shape` adds to what is known of its elements."""
        own = self.element_shape
        if own is None or shape is None:
            return replace(self, element_shape=shape if own is None else own)
        rule = f"the list's elements have shape {format_shape(own)}, got {format_shape(shape)}"
        require(len(own) == len(shape), rule)
        options = ([size for size in pair if size is not None] for pair in zip(own, shape, strict=True))
        return replace(self, element_shape=tuple(size_rules.common(x, rule) if x else None for x in options))

    def _shape(self) -> Shape:
        if isinstance(self.items, Tensor):
            return self.items.shape[1:]
        if self.items:
            require(len({x.ndim for x in self.items.values()}) == 1, "the list's elements differ in rank")
            return regions.common_shape(list({x.shape: x for x in self.items.values()}.values()))
        known = tuple(size for size in self.element_shape or () if size is not None)
        require(known == self.element_shape, "nothing was put in the list, and the shape of its elements is not known")
        return known

    def stacked(self) -> Tensor:
        if isinstance(self.items, Tensor):
            return self.items
        shape, parts, end = self._shape(), [], 0
        for index, x in sorted(self.items.items()):
            parts += [hlo.full((index - end, *shape), 0, self.dtype), hlo.reshape(x, (1, *shape))]
            end = index + 1
        return hlo.concatenate([*parts, hlo.full((self.length - end, *shape), 0, self.dtype)], 0)

    def elements(self) -> list[Tensor]:
        if (length := sizes.fixed(self.length)) > _MOST_ELEMENTS:
            raise UnsupportedError(f"takes a list of up to {_MOST_ELEMENTS} elements, got {length}")
        return [self.get(hlo.constant(index)) for index in range(length)]

    def _check(self, indices: Tensor) -> None:
        require(indices.dtype.kind == "i", f"an index must be an integer, got {indices}")
        rule = "an index must be at least 0 and less than the list's length"
        checks.require_all(indexing.is_within(indices, self.length), rule, indices, indexing.extent(self.length))

    def get(self, indices: Tensor) -> Tensor:
        """One element for a scalar, and a stack of them for a vector."""
        self._check(indices)
        if isinstance(self.items, Tensor) or indices.array is None:
            return hlo.take(self.stacked(), indices, 0)
        if indices.ndim and indices.array.size:
            return indexing.stack([self.get(hlo.constant(index)) for index in indices.array], 0)
        found = None if indices.ndim else self.items.get(int(indices.array))
        return hlo.full(indices.shape + self._shape(), 0, self.dtype) if found is None else found

    def _taking(self, x: Tensor, shape: Shape) -> "TensorList":
        if x.dtype != self.dtype:
            raise InvalidTypeError(f"the list holds {self.dtype}, got {x}")
        return self.expecting(shape)

    def _long_enough(self, indices: Tensor) -> "TensorList":
        if not self.grows or self.is_reserved or 0 in indices.shape:
            return self
        if (last := hlo.reduce(indices, "maximum", tuple(range(indices.ndim))).as_sizes()) is None:
            if self.overruns is None or indices.ndim:
                raise UnsupportedError("a list that grows needs indices that are known at compile time")
            return replace(self, overruns=(*self.overruns, indices))
        return self.resized(sizes.larger(self.length, last.item() + 1))

    def set(self, index: Tensor, x: Tensor) -> "TensorList":
        require(not index.ndim, f"an index must be a scalar, got {index}")
        fitted, longer = self._taking(x, x.shape), self._long_enough(index)
        longer._check(index)
        if index.array is not None and not isinstance(longer.items, Tensor):
            return replace(longer, items={**longer.items, int(index.array): x})
        rows = (replace(longer, element_shape=fitted.element_shape) if self.is_blank else longer).stacked()
        require(x.ndim == rows.ndim - 1, f"the list's elements have shape {format_shape(rows.shape[1:])}, got {x}")
        return replace(longer, items=indexing.with_row(rows, index, regions.of_shape(x, rows.shape[1:])))

    def scatter(self, indices: Tensor, rows: Tensor) -> "TensorList":
        rule = f"needs an index for each row, got {indices} and {rows}"
        size_rules.require(indices.ndim == 1 and rows.ndim and sizes.equal(indices.shape[0], rows.shape[0]), rule)
        fitted = self._taking(rows, rows.shape[1:])
        if indexing.is_count(indices):
            length = sizes.larger(self.length, rows.shape[0]) if self.grows else self.length
            if length == rows.shape[0]:
                return replace(fitted, length=length, items=rows)
        fitted = fitted._long_enough(indices)
        fitted._check(indices)
        places = indexing.expand(hlo.clip(indices, 0, fitted.length - 1), 1)
        before = fitted.stacked()
        rows = regions.of_shape(rows, indices.shape + before.shape[1:])
        return replace(fitted, items=indexing.scatter_rows(before, places, rows, None))

    def split(self, x: Tensor, lengths: Sequence[Size]) -> "TensorList":
        rule = f"the lengths {list(lengths)} must add up to the first axis of {x}"
        size_rules.require(x.ndim and sizes.equal(sum(lengths), x.shape[0]), rule)
        size_rules.require(sizes.every(length >= 0 for length in lengths), rule)
        result, start = self, sum(lengths[:0])
        for index, length in enumerate(lengths):
            result, start = result.set(hlo.constant(index), hlo.slice(x, {0: Range(start, length)})), start + length
        return result

    def joined(self) -> tuple[Tensor, Tensor]:
        """The elements one after the other along their first axis, and the length of each."""
        if isinstance(self.items, Tensor) or self.is_blank:
            rows = self.stacked()
            require(rows.ndim > 1, "cannot concatenate scalars")
            lengths = indexing.broadcast_to(indexing.extent(rows.shape[1], indexing.INT64), rows.shape[:1])
            return hlo.reshape(rows, (rows.shape[0] * rows.shape[1], *rows.shape[2:])), lengths
        parts = self.elements()
        require(all(x.ndim == parts[0].ndim > 0 for x in parts), "the elements must have one rank, of 1 or more")
        return hlo.concatenate(parts, 0), hlo.of_sizes([x.shape[0] for x in parts], indexing.INT64)

    def resized(self, length: Size) -> "TensorList":
        blank = replace(self, length=length, items={})
        if not isinstance(self.items, Tensor):
            return replace(blank, items={i: x for i, x in self.items.items() if not sizes.proves(i >= length)})
        edges = ((0, length - self.length), *((0, 0),) * (self.items.ndim - 1))
        return replace(blank, items=hlo.pad(self.items, edges))


Value = Tensor | TensorList
