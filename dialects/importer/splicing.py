"""Copying another producer's StableHLO into the program being traced.

Calls and composites are inlined. Most ops are made again by our own builders, so that they fold, come in the one form
that rewrites and kernels know, and give XLA's results where the specification leaves them open.
Shapes are inferred by those builders too: an open size in a type says nothing.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from opkiln.dialects.importer import calls, rebuilding, windows
from opkiln.dialects.importer.nodes import MAX_NESTING, MAX_NODES
from opkiln.dialects.stablehlo import attributes, checks, hlo, indexing, mlir, regions, scattering, size_rules
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.sizes import (
    BATCH,
    OpenSizeError,
    Shape,
    Symbolic,
    allows,
    equal,
    is_fixed,
    product,
    variable,
)
from opkiln.dialects.stablehlo.tensor import CONTROL_FLOW, Tensor
from opkiln.errors import UnsupportedError, blame, require
from opkiln.signature import BFLOAT16, DType, TensorSpec

RESOURCES = "the module has dense_resource constants, which cannot be read; export it with dense<...> constants"
# Custom calls that only annotate their operand.
_ANNOTATIONS = ("Sharding", "LayoutConstraint", "annotate_device_placement")
# What IREE compiles as it stands. Any other op is either made again or refused.
_COPIED_IF_OPEN = {
    *("compare", "complex", "bitcast_convert", "reduce_precision", "is_finite", "cbrt", "tan"),
    *("count_leading_zeros", "popcnt", "map", "reduce", "sort"),
}
_COPIED = {
    *_COPIED_IF_OPEN,
    *hlo.UNARY,
    *hlo.BINARY,
    *("select", "clamp", "broadcast_in_dim", "broadcast", "reshape", "gather", "torch_index_select"),
    *("dynamic_slice", "dynamic_update_slice", "reduce_window", "einsum"),
    *("batch_norm_inference", "batch_norm_training", "batch_norm_grad", "rng", "rng_bit_generator"),
}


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


def declared(value: Any) -> TensorSpec:
    """The shape and dtype that an IR value's type gives."""
    try:
        return TensorSpec(mlir.shape_of(value.type), mlir.dtype_of(value.type))
    except (AttributeError, KeyError, ValueError):
        advice = "; lower it without quantized types" * ("!quant." in str(value.type))
        raise UnsupportedError(f"a value of type {value.type} is not supported{advice}") from None


def may_be(x: Tensor, spec: TensorSpec) -> bool:
    pairs = zip(spec.shape, x.shape, strict=False)
    fits = all(size in (None, own) or isinstance(own, Symbolic) for size, own in pairs)
    return fits and (x.dtype, x.ndim) == (spec.dtype, len(spec.shape))


def _as_declared(x: Tensor, value: Any) -> Tensor:
    """`x` with each size that the value's type fixes. What MLIR has verified of the module then holds for our copy."""
    if not may_be(x, spec := declared(value)):
        raise UnsupportedError(f"gives {x}, where its type says {spec}")
    return regions.of_shape(
        x, tuple(own if size is None else size for size, own in zip(spec.shape, x.shape, strict=True))
    )


def _is_fixed(op: Operation) -> bool:
    return all(value.type.has_static_shape for value in (*op.operands, *op.results))


def splice(module: Module, arguments: Sequence[Tensor]) -> list[Tensor]:
    functions, main = _functions(module), entry(module).attributes["sym_name"].value
    bodies = {name: list(operations(function.operation)) for name, function in functions.items()}
    called = {name: [callee for callee in map(_callee, ops) if callee in functions] for name, ops in bodies.items()}
    sizes, problems = calls.measure(called, {name: len(ops) for name, ops in bodies.items()})
    if problems or sizes[main] > MAX_NODES:
        raise UnsupportedError(min(problems.values(), default=f"its calls expand past {MAX_NODES} ops, the limit"))
    return _Splicer(functions).block(functions[main].regions[0], arguments, {}, 0, on_scalars=False)


def _callee(op: Operation) -> str | None:
    if op.name == "stablehlo.custom_call":
        called = list(op.attributes["called_computations"]) if "called_computations" in op.attributes else []
        return str(called[0].value) if called else None
    key = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.name)
    return str(op.attributes[key].value) if key else None


