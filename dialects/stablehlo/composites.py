"""Functions, and composites: calls of them that keep a name, so that a rewrite can recognise what they do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from opkiln.dialects.stablehlo import hlo, mlir, sizes, tensor
from opkiln.dialects.stablehlo.tensor import Tensor, producer

RESIZE, MIRROR_PAD, BLEND = "opkiln.resize_bilinear", "opkiln.mirror_pad", "opkiln.blend"
MAX_GRADIENT, TOP_K = "opkiln.max_pool_gradient", "opkiln.top_k"
SPACE_TO_BATCH, BATCH_TO_SPACE = "opkiln.space_to_batch", "opkiln.batch_to_space"


def composite(name: str, xs: Sequence[Tensor], settings: Mapping[str, Any], meaning: Callable[..., Tensor]) -> Tensor:
    """`meaning(*xs)`, in one piece. A setting holds numbers or sizes, in nested sequences if need be."""
    if all(x.array is not None for x in xs) or any(0 in x.shape for x in xs):
        return meaning(*xs)
    own = {key: _attribute(value) for key, value in settings.items()}
    # The decomposition may need sizes that its operands do not show, so it gets all the variables too.
    names = tensor.variables(ir.SymbolTable(mlir.enclosing_block("builtin.module").owner)["main"])
    operands = [*xs, *([hlo.of_sizes(list(map(sizes.variable, names)), np.dtype(np.int64))] if names else [])]
    (result,), attrs = _defined(name, operands, own, lambda *given: [meaning(*given[: len(xs)])])
    return hlo.emit("composite", operands, result.shape, result.dtype, attrs)


def _attribute(value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype != object:
        return mlir.dense(array)
    return mlir.json_attribute(np.frompyfunc(sizes.text, 1, 1)(array[None]).tolist())


def _setting(attribute: Any) -> Any:
    if not isinstance(attribute, ir.StringAttr):
        return np.asarray(memoryview(attribute)).tolist()
    return np.frompyfunc(sizes.parse, 1, 1)(np.array(mlir.from_json(attribute), object)).tolist()[0]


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
    op = producer(y.value, "composite")
    if op is None or op.attributes["name"].value != name:
        return None
    entries = op.attributes["composite_attributes"]
    has_variables = bool(tensor.variables(mlir.enclosing_block("func.func").owner))
    return list(map(Tensor.of, op.operands))[: -1 if has_variables else None], {
        e.name: _setting(e.attr) for e in entries
    }


def function(
    name: str, parameters: Sequence[Tensor], body: Callable[..., Sequence[Tensor]], private: bool = False
) -> Sequence[Tensor]:
    """Define a function on tensors with the shapes and dtypes of `parameters`. Gives its results."""
    inputs = [mlir.tensor_type(x.shape, x.dtype) for x in parameters]
    attrs = {"sym_name": ir.StringAttr.get(name)}
    if private:
        attrs["sym_visibility"] = ir.StringAttr.get("private")
    op = ir.Operation.create("func.func", attributes=attrs, regions=1)
    tensor.annotate(op, [x.shape for x in parameters])
    block = op.regions[0].blocks.append(*inputs)
    with ir.InsertionPoint(block):
        results = body(*map(Tensor.of, block.arguments))
        values = [result.value for result in results]
        ir.Operation.create("func.return", [], values)
    op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, [v.type for v in values]))
    return results
