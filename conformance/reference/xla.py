"""XLA's primitives."""

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory

from opkiln.conformance.reference.sliding import correlate, frame
from opkiln.conformance.reference.values import Array, raw_op, tensor, tensors, widen


def _integer_lists(count: int) -> Any:
    """A message whose fields `f1`, `f2`, ... read both a scalar and a list, packed or not."""
    file = descriptor_pb2.FileDescriptorProto(name="lists.proto", syntax="proto3")
    message, field = file.message_type.add(name="Lists"), descriptor_pb2.FieldDescriptorProto
    for number in range(1, count + 1):
        message.field.add(name=f"f{number}", number=number, type=field.TYPE_INT64, label=field.LABEL_REPEATED)
    return message_factory.GetMessages([file])["Lists"]


_Lists = _integer_lists(12)


def _axis_orders(numbers: Any) -> list[list[int]]:
    """The transposes that make lhs, rhs and the result [batch, spatial..., feature] and [spatial..., in, out]."""
    message = _Lists.FromString(numbers if isinstance(numbers, bytes) else numbers.SerializeToString())
    spatial = (6, 11, 12)
    orders = [
        [list(getattr(message, f"f{n}")) or [0] * (n not in spatial) for n in fields]
        for fields in ((7, 11, 8), (6, 3, 4), (9, 12, 10))
    ]
    return [[axis for axes in order for axis in axes] for order in orders]


@raw_op
def XlaConv(
    lhs: Any,
    rhs: Any,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    feature_group_count: Any,
    dimension_numbers: Any,
    precision_config: Any,
) -> Array:
    lhs, rhs = tensors(lhs, rhs)
    lhs_order, rhs_order, out_order = _axis_orders(dimension_numbers)
    x, kernel = widen(lhs).transpose(lhs_order), widen(rhs).transpose(rhs_order)
    sizes = [max((n - 1) * d + 1, 0) for n, d in zip(x.shape[1:-1], lhs_dilation, strict=True)]
    spread = np.zeros((len(x), *sizes, x.shape[-1]), x.dtype)
    spread[(slice(None), *(slice(None, None, d) for d in lhs_dilation))] = x
    y = correlate(frame(spread, padding), kernel, window_strides, rhs_dilation, int(feature_group_count))
    return y.transpose(np.argsort(out_order)).astype(lhs.dtype)


@raw_op
def XlaSplitND(input: Any, N: int, num_splits: Any, paddings: Any = ()) -> list[Array]:
    x = tensor(input)
    blocks = [np.pad(x, [(0, amount) for amount in paddings]) if len(paddings) else x]
    for axis, count in enumerate(num_splits):
        blocks = [part for block in blocks for part in np.split(block, count, axis)]
    return [block.copy() for block in blocks]
