"""What a Vulkan device must have to run a program, in the words of runtime/gpus.py."""

import math

from opkiln.dialects.stablehlo import mlir
from opkiln.dialects.stablehlo.attributes import Convolution, DotDimensions
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.sizes import Shape, product
from opkiln.lowering.rewrites import driver

# Shaders keep booleans in bytes, and bfloat16 in 16-bit integers.
_FEATURES = {
    "float16": ("float16",),
    "float64": ("float64", "complex128"),
    "int8": ("int8", "uint8", "bool"),
    "int16": ("int16", "uint16", "bfloat16"),
    "int64": ("int64", "uint64"),
}
# Older lavapipe ends all of a thread's loops after 65,535 steps. Nested loops take up to three steps a term.
_MOST_TERMS = 65535 // 3
# With an open batch, a thread takes further results in turn once there are this many.
_THREADS = 65535 * 16


def vulkan_features(module: Module) -> tuple[str, ...]:
    block = driver.body(module)
    ops = list(driver.ops(block, nested=True))
    values = [*block.arguments, *(value for op in ops for value in op.results)]
    dtypes = {mlir.dtype_of(value.type).name for value in values if hasattr(value.type, "shape")}
    if any(None in mlir.shape_of(argument.type) for argument in block.arguments):
        dtypes.add("int64")  # IREE passes an open size in 64 bits.
    features = [feature for feature, users in _FEATURES.items() if dtypes.intersection(users)]
    batch = min(map(_largest_short_batch, ops))
    if batch < math.inf:
        features.append(f"long loops past batch {batch}" if batch else "long loops")
    return tuple(features)


def _largest_short_batch(op: Operation) -> float:
    """The largest batch at which no thread of this op has too many terms; 0 if it always has."""
    if (summed := _summed_sizes(op)) is None:
        return math.inf
    room, shape = _MOST_TERMS // product(summed), mlir.shape_of(op.results[0].type)
    if None in shape:
        return room * _THREADS // product(shape)
    return room if None in summed or not room else math.inf


def _summed_sizes(op: Operation) -> Shape | None:
    match driver.kind(op):
        case "convolution":
            kernel = Convolution.from_op(op).dimensions.rhs
            source, axes = 1, (*kernel.spatial, kernel.feature)
        case "dot_general":
            numbers = DotDimensions.from_text(str(op.attributes["dot_dimension_numbers"]))
            source, axes = 0, numbers.lhs_contracting_dimensions
        case "reduce":
            source, axes = 0, tuple(op.attributes["dimensions"])
        case "reduce_window":
            return tuple(op.attributes["window_dimensions"])
        case "scatter":  # A thread goes through all the indices.
            return mlir.shape_of(op.operands[len(op.results)].type)
        case "sort":  # Along an open batch, in as many steps as its square.
            return (None, math.isqrt(_MOST_TERMS))
        case _:
            return None
    return tuple(mlir.shape_of(op.operands[source].type)[axis] for axis in axes)
