"""Ops on shapes, and ops that move data by them."""

from typing import Any, NamedTuple

import numpy as np

from opkiln.conformance.reference.values import Array, dtype_named, raw_op, tensor, tensors, widen


class ReducedAxes(NamedTuple):
    r0: Array
    r1: Array


class Difference(NamedTuple):
    out: Array
    idx: Array


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in np.ravel(values))


def _index_dtype(*operands: Any) -> Any:
    return next((x.dtype for x in operands if hasattr(x, "dtype")), np.int32)


@raw_op
def Identity(input: Any) -> Array:
    return tensor(input).copy()


StopGradient = Snapshot = Identity


@raw_op
def PreventGradient(input: Any, message: str = "") -> Array:
    return tensor(input).copy()


@raw_op
def CheckNumerics(tensor: Any, message: str) -> Array:
    return Identity(input=tensor)


@raw_op
def EnsureShape(input: Any, shape: Any = None) -> Array:
    return tensor(input).copy()


@raw_op
def Shape(input: Any, out_type: Any = "int32") -> Array:
    return np.array(np.shape(input), dtype_named(out_type))


@raw_op
def ShapeN(input: Any, out_type: Any = "int32") -> list[Array]:
    return [Shape(input=x, out_type=out_type) for x in input]


@raw_op
def Rank(input: Any) -> Array:
    return np.array(np.ndim(input), np.int32)


@raw_op
def Size(input: Any, out_type: Any = "int32") -> Array:
    return np.array(np.size(input), dtype_named(out_type))


@raw_op
def Reshape(tensor: Any, shape: Any) -> Array:
    x, sizes = Identity(input=tensor), _ints(shape)
    if 0 in sizes and -1 in sizes:
        missing = np.prod([n for n in x.shape if n]) // -np.prod([n for n in sizes if n])
        sizes = tuple(int(missing) if n == -1 else n for n in sizes)
    return x.reshape(sizes)


@raw_op
def Squeeze(input: Any, axis: Any = ()) -> Array:
    x = tensor(input)
    return x.squeeze(tuple({i % x.ndim for i in _ints(axis)}) or None)


@raw_op
def ExpandDims(input: Any, axis: Any) -> Array:
    return np.expand_dims(tensor(input), _ints(axis))


@raw_op
def Fill(dims: Any, value: Any) -> Array:
    return np.full(_ints(dims), tensor(value).reshape(()))


@raw_op
def ZerosLike(x: Any) -> Array:
    return np.zeros_like(tensor(x))


@raw_op
def OnesLike(x: Any) -> Array:
    return np.ones_like(tensor(x))


@raw_op
def BroadcastTo(input: Any, shape: Any) -> Array:
    return np.broadcast_to(tensor(input), _ints(shape)).copy()


@raw_op
def Range(start: Any, limit: Any, delta: Any) -> Array:
    bounds = (start, limit, delta)
    first, last, step = tensors(*bounds) if any(hasattr(x, "dtype") for x in bounds) else tensor(list(bounds))
    if first.dtype.kind in "iu":
        return np.array(range(first, last, step), first.dtype)
    return np.asarray(widen(first) + widen(step) * np.arange(np.ceil(float((last - first) / step)))).astype(first.dtype)


@raw_op
def LinSpace(start: Any, stop: Any, num: Any) -> Array:
    first, last = tensors(start, stop)
    return np.asarray(np.linspace(widen(first), widen(last), int(num))).astype(first.dtype)


@raw_op
def BroadcastArgs(s0: Any, s1: Any) -> Array:
    return np.array(np.broadcast_shapes(_ints(s0), _ints(s1)), _index_dtype(s0, s1))


@raw_op
def BroadcastGradientArgs(s0: Any, s1: Any) -> ReducedAxes:
    rank = max(len(s0), len(s1)) * (_ints(s0) != _ints(s1))
    axes = [[rank + i for i in range(-rank, 0) if -i > len(s) or s[i] == 1] for s in (s0, s1)]
    return ReducedAxes(*(np.array(listed, _index_dtype(s0, s1)) for listed in axes))


