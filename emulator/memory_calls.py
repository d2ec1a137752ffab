"""The driver's functions that allocate, copy and fill memory."""

import socket

import numpy as np

from emulator.errors import DriverError, Status
from emulator.memory import CAPACITY, GlobalMemory
from emulator.server import Client, Int


class MemoryCalls:
    def __init__(self, connection: socket.socket) -> None:
        self.memory = GlobalMemory()
        self.client = Client(connection, self.memory.file)
        self._registered: dict[int, int] = {}

    def cuMemGetInfo(self, free: int, total: int) -> None:
        self.client.put(free, CAPACITY - self.memory.used)
        self.client.put(total, CAPACITY)

    def cuMemAlloc(self, out: int, size: int) -> None:
        self.client.put(out, self.memory.allocate(size))

    def cuMemAllocFromPoolAsync(self, out: int, size: int) -> None:
        self.client.put(out, size and self.memory.allocate(size))

    def cuMemHostAlloc(self, out: int, size: int) -> None:
        self.client.put(out, self.memory.allocate(size, on_host=True))

    def cuMemFree(self, address: int) -> None:
        if address:
            self.memory.free(address)

    def cuMemHostRegister(self, address: int, size: int) -> None:
        if any(start < address + size and address < end for start, end in self._registered.items()):
            raise DriverError(Status.HOST_MEMORY_ALREADY_REGISTERED, f"{size} bytes at {address:#x}")
        self._registered[address] = address + size

    def cuMemHostUnregister(self, address: int) -> None:
        if self._registered.pop(address, None) is None:
            raise DriverError(Status.HOST_MEMORY_NOT_REGISTERED, f"{address:#x}")

    def cuMemHostGetDevicePointer(self, out: int, address: int) -> None:
        self.client.put(out, address)

    def cuMemcpy(self, target: int, source: int, size: int) -> None:
        if not size:
            return
        memory = self.memory
        data = memory.span(source, size) if source in memory else np.frombuffer(self.client.read(source, size), "u1")
        if target in memory:
            memory.span(target, size)[:] = data
        else:
            self.client.write(target, data.tobytes())

    def _fill(self, address: int, value: int, count: int, size: int) -> None:
        if address % size:
            raise DriverError(Status.INVALID_VALUE, f"{address:#x} is not a multiple of {size}")
        if count:
            self.memory.span(address, count * size).view(f"u{size}")[:] = value % 256**size

    def cuMemsetD8Async(self, address: int, value: Int, count: int) -> None:
        self._fill(address, value, count, 1)

    def cuMemsetD16Async(self, address: int, value: Int, count: int) -> None:
        self._fill(address, value, count, 2)

    def cuMemsetD32Async(self, address: int, value: Int, count: int) -> None:
        self._fill(address, value, count, 4)

    cuMemAllocManaged = cuMemHostAlloc
    cuMemFreeHost = cuMemFreeAsync = cuMemFree
    cuMemcpyAsync = cuMemcpyHtoD = cuMemcpyDtoH = cuMemcpyDtoD = cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpy
