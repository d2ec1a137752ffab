"""Tracing a Python function into a StableHLO module."""

import inspect
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from opkiln.dialects.stablehlo import composites, hlo, portable_sizes, size_rules, sizes
from opkiln.dialects.stablehlo.mlir import Module, Operation
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import InvalidTypeError, blame, require
from opkiln.signature import TensorSpec, as_array

_tracing = ContextVar("tracing", default=False)
_naming = ContextVar("naming", default=False)


@dataclass(frozen=True)
class Program:
    """A module whose function `main` is plain StableHLO, with that function's signature."""

    bytecode: bytes
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


def is_tracing() -> bool:
    return _tracing.get()


def new_context() -> Any:
    """Attributes live as long as their context, so every compile has its own."""
    context = ir.Context()
    # A pool of threads for each context costs more than it saves, and does not survive a fork.
    context.enable_multithreading(False)
    return context


def bytecode(module: Module) -> bytes:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()


def text(bytecode: bytes) -> str:
    with new_context():
        return str(ir.Module.parse(bytecode))


@contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


@contextmanager
def named(name: str) -> Iterator[None]:
    """Mark the ops made inside as coming from a node or op. The outermost name holds."""
    with ir.Location.current if _naming.get() else ir.Location.name(name), _setting(_naming):
        yield


def current_name() -> str:
    location = ir.Location.current
    return str(location.name_str) if isinstance(location, ir.NameLoc) else ""


def name_of(op: Operation) -> str:
    return str(op.location.name_str) if isinstance(op.location, ir.NameLoc) else str(op.name)


def flatten(results: Any) -> list[Any]:
    if isinstance(results, list | tuple):
        return [leaf for result in results for leaf in flatten(result)]
    return [results]


def check_arity(function: Callable[..., Any], count: int) -> None:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError as error:
        raise InvalidTypeError(f"the function cannot take the {count} inputs given: {error}") from None


def trace(function: Callable[..., Any], specs: Sequence[TensorSpec], output_names: Sequence[str] = ()) -> Program:
    """Call `function` once, on tensors that record what is done to them."""
    check_arity(function, len(specs))
    inputs = tuple(TensorSpec(s.shape, s.dtype, s.name or f"input{i}") for i, s in enumerate(specs))
    require(len({spec.name for spec in inputs}) == len(inputs), "two inputs have the same name")
    names = (f"n{number}" for number in itertools.count(1))
    parameters = []
    for spec in inputs:
        shape = [
            sizes.variable(next(names) if axis else sizes.BATCH) if size is None else size
            for axis, size in enumerate(spec.shape)
        ]
        with blame(f"input {spec.name!r}"):
            parameters.append(Tensor(tuple(shape), spec.dtype))

    def main(*arguments: Tensor) -> list[Tensor]:
        results = function(*arguments)
        leaves = [] if results is None else flatten(results)
        require(leaves, "the function must return at least one tensor")
        with blame("the function's result"):
            return [x if isinstance(x, Tensor) else hlo.constant(as_array(x)) for x in leaves]

    with new_context(), ir.Location.unknown(), _setting(_tracing):
        module = ir.Module.create()
        with ir.InsertionPoint(module.body), size_rules.collecting() as rules:
            results = composites.function("main", parameters, main)
        size_rules.write(ir.SymbolTable(module.operation)["main"], rules)
        portable_sizes.spell_out(module)
        module.operation.verify()
    titles = output_names or [f"output{i}" for i in range(len(results))]
    return Program(bytecode(module), inputs, tuple(map(spec_of, results, titles)))


def spec_of(x: Tensor, name: str | None = None) -> TensorSpec:
    return TensorSpec([size if isinstance(size, int) else None for size in x.shape], x.dtype, name)
