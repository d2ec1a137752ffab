"""An op as a Python function: it compiles and runs on arrays, and is recorded inside a traced function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from opkiln.dialects.stablehlo import program
from opkiln.dialects.tensorflow.declare import Op
from opkiln.errors import Error, InvalidTypeError, blame
from opkiln.jitting import KEPT_MODULES, Specialised
from opkiln.signature import TensorSpec, as_array


def as_function(op: Op) -> Callable[..., Any]:
    @functools.lru_cache(KEPT_MODULES)
    def specialise(settings: tuple[Any, ...], *types: Any) -> Specialised:
        specs = [TensorSpec(shape, dtype, name) for name, shape, dtype in types]

        def traced(*tensors: Any) -> Any:
            with program.named(op.name):
                operands = {name: x for (name, _, _), x in zip(types, tensors, strict=True)}
                return op.emitter(**op.unflatten(operands), **dict(settings))

        return Specialised(traced, specs)

    def call(*positional: Any, name: str | None = None, **arguments: Any) -> Any:
        if positional:
            raise InvalidTypeError(f"{op.name}: takes only keyword arguments: {', '.join(op.parameters)}")
        if program.is_tracing():
            with program.named(str(name or op.name)):
                return op.emit(arguments)
        try:
            operands, settings = op.bind(arguments)
            arrays = {key: as_array(operand) for key, operand in operands.items()}
            types = [(key, array.shape, array.dtype) for key, array in arrays.items()]
            return specialise(tuple(settings.items()), *types)(list(arrays.values()))
        except Error as error:
            # The module's own checks have named the op.
            if str(error).startswith(f"{op.name}: "):
                raise
            with blame(op.name):
                raise

    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    parameters = [keyword(p.name, default=p.default) for p in op.parameters.values()]
    call.__name__ = call.__qualname__ = op.name
    call.__doc__ = op.doc
    call.__dict__["__signature__"] = inspect.Signature([*parameters, keyword("name", default=None)])
    return call
