"""Copying another producer's StableHLO into the program being traced.

Calls and composites are inlined. The ops that rewrites and kernels look for are made again by our own builders, so
that they fold and come in the one form that those know.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from iree.compiler import ir

from opkiln.dialects import attributes, hlo, indexing, mlir
from opkiln.dialects.attributes import Convolution, DotDimensions, Window, precision_of
from opkiln.dialects.declare import Known
from opkiln.dialects.hlo import Tensor
from opkiln.dialects.models import calls
from opkiln.dialects.models.nodes import MAX_NESTING, MAX_NODES
from opkiln.errors import UnsupportedError, blame, require
from opkiln.signature import BFLOAT16

RESOURCES = "the module has dense_resource constants, which cannot be read; export it with dense<...> constants"
_SHAPE = Known((1,), batch=True)
# Custom calls that only annotate their operand.
_ANNOTATIONS = ("Sharding", "LayoutConstraint", "annotate_device_placement")
_COMBINERS = ("add", "multiply", "maximum", "minimum", "and", "or")
# With an open size in their result, these could make it something other than the batch.
_RESIZING = ("dynamic_pad", "dynamic_conv", "reduce_window", "set_dimension_size", "all_gather")


def operations(op: Any, depth: int = 0) -> Iterator[Any]:
    """All the ops inside one."""
    if depth > MAX_NESTING:
        raise UnsupportedError(f"nests regions more than {MAX_NESTING} deep, the limit")
    for inner in (inner.operation for region in op.regions for block in region for inner in block):
        yield inner
        yield from operations(inner, depth + 1)


def _functions(module: Any) -> dict[str, Any]:
    found = [op for op in module.body if op.operation.name == "func.func" and len(op.regions[0].blocks)]
    return {op.attributes["sym_name"].value: op for op in found}


def entry(module: Any) -> Any:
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


def splice(module: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
    functions, main = _functions(module), entry(module).attributes["sym_name"].value
    bodies = {name: list(operations(function.operation)) for name, function in functions.items()}
    called = {name: [callee for callee in map(_callee, ops) if callee in functions] for name, ops in bodies.items()}
    sizes, problems = calls.measure(called, {name: len(ops) for name, ops in bodies.items()})
    if problems or sizes[main] > MAX_NODES:
        raise UnsupportedError(min(problems.values(), default=f"its calls expand past {MAX_NODES} ops, the limit"))
    return _Splicer(functions).block(functions[main].regions[0], arguments, {}, 0, nested=False)


def _callee(op: Any) -> str | None:
    key = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.name)
    return str(op.attributes[key].value) if key else None


class _Splicer:
    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions
        # For a broadcast, what it repeats, in the same rank. Arithmetic on such constants then folds.
        self._repeats: dict[Tensor, Tensor] = {}

    def block(
        self, region: Any, arguments: Sequence[Tensor], values: dict[Any, Tensor], depth: int, nested: bool
    ) -> list[Tensor]:
        """Emit a region's ops, and give what it returns. `values` holds what it may use from outside."""
        require(len(region.blocks) == 1, "branches between blocks are not StableHLO")
        require(depth <= MAX_NESTING, f"nests calls and regions more than {MAX_NESTING} deep, the limit")
        values.update(zip(region.blocks[0].arguments, arguments, strict=True))
        *steps, end = (op.operation for op in region.blocks[0])

        def operands(op: Any) -> list[Tensor]:
            # A constant is made at its first use, which must not be inside a region if there are uses after it.
            xs = [values[value] for value in op.operands]
            return [hlo.constant(x.array) if nested and x.array is not None else x for x in xs]

        for op in steps:
            if callee := _callee(op):
                require(callee in self._functions, f"function {callee!r} has no body")
                results = self.block(self._functions[callee].regions[0], operands(op), {}, depth + 1, nested)
            else:
                name = op.location.name_str if isinstance(op.location, ir.NameLoc) else op.name
                with blame(op.name), ir.Location.name(name):
                    results = self._emit(op, operands(op), values, depth, nested)
            values.update(zip(op.results, results, strict=True))
        return operands(end)

    def _emit(self, op: Any, xs: list[Tensor], values: dict[Any, Tensor], depth: int, nested: bool) -> list[Tensor]:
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
        if not nested and len(likes) == 1 and (result := self._rebuilt(op, kind, xs, likes[0])) is not None:
            if result.shape != likes[0].shape:
                raise UnsupportedError(f"gives {result}, where its type says {likes[0]}")
            return [result]
        if kind in _RESIZING and any(None in like.shape for like in likes):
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
                results = self.block(region, list(map(typed, block.arguments)), values, depth + 1, nested=True)
                ir.Operation.create("stablehlo.return", [], [x.value for x in results])
        return [typed(value) for value in copy.results]

    def _rebuilt(self, op: Any, kind: str, xs: list[Tensor], like: Tensor) -> Tensor | None:
        if kind in ("dynamic_broadcast_in_dim", "dynamic_reshape", "dynamic_iota"):
            if _SHAPE(xs[-1]) != like.shape:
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
        if build := _elementwise(op, kind, like):
            return self._repeated(build(*(self._repeats.get(x, x) for x in xs)), like)
        moved = _moved(op, kind, xs, like)
        return _reduced(op, kind, xs, like) if moved is None else moved

    def _repeated(self, small: Tensor, like: Tensor) -> Tensor:
        result = indexing.broadcast_to(small, like.shape)
        self._repeats[result] = small
        return result


