"""XLA's primitives."""

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory

from opkiln.conformance.reference.sliding import correlate, frame
from opkiln.conformance.reference.values import Array, dtype_named, raw_op, tensor, tensors, widen


def _integer_lists(count: int) -> Any:
    """A message whose fields `f1`, `f2`, ... read both a scalar and a list, packed or not."""
    file = descriptor_pb2.FileDescriptorProto(name="lists.proto", syntax="proto3")
    message, field = file.message_type.add(name="Lists"), descriptor_pb2.FieldDescriptorProto
    for number in range(1, count + 1):
        message.field.add(name=f"f{number}", number=number, type=field.TYPE_INT64, label=field.LABEL_REPEATED)
    return message_factory.GetMessages([file])["Lists"]


_Lists = _integer_lists(12)


def _lists(proto: Any) -> Any:
    return _Lists.FromString(proto if isinstance(proto, bytes) else proto.SerializeToString())


def _axis_orders(numbers: Any) -> list[list[int]]:
    """The transposes that make lhs, rhs and the result [batch, spatial..., feature] and [spatial..., in, out]."""
    message = _lists(numbers)
    spatial = (6, 11, 12)
    orders = [
        [list(getattr(message, f"f{n}")) or [0] * (n not in spatial) for n in fields]
        for fields in ((7, 11, 8), (6, 3, 4), (9, 12, 10))
    ]
    return [[axis for axes in order for axis in axes] for order in orders]


def _dilate(x: Array, steps: Any, padding_value: Any = 0) -> Array:
    dilated = np.full(
        [max((n - 1) * step + 1, 0) for n, step in zip(x.shape, steps, strict=True)], padding_value, x.dtype
    )
    dilated[tuple(slice(None, None, step) for step in steps)] = x
    return dilated


def _operands(lhs: Any, rhs: Any, result: Any) -> list[Array]:
    """In the widest dtype of their own kinds and the result's."""
    *operands, like = map(widen, (tensor(lhs), tensor(rhs), np.zeros(0, dtype_named(result))))
    return [x.astype(np.result_type(*operands, like)) for x in operands]


def _narrowed(y: Array, result: Any) -> Array:
    dtype = dtype_named(result)
    return np.asarray(y if dtype.kind == "c" else y.real).astype(dtype)


@raw_op
def XlaConvV2(
    lhs: Any,
    rhs: Any,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    feature_group_count: Any,
    dimension_numbers: Any,
    precision_config: Any,
    preferred_element_type: Any,
    batch_group_count: int = 1,
) -> Array:
    lhs, rhs = _operands(lhs, rhs, preferred_element_type)
    lhs_order, rhs_order, out_order = _axis_orders(dimension_numbers)
    x = frame(_dilate(lhs.transpose(lhs_order), [1, *lhs_dilation, 1]), padding)
    groups = zip(np.split(x, batch_group_count), np.split(rhs.transpose(rhs_order), batch_group_count, -1), strict=True)
    y = np.concatenate([correlate(a, b, window_strides, rhs_dilation, int(feature_group_count)) for a, b in groups], -1)
    return _narrowed(y.transpose(np.argsort(out_order)), preferred_element_type)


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
    return XlaConvV2(
        lhs=lhs,
        rhs=rhs,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        feature_group_count=feature_group_count,
        dimension_numbers=dimension_numbers,
        precision_config=precision_config,
        preferred_element_type=lhs.dtype,
    )


@raw_op
def XlaDotV2(lhs: Any, rhs: Any, dimension_numbers: Any, precision_config: Any, preferred_element_type: Any) -> Array:
    (a, b), numbers = _operands(lhs, rhs, preferred_element_type), _lists(dimension_numbers)
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip([*numbers.f1, *numbers.f3], [*numbers.f2, *numbers.f4], strict=True):
        right[j] = i
    kept = [*numbers.f3, *sorted(set(left) ^ set(right))]
    return _narrowed(np.einsum(a, left, b, right, kept), preferred_element_type)


@raw_op
def XlaDot(lhs: Any, rhs: Any, dimension_numbers: Any, precision_config: Any) -> Array:
    lhs, rhs = tensors(lhs, rhs)
    protos = {"dimension_numbers": dimension_numbers, "precision_config": precision_config}
    return XlaDotV2(lhs=lhs, rhs=rhs, preferred_element_type=lhs.dtype, **protos)


@raw_op
def XlaSplitND(input: Any, N: int, num_splits: Any, paddings: Any = ()) -> list[Array]:
    x = tensor(input)
    blocks = [np.pad(x, [(0, amount) for amount in paddings]) if len(paddings) else x]
    for axis, count in enumerate(num_splits):
        blocks = [part for block in blocks for part in np.split(block, count, axis)]
    return [block.copy() for block in blocks]


@raw_op
def XlaConcatND(inputs: Any, num_concats: Any, paddings: Any = ()) -> Array:
    blocks = tensors(*inputs)
    shape = blocks[0].shape
    whole = np.zeros(np.multiply(shape, num_concats).astype(int), blocks[0].dtype)
    for place, block in zip(np.ndindex(*num_concats), blocks, strict=True):
        whole[_block(np.multiply(place, shape), shape)] = block
    return np.array(whole[tuple(slice(n - amount) for n, amount in zip(whole.shape, paddings, strict=False))])


@raw_op
def XlaPad(input: Any, padding_value: Any, padding_low: Any, padding_high: Any, padding_interior: Any) -> Array:
    x, padding_value = tensors(input, padding_value)
    dilated = _dilate(x, [gap + 1 for gap in padding_interior], padding_value)
    return np.array(
        frame(dilated[None, ..., None], list(zip(padding_low, padding_high, strict=True)), padding_value)[0, ..., 0]
    )


def _block(corner: Any, sizes: Any) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))


def _fitted(x: Array, corner: Any, sizes: Any) -> tuple[slice, ...]:
    return _block([min(max(int(i), 0), n - size) for i, n, size in zip(corner, x.shape, sizes, strict=True)], sizes)


@raw_op
def XlaDynamicSlice(input: Any, start_indices: Any, size_indices: Any) -> Array:
    x = tensor(input)
    return np.array(x[_fitted(x, start_indices, size_indices)])


@raw_op
def XlaDynamicUpdateSlice(input: Any, update: Any, indices: Any) -> Array:
    x, block = tensors(input, update)
    result = x.copy()
    result[_fitted(x, indices, block.shape)] = block
    return result
