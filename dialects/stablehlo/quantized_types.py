"""StableHLO's own quantized types, which ops use only when the program is traced by `trace` below.

Tensors stay plain integers. They are cast to a quantized type and back around each op, and casts that cancel are
dropped. Storage is always signed, with the zero point moved to suit: IREE misreads unsigned storage.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from opkiln.dialects.stablehlo import hlo, mlir, program, tensor
from opkiln.dialects.stablehlo.sizes import Shape
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.signature import DType, TensorSpec, dtypes

_FLOAT32, _INT32 = dtypes("float32 int32")
# So that the product of two scales is a normal float32.
_SCALE_LIMIT = 2.0**60
# While tracing: for each tensor of plain integers, the one of a quantized type that it was cast from.
_origins: ContextVar[dict[Any, Any] | None] = ContextVar("origins", default=None)


@dataclass(frozen=True)
class Scheme:
    """A quantized value q stands for (q - zero) * scale. Each of those is one number, or a vector along `axis`."""

    dtype: DType
    scale: Tensor
    zero: Tensor = field(default_factory=lambda: hlo.constant(0, _INT32))
    axis: int = -1
    limits: tuple[int, int] | None = None

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest quantized value."""
        return self.limits or (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)

    def along(self, rank: int) -> tuple[Tensor, Tensor]:
        """The scale and the zero point, shaped to broadcast over a tensor of that rank."""
        return hlo.along(self.scale, self.axis, rank), hlo.along(self.zero, self.axis, rank)


def trace(function: Callable[..., Any], specs: Sequence[TensorSpec]) -> bytes:
    """The bytecode of `function`, with quantized types."""
    token = _origins.set({})
    try:
        bytecode = program.trace(function, specs).bytecode
    finally:
        _origins.reset(token)
    with program.new_context():
        module = ir.Module.parse(bytecode)
        # Drops the casts and the plain products that nothing reads.
        PassManager.parse("builtin.module(canonicalize)").run(module.operation)
        return program.bytecode(module)


def wanted(*schemes: Scheme) -> bool:
    """Whether quantized types were asked for, and can express these schemes."""
    return _origins.get() is not None and all(map(_is_expressible, schemes))


def _is_expressible(scheme: Scheme) -> bool:
    scale, zero, (least, most) = scheme.scale.array, scheme.zero.array, scheme.bounds
    if scale is None or zero is None or least >= most or not scale.size:
        return False
    wide = zero.astype(np.float64)
    return bool(((scale > 1 / _SCALE_LIMIT) & (scale < _SCALE_LIMIT) & (least <= wide) & (wide <= most)).all())


def quantize(real: Tensor, scheme: Scheme) -> Tensor:
    """The nearest quantized values, halves to even."""
    if 0 in real.shape:
        return hlo.full(real.shape, 0, scheme.dtype)
    return _plain(_create("uniform_quantize", [real.value], _type(real.shape, scheme)), real.shape, scheme.dtype)


def dequantize(quantized: Tensor, scheme: Scheme) -> Tensor:
    if 0 in quantized.shape:
        return hlo.full(quantized.shape, 0, _FLOAT32)
    return Tensor.of(tensor.create("uniform_dequantize", [_typed(quantized, scheme)], quantized.shape, _FLOAT32, {}))


def product(sums: Tensor, axis: int, *operands: tuple[Tensor, Scheme], in_floats: bool = False) -> Tensor:
    """The convolution or dot that made `sums`, done on quantized operands. Its channels lie along `axis`.

    `in_floats` spells out what that means: dequantize, multiply, quantize. IREE needs it for a depthwise
    convolution, where it misreads the filter.
    """
    if sums.array is not None or any(0 in x.shape for x, _ in operands):
        return sums
    op, ((_, first), (_, second)) = sums.value.owner, operands
    scheme = Scheme(_INT32, first.scale * second.scale, axis=axis)
    name, attrs = op.name.removeprefix("stablehlo."), {key: op.attributes[key] for key in op.attributes}
    if in_floats:
        return quantize(hlo.emit(name, [dequantize(*pair) for pair in operands], sums.shape, _FLOAT32, attrs), scheme)
    return _plain(
        _create(name, [_typed(*pair) for pair in operands], _type(sums.shape, scheme), **attrs), sums.shape, _INT32
    )


def _offset(dtype: DType) -> int:
    """What signed storage takes from a quantized value."""
    return np.iinfo(dtype).min - np.iinfo(mlir.signed(dtype)).min


def _type(shape: Shape, scheme: Scheme) -> Any:
    """The bindings have no class for quantized types."""
    offset, arrays = _offset(scheme.dtype), (np.asarray(x.array) for x in (scheme.scale, scheme.zero))
    pairs = [f"{float(scale):.17e}:{int(zero) - offset}" for scale, zero in np.broadcast(*arrays)]
    storage = f"i{8 * scheme.dtype.itemsize}<{scheme.bounds[0] - offset}:{scheme.bounds[1] - offset}>"
    numbers = f", {pairs[0]}" if len(pairs) == 1 else f":{scheme.axis}, {{{','.join(pairs)}}}"
    element = ir.Type.parse(f"!quant.uniform<{storage}:f32{numbers}>")
    return ir.RankedTensorType.get(mlir.tensor_type(shape, _FLOAT32).shape, element)


def _create(name: str, operands: list[Any], result: Any, **attrs: Any) -> Any:
    return ir.Operation.create(f"stablehlo.{name}", [result], operands, attrs).result


def _typed(quantized: Tensor, scheme: Scheme) -> Any:
    result, stored = _type(quantized.shape, scheme), hlo.bitcast(quantized, mlir.signed(quantized.dtype))
    if offset := _offset(quantized.dtype):
        stored = hlo.binary("xor", stored, -offset)
    if stored.array is not None:
        return _create("constant", [], result, value=mlir.dense(stored.array))
    origin = (_origins.get() or {}).get(quantized.value)
    return (
        origin if origin is not None and origin.type == result else _create("bitcast_convert", [stored.value], result)
    )


def _plain(value: Any, shape: Shape, dtype: DType) -> Tensor:
    quantized = Tensor.of(tensor.create("bitcast_convert", [value], shape, mlir.signed(dtype), {}))
    if offset := _offset(dtype):
        quantized = hlo.bitcast(hlo.binary("xor", quantized, -offset), dtype)
    origins = _origins.get()
    assert origins is not None
    origins[quantized.value] = value
    return quantized