class _Splicer:
    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions
        # For a broadcast, what it repeats, in the same rank. Arithmetic on such constants then folds.
        self._repeats: dict[Tensor, Tensor] = {}
        # For a sum, its terms. The size of a slice at a run-time place is one of those of its end.
        self._terms: dict[Tensor, list[Tensor]] = {}

    def block(
        self, region: Any, arguments: Sequence[Tensor], values: dict[Any, Tensor], depth: int, on_scalars: bool
    ) -> list[Tensor]:
        """Emit a region's ops, and give what it returns. `values` holds what it may use from outside.

        A region `on_scalars`, such as a reduction's, becomes the inner loop of a kernel.
        """
        require(len(region.blocks) == 1, "branches between blocks are not StableHLO")
        require(depth <= MAX_NESTING, f"nests calls and regions more than {MAX_NESTING} deep, the limit")
        *steps, end = (op.operation for op in region.blocks[0])

        def define(originals: Sequence[Any], xs: Sequence[Tensor]) -> None:
            require(len(xs) == len(originals), f"has {len(xs)} values, where its type says {len(originals)}")
            values.update((value, _as_declared(x, value)) for value, x in zip(originals, xs, strict=True))

        def operands(op: Operation) -> list[Tensor]:
            xs = [values[value] for value in op.operands]
            if on_scalars and any(x.symbolic is not None for x in xs):
                raise OpenSizeError("uses an open size inside a reduction, a sort or a map")
            # A constant is made at its first use, which must not be inside a region if there are uses after it.
            return [hlo.constant(x.array) if on_scalars and x.array is not None else x for x in xs]

        define(region.blocks[0].arguments, arguments)
        for op in steps:
            if op.name == "stablehlo.composite" and op.attributes["name"].value == checks.CHECK and not depth:
                define(op.results, checks.copy(op, operands(op)))
            elif op.name != "stablehlo.custom_call" and (callee := _callee(op)):
                define(op.results, self._call(callee, operands(op), depth, on_scalars))
            else:
                name = op.location.name_str if isinstance(op.location, ir.NameLoc) else op.name
                with blame(op.name), size_rules.blaming(op.name), ir.Location.name(name):
                    define(op.results, self._emit(op, operands(op), values, depth, on_scalars))
        return operands(end)

    def _region_of(self, callee: str) -> Any:
        require(callee in self._functions, f"function {callee!r} has no body")
        return self._functions[callee].regions[0]

    def _call(self, callee: str, xs: list[Tensor], depth: int, on_scalars: bool) -> list[Tensor]:
        def run(xs: list[Tensor]) -> list[Tensor]:
            return self.block(self._region_of(callee), xs, {}, depth + 1, on_scalars)

        return (callee.startswith("divmod") and rebuilding.divided_sizes(xs, run)) or run(xs)

    def _emit(
        self, op: Operation, xs: list[Tensor], values: dict[Any, Tensor], depth: int, on_scalars: bool
    ) -> list[Tensor]:
        dialect, _, kind = op.name.partition(".")
        if dialect != "stablehlo":
            raise UnsupportedError("is not a StableHLO op")
        specs = [declared(value) for value in op.results]

        def body(region: Any) -> regions.Body:
            return lambda arguments: self.block(region, arguments, values, depth + 1, kind not in CONTROL_FLOW)

        if kind == "custom_call":
            return self._custom_call(op, xs, depth)
        if kind == "constant":
            return [_constant(op, specs[0])]
        if kind == "optimization_barrier" and not on_scalars:
            return list(map(hlo.barrier, xs))
        if kind == "scatter":
            return [_scatter(op, xs, body(op.regions[0]))]
        if kind == "while":
            return regions.loop(xs, *(_with_invariants(op, xs, body(region)) for region in op.regions))
        if kind in CONTROL_FLOW:
            return regions.branch(kind, xs[0], list(map(body, op.regions)))
        is_rebuilt = len(specs) == 1 and (not on_scalars or kind == "convert")
        if is_rebuilt and (result := self._rebuilt(op, kind, xs, specs[0])) is not None:
            return [result]
        if kind == "reduce_window" and not _is_fixed(op):
            return windows.reduce_window(xs, *windows.read(op, xs[0].ndim), op.regions[0], body(op.regions[0]))
        if kind not in _COPIED:
            raise UnsupportedError("is not supported" + " inside a reduction, a sort or a map" * on_scalars)
        xs, shapes = (xs, [y.type.shape for y in op.results]) if _is_fixed(op) else _shapes(op, kind, xs)
        # Our own attributes vouch for what we have worked out or checked, so those of a file count for nothing.
        attrs = {name: op.attributes[name] for name in op.attributes if not name.startswith("opkiln.")}
        likes = [Tensor(tuple(shape), spec.dtype) for shape, spec in zip(shapes, specs, strict=True)]
        copy = regions.operation(kind, xs, likes, attrs, len(op.regions))
        for region, new in zip(op.regions, copy.regions, strict=True):
            regions.fill(new, regions.scalars([declared(x).dtype for x in region.blocks[0].arguments]), body(region))
        return [Tensor(like.shape, like.dtype, value) for like, value in zip(likes, copy.results, strict=True)]

    def _rebuilt(self, op: Operation, kind: str, xs: list[Tensor], spec: TensorSpec) -> Tensor | None:
        if kind.removeprefix("dynamic_") in ("broadcast_in_dim", "reshape", "iota"):
            shape: Any = rebuilding.shape_in(xs[-1]) if kind.startswith("dynamic_") else spec.shape
            return self._shaped(op, kind.removeprefix("dynamic_"), xs, shape, spec.dtype)
        if build := rebuilding.elementwise(op, kind, spec.dtype):
            shape = hlo.broadcast_shape(*(x.shape for x in xs))
            y = self._repeated(build(*(self._repeats.get(x, x) for x in xs)), shape)
            if kind == "add":
                self._terms[y] = xs
            return y
        if kind == "real_dynamic_slice" and xs[1].as_sizes() is None:
            lengths = [x for x in self._terms.get(xs[2], ()) if x is not xs[1]]
            return rebuilding.slice_at(xs[0], xs[1], lengths[0] if len(lengths) == 1 else None, xs[3], spec)
        result = rebuilding.moved(op, kind, xs, spec.dtype)
        if result is None and not _is_fixed(op):
            result = rebuilding.indexed(op, kind, xs)
        return rebuilding.reduced(op, kind, xs, spec.dtype) if result is None else result

    def _shaped(self, op: Operation, kind: str, xs: list[Tensor], shape: Shape, dtype: DType) -> Tensor:
        if kind == "iota":
            return indexing.broadcast_to(indexing.places(shape, op.attributes["iota_dimension"].value, dtype), shape)
        if kind == "reshape":
            require(allows(equal(product(xs[0].shape), product(shape))), f"cannot reshape {xs[0]} to {list(shape)}")
            return hlo.reshape(xs[0], shape)
        axes = list(op.attributes["broadcast_dimensions"])
        source = hlo.transpose(self._repeats.get(xs[0], xs[0]), np.argsort(axes).tolist())
        if source.is_open:
            return hlo.broadcast(source, shape, tuple(sorted(axes)))
        sizes = dict(zip(sorted(axes), source.shape, strict=True))
        require(
            all(size in (1, shape[a]) or not is_fixed([shape[a]]) for a, size in sizes.items()),
            f"cannot broadcast {source}",
        )
        return self._repeated(hlo.reshape(source, tuple(sizes.get(axis, 1) for axis in range(len(shape)))), shape)

    def _repeated(self, small: Tensor, shape: Shape) -> Tensor:
        result = indexing.broadcast_to(small, shape)
        self._repeats[result] = small
        return result

    def _custom_call(self, op: Operation, xs: list[Tensor], depth: int) -> list[Tensor]:
        target = op.attributes["call_target_name"].value
        if target == "shape_assertion" and xs and not len(op.results):
            rule = (
                op.attributes["error_message"].value if "error_message" in op.attributes else "a shape assertion fails"
            )
            _assert_shapes(xs[0], rule, xs[1:])
            return []
        if target in _ANNOTATIONS and [v.type for v in op.operands] == [v.type for v in op.results]:
            return xs
        if target == "stablehlo.dynamic_top_k" and len(xs) == 2:
            return rebuilding.top_k(*xs)
        if target == "stablehlo.dynamic_reduce_window" and len(xs) > 5 and (callee := _callee(op)):
            region = self._region_of(callee)
            xs, (taps, window) = xs[:-5], windows.read_dynamic(xs[0].ndim, *map(rebuilding.sizes_in, xs[-5:]))
            return windows.reduce_window(
                xs, taps, window, region, lambda ys: self.block(region, ys, {}, depth + 1, True)
            )
        raise UnsupportedError(f"calls {target!r}, which is code outside the module")


