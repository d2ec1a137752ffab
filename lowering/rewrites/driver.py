"""Applying rewrites to a module's `main`, and what rewrites need to look at it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from opkiln.dialects.stablehlo import attributes, hlo, program, regions, tensor
from opkiln.dialects.stablehlo.attributes import Convolution, Ints, Window
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.sizes import Edges, OpenSizeError, Size, proves
from opkiln.dialects.stablehlo.tensor import CONTROL_FLOW, Tensor, producer
from opkiln.errors import BackendError
from opkiln.signature import Array

Replace = Callable[[Any], Tensor | Sequence[Tensor] | None]
BROADCASTS, RESHAPES = ("broadcast_in_dim", "dynamic_broadcast_in_dim"), ("reshape", "dynamic_reshape")
SLICES, PADS = ("slice", "real_dynamic_slice"), ("pad", "dynamic_pad")
ELEMENTWISE = (*hlo.UNARY, *hlo.BINARY, "convert", "compare", "select")
_MOST_SWEEPS = 100
_NESTING = (*CONTROL_FLOW, "scf.while")


class Declined(Exception):
    """A rewrite raises this to leave an op alone, where its reason is worth knowing."""


class Remark(NamedTuple):
    """What a rewrite did with an op."""

    rewrite: str
    node: str
    reason: str | None  # Why it declined, or None if it applied.


@dataclass(frozen=True)
class Rewrite:
    """`replace` builds what should stand for an op's result, or gives None to leave the op alone."""

    ops: tuple[str, ...]
    replace: Replace
    several: bool = False  # Whether it also takes ops with several results, and gives a list for them.

    @property
    def name(self) -> str:
        return self.replace.__name__


def rewrite(*kinds: str, several: bool = False) -> Callable[[Replace], Rewrite]:
    return lambda replace: Rewrite(tuple(f"stablehlo.{name}" for name in kinds), replace, several)


def function(module: Module, name: str = "main") -> Any:
    return ir.SymbolTable(module.operation)[name]


def body(module: Module, name: str = "main") -> Any:
    return function(module, name).regions[0].blocks[0]


def run_passes(module: Module, passes: str) -> None:
    PassManager.parse(f"builtin.module({passes})").run(module.operation)


def apply(module: Module, rewrites: Sequence[Rewrite]) -> list[Remark]:
    """Rewrite until nothing matches, in loops and branches too. The first rewrite that takes an op wins."""
    by_name = defaultdict(list)
    for candidate in rewrites:
        for name in candidate.ops:
            by_name[name].append(candidate)
    remarks: list[Remark] = []
    for _ in range(_MOST_SWEEPS):
        run_passes(module, "cse")
        drop_dead_ops(module)
        changes = [_rewrite_one(op, by_name[op.name], remarks) for op in list(ops(body(module), nested=True))]
        if not any(changes):
            return remarks
    raise BackendError("opkiln's rewrites do not settle; please report this program")


def drop_dead_ops(module: Module) -> None:
    """They would count as users. Nothing in `main` has side effects."""
    _drop_dead_ops(body(module))


def _drop_dead_ops(block: Any) -> None:
    for op in reversed(list(block.operations)):
        if len(op.results) and not any(next(iter(value.uses), None) for value in op.results):
            op.operation.erase()
        elif kind(op.operation) in _NESTING:
            for region in op.regions:
                _drop_dead_ops(region.blocks[0])


def loops(module: Module) -> list[Any]:
    """Each comes after those inside it."""
    return [op for op in ops(body(module), nested=True) if kind(op) == "while"]


def ops(block: Any, nested: bool) -> Iterator[Any]:
    for op in block.operations:
        if nested and kind(op.operation) in _NESTING:
            for region in op.regions:
                yield from ops(region.blocks[0], nested)
        yield op.operation


def _rewrite_one(op: Operation, candidates: Sequence[Rewrite], remarks: list[Remark]) -> bool:
    # The host works these out.
    if not candidates or tensor.VALUES in op.attributes:
        return False
    for candidate in (candidate for candidate in candidates if len(op.results) == 1 or candidate.several):
        with ir.InsertionPoint(op), op.location:
            try:
                made = candidate.replace(op)
            except (Declined, OpenSizeError) as reason:
                remarks.append(Remark(candidate.name, program.name_of(op), str(reason)))
                continue
            if made is not None:
                remarks.append(Remark(candidate.name, program.name_of(op), None))
                for old, new in zip(op.results, [made] if isinstance(made, Tensor) else made, strict=True):
                    old.replace_all_uses_with(hlo.conform(new, tensor.shape_of(old)).value)
                op.erase()
                return True
    return False


def producer_if(x: Tensor, test: Callable[[Operation], object]) -> Operation | None:
    """The op that made `x`, if there is one and it passes the test."""
    op: Operation | None = getattr(x.value.owner, "operation", None)
    return op if op is not None and test(op) else None


def operands(op: Operation) -> list[Tensor]:
    return [Tensor.of(value) for value in op.operands]


def result(op: Operation) -> Tensor:
    return Tensor.of(op.result)


def with_operands(op: Operation, xs: list[Tensor], like: Tensor) -> Tensor:
    """The same op on other operands, giving the shape and dtype of `like`."""
    attributes = {name: op.attributes[name] for name in op.attributes}
    return hlo.emit(kind(op), xs, like.shape, like.dtype, attributes)


