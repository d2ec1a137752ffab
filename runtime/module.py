"""A compiled program: call it, save it, load it."""

import os
import weakref
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from opkiln.errors import BackendError, Error, InvalidTypeError, InvalidValueError, UnsupportedError, blame, require
from opkiln.runtime import devices, gpus, memory, module_file, processor
from opkiln.runtime.device_array import DeviceArray, is_cuda_tensor
from opkiln.runtime.files import FilePath
from opkiln.runtime.gpu_session import GpuSession
from opkiln.runtime.module_file import Manifest
from opkiln.runtime.session import CpuSession
from opkiln.runtime.shapes import Shapes
from opkiln.signature import Array, TensorSpec, as_array, in_order, stand_in

_IREE_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError, NotImplementedError)


class Module:
    """A compiled program. Any number of threads may call it."""

    def __init__(
        self, code: Array, manifest: Manifest, threads: int | None = None, device: int | str | None = None
    ) -> None:
        """`code` is IREE's bytecode in aligned memory, from which the weights are used in place."""
        require(
            threads is None or (isinstance(threads, int) and threads >= 1),
            f"threads must be a whole number of at least 1, got {threads!r}",
        )
        self.manifest = manifest
        self.code = code
        self._threads = threads
        self._device_index = gpus.index_of(device, manifest.target)
        # Of the last call, whose arguments were checked.
        self._last: tuple[Any, Shapes] = None, ()
        # What stood for its ignored inputs, by position.
        self._stand_ins: dict[int, Any] = {}
        self._idle: list[Any] = []  # Sessions, all for the CPU or all for one GPU.
        _modules.add(self)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.outputs

    @property
    def device(self) -> str:
        """Where it runs, as `opkiln devices` names it."""
        return "cpu" if self.manifest.target == "cpu" else f"{self.manifest.target}:{self._device_index}"

    def __call__(self, *arguments: Any) -> Any:
        """Run on arrays in the order of `inputs`. Gives one array, or a tuple in the order of `outputs`.

        Or run on a dict of arrays by name, which gives a dict.
        """
        if _is_record(arguments):
            return self._by_name(self.run(self._in_order(arguments[0])))
        results = self.run(arguments)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, arguments: Sequence[Any]) -> list[Array]:
        """Like a call, but from a list and to a list."""
        if stand_ins := self._stand_ins:
            arguments = [stand_ins.get(i, x) for i, x in enumerate(arguments)]
        types, (known, shapes) = [(x.shape, x.dtype) if type(x) is np.ndarray else None for x in arguments], self._last
        if types != known:
            arguments = self._conform(arguments)
            shapes = tuple(x.shape for x in arguments)
            self._last = [(x.shape, x.dtype) for x in arguments], shapes
        results: list[Array] = self._in_a_session("run", arguments, shapes)
        return results

    def call_on_device(self, *arguments: Any) -> Any:
        """Like a call, but on a GPU the results stay there, as `DeviceArray`s that any later call can take."""
        if self.manifest.target == "cpu":
            return self(*arguments)
        if _is_record(arguments):
            results = self.call_on_device(*self._in_order(arguments[0]))
            return self._by_name(results if isinstance(results, tuple) else [results])
        types = [(x.shape, x.dtype) if type(x) is DeviceArray else None for x in arguments]
        known, shapes = self._last
        if types != known:
            arguments = self._conform(arguments)
            shapes = tuple(x.shape for x in arguments)
            self._last = [(x.shape, x.dtype) for x in arguments], shapes
        results = self._in_a_session("run_on_device", arguments, shapes)
        return results[0] if len(results) == 1 else tuple(results)

    def to_device(self, array: Any) -> Array | DeviceArray:
        """Copy an argument to where the module runs, once for many calls."""
        if self.manifest.target == "cpu":
            return memory.aligned_copy(as_array(array))
        if self.manifest.target == "cuda" and is_cuda_tensor(array):
            return DeviceArray.borrow(self._gpu().connect(), array).copy()
        return DeviceArray.upload(self._gpu().connect(), as_array(array))

    def save(self, path: FilePath) -> None:
        """Write one file that `opkiln.load` and `iree-run-module` both run."""
        module_file.write(path, self.code, self.manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.code.tobytes(), self.manifest.to_json(), self._threads, self._device_index)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{s.name}: {s}" for s in specs) for specs in (self.inputs, self.outputs))
        return f"<opkiln.Module ({inputs}) -> ({outputs}) for {self.manifest.target} {self.manifest.arch}>"

    def _in_order(self, record: Mapping[str, Any]) -> list[Any]:
        ignored = {str(spec.name) for spec in self.inputs if spec.ignored}
        return in_order(record, [str(spec.name) for spec in self.inputs], ignored)

    def _by_name(self, results: Sequence[Any]) -> dict[str, Any]:
        return {str(spec.name): result for spec, result in zip(self.outputs, results, strict=True)}

    def _conform(self, arguments: Sequence[Any]) -> tuple[Array | DeviceArray, ...]:
        """The arguments as arrays of their specs' dtypes."""
        specs, target = self.manifest.inputs, self.manifest.target
        if len(arguments) != len(specs):
            names = ", ".join(str(spec.name) for spec in specs)
            raise InvalidTypeError(f"the module takes {len(specs)} arguments ({names}), got {len(arguments)}")
        arrays = {}
        for i, (array, spec) in enumerate(zip(arguments, specs, strict=True)):
            if spec.ignored:
                continue
            with blame(f"input {spec.name!r}"):
                if target == "cuda" and is_cuda_tensor(array):
                    array = DeviceArray.borrow(self._gpu().connect(), array)
                elif target == "cpu" or not isinstance(array, DeviceArray):
                    array = as_array(array, natural=spec.dtype)
                if array.dtype != spec.dtype:
                    raise InvalidTypeError(f"expected dtype {spec.dtype}, got {array.dtype}")
            arrays[i] = array
        known = [(specs[i].shape, array) for i, array in arrays.items()]
        self._stand_ins = stand_ins = {i: stand_in(spec, known) for i, spec in enumerate(specs) if spec.ignored}
        return tuple(stand_ins[i] if spec.ignored else arrays[i] for i, spec in enumerate(specs))

    def _in_a_session(self, method: str, arrays: Sequence[Any], shapes: Shapes) -> Any:
        try:
            session = self._idle.pop()
        except IndexError:
            session = self._new_session()
        try:
            results = getattr(session, method)(arrays, shapes)
        except InvalidValueError:
            self._idle.append(session)
            raise
        except _IREE_ERRORS as error:
            raise _failure(error) from None
        self._idle.append(session)
        return results

    def _gpu(self) -> gpus.Gpu:
        if self.manifest.target not in gpus.APIS:
            raise UnsupportedError(f"the module is for target {self.manifest.target!r}: upgrade opkiln")
        return gpus.find(self.manifest.target, self._device_index)

    def _new_session(self) -> CpuSession | GpuSession:
        manifest = self.manifest
        _check_runtime(manifest)
        try:
            if manifest.target == "cpu":
                _check_processor(manifest)
                return CpuSession(self.code, manifest, self._threads)
            return GpuSession(self.code, manifest, self._gpu())
        except _IREE_ERRORS as error:
            if "bytecode version mismatch" in str(error):
                raise _wrong_runtime(manifest) from None
            raise _failure(error, "IREE's runtime cannot load the module") from None


