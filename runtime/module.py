"""A compiled program: call it, save it, load it."""

import os
import weakref
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from opkiln.errors import BackendError, InvalidTypeError, InvalidValueError, UnsupportedError, blame, require
from opkiln.runtime import module_file, processor
from opkiln.runtime.files import FilePath
from opkiln.runtime.module_file import Manifest
from opkiln.runtime.session import Session
from opkiln.signature import Array, TensorSpec, as_array, format_shape


class Module:
    """A compiled program. Any number of threads may call it."""

    def __init__(self, code: Array, manifest: Manifest, threads: int | None = None) -> None:
        """`code` is IREE's bytecode in aligned memory, from which the weights are used in place."""
        require(
            threads is None or (isinstance(threads, int) and threads >= 1),
            f"threads must be a whole number of at least 1, got {threads!r}",
        )
        self.manifest = manifest
        self._code = code
        self._threads = threads
        self._types = [(spec.shape, spec.dtype) for spec in manifest.inputs]
        self._idle: list[Session] = []
        _modules.add(self)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.outputs

    def __call__(self, *arguments: Any) -> Any:
        """Run on arrays in the order of `inputs`. Gives one array, or a tuple in the order of `outputs`."""
        results = self.run(arguments)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, arguments: Sequence[Any]) -> list[Array]:
        """Like a call, but from a list and to a list."""
        batch, types = 0, [(x.shape, x.dtype) if type(x) is np.ndarray else None for x in arguments]
        if types != self._types:
            arguments, batch = _conform(arguments, self.inputs)
        try:
            session = self._idle.pop()
        except IndexError:
            session = self._new_session()
        try:
            results = session.run(arguments, batch)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise BackendError(f"the module failed while running: {error}") from None
        self._idle.append(session)
        return results

    def save(self, path: FilePath) -> None:
        """Write one file that `opkiln.load` and `iree-run-module` both run."""
        module_file.write(path, self._code, self.manifest)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{s.name}: {s}" for s in specs) for specs in (self.inputs, self.outputs))
        return f"<opkiln.Module ({inputs}) -> ({outputs}) for {self.manifest.target} {self.manifest.arch}>"

    def _new_session(self) -> Session:
        _check_runnable(self.manifest)
        try:
            return Session(self._code, self.manifest, self._threads)
        except (RuntimeError, ValueError) as error:
            raise BackendError(f"IREE's runtime cannot load the module: {error}") from None


_modules: weakref.WeakSet[Module] = weakref.WeakSet()


def _forget_sessions() -> None:
    """They are tied to worker threads, which a forked child does not have."""
    for module in _modules:
        module._idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_sessions)


def load(path: FilePath, *, threads: int | None = None) -> Module:
    """Open a saved module, after checking that it is whole and that this machine can run it.

    A module is native code: load only those whose source you trust.
    """
    module = Module(*module_file.read(path), threads)
    with blame(str(path)):
        module._idle.append(module._new_session())
    return module


def _conform(arguments: Sequence[Any], specs: Sequence[TensorSpec]) -> tuple[list[Array], int]:
    """The arguments as arrays that fit their specs, and the batch size that they settle."""
    if len(arguments) != len(specs):
        names = ", ".join(str(spec.name) for spec in specs)
        raise InvalidTypeError(f"the module takes {len(specs)} arguments ({names}), got {len(arguments)}")
    arrays, batch = [], None
    for argument, spec in zip(arguments, specs, strict=True):
        with blame(f"input {spec.name!r}"):
            array = as_array(argument, natural=spec.dtype)
            if array.dtype != spec.dtype:
                raise InvalidTypeError(f"expected dtype {spec.dtype}, got {array.dtype}")
            if batch is None and None in spec.shape and array.ndim:
                batch = len(array)
            shape = tuple(batch if size is None else size for size in spec.shape)
            if array.shape != shape:
                raise InvalidValueError(f"expected shape {format_shape(shape)}, got {list(array.shape)}")
        arrays.append(array)
    return arrays, batch or 0


def _check_runnable(manifest: Manifest) -> None:
    if manifest.target != "cpu":
        raise UnsupportedError(f"the module is for target {manifest.target!r}; this opkiln runs only 'cpu'")
    built_for, advice = f"the module was compiled for {manifest.arch}", "Compile it again for this machine"
    if manifest.machine != processor.machine():
        raise UnsupportedError(f"{built_for}, but this processor is {processor.machine()}. {advice}")
    if missing := [feature for feature in manifest.cpu_features if feature not in processor.features()]:
        raise UnsupportedError(f"{built_for}, but this processor lacks {', '.join(missing)}. {advice}")
    compiler, runtime = manifest.versions["iree"], version("iree-base-runtime")
    if _release(compiler) > _release(runtime):
        raise UnsupportedError(f"IREE {compiler} compiled the module, but the runtime is {runtime}: upgrade opkiln")


def _release(text: str) -> list[int]:
    return [int(part) for part in text.split(".")[:2]]
