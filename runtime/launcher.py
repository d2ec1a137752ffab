"""Launching a CUDA module's kernels from the calling thread.

IREE hands every call to one thread that launches and another that waits, which takes longer than a small layer does.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from functools import partial

import numpy as np

from opkiln.runtime import cuda, memory
from opkiln.runtime.connection import Connection
from opkiln.runtime.device_array import Block, DeviceArray
from opkiln.runtime.host_code import CannotFollow
from opkiln.runtime.launch_plan import Allocation, Command, Copy, ExpectZero, Fill, Kernel, Place, Plan, Planner, Upload
from opkiln.signature import DType

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class Launcher:
    """A module's kernels and constants on a device. Make it, use it and drop it with the device's context current."""

    def __init__(self, connection: Connection, planner: Planner) -> None:
        self._modules: dict[bytes, c_void_p] = {}
        self._functions: dict[Kernel, c_void_p] = {}
        self.connection, self.planner = connection, planner
        self.constants = {each: Block.allocate(connection, each.size) for each in self.planner.constants}
        Call(self, Plan(self.planner.setup, [], []), [])([])

    def __del__(self) -> None:
        # An interrupted call may have left kernels running.
        cuda.driver().cuStreamSynchronize(None)
        for module in self._modules.values():
            cuda.driver().cuModuleUnload(module)

    def function(self, kernel: Kernel) -> c_void_p:
        driver = cuda.driver()
        if kernel.ptx not in self._modules:
            cuda.check(driver.cuModuleLoadData(byref(module := c_void_p()), kernel.ptx))
            self._modules[kernel.ptx] = module
        if kernel not in self._functions:
            function = self._functions[kernel] = c_void_p()
            cuda.check(driver.cuModuleGetFunction(byref(function), self._modules[kernel.ptx], kernel.name.encode()))
            cuda.check(driver.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes))
        return self._functions[kernel]


class Call:
    """The driver's calls for arguments of some shapes, ready but for their addresses. For one caller at a time."""

    def __init__(self, launcher: Launcher, plan: Plan, dtypes: Sequence[DType]) -> None:
        self._launcher, self._fixed = launcher, dict(launcher.constants)
        outputs = list(dict.fromkeys(_allocation(result.place) for result in plan.results))
        self._sizes = [allocation.size for allocation in outputs]
        self._results = [
            (outputs.index(_allocation(place)), shape, dtype, place.offset)
            for (place, _, shape), dtype in zip(plan.results, dtypes, strict=True)
        ]
        # The memory that differs from call to call, and the arguments of the driver's that point into it.
        self._variables = {allocation: number for number, allocation in enumerate([*plan.inputs, *outputs])}
        self._patches: list[tuple[c_uint64, int, int]] = []
        self._kept: list[object] = []
        self._steps = list(map(self._step, plan.commands))
        self._steps.append(partial(cuda.driver().cuStreamSynchronize, None))

    def __call__(self, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        blocks = [Block.allocate(self._launcher.connection, size) for size in self._sizes]
        variables: tuple[DeviceArray | Block, ...] = (*inputs, *blocks)
        for argument, number, offset in self._patches:
            argument.value = variables[number].address + offset
        for step in self._steps:
            if status := step():
                cuda.check(status)
        return [DeviceArray(blocks[number], shape, dtype, offset) for number, shape, dtype, offset in self._results]

    def _address(self, place: Place) -> c_uint64:
        allocation = _allocation(place)
        if allocation in self._variables:
            self._patches.append((argument := c_uint64(), self._variables[allocation], place.offset))
            return argument
        if allocation not in self._fixed:
            self._fixed[allocation] = Block.allocate(self._launcher.connection, allocation.size)
        return c_uint64(self._fixed[allocation].address + place.offset)

    def _step(self, command: Command) -> Callable[[], int]:
        work, driver, addresses = command[0], cuda.driver(), list(map(self._address, command[1]))
        if isinstance(work, Fill):
            fill, pattern = driver[f"cuMemsetD{8 * work.pattern_size}Async"], work.pattern % 256**work.pattern_size
            return partial(fill, *addresses, c_uint32(pattern), c_uint64(work.size // work.pattern_size), None)
        if isinstance(work, Copy):
            return partial(driver.cuMemcpyAsync, *addresses, c_uint64(work.size), None)
        if isinstance(work, Upload):
            self._kept.append(content := np.frombuffer(work.content, np.uint8))
            source = c_uint64(memory.address(content))
            return partial(driver.cuMemcpyAsync, *addresses, source, c_uint64(content.size), None)
        if isinstance(work, ExpectZero):
            return partial(_expect_zero, addresses[0], work.size)
        kernel = work.kernel
        self._kept.append(arguments := [*addresses, *map(c_uint32, work.constants)])
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        sizes = *work.grid, *kernel.block, kernel.shared_bytes
        return partial(driver.cuLaunchKernel, self._launcher.function(kernel), *sizes, None, pointers, None)


def _expect_zero(address: c_uint64, size: int) -> int:
    cuda.copy(ctypes.addressof(value := c_uint64()), address.value, size)
    if value:
        raise CannotFollow("a value that is not 0")
    return 0


def _allocation(place: Place) -> Allocation:
    assert isinstance(place.memory, Allocation), "a plan names all its memory"
    return place.memory
