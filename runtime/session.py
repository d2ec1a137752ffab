"""One loaded copy of a module's code, for one caller at a time."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import iree.runtime as rt
import numpy as np
from iree.runtime.dtypes import map_dtype_to_hal_element_type

from opkiln.errors import UnsupportedError
from opkiln.runtime import devices, verdicts
from opkiln.runtime.device_array import DeviceArray
from opkiln.runtime.gpus import Gpu
from opkiln.runtime.memory import aligned_empty, importable, recycled_empty
from opkiln.runtime.module_file import Manifest
from opkiln.signature import Array, TensorSpec

_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
# Up to this many bytes per array, copying through a buffer that is bound once beats binding the caller's.
_COPY_LIMIT = 32 << 10


class _Staging(NamedTuple):
    array: Array
    ref: Any


class CpuSession:
    """Calls `main_into`, which writes results into arrays that we allocate and so outlive all of IREE."""

    def __init__(self, code: Array, manifest: Manifest, threads: int | None) -> None:
        self._manifest = manifest
        has_pool = manifest.team and threads != 1 and sys.platform == "linux"
        has_workers = manifest.threaded and threads != 1 and not has_pool
        device = devices.cpu(threads if has_workers else 1)
        devices.detect_processor()
        self._import = device.allocator.import_host_allocation
        functions = _loaded(code, device)
        self._invoke, self._workspace_size = functions["main_into"], functions.get("main_into_transients_size")
        if has_pool:
            (address := rt.VmVariantList(1)).push_int(devices.pool(threads))
            functions["join_team"](address, rt.VmVariantList(0))
        if has_workers:
            self._invoke = partial(devices.politely, self._invoke)
        # Kept from call to call, for the largest batch so far.
        self._workspace: _Staging | None = None
        self._largest_batch = 0
        self._element_types = [map_dtype_to_hal_element_type(spec.dtype) for spec in manifest.inputs]
        self._inputs = list(map(self._staging, manifest.inputs, self._element_types))
        self._outputs = list(map(self._staging, manifest.outputs))
        self._staged = None
        if all(self._inputs + self._outputs) and not manifest.workspace:
            # The whole call is bound beforehand.
            inputs, outputs = ([staging for staging in side if staging] for side in (self._inputs, self._outputs))
            invoke = partial(self._invoke, _variants([s.ref for s in inputs + outputs]), rt.VmVariantList(0))
            self._staged = list(enumerate(s.array for s in inputs)), invoke, [s.array for s in outputs]

    def run(self, arrays: Sequence[Array], batch: int) -> list[Array]:
        if not self._staged:
            return self._run_in_place(arrays, batch)
        targets, invoke, sources = self._staged
        for i, target in targets:
            target[...] = arrays[i]
        invoke()
        return [*map(np.ndarray.copy, sources)]

    def _run_in_place(self, arrays: Sequence[Array], batch: int) -> list[Array]:
        # `bound` keeps copies alive: a buffer view does not hold the array under it.
        manifest, refs, bound, results = self._manifest, [], [], []
        for i, staging in enumerate(self._inputs):
            if staging:
                staging.array[...] = arrays[i]
                refs.append(staging.ref)
            else:
                bound.append(array := importable(arrays[i], manifest.input_alignments[i]))
                refs.append(rt.HalBufferView(self._buffer(array), array.shape, self._element_types[i]))
        for spec, staging in zip(manifest.outputs, self._outputs, strict=True):
            array, ref = staging or self._result(spec, batch)
            results.append(array)
            refs.append(ref)
        if manifest.workspace:
            if self._workspace is None or batch > self._largest_batch:
                self._workspace, self._largest_batch = self._new_workspace(refs), batch
            refs.append(self._workspace.ref)
        self._invoke(_variants(refs), rt.VmVariantList(len(results)))
        if any(self._outputs):
            return [y.copy() if staging else y for y, staging in zip(results, self._outputs, strict=True)]
        return results

    def _result(self, spec: TensorSpec, batch: int) -> tuple[Array, Any]:
        shape: Any = [batch if size is None else size for size in spec.shape] if None in spec.shape else spec.shape
        array, block = recycled_empty(shape, spec.dtype)
        if block.imported is None:
            block.imported = self._import(block.alias(), _MEMORY, _USAGE)
        return array, block.imported

    def _new_workspace(self, refs: Sequence[Any]) -> _Staging:
        size = 1
        # IREE leaves the function out where it found nothing to keep.
        if self._workspace_size:
            # It takes the call's own arguments, and reads no workspace.
            self._workspace_size(_variants([*refs, refs[-1]]), answer := rt.VmVariantList(1))
            size = max(size, answer.get_variant(0))
        array = aligned_empty([size], np.dtype(np.uint8))
        return _Staging(array, self._import(array, _MEMORY | int(rt.MemoryType.DEVICE_LOCAL), _USAGE))

    def _staging(self, spec: TensorSpec, element_type: Any = None) -> _Staging | None:
        """An input is a view with an element type, and an output a plain buffer."""
        shape = cast(tuple[int, ...], spec.shape)
        if None in spec.shape or math.prod(shape) * spec.dtype.itemsize > _COPY_LIMIT:
            return None
        array = aligned_empty(shape, spec.dtype)
        buffer = self._buffer(array)
        return _Staging(array, buffer if element_type is None else rt.HalBufferView(buffer, shape, element_type))

    def _buffer(self, array: Array) -> Any:
        # The buffer protocol knows no bfloat16.
        return self._import(array if array.dtype.isbuiltin == 1 else array.reshape(-1).view(np.uint8), _MEMORY, _USAGE)


class GpuSession:
    """Calls `main`, which leaves its results in the device's memory."""

    def __init__(self, code: Array, manifest: Manifest, gpu: Gpu) -> None:
        self._connection, self._outputs = gpu.connect(), manifest.outputs
        self._is_open = any(None in spec.shape for spec in manifest.inputs)
        self._largest_batch = gpu.require(manifest.device_features)
        with self._connection.entered() as device:
            self._invoke = _loaded(code, device)["main"]

    def run(self, arrays: Sequence[Array | DeviceArray], batch: int) -> list[Array]:
        return list(map(np.asarray, self.run_on_device(arrays, batch)))

    def run_on_device(self, arrays: Sequence[Array | DeviceArray], batch: int) -> list[DeviceArray]:
        here, results = self._connection, rt.VmVariantList(len(self._outputs))
        if batch > self._largest_batch:
            raise here.gpu.refusal()
        if self._is_open and not batch:
            return [self._empty_result(spec) for spec in self._outputs]
        inputs = [
            x if isinstance(x, DeviceArray) and x.connection is here else DeviceArray.upload(here, np.asarray(x))
            for x in arrays
        ]
        with here.entered():
            self._invoke(_variants([x.view for x in inputs]), results)
        return [
            DeviceArray(here, results.get_as_object(i, rt.HalBufferView), spec.dtype)
            for i, spec in enumerate(self._outputs)
        ]

    def _empty_result(self, spec: TensorSpec) -> DeviceArray:
        """A GPU cannot launch work on an empty buffer."""
        if None not in spec.shape:
            raise UnsupportedError(f"on a GPU, {spec.name!r} cannot be computed from a batch of 0; use target 'cpu'")
        return DeviceArray.upload(self._connection, np.empty([size or 0 for size in spec.shape], spec.dtype))


def _loaded(code: Array, device: Any) -> dict[str, Callable[..., None]]:
    instance = devices.instance()
    module = rt.VmModule.wrap_buffer(instance, code.data)
    context = rt.VmContext(instance, [rt.create_hal_module(instance, device), module])
    functions = {name: module.lookup_function(name) for name in module.function_names}
    if take_verdict := functions.get(verdicts.TAKE_VERDICT):
        return {name: verdicts.checked(context, function, take_verdict) for name, function in functions.items()}
    return {name: partial(context.invoke, function) for name, function in functions.items()}


def _variants(refs: Sequence[Any]) -> Any:
    variants = rt.VmVariantList(len(refs))
    for ref in refs:
        variants.push_ref(ref)
    return variants
