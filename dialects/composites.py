"""Functions, and composites: calls of them that keep a name, so that a rewrite can recognise what they do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from opkiln.dialects import hlo, mlir
from opkiln.dialects.hlo import Tensor


def composite(name: str, xs: Sequence[Tensor], settings: Mapping[str, Any], meaning: Callable[..., Tensor]) -> Tensor:
    """`meaning(*xs)`, in one piece."""
    if all(x.array is not None for x in xs) or any(0 in x.shape for x in xs):
        return meaning(*xs)
    module = ir.InsertionPoint.current.block.owner.parent
    body = module.regions[0].blocks[0]
    symbol = f"{name}.{len(body.operations)}"
    with ir.InsertionPoint(body):
        (result,) = function(symbol, xs, lambda *xs: [meaning(*xs)], private=True)
    attrs = {
        "name": ir.StringAttr.get(name),
        "composite_attributes": ir.DictAttr.get({key: mlir.dense(np.asarray(v)) for key, v in settings.items()}),
        "decomposition": ir.FlatSymbolRefAttr.get(symbol),
    }
    return hlo.emit("composite", xs, result.shape, result.dtype, attrs)


def recognised(y: Tensor, name: str) -> tuple[list[Tensor], dict[str, Any]] | None:
    """The operands and settings, if a composite of that name made `y`."""
    op = hlo.producer(y.value, "composite")
    if op is None or op.attributes["name"].value != name:
        return None
    entries = op.attributes["composite_attributes"]
    return list(map(Tensor.of, op.operands)), {e.name: np.asarray(memoryview(e.attr)).tolist() for e in entries}


def function(
    name: str, parameters: Sequence[Any], body: Callable[..., Sequence[Tensor]], private: bool = False
) -> Sequence[Tensor]:
    """Define a function on tensors with the shapes and dtypes of `parameters`. Gives its results."""
    inputs = [mlir.tensor_type(x.shape, x.dtype) for x in parameters]
    attrs = {"sym_name": ir.StringAttr.get(name)}
    if private:
        attrs["sym_visibility"] = ir.StringAttr.get("private")
    op = ir.Operation.create("func.func", attributes=attrs, regions=1)
    block = op.regions[0].blocks.append(*inputs)
    with ir.InsertionPoint(block):
        results = body(*map(Tensor.of, block.arguments))
        values = [result.value for result in results]
        ir.Operation.create("func.return", [], values)
    op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, [v.type for v in values]))
    return results