def _custom_call(op: Any, xs: list[Tensor]) -> list[Tensor]:
    target = op.attributes["call_target_name"].value
    if target == "shape_assertion" and xs and not len(op.results):
        rule = op.attributes["error_message"].value if "error_message" in op.attributes else "a shape assertion fails"
        for index, x in enumerate(xs[1:]):
            rule = rule.replace(f"{{{index}}}", str(x.array))
        require(xs[0].array is None or xs[0].array.all(), rule)
        return []
    if target in _ANNOTATIONS and [v.type for v in op.operands] == [v.type for v in op.results]:
        return xs
    raise UnsupportedError(f"calls {target!r}, which is code outside the module")


def _elementwise(op: Any, kind: str, like: Tensor) -> Callable[..., Tensor] | None:
    if kind in hlo.UNARY or kind in hlo.BINARY:
        return partial(hlo.unary if kind in hlo.UNARY else hlo.binary, kind)
    if kind == "compare":
        direction = attributes.enum_case(op.attributes["comparison_direction"])
        is_total = (
            "compare_type" in op.attributes and attributes.enum_case(op.attributes["compare_type"]) == "TOTALORDER"
        )
        return None if is_total else lambda a, b: hlo.compare(a, direction, b)
    if kind == "clamp":
        return lambda low, x, high: hlo.clip(x, low, high)
    return hlo.select if kind == "select" else partial(hlo.convert, dtype=like.dtype) if kind == "convert" else None


def _moved(op: Any, kind: str, xs: list[Tensor], like: Tensor) -> Tensor | None:
    def listed(*names: str) -> list[tuple[int, ...]]:
        return [tuple(op.attributes[name]) for name in names]

    match kind:
        case "reshape":
            return hlo.reshape(xs[0], like.shape)
        case "transpose":
            return hlo.transpose(xs[0], *listed("permutation"))
        case "reverse":
            return hlo.reverse(xs[0], *listed("dimensions"))
        case "concatenate":
            return hlo.concatenate(xs, op.attributes["dimension"].value)
        case "get_dimension_size":
            return indexing.extent(xs[0].shape[op.attributes["dimension"].value])
        case "pad":
            low, high, interior = listed("edge_padding_low", "edge_padding_high", "interior_padding")
            return hlo.pad(xs[0], tuple(zip(low, high, strict=True)), xs[1], interior)
        case "slice" | "real_dynamic_slice":
            bounds: Any = (
                listed("start_indices", "limit_indices", "strides") if kind == "slice" else map(_SHAPE, xs[1:])
            )
            parts = {axis: part for axis, part in enumerate(zip(*bounds, strict=True)) if part != (0, None, 1)}
            if any(None in part for part in parts.values()):
                raise UnsupportedError("depends on the open batch; give the batch a size")
            for axis, (start, stop, step) in parts.items():
                require(0 <= start <= stop <= xs[0].size(axis) and step > 0, f"leaves axis {axis} of {xs[0]}")
            return hlo.slice(xs[0], {axis: range(*part) for axis, part in parts.items()})
    return None


def _reduced(op: Any, kind: str, xs: list[Tensor], like: Tensor) -> Tensor | None:
    if kind == "dot":
        return hlo.dot(xs[0], xs[1], DotDimensions((), (), (xs[0].ndim - 1,), (0,)), like.dtype, precision_of(op))
    if kind == "dot_general":
        numbers = DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
        return hlo.dot(xs[0], xs[1], numbers, like.dtype, precision_of(op))
    if kind == "convolution":
        conv = Convolution.from_op(op)
        flags = list(op.attributes["window_reversal"]) if "window_reversal" in op.attributes else []
        flipped = tuple(axis for axis, flag in zip(conv.dimensions.rhs.spatial, flags, strict=False) if flag)
        return hlo.convolution(xs[0], hlo.reverse(xs[1], flipped), conv, like.dtype)
    if kind not in ("reduce", "reduce_window") or (combiner := _combiner(op, xs, like)) is None:
        return None
    if kind == "reduce":
        return hlo.reduce(xs[0], combiner, tuple(sorted(op.attributes["dimensions"])))
    taps = tuple(op.attributes["window_dimensions"])
    window = Window.from_op(op, like.ndim, "base_dilations", "window_dilations")
    opens = [axis for axis, size in enumerate(xs[0].shape) if size is None]
    slides = any(taps[axis] > 1 for axis in opens) or window.along(opens) != Window.dense(len(opens))
    return None if slides else hlo.reduce_window(xs[0], combiner, taps, window)


def _combiner(op: Any, xs: list[Tensor], like: Tensor) -> str | None:
    """The one op that a reduction applies, if it starts from that op's identity."""
    block = op.regions[0].blocks[0]
    step, *rest = (inner.operation for inner in block)
    name = str(step.name).removeprefix("stablehlo.")
    is_plain = len(rest) == 1 and set(step.operands) == set(block.arguments) and [*rest[0].operands] == [*step.results]
    if not is_plain or name not in _COMBINERS or xs[0].dtype != like.dtype or xs[1].array is None:
        return None
    if name == "and" and like.dtype.kind != "b":
        return None
    return name if xs[1].array == hlo.identity_of(name, like.dtype) else None
