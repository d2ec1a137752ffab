"""CUDA's driver API. All work is done before its call returns, so streams and events have nothing to wait for."""

import inspect
import itertools
import json
import socket
import struct
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from emulator import ptx
from emulator.device import STATIC_SHARED, Settings, check_launch, check_module
from emulator.errors import FAULT_STATUS, DriverError, KernelFault, Status
from emulator.executor import Program
from emulator.memory import CAPACITY
from emulator.memory_calls import MemoryCalls
from emulator.server import Int
from emulator.state import Launch

T = TypeVar("T")
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_NEED_CONTEXT = (
    "cuMemAlloc",
    "cuMemFree",
    "cuMemHost",
    "cuMemcpy",
    "cuMemset",
    "cuMemGetInfo",
    "cuModuleLoad",
    "cuLaunchKernel",
    "cuStreamCreate",
    "cuEventCreate",
    "cuCtxSynchronize",
    "cuCtxGetDevice",
)
# These take their context from their stream.
_STREAM_ORDERED = ("cuMemAllocFromPoolAsync", "cuMemFreeAsync")
# After a kernel's fault these fail, as they do on a GPU.
_REPORT_FAULTS = (
    "cuLaunchKernel",
    "cuEventQuery",
    "cuEventSynchronize",
    "cuStreamSynchronize",
    "cuCtxSynchronize",
    "cuMemcpy",
)
_NO_EFFECT = ["cuCtxSynchronize", "cuDevicePrimaryCtxRelease", "cuMemPoolSetAccess", "cuMemPoolSetAttribute"]
_NO_EFFECT += ["cuMemPoolTrimTo", "cuMemPrefetchAsync", "cuStreamSynchronize", "cuStreamWaitEvent", "cuEventQuery"]
_NO_EFFECT += ["cuEventSynchronize", "cuLaunchHostFunc"]
# IREE looks these up, but calls them only with --cuda_use_streams=false or for tracing.
_UNSUPPORTED = [f"cuGraphAdd{kind}Node" for kind in ("Empty", "EventRecord", "Memcpy", "Memset", "Kernel")]
_UNSUPPORTED += [f"cuGraph{verb}" for verb in ("Create", "Destroy", "ExecDestroy", "GetNodes", "Instantiate", "Launch")]
_UNSUPPORTED += ["cuMemPoolGetAttribute", "cuModuleGetGlobal", "cuCtxCreate", "cuCtxDestroy"]


@dataclass
class _Function:
    program: Program
    context: int
    dynamic_shared_limit: int


@dataclass
class _Event:
    recorded: float = 0.0


