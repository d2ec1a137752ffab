"""Open sizes in a compiled module. The host works them out from the arguments' shapes, before any kernel runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, flow, func
from iree.compiler.dialects import tensor as tensor_dialect

from opkiln.dialects.stablehlo import hlo, mlir, size_floats, size_rules, tensor
from opkiln.dialects.stablehlo.mlir import Module, Operation, Value
from opkiln.dialects.stablehlo.sizes import Shape, Size, Symbolic, proves, variables_of
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.lowering import entry_points
from opkiln.lowering.algorithms import indices
from opkiln.lowering.algorithms.indices import Index, Int
from opkiln.lowering.rewrites import driver
from opkiln.signature import DType


def _dimension(x: Tensor, axis: int) -> Int:
    # IREE cannot ask an unsigned tensor for a size.
    signless = hlo.bitcast(x, mlir.signed(x.dtype))
    return indices.from_index(tensor_dialect.dim(signless.value, indices.to_index(axis)))


@contextmanager
def on_host(*only: Size) -> Iterator[None]:
    """Inside `main`, lets `algorithms/indices.py` take open sizes as integers: these, or by default any."""
    places = tensor.variables(mlir.enclosing_block("func.func").owner)
    if only:
        # Reading every variable at each use takes quadratic time in a module with many inputs.
        places = {name: places[name] for name in sorted(set().union(*map(variables_of, only)))}
    with indices.extents({name: _dimension(Tensor.of(x), axis) for name, (x, axis) in places.items()}):
        yield


def index_of(size: Size) -> Value:
    """A size as a value of type `index`, for the ops of IREE and MLIR."""
    if proves(size >= 0):
        return natural(size)
    with on_host(size):
        return indices.to_index(size)


def natural(size: Size) -> Value:
    """The same for a size that the rules keep from being negative, such as that of an axis."""
    with on_host(size):
        index = indices.to_index(size)
    if not isinstance(size, Symbolic) or size.text.isidentifier():
        return index
    # IREE would copy the arithmetic into each kernel, and then fail to count its workgroups. This op it leaves outside.
    bounds = ir.ArrayAttr.get([ir.Attribute.parse(f"#util.int.assumption<umin = 0, umax = {2**53 - 1}>")])
    bounded: Value = mlir.create("util.assume.int", index.type, index, assumptions=ir.ArrayAttr.get([bounds]))
    return bounded


def open_dimensions(shape: Shape) -> list[Value]:
    return [natural(size) for size in shape if isinstance(size, Symbolic)]


def compute_on_host(module: Module) -> None:
    """Make each tensor of open sizes from scalars. IREE would use kernels for it, and then wait for them."""
    for op in list(driver.ops(driver.body(module), nested=True)):
        if driver.kind(op) in ("dynamic_broadcast_in_dim", "dynamic_iota"):
            with ir.InsertionPoint(op), op.location:
                op.operands[len(op.operands) - 1] = _as_indices(driver.operands(op)[-1])
    driver.drop_dead_ops(module)
    has_control_flow = any(
        driver.kind(op) in tensor.CONTROL_FLOW for op in driver.ops(driver.body(module), nested=False)
    )
    for op in list(driver.ops(driver.body(module), nested=True)):
        if tensor.VALUES in op.attributes:
            x = driver.result(op)
            assert x.symbolic is not None
            with ir.InsertionPoint(op), op.location, on_host(*x.symbolic.flat):
                elements = [_as_element(Int(indices.raw(size)), x.dtype) for size in x.symbolic.flat]
                made = _from_scalars(elements, op.result.type)
                # IREE makes such a tensor again for each use, and forgets to schedule some of those that follow a loop.
                op.result.replace_all_uses_with(_hidden(made) if has_control_flow else made)
            op.erase()
    driver.drop_dead_ops(module)


def _hidden(value: Value) -> Any:
    return mlir.create("util.optimization_barrier", value.type, value)


def _from_scalars(elements: list[Value], type_: Any) -> Any:
    if len(elements) == 1:
        return flow.tensor_splat(type_, elements[0], [])
    # With more axes than one, IREE stores each element over several places. It would merge any reshape into
    # `tensor.from_elements`, and so that op is of no use.
    flat = flow.tensor_splat(ir.RankedTensorType.get([len(elements)], type_.element_type), elements[0], [])
    for place, element in enumerate(elements[1:], 1):
        flat = mlir.create(
            "flow.tensor.store",
            flat.type,
            element,
            flat,
            indices.to_index(place),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get([1, 1, 0, 1]),
        )
    return flow.tensor_reshape(type_, flat, [], [])


def _as_indices(x: Tensor) -> Value:
    listed = x.as_sizes()
    assert listed is not None
    vector = ir.RankedTensorType.get(x.shape, ir.IndexType.get())
    made: Value = tensor_dialect.from_elements(vector, list(map(natural, listed.tolist())))
    return made


def _as_element(word: Int, dtype: DType) -> Value:
    if dtype == np.float32:
        # The sign and the exponent's first bit stay in front, and the exponent's next three bits are dropped.
        word = Int(indices.raw(word // 2**62 * 2**30 + word // 2**size_floats.EXTRA_BITS % 2**30))
    bits = mlir.element_type(dtype if dtype.kind == "b" else np.dtype(f"i{dtype.itemsize}"))
    narrow = word.value if dtype.itemsize == 8 else arith.trunci(bits, word.value)
    element: Value = arith.bitcast(mlir.element_type(dtype), narrow) if dtype.kind == "f" else narrow
    return element


def add_checks(module: Module) -> None:
    """Make `main` refuse sizes that do not fit, under any runner. Call this once `main` has just its own results."""
    main, body = driver.function(module), driver.body(module)
    if not tensor.variables(main):
        return
    rules, first = size_rules.read(main), body.operations[0]
    results = [size for y in list(body.operations)[-1].operands for size in tensor.shape_of(y)]
    with ir.InsertionPoint(first), on_host():
        for place, x in enumerate(map(Tensor.of, body.arguments)):
            for axis, size in enumerate(x.shape):
                if isinstance(size, Symbolic):
                    own = _dimension(x, axis)
                    fits = indices.less(0, own) if axis else indices.within(own - size, 1)
                    demand = "must be at least 1" if axis else "must be the same batch as in the inputs before it"
                    _fail_unless(fits, f"axis {axis} of input {place} {demand}")
        for condition, message in rules:
            _fail_unless(indices.holds(condition), "".join(map(str, message)))
    _define_result_sizes(module, [size for size in results if isinstance(size, Symbolic)])


def _fail_unless(condition: indices.Condition, message: str) -> None:
    assert isinstance(condition, indices.Flag)
    # IREE fails to compile a check that it finds, late, to hold always.
    entry_points.fail_unless(_hidden(condition.value), entry_points.INVALID_ARGUMENT, message)


@contextmanager
def function_of_sizes(module: Module, name: str, results: int) -> Iterator[Operation]:
    """Emit into a new function that takes the open sizes, and must return that many integers."""
    names = list(tensor.variables(driver.function(module)))
    with ir.InsertionPoint(module.body):
        function = func.FuncOp(name, tuple([indices.word_type()] * n for n in (len(names), results)))
    body = function.add_entry_block()
    with ir.InsertionPoint(body), indices.extents(dict(zip(names, map(Int, body.arguments), strict=True))):
        yield function


def _define_result_sizes(module: Module, results: list[Symbolic]) -> None:
    """Our runtime asks this before a call with new sizes. docs/modules.md says what it takes and gives."""
    rules = size_rules.read(driver.function(module))
    shown = list(dict.fromkeys(part for _, message in rules for part in message if not isinstance(part, str)))
    listed: list[Size] = [*results, *shown]
    messages: Any = [
        [part if isinstance(part, str) else 1 + listed.index(part) for part in message] for _, message in rules
    ]
    with function_of_sizes(module, "result_sizes", 1 + len(listed)) as function:
        function.attributes["iree.reflection"] = ir.DictAttr.get({"rules": mlir.json_attribute(messages)})
        broken: Index = 0
        for number, (condition, _) in reversed(list(enumerate(rules, 1))):
            broken = indices.choose(indices.holds(condition), broken, number)
        func.ReturnOp([indices.raw(word) for word in (broken, *listed)])


def forget(module: Module) -> None:
    """IREE has no use for our attributes, and they would keep it from merging like kernels."""
    main = driver.function(module)
    for op in [main.operation, *driver.ops(driver.body(module), nested=True)] if tensor.variables(main) else ():
        for name in (tensor.SHAPES, size_rules.RULES):
            if name in op.attributes:
                del op.attributes[name]
