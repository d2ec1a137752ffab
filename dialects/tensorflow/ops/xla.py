"""XLA's convolution and product."""

from collections.abc import Callable
from typing import Annotated

import numpy as np

from opkiln.dialects.stablehlo import hlo
from opkiln.dialects.stablehlo.attributes import ConvDimensions, Convolution, DotDimensions, Window
from opkiln.dialects.stablehlo.size_rules import require
from opkiln.dialects.stablehlo.sizes import equal, same
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import KnownEdges, KnownInt, KnownInts, Number, Operand, op
from opkiln.dialects.tensorflow.ops.rules import require_dtype
from opkiln.dialects.tensorflow.xla_protos import read_conv_dimensions, read_dot_dimensions, read_precision
from opkiln.signature import INTEGERS, NUMBERS, DType, sum_dtype

OtherNumber = Annotated[Tensor, Operand(NUMBERS)]
ConvAxes = Annotated[ConvDimensions, read_conv_dimensions]
DotAxes = Annotated[DotDimensions, read_dot_dimensions]
Precision = Annotated[tuple[str, ...], read_precision]


def checked_convolution(
    lhs: Tensor,
    rhs: Tensor,
    dimension_numbers: ConvDimensions,
    window: Window,
    feature_groups: int,
    batch_groups: int = 1,
    precision: tuple[str, ...] = (),
) -> Convolution:
    """XLA's rules for a convolution."""
    rank = lhs.ndim
    require(rank == rhs.ndim >= 2, f"lhs and rhs must have the same rank, of at least 2, got {lhs} and {rhs}")
    for name, roles in zip(("input", "kernel", "output"), dimension_numbers, strict=True):
        require(
            sorted(roles.channels_last) == list(range(rank)),
            f"dimension_numbers must give each of the {name}'s {rank} axes one role, "
            f"got axes {roles.batch} and {roles.feature} and spatial axes {list(roles.spatial)}",
        )
    steps = {"window_strides": window.strides, "lhs_dilation": window.lhs_dilation, "rhs_dilation": window.rhs_dilation}
    for name, values in {**steps, "padding": window.padding}.items():
        require(
            len(values) == rank - 2,
            f"{name} must have an entry for each of {rank - 2} spatial axes, got {len(values)}",
        )
    for name, counts in steps.items():
        require(all(count >= 1 for count in counts), f"{name} must be at least 1, got {list(counts)}")

    image, kernel, _ = dimension_numbers
    groups, features = feature_groups, lhs.size(image.feature)
    depth, outputs = rhs.size(kernel.feature), rhs.size(kernel.batch)
    require(groups >= 1, f"feature_group_count must be at least 1, got {groups}")
    require(
        features == depth * groups,
        f"lhs has {features} features, but rhs takes {depth} in each of {groups} groups, which is {depth * groups}",
    )
    require(outputs % groups == 0, f"the {outputs} output features must divide into {groups} groups")
    taps = [rhs.size(axis) for axis in kernel.spatial]
    require(0 not in taps, f"the window must not be empty, got sizes {taps}")
    require(batch_groups >= 1, f"batch_group_count must be at least 1, got {batch_groups}")
    if batch_groups > 1:
        batch = lhs.shape[image.batch]
        require(groups == 1, f"there cannot be both feature and batch groups, got {groups} and {batch_groups}")
        require(
            outputs % batch_groups == 0 and equal(batch % batch_groups, 0),
            f"the batch, {batch}, and the {outputs} output features must divide into {batch_groups} batch groups",
        )
    return Convolution(dimension_numbers, window, groups, batch_groups, precision)


def _summed(product: Callable[[Tensor, Tensor, DType], Tensor], lhs: Tensor, rhs: Tensor, result: DType) -> Tensor:
    """`product`, summed in a dtype that leaves only the result to be rounded."""
    require_dtype("preferred_element_type", result, NUMBERS)
    inexact = [sum_dtype(dtype) for dtype in (lhs.dtype, rhs.dtype, result) if dtype not in INTEGERS]
    wide = np.result_type(*inexact) if inexact else result

    def operand(x: Tensor) -> Tensor:
        """Narrow operands stay narrow, where hardware widens them as it multiplies."""
        widens = sum_dtype(x.dtype) == wide if inexact else x.dtype.itemsize < wide.itemsize
        return x if widens else hlo.convert(x, wide)

    y = product(operand(lhs), operand(rhs), wide)
    return hlo.convert(hlo.unary("real", y) if wide.kind == "c" != result.kind else y, result)


@op
def XlaConvV2(
    lhs: Number,
    rhs: OtherNumber,
    window_strides: KnownInts,
    padding: KnownEdges,
    lhs_dilation: KnownInts,
    rhs_dilation: KnownInts,
    feature_group_count: KnownInt,
    dimension_numbers: ConvAxes,
    precision_config: Precision,
    preferred_element_type: DType,
    batch_group_count: int = 1,
) -> Tensor:
    """XlaConv with batch groups, and with a dtype for each operand and for the result."""
    window = Window(window_strides, padding, lhs_dilation, rhs_dilation)
    conv = checked_convolution(
        lhs, rhs, dimension_numbers, window, feature_group_count, batch_group_count, precision_config
    )
    return _summed(lambda a, b, dtype: hlo.convolution(a, b, conv, dtype), lhs, rhs, preferred_element_type)


@op
def XlaConv(
    lhs: Number,
    rhs: Number,
    window_strides: KnownInts,
    padding: KnownEdges,
    lhs_dilation: KnownInts,
    rhs_dilation: KnownInts,
    feature_group_count: KnownInt,
    dimension_numbers: ConvAxes,
    precision_config: Precision,
) -> Tensor:
    """A convolution of any rank and layout, with both dilations, feature groups and padding that may crop."""
    window = (window_strides, padding, lhs_dilation, rhs_dilation)
    return XlaConvV2(lhs, rhs, *window, feature_group_count, dimension_numbers, precision_config, lhs.dtype)


@op
def XlaDotV2(
    lhs: Number,
    rhs: OtherNumber,
    dimension_numbers: DotAxes,
    precision_config: Precision,
    preferred_element_type: DType,
) -> Tensor:
    """XlaDot with a dtype for each operand and for the result."""
    numbers = dimension_numbers
    batches = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    sums = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    for name, x, axes in (("lhs", lhs, batches[0] + sums[0]), ("rhs", rhs, batches[1] + sums[1])):
        require(
            len(set(axes) & set(range(x.ndim))) == len(axes),
            f"dimension_numbers must name different axes of {name}, {x}, got {list(axes)}",
        )
    for role, (left, right) in (("batch", batches), ("contracting", sums)):
        require(
            same([lhs.shape[axis] for axis in left], [rhs.shape[axis] for axis in right]),
            f"{role} axes {list(left)} of lhs, {lhs}, and {list(right)} of rhs, {rhs}, must have the same sizes",
        )
    return _summed(
        lambda a, b, dtype: hlo.dot(a, b, numbers, dtype, precision_config), lhs, rhs, preferred_element_type
    )


@op
def XlaDot(lhs: Number, rhs: Number, dimension_numbers: DotAxes, precision_config: Precision) -> Tensor:
    """A product over any axes. The result has the batch axes, then the others of `lhs`, then those of `rhs`."""
    return XlaDotV2(lhs, rhs, dimension_numbers, precision_config, lhs.dtype)
