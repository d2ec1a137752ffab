"""The ops on TensorLists and TensorArrays. They exist only in graphs, since a list is no input or result of a module.

Each takes its node and then its inputs. A TensorArray's `flow` is the list itself, so its handle is not needed.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opkiln.dialects.importer import graphdef
from opkiln.dialects.importer.lists import PartialShape, TensorList, Value
from opkiln.dialects.importer.nodes import Node
from opkiln.dialects.stablehlo import hlo, indexing, program, size_rules, sizes
from opkiln.dialects.stablehlo.sizes import Size
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import InvalidTypeError, UnsupportedError, blame, require

OPS: dict[str, Callable[..., Any]] = {}
_BY_INDEX = ("TensorListGetItem", "TensorListSetItem", "TensorArrayReadV3", "TensorArrayWriteV3")


def _op(*names: str) -> Callable[[Callable[..., Any]], None]:
    return lambda emitter: OPS.update(dict.fromkeys(names, emitter))


def emit(node: Node, operands: Sequence[Value]) -> list[Value]:
    _, *parameters = inspect.signature(OPS[node.op]).parameters.values()
    with blame(node.op), size_rules.blaming(node.op), program.named(node.name):
        require(len(operands) == len(parameters), f"takes {len(parameters)} inputs, got {len(operands)}")
        for parameter, x in zip(parameters, operands, strict=True):
            if not isinstance(x, parameter.annotation):
                raise InvalidTypeError(f"{parameter.name} cannot be {x}")
            if isinstance(x, TensorList) and x.is_reserved and node.op not in _BY_INDEX:
                raise UnsupportedError("a list that grows in a loop can only be read and written by index there")
        return program.flatten(OPS[node.op](node, *operands))


def _flag(node: Node, name: str) -> bool:
    return name in node.attrs and bool(node.attrs[name].b)


def _known(x: Tensor, role: str, rank: int = 0) -> Any:
    require(x.dtype.kind == "i" and x.ndim == rank, f"{role} must be integers of rank {rank}, got {x}")
    if (known := x.as_sizes() if x.array is None else x.array) is None:
        raise UnsupportedError(f"{role} must be known from shapes, but depends on data")
    return known.tolist()


def _partial(shape: Tensor) -> PartialShape:
    """It is only a hint, so one that arrives at run time says nothing."""
    if shape.ndim != 1 or shape.as_sizes() is None:
        return None
    return tuple(None if sizes.proves(size < 0) else size for size in _known(shape, "element_shape", 1))


def _blank(node: Node, element_shape: Tensor, length: Size) -> TensorList:
    return TensorList(length, _dtype(node, "element_dtype"), _partial(element_shape))


def _dtype(node: Node, name: str) -> Any:
    require(name in node.attrs, f"needs a value for {name}")
    return graphdef.dtype(node.attrs[name].type)


@_op("EmptyTensorList")
def _empty(node: Node, element_shape: Tensor, max_num_elements: Tensor) -> TensorList:
    return _blank(node, element_shape, 0)


@_op("TensorListReserve")
def _reserve(node: Node, element_shape: Tensor, num_elements: Tensor) -> TensorList:
    return _blank(node, element_shape, _known(num_elements, "num_elements"))


@_op("TensorListFromTensor")
def _from_tensor(node: Node, tensor: Tensor, element_shape: Tensor) -> TensorList:
    return TensorList.of(tensor).expecting(_partial(element_shape))


@_op("TensorListGetItem", "TensorListGather")
def _get(node: Node, handle: TensorList, index: Tensor, element_shape: Tensor) -> Tensor:
    require(index.ndim == (node.op == "TensorListGather"), f"cannot take an index of {index}")
    return handle.expecting(_partial(element_shape)).get(index)


@_op("TensorListSetItem")
def _set(node: Node, handle: TensorList, index: Tensor, item: Tensor) -> TensorList:
    grows = _flag(node, "resize_if_index_out_of_bounds")
    return replace(replace(handle, grows=grows).set(index, item), grows=False)


@_op("TensorListPushBack")
def _push(node: Node, handle: TensorList, tensor: Tensor) -> TensorList:
    return handle.resized(handle.length + 1).set(indexing.extent(handle.length), tensor)


@_op("TensorListPopBack")
def _pop(node: Node, handle: TensorList, element_shape: Tensor) -> tuple[TensorList, Tensor]:
    last = handle.expecting(_partial(element_shape)).get(indexing.extent(handle.length - 1))
    return handle.resized(handle.length - 1), last


@_op("TensorListStack")
def _stack(node: Node, handle: TensorList, element_shape: Tensor) -> Tensor:
    if (count := node.attrs["num_elements"].i if "num_elements" in node.attrs else -1) != -1:
        size_rules.require(sizes.equal(count, handle.length), f"expects {count} elements, got {handle}")
    return handle.expecting(_partial(element_shape)).stacked()


@_op("TensorListLength")
def _length(node: Node, handle: TensorList) -> Tensor:
    return hlo.of_sizes(handle.length)


@_op("TensorListElementShape")
def _element_shape(node: Node, handle: TensorList) -> Tensor:
    shape = handle.element_shape
    listed = -1 if shape is None else [-1 if size is None else size for size in shape]
    return hlo.convert(hlo.of_sizes(listed), _dtype(node, "shape_type"))


@_op("TensorListResize")
def _resize(node: Node, handle: TensorList, size: Tensor) -> TensorList:
    return handle.resized(_known(size, "size"))


@_op("TensorListScatterIntoExistingList")
def _scatter_into(node: Node, handle: TensorList, tensor: Tensor, indices: Tensor) -> TensorList:
    grows = indices.as_sizes() is not None or indexing.is_count(indices)
    return replace(replace(handle, grows=grows).scatter(indices, tensor), grows=False)


@_op("TensorListScatter")
def _scatter(node: Node, tensor: Tensor, indices: Tensor, element_shape: Tensor) -> TensorList:
    return replace(replace(_blank(node, element_shape, 0), grows=True).scatter(indices, tensor), grows=False)


@_op("TensorListScatterV2")
def _scatter_v2(node: Node, tensor: Tensor, indices: Tensor, element_shape: Tensor, num_elements: Tensor) -> Any:
    if (length := _known(num_elements, "num_elements")) == -1:
        return OPS["TensorListScatter"](node, tensor, indices, element_shape)
    return _blank(node, element_shape, length).scatter(indices, tensor)


@_op("TensorListSplit")
def _split(node: Node, tensor: Tensor, element_shape: Tensor, lengths: Tensor) -> TensorList:
    listed = _known(lengths, "lengths", 1)
    return _blank(node, element_shape, len(listed)).split(tensor, listed)


@_op("TensorListConcat")
def _concat(node: Node, handle: TensorList) -> tuple[Tensor, Tensor]:
    return handle.joined()


@_op("TensorListConcatV2")
def _concat_v2(node: Node, handle: TensorList, element_shape: Tensor, leading_dims: Tensor) -> tuple[Tensor, Tensor]:
    if leading_dims.shape != (0,):
        raise UnsupportedError(f"leading_dims must be empty, got {leading_dims}")
    return handle.expecting(_partial(element_shape)).joined()


def _declared_shape(node: Node) -> PartialShape:
    return graphdef.shape(node.attrs["element_shape"].shape) if "element_shape" in node.attrs else None


@_op("TensorArrayV3")
def _array(node: Node, size: Tensor) -> list[TensorList]:
    grows = _flag(node, "dynamic_size")
    return [TensorList(_known(size, "size"), _dtype(node, "dtype"), _declared_shape(node), grows=grows)] * 2


@_op("TensorArrayReadV3", "TensorArrayGatherV3")
def _read(node: Node, handle: TensorList, index: Tensor, flow: TensorList) -> Tensor:
    require(index.ndim == (node.op == "TensorArrayGatherV3"), f"cannot take an index of {index}")
    flow = flow.expecting(_declared_shape(node))
    return flow.stacked() if index.shape == (flow.length,) and indexing.is_count(index) else flow.get(index)


@_op("TensorArrayWriteV3")
def _write(node: Node, handle: TensorList, index: Tensor, value: Tensor, flow: TensorList) -> TensorList:
    return flow.set(index, value)


@_op("TensorArrayScatterV3")
def _scatter_array(node: Node, handle: TensorList, indices: Tensor, value: Tensor, flow: TensorList) -> TensorList:
    return flow.scatter(indices, value)


@_op("TensorArraySplitV3")
def _split_array(node: Node, handle: TensorList, value: Tensor, lengths: Tensor, flow: TensorList) -> TensorList:
    return flow.split(value, _known(lengths, "lengths", 1))


@_op("TensorArrayConcatV3")
def _concat_array(node: Node, handle: TensorList, flow: TensorList) -> tuple[Tensor, Tensor]:
    return flow.joined()


@_op("TensorArraySizeV3")
def _size(node: Node, handle: TensorList, flow: TensorList) -> Tensor:
    return hlo.of_sizes(flow.length)


@_op("TensorArrayCloseV3")
def _close(node: Node, handle: TensorList) -> list[Value]:
    return []
