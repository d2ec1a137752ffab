"""Copying another producer's StableHLO into the program being traced.

Calls and composites are inlined. Most ops are made again by our own builders, so that they fold, come in the one form
that rewrites and kernels know, and give XLA's results where the specification leaves them open.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from opkiln.dialects.importer import calls, rebuilding
from opkiln.dialects.importer.nodes import MAX_NESTING, MAX_NODES
from opkiln.dialects.stablehlo import attributes, checks, hlo, indexing, mlir, scattering
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.tensor import CONTROL_FLOW, Tensor
from opkiln.errors import UnsupportedError, blame, require
from opkiln.signature import BFLOAT16

RESOURCES = "the module has dense_resource constants, which cannot be read; export it with dense<...> constants"
# Custom calls that only annotate their operand.
_ANNOTATIONS = ("Sharding", "LayoutConstraint", "annotate_device_placement")
# What IREE compiles as it stands. Any other op is either made again or refused.
_COPIED = {
    *hlo.UNARY,
    *hlo.BINARY,
    *CONTROL_FLOW,
    *("constant", "compare", "select", "clamp", "complex", "bitcast_convert", "reduce_precision", "is_finite"),
    *("cbrt", "tan", "count_leading_zeros", "popcnt", "map"),
    *("broadcast_in_dim", "broadcast", "reshape", "gather", "dynamic_gather", "torch_index_select"),
    *("dynamic_slice", "dynamic_update_slice", "dynamic_pad", "reduce", "reduce_window", "sort", "einsum"),
    *("batch_norm_inference", "batch_norm_training", "batch_norm_grad", "rng", "rng_bit_generator"),
}
# With an open size in their result, these could make it something other than the batch, or IREE fails.
_FOR_FIXED_SIZES = ("dynamic_pad", "reduce_window", "reduce_precision", "batch_norm", "rng", "einsum")


def operations(op: Operation, depth: int = 0) -> Iterator[Any]:
    """All the ops inside one."""
    if depth > MAX_NESTING:
        raise UnsupportedError(f"nests regions more than {MAX_NESTING} deep, the limit")
    for inner in (inner.operation for region in op.regions for block in region for inner in block):
        yield inner
        yield from operations(inner, depth + 1)


def _functions(module: Module) -> dict[str, Any]:
    found = [op for op in module.body if op.operation.name == "func.func" and len(op.regions[0].blocks)]
    return {op.attributes["sym_name"].value: op for op in found}


def entry(module: Module) -> Any:
    functions = _functions(module)
    require("main" in functions or len(functions) == 1, f"the module has {len(functions)} functions, and no `main`")
    return functions["main"] if "main" in functions else next(iter(functions.values()))


def typed(value: Any) -> Tensor:
    """The shape and dtype of an IR value."""
    try:
        return Tensor(mlir.shape_of(value.type), mlir.dtype_of(value.type), value)
    except (AttributeError, KeyError, ValueError):
        advice = "; lower it without quantized types" * ("!quant." in str(value.type))
        raise UnsupportedError(f"a value of type {value.type} is not supported{advice}") from None


def splice(module: Module, arguments: Sequence[Tensor]) -> list[Tensor]:
    functions, main = _functions(module), entry(module).attributes["sym_name"].value
    bodies = {name: list(operations(function.operation)) for name, function in functions.items()}
    called = {name: [callee for callee in map(_callee, ops) if callee in functions] for name, ops in bodies.items()}
    sizes, problems = calls.measure(called, {name: len(ops) for name, ops in bodies.items()})
    if problems or sizes[main] > MAX_NODES:
        raise UnsupportedError(min(problems.values(), default=f"its calls expand past {MAX_NODES} ops, the limit"))
    return _Splicer(functions).block(functions[main].regions[0], arguments, {}, 0, on_scalars=False)


def _callee(op: Operation) -> str | None:
    key = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.name)
    return str(op.attributes[key].value) if key else None


class _Splicer:
    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions
        # For a broadcast, what it repeats, in the same rank. Arithmetic on such constants then folds.
        self._repeats: dict[Tensor, Tensor] = {}

    def block(
        self, region: Any, arguments: Sequence[Tensor], values: dict[Any, Tensor], depth: int, on_scalars: bool
    ) -> list[Tensor]:
        """Emit a region's ops, and give what it returns. `values` holds what it may use from outside.

        A region `on_scalars`, such as a reduction's, becomes the inner loop of a kernel.
        """
        require(len(region.blocks) == 1, "branches between blocks are not StableHLO")
        require(depth <= MAX_NESTING, f"nests calls and regions more than {MAX_NESTING} deep, the limit")
        values.update(zip(region.blocks[0].arguments, arguments, strict=True))
        *steps, end = (op.operation for op in region.blocks[0])

        def operands(op: Operation) -> list[Tensor]:
            # A constant is made at its first use, which must not be inside a region if there are uses after it.
            xs = [values[value] for value in op.operands]
            return [hlo.constant(x.array) if on_scalars and x.array is not None else x for x in xs]

        for op in steps:
            if op.name == "stablehlo.composite" and op.attributes["name"].value == checks.CHECK and not depth:
                results = checks.copy(op, operands(op))
            elif callee := _callee(op):
                require(callee in self._functions, f"function {callee!r} has no body")
                results = self.block(self._functions[callee].regions[0], operands(op), {}, depth + 1, on_scalars)
            else:
                name = op.location.name_str if isinstance(op.location, ir.NameLoc) else op.name
                with blame(op.name), ir.Location.name(name):
                    results = self._emit(op, operands(op), values, depth, on_scalars)
            values.update(zip(op.results, results, strict=True))
        return operands(end)

    def _emit(
        self, op: Operation, xs: list[Tensor], values: dict[Any, Tensor], depth: int, on_scalars: bool
    ) -> list[Tensor]:
        dialect, _, kind = op.name.partition(".")
        if dialect != "stablehlo":
            raise UnsupportedError("is not a StableHLO op")
        likes = [typed(value) for value in op.results]
        if kind == "custom_call":
            return _custom_call(op, xs)
        # The bindings cannot read complex or bfloat16 values, so those constants are copied unseen.
        if kind == "constant" and likes[0].dtype.kind != "c":
            if not isinstance(op.attributes["value"], ir.DenseElementsAttr):
                raise UnsupportedError(RESOURCES)
            if likes[0].dtype != BFLOAT16:
                return [hlo.constant(np.asarray(memoryview(op.attributes["value"])))]
        if kind == "optimization_barrier" and not on_scalars:
            return list(map(hlo.barrier, xs))
        if kind == "scatter":
            return [self._scatter(op, xs, values, depth)]
        is_rebuilt = len(likes) == 1 and (not on_scalars or kind == "convert")
        if is_rebuilt and (result := self._rebuilt(op, kind, xs, likes[0])) is not None:
            if result.shape != likes[0].shape:
                raise UnsupportedError(f"gives {result}, where its type says {likes[0]}")
            return [result]
        if kind not in _COPIED:
            raise UnsupportedError("is not supported" + " inside a reduction, a sort or a map" * on_scalars)
        if kind.startswith(_FOR_FIXED_SIZES) and any(None in like.shape for like in likes):
            raise UnsupportedError("needs fixed sizes; give the batch a size")
        operands = [x.value for x in xs]
        if not op.regions:
            copy = op.clone()
            copy.location = ir.Location.current
            for index, operand in enumerate(operands):
                copy.operands[index] = operand
            return [typed(value) for value in copy.results]
        attrs = {name: op.attributes[name] for name in op.attributes}
        copy = ir.Operation.create(op.name, [v.type for v in op.results], operands, attrs, regions=len(op.regions))
        for region, new in zip(op.regions, copy.regions, strict=True):
            block = new.blocks.append(*(value.type for value in region.blocks[0].arguments))
            with ir.InsertionPoint(block):
                results = self.block(
                    region, list(map(typed, block.arguments)), values, depth + 1, kind not in CONTROL_FLOW
                )
                ir.Operation.create("stablehlo.return", [], [x.value for x in results])
        return [typed(value) for value in copy.results]

    def _scatter(self, op: Operation, xs: list[Tensor], values: dict[Any, Tensor], depth: int) -> Tensor:
        if len(xs) != 3 or typed(op.result).dtype != xs[0].dtype:
            raise UnsupportedError("is supported only on one tensor, whose dtype the result has")

        def combine(old: Tensor, new: Tensor) -> Tensor:
            return self.block(op.regions[0], [old, new], values, depth + 1, on_scalars=True)[0]

        numbers = attributes.ScatterDimensions.from_text(str(op.attributes["scatter_dimension_numbers"]))
        return scattering.scatter(xs[0], xs[1], xs[2], numbers, combine)

    def _rebuilt(self, op: Operation, kind: str, xs: list[Tensor], like: Tensor) -> Tensor | None:
        if kind in ("dynamic_broadcast_in_dim", "dynamic_reshape", "dynamic_iota"):
            if rebuilding.SHAPE(xs[-1]) != like.shape:
                raise UnsupportedError("has an open size that is not the batch; give the batch a size")
            kind = kind.removeprefix("dynamic_")
        if kind == "broadcast_in_dim":
            axes = list(op.attributes["broadcast_dimensions"])
            source = hlo.transpose(self._repeats.get(xs[0], xs[0]), np.argsort(axes).tolist())
            sizes = dict(zip(sorted(axes), source.shape, strict=True))
            return self._repeated(hlo.reshape(source, tuple(sizes.get(axis, 1) for axis in range(like.ndim))), like)
        if kind == "iota":
            axis = op.attributes["iota_dimension"].value
            return indexing.broadcast_to(indexing.places(like.shape, axis, like.dtype), like.shape)
        if build := rebuilding.elementwise(op, kind, like):
            return self._repeated(build(*(self._repeats.get(x, x) for x in xs)), like)
        moved = rebuilding.moved(op, kind, xs, like)
        return rebuilding.reduced(op, kind, xs, like) if moved is None else moved

    def _repeated(self, small: Tensor, like: Tensor) -> Tensor:
        result = indexing.broadcast_to(small, like.shape)
        self._repeats[result] = small
        return result


def _custom_call(op: Operation, xs: list[Tensor]) -> list[Tensor]:
    target = op.attributes["call_target_name"].value
    if target == "shape_assertion" and xs and not len(op.results):
        rule = op.attributes["error_message"].value if "error_message" in op.attributes else "a shape assertion fails"
        for index, x in enumerate(xs[1:]):
            rule = rule.replace(f"{{{index}}}", "?" if x.array is None else str(x.array))
        # JAX wants each size to be at least 1, but an open batch may be 0.
        if xs[0].array is not None or "Expected value >= 1" not in rule:
            checks.require_all(xs[0], rule)
        return []
    if target in _ANNOTATIONS and [v.type for v in op.operands] == [v.type for v in op.results]:
        return xs
    raise UnsupportedError(f"calls {target!r}, which is code outside the module")
