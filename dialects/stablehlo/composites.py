"""Functions, and composites: calls of them that keep a name, so that a rewrite can recognise what they do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from opkiln.dialects.stablehlo import hlo, mlir
from opkiln.dialects.stablehlo.hlo import Tensor


def composite(name: str, xs: Sequence[Tensor], settings: Mapping[str, Any], meaning: Callable[..., Tensor]) -> Tensor:
    """`meaning(*xs)`, in one piece."""
    if all(x.array is not None for x in xs) or any(0 in x.shape for x in xs):
        return meaning(*xs)
    own = {key: mlir.dense(np.asarray(value)) for key, value in settings.items()}
    (result,), attrs = _defined(name, xs, own, lambda *xs: [meaning(*xs)])
    return hlo.emit("composite", xs, result.shape, result.dtype, attrs)


def statement(name: str, xs: Sequence[Tensor], attributes: Mapping[str, Any]) -> None:
    """A composite that gives nothing, and means nothing to a consumer that does not know its name."""
    _, attrs = _defined(name, xs, attributes, lambda *xs: [])
    ir.Operation.create("stablehlo.composite", [], [x.value for x in xs], attrs)


def _defined(
    name: str, xs: Sequence[Tensor], attributes: Mapping[str, Any], meaning: Callable[..., Sequence[Tensor]]
) -> tuple[Sequence[Tensor], dict[str, Any]]:
    """Add a decomposition to the module. Gives its results, and the attributes of a composite that calls it."""
    body = mlir.enclosing_block("builtin.module")
    symbol = f"{name}.{len(body.operations)}"
    with ir.InsertionPoint(body):
        results = function(symbol, xs, meaning, private=True)
    return results, {
        "name": ir.StringAttr.get(name),
        "composite_attributes": ir.DictAttr.get(dict(attributes)),
        "decomposition": ir.FlatSymbolRefAttr.get(symbol),
    }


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
