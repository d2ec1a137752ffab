"""Diagonals and bands of the matrices that lie along the last two axes."""

from typing import Literal, NamedTuple

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Shape, Size, choose, every, larger, product, same, smaller
from opkiln.dialects.stablehlo.tensor import Tensor, check_size
from opkiln.dialects.tensorflow.declare import Anything, KnownSize, op
from opkiln.dialects.tensorflow.ops.rules import Axes, Real, Wide, listed, require_alike, require_least_rank, widened
from opkiln.dialects.tensorflow.ops.windows import require_rank
from opkiln.signature import format_shape

# Where the diagonals above the main one, and those below it, lie in rows that are longer than they are.
Align = Literal["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"]


class _Band(NamedTuple):
    """The diagonals from `low` to `high` of a matrix. Packed, they are rows, from the highest."""

    rows: Size
    columns: Size
    low: int
    high: int
    align: str

    @classmethod
    def of(cls, rows: Size, columns: Size, k: tuple[int, int], align: str) -> "_Band":
        fits = every((diagonal > -rows) * (diagonal < columns) for diagonal in k if diagonal)
        require(fits, f"k {list(k)} is out of range for {rows} rows and {columns} columns")
        return cls(rows, columns, *k, align)

    @property
    def longest(self) -> Size:
        return smaller(self.rows + min(self.high, 0), self.columns - max(self.low, 0))

    @property
    def packed(self) -> Shape:
        return (self.longest,) if self.low == self.high else (self.high - self.low + 1, self.longest)

    def _start(self, diagonal: Tensor) -> tuple[Tensor, Tensor]:
        """Where a diagonal starts in its packed row, and its length."""
        length = hlo.minimum(hlo.minimum(diagonal, 0) + self.rows, self.columns - hlo.maximum(diagonal, 0))
        above, below = ((self.longest - length) * int(side == "RIGHT") for side in self.align.split("_"))
        return hlo.select(hlo.compare(diagonal, "GE", 0), above, below), length

    def unpack(self, diagonals: Tensor, others: Tensor) -> Tensor:
        batch = diagonals.shape[: -len(self.packed)]
        check_size((*batch, self.rows, self.columns), diagonals.dtype)
        row, column = indexing.expand(indexing.count(self.rows), 1), indexing.count(self.columns)
        diagonal = column - row
        place = indexing.stack([self.high - diagonal, hlo.minimum(row, column) + self._start(diagonal)[0]], 2)
        source = hlo.reshape(diagonals, (*batch, self.high - self.low + 1, self.longest))
        picked = hlo.gather(source, (len(batch), len(batch) + 1), place, len(batch))
        return hlo.select(indexing.is_within(diagonal - self.low, self.high - self.low + 1), picked, others)

    def pack(self, x: Tensor, padding_value: Tensor) -> Tensor:
        diagonal = indexing.expand(self.high - indexing.count(self.high - self.low + 1), 1)
        start, length = self._start(diagonal)
        step = indexing.count(self.longest) - start
        place = indexing.stack([step - hlo.minimum(diagonal, 0), step + hlo.maximum(diagonal, 0)], 2)
        exists = hlo.binary("and", hlo.compare(step, "GE", 0), hlo.compare(step, "LT", length))
        picked = hlo.select(exists, hlo.gather(x, (x.ndim - 2, x.ndim - 1), place, x.ndim - 2), padding_value)
        return hlo.reshape(picked, (*x.shape[:-2], *self.packed))


def _bounds(k: tuple[int, ...] | int) -> tuple[int, int]:
    k = listed(k)
    require(len(k) in (1, 2) and k[0] <= k[-1], f"k must be one diagonal, or the lowest and the highest, got {list(k)}")
    return k[0], k[-1]


@op
def MatrixDiagV3(
    diagonal: Anything,
    k: Axes,
    num_rows: KnownSize,
    num_cols: KnownSize,
    padding_value: Anything,
    align: Align = "RIGHT_LEFT",
) -> Tensor:
    """Matrices with these diagonals, and `padding_value` elsewhere. A size of -1 is as small as can be."""
    low, high = _bounds(k)
    require_least_rank(1 + (low < high), diagonal=diagonal)
    require_rank(0, padding_value=padding_value)
    least = (diagonal.shape[-1] - min(high, 0), diagonal.shape[-1] + max(low, 0))
    if num_rows == num_cols == -1:
        num_rows = num_cols = larger(*least)
    band = _Band(least[0] if num_rows == -1 else num_rows, least[1] if num_cols == -1 else num_cols, low, high, align)
    require(
        same(diagonal.shape[-len(band.packed) :], band.packed),
        f"diagonals {low} to {high} of {band.rows} rows and {band.columns} columns "
        f"have shape {format_shape(band.packed)}, got {diagonal}",
    )
    return band.unpack(diagonal, padding_value)


