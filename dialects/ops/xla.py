"""The ops that expose XLA's primitives."""

import itertools
import math
from typing import Annotated

from opkiln.dialects import hlo
from opkiln.dialects.attributes import ConvDimensions, Convolution, Ints, Window
from opkiln.dialects.declare import Anything, KnownInt, KnownInts, KnownPairs, Number, op
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.ops.windows import convolve
from opkiln.dialects.xla_protos import read_conv_dimensions, read_precision
from opkiln.errors import UnsupportedError, require

# Scheduling results takes IREE more than linear time: about 15 seconds for this many.
MAX_SPLITS = 1024


@op
def XlaConv(
    lhs: Number,
    rhs: Number,
    window_strides: KnownInts,
    padding: KnownPairs,
    lhs_dilation: KnownInts,
    rhs_dilation: KnownInts,
    feature_group_count: KnownInt,
    dimension_numbers: Annotated[ConvDimensions, read_conv_dimensions],
    precision_config: Annotated[tuple[str, ...], read_precision],
) -> Tensor:
    """A convolution of any rank and layout, with both dilations, feature groups and padding that may crop."""
    rank = lhs.ndim
    require(rank == rhs.ndim >= 2, f"lhs and rhs must have the same rank, of at least 2, got {lhs} and {rhs}")
    for name, roles in zip(("input", "kernel", "output"), dimension_numbers, strict=True):
        require(
            sorted(roles.channels_last) == list(range(rank)),
            f"dimension_numbers must give each of the {name}'s {rank} axes one role, "
            f"got axes {roles.batch} and {roles.feature} and spatial axes {list(roles.spatial)}",
        )
    steps = {"window_strides": window_strides, "lhs_dilation": lhs_dilation, "rhs_dilation": rhs_dilation}
    for name, values in {**steps, "padding": padding}.items():
        require(
            len(values) == rank - 2,
            f"{name} must have an entry for each of {rank - 2} spatial axes, got {len(values)}",
        )
    for name, counts in steps.items():
        require(all(count >= 1 for count in counts), f"{name} must be at least 1, got {list(counts)}")

    image, kernel, _ = dimension_numbers
    groups, features = feature_group_count, lhs.size(image.feature)
    depth, outputs = rhs.size(kernel.feature), rhs.size(kernel.batch)
    require(groups >= 1, f"feature_group_count must be at least 1, got {groups}")
    require(
        features == depth * groups,
        f"lhs has {features} features, but rhs takes {depth} in each of {groups} groups, which is {depth * groups}",
    )
    require(outputs % groups == 0, f"the {outputs} output features must divide into {groups} groups")
    taps = [rhs.size(axis) for axis in kernel.spatial]
    require(0 not in taps, f"the window must not be empty, got sizes {taps}")
    window = Window(window_strides, padding, lhs_dilation, rhs_dilation)
    return convolve(lhs, rhs, Convolution(dimension_numbers, window, groups, precision=precision_config))


@op
def XlaSplitND(input: Anything, N: int, num_splits: Ints, paddings: Ints = ()) -> list[Tensor]:
    """Append `paddings` zeros to each axis, and cut it into `num_splits` equal parts, in row-major order."""
    paddings = paddings or (0,) * input.ndim
    for name, values in (("num_splits", num_splits), ("paddings", paddings)):
        require(
            len(values) == input.ndim,
            f"{name} must have a value for each axis of {input}, got {list(values)}",
        )
    require(all(count >= 1 for count in num_splits), f"num_splits must be at least 1, got {list(num_splits)}")
    require(all(amount >= 0 for amount in paddings), f"paddings must not be negative, got {list(paddings)}")
    count = math.prod(num_splits)
    require(count == N, f"N must be the product of num_splits {list(num_splits)}, which is {count}, got {N}")
    if count > MAX_SPLITS:
        raise UnsupportedError(f"N is {N}; the limit is {MAX_SPLITS}")

    padded = hlo.pad(input, tuple((0, amount) for amount in paddings))
    cuts = {}
    for axis, parts in enumerate(num_splits):
        if parts > 1:
            step, left = divmod(padded.size(axis), parts)
            require(
                left == 0,
                f"axis {axis}, of size {input.shape[axis]} plus {paddings[axis]} padding, "
                f"does not divide into {parts} equal parts",
            )
            cuts[axis] = [range(i * step, (i + 1) * step) for i in range(parts)]
    return [hlo.slice(padded, dict(zip(cuts, block, strict=True))) for block in itertools.product(*cuts.values())]