def _constant(op: Operation, spec: Any) -> Tensor:
    if spec.dtype.kind != "c":
        if not isinstance(op.attributes["value"], ir.DenseElementsAttr):
            raise UnsupportedError(RESOURCES)
        if spec.dtype != BFLOAT16:
            return hlo.constant(np.asarray(memoryview(op.attributes["value"])))
    # The bindings cannot read complex or bfloat16 values, so those constants are copied unseen.
    copy = op.clone()
    copy.location = ir.Location.current
    for name in set(op.attributes) - {"value"}:
        del copy.attributes[name]
    return Tensor(spec.shape, spec.dtype, copy.result)


def _scatter(op: Operation, xs: list[Tensor], body: regions.Body) -> Tensor:
    if len(xs) != 3 or declared(op.result).dtype != xs[0].dtype:
        raise UnsupportedError("is supported only on one tensor, whose dtype the result has")
    numbers = attributes.ScatterDimensions.from_text(str(op.attributes["scatter_dimension_numbers"]))
    return scattering.scatter(xs[0], xs[1], xs[2], numbers, lambda old, new: body([old, new])[0])


def _with_invariants(loop: Operation, initial: list[Tensor], body: regions.Body) -> regions.Body:
    """Open sizes that a loop only passes on stay known inside it."""
    block = loop.regions[1].blocks[0]
    pairs = zip(initial, block.arguments, list(block)[-1].operands, strict=True)
    known = {i: x for i, (x, before, after) in enumerate(pairs) if x.symbolic is not None and before == after}
    return lambda xs: body([known.get(i, x) for i, x in enumerate(xs)])


