"""The functions that a compiled module exports, and what they assume of their arguments."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func

from opkiln.lowering.rewrites import driver

# IREE's own code assumes this of every buffer. Generated kernels assume nothing.
_IREE_ALIGNMENT = 64
_VIEWS = ("stablehlo.reshape", "stablehlo.bitcast_convert")


def input_alignments(module: Any) -> tuple[int, ...]:
    def only_kernels_read(value: Any) -> bool:
        return all(
            op.name in ("flow.dispatch", "stablehlo.get_dimension_size")
            or (op.name in _VIEWS and only_kernels_read(op.result))
            for op in driver.users(value)
        )

    return tuple(1 if only_kernels_read(value) else _IREE_ALIGNMENT for value in driver.body(module).arguments)


def add_main_into(module: Any) -> None:
    """`main` returns new buffers, for `iree-run-module`. `main_into` also takes one for each result to go in."""
    main = driver.function(module)
    inputs, results = list(main.type.inputs), list(main.type.results)
    with ir.InsertionPoint(module.body):
        into = func.FuncOp("main_into", (inputs + [ir.Type.parse("!hal.buffer")] * len(results), results))
    outputs = [{"iree.abi.output": ir.IntegerAttr.get(ir.IndexType.get(), i)} for i in range(len(results))]
    into.arg_attrs = [ir.DictAttr.get()] * len(inputs) + [ir.DictAttr.get(attributes) for attributes in outputs]
    with ir.InsertionPoint(into.add_entry_block()):
        func.ReturnOp(func.CallOp(main, list(into.arguments)[: len(inputs)]).results)
