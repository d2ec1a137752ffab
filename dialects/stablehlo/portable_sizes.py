"""Spelling out tensors of open sizes in plain StableHLO, so that any consumer can run the program."""

from typing import Any

import numpy as np
from iree.compiler import ir

from opkiln.dialects.stablehlo import hlo, indexing, mlir, size_floats, size_folding, sizes, tensor
from opkiln.dialects.stablehlo.mlir import Module
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.signature import dtypes

_INT32, _INT64, _FLOAT32, _FLOAT64 = dtypes("int32 int64 float32 float64")
_FLOAT_OPS = {"fadd": "add", "fmul": "multiply", "fdiv": "divide", "ffloor": "floor", "fround": "round_nearest_even"}


def spell_out(module: Module) -> None:
    main = ir.SymbolTable(module.operation)["main"]
    names = tensor.variables(main)
    for function in module.body.operations if names else ():
        block = function.regions[0].blocks[0]
        made: dict[tuple[str, str], mlir.Value] = {}
        for op in [op.operation for op in block.operations if tensor.VALUES in op.attributes]:
            key = str(op.result.type), op.attributes[tensor.VALUES].value
            with ir.InsertionPoint(op):
                if key not in made:
                    values = _values(names, None if function == main else Tensor.of(block.arguments[-1]))
                    made[key] = _spelled(Tensor.of(op.result), values)
                    made[key].owner.attributes[tensor.VALUES] = op.attributes[tensor.VALUES]
            op.result.replace_all_uses_with(made[key])
            op.erase()


def _values(names: dict[str, tuple[mlir.Value, int]], vector: Tensor | None) -> dict[str, Tensor]:
    """A composite's decomposition gets them all as a vector."""
    if vector is not None:
        return {name: indexing.pick(vector, 0, place) for place, name in enumerate(names)}
    return {name: _dimension(Tensor.of(x), axis) for name, (x, axis) in names.items()}


def _dimension(x: Tensor, axis: int) -> Tensor:
    return hlo.convert(hlo.emit("get_dimension_size", [x], (), _INT32, {"dimension": mlir.integer(axis)}), _INT64)


def _spelled(x: Tensor, values: dict[str, Tensor]) -> mlir.Value:
    assert x.symbolic is not None
    words = [_scalar(sizes.evaluate(size, values, _call)) for size in x.symbolic.flat]
    whole = hlo.reshape(indexing.stack(words, 0), x.shape) if x.ndim else words[0]
    whole = hlo.bitcast(whole, _FLOAT64) if x.dtype in size_folding.FLOATS else whole
    # An op of its own, since its attribute must not speak for any other value.
    return hlo.emit("convert", [whole], x.shape, x.dtype).value


def _scalar(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else hlo.constant(size_folding.from_sizes(np.array(x, object), _INT64))


def _call(name: str, *operands: Any) -> Tensor:
    a, *others = words = list(map(_scalar, operands))
    if name in ("max", "min"):
        return hlo.binary(f"{name}imum", *words)
    if name == "choose":
        return hlo.select(hlo.compare(a, "GT", 0), *others)
    if name == "holds":
        return hlo.convert(hlo.compare(a, "GE", 0), _INT64)
    if name == "div":
        b = hlo.select(hlo.compare(others[0], "EQ", 0), 1, others[0])
        return hlo.binary("divide", a - hlo.binary("remainder", hlo.binary("remainder", a, b) + b, b), b)
    if name == "float":
        return hlo.bitcast(hlo.convert(a, _FLOAT64), _INT64)
    x, *rest = floats = [hlo.bitcast(word, _FLOAT64) for word in words]
    if name == "int":
        return hlo.convert(hlo.clip(x, -size_floats.LARGEST, size_floats.LARGEST), _INT64)
    if name == "fless":
        return hlo.convert(hlo.compare(x, "LT", rest[0]), _INT64)
    if name == "single":
        return hlo.bitcast(hlo.convert(hlo.convert(x, _FLOAT32), _FLOAT64), _INT64)
    return hlo.bitcast(Tensor.arithmetic(_FLOAT_OPS[name], *floats), _INT64)