class Driver(MemoryCalls):
    """Each method whose name starts with "cu" is a function of the driver. A context is its device's number + 1."""

    def __init__(self, connection: socket.socket, settings: Settings) -> None:
        super().__init__(connection)
        self.settings = settings
        self._objects: dict[int, object] = {}
        self._handles = itertools.count(0x1000, 16)
        self._stacks: dict[int, list[int]] = defaultdict(list)
        self._functions: dict[int, list[int]] = defaultdict(list)
        self._initialized = self._faulted = False

    def serve(self) -> None:
        while True:
            number, arguments = self.client.next_call()
            name = FUNCTIONS[number]
            try:
                self._call(name, arguments)
            except DriverError as error:
                if error.status not in (Status.LAUNCH_FAILED, Status.NOT_INITIALIZED):
                    print(f"emulate-cuda: {name} gives {error.status.name}: {error}", file=sys.stderr, flush=True)
                self.client.finish(error.status)
            else:
                self.client.finish(Status.SUCCESS, *(arguments[1:3] if name == "cuLaunchHostFunc" else ()))

    def _call(self, name: str, arguments: list[int]) -> None:
        if not self._initialized and not name.startswith(("cuInit", "cuGetError", "cuDriverGetVersion")):
            raise DriverError(Status.NOT_INITIALIZED, "cuInit was not called")
        if name in _UNSUPPORTED:
            raise DriverError(Status.NOT_SUPPORTED, "the emulator lacks this function")
        if name.startswith(_NEED_CONTEXT) and name not in _STREAM_ORDERED and not self._context:
            raise DriverError(Status.INVALID_CONTEXT, "the calling thread has no current context")
        if self._faulted and name.startswith(_REPORT_FAULTS):
            raise DriverError(Status.LAUNCH_FAILED, "an earlier kernel faulted")
        if name in _NO_EFFECT:
            return
        try:
            getattr(self, name)(*(value & mask for value, mask in zip(arguments, _MASKS[name], strict=False)))
        except KernelFault as fault:
            self._faulted = True
            self.settings.record_fault(str(fault))
            # IREE may wait for ever for work that has failed.
            if not self.settings.keep_going:
                self.client.end(FAULT_STATUS)
            if name != "cuLaunchKernel":
                raise DriverError(Status.INVALID_PTX, str(fault)) from None

    @property
    def _stack(self) -> list[int]:
        return self._stacks[self.client.thread]

    @property
    def _context(self) -> int:
        return self._stack[-1] if self._stack else 0

    def _create(self, out: int, value: object) -> int:
        self._objects[handle := next(self._handles)] = value
        self.client.put(out, handle)
        return handle

    def _get(self, handle: int, kind: type[T]) -> T:
        if not isinstance(value := self._objects.get(handle), kind):
            raise DriverError(Status.INVALID_HANDLE, f"{handle:#x} is not a live handle of the right kind")
        return value

    def _destroy(self, handle: int) -> None:
        if self._objects.pop(handle, None) is None:
            raise DriverError(Status.INVALID_HANDLE, f"{handle:#x} is not a live handle")

    def _device(self, device: int) -> int:
        if device >= self.settings.devices:
            raise DriverError(Status.INVALID_DEVICE, f"there is no device {device}")
        return device

    def cuInit(self) -> None:
        self._initialized = True

    def cuDriverGetVersion(self, out: int) -> None:
        self.client.put(out, 13000, 4)

    def cuGetErrorName(self, status: Int, out: int) -> None:
        name = next((each.name for each in Status if each.value == status), "UNKNOWN")
        text = f"CUDA_ERROR_{name}\0".encode()
        address = self.memory.allocate(len(text), on_host=True)
        self.memory.span(address, len(text))[:] = np.frombuffer(text, np.uint8)
        self.client.put(out, address)

    def cuDeviceGetCount(self, out: int) -> None:
        self.client.put(out, self.settings.devices, 4)

    def cuDeviceGet(self, out: int, device: Int) -> None:
        self.client.put(out, self._device(device), 4)

    def cuDeviceGetName(self, out: int, size: Int) -> None:
        self.client.write(out, f"emulated {self.settings.architecture.model}".encode()[: size - 1] + b"\0")

    def cuDeviceGetUuid(self, out: int, device: Int) -> None:
        self.client.write(out, b"emulated" + self._device(device).to_bytes(8))

    def cuDeviceGetAttribute(self, out: int, attribute: Int) -> None:
        self.client.put(out, self.settings.attributes().get(attribute, 0), 4)

    def cuDeviceTotalMem(self, out: int) -> None:
        self.client.put(out, CAPACITY)

    def cuDevicePrimaryCtxRetain(self, out: int, device: Int) -> None:
        self.client.put(out, self._device(device) + 1)

    def cuCtxGetCurrent(self, out: int) -> None:
        self.client.put(out, self._context)

    def cuCtxGetDevice(self, out: int) -> None:
        self.client.put(out, self._context - 1, 4)

    def cuCtxSetCurrent(self, context: int) -> None:
        if context:
            self.cuCtxPushCurrent(context)
            del self._stack[-2:-1]
        else:
            del self._stack[-1:]

    def cuCtxPushCurrent(self, context: int) -> None:
        if not 0 < context <= self.settings.devices:
            raise DriverError(Status.INVALID_CONTEXT, f"{context:#x} is not a context")
        self._stack.append(context)

    def cuCtxPopCurrent(self, out: int) -> None:
        if not self._stack:
            raise DriverError(Status.INVALID_CONTEXT, "the calling thread has no current context")
        self.client.put(out, self._stack.pop())

    def cuStreamCreate(self, out: int) -> None:
        self._create(out, self._context)

    def cuEventCreate(self, out: int) -> None:
        self._create(out, _Event())

    def cuEventRecord(self, event: int) -> None:
        self._get(event, _Event).recorded = time.perf_counter()

    def cuEventElapsedTime(self, out: int, start: int, end: int) -> None:
        seconds = self._get(end, _Event).recorded - self._get(start, _Event).recorded
        self.client.write(out, struct.pack("f", 1000 * seconds))

    def cuModuleLoadData(self, out: int, image: int) -> None:
        module = ptx.Module(self.client.read_string(image), self.memory)
        check_module(module, self.settings.level)
        self._create(out, (module, self._context))

    def cuModuleGetFunction(self, out: int, handle: int, name: int) -> None:
        module, context = self._get(handle, tuple)
        if not (kernel := module.kernels.get(wanted := self.client.read_string(name))):
            raise DriverError(Status.NOT_FOUND, f"the module has no kernel {wanted}")
        function = _Function(Program(kernel), context, STATIC_SHARED - kernel.sizes["shared"])
        self._functions[handle].append(self._create(out, function))

    def cuModuleUnload(self, handle: int) -> None:
        module, _ = self._get(handle, tuple)
        for variable in module.variables.values():
            self.memory.free(variable.address)
        for each in (handle, *self._functions.pop(handle, ())):
            self._destroy(each)

    def cuFuncSetAttribute(self, handle: int, attribute: Int, value: Int) -> None:
        function = self._get(handle, _Function)
        if attribute == _MAX_DYNAMIC_SHARED_SIZE_BYTES:
            size = value + function.program.kernel.sizes["shared"]
            if size > (limit := self.settings.architecture.shared_kib_per_block * 1024):
                raise DriverError(Status.INVALID_VALUE, f"{size} bytes of shared memory are over the limit of {limit}")
            function.dynamic_shared_limit = value

    def cuLaunchKernel(
        self, handle: int, gx: Int, gy: Int, gz: Int, bx: Int, by: Int, bz: Int, shared: Int, stream: int, values: int
    ) -> None:
        function = self._get(handle, _Function)
        kernel, grid, block = function.program.kernel, (gx, gy, gz), (bx, by, bz)
        # The streams 0, 1 and 2 are the defaults of the current context.
        if function.context != (self._get(stream, int) if stream > 2 else self._context):
            raise DriverError(Status.INVALID_HANDLE, f"kernel {kernel.name} was loaded in another context")
        check_launch(kernel, grid, block)
        if shared > (limit := function.dynamic_shared_limit):
            reason = f"kernel {kernel.name} asks for {shared} bytes of dynamic shared memory, over its {limit}"
            raise DriverError(Status.INVALID_VALUE, reason)
        sizes = kernel.parameter_sizes
        pointers = self.client.read_words(values, len(sizes))
        arguments = {name: self.client.read(at, sizes[name]) for name, at in zip(sizes, pointers, strict=True)}
        launch = Launch(grid, block, shared, arguments, self.memory)
        counts = function.program.run(launch, self.settings.sample, counting=bool(self.settings.counts))
        if self.settings.counts:
            with self.settings.counts.open("ab", buffering=0) as file:
                file.write(json.dumps(counts).encode() + b"\n")

    cuGetErrorString = cuGetErrorName
    cuMemPoolCreate = cuStreamCreate
    cuStreamDestroy = cuEventDestroy = cuMemPoolDestroy = _destroy
    cuModuleLoadDataEx = cuModuleLoadData


def _masks(function: Callable[..., Any]) -> list[int]:
    _, *parameters = inspect.signature(function).parameters.values()
    return [2**32 - 1 if parameter.annotation is Int else 2**64 - 1 for parameter in parameters]


_MASKS = {name: _masks(function) for name, function in inspect.getmembers(Driver) if name.startswith("cu")}
FUNCTIONS = [*_MASKS, *_NO_EFFECT, *_UNSUPPORTED]