def _is_record(arguments: Sequence[Any]) -> bool:
    # A check against an abstract class is slow, so the usual argument is ruled out first.
    return len(arguments) == 1 and type(arguments[0]) is not np.ndarray and isinstance(arguments[0], Mapping)


def _unpickled(code: bytes, manifest: bytes, threads: int | None, device: int) -> Module:
    return Module(memory.aligned_copy(np.frombuffer(code, np.uint8)), Manifest.from_json(manifest), threads, device)


def _failure(error: Exception, what: str = "the module failed while running") -> Error:
    return error if isinstance(error, Error) else BackendError(f"{what}: {error}")


_modules: weakref.WeakSet[Module] = weakref.WeakSet()


def _forget_sessions() -> None:
    """They are tied to worker threads, which a forked child does not have."""
    for module in _modules:
        if module.manifest.target != "cpu":
            # Freeing these would call into the parent's driver.
            devices.keep_forever(module._idle)
        module._idle = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_sessions)


def load(path: FilePath, *, threads: int | None = None, device: int | str | None = None) -> Module:
    """Open a saved module, after checking that it is whole and that this machine can run it.

    A module is native code: load only those whose source you trust.

    Args:
        threads: How many threads a CPU module runs on. By default, one for each core that the process may use.
        device: Which GPU, as `opkiln devices` lists them: 1 or "cuda:1". By default, the first.
    """
    code, manifest, _ = module_file.read(path)
    module = Module(code, manifest, threads, device)
    with blame(str(path)):
        module._idle.append(module._new_session())
    return module


def _check_processor(manifest: Manifest) -> None:
    built_for, advice = f"the module was compiled for {manifest.arch}", "Compile it again for this machine"
    if manifest.machine != processor.machine():
        raise UnsupportedError(f"{built_for}, but this processor is {processor.machine()}. {advice}")
    if missing := [feature for feature in manifest.cpu_features if feature not in processor.features()]:
        raise UnsupportedError(f"{built_for}, but this processor lacks {', '.join(missing)}. {advice}")


def _check_runtime(manifest: Manifest) -> None:
    if _release(manifest.versions["iree"]) > _release(version("iree-base-runtime")):
        raise _wrong_runtime(manifest)


def _wrong_runtime(manifest: Manifest) -> UnsupportedError:
    """IREE loads only its own version of its bytecode."""
    compiler, runtime = manifest.versions["iree"], version("iree-base-runtime")
    advice = "upgrade opkiln" if _release(compiler) > _release(runtime) else "compile it again"
    return UnsupportedError(
        f"IREE {compiler} compiled the module, but the runtime is {runtime}, which cannot read its bytecode: "
        f"{advice}, or pip install iree-base-runtime=={compiler}"
    )


def _release(text: str) -> list[int]:
    return [int(part) for part in text.split(".")[:2]]
