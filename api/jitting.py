"""Compiling at the first call, once for each set of shapes and dtypes."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from opkiln import compiler
from opkiln.dialects.importer.graph import Graph
from opkiln.dialects.stablehlo import program
from opkiln.errors import InvalidTypeError
from opkiln.signature import Array, TensorSpec, as_array, in_order

# Modules that stay loaded for each function. One that drops out comes back from the cache on disk.
KEPT_MODULES = 256


class Specialised:
    """A function compiled for some specs, whose results keep the lists and tuples that they came in."""

    def __init__(self, function: Callable[..., Any], specs: list[TensorSpec], **options: Any) -> None:
        def noting_structure(*arguments: Any) -> Any:
            results = function(*arguments)
            self._structure = _restructure(results, iter(lambda: None, 0))
            return results

        if isinstance(function, Graph):
            specs = function.specialised(specs)
        program.check_arity(function, len(specs))
        self._module = compiler.compile(noting_structure, *specs, **options)

    def __call__(self, arrays: list[Array]) -> Any:
        return _restructure(self._structure, iter(self._module.run(arrays)))


def _restructure(structure: Any, leaves: Iterator[Any]) -> Any:
    if not isinstance(structure, list | tuple):
        return next(leaves)
    parts = [_restructure(part, leaves) for part in structure]
    return type(structure)(*parts) if hasattr(structure, "_fields") else type(structure)(parts)


def jit(
    function: Callable[..., Any] | None = None,
    *,
    target: str = "cpu",
    arch: str | None = None,
    threads: int | None = None,
    device: int | str | None = None,
) -> Callable[..., Any]:
    """Compile `function` for the shapes and dtypes that it is called with. Also serves as a decorator.

    Arguments are run-time tensors. Arrays that the function closes over are constants, read when it compiles.
    """
    options: dict[str, Any] = {"target": target, "arch": arch, "threads": threads, "device": device}
    if function is None:
        return functools.partial(jit, **options)
    compiler.require_function(function)
    compiler.find_target(target, arch, device)

    @functools.lru_cache(KEPT_MODULES)
    def specialise(names: tuple[str, ...], *types: Any) -> Specialised:
        def positional(*tensors: Any) -> Any:
            unnamed = len(tensors) - len(names)
            return function(*tensors[:unnamed], **dict(zip(names, tensors[unnamed:], strict=True)))

        specs = [TensorSpec(shape, dtype) for shape, dtype in types]
        return Specialised(positional if names else function, specs, **options)

    @functools.wraps(function, updated=())
    def call(*arguments: Any, **keywords: Any) -> Any:
        if program.is_tracing():
            return function(*arguments, **keywords)
        if keywords and isinstance(function, Graph):
            raise InvalidTypeError(
                f"a graph takes its inputs by position or in a dict: {', '.join(function.input_names)}"
            )
        if isinstance(function, Graph) and len(arguments) == 1 and isinstance(arguments[0], Mapping):
            ignored, values = (
                function.ignored_inputs,
                in_order(arguments[0], function.input_names, function.ignored_inputs),
            )
            results = call(*(0 if name in ignored else x for name, x in zip(function.input_names, values, strict=True)))
            return dict(zip(function.output_names, program.flatten(results), strict=True))
        arrays = [as_array(argument) for argument in (*arguments, *keywords.values())]
        return specialise(tuple(keywords), *[(array.shape, array.dtype) for array in arrays])(arrays)

    return call
