"""Products of many matrices at once."""

from typing import Annotated

from opkiln.dialects.stablehlo import hlo, indexing
from opkiln.dialects.stablehlo.attributes import DotDimensions
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import Size, equal, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Number, Numbers, Operand, op
from opkiln.dialects.tensorflow.ops.arithmetic import conjugate
from opkiln.dialects.tensorflow.ops.reductions import reduce
from opkiln.dialects.tensorflow.ops.rules import Wide, require_least_rank
from opkiln.signature import NUMBERS, DType, sum_dtype

Factor = Annotated[Tensor, Operand(tuple(dtype for dtype in NUMBERS if dtype != "int8"))]
# An axis has a letter, or a negative number if it is one of those that broadcast.
Labels = list[str | int]


def _contract(x: Tensor, x_labels: Labels, y: Tensor, y_labels: Labels, out: Labels, dtype: DType) -> Tensor:
    """Sum the products over the labels that `out` lacks, all of which both operands have."""
    x_sizes, y_sizes = dict(zip(x_labels, x.shape, strict=True)), dict(zip(y_labels, y.shape, strict=True))
    # An operand that is only repeated along an axis does without it, so weights are never copied.
    for label in [label for label in x_labels if isinstance(label, int) and label in y_sizes]:
        if (x_sizes[label] == 1) != (y_sizes[label] == 1):
            del (x_sizes if x_sizes[label] == 1 else y_sizes)[label]
    x, y = hlo.reshape(x, tuple(x_sizes.values())), hlo.reshape(y, tuple(y_sizes.values()))
    shared = [label for label in x_sizes if label in y_sizes]
    batch, summed = [label for label in shared if label in out], [label for label in shared if label not in out]
    axes = [tuple(map(list(sizes).index, labels)) for labels in (batch, summed) for sizes in (x_sizes, y_sizes)]
    order = batch + [label for label in (*x_sizes, *y_sizes) if label not in shared]
    product = hlo.dot(x, y, DotDimensions(*axes), sum_dtype(dtype))
    return hlo.convert(hlo.transpose(product, [order.index(label) for label in out]), dtype)


def _batch_matmul(x: Tensor, y: Tensor, adj_x: bool, adj_y: bool, dtype: DType) -> Tensor:
    require_least_rank(2, x=x, y=y)
    rank = len(hlo.broadcast_shape(x.shape[:-2], y.shape[:-2]))
    columns, rows = x.shape[-2 if adj_x else -1], y.shape[-1 if adj_y else -2]
    require(
        equal(columns, rows), f"x {x} and y {y} must agree on the size that is summed over, got {columns} and {rows}"
    )
    x_labels: Labels = [*range(2 - x.ndim, 0), *("ki" if adj_x else "ik")]
    y_labels: Labels = [*range(2 - y.ndim, 0), *("jk" if adj_y else "kj")]
    x, y = conjugate(x) if adj_x else x, conjugate(y) if adj_y else y
    return _contract(x, x_labels, y, y_labels, [*range(-rank, 0), *"ij"], dtype)


@op
def BatchMatMul(
    x: Wide, y: Wide, adj_x: bool = False, adj_y: bool = False, grad_x: bool = False, grad_y: bool = False
) -> Tensor:
    """MatMul on the last two axes. The others must be equal."""
    require(same(x.shape[:-2], y.shape[:-2]), f"x and y must agree on all but their last two axes, got {x} and {y}")
    return _batch_matmul(x, y, adj_x, adj_y, x.dtype)


@op
def BatchMatMulV2(
    x: Factor, y: Factor, adj_x: bool = False, adj_y: bool = False, grad_x: bool = False, grad_y: bool = False
) -> Tensor:
    """MatMul on the last two axes. The others broadcast."""
    return _batch_matmul(x, y, adj_x, adj_y, x.dtype)


@op
def BatchMatMulV3(
    x: Number,
    y: Annotated[Tensor, Operand(NUMBERS)],
    Tout: DType,
    adj_x: bool = False,
    adj_y: bool = False,
    grad_x: bool = False,
    grad_y: bool = False,
) -> Tensor:
    """BatchMatMulV2, which can also sum products of bytes in int32."""
    are_bytes = x.dtype.itemsize == y.dtype.itemsize == 1 and Tout == "int32"
    require(
        are_bytes or x.dtype == y.dtype == Tout,
        f"x, y and Tout must have one dtype, or be bytes and int32, got {x.dtype}, {y.dtype} and {Tout}",
    )
    return _batch_matmul(x, y, adj_x, adj_y, Tout)


def _labels(subscripts: str, name: str, rank: int) -> Labels:
    before, dots, after = subscripts.partition("...")
    require("." not in before + after, f"{subscripts!r} may hold only letters and one ellipsis")
    spare = rank - len(before + after)
    require(spare == 0 or (dots and spare > 0), f"{subscripts!r} does not fit {name}, of rank {rank}")
    return [*before, *range(-spare, 0), *after]


def _simplified(x: Tensor, labels: Labels, wanted: Labels) -> tuple[Tensor, Labels]:
    """With the diagonal for each repeated label, and summed over those that are not wanted."""
    for label in [label for label in dict.fromkeys(labels) if labels.count(label) > 1]:
        axes = tuple(axis for axis, other in enumerate(labels) if other == label)
        x = hlo.gather(x, axes, indexing.stack([indexing.count(x.shape[axes[0]])] * len(axes), 1))
        labels = [label, *(other for other in labels if other != label)]
    summed = tuple(axis for axis, label in enumerate(labels) if label not in wanted)
    return reduce(x, "add", summed), [label for label in labels if label in wanted]


@op
def Einsum(inputs: Numbers, equation: str) -> Tensor:
    """Products, sums and transposes of one or two tensors, as in `bij,bjk->bik`."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    require(arrow and "->" not in right, f"equation must have one '->', got {equation!r}")
    require(len(inputs) <= 2, f"takes one or two inputs, got {len(inputs)}")
    require(left.count(",") + 1 == len(inputs), f"equation {equation!r} does not have {len(inputs)} inputs")
    labels = [_labels(text, f"input {x}", x.ndim) for text, x in zip(left.split(","), inputs, strict=True)]
    axes = [list(zip(names, x.shape, strict=True)) for names, x in zip(labels, inputs, strict=True)]
    rank = len(hlo.broadcast_shape(*(tuple(n for label, n in pairs if isinstance(label, int)) for pairs in axes)))
    sizes: dict[str | int, Size] = {}
    for label, size in (pair for pairs in axes for pair in pairs if isinstance(pair[0], str)):
        require(equal(sizes.setdefault(label, size), size), f"label {label!r} has sizes {sizes[label]} and {size}")
    out = _labels(right, "the output", len(right.replace("...", "")) + rank)
    require(len(set(out)) == len(out), f"the output of {equation!r} must not repeat a label")
    require(all(label in sizes for label in right.replace("...", "")), f"the output of {equation!r} has a new label")
    if len(inputs) == 1:
        x, kept = _simplified(inputs[0], labels[0], out)
        return hlo.transpose(x, [kept.index(label) for label in out])
    first, second = (_simplified(inputs[i], labels[i], out + labels[1 - i]) for i in range(2))
    return _contract(*first, *second, out, inputs[0].dtype)
