"""One loaded copy of a module's code, for one caller at a time."""

import math
import os
from collections.abc import Sequence
from typing import Any, cast

import iree.runtime as rt
import numpy as np
from iree.runtime.dtypes import map_dtype_to_hal_element_type

from opkiln.runtime import devices
from opkiln.runtime.memory import aligned_empty, importable
from opkiln.runtime.module_file import Manifest
from opkiln.signature import Array, TensorSpec

_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
# Up to this many bytes per array, copying through a buffer that is bound once beats binding the caller's.
_COPY_LIMIT = 32 << 10


class Session:
    """Calls `main_into`, which writes results into arrays that we allocate and so outlive all of IREE."""

    def __init__(self, code: Array, manifest: Manifest, threads: int) -> None:
        self.pid = os.getpid()
        self._manifest = manifest
        device = devices.cpu(threads if manifest.threaded else 1)
        self._import = device.allocator.import_host_allocation
        instance = devices.instance()
        module = rt.VmModule.wrap_buffer(instance, code.data)
        self._context = rt.VmContext(instance, [rt.create_hal_module(instance, device), module])
        self._function = module.lookup_function("main_into")
        self._inputs = [self._staging(spec, is_input=True) for spec in manifest.inputs]
        self._outputs = [self._staging(spec, is_input=False) for spec in manifest.outputs]
        staged = [entry for entry in self._inputs + self._outputs if entry]
        all_staged = len(staged) == len(self._inputs + self._outputs)
        self._fixed = (_variants([ref for _, ref in staged]), rt.VmVariantList(0)) if all_staged else None

    def __call__(self, arrays: Sequence[Array], batch: int) -> list[Array]:
        # `bound` keeps copies alive: a buffer view does not hold the array under it.
        refs, bound, results = [], [], []
        for array, staging, alignment in zip(arrays, self._inputs, self._manifest.input_alignments, strict=True):
            if staging:
                staging[0][...] = array
                refs.append(staging[1])
            else:
                bound.append(importable(array, alignment))
                refs.append(self._view(bound[-1]))
        if self._fixed:
            self._context.invoke(self._function, *self._fixed)
            return [staging[0].copy() for staging in self._outputs if staging]
        for spec, staging in zip(self._manifest.outputs, self._outputs, strict=True):
            shape = [batch if size is None else size for size in spec.shape]
            results.append(staging[0] if staging else aligned_empty(shape, spec.dtype))
            refs.append(staging[1] if staging else self._buffer(results[-1]))
        self._context.invoke(self._function, _variants(refs), rt.VmVariantList(len(results)))
        return [y.copy() if staging else y for y, staging in zip(results, self._outputs, strict=True)]

    def _staging(self, spec: TensorSpec, is_input: bool) -> tuple[Array, Any] | None:
        shape = cast(tuple[int, ...], spec.shape)
        if None in spec.shape or math.prod(shape) * spec.dtype.itemsize > _COPY_LIMIT:
            return None
        array = aligned_empty(shape, spec.dtype)
        return array, self._view(array) if is_input else self._buffer(array)

    def _buffer(self, array: Array) -> Any:
        # As bytes, since the buffer protocol knows no bfloat16.
        return self._import(array.reshape(-1).view(np.uint8), _MEMORY, _USAGE)

    def _view(self, array: Array) -> Any:
        return rt.HalBufferView(self._buffer(array), array.shape, map_dtype_to_hal_element_type(array.dtype))


def _variants(refs: Sequence[Any]) -> Any:
    variants = rt.VmVariantList(len(refs))
    for ref in refs:
        variants.push_ref(ref)
    return variants