@raw_op
def ConcatOffset(concat_dim: Any, shape: Any) -> list[Array]:
    sizes = np.array(shape, _index_dtype(*shape))
    offsets = np.zeros_like(sizes)
    offsets[1:, concat_dim] = sizes[:-1, concat_dim].cumsum()
    return list(offsets)


@raw_op
def ListDiff(x: Any, y: Any, out_idx: Any = "int32") -> Difference:
    (places,) = np.nonzero(~np.isin(x, y))
    return Difference(np.array(x, _index_dtype(x, y))[places], places.astype(dtype_named(out_idx)))


@raw_op
def Where(condition: Any) -> Array:
    return np.argwhere(condition)


@raw_op
def PadV2(input: Any, paddings: Any, constant_values: Any) -> Array:
    x, padding_value = tensors(input, constant_values)
    edges = np.array(paddings, int).reshape(-1, 2)
    result = np.full(x.shape + edges.sum(1), padding_value)
    result[tuple(slice(before, before + size) for (before, _), size in zip(edges, x.shape, strict=True))] = x
    return result


@raw_op
def Pad(input: Any, paddings: Any) -> Array:
    return PadV2(input=tensor(input), paddings=paddings, constant_values=0)


@raw_op
def Transpose(x: Any, perm: Any) -> Array:
    return tensor(x).transpose(_ints(perm))


@raw_op
def ConjugateTranspose(x: Any, perm: Any) -> Array:
    y = Transpose(x=x, perm=perm)
    return np.asarray(y.conj()) if y.dtype.kind == "c" else y


@raw_op
def ReverseV2(tensor: Any, axis: Any) -> Array:
    return np.asarray(np.flip(Identity(input=tensor), _ints(axis)))


@raw_op
def Roll(input: Any, shift: Any, axis: Any) -> Array:
    return np.roll(tensor(input), _ints(shift), _ints(axis))


@raw_op
def Tile(input: Any, multiples: Any) -> Array:
    return np.tile(tensor(input), _ints(multiples))


@raw_op
def ConcatV2(values: Any, axis: Any) -> Array:
    return np.concatenate(tensors(*values), _ints(axis)[0])


@raw_op
def Concat(concat_dim: Any, values: Any) -> Array:
    return ConcatV2(values=values, axis=concat_dim)


@raw_op
def Pack(values: Any, axis: int = 0) -> Array:
    return np.stack(tensors(*values), axis)


@raw_op
def Unpack(value: Any, num: int, axis: int = 0) -> list[Array]:
    return [np.asarray(part) for part in np.moveaxis(tensor(value), axis, 0)]


@raw_op
def Split(axis: Any, value: Any, num_split: int) -> list[Array]:
    return np.split(tensor(value), num_split, int(axis))


@raw_op
def SplitV(value: Any, size_splits: Any, axis: Any, num_split: int) -> list[Array]:
    x, sizes, (axis,) = tensor(value), np.array(size_splits, int), _ints(axis)
    sizes[sizes < 0] = x.shape[axis] - sizes[sizes > 0].sum()
    return np.split(x, sizes.cumsum()[:-1], axis)


@raw_op
def Slice(input: Any, begin: Any, size: Any) -> Array:
    blocks = [slice(start, None if n < 0 else start + n) for start, n in zip(_ints(begin), _ints(size), strict=True)]
    return tensor(input)[(*blocks, ...)]


def _index(
    begin: Any,
    end: Any,
    strides: Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> tuple[Any, ...]:
    index: list[Any] = []
    for i, (start, stop, step) in enumerate(zip(_ints(begin), _ints(end), _ints(strides), strict=True)):
        bit = 2**i
        part = slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step)
        index.append(
            ... if ellipsis_mask & bit else None if new_axis_mask & bit else start if shrink_axis_mask & bit else part
        )
    return tuple(index)


@raw_op
def StridedSlice(input: Any, **slicing: Any) -> Array:
    return np.array(tensor(input)[_index(**slicing)])


@raw_op
def StridedSliceGrad(shape: Any, dy: Any, **slicing: Any) -> Array:
    result = np.zeros(_ints(shape), tensor(dy).dtype)
    result[_index(**slicing)] = dy
    return result