def _shapes(op: Operation, kind: str, xs: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
    """For an op that is copied though its type leaves sizes open: operands that agree, and its results' shapes."""
    if kind not in _COPIED_IF_OPEN:
        raise UnsupportedError("is supported only where its type fixes all sizes")
    count = len(xs) // 2 if kind == "reduce" else len(xs)
    shape = regions.common_shape(xs[:count])
    xs = [hlo.conform(x, shape) for x in xs[:count]] + xs[count:]
    if kind == "reduce":
        shape = tuple(size for axis, size in enumerate(shape) if axis not in list(op.attributes["dimensions"]))
    if kind == "bitcast_convert" and (wide := xs[0].dtype.itemsize) != (narrow := declared(op.result).dtype.itemsize):
        if wide < narrow:
            xs = [regions.of_shape(xs[0], (*shape[:-1], narrow // wide))]
        shape = (*shape, wide // narrow) if wide > narrow else shape[:-1]
    return xs, [shape] * len(op.results)


def _assert_shapes(holds: Tensor, rule: str, shown: list[Tensor]) -> None:
    numbers = {
        f"{{{i}}}": "?" if (known := x.as_sizes()) is None or x.ndim else known.item() for i, x in enumerate(shown)
    }
    parts = [numbers.get(part, part) for part in re.split(r"(\{\d+\})", rule)]
    if holds.symbolic is None or holds.ndim:
        checks.require_all(holds, "".join(map(str, parts)))
    # JAX wants each size to be at least 1, but an open batch may be 0.
    elif holds.symbolic.item() != (variable(BATCH) >= 1):
        size_rules.add(holds.symbolic.item(), tuple(x if isinstance(x, Symbolic) else str(x) for x in parts))
