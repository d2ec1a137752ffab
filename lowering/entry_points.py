"""The functions that a compiled module exports, and what they assume of their arguments."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func

from opkiln.dialects.stablehlo import mlir
from opkiln.dialects.stablehlo.mlir import Module
from opkiln.lowering.rewrites import driver

# IREE's own code assumes this of every buffer. Generated kernels assume nothing.
_IREE_ALIGNMENT = 64
# The runtime reuses a block of up to 64 MiB. It maps a larger one anew at each call, which can triple the time.
_POOLED_BYTES = 48 << 20
# These cut a call into several submissions, and IREE's placing of those in one workspace is experimental.
_ON_THE_HOST = ("while", "if", "case", "dynamic_slice", "dynamic_update_slice")
_CANCELLED, INVALID_ARGUMENT, _FAILED_PRECONDITION = 1, 3, 9  # Three of IREE's status codes.
_VIEWS = ("stablehlo.reshape", "stablehlo.bitcast_convert")


def input_alignments(module: Module) -> tuple[int, ...]:
    def only_kernels_read(value: Any) -> bool:
        return all(
            op.name in ("flow.dispatch", "tensor.dim") or (op.name in _VIEWS and only_kernels_read(op.result))
            for op in driver.users(value)
        )

    return tuple(1 if only_kernels_read(value) else _IREE_ALIGNMENT for value in driver.body(module).arguments)


@contextmanager
def on_load(module: Module) -> Iterator[None]:
    """The ops made inside run as the module loads, before those of any earlier call."""
    with ir.InsertionPoint.at_block_begin(module.body):
        signature = {"function_type": ir.TypeAttr.get(ir.FunctionType.get([], []))}
        initializer = ir.Operation.create("util.initializer", attributes=signature, regions=1)
    with ir.InsertionPoint(initializer.regions[0].blocks.append()):
        yield
        mlir.create("util.return", None)


def define_variable(module: Module, name: str) -> None:
    """A 64-bit integer that starts at 0. Each loaded copy of the module has its own."""
    private = {"sym_name": ir.StringAttr.get(name), "sym_visibility": ir.StringAttr.get("private")}
    changing = {"is_mutable": ir.UnitAttr.get(), "initial_value": mlir.integer(0)}
    with ir.InsertionPoint.at_block_begin(module.body):
        mlir.create("util.global", None, type=ir.TypeAttr.get(ir.IntegerType.get_signless(64)), **private, **changing)


def store(name: str, value: Any) -> None:
    mlir.create("util.global.store", None, value, **{"global": ir.FlatSymbolRefAttr.get(name)})


def load(name: str, type_: Any) -> Any:
    return mlir.create("util.global.load", type_, **{"global": ir.FlatSymbolRefAttr.get(name)})


def fail_unless(condition: Any, status: int, message: str) -> None:
    word = ir.IntegerType.get_signless(32)
    outcome = arith.select(condition, arith.constant(word, 0), arith.constant(word, status))
    mlir.create("util.status.check_ok", None, outcome, message=ir.StringAttr.get(message))


def ask_device(category: str, key: str, default: Any) -> Any:
    device = mlir.create("hal.devices.get", ir.Type.parse("!hal.device"), arith.constant(ir.IndexType.get(), 0))
    question = {"category": ir.StringAttr.get(category), "key": ir.StringAttr.get(key), "default_value": default}
    types = [ir.IntegerType.get_signless(1), default.type]
    return ir.Operation.create("hal.device.query", types, [device], question).results[1]


def add_processor_check(module: Module, arch: str, features: Sequence[str]) -> None:
    """Make the module refuse to load, under any runner, on a processor that lacks one of `features`.

    IREE itself checks only the machine. Call this last: initializers run in order, and others may run kernels.
    """
    if not features:
        return
    with on_load(module):
        for feature in features:
            # IREE has no name for the few features that every such machine has, so those pass.
            is_there = ask_device("hal.cpu", feature, ir.BoolAttr.get(True))
            message = f"the module was compiled for {arch}, but this processor lacks {feature}"
            fail_unless(is_there, _FAILED_PRECONDITION, message)


def add_stop_loops(module: Module) -> None:
    """Another thread may call `stop_loops`. From then on, each loop fails as it is about to make a step."""
    if not (loops := driver.loops(module)):
        return
    long, flag = ir.IntegerType.get_signless(64), "stopped"
    define_variable(module, flag)
    with ir.InsertionPoint(module.body):
        stop = func.FuncOp("stop_loops", ([], []))
    with ir.InsertionPoint(stop.add_entry_block()):
        store(flag, arith.constant(long, 1))
        func.ReturnOp([])
    for loop in loops:
        with ir.InsertionPoint.at_block_begin(loop.regions[1].blocks[0]):
            goes_on = arith.cmpi(arith.CmpIPredicate.eq, load(flag, long), arith.constant(long, 0))
            fail_unless(goes_on, _CANCELLED, "the loop was stopped")


def add_main_into(module: Module, workspace: bool) -> None:
    """`main` returns new buffers, for `iree-run-module`. `main_into` also takes one for each result to go in.

    With `workspace`, it takes one more for the values in between, and IREE adds a function that gives its size.
    """
    main = driver.function(module)
    inputs, results = list(main.type.inputs), list(main.type.results)
    roles = [{"iree.abi.output": ir.IntegerAttr.get(ir.IndexType.get(), i)} for i in range(len(results))]
    roles += [{"iree.abi.transients": ir.UnitAttr.get()}] * workspace
    with ir.InsertionPoint(module.body):
        into = func.FuncOp("main_into", (inputs + [ir.Type.parse("!hal.buffer")] * len(roles), results))
    into.arg_attrs = [ir.DictAttr.get()] * len(inputs) + [ir.DictAttr.get(role) for role in roles]
    with ir.InsertionPoint(into.add_entry_block()):
        func.ReturnOp(func.CallOp(main, list(into.arguments)[: len(inputs)]).results)


def needs_a_workspace(module: Module) -> bool:
    *ops, end = (op.operation for op in driver.body(module).operations)
    if any(driver.kind(op) in _ON_THE_HOST for op in ops):
        return False
    made = [op for op in ops if op.name not in (*_VIEWS, "stablehlo.constant", "flow.tensor.reshape")]
    types = [y.type for op in made for y in op.results if y not in end.operands]
    sizes = (
        math.prod(math.inf if size is None else size for size in mlir.shape_of(t)) * mlir.dtype_of(t).itemsize
        for t in types
        if isinstance(t, ir.RankedTensorType) and 0 not in t.shape
    )
    return sum(sizes) > _POOLED_BYTES
