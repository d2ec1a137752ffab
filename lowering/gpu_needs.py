"""What a Vulkan device must have to run a program, in the words of runtime/gpus.py."""

from iree.compiler.dialects import func

from opkiln.dialects.stablehlo import mlir, sizes, tensor
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.sizes import Shape, Size, allows, product, proves
from opkiln.dialects.stablehlo.tensor import Tensor, shape_of
from opkiln.lowering import open_sizes
from opkiln.lowering.algorithms import indices
from opkiln.lowering.rewrites import driver, loop_nests
from opkiln.lowering.rewrites.open_shapes import summed_sizes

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
# With open sizes, a thread takes further results in turn once there are this many.
_THREADS = 65535 * 16


def declare_vulkan_needs(module: Module) -> tuple[str, ...]:
    """Where open sizes decide whether it needs long loops, the module gets a function that says so."""
    block = driver.body(module)
    ops = list(driver.ops(block, nested=True))
    values = [*block.arguments, *(value for op in ops for value in op.results)]
    dtypes = {mlir.dtype_of(value.type).name for value in values if hasattr(value.type, "shape")}
    if tensor.variables(driver.function(module)):
        dtypes.add("int64")  # IREE passes an open size in 64 bits.
    features = tuple(feature for feature, users in _FEATURES.items() if dtypes.intersection(users))
    too_long = [flag for flag in dict.fromkeys(_terms_of_a_thread(op) > _MOST_TERMS for op in ops) if allows(flag)]
    if any(map(proves, too_long)):
        return (*features, "long loops")
    if too_long:
        with open_sizes.function_of_sizes(module, "needs_long_loops", 1):
            func.ReturnOp([indices.raw(indices.choose(indices.some(list(map(indices.holds, too_long))), 1, 0))])
    return (*features, "long loops at some sizes") if too_long else features


def _terms_of_a_thread(op: Operation) -> Size:
    if (summed := _summed_sizes(op)) is None:
        return 1
    y = Tensor.of(op.results[0])
    return product(summed) * (indices.ceil_div(product(y.shape), _THREADS) if y.is_open else 1)


def _summed_sizes(op: Operation) -> Shape | None:
    match driver.kind(op):
        case "convolution" | "dot_general":
            return summed_sizes(op)
        case "reduce":
            return tuple(shape_of(op.operands[0])[axis] for axis in op.attributes["dimensions"])
        case "reduce_window":
            return tuple(op.attributes["window_dimensions"])
        case "scatter":  # A thread goes through all the indices.
            return shape_of(op.operands[len(op.results)])
        case "linalg.generic" | "flow.dispatch" if loop_nests.TERMS in op.attributes:
            return (sizes.parse(op.attributes[loop_nests.TERMS].value),)
    return None
