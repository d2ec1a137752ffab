"""One loaded copy of a module's code, for one caller at a time."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import iree.runtime as rt
import numpy as np
from iree.runtime.dtypes import map_dtype_to_hal_element_type

from opkiln.runtime import devices, interrupts, verdicts
from opkiln.runtime.memory import aligned_empty, importable, recycled_empty
from opkiln.runtime.module_file import Manifest
from opkiln.runtime.shapes import RESULT_SIZES, ResultShapes, Shapes, open_sizes
from opkiln.signature import Array, TensorSpec

_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
# Up to this many bytes per array, copying through a buffer that is bound once beats binding the caller's.
_COPY_LIMIT = 32 << 10
_MOST_BINDINGS = 64


class _Staging(NamedTuple):
    array: Array
    ref: Any


class _Binding(NamedTuple):
    """What is made once for the calls whose arguments have some shapes."""

    inputs: list[_Staging | None]
    outputs: list[_Staging | None]
    result_shapes: Shapes
    workspace_bytes: list[int]  # Empty until the first call has asked.
    # The whole call, where all of its arrays are staged: the inputs by number, the function, and the results.
    staged: tuple[list[tuple[int, Array]], Callable[[], None], list[Array]] | None = None


class CpuSession:
    """Calls `main_into`, which writes results into arrays that we allocate and so outlive all of IREE."""

    def __init__(self, code: Array, manifest: Manifest, threads: int | None) -> None:
        self._manifest = manifest
        has_pool = manifest.team and threads != 1 and sys.platform == "linux"
        has_workers = manifest.threaded and threads != 1 and not has_pool
        device = devices.cpu(threads if has_workers else 1)
        devices.detect_processor()
        self._import = device.allocator.import_host_allocation
        functions, self._result_shapes = loaded(code, manifest, device)
        self._invoke, self._workspace_size = functions["main_into"], functions.get("main_into_transients_size")
        if has_pool:
            (address := rt.VmVariantList(1)).push_int(devices.pool(threads))
            functions["join_team"](address, rt.VmVariantList(0))
        if has_workers:
            self._invoke = partial(devices.politely, self._invoke)
        # Kept from call to call, and as large as any call has needed.
        self._workspace: _Staging | None = None
        self._element_types = [map_dtype_to_hal_element_type(spec.dtype) for spec in manifest.inputs]
        self._bindings: dict[Shapes, _Binding] = {}

    def run(self, arrays: Sequence[Array], shapes: Shapes) -> list[Array]:
        binding = self._bindings.get(shapes) or self._bind(shapes)
        if not (staged := binding.staged):
            return self._run_in_place(arrays, binding)
        targets, invoke, sources = staged
        for i, target in targets:
            target[...] = arrays[i]
        invoke()
        return [*map(np.ndarray.copy, sources)]

    def _bind(self, shapes: Shapes) -> _Binding:
        manifest = self._manifest
        results = self._result_shapes(open_sizes(manifest.inputs, shapes)[1])
        inputs = list(map(self._staging, shapes, manifest.inputs, self._element_types))
        binding = _Binding(inputs, list(map(self._staging, results, manifest.outputs)), results, [])
        refs = [staging.ref for staging in binding.inputs + binding.outputs if staging]
        if len(refs) == len(shapes + results):
            refs += [self._workspace_for(binding, refs).ref] if manifest.workspace else []
            targets, sources = ([s.array for s in side if s] for side in (binding.inputs, binding.outputs))
            invoke = partial(self._invoke, variants(refs), rt.VmVariantList(0))
            binding = binding._replace(staged=(list(enumerate(targets)), invoke, sources))
        if len(self._bindings) >= _MOST_BINDINGS:
            del self._bindings[next(iter(self._bindings))]
        return self._bindings.setdefault(shapes, binding)

    def _run_in_place(self, arrays: Sequence[Array], binding: _Binding) -> list[Array]:
        # `bound` keeps copies alive: a buffer view does not hold the array under it.
        manifest, refs, bound, results = self._manifest, [], [], []
        for i, staging in enumerate(binding.inputs):
            if staging:
                staging.array[...] = arrays[i]
                refs.append(staging.ref)
            else:
                bound.append(array := importable(arrays[i], manifest.input_alignments[i]))
                refs.append(rt.HalBufferView(self._buffer(array), array.shape, self._element_types[i]))
        for spec, shape, staging in zip(manifest.outputs, binding.result_shapes, binding.outputs, strict=True):
            array, ref = staging or self._result(shape, spec)
            results.append(array)
            refs.append(ref)
        if manifest.workspace:
            refs.append(self._workspace_for(binding, refs).ref)
        self._invoke(variants(refs), rt.VmVariantList(len(results)))
        if any(binding.outputs):
            return [y.copy() if staging else y for y, staging in zip(results, binding.outputs, strict=True)]
        return results

    def _result(self, shape: tuple[int, ...], spec: TensorSpec) -> tuple[Array, Any]:
        array, block = recycled_empty(shape, spec.dtype)
        if block.imported is None:
            block.imported = self._import(block.alias(), _MEMORY, _USAGE)
        return array, block.imported

    def _workspace_for(self, binding: _Binding, refs: Sequence[Any]) -> _Staging:
        # IREE leaves the function out where it found nothing to keep.
        if self._workspace_size and not binding.workspace_bytes:
            # It takes the call's own arguments, and reads no workspace.
            self._workspace_size(variants([*refs, refs[-1]]), answer := rt.VmVariantList(1))
            binding.workspace_bytes.append(answer.get_variant(0))
        size = max([1, *binding.workspace_bytes])
        if self._workspace is None or size > len(self._workspace.array):
            # Those that are bound to the old one would keep it.
            self._bindings.clear()
            array = aligned_empty([size], np.dtype(np.uint8))
            self._workspace = _Staging(array, self._import(array, _MEMORY | int(rt.MemoryType.DEVICE_LOCAL), _USAGE))
        return self._workspace

    def _staging(self, shape: tuple[int, ...], spec: TensorSpec, element_type: Any = None) -> _Staging | None:
        """An input is a view with an element type, and an output a plain buffer."""
        if math.prod(shape) * spec.dtype.itemsize > _COPY_LIMIT:
            return None
        array = aligned_empty(shape, spec.dtype)
        buffer = self._buffer(array)
        return _Staging(array, buffer if element_type is None else rt.HalBufferView(buffer, shape, element_type))

    def _buffer(self, array: Array) -> Any:
        # The buffer protocol knows no bfloat16.
        return self._import(array if array.dtype.isbuiltin == 1 else array.reshape(-1).view(np.uint8), _MEMORY, _USAGE)


def loaded(code: Array, manifest: Manifest, device: Any) -> tuple[dict[str, Callable[..., None]], ResultShapes]:
    instance = devices.instance()
    module = rt.VmModule.wrap_buffer(instance, code.data)
    context = rt.VmContext(instance, [rt.create_hal_module(instance, device), module])
    functions = {name: module.lookup_function(name) for name in module.function_names}
    take_verdict = functions.get(verdicts.TAKE_VERDICT)
    calls = {
        name: verdicts.checked(context, function, take_verdict) if take_verdict else partial(context.invoke, function)
        for name, function in functions.items()
    }
    if stop := functions.get(interrupts.STOP_LOOPS):
        stopping = partial(context.invoke, stop, rt.VmVariantList(0), rt.VmVariantList(0))
        calls |= {
            name: interrupts.interruptible(calls[name], stopping) for name in calls.keys() & {"main", "main_into"}
        }
    return calls, ResultShapes(manifest.outputs, context, functions.get(RESULT_SIZES))


def variants(refs: Sequence[Any]) -> Any:
    variants = rt.VmVariantList(len(refs))
    for ref in refs:
        variants.push_ref(ref)
    return variants
