"""Drawn cases for the layers that Grappler fuses with what follows them."""

import math
from functools import partial

import numpy as np

from opkiln import reference
from opkiln.conformance.cases import convolutions, normalization
from opkiln.conformance.cases.draw import Arguments, CaseGenerator, Draw
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import dtypes

_ACTIVATIONS = ("Relu", "Relu6", "Elu", "LeakyRelu")
_DENSE_ACTIVATIONS = ("Sigmoid", "Tanh", "GeluExact", "GeluApproximate")


def _with_steps(layer: str, arguments: Arguments, weights: str, depth: int, draw: Draw) -> Arguments:
    # Sums of about 1, at which an activation neither saturates nor hides an error.
    arguments[weights] = arguments[weights] / 2 ** round(math.log2(max(depth, 1)) / 2)
    y = getattr(reference, layer)(**arguments)
    channels = [y.shape[arguments.get("data_format", "NC").index("C")]]
    steps, args = ["BiasAdd"], [draw.array(channels, y.dtype)]
    if layer == "Conv2D" and draw.chance(0.3):
        steps, args = ["FusedBatchNorm"], [draw.array(channels, y.dtype) for _ in range(4)]
        args[3] = abs(args[3]) + y.dtype.type(0.5)
    elif draw.chance(0.25):
        steps, args = [*steps, "Add"], [*args, draw.array(y.shape, y.dtype)]
    others = _DENSE_ACTIVATIONS if layer == "MatMul" else ("_MklSwish", "_FusedHardSwish")
    steps += [draw.one_of(*_ACTIVATIONS, *others)] * draw.chance(0.85)
    return arguments | {"args": args, "fused_ops": steps, "epsilon": 0.125, "leakyrelu_alpha": draw.one_of(0.2, 0.5)}


def _convolution(layer: str, draw: Draw) -> Arguments:
    drawn, dtype = convolutions.GENERATORS[layer](draw), draw.dtype(dtypes("float32 float16"))
    arguments = {name: value for name, value in drawn.items() if name in OPS[f"_Fused{layer}"].parameters}
    if arguments["padding"] == "EXPLICIT" and "explicit_paddings" not in arguments:
        arguments["padding"] = "SAME"
    arguments |= {name: draw.array(drawn[name].shape, dtype) for name in ("input", "filter")}
    summed = arguments["filter"].shape[: 2 if layer.startswith("Depthwise") else -1]
    return _with_steps(layer, arguments, "filter", math.prod(summed), draw)


def _product(draw: Draw) -> Arguments:
    rows, depth, columns = draw.batch() * draw.extent(), draw.channels(), draw.channels()
    dtype, flips = draw.dtype(dtypes("float32 float16")), (draw.chance(0.3), draw.chance(0.3))
    a, b = draw.array((rows, depth)[:: -1 if flips[0] else 1], dtype), draw.array((depth, columns), dtype)
    arguments = {"a": a, "b": b.T.copy() if flips[1] else b, "transpose_a": flips[0], "transpose_b": flips[1]}
    return _with_steps("MatMul", arguments, "b", depth, draw)


def _batch_norm(draw: Draw) -> Arguments:
    arguments = normalization.GENERATORS["FusedBatchNormV2"](draw)
    # TensorFlow takes only a multiple of four channels.
    arguments["x"] = arguments["x"].repeat(4, arguments["data_format"].index("C"))
    arguments |= {name: np.tile(arguments[name], 4) for name in ("scale", "offset", "mean", "variance")}
    sides = [draw.array(np.shape(arguments["x"]), arguments["x"].dtype)] * draw.chance(0.3)
    return arguments | {"side_input": sides, "activation_mode": draw.one_of("Relu", "Relu", "Identity")}


GENERATORS: dict[str, CaseGenerator] = {
    **{f"_Fused{layer}": partial(_convolution, layer) for layer in ("Conv2D", "Conv3D", "DepthwiseConv2dNative")},
    "_FusedMatMul": _product,
    "_FusedBatchNormEx": _batch_norm,
}