def users(value: Any) -> list[Any]:
    return [use.owner.operation for use in value.uses]


def in_order(ops: Sequence[Any], block: Any) -> list[Any]:
    """The ops of a block that are or hold these, in the order in which they stand there."""
    outermost = []
    for op in ops:
        while op.block != block and op.parent.name != "func.func":
            op = op.parent
        if op.block == block:
            outermost.append(op)
    return sorted(outermost, key=functools.cmp_to_key(_compare_places))


def _compare_places(a: Any, b: Any) -> int:
    return -1 if a.is_before_in_block(b) else 1


def kind(op: Operation) -> str:
    return str(op.name).removeprefix("stablehlo.")


def slicing(op: Operation) -> tuple[list[Size], list[int]] | None:
    """The starts and steps of a slice, unless they are data."""
    if kind(op) == "slice":
        return list(op.attributes["start_indices"]), list(op.attributes["strides"])
    _, starts, _, steps = (x.as_sizes() for x in operands(op))
    return None if starts is None or steps is None else (starts.tolist(), steps.tolist())


def padding(op: Operation) -> tuple[Edges, Ints]:
    """The edges of a pad, and the gaps between its elements."""
    if kind(op) == "pad":
        lows, highs, gaps = (
            op.attributes[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding")
        )
    else:
        lows, highs, gaps = (x.as_sizes() for x in operands(op)[2:])
    return tuple(zip(lows, highs, strict=True)), tuple(gaps)


def read_convolution(op: Operation) -> tuple[Tensor, Tensor, Convolution]:
    """The inverse of `hlo.convolution`: with open padding, the image is the one before the pad that this takes."""
    (lhs, rhs), conv = operands(op), Convolution.from_op(op)
    lhs, window = _before_open_padding(lhs, conv.window, conv.dimensions.lhs.spatial, 0)
    return lhs, rhs, replace(conv, window=window)


def read_pool(op: Operation) -> tuple[Tensor, Ints, Window]:
    """The same for `hlo.reduce_window`: the image, the taps and the window."""
    x, start = operands(op)
    window = Window.from_op(op, x.ndim, "base_dilations", "window_dilations")
    x, window = _before_open_padding(x, window, range(x.ndim), start.array)
    return x, tuple(op.attributes["window_dimensions"]), window


def _before_open_padding(x: Tensor, window: Window, axes: Sequence[int], value: Any) -> tuple[Tensor, Window]:
    op = producer(x.value, "dynamic_pad")
    if op is None or value is None or operands(op)[1].array != value or set(window.lhs_dilation) - {1}:
        return x, window
    edges, gaps = padding(op)
    if any((*edges[axis], gaps[axis]) != (0, 0, 0) for axis in range(x.ndim) if axis not in axes):
        return x, window
    own = [edges[axis] for axis in axes]
    # What a pad crops is gone, and more padding would not bring it back.
    if any(
        b > 0 and not proves(a >= 0)
        for pairs in zip(own, window.padding, strict=True)
        for a, b in zip(*pairs, strict=True)
    ):
        return x, window
    total = tuple((a + c, b + d) for (a, b), (c, d) in zip(own, window.padding, strict=True))
    return operands(op)[0], replace(window, padding=total, lhs_dilation=tuple(gaps[axis] + 1 for axis in axes))


def gather_form(op: Operation) -> tuple[tuple[int, ...], int] | None:
    """The `axes` and `at` from which `hlo.gather` would make this gather, if it would."""
    (x, indices, *_), y = operands(op), result(op)
    axes, picks = attributes.gather_indexing(op)[0], indices.shape[:-1]
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    for at in range(len(kept) + 1):
        numbers = attributes.gather_dimensions(axes, [*range(at), *range(at + len(picks), y.ndim)], len(picks))
        if op.attributes["dimension_numbers"] == numbers and y.shape == (*kept[:at], *picks, *kept[at:]):
            return axes, at
    return None


def combiner(op: Operation) -> str:
    """The one op that a reduction applies to its two values, or "" if it does anything else."""
    step = regions.only_step(op.regions[0])
    return "" if step is None else kind(step)


def before_broadcast(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The tensor that `x` repeats, and the axes of `x` that its axes became. May be `x` itself."""
    op = producer(x.value, "broadcast_in_dim") or producer(x.value, "dynamic_broadcast_in_dim")
    if op is None:
        return x, tuple(range(x.ndim))
    return Tensor.of(op.operands[0]), tuple(op.attributes["broadcast_dimensions"])


def uniform_value(x: Tensor) -> Array | None:
    """The one constant that all of `x` holds, if it is known to."""
    array = before_broadcast(x)[0].array
    if array is None or not array.size or (array.size > 1 and any(array.strides)):
        return None
    return array[(0,) * array.ndim + (...,)]


def before_widening(x: Tensor) -> Tensor:
    """The narrower integers or floats that `x` was converted from without loss, or else `x`."""
    while (op := producer(x.value, "convert")) is not None:
        source = Tensor.of(op.operands[0])
        kinds = source.dtype.kind + x.dtype.kind
        if source.dtype.itemsize >= x.dtype.itemsize or kinds not in ("ii", "ui", "uu", "ff", "Vf"):
            break
        x = source
    return x