@op
def MatrixDiagPartV3(input: Anything, k: Axes, padding_value: Anything, align: Align = "RIGHT_LEFT") -> Tensor:
    """Some diagonals of each matrix. The shorter ones are filled up with `padding_value`."""
    require_least_rank(2, input=input)
    require_rank(0, padding_value=padding_value)
    return _Band.of(input.shape[-2], input.shape[-1], _bounds(k), align).pack(input, padding_value)


@op
def MatrixSetDiagV3(input: Anything, diagonal: Anything, k: Axes, align: Align = "RIGHT_LEFT") -> Tensor:
    """A copy, with some diagonals of each matrix replaced."""
    require_least_rank(2, input=input)
    band = _Band.of(input.shape[-2], input.shape[-1], _bounds(k), align)
    shape = (*input.shape[:-2], *band.packed)
    require(same(diagonal.shape, shape), f"diagonal must have shape {format_shape(shape)}, got {diagonal}")
    return band.unpack(diagonal, input)


@op
def MatrixDiagV2(
    diagonal: Anything, k: Axes, num_rows: KnownSize, num_cols: KnownSize, padding_value: Anything
) -> Tensor:
    """MatrixDiagV3, aligned LEFT_LEFT."""
    return MatrixDiagV3(diagonal, k, num_rows, num_cols, padding_value, "LEFT_LEFT")


@op
def MatrixDiagPartV2(input: Anything, k: Axes, padding_value: Anything) -> Tensor:
    """MatrixDiagPartV3, aligned LEFT_LEFT."""
    return MatrixDiagPartV3(input, k, padding_value, "LEFT_LEFT")


@op
def MatrixSetDiagV2(input: Anything, diagonal: Anything, k: Axes) -> Tensor:
    """MatrixSetDiagV3, aligned LEFT_LEFT."""
    return MatrixSetDiagV3(input, diagonal, k, "LEFT_LEFT")


@op
def MatrixDiag(diagonal: Anything) -> Tensor:
    """Square matrices with these main diagonals, and zeros elsewhere."""
    return MatrixDiagV3(diagonal, 0, -1, -1, hlo.constant(0, diagonal.dtype))


@op
def MatrixDiagPart(input: Anything) -> Tensor:
    """The main diagonal of each matrix."""
    return MatrixDiagPartV3(input, 0, hlo.constant(0, input.dtype))


@op
def MatrixSetDiag(input: Anything, diagonal: Anything) -> Tensor:
    """A copy, with the main diagonal of each matrix replaced."""
    return MatrixSetDiagV3(input, diagonal, 0)


@op
def Diag(diagonal: Wide) -> Tensor:
    """A tensor of twice the rank, which is zero unless both halves of an index are equal."""
    require_least_rank(1, diagonal=diagonal)
    return hlo.reshape(MatrixDiag(hlo.reshape(diagonal, (product(diagonal.shape),))), diagonal.shape * 2)


@op
def DiagPart(input: Wide) -> Tensor:
    """Undo Diag."""
    half = input.shape[: input.ndim // 2]
    require(half and same(input.shape, half * 2), f"the shape must be the same sizes twice over, got {input}")
    return hlo.reshape(MatrixDiagPart(hlo.reshape(input, (product(half),) * 2)), half)


@op
def MatrixBandPart(input: Anything, num_lower: KnownSize, num_upper: KnownSize) -> Tensor:
    """Zeros beyond so many diagonals below and above the main one. A negative number keeps them all."""
    require_least_rank(2, input=input)
    rows, columns = input.shape[-2:]
    require(
        (num_lower <= rows) * (num_upper <= columns),
        f"num_lower and num_upper can be at most {rows} and {columns}, got {num_lower} and {num_upper}",
    )
    below, above = choose(num_lower < 0, rows, num_lower), choose(num_upper < 0, columns, num_upper)
    diagonal = indexing.count(columns) - indexing.expand(indexing.count(rows), 1)
    return indexing.zero_unless(indexing.is_within(diagonal + below, below + above + 1), input)


@op
def Cross(a: Real, b: Real) -> Tensor:
    """The cross products of vectors that lie along the last axis."""
    require_alike(a=a, b=b)
    require(same(a.shape[-1:], (3,)), f"the last size must be 3, got {a}")
    last = a.ndim - 1

    def cross(a: Tensor, b: Tensor) -> Tensor:
        u, v = ([indexing.pick(x, last, i) for i in range(3)] for x in (a, b))
        return indexing.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], last)

    return widened(cross)(a, b)
