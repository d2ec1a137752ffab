"""Rewrites that are pure algebra, and so hold for every target."""

import functools
import itertools
from dataclasses import replace

from iree.compiler import ir

from opkiln.dialects.stablehlo import hlo, mlir
from opkiln.dialects.stablehlo.mlir import Operation
from opkiln.dialects.stablehlo.sizes import Edges, Size, larger, proves
from opkiln.dialects.stablehlo.tensor import Tensor, producer
from opkiln.lowering.rewrites import driver
from opkiln.lowering.rewrites.driver import operands, result, rewrite, with_operands
from opkiln.lowering.rewrites.space_to_batch import SPACE_TO_BATCH_REWRITES
from opkiln.signature import FLOATS, HALVES


def edge_padding(x: Tensor) -> tuple[Tensor, Edges, Tensor] | None:
    """The operand, edges and padding value of the pad that made `x`, if that only adds to its ends."""
    if (op := driver.producer_if(x, lambda op: driver.kind(op) in driver.PADS)) is None:
        return None
    (source, pad_value, *_), (edges, gaps) = operands(op), driver.padding(op)
    return (source, edges, pad_value) if not any(gaps) and all(proves(n >= 0) for edge in edges for n in edge) else None


@rewrite("composite")
def inline_composite(op: Operation) -> Tensor:
    """Spell out what no other rewrite has claimed."""
    module = mlir.enclosing_block("builtin.module").owner.operation
    block = ir.SymbolTable(module)[op.attributes["decomposition"].value].regions[0].blocks[0]
    values = dict(zip(block.arguments, op.operands, strict=True))
    *steps, end = block.operations
    for step in steps:
        copy = step.operation.clone()
        copy.location = op.location
        for index, operand in enumerate(step.operands):
            copy.operands[index] = values[operand]
        values.update(zip(step.results, copy.results, strict=True))
    return Tensor.of(values[end.operands[0]])


@rewrite("convolution", "dot_general")
def complex_as_real(op: Operation) -> Tensor | None:
    """Four real products in place of a complex one."""
    if result(op).dtype.kind != "c":
        return None
    (a, b), (c, d) = ([hlo.unary(part, x) for part in ("real", "imag")] for x in operands(op))
    like = Tensor(result(op).shape, a.dtype)
    ac, bd, ad, bc = (with_operands(op, [x, y], like) for x, y in ((a, c), (b, d), (a, d), (b, c)))
    return hlo.make_complex(ac - bd, ad + bc)


@rewrite(*hlo.UNARY, *hlo.BINARY, "convert")
def pad_last(op: Operation) -> Tensor | None:
    """f(pad(x, c)) is pad(f(x), f(c)), if f's other operand is a known scalar.

    The pad can then join the convolution after it, and f the one before: so goes Dequantize, Pad, Quantize.
    """
    first, *others = operands(op)
    padding, scalars = edge_padding(first), [driver.uniform_value(x) for x in others]
    if padding is None or any(scalar is None for scalar in scalars) or len(driver.users(first.value)) > 1:
        return None
    name, (source, edges, pad_value) = driver.kind(op), padding

    def apply(x: Tensor) -> Tensor:
        if name == "convert":
            return hlo.convert(x, result(op).dtype)
        return hlo.binary(name, x, hlo.constant(scalars[0])) if scalars else hlo.unary(name, x)

    return hlo.pad(apply(source), edges, apply(pad_value))


@rewrite("convolution")
def pad_into_convolution(op: Operation) -> Tensor | None:
    """Zeros around the spatial axes become the convolution's own padding."""
    lhs, rhs, conv = driver.read_convolution(op)
    padding = edge_padding(lhs)
    if padding is None or set(conv.window.lhs_dilation) - {1}:
        return None
    (source, edges, pad_value), image = padding, conv.dimensions.lhs
    if pad_value.array != 0 or set(edges[image.batch] + edges[image.feature]) != {0}:
        return None
    pairs = zip(image.spatial, conv.window.padding, strict=True)
    total = tuple((edges[axis][0] + before, edges[axis][1] + after) for axis, (before, after) in pairs)
    return hlo.convolution(source, rhs, replace(conv, window=replace(conv.window, padding=total)), result(op).dtype)


@rewrite(*driver.SLICES)
def crop_into_convolution(op: Operation) -> Tensor | None:
    """Outputs that are cropped away or skipped are never computed, and what follows can join the convolution."""
    source, y = producer(op.operands[0], "convolution"), result(op)
    if source is None or len(driver.users(source.result)) > 1:
        return None
    if (found := driver.slicing(op)) is None:
        return None
    (lhs, rhs, conv), whole, (starts, steps) = driver.read_convolution(source), result(source), found
    out, window, edges, strides = conv.dimensions.out, conv.window, [], []
    if any(starts[axis] != 0 or y.shape[axis] != whole.shape[axis] for axis in (out.batch, out.feature)):
        return None
    # With a stride, the zeros of an lhs dilation would have to be written.
    if set(steps) != {1} and set(window.lhs_dilation) != {1}:
        return None
    for axis, stride, (before, after) in zip(out.spatial, window.strides, window.padding, strict=True):
        # Fewer than a step of outputs at the end need no cropping: no window starts there.
        head, tail = starts[axis], larger(0, whole.shape[axis] - y.shape[axis] * steps[axis] - starts[axis])
        edges.append((before - head * stride, after - tail * stride))
        strides.append(stride * steps[axis])
    window = replace(window, padding=tuple(edges), strides=tuple(strides))
    return hlo.convolution(lhs, rhs, replace(conv, window=window), y.dtype)


@rewrite("convolution")
def dilate_after_one_tap(op: Operation) -> Tensor | None:
    """With one tap along an axis, inserted zeros stay zeros. Such is the input gradient of a strided 1x1 layer."""
    lhs, rhs, conv = driver.read_convolution(op)
    window, (_, kernel, out) = conv.window, conv.dimensions
    moved = [
        factor > 1 and stride == rhs.shape[axis] == 1
        for factor, stride, axis in zip(window.lhs_dilation, window.strides, kernel.spatial, strict=True)
    ]
    if not any(moved):
        return None
    edges, gaps = list[tuple[Size, Size]]([(0, 0)] * lhs.ndim), [0] * lhs.ndim
    padding, factors = list(window.padding), list(window.lhs_dilation)
    for i in itertools.compress(range(len(moved)), moved):
        edges[out.spatial[i]], gaps[out.spatial[i]] = padding[i], factors[i] - 1
        padding[i], factors[i] = (0, 0), 1
    dense = replace(conv, window=replace(window, padding=tuple(padding), lhs_dilation=tuple(factors)))
    return hlo.pad(hlo.convolution(lhs, rhs, dense, result(op).dtype), tuple(edges), 0, tuple(gaps))


@rewrite("power")
def power_as_product(op: Operation) -> Tensor | None:
    """For the small whole exponents that activations and norms have."""
    x, y = operands(op)
    exponent = driver.uniform_value(y)
    if exponent is None or x.dtype not in FLOATS or x.dtype in HALVES or float(exponent) not in (1, 2, 3, 4):
        return None
    return functools.reduce(Tensor.__mul__, [x] * int(exponent))


ALGEBRA = [
    *SPACE_TO_BATCH_REWRITES,
    dilate_after_one_tap,
    power_as_product,
    crop_into_convolution,
    complex_as_real,
    pad_last,
    pad_into_convolution,
]
