"""Drawn cases for the ops that combine, rank or multiply many elements."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opkiln.conformance.cases.basic import shape, some_axes, some_axis
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.conformance.cases.elementwise import dtypes_of, values
from opkiln.signature import FLOATS, INTEGERS, NUMBERS, Array, DType, dtypes


def terms(draw: Draw, sizes: Sequence[int], dtype: DType, op: str = "Sum") -> Array:
    """Off centre, so that a lone sum is not all rounding error. Factors lie near 1, so that products stay in range."""
    x = draw.data(sizes, dtype)
    if "prod" in op.lower() and dtype not in INTEGERS:
        x = x * dtype.type(1 / 64) if draw.large else x
    return np.asarray(x + dtype.type(1)) if dtype.kind != "b" else np.asarray(x | (draw.rng.random(sizes) < 0.5))


def _reduction(op: str, draw: Draw) -> Arguments:
    sizes, dtype = shape(draw), draw.dtype(dtypes_of(op))
    x = terms(draw, sizes, dtype, op)
    axes = some_axes(draw, len(sizes))
    axis = axes[0] if len(axes) == 1 and draw.chance(0.5) else axes
    return {"input": np.asarray(~x) if op == "Any" else x, "axis": axis, "keep_dims": draw.chance(0.5)}


def _place(op: str, draw: Draw) -> Arguments:
    sizes = [max(size, 1) for size in shape(draw, 1)]
    x = values(draw, sizes, draw.dtype(dtypes_of(op)))
    return {"input": x, "dimension": some_axis(draw, len(sizes)), "output_type": draw.one_of("int64", "int32")}


def _running(op: str, draw: Draw) -> Arguments:
    sizes = shape(draw, 1)
    flags = {"exclusive": draw.chance(0.5), "reverse": draw.chance(0.5)}
    return {"x": terms(draw, sizes, draw.dtype(NUMBERS), op), "axis": some_axis(draw, len(sizes)), **flags}


def _add_n(draw: Draw) -> Arguments:
    sizes, dtype = shape(draw), draw.dtype(NUMBERS)
    return {"inputs": [terms(draw, sizes, dtype) for _ in range(draw.between(1, 4))]}


def _accumulate(draw: Draw) -> Arguments:
    arguments = _add_n(draw)
    return arguments | {"shape": list(arguments["inputs"][0].shape)}


def _bias_gradient(draw: Draw) -> Arguments:
    return {
        "out_backprop": terms(draw, shape(draw, 2), draw.dtype(NUMBERS)),
        "data_format": draw.one_of("NHWC", "NCHW"),
    }


def _logits(draw: Draw) -> Arguments:
    return {"logits": draw.data([draw.batch(), *shape(draw)[:1], draw.channels()], draw.dtype(FLOATS))}


def _cross_entropy(draw: Draw) -> Arguments:
    sizes, dtype = [draw.batch() * 2, draw.channels()], draw.dtype(FLOATS)
    labels = draw.rng.random([draw.mostly(sizes[0], 1, 1), sizes[1]])
    return {"features": draw.data(sizes, dtype), "labels": (labels / labels.sum(1, keepdims=True)).astype(dtype)}


def _classes(draw: Draw, dtype: DType) -> tuple[Array, Array]:
    rows, count = draw.batch() * 2, max(1, draw.channels())
    return draw.data([rows, count], dtype), draw.indices([rows], count)


def _sparse_cross_entropy(draw: Draw) -> Arguments:
    return dict(zip(("features", "labels"), _classes(draw, draw.dtype(FLOATS)), strict=True))


def _in_top(op: str, draw: Draw) -> Arguments:
    scores, targets = _classes(draw, np.dtype(np.float32))
    k = draw.between(0, scores.shape[1])
    return {"predictions": scores, "targets": targets, "k": k if op == "InTopK" else np.array(k, targets.dtype)}


def _ranked(draw: Draw) -> Array:
    """Without NaNs, which TensorFlow ranks by no rule."""
    x = values(
        draw,
        [draw.batch(), *shape(draw)[:1], max(1, draw.channels())][draw.chance(0.2) :],
        draw.dtype(FLOATS + INTEGERS),
    )
    return np.where(x == x, x, x.dtype.type(1))


def _top(draw: Draw) -> Arguments:
    x = _ranked(draw)
    return {"input": x, "k": draw.between(0, x.shape[-1] if draw.chance(0.5) else min(3, x.shape[-1]))}


def _nth(draw: Draw) -> Arguments:
    x = _ranked(draw)
    return {"input": x, "n": draw.between(0, x.shape[-1] - 1), "reverse": draw.chance(0.5)}


def _buckets(draw: Draw) -> Arguments:
    x = values(draw, shape(draw), draw.dtype(dtypes_of("Bucketize")))
    return {"input": x, "boundaries": sorted(n / 2 for n in draw.several(draw.between(1, 5), -6, 6))}


def _batch_matmul(op: str, draw: Draw) -> Arguments:
    batch = [draw.batch() for _ in range(draw.between(0, 2))]
    rows, depth, columns, dtype = draw.extent(), draw.channels(), draw.channels(), draw.dtype(dtypes_of(op))
    arguments: Arguments = {"Tout": dtype.name} if op == "BatchMatMulV3" else {}
    are_bytes = op == "BatchMatMulV3" and dtype in INTEGERS
    for name, matrix in (("x", [rows, depth]), ("y", [depth, columns])):
        own = batch if op == "BatchMatMul" else [draw.mostly(n, 1, 1) for n in batch[draw.mostly(0, 0, 2) :]]
        arguments[f"adj_{name}"] = adjoint = draw.chance(0.3)
        arguments[name] = draw.array(
            own + matrix[:: -1 if adjoint else 1], draw.one_of("int8", "uint8") if are_bytes else dtype
        )
    return arguments | {"Tout": "int32"} if are_bytes else arguments


_EQUATIONS = """ij,jk->ik bij,bjk->bik abc,cde->abde aecd,abcd->acbe acbe,aecd->abcd ...ij,...jk->...ik ...a,ab->...b
i,j->ij i,i-> ij,ij->ij ij,kl->li iij,jk->ik ii->i ii-> ijk->kj ...ij->...ji a...b,b...->a... ,i->i"""


def _einsum(draw: Draw) -> Arguments:
    equation, dtype = draw.one_of(*_EQUATIONS.split()), draw.dtype(FLOATS + dtypes("int32 int64 complex64"))
    sizes, batch = {label: draw.extent(3) for label in "abcdeijkl"}, draw.several(draw.between(0, 2), 1, 3)
    inputs = []
    for labels in equation.partition("->")[0].replace("...", ".").split(","):
        own = [draw.mostly(n, 1, 1) for n in batch[draw.mostly(0, 0, 2) :]]
        x = terms(draw, [n for label in labels for n in (own if label == "." else [sizes[label]])], dtype)
        # What an infinity gives depends on whether a sum comes before the product.
        inputs.append(np.where(np.isinf(x), dtype.type(1), x))
    return {"inputs": inputs, "equation": equation}


def _cross(draw: Draw) -> Arguments:
    sizes, dtype = [*shape(draw), 3], draw.dtype(FLOATS + INTEGERS)
    return {"a": draw.data(sizes, dtype), "b": draw.data(sizes, dtype)}


GENERATORS: dict[str, CaseGenerator] = {
    **{op: partial(_reduction, op) for op in ("Sum", "Prod", "Max", "Min", "All", "Any", "Mean", "EuclideanNorm")},
    **{op: partial(_place, op) for op in ("ArgMax", "ArgMin")},
    **{op: partial(_running, op) for op in ("Cumsum", "Cumprod")},
    **{op: partial(_in_top, op) for op in ("InTopK", "InTopKV2")},
    **{op: partial(_batch_matmul, op) for op in ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")},
    "AccumulateNV2": _accumulate,
    "AddN": _add_n,
    "BiasAddGrad": _bias_gradient,
    "Bucketize": _buckets,
    "Cross": _cross,
    "Einsum": _einsum,
    "L2Loss": lambda draw: {"t": draw.data(shape(draw), draw.dtype(FLOATS))},
    "LogSoftmax": _logits,
    "NthElement": _nth,
    "Softmax": _logits,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    "TopK": _top,
    "TopKV2": lambda draw: _top(draw) | {"index_type": draw.one_of("int32", "int64", "int16")},
}
EXACT = {"Max", "Min", "NthElement", "TopK", "TopKV2"}
